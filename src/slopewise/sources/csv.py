"""CSV and TSV files, in one pass.

A sample suggests each column's type, and the pass checks every value against it. If one does not
fit, a full scan infers the types or raises an error, and the job runs again.
"""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import polars as pl

from slopewise.engines import Rows
from slopewise.engines.polars import PolarsRows, column
from slopewise.errors import SlopewiseError, build_missing_column_error
from slopewise.model.csv_options import CsvOption, CsvOptions
from slopewise.sources.base import FILE_COLUMN, RequiredColumns, Role
from slopewise.sources.csv_column import CsvColumn, infer_dtype
from slopewise.sources.csv_file import CsvFile
from slopewise.sources.csv_values import get_null_markers
from slopewise.sources.exception_translation import READ_ERRORS
from slopewise.sources.files import ListedFiles
from slopewise.sources.listing import Listing
from slopewise.sources.streaming import scan_batches

# The role of a column that `augment` only passes through is None.
Roles = Mapping[str, Role | None]


class CsvFiles(ListedFiles):
    infers_types = True

    def __init__(self, listing: Listing, label: str, options: Mapping[str, Any]) -> None:
        super().__init__(listing, label)
        self.options = CsvOptions.from_mapping(options)
        self.schema_signature += repr(self.options)
        self._files: dict[str, CsvFile] = {}
        self._validated_frames: dict[tuple[object, ...], pl.LazyFrame] = {}

    def get_rows(self, needed: RequiredColumns) -> Rows:
        roles = self._get_roles(needed, all_columns=needed is None)
        return self._run_on_roles(lambda rows: rows, roles, try_sample=False)

    def read_schema_frame(self) -> pl.LazyFrame:
        """Without a role, a column of numbers and NA is text. For a selector it is numeric."""

        def retype_numbers(rows: Rows) -> pl.LazyFrame:
            frame, texts = rows.to_schema_frame(), pl.col(pl.String).str.strip_chars()
            is_marker = texts.is_in(get_null_markers("number", self.options))
            is_valid = is_marker | texts.str.contains(r"^[-+]?[\d.,]*([eE][-+]?\d+)?$")
            flags = frame.select(is_marker.any() & is_valid.all()).collect()
            return frame.cast({flag.name: pl.Float64 for flag in flags if flag.item()})

        return self.read(retype_numbers, None)

    def _run[T](self, job: Callable[[Rows], T], needed: RequiredColumns, *, whole: bool) -> T:
        roles = self._get_roles(needed, all_columns=whole or needed is None)
        # A job on all columns returns a lazy result, which cannot be retried with other types.
        return self._run_on_roles(job, roles, try_sample=not whole)

    def _run_on_roles[T](self, job: Callable[[Rows], T], roles: Roles, *, try_sample: bool) -> T:
        cache_key = (self.includes_file_paths, *self.file_versions, *roles.items())
        if cache_key not in self._validated_frames:
            if try_sample:
                files = map(self._files.__getitem__, self.file_versions)
                scanned = [file for file in files if file.looks_regular]
                with suppress(SlopewiseError, *READ_ERRORS), ThreadPoolExecutor(1) as pool:
                    all_regular = pool.submit(all, (file.is_regular for file in scanned))
                    frame = self._build_frame(roles, full_scan=False)
                    result = job(PolarsRows(frame, self.label, self.is_large))
                    if all_regular.result():
                        return result
            self._validated_frames[cache_key] = self._build_frame(roles, full_scan=True)
        return job(PolarsRows(self._validated_frames[cache_key], self.label, self.is_large))

    def _get_roles(self, needed: RequiredColumns, *, all_columns: bool) -> Roles:
        """Open the files, and check that each has the needed columns."""
        used = {name: role for name, role in (needed or {}).items() if name != FILE_COLUMN}
        names = []
        for path in self.file_versions:
            if path not in self._files:
                self._files[path] = CsvFile(path, self.store, self.options, used)
            file = self._files[path]
            keys = self.get_partition_keys(path, file.header)
            if missing := [name for name in used if name not in keys and not file.find_field(name)]:
                available = [*filter(None, file.header), *keys]
                error = build_missing_column_error(missing[0], available, path)
                hint = t". If line {file.skip + 1} is not the header, give {CsvOption('skip', 2)}"
                raise error if str(error).endswith("?") else SlopewiseError(t"{error}{hint}")
            used_names = {file.find_field(name): name for name in used}
            names += [used_names.get(f, cell) for f, cell in zip(file.fields, file.header) if cell]
            names += keys
        return {name: used.get(name) for name in [*names, *used]} if all_columns else used

    def _build_frame(self, roles: Roles, *, full_scan: bool) -> pl.LazyFrame:
        files = {self._files[path]: dict[str, CsvColumn]() for path in self.file_versions}
        for file, columns in files.items():
            keys = self.get_partition_keys(file.name, file.header)
            # Of two unused columns with one name, the first is passed through.
            first_fields = dict(zip(reversed(file.header), reversed(file.fields)))
            for name, role in roles.items():
                field = file.find_field(name) if role else first_fields.get(name)
                if field and name not in keys:
                    columns[name] = CsvColumn(file, name, field, role, full_scan=full_scan)
            for batch in file.read_batches() if full_scan else [file.sample]:
                for csv_column in columns.values():
                    csv_column.narrow_parsers(batch)
        schema = {}
        for name in roles:
            per_file = [columns[name] for columns in files.values() if name in columns]
            schema[name] = infer_dtype(per_file) if per_file else self.partitions.schema[name]
        if self.includes_file_paths:
            schema[FILE_COLUMN] = pl.String()
        return pl.concat(
            self._scan_file(file, columns, schema, full_scan=full_scan)
            for file, columns in files.items()
        )

    def _scan_file(
        self,
        file: CsvFile,
        columns: Mapping[str, CsvColumn],
        schema: Mapping[str, pl.DataType],
        *,
        full_scan: bool,
    ) -> pl.LazyFrame:
        fields = sorted({c.field for c in columns.values()}) or ["c0"]
        dtypes = {name: schema[name] for name in columns} or {"c0": pl.String()}

        def parse_batch(batch: pl.DataFrame) -> pl.DataFrame:
            parsed = {
                name: c.parse_cells(batch[c.field], schema[name]) for name, c in columns.items()
            }
            return pl.DataFrame(parsed or batch)

        def read_batches(names: list[str]) -> Iterable[pl.DataFrame]:
            for batch in file.read_batches():
                yield parse_batch(batch.select(fields)).select(map(column, names))

        # Polars fails on some valid quoting, so after any failure Arrow's reader takes over.
        if not full_scan and file.looks_regular:
            numeric = {
                c.field: schema[n] for n, c in columns.items() if c.is_plain_number(schema[n])
            }
            # No predicate pushdown: a value that `where` filters out still affects the type.
            frame = (
                file.scan_with_polars(numeric)
                .select(fields)
                .map_batches(
                    parse_batch,
                    schema=dtypes,
                    streamable=True,
                    predicate_pushdown=False,
                    projection_pushdown=False,
                )
            )
        else:
            frame = scan_batches(dtypes, read_batches)
        constants = self.partitions.values[file.name] | {FILE_COLUMN: file.name}
        literals = [
            pl.lit(constants.get(name), dtype).alias(name)
            for name, dtype in schema.items()
            if name not in columns
        ]
        return frame.with_columns(literals).select(map(column, schema))
