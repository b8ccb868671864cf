"""`refresh()`: update a fit by reading only the files that are new or changed.

The state file holds the total moments and a manifest of the source's files. Each file's own
moments, needed only to remove it from the total, are in immutable parts next to the state. The
parts are a cache: a file whose part is missing is read again. So replacing the state file is the
only commit, and neither a crash nor a concurrent run can leave a wrong total.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from slopewise.errors import SlopewiseError, build_no_rows_error
from slopewise.estimation.window_bounds import Span
from slopewise.model.options import Model
from slopewise.sources.base import FileSet, Source
from slopewise.sources.file_identity import is_input_file
from slopewise.stored.definitions import check_same_options, format_column
from slopewise.stored.parts import PartStore
from slopewise.stored.reader import AmbiguousTypesError, BatchReader, ColumnTypes
from slopewise.stored.state import State, merge_states
from slopewise.stored.state_file import CorruptStateError, StateFile, write_state

_LOGGER = logging.getLogger("slopewise.refresh")
# Small files are read in batches. Large ones are read singly, because fewer groups are faster.
_ROWS_PER_BATCH = 300_000
_MAX_UNMERGED_ROWS = 2_000_000


class _ManifestEntry(NamedTuple):
    version: str
    # Empty for a file that was not read separately.
    part: str
    # The file's value in the part's column `file`.
    file_index: int


_Manifest = dict[str, _ManifestEntry]


class _PreviousRun(NamedTuple):
    manifest: _Manifest
    # None if all files must be read.
    state: State | None = None
    types: ColumnTypes | None = None
    was_corrupt: bool = False


class RefreshResult(NamedTuple):
    state: State
    was_corrupt: bool


def refresh_state(
    state_path: str | os.PathLike[str],
    files: Source,
    model: Model,
    window: Span | None = None,
    *,
    allow_empty: bool = True,
) -> RefreshResult:
    if not isinstance(files, FileSet):
        raise SlopewiseError("refresh needs files that it can list: a directory, a glob or a table")
    path = Path(state_path).expanduser().resolve()
    if is_input_file(files, path):
        raise SlopewiseError(
            f"the state {state_path} is among the source's files; keep it elsewhere"
        )
    parts, reader = PartStore.from_state_path(path), BatchReader(files, model, window)
    fingerprint, versions = reader.compute_fingerprint(), files.file_versions
    filters = dict(order_by=format_column(model.order_by), where=format_column(model.where))
    previous = _load_previous_run(path, reader, fingerprint, filters)
    state = previous.state
    if state is None or {name: e.version for name, e in previous.manifest.items()} != versions:
        update = _Update(reader, parts, previous.types)
        try:
            state, types, manifest = update.apply_changes(previous), update.types, update.manifest
        except AmbiguousTypesError:
            state = None
        # Outside `except`, so that an error is not chained to AmbiguousTypesError.
        if state is None:
            state, types = reader.read_all_files()
            manifest = {name: _ManifestEntry(version, "", 0) for name, version in versions.items()}
        old_parts, new_parts = map(_get_part_names, (previous.manifest, update.manifest))
        if not allow_empty and not _count_rows(state):
            parts.remove_unreferenced(old_parts, new_parts)
            with suppress(OSError):  # the directory has the parts of an earlier run
                parts.directory.rmdir()
            raise build_no_rows_error(model.where)
        header = filters | dict(fingerprint=fingerprint, types=types, files=manifest)
        write_state(path, state, refresh=header)
        parts.remove_unreferenced(_get_part_names(manifest), old_parts | new_parts)
    _LOGGER.info("read %d of %d files", len(reader.read_paths), len(versions))
    return RefreshResult(state, previous.was_corrupt)


def _get_part_names(manifest: _Manifest) -> set[str]:
    return {entry.part for entry in manifest.values()}


def _count_rows(state: State) -> int:
    return sum(int(state.moments[count].sum()) for count in ("n", "n_dropped"))


def _load_previous_run(
    path: Path, reader: BatchReader, fingerprint: str, filters: dict[str, str | None]
) -> _PreviousRun:
    if not path.exists():
        return _PreviousRun({})
    try:
        file = StateFile.from_path(path)
    except CorruptStateError as error:
        if not error.was_refreshed:
            raise
        return _PreviousRun({}, was_corrupt=True)
    if (header := file.header.get("refresh")) is None:
        raise SlopewiseError(
            f"{path} holds saved moments, not a state that refresh wrote; use another path"
        )
    check_same_options(
        filters | reader.definition.options,
        file.definition.options | header,
        f"{path} was made for another model",
        "; use another path, or remove it",
    )
    manifest = {name: _ManifestEntry(*entry) for name, entry in header.get("files", {}).items()}
    # Format 1 has no checksum, so its moments are never reused.
    if file.header["format"] == 1 or header["fingerprint"] != fingerprint:
        return _PreviousRun(manifest)
    return _PreviousRun(manifest, file.decode_state(), header["types"])


@dataclass
class _Update:
    """A running total of moments, and the manifest of the files in it."""

    reader: BatchReader
    parts: PartStore
    types: ColumnTypes | None
    manifest: _Manifest = field(default_factory=dict)
    unmerged: list[State] = field(default_factory=list)

    def apply_changes(self, previous: _PreviousRun) -> State:
        versions, entries = self.reader.files.file_versions, previous.manifest.items()
        if previous.state and previous.types:
            unchanged = {path: e for path, e in entries if versions.get(path) == e.version}
            stale = {path: entry for path, entry in entries if path not in unchanged}
            if not stale:
                self.manifest |= unchanged
                self._add_state(previous.state)
            elif unchanged and self.reader.find_schema_samples(previous.types):
                self._add_unchanged_files(previous.state, stale, unchanged)
            else:  # a type may have come from a stale file
                self.types = None
        for state in self._read_files([path for path in versions if path not in self.manifest]):
            self._add_state(state)
        if not self.unmerged:  # an empty table
            raise AmbiguousTypesError
        return merge_states(self.unmerged)

    def _add_state(self, state: State) -> None:
        """Merging sorts, so it is deferred until many rows of moments have accumulated."""
        self.unmerged.append(state)
        total_height, *other_heights = (state.moments.height for state in self.unmerged)
        if sum(other_heights) > max(_MAX_UNMERGED_ROWS, total_height):
            self.unmerged = [merge_states(self.unmerged)]

    def _add_unchanged_files(self, total: State, stale: _Manifest, unchanged: _Manifest) -> None:
        """Subtraction could cause cancellation, so the keys of stale files are summed again."""
        keys, affected = total.design.model.moment_keys, self._find_affected_keys(stale, total)
        if affected is not None:
            rest = total.moments.join(
                affected, keys, "anti", nulls_equal=True, maintain_order="left"
            )
            self._add_state(replace(total, moments=rest))

        def add_affected(moments: pl.DataFrame) -> None:
            if affected is not None:
                moments = moments.join(
                    affected, keys, "semi", nulls_equal=True, maintain_order="left"
                )
            self._add_state(replace(total, moments=moments))

        for manifest, moments in self._load_parts(unchanged):
            if moments is not None:
                self.manifest |= manifest
                add_affected(moments)
        for state in self._read_files([path for path in unchanged if path not in self.manifest]):
            add_affected(state.moments)

    def _find_affected_keys(self, stale: _Manifest, total: State) -> pl.DataFrame | None:
        """The keys that occur in the `stale` files, or None to sum all keys again."""
        keys = total.design.model.moment_keys
        affected = total.moments.select(keys).clear()
        for _, moments in self._load_parts(stale):
            if moments is None or not keys:
                return None
            affected = pl.concat([affected, moments.select(keys)]).unique()
        return affected if affected.height < total.moments.height / 2 else None

    def _load_parts(self, manifest: _Manifest) -> Iterator[tuple[_Manifest, pl.DataFrame | None]]:
        """For each part, its files in `manifest` and their moments, or None if it is unusable."""
        by_part: dict[str, _Manifest] = {}
        for path, entry in manifest.items():
            by_part.setdefault(entry.part, {})[path] = entry
        for part, entries in by_part.items():
            if (moments := self.parts.read_part(part)) is not None:
                file_indexes = [entry.file_index for entry in entries.values()]
                moments = moments.filter(pl.col("file").is_in(file_indexes)).drop("file")
            yield entries, moments

    def _read_files(self, paths: list[str]) -> Iterator[State]:
        """Read the files in batches, and write a part for each batch."""
        batch_size, versions = 1, self.reader.files.file_versions
        while paths:
            batch, paths = paths[:batch_size], paths[batch_size:]
            state, self.types = self.reader.read_batch(batch, self.types)
            part = self.parts.write_part(state.moments)
            self.manifest |= {p: _ManifestEntry(versions[p], part, i) for i, p in enumerate(batch)}
            yield replace(state, moments=state.moments.drop("file"))
            target_size = batch_size * _ROWS_PER_BATCH // max(_count_rows(state), 1)
            batch_size = max(1, min(32 * batch_size, target_size))
