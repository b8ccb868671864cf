"""The base of Parquet and CSV sources: a fixed list of files that must not change."""

import copy
import posixpath
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Self

from slopewise.engines import Rows
from slopewise.errors import SourceChangedError
from slopewise.sources.base import LARGE_BYTES, FileSet, RequiredColumns
from slopewise.sources.exception_translation import translate_exceptions
from slopewise.sources.hive import Partitions, parse_hive_keys
from slopewise.sources.listing import Listing

_MAX_READ_ATTEMPTS = 3


class ListedFiles(FileSet):
    """Files that a listing defines, as opposed to a table's log.

    A change of size or mtime raises SourceChangedError. A change of ctime alone may be a chmod or
    a rewrite that restored mtime, so the source then stops being immutable, and later passes
    compare the rows with the fitted moments.
    """

    def __init__(self, listing: Listing, label: str) -> None:
        self.listing, self.store, self.label = listing, listing.store, label
        self.file_versions = {path: file.version for path, file in listing.files.items()}
        self.partitions = Partitions.from_paths(self.file_versions)
        self.schema_signature = str(self.partitions.schema)
        self.includes_file_paths = False
        # A directory such as runs/y=income above the data must not replace the files' column y.
        common_root = posixpath.commonpath([root.lstrip("/") for root, _ in listing.roots])
        self.root_keys = set(parse_hive_keys(common_root))

    @property
    def is_large(self) -> bool:
        # Uncompressed text is about four times as large as Parquet or compressed text.
        files = (self.listing.files[path] for path in self.file_versions)
        sizes = (f.size / (4 if f.path.endswith((".csv", ".tsv", ".tab")) else 1) for f in files)
        return sum(sizes) > LARGE_BYTES

    @property
    def is_immutable(self) -> bool:
        if self.store.options is not None:  # an object store has no ctime
            return True
        return translate_exceptions(self._stat_versions, self.label, None) == self.file_versions

    def get_partition_keys(self, path: str, columns: Collection[str]) -> list[str]:
        """The hive keys that apply to a file with these columns."""
        keys = self.partitions.values[path]
        return [key for key in keys if not (key in self.root_keys and key in columns)]

    def _copy_with_files(self, paths: Sequence[str]) -> Self:
        subset = copy.copy(self)
        subset.file_versions = {path: self.listing.files[path].version for path in paths}
        return subset

    def select_files(self, paths: Sequence[str]) -> Self:
        subset = self._copy_with_files(paths)
        subset.includes_file_paths = True
        return subset

    def would_read(self, path: Path) -> bool:
        return self.listing.would_read(path)

    def read[T](self, job: Callable[[Rows], T], required: RequiredColumns, /) -> T:
        return self._read_consistently(lambda: self._run(job, required, whole=False))

    def read_all_columns[T](self, job: Callable[[Rows], T], required: RequiredColumns, /) -> T:
        return self._read_consistently(lambda: self._run(job, required, whole=True))

    @abstractmethod
    def _run[T](self, job: Callable[[Rows], T], required: RequiredColumns, /, *, whole: bool) -> T:
        """Run `job` on the required columns, or on all columns if `whole`."""

    def _stat_versions(self) -> dict[str, str]:
        """The files' current versions. Raises if a file is known to have new content."""
        current, listed = self.store.stat_files(self.file_versions), self.listing.files
        for path in self.file_versions:
            if path not in current or current[path].content_version != listed[path].content_version:
                raise SourceChangedError
        return {path: current[path].version for path in self.file_versions}

    def _read_consistently[T](self, read_files: Callable[[], T]) -> T:
        def read_until_stable() -> T:
            versions = self.file_versions
            for _ in range(_MAX_READ_ATTEMPTS):
                # A version never reverts, so one check afterwards covers the whole interval. A
                # change also explains any exception that it caused.
                try:
                    result = read_files()
                finally:
                    earlier_versions, versions = versions, self._stat_versions()
                if versions == earlier_versions:
                    return result
            raise SourceChangedError

        return translate_exceptions(read_until_stable, self.label, self.store.options)
