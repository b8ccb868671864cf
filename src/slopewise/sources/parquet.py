"""Parquet files: one scan if their schemas agree, and a read of each footer only if they do not."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from slopewise.engines import Rows
from slopewise.engines.polars import PolarsRows, column
from slopewise.errors import SlopewiseError, build_missing_column_error
from slopewise.model.scales import get_common_dtype, may_lose_values
from slopewise.sources.arrow import (
    convert_periods_to_dates,
    find_offset_columns,
    find_ordered_enums,
    from_arrow,
)
from slopewise.sources.base import FILE_COLUMN, RequiredColumns
from slopewise.sources.commit_logs import build_table_format_error
from slopewise.sources.exception_translation import (
    READ_ERRORS,
    is_internal_error,
    summarize_exception,
)
from slopewise.sources.files import ListedFiles
from slopewise.sources.hive import Partitions
from slopewise.sources.listing import Listing
from slopewise.sources.streaming import scan_batches

if TYPE_CHECKING:
    import pyarrow.parquet as pq

Schema = dict[str, pl.DataType]

_FOOTER_PREFETCH_BYTES = 65_536
# Polars panics on a file with an INTERVAL or a time zone such as +05:30, even in an unused column,
# and a panic writes to stderr. These patterns find both without importing pyarrow: the Thrift
# encoding of a 12-byte column with converted type INTERVAL, and a string in the Arrow schema.
_INTERVAL_COLUMN = re.compile(rb"\x15\x0e\x15\x18\x15.\x18.{1,300}?\x25\x2a", re.DOTALL)
_ARROW_SCHEMA = re.compile(rb"ARROW:schema\x18[\x80-\xff]*.((?:[A-Za-z0-9+/]{4})*)", re.DOTALL)
_FRACTIONAL_UTC_OFFSET = re.compile(rb"\0[+-]\d\d:?(?!00)\d\d\0")
# Polars opens a file with a decimal of more than 38 digits, but cannot decode that column.
_WIDE_DECIMAL = re.compile(r"precision=(39|[4-7]\d)")
# Paths from which Polars would parse different hive keys: an escaped name, a wildcard, a null, a
# second equals sign, a repeated name.
_NONSTANDARD_HIVE_PATH = re.compile(r"%[^/=]*=|[*?\[]|=(NULL)?/|=[^/]*=|(/[^/=]+=).*\2")


def scan_files(
    paths: Sequence[str],
    partitions: Partitions,
    keys: Sequence[str],
    *,
    includes_file_paths: bool,
    **options: Any,
) -> pl.LazyFrame:
    """Scan literal `paths`, and add the partition `keys` by looking up each row's file."""
    frame = pl.scan_parquet(
        list(paths),
        glob=False,
        include_file_paths=FILE_COLUMN if keys or includes_file_paths else None,
        **{"hive_partitioning": False, "extra_columns": "ignore", **options},
    )
    if not keys:
        return frame
    frame = frame.with_columns(partitions.build_key_columns(paths, keys))
    return frame if includes_file_paths else frame.drop(FILE_COLUMN)


