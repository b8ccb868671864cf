"""Number formatting for text, charts and the terminal.

A plural function formats a column and keeps nulls; a singular one formats a null as a dash.
"""

from typing import Any

import numpy as np
import polars as pl

MISSING = "-"
_DIGITS, _ERROR_DIGITS, _MAX_DIGITS = 3, 2, 15
# A number of four digits may be a year, so it takes no comma.
_MIN_GROUPED = 10_000
# The powers of ten between which a number is written without an exponent.
_MIN_EXPONENT, _MAX_EXPONENT = -4, 12
_POWERS_OF_TEN = 10 ** np.arange(19)

# The same rules for the ticks of an axis, which Vega chooses as it draws. Millions and billions
# are shortened, so that their labels do not overlap.
TICK_LABEL = (
    f"abs(datum.value) >= 1e{_MAX_EXPONENT} || datum.value != 0 && abs(datum.value) < "
    f"1e{_MIN_EXPONENT - 1}"
    " ? replace(format(datum.value, '.12~e'), '+', '')"
    " : abs(datum.value) >= 1e9 ? format(datum.value / 1e9, '.12~r') + 'B'"
    " : abs(datum.value) >= 1e6 ? format(datum.value / 1e6, '.12~r') + 'M'"
    f" : abs(datum.value) < {_MIN_GROUPED} ? replace(datum.label, ',', '') : datum.label"
)


def format_numbers(values: Any, error: Any = np.nan) -> pl.Series:
    """Three significant digits or all integer digits; with a standard `error`, to its precision.

    Trailing zeros are kept where they indicate rounding: 0.6 is exact, and 0.600 is not.
    """
    values, error = np.asarray(values, float), np.asarray(error, float)
    is_finite = np.isfinite(values)
    magnitude = np.where(is_finite, np.abs(values), 0.0)
    # The factor counts 9.996 among the tens, to which it rounds.
    leading = np.floor(np.log10(np.where(magnitude > 1e-300, magnitude * 1.0005, 1.0)))
    error_leading = np.floor(np.log10(np.where((error > 0) & (error < np.inf), error, np.nan)))
    # A value far below its standard error takes no more decimals than the error would.
    leading = np.fmax(leading, np.minimum(error_leading, _DIGITS))
    trailing = np.fmin(leading - _DIGITS, error_leading - _ERROR_DIGITS) + 1
    trailing = np.maximum(trailing, leading - _MAX_DIGITS + 1)
    exponent = np.where((leading < _MIN_EXPONENT) | (leading >= _MAX_EXPONENT), leading, 0).astype(
        np.int64
    )
    decimals = np.maximum(exponent - trailing, 0).astype(np.int64)
    scaled = (magnitude / 10.0**exponent if exponent.any() else magnitude) * _POWERS_OF_TEN[
        decimals
    ]
    digits = np.rint(scaled).astype(np.int64)
    exact = np.flatnonzero(np.abs(scaled - digits) < 1e-9)
    while len(exact := exact[(decimals[exact] > 0) & (digits[exact] % 10 == 0)]):
        digits[exact] //= 10
        decimals[exact] -= 1
    integers, fractions = np.divmod(digits, _POWERS_OF_TEN[decimals])
    parts = [
        pl.when(pl.Series((values < 0) & (digits > 0))).then(pl.lit("-")),
        pl.lit(_insert_commas(pl.Series(integers), _MIN_GROUPED)),
        pl.when(pl.Series(decimals > 0)).then(pl.lit(".")),
        # A leading 1 preserves the zeros after the decimal point.
        pl.lit(pl.Series(fractions + _POWERS_OF_TEN[decimals]).cast(pl.String).str.slice(1)),
    ]
    if exponent.any():
        parts.append(
            pl.when(pl.Series(exponent != 0)).then("e" + pl.Series(exponent).cast(pl.String))
        )
    text = pl.concat_str(parts, ignore_nulls=True)
    return pl.select(text=pl.when(pl.Series(is_finite)).then(text)).to_series()


def _insert_commas(integers: pl.Series, minimum: int) -> pl.Series:
    text, large_indices = integers.cast(pl.String), (integers >= minimum).arg_true()
    if not len(large_indices):
        return text
    large = integers.gather(large_indices)
    digit_groups = [
        (large // 1000**index % 1000 + 1000).cast(pl.String).str.slice(1)
        for index in reversed(range((len(str(large.max())) + 2) // 3))
    ]
    joined = pl.concat_str(digit_groups, separator=",").str.strip_chars_start("0,")
    return text.scatter(large_indices, pl.select(joined).to_series())


def format_counts(values: pl.Series) -> pl.Series:
    """Numbers of rows or groups. Degrees of freedom that are not integers use `format_numbers`."""
    return _insert_commas(values, 1_000) if values.dtype.is_integer() else format_numbers(values)


def format_proportions(values: Any) -> pl.Series:
    """A p-value or an R², to three decimals that never claim it to be 0, or wrongly 1."""
    values = np.asarray(values, float)
    proportion = pl.lit(pl.Series(values, nan_to_null=True))
    thousandths = ((proportion.clip(0, 1) * 1000).round().cast(pl.Int64) + 1000).cast(pl.String)
    text = (
        pl.when((proportion < 0) | (proportion == 1))
        .then(format_numbers(values))
        .when(proportion < 0.001)
        .then(pl.lit("<0.001"))
        .when(proportion > 0.999)
        .then(pl.lit(">0.999"))
        .otherwise("0." + thousandths.str.slice(1))
    )
    return pl.select(text=text).to_series()


def format_intervals(estimate: Any, low: Any, high: Any, *, error: Any) -> pl.Series:
    """Such as "0.6 (-0.300 to 1.50)", or the estimate alone where it has no interval."""
    bounds = " (" + format_numbers(low, error) + " to " + format_numbers(high, error) + ")"
    return format_numbers(estimate, error) + bounds.fill_null("")


def format_number(value: float | None, error: float | None = None) -> str:
    return format_numbers([value], error)[0] or MISSING


def format_count(value: float | None) -> str:
    return format_counts(pl.Series([value]))[0] or MISSING


def format_proportion(value: float | None) -> str:
    return format_proportions([value])[0] or MISSING


def format_statistic(name: str, value: float | None) -> str:
    """A proportion in running text: "p = 0.124", or "p < 0.001"."""
    text = format_proportion(value)
    return f"{name} {text[0]} {text[1:]}" if text[0] in "<>" else f"{name} = {text}"


def format_quantity(quantity: int, noun: str) -> str:
    return f"1 {noun}" if quantity == 1 else f"{format_count(quantity)} {noun}s"


def format_percent(level: float) -> str:
    """A confidence level, with all its digits."""
    return f"{level * 100:.10g}%"
