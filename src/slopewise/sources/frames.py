"""Sources that are already objects: frames, Arrow data and relations."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import polars as pl

from slopewise.engines import ColumnInfos, Rows
from slopewise.engines.polars import PolarsRows, column
from slopewise.errors import SlopewiseError, build_missing_column_error
from slopewise.model.options import Column
from slopewise.sources.arrow import (
    convert_periods_to_dates,
    find_offset_columns,
    find_ordered_enums,
    from_arrow,
    to_supported_type,
)
from slopewise.sources.base import RequiredColumns, Source
from slopewise.sources.exception_translation import translate_exceptions
from slopewise.sources.streaming import scan_batches

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    from pyarrow.dataset import Dataset


@dataclass
class EngineSource(Source):
    """Rows that an engine already holds, or knows how to read."""

    engine_rows: Rows
    in_memory: bool = False

    def get_rows(self, needed: RequiredColumns) -> Rows:
        return self.engine_rows


def _get_required_names(names: list[str], needed: RequiredColumns) -> list[str]:
    """Only these are converted, so that the type of an unused column cannot cause an error."""
    for name in needed or ():
        if name not in names:
            raise build_missing_column_error(name, names, "the data")
    return list(needed or names)


@dataclass
class ArrowSource(Source):
    """A table in memory, or a dataset that is read batch by batch."""

    data: pa.Table | pa.RecordBatch | Dataset
    in_memory: bool

    def get_rows(self, needed: RequiredColumns) -> Rows:
        frame = self._scan_columns(_get_required_names(self.data.schema.names, needed))
        offset_columns = find_offset_columns(self.data.schema)
        return PolarsRows(convert_periods_to_dates(frame), offset_columns=offset_columns)

    def _scan_columns(self, names: list[str]) -> pl.LazyFrame:
        import pyarrow as pa

        if self.in_memory:
            table = self.data.select(names)
            return from_arrow(table).lazy().cast(pl.Schema(find_ordered_enums(pa.table(table))))

        def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
            return map(from_arrow, self.data.to_batches(columns=columns))

        empty = from_arrow(self.data.schema.empty_table())
        # Polars' own scan can also prune the dataset's files, but takes only types that it has.
        type_pairs = zip(self.data.schema.types, empty.to_arrow().schema.types)
        if any(
            to_supported_type(a) != a
            or (a != b and (pa.types.is_temporal(a) or pa.types.is_decimal(a)))
            for a, b in type_pairs
        ):
            return scan_batches(empty[names].schema, read_batches)
        return pl.scan_pyarrow_dataset(self.data)


@dataclass
class PandasSource(Source):
    frame: pd.DataFrame
    in_memory = True

    def get_rows(self, needed: RequiredColumns, *, all_columns: bool = False) -> Rows:
        import pyarrow as pa

        frame, columns, orders, timestamp_types = self.frame, [], {}, {}
        column_names = [str(name) for name in frame.columns]
        levels = {
            str(n): n for n in frame.index.names if n is not None and str(n) not in column_names
        }
        for name in _get_required_names([*levels, *column_names], None if all_columns else needed):
            if name in levels:
                values = frame.index.get_level_values(levels[name]).to_series()
            elif name in (needed or ()) and column_names.count(name) > 1:
                raise SlopewiseError(f"the frame has two columns named {name!r}; rename one")
            else:
                values = frame.iloc[:, column_names.index(name)]
            columns.append(series := _convert_series(name, values, used=name in (needed or ())))
            if getattr(series.dtype, "time_zone", None) == "UTC":
                timestamp_types[name] = pa.array(values.dropna().head(1)).type
            if getattr(values.dtype, "ordered", False) and series.dtype != pl.Enum:
                order = _convert_series(name, values.cat.categories.to_series(), used=True)
                if not order.is_sorted() and (needed or {}).get(name) in ("key", "factor", "order"):
                    orders[name] = order
        table = pl.DataFrame({series.name: series for series in columns}).lazy()
        offset_columns = find_offset_columns(pa.schema(timestamp_types))
        return _PandasRows(table, offset_columns=offset_columns, orders=orders)

    def read_all_columns[T](self, job: Callable[[Rows], T], needed: RequiredColumns) -> T:
        return translate_exceptions(
            lambda: job(self.get_rows(needed, all_columns=True)), "the data", None
        )


def _convert_series(name: str, values: pd.Series, *, used: bool) -> pl.Series:
    import pandas as pd
    import pyarrow as pa

    if isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    if isinstance(values.dtype, pd.IntervalDtype):
        values = values.astype(
            pd.CategoricalDtype(values.dropna().drop_duplicates().sort_values(), True)
        )
    if isinstance(values.dtype, pd.CategoricalDtype):
        categories = values.cat.categories
        is_binned = isinstance(categories, pd.IntervalIndex)
        labels = _convert_series(
            name, (categories.astype(str) if is_binned else categories).to_series(), used=used
        )
        if labels.dtype == pl.String:
            # Polars would sort the labels of an ordered category lexicographically.
            labels = labels.cast(
                pl.Enum(labels) if values.cat.ordered or is_binned else pl.Categorical
            )
        return labels.gather(pl.Series(values.cat.codes.to_numpy()).replace(-1, None))
    try:
        table = from_arrow(pa.table({name: pa.array(values, from_pandas=True)}))
    except pa.ArrowException, OverflowError:
        if used:
            raise SlopewiseError(
                f"column {name!r} mixes types, or has one that Arrow lacks; "
                "convert it with pandas.to_numeric or astype(str)"
            ) from None
        return pl.Series(name, values.astype("string"))
    return convert_periods_to_dates(table.lazy()).collect().to_series()


@dataclass(frozen=True, kw_only=True)
class _PandasRows(PolarsRows):
    """`orders` has the ordered categories of numbers or dates that are not in ascending order.

    Only an Enum can keep such an order. `where` and expressions still see the values.
    """

    orders: dict[str, pl.Series] = field(default_factory=dict)

    def apply_where(self, condition: Column) -> _PandasRows:
        return replace(self, frame=super().apply_where(condition).frame)

    def select_columns(
        self, columns: Mapping[str, Column], **options: Any
    ) -> tuple[Any, ColumnInfos]:
        ranked = dict(columns)
        for internal, user in columns.items():
            if isinstance(user, str) and user in self.orders:
                labels = self.orders[user].cast(pl.String)
                ranked[internal] = column(user).cast(pl.String).cast(pl.Enum(labels))
        return super().select_columns(ranked, **options)
