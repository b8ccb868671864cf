"""Each slope or difference as a sentence. The sentences claim association, never causation."""

import math

import numpy as np
import polars as pl

from slopewise.display import descriptions, marginal_effects
from slopewise.display.descriptions import get_variable_name
from slopewise.display.labels import join_keys
from slopewise.display.marginal_effects import DependentControl
from slopewise.display.result_frames import get_differences, get_keys, get_term_statistics
from slopewise.estimation.design import Design
from slopewise.estimation.differences import Differences
from slopewise.estimation.estimates import Estimates
from slopewise.model.numerals import format_count, format_numbers, format_percent

_MAX_PRINTED = 20
_ESTIMATE_AND_BOUNDS = ("estimate", "low", "high")
type Text = str | pl.Expr | pl.Series


class Sentences(list[str]):
    """A sentence for each row of the table. It prints as lines of text."""

    def __repr__(self) -> str:
        omitted = len(self) - _MAX_PRINTED
        return "\n".join(
            self[:_MAX_PRINTED] + [f"… and {format_count(omitted)} more"] * (omitted > 0)
        )


def _concat_text(*parts: Text) -> pl.Expr:
    return pl.concat_str([part if isinstance(part, pl.Expr) else pl.lit(part) for part in parts])


def _describe_step(fit: Estimates) -> Text:
    """The change in x that the sentence refers to."""
    model, x, scale = fit.model, get_variable_name(fit.design, "x"), fit.design.scales["x"]
    if model.log_x:
        return f"a 1% higher {x}"
    # Without an intercept, the coefficient of a dummy is not a difference between its two values.
    if scale.temporal or not model.intercept:
        return f"each additional {model.per if scale.temporal else 'unit'} of {x}"
    if scale.dtype == pl.Boolean:
        return f"{x} being true rather than false"
    # A dummy has variance p(1 − p). If that holds by coincidence, the sentence is still true.
    p = pl.col("x_mean")
    is_dummy = (pl.col("x_sd") ** 2 * (1 - 1 / pl.col("n")) / (p * (1 - p)) - 1).abs() < 1e-9
    return (
        pl.when(fit.result.select(is_dummy).to_series())
        .then(pl.lit(f"{x} being 1 rather than 0"))
        .otherwise(pl.lit(f"each additional unit of {x}"))
    )


def _describe_weights(design: Design) -> str:
    return "" if design.model.weights is None else f", weighted by {get_variable_name(design, 'w')}"


def _describe_association(design: Design, step: Text, statistics: pl.DataFrame) -> pl.Expr:
    """The change in y that accompanies the step, with its confidence interval."""
    model, y = design.model, get_variable_name(design, "y")
    unit = "%" if model.log_y else f" {model.per}s" if design.scales["y"].temporal else ""
    changes = statistics.select(_ESTIMATE_AND_BOUNDS).to_numpy().T
    with np.errstate(all="ignore"):
        changes = changes * (math.log(1.01) if model.log_x else 1.0)
        changes = 100 * np.expm1(changes) if model.log_y else changes
        se = (changes[2] - changes[1]) / 4
    direction = pl.Series([f"{unit} higher", f"{unit} lower"])
    change, low, high = (
        _concat_text(format_numbers(abs(v), se), direction.gather((v < 0).astype(np.uint32)))
        for v in changes
    )
    coefficient = format_numbers(statistics["estimate"], statistics["se"]) if model.log_y else ""
    effect = pl.coalesce(
        pl.when(pl.col("estimate") == 0).then(
            pl.lit(f"no difference in {'the geometric mean of ' * model.log_y}{y}")
        ),
        _concat_text(
            f"{y} that is ", change, " in geometric mean" if model.log_y else " on average"
        ),
        # The percentage is null where it overflows.
        _concat_text(f"log({y}) that is higher by ", coefficient),
    )
    includes_zero = pl.when((pl.col("low") <= 0) & (pl.col("high") >= 0))
    return _concat_text(
        step,
        descriptions.describe_adjustment(design) + "," * model.partialled,
        " is associated with ",
        effect,
        _describe_weights(design) + ("" if model.intercept else ", in a model with no intercept"),
        _describe_interval(design, low, high),
        _concat_text(" The elasticity is ", coefficient, ".") if model.log == "both" else "",
        includes_zero.then(pl.lit(" The data is also consistent with no association.")).fill_null(
            ""
        ),
    )


