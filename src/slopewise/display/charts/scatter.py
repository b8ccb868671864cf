"""Scatter plots: a point per row, or for many rows a density grid with binned means."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from slopewise.display.charts import binning
from slopewise.display.charts.color_encoding import ColorEncoding, encode_color
from slopewise.display.charts.theme import BLUE, INK, Axis, build_layer, build_tooltip
from slopewise.display.charts.view import View, check_row_count
from slopewise.engines import Aggregate, Expression, Rows
from slopewise.estimation.design import Design
from slopewise.model.numerals import format_quantity
from slopewise.model.options import Column

# Finer bins overflow Polars' cache of frequent group keys, and take twice as long.
_BINS_PER_SD = 8
_MAX_CELLS = 6_000
_MEANS = 20


@dataclass(frozen=True)
class Scatter:
    parts: dict[str, pl.DataFrame]
    layers: list[alt.Chart]
    notes: list[str]
    # Each panel that has rows, with the `low` and `high` ends of its x.
    x_ranges: pl.DataFrame


def read_scatter(
    view: View,
    axes: tuple[Axis, Axis],
    windows: dict[str, np.ndarray],
    select_xy: Callable[[Rows], dict[str, Expression]],
    *,
    color: Column | None,
    residuals: bool,
    weighted: bool,
) -> Scatter:
    """Read the view's rows and draw their x and y. If `weighted`, the binned means are too."""
    size = view.count_rows(residuals=residuals).sum()
    return view.read(
        lambda rows, design: _build_scatter(
            rows.with_columns(**select_xy(rows)), design, axes, windows, size, weighted
        ),
        residuals=residuals,
        color=color,
    )


def _build_scatter(
    rows: Rows,
    design: Design,
    axes: tuple[Axis, Axis],
    windows: dict[str, np.ndarray],
    size: int,
    weighted: bool,
) -> Scatter:
    rows, encoding = encode_color(rows, design.column_infos.get("color"))
    if size <= binning.MAX_POINTS:
        return _build_points(rows.collect(), axes, encoding)
    terms = {f"{role}_sum": rows.ops.col(role) for role in "xy"}
    if weighted:
        terms = {
            name: rows.ops.col("w") * term for name, term in (terms | dict(weight_sum=1.0)).items()
        }
    sums: dict[str, Aggregate] = {name: ("sum", name) for name in terms}
    if encoding and encoding.levels is None:
        sums |= dict(color_value=("sum", "color_value"), color_count=("count", "color_value"))
    level_count = len(encoding.levels) if encoding and encoding.levels else 1
    frame = binning.build_window_frame(windows)
    for role in (role for role, axis in zip("xy", axes) if axis.is_integer):
        frame = frame.with_columns(binning.align_to_integers(role, _BINS_PER_SD))
    bins = binning.compute_bins(
        rows.with_columns(**terms), frame, "xy", _BINS_PER_SD, sums, level_count
    )
    check_row_count(bins["count"].sum(), size)
    bins = bins if weighted else bins.with_columns(weight_sum="count")
    return _build_density(bins, axes, encoding)


def _compute_x_ranges(frame: pl.DataFrame, high: str) -> pl.DataFrame:
    return frame.group_by("panel").agg(low=pl.col("x").min(), high=pl.col(high).max()).sort("panel")


def _build_color_channels(
    encoding: ColorEncoding | None, default_color: str, tooltips: list[Any]
) -> dict[str, Any]:
    if encoding is None:
        return dict(color=alt.value(default_color), tooltip=tooltips)
    return dict(color=encoding.build_channel(), tooltip=[*tooltips, encoding.build_tooltip()])


def _build_points(
    frame: pl.DataFrame, axes: tuple[Axis, Axis], encoding: ColorEncoding | None
) -> Scatter:
    x, y = axes
    color = [encoding.get_labels()] if encoding else []
    points = frame.select("panel", x.convert_units("x"), y.convert_units("y"), *color)
    style = dict(size=30, opacity=0.6) if frame.height < 1_200 else dict(size=14, opacity=0.4)
    channels = _build_color_channels(encoding, BLUE, [x.build_tooltip("x"), y.build_tooltip("y")])
    # Rows with no number to colour them by are still drawn.
    dots = build_layer(
        "point",
        "circle",
        style | {"invalid": None},
        x=x.encode_x("x"),
        y=y.encode_y("y"),
        **channels,
    )
    return Scatter({"point": points}, [dots], [], _compute_x_ranges(frame, "x"))


def _build_density(
    bins: pl.DataFrame, axes: tuple[Axis, Axis], encoding: ColorEncoding | None
) -> Scatter:
    x, y = axes
    size = int(bins["count"].sum())
    side = min(64, isqrt(_MAX_CELLS // bins["panel"].n_unique()))
    edges = binning.merge_bins("x", side) + binning.merge_bins("y", side)
    cells = bins.filter(binning.is_inside("x", "y")).group_by("panel", *edges)
    grid = cells.agg(pl.col("count").sum()).sort("panel", "x", "y")

    aggregates = {role: pl.sum(f"{role}_sum") / pl.sum("weight_sum") for role in "xy"}
    if "color_value" in bins.columns:
        aggregates["color_value"] = pl.sum("color_value") / pl.sum("color_count")
    strip = binning.merge_bins("x", _MEANS)[0]
    strips = bins.filter(binning.is_inside("x")).group_by("panel", "color_index", strip=strip)
    limits = grid.group_by("panel").agg(bottom=pl.col("y").min(), top=pl.col("y2").max())
    means = (
        strips.agg(pl.col("count").sum(), **aggregates)
        .join(limits, "panel")
        # A mean of a few rows is noise, and one that an outlier has shifted would set the axis.
        .filter(pl.col("count") >= 10, pl.col("y").is_between("bottom", "top"))
        .sort("panel", "color_index", "x")
    )
    color = [encoding.get_labels()] if encoding else []
    parts = dict(
        cell=grid.with_columns(x.convert_units("x", "x2"), y.convert_units("y", "y2")),
        mean=means.select("panel", "count", x.convert_units("x"), y.convert_units("y"), *color),
    )
    count = build_tooltip("count", "rows", ",")
    ramp = ["#ececec", "#8a8a8a"] if encoding else ["#eaf2f9", "#4f97cc"]
    fill = dict(field="count", type="quantitative", title="rows", legend=dict(gradientLength=110))
    layers = [
        build_layer(
            "cell",
            "rect",
            {},
            x=x.encode_x("x"),
            x2="x2",
            y=y.encode_y("y"),
            y2="y2",
            fill=fill | dict(scale=dict(type="log", range=ramp, interpolate="lab")),
            tooltip=[count, x.build_tooltip("x", "from "), y.build_tooltip("y", "from ")],
        ),
        build_layer(
            "mean",
            "circle",
            dict(size=36, opacity=1, invalid=None, stroke="white", strokeWidth=0.8),
            x=x.encode_x("x"),
            y=y.encode_y("y"),
            **_build_color_channels(
                encoding, INK, [x.build_tooltip("x", "mean "), y.build_tooltip("y", "mean "), count]
            ),
        ),
    ]
    note = f"{format_quantity(size, 'row')} as a density grid; dots are binned means."
    return Scatter(
        parts, layers, [note, binning.describe_outliers(bins, "xy")], _compute_x_ranges(grid, "x2")
    )
