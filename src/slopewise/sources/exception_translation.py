"""Translate other libraries' exceptions into SlopewiseError, with secrets redacted."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

import polars as pl

from slopewise.engines import Rows
from slopewise.errors import SlopewiseError, SourceChangedError

READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
# Exceptions are identified by package name, because optional packages may not be installed.
_ENGINE_PACKAGES = ("polars", "pyo3_runtime", "duckdb", "_duckdb", "pyspark", "py4j")
_READER_PACKAGES = (
    "pyarrow",
    "deltalake",
    "_internal",
    "pyiceberg",
    "pydantic_core",
    "obstore",
    "botocore",
)
_SECRET_NAME = re.compile("key|secret|token|password|credential|sas|connection", re.IGNORECASE)
_INTERNAL_ERROR_NOTE = (
    "The data and the model's expressions are valid, so this is a bug in slopewise."
)


def _get_origin_package(error: BaseException) -> str:
    # pyiceberg raises built-in exceptions for unsupported table features.
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    is_builtin = type(error) in (ValueError, NotImplementedError) and frames
    if is_builtin and frames[-1].f_globals.get("__name__", "").startswith("pyiceberg."):
        return "pyiceberg"
    return type(error).__module__.partition(".")[0]


def summarize_exception(error: BaseException) -> str:
    """The first line of a library's message; the rest is a query plan or a list of settings."""
    text = str(error).strip()
    if _get_origin_package(error) == "py4j":  # its first line names only the call
        text = text.partition("\n: ")[2] or text
    return text.partition("\n")[0] or type(error).__name__


def redact_secrets(text: str, options: Mapping[str, Any] | None) -> str:
    prefixes = ("AWS_", "AZURE_", "GOOGLE_")
    settings = [
        *(options or {}).items(),
        *(v for v in os.environ.items() if v[0].startswith(prefixes)),
    ]
    secrets = {str(value) for name, value in settings if _SECRET_NAME.search(name)}
    # A shorter value is a flag or a placeholder, and would match parts of ordinary words.
    for secret in sorted((s for s in secrets if len(s) > 5), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"(?<=[?&])(sig|X-\w+-Signature)=[^&\s]*", r"\1=***", text)
    return re.sub(r"(?<=://)[^/\s]*:\S*@", "***@", text)


def _is_interrupt(error: BaseException) -> bool:
    """DuckDB raises a RuntimeError on Ctrl-C."""
    return type(error) is RuntimeError and str(error) == "Query interrupted"


@contextmanager
def internal_computation(rows: Rows) -> Iterator[None]:
    """Mark an engine's exception as an internal error if `rows` alone can be read."""
    try:
        yield
    except (Exception, pl.exceptions.PanicException) as error:
        was_aborted = re.search(
            "Out ?of ?Memory|Interrupt", f"{type(error)} {error}", re.IGNORECASE
        )
        if _get_origin_package(error) in _ENGINE_PACKAGES and not was_aborted:
            # This raises the user's own error, if there is one.
            rows.aggregate([], {f"n_{name}": ("count", name) for name in rows.columns}).collect()
            error.add_note(_INTERNAL_ERROR_NOTE)
        raise


def is_internal_error(error: BaseException) -> bool:
    return _INTERNAL_ERROR_NOTE in getattr(error, "__notes__", ())


def translate_exceptions[T](
    function: Callable[[], T], label: str, options: Mapping[str, Any] | None
) -> T:
    """Call `function`; an exception that the data causes becomes an unchained SlopewiseError."""
    try:
        return function()
    except SourceChangedError:
        failure: SlopewiseError = SourceChangedError(redact_secrets(label, options))
    except SlopewiseError as error:
        redacted = redact_secrets(str(error), options)
        failure = SlopewiseError(error if redacted == str(error) else redacted)
    except BaseException as error:  # each Rust library has a PanicException of its own
        if _is_interrupt(error):
            raise KeyboardInterrupt from None
        is_engine_error = _get_origin_package(error) in _ENGINE_PACKAGES
        if not (
            is_engine_error
            or isinstance(error, OSError)
            or _get_origin_package(error) in _READER_PACKAGES
        ):
            raise
        if is_internal_error(error) and redact_secrets(str(error), options) == str(error):
            raise
        # Invalid files were reported earlier, so an engine exception concerns an expression.
        action = "compute on" if is_engine_error else "read"
        message = f"cannot {action} {label}: {summarize_exception(error)}"
        failure = SlopewiseError(redact_secrets(message, options))
    # Raised outside `except`, so that the original, which may quote a request, is not chained.
    raise failure
