"""Clustered standard errors, from the rows or from the moments of each cluster."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import polars as pl

from slopewise.engines import Aggregate, Rows, Table, build_sums
from slopewise.engines.polars import PolarsOps, PolarsRows
from slopewise.estimation.accumulation import accumulate_moments
from slopewise.estimation.design import Design
from slopewise.estimation.fixed_effects import (
    absorb_fixed_effects,
    get_singleton_count,
    solve_groups,
)
from slopewise.estimation.matrix_products import aggregate_outer_products
from slopewise.estimation.nesting import add_nested_df
from slopewise.estimation.residuals import (
    evaluate_groups,
    filter_used,
    get_check_sums,
    join_checked,
    join_groups,
    join_projections,
    read_row_fit,
    with_residuals,
)
from slopewise.estimation.vcov import VcovEstimator
from slopewise.formulas.linalg import Symmetric, read_vector, to_columns
from slopewise.formulas.moments import Moments, build_pseudo_observations
from slopewise.formulas.ols import Solution
from slopewise.formulas.ops import Lookup
from slopewise.formulas.residuals import Projection, fit_row
from slopewise.formulas.vcov import Vcov, apply_bread
from slopewise.formulas.vcov_cluster import (
    ClusterSums,
    compute_cluster_correction,
    compute_cluster_leverage,
    compute_cluster_vcov,
    compute_dfbeta,
    factorize_without_cluster,
    find_unidentified_directions,
)
from slopewise.formulas.vcov_hc import get_meat_size
from slopewise.model.options import Dummy, Model, is_same_column
from slopewise.numeric.arrays import Array, evaluate, ops, to_frame
from slopewise.numeric.merging import merge_moments

# If x rests on one cluster, that cluster's shares of the demeaned x and of the weight add up to
# about 1. Above this sum, the model is fitted again without the cluster.
MIN_DOMINANT_SHARE = 0.4


class ClusterVcov(VcovEstimator):
    """CR1 and CR3, by one or two columns."""

    def accumulate(self, rows: Rows, cells: Table, groups: Table) -> Table:
        design, keys = self.design, self.design.model.keys
        fitted = with_residuals(filter_used(rows), design, cells, groups)
        checks = get_check_sums(design)
        clusters = sum_clusters(fitted, design, design.model.cluster_keys, checks)
        if checks:
            totals = clusters.apply(lambda frame: _aggregate_frame(frame, keys, build_sums(checks)))
            groups = join_checked(groups, totals, design, only_used=True)
        return self.accumulate_from_clusters(clusters, groups, rows, fitted)

    def accumulate_from_clusters(
        self, clusters: Table, groups: Table, rows: Rows, labelled: Rows
    ) -> Table:
        """The same from `sum_clusters`. `labelled` are the used rows with `singleton`."""
        to_moments = partial(accumulate_moments, design=self.design, will_merge=True)
        return self._add_meat(clusters, groups, rows, to_moments, labelled)

    def accumulate_from_moments(self, moments: pl.DataFrame, cells: Table, groups: Table) -> Table:
        """The same from moments by cell and cluster, in which the cluster's sums are linear."""
        model, resolutions = self.design.model, self.design.spec.resolutions
        rows = PolarsRows(moments.lazy().filter(pl.col("n") > 0))
        # The centers stay floats here, whatever the columns' own types.
        as_floats = replace(self.design, scales={})
        parts = join_projections(
            rows, self.design, cells, groups, exact=True, centered_as=as_floats
        )[0].collect()
        labels = parts.select(*model.moment_keys, "weight", *["singleton"] * bool(model.absorb))
        clusters = to_frame(evaluate(self._sum_moments, parts), labels.get_columns())
        if model.absorb:
            sums = build_sums(clusters.drop(model.moment_keys).columns)
            clusters = _aggregate_frame(clusters, [*model.keys, *model.cluster_keys], sums)

        def merge_rows(rows: Rows, keys: Sequence[str]) -> Table:
            return Table(merge_moments(rows.collect(), keys, resolutions))

        labelled = PolarsRows(labels.lazy())
        return self._add_meat(Table(clusters), groups, rows, merge_rows, labelled)

    def _sum_moments(self, get: Lookup[Array]) -> dict[str, Array | float]:
        model, spec = self.design.model, self.design.spec
        moments = Moments.from_columns(ops, get, model.variables)
        projection = Projection.from_columns(get, spec.term_count)
        means = [
            (mean, correction) for mean, correction in zip(moments.mean, moments.mean_correction)
        ]
        if model.intercept:
            centers = zip(
                *(read_vector(get, name, len(means)) for name in ("center", "center_correction"))
            )
            means = [(a - center[0], b - center[1]) for (a, b), center in zip(means, centers)]
        at_means = fit_row(ops, projection, [a + b for a, b in means], moments.counts.weight)
        sums = ClusterSums.from_row(spec, at_means)
        # The other pseudo-observations are deviations, so their constant is 0.
        projection = replace(projection, root_bread=[0.0, *projection.root_bread[1:]])
        for row in build_pseudo_observations(moments.ldl)[:-1]:
            sums += ClusterSums.from_row(spec, fit_row(ops, projection, row.values, row.weight))
        singleton = get("singleton") if model.absorb else 0.0
        return sums.to_columns() | {"counted_rows": moments.counts.n - singleton}

    def _add_meat(
        self,
        clusters: Table,
        groups: Table,
        rows: Rows,
        to_moments: Callable[..., Table],
        labelled: Rows,
    ) -> Table:
        design, model = self.design, self.design.model
        groups = groups.join(clusters.apply(partial(_sum_multiway_meat, design)), model.keys)
        if not model.absorb:
            return groups
        for key, column in zip(model.cluster_keys, model.cluster):
            if not all(is_same_column(column, absorbed) for absorbed in model.absorb):
                groups = flag_single_cluster(rows, design, groups, clusters, key, to_moments)
        return add_nested_df(labelled, design, groups)

    def compute_vcov(self, solution: Solution[Array], get: Lookup[Array]) -> Vcov[Array]:
        design, size = self.design, get_meat_size(solution.spec)
        vcov = compute_cluster_vcov(
            ops,
            solution,
            Symmetric.from_columns(get, "meat", size),
            cluster_count=get("cluster_count"),
            max_leverage=get("cluster_leverage"),
            n_singletons=get_singleton_count(design, get),
            df_nested=get("df_nested") if design.model.absorb else 0.0,
        )
        if _tracks_unidentified(design):
            directions = Symmetric[Array].from_columns(get, "unidentified", size)
            vcov.unidentified = apply_bread(ops, solution, directions)
        return vcov


