"""The passes behind a contrast's robust F test, where the categories' estimates are dependent."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl

from slopewise.engines import ColumnBinder, Expression, Rows, Table, build_sums
from slopewise.estimation import categories
from slopewise.estimation.design import Design
from slopewise.estimation.dummy_regression import DummyRegression
from slopewise.estimation.residuals import filter_used, join_groups, read_row_fit
from slopewise.estimation.vcov_cluster import get_cluster_ways
from slopewise.formulas import anova
from slopewise.formulas.across import equality_test
from slopewise.formulas.linalg import Symmetric, add_all, dot, read_vector, to_columns
from slopewise.formulas.ops import divide
from slopewise.formulas.segments import Segments
from slopewise.numeric.arrays import evaluate, to_array
from slopewise.numeric.segments import find_segment_starts

# The number of entries of a covariance matrix that are held at a time.
_BLOCK_ENTRIES = 2_000_000


def summarize_mean_vcov(rows: Rows, design: Design, cells: pl.DataFrame) -> list[anova.VcovSummary]:
    """Of clustered unadjusted means, for each group that has rows."""
    keys, used = design.model.keys, cells.filter(pl.col("n") > 0)
    indexes = used.select(*keys, cell=pl.int_range(pl.len()))
    groups, ways = Segments(find_segment_starts(used, keys[:-1]), used.height), []
    for _, way, parts in categories.sum_category_clusters(rows, design, cells):
        unit = pl.col("unit").first().over(*keys[:-1], *way)
        parts = parts.with_row_index("unit").with_columns(
            unit, dfbeta=categories.compute_mean_dfbeta()
        )
        parts = join_groups(parts, indexes, keys)
        ways.append(_summarize_parts(parts, used["weight"].to_numpy(), groups))
    return ways


def _summarize_parts(
    parts: pl.DataFrame, weights: np.ndarray, groups: Segments
) -> anova.VcovSummary:
    """A part is a cluster's rows in one category. M is the vcov of the means about their mean."""
    from scipy import sparse

    cell, unit, share, dfbeta = (
        parts[c].to_numpy() for c in ("cell", "unit", "leverage", "dfbeta")
    )
    size, n = len(weights), np.bincount(cell)
    sums = dict(
        n=n, jackknife=np.bincount(cell, dfbeta**2), squared_leverage=np.bincount(cell, share**2)
    )
    variance, df = evaluate(categories.compute_jackknife_variance, sums).values()
    scale = np.sqrt(weights * (n - 1) / n)
    scores = sparse.csr_array((dfbeta * scale[cell], (cell, unit)), (size, len(cell)))
    # The unit vector along which all of a group's means move together.
    common = np.sqrt(weights / groups.repeat(groups.sum(weights)))
    projected = scores @ (scores.T @ common)
    total, common_variance = groups.sum(weights * variance), groups.sum(common * projected)
    step, by_unit = max(_BLOCK_ENTRIES // groups.sizes.max(), 1), scores.T.tocsr()
    blocks = (scores[start : start + step] @ by_unit for start in range(0, size, step))
    squares = groups.sum(np.concatenate([_sum_row_squares(block) for block in blocks]))
    _, _, df_independent = equality_test(
        np.zeros(size), weights=weights, variances=variance, df=df, starts=groups.starts
    )
    group_share = share * (common * common)[cell]
    squared_shares = np.bincount(cell, group_share * np.bincount(unit, group_share)[unit])
    return anova.VcovSummary(
        trace=np.where(total - common_variance > 1e-11 * total, total - common_variance, np.nan),
        squared_norm=np.abs(squares - 2 * groups.sum(projected**2) + common_variance**2),
        unit_count=groups.sum(np.bincount(cell, unit == np.arange(len(unit)), size)),
        # The effective number of clusters, less one.
        df_per_direction=1 / groups.sum(squared_shares) - 1,
        df_total=df_independent,
    )


def _sum_row_squares(block: Expression) -> np.ndarray:
    block.data **= 2  # in place, since `power` would sort the indexes first
    return block.sum(axis=1)


def summarize_dummy_vcov(
    rows: Rows, design: Design, fit: DummyRegression
) -> list[anova.VcovSummary]:
    """Of adjusted differences, for each group."""
    model, count, ways = fit.design.model, fit.dummy_count, []
    rows, col = fit.read_again(rows, design), rows.ops.col
    row = read_row_fit(rows, fit.design)
    scores = to_columns("score", [row.weight * row.residual * u for u in row.regressors[-count:]])
    rows = rows.with_columns(**scores)
    for units in (
        _build_cluster_units(rows, fit) if model.cluster else [_build_row_units(rows, fit)]
    ):
        binder = ColumnBinder(units)
        terms = anova.compute_unit_terms(
            binder,
            read_vector(col, "score", count),
            partial_leverage=col("partial_leverage"),
            self_leverage=col("self_leverage"),
            leverage=col("leverage"),
            absorb_count=len(model.absorb),
        )
        totals = (
            binder.rows.with_columns(**terms).aggregate(model.keys, build_sums(terms)).collect()
        )
        sums = join_groups(fit.groups.select(*model.keys, "n"), totals, model.keys)
        get_sum = partial(lambda frame, name: to_array(frame[name]), sums)
        ways.append(anova.summarize_unit_terms(get_sum, count, len(model.absorb)))
    return ways


def _list_intercepts(fit: DummyRegression) -> Iterator[tuple[Sequence[str], Table]]:
    """The keys of each kind of intercept, and the `bread` of each: 1 over its weight."""
    model, bread = fit.design.model, (1 / pl.col("weight").sum()).alias("bread")
    for keys in [[*model.keys, key] for key in model.absorb_keys] or [model.keys]:
        yield keys, Table(fit.cells.group_by(keys).agg(bread) if keys else fit.cells.select(bread))


def _add_to_column(rows: Rows, name: str, value: Expression, temporary: str) -> Rows:
    rows = rows.with_columns(**{name: rows.ops.col(name) + value})
    return rows.select([column for column in rows.columns if column != temporary])


def _build_row_units(rows: Rows, fit: DummyRegression) -> Rows:
    row = read_row_fit(rows, fit.design)
    # Two absorbed columns have no share in `leverage`, so each is given that of one alone.
    for keys, intercepts in _list_intercepts(fit) if len(fit.design.model.absorb) == 2 else []:
        leverage = row.weight * rows.ops.col("bread")
        rows = _add_to_column(rows.join(intercepts, keys), "leverage", leverage, "bread")
    dummies = row.regressors[-fit.dummy_count :]
    leverage = row.weight * dot(dummies, dummies)
    return rows.with_columns(partial_leverage=leverage, self_leverage=leverage)


def _build_cluster_units(rows: Rows, fit: DummyRegression) -> Iterator[Rows]:
    model, col, count = fit.design.model, rows.ops.col, fit.dummy_count
    row = read_row_fit(rows, fit.design)
    controls, dummies = row.regressors[1:-count], row.regressors[-count:]
    hat = Symmetric[Expression].from_outer_product(dummies, row.weight).to_columns("hat")
    crosses = to_columns("cross", [row.weight * a * b for a in controls for b in dummies])
    totals = to_columns("total", [row.weight * dummy for dummy in dummies])
    rows = rows.with_columns(**hat, **crosses, **totals)
    sums = build_sums([*hat, *crosses, *read_vector(str, "score", count)])
    block = Symmetric[Expression].from_columns(col, "hat", count)
    own: Expression = anova.compute_squared_norm(block)
    trace: Expression = add_all(block.diagonal)
    for _, way in get_cluster_ways(model.cluster_keys):
        cluster_keys = [*model.keys, *way]
        units = rows.aggregate(cluster_keys, sums)
        # The squared norm of the fit's projection of the cluster's dummies.
        units = units.with_columns(fitted=own + _sum_squares(rows, crosses))
        for keys, intercepts in _list_intercepts(fit):
            parts = rows.aggregate([*keys, *way], build_sums(totals)).join(intercepts, keys)
            parts = parts.with_columns(absorbed=_sum_squares(rows, totals) * col("bread"))
            units = units.join(
                parts.aggregate(cluster_keys, build_sums(["absorbed"])), cluster_keys
            )
            units = _add_to_column(units, "fitted", col("absorbed"), "absorbed")
        yield units.with_columns(
            partial_leverage=trace,
            self_leverage=divide(rows.ops, own, trace),
            leverage=divide(rows.ops, col("fitted"), trace),
        )


def _sum_squares(rows: Rows, columns: dict[str, Expression]) -> Expression:
    values = [rows.ops.col(name) for name in columns]
    return dot(values, values)


def count_fewest_clusters(rows: Rows, design: Design, groups: pl.DataFrame) -> np.ndarray:
    """For each group, the fewest clusters that any of its categories lies in."""
    keys, ways = design.model.keys, design.model.cluster_keys
    counts = filter_used(rows).aggregate(keys, {f"in_{way}": ("distinct", way) for way in ways})
    fewest = counts.aggregate(keys[:-1], {way: ("min", f"in_{way}") for way in ways}).collect()
    fewest = join_groups(groups.select(*keys[:-1], "n"), fewest, keys[:-1])
    return np.minimum.reduce([to_array(fewest[way]) for way in ways])
