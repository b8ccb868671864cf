"""A coefficient of a rolling fit over time."""

import numpy as np
import polars as pl

from slopewise.display.charts import theme
from slopewise.display.charts.group_selection import build_panel_labels, choose_groups
from slopewise.display.charts.theme import Axis, Chart, build_layer, build_tooltip
from slopewise.display.charts.view import assign_panels
from slopewise.display.labels import format_values, select_renamed
from slopewise.engines.polars import PolarsRows, to_float
from slopewise.errors import SlopewiseError, build_missing_column_error
from slopewise.estimation.design import resolve_name_conflicts
from slopewise.model.numerals import format_count, format_quantity
from slopewise.model.options import Columns, as_columns, normalize_choice
from slopewise.model.result_schema import RESULT_COLUMNS
from slopewise.model.scales import SECONDS, get_scale, get_type_family
from slopewise.numeric.segments import sort_by_keys

_MAX_WINDOWS, _PER_PANEL = 4_800, 600


def plot_rolling(
    table: pl.DataFrame,
    order_by: str,
    by: Columns = None,
    groups: object = None,
    *,
    term: str = "slope",
) -> Chart:
    """A coefficient and its confidence band over time, in a panel per group.

    Args:
        table: The result of `rolling`.
        order_by: The name of its time column.
        by: The names of its keys; by default the columns that come before `order_by`.
        groups: The groups to show, as for `Fit.plot`; by default the longest.
        term: "slope", "intercept" or the name of a control, as in `Fit.tidy`.
    """
    if not isinstance(table, pl.DataFrame):
        raise SlopewiseError(
            f"plot_rolling needs the result of rolling, not {type(table).__name__}"
        )
    if by is None and order_by in table.columns:
        by = table.columns[: table.columns.index(order_by)]
    names = list(as_columns(by))
    keys = [f"key{i}" for i in range(len(names))]
    result_names = resolve_name_conflicts([*names, order_by], [*RESULT_COLUMNS, "controls"])
    first = table.get_column(result_names["controls"], default=pl.Series([[]])).head(1)
    controls = [control["term"] for row in first.to_list() for control in row]
    term = normalize_choice("term", term, ["intercept", "slope", *controls])
    fields = dict(y=term, low=f"{term}_low", high=f"{term}_high")
    columns = dict(zip(keys, names), x=order_by, n=result_names["n"])
    columns |= {} if term in controls else {name: result_names[f] for name, f in fields.items()}
    for name in columns.values():
        if name not in table.columns:
            raise build_missing_column_error(name, table.columns, "the table")
    frame = select_renamed(table, list(columns.values()), list(columns))
    if term in controls:
        control = table[result_names["controls"]].list.get(controls.index(term)).struct
        frame = frame.with_columns(y=control["estimate"], low=control["low"], high=control["high"])
    noun = f"coefficient of {term}" if term in controls else term
    if not frame["y"].count():
        raise SlopewiseError(f"nothing to draw: no window has an estimate of the {noun}")
    times, x = _build_time_axis(frame["x"].alias(order_by))

    sizes = frame.lazy().group_by(keys).len() if keys else frame.lazy().select(pl.len())
    group_sizes = sort_by_keys(sizes.collect(), keys)
    named = select_renamed(group_sizes, keys, names)
    selection = choose_groups(named, group_sizes["len"].to_numpy(), groups)
    rows = PolarsRows(frame.lazy()).with_columns(x=times, estimate=pl.col("y"))
    chosen = pl.DataFrame([group_sizes[key].gather(selection.rows) for key in keys])
    shown = assign_panels(rows.with_columns(y=pl.col("x")), chosen).collect()
    shown = shown.select("panel", "x", "low", "high", "n", y="estimate").sort(
        "panel", "x", maintain_order=True
    )
    stable = _drop_warm_up(shown)
    downsampled = _downsample_windows(stable, min(_MAX_WINDOWS // len(selection.rows), _PER_PANEL))
    drawn, is_clipped = _clip_band(downsampled)

    y = Axis(noun)
    tooltips = [
        x.build_tooltip("x"),
        y.build_tooltip("y"),
        build_tooltip("low", "low"),
        build_tooltip("high", "high"),
        build_tooltip("n", "rows", ","),
    ]
    channels = dict(x=x.encode_x("x"), tooltip=tooltips)
    band, line = dict(color=theme.BLUE, opacity=0.3), dict(color=theme.BLUE, strokeWidth=1)
    layers = [
        build_layer("window", "area", band, y=y.encode_y("bottom"), y2="top", **channels),
        build_layer("window", "line", line, y=y.encode_y("y"), **channels),
    ]
    early = format_quantity(shown.height - stable.height, "early window")
    notes = [
        selection.note,
        "Shaded: the confidence interval.",
        "It is clipped where it is widest." if is_clipped else "",
        f"Left out: {early} with very few rows." if stable.height < shown.height else "",
        f"Thinned to {format_count(downsampled.height)} of {format_count(stable.height)} windows, "
        "keeping the lowest and highest estimate in each block."
        if downsampled.height < stable.height
        else "",
    ]
    parts = dict(window=drawn.with_columns(x.convert_units("x")))
    title = f"Rolling {noun} over {order_by}"
    return theme.build_panels(
        layers, parts, build_panel_labels(named, selection.rows), title=title, notes=notes
    )


def _build_time_axis(column: pl.Series) -> tuple[pl.Expr, Axis]:
    """The column `x` as numbers, and their axis."""
    name, scale, x = column.name, get_scale(column.name, column.dtype), pl.col("x")
    if get_type_family(scale.dtype) != "date":
        return to_float(x, scale), Axis(f"{name} (days)" if scale.temporal else name)
    tick = SECONDS["day"] / scale.per_unit
    ticks = pl.first().to_physical()
    first, last = column.to_frame().select(first=ticks.min(), last=ticks.max()).row(0)
    if not 0 < (span := (last - first) * tick) < 4 * theme.SUBSECOND_THRESHOLD:
        return to_float(x, scale), Axis(name, factor=SECONDS["day"] * 1e3, is_date=True)
    title = f"{name} after {format_values(column.bottom_k(1))[0]}"
    since = (x.to_physical() - first).cast(pl.Float64)
    return since, theme.build_subsecond_axis(title, sd=span / 4, per_value=tick)


def _drop_warm_up(windows: pl.DataFrame) -> pl.DataFrame:
    """The first windows hold so few rows that their estimates would dominate the axis."""
    width, n = pl.col("high") - pl.col("low"), pl.col("n")
    stable = (width <= 4 * width.median()).fill_null(False) | (n >= n.median())
    return windows.filter(stable.cum_max().over("panel"))


def _downsample_windows(windows: pl.DataFrame, max_windows: int) -> pl.DataFrame:
    """About `max_windows` windows per panel, keeping each block's extremes and long gaps."""
    windows = windows.with_row_index("row")
    counts = np.bincount(windows["panel"].to_numpy())
    stride = np.where(counts > max_windows, -(-counts // (max_windows // 2)), 1)
    row, y = pl.col("row"), pl.col("y")
    blocks = windows.group_by("panel", block=row // np.repeat(stride, counts))
    ends = blocks.agg(
        lowest=row.first() + y.arg_min().fill_null(0),
        highest=row.first() + y.arg_max().fill_null(0),
    )
    last = np.cumsum(counts)[counts > 0] - 1
    return windows[np.unique(np.concatenate([ends["lowest"], ends["highest"], last]))].drop("row")


def _clip_band(windows: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """The band as it is drawn, and whether an interval was clipped to keep the line legible."""
    low, high, y = pl.col("low"), pl.col("high"), pl.col("y")
    margin = 2 * (high - low).median().over("panel")
    drawn = windows.with_columns(
        bottom=low.clip(lower_bound=y.min().over("panel") - margin),
        top=high.clip(upper_bound=y.max().over("panel") + margin),
    )
    return drawn, drawn.select(((pl.col("bottom") > low) | (pl.col("top") < high)).any()).item()
