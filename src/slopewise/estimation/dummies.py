"""Dummy coding, for the category of a contrast and for text controls."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from slopewise.engines import ColumnInfos, Rows, Table
from slopewise.errors import SlopewiseError
from slopewise.formulas.linalg import add_all
from slopewise.model.options import Model
from slopewise.model.scales import ColumnInfo, get_type_family


def get_sort_keys(name: str, dtype: pl.DataType) -> list[pl.Expr]:
    """Text sorts without regard to case, and an Enum in its own order."""
    if dtype in (pl.String, pl.Categorical):
        return [pl.col(name).cast(pl.String).str.to_lowercase(), pl.col(name)]
    return [pl.col(name)]


def sort_levels(levels: pl.Series) -> pl.Series:
    return levels.to_frame().sort(get_sort_keys(levels.name, levels.dtype)).to_series()


def join_dummies(rows: Rows, levels: pl.Series, names: Sequence[str]) -> Rows:
    """Add a dummy for each level of the column `levels.name`; all are null for any other value."""
    dummies = map(pl.Series, names, np.eye(len(names), len(levels)))
    rows = rows.select([name for name in rows.columns if name not in names])
    return rows.join(Table(pl.DataFrame([levels, *dummies])), [levels.name])


def encode_text_controls(
    rows: Rows, model: Model, column_infos: ColumnInfos
) -> tuple[Rows, ColumnInfos]:
    """Replace each `Dummy`'s raw text by 0 or 1, or by null if it is not one of the levels.

    It compares instead of joining, which would reorder the rows in DuckDB and Spark.
    """
    ops, column_infos = rows.ops, dict(column_infos)
    for indexes in model.text_controls:
        dummies = {f"raw_{model.control_keys[i]}": model.controls[i] for i in indexes}
        first, control = next(iter(dummies.items()))
        dtype = column_infos[first].dtype
        if dtype != pl.Null and get_type_family(dtype) != "text":
            raise SlopewiseError(
                f"column {control.name!r} was text in the fit, but is {dtype} here"
            )
        matches = (rows.match_text(first, level) for level in control.levels)
        code = add_all(ops.where(match, number, 0.0) for number, match in enumerate(matches, 1))
        rows, code = rows.with_columns(**{first: code}), ops.col(first)
        rows = rows.with_columns(
            **{
                name: ops.null_unless(code > 0, ops.where(code == dummy.index + 1, 1.0, 0.0))
                for name, dummy in dummies.items()
            }
        )
        for name, dummy in dummies.items():
            term = "=".join([dummy.name, *dummy.levels[dummy.index : dummy.index + 1]])
            column_infos[name] = ColumnInfo(term, pl.Float64())
    return rows, column_infos
