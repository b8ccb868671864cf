"""The start and end row of each trailing window."""

import re
from collections import Counter
from datetime import timedelta
from numbers import Integral
from typing import NamedTuple

import numpy as np
import polars as pl

from slopewise.errors import Option, SlopewiseError
from slopewise.formulas.segments import Segments
from slopewise.numeric.segments import find_segment_starts

Window = int | str | timedelta | None

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_UNITS = {
    "y": ("months", 12),
    "q": ("months", 3),
    "mo": ("months", 1),
    "w": ("days", 7),
    "d": ("days", 1),
    "h": ("nanoseconds", 3_600 * _SECOND),
    "m": ("nanoseconds", 60 * _SECOND),
    "s": ("nanoseconds", _SECOND),
    "ms": ("nanoseconds", 10**6),
    "us": ("nanoseconds", 10**3),
    "ns": ("nanoseconds", 1),
    "i": ("steps", 1),
}
_DURATION_PART = rf"([0-9]{{1,4000}})({'|'.join(sorted(_UNITS, key=len, reverse=True))})"
# About 30,000 years. Polars cannot apply a time zone much further from the epoch.
_MAX_ZONED_MILLISECONDS = 10**15


class Span(NamedTuple):
    """A window's length in time. Months and days are calendar units, which vary in length."""

    argument: str | timedelta
    months: int = 0
    days: int = 0
    nanoseconds: int = 0
    steps: int = 0


def is_count(value: object) -> bool:
    # np.timedelta64 is registered as an Integral.
    return isinstance(value, Integral) and not isinstance(value, bool | np.timedelta64)


def parse_window_length(window: Window) -> int | Span | None:
    """A count of rows, a span of time, or None for no limit."""
    if window is None:
        return None
    if isinstance(window, timedelta):
        nanoseconds = window.seconds * _SECOND + window.microseconds * 1_000
        nanoseconds += getattr(window, "nanoseconds", 0)  # of a pandas Timedelta
        if window > timedelta(0):
            return Span(window, days=window.days, nanoseconds=nanoseconds)
    elif isinstance(window, str):
        parts: Counter[str] = Counter()
        if re.fullmatch(f"({_DURATION_PART})+", window):
            for count, unit in re.findall(_DURATION_PART, window):
                part, size = _UNITS[unit]
                parts[part] += int(count) * size
        if parts.total() and ("steps" not in parts or len(parts) == 1):
            return Span(window, **parts)
    elif is_count(window) and window > 1:
        return int(window)
    raise SlopewiseError(
        t"{Option('window', window)} is not valid; give a count of 2 or more rows, "
        t"a duration such as '30d', or None for an expanding window"
    )


def check_time_dtype(span: Span, name: str, dtype: pl.DataType) -> None:
    if not (dtype.is_integer() if span.steps else dtype in (pl.Date, pl.Datetime)):
        expected = "an integer" if span.steps else "a date or datetime"
        raise SlopewiseError(
            t"{Option('window', span.argument)} needs {expected} as {Option('order_by')}, "
            t"but {name!r} is {dtype}"
        )


