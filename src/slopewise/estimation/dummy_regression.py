"""The adjusted contrast: a fit on the controls and a dummy for each category but the reference."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from slopewise.engines import Aggregate, ColumnBinder, Expression, Rows, Table, build_sums
from slopewise.errors import SourceChangedError
from slopewise.estimation.accumulation import accumulate_moments
from slopewise.estimation.categories import compute_mean_dfbeta, scale_meat
from slopewise.estimation.design import Design, build_design
from slopewise.estimation.dummies import join_dummies
from slopewise.estimation.estimates import fit_tables
from slopewise.estimation.fixed_effects import absorb_fixed_effects, solve_groups
from slopewise.estimation.inference import get_vcov_estimator
from slopewise.estimation.residuals import (
    add_group_sums,
    evaluate_groups,
    filter_used,
    get_weight,
    join_groups,
    read_row_fit,
    with_residuals,
)
from slopewise.estimation.vcov_cluster import (
    MIN_DOMINANT_SHARE,
    combine_cluster_ways,
    get_cluster_ways,
)
from slopewise.formulas.contrast import ALIASING_TOLERANCE, DummyCoefficient
from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import Symmetric, dot, read_vector, solve_upper, to_columns
from slopewise.formulas.ols import Solution
from slopewise.formulas.ops import Lookup
from slopewise.formulas.residuals import Projection
from slopewise.formulas.vcov import LEVERAGE_TOLERANCE
from slopewise.formulas.vcov_cluster import ClusterSums, compute_dfbeta, factorize_without_cluster
from slopewise.formulas.vcov_hc import HcType, apply_leverage_adjustment, get_meat_size
from slopewise.model.options import Dummy, is_same_column
from slopewise.model.scales import ColumnInfo
from slopewise.numeric.arrays import Array, evaluate, ops
from slopewise.numeric.segments import sort_by_keys


@dataclass(frozen=True, eq=False)
class DummyRegression:
    design: Design
    # The reference, then the category of each dummy.
    categories: pl.Series
    cells: pl.DataFrame
    # With `unidentified_{i}` above 0 where the i-th difference rests on one row or cluster.
    groups: pl.DataFrame

    @property
    def dummy_count(self) -> int:
        """Without a second category, the one dummy is 0 throughout."""
        return max(len(self.categories) - 1, 1)

    @property
    def dummies(self) -> tuple[str, ...]:
        return self.design.model.variables[-self.dummy_count - 1 : -1]

    def encode_rows(self, rows: Rows) -> Rows:
        """The rows with their dummies and `is_reference`, which are null in a dropped row."""
        names, col = ["is_reference", *self.dummies], rows.ops.col
        rows = join_dummies(rows, self.categories, names)
        is_used = ~rows.ops.is_null(col("y")) & ~rows.ops.is_null(col("is_reference"))
        return rows.with_columns(
            **{n: rows.ops.null_unless(is_used, col(n)) for n in (*names, "y")}
        )

    def with_residuals(self, rows: Rows) -> Rows:
        """From prepared rows, the used ones with their dummies and residuals."""
        rows = filter_used(self.encode_rows(rows))
        return with_residuals(rows, self.design, Table(self.cells), Table(self.groups))

    def read_again(self, rows: Rows, design: Design) -> Rows:
        """The same for a later call, which has checked that the source is unchanged."""
        rows, design = (
            self.with_residuals(rows),
            replace(self.design, is_immutable=design.is_immutable),
        )
        add_group_sums(rows, design, Table(self.groups), {"seen": ("rows", "y")}, only_used=True)
        return rows

    def solve(self, get: Lookup[Array]) -> tuple[Solution[Array], list[DummyCoefficient[Array]]]:
        solution = solve_groups(self.design, get)
        # Any dummy may be dropped, even the one that is x.
        rank = solution.control_rank + ops.where(solution.sxx > 0.0, 1.0, 0.0)
        solution.df_residual = ops.greatest(solution.df_total - rank, 0.0)
        indexes = range(solution.spec.control_count + 1)[-self.dummy_count :]
        return solution, [DummyCoefficient.from_solution(ops, solution, i) for i in indexes]

    def infer_differences(self, get: Lookup[Array]) -> Iterator[Inference[Array]]:
        solution, coefficients = self.solve(get)
        vcov = get_vcov_estimator(self.design).compute_vcov(solution, get)
        for index, coefficient in enumerate(coefficients):
            is_defined = vcov.slope_defined
            if self.dummy_count > 1:
                is_defined = (vcov.df > 0) & (get(f"unidentified_{index}") == 0.0)
            yield Inference(ops, coefficient.solution, coefficient.transform_vcov(vcov, is_defined))


def fit_dummies(
    rows: Rows, design: Design, categories: pl.Series, row_count: float
) -> DummyRegression:
    """The regression of a contrast whose first pass used `row_count` rows."""
    model, count = design.model, max(len(categories) - 1, 1)
    *dummies, x = (Dummy(design.key_names[-1], index + 1) for index in range(count))
    controls = (*model.controls, *dummies)
    model = replace(model, x=x, by=model.by[:-1], controls=controls, categorical=False)
    dummy_info = ColumnInfo(design.key_names[-1], pl.Float64())
    column_infos = {f"raw_{v}": dummy_info for v in model.variables} | design.column_infos
    design = replace(build_design(model, column_infos), is_immutable=design.is_immutable)
    fit = DummyRegression(design, categories, pl.DataFrame(), pl.DataFrame())
    cells, groups = fit_tables(fit.encode_rows(rows), design)
    if groups.frame["n"].sum() != row_count:
        raise SourceChangedError
    fit = replace(fit, cells=cells.frame, groups=sort_by_keys(groups.frame, model.keys))
    flags = [pl.DataFrame(schema=to_columns("unidentified", [pl.Float64] * count))]
    if count > 1 and model.cluster:
        flags += _flag_single_clusters(rows, fit)
    elif count > 1 and model.robust:
        flags += _flag_single_rows(rows, fit)
    names = flags[0].columns
    flagged = fit.groups.with_columns(**dict.fromkeys(names, 0.0))
    for frame in flags[1:]:
        frame = join_groups(fit.groups.select(*model.keys, "n"), frame, model.keys)
        flagged = flagged.with_columns(pl.col(name) + frame[name].fill_null(0.0) for name in names)
    return replace(fit, groups=flagged)


def _compute_partial_leverages(rows: Rows, fit: DummyRegression) -> tuple[Rows, list[Expression]]:
    """For each dummy, a row's share of its coefficient's classical variance, before scaling."""
    binder, count = ColumnBinder(fit.with_residuals(rows)), fit.dummy_count
    projection = Projection.from_columns(rows.ops.col, fit.design.spec.term_count)
    regressors = zip(read_row_fit(rows, fit.design).regressors, projection.root_bread)
    lower = [row[len(projection.lower) - 1 - count :] for row in projection.lower[-count - 1 : -1]]
    influences = solve_upper(lower, [a * b for a, b in regressors][-count:], binder)
    return binder.rows, [get_weight(rows, fit.design) * value * value for value in influences]


def _flag_single_rows(rows: Rows, fit: DummyRegression) -> Iterator[pl.DataFrame]:
    """Flag the differences that a row with leverage 1 influences."""
    if not (fit.groups["any_leverage"] > 1.0 - LEVERAGE_TOLERANCE).any():
        return
    rows, leverages = _compute_partial_leverages(rows, fit)
    roots = read_vector(rows.ops.col, "root_bread", fit.design.spec.term_count)[-fit.dummy_count :]
    tests = (value > ALIASING_TOLERANCE * root * root for value, root in zip(leverages, roots))
    flags = to_columns("unidentified", [rows.ops.where(test, 1.0, 0.0) for test in tests])
    rows = rows.filter(rows.ops.col("leverage") > 1.0 - LEVERAGE_TOLERANCE).with_columns(**flags)
    yield rows.aggregate(fit.design.model.keys, build_sums(flags)).collect()


def _flag_single_clusters(rows: Rows, fit: DummyRegression) -> Iterator[pl.DataFrame]:
    """`flag_single_cluster` for every dummy: refit without each dominant cluster."""
    design, model, keys = fit.design, fit.design.model, fit.design.model.keys

    def detect_aliasing(get: Lookup[Array]) -> dict[str, Array]:
        aliased = (c.solution.precision.x_constant for c in fit.solve(get)[1])
        return to_columns("unidentified", [ops.where(flag, 1.0, 0.0) for flag in aliased])

    def get_share(name: str) -> pl.Expr:
        return (pl.col(name) / pl.col(name).sum().over(keys or pl.lit(0))).fill_nan(0.0)

    for key, column in zip(model.cluster_keys, model.cluster):
        if all(is_same_column(column, absorbed) for absorbed in model.absorb):
            continue
        fitted, leverages = _compute_partial_leverages(rows, fit)
        terms, indicators = to_columns("partial", leverages), ["is_reference", *fit.dummies]
        fitted = fitted.with_columns(**terms, size=get_weight(rows, design))
        sums = fitted.aggregate([*keys, key], build_sums([*terms, *indicators, "size"])).collect()
        dominant = sums.filter(
            (pl.max_horizontal(map(get_share, terms)) + get_share("size") > MIN_DOMINANT_SHARE)
            | (pl.max_horizontal(map(get_share, indicators)) == 1.0)
        )
        rank = pl.col("size").rank("ordinal").over(keys or pl.lit(0))
        for excluded in dominant.select(*keys, excluded=key, rank=rank).partition_by("rank"):
            others = fit.encode_rows(rows).join(Table(excluded.drop("rank")), keys, inner=True)
            others = others.filter(~(rows.ops.col(key) == rows.ops.col("excluded")))
            moments = accumulate_moments(others, design, model.cell_keys, will_merge=True)
            refitted = absorb_fixed_effects(design, moments)[1].frame
            yield evaluate_groups(design, detect_aliasing, refitted)


def estimate_reference_vcov(
    rows: Rows, design: Design, fit: DummyRegression, references: pl.DataFrame
) -> dict[str, Array]:
    """The robust variance of the reference's unadjusted mean, and `covariance_{i}` with each dummy.

    `references` are the reference's cells.
    """
    model, col, count = fit.design.model, rows.ops.col, fit.dummy_count
    means = references.select(*model.keys, mean="y_mean", inverse_weight=1 / pl.col("weight"))
    means = means if model.keys or means.height else means.clear(1)
    rows = fit.read_again(rows, design).join(Table(means), model.keys)
    row = read_row_fit(rows, fit.design)
    share = rows.ops.coalesce(row.weight * col("inverse_weight") * col("is_reference"), 0.0)
    score = rows.ops.coalesce(share * (col("y") - col("mean")), 0.0)
    if model.cluster:
        terms = ClusterSums.from_row(fit.design.spec, row).to_columns()
        rows = rows.with_columns(**terms, score=score, leverage=share)
        sums = _sum_cluster_meat(rows, fit, build_sums([*terms, "score", "leverage"]))
    else:
        hc, one = HcType[Expression].from_name(model.se), 1.0 + 0.0 * share
        adjust = partial(apply_leverage_adjustment, rows.ops, hc, one)
        score = score * rows.ops.sqrt(adjust(share))
        has_residual = col("leverage") < 1.0 - LEVERAGE_TOLERANCE
        adjustment = rows.ops.sqrt(adjust(col("leverage")))
        cross = rows.ops.where(has_residual, score * row.weight * row.residual * adjustment, 0.0)
        terms = to_columns("meat", [col("scores") * value for value in row.regressors[-count:]])
        rows = rows.with_columns(scores=cross, meat_own=score * score).with_columns(**terms)
        sums = rows.aggregate(model.keys, build_sums([*terms, "meat_own"])).collect()

    def compute_vcov(get: Lookup[Array]) -> dict[str, Array | float]:
        solution, coefficients = fit.solve(get)
        factor = scale_meat(fit.design, solution, get, Symmetric([[1.0]])).matrix[0, 0]
        meat = zip(read_vector(get, "meat", count), solution.bread[-count:])
        crosses = [factor * value * ops.sqrt(bread) for value, bread in meat]
        covariances = [dot(c.weights[-count:], crosses) for c in coefficients]
        return dict(variance=factor * get("meat_own")) | to_columns("covariance", covariances)

    groups = join_groups(fit.groups, sums.select(*model.keys, "^meat_.*$"), model.keys)
    return evaluate(compute_vcov, groups.with_columns(max_leverage=0.0), fill_null=0.0)


def _sum_cluster_meat(rows: Rows, fit: DummyRegression, sums: dict[str, Aggregate]) -> pl.DataFrame:
    """The products of each cluster's influence on the reference's mean with that on the fit."""
    model, size, ways = fit.design.model, get_meat_size(fit.design.spec), []
    on_mean = compute_mean_dfbeta() if model.se == "cr3" else pl.col("score")

    def compute_influence(get: Lookup[Array]) -> dict[str, Array | float]:
        cluster = ClusterSums.from_columns(get, size)
        if model.se == "cr3":
            cluster.score = compute_dfbeta(ops, cluster, factorize_without_cluster(ops, cluster))
        return to_columns("meat", cluster.score[-fit.dummy_count :])

    rows = rows.aggregate([*model.keys, *model.cluster_keys], sums).cache()
    for sign, keys in get_cluster_ways(model.cluster_keys):
        clusters = rows.aggregate([*model.keys, *keys], sums).collect()
        meat = clusters.select(*model.keys, on_mean=on_mean).with_columns(
            **evaluate(compute_influence, clusters), meat_own="on_mean"
        )
        totals = meat.group_by(model.keys or pl.lit(0)).agg(
            (pl.col("^meat_.*$") * pl.col("on_mean")).sum(),
            cluster_count=pl.len(),
            cluster_leverage=0.0,
        )
        ways.append(totals.with_columns(sign=sign))
    return combine_cluster_ways(model, ways)
