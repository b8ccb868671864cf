"""Interpret the dates and times of a Polars `where` in the time zone of the compared column."""

import io
import json
import operator
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from slopewise.engines.integer_overflow import Schema, resolve_dtype
from slopewise.errors import Option, SlopewiseError

_COMPARISONS = ("Eq", "NotEq", "Lt", "LtEq", "Gt", "GtEq", "EqValidity", "NotEqValidity")
_TEMPORAL_TYPES = (pl.Date, pl.Datetime)
_LOGICAL_OPERATORS: dict[int, list[Callable[..., Any]]] = {
    1: [operator.invert],
    2: [operator.and_, operator.or_],
}
_ZONED_LITERAL = re.compile(r"(?i)\btimestamp\s*('[^']*:\d\d[.\d]*(Z|[+-][\d:]+)')")

# An expression in Polars' JSON serialization.
JsonNode = dict[str, Any]


def preserve_literal_offsets(sql: str) -> str:
    """Polars drops the offset of TIMESTAMP '2025-03-01 09:30+02', but keeps that of a string."""
    return _ZONED_LITERAL.sub(r"\1", sql)


def localize_condition(
    condition: pl.Expr, schema: Schema, offset_columns: Collection[str] = ()
) -> pl.Expr:
    """Polars reads a date as midnight UTC, and rejects a string or a time in another zone.

    `offset_columns` were converted to UTC from an offset that Polars does not support.
    """
    if not any(schema.get(name) in _TEMPORAL_TYPES for name in condition.meta.root_names()):
        return condition
    # JSON cannot represent every expression, so operands without a time are not serialized.
    operands = condition.meta.pop()[::-1]
    for combine in (
        *_LOGICAL_OPERATORS.get(len(operands), ()),
        pl.all_horizontal,
        pl.any_horizontal,
    ):
        if operands and condition.meta.eq(combine(*operands)):
            return combine(*(localize_condition(o, schema, offset_columns) for o in operands))
    if re.search(r"python_udf\(|[ (\[]-?(inf|NaN)[)\]]", str(condition)):
        return condition
    localizer = _Localizer(pl.LazyFrame(schema=schema), offset_columns)
    serialized = condition.meta.serialize(format="json")
    return _from_json(json.loads(serialized, object_hook=localizer.visit_node))


def _from_json(node: JsonNode) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")


def _to_json(expression: pl.Expr) -> JsonNode:
    return json.loads(expression.meta.serialize(format="json"))


@dataclass(frozen=True)
class _Localizer:
    empty_frame: pl.LazyFrame
    offset_columns: Collection[str]

    def visit_node(self, node: JsonNode) -> JsonNode:
        if (pair := node.get("BinaryExpr")) and pair["op"] in _COMPARISONS:
            pair["left"], pair["right"] = self._align_operands([pair["left"], pair["right"]])
        call = node.get("Function")
        if call and any(name in str(call["function"]) for name in ("'IsBetween'", "'IsIn'")):
            call["input"] = self._align_operands(call["input"])
        cast = node.get("Cast")
        if cast and cast["dtype"] in ({"Literal": "Date"}, {"Literal": "Time"}):
            value = _from_json(cast["expr"])
            if self._require_local_zone(value):  # the cast would use UTC
                cast["expr"] = _to_json(value.dt.replace_time_zone(None))
        return node

    def _get_zone(self, value: pl.Expr) -> str | None:
        return getattr(resolve_dtype(value, self.empty_frame), "time_zone", None)

    def _require_local_zone(self, value: pl.Expr) -> str | None:
        """The zone of the value's local time, or an error if that is unknown."""
        zone = self._get_zone(value)
        unknown = [name for name in value.meta.root_names() if name in self.offset_columns]
        if unknown and zone == "UTC":
            raise SlopewiseError(
                t"{Option('where')} needs the local time of column {unknown[0]!r}, whose UTC "
                t"offset Polars does not support; compare the column itself, and write the offset, "
                t"as in '2024-01-31 00:00+03:30'"
            )
        return zone

    def _align_operands(self, nodes: list[JsonNode]) -> list[JsonNode]:
        """Convert the constants and dates of a comparison to the type of the compared column."""
        operands = [_from_json(node) for node in nodes]
        variables = [operand for operand in operands if not _is_constant(operand)]
        column = max(variables, key=lambda value: bool(self._get_zone(value)), default=pl.lit(None))
        if resolve_dtype(column, self.empty_frame) not in _TEMPORAL_TYPES:
            return nodes

        def align_operand(operand: pl.Expr) -> pl.Expr:
            if _is_constant(operand):
                return self._convert_constant(operand, column)
            is_date = resolve_dtype(operand, self.empty_frame) == pl.Date
            if is_date and (zone := self._require_local_zone(column)):
                return _localize_times(operand.cast(pl.Datetime("us")), zone)
            return operand

        return [_to_json(align_operand(operand)) for operand in operands]

    def _convert_constant(self, constant: pl.Expr, column: pl.Expr) -> pl.Expr:
        values, dtype = pl.select(constant).to_series(), resolve_dtype(column, self.empty_frame)
        if is_list := values.dtype == pl.List:
            values = values.explode(empty_as_null=False)
        zone = self._get_zone(column)
        if values.dtype == pl.String:
            values = pl.Series([None if text is None else _parse_time(text) for text in values])
        elif values.dtype not in _TEMPORAL_TYPES or zone is None:
            return constant
        if values.dtype == pl.Date:
            values = values.cast(pl.Datetime("us"))
        if zone and getattr(values.dtype, "time_zone", None):
            values = values.dt.convert_time_zone(zone)
        elif zone := self._require_local_zone(column):
            values = pl.select(_localize_times(pl.lit(values), zone)).to_series()
        # `is_in` and file pruning need the column's type, but the cast must not round.
        if values.cast(dtype, strict=False).cast(values.dtype).equals(values):
            values = values.cast(dtype)
        if is_list or len(values) != 1:
            return pl.lit(values.implode() if is_list else values)
        return pl.lit(values.to_physical().item(), pl.Int64).cast(values.dtype)


def _is_constant(operand: pl.Expr) -> bool:
    reads_columns = operand.meta.root_names() or operand.meta.has_multiple_outputs()
    return not reads_columns and not re.search(r"len\(\)|element\(\)|cs\.", str(operand))


def _parse_time(text: str) -> datetime:
    if re.search(r"\.\d{6}0*[1-9]", text):
        raise SlopewiseError(
            t"{Option('where')} has {text!r}, which is finer than a microsecond; round it"
        )
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise SlopewiseError(
            t"{Option('where')} compares a date with {text!r}; write it as '2024-01-31' or "
            t"'2024-01-31 09:30'"
        ) from None


def _localize_times(times: pl.Expr, zone: str) -> pl.Expr:
    """An ambiguous local time is the earlier instant; a nonexistent one follows the transition."""
    local = times.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
    day_before = times.dt.offset_by("-1d").dt.replace_time_zone(
        zone, ambiguous="earliest", non_existent="null"
    )
    return local.fill_null(day_before.dt.offset_by("24h"))
