"""The unadjusted contrast, in which each category of each group is fitted as a constant alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from slopewise.engines import Aggregate, Rows, Table, build_sums
from slopewise.engines.polars import PolarsOps
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.accumulation import accumulate_moments
from slopewise.estimation.design import Design
from slopewise.estimation.dummies import sort_levels
from slopewise.estimation.fixed_effects import get_singleton_count
from slopewise.estimation.residuals import (
    add_group_sums,
    filter_used,
    get_check_sums,
    get_weight,
    join_checked,
    join_groups,
    with_residuals,
)
from slopewise.estimation.vcov_cluster import combine_cluster_ways, get_cluster_ways
from slopewise.formulas.linalg import LDL, Symmetric
from slopewise.formulas.moments import Moments
from slopewise.formulas.ols import Solution, solve_refined
from slopewise.formulas.ops import Lookup, divide
from slopewise.formulas.vcov import LEVERAGE_TOLERANCE, Vcov
from slopewise.formulas.vcov_cluster import compute_cluster_vcov
from slopewise.formulas.vcov_hc import HcSums, HcType, apply_leverage_adjustment, compute_hc_vcov
from slopewise.model.options import MAX_CONTROLS
from slopewise.numeric.arrays import Array, ops

MAX_CATEGORIES = 1_000
_SAMPLE_ROWS = 50_000
_HC3 = HcType[Any].from_name("hc3")


def build_means_design(design: Design) -> Design:
    """The design of the categories' unadjusted means."""
    return replace(design, model=replace(design.model, controls=(), absorb=()))


def _check_category_count(cells: pl.DataFrame, design: Design) -> None:
    model, name = design.model, design.key_names[-1]
    count = cells.filter(pl.col("n") > 0)[model.keys[-1]].n_unique()
    if count > MAX_CATEGORIES:
        raise SlopewiseError(f"column {name!r} has more than {MAX_CATEGORIES:,} categories")
    max_count = MAX_CONTROLS + 2 - len(model.controls)
    if model.partialled and count > max_count:
        raise SlopewiseError(
            f"column {name!r} has more than {max_count} categories, and an adjusted contrast takes "
            f"{MAX_CONTROLS + 2} categories and controls in all; merge the rare categories, or "
            "filter the rows to those that you compare"
        )


def accumulate_categories(rows: Rows, design: Design) -> pl.DataFrame:
    """The cells: the moments of y in each category of each group."""
    keys = design.model.keys
    sample = filter_used(rows.head(_SAMPLE_ROWS)).aggregate(keys[-1:], {"n": ("rows", "y")})
    _check_category_count(sample.collect(), design)
    cells = accumulate_moments(rows, build_means_design(design), keys, will_merge=True).frame
    _check_category_count(cells, design)
    return cells


def list_categories(cells: pl.DataFrame, design: Design, reference: Any) -> pl.Series:
    """The categories that have rows: the requested reference, then the others in sort order."""
    categories = sort_levels(cells.filter(pl.col("n") > 0)[design.model.keys[-1]].unique())
    values = categories.to_list()
    if reference is None or not values:
        return categories
    # Compared as text too, since that is how a command line gives it.
    texts = categories.cast(pl.String, strict=False).to_list()
    text = str(reference).lower() if isinstance(reference, bool) else str(reference)
    for form, candidates in ((reference, values), (text, texts)):
        if form in candidates:
            index = candidates.index(form)
            return pl.concat([categories[[index]], categories[:index], categories[index + 1 :]])
    choices = ", ".join(map(repr, values[:12])) + (", …" if len(values) > 12 else "")
    raise SlopewiseError(
        t"{Option('reference', reference)} is not a value of {design.key_names[-1]!r}; "
        t"choose from {choices}"
    )


def _with_mean_scores(rows: Rows, design: Design, cells: pl.DataFrame) -> Rows:
    """The used rows with their `score` on their category's mean, and `leverage` on it."""
    col = rows.ops.col
    rows = with_residuals(filter_used(rows), design, Table(cells), Table(cells))
    weight_share = get_weight(rows, design) * col("root_bread_0") * col("root_bread_0")
    return rows.with_columns(score=weight_share * col("residual"))


def add_hc_sums(rows: Rows | None, design: Design, cells: pl.DataFrame) -> pl.DataFrame:
    """Add each mean's `meat`, `max_leverage` and the sums for `compute_jackknife_variance`.

    Only with weights does this read the rows.
    """
    hc, col, n = HcType[Any].from_name(design.model.se), pl.col, pl.col("n").cast(pl.Float64)
    if design.model.weights is None or rows is None:
        squares = col("syy") / (n * n)
        sums = dict(
            meat=apply_leverage_adjustment(PolarsOps, hc, squares, 1 / n),
            jackknife=apply_leverage_adjustment(PolarsOps, _HC3, squares, 1 / n),
            squared_leverage=1 / n,
            max_leverage=1 / n,
        )
        return cells.with_columns(**sums)
    score, leverage = rows.ops.col("score"), rows.ops.col("leverage")
    terms = dict(
        meat=apply_leverage_adjustment(rows.ops, hc, score * score, leverage),
        jackknife=apply_leverage_adjustment(rows.ops, _HC3, score * score, leverage),
        squared_leverage=leverage * leverage,
    )
    aggregates: dict[str, Aggregate] = build_sums(terms) | {"max_leverage": ("max", "leverage")}
    rows = _with_mean_scores(rows, design, cells).with_columns(**terms)
    return add_group_sums(rows, design, Table(cells), aggregates, only_used=True).frame


