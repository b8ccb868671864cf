"""`shared_effects`: fixed effects that are common to all groups.

The groups are first fitted apart. The joint regression then runs on their residuals, in memory.
Afterwards each group's moments are those of y minus the shared effects.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from slopewise.engines import Rows, Table
from slopewise.errors import Option, SlopewiseError, SourceChangedError
from slopewise.estimation.design import Design
from slopewise.estimation.fixed_effects import solve_groups
from slopewise.estimation.residuals import filter_used, with_residuals
from slopewise.formulas.inference import ALIASING_TOLERANCE, Inference
from slopewise.formulas.linalg import (
    LDL,
    Symmetric,
    build_unit_vector,
    read_vector,
    residualize,
    to_columns,
)
from slopewise.formulas.ops import Lookup
from slopewise.formulas.vcov import (
    LEVERAGE_TOLERANCE,
    apply_bread,
    compute_sandwich_vcov,
    is_leverage_below_one,
)
from slopewise.formulas.vcov_cluster import compute_cluster_correction
from slopewise.formulas.vcov_hc import HcType, apply_leverage_adjustment
from slopewise.numeric.arrays import Array, evaluate, ops, to_array, to_frame
from slopewise.numeric.merging import read_moments

if TYPE_CHECKING:
    from slopewise.numeric.joint_regression import JointRegression

MAX_SHARED_LEVELS = 5_000
# CR3 holds a dense matrix of clusters by groups, and one of clusters by levels.
MAX_JACKKNIFE_ENTRIES = 50_000_000


def check_absorbed_levels(
    design: Design, load_cells: Callable[[], pl.DataFrame], groups: pl.DataFrame
) -> None:
    """Reject fixed effects that fit every row of every group, but that the groups could share."""
    if len(design.model.absorb) != 1 or groups.height < 2:
        return
    if (
        groups["n"].equals(groups["n_singletons"])
        and load_cells().filter(n=1)["cell0"].is_duplicated().any()
    ):
        name = design.column_infos["cell0"].name
        raise SlopewiseError(
            t"{Option('absorb', name)} gives each group its own effect for each value, and each "
            t"has one row, so nothing is left to fit; for effects that all groups share, use "
            t"{Option('shared_effects', name)}"
        )


def find_shared_levels(rows: Rows, design: Design) -> pl.DataFrame:
    """The values of the column among the used rows, each with its `level_index`."""
    levels = filter_used(rows).aggregate(["shared"], {"n": ("rows", "y")}).collect()
    if levels.height > MAX_SHARED_LEVELS:
        raise SlopewiseError(
            t"{Option('shared_effects', design.column_infos['shared'].name)} has "
            t"{levels.height:,} values, and at most {MAX_SHARED_LEVELS:,} are supported; use a "
            t"coarser column, such as the week in place of the day"
        )
    return levels.select("shared").sort("shared").with_columns(level_index=pl.int_range(pl.len()))


@np.errstate(all="ignore")
def fit_shared_effects(
    rows: Rows, design: Design, groups: pl.DataFrame, levels: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """From the groups' separate fits to their share of the joint one, and each level's effect."""
    from slopewise.numeric.joint_regression import JointRegression  # SciPy loads slowly

    model, size = design.model, design.spec.term_count

    def describe_fit(get: Lookup[Array]) -> dict[str, Array]:
        solution = solve_groups(design, get)
        rounding = solution.counts.weight * solution.precision.residual_rounding**2
        return {"rounding": rounding, **to_columns("root", [np.sqrt(b) for b in solution.bread])}

    separate = evaluate(describe_fit, groups, fill_null=0.0)
    roots = np.array(read_vector(separate.__getitem__, "root", size))
    # A group with `nonpositive_y` has no valid y, so it must not inform the effects.
    is_included = ((groups["n"] > 0) & (groups["n_nonpositive"] == 0)).to_numpy()
    table = _collect_rows(rows, design, groups, levels, is_included)
    group, level = (
        table[name].to_numpy().astype(np.intp) for name in ("group_index", "level_index")
    )
    root = np.ones(table.height) if model.weights is None else np.sqrt(to_array(table["w"]))
    scaled = [to_array(column) * root for column in table.select("residual", "^regressor_.*$")]
    shape = (max(groups.height, 1), max(levels.height, 1))
    joint = JointRegression(group, level, root, scaled[1:], shape)
    effects, shifts, residuals = joint.solve(scaled[0])

    rss = np.bincount(group, residuals * residuals, shape[0])
    df = table.height - np.count_nonzero(roots[:, is_included]) - joint.rank
    rounding = 100 * separate["rounding"][is_included].sum() + 1e-24 * (scaled[0] @ scaled[0])
    columns = dict(
        joint_df=df, joint_rss=rss.sum(), joint_rounding=rounding, raw_y_mean=groups["y_mean"]
    )
    aliased, moments = joint.find_aliased_directions(), read_moments(groups, model.variables)
    effects_vcov, meat_columns = _compute_meat(design, joint, table, residuals, df)
    columns |= meat_columns | _to_symmetric(aliased).to_columns("aliased")
    for term in range(1, size if table.height else 0):
        orthogonal = residualize(
            ops, moments.ldl.lower, build_unit_vector(term - 1, size - 1), "weight"
        )
        weights = (
            np.array([u * r for u, r in zip(orthogonal, roots[1:])])
            * is_included
            * (roots[term] > 0)
        )
        aliased_share = np.einsum("ig,ijg,jg->g", weights, aliased[1:, 1:], weights)
        weights *= aliased_share <= ALIASING_TOLERANCE * np.square(weights).sum(axis=0)
        columns[f"common_error_{term}"] = joint.compute_common_error(weights, effects_vcov)
    center_shift, *slope_shifts = (shift[: groups.height] * r for shift, r in zip(shifts, roots))
    moments.mean = [*moments.mean[:-1], moments.mean[-1] + center_shift]
    moments.ldl.lower[-1] = [b + shift for b, shift in zip(moments.ldl.lower[-1], slope_shifts)]
    moments.ldl.pivots[-1] = rss
    adjusted = moments.to_columns(model.variables)
    columns |= {name: v for name, v in adjusted.items() if groups[name].dtype.is_float()}
    arrays = {name: np.resize(np.asarray(v, float), groups.height) for name, v in columns.items()}
    effect_table = levels.select("shared", shared_effect=effects[: levels.height])
    return groups.with_columns(to_frame(arrays).get_columns()), effect_table


def _collect_rows(
    rows: Rows, design: Design, groups: pl.DataFrame, levels: pl.DataFrame, is_included: Array
) -> pl.DataFrame:
    """The used rows of the included groups, with their separate fits and their indexes."""
    indexed = Table(groups.with_row_index("group_index").filter(is_included))
    rows = with_residuals(
        filter_used(rows), design, indexed, indexed, lambda get: {"group_index": get("group_index")}
    )
    rows = rows.filter(rows.ops.col("group_index") >= 0).join(Table(levels), ["shared"])
    names = [name for name in rows.columns if name.startswith(("regressor_", "cluster"))]
    names += ["group_index", "level_index", "residual", *["w"] * (design.model.weights is not None)]
    table = rows.select(names).collect()
    if table.height != indexed.frame["n"].sum() or table["level_index"].has_nulls():
        raise SourceChangedError
    return table


def _compute_meat(
    design: Design, joint: JointRegression, table: pl.DataFrame, residuals: Array, df: int
) -> tuple[Array, dict[str, Array | float]]:
    """The effects' vcov; and each group's in its orthonormal basis, with df and leverage."""
    model, n, bread = design.model, table.height, joint.compute_bread()
    slope_leverage, inverse_df = np.zeros(joint.group_count), 1.0 / max(df, 1)
    (blocks, effects), factor = (bread, joint.inverse), float(residuals @ residuals) * inverse_df
    if model.robust:
        leverage, influential = joint.compute_leverages(bread)
        np.maximum.at(slope_leverage, joint.group, influential)
        residuals = np.where(leverage < 1.0 - LEVERAGE_TOLERANCE, residuals, 0.0)
    if model.cluster:
        cluster = table["cluster0"].rank("dense").to_numpy().astype(np.intp) - 1
        count = int(cluster.max(initial=0)) + 1
        if model.se == "cr3":
            _check_jackknife_size(design, count, max(joint.group_count, joint.level_count))
            residuals = joint.jackknife_residuals(residuals, cluster, count)
        blocks, effects = joint.compute_cluster_sandwich(residuals, cluster, count)
        factor = float(compute_cluster_correction(ops, np.array(count))) * (n - 1) * inverse_df
        df = count - 1
    elif model.robust:
        squares = apply_leverage_adjustment(ops, HcType.from_name(model.se), residuals**2, leverage)
        blocks, effects = joint.compute_hc_sandwich(squares)
        factor = n * inverse_df if model.se == "hc1" else 1.0
    columns = _to_symmetric(blocks * factor).to_columns("joint_meat")
    return effects * factor, columns | dict(test_df=df, slope_leverage=slope_leverage)


def _to_symmetric(blocks: Array) -> Symmetric[Array]:
    """The groups' blocks without the constant, whose coefficient is not identified."""
    return Symmetric.build(len(blocks) - 1, lambda i, j: blocks[i + 1, j + 1])


