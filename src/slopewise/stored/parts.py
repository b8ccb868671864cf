"""The directory next to a refreshed state, which caches the moments of each source file."""

import glob
import secrets
import time
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from slopewise.errors import SlopewiseError
from slopewise.stored.state_file import encode_parquet

# An unreferenced part that is younger than this may belong to a run that has not finished.
_ORPHAN_AGE_SECONDS = 24 * 3_600


def _compute_suffix(content: bytes | memoryview) -> str:
    return f"-{zlib.crc32(content):08x}.part"


@dataclass(frozen=True)
class PartStore:
    """Immutable files with random names, so that concurrent runs cannot collide.

    A name ends in the file's checksum, so the state's own checksum covers the parts that it lists.
    """

    directory: Path

    @classmethod
    def from_state_path(cls, state_path: Path) -> PartStore:
        if not state_path.parent.is_dir():
            raise SlopewiseError(f"cannot write {state_path}: its directory does not exist")
        if state_path.is_dir():
            raise SlopewiseError(
                f"{state_path} is a directory; give the state file first, then the source"
            )
        return cls(state_path.with_name(f".{state_path.name}.parts"))

    def write_part(self, moments: pl.DataFrame) -> str:
        """Write a new part, and return its name."""
        self.directory.mkdir(exist_ok=True)
        content = encode_parquet(moments)
        name = secrets.token_hex(12) + _compute_suffix(content)
        # No fsync: no state references the part yet, and a partial write fails its checksum.
        try:
            (self.directory / name).write_bytes(content)
        except OSError:
            (self.directory / name).unlink(missing_ok=True)
            raise
        return name

    def read_part(self, name: str) -> pl.DataFrame | None:
        """None if the part is missing or corrupt."""
        try:
            content = (self.directory / Path(name).name).read_bytes()
        except OSError:
            return None
        return pl.read_parquet(content) if name.endswith(_compute_suffix(content)) else None

    def remove_unreferenced(self, referenced: Collection[str], superseded: Collection[str]) -> None:
        """Remove the `superseded` parts and the old files of killed runs, unless `referenced`."""
        prefix = glob.escape(self.directory.name.removesuffix(".parts"))
        temporary_states = self.directory.parent.glob(f"{prefix}.{'[0-9a-f]' * 12}.tmp")
        for file in (
            *self.directory.glob("*.part"),
            *self.directory.glob(".*.tmp"),
            *temporary_states,
        ):
            if file.name in referenced:
                continue
            with suppress(FileNotFoundError):  # a concurrent run removed it
                age_seconds = time.time() - file.stat().st_mtime
                if file.name in superseded or age_seconds > _ORPHAN_AGE_SECONDS:
                    file.unlink()
