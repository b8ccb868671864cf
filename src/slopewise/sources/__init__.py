"""Convert the `data` argument into a source of rows."""

import os
from collections.abc import Mapping
from typing import Any

import polars as pl

from slopewise.engines.polars import PolarsRows
from slopewise.errors import Option, SlopewiseError
from slopewise.sources.arrow import convert_periods_to_dates
from slopewise.sources.base import Source
from slopewise.sources.exception_translation import summarize_exception, translate_exceptions
from slopewise.sources.frames import ArrowSource, EngineSource, PandasSource


def open_source(
    data: Any,
    *,
    storage_options: Mapping[str, str] | None = None,
    csv: Mapping[str, Any] | None = None,
    where: str | pl.Expr | None = None,
) -> Source:
    """Open `data`, skipping the partitions that `where` excludes. The caller filters the rows."""
    return _open_data(data, storage_options, csv).prune_partitions(where)


def _open_data(
    data: Any, storage_options: Mapping[str, str] | None, csv: Mapping[str, Any] | None
) -> Source:
    if isinstance(data, Source):
        return data
    paths = list(data) if isinstance(data, list | tuple) else [data]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        from slopewise.sources.paths import open_paths

        return open_paths([os.fspath(path) for path in paths], storage_options, csv)
    packages = _get_package_names(data)
    if csv is None and packages & {"deltalake", "pyiceberg"}:
        from slopewise.sources import tables

        if hasattr(data, "get_add_actions"):
            return tables.open_delta_table(data, storage_options)
        if hasattr(data, "current_snapshot"):
            return tables.open_iceberg_table(data, storage_options)
    if storage_options is not None or csv is not None:
        raise SlopewiseError(t"{Option('storage_options')} and csv apply only to paths and URLs")
    if (source := _open_frame(data)) is None:
        raise SlopewiseError(
            f"cannot read a {type(data).__name__}; pass a Polars, pandas, Arrow or Spark table, "
            "a DuckDB relation, a Delta or Iceberg table, or paths"
        )
    return source


def collect_frame(data: Any) -> pl.DataFrame:
    """Load a table of any supported type, or a dict of columns, into memory."""
    if (source := _open_frame(data)) is not None:
        return source.read(lambda rows: rows.collect(), None)
    try:
        return convert_periods_to_dates(pl.DataFrame(data, strict=False).lazy()).collect()
    except (TypeError, pl.exceptions.PolarsError) as error:
        raise SlopewiseError(
            f"expected a table, or a dict of columns: {summarize_exception(error)}"
        ) from None


def _get_package_names(data: Any) -> set[str]:
    """The packages of the base classes of `data`, which identify its type without an import."""
    # Before version 2, DuckDB's classes live in _duckdb.
    return {base.__module__.partition(".")[0].lstrip("_") for base in type(data).__mro__}


def _open_frame(data: Any) -> Source | None:
    packages = _get_package_names(data)
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        rows = PolarsRows(
            translate_exceptions(lambda: convert_periods_to_dates(data.lazy()), "the data", None)
        )
        return EngineSource(rows, in_memory=isinstance(data, pl.DataFrame))
    if "pandas" in packages and hasattr(data, "columns"):
        return PandasSource(data)
    if "pyarrow" in packages and (hasattr(data, "scanner") or hasattr(data, "num_rows")):
        return ArrowSource(data, in_memory=not hasattr(data, "scanner"))
    if "duckdb" in packages and hasattr(data, "project"):
        from slopewise.engines.duckdb import DuckRows

        return EngineSource(DuckRows(data))
    if "pyspark" in packages and hasattr(data, "selectExpr"):
        from slopewise.engines.spark import SparkRows

        return EngineSource(SparkRows(data))
    return None