def compute_jackknife_variance(get: Lookup[Array]) -> dict[str, Array]:
    """A mean's variance that is not biased downward, whatever `se` is, and its df.

    `jackknife` sums the squared changes of the mean as each of n rows or clusters is left out, and
    `squared_leverage` their squared shares of the weight. With equal shares this is s²/n on n − 1.
    """
    n, shares = get("n"), get("squared_leverage")
    variance = ops.null_unless(shares < 1.0 - LEVERAGE_TOLERANCE, get("jackknife") * (n - 1.0) / n)
    return dict(variance=variance, df=ops.greatest(divide(ops, 1.0, shares) - 1.0, 1.0))


def sum_category_clusters(
    rows: Rows, design: Design, cells: pl.DataFrame
) -> Iterator[tuple[float, Sequence[str], pl.DataFrame]]:
    """For each way of clustering: its sign, keys, and each cluster's part of each category."""
    model, sums = design.model, build_sums(["score", "leverage"])
    checks = get_check_sums(design)
    scored = _with_mean_scores(rows, design, cells)
    finest = scored.aggregate([*model.keys, *model.cluster_keys], sums | checks).collect()
    if checks:
        totals = finest.group_by(model.keys).agg(pl.col(checks).sum())
        join_checked(Table(cells), Table(totals), design, only_used=True)
    for sign, keys in get_cluster_ways(model.cluster_keys):
        if keys == model.cluster_keys:
            yield sign, keys, finest
        else:
            yield sign, keys, finest.group_by(*model.keys, *keys).agg(pl.col(sums).sum())


def compute_mean_dfbeta() -> pl.Expr:
    """How far a category's mean moves when a cluster is left out."""
    return pl.col("score") / (1.0 - pl.col("leverage")).clip(LEVERAGE_TOLERANCE)


def add_cluster_sums(
    rows: Rows, design: Design, cells: pl.DataFrame, reference: pl.Series
) -> pl.DataFrame:
    """Add each mean's `meat_own`, and `meat_cross` with the reference's mean."""
    model, (*keys, category), ways = design.model, design.model.keys, []
    influence = compute_mean_dfbeta() if model.se == "cr3" else pl.col("score")
    is_reference = pl.col(category) == pl.lit(reference).first()
    for sign, way, parts in sum_category_clusters(rows, design, cells):
        on_reference = (influence * is_reference).sum().over(*keys, *way)
        parts = parts.with_columns(
            meat_own=influence * influence,
            meat_cross=influence * on_reference,
            cluster_count=pl.struct(*keys, *way).is_first_distinct(),
        )
        sums = parts.group_by(model.keys).agg(
            pl.col("meat_own", "meat_cross", "cluster_count").sum(),
            cluster_leverage=pl.col("leverage").max(),
        )
        count = pl.col("cluster_count").sum().over(keys or pl.lit(0))
        ways.append(sums.with_columns(count, sign=sign))
    sums = combine_cluster_ways(model, ways)
    return join_groups(
        cells, sums.rename(dict(meat_own="meat", cluster_leverage="max_leverage")), model.keys
    )


def solve_one_way(design: Design, get: Lookup[Array]) -> Solution[Array]:
    """The regression on all dummies, from a group's moments, `ss_within` and `category_count`."""
    moments, ss_within = Moments.from_columns(ops, get, ("x", "y")), get("ss_within")
    weight = moments.counts.weight
    # The standardized fitted values stand in for x.
    slope = ops.sqrt(divide(ops, ops.greatest(get("syy") - ss_within, 0.0), weight))
    moments.ldl = LDL([[], [slope]], [weight, ss_within])
    solution = solve_refined(ops, design.spec, moments)
    return replace(solution, df_residual=get("n") - get("category_count"))


def scale_meat(
    design: Design, solution: Solution[Array], get: Lookup[Array], meat: Symmetric[Array]
) -> Vcov[Array]:
    """The vcov of estimates whose influence functions have the sums of products `meat`."""
    solution = replace(solution, bread=[ops.named("bread", 1.0)] * len(meat))
    model, leverage = design.model, get("max_leverage")
    singletons = get_singleton_count(design, get)
    if not model.cluster:
        solution.spec = replace(solution.spec, resolutions=solution.spec.resolutions[-2:])
        hc = HcType[Array].from_name(model.se)
        return compute_hc_vcov(ops, solution, hc, HcSums(meat, leverage, leverage), singletons)
    return compute_cluster_vcov(
        ops,
        solution,
        meat,
        cluster_count=get("cluster_count"),
        max_leverage=leverage,
        n_singletons=singletons,
        df_nested=get("df_nested") if model.absorb else 0.0,
    )
