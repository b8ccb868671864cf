"""Figures, summaries and sentences, against statsmodels and SciPy."""

import itertools
import math
import re
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from references import load_wooldridge
from scipy import stats
from statsmodels.stats import stattools

import slopewise as sw
from slopewise.demo import people
from slopewise.display.labels import build_labels, join_keys
from slopewise.model import numerals


@pytest.fixture(scope="module")
def data():
    return people(300).rename(dict(income="y", age="x"))


def matches_value(text, value):
    """Whether the text is the value, rounded to three digits, three decimals or a whole number."""
    if text == "<0.001":
        return 0 <= value < 0.001
    written = Decimal(text.replace(",", ""))
    unit = 10.0 ** written.as_tuple().exponent
    return abs(float(written) - value) <= min(
        0.5001 * unit, 0.5 if unit == 1 else max(0.00501 * abs(value), 5e-4)
    )


def find_numbers(text):
    return re.findall(r"<0\.001|-?\d[\d,]*(?:\.\d+)?(?:e-?\d+)?", text)


def assert_numbers(text, values):
    actual = find_numbers(text)
    assert len(actual) == len(values) and all(map(matches_value, actual, values)), (text, values)


def get_line(shown, start):
    (line,) = [line for line in str(shown).splitlines() if line.startswith(start)]
    return line.removeprefix(start)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (0.6, None, "0.6"),
        (0.60004, None, "0.600"),
        (0.2828427, None, "0.283"),
        (-0.0, None, "0"),
        (1960, None, "1960"),
        (-1234567.8, None, "-1,234,568"),
        (10_005.0, None, "10,005"),
        (9.9996, None, "10.0"),
        (0.000123456, None, "0.000123"),
        (-4.75957e-16, None, "-4.76e-16"),
        (2e15, None, "2e15"),
        (1.000312, 0.00004, "1.000312"),
        (620.123, 80, "620"),
        (-0.00743, 0.39, "-0.007"),
        (-3e-9, 0.39, "0.000"),
        (None, None, "-"),
        (math.inf, None, "-"),
    ],
)
def test_a_number(value, error, text):
    assert numerals.format_number(value, error) == text


def test_any_number_reads_back_as_itself():
    random = np.random.default_rng(0)
    values = random.normal(size=3_000) * 10.0 ** random.integers(-20, 20, 3_000)
    values[:2] = 1.7e308, 1e-290
    errors = np.abs(values) * 10.0 ** random.uniform(-9, 0, 3_000)
    assert all(map(matches_value, numerals.format_numbers(values), values))
    read = numerals.format_numbers(values, errors).str.replace_all(",", "").cast(float).to_numpy()
    assert (np.abs(read - values) <= errors / 19).all()


def test_shares_and_counts():
    values = [0.0, 4.8e-16, 0.001, 0.05, 0.12403, 0.99996, 1.0, -0.25, None]
    texts = ["<0.001", "<0.001", "0.001", "0.050", "0.124", ">0.999", "1", "-0.25", None]
    assert numerals.format_proportions(values).to_list() == texts
    assert [numerals.format_statistic("p", p) for p in (1e-9, 0.2)] == ["p < 0.001", "p = 0.200"]
    assert [numerals.format_count(n) for n in (0, 1960, 10**9)] == ["0", "1,960", "1,000,000,000"]


def test_summary_of_one_group(data):
    summary, model = sw.fit(data, "y", "x").summary(), smf.ols("y ~ x", data.to_pandas()).fit()
    jarque_bera, omnibus = stattools.jarque_bera(model.resid), stattools.omni_normtest(model.resid)
    expected = {
        "R²": model.rsquared,
        "Adjusted R²": model.rsquared_adj,
        "F statistic": model.fvalue,
        "Prob (F)": model.f_pvalue,
        "Log-likelihood": model.llf,
        "AIC": model.aic,
        "BIC": model.bic,
        "Rows used": model.nobs,
        "Df residuals": model.df_resid,
        "Df model": model.df_model,
        "Durbin-Watson": stattools.durbin_watson(model.resid),
        "Condition number": model.condition_number,
    }
    expected |= zip(("Jarque-Bera", "Prob (Jarque-Bera)", "Skew", "Kurtosis"), jarque_bera)
    expected |= zip(("Omnibus", "Prob (Omnibus)"), omnibus)
    for label, value in expected.items():
        assert matches_value(
            re.search(rf"(?m)(?:^|  ){re.escape(label)}  +(\S+)", str(summary))[1], value
        )
    table = model.summary2().tables[1]
    assert_numbers(get_line(summary, "intercept"), table.loc["Intercept"].to_list())
    assert_numbers(get_line(summary, "x"), table.loc["x"].to_list())
    assert "R² (uncentred)" in str(sw.fit(data, "y", "x", intercept=False).summary())


