"""Controls, against statsmodels and exact fractions."""

from fractions import Fraction

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from references import (
    PANEL,
    approx,
    assert_matches,
    fit_statsmodels,
    get_term_statistics,
    load_wooldridge,
)
from statsmodels.stats import diagnostic, outliers_influence

import slopewise as sw

CONTROLS = ["exper", "tenure", "female"]


@pytest.fixture(scope="module")
def wages():
    frame = load_wooldridge("wage1").rename({"wage": "y", "educ": "x"})
    return frame.with_columns(
        w=pl.col("numdep") + 1, t=pl.int_range(pl.len()), c=pl.int_range(pl.len()) % 23
    )


def regress(frame, controls=CONTROLS, intercept=True, **options):
    design = frame.select("x", *controls).to_numpy().astype(float)
    design = sm.add_constant(design) if intercept else design
    return fit_statsmodels(frame["y"].to_numpy(), design, frame, **options)


def assert_controls(row, result, names):
    if "controls" not in row:  # SQL gives the slope alone
        return
    assert [control["term"] for control in row["controls"]] == names
    for position, control in enumerate(row["controls"], len(result.params) - len(names)):
        assert list(control.values())[1:] == approx(
            list(get_term_statistics(result, position).values())
        )


def test_published_values(anywhere):
    row = anywhere.row(PANEL, controls=["z"])
    actual = [row[name] for name in ("slope", "slope_se", "intercept", "intercept_se", "r2")]
    assert actual == approx([1.3771626, 0.1356903, 0.3656286, 0.7025243, 0.9237432], 1e-6)
    row = anywhere.row(PANEL, controls=["z"], se="hc3")
    assert [row["slope_se"], row["intercept_se"]] == approx([0.1474356, 0.5211153], 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": False, "se": "hc2"},
        {"se": "hc3", "weights": "w"},
        {"cluster": "c", "weights": "w"},
        {"cluster": ["c", "w"], "intercept": False},
        {"se": "hac", "order_by": "t", "lags": 4},
    ],
    ids=str,
)
def test_every_statistic(anywhere, wages, options):
    dirty = pl.concat([wages, wages.head(2).with_columns(exper=None)], how="vertical_relaxed")
    row, result = anywhere.row(dirty, controls=CONTROLS, **options), regress(wages, **options)
    terms = ("intercept", "slope") if options.get("intercept", True) else ("slope",)
    assert_matches(row, result, terms)
    assert_controls(row, result, CONTROLS)
    assert row["n_dropped"] == 2
    if "weights" not in options:
        assert row["x_sd"] == approx(wages["x"].std())


@pytest.mark.parametrize("options", [{}, {"se": "hc1"}, {"intercept": False}], ids=str)
def test_idle_controls_are_left_out(anywhere, wages, options):
    frame = wages.with_columns(zero=0, sum=0.1 * pl.col("exper") + 0.3 * pl.col("tenure"), same=0.1)
    names = (
        ["exper", "zero", "tenure", "sum"]
        if options.get("intercept") is False
        else ["same", "exper", "tenure", "sum"]
    )
    row = anywhere.row(frame, controls=names, **options)
    result = regress(wages, ["exper", "tenure"], **options)
    assert_matches(row, result, ("slope",) if "zero" in names else ("intercept", "slope"))
    for control in row.get("controls", []):
        statistics = list(control.values())[1:]
        assert all((v is None) == (control["term"] not in ("exper", "tenure")) for v in statistics)


def test_a_collinear_x_is_never_ok(anywhere):
    random, groups = np.random.default_rng(0), 300
    g = np.repeat(np.arange(groups), random.integers(6, 60, groups))
    sizes = 10.0 ** random.integers(-8, 9, (3, groups))[:, g]
    offsets = 10.0 ** random.integers(-1, 9, (3, groups))[:, g] * (g % 2)
    a, b, c = (random.normal(size=(3, len(g))) + offsets) * sizes
    x = a / sizes[0] * 0.3 - b / sizes[1] * 1.7 + c / sizes[2]
    frame = pl.DataFrame(dict(g=g, a=a, b=b, c=c, x=x, y=random.normal(size=len(g))))
    table = anywhere.table(frame, by="g", controls=["a", "b", "c"])
    assert table["slope"].count() == 0
    plain = table if anywhere.is_facade else table.filter(pl.col("g") % 2 == 0)
    assert plain["status"].unique().to_list() == ["collinear_x"]