def _describe_estimate(design: Design, subject: Text, values: pl.DataFrame) -> pl.Expr:
    """A sentence that gives the estimate itself, with its confidence interval."""
    se = (values["high"] - values["low"]) / 4
    estimate, low, high = (format_numbers(values[name], se) for name in _ESTIMATE_AND_BOUNDS)
    weights = _describe_weights(design)
    return _concat_text(subject, " is ", estimate, weights, _describe_interval(design, low, high))


def describe_dependence(design: Design, controls: list[DependentControl], regressor: str) -> str:
    names = descriptions.join_names([design.control_names[index] for index, _ in controls])
    return f"{names} cannot stay fixed while {regressor} changes"


def _describe_nonlinear_slope(
    fit: Estimates, statistics: pl.DataFrame, controls: list[DependentControl]
) -> pl.Expr:
    y, x = (get_variable_name(fit.design, role, fitted=True) for role in "yx")
    subject, caveat = f"the coefficient of {x}", f"That is not the slope of {y} on {x}"
    if marginal_effects.is_slope_at_zero(controls):
        subject, caveat = f"the slope of {y} at {x} = 0", f"The slope varies with {x}"
    subject += descriptions.describe_adjustment(fit.design) + ","
    average = format_numbers(
        marginal_effects.compute_average_slopes(fit, controls), statistics["se"]
    )
    return _concat_text(
        _describe_estimate(fit.design, subject, statistics),
        f" {caveat}, since {describe_dependence(fit.design, controls, x)}.",
        _concat_text(" The average slope over the rows is ", average, ".").fill_null(""),
    )


def _describe_status(design: Design) -> pl.Expr:
    reasons = descriptions.get_status_reasons(design)
    return pl.col("status").replace_strict(reasons, return_dtype=pl.String)


def _describe_interval(design: Design, low: Text, high: Text) -> pl.Expr:
    level = format_percent(design.model.level)
    missing = _concat_text(" (no confidence interval: ", _describe_status(design), ").")
    return pl.coalesce(
        _concat_text(f" ({level} confidence interval: ", low, " to ", high, ")."),
        pl.when(pl.col("status") != "ok").then(missing).otherwise(pl.lit(".")),
    )


def _build_sentences(
    design: Design,
    keys: pl.DataFrame,
    statistics: pl.DataFrame,
    description: pl.Expr,
    *,
    missing: Text = "no estimate",
) -> Sentences:
    opening = _concat_text("For ", join_keys(keys, keys.columns)) if keys.width else "Overall"
    fallback = _concat_text(missing, ": ", _describe_status(design), ".")
    body = pl.when(pl.col("estimate").is_not_null()).then(description).otherwise(fallback)
    if role := design.model.wide_role:
        name = pl.lit(keys.to_series().cast(pl.String))
        body = body.str.split(get_variable_name(design, role)).list.join(name)
    return Sentences(statistics.select(_concat_text(opening, ", ", body)).to_series().to_list())


def interpret_fit(fit: Estimates) -> Sentences:
    design, statistics = fit.design, get_term_statistics(fit, fit.terms[-1])
    if not fit.model.has_slope:
        subject = f"the {'geometric ' * fit.model.log_y}mean of {get_variable_name(design, 'y')}"
        values = pl.col(_ESTIMATE_AND_BOUNDS)
        means = statistics.select(values.exp() if fit.model.log_y else values)
        description = _describe_estimate(design, subject, means)
    elif controls := marginal_effects.find_dependent_controls(fit):
        description = _describe_nonlinear_slope(fit, statistics, controls)
    else:
        description = _describe_association(design, _describe_step(fit), statistics)
    return _build_sentences(design, get_keys(fit), statistics, description)


def interpret_contrast(contrast: Differences) -> Sentences:
    design, ((*keys, category), statistics) = contrast.design, get_differences(contrast)
    statistics, label = (
        statistics.rename({"difference": "estimate"}),
        join_keys(category.to_frame()),
    )
    reference = descriptions.format_reference(contrast)
    step = _concat_text(f"{category.name} being ", label, f" rather than {reference}")
    description = _describe_association(design, step, statistics)
    if controls := marginal_effects.find_derived_controls(design, design.model.by[-1]):
        subject = _concat_text(
            "the coefficient of ", step, descriptions.describe_adjustment(design), ","
        )
        description = _describe_estimate(design, subject, statistics) + (
            " That is not the average difference, since "
            f"{describe_dependence(design, controls, category.name)}."
        )
    missing = pl.when(category.is_not_null()).then(_concat_text("no estimate for ", label))
    return _build_sentences(
        design,
        pl.DataFrame(keys),
        statistics,
        description,
        missing=missing.fill_null("no estimate"),
    )
