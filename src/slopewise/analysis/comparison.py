"""`compare`: are the groups' estimates equal?"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, get_args

import numpy as np
import polars as pl

from slopewise.analysis import shared_errors
from slopewise.analysis.group_estimates import (
    GroupEstimates,
    Strata,
    partition_groups,
    select_differences,
    select_term,
)
from slopewise.analysis.reversal import combine_slopes
from slopewise.errors import Option, SlopewiseError, check_choice
from slopewise.estimation.design import resolve_name_conflicts
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.group_scores import TermScores, count_shared_values
from slopewise.formulas import across, dependence
from slopewise.formulas.inference import Inference
from slopewise.model.numerals import format_number, format_statistic
from slopewise.model.options import Columns, normalize_choice
from slopewise.numeric.arrays import STATUS_CODES, Array, to_frame
from slopewise.numeric.hypotheses import Adjustment, adjust_p_values, compute_t_tests

if TYPE_CHECKING:
    from slopewise.estimation.differences import Differences

# Beyond this many groups their df are rounded down, so that p-values can come from tables.
_MAX_GROUPS_WITH_EXACT_DF = 2_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison:
    """The test that the groups' estimates are equal, with a row of `table` for each set of groups.

    The scalar attributes are None if there are several sets. `f` and `p` are also None if no
    residual varies, and `pooled` is None for any term but the slope.
    """

    table: pl.DataFrame
    left_out: pl.DataFrame
    f: float | None = None
    df: tuple[float, float] | None = None
    p: float | None = None
    pooled: float | None = None
    within: float | None = None
    reversal: bool | None = None
    _title: str
    _build_groups: Callable[[], pl.DataFrame]

    @cached_property
    def groups(self) -> pl.DataFrame:
        """Each group's estimate against the weighted mean of the others in its set."""
        return self._build_groups()

    def __repr__(self) -> str:
        lines = [f"{self._title}:\n{self.table}"]
        if self.df is not None:
            df = ", ".join(f"{value:,.1f}".removesuffix(".0") for value in self.df)
            result = f"{format_number(self.f)}, {format_statistic('p', self.p)}"
            lines = [f"{self._title}: F({df}) = {'undefined' if self.f is None else result}"]
        if self.pooled is not None:
            lines.append(
                f"Pooled slope {format_number(self.pooled)}, "
                f"within groups {format_number(self.within)}"
                + (": the signs differ (Simpson's reversal)" if self.reversal else "")
            )
        if count := self.left_out.height:
            lines.append(f"Groups left out: {count:,}; see .left_out")
        return "\n".join(lines)


class _Result(NamedTuple):
    """A test for each stratum, and the variances and df of the estimates that took part."""

    method: str
    strata: Strata
    test: across.FTest
    variances: np.ndarray
    df: np.ndarray
    # For each group, what dependence multiplies the variance of its difference by.
    variance_ratio: np.ndarray | float = 1.0
    # Whether `variances` and `df` are already those of each group's difference from the others.
    are_differences: bool = False


def compare(
    fit: Estimates,
    adjust: Adjustment = "holm",
    *,
    within: Columns = None,
    term: str = "slope",
    equal_variance: bool = False,
) -> Comparison:
    check_choice("equal_variance", equal_variance, (True, False))
    adjust = normalize_choice("adjust", adjust, get_args(Adjustment))
    groups = select_term(fit, term)
    keys = groups.resolve_within(within)
    result = (
        _test_equal_variance(fit, groups, keys) if equal_variance else _test_equality(groups, keys)
    )
    comparison = _build_comparison(groups, result, adjust)
    if term != "slope" or comparison.df is None:
        return comparison
    # Clusters that span groups have been rejected, if the rows are available.
    is_clustered = bool(fit.model.cluster and groups.scores)
    slopes = combine_slopes(fit, groups, result.strata.indexes, are_independent=is_clustered)
    return replace(comparison, **slopes._asdict())


