"""What every chart shares: colours, axes, tooltips, and the layout of its panels.

A chart has one table, under fixed field names. Its column `part` says which layer draws a row, and
`panel` where. A user's names appear only in titles, and a user's labels only as values.
"""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import altair as alt
import polars as pl

from slopewise.display.charts.axis_limits import Limits
from slopewise.model.numerals import TICK_LABEL

Chart = alt.LayerChart | alt.FacetChart | alt.HConcatChart

# Okabe and Ito's colours, which are distinguishable with the common colour vision deficiencies.
BLUE, VERMILION, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, INK, GREY = "#E69F00", "#56B4E9", "#222222", "#888888"
PALETTE = [BLUE, ORANGE, GREEN, PINK, SKY, VERMILION, INK, GREY]
WIDE, _SMALL = (560, 340), (260, 190)
GUIDE = dict(color=VERMILION, strokeWidth=1.5)
ZERO_LINE = dict(color=GREY, strokeDash=[3, 3])
ONE_PANEL = pl.DataFrame({"panel": [0]})
_JS_OBJECT_PROPERTIES = re.compile(
    "constructor|hasOwnProperty|isPrototypeOf|propertyIsEnumerable|to(Locale)?String|valueOf|__.*__"
)
_PIXELS_PER_CHARACTER = 5.8
# The parts that a panel may lack, because its group has no line, no standard errors or no rows.
_OPTIONAL_PARTS = ("point", "bar", "line", "band", "median", "guide", "normal")


@dataclass(frozen=True)
class Axis:
    title: str
    _: KW_ONLY
    # What a value is multiplied by to give the axis's unit, which for a date is the millisecond.
    factor: float = 1.0
    is_date: bool = False
    zero: bool = False
    # The values are integers.
    is_integer: bool = False
    # A fixed domain. Values outside it are clamped.
    limits: Limits | None = None

    def encode_x(self, field: str) -> alt.X:
        return alt.X(field, **self._build_channel(tick_count=5, title_length=38))

    def encode_y(self, field: str) -> alt.Y:
        return alt.Y(field, **self._build_channel(tick_count=6, title_length=28))

    def _build_channel(self, tick_count: int, title_length: int) -> dict[str, Any]:
        axis = dict(tickCount=tick_count, gridColor="#eeeeee", labelSeparation=6, titlePadding=8)
        title = escape_title(self.title, title_length)
        if self.is_date:
            return dict(type="temporal", title=title, axis=axis, scale=dict(type="utc"))
        scale: dict[str, Any] = dict(zero=False, nice=False, padding=8)
        if self.limits is not None:
            scale = dict(domain=list(self.limits), zero=False, nice=False, clamp=True)
        elif self.zero:
            scale = dict(zero=True)
        axis["labelExpr"] = TICK_LABEL
        return dict(type="quantitative", title=title, axis=axis, scale=scale)

    def build_tooltip(self, field: str, prefix: str = "") -> dict[str, Any]:
        if not self.is_date:
            return build_tooltip(field, prefix + self.title)
        unit = "utcyearmonthdatehoursminutesseconds"
        return build_tooltip(field, prefix + self.title, "%Y-%m-%d %H:%M:%S", "temporal") | {
            "timeUnit": unit
        }

    def convert_units(self, *fields: str) -> pl.Expr:
        """The fields in the units that the axis reads."""
        return pl.col(*fields) * self.factor


# Vega's dates have millisecond resolution, so times within this many seconds are drawn as numbers.
SUBSECOND_THRESHOLD = 0.1


def build_subsecond_axis(title: str, *, sd: float, per_value: float) -> Axis:
    """An axis for differences of time. `sd` and `per_value`, the values' unit, are in seconds."""
    units = dict(milliseconds=1e-3, microseconds=1e-6)
    name = next((name for name, size in units.items() if sd >= size), "nanoseconds")
    return Axis(f"{title} ({name})", factor=per_value / units.get(name, 1e-9))


