"""`slr_rolling`, against `fit` on each window's own rows."""

from datetime import datetime

import duckdb
import numpy as np
import polars as pl
import pytest
from interfaces import format_sql_options
from polars.testing import assert_frame_equal
from references import approx

import slopewise as sw


def run_slr_rolling(db, frame, arguments):
    db.register("series", frame.to_arrow())
    return db.sql(f"from slr_rolling('series', {arguments})").pl()


def assert_same_rows(actual, expected):
    assert_frame_equal(actual, expected, rel_tol=1e-7, abs_tol=1e-11, check_dtypes=False)


def build_series(n=150):
    """Synthetic, with a few missing values and one long gap."""
    random = np.random.default_rng(0)
    x = random.uniform(1, 9, n)
    y = np.where(random.random(n) < 0.15, np.nan, 3 + x + random.normal(size=n))
    y[40:60], y[100] = np.nan, -1
    g = pl.Series(["a", None])[random.integers(0, 2, n)]
    return pl.DataFrame(dict(g=g, t=np.arange(n), x=x, y=y))


@pytest.mark.parametrize(
    ("n_rows", "options"), [(2, {}), (5, dict(log="both", level=0.8)), (12, dict(intercept=False))]
)
def test_ties_enter_together_in_any_order(db, n_rows, options):
    frame = build_series().with_columns(pl.col("t") // (pl.col("t") % 4 + 3))
    windows = []
    for i, (g, t) in enumerate(frame.sort("g", "t").select("g", "t").rows()):
        earlier = frame.filter(pl.col("g").eq_missing(g), pl.col("t") <= t)
        oldest = earlier["t"].top_k(n_rows).min()
        windows.append(earlier.filter(pl.col("t") >= oldest).with_columns(window=i))
    expected = sw.fit(pl.concat(windows), "y", "x", "window", **options).table.drop("window")
    shuffled = frame.sample(fraction=1, shuffle=True, seed=1)
    actual = run_slr_rolling(db, shuffled, f"y, x, g, t, {n_rows}{format_sql_options(options)}")
    assert actual.select("grp", "time").rows() == frame.sort("g", "t").select("g", "t").rows()
    assert_same_rows(actual.drop("grp", "time"), expected)


X, T = pl.col("x"), pl.col("t")
HARD_CASES = dict(
    outliers=dict(x=pl.when(T % 23 == 0).then(1e12).otherwise(X), y=pl.col("y") + (T == 70) * 1e14),
    offsets=dict(x=X + (T // 50 % 2) * 1e13, y=pl.col("y") - 1e12),
    integers=dict(x=(X * 9).cast(pl.Int64) + 1_700_000_000_000_000_000),
    nanoseconds=dict(x=((X * 9).cast(pl.Int64) + 10**18).cast(pl.Datetime("ns"))),
    flat=dict(
        x=pl.when(T < 30).then(0.1).otherwise(X), y=pl.when(T > 120).then(0.7).otherwise("y")
    ),
    ties=dict(t=T // (T % 4 + 3)),
    ties_longer_than_the_window=dict(t=pl.when(T % 60 < 40).then(T // 60 * 60).otherwise(T)),
    missing_times=dict(t=pl.when(T % 9 > 1).then(T * 1.0).when(T % 9 == 1).then(float("nan"))),
)


@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_series_equal_rolling(db, name):
    frame = build_series().with_columns(**HARD_CASES[name])
    expected = sw.rolling(frame, "y", "x", "g", order_by="t", window=7)
    actual = run_slr_rolling(db, frame, "y, x, g, t, 7")
    assert expected["status"].eq("ok").sum() > 50
    assert_same_rows(actual, expected.rename({"g": "grp", "t": "time"}))


def test_an_outlier_does_not_affect_later_windows(db, b):
    frame = pl.concat([pl.DataFrame(dict(x=1e12, y=0.0)), b])
    frame = frame.with_columns(t=pl.Series([datetime(2020, month, 1) for month in range(1, 7)]))
    last = run_slr_rolling(db, frame, "y, x, 1, t, 5").row(-1, named=True)
    assert (last["slope"], last["slope_se"]) == approx((0.6, 0.2828427125))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("g, 5", "order_by is text"),
        ("{month: g}, 5", "order_by is text"),
        ("null, 5", "order_by must be a column"),
        *((f"t, {n_rows}", "n_rows must be") for n_rows in ("1", "2.5", "null", "'30d'")),
        ("t, 5, intercept := null", "intercept must be"),
        ("t, 5, log := 'Y'", "log must be"),
    ],
)
def test_invalid_arguments_raise(db, arguments, message):
    with pytest.raises(duckdb.InvalidInputException, match=message):
        run_slr_rolling(db, build_series(), f"y, x, g, {arguments}")
