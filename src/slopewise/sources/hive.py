"""Hive partition keys: the `name=value` directories in a file's path, as columns."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

import polars as pl

from slopewise.engines.conditions import localize_condition
from slopewise.engines.polars import column, parse_condition
from slopewise.errors import SlopewiseError
from slopewise.sources.base import FILE_COLUMN
from slopewise.sources.exception_translation import READ_ERRORS

_NULL_VALUES = ("__HIVE_DEFAULT_PARTITION__", "")
_FLOAT_PATTERN = r"^-?((0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|NaN|nan|inf|Infinity)$"
_DATETIME_PATTERN = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d{1,6}(000)?)?(Z|[+-][\d:]+)?$"


@lru_cache(maxsize=4096)
def parse_hive_keys(directory: str) -> dict[str, str | None]:
    """The keys in an absolute path, which therefore do not depend on the working directory."""
    pairs = (segment.split("=") for segment in directory.split("/") if segment.count("=") == 1)
    return {unquote(k): None if v in _NULL_VALUES else unquote(v) for k, v in pairs if k}


def _infer_key_type(texts: pl.Series) -> pl.Series:
    """A key's distinct values in a type that loses nothing, so that 007 stays text."""
    # DuckDB 1.4 writes a null as NULL. Among text values, that may also be a label.
    nullable = texts.replace("NULL", None)
    if nullable.null_count() == len(nullable):
        return nullable
    booleans = nullable.replace_strict({"true": True, "false": False}, default=None)
    integers, dates = (
        nullable.cast(pl.Int64, strict=False),
        nullable.str.to_date("%F", strict=False),
    )
    for values in (integers, dates, booleans):
        if values.cast(pl.String).equals(nullable):
            return values
    if _are_floats(nullable.drop_nulls()):
        return nullable.cast(pl.Float64)
    if nullable.str.contains(_DATETIME_PATTERN).all():
        for time_format in ("%F %T%.f", "%F %T%.f%#z"):
            times = nullable.str.to_datetime(time_format, time_unit="us", strict=False)
            if times.null_count() == nullable.null_count():
                return times
    return texts


def _are_floats(texts: pl.Series) -> bool:
    """Whether distinct strings are floats or fixed-point numbers, unlike versions 1.9 and 1.10."""
    floats = texts.cast(pl.Float64, strict=False)
    if floats.has_nulls() or not texts.str.contains(_FLOAT_PATTERN).all():
        return False
    decimal_places = texts.str.extract(r"\.(\d+)$").str.len_bytes()
    is_padded = texts.str.contains(r"\.\d+0$").any()
    # A float cannot represent every integer of 16 or more digits.
    is_too_long = texts.str.contains(r"^-?\d{16}").any()
    return (
        texts.str.contains(r"\.|\d[eE][+-]").any()
        and floats.n_unique() == len(texts)
        and not is_too_long
        and not (is_padded and decimal_places.n_unique() > 1)
    )


def _split_conjunction(condition: pl.Expr) -> Iterator[pl.Expr]:
    operands = condition.meta.pop()[::-1]
    is_and = len(operands) == 2 and condition.meta.eq(operands[0] & operands[1])
    if is_and or (operands and condition.meta.eq(pl.all_horizontal(operands))):
        for operand in operands:
            yield from _split_conjunction(operand)
    else:
        yield condition


@dataclass(frozen=True)
class Partitions:
    """The partition keys' types, and their values for each file."""

    schema: dict[str, pl.DataType]
    values: dict[str, dict[str, object]]

    @classmethod
    def from_paths(cls, paths: Iterable[str]) -> Partitions:
        texts = {path: parse_hive_keys(path.rpartition("/")[0]) for path in paths}
        schema, parsed = {}, {}
        for name in dict.fromkeys(name for keys in texts.values() for name in keys):
            distinct = list({keys.get(name) for keys in texts.values()})
            values = _infer_key_type(pl.Series(distinct, dtype=pl.String))
            schema[name], parsed[name] = values.dtype, dict(zip(distinct, values.to_list()))
        return cls(
            schema,
            {path: {k: parsed[k][v] for k, v in keys.items()} for path, keys in texts.items()},
        )

    def build_key_columns(self, paths: Sequence[str], keys: Iterable[str]) -> list[pl.Expr]:
        """Expressions for the `keys` of a scan of `paths` that has `FILE_COLUMN`."""
        # `replace_strict` would rebuild its mapping per batch, in time quadratic in the files.
        file_index = column(FILE_COLUMN).cast(pl.Enum(paths)).to_physical()
        lists = {key: [self.values[path][key] for path in paths] for key in keys}
        return [
            pl.lit(values, pl.List(self.schema[key])).list.get(file_index).alias(key)
            for key, values in lists.items()
        ]

    def prune_files(
        self,
        paths: Sequence[str],
        where: str | pl.Expr | None,
        keys: Collection[str],
        read_schema: Callable[[str], Mapping[str, pl.DataType]],
    ) -> Sequence[str]:
        """The `paths` whose `keys` may satisfy `where`; at least one, which gives the schema.

        An invalid `where` or an unreadable file raises later, when the rows are read.
        """
        kept = paths
        if where is None or not keys or not paths:
            return kept
        with suppress(SlopewiseError, *READ_ERRORS):
            condition = parse_condition(where)
            table = pl.DataFrame(
                [pl.Series(k, [self.values[p].get(k) for p in paths], self.schema[k]) for k in keys]
            )
            filters = [
                localize_condition(term, self.schema)
                for term in _split_conjunction(condition)
                if not term.meta.has_multiple_outputs()
                and set() < set(term.meta.root_names()) <= set(keys)
            ]
            if not filters:
                return kept
            matches = table.select(pl.all_horizontal(filters)).to_series()
            # A file that lacks a key is kept, so that it raises an error with its name.
            used = set(keys).intersection(condition.meta.root_names())
            kept = [p for p, ok in zip(paths, matches) if ok or not used <= self.values[p].keys()]
            kept = kept or paths[:1]
            schema = {**read_schema(kept[0]), **table.schema}
            # A condition such as x > x.mean() depends on the rows of all files.
            if not localize_condition(condition, schema).meta.is_row_separable(schema=schema):
                return paths
        return kept