def sum_clusters(
    rows: Rows, design: Design, cluster_keys: Sequence[str], extra: dict[str, Aggregate]
) -> Table:
    """Each cluster's `ClusterSums`, weight and `counted_rows`, from used rows `with_residuals`."""
    row = read_row_fit(rows, design)
    terms = to_columns("score", ClusterSums.from_row(design.spec, row).score)
    sums = build_sums(terms) | extra
    sums["weight"] = ("rows", "y") if design.model.weights is None else ("sum", "w")
    sums["counted_rows"] = ("rows", "y")
    if design.model.absorb:
        terms["counted_rows"] = 1.0 - rows.ops.col("singleton")
        sums["counted_rows"] = ("sum", "counted_rows")
    keys = [*design.model.keys, *cluster_keys]
    rows, regressors = rows.with_columns(**terms), row.get_reported_regressors(design.spec)
    return aggregate_outer_products(rows, keys, sums, "hat", regressors, row.weight)


def get_cluster_ways(cluster_keys: Sequence[str]) -> list[tuple[float, Sequence[str]]]:
    """The sign and keys of each term of multiway clustering: V(a) + V(b) − V(a and b)."""
    if len(cluster_keys) == 1:
        return [(1.0, cluster_keys)]
    return [(-1.0, cluster_keys), *((1.0, [key]) for key in cluster_keys)]


def _aggregate_frame(
    frame: pl.DataFrame, keys: Sequence[str], sums: dict[str, Aggregate]
) -> pl.DataFrame:
    return PolarsRows(frame.lazy()).aggregate(keys, sums).collect()


def _tracks_unidentified(design: Design) -> bool:
    """The jackknife has no variance for a control that rests on one cluster. CR1 reports one."""
    model = design.model
    is_contrast = isinstance(model.x, Dummy)  # whose differences all follow the rule for a slope
    return (model.se == "cr3" or is_contrast) and bool(model.controls)


def _sum_multiway_meat(design: Design, clusters: pl.DataFrame) -> pl.DataFrame:
    """Each group's meat, its fewest clusters and their largest leverage over the ways."""
    model, ways = design.model, []
    sums = build_sums(clusters.drop(*model.keys, *model.cluster_keys).columns)
    for sign, keys in get_cluster_ways(model.cluster_keys):
        is_finest = keys == model.cluster_keys
        merged = clusters if is_finest else _aggregate_frame(clusters, [*model.keys, *keys], sums)
        ways.append(_sum_meat(design, merged).with_columns(sign=sign))
    return combine_cluster_ways(model, ways)