def exact_regression(frame, names):
    """The coefficients and errors of the constant and the named columns, in fractions."""
    rows = [[Fraction(1), *map(Fraction, row)] for row in frame.select(*names, "y").rows()]
    k = len(names) + 1
    sums = [[sum(row[i] * row[j] for row in rows) for j in range(k + 1)] for i in range(k + 1)]
    table = [row + [Fraction(i == j) for j in range(k)] for i, row in enumerate(sums)]
    for i in range(k):
        pivot = table[i] = [value / table[i][i] for value in table[i]]
        table = [
            row if row is pivot else [v - row[i] * p for v, p in zip(row, pivot)] for row in table
        ]
    variance = table[k][k] / (len(rows) - k)
    return [
        (float(row[k]), float(variance * row[k + 1 + i]) ** 0.5) for i, row in enumerate(table[:k])
    ]


def hard_designs():
    random = np.random.default_rng(1)
    u, v, e, noise = random.normal(size=(4, 80))
    age, year = random.integers(18, 70, 80), random.integers(2000, 2021, 80)
    return {
        "ages": dict(x=age, a=age**2, b=age**3, y=age * 0.1 + noise),
        "years": dict(x=u, a=year, b=year**2, c=year**3, y=u + (year - 2010) ** 3 / 99 + noise),
        "near x": dict(x=u + 1e-6 * e, a=u, b=v, y=u + noise),
        "near control": dict(x=v + e, a=u, b=u + 1e-7 * e, y=v + e + noise),
        "offsets": dict(x=1e9 + u, a=1e12 + v + u, b=e - 1e7, y=1e10 + u + v + noise),
        "ticks": dict(x=u + age / 9, a=1_700_000_000_000_000_000 + age, y=u + age + noise),
        "tight": dict(x=u, a=v, y=u + 3 * v + 1e-6 * noise),
    }


def assert_exact(row, frame, digits):
    controls = [name for name in frame.columns if name not in "xy"]
    actual = [(row["intercept"], row["intercept_se"]), (row["slope"], row["slope_se"])]
    actual += [(control["estimate"], control["se"]) for control in row.get("controls", [])]
    for (estimate, se), (true, true_se) in zip(actual, exact_regression(frame, ["x", *controls])):
        assert estimate is None or estimate == approx(true, 10**-digits, 10**-digits * true_se * 9)
        assert se is None or se == approx(true_se, 10**-digits)


@pytest.mark.parametrize("name", hard_designs())
def test_digits(anywhere, name):
    frame = pl.DataFrame(hard_designs()[name])
    row = anywhere.row(frame, controls=[c for c in frame.columns if c not in "xy"])
    assert_exact(row, frame, 9 if anywhere.is_facade else 4)
    assert row["status"] == "ok" or (not anywhere.is_facade and name != "ages")
    assert row["status"] != "ok" or row["df"] == frame.height - frame.width


@pytest.mark.parametrize("name", hard_designs())
def test_digits_survive_merging(name):
    frame = pl.DataFrame(hard_designs()[name])
    controls = [c for c in frame.columns if c not in "xy"]
    parts = frame.with_columns(part=pl.int_range(pl.len()).sqrt().cast(pl.Int32))
    row = sw.fit(parts, "y", "x", controls=controls, cluster="part").table.row(0, named=True)
    assert row["slope"] == approx(exact_regression(frame, ["x", *controls])[1][0], 1e-8)


def test_a_dummy_for_one_row_leaves_the_slope_its_error(anywhere, wages):
    frame = wages.with_columns(only=pl.col("t") == 0)
    row = anywhere.row(frame, controls=["exper", "only"], se="hc3")
    assert row["slope_se"] == approx(regress(wages[1:], ["exper"], se="hc3").bse[1])


