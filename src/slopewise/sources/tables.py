"""Delta and Iceberg tables, each pinned to the snapshot that was current when it was opened."""

import copy
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote

import polars as pl

from slopewise.engines import Rows
from slopewise.engines.polars import PolarsRows, column
from slopewise.engines.sqltext import quote_identifier
from slopewise.errors import SlopewiseError
from slopewise.sources.base import FILE_COLUMN, LARGE_BYTES, FileSet, RequiredColumns
from slopewise.sources.exception_translation import translate_exceptions
from slopewise.sources.hive import Partitions
from slopewise.sources.parquet import scan_files
from slopewise.sources.stores import StorageOptions, Store
from slopewise.sources.streaming import scan_batches

if TYPE_CHECKING:
    from deltalake import DeltaTable
    from pyiceberg.table import Table as IcebergTable

_ABSOLUTE_PATH = r"^(/|\w+:/)"
# With any other reader feature, such as deletion vectors, a data file alone does not give its rows.
_SINGLE_FILE_FEATURES = {"timestampNtz"}
# pyiceberg's names for storage_options.
_ICEBERG_OPTIONS = dict(
    access_key_id="s3.access-key-id",
    secret_access_key="s3.secret-access-key",
    session_token="s3.session-token",
    token="s3.session-token",
    default_region="s3.region",
    region="s3.region",
    endpoint="s3.endpoint",
    endpoint_url="s3.endpoint",
    skip_signature="s3.anonymous",
    account_name="adls.account-name",
    account_key="adls.account-key",
    sas_key="adls.sas-token",
)


def _import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise SlopewiseError(
            f"this table needs slopewise's {extra} extra; install it, or pip install {package}"
        ) from None


class Snapshot(FileSet):
    """One version of a table. To `refresh` it is a single file with that version."""

    def __init__(
        self, frame: pl.LazyFrame, location: str, version: str, size: int, options: StorageOptions
    ) -> None:
        self.frame, self.location, self.size, self.options = frame, location, size, options
        self.file_versions = {location: version}
        self.schema_signature = str(frame.collect_schema())

    def _scan_table(self, required: RequiredColumns) -> pl.LazyFrame:
        return self.frame

    def get_rows(self, required: RequiredColumns, /) -> Rows:
        return PolarsRows(self._scan_table(required), self.location, self.size > LARGE_BYTES)

    def read[T](self, job: Callable[[Rows], T], required: RequiredColumns, /) -> T:
        return translate_exceptions(
            lambda: job(self.get_rows(required)), self.location, self.options
        )

    def select_files(self, paths: Sequence[str]) -> Snapshot:
        frame = self._scan_table(None).with_columns(pl.lit(self.location).alias(FILE_COLUMN))
        return Snapshot(
            frame if paths else frame.clear(), self.location, "", self.size, self.options
        )

    def would_read(self, path: Path) -> bool:
        # No other file belongs in a table's directory: VACUUM deletes what the log does not list.
        location = self.location.removeprefix("file:")
        directories = map(Store().resolve_path, (location, unquote(location)))
        return any(map(path.is_relative_to, directories))


