"""Empirical Bayes: each segment of estimates has its own prior, which is estimated from it."""

from typing import NamedTuple

import numpy as np
import polars as pl

from slopewise.formulas.ops import Lookup
from slopewise.formulas.segments import Segments
from slopewise.numeric.arrays import Array, evaluate

_MAX_NEWTON_STEPS = 100
# The variances of the prior's components are a geometric grid with this ratio.
_GRID_RATIO = 3.0
_MAX_COMPONENTS = 16
# In standard errors of the prior's variance: the grid's start, and the intervals' allowance.
_GRID_START = 0.2
_VARIANCE_ALLOWANCE = 0.8
# Standard errors are never calibrated better than this, however many groups there are.
_MIN_RELATIVE_RESOLUTION = 0.01


class Posterior(NamedTuple):
    mean: Array
    variance: Array
    shrinkage: Array


class _Prior(NamedTuple):
    """A scale mixture of normals for each segment. The matrices are components by segments."""

    mean: Array
    mean_variance: Array
    variances: Array
    probabilities: Array


def moderate_variances(
    variances: Array, weights: Array, df: Array, segments: Segments
) -> tuple[Array, Array]:
    """Variances shrunk toward a common value over `weights`, and their df (Smyth 2004).

    Without this, a small group whose residuals are tiny by chance would keep an extreme slope.
    """
    from scipy.special import digamma, polygamma

    # The special functions are slow, so they are evaluated once for each integer df.
    integer_df = np.clip(df + 1e-6, 1, 100_000).astype(np.intp)
    occurs = np.bincount(integer_df) > 0
    half_df, index = np.flatnonzero(occurs) / 2, (np.cumsum(occurs) - 1)[integer_df]
    scaled, sizes, total_df = variances * weights, segments.sizes, segments.sum(df)
    logs = np.log(scaled) - (digamma(half_df) - np.log(half_df))[index]
    log_mean = segments.sum(logs) / sizes
    excess = segments.sum((logs - segments.repeat(log_mean)) ** 2) / (sizes - 1)
    excess -= segments.sum(polygamma(1, half_df)[index]) / sizes
    prior_half_df = _invert_trigamma(np.maximum(excess, 2 / total_df))
    prior = np.exp(log_mean + digamma(prior_half_df) - np.log(prior_half_df))
    prior_df = segments.repeat(2 * prior_half_df)
    moderated = (prior_df * segments.repeat(prior) + df * scaled) / (prior_df + df)
    # The mean of logs is calibrated only for normal errors. This preserves the scale for any.
    moderated *= segments.repeat(segments.sum(scaled / moderated) / sizes)
    # The common value has no more df than the other groups give it.
    return moderated / weights, df + 1 / (1 / prior_df + 1 / (segments.repeat(total_df) - df))


def _invert_trigamma(target: Array) -> Array:
    """Newton's method on 1 / trigamma, which is nearly linear."""
    from scipy.special import polygamma

    root = 0.5 + 1 / target
    for _ in range(_MAX_NEWTON_STEPS):
        value = polygamma(1, root)
        step = value * (1 - value / target) / polygamma(2, root)
        root += step
        if (np.abs(step) <= 1e-7 * root).all():
            break
    return root


def compute_posterior(
    estimates: Array,
    segments: Segments,
    *,
    variances: Array,
    df: Array,
    inflation: Array,
) -> Posterior:
    """Posterior moments under a scale mixture of normals (Stephens 2017) about a fitted mean.

    The likelihood is Student's t with `df`. Its `variances` must not be biased upward, or the true
    spread would be missed. `inflation` multiplies the sampling error's part in the result.
    """
    stratum = segments.repeat(np.arange(len(segments.sizes)))
    # In units of a typical standard error, so that no power of a variance overflows.
    unit = segments.repeat(np.exp(segments.sum(np.log(variances)) / segments.sizes))
    medians = pl.Series(estimates).to_frame().group_by(pl.Series("stratum", stratum)).median()
    deviations = (estimates - segments.repeat(medians.sort("stratum")[:, 1].to_numpy())) / unit**0.5
    variances = variances / unit
    # The standard error of the prior's variance, if that variance is 0.
    resolution = np.sqrt(2 / segments.sum(1 / variances**2) * segments.sizes / (segments.sizes - 1))
    resolution = np.maximum(resolution, _MIN_RELATIVE_RESOLUTION)
    prior = _fit_prior(deviations, variances, df, stratum, _GRID_START * resolution)
    allowance = prior.mean_variance + _VARIANCE_ALLOWANCE * resolution
    deviations -= segments.repeat(prior.mean)

    def compute_moments(get: Lookup[Array]) -> dict[str, Array]:
        index = get("stratum") if len(segments.sizes) > 1 else stratum[:1]
        squares, own, df = get("deviation") ** 2, get("variance"), get("df")
        total, mean, mean_square = np.zeros((3, len(own)))
        # The widest component has the heaviest tail, so no ratio to its density overflows.
        offset = np.log1p(squares / (df * (prior.variances[-1, index] + own)))
        for component_variance, probability in zip(prior.variances, prior.probabilities):
            precision = 1 / (component_variance[index] + own)
            weight = probability[index] * _compute_likelihood(squares, precision, df, offset)
            total += weight
            weight *= (factor := precision * own)
            mean += weight
            mean_square += weight * factor
        mean, mean_square = mean / total, mean_square / total
        # An estimate far out in the tail is evidence that its variance was underestimated.
        scale = (df * own + mean * squares) / (df + 1)
        variance = scale * ((1 - 2 * mean + mean_square) * get("inflation") + mean - mean_square)
        variance += mean_square * allowance[index] + np.maximum(mean_square - mean**2, 0) * squares
        return dict(shrinkage=mean, variance=variance)

    columns = dict(deviation=deviations, variance=variances, df=df, inflation=inflation)
    shrinkage, variance = evaluate(compute_moments, columns | dict(stratum=stratum)).values()
    return Posterior(estimates - shrinkage * deviations * unit**0.5, variance * unit, shrinkage)


