"""The passes behind `diagnose`, `augment` and the smearing of `predict`."""

from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from slopewise.engines import ColumnBinder, Rows, Table, build_sums
from slopewise.estimation.design import Design, resolve_name_conflicts
from slopewise.estimation.inference import infer_groups
from slopewise.estimation.residuals import (
    add_group_sums,
    evaluate_groups,
    filter_used,
    mark_period_starts,
    read_row_fit,
    sort_by_time,
    with_residuals,
)
from slopewise.formulas import diagnostics
from slopewise.formulas.inference import Inference
from slopewise.formulas.ops import Lookup
from slopewise.formulas.prediction import compute_smearing_terms, estimate_smearing
from slopewise.numeric.arrays import Array, ops

AUGMENT_COLUMNS = ("fitted", "residual", "leverage", "studentized", "cooks_d")


def _with_group_columns(
    rows: Rows,
    design: Design,
    cells: pl.DataFrame,
    groups: pl.DataFrame,
    formula: Callable[[Inference[Array]], Mapping[str, Array | float]],
) -> Rows:
    return with_residuals(
        rows, design, Table(cells), Table(groups), lambda get: formula(infer_groups(design, get))
    )


def diagnose(
    rows: Rows, design: Design, cells: pl.DataFrame, groups: pl.DataFrame, *, ordered: bool
) -> pl.DataFrame:
    """The diagnostics of each group, in no particular order."""
    model, col = design.model, rows.ops.col
    if ordered:
        rows, order = sort_by_time(filter_used(rows).select(design.row_columns), design)
    binder = ColumnBinder(
        _with_group_columns(rows, design, cells, groups, diagnostics.compute_row_scales)
    )
    row = read_row_fit(rows, design)
    z = diagnostics.standardize_residual(binder, row, col)
    terms = diagnostics.compute_residual_terms(binder, design.spec, row, z, col)
    rows, sums = binder.rows.with_columns(**terms), build_sums(terms)
    if ordered:
        rows = rows.with_columns(step=z - order.lag(z, 1), period_start=col("y"))
        rows = rows.with_columns(squared_steps=col("step") * col("step"))
        rows = rows if model.order_by is None else mark_period_starts(rows, order)
        sums |= dict(squared_steps=("sum", "squared_steps"), periods=("count", "period_start"))

    def compute_columns(get: Lookup[Array]) -> dict[str, Array]:
        inference, n = infer_groups(design, get), get("n")
        columns = diagnostics.compute_diagnostics(inference, get, is_weighted="log_weight" in terms)
        if ordered:  # rows that tie in time have no order, and so no statistic
            is_defined = (inference.rss > 0.0) & (get("periods") == n)
            columns["durbin_watson"] = ops.null_unless(is_defined, get("squared_steps") / n)
        return columns

    totals = add_group_sums(rows, design, Table(groups), sums, only_used=ordered)
    return evaluate_groups(design, compute_columns, totals.frame)


def with_influence(rows: Rows, design: Design, cells: pl.DataFrame, groups: pl.DataFrame) -> Rows:
    """The rows with the `AUGMENT_COLUMNS`, null in a dropped row or a group without a fit."""
    binder = ColumnBinder(
        _with_group_columns(rows, design, cells, groups, diagnostics.compute_influence_scales)
    )
    col, row = rows.ops.col, read_row_fit(rows, design)
    leverage = col("leverage")
    if len(design.model.absorb) == 2 or design.spec.has_shared_effects:
        leverage = rows.ops.null_unless(leverage < 0.0, 0.0)  # not known
    y = col("y") + col("shared_effect") if design.spec.has_shared_effects else col("y")
    columns = diagnostics.compute_row_influence(binder, row, y, leverage, col)
    return binder.rows.with_columns(**columns)


def augment(
    rows: Rows, design: Design, cells: pl.DataFrame, groups: pl.DataFrame, source_columns: list[str]
) -> Any:
    """The `source_columns`, which the rows carry, and the `AUGMENT_COLUMNS`."""
    names = {f"own{index}": name for index, name in enumerate(source_columns)}
    if design.model.wide_role:
        (names["key0"],) = resolve_name_conflicts(source_columns, design.key_names[:1]).values()
    names |= resolve_name_conflicts(source_columns, AUGMENT_COLUMNS)
    return with_influence(rows.with_row_index(), design, cells, groups).export(names)


def compute_smearing(
    rows: Rows, design: Design, cells: pl.DataFrame, groups: pl.DataFrame
) -> pl.DataFrame:
    """The columns of each group's `Smearing`."""
    terms = compute_smearing_terms(rows.ops, rows.ops.col("residual"))
    rows = with_residuals(rows, design, Table(cells), Table(groups)).with_columns(**terms)
    totals = add_group_sums(rows, design, Table(groups), build_sums(terms)).frame
    return evaluate_groups(
        design, lambda get: estimate_smearing(infer_groups(design, get), get).to_columns(), totals
    )


def confirm_rows(rows: Rows, design: Design, cells: pl.DataFrame, groups: pl.DataFrame) -> None:
    """Raise SourceChangedError unless these are the rows that were fitted."""
    add_group_sums(
        with_residuals(rows, design, Table(cells), Table(groups)), design, Table(groups), {}
    )