def compare_differences(
    contrast: Differences, adjust: Adjustment, *, within: Columns
) -> Comparison:
    adjust = normalize_choice("adjust", adjust, get_args(Adjustment))
    groups, model = select_differences(contrast), contrast.design.model
    # The bias of a variance adds up over many groups, so the known part of it is removed.
    variances = groups.se**2
    if model.cluster and contrast.source is not None:
        count_crossing = partial(count_shared_values, "cluster0", model.keys, model.keys[:-1])
        # Categories that have their own clusters cost one more df.
        is_nested, df = not contrast.read(count_crossing), np.maximum(groups.df, 2)
        factor = (
            df * (df - is_nested) / (df + 1) ** 2 if model.se == "cr3" else df / (df - is_nested)
        )
        row_count = (contrast.result["n"] + contrast.result["reference_n"]).to_numpy().clip(3)
        variances *= factor * (row_count - 2) / (row_count - 1)
    elif model.se in ("hc0", "hc1", "hc3"):
        groups = select_differences(contrast.with_robust_vcov)
        variances = groups.se**2
    result = _test_equality(groups, groups.resolve_within(within), variances)
    return _build_comparison(groups, result, adjust)


def _partition_usable(groups: GroupEstimates, within: list[str], values: np.ndarray) -> Strata:
    """The strata with 2 groups whose `values`, which are estimates or variances, are not NaN."""
    strata = partition_groups(groups.keys, within, ~np.isnan(values), min_groups=2)
    if not len(strata.indexes):
        needed = "an estimate" if values is groups.estimate else "standard errors"
        scope = " for one value of within" if within != groups.implicit_keys else ""
        count = min(np.count_nonzero(~np.isnan(values)), 1)
        raise SlopewiseError(f"compare needs 2 groups with {needed}{scope}, and there are {count}")
    return strata


def _test_equal_variance(fit: Estimates, groups: GroupEstimates, within: list[str]) -> _Result:
    """The F test of the regression in which every term is interacted with the groups."""
    if fit.model.cluster or fit.model.serial:
        raise SlopewiseError(
            t"{Option('equal_variance', True)} takes the rows as independent, and this fit's "
            t"standard errors do not; leave it out, or fit with classical standard errors"
        )
    if fit.model.shared_effects is not None:
        raise SlopewiseError(
            t"{Option('equal_variance', True)} is not supported with {Option('shared_effects')}, "
            t"which makes the groups' estimates correlated; leave it out"
        )
    # Groups of two rows and perfect fits take part, as they do in that regression.
    strata = _partition_usable(groups, within, groups.estimate)
    indexes, segments = strata.indexes, strata.segments

    def compute_sums(inference: Inference[Array]) -> dict[str, Array]:
        solution = inference.solution
        is_exact = solution.precision.y_constant | solution.precision.is_perfect_fit
        return dict(rss=np.where(is_exact, 0.0, solution.rss), df=solution.df_residual)

    rss, df = (segments.sum(values[indexes]) for values in fit.evaluate(compute_sums).values())
    error_variance = np.where((df > 0) & (rss > 0), rss / np.maximum(df, 1), np.nan)
    variances = segments.repeat(error_variance) / groups.weight[indexes]
    chi2 = across.dispersion(groups.estimate[indexes], 1 / variances, segments.starts)
    test = across.FTest(chi2 / (segments.sizes - 1), segments.sizes - 1, df)
    return _Result("F test", strata, test, variances, segments.repeat(df))


def _test_equality(
    groups: GroupEstimates, within: list[str], variances: np.ndarray | None = None
) -> _Result:
    """`variances` have no downward bias. They serve for 3 or more groups that have no scores."""
    scores, model = groups.scores, groups.design.model
    strata = _partition_usable(groups, within, groups.se)
    shared_errors.reject_shared_clusters(groups, within)
    if scores and model.serial:
        return _test_series(groups, scores, strata)
    # Two groups get Welch's test on the table, unless the rows can correct a variance that is low.
    is_pair = np.zeros(len(groups.se), bool)
    if model.se not in ("hc0", "hc1", "hc2") or not scores:
        is_pair[strata.indexes] = strata.segments.repeat(strata.segments.sizes == 2)
    if (
        scores
        and model.robust
        and model.shared_effects is None
        and not is_pair[strata.indexes].all()
    ):
        result = _test_scores(groups, scores, within, strata, is_pair)
    else:
        if variances is None:
            variances = groups.se**2 * (1 - np.minimum(groups.variance_bias, 0))
        variances = np.where(is_pair, groups.se**2, variances)
        result = _test_variances(groups, strata, variances, groups.df)
    return _adjust_for_dependence(groups, result)