class DeltaSnapshot(Snapshot):
    def __init__(self, table: DeltaTable, options: StorageOptions) -> None:
        protocol, add_actions = table.protocol(), pl.DataFrame(table.get_add_actions())
        features = set(protocol.reader_features or ()) - _SINGLE_FILE_FEATURES
        if protocol.min_reader_version == 2:
            features.add("columnMapping")
        # A shallow clone lists another table's files by absolute path, which Polars would not find.
        if add_actions["path"].str.contains(_ABSOLUTE_PATH).any():
            features.add("shallowClone")
        # Polars matches deletion vectors to files by path, and ignores those whose path it
        # percent-encodes differently.
        is_encoded = "%" in table.table_uri or add_actions["path"].str.contains("%").any()
        polars_can_read = not features or (features == {"deletionVectors"} and not is_encoded)
        frame = pl.scan_delta(table) if polars_can_read else _scan_with_deltalake(table)
        table_id, size = table.metadata().id, int(add_actions["size_bytes"].sum())
        location = table.table_uri.removeprefix("file://")
        super().__init__(frame, location, f"{table_id}:{table.version()}", size, options)
        # A state that Polars' reader wrote for such a table may include deleted rows.
        self.schema_signature += table_id if polars_can_read else f"{table_id}:deltalake"
        self.table = table
        # None if the data files cannot be read separately.
        self.partitions = None if features else self._list_files(add_actions)

    def _list_files(self, add_actions: pl.DataFrame) -> Partitions | None:
        paths, schema = self.table.file_uris(), self.frame.collect_schema()
        if not all(map(str.endswith, paths, map(unquote, add_actions["path"]))):
            return None
        self.file_sizes = dict(zip(paths, add_actions["size_bytes"]))
        times = dict(zip(paths, add_actions["modification_time"]))
        self.file_versions = {p: f"{self.file_sizes[p]}:{times[p]}" for p in sorted(paths)}
        # The partition values come from the log, because the paths need not contain them.
        keys = {name: schema[name] for name in self.table.metadata().partition_columns}
        if not keys or not paths:
            return Partitions(keys, {path: {} for path in paths})
        values = add_actions["partition"].struct.unnest().cast(keys).to_dicts()
        return Partitions(keys, dict(zip(paths, values)))

    def prune_partitions(self, where: str | pl.Expr | None) -> Self:
        pruned, schema = copy.copy(self), self.frame.collect_schema()
        if partitions := self.partitions:
            paths = partitions.prune_files(
                [*self.file_versions], where, partitions.schema, lambda _: schema
            )
            pruned.file_versions = {path: self.file_versions[path] for path in paths}
        return pruned

    def _scan_table(self, required: RequiredColumns) -> pl.LazyFrame:
        # `scan_delta` overflows on Spark's INT96 timestamps after 2262; the other readers do not.
        schema = self.frame.collect_schema()
        if not any(schema.get(name) == pl.Datetime for name in required or schema):
            return self.frame
        if self.partitions and self.file_versions:
            frame = self._scan_data_files(list(self.file_versions), self.partitions)
            return frame.select(map(column, schema))
        return _scan_with_deltalake(self.table)

    def select_files(self, paths: Sequence[str]) -> Snapshot:
        if self.partitions is None or not paths:
            return super().select_files(paths)
        frame, size = (
            self._scan_data_files(paths, self.partitions),
            sum(self.file_sizes[p] for p in paths),
        )
        return Snapshot(frame, self.location, "", size, self.options)

    def _scan_data_files(self, paths: Sequence[str], partitions: Partitions) -> pl.LazyFrame:
        schema = self.frame.collect_schema()
        return scan_files(
            paths,
            partitions,
            list(partitions.schema),
            includes_file_paths=True,
            storage_options=self.options,
            schema={name: dtype for name, dtype in schema.items() if name not in partitions.schema},
            # The table's schema applies: older files lack later columns, and Spark writes INT96.
            missing_columns="insert",
            cast_options=pl.ScanCastOptions(
                integer_cast="upcast",
                float_cast="upcast",
                datetime_cast=("nanosecond-downcast", "millisecond-upcast", "convert-timezone"),
                missing_struct_fields="insert",
                categorical_to_string="allow",
            ),
        )


def _scan_with_deltalake(table: DeltaTable) -> pl.LazyFrame:
    """Scan with deltalake's own engine, which supports more reader features than Polars."""
    from deltalake import QueryBuilder

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        query = f"select {', '.join(map(quote_identifier, columns))} from snapshot"
        return map(pl.DataFrame, QueryBuilder().register("snapshot", table).execute(query))

    return scan_batches(pl.Schema(table.schema()), read_batches)


def open_delta_path(location: str, options: StorageOptions, version: int | None = None) -> Snapshot:
    string_options = {name: str(value) for name, value in options.items()} if options else None
    deltalake = _import_extra("deltalake", "delta")
    table = deltalake.DeltaTable(location, version, storage_options=string_options)
    return DeltaSnapshot(table, options)


def open_delta_table(table: DeltaTable, options: StorageOptions) -> Snapshot:
    """Reopen `table` at its version, because a write through the user's object advances it."""
    options = {**(getattr(table, "_storage_options", None) or {}), **(options or {})}
    uri, version = table.table_uri, table.version()
    return translate_exceptions(lambda: open_delta_path(uri, options, version), uri, options)


def open_iceberg_path(metadata_path: str, options: StorageOptions) -> Snapshot:
    from slopewise.sources.object_store import strip_provider_prefixes

    given = strip_provider_prefixes(options)
    properties = {key: given[name] for name, key in _ICEBERG_OPTIONS.items() if name in given}
    tables = _import_extra("pyiceberg.table", "iceberg")
    return open_iceberg_table(tables.StaticTable.from_metadata(metadata_path, properties), options)


def open_iceberg_table(table: IcebergTable, options: StorageOptions) -> Snapshot:
    secrets = {**table.io.properties, **(options or {})}
    # Without the user's options, use the credentials that the catalog gave the table.
    scan_options = dict(
        options or {k: v for k, v in secrets.items() if k.startswith(("s3.", "gcs.", "adls."))}
    )

    def pin_snapshot() -> Snapshot:
        # A commit replaces the metadata of the user's object, but not that of a copy.
        frame = pl.scan_iceberg(copy.copy(table), storage_options=scan_options or None)
        summary = snapshot.summary if (snapshot := table.current_snapshot()) else None
        if summary and int(summary.get("total-equality-deletes") or 0):
            raise SlopewiseError(
                f"{table.location()} has equality deletes, which are not supported; "
                "compact the table, or load it in Spark and pass the frame"
            )
        size = int((summary and summary.get("total-files-size")) or 0)
        metadata = table.metadata
        version = f"{metadata.table_uuid}:{metadata.current_snapshot_id}:{table.schema().schema_id}"
        return Snapshot(frame, table.location(), version, size, secrets)

    return translate_exceptions(pin_snapshot, table.location(), secrets)
