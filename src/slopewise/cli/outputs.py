"""A result table as Parquet, CSV or JSON, and the checks on where it may go."""

import io
import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import polars as pl

from slopewise.errors import SlopewiseError
from slopewise.estimation.design import resolve_name_conflicts
from slopewise.model.result_schema import TERM_STATISTICS
from slopewise.sources.base import FileSet
from slopewise.sources.file_identity import is_input_file, is_same_file
from slopewise.sources.writing import write_atomically

_FORMATS = ("parquet", "csv", "json")
# A spreadsheet evaluates a cell that starts with one of these, unless it is a number.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^-\d+(\.\d+)?$"


def get_output_format(path: str) -> str:
    output_format = Path(path).suffix.lower().removeprefix(".")
    if output_format not in _FORMATS:
        raise SlopewiseError(f"--out {path} must end in .parquet, .csv or .json")
    return output_format


def check_output_paths(output_paths: Mapping[str, str], source: FileSet) -> None:
    """Raise, before the work starts, if a file cannot or must not be written."""
    paths = {flag: Path(given).expanduser().resolve() for flag, given in output_paths.items()}
    for flag, path in paths.items():
        given = output_paths[flag]
        problems = {
            "is a URL; write a local file and upload it": "://" in given,
            "is a directory or a device; name a file": path.exists() and not path.is_file(),
            "is in a directory that does not exist; create it first": not path.parent.is_dir(),
            "is in a directory that is not writable": not os.access(path.parent, os.W_OK),
            "is an input, or would be one next time; write it elsewhere": (
                is_input_file(source, Path(given))
            ),
        }
        for problem, applies in problems.items():
            if applies:
                raise SlopewiseError(f"{flag} {given} {problem}")
    for first, second in combinations(paths, 2):
        if is_same_file(paths[first], paths[second]):
            raise SlopewiseError(
                f"{first} and {second} are both {output_paths[first]}; give each its own file"
            )


def _escape_formulas(labels: pl.Series) -> pl.Series:
    labels = labels.cast(pl.String)
    is_formula = labels.str.contains(_FORMULA) & ~labels.str.contains(_NUMBER)
    return ("'" + labels).zip_with(is_formula.fill_null(False), labels).alias(labels.name)


def _convert_for_csv(column: pl.Series) -> pl.Series:
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        return _escape_formulas(column)
    return column.dt.to_string("iso") if column.dtype == pl.Duration else column


def _flatten_controls(table: pl.DataFrame, controls: Sequence[str]) -> pl.DataFrame:
    """The table with a column for each statistic of each control, in place of their list."""
    *others, controls_column = table.get_columns()
    statistics = {
        f"{term}_{statistic}": controls_column.list.get(controls.index(term)).struct.field(
            statistic
        )
        for term in controls
        for statistic in TERM_STATISTICS
    }
    names = resolve_name_conflicts((column.name for column in others), statistics)
    return pl.DataFrame([*others, *(statistics[name].alias(new) for name, new in names.items())])


def encode_table(table: pl.DataFrame, output_format: str, *, controls: Sequence[str] = ()) -> bytes:
    if output_format == "csv" and controls:
        table = _flatten_controls(table, controls)
    if output_format != "parquet":
        for name, dtype in table.schema.items():
            if dtype == pl.Binary or (output_format == "csv" and dtype.is_nested()):
                raise SlopewiseError(
                    f"column {name!r} is {dtype}, which {output_format.upper()} cannot hold; write "
                    f"Parquet"
                )
    content = io.BytesIO()
    if output_format == "parquet":
        table.write_parquet(content)
    elif output_format == "json":
        table.write_json(content)
        content.write(b"\n")
    else:
        names = _escape_formulas(pl.Series(table.columns))
        pl.DataFrame(dict(zip(names, map(_convert_for_csv, table)))).write_csv(content)
    return content.getvalue()


def write_table(table: pl.DataFrame, path: str, *, controls: Sequence[str] = ()) -> None:
    content = encode_table(table, get_output_format(path), controls=controls)
    with write_atomically(path) as file:
        file.write(content)