def test_text_with_controls(data):
    data = data.with_columns(male=pl.col("sex") == "male", z=pl.col("x") ** 2 % 7, never=0)
    fit = sw.fit(data, "y", "x", controls=["male", "never", "z"])
    summary = fit.summary()
    model = smf.ols("y ~ x + male + z", data.cast({"male": int}).to_pandas()).fit()
    for term in ("x", "male", "z"):
        assert_numbers(
            get_line(summary, f"{term} "), model.summary2().tables[1].loc[term].to_list()
        )
    assert matches_value(re.search(r"F statistic +(\S+)", str(summary))[1], model.fvalue)
    assert re.search(r"Df model +3 ", str(summary)) and set(get_line(summary, "never")) == {
        " ",
        "-",
    }
    assert "The control never is left out of 1 group" in str(summary)
    assert "of x, controlling for male, never and z, is associated" in fit.interpret()[0]
    absorbed = sw.fit(data, "y", "x", controls="z", absorb=["region", "sex"])
    adjustment = "controlling for z, region fixed effects and sex fixed effects"
    assert f"y on x, {adjustment}" in repr(absorbed) and adjustment in absorbed.interpret()[0]


def test_errors_over_time_are_named(data):
    data = data.with_row_index("t")
    assert "errors: AR(1)" in repr(sw.fit(data, "y", "x", se="ar1", order_by="t"))
    assert "errors: Newey-West;" in repr(sw.fit(data, "y", "x", se="hac", order_by="t"))
    assert "Driscoll-Kraay, 1 lag;" in repr(sw.fit(data, "y", "t", se="hac", order_by="x", lags=1))


def test_summary_of_many_groups(data):
    t = pl.int_range(pl.len())
    frame = data.with_columns(
        pl.when(t > 4).then(pl.col("y") * (t != 9)), label=pl.format("<b>{}", t % 30)
    )
    summary = sw.fit(frame, "y", "x", by="label", log="y", where=pl.col("x") > 0).summary()
    text, html = str(summary), summary._repr_html_()
    assert re.search(r"Rows dropped +5\b", text) and len(text.splitlines()) < 30
    assert "1 group with status nonpositive_y" in text and "where='\"y\" > 0'" in text
    assert get_line(summary, "<b>9 ").endswith("nonpositive_y") and "rows where x > 0." in text
    assert "&lt;b&gt;0" in html and "<b>0" not in html


def test_a_bare_fit_shows_its_intervals_without_reading_rows(b, tmp_path):
    b.with_columns(year=1960).write_parquet(path := tmp_path / "b.parquet")
    plain, grouped = sw.fit(path, "y", "x"), sw.fit(path, "y", "x", by="year")
    path.unlink()
    assert get_line(repr(plain), "x").split() == ["0.6", "0.283", "2.12", "0.124", "-0.300", "1.50"]
    assert "-0.300 1.50" in " ".join(get_line(repr(grouped), "1960 ").split())
    assert all("<td>-0.300</td><td>1.50</td>" in fit._repr_html_() for fit in (plain, grouped))


