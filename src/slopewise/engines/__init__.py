"""The interface of an engine: renaming, row arithmetic, moments, sums and a null-safe join.

After `select_columns`, every column has an internal name, which no user's name can collide with.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import numpy as np
import polars as pl

from slopewise.model.options import Column
from slopewise.model.scales import ColumnInfo, Scale

if TYPE_CHECKING:
    from pyspark.sql import DataFrame as SparkDataFrame

# A Polars expression or SQL text, depending on the engine, or a constant.
type Expression = Any
# The function and its input column. "count" excludes nulls; "rows" counts every row.
Aggregate = tuple[Literal["sum", "min", "max", "count", "distinct", "rows"], str]
ColumnInfos = dict[str, ColumnInfo]
# Rows that are returned to the user unevaluated: a Spark frame for Spark input.
type LazyTable = pl.LazyFrame | SparkDataFrame
type TableFunction = Callable[[pl.DataFrame], pl.DataFrame]
# Gives one Boolean per row.
type RowPredicate = Callable[[pl.DataFrame], pl.Series | np.ndarray]


class Order(Protocol):
    """Values from the earlier rows of a group."""

    def lag(self, value: Expression, steps: int) -> Expression:
        """The value that many rows earlier, or null."""

    def lag_by(self, value: Expression, steps: Expression, most: int) -> Expression:
        """The same, where the steps are a column of integers from 1 to `most`."""

    def sum_cumulatively(self, value: Expression) -> Expression:
        """The sum up to and including this row."""


class Rows(ABC):
    """A lazy table of any size, in the engine that holds it."""

    # The `formulas.Ops` of this engine, with `col` and `coalesce`.
    ops: Any

    @property
    @abstractmethod
    def columns(self) -> list[str]: ...

    @abstractmethod
    def to_schema_frame(self) -> pl.LazyFrame:
        """A frame with the columns' names and the nearest Polars types, to expand selectors on."""

    @abstractmethod
    def apply_where(self, condition: Column) -> Self:
        """Apply the user's `where`."""

    @abstractmethod
    def select_columns(
        self,
        columns: Mapping[str, Column],
        *,
        carry: bool = False,
        group_keys: Sequence[str] = (),
        numbers: Collection[str] = (),
    ) -> tuple[Self, ColumnInfos]:
        """Give the user's columns internal names, and return their original names and types.

        Args:
            columns: The user's column for each internal name.
            carry: Append the table's original columns as `own0`, `own1` and so on.
            group_keys: The columns within whose groups any other Polars expression is evaluated.
            numbers: The columns that are not labels, so that their type may be widened freely.
        """

    @abstractmethod
    def to_float(self, name: str, scale: Scale) -> Expression:
        """A column as Float64, in the scale's unit."""

    @abstractmethod
    def match_text(self, name: str, text: str) -> Expression:
        """Whether a text column equals a value from the data."""

    @abstractmethod
    def subtract_ticks(self, name: str, origin: str, scale: Scale) -> Expression:
        """A column's ticks minus an integer, subtracted exactly, as Float64."""

    @abstractmethod
    def with_columns(self, **values: Expression) -> Self:
        """Add or replace columns."""

    @abstractmethod
    def filter(self, condition: Expression) -> Self: ...

    @abstractmethod
    def select(self, names: Sequence[str]) -> Self: ...

    @abstractmethod
    def unpivot(
        self, labels: Mapping[str, str], index: Sequence[str], key_dtype: pl.Enum, value: str
    ) -> Self:
        """A row for each row and each of the columns in `labels`, which have one type.

        It has the `index` columns, the column's label as `key0`, and its value as `value`.
        """

    @abstractmethod
    def concat(self, others: Sequence[Self]) -> Self:
        """The rows of all the tables, which have the same columns."""

    @abstractmethod
    def head(self, n: int) -> Self: ...

    @abstractmethod
    def aggregate(
        self, keys: Sequence[str], sums: Mapping[str, Aggregate], *, moments: Sequence[str] = ()
    ) -> Self:
        """One row per key.

        With `moments`, add n and the `merge.centred_sums` of those columns, which end in y and are
        null in the same rows.
        """

    @abstractmethod
    def join(self, other: Self | Table, keys: Sequence[str], *, inner: bool = False) -> Self:
        """The left or inner join on `keys`. A null key matches a null key."""

    @abstractmethod
    def with_row_index(self) -> Self:
        """Add `position`, which increases in the table's row order."""

    @abstractmethod
    def sort_within_groups(self, keys: Sequence[str], time: str | None) -> tuple[Self, Order]:
        """The rows, and their order within each group.

        Without `time`, or where it ties, rows keep the table's row order.
        """

    @abstractmethod
    def collect(self) -> pl.DataFrame: ...

    @abstractmethod
    def export(self, names: Mapping[str, str]) -> LazyTable:
        """The given columns under their output names, in the source's row order, unevaluated."""

    def materialize(self) -> Table:
        """Run the query, which has a row per group, and keep its result."""
        return Table(self.collect())

    def map_groups(
        self, keys: Sequence[str], function: Callable[[pl.DataFrame], pl.DataFrame]
    ) -> Table:
        """Reduce the rows in memory, by a function that gets whole groups in any row order."""
        return Table(function(self.collect()))

    def stream_to_polars(self) -> Rows:
        """The same rows in Polars, if the engine runs in this process. One scan at a time."""
        return self

    def cache(self) -> Self:
        """The same rows, computed only once."""
        return self


class ColumnBinder:
    """An engine's `Ops` that computes each `named` value once, as a column of `rows`."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rows.ops, name)

    def named(self, name: str, value: Expression) -> Expression:
        self.rows = self.rows.with_columns(**{name: value})
        return self.rows.ops.col(name)


def build_sums(names: Iterable[str]) -> dict[str, Aggregate]:
    return {name: ("sum", name) for name in names}


@dataclass(frozen=True)
class Table:
    """Results with a row per group, in memory. The Spark subclass stays in the cluster."""

    frame: pl.DataFrame

    def apply(self, function: TableFunction) -> Table:
        """Transform the table by a function that receives complete groups, in any row order."""
        return Table(function(self.frame))

    def join(self, other: Table, keys: Sequence[str]) -> Table:
        """The full outer join. A null key matches a null key."""
        if not keys:
            return Table(self.frame.hstack(other.frame))
        joined = self.frame.join(other.frame, keys, "full", nulls_equal=True, coalesce=True)
        return Table(joined)

    def stack(self, others: Sequence[Table]) -> Table:
        """The rows of all the tables."""
        return Table(pl.concat([*(other.frame for other in others), self.frame]))

    def any(self, predicate: RowPredicate) -> bool:
        """Whether the predicate is true for any row."""
        return bool(predicate(self.frame).any())

    def find_maximum(self, name: str) -> Any:
        return self.frame[name].max()
