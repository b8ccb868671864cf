"""`Contrast.plot`: box plots by category beside the differences, or a forest plot."""

from typing import Any

import altair as alt
import numpy as np
import polars as pl

from slopewise.display import descriptions
from slopewise.display.charts import binning, theme
from slopewise.display.charts.color_encoding import encode_values
from slopewise.display.charts.forest import EstimateStyle, build_forest
from slopewise.display.charts.group_selection import build_panel_labels, choose_groups, match_groups
from slopewise.display.charts.theme import (
    Axis,
    Chart,
    build_layer,
    build_text_tooltip,
    build_tooltip,
)
from slopewise.display.charts.view import assign_panels, build_axis, check_row_count
from slopewise.display.labels import build_labels, join_keys, select_renamed
from slopewise.display.result_frames import get_differences
from slopewise.engines import Rows
from slopewise.errors import SlopewiseError
from slopewise.estimation.design import Design
from slopewise.estimation.differences import Differences
from slopewise.estimation.dummies import get_sort_keys
from slopewise.estimation.residuals import join_groups
from slopewise.model.numerals import (
    format_count,
    format_numbers,
    format_percent,
    format_proportions,
)
from slopewise.model.options import normalize_choice
from slopewise.numeric.segments import find_segment_starts

_GROUPS, _MAX_GROUPS, _CATEGORIES = 4, 12, 20
_QUANTILES = dict(low=0.05, q1=0.25, median=0.5, q3=0.75, high=0.95)
_WIDTH = 300
_DIFFERENCE = "difference in mean {}"


def plot_contrast(contrast: Differences, *, kind: str, groups: object) -> Chart:
    kind = normalize_choice("kind", kind, ("boxes", "forest"))
    return _plot_forest(contrast, groups) if kind == "forest" else _plot_boxes(contrast, groups)


def _plot_forest(contrast: Differences, groups: object) -> Chart:
    design, differences, note = contrast.design, get_differences(contrast), ""
    if groups is not None:
        rows = match_groups(pl.DataFrame(differences.keys.get_columns()[:-1]), groups)
        note = f"{format_count(len(rows))} of {format_count(differences.keys.height)} differences."
        differences = differences.select_rows(rows)
    frame = differences.statistics.rename({"difference": "estimate"})
    if not frame["estimate"].count():
        raise SlopewiseError("nothing to draw: no group shown has a difference")
    *keys, category = label_keys = differences.keys
    encoding, treatment = None, f"each {category.name}"
    if category.drop_nulls().n_unique() == 1:
        label_keys = pl.DataFrame(keys or [category])
        treatment = join_keys(category.drop_nulls().head(1).to_frame(), [category.name])[0]
    elif keys:
        colors, encoding = encode_values(category)
        frame = frame.with_columns(color=colors)
    axis = build_axis(design, "y", logged=design.model.log_y, template=_DIFFERENCE)
    style = EstimateStyle("difference", axis, ", ".join(label_keys.columns), encoding)
    title = (
        f"How mean {descriptions.get_variable_name(design, 'y', fitted=True)} for {treatment} "
        f"differs from that for {category.name} = {descriptions.format_reference(contrast)}"
        + f", in each {descriptions.join_names([key.name for key in keys])}" * bool(keys)
        + descriptions.describe_adjustment(design)
    )
    spec = build_forest(frame.with_columns(label=build_labels(label_keys)), style)
    return spec.build_chart(title, [note, descriptions.describe_error_bars(contrast)])


def _plot_boxes(contrast: Differences, groups: object) -> Chart:
    design = contrast.design
    model, (*keys, category) = design.model, design.model.keys
    *key_names, name = design.key_names
    cells = contrast.cells.filter(pl.col("n") > 0)
    if not cells.height:
        raise SlopewiseError("nothing to draw: the data has no usable row")
    starts = find_segment_starts(cells, keys)
    group_keys = select_renamed(cells[starts], keys, key_names)
    sizes = np.add.reduceat(cells["n"].to_numpy(), starts)
    selection = choose_groups(group_keys, sizes, groups, default=_GROUPS, max_count=_MAX_GROUPS)
    chosen = cells[starts[selection.rows]].select(*keys, panel=pl.int_range(pl.len()))
    cells = join_groups(cells, chosen, keys).drop_nulls("panel")
    categories, categories_note = _select_categories(contrast, cells)
    cells = cells.join(categories, category, maintain_order="left")

    y_axis = build_axis(design, "y", logged=model.log_y)
    boxes, size = _compute_boxes(contrast, cells)
    boxes = boxes.with_columns(y_axis.convert_units(*_QUANTILES, "mean"))
    differences = _select_differences(contrast, chosen).join(categories, category)
    problem = pl.col("status").replace("ok", None)
    differences = differences.drop(category).with_columns(
        remark=pl.coalesce(problem, format_numbers(differences["x"], differences["se"])),
        p=format_proportions(differences["p"]),
    )
    reference = categories.filter("is_reference").join(chosen.select("panel"), how="cross")
    reference = reference.join(cells, ["panel", category], "semi").select("panel", "category")

    y_left = theme.encode_categories("category", name, categories["category"])
    captions = build_panel_labels(group_keys, selection.rows)
    sides = [
        (_build_box_layers(y_axis, y_left, name), dict(box=boxes)),
        (
            _build_difference_layers(
                build_axis(design, "y", logged=model.log_y, template=_DIFFERENCE),
                y_left | dict(axis=None),
                name,
            ),
            dict(
                difference=differences.drop("is_reference"),
                reference=reference,
                zero=chosen.select("panel", x=0.0),
            ),
        ),
    ]
    charts: list[Any] = []
    # Flush bounds keep the two sides' panels aligned, whatever overflows them.
    for layers, parts in sides:
        side = alt.LayerChart(
            layer=[*layers, *theme.build_caption_layers(captions)],
            data=theme.encode_data(parts | dict(caption=captions)),
            width=_WIDTH,
            height=alt.Step(26),
        )
        charts.append(theme.facet_by_panel(side, 1).properties(bounds="flush", spacing=34))
    notes = [
        selection.note,
        categories_note,
        "Boxes hold the middle half of the rows; whiskers run from the 5th to the 95th percentile.",
        f"They are read from fine bins of {format_count(size)} rows."
        if size > binning.MAX_POINTS
        else "",
        "Diamonds are means."
        if model.weights is None
        else "Only the diamonds, the means, are weighted.",
        f"Bars are {format_percent(model.level)} confidence intervals of the differences.",
        *descriptions.build_adjustment_notes(design),
    ]
    outcome = descriptions.get_variable_name(design, "y", fitted=True)
    title = theme.build_title(f"{outcome} by {name}", notes, 2 * _WIDTH + 80)
    return alt.HConcatChart(hconcat=charts, title=title, spacing=20)