@pytest.mark.parametrize(
    ("log", "formula", "step", "change"),
    [
        (None, "y ~ x", "each additional unit of x", lambda b: b),
        ("y", "np.log(y) ~ x", "each additional unit of x", lambda b: 100 * math.expm1(b)),
        ("x", "y ~ np.log(x)", "a 1% higher x", lambda b: b * math.log(1.01)),
        ("both", "np.log(y) ~ np.log(x)", "a 1% higher x", lambda b: 100 * (1.01**b - 1)),
    ],
)
def test_interpret(data, log, formula, step, change):
    sentence = sw.fit(data, "y", "x", by="sex", log=log).interpret()[0]
    model = smf.ols(formula, data.filter(sex="female").to_pandas()).fit()
    opening, rest = sentence.split(" is associated with y that is ")
    assert opening == f"For sex = female, {step}" and "lower" not in rest
    slope, (low, high) = model.params.iloc[1], model.conf_int().iloc[1]
    elasticity = [slope] if log == "both" else []
    assert_numbers(rest, [change(slope), 95, change(low), change(high), *elasticity])
    assert ("% higher in geometric mean" in rest) == (log in ("y", "both"))
    assert ("on average" in rest) == (log in (None, "x"))


def test_interpret_dummies_dates_means_and_bad_groups(b):
    halved = pl.DataFrame(dict(g=[0, 0, 1, 1], y=[2.0, 8, 1, 4]))
    (sentence,) = sw.fit(halved, "y", "g", log="y").interpret()
    assert "g being 1 rather than 0 is associated with y that is 50% lower" in sentence
    dated = b.with_columns(pl.col("x").cast(pl.Int32).cast(pl.Date), g=pl.col("x") > 4)
    weekly, singleton = sw.fit(dated, "y", "x", by="g", per="week").interpret()
    assert "each additional week of x is associated with y that is 4.9 higher" in weekly
    assert "no association" in weekly and "no estimate" in singleton
    mean = "Overall, the mean of y is 4 (95% confidence interval: 2.48 to 5.52)."
    assert sw.fit(b, "y", None).interpret() == [mean]


def test_a_contrast_in_text(data):
    contrast = sw.contrast(data.rename({"region": "p"}), "y", "sex", by="p")
    male, female = (data.filter(region="east", sex=sex)["y"] for sex in ("male", "female"))
    test, difference = stats.ttest_ind(male, female), male.mean() - female.mean()
    low, high = test.confidence_interval()
    row = [len(male), male.mean(), female.mean(), difference, difference / test.statistic]
    row += [test.pvalue, low, high]
    assert_numbers(get_line(repr(contrast), "east"), row)
    assert "<td" in contrast._repr_html_() and "against female" in repr(contrast)
    differences, anova = (line for line in str(contrast.summary()).split("\n") if "east" in line)
    assert_numbers(differences, row)
    assert_numbers(anova, [test.statistic**2, 1, test.df, test.pvalue])
    opening, rest = contrast.interpret()[1].split(" is associated with y that is ")
    assert opening == "For p = east, sex being male rather than female"
    assert_numbers(rest, [abs(difference), 95, abs(low), abs(high)])


def test_an_adjusted_contrast(data):
    data = data.with_columns(x=pl.when(pl.int_range(pl.len()) > 3).then("x"))
    contrast = sw.contrast(data, "y", "sex", controls="x", absorb="region")
    model = smf.ols("y ~ sex + x + region", data.to_pandas()).fit()
    difference, se, _, p, low, high = model.summary2().tables[1].loc["sex[T.male]"]
    assert_numbers(" ".join(get_line(contrast, "male").split()[3:]), [difference, se, p, low, high])
    assert "than female, controlling for x and region fixed effects, is" in contrast.interpret()[0]
    assert re.search(r"Rows dropped +4\b", str(contrast.summary()))
    note = "The differences control for x and region fixed effects; the means do not."
    assert note in repr(contrast) and note in " ".join(contrast.plot().title.subtitle)
    assert numerals.format_number(low, se) in contrast.plot(kind="forest").data.values


def test_results_without_rows_can_be_shown(data):
    for by in (None, "region"):
        empty = data.clear()
        for result in (sw.fit(empty, "y", "x", by=by), sw.contrast(empty, "y", "sex", by=by)):
            assert "status" in repr(result) and "Rows used" in str(result.summary())
            assert len(result.interpret()) == result.table.height


