"""`rolling()`: the result row for each row's trailing window."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.wide import expand_columns
from slopewise.estimation.window_bounds import Window
from slopewise.estimation.windows import fit_windows
from slopewise.model.options import Column, Columns, Log, Model, Per
from slopewise.sources import open_source


def rolling(
    data: Any,
    y: Column,
    x: Column | None,
    by: Any = None,
    *,
    order_by: Column,
    window: Window = None,
    min_rows: int = 1,
    controls: Columns = None,
    log: Log | None = None,
    intercept: bool = True,
    where: Any = None,
    level: float = 0.95,
    per: Per = "day",
    storage_options: Mapping[str, str] | None = None,
    csv: Mapping[str, Any] | None = None,
) -> pl.DataFrame:
    """The keys, `order_by` and the result row for each row's trailing window, sorted by both.

    Standard errors are classical. The options that are not listed here are those of `fit`.

    Args:
        order_by: The column that orders the rows in time. Rows that tie in it enter and leave a
            window together.
        window: A count of rows, a duration such as "30d", integer steps such as "30i", or None for
            an expanding window.
        min_rows: A window with fewer used rows has only `n`, `n_dropped` and `df`, and the status
            `too_few_rows`. By default a group's short first windows are fitted too.
        controls: Numeric control variables. One that is constant in a window is dropped there.
    """
    if order_by is None:
        raise SlopewiseError(
            t"rolling needs {Option('order_by')}, the column that orders the rows in time"
        )
    model = Model(
        y=y,
        x=x,
        by=by,
        controls=controls,
        log=log,
        intercept=intercept,
        order_by=order_by,
        where=where,
        level=level,
        per=per,
    )
    source = open_source(data, storage_options=storage_options, csv=csv, where=where)
    model = expand_columns(source, model)
    if model.wide_role:
        raise SlopewiseError(
            t"{Option(model.wide_role)} takes one column in rolling; call it once for each column"
        )
    return fit_windows(source, model, window, min_rows)