def _select_categories(contrast: Differences, cells: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    """The reference and the most common categories of the shown groups, with their labels."""
    category = contrast.design.model.keys[-1]
    totals = cells.group_by(category).agg(pl.col("n").sum())
    totals = totals.with_columns(
        is_reference=pl.col(category) == pl.lit(contrast.reference_value).first()
    )
    first = totals.sort("is_reference", "n", category, descending=[True, True, False])
    kept = first.head(_CATEGORIES).sort(get_sort_keys(category, cells.schema[category])).drop("n")
    note = f"The {kept.height} most common of {format_count(totals.height)} categories."
    kept = kept.with_columns(category=build_labels(kept.select(category)))
    return kept, note if kept.height < totals.height else ""


def _compute_boxes(contrast: Differences, cells: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    model = contrast.design.model
    # A y ≤ 0 has no logarithm, and a box without those rows would be biased.
    cells = cells.filter(pl.col("n_nonpositive") == 0)
    if not cells.height:
        raise SlopewiseError("nothing to draw: log y met a y ≤ 0 in every category shown")
    sd = (cells["syy"] / cells["weight"]).sqrt().to_numpy()
    windows = binning.build_window_frame(
        binning.build_bin_window("x", cells["y_mean"].to_numpy(), sd)
    )
    size = int(cells["n"].sum())

    def reduce_rows(rows: Rows, design: Design) -> pl.DataFrame:
        rows = assign_panels(rows, cells.select(model.keys))
        return binning.compute_sorted_runs(rows.with_columns(x=rows.ops.col("y")), windows, size)

    runs = contrast.read(reduce_rows)
    check_row_count(runs["count"].sum(), size)
    quantiles = binning.compute_quantiles(runs, _QUANTILES).select(*_QUANTILES)
    return cells.select("panel", "category", "n", mean="y_mean").hstack(quantiles), size


def _select_differences(contrast: Differences, chosen: pl.DataFrame) -> pl.DataFrame:
    keys = contrast.design.model.keys
    named, statistics = get_differences(contrast)
    table = select_renamed(named, named.columns, keys).hstack(
        statistics.select("se", "low", "high", "p", "status", x="difference")
    )
    return join_groups(table, chosen, keys[:-1]).drop_nulls("panel").drop(keys[:-1])


def _build_box_layers(x: Axis, y: dict[str, Any], name: str) -> list[alt.Chart]:
    tooltips = [
        build_text_tooltip("category", name),
        build_tooltip("n", "rows", ","),
        x.build_tooltip("mean", "mean "),
        *(x.build_tooltip(field, f"{q:.0%} quantile of ") for field, q in _QUANTILES.items()),
    ]
    diamond = dict(shape="diamond", filled=True, opacity=1, size=45, color=theme.VERMILION)
    return [
        build_layer(
            "box",
            "rule",
            dict(color=theme.INK),
            x=x.encode_x("low"),
            x2="high",
            y=y,
            tooltip=tooltips,
        ),
        build_layer(
            "box",
            "bar",
            dict(color=theme.SKY, size=16),
            x=x.encode_x("q1"),
            x2="q3",
            y=y,
            tooltip=tooltips,
        ),
        build_layer(
            "box", "tick", dict(color=theme.INK, size=16, thickness=2), x=x.encode_x("median"), y=y
        ),
        build_layer("box", "point", diamond, x=x.encode_x("mean"), y=y, tooltip=tooltips),
    ]


def _build_difference_layers(x: Axis, y: dict[str, Any], name: str) -> list[alt.Chart]:
    tooltips = [
        build_text_tooltip("category", name),
        build_tooltip("x", "difference"),
        build_tooltip("low", "low"),
        build_tooltip("high", "high"),
        build_text_tooltip("p", "p"),
    ]
    interval, dot = (
        dict(strokeWidth=2, color=theme.BLUE),
        dict(size=50, opacity=1, color=theme.BLUE),
    )
    annotation_style = dict(align="left", x=_WIDTH + 6, color="#555555", fontSize=10)
    return [
        build_layer("zero", "rule", theme.ZERO_LINE, x=x.encode_x("x")),
        build_layer(
            "difference", "rule", interval, x=x.encode_x("low"), x2="high", y=y, tooltip=tooltips
        ),
        build_layer("difference", "circle", dot, x=x.encode_x("x"), y=y, tooltip=tooltips),
        build_layer("difference", "text", annotation_style, y=y, text="remark:N"),
        build_layer("reference", "text", annotation_style | dict(text="reference"), y=y),
    ]