def _compute_likelihood(squares: Array, precisions: Array, df: Array, offset: Array) -> Array:
    """The t density, up to a factor that depends only on `df` and `offset`."""
    return np.sqrt(precisions) * np.exp(
        (offset - np.log1p(precisions * squares / df)) * (df + 1) / 2
    )


def _fit_prior(
    deviations: Array,
    variances: Array,
    df: Array,
    stratum: Array,
    min_variance: Array,
) -> _Prior:
    """Expectation-maximization on narrow bins of the estimates, so that its cost is bounded."""
    codes = stratum
    for values in (
        10 * np.arcsinh(deviations / np.sqrt(variances)),
        2 * np.log(variances),
        10 / df,
    ):
        # The offset keeps common values, such as 0 and the integers, away from the bins' edges.
        bins = np.floor(values + 0.49).astype(np.intp)
        codes = codes * (np.ptp(bins) + 1) + (bins - bins.min())
    if codes.max() > 4 * len(codes):
        codes = np.unique(codes, return_inverse=True)[1]
    occupied = np.flatnonzero(counts := np.bincount(codes))
    counts = counts[occupied]
    stratum, deviations, variances, df = (
        np.bincount(codes, values)[occupied] / counts
        for values in (stratum, deviations, variances, df)
    )
    stratum = np.rint(stratum).astype(np.intp)
    starts = np.searchsorted(stratum, np.arange(len(min_variance)))

    def sum_bins(values: Array) -> Array:
        return np.add.reduceat(values, starts, axis=-1)

    max_variance = np.maximum.reduceat(np.maximum(deviations**2 - variances, 1), starts)
    log_range = np.log(np.maximum(max_variance / min_variance, _GRID_RATIO))
    step = np.maximum(np.log(_GRID_RATIO), log_range / (_MAX_COMPONENTS - 1))
    last = np.ceil(log_range / step - 1e-9)
    components = np.arange(last.max() + 1)[:, None]
    grid = min_variance * np.exp(np.minimum(components, last) * step)
    # One pseudo-observation in all keeps every component possible when the groups are few.
    probabilities = pseudo_counts = (components <= last) / (last + 1)
    precisions, sizes = 1 / (grid[:, stratum] + variances), sum_bins(counts)
    iteration_counts, mean = np.minimum(np.sqrt(sizes) + 2, 100), np.zeros(len(starts))
    for _ in range(3):
        squares = (deviations - mean[stratum]) ** 2
        offset = np.log1p(precisions[-1] * squares / df)
        likelihood = _compute_likelihood(squares, precisions, df, offset)
        for iteration in range(int(iteration_counts.max())):
            weights = probabilities[:, stratum] * likelihood
            weights *= counts / weights.sum(axis=0)
            updated = (sum_bins(weights) + pseudo_counts) / (sizes + 1)
            probabilities = np.where(iteration + 1 <= iteration_counts, updated, probabilities)
        weights = probabilities[:, stratum] * likelihood
        precision = (weights / (df / precisions + squares)).sum(axis=0) / weights.sum(axis=0)
        precision *= counts * (df + 1)
        mean = sum_bins(precision * deviations) / sum_bins(precision)
    return _Prior(mean, 1 / sum_bins(precision), grid, probabilities)
