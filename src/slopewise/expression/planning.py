"""The Polars plan of a regression, which is built once the columns' types are known.

Polars aggregates each group, and a `Finisher` runs the formulas once over all groups. As
expressions, an eager query would repeat each aggregate wherever a formula names it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import polars as pl
import polars.selectors as cs

from slopewise.engines.integer_overflow import widen_integers_lazily
from slopewise.engines.polars import PolarsOps, build_moment_aggregates, column, to_float
from slopewise.errors import Option, SlopewiseError
from slopewise.expression.eager_detection import is_eager
from slopewise.expression.finisher import Finisher, Output
from slopewise.formulas.ols import Specification
from slopewise.formulas.rows import FLAG_COLUMNS, clean_row
from slopewise.model.options import CLUSTER_VCOV_TYPES, SERIAL_VCOV_TYPES, Column, Each, Model
from slopewise.model.scales import ColumnInfo, Scale, get_control_names, get_scales
from slopewise.numeric.results import get_result_dtype

_NUMPY_DTYPES = {pl.Float64, pl.Float32, pl.Int64, pl.Int32, pl.Int16, pl.Int8, pl.UInt32}


def _is_multiple(user: Column) -> bool:
    return isinstance(user, pl.Expr) and user.meta.has_multiple_outputs()


def _build_single_column_error(option: str) -> SlopewiseError:
    return SlopewiseError(
        t"{Option(option)} takes one column; give further regressors to controls=, or use "
        t"slopewise.fit with slopewise.each for a regression on each"
    )


def build_expression(output: Output, options: dict[str, Any]) -> pl.Expr:
    """From the arguments of `slr`."""
    if str(options["se"]).lower() in (*SERIAL_VCOV_TYPES, *CLUSTER_VCOV_TYPES):
        raise SlopewiseError(
            t"{Option('se', options['se'])} needs order_by or cluster; use slopewise.fit"
        )
    if isinstance(y := options["y"], list | tuple):
        if not y or not all(isinstance(name, str) for name in y):
            raise SlopewiseError(t"{Option('y', y)} is not valid; give names or a selector")
        options["y"] = cs.by_name(*y)
    if isinstance(options["x"], list | tuple | Each):
        raise _build_single_column_error("x")
    model, inputs = Model(**options), []
    for role, user in model.numbers.items():
        value = column(user) if isinstance(user, str) else widen_integers_lazily(column(user))
        # Polars calls the planner once for each column of y's selector, but not of a struct's.
        inputs.append(pl.struct(value) if role != "y" and _is_multiple(user) else value)
    expression = pl.pipe_with_dtype(inputs, partial(_plan_expression, output, model))
    name = output if output == "slr" else f"slr_{output}"
    return expression if _is_multiple(model.y) else expression.alias(name)


def _get_name(user: str | pl.Expr) -> str:
    if isinstance(user, str):
        return user
    return user.meta.output_name(raise_if_undetermined=False) or str(user)


def _plan_expression(
    output: Output, model: Model, inputs: list[tuple[pl.Expr, pl.DataType]]
) -> pl.Expr:
    # An eager query gathers each group's rows anew for every aggregate, so there one list of each
    # column is far quicker than the moments. A lazy query streams the moments, but not lists.
    use_lists = output != "slr" or model.robust or model.weights is not None or is_eager()
    if all(isinstance(user, str) for user in model.numbers.values()):
        return _plan_named(output, model, tuple(dtype for _, dtype in inputs), use_lists)
    has_several_outcomes, expanded, controls = _is_multiple(model.y), inputs[:1], []
    for (role, user), (value, dtype) in list(zip(model.numbers.items(), inputs))[1:]:
        users, columns = [user], [(value, dtype)]
        if _is_multiple(user) and isinstance(dtype, pl.Struct):
            columns = [(value.struct[i], field.dtype) for i, field in enumerate(dtype.fields)]  # type: ignore[misc]
            users = [field.name for field in dtype.fields]
        if role in model.control_keys:
            controls += users
        elif len(users) != 1:
            raise _build_single_column_error("x" if role == "x" else "weights")
        expanded += columns
    model = replace(model, y=inputs[0][0] if has_several_outcomes else model.y, controls=controls)
    values, dtypes = zip(*expanded)
    expression = _build_plan(output, model, values, dtypes, use_lists)
    if not has_several_outcomes:
        return expression
    return expression.alias(_get_name(model.y) + ("" if output == "slr" else f"_{output}"))


@lru_cache(maxsize=64)
def _plan_named(
    output: Output, model: Model, dtypes: Sequence[pl.DataType], use_lists: bool
) -> pl.Expr:
    """On a small frame, building the expression takes as long as reading the rows."""
    return _build_plan(output, model, list(map(column, model.numbers.values())), dtypes, use_lists)


def _build_plan(
    output: Output,
    model: Model,
    values: Sequence[pl.Expr],
    dtypes: Sequence[pl.DataType],
    use_lists: bool,
) -> pl.Expr:
    names = {role: _get_name(user) for role, user in model.numbers.items()}
    scales = get_scales(model, {r: ColumnInfo(names[r], dtype) for r, dtype in zip(names, dtypes)})
    given = dict(zip(names, values))
    summary = _list_rows(given, scales) if use_lists else _aggregate_moments(model, given, scales)
    struct = pl.struct([value.alias(name) for name, value in summary.items()])
    spec = Specification[Any].from_model(model, scales)
    finisher = Finisher(output, model, scales, spec, get_control_names(model, names))
    if output == "slr":
        return struct.map_batches(
            finisher, _get_dtype_expression(bool(model.controls)), is_elementwise=True
        )
    lists = struct.map_batches(finisher, pl.List(pl.Float64), is_elementwise=True)
    return lists.explode(empty_as_null=False)


@cache
def _get_dtype_expression(has_controls: bool) -> pl.DataTypeExpr:
    """Converting the struct type takes longer than building the rest of the expression."""
    return get_result_dtype(controls=has_controls).to_dtype_expr()


def _aggregate_moments(
    model: Model, given: Mapping[str, pl.Expr], scales: Mapping[str, Scale]
) -> dict[str, pl.Expr]:
    values = {role: to_float(value, scales[role]) for role, value in given.items()}
    # Only a float can be NaN or huge.
    finite = {role: value.is_not_null() for role, value in given.items() if scales[role].exact}
    clean = clean_row(PolarsOps, values, log_x=model.log_x, log_y=model.log_y, known_finite=finite)
    flags = {name: clean[name].count() for name in FLAG_COLUMNS if name in clean}
    moments = build_moment_aggregates({variable: clean[variable] for variable in model.variables})
    return {"rows": pl.len(), **flags, **moments}


def _list_rows(given: Mapping[str, pl.Expr], scales: Mapping[str, Scale]) -> dict[str, pl.Expr]:
    """Each group's values as ticks or floats, in a type that NumPy has."""
    ticks = {}
    for role, value in given.items():
        dtype = scales[role].dtype
        ticks[role] = value if dtype == pl.Float64 else value.to_physical()
        if not (dtype.is_temporal() or dtype in _NUMPY_DTYPES):
            ticks[role] = ticks[role].cast(pl.Float64)
    if not all(value.meta.is_column() for value in given.values()):
        # An expression may give one value for a whole group, or fewer rows than the group has.
        has_any = pl.any_horizontal(value.is_not_null() for value in given.values())
        ticks = {role: pl.when(has_any).then(value) for role, value in ticks.items()}
        # The count is a list too. A struct of lists and numbers is built one group at a time.
        ticks["rows"] = pl.len()
    return {name: value.implode() for name, value in ticks.items()}