def _adjust_for_dependence(groups: GroupEstimates, result: _Result) -> _Result:
    """Box's correction, where the groups share x values and their residuals are correlated."""
    if (scores := shared_errors.read_shared_scores(groups)) is None:
        return result
    indexes, (f, df_numerator, df_denominator) = result.strata.indexes, result.test
    shared = dependence.estimate_dependence(
        scores[indexes],
        result.strata.segments,
        weights=groups.weight[indexes],
        variances=result.variances,
    )
    is_dependent = shared.dispersion_ratio != 1
    df_numerator = np.minimum(df_numerator, shared.df)
    # The ratio is noisy in proportion to the common error that it removes.
    noise = 1 / df_numerator + 5 * np.maximum(1 - shared.dispersion_ratio, 0) ** 2
    block_df = np.where(is_dependent, max(scores.shape[1] - 2, 1) / noise, np.inf)
    with np.errstate(all="ignore"):
        f = np.where(shared.dispersion_ratio > 1e-20, f / shared.dispersion_ratio, np.nan)
    return result._replace(
        method=result.method + ", with correlated groups" * int(is_dependent.any()),
        test=across.FTest(f, df_numerator, np.minimum(df_denominator, block_df)),
        variance_ratio=shared.variance_ratio,
    )


def _test_variances(
    groups: GroupEstimates, strata: Strata, variances: np.ndarray, df: np.ndarray
) -> _Result:
    indexes, segments = strata.indexes, strata.segments
    variances, df, weights = variances[indexes], df[indexes], groups.weight[indexes]
    if groups.common_error is not None:
        # The common error separates the estimates only as far as their loadings differ.
        loadings = groups.common_error[indexes]
        other_share = across.sum_others(weights, segments) / segments.repeat(segments.sum(weights))
        # A difference of two sandwich variances is noisy, so it is bounded below.
        min_share = np.minimum(2 / np.sqrt(df), 1) if groups.design.model.robust else 1e-12
        variances = np.maximum(variances - loadings**2, variances * min_share)
        variances += segments.center(loadings, weights) ** 2 / other_share
    test = across.equality_test(
        groups.estimate[indexes],
        weights=weights,
        variances=variances,
        df=df,
        starts=segments.starts,
    )
    method = "Welch's test" if segments.sizes.max() == 2 else "Brown-Forsythe test"
    return _Result(method, strata, test, variances, df)


def _test_scores(
    groups: GroupEstimates,
    scores: TermScores,
    within: list[str],
    strata: Strata,
    is_pair: np.ndarray,
) -> _Result:
    """Under HC or clustered errors, the stronger of the score test and the jackknife's Wald test.

    The bias of a robust variance adds up over many groups, and only the score test is free of it.
    Only the Wald test can find a large difference among few rows or clusters.
    """
    deviations, indexes = np.zeros(len(groups.se)), strata.indexes
    segments, weights = strata.segments, groups.weight[indexes]
    # Studentized, since a group attracts the common value in proportion to its weight.
    scale = weights * (1 + weights / across.sum_others(weights, segments))
    deviations[indexes] = segments.center(groups.estimate[indexes], weights) * np.sqrt(scale)
    sums = scores.sum_by_group(deviations)
    with np.errstate(all="ignore"):
        variances = np.maximum(groups.se**2, np.where(is_pair, 0, sums.jackknife / groups.weight))
    strata = _partition_usable(groups, within, variances)
    df = np.where(is_pair, groups.df, np.minimum(groups.df, sums.df))
    wald = _test_variances(groups, strata, variances, df)
    indexes, segments = strata.indexes, strata.segments
    weights = groups.weight[indexes]
    score = across.compute_score_test(
        groups.estimate[indexes],
        segments,
        weights=weights,
        variances=sums.unbiased[indexes] / weights,
        score_squares=sums.squares[indexes] / weights,
        score_fourths=sums.fourths[indexes] / weights**2,
        df=groups.df[indexes],
    )
    uses_score = (score.p < wald.test.p) & (segments.sizes > 2)
    method = "score test" if uses_score.all() else "score or jackknife Wald test"
    return wald._replace(
        method=method if uses_score.any() else "jackknife Wald test",
        test=across.FTest(*np.where(uses_score, score, wald.test)),
    )


