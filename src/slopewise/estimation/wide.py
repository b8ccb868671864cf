"""Wide tables: selectors, and the long form of several outcomes or regressors.

The long form has one row for each row of the source and each of the columns. Its first key names
the column, so that every pass treats the columns as groups.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

import polars as pl

from slopewise.engines import ColumnInfos, Rows
from slopewise.errors import Option, SlopewiseError
from slopewise.formulas.iterative_refinement import subtract_origin
from slopewise.model.expression_names import name_expression
from slopewise.model.options import Column, Each, Model, as_columns
from slopewise.model.scales import MIXED_TYPES, ColumnInfo, Scale, get_scale
from slopewise.sources.base import Source

KEY_NAMES = dict(y="outcome", x="regressor")


def _is_selector(column: Column) -> bool:
    """Whether an expression selects any number of columns, and computes nothing."""
    if not isinstance(column, pl.Expr):
        return False
    return column.meta.has_multiple_outputs() and column.meta.is_column_selection()


def expand_columns(source: Source, model: Model) -> Model:
    """The model with names in place of selectors, and with a key for several y or x."""
    get_frame = cache(source.read_schema_frame)

    def expand(option: str, columns: Column) -> list[Column]:
        expanded: list[Column] = []
        for user in as_columns(columns):
            names = (
                get_frame().select(user).collect_schema().names() if _is_selector(user) else [user]
            )
            if not names:
                raise SlopewiseError(
                    t"{Option(option)} has the selector {user}, which matches no column"
                )
            expanded += names
        return expanded

    has_outcomes = isinstance(model.y, list | tuple) or _is_selector(model.y)
    y = Each(tuple(expand("y", model.y))) if has_outcomes else model.y
    x = Each(tuple(expand("x", model.x.columns))) if isinstance(model.x, Each) else model.x
    if _is_selector(x):
        x = names[0] if len(names := expand("x", x)) == 1 else names
    keys = [key for key in model.by if not isinstance(key, Each)]
    category = [keys.pop()] if model.categorical else []
    by = [*(each for each in (y, x) if isinstance(each, Each)), *expand("by", keys)]
    lists = {name: expand(name, getattr(model, name)) for name in ("controls", "absorb", "cluster")}
    return replace(model, y=y, x=x, by=(*by, *category), **lists)  # type: ignore[arg-type]


def get_wide_columns(model: Model) -> dict[str, Column]:
    """The user's outcomes or regressors, by internal name."""
    columns = model.by[0].columns if model.wide_role else ()
    return {f"wide{index}": user for index, user in enumerate(columns)}


def unpivot_columns(
    rows: Rows, model: Model, column_infos: ColumnInfos, key_name: str
) -> tuple[Rows, ColumnInfos]:
    """Replace the `get_wide_columns` by the first key and one column of values."""
    role, infos, labels = model.wide_role or "", dict(column_infos), dict[str, str]()
    by_dtype: dict[pl.DataType, list[str]] = defaultdict(list)
    for internal, user in get_wide_columns(model).items():
        name, dtype = infos.pop(internal)
        labels[internal] = name_expression(user, name)
        by_dtype[dtype].append(internal)
    if repeated := [label for label, count in Counter(labels.values()).items() if count > 1]:
        raise SlopewiseError(
            t"{Option(role)} names {repeated[0]!r} twice; give each column an alias"
        )
    key_dtype, value, parts = pl.Enum(list(labels.values())), f"raw_{role}", []
    shared = [name for name in rows.columns if name not in labels]
    for dtype, names in by_dtype.items():
        scale = get_scale(labels[names[0]], dtype, model.per, role=role)
        part = rows.unpivot({name: labels[name] for name in names}, shared, key_dtype, value)
        parts.append(part if len(by_dtype) == 1 else _convert_to_float(part, role, scale))
    infos["key0"] = ColumnInfo(key_name, key_dtype)
    infos[value] = ColumnInfo(f"each {KEY_NAMES[role]}", dtype if len(parts) == 1 else MIXED_TYPES)
    return parts[0].concat(parts[1:]), infos


def _convert_to_float(rows: Rows, role: str, scale: Scale) -> Rows:
    """The values as Float64, and in `{role}_remainder` what that conversion rounds off."""
    raw, ops = f"raw_{role}", rows.ops
    value, remainder = rows.to_float(raw, scale), ops.col("origin")
    rows = rows.with_columns(
        rounded=value, origin=ops.floor(value * scale.per_unit) if scale.exact else 0.0
    )
    if scale.exact:
        remainder = rows.subtract_ticks(raw, "origin", scale) / scale.per_unit
        remainder -= subtract_origin(ops.col("rounded"), ops.col("origin"), scale.per_unit)
    return rows.with_columns(**{raw: ops.col("rounded"), f"{role}_remainder": remainder})
