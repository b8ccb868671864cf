"""Estimates whose errors are dependent: between groups, or over time.

A score matrix has a row for each group and a column for each of several nearly independent
components of the error, such as blocks of the dates that the groups share. The products of its
rows estimate the covariances of the groups' estimates.
"""

from typing import NamedTuple

import numpy as np

from slopewise.formulas.across import FTest, sum_others
from slopewise.formulas.segments import Segments

# In half cycles over a series. The higher ones only identify the working model.
FREQUENCIES = (1, 2, 3, 4, 5, 7, 10, 15, 25, 45)
LOW_FREQUENCY_COUNT = 6
# The working model is AR(1) plus white noise. These are the values of 1 − ρ at which it is
# evaluated, and the shares of the estimate's variance that the white noise may have.
_RHO_GAPS = np.array([1.4, 1, 0.5, 0.25, 0.12, 0.06, 0.025, 0.01, 0.003, 0.0003])
_WHITE_SHARES = np.array([0, 0.05, 0.1, 0.2, 0.35, 0.5])
_WHITE_SHARE_PRIOR = np.array([5, 1, 1, 1, 1, 1])
# These two are calibrated by simulation, for 2 to 100 series with ρ from 0 to 0.9.
_RHO_PRIOR_EXPONENT = 0.6
_MODEL_VARIANCE_WEIGHT = 0.35
_MIN_CORRELATION_Z = 3.3
# Between these ratios of 1 / df to its value under independence, shared shocks go from ignored to
# assumed. Serial correlation alone correlates the projections, and adds about this much to 1 / df.
_DEPENDENT_RATIOS = (1.1, 1.6)
_SERIAL_INVERSE_DF = 0.01
_MIN_PAIR_EVIDENCE = 0.6


class Dependence(NamedTuple):
    """The effect of the correlation between groups, for each segment unless stated."""

    # The mean correlation between the groups' errors.
    correlation: np.ndarray
    # The expected dispersion of the estimates over its value under independence.
    dispersion_ratio: np.ndarray
    # An upper bound on the df of that dispersion.
    df: np.ndarray
    # For each group, the same ratio for the variance of its difference from the others.
    variance_ratio: np.ndarray


def estimate_dependence(
    scores: np.ndarray, segments: Segments, *, weights: np.ndarray, variances: np.ndarray
) -> Dependence:
    """The dependence in a score matrix, or independence where the evidence is weak.

    The evidence is Pesaran's CD statistic, or far fewer df than the variances predict.
    """
    sizes, share = segments.sizes, weights / segments.repeat(segments.sum(weights))
    other_share = sum_others(share, segments)
    with np.errstate(all="ignore"):
        scores = np.nan_to_num(scores / np.linalg.norm(scores, axis=1, keepdims=True))
        squares = scores**2
        pair_sum = (segments.sum(scores) ** 2 - segments.sum(squares)).sum(axis=1)
        pair_variance = 2 * (segments.sum(squares) ** 2 - segments.sum(squares**2)).sum(axis=1)
        column_count = sizes**2 / (segments.sum(squares) ** 2).sum(axis=1)
        noise = share * other_share * variances
        noise /= (unit := segments.repeat(segments.sum(noise)))
        deviations = _center_rows(scores * np.sqrt(variances / unit)[:, None], share, segments)
        # Residuals are orthogonal to the regressors, which correlates the columns slightly.
        inverse_df = _estimate_inverse_df(deviations, segments) - 4 / column_count**2
        independent_inverse_df = np.maximum(segments.sum(noise**2), 1 / (sizes - 1))
        is_dependent = pair_sum**2 > _MIN_CORRELATION_Z**2 * pair_variance + 1e-9
        is_dependent |= inverse_df > independent_inverse_df * (1.25 + 10 / column_count)
        own = np.einsum("gu,gu->g", deviations, deviations)
        independent = share * (
            other_share**2 * variances + sum_others(share**2 * variances, segments)
        )
        return Dependence(
            np.where(is_dependent, pair_sum / (sizes * (sizes - 1)), 0).clip(0, 0.999),
            np.where(is_dependent, segments.sum(own), 1),
            np.where(is_dependent, (1 / np.maximum(inverse_df, 0)).clip(1, sizes - 1), np.inf),
            np.where(segments.repeat(is_dependent), own * unit / independent, 1),
        )


def _center_rows(scores: np.ndarray, share: np.ndarray, segments: Segments) -> np.ndarray:
    """The rows' deviations from their weighted mean, scaled so that squares sum as dispersion."""
    means = np.repeat(segments.sum(scores * share[:, None]), segments.sizes, axis=0)
    return (scores - means) * np.sqrt(share)[:, None]


