"""Candidate parsers for a CSV column's text. A column gets the first type that fits all of it."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import partial
from typing import NamedTuple

import polars as pl

from slopewise.errors import Message
from slopewise.model.csv_options import CsvOption, CsvOptions
from slopewise.sources.base import Role

NUMERIC_ROLES = ("number", "order", "control")
# As text, these roles may hold a null marker that is also a valid label.
FACTOR_ROLES = ("factor", "control")
_NULL_MARKERS = ("NA", "<NA>", "N/A", "n/a", "#N/A", "NULL", "null", r"\N")
_BOOLEANS = {"true": True, "false": False}
_NUMERIC_BOOLEANS = _BOOLEANS | {"t": True, "f": False, "yes": True, "no": False}
_TIME_FORMATS = (
    " %H:%M:%S%.f",
    "T%H:%M:%S%.f",
    " %H:%M",
    "T%H:%M",
    " %I:%M:%S %p",
    " %I:%M %p",
    "",
)
_ZONE_FORMATS = ("%#z", " %#z", " UTC", "")
_POINT_AS_THOUSANDS = r"^[+-]?(\d+|[1-9]\d?\d?\.\d\d\d)$"
_NUMERAL = r"^[+-]?[.,]?\d[\d.,/' \u00a0\u202f]*([eE][+-]?\d+)?$"
_UTC = pl.Datetime("us", "UTC")


class Parser(NamedTuple):
    dtype: pl.DataType
    # Returns null for a text that does not fit.
    parse: Callable[[pl.Series], pl.Series]
    # The message for a column that fits this parser and an earlier one of the same dtype.
    ambiguity: Message = ""


def get_null_markers(role: Role | None, options: CsvOptions) -> list[str]:
    """The conventional texts for a missing value. In a `by` key they are always labels."""
    if role in ("key", None):
        return []
    return [text for text in _NULL_MARKERS if text not in (*options.not_null, *options.null)]


def strip_and_nullify(cells: pl.Series, options: CsvOptions, markers: Sequence[str]) -> pl.Series:
    """Stripped texts, with null for an empty one, one of `options.null` or one of `markers`."""
    texts, nulls = cells.str.strip_chars(), ["", *options.null, *markers]
    is_null = texts == "" if len(nulls) == 1 else texts.is_in(nulls)
    return texts.set(is_null, None) if is_null.any() else texts


def build_parsers(role: Role | None, options: CsvOptions, delimiter: str) -> Iterator[Parser]:
    dtype: pl.DataType
    if date_format := options.date_format:
        has_time = re.search("%[HIT]", date_format)
        dtype = _UTC if "%z" in date_format else pl.Datetime("us") if has_time else pl.Date()
        yield Parser(dtype, partial(_parse_formatted_dates, dtype, date_format))
    for dtype in (pl.Int64(), pl.Float64()):
        yield Parser(dtype, partial(_parse_numbers, dtype, role, options))
    if delimiter == ";" and options.decimal is None:
        parse_floats = partial(_parse_numbers, pl.Float64(), role, options)
        yield Parser(
            pl.Float64(),
            lambda texts: _null_unless(
                parse_floats(texts), texts.str.contains(_POINT_AS_THOUSANDS)
            ),
            t"whose point may separate decimals or thousands; "
            t"give {CsvOption('decimal', '.')} or {CsvOption('thousands', '.')}",
        )
    booleans = _NUMERIC_BOOLEANS if role in NUMERIC_ROLES else _BOOLEANS
    yield Parser(
        pl.Boolean(), lambda texts: texts.str.to_lowercase().replace_strict(booleans, default=None)
    )
    ambiguities: dict[str, Message] = {
        "%Y-%m-%d": "",
        "%d-%m-%Y": "",
        "%m-%d-%Y": t"where the order of day and month is ambiguous; give it, as in "
        t"{CsvOption('date_format', '%d/%m/%Y')}",
    }
    zoned = [*(time + zone for zone in _ZONE_FORMATS for time in _TIME_FORMATS[:4]), ""]
    for dtype, times in ((pl.Date(), [""]), (pl.Datetime("us"), _TIME_FORMATS), (_UTC, zoned)):
        for order in list(ambiguities)[: 1 if date_format else None]:
            yield Parser(dtype, partial(_parse_dates, dtype, order, times), ambiguities[order])
    if role not in NUMERIC_ROLES:
        yield Parser(pl.String(), lambda texts: texts)
    elif role == "control":  # a typing error among numbers must not turn them into dummies
        yield Parser(pl.String(), lambda texts: _null_unless(texts, ~texts.str.contains(_NUMERAL)))


def find_future_year(texts: pl.Series, options: CsvOptions) -> str | None:
    """The first text whose two-digit year `date_format` puts in the future, if all are dates."""
    if not _has_two_digit_year(options.date_format or ""):
        return None
    dates = _parse_datetimes(pl.Date(), [options.date_format or ""], texts)
    return None if dates.has_nulls() else next(iter(texts.filter(_is_future_year(dates))), None)


def suggest_fix(text: str, options: CsvOptions) -> Message:
    """The fix for a text that is not a number or a date. A formatted number is never null."""
    if not re.search(r"\d", text) or text.startswith("#"):  # a spreadsheet's #DIV/0!
        return (
            t"if it means a missing value, give {CsvOption('null', text)}; "
            t"to compare categories, use contrast"
        )
    other_decimal = "." if options.decimal == "," else ","
    fix: Message = ""
    for name, separator in [("decimal", other_decimal), *(("thousands", s) for s in ",. '")]:
        fits = are_all_numbers(pl.Series([text]), CsvOptions.from_mapping({name: separator}))
        if fits and re.search(_get_separator_pattern(separator), text):
            fix = t"{fix}{' or' if fix else 'give'} {CsvOption(name, separator)}"
    if fix:
        return fix
    if re.fullmatch(r"[+-]?[1-9]\d?\d?(\D\d{3})+,\d+", text):
        return t"give {CsvOption('decimal', ',')} with {CsvOption('thousands')}"
    return (
        t"correct the value, or for a date give {CsvOption('date_format')}, "
        t"with %y for a year of two digits"
    )


def _null_unless(values: pl.Series, condition: pl.Series) -> pl.Series:
    return values if condition.all() else values.set(~condition, None)


def _get_separator_pattern(separator: str) -> str:
    return "[ \u00a0\u202f]" if separator == " " else f"[{separator}]"


def _parse_numbers(
    dtype: pl.DataType, role: Role | None, options: CsvOptions, texts: pl.Series
) -> pl.Series:
    if options.thousands:
        separator = _get_separator_pattern(options.thousands)
        grouped = rf"^[+-]?[1-9]\d?\d?({separator}\d\d\d?)*{separator}\d\d\d([.,]\d*)?$"
        texts = _null_unless(texts, texts.str.contains(grouped) | ~texts.str.contains(separator))
        texts = texts.str.replace_all(separator, "")
    if options.decimal == ",":
        texts = _null_unless(texts, ~texts.str.contains(".", literal=True)).str.replace(",", ".")
    values = texts.cast(dtype, strict=False)
    if role in NUMERIC_ROLES:
        return values
    # Labels such as 007 and 7, or 1.1 and 1.10, must not become one number.
    if dtype == pl.Int64:
        candidates = texts.filter(texts < "1")  # only these can start with a zero or a sign
        padded = candidates.filter(candidates.str.contains(r"^(\+|-0|0.)"))
        return _null_unless(values, ~texts.is_in(padded.implode())) if len(padded) else values
    identifier = r"^[+-]?(0\d|\d{19,}$)"
    if role in ("key", "factor"):
        identifier += r"|\.\d+0$|\d{16}|[eE+]"
    return _null_unless(values, ~texts.str.contains(identifier))


def are_all_numbers(texts: pl.Series, options: CsvOptions) -> bool:
    return not _parse_numbers(pl.Float64(), "number", options, texts).has_nulls()


def _has_two_digit_year(date_format: str) -> bool:
    return bool(re.search("%[-_0]?[yDx]", date_format))


def _is_future_year(dates: pl.Series) -> pl.Series:
    return dates.dt.year() > date.today().year


def _parse_formatted_dates(dtype: pl.DataType, date_format: str, texts: pl.Series) -> pl.Series:
    dates = _parse_datetimes(dtype, [date_format], texts)
    if _has_two_digit_year(date_format):
        return _null_unless(dates, ~_is_future_year(dates))
    return dates


def _parse_dates(
    dtype: pl.DataType, order: str, time_formats: Sequence[str], texts: pl.Series
) -> pl.Series:
    match = re.match(r"\d+([-/.])\d+\1\d", str(texts.first(ignore_nulls=True)))
    if not match or (order[1] == "Y") != (match.start(1) == 4):
        return texts.clear(len(texts)).cast(dtype)
    dates = [order.replace("-", separator) for separator in dict.fromkeys(match[1] + "-/.")]
    return _parse_datetimes(dtype, [day + time for day in dates for time in time_formats], texts)


def _parse_datetimes(dtype: pl.DataType, formats: Sequence[str], texts: pl.Series) -> pl.Series:
    values = pl.repeat(None, len(texts), dtype=dtype, eager=True)
    for pattern in formats:
        parsed = texts.str.strptime(dtype, pattern.replace(".%f", "%.f"), strict=False)  # type: ignore[arg-type]
        values = values.fill_null(parsed)
        if values.null_count() == texts.null_count():
            break
    # %Y would parse 24 as the year 24.
    is_short_year = (values.dt.year() < 100) & ~texts.str.contains(r"\b00\d\d")
    return _null_unless(values, ~is_short_year)
