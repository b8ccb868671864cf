"""Formatted tables, as plain text and as HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

import polars as pl

from slopewise.display.labels import format_values
from slopewise.model import numerals

_PROPORTIONS = ("p", "p_adjusted", "r2", "adj_r2")


class TextColumn(NamedTuple):
    header: str
    texts: pl.Series
    values: pl.Series
    # Labels are left-aligned, and numbers right-aligned.
    is_label: bool


def build_label_column(header: str, values: pl.Series) -> TextColumn:
    return TextColumn(header, format_values(values), values, is_label=True)


def build_statistic_column(header: str, table: pl.DataFrame, name: str) -> TextColumn:
    """A result column, formatted for the kind of statistic that its name implies."""
    values = table.get_column(name)
    if name in ("category", "reference") or not values.dtype.is_numeric():
        return build_label_column(header, values)
    if values.dtype.is_integer():
        texts = numerals.format_counts(values)
    elif name in _PROPORTIONS or name.endswith("_p"):
        texts = numerals.format_proportions(values)
    elif se := _find_se_column(name, table.columns):
        texts = numerals.format_numbers(values, table[se])
    else:
        texts = numerals.format_numbers(values)
    return TextColumn(header, texts.fill_null(numerals.MISSING), values, is_label=False)


def _find_se_column(name: str, names: Sequence[str]) -> str | None:
    """The column that holds the standard error of an estimate, or of its confidence limits."""
    if name in ("estimate", "difference", "low", "high", "mean", "reference_mean"):
        return "se" if "se" in names else None
    se = name.removesuffix("_low").removesuffix("_high") + "_se"
    return se if se in names else None


@dataclass(frozen=True)
class TextTable:
    columns: list[TextColumn]
    has_header: bool = True

    def to_text(self) -> str:
        padded = []
        for column in self.columns:
            cells = [column.header, *column.texts] if self.has_header else list(column.texts)
            cells = ["".join(c if c.isprintable() else " " for c in cell) for cell in cells]
            width, pad = max(map(len, cells)), str.ljust if column.is_label else str.rjust
            padded.append([pad(cell, width) for cell in cells])
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded))

    def to_html(self, *, sortable: bool = False) -> str:
        """The table. If `sortable`, each cell has its rank within its column."""
        headers, cells = [], []
        for column in self.columns:
            style = ' style="text-align:left"' if column.is_label else ""
            header = (
                f"<button>{escape(column.header)}</button>" if sortable else escape(column.header)
            )
            headers.append(f"<th{style}>{header}</th>")
            cells.append(pl.lit(f"<td{style}"))
            if sortable:
                ranks = column.values.rank("dense").cast(pl.String)
                cells.append(' data-rank="' + pl.lit(ranks) + '"')
            entities = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
            cells.append(">" + pl.lit(column.texts).str.replace_many(entities) + "</td>")
        row = pl.concat_str(pl.lit("<tr>"), *cells, pl.lit("</tr>"), ignore_nulls=True)
        thead = f"<thead><tr>{''.join(headers)}</tr></thead>" if self.has_header else ""
        body = pl.select(row.str.join("\n")).item()
        return f'<table style="text-align:right">{thead}<tbody>{body}</tbody></table>'


def build_text_table(
    keys: pl.DataFrame, table: pl.DataFrame, headers: Mapping[str, str]
) -> TextTable:
    """The keys, and then the table's columns that `headers` names."""
    statistics = [build_statistic_column(header, table, name) for name, header in headers.items()]
    return TextTable([*(build_label_column(key.name, key) for key in keys), *statistics])


def build_key_value_table(entries: Mapping[str, str], *, column_count: int = 2) -> TextTable:
    """Labels beside their values, in `column_count` side-by-side lists."""
    pairs = list(entries.items())
    height = -(-len(pairs) // column_count)
    pairs += [("", "")] * (height * column_count - len(pairs))
    columns = []
    for start in range(0, len(pairs), height):
        names, values = map(pl.Series, zip(*pairs[start : start + height]))
        columns.append(TextColumn("", "  " + names if start else names, names, is_label=True))
        columns.append(TextColumn("", values, values, is_label=column_count == 1))
    return TextTable(columns, has_header=False)


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as text, and shows as HTML in a notebook."""

    title: str
    tables: list[TextTable]
    notes: list[str]

    def __repr__(self) -> str:
        title = " ".join(self.title.splitlines())
        return "\n\n".join(
            [title, *(table.to_text() for table in self.tables), "\n".join(self.notes)]
        ).strip()

    def _repr_html_(self) -> str:
        tables = "".join(table.to_html() for table in self.tables)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<div><p><b>{escape(self.title)}</b></p>{tables}{notes}</div>"
