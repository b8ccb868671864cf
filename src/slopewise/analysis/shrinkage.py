"""`shrink`: empirical-Bayes estimates, under a scale mixture of normals (Stephens 2017)."""

import numpy as np
import polars as pl

from slopewise.analysis import shared_errors
from slopewise.analysis.group_estimates import GroupEstimates, Strata, partition_groups, select_term
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.estimates import Estimates
from slopewise.formulas.dependence import LOW_FREQUENCY_COUNT, estimate_dependence
from slopewise.model.options import Columns
from slopewise.numeric import empirical_bayes
from slopewise.numeric.student import t_crit

_MIN_GROUPS = 3
# A sandwich variance is as noisy as a classical one with this share of its df.
_SANDWICH_DF_SHARE = 0.35


def shrink(fit: Estimates, *, within: Columns = None, term: str = "slope") -> pl.DataFrame:
    return shrink_estimates(select_term(fit, term), within)


def shrink_estimates(groups: GroupEstimates, within: Columns) -> pl.DataFrame:
    within_keys, is_usable = groups.resolve_within(within), ~np.isnan(groups.se)
    strata = [partition_groups(groups.keys, within_keys, is_usable, _MIN_GROUPS)]
    if len(strata[0].indexes) < is_usable.sum() and within_keys != groups.implicit_keys:
        # The prior of all groups includes the spread between strata, so it suits a small stratum.
        strata.insert(
            0, partition_groups(groups.keys, groups.implicit_keys, is_usable, _MIN_GROUPS)
        )
    if not len(strata[0].indexes):
        raise SlopewiseError(
            t"{Option('shrink')} needs {_MIN_GROUPS} groups with standard errors, "
            t"and there are {min(is_usable.sum(), _MIN_GROUPS - 1)}"
        )
    score_matrices = _read_score_matrices(groups)
    mean, variance, shrinkage = columns = np.full((3, len(is_usable)), np.nan)
    for each in strata:
        if len(each.indexes):
            columns[:, each.indexes] = _compute_posterior(groups, each, score_matrices)
    term, se = groups.term, np.sqrt(variance)
    margin = se * t_crit(groups.design.model.level, np.inf)
    return groups.build_table(
        groups.keys,
        {
            term: groups.estimate,
            f"{term}_se": groups.se,
            f"{term}_shrunk": mean,
            f"{term}_shrunk_se": se,
            f"{term}_shrunk_low": mean - margin,
            f"{term}_shrunk_high": mean + margin,
            "shrinkage": shrinkage,
            "status": groups.status,
        },
    )


def _read_score_matrices(groups: GroupEstimates) -> list[np.ndarray]:
    """The scores over each kind of unit that several groups share."""
    scores, model = groups.scores, groups.design.model
    matrices = [shared_errors.read_shared_scores(groups)]
    if scores is None:
        shared_errors.reject_shared_clusters(groups, groups.implicit_keys)
        return []
    keys = shared_errors.find_shared_clusters(groups, groups.implicit_keys)
    matrices += map(scores.sum_by_block, keys)
    if model.serial:
        matrices.append(scores.project_on_cosines()[0][:, :LOW_FREQUENCY_COUNT])
    return [matrix for matrix in matrices if matrix is not None]


def _compute_posterior(
    groups: GroupEstimates, strata: Strata, score_matrices: list[np.ndarray]
) -> empirical_bayes.Posterior:
    indexes, segments, model = strata.indexes, strata.segments, groups.design.model
    variances, weights, df = groups.se[indexes] ** 2, groups.weight[indexes], groups.df[indexes]
    bias = groups.variance_bias[indexes]
    if model.robust and not model.serial:
        df = np.maximum(df * _SANDWICH_DF_SHARE, np.minimum(df, 2))
    # Under serial correlation the variances differ by more than their df and weights explain.
    if not model.serial:
        variances, df = empirical_bayes.moderate_variances(variances, weights, df, segments)
    correlations = [
        estimate_dependence(
            each[indexes], segments, weights=weights, variances=variances
        ).correlation
        for each in score_matrices
    ]
    common = segments.repeat(np.max(correlations, axis=0)) if correlations else 0.0
    if groups.common_error is not None:
        share = np.minimum((groups.common_error / groups.se)[indexes] ** 2, 0.999)
        common = 1 - (1 - common) * (1 - share)
    # The normal interval with this variance is the 95% t interval.
    inflation = (t_crit(0.95, np.floor(df + 1e-6).clip(1, 1_000)) / t_crit(0.95, 1_000)) ** 2
    posterior = empirical_bayes.compute_posterior(
        groups.estimate[indexes],
        segments,
        variances=variances * (1 - common) / (1 + np.maximum(bias, 0)),
        df=df,
        inflation=inflation * (1 + np.abs(bias)),
    )
    if not np.any(common):
        return posterior
    # The error that all groups have in common is not reduced by shrinking.
    se = np.sqrt(variances * inflation)
    mean_se = segments.repeat(segments.sum(1 / se) / segments.sum(1 / se**2))
    shared_se = se + posterior.shrinkage * (mean_se - se)
    return posterior._replace(variance=posterior.variance + common * shared_se**2)
