"""The covariance of least-squares coefficients when the errors are AR(1) plus white noise.

The discrete cosine transform (DCT) diagonalizes the covariance of such a process with reflecting
boundaries. The restricted likelihood and the sandwich covariance are then sums over frequencies,
so matrix products evaluate them for many groups on a whole grid of parameters.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slopewise.formulas.linalg import Symmetric
from slopewise.numeric.arrays import Array, run_in_threads

# Frequencies ω are binned on log tan(ω / 2), where the log spectrum has a slope of at most 2.
_BINS_PER_UNIT, _LAST_BIN = 8, 32
# A bin counts as this many observations at most. Otherwise the many high frequencies of a long
# series would decide the fit at the low ones, and the likelihood would be sharper than the grid.
_MAX_COUNT_PER_BIN = 16
# The spectrum is unbounded at ω = 0 as ρ tends to 1, so the mean is given this frequency index.
_MEAN_FREQUENCY_INDEX = 0.3
_PRIOR_WITHOUT_NOISE = 2 / 3
MIN_DF = 2
# The squared critical value of t grows as exp(1.2 v), where v is the posterior variance of the
# log variance, until v gives MIN_DF.
_WIDENING_RATE, _MAX_WIDENING_VARIANCE = 1.2, 4 / 3
_MIN_LENGTH_TO_SPLIT = 1000
_VALUES_PER_BATCH = 2**17


@dataclass(frozen=True)
class GroupedSeries:
    """The rows of all groups, sorted by group and time.

    Attributes:
        columns: The orthonormal regressors, then the residual. The first regressor is the
            constant. One that is aliased or absent is 0.
        weights: The regression weight of each row, or None.
        group_starts: The index of each group's first row.
        segment_starts: The same for each run of rows with a mean of its own, groups included.
        has_intercept: False through the origin, where the residuals' mean is informative.
    """

    columns: list[Array]
    weights: Array | None
    group_starts: Array
    segment_starts: Array
    has_intercept: bool


class Ar1Estimate(NamedTuple):
    """The estimates, with one array element for each group.

    Attributes:
        meat: The covariance of the orthonormal regressors' coefficients, times the residual df.
        log_variance_variance: The posterior variance of the main term's log variance.
        contrast_count: The number of error contrasts in the restricted likelihood.
        variance_inflation: The variance of one error, over the mean squared residual.
    """

    meat: Symmetric[Array]
    log_variance_variance: Array
    contrast_count: Array
    variance_inflation: Array


class _Grid(NamedTuple):
    """Candidate error processes. The spectra have shape (bins, candidates)."""

    bins: Array
    log_prior: Array
    spectrum: Array
    log_spectrum: Array


class _FrequencySums(NamedTuple):
    """Sums of shape (groups, bins). Products are upper triangles, as lists of stacked rows."""

    counts: Array
    likelihood_products: list[Array]
    influence_products: list[Array]


def estimate_ar1(series: GroupedSeries, main_term: int) -> Ar1Estimate:
    """Estimate each group's covariance matrix, and the uncertainty of `main_term`'s variance."""
    term_count, row_count = len(series.columns) - 1, len(series.columns[0])
    lengths = np.diff(series.group_starts, append=row_count)
    columns = _equalize_variances(series, lengths)
    starts = _split_at_fast_lengths(series.segment_starts, row_count)
    segment_lengths = np.diff(starts, append=row_count)
    segment_groups = np.searchsorted(series.group_starts, starts, "right") - 1
    result = np.empty((term_count * (term_count + 1) // 2 + 3, len(lengths)))

    @np.errstate(all="ignore")
    def estimate_batch(grid: _Grid, segments: Array) -> None:
        groups, indexes = np.unique(segment_groups[segments], return_inverse=True)
        sums = _sum_by_frequency(
            columns, term_count, starts[segments], segment_lengths[segments], indexes, grid.bins
        )
        result[:, groups] = _average_over_grid(grid, sums, main_term, series.has_intercept)

    # The grid depends on the length alone, so that no group's result depends on other groups.
    grid_lengths = 2 ** np.ceil(np.log2(np.maximum(lengths, 32)))[segment_groups]
    jobs = []
    for grid_length in np.unique(grid_lengths):
        segments = np.flatnonzero(grid_lengths == grid_length)
        grid = _build_grid(grid_length, np.unique(segment_lengths[segments]))
        group_ranks = np.cumsum(np.diff(segment_groups[segments], prepend=-1) > 0) - 1
        batch_size = 2 ** np.ceil(np.log2(_VALUES_PER_BATCH / len(columns) / grid_length))
        batches = group_ranks // batch_size
        jobs += [
            (grid, batch) for batch in np.split(segments, np.flatnonzero(np.diff(batches)) + 1)
        ]
    run_in_threads(lambda job: estimate_batch(*job), jobs)
    entries = iter(result)
    return Ar1Estimate(Symmetric[Array].build(term_count, lambda i, j: next(entries)), *entries)


@np.errstate(all="ignore")
def _equalize_variances(series: GroupedSeries, lengths: Array) -> list[Array]:
    """Scale weighted rows to equal error variances, and append the influence functions.

    Weights may be precisions or say nothing of the variance. Each group takes the power of its
    weights, of 0, 1/2 and 1, under which its residuals have the highest AR(1) likelihood.
    """
    if series.weights is None:
        return series.columns
    starts, root = series.group_starts, np.sqrt(series.weights)
    scales, deviances = [np.ones_like(root), np.sqrt(root), root], []
    log_weight_sum = np.add.reduceat(np.log(series.weights), starts)
    for power, scale in zip((0, 0.5, 1), scales):
        residual = scale * series.columns[-1]
        lagged = np.roll(residual, 1)
        lagged[starts] = 0.0
        squares, products = (np.add.reduceat(residual * v, starts) for v in (residual, lagged))
        innovations = squares - products * (products / squares)
        deviances.append(lengths * np.log(innovations) - power * log_weight_sum)
    scale = series.weights ** np.repeat(np.argmin(deviances, axis=0) / 4, lengths)
    scaled = [column * scale for column in series.columns]
    # The likelihood omits the mean, so this shift only makes an unscaled constant exactly 0.
    scaled[0] -= np.repeat(scaled[0][starts], lengths)
    return scaled + [column * (series.weights / scale) for column in series.columns[:-1]]


def _split_at_fast_lengths(starts: Array, row_count: int) -> Array:
    """Cut about 1% off each long segment whose length has a prime factor that slows the DCT."""
    lengths = np.diff(starts, append=row_count)
    long_segments = np.c_[starts, lengths][lengths > _MIN_LENGTH_TO_SPLIT].tolist()
    from scipy.fft import prev_fast_len  # SciPy loads slowly

    cuts = [start + prev_fast_len(length) for start, length in long_segments]
    boundaries = np.sort(np.concat([starts, np.array(cuts, np.intp)]))
    return boundaries[np.diff(boundaries, append=row_count) > 0]


@lru_cache(maxsize=4096)
def _count_frequencies(length: int) -> tuple[Array, Array]:
    """The bins that the DCT of `length` rows falls in, and the number of coefficients in each.

    A bin's code is twice its number, plus 1 for the mean, which so has a bin of its own.
    """
    step = np.pi / 2 / length
    numbers = np.arange(round(_BINS_PER_UNIT * np.log(_MEAN_FREQUENCY_INDEX * step)), _LAST_BIN + 1)
    edges = np.ceil(np.arctan(np.exp((numbers[:-1] + 0.5) / _BINS_PER_UNIT)) / step)
    counts = np.diff(np.concat([[0], edges, [length]])).astype(np.intp)
    return (2 * numbers + (numbers == numbers[0]))[counts > 0], counts[counts > 0]


def _build_grid(grid_length: float, segment_lengths: Array) -> _Grid:
    """Build a grid that is about as fine as the likelihood of `grid_length` rows.

    AR(1) plus white noise is ARMA(1, 1) with a moving-average root θ between 0 and ρ. The grid is
    uniform in log((1 + ρ) / (1 − ρ)), from ρ = −0.94 to a value that the rows cannot tell from 1,
    and likewise in θ. The prior of ρ is the arcsine distribution.
    """
    bins = np.unique(np.concat([_count_frequencies(length)[0] for length in segment_lengths]))
    logit_rho = np.arange(np.log(8 * grid_length), -3.5, -max(4 / grid_length**0.5, 0.25))[:, None]
    noise_count = int(np.clip(grid_length**0.5 / 4, 3, 20))
    logit_theta = logit_rho * np.arange(noise_count) / noise_count
    noise_prior = np.full(noise_count, (1 - _PRIOR_WITHOUT_NOISE) / (noise_count - 1))
    noise_prior[0] = _PRIOR_WITHOUT_NOISE
    tan_squared = np.exp(2 * (bins // 2) / _BINS_PER_UNIT)[:, None, None]
    spectrum = (tan_squared + np.exp(-2 * logit_theta)) / (tan_squared + np.exp(-2 * logit_rho))
    spectrum = spectrum.reshape(len(bins), -1)
    log_prior = np.log(noise_prior / np.cosh(logit_rho / 2)).ravel()
    return _Grid(bins, log_prior, spectrum, np.log(spectrum))


def _sum_by_frequency(
    columns: list[Array],
    term_count: int,
    starts: Array,
    lengths: Array,
    groups: Array,
    bins: Array,
) -> _FrequencySums:
    """Transform the segments at `starts`, and sum products over each group and frequency bin."""
    is_weighted = len(columns) > term_count + 1
    # Without weights the first column is constant, and only its mean is not 0.
    first, shape = 0 if is_weighted else 1, (groups[-1] + 1, len(bins))
    transformed = np.zeros((len(columns), lengths.sum()))
    index, offset = np.empty(lengths.sum(), np.intp), 0
    from scipy.fft import dct

    for length in np.unique(lengths).tolist():
        selected = np.flatnonzero(lengths == length)
        span = slice(offset, offset := offset + len(selected) * length)
        codes, counts = _count_frequencies(length)
        segment_index = bins.searchsorted(codes).repeat(counts)
        index[span] = (groups[selected, None] * len(bins) + segment_index).ravel()
        rows = starts[selected, None] + np.arange(length)
        block = np.array([column[rows] for column in columns[first:]])
        workers = -1 if length > _VALUES_PER_BATCH else 1
        block = dct(block, norm="ortho", overwrite_x=True, workers=workers)
        transformed[first:, span] = block.reshape(len(block), -1)
        if not is_weighted:
            transformed[0, span][::length] = columns[0][starts[selected]] * length**0.5

    def sum_bins(values: Array | None) -> Array:
        return np.bincount(index, values, shape[0] * shape[1]).reshape(shape)

    def sum_products(rows: Array) -> list[Array]:
        return [np.stack([sum_bins(a * b) for b in rows[i:]]) for i, a in enumerate(rows)]

    products = sum_products(transformed[: term_count + 1])
    if is_weighted:
        return _FrequencySums(sum_bins(None), products, sum_products(transformed[term_count + 1 :]))
    return _FrequencySums(sum_bins(None), products[1:], [row[:-1] for row in products[:-1]])


def _average_over_grid(
    grid: _Grid, sums: _FrequencySums, main_term: int, has_intercept: bool
) -> Array:
    """Average the log spectrum over the posterior; return the rows of an `Ar1Estimate`."""
    counts, products, influence = sums
    # The restricted likelihood omits each segment's mean, if that was estimated.
    is_contrast = (grid.bins % 2 == 0) | (not has_intercept)
    bin_weights = is_contrast * _MAX_COUNT_PER_BIN / np.maximum(counts, _MAX_COUNT_PER_BIN)
    count, effective_count = counts @ is_contrast, np.vecdot(counts, bin_weights)
    precision = 1 / grid.spectrum
    rows = [_multiply_matrices(row * bin_weights, precision) for row in products]
    deviance = _multiply_matrices(counts * bin_weights, grid.log_spectrum) - 2 * grid.log_prior
    # Gaussian elimination gives log |X′Σ⁻¹X| and the generalized residual sum of squares.
    rank = np.zeros(len(counts))
    for i, row in enumerate(rows[:-1]):
        rank += row[0, :, 0] > 0
        pivot = np.where(row[0] > 0, row[0], 1.0)
        deviance += np.log(pivot)
        for j, later_row in enumerate(rows[i + 1 :], 1):
            later_row -= row[j] / pivot * row[j:]
    log_scale = np.log(np.maximum(rows[-1][0], 1e-300))
    deviance += (effective_count - rank)[:, None] * log_scale
    # The floor keeps the exponential from subnormal numbers, which are slow.
    posterior = np.exp(np.maximum(deviance.min(axis=1, keepdims=True) - deviance, -200.0) / 2)
    posterior /= posterior.sum(axis=1, keepdims=True)

    mean_log_scale = np.vecdot(posterior, log_scale)
    log_scale -= mean_log_scale[:, None]
    log_main = np.log(_multiply_matrices(influence[main_term][0], grid.spectrum)) + log_scale
    main_mean = np.vecdot(posterior, log_main)
    main_variance = np.maximum(np.vecdot(posterior * log_main, log_main) - main_mean**2, 0.0)

    weighted_log_scale, log_spectrum = posterior * log_scale, grid.log_spectrum.T.copy()
    bin_mean = _multiply_matrices(posterior, log_spectrum)
    bin_variance = (
        _multiply_matrices(posterior, log_spectrum**2)
        + 2 * _multiply_matrices(weighted_log_scale, log_spectrum)
        + np.vecdot(weighted_log_scale, log_scale)[:, None]
        - bin_mean**2
    )
    spectrum = np.exp(bin_mean)
    # A group has one df, so frequencies that are less certain than the main term are widened.
    excess = np.minimum(bin_variance, _MAX_WIDENING_VARIANCE) - main_variance[:, None]
    widened = spectrum * np.exp(_WIDENING_RATE * np.maximum(excess, 0.0))
    meat = np.vecdot(np.concat(influence), widened)
    first, second = np.triu_indices(len(influence))
    correction = np.sqrt(np.exp(main_mean) / np.vecdot(influence[main_term][0], widened))
    meat[first == main_term] *= correction
    meat[second == main_term] *= correction
    scale = np.exp(mean_log_scale) * count / effective_count
    inflation = scale * np.vecdot(counts, spectrum) / counts.sum(1) / products[-1][0].sum(1)
    return np.vstack([meat * scale, main_variance, count - rank, inflation])


def _multiply_matrices(left: Array, right: Array) -> Array:
    """`left @ right`, in blocks so small that BLAS starts no threads beside the pool's."""
    block_size = math.gcd(left.shape[-2], 16 if right.size < 2**14 else 4)
    return (left.reshape(-1, block_size, len(right)) @ right).reshape(*left.shape[:-1], -1)