class ParquetFiles(ListedFiles):
    def __init__(self, listing: Listing, label: str) -> None:
        super().__init__(listing, label)
        # The files that Polars cannot open or would misread, which pyarrow reads instead.
        self._pyarrow_paths: set[str] = set()
        self._offset_columns: set[str] = set()
        # Unlike `file_versions`, this is not narrowed by `select_files`.
        self._unpruned_paths: Sequence[str] = list(self.file_versions)

    def prune_partitions(self, where: str | pl.Expr | None) -> Self:
        keys = [key for key in self.partitions.schema if key not in self.root_keys]
        paths = self.partitions.prune_files(
            list(self.file_versions), where, keys, self._read_schema
        )
        pruned = self._copy_with_files(paths)
        pruned._unpruned_paths = paths
        return pruned

    def get_rows(self, required: RequiredColumns, /) -> Rows:
        return self._scan_mixed_schemas(required, all_columns=required is None)

    def _run[T](self, job: Callable[[Rows], T], required: RequiredColumns, /, *, whole: bool) -> T:
        if not whole:
            try:
                if (rows := self._scan_uniform_schema(required)) is not None:
                    return job(rows)
            except READ_ERRORS as error:
                if is_internal_error(error):
                    raise
            except SlopewiseError:
                # If the first file has text where the others have numbers, this names the file.
                all_files = self.select_files(self._unpruned_paths)
                all_files._scan_mixed_schemas(required, all_columns=False)
                raise
        rows = self._scan_mixed_schemas(required, all_columns=whole)
        try:
            return job(rows)
        except READ_ERRORS as error:
            if not is_internal_error(error):
                self._check_data_pages(required)
            raise

    def _read_footer(self, path: str) -> bytes:
        """The file's metadata, followed by its length and the magic bytes."""
        size = self.listing.files[path].size
        tail = (
            self.store.read_bytes(path, max(size - _FOOTER_PREFETCH_BYTES, 0), size)
            if size
            else b""
        )
        footer_size = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(b"PAR1") or footer_size > size:
            raise OSError("the file does not end in a Parquet footer")
        if footer_size > len(tail):
            return self.store.read_bytes(path, size - footer_size, size)
        return tail[-footer_size:]

    def _read_schema(self, path: str, required: RequiredColumns = None) -> Schema:
        footer = self._read_footer(path)
        if b"\x18\x0eiceberg.schema\x18" in footer and not self.listing.is_single_file:
            raise build_table_format_error(path, "Iceberg")
        arrow_schema = (
            base64.b64decode(found[1]) if (found := _ARROW_SCHEMA.search(footer)) else b""
        )
        if _INTERVAL_COLUMN.search(footer) or _FRACTIONAL_UTC_OFFSET.search(arrow_schema):
            return self._read_pyarrow_schema(path)
        try:
            schema = dict(pl.scan_parquet(footer).collect_schema())
        except pl.exceptions.ComputeError as error:
            if "LogicalType" not in str(error):  # a type that is newer than Polars, such as VARIANT
                raise
            return self._read_pyarrow_schema(path)
        except pl.exceptions.PanicException:  # an Arrow type that Polars lacks, such as list_view
            self._read_metadata(path)  # which raises if the footer is corrupt instead
            return self._read_pyarrow_schema(path)
        nanosecond_columns = _find_nanosecond_columns(schema, required)
        if nanosecond_columns and (int96 := nanosecond_columns & self._find_int96_columns(path)):
            if any(schema[name].is_nested() for name in int96):
                return self._read_pyarrow_schema(path)
            schema |= dict.fromkeys(int96, pl.Datetime("us"))
        return schema

    def _read_pyarrow_schema(self, path: str) -> Schema:
        self._pyarrow_paths.add(path)
        with self._open_with_pyarrow(path) as reader:
            return dict(from_arrow(reader.schema_arrow.empty_table()).schema)

    def _open_with_pyarrow(self, path: str) -> pq.ParquetFile:
        import pyarrow.parquet as pq

        return pq.ParquetFile(self.store.get_local_path(path), coerce_int96_timestamp_unit="us")

    def _read_metadata(self, path: str) -> pq.FileMetaData:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            return pq.read_metadata(pa.BufferReader(self._read_footer(path)))
        except pa.ArrowInvalid as error:
            raise OSError(error) from None

    def _find_int96_columns(self, path: str) -> set[str]:
        """Spark's timestamps, which Polars reads as nanoseconds, overflowing after 2262."""
        metadata = self._read_metadata(path)
        if b"ARROW:schema" in (metadata.metadata or {}):  # which gives Polars the correct unit
            return set()
        names = {each.path for each in metadata.schema if each.physical_type == "INT96"}
        return names | {name.partition(".")[0] for name in names}

    def _read_enum_types(self, path: str, schema: Schema, used: Iterable[str]) -> pl.Schema:
        """An Enum for each used column that pandas or R wrote as an ordered category."""
        keys = self.get_partition_keys(path, schema)
        if names := [n for n in used if schema.get(n) == pl.Categorical and n not in keys]:
            fields = self._read_metadata(path).schema.to_arrow_schema()
            names = [name for name in names if getattr(fields.field(name).type, "ordered", False)]
        if not names:
            return pl.Schema()
        import pyarrow as pa

        with self._open_with_pyarrow(path) as reader:
            first_batch = list(islice(reader.iter_batches(1_024, columns=names), 1))
        return pl.Schema(
            find_ordered_enums(pa.Table.from_batches(first_batch)) if first_batch else {}
        )

    def _scan_group(
        self, paths: Sequence[str], schema: Schema, required: RequiredColumns
    ) -> pl.LazyFrame:
        """Scan files that have the same columns and the same hive keys."""
        keys = self.get_partition_keys(paths[0], schema)
        stored = {name: dtype for name, dtype in schema.items() if name not in keys}
        undecodable = {name for name, dtype in stored.items() if _WIDE_DECIMAL.search(str(dtype))}
        if self._pyarrow_paths.intersection(paths) or undecodable.intersection(required or stored):
            return pl.concat(self._scan_with_pyarrow(path, list(stored), keys) for path in paths)
        options: dict[str, Any] = dict(
            schema={name: dtype for name, dtype in stored.items() if name not in undecodable},
            storage_options=self.store.options,
            includes_file_paths=self.includes_file_paths,
        )
        key_types = {key: self.partitions.schema[key] for key in keys}
        if (
            0 < len(keys) == len(self.partitions.values[paths[0]])
            and not any(dtype in (pl.Datetime, pl.Float64) for dtype in key_types.values())
            and not any(map(_NONSTANDARD_HIVE_PATH.search, paths))
        ):
            keys, options = [], options | dict(hive_partitioning=True, hive_schema=key_types)
        return convert_periods_to_dates(scan_files(paths, self.partitions, keys, **options))

    def _scan_with_pyarrow(self, path: str, names: list[str], keys: Sequence[str]) -> pl.LazyFrame:
        def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
            with self._open_with_pyarrow(path) as reader:
                yield from map(from_arrow, reader.iter_batches(columns=columns))

        with self._open_with_pyarrow(path) as reader:
            schema = from_arrow(reader.schema_arrow.empty_table().select(names)).schema
            self._offset_columns |= find_offset_columns(reader.schema_arrow)
        values, key_types = self.partitions.values[path], self.partitions.schema
        constants = [pl.lit(values[key], key_types[key]).alias(key) for key in keys]
        constants += [pl.lit(path).alias(FILE_COLUMN)] if self.includes_file_paths else []
        return convert_periods_to_dates(scan_batches(schema, read_batches).with_columns(constants))

    def _scan_uniform_schema(self, required: RequiredColumns) -> Rows | None:
        """One scan with the first file's schema. Polars raises if a used column differs later."""
        paths = list(self.file_versions)
        if required is None or len({tuple(self.partitions.values[path]) for path in paths}) > 1:
            return None
        schema = self._read_schema(paths[0], required)
        if len(paths) > 1:  # if a column was added over time, the last file has it
            self._read_schema(paths[-1], {})
        has_wide_decimal = any(_WIDE_DECIMAL.search(str(schema.get(name))) for name in required)
        if has_wide_decimal or self._pyarrow_paths.intersection(paths):
            return None
        if nanosecond_columns := _find_nanosecond_columns(schema, required):
            # This is the one difference between files on which Polars would not raise.
            with ThreadPoolExecutor(16 if self.store.options is not None else 1) as pool:
                if nanosecond_columns & set().union(*pool.map(self._find_int96_columns, paths[1:])):
                    return None
        enum_types = self._read_enum_types(paths[0], schema, required)
        frame = self._scan_group(paths, schema, required).cast(enum_types)
        if not set(required) <= set(frame.collect_schema()):
            return None
        return PolarsRows(frame, self.label, self.is_large)

    def _scan_mixed_schemas(self, required: RequiredColumns, *, all_columns: bool) -> Rows:
        """One scan for each group of files with the same schema, after reading every footer."""
        used = [name for name in required or () if name != FILE_COLUMN]
        groups: dict[object, tuple[list[str], Schema, pl.Schema]] = {}
        previous_signature, run_index = None, 0
        for path in self.file_versions:
            try:
                schema = self._read_schema(path)
            except READ_ERRORS as error:
                raise _build_read_error(path, error) from None
            keys = tuple(self.partitions.values[path])
            if missing := [name for name in used if name not in schema and name not in keys]:
                raise build_missing_column_error(missing[0], [*schema, *keys], path)
            enum_types = self._read_enum_types(path, schema, used)
            if not all_columns and required is not None:
                schema = {name: schema[name] for name in used if name in schema} or schema
            types = frozenset((schema | enum_types).items())
            signature = types, keys, path in self._pyarrow_paths
            # `augment` keeps the order of the files, so there only adjacent files share a scan.
            run_index += all_columns and signature != previous_signature
            previous_signature = signature
            groups.setdefault((signature, run_index), ([], schema, enum_types))[0].append(path)
        scans = {
            paths[0]: self._scan_group(paths, schema, None if all_columns else required).cast(enums)
            for paths, schema, enums in groups.values()
        }
        frame = _concat_scans(scans, used)
        return PolarsRows(frame, self.label, self.is_large, offset_columns=self._offset_columns)

    def _check_data_pages(self, required: RequiredColumns) -> None:
        """Raise for the first file that has a valid footer but cannot be decoded."""
        for path in self.file_versions:
            try:
                frame = self._scan_group([path], self._read_schema(path), required)
                names = [n for n in frame.collect_schema() if required is None or n in required]
                frame.select(column(name).hash().max() for name in names).collect()
            except READ_ERRORS as error:
                raise _build_read_error(path, error) from None


