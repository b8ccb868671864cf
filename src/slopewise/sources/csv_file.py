"""One CSV file: its header and dialect, and its cells as text."""

import glob
import importlib.util
import io
import re
import unicodedata
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from types import ModuleType
from typing import Any, TextIO

import polars as pl
import pyarrow as pa
import pyarrow.csv

from slopewise.engines.duckdb import connect
from slopewise.errors import SlopewiseError
from slopewise.model.csv_options import CsvOption, CsvOptions
from slopewise.sources.csv_lines import are_rows_complete
from slopewise.sources.csv_quotes import compile_quoted_field, standardize_quotes
from slopewise.sources.exception_translation import summarize_exception
from slopewise.sources.stores import Store

_SAMPLE_LINES = 1_000
_MAX_TITLE_LINES = 50
_BLOCK_BYTES = 1 << 18
_TOTAL_LABEL = r'(?i)^[\s"]*(grand )?totals?:?[\s"]*$'
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
# A connection takes longer to open than a small file takes to fit.
_get_sniffer_connection = cache(connect)


def _load_csv_module() -> ModuleType:
    """A separate instance of the parser behind `csv`, whose field size limit is its own.

    The default limit rejects a long text in an unused column, and that of `csv` is process-wide.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(1 << 24)
    return module


_csv = _load_csv_module()


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


class CsvFile:
    def __init__(
        self, name: str, store: Store, options: CsvOptions, used_names: Collection[str]
    ) -> None:
        self.name, self.store, self.options = name, store, options
        self.path, self.encoding = store.get_local_path(name), options.encoding
        lines = self._read_first_lines()
        if not "".join(lines[options.skip :]).strip():
            raise SlopewiseError(f"cannot read {name}: it is empty, with no header")
        self.skip = _find_header_line(lines, used_names) if options.skip is None else options.skip
        self.delimiter, escaped = _sniff_dialect(lines[self.skip :], options)
        cells = compile_quoted_field(self.delimiter, escaped=False)
        head_text = "".join(lines[self.skip :])
        if escaped or (
            ' "' in head_text and any(cell["pad"] for cell in cells.finditer(head_text))
        ):
            self.path, self.encoding = self._write_standard_copy(escaped=escaped), None
            lines = self._read_first_lines()
        with self._translate_errors():
            self.header, *rows = _csv.reader(lines[self.skip :], delimiter=self.delimiter)
        if rows and all(row[len(self.header) :] == [""] for row in rows if row):
            self.header.append("")  # some programs end every row but the header with a separator
        self.fields = [f"c{i}" for i in range(len(self.header))]
        complete_rows = [row for row in rows if len(row) == len(self.header)]
        self.sample = pl.DataFrame(
            complete_rows, dict.fromkeys(self.fields, pl.String), orient="row"
        )

    def _read_first_lines(self) -> list[str]:
        with self._open_text() as text:
            lines = islice(text, (self.options.skip or 0) + _SAMPLE_LINES)
            return [line.lstrip("\ufeff") for line in lines]

    def _write_standard_copy(self, *, escaped: bool) -> str:
        with (
            self._open_text() as text,
            NamedTemporaryFile("w", encoding="utf-8", prefix="slopewise-", delete=False) as copy,
        ):
            weakref.finalize(self, Path(copy.name).unlink, missing_ok=True)
            copy.writelines(islice(text, self.skip))
            copy.writelines(standardize_quotes(text, self.delimiter, escaped=escaped))
        return copy.name

    @property
    def _compression(self) -> str | None:
        return _COMPRESSIONS.get(Path(self.path).suffix.lower())

    def find_field(self, name: str) -> str | None:
        """The field with that header name, or else the one that differs only in case or spaces."""
        exact = [i for i, cell in enumerate(self.header) if cell == name]
        found = exact or [
            i
            for i, cell in enumerate(self.header)
            if _normalize_name(cell) == _normalize_name(name)
        ]
        if len(found) > 1:
            cells = " and ".join(repr(self.header[i]) for i in found)
            raise SlopewiseError(f"{name!r} could be any of {cells} in {self.name}; rename one")
        return self.fields[found[0]] if found else None

    @cached_property
    def looks_regular(self) -> bool:
        """Whether the header and the last line suggest that `scan_with_polars` will work."""
        if self.encoding or self._compression or len(self.header) == 1:
            return False
        with Path(self.path).open("rb") as file:
            preamble = b"".join(islice(file, self.skip + 1))
            file.seek(max(0, file.seek(0, 2) - _BLOCK_BYTES))
            last = file.read().removesuffix(b"\n").rpartition(b"\n")[2]
        if re.search(b"\r[^\n]", preamble) or preamble.count(b'"') % 2:
            return False
        # A total may be the last row, or precede a footnote that is padded to the table's width.
        cells = last.decode(errors="replace").strip("\r").split(self.delimiter)
        if not any(cells[1:]) or any(re.match(_TOTAL_LABEL, cell) for cell in cells):
            return False
        return are_rows_complete(last, self.delimiter, len(self.header))

    @cached_property
    def is_regular(self) -> bool:
        """Whether every line is a complete row. Polars silently pads or truncates the others."""
        with Path(self.path).open("rb") as file:
            list(islice(file, self.skip + 1))
            blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(), b"")
            return all(
                are_rows_complete(block, self.delimiter, len(self.header)) for block in blocks
            )

    def scan_with_polars(self, numeric_dtypes: Mapping[str, pl.DataType]) -> pl.LazyFrame:
        """The fast reader for a regular file. Fields not in `numeric_dtypes` are text."""
        return pl.scan_csv(
            self.path,
            has_header=False,
            skip_lines=self.skip + 1,
            separator=self.delimiter,
            schema={name: numeric_dtypes.get(name, pl.String) for name in self.fields},
            raise_if_empty=False,
            glob=False,
        )

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """The text of any valid file, without its empty rows and footnotes."""
        skipped_rows: list[Any] = []

        def handle_ragged_row(row: Any) -> str:
            skipped_rows.append(row)
            return "skip" if row.actual_columns == 1 and len(skipped_rows) < 10_000 else "error"

        total_row_count, last, is_multiline = 0, tuple[str, ...](), False
        with self._translate_errors(), pa.input_stream(self.path, self._compression) as stream:
            for batch in pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    skip_rows=self.skip,
                    skip_rows_after_names=1,
                    column_names=self.fields,
                    encoding=self.encoding or "utf8",
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=handle_ragged_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.fields, pa.string())),
            ):
                frame = pl.DataFrame(batch).filter(pl.any_horizontal(pl.all() != ""))
                total_row_count += frame.filter(
                    pl.any_horizontal(pl.all().str.contains(_TOTAL_LABEL))
                ).height
                data = frame.filter(pl.any_horizontal(pl.exclude("c0") != "", frame.width == 1))
                last = data.row(-1) if data.height else last
                is_multiline = is_multiline or any(
                    cells.str.contains(r'\n|\\.*"').any() for cells in frame
                )
                yield frame
        # A multiline cell may come from an unclosed quote, and so contain other rows.
        # One with a backslash and a quote may have been cut at an escaped quote.
        if is_multiline or any(row.text.strip() for row in skipped_rows):
            self._check_rows()
        for field, label in zip(self.fields, last if total_row_count == 1 else ()):
            if re.match(_TOTAL_LABEL, label):
                raise SlopewiseError(
                    f"{self.name} ends on line {self.find_line(field, label.strip())} with a row "
                    f"labelled {label!r}, which would count as data; remove that row"
                )

    def find_line(self, field: str, value: str | None) -> int | None:
        index = self.fields.index(field)
        cells = ((line, row[index]) for line, row in self._read_records() if index < len(row))
        return next((line for line, cell in cells if cell.strip() == value), None)

    def _check_rows(self) -> None:
        """Raise at the first row with too few or too many fields, unless it is a footnote."""
        footnote = None
        for line, row in self._read_records():
            is_complete = len(row) == len(self.header)
            if not "".join(row).strip() and (is_complete or len(row) < 2):
                continue
            if len(row) == 1 and not is_complete and re.search(r"[^\W\d]", row[0]):
                footnote = footnote or (line, row)
            elif footnote or not is_complete:
                line, row = footnote or (line, row)
                raise SlopewiseError(
                    f"{self.name} line {line}: expected {len(self.header)} fields as in the header "
                    f"on line {self.skip + 1}, found {len(row)} in "
                    f"{self.delimiter.join(row)[:80]!r}; correct or remove the line"
                )

    def _read_records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header with its line number, which the fast readers do not give."""
        with self._open_text() as text:
            lines = (line.lstrip("\ufeff") for line in islice(text, self.skip, None))
            reader, line = _csv.reader(lines, delimiter=self.delimiter, strict=True), self.skip + 1
            try:
                for row in reader:
                    if line > self.skip + 1:
                        yield line, row
                    line = self.skip + reader.line_num + 1
            except _csv.Error:
                raise SlopewiseError(
                    t"line {line} of {self.name} has a stray quote; close it or double it. "
                    t"If a backslash escapes it, give {CsvOption('escape', chr(92))}"
                ) from None

    @contextmanager
    def _open_text(self) -> Iterator[TextIO]:
        with self._translate_errors(), pa.input_stream(self.path, self._compression) as stream:
            yield io.TextIOWrapper(stream, self.encoding or "utf-8")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise SlopewiseError(
                t"{self.name} is not {self.options.encoding or 'UTF-8'} text; give its encoding, "
                t"as in {CsvOption('encoding', 'cp1252')}, or 'utf-16' for Excel's Unicode text"
            ) from None
        except (OSError, _csv.Error, pa.ArrowInvalid) as error:
            if isinstance(error, pa.ArrowInvalid) and "CSV" in str(error):
                self._check_rows()
            raise SlopewiseError(f"cannot read {self.name}: {summarize_exception(error)}") from None


