"""Count rows into bins in the engine, in one pass.

The moments give each panel's mean and standard deviation, so no pass is spent on finding the
range: the bins are fine and unbounded, and are merged once the range is known.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from slopewise.engines import Aggregate, Rows, Table
from slopewise.model import numerals

# Up to this many rows, a chart draws each one.
MAX_POINTS = 8_000
# Bins on each side of the origin. Two axes and the panel then fit in one float's 53 bits.
_MAX_BIN_INDEX = 2.0**19
_BINS_PER_AXIS = 2 * _MAX_BIN_INDEX + 1
# The fraction of rows in each tail that may be left outside a chart.
_TAIL = 0.001
_MAX_ZOOMS = 2
_FINE_BINS_PER_SD = 200


def build_bin_window(
    axis: str, centre: np.ndarray | float, sd: np.ndarray
) -> dict[str, np.ndarray]:
    """Where each panel's values lie, as columns for `compute_bins`."""
    centre = np.nan_to_num(centre + np.zeros(len(sd)))
    is_valid = np.isfinite(sd) & (sd > 1e-14 * np.abs(centre))
    fallback = np.where(centre == 0, 1.0, 1e-3 * np.abs(centre))
    return {f"{axis}_origin": centre, f"{axis}_spread": np.where(is_valid, sd, fallback)}


def build_window_frame(columns: Mapping[str, np.ndarray]) -> pl.DataFrame:
    return pl.DataFrame(columns).with_columns(panel=pl.int_range(pl.len()))


def align_to_integers(axis: str, bins_per_sd: int) -> list[pl.Expr]:
    """A window whose bins each hold equally many integers, since others would show stripes."""
    origin, sd = pl.col(f"{axis}_origin"), pl.col(f"{axis}_spread")
    full_range = (sd / bins_per_sd).round().clip(lower_bound=1) * bins_per_sd
    few = 5 * sd < bins_per_sd
    return [origin.round() - 0.5, pl.when(few).then(sd).otherwise(full_range)]


def build_min_max(axes: Sequence[str]) -> dict[str, Aggregate]:
    return {f"{a}_{end}": (end, a) for a in axes for end in ("min", "max")}


def compute_bins(
    rows: Rows,
    windows: pl.DataFrame,
    axes: Sequence[str],
    bins_per_sd: int,
    sums: Mapping[str, Aggregate],
    level_count: int = 1,
) -> pl.DataFrame:
    """The `count` and sums of each bin, beside its panel's window.

    Each axis gets `_bin`, `_step`, and the bins `_first` and `_last` of the visible range. The
    rows' `color_index`, an integer below `level_count`, splits the bins.
    """
    windows = windows.with_columns(
        (pl.col(f"{a}_spread") / bins_per_sd).alias(f"{a}_step") for a in axes
    )
    bins = _count_bins(rows, windows, axes, sums, level_count)
    for _ in range(_MAX_ZOOMS):
        # An outlier inflates the standard deviation until all other rows share a few bins.
        is_compressed = {a: pl.col(f"{a}_last") - pl.col(f"{a}_first") < bins_per_sd for a in axes}
        trimmed = [is_compressed[a] & ~is_inside(a) for a in axes]
        if not bins.select(pl.any_horizontal(trimmed).any()).item():
            break
        if not set(build_min_max(axes)) <= set(sums):
            sums = {**sums, **build_min_max(axes)}
            bins = _count_bins(rows, windows, axes, sums, level_count)
        zoomed = windows
        for axis in axes:
            zoomed = _zoom_windows(
                zoomed, bins.filter(is_compressed[axis] & is_inside(axis)), axis, bins_per_sd
            )
        if zoomed.equals(windows):
            break
        windows, bins = zoomed, _count_bins(rows, zoomed, axes, sums, level_count)
    return bins


def is_inside(*axes: str) -> pl.Expr:
    return pl.all_horizontal(pl.col(f"{a}_bin").is_between(f"{a}_first", f"{a}_last") for a in axes)


def _zoom_windows(
    windows: pl.DataFrame, bulk: pl.DataFrame, axis: str, bins_per_sd: int
) -> pl.DataFrame:
    low, high = pl.col(f"{axis}_min").min(), pl.col(f"{axis}_max").max()
    zoomed = bulk.group_by("panel").agg(
        low.alias(f"{axis}_origin"), ((high - low) / (6 * bins_per_sd)).alias(f"{axis}_step")
    )
    return windows.update(zoomed.filter(pl.col(f"{axis}_step") > 1e-300), on="panel")


