"""The Spark engine. Spark's own aggregates read the rows; only groups leave the executors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from inspect import signature
from itertools import chain
from typing import Any

import polars as pl
import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame, functions, types
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from slopewise.engines import ColumnInfos, Expression, RowPredicate, Table, TableFunction
from slopewise.engines.sql import SqlRows, render_join_condition
from slopewise.errors import Option, SlopewiseError
from slopewise.model.options import Column
from slopewise.model.scales import ColumnInfo

_TYPES: dict[type, pl.DataType] = {
    types.BooleanType: pl.Boolean(),
    types.FloatType: pl.Float32(),
    types.DoubleType: pl.Float64(),
    types.NullType: pl.Null(),
    types.DateType: pl.Date(),
    types.TimestampType: pl.Datetime("us", "UTC"),
    types.TimestampNTZType: pl.Datetime("us"),
    types.DayTimeIntervalType: pl.Duration("us"),
    types.StringType: pl.String(),
}


def _to_polars_dtype(spark_type: types.DataType) -> pl.DataType:
    if isinstance(spark_type, types.DecimalType):
        return pl.Decimal(spark_type.precision, spark_type.scale)
    if isinstance(spark_type, types.IntegralType):
        return pl.Int64()
    return _TYPES.get(type(spark_type), pl.Object())


def _to_spark_column(user: Column) -> SparkColumn:
    return functions.col("`" + user.replace("`", "``") + "`") if isinstance(user, str) else user


def _to_arrow(frame: pl.DataFrame) -> pa.Table:
    """The frame in exactly the Arrow types that Spark expects."""
    table = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
    return table.cast(_get_arrow_schema(_to_spark_schema(table)))


def _get_arrow_schema(schema: types.StructType) -> pa.Schema:
    # Later releases of PySpark require `timezone`, and earlier ones do not accept it.
    takes_zone = "timezone" in signature(to_arrow_schema).parameters
    return to_arrow_schema(schema, timezone="UTC") if takes_zone else to_arrow_schema(schema)


def _to_spark_schema(table: pa.Table) -> types.StructType:
    return from_arrow_schema(table.schema, prefer_timestamp_ntz=True)


def _join_frames(left: DataFrame, right: DataFrame, keys: Sequence[str], how: str) -> DataFrame:
    values = [
        f"coalesce(a.{key}, b.{key}) as {key}" if how == "full" else f"a.{key}" for key in keys
    ]
    for side, frame in (("a", left), ("b", right)):
        values += [f"{side}.{name}" for name in frame.columns if name not in keys]
    joined = left.alias("a").join(
        right.alias("b"), functions.expr(render_join_condition(keys)), how
    )
    return joined.selectExpr(*values)


@dataclass(frozen=True)
class SparkRows(SqlRows):
    frame: DataFrame
    label: str = "the Spark frame"
    # The internal keys of a group, if the results stay in the cluster.
    partition_keys: Sequence[str] | None = None
    # Spark has no Enum, so the key of `unpivot` is text until it is collected.
    first_key_dtype: pl.Enum | None = None

    wide_integer = "decimal(38, 0)"
    hex_to_text = "cast(unhex('{}') as string)"
    has_variable_lag = False
    row_number = "monotonically_increasing_id()"
    binary_minimum = "cast(min(cast({} as binary)) as string)"

    @property
    def columns(self) -> list[str]:
        return self.frame.columns

    def _select(self, values: Sequence[str]) -> SparkRows:
        return replace(self, frame=self.frame.selectExpr(*values))

    def _group_by(self, keys: Sequence[str], values: Sequence[str]) -> SparkRows:
        return replace(self, frame=self.frame.groupBy(*keys).agg(*map(functions.expr, values)))

    def _select_user_columns(self, columns: Mapping[str, Column]) -> tuple[SparkRows, ColumnInfos]:
        frame = self.frame.select(*map(_to_spark_column, columns.values()))
        column_infos = {
            internal: ColumnInfo(field.name, _to_polars_dtype(field.dataType))
            for internal, field in zip(columns, frame.schema.fields)
        }
        frame = frame.toDF(*columns)
        # Arrow has no type for these intervals, so as labels they become strings.
        as_strings = {
            field.name: frame[field.name].cast("string")
            for field in frame.schema.fields
            if isinstance(field.dataType, types.YearMonthIntervalType | types.CalendarIntervalType)
            and not field.name.startswith(("own", "time"))
        }
        return replace(self, frame=frame.withColumns(as_strings)), column_infos

    def _find_collated(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.frame.schema[name].dataType != types.StringType()]

    def _decimal_to_string(self, name: str, dtype: pl.Decimal) -> str:
        # With ANSI mode off, a cast writes a small decimal in scientific notation.
        return f"replace(format_number({name}, {dtype.scale}), ',', '')"

    def _render_ticks(self, name: str, dtype: pl.DataType) -> str:
        if dtype == pl.Date:
            return f"unix_date({name})"
        if dtype == pl.Datetime("us", "UTC"):
            return f"unix_micros({name})"
        if dtype != pl.Duration:
            # timestampdiff would first convert a TIMESTAMP_NTZ to the session's time zone.
            name = f"{name} - timestamp_ntz '1970-01-01 00:00:00'"
        return f"cast(cast({name} as interval day to second) as decimal(24, 6)) * 1000000"

    def apply_where(self, condition: Column) -> SparkRows:
        self._reject_polars_expression(condition)
        try:
            frame = self.frame.where(condition)
            frame.schema  # noqa: B018 (Spark Connect analyzes a query only on demand)
        except PySparkException as error:
            cause = str(error).strip().partition("\n")[0]
            raise SlopewiseError(t"{Option('where', condition)} is not valid: {cause}") from None
        return replace(self, frame=frame)

    def filter(self, condition: Expression) -> SparkRows:
        return replace(self, frame=self.frame.where(str(condition)))

    def unpivot(
        self, labels: Mapping[str, str], index: Sequence[str], key_dtype: pl.Enum, value: str
    ) -> SparkRows:
        frame = self.frame.unpivot(list(index), list(labels), "key0", value)
        label = functions.create_map(*map(functions.lit, chain(*labels.items())))[frame["key0"]]
        return replace(self, frame=frame.withColumn("key0", label), first_key_dtype=key_dtype)

    def concat(self, others: Sequence[SparkRows]) -> SparkRows:
        return replace(self, frame=reduce(lambda a, b: a.unionByName(b.frame), others, self.frame))

    def head(self, n: int) -> SparkRows:
        return replace(self, frame=self.frame.limit(n))

    def join(
        self, other: SparkRows | Table, keys: Sequence[str], *, inner: bool = False
    ) -> SparkRows:
        right = other.frame
        if isinstance(right, pl.DataFrame):
            table = _to_arrow(right)
            right = self.frame.sparkSession.createDataFrame(table, _to_spark_schema(table))
        return replace(
            self, frame=_join_frames(self.frame, right, keys, "inner" if inner else "left")
        )

    def cache(self) -> SparkRows:
        return replace(self, frame=self.frame.localCheckpoint(eager=False))

    def collect(self) -> pl.DataFrame:
        frame = pl.DataFrame(self.frame.toArrow())
        if self.first_key_dtype and "key0" in frame:
            return frame.cast({"key0": self.first_key_dtype})
        return frame

    def materialize(self) -> Table:
        if self.partition_keys is None:
            return super().materialize()
        return _partition_groups(self.frame, self.partition_keys)

    def map_groups(self, keys: Sequence[str], function: TableFunction) -> Table:
        reduced = _partition_groups(self.frame, keys).apply(function)
        return replace(self, frame=reduced.frame).materialize()

    def export(self, names: Mapping[str, str]) -> DataFrame:
        return self.frame.select(*names).toDF(*names.values())


def _partition_groups(frame: DataFrame, keys: Sequence[str]) -> SparkTable:
    """Shuffle each group into one partition, and keep the result so that this happens once."""
    partitioned = frame.repartition(*keys) if keys else frame.repartition(1)
    return SparkTable(partitioned.localCheckpoint(eager=False), keys)


def _map_partition(
    pipeline: Sequence[TableFunction], batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    if batch_list := list(batches):
        frame = pl.DataFrame(pa.Table.from_batches(batch_list))
        yield from _to_arrow(_apply_all(pipeline, frame)).to_batches()


def _apply_all(pipeline: Sequence[TableFunction], frame: pl.DataFrame) -> pl.DataFrame:
    return reduce(lambda result, function: function(result), pipeline, frame)


class SparkTable(Table):
    """Results with a row per group that stay in the cluster, each group in one partition.

    Consecutive calls of `apply` are fused, and run in one Python task without a shuffle.
    """

    def __init__(
        self, source: DataFrame, keys: Sequence[str], pending: Sequence[TableFunction] = ()
    ) -> None:
        self._source, self._keys, self._pending = source, keys, pending

    @property
    def frame(self) -> DataFrame:
        if not self._pending:
            return self._source
        empty = pl.DataFrame(_get_arrow_schema(self._source.schema).empty_table())
        schema = _to_spark_schema(_to_arrow(_apply_all(self._pending, empty)))
        return self._source.mapInArrow(partial(_map_partition, self._pending), schema)

    def _checkpoint_results(self) -> SparkTable:
        """Keep the results of the pending functions when the next job computes them."""
        if self._pending:
            self._source, self._pending = self.frame.localCheckpoint(eager=False), ()
        return self

    def apply(self, function: TableFunction) -> SparkTable:
        return SparkTable(self._source, self._keys, (*self._pending, function))

    def join(self, other: Table, keys: Sequence[str]) -> SparkTable:
        return _partition_groups(_join_frames(self.frame, other.frame, keys, "full"), self._keys)

    def stack(self, others: Sequence[Table]) -> SparkTable:
        if not others:
            return self
        frames = (other.frame for other in others)
        return _partition_groups(
            reduce(lambda a, b: a.unionByName(b), frames, self.frame), self._keys
        )

    def any(self, predicate: RowPredicate) -> bool:
        matches = self._checkpoint_results().apply(
            lambda frame: frame.filter(predicate(frame)).head(1)
        )
        # isEmpty would run a job for each of several growing subsets of the partitions.
        return bool(matches.frame.select(functions.lit(True)).collect())

    def find_maximum(self, name: str) -> Any:
        return self._checkpoint_results().frame.agg(functions.max(name)).first()[0]
