"""Fixed effects that are nested in the clusters, which cost no degree of freedom."""

from functools import partial

import polars as pl

from slopewise.engines import Aggregate, Rows, Table
from slopewise.estimation.design import Design
from slopewise.model.options import Model, is_same_column

_SAMPLE_ROWS = 5_000


def add_nested_df(rows: Rows, design: Design, groups: Table) -> Table:
    """Add `df_nested`: the effects of each absorbed column whose levels each lie in one cluster.

    The rows have the model's keys, absorbed and cluster columns, and `singleton`.
    """
    model, rows = design.model, rows.filter(rows.ops.col("singleton") == 0.0)
    for key, column in zip(model.absorb_keys, model.absorb):
        if any(is_same_column(column, cluster) for cluster in model.cluster):
            continue
        # The first rows nearly always show that the levels are not nested.
        joined = groups.join(_count_clusters(rows.head(_SAMPLE_ROWS), model, key), model.keys)
        if joined.any(partial(_may_be_nested, key)):
            joined = groups.join(_count_clusters(rows, model, key), model.keys)
        groups = joined
    return groups.apply(partial(_compute_nested_df, model))


def _count_clusters(rows: Rows, model: Model, key: str) -> Table:
    """For each cluster column, the most clusters that one level lies in."""
    counts: dict[str, Aggregate] = {f"{key}_in_{c}": ("distinct", c) for c in model.cluster_keys}
    levels = rows.aggregate([*model.keys, key], counts)
    return levels.aggregate(model.keys, {name: ("max", name) for name in counts}).materialize()


def _may_be_nested(key: str, groups: pl.DataFrame) -> pl.Series:
    fewest = pl.min_horizontal(pl.selectors.starts_with(f"{key}_in_")).fill_null(1)
    return groups.select((fewest == 1) & (pl.col("n") > pl.col("n_singletons"))).to_series()


def _compute_nested_df(model: Model, groups: pl.DataFrame) -> pl.DataFrame:
    nested_counts = []
    for key in model.absorb_keys:
        was_counted = any(name.startswith(f"{key}_in_") for name in groups.columns)
        is_nested = pl.lit(_may_be_nested(key, groups) if was_counted else True)
        nested_counts.append(pl.when(is_nested).then(pl.col(f"{key}_levels") - 1))
    # One constant always counts.
    free_count = pl.col("effect_count") - pl.col("n_singletons") - 1
    df_nested = pl.min_horizontal(pl.sum_horizontal(nested_counts), free_count).clip(0)
    temporary = pl.selectors.starts_with(*(f"{key}_" for key in model.absorb_keys))
    return groups.with_columns(df_nested=df_nested).drop(temporary)
