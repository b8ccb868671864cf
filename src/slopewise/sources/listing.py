"""Expand paths, directories and globs into data files."""

import posixpath
import re
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from slopewise.errors import SlopewiseError
from slopewise.sources.commit_logs import (
    DATABRICKS_TRANSACTION,
    CommitLogs,
    build_table_format_error,
    find_uncommitted_databricks_files,
)
from slopewise.sources.stores import FileInfo, Store

_PARQUET_SUFFIX = re.compile(r"\.(parquet|parq|pq)$")
_CSV_SUFFIX = re.compile(r"\.(csv|tsv|tab)(\.gz|\.zst)?$")
# Hive, Trino and Spark also write Parquet with no suffix. A file such as a.bak may be a copy.
_NO_SUFFIX = re.compile(r"[^.]*(\.c\d{3}|\.snappy|\.zstd)*")
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(xls[xmb]?|ods|orc|avro|arrow|feather|ipc|jsonl?|ndjson|zip|dta|sav)$"
)
# Files that are skipped. Any other file in a directory is either read or an error.
_AUXILIARY_NAME = re.compile(
    r"(?!part-.*\.(json|txt)$).*\.(md|rst|txt|log|html?|pdf|png|jpe?g|svg|json|ya?ml|toml|ini|xml"
    r"|py|ipynb|sql|sh|r|crc|md5|sha256|tmp|lock|done)|readme|license|manifest|thumbs\.db"
    r"|.*\$folder\$"
)
# How Iceberg's writers name a data file: a partition ID, a task ID and a UUID.
_ICEBERG_DATA_FILE = re.compile(r"/\d{5}-\d+-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[^/]*$")
_MAX_WAIT_SECONDS = 2.0


def _is_hidden(name: str) -> bool:
    # As in Spark, _day=1 is a partition.
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _match_glob(
    segments: Sequence[str], patterns: Sequence[str], is_directory: bool = False
) -> bool:
    """Whether `patterns` match a file or one of its parents, or may match inside a directory."""
    if not segments:
        return is_directory or not patterns
    if not patterns:
        is_auxiliary = not is_directory and _AUXILIARY_NAME.fullmatch(segments[-1].lower())
        return not is_auxiliary and not any(map(_is_hidden, segments))
    name, pattern = segments[0], patterns[0]
    if pattern == "**":
        matches_deeper = not _is_hidden(name) and _match_glob(segments[1:], patterns, is_directory)
        return matches_deeper or _match_glob(segments, patterns[1:], is_directory)
    matches = fnmatchcase(name, pattern) and (not _is_hidden(name) or pattern[0] == name[0])
    return matches and _match_glob(segments[1:], patterns[1:], is_directory)


class Listing:
    """The data files under some paths: without duplicates, and all of one format."""

    def __init__(self, store: Store, paths: Sequence[str]) -> None:
        self.store = store
        # For each path, the part before any wildcard, and the pattern segments after it.
        self.roots: list[tuple[str, list[str]]] = []
        self._commit_logs = CommitLogs(store)
        self._by_real_path: dict[str, FileInfo] = {}
        examples: dict[str, str] = {}
        for path in paths:
            for file, file_format in self._expand_path(path):
                self._by_real_path.setdefault(file.real_path, file)
                examples.setdefault(file_format, file.path)
        if len(examples) > 1:
            raise SlopewiseError(
                f"found both Parquet ({examples['parquet']}) and CSV ({examples['csv']}); "
                "select one format with a glob such as **/*.parquet"
            )
        (self.file_format,) = examples
        self.files = {file.path: file for file in sorted(self._by_real_path.values())}
        self.is_single_file = len(paths) == 1 and self.roots[0][0] in self.files
        # An Iceberg table may keep its data files apart from its metadata directory.
        iceberg_file = next(filter(_ICEBERG_DATA_FILE.search, self.files), None)
        if iceberg_file and not self.is_single_file:
            raise build_table_format_error(iceberg_file, "Iceberg")
        # After this wait, any rewrite changes a file's version.
        wait_seconds = max(file.stable_after for file in self.files.values()) - time.time()
        time.sleep(min(max(wait_seconds, 0.0), _MAX_WAIT_SECONDS))

    def would_read(self, path: Path) -> bool:
        """Whether a file at this resolved local path is listed, or would be once written."""
        roots = ((self.store.resolve_path(root), patterns) for root, patterns in self.roots)
        return path.as_posix() in self._by_real_path or any(
            path.is_relative_to(root) and _match_glob(path.relative_to(root).parts, patterns)
            for root, patterns in roots
        )

    def _expand_path(self, path: str) -> list[tuple[FileInfo, str]]:
        """The committed data files that one path matches, each with its format."""
        store, root, patterns = self.store, self.store.normalize_path(path), list[str]()
        # A path that exists is taken literally, even if it contains [ or *.
        while re.search(r"[*?\[]", root) and not store.path_exists(root):
            root, last_segment = posixpath.split(root)
            patterns.insert(0, last_segment)
        self.roots.append((root, patterns))
        # "*.txt" requests text files explicitly, whereas "*" requests any data file.
        requested = patterns[-1] if patterns and re.search(r"\.\w+$", patterns[-1]) else ""
        if single_file := None if patterns else store.get_file_info(root):
            files, requested = [single_file], "*"
        else:
            found = store.walk_files(
                root, partial(_match_glob, patterns=patterns, is_directory=True)
            )
            start = len(root.rstrip("/")) + 1
            files = sorted(f for f in found if _match_glob(f.path[start:].split("/"), patterns))
        is_committed = partial(self._commit_logs.is_committed, root=root)
        files = [file for file in files if is_committed(file.path) and is_committed(file.real_path)]
        formats = {file: self._detect_format(file, requested) for file in files}
        files = [file for file in files if formats[file]]
        if not single_file or DATABRICKS_TRANSACTION.search(root):
            uncommitted = find_uncommitted_databricks_files(store, [file.path for file in files])
            files = [file for file in files if file.path not in uncommitted]
        if files:
            return [(file, formats[file]) for file in files]
        if not patterns and not store.path_exists(root):
            raise SlopewiseError(f"{path} does not exist")
        verb = "matches" if patterns else "contains"
        committed = "committed " if any(formats.values()) else ""
        raise SlopewiseError(f"{path} {verb} no {committed}Parquet or CSV file")

    def _detect_format(self, file: FileInfo, requested: str) -> str:
        """Either "parquet" or "csv", or an empty string for a file to skip."""
        is_requested = fnmatchcase(name := file.path.rpartition("/")[2], requested)
        name = name.lower()
        if _PARQUET_SUFFIX.search(name):
            return "parquet"
        if _CSV_SUFFIX.search(name):
            return "csv"
        if not is_requested and (_AUXILIARY_NAME.fullmatch(name) or not file.size):
            return ""
        if not file.size:
            raise SlopewiseError(f"{file.path} is empty, or is a pipe, which cannot be read twice")
        may_be_parquet = is_requested or _NO_SUFFIX.fullmatch(name)
        if may_be_parquet and self.store.read_bytes(file.path, 0, min(4, file.size)) == b"PAR1":
            return "parquet"
        if is_requested and not _UNSUPPORTED_SUFFIX.search(name):
            return "csv"
        fix = "convert it" if is_requested else "exclude it with a glob such as **/*.parquet"
        raise SlopewiseError(f"{file.path} does not have a Parquet or CSV suffix; {fix}")
