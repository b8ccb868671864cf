"""The interface of a source of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

import polars as pl

from slopewise.engines import Rows
from slopewise.sources.exception_translation import translate_exceptions

# How a model uses a column: as a number, a sort key, a group key, or the input of an expression.
# In a CSV file, 007 is 7 as a number and "007" as a key. Of two roles, the earlier one applies.
# A factor is an absorb, cluster or category column: like a key, but NA may mean a missing value.
# A control is a number, or text if none of its values is a number.
Role = Literal["number", "order", "control", "key", "factor", "input"]
# The columns that a job reads, or None for all columns.
RequiredColumns = Mapping[str, Role] | None

FILE_COLUMN = "__slopewise_file__"
# Files with a larger total size may not fit in memory once decoded.
LARGE_BYTES = 100_000_000


class Source(ABC):
    """Data that can be read more than once."""

    # The rows are ordered, and cannot change during a call.
    in_memory = False

    @property
    def is_immutable(self) -> bool:
        """Whether the next `read` returns the same rows as the first, or else raises."""
        return False

    @abstractmethod
    def get_rows(self, required: RequiredColumns, /) -> Rows:
        """The rows, with at least the required columns that exist."""

    def read[T](self, job: Callable[[Rows], T], required: RequiredColumns, /) -> T:
        """Run `job`, which may make any number of passes over the rows."""
        return translate_exceptions(lambda: job(self.get_rows(required)), "the data", None)

    def read_all_columns[T](self, job: Callable[[Rows], T], required: RequiredColumns, /) -> T:
        """Like `read` with every column, for a selector or a job that returns a lazy result."""
        return self.read(job, None)

    def read_schema_frame(self) -> pl.LazyFrame:
        """A frame with every column's name and type, to expand selectors on."""
        return self.read(lambda rows: rows.to_schema_frame(), None)

    def prune_partitions(self, where: str | pl.Expr | None) -> Self:
        """The source without the files whose partition keys fail `where`. No row is filtered."""
        return self


class FileSet(Source):
    """A source whose files can be listed and read separately, as `refresh` requires."""

    # For each file, a string that changes whenever its rows may have changed. A table whose files
    # cannot be read separately counts as one file.
    file_versions: dict[str, str]
    # A string that changes whenever an unchanged file may give different rows: the types of the
    # hive keys, a table's schema, the CSV options.
    schema_signature: str
    # Types are inferred from the values in all files, so a subset may give different types.
    infers_types = False

    @property
    def is_immutable(self) -> bool:
        return True

    @abstractmethod
    def select_files(self, paths: Sequence[str]) -> Source:
        """Only those files, with each row's path in `FILE_COLUMN`."""

    @abstractmethod
    def would_read(self, path: Path) -> bool:
        """Whether a file at this absolute local path is an input, or would be once written."""
