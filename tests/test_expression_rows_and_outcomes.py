"""`slr_residual`, `slr_fitted` and several outcomes, against statsmodels on Wooldridge's wages."""

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal
from references import approx, assert_matches, fit_ols, fit_statsmodels, load_wooldridge

import slopewise as sw
from slopewise import slr, slr_fitted, slr_residual

ENGINES = pytest.mark.parametrize("engine", ["eager", "in-memory", "streaming"])


@pytest.fixture(scope="module")
def wages():
    return load_wooldridge("wage1").with_columns(g=pl.col("female") + 2 * pl.col("married"))


def run_query(frame, engine, query):
    return query(frame) if engine == "eager" else query(frame.lazy()).collect(engine=engine)


@ENGINES
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(controls=["exper", "tenure"], weights="exper", se="hc3"),
        dict(intercept=False, log="y"),
    ],
    ids=str,
)
def test_residuals_and_fitted_values(wages, engine, options, monkeypatch):
    monkeypatch.setattr("slopewise.numeric.listed_rows._BLOCK_ROWS", 100)
    values = [
        function("wage", "educ", **options).over("g") for function in (slr_residual, slr_fitted)
    ]
    table = run_query(wages, engine, lambda frame: frame.with_columns(values))
    for rows in table.partition_by("g"):
        design = rows.select("educ", *options.get("controls", ())).to_numpy()
        if options.get("intercept", True):
            design = np.column_stack([design, np.ones(rows.height)])
        y = (rows["wage"].log() if "log" in options else rows["wage"]).to_numpy()
        result = fit_statsmodels(y, design.astype(float), rows, **options)
        assert rows["slr_residual"].to_numpy() == approx(result.resid, 0, 1e-10)
        assert rows["slr_fitted"].to_numpy() == approx(result.fittedvalues, 0, 1e-10)


@ENGINES
def test_dropped_rows_and_groups_without_a_fit_give_null(b, engine):
    dirty = pl.DataFrame({"x": [100.0, None, 6, 7], "y": [None, 50.0, np.nan, np.inf]})
    frame = pl.concat(
        [
            pl.concat([dirty, b]).with_columns(g=None),
            b.with_columns(x=1.0, g=pl.lit("constant")),
            dirty.with_columns(g=pl.lit("empty")),
        ],
        how="vertical_relaxed",
    )
    residual = slr_residual("y", "x").over("g")
    actual = run_query(frame, engine, lambda f: f.select(residual))["slr_residual"]
    assert actual[4:9].to_list() == approx([-0.8, 0.6, 1.0, -0.6, -0.2])
    assert actual.count() == 5
    assert run_query(frame.clear(), engine, lambda f: f.select(residual)).height == 0
    assert run_query(b.clear(), engine, lambda f: f.select(slr_fitted("y", "x"))).height == 0


@ENGINES
def test_residuals_without_a_window_and_in_an_aggregation(wages, engine):
    expected = fit_ols(wages, "wage", "educ").resid
    whole = run_query(wages, engine, lambda f: f.with_columns(slr_residual("wage", "educ")))
    assert whole["slr_residual"].to_numpy() == approx(expected, 0, 1e-10)
    squares = (slr_residual("wage", pl.col("educ") + 1) ** 2).sum()
    sums = run_query(wages, engine, lambda f: f.group_by("g").agg(squares).sort("g"))
    assert sums["slr_residual"].to_list() == approx(
        [fit_ols(rows, "wage", "educ").ssr for rows in wages.sort("g").partition_by("g")]
    )


@ENGINES
@pytest.mark.parametrize("y", [["wage", "lwage"], cs.ends_with("wage")], ids=["list", "selector"])
def test_several_outcomes_each_drop_their_own_rows(wages, engine, y):
    frame = wages.with_columns(pl.when(pl.col("tenure") > 0).then("lwage"))
    table = run_query(frame, engine, lambda f: f.group_by("g").agg(slr(y, "educ")))
    assert table.columns == ["g", "wage", "lwage"]
    for g, *results in table.iter_rows():
        for name, row in zip(("wage", "lwage"), results):
            assert_matches(row, fit_ols(frame.filter(g=g).drop_nulls(name), name, "educ"))
    residuals = run_query(frame, engine, lambda f: f.select(slr_residual(y, "educ").over("g")))
    assert residuals.columns == ["wage_residual", "lwage_residual"]
    assert residuals["lwage_residual"].count() == frame["lwage"].count()


@ENGINES
def test_a_selector_as_controls(wages, engine):
    def fit(controls):
        fits = slr(["wage", "lwage"], "educ", controls=controls)
        return run_query(wages, engine, lambda f: f.group_by("g").agg(fits).sort("g"))

    assert_frame_equal(
        fit([cs.starts_with("exper"), "tenure"]), fit(["exper", "expersq", "tenure"])
    )


@pytest.mark.parametrize("x", [["educ", "exper"], cs.starts_with("e")], ids=["list", "selector"])
def test_several_regressors_are_rejected(wages, x):
    with pytest.raises(sw.SlopewiseError, match=r"controls=.*each"):
        wages.select(slr("wage", x))
