"""The log line on what a run read and wrote."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Self

from slopewise.display.descriptions import format_expression
from slopewise.model.numerals import format_quantity
from slopewise.sources.exception_translation import redact_secrets

_REFRESH_LOGGER = logging.getLogger("slopewise.refresh")


class RunLog(logging.Handler):
    """Times a run, and captures from `refresh` how many files it read."""

    def __enter__(self) -> Self:
        self._start, self._previous_level = time.monotonic(), _REFRESH_LOGGER.level
        self._refresh_message = ""
        _REFRESH_LOGGER.setLevel(logging.INFO)
        _REFRESH_LOGGER.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        _REFRESH_LOGGER.removeHandler(self)
        _REFRESH_LOGGER.setLevel(self._previous_level)

    def emit(self, record: logging.LogRecord) -> None:
        self._refresh_message = record.getMessage()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start

    def describe_inputs(
        self, sources: Sequence[str], file_count: int, secrets: Mapping[str, str] | None
    ) -> str:
        label = redact_secrets(format_expression(sources[0]), secrets)
        if len(sources) > 1:
            label += f" and {len(sources) - 1:,} more"
        return (
            f"{self._refresh_message or 'read ' + format_quantity(file_count, 'file')} from {label}"
        )

    @staticmethod
    def describe_outputs(row_count: int, output_paths: Mapping[str, str]) -> str:
        others = "".join(
            f", {flag[2:]} {path}" for flag, path in output_paths.items() if flag != "--out"
        )
        destination = output_paths.get("--out", "standard output")
        return f"wrote {format_quantity(row_count, 'row')} to {destination}{others}"
