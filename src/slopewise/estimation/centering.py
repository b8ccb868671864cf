"""Subtract each cell's means from its rows, without rounding where the types allow."""

import numpy as np
import polars as pl

from slopewise.engines import Expression, Rows
from slopewise.estimation.design import Design
from slopewise.formulas.iterative_refinement import subtract_origin
from slopewise.formulas.precision import MAX_CONDITION_NUMBER
from slopewise.numeric.arrays import to_array, to_series


def build_centers(cells: pl.DataFrame, design: Design, *, exact: bool) -> list[pl.Series]:
    """The means that the cells are fitted with, in the form that `compute_deviations` reads.

    With `exact`, each is a float or a whole number of ticks, and a small correction.
    """
    columns = []
    for index, variable in enumerate(design.model.variables):
        mean, correction = (to_array(cells[f"{variable}_{part}"]) for part in ("mean", "rest"))
        if f"{variable}_gap" in cells:
            gap = to_array(cells[f"{variable}_gap"])
            mean, correction = (mean, correction - gap) if exact else (mean - gap, correction)
        center = to_series(f"center_{index}", mean)
        if exact and (scale := design.get_exact_scale(variable)):
            origin = np.rint(mean * scale.per_unit).clip(-9.9e37, 9.9e37)
            correction = subtract_origin(mean, origin, scale.per_unit) + correction
            center = pl.Series(center.name, origin).cast(pl.Int128).cast(pl.Decimal(38, 0))
        columns.append(center)
        if exact:
            columns.append(to_series(f"center_correction_{index}", correction))
    return columns


def compute_deviations(rows: Rows, design: Design, *, exact: bool) -> list[Expression]:
    """Each variable minus the joined `build_centers`; null in a dropped row."""
    ops, deviations = rows.ops, []
    for index, variable in enumerate(design.model.variables):
        if exact and (scale := design.get_exact_scale(variable)):
            ticks = rows.subtract_ticks(f"raw_{variable}", f"center_{index}", scale)
            deviation = ops.null_unless(~ops.is_null(ops.col(variable)), ticks / scale.per_unit)
        else:
            deviation = ops.col(variable) - ops.col(f"center_{index}")
        if exact and variable in design.remainder_variables:
            deviation = deviation + ops.col(f"{variable}_remainder")
        deviations.append(deviation - ops.col(f"center_correction_{index}") if exact else deviation)
    return deviations


def needs_exact_centers(design: Design, cells: pl.DataFrame) -> pl.Series:
    """Whether one float is too coarse for a cell's center."""
    model = design.model
    tests = [pl.col(f"{variable}_rest") != 0 for variable in model.variables]
    if len(model.absorb) == 2:
        for variable in model.variables:
            gap = pl.col(f"{variable}_gap").abs().mean()
            gap = gap.over(model.keys) if model.keys else gap
            tests.append(
                (gap > 0) & (pl.col(f"{variable}_mean").abs() > MAX_CONDITION_NUMBER * gap)
            )
    return cells.select(pl.any_horizontal(tests)).to_series()