KEYS = {
    "{a: 1, b: 6162}": [dict(a=1, b=b"ab"), dict(a=2, b=None)],
    "[1d, null]": [[timedelta(1), None], [timedelta(2)]],
    "[1, 2]": pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Int8, 2)),
    "00ff": [b"\x00\xff", b"a"],
    "1h 30m": [timedelta(minutes=90), timedelta(2)],
    "2024-01-01 00:00:00+00:00": [datetime(2024, 1, d, tzinfo=UTC) for d in (1, 2)],
    "09:30:00": [time(9, 30), time(10)],
    "1960": [1960.0, 1960.5],
    "1.50": [Decimal("1.50"), Decimal("2.25")],
    "false": [False, True],
}


def add_key(data, values, name):
    return data.with_columns(pl.Series(name, values).extend_constant(None, 1)[np.arange(300) % 3])


@pytest.mark.parametrize("label", KEYS)
def test_keys_of_any_type(data, label):
    frame = add_key(data, KEYS[label], "k")
    fit, of_key = sw.fit(frame, "y", "x", by="k"), sw.contrast(frame, "y", "k")
    for result in (fit, of_key, sw.contrast(frame, "y", "sex", by="k")):
        for shown in (result, result.summary(), result.interpret()):
            assert label in repr(shown)
    assert label in fit.plot.slopes(color="k").data.values
    assert label in of_key.plot().hconcat[0].data.values


def test_keys_of_all_types_in_the_report(data, tmp_path):
    names = [f"k{i}" for i in range(len(KEYS))]
    for name, values in zip(names, KEYS.values()):
        data = add_key(data, values, name)
    page = sw.fit(data, "y", "x", by=names).report(tmp_path / "r.html").read_text("utf-8")
    assert all(f">{label}</td>" in page for label in KEYS) and page.count("<figure>") == 6


def test_a_grouped_summary_shows_every_coefficient(data):
    data = data.with_columns(z=pl.col("x") ** 2 % 7)
    summary = sw.fit(data, "y", "x", by="sex", controls="z").summary()
    model = smf.ols("y ~ x + z", data.filter(sex="male").to_pandas()).fit()
    main, control = (line for line in str(summary).splitlines() if line.startswith("male"))
    assert_numbers(" ".join(main.split()[2:4]), [model.params.iloc[0], model.bse.iloc[0]])
    assert_numbers(control, model.summary2().tables[1].loc["z"].to_list())


@pytest.mark.parametrize(
    ("control", "name"),
    [
        (pl.col("z").log(), "log(z)"),
        (pl.col("z").log10(), "log10(z)"),
        (pl.col("x").cast(pl.Float64) ** 2 / 100, "x^2 / 100"),
        (2 * (pl.col("z") + pl.col("x")).sqrt(), "2 * sqrt(z + x)"),
        (pl.col("sex") == "male", "sex == 'male'"),
        (pl.col("z").log().alias("z"), "z"),
        (pl.col("z").log().name.suffix("_log"), "z_log"),
        (pl.col("z"), "z"),
    ],
)
def test_a_control_is_named_for_what_it_computes(data, control, name, tmp_path):
    data = data.with_columns(z=pl.col("x") ** 2 % 7 + 1)
    fit = sw.fit(data, "y", "x", controls=control)
    assert fit.tidy()["term"][-1] == name
    assert data.select(sw.slr("y", "x", controls=control)).item()["controls"][0]["term"] == name
    frame = data.with_columns(c=control.cast(pl.Float64))
    expected = smf.ols("y ~ x + c", frame.to_pandas()).fit().fittedvalues
    np.testing.assert_allclose(fit.predict(data)["predicted"], expected)
    if name != "z":
        sw.moments(data, "y", "x", controls=control).save(tmp_path / "state.parquet")
        loaded = sw.load(tmp_path / "state.parquet").fit()
        assert loaded.tidy()["term"][-1] == name
        np.testing.assert_allclose(
            loaded.predict(frame.rename(dict(c=name)))["predicted"], expected
        )


@pytest.fixture(scope="module")
def wages():
    return load_wooldridge("wage1").with_columns(cube=pl.col("exper").cast(pl.Float32) ** 3 / 7)


