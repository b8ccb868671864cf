"""The trailing window of `refresh`.

The state has one more key, the period: the day of `order_by`, or its value if it is an integer.
In all else it is an ordinary state, so the window's fit is a filter and a rollup.
"""

from dataclasses import replace

import polars as pl

from slopewise.engines import Rows
from slopewise.engines.polars import column, parse_condition
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.design import Design, build_design, resolve_name_conflicts
from slopewise.estimation.window_bounds import (
    Span,
    Window,
    check_time_dtype,
    compute_window_bounds,
    parse_window_length,
)
from slopewise.model.options import Column, Model
from slopewise.model.scales import ColumnInfo
from slopewise.stored.state import State

_VALID_WINDOWS = "whole days such as '90d', '12w' or '6mo', or '5i' for an integer order_by"


def parse_window(window: Window, order_by: Column | None) -> Span | None:
    if window is None and order_by is None:
        return None
    if window is None:
        raise SlopewiseError(
            t"{Option('order_by', order_by)} needs {Option('window')}; give {_VALID_WINDOWS}"
        )
    try:
        span = parse_window_length(window)
    except SlopewiseError:
        span = None
    if not isinstance(span, Span) or span.nanoseconds:
        raise SlopewiseError(
            t"{Option('window', window)} is not valid for stored moments; give {_VALID_WINDOWS}"
        )
    if order_by is None:
        raise SlopewiseError(
            t"{Option('window', window)} needs {Option('order_by')}, the column of dates"
        )
    return span


def build_stored_model(model: Model) -> Model:
    """The model of the state, in which any `order_by` is the last key."""
    if model.order_by is None:
        return model
    return replace(model, by=(*model.by, model.order_by), order_by=None)


def _compute_period(time: pl.Expr, span: Span) -> pl.Expr:
    # Unlike a cast, `dt.date` uses the column's time zone.
    return time if span.steps else time.dt.date()


def add_period_key(rows: Rows, design: Design, span: Span) -> tuple[Rows, Design]:
    """The prepared rows with their period, and the design of the stored model."""
    model, column_infos = build_stored_model(design.model), dict(design.column_infos)
    name, dtype = column_infos.pop("time")
    check_time_dtype(span, name, dtype)
    key, key_name = model.keys[-1], resolve_name_conflicts(design.key_names, [name])[name]
    column_infos[key] = ColumnInfo(key_name, dtype if span.steps else pl.Date())
    rows = rows.with_columns(**{key: _compute_period(pl.col("time"), span)})
    return rows, replace(build_design(model, column_infos), is_immutable=design.is_immutable)


def select_window(state: State, model: Model, span: Span) -> tuple[State, Model]:
    """The moments in the window that ends on the latest period, and `model` limited to it."""
    key = state.design.model.keys[-1]
    period_info = state.design.column_infos[key]
    check_time_dtype(span, *period_info)
    periods = state.moments[key].drop_nulls().unique().sort()
    first_period = None
    if len(periods):
        starts, _ = compute_window_bounds(periods.to_frame("time").with_columns(run=0), span)
        first_period = periods[int(starts[-1])]
    first = pl.lit(first_period, periods.dtype)
    in_window = replace(state, moments=state.moments.filter(pl.col(key) >= first))
    total = in_window.roll_up(state.design.key_names[:-1])
    design = replace(total.design, column_infos={**total.design.column_infos, "time": period_info})
    # Later passes, such as `diagnose`, must read the same rows.
    where = _compute_period(column(model.order_by), span) >= first
    if model.where is not None:
        where = parse_condition(model.where) & where
    return replace(total, design=design), replace(model, where=where)
