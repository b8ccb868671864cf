"""The DuckDB engine, which works through the user's own relation and connection."""

import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import duckdb
import polars as pl
import pyarrow as pa
from duckdb import DuckDBPyRelation

from slopewise.engines import Aggregate, ColumnInfos, Expression, Table
from slopewise.engines.polars import PolarsRows
from slopewise.engines.sql import SqlRows, render_join_condition
from slopewise.engines.sqltext import quote_identifier, to_literal
from slopewise.errors import Option, SlopewiseError
from slopewise.model.options import Column
from slopewise.model.scales import ColumnInfo

if TYPE_CHECKING:
    from duckdb.sqltypes import DuckDBPyType

_TYPES: dict[str, pl.DataType] = {
    "boolean": pl.Boolean(),
    "float": pl.Float32(),
    "double": pl.Float64(),
    "null": pl.Null(),
    "date": pl.Date(),
    "timestamp_ns": pl.Datetime("ns"),
    "timestamp with time zone": pl.Datetime("us", "UTC"),
    "timestamptz_ns": pl.Datetime("ns", "UTC"),
    "interval": pl.Duration("us"),
    "varchar": pl.String(),
}
_EXPORTED_AS_TEXT = re.compile(r"INTERVAL|^TIME WITH TIME ZONE$|^BIT$")
_STREAM_BATCH_ROWS = 122_880
# Before 2.0, `DuckDBPyRelation.query` leaves a view in the database.
_QUERY_LEAVES_VIEW = duckdb.__version__.startswith("1.")
_IS_READ_ONLY = "(select readonly from duckdb_databases() where database_name = current_database())"


def connect() -> duckdb.DuckDBPyConnection:
    """A private connection that downloads nothing and writes nothing to the working directory."""
    return duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""})


def _to_polars_dtype(sql_type: DuckDBPyType) -> pl.DataType:
    if sql_type.id in _TYPES:
        return _TYPES[sql_type.id]
    if sql_type.id in ("enum", "decimal"):
        parameters: dict[str, Any] = dict(sql_type.children)
        return pl.Enum(parameters["values"]) if sql_type.id == "enum" else pl.Decimal(**parameters)
    if sql_type.id.startswith("timestamp"):
        return pl.Datetime("us")
    return pl.Int64() if sql_type.id.endswith(("int", "integer")) else pl.Object()