@pytest.mark.parametrize("controls", [["expersq"], [pl.col("exper") ** 2], ["cube", "expersq"]])
@pytest.mark.parametrize("weights", [None, "numdep"])
def test_powers_of_x_among_the_controls(wages, controls, weights):
    wages = wages.with_columns(pl.col("numdep") + 1)
    (sentence,) = sw.fit(wages, "wage", "exper", controls=controls, weights=weights).interpret()
    frame = wages.to_pandas()
    w = frame[weights] if weights else np.ones(len(frame))
    formula = "wage ~ exper + I(exper**2)" + " + I(exper**3)" * (len(controls) - 1)
    model = smf.wls(formula, frame, weights=w).fit()
    above, below = (model.predict(frame.assign(exper=frame.exper + h)) for h in (1e-4, -1e-4))
    assert "slope of wage at exper = 0" in sentence and "on average" not in sentence
    assert matches_value(find_numbers(sentence.split(", is ")[1])[0], model.params["exper"])
    assert matches_value(find_numbers(sentence)[-1], np.average(above - below, weights=w) / 2e-4)


@pytest.mark.parametrize(
    ("x", "control"),
    [
        ("exper", pl.col("exper").log()),
        ("exper", (pl.col("exper") - 10) ** 2),
        ("exper", pl.col("exper") * pl.col("educ")),
        ("female", pl.col("female") * pl.col("married")),
        ("expersq", pl.col("exper")),
    ],
)
def test_other_functions_of_x_among_the_controls(wages, x, control):
    computed = sw.fit(wages, "wage", x, controls=["educ", "married", control])
    precomputed = sw.fit(
        wages.with_columns(c=control), "wage", x, controls=["educ", "married", "c"]
    )
    for (sentence,) in (computed.interpret(), precomputed.interpret()):
        assert "That is not the slope" in sentence and "on average" not in sentence


def test_the_average_slope_of_each_group_in_duckdb(wages):
    relation = duckdb.connect().from_arrow(wages.to_arrow())
    sentence = sw.fit(relation, "wage", "exper", by="female", controls="expersq").interpret()[1]
    women = wages.filter(female=1).to_pandas()
    _, linear, square = smf.ols("wage ~ exper + expersq", women).fit().params
    assert matches_value(find_numbers(sentence)[-1], linear + 2 * square * women.exper.mean())


def test_lags_and_unrelated_controls_are_not_functions_of_x(wages):
    fit = sw.fit(wages, "wage", "exper", controls=[pl.col("exper").shift(), "tenure", "female"])
    assert "lower on average" in fit.interpret()[0]


def test_sentences_state_weights_logs_and_interactions(wages):
    def interpret(call, *arguments, **options):
        return call(wages.filter(pl.col("educ") > 0), *arguments, **options).interpret()[0]

    assert "weighted by educ" in interpret(sw.fit, "wage", None, weights="educ")
    assert "weighted by educ" in interpret(sw.contrast, "wage", "female", weights="educ")
    assert "lower in geometric mean" in interpret(sw.contrast, "wage", "female", log="y")
    assert "with log(wage) that is" in interpret(sw.fit, pl.col("wage").log(), "educ")
    assert "rather than" not in interpret(sw.fit, "wage", "female", intercept=False)
    interaction = ["educ", pl.col("female") * pl.col("educ")]
    assert "not the average difference" in interpret(
        sw.contrast, "wage", "female", controls=interaction
    )


def test_ambiguous_labels_are_distinct():
    keys = pl.DataFrame(dict(k=["", " ", None, "null", '"null"', "a", "a ", "a\nb", "a b"]))
    labels = join_keys(keys)
    assert labels.n_unique() == keys.height and labels[:4].to_list() == [
        '""',
        '" "',
        "null",
        '"null"',
    ]
    assert join_keys(pl.DataFrame(dict(k=["مصر"])), ["k"])[0] == "k = مصر\u200e"


@pytest.mark.parametrize("template", ["{0}{0}{1} {2}", "{1} {0}{2}{0}", "{0}{1}{0}{2}{0}"])
def test_long_labels_are_abbreviated_to_what_differs(template):
    words = itertools.product(["east", "west"], range(12))
    keys = [template.format("a rather long common part ", *pair) for pair in words]
    labels = build_labels(pl.DataFrame(dict(k=keys)))
    assert labels.n_unique() == 24 and labels.str.len_chars().max() <= 34
    assert not labels.str.contains(r"\(\d+\)$").any()
