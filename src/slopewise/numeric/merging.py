"""Merge the moments of cells: into their union, or into a group that absorbs their means.

The factorization runs on pseudo-observations, one at each cell's means and one for each of its
pivots. Only residuals are ever squared, so nothing cancels however the rows were split.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from slopewise.formulas.linalg import factorize, to_columns
from slopewise.formulas.moments import (
    COUNT_COLUMNS,
    Counts,
    Moments,
    PseudoObservation,
    PseudoObservationGram,
    build_pseudo_observations,
    get_variable_names,
)
from slopewise.formulas.precision import RankTest, Resolution, compute_sd, is_constant
from slopewise.formulas.segments import Segments
from slopewise.numeric.arrays import Array, ops, to_array, to_frame
from slopewise.numeric.segments import find_segment_starts, sort_by_keys


def read_moments(cells: pl.DataFrame, variables: Sequence[str]) -> Moments[Array]:
    with np.errstate(all="ignore"):
        return Moments.from_columns(ops, lambda name: to_array(cells[name]), variables)


def to_moment_frame(
    columns: Mapping[str, Array], keys: Sequence[pl.Series], size: int
) -> pl.DataFrame:
    """Columns that include those of `Moments.to_columns`, with integer counts."""
    arrays = {name: np.broadcast_to(values, size) for name, values in columns.items()}
    return to_frame(arrays | {name: arrays[name].astype(np.int64) for name in COUNT_COLUMNS}, keys)


class MergedMean(NamedTuple):
    mean: Array
    correction: Array
    # Each cell's mean minus that of its group.
    deviations: Array


def merge_means(cells: Moments[Array], index: int, groups: Segments) -> MergedMean:
    """The mean of one variable in each group of cells, as two floats."""
    counts, means = cells.counts, cells.mean[index]
    # Distances from one cell's mean are small enough to hold the corrections.
    anchor = np.nan_to_num(np.fmax.reduceat(np.where(counts.n > 0, means, np.nan), groups.starts))
    distances = (means - groups.repeat(anchor)) + cells.mean_correction[index]
    weight = groups.sum(counts.weight)
    shift = groups.sum(counts.weight * distances) / np.where(weight > 0, weight, 1.0)
    mean = anchor + shift
    return MergedMean(mean, (anchor - mean) + shift, distances - groups.repeat(shift))


@np.errstate(all="ignore")
def merge_moments(
    cells: pl.DataFrame,
    keys: Sequence[str],
    resolutions: Sequence[Resolution[Array]],
    *,
    demean: bool = False,
    totals: Mapping[str, str] | None = None,
) -> pl.DataFrame:
    """One row of moments per key, sorted by key. `totals` adds the sums of other columns.

    With `demean`, the sums of products are about each cell's own means, apart from any `{v}_gap`
    that two fixed effects leave of them. Then `between_sd` is each regressor's standard deviation
    between the cells.
    """
    if cells.is_empty() and not keys:
        cells = cells.clear(1).fill_null(0)  # without keys there is always the one group
    variables, cells = get_variable_names(len(resolutions)), sort_by_keys(cells, keys)
    groups = Segments(find_segment_starts(cells, keys), cells.height)
    parts = read_moments(cells, variables)
    counts = Counts.from_columns(lambda name: groups.sum(to_array(cells[name])))
    means = [merge_means(parts, index, groups) for index in range(len(variables))]
    magnitudes = [np.abs(merged.mean) for merged in means]
    deviations: list[Array | float] = [merged.deviations for merged in means]
    extra = {name: groups.sum(to_array(cells[source])) for name, source in (totals or {}).items()}
    if demean:
        between_sds = []
        for index, (merged, resolution) in enumerate(zip(means[:-1], resolutions)):
            squares = groups.sum(parts.counts.weight * merged.deviations * merged.deviations)
            sd = compute_sd(ops, squares, counts.weight)
            is_rounding = is_constant(sd, np.minimum(magnitudes[index], resolution.max_magnitude))
            between_sds.append(np.where(is_rounding, 0.0, sd))
            magnitudes[index] = magnitudes[index] + sd
        extra |= to_columns("between_sd", between_sds)
        deviations = [
            to_array(cells[f"{v}_gap"]) if f"{v}_gap" in cells else 0.0 for v in variables
        ]
    observations = [PseudoObservation(parts.counts.weight, deviations)]
    observations += build_pseudo_observations(parts.ldl)
    gram = PseudoObservationGram(observations, groups.sum, groups.repeat)
    ldl = factorize(ops, gram, RankTest(ops, counts.weight, magnitudes, resolutions))
    moments = Moments(counts, [m.mean for m in means], [m.correction for m in means], ldl)
    labels = [cells[key].gather(groups.starts) for key in keys]
    return to_moment_frame(moments.to_columns(variables) | extra, labels, len(groups.starts))
