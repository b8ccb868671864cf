"""Compare local files by identity, since links and case-insensitive names give one many paths."""

import unicodedata
from pathlib import Path

from slopewise.sources.base import FileSet


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_input_file(source: FileSet, path: Path) -> bool:
    """Whether `source` reads the file at `path`, or would once it is written, under any name."""
    path = path.expanduser().absolute()
    resolved = path.resolve()
    if source.would_read(path) or source.would_read(resolved):
        return True
    inputs = [Path(name) for name in source.file_versions if "://" not in name]
    directories = {
        parent
        for directory in {i.parent for i in inputs}
        for parent in (directory, *directory.parents)
    }
    # The path and its ancestors, to be respelled as the source spells them.
    ancestors = {_get_file_id(ancestor): ancestor for ancestor in (resolved, *resolved.parents)}
    ancestors.pop(None, None)
    return any(
        source.would_read(known.resolve() / resolved.relative_to(ancestor))
        for known in (*inputs, *directories)
        if (ancestor := ancestors.get(_get_file_id(known)))
    )


def is_same_file(first: Path, second: Path) -> bool:
    """Whether two resolved paths name one file, or may once it is written."""
    if first.exists() and second.exists():
        return first.samefile(second)
    names = {unicodedata.normalize("NFC", path.name).casefold() for path in (first, second)}
    return len(names) == 1 and first.parent.samefile(second.parent)
