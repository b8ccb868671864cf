"""`shared_effects`, against the one regression on all the dummies and interactions."""

import pickle

import numpy as np
import polars as pl
import pytest
from references import PANEL, approx, build_dummies, fit_statsmodels, load_wooldridge

import slopewise as sw

MODEL = dict(y="y", x="x", by="g", shared_effects="t")


@pytest.fixture(scope="module")
def counties():
    """Crime rates of 24 counties over 7 years, unbalanced, in 6 groups."""
    rows = load_wooldridge("crime4").head(24 * 7).sample(fraction=0.9, seed=0)
    return rows.select(
        "county", g=pl.col("county").rank("dense") % 6, t="year", y="lcrmrte", x="lprbarr",
        z="lpolpc", w="density", mixed=pl.int_range(pl.len()) % 11,
    )  # fmt: skip


def fit_dummy_regression(frame, controls=(), **options):
    """The coefficients start with each group's slope, then each control's for each group."""
    groups = build_dummies(frame["g"])
    interactions = [groups * frame[name].to_numpy()[:, None] for name in ("x", *controls)]
    design = np.hstack([*interactions, groups, build_dummies(frame["t"])[:, 1:]])
    return fit_statsmodels(frame["y"].to_numpy(), design, frame, **options)


def test_the_small_panel(facade):
    table = facade.table(PANEL, by="unit", shared_effects="t")
    assert table["slope"].to_list() == approx([0.9656231, 1.6003683, 1.0936157], 0, 1e-7)
    assert table["slope_se"].to_list() == approx([0.2636007, 0.1353337, 0.1758608], 0, 1e-7)
    assert table["df"].to_list() == [3] * 3 and table["intercept"].null_count() == 3


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("extra", [{}, dict(controls=["z"], weights="w")], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        *({"se": se} for se in ("classical", "hc0", "hc1", "hc2", "hc3")),
        *(dict(cluster=c, se=se) for c in ("t", "county", "mixed") for se in ("cr1", "cr3")),
    ],
    ids=str,
)
def test_equals_the_regression_on_dummies(counties, options, extra, is_sparse, monkeypatch):
    if is_sparse:
        monkeypatch.setattr("slopewise.numeric.joint_regression._MIN_DENSITY", 1e9)
        monkeypatch.setattr("slopewise.numeric.joint_regression._CHUNK_ENTRIES", 30)
        monkeypatch.setattr("slopewise.numeric.joint_regression.MAX_DENSE_ENTRIES", 30)
    fit = sw.fit(counties, **MODEL, **options, **extra)
    result = fit_dummy_regression(counties, **options, **extra)
    terms = fit.tidy().sort("term", "g")
    assert terms["estimate"].to_numpy() == approx(result.params[: terms.height])
    assert terms["se"].to_numpy() == approx(result.bse[: terms.height], 1e-7)
    assert terms["p"].to_numpy() == approx(result.pvalues[: terms.height], 1e-6)
    assert fit.table["sigma"].to_list() == approx([np.sqrt(result.scale)] * 6)
    assert fit.table["ss_residual"].sum() == approx(result.ssr)


def test_later_calls_use_the_joint_residuals(counties):
    fit, result = sw.fit(counties, **MODEL), fit_dummy_regression(counties)
    rows = fit.augment().collect()
    assert rows["residual"].to_numpy() == approx(result.resid, 0, 1e-10)
    assert rows["fitted"].to_numpy() == approx(result.fittedvalues)
    means = counties.group_by("g").agg(pl.mean("y")).sort("g")["y"]
    assert fit.table["y_mean"].to_list() == approx(means.to_list())
    assert fit.diagnose()["f"].to_numpy() == approx(result.tvalues[:6] ** 2)
    assert pickle.loads(pickle.dumps(fit)).table.equals(fit.table)


def test_a_regressor_that_all_groups_share_is_collinear(counties):
    frame = counties.with_columns(national=pl.col("t").cast(pl.Float64).sin())
    table = sw.fit(frame, **MODEL | dict(x="national")).table
    assert table["status"].to_list() == ["collinear_x"] * 6 and table["slope"].null_count() == 6
    terms = sw.fit(frame, **MODEL, controls="national").tidy()
    assert terms["estimate"].is_null().to_list() == [False, True] * 6
    expected = fit_dummy_regression(frame, ["national"]).bse[:6]
    assert terms.filter(term="slope")["se"].to_numpy() == approx(expected, 1e-7)


def test_bad_groups_and_rows_do_not_affect_the_others(counties):
    frame = counties.with_columns(pl.col("y").exp(), pl.col("g").cast(pl.Int64))
    extra = [
        frame.head(7).with_columns(g=-1, y=-pl.col("y")),
        frame.head(7).with_columns(g=-2, t=None),
        frame.head(1).with_columns(g=-3),
        frame.head(5).with_columns(g=-4, t=pl.int_range(5)),
    ]
    table = sw.fit(pl.concat([frame, *extra], how="vertical_relaxed"), **MODEL, log="y").table
    assert table["status"][:4].to_list() == ["collinear_x", *["too_few_rows"] * 2, "nonpositive_y"]
    assert table["slope_se"][4:].to_numpy() == approx(fit_dummy_regression(counties).bse[:6])
    assert sw.fit(frame.clear(), **MODEL, se="hc1").table.is_empty()


def test_no_inference_for_exact_fits_and_single_clusters(counties):
    exact = counties.with_columns(y=pl.col("x") * (pl.col("g") + 1) + pl.col("t").sqrt())
    table = sw.fit(exact, **MODEL).table
    assert table["slope"].to_list() == approx([1, 2, 3, 4, 5, 6])
    assert set(table["status"]) == {"perfect_fit"}
    for se in ("cr1", "cr3"):
        assert set(sw.fit(counties, **MODEL, cluster="g", se=se).table["status"]) == {
            "no_inference"
        }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(by=None), "needs by"),
        (dict(absorb="county"), "cannot be combined with absorb"),
        (dict(se="hac", order_by="t"), "cannot be combined with se='hac'"),
        (dict(cluster=["t", "county"]), "cannot be combined with cluster"),
        (dict(shared_effects=["t", "county"]), "one column"),
        (dict(by="county", absorb="t", shared_effects=None), "use shared_effects='t'"),
    ],
)
def test_unsupported_combinations(counties, options, message):
    with pytest.raises(sw.SlopewiseError, match=message):
        sw.fit(counties, **MODEL | options)


def test_too_many_levels():
    frame = pl.DataFrame(dict(g=np.arange(5_001) % 2, t=range(5_001), x=1.0, y=1.0))
    with pytest.raises(sw.SlopewiseError, match="5,001 values, and at most 5,000"):
        sw.fit(frame, **MODEL)


def test_the_average_slope_allows_for_the_error_of_the_effects():
    """Synthetic stores whose prices move together, so their slopes share most of an error."""
    random, (t, g) = np.random.default_rng(0), np.divmod(np.arange(30 * 20), 30)
    frame = pl.DataFrame(dict(g=g, t=t, x=3 * random.normal(size=20)[t] + random.normal(size=600)))
    frame = frame.with_columns(y=random.normal(size=600))
    result, weights = fit_dummy_regression(frame), np.full(30, 1 / 30)
    expected = np.sqrt(weights @ result.cov_params()[:30, :30] @ weights)
    fit = sw.fit(frame, **MODEL)
    assert fit.table["slope"].std() / np.sqrt(30) < expected / 2
    assert fit.pool()["se"][0] == approx(expected, 0.1)
    with pytest.raises(sw.SlopewiseError, match="equal_variance"):
        fit.compare(equal_variance=True)
