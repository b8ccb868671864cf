"""Commit logs next to data files, which tell which of the files belong to the data set."""

import json
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

from slopewise.errors import SlopewiseError
from slopewise.sources.stores import Store

ICEBERG_METADATA_SUFFIXES = (".metadata.json", ".metadata.json.gz")
# For each table format: its metadata directory, the suffix of the files in it, and the fix.
_TABLE_FORMATS: dict[str, tuple[str, str | tuple[str, ...], str]] = dict(
    Delta=("_delta_log", "", "pass the table's own directory alone, and select rows with where"),
    Iceberg=(
        "metadata",
        ICEBERG_METADATA_SUFFIXES,
        "pass the pyiceberg Table, or the path of its current metadata/*.metadata.json",
    ),
    Hudi=(".hoodie", "", "slopewise does not read Hudi, so load it in Spark and pass the frame"),
)
# A file system root, a drive, a UNC share or a bucket.
_TOP_DIRECTORY = re.compile(r"(\w+://|//[^/]*/)?[^/]*")
DATABRICKS_TRANSACTION = re.compile(r"-tid-(\d+)[-.]")
_MAX_CONCURRENT_READS = 16


def build_table_format_error(directory: str, table_format: str) -> SlopewiseError:
    return SlopewiseError(
        f"{directory} belongs to a table in {table_format} format, whose data files include "
        f"deleted rows; {_TABLE_FORMATS[table_format][2]}"
    )


class CommitLogs:
    """The logs in the parent directories of files: Spark's is followed, and the others raise."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stream_files: dict[tuple[str, bool], set[str] | None] = {}

    def is_committed(self, path: str, root: str) -> bool:
        """Whether a file that was found under `root` is committed, or has no log."""
        directory, _, name = path.rpartition("/")
        committed = self._find_stream_files(directory, root, is_required=True)
        return committed is None or name in committed

    def _find_stream_files(self, directory: str, root: str, is_required: bool) -> set[str] | None:
        """The names of the committed files, if `directory` is in a Spark stream's output.

        A reader often has access only to its own prefix. So access may be denied above `root`,
        except where a table would have its log: directly above the files or their partitions.
        """
        key = directory, is_required
        if key not in self._stream_files:
            committed, (parent, _, name) = None, directory.rpartition("/")
            if not _TOP_DIRECTORY.fullmatch(directory):
                is_parent_required = is_required and (
                    "=" in name or directory.startswith(f"{root}/")
                )
                committed = self._find_stream_files(parent, root, is_parent_required)
            for table_format, (log_name, suffix, _) in _TABLE_FORMATS.items():
                names = self._list_log(f"{directory}/{log_name}", is_required)
                if any(name.endswith(suffix) for name in names):
                    raise build_table_format_error(directory, table_format)
            if batches := self._list_log(log := f"{directory}/_spark_metadata", is_required):
                committed = self._read_stream_log(log, batches)
            self._stream_files[key] = committed
        return self._stream_files[key]

    def _list_log(self, log_directory: str, is_required: bool) -> list[str]:
        try:
            return self._store.list_names(log_directory)
        except PermissionError:
            if not is_required:
                return []
            raise SlopewiseError(
                f"permission denied to list {log_directory}, which could mark rows as deleted; "
                "grant list access, or pass polars.scan_parquet(path) to read the files as they are"
            ) from None

    def _read_stream_log(self, log_directory: str, names: Sequence[str]) -> set[str]:
        """Base names only: they are unique, and the logged paths go stale if the output moves."""
        batch_ids = {n: int(m[1]) for n in names if (m := re.fullmatch(r"(\d+)(\.compact)?", n))}
        # A compact file includes all earlier batches.
        start = max((batch_id for name, batch_id in batch_ids.items() if "." in name), default=0)
        committed: set[str] = set()
        for path in (f"{log_directory}/{name}" for name, i in batch_ids.items() if i >= start):
            lines = self._store.read_bytes(path).splitlines()[1:]
            try:
                committed |= {unquote(json.loads(n)["path"]).rpartition("/")[2] for n in lines}
            except ValueError, KeyError:
                raise SlopewiseError(f"{path} is not a valid Spark streaming log") from None
        return committed


def find_uncommitted_databricks_files(store: Store, paths: Collection[str]) -> set[str]:
    """The `paths` that the `_started_<id>` and `_committed_<id>` markers of Databricks exclude."""
    directories = {path.rpartition("/")[0] for path in paths}
    names = [
        f"{directory}/{name}" for directory in directories for name in store.list_names(directory)
    ]
    commits = [path for path in names if re.search("/_committed_[^/]+$", path)]
    started = {path for path in names if re.search("/_started_[^/]+$", path)}

    def read_commit(path: str) -> tuple[set[str], set[str]]:
        try:
            commit, directory = json.loads(store.read_bytes(path)), path.rpartition("/")[0]
            added, removed = ({f"{directory}/{n}" for n in commit[k]} for k in ("added", "removed"))
        except ValueError, KeyError, TypeError:
            raise SlopewiseError(f"{path} is not a valid Databricks commit marker") from None
        return added, removed

    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
        changes = list(pool.map(read_commit, commits))
    added = {path for paths_added, _ in changes for path in paths_added}
    uncommitted = {path for _, paths_removed in changes for path in paths_removed}
    finished = {"/_started_".join(path.rsplit("/_committed_", 1)) for path in commits}
    pending = {path.rpartition("/")[0]: path for path in started - finished}
    transactions = started | finished
    for path in sorted(set(paths) - added - uncommitted) if transactions else ():
        directory, _, name = path.rpartition("/")
        # Outside the "added" list, a transaction's file is unfinished or from a failed attempt.
        if transaction := DATABRICKS_TRANSACTION.search(name):
            if f"{directory}/_started_{transaction[1]}" in transactions:
                uncommitted.add(path)
        elif directory in pending:
            raise SlopewiseError(
                f"{pending[directory]} marks an uncommitted write, which may include {name}; wait "
                "for the write to finish, or remove its files and the marker"
            )
    return uncommitted
