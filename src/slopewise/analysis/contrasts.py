"""Tests of a contrast's differences against any value, and its lifts."""

import numpy as np
import polars as pl

from slopewise.errors import SlopewiseError
from slopewise.estimation.differences import Differences
from slopewise.formulas.contrast import (
    compute_fieller_interval,
    compute_ratio_score,
    compute_welch_df,
)
from slopewise.formulas.linalg import Symmetric
from slopewise.formulas.ops import Lookup, divide
from slopewise.numeric.arrays import Array, evaluate, ops, to_array, to_arrays
from slopewise.numeric.hypotheses import Adjustment, Alternative, compute_t_tests

# With fewer events than this in a category, Fieller's interval is too short.
_MIN_EVENTS = 20
# The bounds on the log of a ratio of proportions, and the halvings that find it to 11 digits.
_MAX_LOG_RATIO, _BISECTION_STEPS = 50.0, 44


def compute_difference_tests(
    contrast: Differences, value: float, alternative: Alternative, adjust: Adjustment | None
) -> pl.DataFrame:
    estimate, se, df = to_arrays(contrast.result, ("difference", "se", "df")).values()
    return contrast.label_rows(compute_t_tests(estimate, se, df, value, alternative, adjust))


@np.errstate(all="ignore")
def compute_lifts(contrast: Differences) -> pl.DataFrame:
    design, model = contrast.design, contrast.design.model
    if design.scales["y"].dtype in (pl.Date, pl.Datetime):
        raise SlopewiseError(
            f"a lift is a share of a mean, and {design.y_name!r} is a date, whose 0 is arbitrary; "
            "compare the time since a start instead"
        )
    if not model.robust and not model.log_y:
        # A treatment that changes a mean tends to change its variance too.
        return compute_lifts(contrast.with_robust_vcov)
    difference, se, mean = to_arrays(
        contrast.result, ("difference", "se", "reference_mean")
    ).values()
    lift = np.where(mean != 0.0, difference / mean, np.nan)
    if model.log_y:
        critical_value = ops.t_crit(model.level, contrast.statistics["df"])
        if model.robust:
            critical_value = _compute_critical_value(contrast, 1.0)
        margin = critical_value * se
        logs = dict(lift=difference, low=difference - margin, high=difference + margin)
        return contrast.label_rows({name: np.expm1(values) for name, values in logs.items()})
    variance, covariance = (
        contrast.lift_inputs[name] / mean / mean for name in ("variance", "covariance")
    )
    relative_vcov = Symmetric[Array]([[variance, covariance], [(se / mean) ** 2]])
    critical_value = _compute_critical_value(contrast, 1.0 + np.nan_to_num(lift))
    low, high = compute_fieller_interval(ops, lift, relative_vcov, critical_value)
    if _is_binary(contrast.cells):
        low, high = _apply_score_interval(contrast, low, high)
    else:
        # A category whose values are all 0 gives no estimate of its variance.
        is_zero = (to_array(contrast.pairs["treatment_syy"]) == 0) & (
            to_array(contrast.result["mean"]) == 0
        )
        low, high = (np.where(is_zero, np.nan, bound) for bound in (low, high))
    return contrast.label_rows(dict(lift=lift, low=low, high=high))


def _compute_critical_value(contrast: Differences, ratio: Array | float) -> Array:
    """Student's t on Welch's df for mean − ratio·reference mean, widened for the vcov's bias."""
    model, inputs = contrast.design.model, contrast.lift_inputs
    se, variance, df = contrast.statistics["se"], inputs["variance"], inputs["df"]
    treatment_variance = np.maximum(se * se + variance + 2.0 * inputs["covariance"], 0.0)
    share = divide(ops, treatment_variance, treatment_variance + ratio * ratio * variance)
    dfs = [np.maximum(inputs[f"{role}_units"] - 1.0, 1.0) for role in ("treatment", "reference")]
    welch_df = np.minimum(np.floor(compute_welch_df(share, *dfs) + 1e-6), df)
    # Each category's variance needs n / (n − 1), less any correction that the vcov already has.
    n, category_count = to_arrays(contrast.pairs, ["n", "category_count"]).values()
    corrections = dict(
        hc0=(n - category_count) / contrast.statistics["df_residual"],
        hc1=(n - category_count) / n,
        cr1=df / (df + 1),
    )
    factor = (1.0 + share / dfs[0] + (1.0 - share) / dfs[1]) * corrections.get(model.se, 0.0)
    return ops.t_crit(model.level, welch_df) * np.sqrt(np.maximum(factor, 1.0))


def _is_binary(cells: pl.DataFrame) -> bool:
    """Whether y is 0 or 1, so that every category's variance is mean·(1 − mean)."""
    mean, variance = pl.col("y_mean"), pl.col("syy") / pl.col("weight")
    is_bernoulli = (variance - mean * (1 - mean)).abs() <= 1e-9 * mean
    return cells.filter(pl.col("n") > 0).select(is_bernoulli.all()).item()


def _apply_score_interval(contrast: Differences, low: Array, high: Array) -> tuple[Array, Array]:
    """Miettinen and Nurminen's interval for a 0/1 outcome, in place of Fieller's.

    It ignores clusters and controls. With those or weights, it only extends Fieller's interval
    where a category has few events.
    """
    from scipy.special import ndtri

    model = contrast.design.model
    columns = to_arrays(contrast.result, ("mean", "n", "reference_mean", "reference_n"))
    if model.weights is not None and not model.cluster:
        columns["n"] = contrast.lift_inputs["treatment_units"]
        columns["reference_n"] = contrast.lift_inputs["reference_units"]
    z = float(ndtri((1 + model.level) / 2))

    def find_bounds(get: Lookup[Array]) -> dict[str, Array]:
        treatment, reference = ((get(f"{r}mean"), get(f"{r}n")) for r in ("", "reference_"))
        bounds = {}
        for name, target in (("low", z), ("high", -z)):
            log_ratio, step = 0.0 * (treatment[0] + reference[0]), _MAX_LOG_RATIO
            for _ in range(_BISECTION_STEPS):  # the score falls as the ratio rises
                score, step = (
                    compute_ratio_score(ops, np.exp(log_ratio), treatment, reference),
                    step / 2,
                )
                log_ratio += np.where(score > target, step, -step)
            bounds[name] = np.where(log_ratio > _MAX_LOG_RATIO - 1, np.inf, np.expm1(log_ratio))
        return bounds

    score_low, score_high = evaluate(find_bounds, columns).values()
    if not (model.partialled or model.cluster or model.weights is not None):
        return score_low, score_high
    mean, n, reference_mean, reference_n = columns.values()
    events = [size * np.minimum(p, 1 - p) for p, size in ((mean, n), (reference_mean, reference_n))]
    has_few = (np.minimum(*events) < _MIN_EVENTS) & ~np.isnan(contrast.statistics["se"])
    return (
        np.where(has_few, np.fmin(low, score_low), low),
        np.where(has_few, np.fmax(high, score_high), high),
    )
