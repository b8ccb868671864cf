"""From the moments of cells to those of the groups, demeaned by any absorbed fixed effects."""

from functools import partial

import numpy as np
import polars as pl

from slopewise.engines import Table
from slopewise.estimation.design import Design
from slopewise.formulas.linalg import read_vector
from slopewise.formulas.moments import Moments
from slopewise.formulas.ols import FixedEffects, Solution, solve_refined
from slopewise.formulas.ops import Lookup
from slopewise.formulas.precision import ROUNDING
from slopewise.formulas.segments import Segments
from slopewise.numeric import demean
from slopewise.numeric.arrays import BLOCK, Array, ops, run_in_threads, to_frame
from slopewise.numeric.levels import encode_levels
from slopewise.numeric.merging import merge_means, merge_moments, read_moments
from slopewise.numeric.segments import find_segment_starts, sort_by_keys


def absorb_fixed_effects(design: Design, moments: Table) -> tuple[Table, Table]:
    """The cells and the groups, which are the same table if nothing is absorbed."""
    if not design.model.absorb:
        return moments, moments
    cells = moments.apply(partial(demean_cells, design))
    return cells, cells.apply(partial(_merge_cells, design))


def demean_cells(design: Design, cells: pl.DataFrame) -> pl.DataFrame:
    """Add `singleton`, which marks a row that its fixed effects fit exactly, and columns that sum
    to each group's `FixedEffects.count_effects`. Two fixed effects also add:

    {v}_gap     the residual of the cell's mean
    {v}_effect  the effect of its level in the first column
    component   the connected component that it lies in
    """
    model, n = design.model, pl.col("n")
    names = ["singleton", *_get_count_columns(design)]
    if len(model.absorb) == 1:
        flags = zip(names, (n == 1, n > 0, n == 1, n > 1))
        return cells.with_columns(flag.cast(pl.Float64).alias(name) for name, flag in flags)
    names += ["component", *(f"{v}_{part}" for v in model.variables for part in ("gap", "effect"))]
    cells = sort_by_keys(cells, model.keys)
    columns = {name: np.zeros(cells.height) for name in names}
    if (has_rows := (cells["n"] > 0).to_numpy()).any():
        used = cells if has_rows.all() else cells.filter(has_rows)
        for name, values in _solve_two_fixed_effects(design, used).items():
            columns[name][has_rows] = values
    return cells.hstack(to_frame(columns))


def _solve_two_fixed_effects(design: Design, cells: pl.DataFrame) -> dict[str, Array]:
    model = design.model
    groups = Segments(find_segment_starts(cells, model.keys), cells.height)
    moments = read_moments(cells, model.variables)
    codes, weight = (
        [encode_levels(cells[key], groups) for key in model.absorb_keys],
        moments.counts.weight,
    )
    projection = demean.FixedEffects(codes, groups, weight, moments.counts.n)
    columns = dict(component=projection.label_components(), singleton=projection.flag_singletons())
    for name, counts in projection.count_effects(model.absorb_keys).items():
        columns[name] = np.bincount(groups.starts, counts, cells.height)

    def demean_variable(index: int) -> None:
        variable, resolution = model.variables[index], design.spec.resolutions[index]
        mean = merge_means(moments, index, groups).mean
        demeaned = projection.demean(moments.mean[index], mean, moments.mean_correction[index])
        within_sd = np.sqrt(groups.sum(moments.ldl.compute_total(index)) / groups.sum(weight))
        magnitude = np.minimum(np.abs(mean) + demeaned.total_sd, resolution.max_magnitude)
        is_absorbed = demeaned.is_absorbed(resolution) & (within_sd <= ROUNDING * magnitude)
        columns[f"{variable}_gap"] = np.where(groups.repeat(is_absorbed), 0.0, demeaned.residuals)
        columns[f"{variable}_effect"] = demeaned.effects[0][projection.codes[0]]

    run_in_threads(demean_variable, range(len(model.variables)), threads=cells.height > BLOCK)
    return columns


def _get_count_columns(design: Design) -> list[str]:
    return ["effect_count", "n_singletons", *(f"{key}_levels" for key in design.model.absorb_keys)]


def _merge_cells(design: Design, cells: pl.DataFrame) -> pl.DataFrame:
    totals = {name: name for name in _get_count_columns(design)}
    resolutions = design.spec.resolutions
    return merge_moments(cells, design.model.keys, resolutions, demean=True, totals=totals)


def solve_groups(design: Design, get: Lookup[Array]) -> Solution[Array]:
    """The least-squares solution, from the columns of the groups."""
    spec, effects = design.spec, None
    if spec.absorb_count:
        between_sd = read_vector(get, "between_sd", spec.term_count - 1)
        effects = FixedEffects(get("effect_count"), between_sd)
    return solve_refined(ops, spec, Moments.from_columns(ops, get, design.model.variables), effects)


def get_singleton_count(design: Design, get: Lookup[Array]) -> Array | float:
    return get("n_singletons") if design.model.absorb else 0.0
