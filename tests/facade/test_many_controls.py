"""With many controls, Polars rows are summed by matrix products over batches."""

import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal

import slopewise as sw
from slopewise.estimation import matrix_products

CONTROLS = [f"z{index}" for index in range(9)]
MODEL = dict(y="y", x="x", controls=CONTROLS)


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(matrix_products, "_MIN_BATCH_ROWS", 100)


def make_rows(row_count=3_000):
    """Synthetic rows with unequal groups, a null key, a trend and missing values."""
    random = np.random.default_rng(1)
    controls = random.normal(size=(9, row_count)) + np.linspace(0, 5, row_count)
    x = controls[0] + random.normal(size=row_count)
    y = 2 * x + controls.sum(axis=0) + random.normal(size=row_count) * (1 + abs(x))
    frame = pl.DataFrame(dict(zip(CONTROLS, controls), x=x, y=y))
    index = pl.int_range(pl.len())
    return frame.with_columns(
        g=pl.Series(["a", "b", None]).gather(random.choice(3, row_count, p=[0.8, 0.15, 0.05])),
        w=random.uniform(0.1, 3, row_count),
        cluster=random.integers(0, 15, row_count),
        z3=pl.when(index % 17 > 0, ~index.is_between(600, 1_100)).then("z3"),
    )


def write_batches(frame, directory):
    frame.write_parquet(path := directory / "rows.parquet", row_group_size=150)
    return path


def fit_statsmodels(rows, weights, se):
    rows = rows.drop_nulls(CONTROLS)
    regressors = sm.add_constant(rows.select(*CONTROLS, "x").to_numpy())
    model = sm.WLS(rows["y"].to_numpy(), regressors, rows[weights].to_numpy() if weights else 1.0)
    if se == "cr1":
        return model.fit(cov_type="cluster", cov_kwds=dict(groups=rows["cluster"].to_numpy()))
    return model.fit(cov_type="nonrobust" if se == "classical" else se.upper())


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("se", ["classical", "hc1", "hc3", "cr1"])
def test_batches_match_statsmodels(tmp_path, weights, se):
    frame, cluster = make_rows(), "cluster" if se == "cr1" else None
    path = write_batches(frame, tmp_path)
    table = sw.fit(path, **MODEL, by="g", weights=weights, se=se, cluster=cluster).table
    assert table.height == 3
    for row in table.iter_rows(named=True):
        rows = frame.filter(pl.col("g").eq_missing(row["g"]))
        expected = fit_statsmodels(rows, weights, se)
        assert (row["n"], row["n_dropped"]) == (expected.nobs, rows["z3"].null_count())
        actual = [row[name] for name in ("intercept", "slope", "intercept_se", "slope_se")]
        assert actual == pytest.approx([*expected.params[[0, -1]], *expected.bse[[0, -1]]], 1e-9)


@pytest.mark.parametrize("se", ["classical", "hc3"])
def test_offsets_and_a_collinear_control_do_not_change_the_slope(tmp_path, se):
    frame = make_rows().with_columns((pl.col("x", "y", *CONTROLS) * 1024).round() / 1024)
    expected = fit_statsmodels(frame, None, se)
    shifted = frame.with_columns(
        pl.col("x", "y", "z1") + 2.0**36, total=pl.col("z4") + pl.col("z5")
    )
    path = write_batches(shifted, tmp_path)
    row = sw.fit(path, y="y", x="x", controls=[*CONTROLS, "total"], se=se).table.row(0, named=True)
    assert row["slope"] == pytest.approx(expected.params[-1], 1e-9)
    assert row["slope_se"] == pytest.approx(expected.bse[-1], 1e-9)


@pytest.mark.parametrize("se", ["classical", "hc1"])
def test_groups_without_usable_rows(se):
    frame = make_rows(200)
    assert sw.fit(frame.clear(), **MODEL, by="g", se=se).table.is_empty()
    assert sw.fit(frame.clear(), **MODEL, se=se).table["n"].to_list() == [0]
    frame = frame.with_columns(pl.when(pl.col("g") == "a").then("y"))
    table = sw.fit(frame, **MODEL, by="g", se=se).table
    assert dict(table.select("g", pl.col("n") > 0).rows()) == {"a": True, "b": False, None: False}
    assert table["slope"].null_count() == 2


def test_weighted_constant_controls_are_dropped(tmp_path):
    frame = make_rows()
    constants = {f"constant{index}": 0.1 * index + 1e5 / 3 for index in range(5)}
    path = write_batches(frame.with_columns(**constants), tmp_path)
    table = sw.fit(path, y="y", x="x", controls=[*constants, *CONTROLS], weights="w").table
    expected = fit_statsmodels(frame, "w", "classical")
    actual = table.select("slope", "slope_se").row(0)
    assert actual == pytest.approx((expected.params[-1], expected.bse[-1]), 1e-9)


def test_two_way_clusters_match_statsmodels(tmp_path):
    frame = make_rows().drop_nulls(CONTROLS).with_columns(period=pl.int_range(pl.len()) % 23)
    cluster = ["cluster", "period"]
    table = sw.fit(write_batches(frame, tmp_path), **MODEL, cluster=cluster, se="cr1").table
    options = dict(groups=frame.select(cluster).to_numpy())
    expected = fit_statsmodels(frame, None, "classical").get_robustcov_results("cluster", **options)
    assert table["slope_se"].item() == pytest.approx(expected.bse[-1], 1e-9)


@pytest.mark.parametrize(
    "options",
    [
        dict(se="hc3"),
        dict(cluster="cluster", weights="w"),
        dict(cluster="cluster", absorb="period"),
        dict(cluster=["cluster", "period"], absorb=["cluster", "period"]),
    ],
)
def test_duckdb_relation_matches_frame(tmp_path, options):
    frame = make_rows().with_columns(period=pl.int_range(pl.len()) % 7)
    with duckdb.connect() as connection:
        relation = connection.read_parquet(str(write_batches(frame, tmp_path)))
        actual = sw.fit(relation, **MODEL, by="g", **options).table
    assert_frame_equal(actual, sw.fit(frame, **MODEL, by="g", **options).table, rel_tol=1e-7)


@pytest.mark.parametrize(("row_count", "weights"), [(3_000, "w"), (170_000, None)])
def test_eager_expression_matches_statsmodels(row_count, weights):
    frame = make_rows(row_count)
    table = frame.group_by("g").agg(sw.slr(**MODEL, weights=weights)).unnest("slr")
    for key, *actual in table.select("g", "slope", "slope_se").rows():
        expected = fit_statsmodels(frame.filter(pl.col("g").eq_missing(key)), weights, "classical")
        assert actual == pytest.approx([expected.params[-1], expected.bse[-1]], 1e-9)
