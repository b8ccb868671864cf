"""Tests across groups. They take whole arrays, with one segment for each set of groups."""

from typing import NamedTuple

import numpy as np

from slopewise.formulas.segments import Segments

# A variance estimate with fewer degrees of freedom is often under half of the true variance.
_MIN_RELIABLE_DF = 10
# A test of many groups tolerates a bias of 1.4% in their robust variances.
_MIN_F_VARIANCE = 1e-4


class FTest(NamedTuple):
    f: np.ndarray
    df_numerator: np.ndarray
    df_denominator: np.ndarray

    @property
    def p(self) -> np.ndarray:
        return f_p(*self)


def f_p(f: np.ndarray, df_numerator: np.ndarray, df_denominator: np.ndarray) -> np.ndarray:
    from scipy.special import fdtrc

    return fdtrc(df_numerator, df_denominator, f)


def sum_others(values: np.ndarray, segments: Segments) -> np.ndarray:
    """For each value, the sum of the others in its segment, without cancellation."""
    is_dominant = np.abs(values) > segments.repeat(0.75 * segments.sum(np.abs(values)))
    others = segments.repeat(segments.sum(values)) - values
    if not is_dominant.any():
        return others
    return np.where(is_dominant, segments.repeat(segments.sum(values * ~is_dominant)), others)


def dispersion(estimates: np.ndarray, precisions: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each segment of independent estimates, Wald's χ² for the hypothesis of equality."""
    segments = Segments(starts, len(estimates))
    deviations = segments.center(estimates, precisions)
    return segments.sum(precisions * deviations * deviations)


def equality_test(
    estimates: np.ndarray,
    *,
    weights: np.ndarray,
    variances: np.ndarray,
    df: np.ndarray,
    starts: np.ndarray,
) -> FTest:
    """For each segment of independent estimates, the Brown-Forsythe test that they are equal.

    It divides their weighted dispersion by the dispersion that their variances predict. The
    `weights` must come from the design, as Sxx or a count does: weighting by an estimated variance,
    as the Wald test does, lets a variance that is small by chance decide. The `variances` must not
    be biased downward, since over many estimates any bias looks like true dispersion.

    The numerator's df are Mehrotra's, and the denominator's Satterthwaite's. For two estimates
    it is Welch's test. The result is NaN for a segment of one estimate, or with no variance.
    """
    segments = Segments(starts, len(estimates))
    sizes = segments.sizes
    with np.errstate(all="ignore"):
        share = weights / segments.repeat(segments.sum(weights))
        other_share = sum_others(share, segments)
        noise = share * variances
        expected = segments.sum(other_share * noise)
        f = dispersion(estimates, share, starts) / expected
        noise /= segments.repeat(expected)
        diagonal, off_diagonal = (other_share * noise) ** 2, share * noise
        squares = segments.sum(diagonal + off_diagonal * sum_others(off_diagonal, segments))
        # The square of an estimated variance is biased upward. Among few estimates the bias is
        # kept, since it offsets the uncertainty about which of them has the large variance.
        bias = segments.sum(diagonal * (2 / (df + 2))) * np.maximum(1 - 10 * squares, 0)
        df_numerator = (1 - bias) / (squares - bias)
        # A variance that is small by chance would also hide how few degrees of freedom it has.
        design_df = (sizes - 1) ** 2 / segments.sum(other_share**2 / df)
        welch_df = 1 / segments.sum(diagonal / df)
        df_denominator = np.minimum(welch_df, 2 * design_df)
        if (has_low_df := df < _MIN_RELIABLE_DF).any():
            # An estimate with few df may hold most of the variance, however small its own came out.
            bound = other_share * noise * (1 + np.maximum(_MIN_RELIABLE_DF - df, 0) / 6)
            bound = (bound / segments.repeat(segments.sum(bound))) ** 2
            largest = np.maximum.reduceat(bound * has_low_df, starts)
            df_numerator = np.minimum(df_numerator, 1 / largest)
            df_denominator = np.minimum(df_denominator, 1 / segments.sum(bound / df))
    df_denominator = np.where(sizes > 2, df_denominator, welch_df)
    statistics = f, df_numerator.clip(1, np.maximum(sizes - 1, 1)), df_denominator
    return FTest(*np.where((expected > 0) & (sizes > 1), statistics, np.nan))


def compute_score_test(
    estimates: np.ndarray,
    segments: Segments,
    *,
    weights: np.ndarray,
    variances: np.ndarray,
    score_squares: np.ndarray,
    score_fourths: np.ndarray,
    df: np.ndarray,
) -> FTest:
    """The score test of equality, with the first two moments of the wild score bootstrap.

    `variances` are unbiased under the null hypothesis. `score_squares` and `score_fourths` sum
    those powers of the scores of each group's rows or clusters, also under the null hypothesis.
    Flipping the scores' signs (Kline and Santos 2012) changes only their cross products, so the
    statistic varies less than a χ² does.
    """
    test = equality_test(
        estimates,
        weights=weights,
        variances=score_squares,
        df=np.full(len(estimates), np.inf),
        starts=segments.starts,
    )
    with np.errstate(all="ignore"):
        factor = weights * sum_others(weights, segments)
        factor /= segments.repeat(expected := segments.sum(factor * score_squares))
        f = test.f / segments.sum(factor * variances)
        df_numerator, df_denominator = test.df_numerator, segments.sum(df)
        diagonal = np.minimum(segments.sum(factor**2 * score_fourths) * df_numerator, 1)
        # The second factor allows for the scores' dependence through the nuisance coefficients.
        f_variance = np.maximum((1 - diagonal) * (1 - diagonal / 2), 0.15) / df_numerator
        f_variance += _MIN_F_VARIANCE
        f = 1 + (f - 1) * np.sqrt((1 / df_numerator + 1 / df_denominator) / f_variance)
    return FTest(np.where(expected > 0, np.maximum(f, 0), np.nan), df_numerator, df_denominator)


def compare_with_others(
    estimates: np.ndarray,
    segments: Segments,
    *,
    weights: np.ndarray,
    variances: np.ndarray,
    df: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weighted mean of the other estimates, and the variance and df of the difference."""
    share = weights / segments.repeat(segments.sum(weights))
    other_share = sum_others(share, segments)

    def combine_variances(own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = share * share * own
        total = own + sum_others(parts, segments) / other_share**2
        squares = own * own / df + sum_others(parts * parts / df, segments) / other_share**4
        return total, total * total / squares

    unit = segments.repeat(np.maximum.reduceat(variances, segments.starts))
    with np.errstate(all="ignore"):
        total, estimated_df = combine_variances(variances / unit)
        # Among many groups some variance is tiny by chance, and would hide how few df it has.
        _, design_df = combine_variances(1 / share)
    others = sum_others(share * estimates, segments) / other_share
    return others, total * unit, np.minimum(estimated_df, design_df)
