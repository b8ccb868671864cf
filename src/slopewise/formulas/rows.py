"""Which rows a fit uses, and their values on the fitted scale."""

from collections.abc import Mapping
from functools import reduce
from operator import and_

from slopewise.formulas.ops import Element, Ops

MAX_MAGNITUDE = 1e100
_MIN_POSITIVE = 5e-324
# Columns that are null except in the rows that they count.
FLAG_COLUMNS = ("n_nonpositive", "n_negative")


def is_usable[V: Element](ops: Ops[V], value: V, positive: V | bool = False) -> V:
    """Whether a value is not null, NaN or huge, and is above 0 if it must be `positive`."""
    return ops.between(value, ops.where(positive, _MIN_POSITIVE, -MAX_MAGNITUDE), MAX_MAGNITUDE)


def is_negative[V: Element](ops: Ops[V], weight: V) -> V:
    return is_usable(ops, -weight, True)


def to_fitted_scale[V: Element](ops: Ops[V], value: V, log: V | bool) -> V:
    """The value or its log. A y ≤ 0 gets a placeholder, and its group `nonpositive_y`."""
    if log is False:
        return value
    return ops.where(log, ops.ln(ops.greatest(value, _MIN_POSITIVE)), value)


def is_row_used[V: Element](
    ops: Ops[V], values: Mapping[str, V], *, log_x: V | bool, known_finite: Mapping[str, V | bool]
) -> V | bool:
    """Whether all of a row's values are usable. `known_finite` holds cheaper tests for some."""
    tests: list[V | bool] = []
    for role, value in values.items():
        positive = log_x if role == "x" else role == "w"
        is_known = role in known_finite and positive is False
        tests.append(known_finite[role] if is_known else is_usable(ops, value, positive))
    return reduce(and_, tests)


def clean_row[V: Element](
    ops: Ops[V],
    values: Mapping[str, V],
    *,
    log_x: V | bool,
    log_y: V | bool,
    has_labels: V | bool = True,
    known_finite: Mapping[str, V | bool] | None = None,
) -> dict[str, V]:
    """x, y, w and any controls on the fitted scale, all null in a dropped row; and the flags.

    Without an x, x is 0. `has_labels` is false where a cluster, category or time is missing.
    """
    y, x, w = values["y"], values.get("x"), values.get("w")
    is_used = is_row_used(ops, {"y": y, **values}, log_x=log_x, known_finite=known_finite or {})
    if has_labels is not True:
        is_used = and_(is_used, has_labels)
    fitted = {
        **values,
        "x": 0.0 if x is None else to_fitted_scale(ops, x, log_x),
        "y": to_fitted_scale(ops, y, log_y),
    }
    columns = {role: ops.null_unless(is_used, value) for role, value in fitted.items()}
    if log_y is not False:
        columns["n_nonpositive"] = ops.null_unless((y <= 0.0) & is_used & log_y, 1)
    if w is not None:
        columns["n_negative"] = ops.null_unless(is_negative(ops, w), 1)
    return columns