def _find_nanosecond_columns(schema: Schema, required: RequiredColumns) -> set[str]:
    names = schema if required is None else required
    return {name for name in names if str(pl.Datetime("ns")) in str(schema.get(name))}


def _build_read_error(path: str, error: BaseException) -> SlopewiseError:
    cause = summarize_exception(error)
    return SlopewiseError(f"cannot read {path} as Parquet ({cause}); replace or remove it")


def _concat_scans(scans: Mapping[str, pl.LazyFrame], used: Sequence[str]) -> pl.LazyFrame:
    """Concatenate scans, keyed by their first path, with each column cast to a common type."""
    schemas = {path: frame.collect_schema() for path, frame in scans.items()}
    types: Schema = {}
    type_origins: dict[str, str] = {}
    for path, schema in schemas.items():
        for name, dtype in schema.items():
            common = get_common_dtype(types.get(name, dtype), dtype)
            if name not in used and dtype != types.get(name, dtype):
                # An unused column must not raise, as the year 9999 would in nanoseconds.
                common = pl.Datetime("us") if common == pl.Datetime("ns") else common or pl.String()
            if common is None:
                raise SlopewiseError(
                    f"column {name!r} is {dtype} in {path} but {types[name]} in "
                    f"{type_origins[name]}; rewrite one of them"
                )
            if common != types.get(name):
                types[name], type_origins[name] = common, path
    frames = []
    for path, frame in scans.items():
        schema = schemas[path]
        for name in used:
            if may_lose_values(schema[name], types[name]):
                widened = column(name).cast(types[name], strict=False)
                round_trip = widened.cast(schema[name], strict=False)
                if frame.select(round_trip.ne_missing(column(name)).any()).collect().item():
                    raise SlopewiseError(
                        f"column {name!r} is {schema[name]} in {path}, with values that the "
                        f"{types[name]} of {type_origins[name]} cannot hold; rewrite one of them"
                    )
        values = {name: column(name) if name in schema else pl.lit(None) for name in types}
        frames.append(frame.select(v.cast(types[name]).alias(name) for name, v in values.items()))
    return pl.concat(frames)
