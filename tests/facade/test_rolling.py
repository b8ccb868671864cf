"""Trailing windows."""

import calendar
import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from polars.testing import assert_frame_equal
from references import (
    approx,
    assert_matches,
    compute_errors,
    fit_fractions,
    fit_ols,
    get_term_statistics,
)
from statsmodels.regression.rolling import RollingOLS

import slopewise as sw

DAYS = {"30d": dt.timedelta(30), dt.timedelta(12): dt.timedelta(12)}


def subtract_months(time, months):
    year, month = divmod(time.year * 12 + time.month - 1 - months, 12)
    last = calendar.monthrange(year, month + 1)[1]
    at_the_end = time.day == calendar.monthrange(time.year, time.month)[1]
    return time.replace(year, month + 1, last if at_the_end else min(time.day, last))


def get_window_counts(times, window, dtype=None):
    frame = pl.DataFrame({"t": pl.Series(times, dtype=dtype), "y": 1.0})
    return sw.rolling(frame, "y", None, order_by="t", window=window)["n"].to_list()


@pytest.fixture(scope="module")
def series():
    """Unsorted, with ties, gaps and nulls."""
    random = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "g": random.choice(["a", "b", None], 240).tolist(),
            "day": random.integers(0, 120, 240) ** 2 // 90,
            "x": random.lognormal(size=240),
            "y": random.lognormal(size=240),
            "hole": random.random(240),
        }
    )
    return frame.with_columns(
        pl.when(pl.col("hole") > 0.15).then("y"),
        pl.when(pl.col("hole") < 0.97).then(pl.col("day").cast(pl.Date)),
    )


@pytest.mark.parametrize(
    ("window", "options"),
    [
        (7, {}),
        (33, {"log": "both", "level": 0.9}),
        (1000, {"intercept": False}),
        (None, {}),
        ("30d", {}),
        ("1mo", {"log": "y"}),
        (dt.timedelta(days=12), {}),
    ],
    ids=str,
)
def test_each_window_against_statsmodels(series, window, options):
    table = sw.rolling(series, "y", "x", by="g", order_by="day", window=window, **options)
    ordered = series.sort("g", "day")
    assert table.select("g", "day").equals(ordered.select("g", "day"))
    terms = ["intercept"] * options.get("intercept", True) + ["slope"]
    for row in table.to_dicts():
        if row["day"] is None:
            assert (row["n"], row["n_dropped"], row["status"]) == (0, 1, "too_few_rows")
            continue
        rows = ordered.filter(pl.col("g").eq_missing(row["g"]), pl.col("day") <= row["day"])
        if isinstance(window, int | None):
            rows = rows.filter(pl.col("day") >= pl.col("day").tail(window or 10**6).min())
        else:
            start = subtract_months(row["day"], 1) if window == "1mo" else row["day"] - DAYS[window]
            rows = rows.filter(pl.col("day") > start)
        used = rows.drop_nulls("y")
        assert (row["n"], row["n_dropped"]) == (used.height, rows.height - used.height)
        if used.height > len(terms):
            assert_matches(row, fit_ols(used, **options), terms, options.get("level", 0.95))


def test_a_long_series_against_rolling_ols():
    random = np.random.default_rng(1)
    x = random.normal(size=70_000)
    frame = pl.DataFrame({"t": range(len(x)), "x": x, "y": x / 5 + random.normal(size=len(x))})
    table = sw.rolling(frame, "y", "x", order_by="t", window=250)
    part = slice(64_000, 67_000)  # across the seam between two stretches of work
    result = RollingOLS(
        frame["y"].to_numpy()[part], np.column_stack([np.ones(3000), x[part]]), 250
    ).fit(use_t=True)
    expected = np.column_stack([result.params, result.bse, result.pvalues])[249:]
    ours = table[part].select(
        "intercept", "slope", "intercept_se", "slope_se", "intercept_p", "slope_p"
    )
    assert ours.to_numpy()[249:] == approx(expected, 1e-8, 1e-12)


def test_every_source(facade, series):
    frame = series.drop_nulls("day").with_columns(t=pl.int_range(pl.len()).shuffle(0))
    table = sw.rolling(facade.data(frame), "y", "x", order_by="t", window="20i")
    assert_matches(table.row(-1, named=True), fit_ols(frame.sort("t").tail(20).drop_nulls("y")))