def _count_bins(
    rows: Rows,
    windows: pl.DataFrame,
    axes: Sequence[str],
    sums: Mapping[str, Aggregate],
    level_count: int,
) -> pl.DataFrame:
    ops = rows.ops
    if windows.height == 1:
        known = windows.row(0, named=True)
        value, code = known.__getitem__, float(known["panel"])
    else:
        rows, value, code = rows.join(Table(windows), ["panel"]), ops.col, ops.col("panel")
    # Engines group by one number several times faster than by three.
    code = code * float(level_count) + ops.col("color_index") if level_count > 1 else code
    for axis in axes:
        index = (ops.col(axis) - value(f"{axis}_origin")) / value(f"{axis}_step")
        code = (
            ops.floor(ops.least(ops.greatest(index, -_MAX_BIN_INDEX), _MAX_BIN_INDEX))
            + code * _BINS_PER_AXIS
        )
    bins = (
        rows.with_columns(code=code)
        .aggregate(["code"], {"count": ("rows", "code"), **sums})
        .collect()
    )
    rest, decoded = pl.col("code").cast(pl.Int64), {}
    for axis in reversed(axes):
        rest += int(_MAX_BIN_INDEX)
        decoded[f"{axis}_bin"], rest = (
            rest % int(_BINS_PER_AXIS) - int(_MAX_BIN_INDEX),
            rest // int(_BINS_PER_AXIS),
        )
    bins = bins.select(
        pl.col("count").cast(pl.Int64),
        *sums,
        **decoded,
        panel=rest // level_count,
        color_index=rest % level_count,
    ).join(windows, "panel")
    for axis in axes:
        bins = bins.join(_find_visible_range(bins, axis), "panel")
    return bins.sort("panel", *(f"{axis}_bin" for axis in axes), "color_index")


def _find_visible_range(bins: pl.DataFrame, axis: str) -> pl.DataFrame:
    """All of each panel's range, unless a few outliers would leave the rest a third of it."""
    index, count = pl.col(f"{axis}_bin"), pl.col("count")
    probability = count.cum_sum() / count.sum()
    low, high = (
        index.filter(probability > _TAIL).first(),
        index.filter(probability >= 1 - _TAIL).first(),
    )
    outliers = index.max() - index.min() > 3 * (high - low + 1)
    margin = (high - low) // 8
    ends = {
        f"{axis}_first": pl.when(outliers).then(index.filter(index >= low - margin).min()),
        f"{axis}_last": pl.when(outliers).then(index.filter(index <= high + margin).max()),
    }
    full_range = (index.min(), index.max())
    ranges = (
        end.otherwise(full).alias(name) for (name, end), full in zip(ends.items(), full_range)
    )
    return bins.sort(index).group_by("panel").agg(ranges)


def merge_bins(axis: str, max_bins: int | pl.Expr) -> list[pl.Expr]:
    """The edges of each fine bin's merged bin, with at most `max_bins` per panel."""
    first = pl.col(f"{axis}_first")
    factor = (pl.col(f"{axis}_last") - first) // max_bins + 1
    start = first + (pl.col(f"{axis}_bin") - first) // factor * factor
    origin, step = pl.col(f"{axis}_origin"), pl.col(f"{axis}_step")
    return [
        (origin + start * step).alias(axis),
        (origin + (start + factor) * step).alias(f"{axis}2"),
    ]


def describe_outliers(bins: pl.DataFrame, axes: Sequence[str], noun: str = "rows") -> str:
    outliers = int(bins.filter(~is_inside(*axes))["count"].sum())
    return f"Outlying {noun} beyond the axes: {numerals.format_count(outliers)}." * (outliers > 0)


def compute_histogram(
    rows: Rows, windows: pl.DataFrame, level_count: int = 1
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A histogram of x in each panel, as x, x2 and count; and the fine bins behind it."""
    bins = compute_bins(rows, windows, ["x"], _FINE_BINS_PER_SD, {}, level_count)
    rice = (2 * pl.col("count").sum().over("panel") ** (1 / 3)).cast(pl.Int64).clip(5, 60)
    wide = bins.filter(is_inside("x")).group_by("panel", "color_index", *merge_bins("x", rice))
    return wide.agg(pl.col("count").sum()).sort("panel", "color_index", "x"), bins


def compute_sorted_runs(rows: Rows, windows: pl.DataFrame, size: int) -> pl.DataFrame:
    """Each panel's x in rising runs, with `count`, `x_min` and `x_max`. Few rows are a run each."""
    if size > MAX_POINTS:
        runs = compute_bins(rows, windows, ["x"], _FINE_BINS_PER_SD, build_min_max("x"))
        return runs.select("panel", "count", "x_min", "x_max")
    points = rows.collect().sort("panel", "x")
    return points.select("panel", count=pl.lit(1, pl.Int64), x_min="x", x_max="x")


def compute_quantiles(runs: pl.DataFrame, probabilities: Mapping[str, float]) -> pl.DataFrame:
    """Each panel's quantiles. The ends of a run are exact, and ranks between are interpolated."""
    counts = runs["count"].to_numpy()
    ends = np.cumsum(counts)
    ranks = np.column_stack([ends - counts, ends - 1]).ravel()
    values = runs.select("x_min", "x_max").to_numpy().ravel(order="C")
    sizes = runs.group_by("panel", maintain_order=True).agg(pl.col("count").sum())
    n = sizes["count"].to_numpy()
    return sizes.with_columns(
        pl.Series(name, np.interp(np.cumsum(n) - n + probability * (n - 1), ranks, values))
        for name, probability in probabilities.items()
    )
