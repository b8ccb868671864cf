"""Text controls as dummies, against statsmodels' `C()`."""

import pickle

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from interfaces import Interface
from references import approx, load_wooldridge

import slopewise as sw

# Text that SQL would have to escape. It sorts last.
WEST = 'west\'s \\ "é" {0}'
CONTROLS = ["region", "exper", "sex"]
TERMS = [
    "intercept",
    "slope",
    "region=north",
    "region=south",
    f"region={WEST}",
    "exper",
    "sex=male",
]


@pytest.fixture(scope="module")
def wages():
    frame = load_wooldridge("wage1")
    code = pl.col("northcen") + 2 * pl.col("south") + 3 * pl.col("west")
    region = code.replace_strict(dict(enumerate(["east", "north", "south", WEST])))
    return frame.select(
        "wage",
        "educ",
        "exper",
        "married",
        region=pl.when(pl.col("tenure") != 7).then(region),
        sex=pl.col("female").replace_strict({0: "male", 1: "female"}),
    )


def fit_statsmodels(frame, formula="wage ~ educ + C(region) + exper + C(sex)", **options):
    return smf.ols(formula, frame.drop_nulls().to_pandas()).fit(use_t=True, **options)


def assert_terms_match(fit, expected):
    table = fit.tidy()
    for term, estimate, se in table.select("term", "estimate", "se").rows():
        name = "C({})[T.{}]".format(*term.split("=")) if "=" in term else term
        name = dict(intercept="Intercept", slope="educ").get(name, name)
        assert (estimate, se) == approx((expected.params[name], expected.bse[name]))
    assert table["term"].to_list() == TERMS


@pytest.mark.parametrize(
    "source",
    [
        "frame",
        "parquet",
        "relation",
        "csv",
        "pandas",
        pytest.param("spark", marks=pytest.mark.spark),
    ],
)
def test_every_source_equals_statsmodels(wages, source, request, tmp_path):
    data = Interface(source, request, tmp_path).data(wages)
    if source == "csv":
        wages.write_csv(data := tmp_path / "wages.csv")
    if source == "pandas":
        data = wages.to_pandas().astype({"region": "category"})
    fit = sw.fit(data, "wage", "educ", controls=CONTROLS, se="hc1")
    assert_terms_match(fit, fit_statsmodels(wages, cov_type="HC1"))
    assert fit.table["n_dropped"].item() == wages["region"].null_count() > 0


def test_an_enum_keeps_its_order_and_text_ignores_case(wages):
    frame = wages.with_columns(
        pl.col("region").replace("south", "South").cast(pl.Categorical),
        pl.col("sex").cast(pl.Enum(["unused", "male", "female"])),
    )
    terms = sw.fit(frame, "wage", "educ", controls=["region", "sex"]).tidy()["term"]
    assert terms[2:].to_list() == ["region=north", "region=South", f"region={WEST}", "sex=female"]


@pytest.mark.parametrize("source", ["frame", "relation"])
def test_later_calls_use_the_dummies(wages, source, request, tmp_path):
    data, expected = Interface(source, request, tmp_path).data(wages), fit_statsmodels(wages)
    fit = sw.fit(data, "wage", "educ", controls=CONTROLS)
    augmented = fit.augment().lazy().collect()
    assert augmented["region"].equals(wages["region"])
    assert augmented["residual"].drop_nulls().to_numpy() == approx(
        expected.resid.to_numpy(), abs=1e-10
    )
    assert "region=south" in str(fit.summary()) and fit.interpret()
    restored = pickle.loads(pickle.dumps(fit))
    assert_terms_match(restored, expected)
    predictions = restored.predict(wages.drop_nulls())["predicted"]
    assert predictions.to_numpy() == approx(expected.fittedvalues.to_numpy())
    unseen = wages.head(2).with_columns(region=pl.Series(["moon", None]))
    assert restored.predict(unseen)["predicted"].to_list() == [None, None]


@pytest.mark.parametrize("missing", ["east", "south"])
def test_a_group_that_lacks_a_level(wages, missing):
    frame = wages.filter((pl.col("married") == 1) | (pl.col("region") != missing)).drop_nulls()
    fit = sw.fit(frame, "wage", "educ", "married", controls=CONTROLS)
    expected = fit_statsmodels(frame.filter(married=0))
    terms = fit.tidy().filter(married=0)
    assert terms["se"][1] == approx(expected.bse["educ"])
    null_terms = ["region=south"] if missing == "south" else [TERMS[0], *TERMS[2:5]]
    assert terms.filter(pl.col("estimate").is_null())["term"].to_list() == null_terms
    new = wages.filter(married=0).drop_nulls()
    predictions = fit.predict(new)["predicted"]
    assert predictions.is_null().equals(new["region"] == missing)
    assert predictions.drop_nulls().to_numpy() == approx(expected.fittedvalues.to_numpy())


def test_without_an_intercept_the_first_text_control_keeps_every_level(wages):
    fit = sw.fit(wages, "wage", "educ", controls=["region", "sex"], intercept=False)
    expected = fit_statsmodels(wages, "wage ~ 0 + C(region) + C(sex) + educ").params.to_numpy()
    assert fit.tidy()["estimate"].to_numpy() == approx(np.roll(expected, 1))


def test_a_single_level_or_none(wages):
    fit = sw.fit(wages, "wage", "educ", controls="sex", where="sex = 'male'")
    assert fit.table["slope"].item() == approx(
        fit_statsmodels(wages.filter(sex="male").drop("region"), "wage ~ educ").params["educ"]
    )
    assert (
        sw.fit(wages.clear(), "wage", "educ", controls="sex").table["status"].item()
        == "too_few_rows"
    )


def test_a_contrast_takes_text_controls(wages):
    result = sw.contrast(wages, "wage", "sex", controls=["region", "educ", "exper"])
    expected = fit_statsmodels(wages)
    assert result.table.select("difference", "se").row(0) == approx(
        (expected.params["C(sex)[T.male]"], expected.bse["C(sex)[T.male]"])
    )
    assert pickle.loads(pickle.dumps(result)).lift()["low"].item() > 0


def test_the_limit_is_fifty_columns(wages):
    frame = wages.with_columns(code=(pl.int_range(pl.len()) % 51).cast(pl.String)).drop("region")
    expected = fit_statsmodels(frame, "wage ~ educ + C(code)")
    fit = sw.fit(frame, "wage", "educ", controls="code")
    assert fit.table["slope_se"].item() == approx(expected.bse["educ"])
    with pytest.raises(sw.SlopewiseError, match=r"at most 50.*'code' has more than 50 levels"):
        sw.fit(frame, "wage", "educ", controls=["code", "exper"])


def test_unsupported_combinations_raise(wages):
    for call in (
        lambda: wages.select(sw.slr("wage", "educ", controls="sex")),
        lambda: sw.moments(wages, "wage", "educ", controls="sex"),
        lambda: sw.rolling(wages, "wage", "educ", order_by="exper", window=9, controls="sex"),
    ):
        with pytest.raises(sw.SlopewiseError, match=r"'sex' is text.*slr\(\).*use fit"):
            call()


@pytest.mark.parametrize(
    ("values", "message"), [("1 2 3x 4", "has '3x' on line 4"), ("a b NA a", "among text labels")]
)
def test_an_ambiguous_csv_control_raises(tmp_path, values, message):
    pl.DataFrame(dict(y=[1, 3, 2, 5], x=range(4), z=values.split())).write_csv(tmp_path / "a.csv")
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(tmp_path / "a.csv", "y", "x", controls="z")