def combine_cluster_ways(model: Model, ways: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Scale each way's `meat_` columns by its `sign` and its cluster correction, and add them."""
    count = pl.col("cluster_count").cast(pl.Float64)
    # pyfixest gives every way the fewest clusters. CR1 without fixed effects follows statsmodels.
    if len(ways) > 1 and (model.absorb or model.se == "cr3"):
        count = count.min().over(model.keys) if model.keys else count.min()
    meat = pl.selectors.starts_with("meat_")
    factor = pl.col("sign") * compute_cluster_correction(PolarsOps, count)
    scaled = pl.concat(ways).with_columns(meat.as_expr() * factor).drop("sign")
    if len(ways) == 1:
        return scaled
    sums = build_sums(scaled.drop(model.keys).columns)
    sums |= dict(
        cluster_count=("min", "cluster_count"), cluster_leverage=("max", "cluster_leverage")
    )
    return _aggregate_frame(scaled, model.keys, sums)


def _sum_meat(design: Design, clusters: pl.DataFrame) -> pl.DataFrame:
    """One way's sums of the products of the clusters' influences."""
    keys, spec, size = design.model.keys, design.spec, get_meat_size(design.spec)

    def compute_influence(get: Lookup[Array]) -> dict[str, Array | float]:
        sums = ClusterSums.from_columns(get, size)
        others = factorize_without_cluster(ops, sums)
        influence = compute_dfbeta(ops, sums, others) if design.model.se == "cr3" else sums.score
        return to_columns("influence", influence) | dict(
            cluster_leverage=compute_cluster_leverage(spec, others),
            cluster_count=ops.where(get("counted_rows") > 0, 1.0, 0.0),
            min_pivot=reduce(ops.least, others.pivots),
        )

    def find_directions(get: Lookup[Array]) -> dict[str, Array | float]:
        others = factorize_without_cluster(ops, ClusterSums.from_columns(get, size))
        return find_unidentified_directions(ops, others).to_columns("unidentified")

    influences = evaluate_groups(design, compute_influence, clusters)
    rows, vector = PolarsRows(influences.lazy()), read_vector(pl.col, "influence", size)
    sums = build_sums(["cluster_count"])
    sums["cluster_leverage"] = ("max", "cluster_leverage")
    totals = aggregate_outer_products(rows, keys, sums, "meat", vector, 1.0).frame
    if not _tracks_unidentified(design):
        return totals
    singular = clusters.filter(influences["min_pivot"] == 0.0)
    directions = evaluate_groups(design, find_directions, singular)
    sums = build_sums(directions.drop(keys).columns)
    return join_groups(totals, _aggregate_frame(directions, keys, sums), keys)


def flag_single_cluster(
    rows: Rows,
    design: Design,
    groups: Table,
    clusters: Table,
    key: str,
    to_moments: Callable[..., Table],
) -> Table:
    """Set `cluster_leverage` to 1 where x is collinear once one cluster is left out.

    Demeaning by a fixed effect that crosses the clusters spreads x over all of them, as with one
    treated unit in a difference in differences. So each dominant cluster is really left out.
    """
    keys, size = design.model.keys, get_meat_size(design.spec)
    # One more key numbers a group's dominant clusters, so that all the refits share their passes.
    refit = replace(design, model=replace(design.model, by=(*design.model.by, len(keys))))

    def compute_leverage(get: Lookup[Array]) -> dict[str, Array]:
        others = factorize_without_cluster(ops, ClusterSums.from_columns(get, size))
        return {"leverage": compute_cluster_leverage(design.spec, others)}

    def find_dominant(frame: pl.DataFrame) -> pl.DataFrame:
        if len(design.model.cluster) > 1:
            frame = _aggregate_frame(
                frame,
                [*keys, key],
                build_sums(frame.drop(*keys, *design.model.cluster_keys).columns),
            )
        # The trace of a cluster's hat matrix bounds its leverage, and rules out nearly all.
        trace = pl.sum_horizontal(f"hat_{index}_{index}" for index in range(size))
        share = pl.col("weight") / (pl.col("weight").sum().over(keys) if keys else pl.sum("weight"))
        frame = frame.with_columns(share=share).filter(pl.col("share") + trace > MIN_DOMINANT_SHARE)
        leverage = pl.Series(evaluate(compute_leverage, frame, fill_null=0.0)["leverage"])
        dominant = frame.filter(pl.col("share") + leverage > MIN_DOMINANT_SHARE)
        rank = pl.col("weight").rank("ordinal").over(keys or pl.lit(0)).cast(pl.Int64)
        return dominant.select(*keys, dominant_rank=rank, excluded=key, anchor=1.0)

    def detect_collinearity(get: Lookup[Array]) -> dict[str, Array]:
        return {"rests_on_one_cluster": ops.where(solve_groups(design, get).sxx > 0.0, 0.0, 1.0)}

    def find_flags(frame: pl.DataFrame) -> pl.DataFrame:
        flags = evaluate_groups(design, detect_collinearity, frame)
        return _aggregate_frame(
            flags, keys, {"rests_on_one_cluster": ("max", "rests_on_one_cluster")}
        )

    def apply_flags(frame: pl.DataFrame) -> pl.DataFrame:
        leverage = pl.max_horizontal("cluster_leverage", "rests_on_one_cluster")
        return frame.with_columns(cluster_leverage=leverage).drop("rests_on_one_cluster")

    dominant = clusters.apply(find_dominant)
    if not dominant.any(lambda frame: frame["anchor"] > 0):
        return groups
    # The anchor joins the rows to every dominant cluster even if there are no keys.
    others = rows.with_columns(anchor=1.0).join(dominant, [*keys, "anchor"], inner=True)
    others = others.filter(~(rows.ops.col(key) == rows.ops.col("excluded")))
    # Named after the join, since a contrast's rows hold their category under this key's name.
    others = others.with_columns(**{refit.model.keys[-1]: rows.ops.col("dominant_rank")})
    _, refitted = absorb_fixed_effects(refit, to_moments(others, keys=refit.model.cell_keys))
    return groups.join(refitted.apply(find_flags), keys).apply(apply_flags)
