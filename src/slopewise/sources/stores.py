"""File storage: listing files, reading bytes and detecting changes."""

import errno
import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

StorageOptions = Mapping[str, str] | None
# Whether to descend into a directory, given its path segments below the root.
DirectoryFilter = Callable[[Sequence[str]], bool]

# Windows reports EINVAL for a name that cannot exist, such as one with a wildcard.
_NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EINVAL)


class FileInfo(NamedTuple):
    # Paths use forward slashes on every platform.
    path: str
    # The path with symbolic links resolved.
    real_path: str
    size: int = 0
    # Changes whenever the content may have changed.
    version: str = ""
    # The part of `version` that chmod, chown and hard links leave unchanged.
    content_version: str = ""
    # Until this Unix time a rewrite could keep the version, because timestamps are coarse.
    stable_after: float = 0.0


class Store:
    """The local file system. `ObjectStore` implements the same interface for cloud storage."""

    options: dict[str, str] | None = None

    def normalize_path(self, path: str) -> str:
        """The absolute form of a path or a file:// URL."""
        if path.startswith("file://"):
            from urllib.request import url2pathname

            path = url2pathname(urlsplit(path).path)
        absolute = Path(path).expanduser().absolute()
        # ".." after a symbolic link cannot be resolved lexically.
        return (absolute.resolve() if ".." in absolute.parts else absolute).as_posix()

    def resolve_path(self, path: str) -> str:
        return Path(path).resolve().as_posix()

    def path_exists(self, path: str) -> bool:
        return Path(path).exists()

    def list_names(self, directory: str) -> list[str]:
        """The names in a directory; empty if it does not exist. Any other failure raises."""
        try:
            return os.listdir(directory)  # noqa: PTH208 (Path objects double the cost of listing)
        except OSError as error:
            if error.errno not in _NOT_FOUND_ERRNOS:
                raise
            return []

    def get_file_info(self, path: str, real_path: str | None = None) -> FileInfo | None:
        """None if `path` does not exist or is a directory."""
        try:
            status = os.stat(path)  # noqa: PTH116
        except FileNotFoundError, NotADirectoryError:
            return None
        if stat.S_ISDIR(status.st_mode):
            return None
        content_version = f"{status.st_size}:{status.st_mtime_ns}"
        # ctime reveals a rewrite that keeps the size and restores mtime, as `cp -p` does.
        version = f"{content_version}:{status.st_ctime_ns}"
        resolution = 0.02 if status.st_ctime_ns % 1_000_000_000 else 2.0
        real_path, stable_after = real_path or self.resolve_path(path), status.st_ctime + resolution
        return FileInfo(path, real_path, status.st_size, version, content_version, stable_after)

    def walk_files(self, root: str, should_descend: DirectoryFilter) -> Iterator[FileInfo]:
        """The files under `root`, at any depth."""

        def walk_directory(
            path: str, segments: list[str], parents: list[str]
        ) -> Iterator[FileInfo]:
            for entry in list(os.scandir(path)):
                # `entry.path` would have backslashes on Windows.
                child, real_path = f"{path.rstrip('/')}/{entry.name}", f"{parents[-1]}/{entry.name}"
                if entry.is_symlink():
                    real_path = self.resolve_path(child)
                if not entry.is_dir():
                    # A broken link is kept, so that reading it raises an error with its name.
                    yield self.get_file_info(child, real_path) or FileInfo(child, real_path)
                    continue
                is_cycle = any(f"{parent}/".startswith(f"{real_path}/") for parent in parents)
                if not is_cycle and should_descend(child_segments := [*segments, entry.name]):
                    yield from walk_directory(child, child_segments, [*parents, real_path])

        if Path(root).is_dir():
            yield from walk_directory(root, [], [self.resolve_path(root)])

    def stat_files(self, paths: Collection[str]) -> dict[str, FileInfo]:
        """The current metadata of at least those `paths` that still exist."""
        return {path: info for path in paths if (info := self.get_file_info(path, path))}

    def read_bytes(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """The byte range [start, end) of a file, or else the whole file."""
        with Path(path).open("rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def get_local_path(self, path: str) -> str:
        """A local path with the same bytes and suffix, valid for the lifetime of the store."""
        return path
