"""Ranked estimates with their confidence intervals: a fit's slopes or a contrast's differences.

The estimates come as a frame of label, n, status, estimate, se, low and high. It may also have
`color`, and `shrunk` with shrunk_se, shrunk_low and shrunk_high.
"""

from dataclasses import dataclass, replace
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from slopewise.display.charts import theme
from slopewise.display.charts.axis_limits import Limits, compute_limits
from slopewise.display.charts.color_encoding import ColorEncoding
from slopewise.display.charts.theme import Axis, PanelSpec, build_layer
from slopewise.model import numerals
from slopewise.model.numerals import format_count

MAX_LABELLED, MAX_DOTS = 200, 2_000
UNSHRUNK, SHRUNK = "unshrunk", "shrunk"
_EXTREME_COUNT, _LABEL_HEIGHT = 3, 14
# The report removes marks of this style on a narrow screen.
_ANNOTATION = dict(style="annotation", color="#444444")
_MARGIN_TEXT = _ANNOTATION | dict(fontSize=11, align="left", x=dict(expr="width + 12"))


@dataclass(frozen=True)
class EstimateStyle:
    """How a chart names and colours its estimates."""

    noun: str
    axis: Axis
    key_title: str
    encoding: ColorEncoding | None

    def build_channels(self, frame: pl.DataFrame) -> dict[str, Any]:
        """The tooltip, and the channels that distinguish colours and shrunk estimates."""
        titles = dict(label=self.key_title or "group", rows="rows", text=self.noun)
        channels: dict[str, Any] = {}
        if self.encoding is not None:
            channels["color"] = self.encoding.build_channel()
            if "shrunk" in frame.columns:
                channels["opacity"] = theme.build_legend(
                    "series", None, {UNSHRUNK: 0.25, SHRUNK: 1}
                )
        elif "shrunk" in frame.columns:
            colors = {UNSHRUNK: "#aaaaaa", SHRUNK: theme.BLUE}
            channels["color"] = theme.build_legend("series", None, colors)
        # Annotations occupy the right margin, so legends go above the plot.
        legend = dict(orient="top", columns=4, labelLimit=0)
        return dict(
            color=alt.value(theme.BLUE),
            tooltip=[theme.build_text_tooltip(field, title) for field, title in titles.items()],
        ) | {name: channel | dict(legend=legend) for name, channel in channels.items()}


def get_rank_column(frame: pl.DataFrame) -> str:
    return "shrunk" if "shrunk" in frame.columns else "estimate"


def build_marks(frame: pl.DataFrame, limits: Limits, *, y: str = "y") -> pl.DataFrame:
    """A row for each estimate, followed by a row for each shrunk estimate."""
    series_columns = {
        UNSHRUNK: ("estimate", "se", "low", "high"),
        SHRUNK: ("shrunk", "shrunk_se", "shrunk_low", "shrunk_high"),
    }
    marks = pl.concat(
        frame.select(
            pl.col("^(label|color)$"),
            rows=numerals.format_counts(frame["n"]),
            series=pl.lit(series),
            text=numerals.format_intervals(*frame[estimate, low, high], error=frame[se]),
            x=estimate,
            low=low,
            high=high,
            y=y,
        )
        for series, (estimate, se, low, high) in series_columns.items()
        if estimate in frame.columns
    )
    below = pl.when(pl.col("x") < limits.low).then(pl.lit("triangle-left"))
    shape = below.when(pl.col("x") > limits.high).then(pl.lit("triangle-right"))
    return marks.with_columns(shape=shape.otherwise(pl.lit("circle")))


def build_dot_layer(size: int, mark_opacity: float = 1, /, **channels: Any) -> alt.Chart:
    """A dot for each mark, or an arrowhead at the edge for one beyond the axis limits."""
    return build_layer(
        "slope",
        "point",
        dict(filled=True, size=size, opacity=mark_opacity, strokeWidth=0),
        shape=dict(field="shape", type="nominal", scale=None),
        **channels,
    )


def describe_clipped(marks: pl.DataFrame) -> str:
    count = int((marks["shape"] != "circle").sum())
    return f"Arrowheads: {numerals.format_quantity(count, 'value')} beyond the axis." * (count > 0)


def describe_omitted(count: int, missing: str) -> str:
    return f"Left out: {format_count(count)} with no {missing}." * (count > 0)


