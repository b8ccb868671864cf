"""Type inference and parsing for one column of CSV files."""

import polars as pl

from slopewise.errors import Message, SlopewiseError
from slopewise.model.csv_options import CsvOption
from slopewise.sources.base import Role
from slopewise.sources.csv_file import CsvFile
from slopewise.sources.csv_values import (
    FACTOR_ROLES,
    NUMERIC_ROLES,
    Parser,
    are_all_numbers,
    build_parsers,
    find_future_year,
    get_null_markers,
    strip_and_nullify,
    suggest_fix,
)


class CsvColumn:
    """One file's column, and the parsers that fit all of its values so far.

    Without `full_scan` only a sample is seen, and any error leads to a retry with it.
    """

    def __init__(
        self, file: CsvFile, name: str, field: str, role: Role | None, *, full_scan: bool
    ) -> None:
        self.file, self.name, self.field, self.role = file, name, field, role
        self.options, self.full_scan = file.options, full_scan
        self.parsers = list(build_parsers(role, file.options, file.delimiter))
        self.null_markers = get_null_markers(role, file.options)
        # A value for messages, if possible one with a decimal point.
        self.example: str | None = None
        # For a factor: a null marker that occurs in it, and whether any value is not a number.
        self.found_marker: str | None = None
        self.has_text = False

    def narrow_parsers(self, batch: pl.DataFrame) -> None:
        texts = strip_and_nullify(batch[self.field], self.options, self.null_markers).drop_nulls()
        if self.role in FACTOR_ROLES:
            self.found_marker = self.found_marker or self._find_marker(batch[self.field])
            self.has_text = self.has_text or not are_all_numbers(texts, self.options)
        if texts.is_empty():
            return
        if self.role and (text := find_future_year(texts, self.options)):
            raise self.build_error(
                text,
                t"whose two-digit year is in the future under "
                t"{CsvOption('date_format', self.options.date_format)}; "
                t"write the years with four digits, and use %Y",
            )
        if "." not in (self.example or ""):
            self.example = texts[texts.str.contains(".", literal=True).arg_max() or 0]
        failures = [parser.parse(texts).is_null() for parser in self.parsers]
        self.parsers = [
            parser for parser, failed in zip(self.parsers, failures) if not failed.any()
        ]
        if not self.parsers:
            # Report the first failure of the parser that accepted the most values.
            text = texts[max(failed.arg_max() or 0 for failed in failures)]
            fix = suggest_fix(text, self.options)
            raise self.build_error(text, t"where a number or date is expected; {fix}")

    def get_parsers(self, dtype: pl.DataType) -> list[Parser]:
        return [parser for parser in self.parsers if parser.dtype == dtype]

    def build_error(self, text: str | None, cause: Message) -> SlopewiseError:
        line = self.file.find_line(self.field, text)
        return SlopewiseError(
            t"column {self.name!r} has {text!r} on line {line} of {self.file.name}, {cause}"
        )

    def is_plain_number(self, dtype: pl.DataType) -> bool:
        """Whether the sample suggests that Polars can parse the column as it splits the lines."""
        options, texts = self.options, self.file.sample[self.field]
        has_options = options.null or options.thousands or options.decimal == ","
        if has_options or self.role not in NUMERIC_ROLES or not dtype.is_numeric():
            return False
        return not texts.filter(texts != "").cast(dtype, strict=False).has_nulls()

    def parse_cells(self, cells: pl.Series, dtype: pl.DataType) -> pl.Series:
        if cells.dtype != pl.String:
            return cells
        parse, markers = self.get_parsers(dtype)[0].parse, self.null_markers
        # Most cells are plain numbers, and stripping them would take longer than parsing them.
        may_be_plain = dtype.is_numeric() and not self.options.null
        if may_be_plain and (values := parse(cells)).null_count() == cells.null_count():
            return values
        if dtype == pl.String and (self.role not in FACTOR_ROLES or not self.full_scan):
            markers = []
        texts = strip_and_nullify(cells, self.options, markers)
        # Only a full scan can tell whether a null marker among a factor's labels is ambiguous.
        is_undecided = (
            self.role in FACTOR_ROLES
            and not markers
            and texts.unique().is_in(self.null_markers).any()
        )
        if is_undecided or (values := parse(texts)).null_count() > texts.null_count():
            raise pl.exceptions.ComputeError(f"column {self.name!r} is not all {dtype}")
        return values.cast(dtype)

    def _find_marker(self, cells: pl.Series) -> str | None:
        texts = cells.str.strip_chars()
        return next(iter(texts.filter(texts.is_in(self.null_markers)).head(1)), None)


def infer_dtype(columns: list[CsvColumn]) -> pl.DataType:
    """The first type that fits the column in every file, with no ambiguous value."""
    role, full_scan = columns[0].role, columns[0].full_scan
    nonempty = [column for column in columns if column.example is not None]
    if not full_scan and len(nonempty) < len(columns):
        raise SlopewiseError("the sample has no value to infer the type from")
    if not nonempty:
        has_labels = any(c.file.sample[c.field].str.contains(r"\S").any() for c in columns)
        return (
            pl.String() if has_labels and role not in (*NUMERIC_ROLES, "factor") else pl.Float64()
        )
    first = nonempty[0]
    common = (p.dtype for p in first.parsers if all(c.get_parsers(p.dtype) for c in nonempty))
    if (dtype := next(common, None)) is None:
        other = next(c for c in nonempty if not c.get_parsers(first.parsers[0].dtype))
        raise other.build_error(
            other.example, f"but {first.example!r} in {first.file.name}; give them one type"
        )
    for column in nonempty:
        _, *alternatives = column.get_parsers(dtype)
        if alternatives and alternatives[-1].ambiguity:
            if not full_scan or role not in ("key", "factor", None):
                raise column.build_error(column.example, alternatives[-1].ambiguity)
            dtype = pl.String()
            break
    if dtype == pl.String and any(column.has_text for column in columns):
        for column in (c for c in columns if c.found_marker):
            raise column.build_error(
                column.found_marker,
                t"among text labels; if it is a missing value give "
                t"{CsvOption('null', column.found_marker)}, and if it is a label give "
                t"{CsvOption('not_null', column.found_marker)}",
            )
    return dtype
