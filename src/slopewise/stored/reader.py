"""Read a subset of a source's files with the column types of a full fit.

A full fit gives each column one type for all files, and the type affects the result: 7 and 007 are
one integer but two strings. So files that have different types on their own are read together with
*schema samples*, a few files that have the types of the whole source.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Final, NamedTuple

import polars as pl

from slopewise.engines import Rows
from slopewise.engines.conditions import localize_condition
from slopewise.engines.polars import parse_condition
from slopewise.errors import SlopewiseError, SourceChangedError
from slopewise.estimation.design import Design, get_source_columns, read
from slopewise.estimation.window_bounds import Span
from slopewise.model.options import Column, Model
from slopewise.sources.base import FILE_COLUMN, FileSet
from slopewise.stored.definitions import Definition, compute_digest
from slopewise.stored.state import State, accumulate_state, compute_moment_frame
from slopewise.stored.window import add_period_key, build_stored_model

# Each internal column's type, as a string.
ColumnTypes = dict[str, str]

# Change this when a fix changes how CSV is parsed or expressions are evaluated, so that the
# affected states are rebuilt.
_EVALUATION_REVISION = b"2"


class AmbiguousTypesError(Exception):
    """The column types can be determined only by reading all files together."""


class Batch(NamedTuple):
    state: State
    types: ColumnTypes


@dataclass(frozen=True)
class BatchReader:
    files: FileSet
    model: Model
    window: Span | None = None
    # The files whose rows have been read.
    read_paths: set[str] = field(default_factory=set)
    _schema_samples: dict[str, list[str] | None] = field(default_factory=dict)

    @cached_property
    def definition(self) -> Definition:
        return Definition.from_model(build_stored_model(self.model))

    @cached_property
    def _expressions(self) -> list[pl.Expr]:
        where = [] if self.model.where is None else [parse_condition(self.model.where)]
        columns = [*get_source_columns(self.model).values(), *where]
        return [each for each in columns if isinstance(each, pl.Expr)]

    @cached_property
    def _inputs(self) -> dict[str, Column]:
        """The columns that the expressions read, whose types also affect the result."""
        names = dict.fromkeys(name for e in self._expressions for name in e.meta.root_names())
        return {f"input{i}": name for i, name in enumerate(names)}

    def compute_fingerprint(self) -> str:
        """A hash that changes whenever an unchanged file could give different moments."""
        digest = hashlib.sha256(self.files.schema_signature.encode())
        if self._expressions or self.files.infers_types:
            digest.update(_EVALUATION_REVISION)
        for expression in self._expressions:
            if "python_udf" in str(expression):
                raise SlopewiseError(
                    f"{expression} calls a Python function, whose changes refresh cannot detect; "
                    "write it as a native expression, or use slopewise.fit"
                )
            digest.update(compute_digest(expression).encode())
        return digest.hexdigest()

    def read_all_files(self) -> Batch:
        """Read all files at once, which gives the types of a full fit, or its error."""
        self.read_paths.update(self.files.file_versions)
        return read(self.files, self.model, self._build_job(accumulate_state), self._inputs)

    def read_batch(self, paths: Sequence[str], types: ColumnTypes | None) -> Batch:
        """Each file's moments in any given `types`, with its index as the column `file`."""
        with suppress(AmbiguousTypesError):
            return self._read_by_file(paths, [], types)
        if types is None or not (samples := self.find_schema_samples(types)):
            raise AmbiguousTypesError
        return self._read_by_file(paths, [path for path in samples if path not in paths], types)

    def find_schema_samples(self, types: ColumnTypes) -> list[str] | None:
        """Files such that each column has its given type in one of them, or None."""
        if (key := str(types)) not in self._schema_samples:
            remaining, samples = set(types.items()), []
            for path in reversed(self.files.file_versions):
                if matches := remaining & self._read_file_types(path).items():
                    remaining -= matches
                    samples.append(path)
                if not remaining:
                    break
            self._schema_samples[key] = None if remaining else samples
        return self._schema_samples[key]

    def _read_file_types(self, path: str) -> ColumnTypes:
        def get_nonempty_types(rows: Rows, design: Design) -> ColumnTypes:
            # A scan ignores an empty file's types, and a blank CSV column has no known type.
            types = _get_column_types(design)
            aggregate: Final = "count" if self.files.infers_types else "rows"
            counts = rows.aggregate([], {name: (aggregate, name) for name in types}).collect()
            return {name: dtype for name, dtype in types.items() if counts[name].item()}

        if self.files.infers_types:  # otherwise only the footer is read
            self.read_paths.add(path)
        try:
            file, model = self.files.select_files([path]), replace(self.model, where=None)
            return read(file, model, get_nonempty_types, self._inputs)
        except SourceChangedError:
            raise
        except SlopewiseError:
            return {}

    def _build_job(
        self, accumulate: Callable[[Rows, Design], State]
    ) -> Callable[[Rows, Design], Batch]:
        """A job that adds the keys that only the state has, then calls `accumulate`."""

        def run_job(rows: Rows, design: Design) -> Batch:
            self._check_row_separable(design)
            types = _get_column_types(design)
            if self.window:
                rows, design = add_period_key(rows, design, self.window)
            return Batch(accumulate(rows, design), types)

        return run_job

    def _read_by_file(
        self, paths: Sequence[str], samples: list[str], types: ColumnTypes | None
    ) -> Batch:
        # Grouping by a file's index is much faster than by its path, and by neither is fastest.
        file_index = pl.col(FILE_COLUMN).cast(pl.Enum([*paths, *samples])).to_physical()
        file_key = {"file": file_index} if len(paths) > 1 or samples else {}

        def accumulate_by_file(rows: Rows, design: Design) -> State:
            if samples:
                rows = rows.filter(pl.col("file") < len(paths))
            file = pl.col("file").cast(pl.UInt32) if file_key else pl.lit(0, pl.UInt32)
            moments = compute_moment_frame(rows, design, list(file_key)).with_columns(file=file)
            return State(design, moments, self.definition)

        self.read_paths.update(paths, samples)
        try:
            # As in a full fit, the source's first file sets the types that the scan expects.
            first_path = next(iter(self.files.file_versions))
            files = self.files.select_files(sorted([*samples, *paths], key=first_path.__ne__))
            job = self._build_job(accumulate_by_file)
            batch = read(files, self.model, job, self._inputs | file_key)
        except SourceChangedError:
            raise
        except SlopewiseError:
            # Other files may resolve the error, unless the files declare their types.
            if samples and not self.files.infers_types:
                raise
            raise AmbiguousTypesError from None
        if types not in (None, batch.types):
            raise AmbiguousTypesError
        return batch

    def _check_row_separable(self, design: Design) -> None:
        schema = dict(design.column_infos[name] for name in self._inputs)
        for expression in self._expressions:
            if expression.meta.has_multiple_outputs():
                raise SlopewiseError(
                    f"{expression} chooses its columns by a selector, which could match different "
                    "columns in each file; name each with its own pl.col"
                )
            localized = localize_condition(expression, schema)
            if not localized.meta.is_row_separable(schema=schema or None):
                raise SlopewiseError(
                    f"{expression} depends on other rows, so it cannot be computed file by file; "
                    "use slopewise.fit"
                )


def _get_column_types(design: Design) -> ColumnTypes:
    return {name: str(info.dtype) for name, info in design.column_infos.items() if name != "file"}