def select_extremes(frame: pl.DataFrame) -> pl.DataFrame:
    """The few highest rows and equally many lowest rows, in descending order."""
    column = get_rank_column(frame)
    count = min(_EXTREME_COUNT, frame[column].count() // 2)
    extremes = pl.concat([frame.top_k(count, by=column), frame.bottom_k(count, by=column)])
    return extremes.sort(column, descending=True)


def build_point_labels(
    points: pl.DataFrame, x: Axis, y: alt.Y, *, depth: pl.Expr
) -> tuple[list[alt.Chart], pl.DataFrame]:
    """Labels in the right margin, each with a leader line to its point.

    `depth` is a point's distance from the top of the plot, as a fraction of the plot's height.
    """
    column, height = get_rank_column(points), theme.WIDE[1]
    points = points.with_columns(pixel=depth * height).sort("pixel", maintain_order=True)
    # Each label is moved below the previous one, and the last stays beside the plot.
    offsets = _LABEL_HEIGHT * pl.int_range(pl.len())
    top = (pl.col("pixel") - offsets).cum_max().clip(upper_bound=height - 6 - offsets.max())
    se = points["shrunk_se" if column == "shrunk" else "se"]
    text = pl.col("label") + " (" + pl.lit(numerals.format_numbers(points[column], se)) + ")"
    pixel = dict(expr=f"datum.pixel * height / {height}")
    leader = _ANNOTATION | dict(strokeWidth=0.5, opacity=0.35)
    ends = dict(x2=alt.value(dict(expr="width + 9")), y2=alt.value(pixel))
    layers = [
        build_layer("extreme", "rule", leader, x=x.encode_x("x"), y=y, **ends),
        build_layer("extreme", "text", _MARGIN_TEXT | dict(y=pixel), text="label:N"),
    ]
    return layers, points.select("y", x=column, label=text, pixel=top + offsets)


def build_forest(
    frame: pl.DataFrame, style: EstimateStyle, max_labelled: int = MAX_LABELLED
) -> PanelSpec:
    order = [get_rank_column(frame), "estimate"]
    frame = frame.sort(order, descending=True, nulls_last=True, maintain_order=True)
    limits = compute_limits(frame["estimate"], margins=(frame["high"] - frame["low"]) / 2)
    # The axis extends to 0 only if that leaves the estimates at least half of it.
    if has_zero := limits.low <= limits.span and limits.high >= -limits.span:
        limits = Limits(min(limits.low, -limits.span / 25), max(limits.high, limits.span / 25))
    x = replace(style.axis, limits=limits)
    build = _build_labelled_forest if frame.height <= max_labelled else _build_dense_forest
    spec = build(frame, style, x, limits)
    if has_zero:
        spec.layers.append(build_layer("zero", "rule", theme.ZERO_LINE, x=x.encode_x("x")))
        spec.parts["zero"] = pl.DataFrame({"x": [0.0]})
    marks = spec.parts["slope"]
    is_clipped = not pl.concat([marks["low"], marks["high"]]).is_between(*limits).all()
    spec.notes.append("A bar that touches the edge continues beyond it." * is_clipped)
    spec.notes.append(describe_clipped(marks))
    return spec


def _build_labelled_forest(
    frame: pl.DataFrame, style: EstimateStyle, x: Axis, limits: Limits
) -> PanelSpec:
    label, status, is_shrunk = pl.col("label"), pl.col("status"), "shrunk" in frame.columns
    frame = frame.with_columns(
        pl.when(status == "ok").then(label).otherwise(label + " (" + status + ")")
    )
    marks = build_marks(frame, limits, y="label").drop("y")
    y = theme.encode_categories("label", style.key_title, frame["label"])
    channels = style.build_channels(frame) | dict(y=y)
    channels |= dict(yOffset=dict(field="series", type="nominal")) if is_shrunk else {}
    layers = [
        build_layer(
            "slope", "rule", dict(strokeWidth=2), x=x.encode_x("low"), x2="high", **channels
        ),
        build_dot_layer(30 if is_shrunk else 50, x=x.encode_x("x"), **channels),
        build_layer("figure", "text", _MARGIN_TEXT, y=y, text="text:N"),
    ]
    parts = dict(slope=marks, figure=marks.tail(frame.height).select("label", "text").drop_nulls())
    return PanelSpec(layers, parts, [], height=(20 if frame.height <= 40 else 16) * frame.height)


def _build_dense_forest(
    frame: pl.DataFrame, style: EstimateStyle, x: Axis, limits: Limits
) -> PanelSpec:
    """Thin intervals by rank, for too many groups to label."""
    ranked = frame.drop_nulls(get_rank_column(frame)).with_columns(y=pl.int_range(1, pl.len() + 1))
    total, notes = ranked.height, [describe_omitted(frame.height - ranked.height, style.noun)]
    if total > MAX_DOTS:
        end = total - _EXTREME_COUNT
        middle = np.linspace(_EXTREME_COUNT, end - 1, MAX_DOTS - 2 * _EXTREME_COUNT).astype(int)
        ranked = ranked[np.r_[:_EXTREME_COUNT, middle, end:total]]
        notes.append(f"{format_count(MAX_DOTS)} of {format_count(total)}, evenly spaced by rank.")
    ranks = Limits(1, total).expand(0.03)
    y = alt.Y("y:Q", title="rank", scale=alt.Scale(domain=list(ranks), reverse=True, nice=False))
    y = y.axis(grid=False, tickCount=5, tickMinStep=1)
    channels, depth = (
        style.build_channels(frame) | dict(y=y),
        (pl.col("y") - ranks.low) / ranks.span,
    )
    label_layers, labels = build_point_labels(select_extremes(ranked), x, y, depth=depth)
    bars = dict(strokeWidth=1 if total <= MAX_LABELLED else 0.4)
    layers = [
        build_layer("slope", "rule", bars, x=x.encode_x("low"), x2="high", **channels),
        build_dot_layer(12, x=x.encode_x("x"), **channels),
        *label_layers,
    ]
    return PanelSpec(layers, dict(slope=build_marks(ranked, limits), extreme=labels), notes)