def escape_title(name: str, line_length: int = 28) -> str | list[str]:
    """A title for an axis or legend, wrapped so that it fits beside a small panel."""
    if len(name) > line_length:
        balanced = min(line_length, len(name) // 2 + 8)
        return textwrap.wrap(name, balanced, break_on_hyphens=False)
    # Vega fails on a title that is a property of every JavaScript object.
    return f"{name} " if _JS_OBJECT_PROPERTIES.fullmatch(name) else name


def encode_categories(field: str, title: str, labels: pl.Series) -> dict[str, Any]:
    """An axis with a row for each label, in the given order."""
    axis, scale = dict(ticks=False, labelLimit=0, maxExtent=600), dict(domain=labels.to_list())
    return dict(field=field, type="nominal", title=escape_title(title), scale=scale, axis=axis)


def build_tooltip(
    field: str, title: str, number_format: str = ".6~r", kind: str = "quantitative"
) -> dict[str, Any]:
    # Vega-Lite pastes the title into an expression and escapes only its quotes. The space keeps a
    # name such as "image" or "toString" from meaning something to the tooltip's code.
    safe = " ".join(title.split()).replace("\\", "\\\\") + " "
    return dict(field=field, type=kind, title=safe) | (
        {"format": number_format} if number_format else {}
    )


def build_text_tooltip(field: str, title: str) -> dict[str, Any]:
    return build_tooltip(field, title, "", "nominal")


def build_layer(part: str, mark: str, style: Mapping[str, Any], /, **channels: Any) -> alt.Chart:
    """One mark for each row of the part."""
    # Descriptions for single marks would paste the axis titles into expressions, unescaped.
    condition = f"datum.part == '{part}'"
    if part == "point":
        style = {**style, "size": dict(expr=f"{condition} ? {style['size']} : 0")}
    if part in _OPTIONAL_PARTS:
        condition += f" || datum.part == 'no {part}'"
    spec: dict[str, Any] = dict(
        mark=dict(type=mark, aria=False, **style), transform=[dict(filter=condition)]
    )
    return alt.Chart(**spec).encode(
        **{name: _wrap_channel(name, c) for name, c in channels.items()}
    )


def _wrap_channel(name: str, channel: Any) -> Any:
    """A field as Altair's own class. Altair would find that by validating it against each one."""
    if isinstance(channel, list):
        return [_wrap_channel(name, part) for part in channel]
    if isinstance(channel, dict) and "field" in channel:
        return getattr(alt, name[0].upper() + name[1:])(**channel)
    return channel


def build_bar_layer(x: Axis, y: Axis, style: Mapping[str, Any], **channels: Any) -> alt.Chart:
    tooltips = [
        x.build_tooltip("x", "from "),
        x.build_tooltip("x2", "to "),
        build_tooltip("y", y.title, ","),
    ]
    channels |= dict(
        x=x.encode_x("x"), x2="x2", y=y.encode_y("y"), y2=dict(datum=0), tooltip=tooltips
    )
    return build_layer("bar", "rect", dict(stroke="white", strokeWidth=0.5, **style), **channels)


def build_legend(field: str, title: str | None, values: Mapping[str, Any]) -> dict[str, Any]:
    """A channel that gives each label its colour or dash."""
    scale = dict(domain=list(values), range=list(values.values()))
    return dict(
        field=field,
        type="nominal",
        title=title and escape_title(title),
        scale=scale,
        legend=dict(symbolOpacity=1, labelLimit=0, titleLimit=0),
    )


def encode_data(parts: Mapping[str, pl.DataFrame]) -> alt.InlineData:
    """The parts as inline CSV, which is a third the size of JSON and has no row limit."""
    frames = [frame.with_columns(part=pl.lit(name)) for name, frame in parts.items()]
    frame = pl.concat(frames, how="diagonal_relaxed")
    floats = pl.col(pl.Float64)
    frame = frame.with_columns(pl.when(floats.is_finite()).then(floats))
    parse = {name: "number" for name, dtype in frame.schema.items() if dtype.is_numeric()}
    data_format: Any = dict(type="csv", parse=parse)
    return alt.InlineData(values=frame.write_csv(), format=data_format)


def build_title(title: str, notes: Sequence[str], width: float) -> alt.TitleParams:
    line_length = int(width / _PIXELS_PER_CHARACTER)
    wrap = partial(textwrap.wrap, break_long_words=False, break_on_hyphens=False)
    return alt.TitleParams(
        wrap(title, int(line_length * 0.75)),
        subtitle=wrap(" ".join(note for note in notes if note), line_length),
        anchor="start",
        fontSize=14,
        subtitleFontSize=11,
        subtitleColor="#555555",
        offset=12,
    )


def build_caption_layers(captions: pl.DataFrame) -> list[alt.Chart]:
    """The lines of text above each panel: those of `label`, `first` and `second` that it has."""
    fields = [name for name in ("label", "first", "second") if name in captions.columns]
    return [
        build_layer(
            "caption",
            "text",
            dict(align="left", baseline="bottom", x=0, y=-5 - 14 * height)
            | dict(fontSize=11, color=INK, fontWeight="bold" if field == "label" else "normal"),
            text=dict(field=field, type="nominal"),
            tooltip=dict(field=field, type="nominal"),
        )
        for height, field in enumerate(reversed(fields))
    ]


def facet_by_panel(chart: alt.LayerChart, columns: int) -> alt.FacetChart:
    # The captions label the panels. A wrapped facet ignores `labels=False`.
    blank = alt.Header(labelExpr="''", labelFontSize=0, labelPadding=0)
    by_panel = alt.Facet("panel:O", title=None, header=blank)
    return chart.facet(by_panel, columns=columns, spacing=18)


def build_panels(
    layers: Sequence[alt.Chart],
    parts: Mapping[str, pl.DataFrame],
    captions: pl.DataFrame,
    *,
    title: str,
    notes: Sequence[str],
) -> Chart:
    """A panel for each row of the captions. A single panel stays a LayerChart."""
    count = captions.height
    width, height = WIDE if count == 1 else _SMALL
    columns = 2 if count == 4 else min(count, 3)
    chart: Any = alt.LayerChart(
        layer=[*layers, *build_caption_layers(captions)],
        data=encode_data({**parts, **_build_placeholders(parts, count), "caption": captions}),
        width=width,
        height=height,
    )
    if count > 1:
        chart = facet_by_panel(chart, columns).resolve_scale(
            x=_resolve_scale(parts, "x"), y=_resolve_scale(parts, "y")
        )
    chart.title = build_title(title, notes, columns * (width + 30))
    chart.description = title
    return chart


def _build_placeholders(parts: Mapping[str, pl.DataFrame], count: int) -> dict[str, pl.DataFrame]:
    """A mark of no size wherever a panel lacks a part, since Vega warns of a layer with no data."""
    first = next(iter(parts.values()))
    if not {"panel", "x", "y"} <= {*first.columns}:
        return {}
    # It lies on one of the marks that are there, so that it stretches no axis.
    first_marks = first.select(pl.col("panel").cast(pl.Int64), "x", "y").unique(
        "panel", keep="first"
    )
    anchors = (
        pl.DataFrame(dict(panel=range(count))).join(first_marks, "panel", "left").sort("panel")
    )
    anchors = anchors.with_columns(pl.col("x", "y").backward_fill().forward_fill())
    ends = dict(x2="x", mean_low="y", mean_high="y", obs_low="y", obs_high="y")
    return {
        f"no {name}": anchors.filter(
            ~pl.col("panel").is_in(part["panel"].unique().to_list())
        ).with_columns(**{end: source for end, source in ends.items() if end in part.columns})
        for name, part in parts.items()
        if name in _OPTIONAL_PARTS and "panel" in part.columns
    }


class PanelSpec(NamedTuple):
    """The layers, data and notes of a chart with one panel."""

    layers: list[alt.Chart]
    parts: dict[str, pl.DataFrame]
    notes: list[str]
    # The height of a chart that has a line of text for each estimate.
    height: int | None = None

    def build_chart(self, title: str, notes: Sequence[str]) -> Chart:
        chart = build_panels(
            self.layers, self.parts, ONE_PANEL, title=title, notes=[*notes, *self.notes]
        )
        if self.height is not None:
            # On a narrow screen, the report moves long labels above their intervals.
            chart.height, chart.usermeta = self.height, dict(labelled=True)
        return chart


def _resolve_scale(
    parts: Mapping[str, pl.DataFrame], axis: str
) -> Literal["shared", "independent"]:
    """Panels share an axis, so that they can be compared, unless that would compress one."""
    fields = ("y", "mean_low", "mean_high") if axis == "y" else ("x",)
    drawn = [
        part.select("panel", pl.col(field).alias(axis))
        for part in parts.values()
        for field in fields
        if field in part.columns
    ]
    ends = pl.concat(drawn, how="vertical_relaxed").group_by("panel")
    spans = ends.agg(low=pl.col(axis).min(), high=pl.col(axis).max())
    low, high = pl.col("low"), pl.col("high")
    flattened = (high > low) & (4 * (high - low) < high.max() - low.min())
    return "independent" if spans.select(flattened.any()).item() else "shared"