@pytest.mark.parametrize("outlier", [1e12, 1e99])
def test_an_outlier_does_not_affect_later_windows(b, outlier):
    frame = pl.concat([pl.DataFrame({"x": [outlier], "y": [0.0]}), b]).with_row_index("t")
    row = sw.rolling(frame, "y", "x", order_by="t", window=5).row(-1, named=True)
    assert (row["slope"], row["r2"]) == approx((0.6, 0.6), 1e-14)


def test_no_window_sees_a_later_row(series):
    frame = series.drop_nulls("day").sort("day").with_row_index("t")
    spoiled = frame.with_columns(x=pl.when(pl.col("t") < 150).then("x").otherwise(1e50))
    before, after = (
        sw.rolling(f, "y", "x", order_by="t", window=20)[:150] for f in (frame, spoiled)
    )
    assert before.equals(after)


@pytest.mark.parametrize("offset", [1e12, 1_700_000_000_000_000_000])
@pytest.mark.parametrize("window", [50, None])
def test_large_offsets_against_exact_fractions(offset, window):
    random = np.random.default_rng(2)
    steps = np.cumsum(random.integers(1, 9, 40_000))
    frame = pl.DataFrame(
        {"x": steps + offset, "y": 1e9 + steps / 7 + random.normal(0, 300, len(steps))}
    )
    table = sw.rolling(frame, "y", "x", order_by="x", window=window)
    for end in (77, 3_000, 39_999):
        rows = frame[: end + 1].tail(window or 10**6)
        errors = compute_errors(table.row(end, named=True), fit_fractions(rows["x"], rows["y"]))
        assert len(errors) == 9 and max(errors.values()) < 1e-9


def test_each_window_has_its_own_status():
    frame = pl.DataFrame({"x": [0.1, 0.1, 0.1, 1, 2, 3, 4, 5, 6], "y": [1, 2, 3, 0, 5, 5, 5, 9, 4]})
    table = sw.rolling(frame.with_row_index("n"), "y", "x", order_by="n", window=3, log="y")
    expected = (
        ["too_few_rows"] * 2 + ["constant_x"] + ["nonpositive_y"] * 3 + ["constant_y", "ok", "ok"]
    )
    assert table["status"].to_list() == expected
    assert table["slr_n"].to_list() == [1, 2] + [3] * 7


def test_no_rows_and_no_usable_rows(series):
    for window in (5, "3d", None):
        assert sw.rolling(series.clear(), "y", "x", "g", order_by="day", window=window).is_empty()
        table = sw.rolling(series.with_columns(y=None), "y", "x", order_by="day", window=window)
        assert set(table["status"]) == {"too_few_rows"}


@pytest.mark.parametrize(
    "window", [0, 1, -3, 2.5, "30 days", "0d", "-3d", "3i", "3i1d", "", np.timedelta64(5, "D")]
)
def test_bad_windows(series, window):
    with pytest.raises(sw.SlopewiseError, match="window="):
        sw.rolling(series, "y", "x", order_by="day", window=window)


@pytest.mark.parametrize(("offset", "slope"), [(1, 600), (10**12, None)])
def test_decimals_of_more_than_64_bits(b, offset, slope):
    x = pl.Series([10 + offset + Decimal(i) / 1000 for i in range(1, 6)], dtype=pl.Decimal(38, 18))
    last = sw.rolling(b.with_columns(x=x), "y", "x", order_by="x", window=5).row(-1, named=True)
    assert last["slope"] == (slope and approx(slope))
    assert last["status"] == ("ok" if slope else "imprecise")


def test_a_window_finer_than_the_times(b):
    frame = b.with_columns(t=pl.int_range(5).cast(pl.Datetime("ms")))
    assert sw.rolling(frame, "y", "x", order_by="t", window="1500us")["n"].to_list()[-1] == 2


@pytest.mark.parametrize("window", [6, None, "9d"])
def test_the_order_of_the_rows_does_not_matter(series, window):
    first, second = (
        sw.rolling(rows, "y", "x", "g", order_by="day", window=window)
        for rows in (series, series.reverse())
    )
    assert_frame_equal(first, second, rel_tol=1e-9)


def test_ties_enter_and_leave_together():
    times = [1, 1, 1, 2, 3, 3, 4, 5]
    assert get_window_counts(times, 2) == [3, 3, 3, 4, 2, 2, 3, 2]
    assert get_window_counts(times, None) == [3, 3, 3, 4, 6, 6, 7, 8]
    assert get_window_counts(["c", "a", "b", "c"], 2, pl.Enum(["c", "b", "a"])) == [2, 2, 3, 2]
    assert get_window_counts([0.0, -0.0, np.nan, 1.0, None], 2) == [0, 0, 2, 2, 3]
    assert (
        get_window_counts([None, None], 2)
        == get_window_counts([None, None], "1mo", pl.Date)
        == [0, 0]
    )


