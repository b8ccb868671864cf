"""Fixed effects on rows in memory, against the moments of cells and regressions on dummies."""

import pickle
from datetime import date

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from references import approx, build_dummies, fit_statsmodels

import slopewise as sw
from slopewise.estimation import demeaned_rows, estimates
from slopewise.numeric.schur_complement import SchurComplement


def build_panel(row_count=240, seed=0):
    """Synthetic groups with singletons, dropped rows, and several connected components."""
    random = np.random.default_rng(seed)
    a = random.integers(0, row_count // 8, row_count)
    b = a // 10 * 4 + random.integers(0, 4, row_count)
    x, z, noise = random.normal(size=(3, row_count))
    frame = pl.DataFrame(
        dict(a=a, b=b, x=x + a % 3, z=z + b, y=30 + x + z + a % 7 + noise, region=a // 4)
    )
    return frame.with_columns(
        y=pl.when(pl.Series(z < 1.8)).then("y"),
        g=pl.Series(random.choice(["p", "q", None], row_count).tolist()),
        t=random.integers(0, 20, row_count),
        w=random.lognormal(0, 1, row_count),
    )


def fit_on_rows(frame, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(estimates, "fit_tables")
        return sw.fit(frame, *arguments, **options)


def fit_on_cells(frame, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demeaned_rows, "MAX_ROWS_PER_CELL", 0)
        patch.delattr(demeaned_rows, "DemeanedRows")
        return sw.fit(frame, *arguments, **options)


def assert_routes_agree(frame, *arguments, **options):
    actual, expected = (fit(frame, *arguments, **options) for fit in (fit_on_rows, fit_on_cells))
    assert_frame_equal(actual.table, expected.table, rel_tol=1e-9, abs_tol=1e-12)
    return actual.table


@pytest.mark.parametrize("absorb", [["a"], ["b", "a"]], ids=str)
@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize(
    "options",
    [
        dict(log="y", se="hc0"),
        dict(se="hc1", controls="z", weights="w"),
        dict(se="hac", order_by="t", lags=2),
        dict(cluster="a", se="cr1", controls="z"),
        dict(cluster="region", controls="z", weights="w"),
        dict(cluster=["region", "t"], se="cr1"),
    ],
    ids=str,
)
def test_rows_equal_cell_moments(absorb, by, options):
    degenerate = pl.DataFrame(
        dict(g=["empty", "single", "pair", "pair"], y=[None, 1.0, 2.0, -3.0], x=[1.0, 2, 3, 5])
    ).with_columns(a=1, b=1, z=0.5, t=pl.int_range(4), w=1.0, region=0)
    frame = pl.concat([build_panel(), degenerate.head(4 if by else 3)], how="diagonal_relaxed")
    table = assert_routes_agree(frame, "y", "x", by, absorb=absorb, **options)
    assert table["slope_se"].count() >= 1


def test_blocks_and_threads_equal_cell_moments(monkeypatch):
    for module in ("estimation.demeaned_rows", "numeric.demean"):
        monkeypatch.setattr(f"slopewise.{module}.BLOCK", 100)
    options = dict(absorb=["a", "b"], cluster="region", controls="z", weights="w")
    assert_routes_agree(build_panel(2_000), "y", "x", "g", **options)


@pytest.mark.parametrize(
    "label",
    [
        pl.col("a").cast(pl.String),
        pl.col("a").cast(pl.String).cast(pl.Categorical),
        pl.col("a").cast(pl.String).cast(pl.Binary),
        (pl.col("a") * 8 - 120).cast(pl.Int8),
        (pl.col("a") - 15) * 2**59,
        pl.col("a").cast(pl.UInt64) + pl.lit(2**63 - 9, pl.UInt64),
        pl.col("a").cast(pl.Decimal(20, 2)),
        (pl.col("a") - 3) / 7,
        pl.lit(date(2020, 1, 1)) + pl.duration(days="a"),
        pl.struct(pl.col("a") % 5, high=pl.col("a") // 5),
    ],
    ids=range(10),
)
def test_levels_of_any_type(label):
    frame, options = build_panel(), dict(absorb=["a", "b"], cluster="a")
    actual = fit_on_rows(frame.with_columns(a=label), "y", "x", **options).table
    assert_frame_equal(actual, sw.fit(frame, "y", "x", **options).table, rel_tol=1e-9)


@pytest.mark.parametrize("absorb", [["a"], ["a", "b"]], ids=str)
@pytest.mark.parametrize("fit", [fit_on_rows, fit_on_cells])
def test_tight_fit_keeps_nine_digits(fit, absorb):
    random = np.random.default_rng(0)
    a, b, x, noise = random.integers(0, [[60], [40], [50], [50]], (4, 400))
    frame = pl.DataFrame(dict(a=a, b=b, x=x, y=noise + 10.0**7 * (3 * x + a)))
    design = np.column_stack([x, build_dummies(frame["a"]), build_dummies(frame["b"])[:, 1:]])
    design = design if len(absorb) == 2 else design[:, : 1 + frame["a"].n_unique()]
    expected = fit_statsmodels(noise, design, frame).bse[0]
    assert fit(frame, "y", "x", absorb=absorb).table["slope_se"][0] == approx(expected, 1e-8)
    exact = fit(frame.with_columns(y=3.0 * x + a), "y", "x", absorb=absorb)
    assert exact.table["status"][0] == "perfect_fit"


def test_fit_keeps_its_rows_when_the_source_changes_and_pickles():
    frame, options = build_panel().drop_nulls(), dict(absorb=["a", "b"], controls="z")
    arrays = {name: frame[name].to_numpy(writable=True) for name in "abxyz"}
    fit = fit_on_rows(pl.DataFrame(arrays), "y", "x", **options)
    for values in arrays.values():
        values[:] = values[::-1] * 2
    expected = fit_on_cells(frame, "y", "x", **options).predict(frame)
    assert expected["predicted"].count() == frame.height
    for restored in (pickle.loads(pickle.dumps(fit)), fit):
        assert_frame_equal(restored.predict(frame), expected, rel_tol=1e-9)


def test_large_file_and_repeated_pairs_are_not_loaded(tmp_path, monkeypatch):
    frame, options = build_panel(), dict(absorb=["a", "b"], cluster="a")
    frame.write_parquet(path := tmp_path / "panel.parquet")
    expected = fit_on_rows(path, "y", "x", **options).table
    monkeypatch.delattr(demeaned_rows, "DemeanedRows")
    monkeypatch.setitem(demeaned_rows.MAX_LOADED_VALUES, 2, 1_000)
    assert_frame_equal(sw.fit(path, "y", "x", **options).table, expected, rel_tol=1e-9)
    repeated = sw.fit(pl.concat([frame] * 30), "y", "x", **options).table
    assert repeated["slope"][0] == approx(expected["slope"][0])


@pytest.mark.parametrize("row_count", [3_000, 30_000])
def test_sparse_weighted_graph_needs_few_iterations(row_count, monkeypatch):
    random = np.random.default_rng(0)
    a, b = random.integers(0, row_count // 3, (2, row_count))
    x, w = random.normal(size=row_count), random.lognormal(0, 3, row_count)
    frame = pl.DataFrame(dict(a=a, b=b, x=x, y=2 * x + np.sin(a) + np.cos(b), w=w))
    # Only the first two preconditioners remain, and their iteration limits are constants.
    monkeypatch.delattr(SchurComplement, "_estimate_factorization_cost")
    assert sw.fit(frame, "y", "x", absorb=["a", "b"], weights="w").table["slope"][0] == approx(2)


@pytest.mark.parametrize("fit", [fit_on_rows, fit_on_cells])
def test_many_nested_levels_equal_one_fixed_effect(fit):
    frame = build_panel(16_000).with_columns(b=pl.col("a") // 2)
    actual, expected = (fit(frame, "y", "x", absorb=absorb).table for absorb in (["a", "b"], "a"))
    assert_frame_equal(actual, expected, rel_tol=1e-9)
