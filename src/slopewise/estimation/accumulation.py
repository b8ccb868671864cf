"""The first pass: from rows to the moments of each cell, refined where one pass is not enough.

A cell is the rows that share an intercept: a group, or with `absorb` one level within a group.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from slopewise.engines import Aggregate, Rows, Table, build_sums
from slopewise.errors import SourceChangedError
from slopewise.estimation.centering import build_centers, compute_deviations
from slopewise.estimation.design import Design
from slopewise.estimation.matrix_products import (
    residualize_rows,
    sum_products,
    uses_matrix_products,
)
from slopewise.estimation.wide_sums import UnpivotedRows, sum_wide_rows
from slopewise.formulas.iterative_refinement import refine
from slopewise.formulas.moments import (
    Counts,
    CrossProducts,
    Moments,
    compute_raw_terms,
    read_raw_sums,
)
from slopewise.formulas.ops import Lookup
from slopewise.formulas.residuals import Projection
from slopewise.formulas.rows import FLAG_COLUMNS
from slopewise.numeric.arrays import Array, evaluate, ops, to_frame
from slopewise.numeric.merging import read_moments, to_moment_frame

# One pass finds the means, a second the slope, and a third residuals far below both. Each control
# may need one more.
_MAX_REFINEMENTS = 3
# The prefix of a further pass's columns beside the moments so far.
_NEXT_PASS = "next_"


def accumulate_moments(
    rows: Rows, design: Design, keys: Sequence[str], *, will_merge: bool = False
) -> Table:
    """The `Moments` of each value of the keys, to 9 digits.

    `will_merge` says that they will be combined, so that even those of a single row matter.
    """
    model = design.model
    cells = sum_wide_rows(rows, model, keys) if isinstance(rows, UnpivotedRows) else None
    if cells is None:
        flags: dict[str, Aggregate] = {c: ("count", c) for c in FLAG_COLUMNS if c in rows.columns}
        cells = _sum_rows(rows, design, keys, {"row_count": ("rows", "y"), **flags})
        if "n_negative" in flags and cells.any(lambda frame: frame["n_negative"] > 0):
            raise model.build_negative_weight_error()
    fold_pass = partial(_fold_pass, design, keys, will_merge=will_merge)
    cells, finished = cells.apply(partial(fold_pass, is_first=True)), []
    for _ in range(_MAX_REFINEMENTS + len(model.controls)):
        if not cells.any(lambda frame: ~frame["converged"]):
            break
        finished.append(cells.apply(lambda frame: frame.filter("converged")))
        cells = cells.apply(lambda frame: frame.filter(~pl.col("converged")))
        sums = _sum_rows(_subtract_fits(rows, design, keys, cells), design, keys, {})
        sums = sums.apply(
            lambda frame: frame.select(*keys, pl.exclude(keys).name.prefix(_NEXT_PASS))
        )
        cells = cells.join(sums, keys).apply(partial(fold_pass, is_first=False))
        if cells.any(lambda frame: frame["source_changed"]):
            raise SourceChangedError
    return cells.stack(finished).apply(lambda frame: frame.drop("converged", "source_changed"))


def _sum_rows(rows: Rows, design: Design, keys: Sequence[str], sums: dict[str, Aggregate]) -> Table:
    model, col = design.model, rows.ops.col
    if uses_matrix_products(rows, len(model.variables)):
        weight = col("y").is_not_null() if model.weights is None else col("w")
        sums, vector = sums | {"n": ("count", "y")}, list(map(col, model.variables))
        table, products = sum_products(rows, keys, sums, vector, weight, center=True)
        return Table(table.hstack(pl.DataFrame(products.to_columns(model.variables))))
    if model.weights is not None:
        # No engine has a weighted variance. Raw sums lose digits sooner, which refinement restores.
        terms = compute_raw_terms(col("w"), [col(variable) for variable in model.variables])
        sums = sums | {"n": ("count", "y")} | build_sums(terms)
        return rows.with_columns(**terms).aggregate(keys, sums).materialize()
    if model.has_slope:
        return rows.aggregate(keys, sums, moments=model.variables).materialize()
    # Without an x, x is 0, and so are its moments.
    totals = rows.aggregate(keys, sums, moments=["y"])
    return totals.with_columns(x_mean=0.0, sxx=0.0, sxy=0.0).materialize()


def _fold_pass(
    design: Design,
    keys: Sequence[str],
    table: pl.DataFrame,
    *,
    will_merge: bool,
    is_first: bool,
) -> pl.DataFrame:
    """The moments after a pass, and whether they have `converged` or the `source_changed`."""
    variables, is_weighted = design.model.variables, design.model.weights is not None
    is_raw = ("sxx" if is_first else f"{_NEXT_PASS}sxx") not in table

    def refine_moments(get: Lookup[Array]) -> dict[str, Array | float]:
        get_sum = get if is_first else lambda name: get(_NEXT_PASS + name)
        n = get_sum("n")
        counts = Counts(
            n,
            get("row_count") - n if is_first else get("n_dropped"),
            get("n_nonpositive") if design.model.log_y else ops.named("zero", 0.0),
            get_sum("weight") if is_weighted else n,
        )
        if is_raw:
            products = read_raw_sums(ops, counts, get_sum, len(variables))
        else:
            products = CrossProducts.from_columns(counts, get_sum, variables)
        previous = None if is_first else Moments.from_columns(ops, get, variables)
        resolutions = design.spec.resolutions
        result = refine(
            ops, products, previous, resolutions, from_raw_sums=is_raw, will_merge=will_merge
        )
        flags = dict(converged=result.converged, source_changed=result.source_changed)
        return {**result.moments.to_columns(variables), **flags}

    columns = evaluate(refine_moments, table, fill_null=0.0)
    return to_moment_frame(columns, [table[key] for key in keys], table.height)


def _subtract_fits(rows: Rows, design: Design, keys: Sequence[str], cells: Table) -> Rows:
    """The rows of these cells, with each variable net of the means and slopes found so far."""
    variables = design.model.variables

    def select_fit(frame: pl.DataFrame) -> pl.DataFrame:
        projection = Projection(read_moments(frame, variables).ldl.lower, [])
        slopes = {
            name: np.broadcast_to(v, frame.height) for name, v in projection.to_columns().items()
        }
        centers = build_centers(frame, design, exact=True)
        return to_frame(slopes, [*(frame[key] for key in keys), *centers])

    fits = cells.apply(select_fit)
    rows = rows.join(fits, keys, inner=True)
    rows, residuals = residualize_rows(
        rows, keys, fits, compute_deviations(rows, design, exact=True)
    )
    return rows.with_columns(**dict(zip(variables, residuals)))