@pytest.mark.parametrize(("window", "months"), [("3mo", 3), ("1q", 3), ("1y", 12), ("1y1mo", 13)])
@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ns"), pl.Datetime("ms", "Asia/Tokyo")])
def test_months_from_month_ends(window, months, dtype):
    ends = pl.date_range(
        dt.date(2022, 1, 1), dt.date(2025, 12, 1), "1mo", eager=True
    ).dt.month_end()
    if dtype != pl.Date:
        ends = ends.cast(pl.Datetime(dtype.time_unit)).dt.replace_time_zone(dtype.time_zone)
    assert get_window_counts(ends, window) == [min(i + 1, months) for i in range(48)]


@pytest.mark.parametrize(
    ("zone", "year"),
    [(None, 2023), ("Europe/Berlin", 2023), ("Europe/Moscow", 2011), ("America/Sao_Paulo", 2017)],
)
@pytest.mark.parametrize(
    ("window", "months", "days", "hours"),
    [("1d", 0, 1, 0), ("24h", 0, 0, 24), ("1w2h", 0, 7, 2), ("1mo", 1, 0, 0), ("2mo3d", 2, 3, 0)],
)
def test_zone_transitions_against_zoneinfo(zone, year, window, months, days, hours):
    clock, first = ZoneInfo(zone or "UTC"), dt.datetime(year, 1, 1, tzinfo=dt.UTC).timestamp()
    seconds = int(first) + 1_800 * np.arange(48 * 330)
    starts = []
    for second in seconds.tolist():
        then = subtract_months(dt.datetime.fromtimestamp(second, clock), months) - dt.timedelta(
            days
        )
        latest = max(then.replace(fold=fold).timestamp() for fold in (0, 1))
        starts.append((latest if months or days else second) - 3_600 * hours)
    expected = np.arange(1, len(seconds) + 1) - np.searchsorted(seconds, starts, "right")
    times = pl.Series(seconds * 10**6).cast(pl.Datetime("us", zone))
    assert get_window_counts(times, window) == expected.tolist()


HUGE = ["500y", "9999999999y", "99999999999999d", "9" * 30 + "ns", dt.timedelta.max, 10**30]


@pytest.mark.parametrize("window", [*HUGE, np.uint64(2**63)], ids=str)
@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ns"), pl.Datetime("us", "Europe/Berlin")])
def test_a_huge_window_contains_all_earlier_rows(window, dtype):
    times = pl.Series([dt.date(year, 6, 1) for year in (1800, 1969, 2024, 2200)]).cast(dtype)
    assert get_window_counts(times, window) == [1, 2, 3, 4]


def test_long_windows_near_the_limits_of_the_type():
    times = [dt.datetime(year, 6, 1) for year in (1680, 1750, 2200, 2260)]
    for window in ("500y", "182500d", "4380000h"):
        assert get_window_counts(times, window, pl.Datetime("ns")) == [1, 2, 2, 2]
    assert get_window_counts(pl.Series([0, 20, 2**31 - 1]).cast(pl.Date), "1mo") == [1, 2, 1]


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (pl.UInt64, 0, 2**64 - 1),
        (pl.Int64, -(2**63), 2**63 - 1),
        (pl.Int8, -128, 127),
        (pl.Int128, -(2**127), 2**127 - 1),
    ],
)
def test_steps_over_the_full_range_of_an_integer_type(dtype, low, high):
    times = [low, low + 1, high - 3, high - 2, high]
    assert get_window_counts(times, "3i", dtype) == [1, 2, 1, 2, 2]
    assert get_window_counts(times, f"{high - low}i", dtype) == [1, 2, 3, 4, 4]
    assert get_window_counts(times, f"{10**50}i", dtype) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("window", "n"), [("1ns", 1), ("24h", 1), ("25h", 2), ("2d1s", 3)])
def test_a_date_is_its_midnight(window, n):
    assert get_window_counts(pl.Series(range(5)).cast(pl.Date), window)[-1] == n