def _test_series(groups: GroupEstimates, scores: TermScores, strata: Strata) -> _Result:
    indexes, segments = strata.indexes, strata.segments
    projections, ar1_variances = (values[indexes] for values in scores.project_on_cosines())
    weights = groups.weight[indexes]
    projections /= np.sqrt(weights)[:, None]
    test, variances, df = dependence.compute_cosine_test(
        groups.estimate[indexes],
        segments,
        weights=weights,
        projections=projections,
        ar1_variances=ar1_variances,
    )
    return _Result("cosine F test", strata, test, variances, df, are_differences=True)


def _build_comparison(groups: GroupEstimates, result: _Result, adjust: Adjustment) -> Comparison:
    strata, indexes = result.strata, result.strata.indexes
    f, df_numerator, df_denominator, p = map(strata.expand, (*result.test, result.test.p))
    status = np.where(strata.is_usable, STATUS_CODES["no_inference"], STATUS_CODES["too_few_rows"])
    table = dict(f=f, df_between=df_numerator, df=df_denominator, p=p)
    table |= dict(p_adjusted=adjust_p_values(p, adjust))
    table |= dict(status=np.where(np.isnan(p), status, STATUS_CODES["ok"]))
    is_left_out = np.ones(len(groups.se), bool)
    is_left_out[indexes] = False
    status = groups.status[is_left_out]
    status[status == STATUS_CODES["ok"]] = STATUS_CODES["no_inference"]
    estimates, weights = groups.estimate[indexes], groups.weight[indexes]
    keys = groups.design.restore_names(groups.keys)
    noun = (
        f"{groups.term}s"
        if groups.term in ("slope", "intercept", "difference")
        else repr(groups.term)
    )
    comparison = Comparison(
        table=groups.build_table(strata.keys, table),
        left_out=groups.build_table(groups.keys.filter(is_left_out), dict(status=status)),
        _title=f"Equal {noun} in {len(indexes):,} groups ({result.method})",
        _build_groups=partial(_build_groups, keys, groups.term, estimates, weights, result, adjust),
    )
    if len(p) > 1:
        return comparison
    return replace(
        comparison,
        f=None if np.isnan(p[0]) else f.item(),
        df=(df_numerator.item(), df_denominator.item()),
        p=None if np.isnan(p[0]) else p.item(),
        within=float(weights @ estimates / weights.sum()),
    )


def _build_groups(
    keys: pl.DataFrame,
    term: str,
    estimates: np.ndarray,
    weights: np.ndarray,
    result: _Result,
    adjust: Adjustment,
) -> pl.DataFrame:
    segments, test = result.strata.segments, result.test
    others, variances, df = across.compare_with_others(
        estimates, segments, weights=weights, variances=result.variances, df=result.df
    )
    differences, variances = estimates - others, variances * result.variance_ratio
    if result.are_differences:
        variances, df = result.variances, result.df
    if result.method == "F test":
        df = result.df
    elif len(estimates) > _MAX_GROUPS_WITH_EXACT_DF:
        df = np.floor(df + 1e-6)
    # Two groups have one comparison, which is the test of their stratum.
    is_pair = segments.repeat(segments.sizes == 2)
    with np.errstate(all="ignore"):
        pair_variances = differences**2 / segments.repeat(test.f)
    se = np.sqrt(np.where(is_pair & (pair_variances > 0), pair_variances, variances))
    tests = compute_t_tests(
        differences, se, np.where(is_pair, segments.repeat(test.df_denominator), df)
    )
    p, repeats = tests["p"].copy(), segments.starts[segments.sizes == 2] + 1
    p[repeats] = np.nan
    p = adjust_p_values(p, adjust)
    p[repeats] = p[repeats - 1]
    columns = dict(others=others, difference=differences, se=se, t=tests["t"], p=tests["p"])
    table = to_frame(columns | dict(p_adjusted=p))
    name = resolve_name_conflicts(table.columns, [term])[term]
    table = table.insert_column(0, pl.Series(name, estimates))
    table = table.rename(resolve_name_conflicts(keys.columns, table.columns))
    return keys[result.strata.indexes].hstack(table)
