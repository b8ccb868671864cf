"""CR3, the default with clusters: its values, size, width and power, and when it is undefined."""

import numpy as np
import polars as pl
import pyfixest
import pytest
from references import PANEL, approx, load_wooldridge

import slopewise as sw

DRAWS = 2_000
CLUSTER_TYPES = pytest.mark.parametrize("se", ["cr1", "cr3"])


def test_the_default_is_the_jackknife(anywhere):
    row = anywhere.row(PANEL, cluster="unit")
    assert (row["slope_se"], row["df"]) == (approx(0.239072, 3e-6), 2)
    assert anywhere.row(PANEL, cluster="unit", se="cr3")["slope_se"] == approx(row["slope_se"])


def test_stored_moments_serve_both_estimators(tmp_path):
    sw.moments(PANEL, "y", "x", cluster="unit").save(tmp_path / "state.parquet")
    PANEL.write_parquet(tmp_path / "rows.parquet")
    stored = sw.load(tmp_path / "state.parquet")
    for options in ({}, {"se": "cr1"}):
        expected = approx(sw.fit(PANEL, "y", "x", cluster="unit", **options).table["slope_se"][0])
        refreshed = sw.refresh(
            tmp_path / "refreshed", tmp_path / "rows.parquet", "y", "x", cluster="unit", **options
        )
        assert stored.fit(**options).table["slope_se"][0] == expected
        assert refreshed.table["slope_se"][0] == expected


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("lcrmrte ~ lprbarr", {}),
        ("lcrmrte ~ lprbarr + lpolpc + ldensity", dict(controls=["lpolpc", "ldensity"])),
        ("lcrmrte ~ lprbarr + lpolpc", dict(controls="lpolpc", weights="density")),
        ("lcrmrte ~ lprbarr + lpolpc | county", dict(controls="lpolpc", absorb="county")),
    ],
)
def test_equals_pyfixest_on_county_crime_rates(facade, formula, options):
    counties = load_wooldridge("crime4").filter(pl.col("county") < 60)
    expected = pyfixest.feols(
        formula, counties.to_pandas(), vcov={"CRV3": "county"}, weights=options.get("weights")
    )
    terms = facade.fit(counties, "lcrmrte", "lprbarr", cluster="county", **options).tidy()
    assert terms["se"].to_numpy() == approx(expected.se().to_numpy(), 1e-7)
    assert terms["p"].to_numpy() == approx(expected.pvalue().to_numpy(), 1e-5, 1e-12)


def draw_clustered_samples(sizes, slope=0.0):
    """Synthetic samples in which x and y each have a cluster effect."""
    random, cluster = np.random.default_rng(7), np.repeat(np.arange(len(sizes)), sizes)
    x, error = (
        random.normal(size=(DRAWS, len(sizes)))[:, cluster]
        + random.normal(size=(DRAWS, len(cluster)))
        for _ in range(2)
    )
    columns = dict(draw=np.repeat(np.arange(DRAWS), len(cluster)), c=np.tile(cluster, DRAWS))
    return pl.DataFrame(columns | dict(x=x.ravel(), y=(slope * x + error).ravel()))


@pytest.mark.parametrize(
    ("sizes", "max_width", "min_power"),
    [
        (np.geomspace(300, 5, 10).astype(int), 1.3, 0.5),
        (np.ceil(200 / np.arange(1, 51)).astype(int), 1.1, 0.9),
        ([10] * 40, 1.15, 0.99),
    ],
    ids=["ten unequal", "zipf", "balanced"],
)
def test_coverage_width_and_power(sizes, max_width, min_power):
    table = sw.fit(draw_clustered_samples(sizes, 0.5), "y", "x", "draw", cluster="c").table
    coverage = ((table["slope_low"] < 0.5) & (table["slope_high"] > 0.5)).mean()
    width = (table["slope_high"] - table["slope_low"]).median() / (3.92 * table["slope"].std())
    power = (table["slope_p"] < 0.05).mean()
    assert 0.93 <= coverage <= 0.985 and width <= max_width and power >= min_power


@CLUSTER_TYPES
@pytest.mark.parametrize("absorb", [None, "unit", "t", ["unit", "t"]], ids=str)
def test_one_treated_cluster_has_no_inference(anywhere, se, absorb):
    frame = PANEL.with_columns(x=((pl.col("unit") == "a") & (pl.col("t") > 2)).cast(pl.Float64))
    row = anywhere.row(frame, cluster="unit", se=se, **({"absorb": absorb} if absorb else {}))
    assert (row["status"], row["slope_se"]) == ("no_inference", None) and row["slope"] is not None


@CLUSTER_TYPES
@pytest.mark.parametrize("treated_size", [1, 300])
def test_one_treated_cluster_in_an_unbalanced_panel(se, treated_size):
    random = np.random.default_rng(1)
    state = np.repeat(np.arange(12), np.array([treated_size, *[2] * 11]) * 6)
    year = np.arange(len(state)) % 6
    frame = pl.DataFrame(dict(state=state, year=year, y=random.normal(size=len(state))))
    frame = pl.concat(
        frame.with_columns(treated=count, x=(pl.col("state") < count) & (pl.col("year") > 2))
        for count in (1, 3)
    ).sample(fraction=0.9, seed=0)
    model = dict(y="y", x="x", by="treated", absorb=["state", "year"], cluster="state")
    for fit in (sw.fit(frame, **model, se=se), sw.moments(frame, **model).fit(se=se)):
        assert fit.table["status"].to_list() == ["no_inference", "ok"]


def test_a_control_that_rests_on_one_cluster_costs_only_its_own_standard_error():
    counties = load_wooldridge("crime4").with_columns(
        first=(pl.col("county") == 1).cast(pl.Float64)
    )
    expected = pyfixest.feols(
        "lcrmrte ~ lprbarr + lpolpc + first", counties.to_pandas(), vcov={"CRV3": "county"}
    ).se()
    for controls in (["first", "lpolpc"], ["lpolpc", "first"]):
        fit = sw.fit(counties, "lcrmrte", "lprbarr", controls=controls, cluster="county")
        se = dict(fit.tidy().select("term", "se").iter_rows())
        assert se.pop("first") is None
        assert se == approx(
            dict(
                intercept=expected["Intercept"],
                slope=expected["lprbarr"],
                lpolpc=expected["lpolpc"],
            ),
            1e-6,
        )


def test_a_cluster_estimator_needs_clusters():
    with pytest.raises(sw.SlopewiseError, match="se='cr3' needs cluster"):
        sw.fit(PANEL, "y", "x", se="cr3")
