"""Simpson's reversal: the pooled slope and the slope within the groups have opposite signs."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from slopewise.analysis.group_estimates import GroupEstimates, select_term
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.fixed_effects import solve_groups
from slopewise.formulas.inference import Inference
from slopewise.formulas.moments import build_pseudo_observations
from slopewise.formulas.ols import Solution
from slopewise.formulas.residuals import Projection, fit_row
from slopewise.formulas.segments import Segments
from slopewise.model.options import Model
from slopewise.numeric.arrays import Array, ops, to_array
from slopewise.numeric.merging import merge_means, merge_moments, read_moments
from slopewise.numeric.segments import find_segment_starts, sort_by_keys
from slopewise.numeric.student import t_crit

# From this many groups on, their spread is more reliable than their own standard errors.
_MIN_GROUPS_FOR_JACKKNIFE = 8 - 1e-9


class CommonSlopes(NamedTuple):
    """One slope for all groups: `pooled` ignores them, `within` gives each its own intercept."""

    pooled: float
    within: float
    # They have opposite signs, and each differs significantly from 0.
    reversal: bool


def compute_common_slopes(fit: Estimates) -> CommonSlopes | None:
    """Of all groups that have a slope; None if there are fewer than 2."""
    if not fit.model.has_slope:
        return None
    slopes = select_term(fit, "slope")
    indexes = np.flatnonzero(~np.isnan(slopes.estimate))
    return combine_slopes(fit, slopes, indexes) if len(indexes) > 1 else None


def combine_slopes(
    fit: Estimates, slopes: GroupEstimates, indexes: Array, *, are_independent: bool = False
) -> CommonSlopes:
    """Of the groups at `indexes`. `are_independent` states that they share no cluster or time."""
    model, slope, sxx = fit.model, slopes.estimate, slopes.weight
    if len(indexes) < len(slope):
        slope, sxx, fit = slope[indexes], sxx[indexes], fit.select_groups(indexes)
    within = _round_to_zero(sxx @ slope, sxx @ np.abs(slope)) / float(sxx.sum())
    merged = merge_moments(fit.cells, [], fit.design.spec.resolutions)
    with np.errstate(all="ignore"):
        design = replace(fit.design, model=replace(model, absorb=()))
        solution = solve_groups(design, lambda name: to_array(merged[name], 0.0))
        scale = np.sqrt(solution.total_sum_of_squares / solution.sxx).item()
    pooled = _round_to_zero(solution.coef[-1].item(), scale)
    if np.sign(pooled) * np.sign(within) >= 0:
        return CommonSlopes(pooled, within, False)

    variance, df = fit.evaluate(partial(_bound_error_variance, model)).values()
    is_dependent = bool(model.cluster or model.serial) and not are_independent
    margin = partial(_compute_margin, df=df, level=model.level, is_dependent=is_dependent)
    pooled_variance = np.maximum(variance, solution.rss / np.maximum(solution.df_residual, 1))
    reversal = abs(within) > margin(sxx, sxx * slope, variance)
    reversal = reversal and abs(pooled) > margin(*_sum_pooled(fit, solution), pooled_variance)
    return CommonSlopes(pooled, within, bool(reversal))


def _round_to_zero(value: float, scale: float) -> float:
    """0 for a value that is only the rounding error of terms of size `scale`."""
    return float(value) if abs(value) > 1e-13 * scale else 0.0


def _sum_pooled(fit: Estimates, pooled: Solution[Array]) -> tuple[Array, Array]:
    """Each group's contributions to the pooled regression's Sxx and Sxy."""
    model, cells = fit.model, sort_by_keys(fit.cells, fit.model.keys)
    moments, all_cells = (
        read_moments(cells, model.variables),
        Segments(np.zeros(1, int), len(cells)),
    )
    deviations = [
        merge_means(moments, index, all_cells).deviations if model.intercept else mean
        for index, mean in enumerate(moments.mean)
    ]
    observations = build_pseudo_observations(moments.ldl)
    projection, (sxx, sxy) = Projection.from_solution(ops, pooled), np.zeros((2, len(cells)))
    for weight, values in [
        (moments.counts.weight, deviations),
        *((o.weight, o.values) for o in observations),
    ]:
        row = fit_row(ops, projection, values, weight)
        sxx += np.nan_to_num(weight * row.net_x * row.net_x)
        sxy += np.nan_to_num(weight * row.net_x * row.net_y)
    groups = Segments(find_segment_starts(cells, model.keys), len(cells))
    return groups.sum(sxx), groups.sum(sxy)


def _bound_error_variance(model: Model, inference: Inference[Array]) -> dict[str, Array]:
    """The largest variance of one error that a group's fit suggests, and its df."""
    solution, slope = inference.solution, inference.estimate_term(-1)
    variance = np.maximum(solution.rss, 0.0) / np.maximum(solution.df_residual, 1)
    robust = slope.se**2 * solution.sxx
    if model.se in ("hc0", "hc1", "hc2") and not model.cluster:
        # These understate a small group's variance, so they are scaled to about HC3.
        robust = robust * (1 + 4 / solution.df_residual) ** 2
    variance = np.fmax(variance, robust)
    if not model.absorb:
        variance = np.fmax(variance, inference.vcov.matrix[0, 0] * solution.counts.weight)
    # Two rows leave no residual. If the true slope is 0, their own slope is all error.
    variance = np.where(solution.df_residual > 0, variance, slope.value**2 * solution.sxx)
    return dict(variance=variance, df=np.maximum(np.nan_to_num(inference.df), 1))


def _compute_margin(
    sxx: Array, sxy: Array, error_variance: Array, *, df: Array, level: float, is_dependent: bool
) -> float:
    """The half-width of the confidence interval of sum(sxy) / sum(sxx)."""
    total, margin = sxx.sum(), 0.0
    share = sxx / total
    variances = share * error_variance / total
    if is_dependent:
        # Only the rows could tell whether groups share their errors, so assume that all do.
        margin = np.sum(t_crit(level, df) * np.sqrt(variances))
    elif (variance := variances.sum()) > 0:
        margin = t_crit(level, 1 / np.sum((variances / variance) ** 2 / df)) * np.sqrt(variance)
    if (effective_count := 1 / (share @ share)) >= _MIN_GROUPS_FOR_JACKKNIFE:
        dfbeta = (sxy - share * sxy.sum()) / (total - sxx)
        margin = max(margin, t_crit(level, effective_count - 1) * np.sqrt(dfbeta @ dfbeta))
    return float(margin)