@pytest.mark.parametrize(
    "options", [{}, {"weights": "w", "se": "hc1"}, {"intercept": False}], ids=str
)
def test_what_hangs_on_a_fit(wages, options):
    fit, result = sw.fit(wages, "y", "x", controls=CONTROLS, **options), regress(wages, **options)
    assert fit.tidy()["term"].to_list()[-4:] == ["slope", *CONTROLS]
    assert fit.tidy().select("estimate", "se").to_numpy() == approx(
        np.c_[result.params, result.bse]
    )
    assert fit.test(slope=0.5)["p"][0] == approx(
        result.t_test((np.eye(len(result.params))[-4], 0.5)).pvalue
    )
    expected = result.get_prediction().summary_frame().drop(columns="mean_se").to_numpy()
    assert fit.predict(wages).drop(wages.columns).to_numpy() == approx(expected, 1e-8, 1e-10)

    whitened = sm.OLS(result.model.wendog, result.model.wexog).fit()
    influence, rows = outliers_influence.OLSInfluence(whitened), fit.augment().collect()
    assert rows["residual"].to_numpy() == approx(result.resid, 1e-8, 1e-10)
    assert rows["leverage"].to_numpy() == approx(influence.hat_matrix_diag)
    assert rows["cooks_d"].to_numpy() == approx(influence.cooks_distance[0])

    actual = fit.diagnose().row(0, named=True)
    pagan = diagnostic.het_breuschpagan(result.wresid, sm.add_constant(result.model.exog))
    expected = dict(
        f=result.fvalue,
        f_p=result.f_pvalue,
        aic=result.aic,
        condition_number=result.condition_number,
    )
    expected |= dict(breusch_pagan=pagan[0], breusch_pagan_p=pagan[1])
    assert {name: actual[name] for name in expected} == approx(expected)


def test_expressions_and_times_as_controls(wages):
    frame = wages.with_columns(day=pl.col("exper").cast(pl.Date), x2=pl.col("x") ** 2)
    fit = sw.fit(frame, "y", "x", controls=[pl.col("x") ** 2, "day"], per="Week")
    result = regress(frame.with_columns(week=pl.col("exper") / 7), ["x2", "week"])
    assert_controls(fit.table.row(0, named=True), result, ["x^2", "day"])
    assert fit.predict(frame.select("x", "day"))["predicted"].to_numpy() == approx(
        result.fittedvalues
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(controls=["z"] * 51), "at most 50"),
        (dict(controls=["z", "y"]), "y='y' is among the controls"),
        (dict(controls=pl.col("x").alias("other")), "x='x' is among the controls"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(PANEL, "y", "x", **options)
    with pytest.raises(sw.SlopewiseError, match=message):
        PANEL.select(sw.slr("y", "x", **options))


@pytest.mark.parametrize("sums", [1, 2])
def test_twenty_correlated_controls(sums):
    random = np.random.default_rng(0)
    columns = random.normal(size=(60, 20))
    for _ in range(sums):
        columns = columns.cumsum(axis=1)
    frame = pl.DataFrame(columns + 100)
    names, (x, y) = frame.columns, random.normal(size=(2, 60))
    frame = frame.with_columns(x=x, y=y, c=np.arange(60) % 7)
    result = regress(frame, names)
    rows = [
        frame.select(sw.slr("y", "x", controls=names)).to_series().item(),
        sw.fit(frame, "y", "x", controls=names).table.row(0, named=True),
    ]
    for row in rows:
        assert (row["slope"], row["slope_se"]) == approx((result.params[1], result.bse[1]), 1e-7)
    merged = sw.fit(frame, "y", "x", controls=names, cluster="c").table
    assert merged["slope"].item() == approx(result.params[1])


def test_an_outlier_in_a_control_leaves_the_slope_its_error(anywhere, wages):
    frame = wages.with_columns(tenure=wages["tenure"].clone().scatter(0, 9_999_999))
    row = anywhere.row(frame, controls=CONTROLS, se="hc1")
    assert row["slope_se"] == approx(regress(frame, se="hc1").bse[1])


def test_new_rows_do_not_recompute_a_statistic(wages):
    centred = (pl.col("exper") - pl.col("exper").mean()).alias("centred")
    fit = sw.fit(wages, "y", "x", controls=centred)
    with pytest.raises(sw.SlopewiseError, match="depends on other rows"):
        fit.predict(wages.head(2))
    predicted = fit.predict(wages.with_columns(centred).head(2))["predicted"]
    assert predicted.to_numpy() == approx(regress(wages, ["exper"]).fittedvalues[:2])
