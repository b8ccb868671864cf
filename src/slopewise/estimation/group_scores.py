"""The passes behind `compare` and `shrink`: each group's scores, by row, cluster or period.

A score is a residual times the term's regressor, with the other regressors partialled out and
scaled to norm 1. So a sum of squared scores is a variance times the term's design weight.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from slopewise.engines import Aggregate, Expression, Rows, Table, build_sums
from slopewise.engines.polars import PolarsRows
from slopewise.estimation.design import Design
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.inference import infer_groups
from slopewise.estimation.residuals import (
    add_group_sums,
    filter_used,
    join_groups,
    read_row_fit,
    with_residuals,
)
from slopewise.formulas import dependence
from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import Vector, dot, multiply, read_vector, to_columns
from slopewise.formulas.moments import build_pseudo_observations
from slopewise.formulas.ops import Lookup
from slopewise.formulas.segments import Segments
from slopewise.numeric.arrays import Array, to_arrays
from slopewise.numeric.merging import read_moments
from slopewise.numeric.segments import find_segment_starts

# A row or cluster with 1 − leverage below this determines a coefficient on its own.
_LEVERAGE_TOLERANCE = 1e-9
_MIN_BLOCKS, _MAX_BLOCKS, _MAX_MATRIX_SIZE = 16, 128, 4_000_000


class ScoreSums(NamedTuple):
    """For each group. The first three are computed under the null hypothesis."""

    unbiased: Array
    squares: Array
    fourths: Array
    jackknife: Array
    df: Array


def compute_loadings(inference: Inference[Array], term_index: int) -> Vector[Array]:
    """A term's weights on the orthonormal regressors. Their squares sum to its bread."""
    weights = inference.to_orthogonal(inference.get_term_weights(term_index))
    return [multiply(w, np.sqrt(bread)) for w, bread in zip(weights, inference.solution.bread)]


def count_shared_values(
    column: str, keys: list[str], within: list[str], rows: Rows, _: Design
) -> int:
    """How many values of `column` occur with several values of `keys` for one of `within`."""
    pairs = filter_used(rows).aggregate([*keys, column], {"n": ("rows", "y")})
    values = pairs.aggregate([*within, column], {"group_count": ("rows", "n")})
    shared = values.filter(rows.ops.col("group_count") > 1)
    return int(shared.aggregate([], {"n": ("rows", "group_count")}).collect().item())


def _expand_moments(moments: pl.DataFrame, design: Design) -> tuple[Rows, Design]:
    """Weighted rows that have the given `moments`, and so each cluster's sums of scores."""
    model, moments = design.model, moments.filter(pl.col("n") > 0)
    cells, size, parts = read_moments(moments, model.variables), len(model.variables), []
    for row in build_pseudo_observations(cells.ldl):
        for sign in (-1, 1):
            step = sign * np.sqrt(row.weight * size / cells.counts.weight)
            values = [mean + np.nan_to_num(step * v) for mean, v in zip(cells.mean, row.values)]
            columns = dict(zip(model.variables, values), w=cells.counts.weight / (2 * size))
            parts.append(moments.select(*model.moment_keys, **columns))
    scales = {v: replace(s, exact=False, has_remainder=False) for v, s in design.scales.items()}
    design = replace(design, model=replace(model, weights="w"), scales=scales, is_immutable=True)
    return PolarsRows(pl.concat(parts).lazy()), design


