"""The conversion of each column type to a number."""

from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from slopewise.errors import InterfaceText, Option, SlopewiseError
from slopewise.model.expression_names import name_expression
from slopewise.model.options import Model

SECONDS = {
    "second": 1,
    "minute": 60,
    "hour": 3_600,
    "day": 86_400,
    "week": 604_800,
    "year": 31_557_600,
    "decade": 315_576_000,
}
_TICKS_PER_SECOND = {"ms": 1e3, "us": 1e6, "ns": 1e9}

# The type of several outcomes or regressors whose own types differ.
MIXED_TYPES = pl.Struct({"value": pl.Float64, "remainder": pl.Float64})


class ColumnInfo(NamedTuple):
    """A column's original name and type."""

    name: str
    dtype: pl.DataType


@dataclass(frozen=True)
class Scale:
    """A value is `ticks / per_unit`. Every type but a float has integer ticks, and is `exact`."""

    dtype: pl.DataType
    per_unit: float = 1.0
    exact: bool = False
    # The column `{variable}_remainder` holds what each value lost in its conversion to a float.
    has_remainder: bool = False

    @property
    def epsilon(self) -> float:
        """The relative spacing of a float type that is narrower than a double; otherwise 0."""
        return {pl.Float32: 2.0**-23, pl.Float16: 2.0**-10}.get(self.dtype.base_type(), 0.0)  # type: ignore[arg-type]

    @property
    def temporal(self) -> bool:
        return self.dtype.is_temporal()


def get_scale(name: str, dtype: pl.DataType, per: str = "day", *, role: str = "") -> Scale:
    """The scale of a column, or an error that says why it is not a number."""
    if dtype.is_float() or dtype == pl.Null:
        return Scale(dtype)
    if dtype.is_integer() or dtype == pl.Boolean:
        return Scale(dtype, exact=True)
    if isinstance(dtype, pl.Decimal):
        return Scale(dtype, 10.0**dtype.scale, exact=True)
    if dtype == pl.Date:
        return Scale(dtype, SECONDS[per] / SECONDS["day"], exact=True)
    if isinstance(dtype, pl.Datetime | pl.Duration):
        return Scale(dtype, SECONDS[per] * _TICKS_PER_SECOND[dtype.time_unit], exact=True)
    if dtype == MIXED_TYPES:
        return Scale(pl.Float64(), has_remainder=True)
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        advice = t"{InterfaceText('cast it first', 'store it as a number')}"
        if role == "x":
            contrast = InterfaceText("slopewise.contrast", "slopewise contrast --category")
            advice = t"to compare categories use {contrast}"
        elif role.startswith("c"):
            advice = (
                t"text {Option('controls')} cannot be combined with slr(), rolling or stored "
                t"moments; use fit or contrast, give a 0/1 column for each level, or with stored "
                t"moments give it to {Option('absorb')}"
            )
        raise SlopewiseError(t"column {name!r} is text, not a number; {advice}")
    raise SlopewiseError(f"column {name!r} has type {dtype}, which is not a number, date or time")


def get_scales(model: Model, columns: dict[str, ColumnInfo]) -> dict[str, Scale]:
    """The scales of the model's `numbers`, from the name and type of each."""
    scales = {
        role: get_scale(name, dtype, model.per, role=role)
        for role, (name, dtype) in columns.items()
    }
    if model.per != "day" and not any(s.temporal or s.has_remainder for s in scales.values()):
        raise SlopewiseError(
            t"{Option('per', model.per)} needs a date, datetime or duration to fit"
        )
    return scales


def get_control_names(model: Model, names: dict[str, str]) -> list[str]:
    """The controls' terms. An expression without an alias is named for what it computes.

    One that still has another column's or term's name is numbered, as in `x_2`.
    """
    terms: list[str] = []
    named = {user for user in model.numbers.values() if isinstance(user, str)}
    for key, user in zip(model.control_keys, model.controls):
        name = name_expression(user, names[key])
        term, count = name, 1
        while not isinstance(user, str) and term in (*named, names.get("x"), names["y"], *terms):
            count += 1
            term = f"{name}_{count}"
        terms.append(f"{term}_2" if term in ("intercept", "slope") else term)
    return terms


def check_order(time: ColumnInfo) -> None:
    if time.dtype in (pl.String, pl.Categorical):
        advice = InterfaceText(
            f"make it a date, as with pl.col({time.name!r}).str.to_date(format), or a number or an "
            f"Enum",
            "store it as a date or a number, or for CSV give --date-format",
        )
        raise SlopewiseError(
            t"{Option('order_by')} column {time.name!r} is text, which sorts by spelling, 2020m10 "
            t"before 2020m2; {advice}",
            value=time.name,
        )


def get_type_family(dtype: pl.DataType) -> str:
    """The family of a type, regardless of its width or unit."""
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return "text"
    if dtype in (pl.Date, pl.Datetime):
        return "date"
    if dtype.is_numeric() or dtype in (pl.Boolean, MIXED_TYPES):
        return "number"
    return dtype.base_type().__name__.lower()


def get_common_dtype(a: pl.DataType, b: pl.DataType, *, key: bool = True) -> pl.DataType | None:
    """A type that holds the values of both, or None if their families differ.

    Only for a `key` do time zones have to agree, since a fitted time counts from one instant.
    """
    if a == b or pl.Null in (a, b):
        return b if a == pl.Null else a
    if get_type_family(a) != get_type_family(b):
        return None
    if MIXED_TYPES in (a, b):
        return MIXED_TYPES
    if get_type_family(a) == "text":
        return pl.String()
    try:
        frames = [pl.DataFrame(schema={"v": dtype}) for dtype in (a, b)]
        common = pl.concat(frames, how="vertical_relaxed").schema["v"]
    except pl.exceptions.PolarsError:
        if key:
            return None
        common = a
    if not isinstance(common, pl.Datetime | pl.Duration):
        return common
    # Polars would round to the coarser unit.
    units = [dtype.time_unit for dtype in (a, b) if isinstance(dtype, pl.Datetime | pl.Duration)]
    unit = max(units, key=_TICKS_PER_SECOND.__getitem__)
    if isinstance(common, pl.Duration):
        return pl.Duration(unit)
    return pl.Datetime(unit, common.time_zone)


def may_lose_values(dtype: pl.DataType, common: pl.DataType) -> bool:
    """Whether a cast to the common type may change some values."""
    if dtype in (common, pl.Null):
        return False
    is_wide_integer = dtype in (pl.Int64, pl.UInt64, pl.Int128)
    return common.is_temporal() or (common.is_float() and is_wide_integer)