@pytest.mark.parametrize("controls", [None, "hole"])
def test_min_rows(series, controls):
    options = dict(by="g", order_by="day", window="20d", controls=controls)
    plain, table = (sw.rolling(series, "y", "x", min_rows=m, **options) for m in (1, 9))
    enough = plain["n"] >= 9
    assert 20 < enough.sum() < 220 and table.filter(enough).equals(plain.filter(enough))
    kept, short = ["g", "day", "n", "n_dropped", "df"], table.filter(~enough)
    assert short.select(kept).equals(plain.filter(~enough).select(kept))
    assert set(short["status"]) == {"too_few_rows"}
    if controls:
        short = short.explode("controls").unnest("controls")
    assert short.select(pl.col(pl.Float64).count()).sum_horizontal().item() == 0


@pytest.mark.parametrize("min_rows", [0, 2.5, "3", True, 6])
def test_bad_min_rows(series, min_rows):
    with pytest.raises(sw.SlopewiseError, match="min_rows="):
        sw.rolling(series, "y", "x", order_by="day", window=5, min_rows=min_rows)


@pytest.fixture(scope="module")
def factors():
    random = np.random.default_rng(3)
    x, a, noise = random.normal(size=(3, 90))
    promo = (np.arange(90) % 45 < 6).astype(int)
    y = 5 + x + 2 * a + promo + noise
    return pl.DataFrame(dict(t=range(90), x=x + a, a=a, promo=promo, y=y))


@pytest.mark.parametrize(("window", "intercept"), [(20, True), ("15i", False), (None, True)])
def test_controls_against_statsmodels(factors, window, intercept):
    frame = factors.with_columns(pl.when(pl.col("t") % 13 > 0).then("a"))
    options = dict(order_by="t", window=window, intercept=intercept, controls=["promo", "a"])
    for row in sw.rolling(frame, "y", "x", **options)[9:].to_dicts():
        rows = frame[: row["t"] + 1].tail({"15i": 15, None: 90}.get(window, window)).drop_nulls()
        kept = ["promo", "a"] if rows["promo"].sum() else ["a"]
        design = rows.select("x", *kept).to_numpy()
        result = sm.OLS(
            rows["y"].to_numpy(), sm.add_constant(design) if intercept else design
        ).fit()
        assert_matches(row, result, ["intercept", "slope"] if intercept else ["slope"])
        for term in row["controls"]:
            statistics = [term[name] for name in ("estimate", "se", "t", "p", "low", "high")]
            if term["term"] in kept:
                position = intercept + 1 + kept.index(term["term"])
                assert statistics == approx(list(get_term_statistics(result, position).values()))
            else:
                assert statistics == [None] * 6


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("offset", [0.0, 1e6])
def test_collinear_windows(factors, scale, offset):
    mix = (pl.col("a") / 3 + pl.col("x") / 7 + offset) * scale
    options = dict(order_by="t", window=12)
    table = sw.rolling(factors, "y", mix, controls=["a", "x"], **options)[5:]
    assert set(table["status"]) == {"collinear_x"} and not table["slope"].count()
    spare, plain = (
        sw.rolling(factors, "y", "t", controls=controls, **options)[6:].drop("controls")
        for controls in (["a", "x", mix], ["a", "x"])
    )
    assert_frame_equal(spare, plain, rel_tol=1e-8)


def test_controls_keep_precision_with_offsets_and_outliers(factors):
    whole = factors.with_columns((pl.col("x", "a", "y") * 20).cast(pl.Int64))
    far = whole.with_columns(pl.col("x", "a", "y") + 1_700_000_000_000_000_000)
    spoiled = whole.with_columns(a=pl.when(pl.col("t") > 0).then("a").otherwise(1e80))
    first, *others = (
        sw.rolling(f, "y", "x", order_by="t", window=10, controls=["a", "promo"])[10:].select(
            "slope", "slope_se", "r2", "status", "controls"
        )
        for f in (whole, far, spoiled)
    )
    assert set(first["status"]) == {"ok"}
    for other in others:
        assert_frame_equal(other, first, rel_tol=1e-9)


@pytest.mark.parametrize("gap", [1e-3, 1e-5, 1e-6, 1e-8, 1e-11])
def test_nearly_collinear_windows_are_accurate_or_flagged(factors, gap):
    """A control of a + gap·x spans what x does, so the fit on a and x is the reference."""
    frame = factors.with_columns((pl.col("x", "a") * 64).round())
    near = pl.col("a") + 2.0 ** round(np.log2(gap)) * pl.col("x")
    ours, right = (
        sw.rolling(frame, "y", "t", order_by="t", window=15, controls=["a", control])[14:]
        for control in (near, "x")
    )
    for name in ("slope", "slope_se"):
        assert not (((ours[name] - right[name]) / right["slope_se"]).abs() > 1e-4).any()
    assert gap < 1e-3 or set(ours["status"]) == {"ok"}
