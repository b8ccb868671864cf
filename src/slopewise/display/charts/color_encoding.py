"""Colour by a third column: categorical for a few values, continuous for many numbers."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from slopewise.display.charts.theme import (
    GREY,
    PALETTE,
    build_legend,
    build_text_tooltip,
    build_tooltip,
    escape_title,
)
from slopewise.display.labels import build_labels
from slopewise.engines import Rows, Table
from slopewise.engines.polars import PolarsRows
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.categories import MAX_CATEGORIES
from slopewise.estimation.design import Design
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.residuals import filter_used, join_groups
from slopewise.formulas.rows import is_usable
from slopewise.model.numerals import format_count
from slopewise.model.options import Column
from slopewise.model.scales import ColumnInfo, Scale


@dataclass(frozen=True)
class ColorEncoding:
    name: str
    # The label of each `color_index`, or None where `color_value` holds a number.
    levels: list[str] | None

    def get_labels(self) -> pl.Expr:
        if self.levels is None:
            return pl.col("color_value").alias("color")
        return pl.lit(pl.Series("color", self.levels)).gather(pl.col("color_index"))

    def build_channel(self) -> dict[str, Any]:
        if self.levels is not None:
            return build_legend("color", self.name, dict(zip(self.levels, PALETTE)))
        ramp: dict[str, Any] = dict(
            field="color", type="quantitative", title=escape_title(self.name)
        )
        missing = dict(test="!isValid(datum.color)", value=GREY)
        return ramp | dict(
            scale={"scheme": "viridis"}, legend={"gradientLength": 110}, condition=missing
        )

    def build_tooltip(self) -> dict[str, Any]:
        return (build_tooltip if self.levels is None else build_text_tooltip)("color", self.name)


def encode_color(rows: Rows, color: ColumnInfo | None) -> tuple[Rows, ColorEncoding | None]:
    """The rows with a `color_index` or a `color_value`, if they have a column `color`."""
    if color is None:
        return rows, None
    ops, (name, dtype) = rows.ops, color
    if not dtype.is_float():
        counts = rows.aggregate(["color"], {"n": ("rows", "color")})
        values = counts.head(MAX_CATEGORIES + 1).collect().sort("color", nulls_last=True)
    if dtype.is_float() or (dtype.is_numeric() and values.height > len(PALETTE)):
        color_value = rows.to_float("color", Scale(dtype))
        return rows.with_columns(
            color_value=ops.null_unless(is_usable(ops, color_value), color_value)
        ), ColorEncoding(name, None)
    if values.height > MAX_CATEGORIES:
        raise SlopewiseError(
            t"{Option('color', name)} has more than {format_count(MAX_CATEGORIES)} values"
        )
    others = []
    if values.height > len(PALETTE):
        others = [f"({format_count(values.height - len(PALETTE) + 1)} others)"]
        values = values.filter(pl.col("n").rank("ordinal", descending=True) < len(PALETTE))
    level_table = Table(values.select("color", color_index=pl.int_range(pl.len())))
    rows = rows.join(level_table, ["color"]).with_columns(
        color_index=ops.coalesce(ops.col("color_index"), values.height)
    )
    return rows, ColorEncoding(name, [*build_labels(values.select("color")), *others])


def encode_values(values: pl.Series) -> tuple[pl.Series, ColorEncoding]:
    """The colour of each value, as a chart's field `color`."""
    rows = PolarsRows(values.to_frame("color").with_row_index("row").lazy())
    encoded, encoding = encode_color(rows, ColumnInfo(values.name, values.dtype))
    assert encoding is not None
    return encoded.collect().sort("row").select(encoding.get_labels()).to_series(), encoding


def encode_group_colors(fit: Estimates, color: Column) -> tuple[pl.Series, ColorEncoding]:
    """By a key, or else by a column that has one value in each group, which takes a pass."""
    keys, names = fit.model.keys, fit.design.key_names
    if isinstance(color, str) and color in names:
        return encode_values(fit.groups[keys[names.index(color)]].alias(color))
    if fit.source is None:
        raise SlopewiseError(
            f"a fit without its rows takes only a key as color; choose from {names}"
        )
    groups = fit.groups.select(*keys, row=pl.int_range(pl.len()))

    def reduce_rows(rows: Rows, design: Design) -> pl.Series:
        rows = filter_used(rows.join(Table(groups), keys, inner=True) if keys else rows)
        pairs = rows.aggregate([*keys, "color"], {"n": ("rows", "y")})
        found = pairs.head(groups.height + 1).collect().drop("n")
        values, name = join_groups(groups, found, keys)["color"], design.column_infos["color"].name
        if len(values) > groups.height:
            raise SlopewiseError(
                t"{Option('color', name)} varies within a group; give a key, or a column that does "
                t"not"
            )
        return values.alias(name)

    return encode_values(fit.read(reduce_rows, {"color": color}))
