"""Text labels for keys of any type. Different keys get different labels."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import polars as pl

# The longest label that fits above a chart's panel, and the least that a key is shortened to.
_MAX_LABEL_LENGTH, _MIN_KEY_LENGTH = 34, 6
# Text that is invisible, reads as a null or as other text, or changes the text direction.
_AMBIGUOUS = r'^(null)?$|^[\s"\p{Cf}]|[\s\p{Cf}]$|\s\s|[\p{Cc}\u202a-\u202e\u2066-\u2069]'
_ESCAPES = {
    chr(code): ascii(chr(code))[1:-1]
    for code in (*range(32), 0x5C, 0xA0, 0x200B, *range(0x202A, 0x202F), *range(0x2066, 0x206A))
}
_RIGHT_TO_LEFT = r"(?s)^(.*[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc].*)$"


def format_values(column: pl.Series) -> pl.Series:
    text = _format_value(pl.col("v"), column.dtype)
    return column.to_frame("v").select(text).to_series().alias(column.name)


def _format_value(value: pl.Expr, dtype: Any) -> pl.Expr:
    if isinstance(dtype, pl.BaseExtension):
        return _format_value(value.ext.storage(), dtype.ext_storage())
    if isinstance(dtype, pl.Array):
        return _format_value(value.arr.to_list(), pl.List(dtype.inner))
    if isinstance(dtype, pl.List):
        text = "[" + value.list.eval(_format_value(pl.element(), dtype.inner)).list.join(", ") + "]"
    elif isinstance(dtype, pl.Struct):
        fields = [
            f"{field.name}: " + _format_value(value.struct[i], field.dtype)
            for i, field in enumerate(dtype.fields)
        ]
        text = pl.when(value.is_not_null()).then("{" + pl.concat_str(fields, separator=", ") + "}")
    elif dtype == pl.Duration:
        text = value.dt.to_string("polars")
    elif dtype == pl.Binary:
        text = value.bin.encode("hex")
    elif dtype in (pl.Datetime, pl.Time):
        text = value.dt.to_string("iso").str.replace(r"\.0+\b", "")
    elif dtype.is_numeric() and not dtype.is_decimal():
        text = value.cast(pl.String).str.strip_suffix(".0")
    else:
        text = value.cast(pl.String)
        quoted = '"' + text.str.replace_many(_ESCAPES) + '"'
        text = pl.when(text.str.contains(_AMBIGUOUS)).then(quoted).otherwise(text)
    return text.fill_null("null")


def isolate_direction(texts: pl.Series) -> pl.Expr:
    """Add a left-to-right mark after Arabic or Hebrew, which would reorder the next number."""
    return pl.lit(texts).str.replace(_RIGHT_TO_LEFT, "${1}\u200e")


def join_keys(keys: pl.DataFrame, names: Sequence[str] = ()) -> pl.Series:
    """The whole label of each row of keys; with `names`, as "name = value"."""
    return _join_texts([format_values(key) for key in keys], names)


def _join_texts(columns: Sequence[pl.Series], names: Sequence[str] = ()) -> pl.Series:
    texts = list(map(isolate_direction, columns))
    if names:
        texts = [
            isolate_direction(pl.Series([n])).first() + " = " + t for n, t in zip(names, texts)
        ]
    return pl.select(label=pl.concat_str(texts, separator=", ")).to_series()


def build_labels(keys: pl.DataFrame, names: Sequence[str] = ()) -> pl.Series:
    """Short, distinct labels for a chart. Long keys are abbreviated to the parts that differ."""
    labels = join_keys(keys, names)
    if (labels.str.len_chars() > _MAX_LABEL_LENGTH).any():
        columns = [format_values(key) for key in keys]
        lengths = [max(map(len, column)) for column in columns]
        width = _MAX_LABEL_LENGTH
        while (
            width > _MIN_KEY_LENGTH
            and sum(min(n, width) + 2 for n in lengths) > _MAX_LABEL_LENGTH + 2
        ):
            width -= 1
        distinct = [column.unique().sort().to_list() for column in columns]
        labels = _join_texts(
            [
                c.replace(texts, list(_abbreviate_texts(texts, width)))
                for c, texts in zip(columns, distinct)
            ]
        )
    label, repeat = pl.col("label"), pl.int_range(1, pl.len() + 1).over("label")
    numbered = pl.when(repeat > 1).then(pl.format("{} ({})", label, repeat)).otherwise(label)
    return labels.to_frame().select(numbered).to_series()


def _abbreviate_texts(texts: Sequence[str], width: int) -> Iterator[str]:
    """Each of the sorted, distinct texts in at most `width` characters."""
    for prefix, members in groupby(texts, key=lambda text: text[: width // 3]):
        family = list(members)
        truncated = [text if len(text) <= width else text[: width - 1] + "…" for text in family]
        if len(set(truncated)) == len(family) or width < _MIN_KEY_LENGTH:
            yield from truncated
            continue
        # Keep the prefix, and resume shortly before the first character that differs.
        pairs = enumerate(zip(family[0], family[-1]))
        common = next((i for i, (first, last) in pairs if first != last), len(family[0]))
        remaining = width - len(prefix) - 1
        start = max(len(prefix), min(common - remaining // 3, max(map(len, family)) - remaining))
        tails = _abbreviate_texts([text[start:] for text in family], remaining)
        yield from (prefix + "…" * (start > len(prefix)) + tail for tail in tails)


def select_renamed(frame: pl.DataFrame, keys: Sequence[str], names: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame([frame.get_column(key).alias(name) for key, name in zip(keys, names)])