def _find_header_line(lines: list[str], used_names: Collection[str]) -> int:
    """The first line that names the most of the used columns. Any above it are titles."""
    cells = [
        re.compile(rf'(^|[,;\t|"]) *{re.escape(_normalize_name(n))} *($|[,;\t|"])')
        for n in used_names
    ]
    candidates = map(_normalize_name, lines[:_MAX_TITLE_LINES])
    match_counts = [
        (sum(bool(cell.search(head_text)) for cell in cells), head_text) for head_text in candidates
    ]
    # A title may be just the name of a column.
    scores = [
        (n, n and bool(re.search("[,;\t|]", head_text)), bool(head_text))
        for n, head_text in match_counts
    ]
    best = scores.index(max(scores))
    # A spreadsheet may wrap a name over several lines.
    is_multiline = lines[best].count('"') % 2
    while is_multiline and "".join(lines[:best]).count('"') % 2:
        best -= 1
    return best


def _sniff_dialect(lines: list[str], options: CsvOptions) -> tuple[str, bool]:
    """The delimiter, and whether a backslash escapes a quote, as in Spark's files."""
    # Left to the sniffer, an apostrophe could become the quote and the label #1 a comment.
    query = """select Delimiter, Escape from sniff_csv(?, header = true, skip = 0, quote = '"',
        comment = '', all_varchar = true, ignore_errors = true{})"""
    # Part of a multiline cell, as at the end of the sample, would mislead the sniffer.
    balanced = "".join(line for line in lines if line.replace('\\"', "").count('"') % 2 == 0)
    with TemporaryDirectory(prefix="slopewise-") as directory:
        (head := Path(directory, "head.csv")).write_text(
            balanced if balanced.strip() else "a", "utf-8"
        )
        parameters = [glob.escape(str(head)), *filter(None, [options.delimiter])]
        query = query.format(", delim = ?" if options.delimiter else "")
        ((delimiter, escape),) = (
            _get_sniffer_connection().cursor().execute(query, parameters).fetchall()
        )
    return delimiter, (options.escape or escape) == "\\"
