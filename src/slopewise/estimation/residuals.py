"""Later passes: each row's fit under its group's solution, and the check for a changed source."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import polars as pl

from slopewise.engines import Aggregate, Expression, Order, Rows, Table
from slopewise.errors import SourceChangedError
from slopewise.estimation.centering import build_centers, compute_deviations, needs_exact_centers
from slopewise.estimation.design import Design
from slopewise.estimation.fixed_effects import solve_groups
from slopewise.estimation.matrix_products import residualize_rows
from slopewise.formulas.linalg import read_vector
from slopewise.formulas.ops import Lookup
from slopewise.formulas.residuals import Projection, RowFit, has_source_changed
from slopewise.numeric.arrays import Array, evaluate, ops, to_frame

type GroupFormula = Callable[[Lookup[Array]], Mapping[str, Array | float]]


def evaluate_groups(design: Design, formula: GroupFormula, groups: pl.DataFrame) -> pl.DataFrame:
    """The groups' internal keys, and a formula's columns."""
    keys = [groups[key] for key in design.model.keys]
    return to_frame(evaluate(formula, groups, fill_null=0.0), keys)


def join_groups(table: pl.DataFrame, per_group: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Each row of the table, in its order, joined to the row of its group."""
    if not keys:
        return table.join(per_group, how="cross", maintain_order="left")
    return table.join(per_group, keys, "left", nulls_equal=True, maintain_order="left")


def build_group_projections(
    design: Design, groups: pl.DataFrame, extra: GroupFormula | None = None
) -> pl.DataFrame:
    """Each group's `Projection`, and any `extra` columns."""

    def project(get: Lookup[Array]) -> dict[str, Array | float]:
        columns = Projection.from_solution(ops, solve_groups(design, get)).to_columns()
        return {**columns, **(extra(get) if extra else {})}

    projections = evaluate_groups(design, project, groups)
    return projections.drop("root_bread_0") if design.model.absorb else projections


def build_cell_projections(design: Design, cells: pl.DataFrame, *, exact: bool) -> pl.DataFrame:
    """With fixed effects, what depends on a row's cell. `root_bread_0` is null for an empty one."""
    model, root_bread = design.model, pl.when(pl.col("weight") > 0).then(pl.col("weight") ** -0.5)
    # With two fixed effects, a row's leverage on its own effects is not known.
    own = cells.select(
        *model.cell_keys, "singleton", root_bread_0=root_bread * (len(model.absorb) == 1)
    )
    return own.hstack(build_centers(cells, design, exact=exact))


def join_projections(
    rows: Rows,
    design: Design,
    cells: Table,
    groups: Table,
    *,
    exact: bool,
    extra: GroupFormula | None = None,
    centered_as: Design | None = None,
) -> tuple[Rows, Table]:
    """The rows with their group's `Projection` and their cell's centers, and the groups' columns.

    The centers are for rows with the types of `centered_as`, if those are not the fitted ones.
    """
    model, row_design = design.model, centered_as or design

    def build_columns(frame: pl.DataFrame) -> pl.DataFrame:
        projections = build_group_projections(design, frame, extra)
        if model.absorb or not model.intercept:
            return projections
        return projections.hstack(build_centers(frame, row_design, exact=exact))

    if model.absorb and not design.is_demeaned:
        own = cells.apply(partial(build_cell_projections, row_design, exact=exact))
        rows = rows.join(own, model.cell_keys)
    projections = groups.apply(build_columns)
    return rows.join(projections, model.keys), projections


def with_residuals(
    rows: Rows, design: Design, cells: Table, groups: Table, extra: GroupFormula | None = None
) -> Rows:
    """The rows with the columns of their `RowFit`, `leverage` and `squared_residual`.

    These are null in a dropped row. `extra` adds further columns of each row's group.
    """
    model, col = design.model, rows.ops.col
    exact = (
        model.intercept
        and not design.is_demeaned
        and cells.any(partial(needs_exact_centers, design))
    )
    rows, projections = join_projections(rows, design, cells, groups, exact=exact, extra=extra)
    deviations = [col(variable) for variable in model.variables]
    if design.is_demeaned:
        deviations = read_vector(col, "demeaned", len(deviations))
    elif model.intercept:
        deviations = compute_deviations(rows, design, exact=exact)
    rows, (*net, residual) = residualize_rows(rows, model.keys, projections, deviations)
    projection = Projection.from_columns(col, len(deviations))
    regressors, net_y = projection.normalize(net), residual + projection.lower[-1][-1] * net[-1]
    rows = rows.with_columns(**RowFit(1.0, regressors, residual, net[-1], net_y).to_columns())
    row = read_row_fit(rows, design)
    return rows.with_columns(leverage=row.leverage, squared_residual=row.squared_residual)


def get_weight(rows: Rows, design: Design) -> Expression:
    return 1.0 if design.model.weights is None else rows.ops.col("w")


def read_row_fit(rows: Rows, design: Design) -> RowFit[Expression]:
    """From rows `with_residuals`."""
    return RowFit.from_columns(rows.ops.col, design.spec.term_count, get_weight(rows, design))


def filter_used(rows: Rows) -> Rows:
    return rows.filter(~rows.ops.is_null(rows.ops.col("y")))


def sort_by_time(rows: Rows, design: Design) -> tuple[Rows, Order]:
    """The rows of each group by `order_by`, or in the source's order."""
    time = None if design.model.order_by is None else "time"
    return rows.sort_within_groups(design.model.keys, time)


def mark_period_starts(rows: Rows, order: Order) -> Rows:
    """Add `period_start`, which is null except in the first row of each time."""
    ops = rows.ops
    rows = rows.with_columns(previous_time=order.lag(ops.col("time"), 1))
    time, previous = ops.col("time"), ops.col("previous_time")
    is_start = ~ops.is_null(time) & (ops.is_null(previous) | ~(time == previous))
    return rows.with_columns(period_start=ops.null_unless(is_start, 1.0))


def get_check_sums(design: Design) -> dict[str, Aggregate]:
    """Sums that the first pass predicts, so that they tell whether the source has changed since."""
    if design.is_immutable:
        return {}
    return dict(
        check_count=("rows", "y"),
        check_rss=("sum", "squared_residual"),
        check_leverage=("sum", "leverage"),
    )


def join_checked(groups: Table, sums: Table, design: Design, *, only_used: bool = False) -> Table:
    """The groups joined to the sums of a later pass, which must include the `get_check_sums`."""

    def detect_change(get: Lookup[Array]) -> dict[str, Array]:
        solution = solve_groups(design, get)
        expected_count = get("n") if only_used else get("n") + get("n_dropped")
        differs = has_source_changed(
            ops, solution, rss=get("check_rss"), leverage_sum=get("check_leverage")
        )
        return {"changed": differs | (get("check_count") != expected_count)}

    joined = groups.join(sums, design.model.keys)
    if design.is_immutable:
        return joined
    if joined.any(lambda frame: evaluate(detect_change, frame, fill_null=0.0)["changed"]):
        raise SourceChangedError
    return joined.apply(lambda frame: frame.drop(get_check_sums(design)))


def add_group_sums(
    rows: Rows,
    design: Design,
    groups: Table,
    sums: Mapping[str, Aggregate],
    *,
    only_used: bool = False,
) -> Table:
    """The groups with further sums over rows `with_residuals`."""
    totals = rows.aggregate(design.model.keys, {**get_check_sums(design), **sums}).materialize()
    return join_checked(groups, totals, design, only_used=only_used)