def _estimate_inverse_df(deviations: np.ndarray, segments: Segments) -> np.ndarray:
    """1 over Box's (1954) df of the dispersion, from the products of different columns."""
    inverse_df, column_count = np.ones(len(segments.sizes)), deviations.shape[1]
    # Neighbouring columns may be neighbouring times, whose errors are correlated within a group.
    pairs = np.triu_indices(column_count, 1 + column_count // 7)
    for index in np.flatnonzero(segments.sizes > 2):
        rows = deviations[segments.starts[index] :][: segments.sizes[index]]
        gram = rows.T @ rows
        diagonal = gram.diagonal()
        inverse_df[index] = np.sum(gram[pairs] ** 2) / (diagonal[pairs[0]] @ diagonal[pairs[1]])
    return inverse_df


def project_on_cosines(
    errors: np.ndarray, influence: np.ndarray, regressors: list[np.ndarray], series: Segments
) -> tuple[np.ndarray, np.ndarray]:
    """The errors' projections on each series' cosine basis, and the working model's variances.

    The variances are an array of series by values of ρ by vectors, with the estimate's last.
    """
    vectors = np.array([*_build_cosine_basis(influence, regressors, series), influence])
    scores = vectors * errors
    # The vectors weight the periods differently, which matters if the errors are heteroskedastic.
    scales = np.add.reduceat(scores**2, series.starts, axis=1).T
    count = np.count_nonzero(scales[:, :-1], axis=1, keepdims=True)
    scales[:, :-1] = scales[:, :-1].sum(axis=1, keepdims=True) / count.clip(1)
    variances = _compute_ar1_variances(vectors, series) * scales[:, None]
    return np.add.reduceat(scores[:-1], series.starts, axis=1).T, variances


def _build_cosine_basis(
    influence: np.ndarray, regressors: list[np.ndarray], series: Segments
) -> list[np.ndarray]:
    """The `influence` weights times each cosine, orthonormal to each other and the `regressors`.

    The errors' projections on these have nearly the estimate's variance, and equal those of the
    residuals. A vector is 0 in a series that is too short for it.
    """
    position = np.arange(len(influence)) - series.repeat(series.starts) + 0.5
    angle = np.pi * position / series.repeat(series.sizes)
    cosines = [influence * np.cos(j * angle) for j in FREQUENCIES]
    basis: list[np.ndarray] = []
    for vector in (influence, *regressors, *cosines):
        min_square = 1e-10 * series.sum(vector**2)
        for earlier in basis:
            vector = vector - earlier * series.repeat(series.sum(vector * earlier))
        square = series.sum(vector**2)
        basis.append(vector / series.repeat(np.where(square > min_square, square**0.5, np.inf)))
    return basis[-len(FREQUENCIES) :]


def _compute_ar1_variances(vectors: np.ndarray, series: Segments) -> np.ndarray:
    """The variances of the projections of an AR(1) process on the rows of `vectors`."""
    from scipy.signal import lfilter

    variances = []
    position = np.arange(vectors.shape[1]) - series.repeat(series.starts)
    squares = np.add.reduceat(vectors**2, series.starts, axis=1)
    for rho in 1 - _RHO_GAPS:
        filtered = lfilter([1], [1, -rho], vectors)
        # The filter runs over all series, so the state carried into each one is subtracted.
        carried = filtered[:, series.starts - 1] * (series.starts > 0)
        decay = (rho ** np.arange(1, series.sizes.max() + 1))[position]
        cross = np.add.reduceat(vectors * filtered, series.starts, axis=1)
        cross -= carried * np.add.reduceat(vectors * decay, series.starts, axis=1)
        variances.append((2 * cross - squares).T)
    return np.stack(variances, axis=1)


class CosineTest(NamedTuple):
    test: FTest
    # For each group, the variance and df of its difference from the mean of the others.
    variances: np.ndarray
    df: np.ndarray


@np.errstate(all="ignore")
def compute_cosine_test(
    estimates: np.ndarray,
    segments: Segments,
    *,
    weights: np.ndarray,
    projections: np.ndarray,
    ar1_variances: np.ndarray,
) -> CosineTest:
    """The test of equality under serial correlation, with any dependence between groups.

    The estimates' dispersion is divided by that of the residuals' `projections` on the cosine
    basis, as in the equal-weighted cosine test (Lazarus, Lewis, Stock and Watson 2018). A working
    model corrects for the projections' smaller variance, and its parameters are integrated out by
    the likelihood of all groups. `ar1_variances` are the projections', and last the estimate's.
    """
    from scipy.interpolate import make_interp_spline

    share = weights / segments.repeat(segments.sum(weights))
    other_share = sum_others(share, segments)
    deviations = _center_rows(np.column_stack([estimates, projections]), share, segments)
    dispersion, energies = np.split(segments.sum(deviations**2), [1], axis=1)
    df, dependence = _estimate_dispersion_df(deviations[:, : LOW_FREQUENCY_COUNT + 1], segments)
    variances = segments.sum(ar1_variances * other_share[:, None, None])
    white = variances[:, 1, :-1] / variances[:, 1, -1:]
    logs = np.nan_to_num(np.log(variances[..., :-1] / variances[..., -1:] / white[:, None]))
    # Residuals understate the estimate's scale, so heteroskedasticity may only raise its variance.
    white /= np.maximum(white.max(axis=1, keepdims=True), 1)
    # A series that is too short lacks the last vectors, so each counts by its coverage.
    count, gaps = white.sum(axis=1), np.geomspace(_RHO_GAPS[0], _RHO_GAPS[-1], 30)
    spline = make_interp_spline(-np.log(_RHO_GAPS), logs, k=2, axis=1)
    ar1_ratios, log_expected, log_posterior = np.exp(spline(-np.log(gaps))), [], []
    # A few shared shocks may be more persistent than the groups' own errors. The likelihood then
    # counts as that of one series, and the prior of 1 − ρ becomes log-uniform.
    log_prior = np.outer(np.log(gaps), _RHO_PRIOR_EXPONENT * (1 - dependence))
    for white_share, prior in zip(_WHITE_SHARES, _WHITE_SHARE_PRIOR):
        ratios = white_share + (1 - white_share) * ar1_ratios
        log_expected.append(np.log(np.einsum("sj,srj->rs", energies, 1 / ratios) / count))
        deviance = np.einsum("sj,srj->rs", white, np.log(ratios)) + count * log_expected[-1]
        log_posterior.append(np.log(prior) + log_prior - deviance * df ** (1 - dependence) / 2)
    values, logs = np.concatenate(log_expected), np.concatenate(log_posterior)
    posterior = np.exp(logs - logs.max(axis=0))
    mean = np.average(values, 0, posterior)
    model_inverse_df = _MODEL_VARIANCE_WEIGHT * np.average((values - mean) ** 2, 0, posterior)
    test = FTest(dispersion[:, 0] / np.exp(mean), df, 1 / (1 / (df * count) + model_inverse_df))
    # The expected dispersion is split between the groups as their low frequencies are.
    own_count = np.count_nonzero(projections[:, :LOW_FREQUENCY_COUNT], axis=1).clip(1)
    own = (deviations[:, 1 : LOW_FREQUENCY_COUNT + 1] ** 2).sum(axis=1) / own_count
    own *= segments.repeat(np.exp(mean) / segments.sum(own)) / (share * other_share**2)
    return CosineTest(test, own, 1 / (1 / own_count + segments.repeat(model_inverse_df)))


def _estimate_dispersion_df(
    deviations: np.ndarray, segments: Segments
) -> tuple[np.ndarray, np.ndarray]:
    """Box's df, and the evidence from 0 to 1 that blocks of groups share their errors.

    The first column of `deviations` is the estimates', and the rest are the projections'. A shared
    shock makes the columns collinear. A true difference enters the first alone, and does not.
    """
    squares, max_df = deviations**2, segments.sizes - 1
    energies, inverse_df, ratios = segments.sum(squares), [], []
    rows, columns = np.triu_indices(deviations.shape[1], 1)
    for pairs in (rows == 0, rows > 0):
        first, second = rows[pairs], columns[pairs]
        total = (energies[:, first] * energies[:, second]).sum(axis=1)
        products = deviations[:, first] * deviations[:, second]
        inverse_df.append((segments.sum(products) ** 2).sum(axis=1) / total)
        independent = segments.sum(products**2).sum(axis=1) / total * segments.sizes / max_df
        ratios.append(inverse_df[-1] / (independent + _SERIAL_INVERSE_DF))
    df = np.nan_to_num(1 / np.fmax(*inverse_df)).clip(1, max_df)
    evidence = np.nan_to_num((np.fmax(*ratios) - _DEPENDENT_RATIOS[0]) / np.ptp(_DEPENDENT_RATIOS))
    # Two or three series cannot show that they share nothing.
    evidence = evidence.clip(_MIN_PAIR_EVIDENCE / max_df**2, 1)
    # The shocks may be stronger still at the estimate's own frequency, which costs up to 2 df.
    return np.maximum(df - 2 * (1 - df / max_df), 1), evidence