@dataclass(frozen=True)
class DuckRows(SqlRows):
    relation: DuckDBPyRelation
    label: str = "the DuckDB relation"

    wide_integer = "hugeint"
    hex_to_text = "decode(unhex('{}'))"
    row_number = "row_number() over ()"
    binary_minimum = "decode(min(encode({})))"

    @property
    def columns(self) -> list[str]:
        return self.relation.columns

    def _select(self, values: Sequence[str]) -> DuckRows:
        return replace(self, relation=self.relation.project(", ".join(values)))

    def _group_by(self, keys: Sequence[str], values: Sequence[str]) -> DuckRows:
        groups = self.relation.aggregate(", ".join([*keys, *values]), ", ".join(keys))
        return replace(self, relation=groups)

    def _select_user_columns(self, columns: Mapping[str, Column]) -> tuple[DuckRows, ColumnInfos]:
        names, values = [], []
        for internal, user in columns.items():
            is_name = isinstance(user, str)
            names.append(user if is_name else self.relation.select(user).columns[0])
            value = duckdb.SQLExpression(quote_identifier(user)) if is_name else user
            values.append(value.alias(internal))
        relation = self.relation.select(*values)
        column_infos = dict(
            zip(columns, map(ColumnInfo, names, map(_to_polars_dtype, relation.types)))
        )
        return replace(self, relation=self._normalize_types(relation)), column_infos

    def _normalize_types(self, relation: DuckDBPyRelation) -> DuckDBPyRelation:
        """Convert the columns whose values would change in a round trip through Polars."""
        conversions = {}
        for name, sql_type in zip(map(quote_identifier, relation.columns), relation.types):
            if sql_type.id == "interval":
                ticks = self._render_ticks(name, pl.Duration())
                conversions[name] = f"to_microseconds({ticks})"
            elif sql_type.id in ("timestamp_s", "timestamp_ms"):  # whose infinity would overflow
                conversions[name] = f"{name}::timestamp"
            elif sql_type.id != "enum" and "UNION(" in str(sql_type):  # JSON keeps the tag
                conversions[name] = f"to_json({name})::varchar"
        return _replace_columns(relation, conversions)

    def _find_collated(self, names: Sequence[str]) -> list[str]:
        types = dict(zip(self.columns, map(str, self.relation.types)))
        if not (names := [name for name in names if types[name] != "JSON"]):
            return []
        # A type does not show its collation, so compare a constant that inherits it.
        variants = "('A\u00e9', 'ae', 'ae\u0301')"
        probes = [f"coalesce(first({name}), 'a\u00e9') in {variants}" for name in names]
        results = self._aggregate_no_rows(", ".join(probes))
        return [name for name, is_collated in zip(names, results) if is_collated]

    def _render_ticks(self, name: str, dtype: pl.DataType) -> str:
        if dtype == pl.Date:
            return f"case when isfinite({name}) then {name} - date '1970-01-01' end"
        if dtype == pl.Duration:
            # epoch_us counts 360 days to the year, where we count 365.25.
            return f"(epoch_us({name}) + year({name}) * 453600000000)"
        return (
            f"epoch_ns({name})" if getattr(dtype, "time_unit", "") == "ns" else f"epoch_us({name})"
        )

    def apply_where(self, condition: Column) -> DuckRows:
        self._reject_polars_expression(condition)
        try:
            return replace(self, relation=self.relation.filter(condition))
        except duckdb.Error as error:
            raise SlopewiseError(t"{Option('where', condition)} is not valid: {error}") from None

    def filter(self, condition: Expression) -> DuckRows:
        return replace(self, relation=self.relation.filter(str(condition)))

    def unpivot(
        self, labels: Mapping[str, str], index: Sequence[str], key_dtype: pl.Enum, value: str
    ) -> DuckRows:
        enum = ", ".join(str(to_literal(label)) for label in key_dtype.categories)
        keys = ", ".join(str(to_literal(label)) for label in labels.values())
        return self._select(
            [
                *index,
                f"unnest([{keys}]::enum({enum})[]) as key0",
                f"unnest([{', '.join(labels)}]) as {value}",
            ]
        )

    def concat(self, others: Sequence[DuckRows]) -> DuckRows:
        relations = (rows.relation for rows in others)
        return replace(self, relation=reduce(DuckDBPyRelation.union, relations, self.relation))

    def head(self, n: int) -> DuckRows:
        return replace(self, relation=self.relation.limit(n))

    def _upload_frame(self, frame: pl.DataFrame, keys: Sequence[str]) -> DuckDBPyRelation:
        # A key's type, such as UUID or ENUM, may have been lost in the conversion to Arrow.
        types = {c: str(t) for c, t in zip(self.columns, self.relation.types) if c in keys}
        types |= {name: "uhugeint" for name, dtype in frame.schema.items() if dtype == pl.UInt128}
        frame = frame.cast({pl.UInt128: pl.String})
        values = [f"cast({c} as {types[c]}) as {c}" if c in types else c for c in frame.columns]
        table = frame.to_arrow()
        groups = self._scan_table(table)
        return (self._inline_table(table) if groups is None else groups).project(", ".join(values))

    def _scan_table(self, slopewise_uploaded_groups: pa.Table) -> DuckDBPyRelation | None:
        """A scan of the table, which DuckDB finds by its variable name, if the database allows."""
        # A rejected view would abort the user's transaction.
        if _QUERY_LEAVES_VIEW and self._aggregate_no_rows(f"count(*), {_IS_READ_ONLY}")[1]:
            return None
        view = f"slopewise_{uuid.uuid4().hex}"
        try:
            return self.relation.query(view, "from slopewise_uploaded_groups")
        except duckdb.CatalogException:  # the connection may not scan Python variables
            return None
        finally:
            if _QUERY_LEAVES_VIEW:
                self.relation.query(view, f"drop view if exists {view}")

    def _aggregate_no_rows(self, aggregates: str) -> tuple[object, ...]:
        """Evaluate SQL on the relation's connection and column types, without a scan."""
        return self.relation.limit(0).aggregate(aggregates).fetchall()[0]

    def _inline_table(self, table: pa.Table) -> DuckDBPyRelation:
        """Embed the table in the query, as a string constant that DuckDB formats and parses."""
        with connect() as connection:
            imported = connection.from_arrow(table)
            types = {
                name: str(sql_type) for name, sql_type in zip(imported.columns, imported.types)
            }
            row = ", ".join(f"{name} := {name}" for name in types)
            ((text,),) = imported.aggregate(f"list(struct_pack({row}))::varchar").fetchall()
        fields = ", ".join(f"{name} {sql_type}" for name, sql_type in types.items())
        one_row = self.relation.limit(0).aggregate("count(*)")
        constant = one_row.select(duckdb.ConstantExpression(text).alias("serialized"))
        return constant.project(f"unnest(serialized::struct({fields})[]) as r").project("r.*")

    def join(
        self, other: DuckRows | Table, keys: Sequence[str], *, inner: bool = False
    ) -> DuckRows:
        right = (
            self._upload_frame(other.frame, keys) if isinstance(other, Table) else other.relation
        )
        added = [f"b.{name}" for name in right.columns if name not in keys]
        joined = self.relation.set_alias("a").join(
            right.set_alias("b"), render_join_condition(keys), "inner" if inner else "left"
        )
        return replace(self, relation=joined.project(", ".join(["a.*", *added])))

    def cache(self) -> DuckRows:
        return replace(self, relation=self._upload_frame(self.collect(), self.columns))

    def collect(self) -> pl.DataFrame:
        relation, dtypes = self._prepare_export(self.relation)
        return relation.pl().cast(dtypes)

    def stream_to_polars(self) -> PolarsRows:
        relation, dtypes = self._prepare_export(self.relation)
        return PolarsRows(relation.pl(_STREAM_BATCH_ROWS, lazy=True).cast(dtypes), self.label)

    def export(self, names: Mapping[str, str]) -> pl.LazyFrame:
        ordered = self.relation.order("position").project(", ".join(names))
        relation, dtypes = self._prepare_export(ordered)
        return relation.pl(lazy=True).cast(dtypes).rename(dict(names))

    def _prepare_export(self, relation: DuckDBPyRelation) -> tuple[DuckDBPyRelation, pl.Schema]:
        """The relation in types that Polars can read, and the casts that restore the others."""
        relation = self._normalize_types(relation)
        dtypes, conversions = pl.Schema(), {}
        for name, sql_type in zip(relation.columns, relation.types):
            dtype, source = _to_polars_dtype(sql_type), quote_identifier(name)
            if dtype == pl.Duration:
                dtypes[name], conversions[source] = dtype, f"epoch_us({source})"
            elif dtype == pl.Enum:  # Arrow would lose the order of the labels
                dtypes[name], conversions[source] = dtype, f"{source}::varchar"
            elif sql_type.id == "uhugeint":  # Arrow would make the upper half negative
                dtypes[name], conversions[source] = pl.UInt128(), f"{source}::varchar"
            elif _EXPORTED_AS_TEXT.search(str(sql_type)):
                conversions[source] = f"{source}::varchar"
        return _replace_columns(relation, conversions), dtypes


