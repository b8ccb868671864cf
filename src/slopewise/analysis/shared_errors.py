"""Whether the groups share clusters, times or x values, so that their errors may be dependent."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from slopewise.analysis.group_estimates import GroupEstimates
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.group_scores import TermScores, count_shared_values
from slopewise.formulas.dependence import estimate_dependence
from slopewise.formulas.segments import Segments

# A larger fit is read again only if its groups appear to share x, and then a sample comes first.
_MAX_ROWS_SEARCHED = 1_000_000
_MAX_GROUPS_SEARCHED = 10_000
_SAMPLE_SEGMENTS, _SAMPLE_SEGMENT_SIZE = 4, 64
# With fewer values for each term, the residuals of independent groups look alike.
_MIN_VALUES_PER_TERM = 4


def find_shared_clusters(groups: GroupEstimates, within: list[str]) -> list[str]:
    """The cluster columns that have a value in several groups with the same `within` keys."""
    model = groups.design.model
    if groups.scores is None and groups.result.source is None:
        return []
    keys = [key for key in within if key in model.keys]
    read = groups.scores.read if groups.scores else groups.result.read
    return [
        key
        for key in model.cluster_keys
        if read(partial(count_shared_values, key, model.keys, keys))
    ]


def reject_shared_clusters(groups: GroupEstimates, within: list[str]) -> None:
    if keys := find_shared_clusters(groups, within):
        name = groups.design.column_infos[keys[0]].name
        raise SlopewiseError(
            t"the clusters of {name!r} span groups, so the estimates are not independent; cluster "
            t"by a column that is nested within the groups or, if the clusters are times, fit "
            t"with {Option('se', 'hac')} and those times as {Option('order_by')}"
        )


def read_shared_scores(groups: GroupEstimates) -> np.ndarray | None:
    """The score matrix over the times, or else the x values, if the groups share those.

    It warns if the result could depend on rows that are not available.
    """
    scores, model = groups.scores, groups.design.model
    if scores and not model.cluster and model.shared_effects is None:
        # The classical variances need no rows, so a changed or deleted source is no error.
        with suppress(*(() if model.robust else (SlopewiseError, OSError))):
            return _sum_shared_values(groups, scores)
    elif scores or not (isinstance(groups.result, Estimates) or model.cluster):
        return None
    is_cluster_known = bool(model.cluster) and groups.result.source is not None
    if not is_cluster_known and (model.robust or _appear_to_share_x(groups)):
        warnings.warn(
            "the rows of this fit are not available, so only the table's standard errors are "
            "used, and the groups are assumed to be independent; to allow for errors that they "
            "share, use a new fit of the data itself",
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
        )
    return None


def _appear_to_share_x(groups: GroupEstimates) -> bool:
    """Whether the fit has times, or two of its first groups have the same Sxx."""
    weights, df = groups.weight[:_MAX_GROUPS_SEARCHED], groups.df[:_MAX_GROUPS_SEARCHED]
    weights = np.sort(weights[df >= (_MIN_VALUES_PER_TERM - 1) * groups.design.spec.term_count])
    has_ties = (np.diff(weights) < 1e-13 * weights[1:]).any()
    return groups.design.model.order_by is not None or bool(has_ties)


def _sum_shared_values(groups: GroupEstimates, scores: TermScores) -> np.ndarray | None:
    column = "x" if groups.design.model.order_by is None else "time"
    min_values = _MIN_VALUES_PER_TERM * groups.design.spec.term_count
    if scores.fit.groups["n"].sum() > _MAX_ROWS_SEARCHED:
        if not _appear_to_share_x(groups):
            return None
        usable = np.flatnonzero(~np.isnan(groups.se))
        if (stride := len(usable) // _SAMPLE_SEGMENTS) > _SAMPLE_SEGMENT_SIZE:
            segment, offset = np.indices((_SAMPLE_SEGMENTS, _SAMPLE_SEGMENT_SIZE))
            indexes = usable[(segment * stride + offset).ravel()]
            sample = replace(scores, fit=scores.fit.select_groups(indexes))
            if (matrix := sample.sum_by_block(column, min_values, is_sample=True)) is None:
                return None
            segments = Segments(np.flatnonzero(offset == 0), len(indexes))
            weights, variances = groups.weight[indexes], groups.se[indexes] ** 2
            shared = estimate_dependence(matrix, segments, weights=weights, variances=variances)
            if np.isinf(shared.df).all():
                return None
    return scores.sum_by_block(column, min_values)