@dataclass(frozen=True)
class TermScores:
    """The passes for one term of a fit. Index 0 is the intercept, and -1 the slope."""

    fit: Estimates
    term_index: int

    def read[T](self, job: Callable[[Rows, Design], T]) -> T:
        """Run a job on the rows. Stored moments replace them, for sums over whole clusters."""
        fit = self.fit
        return (
            fit.read(job) if fit.moments is None else job(*_expand_moments(fit.moments, fit.design))
        )

    def sum_by_group(self, deviations: Array) -> ScoreSums:
        """Sum the scores of rows or clusters, with the nuisance coefficients fitted without each.

        `deviations` are the estimates' distances from their null values, times the root of their
        design weights. Two-way clusters add both ways and subtract their intersection.
        """
        keys = self.fit.model.cluster_keys
        ways = [[key] for key in keys] + [keys] * (len(keys) - 1)

        def sum_ways(rows: Rows, design: Design) -> list[ScoreSums]:
            rows, nuisance = self._standardize_scores(rows, design, deviations)
            return [self._sum_clusters(rows, nuisance, w) for w in ways] or [self._sum_rows(rows)]

        with np.errstate(all="ignore"):
            first, *others = self.read(sum_ways)
        if not others:
            return first
        second, both = others
        unbiased = first.unbiased + second.unbiased - both.unbiased
        jackknife = np.maximum(first.jackknife, second.jackknife)
        jackknife = np.maximum(jackknife, first.jackknife + second.jackknife - both.jackknife)
        squares, df = np.maximum(first.squares, second.squares), np.minimum(first.df, second.df)
        return ScoreSums(np.maximum(unbiased, squares / 2), squares, 0 * squares, jackknife, df)

    def sum_by_block(
        self, column: str, min_values: int = 0, *, is_sample: bool = False
    ) -> Array | None:
        """The score matrix over interleaved blocks of the values of `column`.

        With `min_values`, it is None if there are fewer, or if few rows share a value.
        `is_sample` states that the fit has only some of the source's groups.
        """
        group_count = self.fit.groups.height
        block_count = min(max(_MAX_MATRIX_SIZE // group_count, _MIN_BLOCKS), _MAX_BLOCKS)

        def sum_blocks(rows: Rows, design: Design) -> Array | None:
            if is_sample:
                keys = design.model.keys
                rows = rows.join(Table(self.fit.groups.select(keys)), keys, inner=True).cache()
            values = filter_used(rows).aggregate([column], {"n": ("rows", "y")}).collect()
            if min_values and not min_values <= values.height <= 0.9 * int(values["n"].sum()):
                return None
            blocks = values.sort(column).select(column, block=pl.int_range(pl.len()) % block_count)
            rows = self._standardize_scores(rows, design)[0].join(Table(blocks), [column])
            sums = rows.aggregate(["group_index", "block"], build_sums(["score"])).collect()
            scores = np.zeros((group_count, min(block_count, values.height)))
            scores[sums["group_index"].cast(int), sums["block"]] = sums["score"].fill_null(0.0)
            return scores

        return self.read(sum_blocks)

    def project_on_cosines(self) -> tuple[Array, Array]:
        """The residuals' projections on the cosine basis, and the working model's variances."""

        def sum_periods(rows: Rows, design: Design) -> pl.DataFrame:
            rows, nuisance = self._standardize_scores(rows, design)
            sums = build_sums(["score", "share", "target", *nuisance])
            return (
                rows.aggregate(["group_index", "time"], sums).collect().sort("group_index", "time")
            )

        periods = self.fit.read(sum_periods).drop("time")
        series = Segments(find_segment_starts(periods, ["group_index"]), periods.height)
        group, score, share, target, *nuisance = np.nan_to_num(periods.to_numpy().T)
        # The rows of one period act as a single row with their total score and leverage.
        influence = np.copysign(np.sqrt(share), target)
        errors = np.divide(score, influence, out=np.zeros_like(score), where=share > 0)
        projections, variances = dependence.project_on_cosines(errors, influence, nuisance, series)
        # A group without rows takes no part, so it may have the values of any other.
        index = np.searchsorted(group[series.starts][:-1], np.arange(self.fit.groups.height))
        return projections[index], variances[index]

    def _standardize_scores(
        self, rows: Rows, design: Design, deviations: Array | float = 0.0
    ) -> tuple[Rows, list[str]]:
        """The used rows with `group_index`, `error`, `target`, `score`, `share` and the nuisances.

        `target` is the term's regressor, and `share` its square, the partial leverage. It, the
        error and the nuisance regressors are multiplied by the root of the row's weight.
        """
        fit, ops, size = self.fit, rows.ops, design.spec.term_count
        is_slope = self.term_index == -1

        def compute_group_columns(get: Lookup[Array]) -> dict[str, Array | float]:
            columns: dict[str, Array | float] = {n: get(n) for n in ("group_index", "deviation")}
            if len(design.model.absorb) == 2:
                columns["constant"] = get("weight") ** -0.5
            if not is_slope:
                loadings = compute_loadings(infer_groups(fit.design, get), self.term_index)
                norm = np.sqrt(dot(loadings, loadings))
                columns |= to_columns("loading", [loading / norm for loading in loadings])
            return columns

        groups = fit.groups.with_columns(group_index=pl.int_range(pl.len()), deviation=deviations)
        cells = Table(fit.cells)
        rows = with_residuals(
            filter_used(rows), design, cells, Table(groups), compute_group_columns
        )
        if not design.is_immutable:
            add_group_sums(rows, design, Table(fit.groups), {}, only_used=True)
        row = read_row_fit(rows, design)
        root = 1.0 if design.model.weights is None else ops.sqrt(row.weight)
        constant = ops.col("constant") if len(design.model.absorb) == 2 else row.regressors[0]
        *nuisance, target = regressors = [root * z for z in (constant, *row.regressors[1:])]
        if not is_slope:
            loadings = read_vector(ops.col, "loading", size)
            rows, target = rows.with_columns(target=dot(loadings, regressors)), ops.col("target")
            nuisance = [z - loading * target for z, loading in zip(regressors, loadings)]
        columns, error = to_columns("nuisance", nuisance), root * row.residual
        products = dict(score=target * error, share=target * target)
        return rows.with_columns(target=target, error=error, **products, **columns), list(columns)

    def _sum_rows(self, rows: Rows) -> ScoreSums:
        """An error's variance is its squared prediction error less the prediction's variance."""
        col = rows.ops.col
        leverage = col("leverage") - col("share")
        inverse = _invert_one_minus(rows, leverage)
        restricted = col("error") + col("deviation") * col("target")
        rows = rows.with_columns(
            rss=restricted * restricted,
            factor=col("share") * leverage * inverse,
            full_score=col("score") * inverse,
            full_share=col("share") * inverse,
        )
        rows = rows.with_columns(own=col("factor") * col("rss") * inverse)
        sums = self._sum_units(rows, ["rss", "factor", "own"])
        df = self.fit.evaluate(lambda inference: dict(df=inference.solution.df_residual))["df"]
        return self._build_score_sums(sums, bias=(sums["factor"] * sums["rss"] - sums["own"]) / df)

    def _sum_clusters(self, rows: Rows, nuisance: list[str], way: list[str]) -> ScoreSums:
        """As for rows, with the sandwich variance of each nuisance coefficient in turn."""
        col, model, bias = rows.ops.col, self.fit.model, np.zeros(self.fit.groups.height)
        products = {f"{z}_{v}": col(z) * col(v) for z in nuisance for v in ("target", "error", z)}
        # With one fixed effect, the first nuisance regressor has a coefficient in each cell.
        keys = ["group_index", *(model.absorb_keys if len(model.absorb) == 1 else [])]
        names = ["score", "share", *products]
        units = rows.with_columns(**products).aggregate(
            [*keys, *way, "deviation"], build_sums(names)
        )
        units = units.with_columns(full_score=col("score"), full_share=col("share"))
        for z in nuisance:
            inverse = _invert_one_minus(units, col(f"{z}_{z}"))
            slope = col(f"{z}_target") * inverse
            restricted = col(f"{z}_error") + col("deviation") * col(f"{z}_target")
            units = units.with_columns(
                full_score=col("full_score") + slope * col(f"{z}_error"),
                full_share=col("full_share") + slope * col(f"{z}_target"),
                factor=slope * slope,
                rss=restricted * restricted * inverse,
                own=slope * slope * restricted * restricted * inverse * inverse,
            ).cache()
            sums = build_sums(["factor", "rss", "own"])
            sums["count"] = ("rows", "own")
            totals, count = units.aggregate(keys, sums), col("count") * 1.0
            others = (col("factor") * col("rss") - col("own")) * (
                1.0 + 1.0 / rows.ops.greatest(count * (count - 2.0), 3.0)
            )
            # Two clusters have opposite residuals, so each must stand for the other.
            totals = totals.with_columns(bias=rows.ops.where(count > 2.0, others, col("own") / 2.0))
            bias += self._collect_by_group(totals, build_sums(["bias"]))["bias"]
            if len(keys) > 1:
                keys, sums = ["group_index"], build_sums([*names, "full_score", "full_share"])
                units = units.aggregate([*keys, *way, "deviation"], sums)
        return self._build_score_sums(self._sum_units(units, []), bias)

    def _sum_units(self, units: Rows, names: Sequence[str]) -> dict[str, Array]:
        """`full_score` and `full_share` have the nuisance coefficients fitted without the unit."""
        col = units.ops.col
        one_minus_leverage = units.ops.greatest(1.0 - col("full_share"), _LEVERAGE_TOLERANCE)
        roots = dict(
            squares=col("full_score") + col("deviation") * col("full_share"),
            jackknife=col("full_score") / one_minus_leverage,
            odds_squares=(odds := col("share") / one_minus_leverage),
        )
        units = units.with_columns(odds=odds, **{name: v * v for name, v in roots.items()})
        units = units.with_columns(fourths=col("squares") * col("squares"))
        sums = build_sums([*roots, "odds", "fourths", *names])
        return self._collect_by_group(
            units, sums | {"count": ("rows", "odds"), "max_share": ("max", "full_share")}
        )

    def _build_score_sums(self, sums: Mapping[str, Array], bias: Array) -> ScoreSums:
        model, retained = self.fit.model, np.ones(len(bias))
        if len(model.absorb) == 2:
            # The leverage of two fixed effects is not known, so every unit is given the mean.
            n, counted = pl.col("n"), 1 + pl.col("df_nested") if model.cluster else 0
            share = (n - pl.col("effect_count")) / (n - pl.col("n_singletons") - counted)
            retained = self.fit.groups.select(share).to_series().to_numpy()
        is_defined = sums["max_share"] < 1 - _LEVERAGE_TOLERANCE
        return ScoreSums(
            unbiased=(sums["squares"] - bias) / retained,
            squares=sums["squares"],
            fourths=sums["fourths"],
            jackknife=np.where(is_defined, sums["jackknife"] / retained**2, np.nan),
            df=np.minimum(sums["odds"] ** 2 / sums["odds_squares"], sums["count"] - 1).clip(1),
        )

    def _collect_by_group(self, rows: Rows, sums: Mapping[str, Aggregate]) -> dict[str, Array]:
        groups = pl.DataFrame({"group_index": np.arange(self.fit.groups.height, dtype=float)})
        totals = rows.aggregate(["group_index"], sums).collect()
        return to_arrays(join_groups(groups, totals, ["group_index"]), sums)


def _invert_one_minus(rows: Rows, leverage: Expression) -> Expression:
    """1 / (1 − leverage), or 0 for a unit that has a nuisance coefficient to itself."""
    inverse = 1.0 / rows.ops.greatest(1.0 - leverage, _LEVERAGE_TOLERANCE)
    return rows.ops.where(1.0 - leverage > _LEVERAGE_TOLERANCE, inverse, 0.0)