def _replace_columns(relation: DuckDBPyRelation, values: Mapping[str, str]) -> DuckDBPyRelation:
    replacements = ", ".join(f"{value} as {name}" for name, value in values.items())
    return relation.project(f"* replace ({replacements})") if values else relation


def aggregate_stream(
    frame: pl.LazyFrame,
    keys: Sequence[str],
    sums: Mapping[str, Aggregate],
    *,
    moments: Sequence[str],
) -> pl.DataFrame:
    """Aggregate a Polars query batch by batch, in memory that depends on the groups alone."""
    inputs = {source for function, source in sums.values() if function != "rows"}
    frame = frame.select(*keys, *sorted((inputs | set(moments)) - set(keys)))
    schema = frame.collect_schema()
    # As integers, these keys return unchanged, whichever type DuckDB would convert them to.
    physical_keys = [key for key in keys if schema[key].is_temporal() or schema[key] == pl.Enum]
    frame = frame.with_columns(pl.col(physical_keys).to_physical())
    batches = frame.collect_batches(chunk_size=_STREAM_BATCH_ROWS, maintain_order=False)
    with connect() as connection:
        try:
            rows = DuckRows(connection.from_arrow(pa.RecordBatchReader.from_stream(batches)))
            groups = rows.aggregate(keys, sums, moments=moments).collect()
        except duckdb.InvalidInputException as error:  # which wraps the error of the Polars query
            raise pl.exceptions.ComputeError(str(error)) from None
    return groups.with_columns(
        pl.col(key).cat.to(schema[key]) if schema[key] == pl.Enum else pl.col(key).cast(schema[key])
        for key in keys
    )
