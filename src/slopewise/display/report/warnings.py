"""The report's warnings about the estimates and their standard errors."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import bdtrc, ndtri

from slopewise.display import descriptions, marginal_effects
from slopewise.display.descriptions import NO_GROUPS, Warnings
from slopewise.display.interpretation import describe_dependence
from slopewise.errors import Message, Option, SlopewiseError
from slopewise.estimation.estimates import Estimates
from slopewise.model.numerals import format_count, format_number, format_quantity
from slopewise.model.options import Column

# Spells the options in a message for Python or for the command line.
type HintFormatter = Callable[[Message], str]

_MIN_ROWS, _TEST_SIZE = 8, 0.02
# A weaker autocorrelation changes a standard error by less than a tenth.
_MIN_AUTOCORRELATION = 0.1
_MAX_DROPPED_FRACTION, _MIN_CLUSTERS = 0.05, 10
_TIME_NAME = re.compile(
    r"(?i)(.*[_ .])?(timestamp|datetime|date|time|t|period|day|week|month|quarter|year|yr)"
)


class SerialCorrelationCheck(NamedTuple):
    # Whether the check was made, and in which order of the rows.
    description: str
    warnings: Warnings


def build_cluster_warnings(fit: Estimates) -> Warnings:
    rows = fit.result["df"].is_between(1, _MIN_CLUSTERS - 2).arg_true().to_numpy()
    text = (
        f"The standard errors of {format_quantity(len(rows), 'group')} are based on fewer than "
        f"{_MIN_CLUSTERS} clusters, so the confidence intervals may be unreliable."
    )
    return {text: rows} if fit.model.cluster and len(rows) else {}


def build_estimate_warnings(fit: Estimates, format_hint: HintFormatter) -> Warnings:
    warnings = descriptions.build_fit_warnings(
        fit, format_filter_hint=lambda y: descriptions.format_where_hint(y, format_hint)
    )
    used, dropped = fit.result.select("n", "n_dropped").sum().row(0)
    if dropped > _MAX_DROPPED_FRACTION * (used + dropped):
        warnings[
            f"{format_count(dropped)} of {format_count(used + dropped)} rows were dropped for a "
            "missing or unusable value."
        ] = np.flatnonzero(fit.result["n_dropped"])
    if controls := marginal_effects.find_dependent_controls(fit):
        x = descriptions.get_variable_name(fit.design, "x", fitted=True)
        meaning = (
            "the slope at 0" if marginal_effects.is_slope_at_zero(controls) else "its coefficient"
        )
        warnings[
            f"Each slope of {x} in this report's tables and charts is {meaning}, not the average "
            f"slope over the rows, since {describe_dependence(fit.design, controls, x)}."
        ] = NO_GROUPS
    return warnings


def _find_time_columns(fit: Estimates) -> list[tuple[str, Column]]:
    """The columns that may order the rows in time. The rows' own order never counts."""
    design, model, result = fit.design, fit.model, fit.result
    if model.order_by is not None:
        return [(design.column_infos["time"].name, model.order_by)]
    assert fit.source is not None
    names = fit.source.read(lambda rows: rows.columns, None)
    excluded = (design.y_name, design.x_name, *design.key_names)
    columns: list[tuple[str, Column]] = [
        (n, n) for n in names if _TIME_NAME.fullmatch(n) and n not in excluded
    ]
    if design.x_name is not None and model.wide_role != "x":
        # The standard deviation of 1, 2, … n is the square root of n(n + 1) / 12.
        step = pl.col("x_sd") / (pl.col("n") * (pl.col("n") + 1.0) / 12).sqrt()
        is_counter = result.select(step.median().is_between(0.999, 1.001)).item()
        if is_counter or design.scales["x"].temporal or _TIME_NAME.fullmatch(design.x_name):
            columns.insert(0, (design.x_name, model.x))
    return columns


def check_serial_correlation(fit: Estimates, format_hint: HintFormatter) -> SerialCorrelationCheck:
    """Test the residuals' lag-1 correlation, in the first time order that has no ties."""
    if fit.model.cluster or fit.model.serial:
        return SerialCorrelationCheck(
            f"not checked; standard errors are {descriptions.describe_vcov(fit)}", {}
        )
    n = fit.groups["n"].to_numpy()
    is_testable = (n >= _MIN_ROWS) & fit.result[f"{fit.terms[-1]}_se"].is_not_null().to_numpy()
    if fit.source is None or not is_testable.any():
        reason = "the fit has no rows" if fit.source is None else "the groups are too small"
        return SerialCorrelationCheck(f"not checked: {reason}", {})
    for name, column in _find_time_columns(fit):
        # A column chosen by its name may hold text or nulls, which cannot order the rows.
        with suppress(SlopewiseError):
            design = replace(fit.design, model=replace(fit.model, order_by=column))
            durbin_watson = replace(fit, design=design).diagnostics["durbin_watson"].to_numpy()
            r = np.where(is_testable, 1 - durbin_watson / 2, np.nan)
            if not np.isnan(r).all():
                warnings = _warn_of_autocorrelation(fit, r, name, format_hint)
                return SerialCorrelationCheck(f"checked in the order of {name}", warnings)
    hint = t"not checked: no time column was found; give {Option('order_by')} if there is one"
    return SerialCorrelationCheck(format_hint(hint), {})


def _warn_of_autocorrelation(
    fit: Estimates, r: np.ndarray, time: str, format_hint: HintFormatter
) -> Warnings:
    """A warning if more groups exceed the critical value than chance explains."""
    critical = ndtri(1 - _TEST_SIZE) / np.sqrt(fit.groups["n"].to_numpy().clip(1))
    rows = np.flatnonzero(r > np.maximum(critical, _MIN_AUTOCORRELATION))
    if bdtrc(len(rows) - 1, np.count_nonzero(~np.isnan(r)), _TEST_SIZE) > 1.01 * _TEST_SIZE:
        return {}
    groups = f" in {format_count(len(rows))} of {format_count(len(r))} groups" * (len(r) > 1)
    text = format_hint(
        t"In the order of {time}, the residuals are autocorrelated{groups} (about "
        t"{format_number(float(np.median(r[rows])))} at lag 1). The "
        t"{descriptions.describe_vcov(fit)} standard errors assume no serial correlation, so the "
        t"confidence intervals are probably too narrow, and the p-values too small. Fit again with "
        t"{Option('se', 'ar1')} and {Option('order_by', time)}."
    )
    return {text: rows}