def compute_window_bounds(
    table: pl.DataFrame, length: int | Span | None
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a table in order of `run` and `time`: its window's start and end."""
    if not table["time"].has_nulls():
        return _compute_non_null_bounds(table, length)
    # A row without a time sorts first in its group. It is a window of its own, and in no other.
    timed_rows = table["time"].is_not_null().arg_true().to_numpy()
    first, last_exclusive = _compute_non_null_bounds(
        table.select("run", "time").drop_nulls(), length
    )
    starts, ends = np.arange(table.height), np.arange(1, table.height + 1)
    starts[timed_rows], ends[timed_rows] = timed_rows[first], timed_rows[last_exclusive - 1] + 1
    return starts, ends


def _compute_non_null_bounds(
    table: pl.DataFrame, length: int | Span | None
) -> tuple[np.ndarray, np.ndarray]:
    """Rows with equal times have no order, so a window contains all of them or none."""
    size, row = table.height, pl.col("run", "time")
    has_ties = table.select(pl.all_horizontal(row == row.shift()).any()).item()
    ties = Segments(find_segment_starts(table, ["run", "time"]), size) if has_ties else None
    ends = ties.repeat(ties.starts + ties.sizes) if ties else np.arange(1, size + 1)
    groups = Segments(find_segment_starts(table, ["run"]), size)
    starts = groups.repeat(groups.starts)
    if isinstance(length, Span):
        return (starts + _count_expired_rows(table, length) if size else starts), ends
    if length is not None:
        np.maximum(starts, ends - min(length, size), out=starts)
    return (ties.repeat(ties.starts)[starts] if ties else starts), ends


def _count_expired_rows(table: pl.DataFrame, span: Span) -> np.ndarray | int:
    """How many rows of the group lie at or before t − span."""
    time, ticks = table["time"], pl.col("time").to_physical()
    # The difference may overflow, but is correct when reinterpreted as unsigned.
    since_first = (ticks - ticks.min()).reinterpret(signed=False)
    elapsed = table.select("run", elapsed=since_first)
    total_ticks = int(elapsed["elapsed"].max())  # type: ignore[arg-type]
    if span.steps:
        tick, fixed_length = 1, span.steps
    else:
        tick = _UNITS[time.dtype.time_unit][1] if isinstance(time.dtype, pl.Datetime) else _DAY
        fixed_length = span.nanoseconds
    # No zone transition exceeds a day. After this check, no length can overflow.
    if fixed_length + max(28 * span.months + span.days - 2, 0) * _DAY > total_ticks * tick:
        return 0
    # The oldest time in the window is one tick after its start.
    if span.months or (span.days and getattr(time.dtype, "time_zone", None)):
        lookback = pl.lit(_compute_calendar_lookback(time, span))
        lookback = (
            lookback // (tick // 10**6)
            if tick == _DAY
            else lookback.cast(pl.Int128) * (10**6 // tick)
        )
        max_age = (lookback + pl.lit((fixed_length - 1) // tick, pl.Int128)).clip(0, total_ticks)
    else:
        # A string, since Polars has no UInt128 literal.
        max_age = pl.lit(str(min((fixed_length + span.days * _DAY - 1) // tick, total_ticks)))
    now, max_age = pl.col("elapsed"), max_age.cast(elapsed["elapsed"].dtype)
    oldest = elapsed.with_columns(oldest=now - now.clip(upper_bound=max_age))
    return oldest.select(now.search_sorted(pl.col("oldest"), "left").over("run")).to_numpy()[:, 0]


def _compute_calendar_lookback(time: pl.Series, span: Span) -> pl.Series:
    """The milliseconds since the same local time, the span's months and days earlier."""
    day, zone = _DAY // 10**6, getattr(time.dtype, "time_zone", None)
    if not zone:
        return _count_lookback_days(time.cast(pl.Date), span) * day
    now = time.dt.epoch("ms").clip(-_MAX_ZONED_MILLISECONDS, _MAX_ZONED_MILLISECONDS)
    local_time = _replace_time_zone(now, zone, None)
    earlier_local_time = (
        local_time
        - _count_lookback_days(local_time.cast(pl.Datetime("ms")).cast(pl.Date), span) * day
    )
    earlier = _replace_time_zone(earlier_local_time, None, zone)
    if earlier.has_nulls():
        # A nonexistent local time takes the UTC offset from before the transition.
        nonexistent = earlier.is_null().arg_true()
        earlier = earlier.scatter(
            nonexistent,
            _replace_time_zone(earlier_local_time.gather(nonexistent) - day, None, zone) + day,
        )
    return now - earlier


def _replace_time_zone(
    milliseconds: pl.Series, zone: str | None, new_zone: str | None
) -> pl.Series:
    """The latest instant with the same local time in `new_zone`, or null if none exists."""
    time = pl.first().cast(pl.Datetime("ms", zone))
    time = time.dt.replace_time_zone(new_zone, ambiguous="latest", non_existent="null")
    # Only the streaming engine parallelizes this.
    query = milliseconds.to_frame().lazy().select(time.to_physical())
    return query.collect(engine="streaming").to_series()


def _count_lookback_days(dates: pl.Series, span: Span) -> pl.Series:
    """The span's months and days, in days. A month's last day maps to a last day."""
    if not span.months:
        return pl.repeat(span.days, len(dates), dtype=pl.Int64, eager=True)
    distinct = dates.to_physical().unique()
    today = distinct.to_numpy().astype("datetime64[D]")
    month = today.astype("datetime64[M]")
    one_day, one_month = np.timedelta64(1, "D"), np.timedelta64(1, "M")
    target_month = month - span.months * one_month
    last_day = (target_month + one_month).astype(today.dtype) - one_day
    same_day = target_month.astype(today.dtype) + (today - month)
    is_month_end = today + one_day == month + one_month
    earlier = np.where(is_month_end, last_day, np.minimum(same_day, last_day))
    return dates.to_physical().replace_strict(
        distinct, (today - earlier).astype(np.int64) + span.days
    )