def _check_jackknife_size(design: Design, cluster_count: int, other_count: int) -> None:
    if cluster_count * other_count > MAX_JACKKNIFE_ENTRIES:
        raise SlopewiseError(
            t"{Option('shared_effects')} with {Option('se', 'cr3')} supports at most "
            t"{MAX_JACKKNIFE_ENTRIES:,} clusters times groups or levels, not {cluster_count:,} "
            t"times {other_count:,}; use {Option('se', 'cr1')}"
        )


def infer_shared_effects(design: Design, get: Lookup[Array]) -> Inference[Array]:
    """Each group's inference under the joint model, whose df and sigma it takes."""
    own, size, model = solve_groups(design, get), design.spec.term_count - 1, design.model
    aliased = Symmetric[Array].from_columns(get, "aliased", size)
    sxx = ops.where(aliased.diagonal[-1] > ALIASING_TOLERANCE, 0.0, own.sxx)
    is_exact = get("joint_rss") <= get("joint_rounding")
    solution = replace(
        own,
        mean=[*own.mean[:-1], get("raw_y_mean")],
        ldl=LDL(own.ldl.lower, [*own.ldl.pivots[:-2], sxx, own.rss]),
        df_residual=ops.where(own.counts.n > 1, get("joint_df"), 0.0),
        # The adjusted R² keeps the ratio of the group's own degrees of freedom.
        df_total=get("joint_df")
        * ops.null_unless(own.df_residual > 0, own.df_total / own.df_residual),
        precision=replace(
            own.precision,
            y_constant=own.precision.y_constant & is_exact,
            is_perfect_fit=is_exact,
            is_rss_imprecise=get("joint_rss") <= 1e4 * get("joint_rounding"),
        ),
        joint_rss=get("joint_rss"),
        aliased=apply_bread(ops, own, aliased),
    )
    leverage = get("slope_leverage")
    if model.cluster:
        leverage = ops.greatest(leverage, get("cluster_leverage"))
    vcov = compute_sandwich_vcov(
        ops,
        solution,
        Symmetric.from_columns(get, "joint_meat", size),
        small_sample_correction=1.0,
        df=get("test_df"),
        slope_defined=is_leverage_below_one(ops, solution, leverage),
    )
    if model.se == "cr3" and model.controls:
        vcov.unidentified = apply_bread(
            ops, own, Symmetric.from_columns(get, "unidentified", size + 1)
        )
    return Inference(ops, solution, vcov)


def subtract_shared_effects(
    rows: Rows, design: Design, effects: pl.DataFrame | None
) -> tuple[Rows, Design]:
    """For a later pass: the rows with y net of `shared_effect`, so that y is no longer in ticks."""
    if effects is None:
        return rows, design
    rows, col = rows.join(Table(effects), ["shared"]), rows.ops.col
    net_y = col("y") - rows.ops.coalesce(col("shared_effect"), 0.0)
    scales = design.scales | {"y": replace(design.scales["y"], exact=False)}
    return rows.with_columns(y=net_y), replace(design, scales=scales)
