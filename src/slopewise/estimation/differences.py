"""From a model and a source to `Differences`, the plain data behind a contrast."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from slopewise.engines import Rows, build_sums
from slopewise.errors import Option, SlopewiseError, SourceChangedError
from slopewise.estimation import anova, categories
from slopewise.estimation.design import Design, read
from slopewise.estimation.dummies import get_sort_keys
from slopewise.estimation.dummy_regression import (
    DummyRegression,
    estimate_reference_vcov,
    fit_dummies,
)
from slopewise.estimation.residuals import filter_used, get_weight, join_groups
from slopewise.formulas import across
from slopewise.formulas.anova import VcovSummary, compute_trace_test
from slopewise.formulas.contrast import compute_welch_df, isolate_difference
from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import Symmetric, add_all
from slopewise.formulas.ops import Lookup, divide
from slopewise.formulas.segments import Segments
from slopewise.formulas.vcov import compute_classical_vcov
from slopewise.model.options import Model, is_same_column
from slopewise.numeric.arrays import STATUS_CODES, Array, evaluate, ops, to_arrays, to_frame
from slopewise.numeric.merging import merge_moments
from slopewise.numeric.segments import find_segment_starts
from slopewise.sources.base import Source

type Arrays = dict[str, Array]

_STATISTICS = ("difference", "se", "t", "p", "low", "high", "df")
_ROLES = ("treatment", "reference")


def estimate_contrast(source: Source, model: Model, reference: Any) -> Differences:
    """The category is the model's last key."""
    if any(is_same_column(key, model.by[-1]) for key in model.by[:-1]):
        raise SlopewiseError(
            t"{Option('category')} is also a key of the groups; remove it from {Option('by')}"
        )

    def fit_rows(rows: Rows, design: Design) -> Differences:
        cells, regression = categories.accumulate_categories(rows, design), None
        values = categories.list_categories(cells, design, reference)
        first = values.head(1) if len(values) else values.clear(1)
        if model.partialled:
            regression = fit_dummies(rows, design, values, int(cells["n"].sum()))
        elif model.cluster:
            cells = categories.add_cluster_sums(rows, design, cells, first)
        elif model.robust:
            cells = categories.add_hc_sums(rows, design, cells)
        cells = cells.sort(*design.model.keys[:-1], *get_sort_keys(values.name, values.dtype))
        return Differences(design, cells, first, regression, source)

    return read(source, model, fit_rows, {"category": model.by[-1]}, allow_text_controls=True)


def _test_difference(inference: Inference[Array]) -> Arrays:
    statistics = (*inference.test(inference.estimate_term(-1)), inference.df)
    solution = inference.solution
    return dict(zip(_STATISTICS, statistics), status=inference.status) | dict(
        sxx=solution.sxx, df_residual=solution.df_residual
    )


@dataclass(frozen=True, eq=False, repr=False)
class Differences:
    """Differences between the means of categories, in every group."""

    # The category is the last key of this design and of the cells, which hold unadjusted moments.
    design: Design
    cells: pl.DataFrame
    reference_value: pl.Series
    # With controls or fixed effects, the differences come from this.
    regression: DummyRegression | None
    source: Source | None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds sums alone, so whatever would need the rows again is computed now."""
        regression = self.regression
        if regression is not None:
            regression = replace(regression, design=regression.design.to_picklable())
        state: dict[str, Any] = dict(design=self.design.to_picklable(), regression=regression)
        with suppress(SlopewiseError):
            state["anova"] = self.anova
            name = "lift_inputs" if self.design.model.robust else "with_robust_vcov"
            state[name] = getattr(self, name)
        return state | dict(cells=self.cells, reference_value=self.reference_value, source=None)

    @property
    def reference(self) -> Any:
        return self.reference_value.item()

    @cached_property
    def group_design(self) -> Design:
        """The unadjusted design without the category."""
        model = categories.build_means_design(self.design).model
        return replace(self.design, model=replace(model, by=model.by[:-1]))

    def read[T](self, job: Callable[[Rows, Design], T]) -> T:
        """Run a job on the prepared rows, which are read again."""
        model = self.design.model
        return read(self._get_source(), model, job, {"category": model.by[-1]}, again=True)

    def _get_source(self) -> Source:
        if self.source is None:
            raise SlopewiseError("this needs the rows, and a contrast from a pickle has none")
        return self.source

    @cached_property
    def with_robust_vcov(self) -> Differences:
        """This classical contrast with standard errors that assume no common variance."""
        model = self.design.model
        model = replace(model, se="hc1" if len(model.absorb) == 2 else "hc2")
        if model.partialled or model.weights is not None:
            return estimate_contrast(self._get_source(), model, self.reference)
        design = replace(self.design, model=model)
        return replace(self, design=design, cells=categories.add_hc_sums(None, design, self.cells))

    @cached_property
    def groups(self) -> pl.DataFrame:
        """Each group's moments over all categories, `ss_within` and `category_count`."""
        keys, resolutions = self.group_design.model.keys, self.group_design.spec.resolutions
        cells = self.cells.with_columns(is_used=pl.col("n") > 0)
        totals = dict(ss_within="syy", category_count="is_used")
        return merge_moments(cells, keys, resolutions, totals=totals).with_row_index("group")

    @cached_property
    def used_cells(self) -> pl.DataFrame:
        """The cells that have rows, with the index of each and of its group."""
        keys = self.group_design.model.keys
        segments = Segments(find_segment_starts(self.cells, keys), self.cells.height)
        group = pl.Series(
            np.repeat(np.arange(len(segments.starts)), segments.sizes), dtype=pl.UInt32
        )
        return self.cells.with_columns(group=group).filter(pl.col("n") > 0).with_row_index("index")

    @property
    def _is_reference(self) -> pl.Expr:
        return pl.col(self.design.model.keys[-1]) == pl.lit(self.reference_value).first()

    @cached_property
    def pairs(self) -> pl.DataFrame:
        """For each row of the table: its group, and its cells as `treatment_` and `reference_`."""
        names = ["index", "n", "weight", "y_mean", "y_rest", "syy", "cluster_count"]
        names += ["meat", "meat_cross", "max_leverage", "squared_leverage"]
        statistics = pl.selectors.by_name(names, require_all=False)
        pairs, category = self.groups, pl.col(self.design.model.keys[-1]).alias("category")
        for role, condition in zip(_ROLES, (~self._is_reference, self._is_reference)):
            cells = self.used_cells.filter(condition).select("group", statistics, category)
            cells = cells.select("group", pl.exclude("group").name.prefix(f"{role}_"))
            pairs = pairs.join(cells, "group", "left", maintain_order="left_right")
        return pairs

    def _evaluate_pairs(self, formula: Callable[[Lookup[Array]], Any]) -> Arrays:
        pairs, model = self.pairs, self.design.model
        if model.robust:
            pairs = pairs.with_columns(max_leverage=pl.max_horizontal("^.*_max_leverage$"))
        if model.cluster:
            pairs = pairs.with_columns(cluster_count=pl.max_horizontal("^.*_cluster_count$"))
        return evaluate(formula, pairs, fill_null=0.0)

    def _infer_unadjusted(self, get: Lookup[Array]) -> Inference[Array]:
        """Its vcov is that of the reference's mean and the difference."""

        def get_both(name: str) -> list[Array]:
            return [get(f"{role}_{name}") for role in _ROLES]

        design, model = self.group_design, self.design.model
        weight, reference_weight = get_both("weight")
        difference = np.subtract(*get_both("y_mean")) + np.subtract(*get_both("y_rest"))
        sxx = divide(ops, weight, weight + reference_weight) * reference_weight
        solution = categories.solve_one_way(design, get)
        solution = isolate_difference(solution, difference, sxx, sxx == 0.0)
        if not model.robust:
            return Inference(ops, solution, compute_classical_vcov(ops, solution))
        meat, reference_meat = get_both("meat")
        cross = get("treatment_meat_cross") if model.cluster else 0.0
        matrix = [[reference_meat, cross - reference_meat], [meat + reference_meat - 2.0 * cross]]
        return Inference(
            ops, solution, categories.scale_meat(design, solution, get, Symmetric(matrix))
        )

    def _test_unadjusted(self, get: Lookup[Array]) -> Arrays:
        inference = self._infer_unadjusted(get)
        if self.design.model.se == "hc2":
            share = get("treatment_meat") / inference.vcov.matrix[1, 1]
            dfs = (
                ops.greatest(1.0 / get(f"{role}_squared_leverage") - 1.0, 1.0) for role in _ROLES
            )
            inference.df = ops.where(inference.is_ok, compute_welch_df(share, *dfs), inference.df)
        return _test_difference(inference)

    def _select_by_dummy(self, fit: DummyRegression, columns: Arrays, name: str) -> Array:
        """For each row of the table, its group's value of `{name}_{i}`, where i is its dummy."""
        values = np.stack([columns[f"{name}_{index}"] for index in range(fit.dummy_count)])
        return values[self._dummy_indexes, self.pairs["group"].to_numpy()]

    @cached_property
    def _dummy_indexes(self) -> Array:
        """A group with no other category takes the first dummy, which is 0 there."""
        assert self.regression is not None
        indexes = (
            self.regression.categories[1:].to_frame("treatment_category").with_row_index("dummy")
        )
        pairs = self.pairs.join(indexes, "treatment_category", "left", maintain_order="left")
        return pairs["dummy"].fill_null(0).to_numpy()

    @cached_property
    def statistics(self) -> Arrays:
        """For each row of the table: the `_STATISTICS`, status, sxx and df_residual."""
        if (fit := self.regression) is None:
            return self._evaluate_pairs(self._test_unadjusted)

        def test_dummies(get: Lookup[Array]) -> Arrays:
            tests = enumerate(map(_test_difference, fit.infer_differences(get)))
            return {f"{name}_{i}": values for i, test in tests for name, values in test.items()}

        columns = evaluate(test_dummies, fit.groups, fill_null=0.0)
        names = (*_STATISTICS, "status", "sxx", "df_residual")
        statistics = {name: self._select_by_dummy(fit, columns, name) for name in names}
        n, reference_n = to_arrays(self.pairs, ["treatment_n", "reference_n"], fill=0.0).values()
        status = statistics["status"]
        status[(n > 0) & (status == STATUS_CODES["constant_x"])] = STATUS_CODES["collinear_x"]
        if self.design.model.robust:
            # A category's only row has leverage 1, even where two fixed effects hide that.
            is_single = (np.minimum(n, reference_n) == 1) & (status == STATUS_CODES["ok"])
            status[is_single] = STATUS_CODES["no_inference"]
            for name in _STATISTICS[1:-1]:
                statistics[name][is_single] = np.nan
        return statistics

    @cached_property
    def result(self) -> pl.DataFrame:
        """As `table`, under internal names whatever the keys are called."""
        col, has_means = pl.col, pl.col("n_nonpositive") == 0
        lacks_reference = (
            has_means & col("treatment_n").is_not_null() & col("reference_n").is_null()
        )
        statistics = to_frame({name: self.statistics[name] for name in (*_STATISTICS, "status")})
        return self.pairs.hstack(statistics).select(
            *self.group_design.model.keys,
            col("treatment_category").alias("category"),
            pl.lit(self.reference_value).first().alias("reference"),
            *_STATISTICS,
            "n_dropped",
            mean=pl.when(has_means).then("treatment_y_mean"),
            reference_mean=pl.when(has_means).then("reference_y_mean"),
            n=col("treatment_n").fill_null(0),
            reference_n=col("reference_n").fill_null(0),
            status=pl.when(lacks_reference).then(pl.lit("no_reference")).otherwise("status"),
        )

    @cached_property
    def table(self) -> pl.DataFrame:
        """A row per group and category other than the reference, sorted by both."""
        return self.group_design.restore_names(self.result)

    def label_rows(self, columns: Arrays) -> pl.DataFrame:
        """A table of the keys, the category and the given columns."""
        labels = self.result.select(*self.group_design.model.keys, "category")
        return self.group_design.restore_names(labels.hstack(to_frame(columns)))

    @cached_property
    def lift_inputs(self) -> Arrays:
        """For each row of a robust contrast's table, what a lift needs besides the difference.

        That is the `variance` of the reference's mean, its `covariance` with the difference, the
        vcov's `df`, and each category's effective number of rows or clusters, `{role}_units`.
        """

        def read_vcov(get: Lookup[Array]) -> dict[str, Array | float]:
            vcov = self._infer_unadjusted(get).vcov
            return dict(variance=vcov.matrix[0, 0], covariance=vcov.matrix[0, 1], df=vcov.df)

        if (fit := self.regression) is None:
            inputs = self._evaluate_pairs(read_vcov)
        else:
            references = self.used_cells.filter(self._is_reference)
            columns = self.read(partial(estimate_reference_vcov, fit=fit, references=references))
            inputs = dict(
                variance=columns["variance"][self.pairs["group"].to_numpy()],
                covariance=self._select_by_dummy(fit, columns, "covariance"),
                df=self.statistics["df"],
            )
        model, counts = self.design.model, self.used_cells["n"]
        if model.cluster or model.weights is not None:
            counts = self.read(self._count_effective_units)
        units = {f"{role}_units": counts.gather(self.pairs[f"{role}_index"]) for role in _ROLES}
        return inputs | to_arrays(pl.DataFrame(units), units)

    def _count_effective_units(self, rows: Rows, design: Design) -> pl.Series:
        """Kish's effective number of rows or clusters in each of the `used_cells`."""
        model, size, counts = design.model, rows.ops.col("size"), []
        rows = filter_used(rows).with_columns(size=get_weight(rows, design), rows=1.0)
        sums = build_sums(["size", "rows"])
        for units in [rows.aggregate([*model.keys, way], sums) for way in model.cluster_keys] or [
            rows
        ]:
            totals = units.with_columns(square=size * size)
            frame = totals.aggregate(model.keys, sums | build_sums(["square"])).collect()
            frame = join_groups(self.used_cells.select(*model.keys, "n"), frame, model.keys)
            if (frame["rows"].fill_null(0) != frame["n"]).any():
                raise SourceChangedError
            counts.append(frame["size"] ** 2 / frame["square"])
        return pl.select(units=pl.min_horizontal(counts)).to_series()

    @cached_property
    def anova(self) -> pl.DataFrame:
        """Per group, the F test that all categories share one mean."""
        sums = self._compute_sums_of_squares()
        status, is_ok = sums["status"], sums["status"] == STATUS_CODES["ok"]
        ss_between, df_between, df = sums["ss_between"], sums["df_between"], sums["df_residual"]
        with np.errstate(all="ignore"):
            f = ss_between / df_between * df / sums["rss"]
            if self.design.model.robust and is_ok.any():
                f, df_between, df = self._test_robustly(ss_between, df_between)
        is_valid = is_ok & np.isfinite(f + df_between + df)
        status[is_ok & ~is_valid] = STATUS_CODES["no_inference"]
        f = np.where(is_valid, f, np.nan)
        df_between, df = (
            np.where(is_valid, value, np.nan)
            if self.design.model.robust
            else value.astype(np.int64)
            for value in (df_between, df)
        )
        columns = dict(f=f, p=across.FTest(f, df_between, df).p, df_between=df_between, df=df)
        keys = [self.groups[key] for key in self.group_design.model.keys]
        return self.group_design.restore_names(to_frame(columns | dict(status=status), keys))

    def _compute_sums_of_squares(self) -> Arrays:
        """Each group's classical analysis of variance, with its status."""
        fit, count = self.regression, self.groups["category_count"].to_numpy()

        def compute_sums(get: Lookup[Array]) -> dict[str, Array | float]:
            if fit is None:
                solution = categories.solve_one_way(self.group_design, get)
                rank, ss_between = ops.greatest(get("category_count") - 1.0, 0.0), 0.0
            else:
                solution = fit.solve(get)[0]
                dummies = list(zip(solution.coef[1:], solution.ldl.pivots))[-fit.dummy_count :]
                rank = ops.named("rank", add_all(1.0 * (pivot > 0.0) for _, pivot in dummies))
                ss_between = add_all(slope * pivot * slope for slope, pivot in dummies)
            solution = isolate_difference(solution, 0.0 * rank, get("weight"), rank == 0.0)
            status = Inference(ops, solution, compute_classical_vcov(ops, solution)).status
            sums = dict(rss=solution.rss, df_residual=solution.df_residual)
            return dict(status=status, df_between=rank, ss_between=ss_between, **sums)

        sums = evaluate(compute_sums, self.groups if fit is None else fit.groups, fill_null=0.0)
        if fit is None:
            sums["ss_between"] = self._expand_to_all_groups(
                across.dispersion(*self._center_means())
            )
        is_aliased = (count > 1) & (sums["status"] == STATUS_CODES["constant_x"])
        sums["status"][is_aliased] = STATUS_CODES["collinear_x"]
        return sums

    def _center_means(self) -> tuple[Array, Array, Array]:
        """The used cells' means minus their group's first, their weights, and group starts."""
        cells = self.used_cells
        groups = Segments(find_segment_starts(cells, ["group"]), cells.height)
        mean, correction, weight = to_arrays(cells, ("y_mean", "y_rest", "weight")).values()
        return (mean - groups.repeat(mean[groups.starts])) + correction, weight, groups.starts

    def _expand_to_all_groups(self, values: Array) -> Array:
        """A value for every group, from one for each group that has rows."""
        expanded = np.full(self.groups.height, np.nan)
        expanded[self.groups["category_count"].to_numpy() > 0] = values
        return expanded

    def _test_robustly(self, ss_between: Array, rank: Array) -> across.FTest:
        means, weights, starts = self._center_means()
        if (fit := self.regression) is not None:
            ways = self.read(partial(anova.summarize_dummy_vcov, fit=fit))
            fewest = self._expand_to_all_groups(
                np.minimum.reduceat(self.used_cells["n"].to_numpy(), starts)
            )
            if self.design.model.cluster:
                fewest = self.read(partial(anova.count_fewest_clusters, groups=self.groups))
            # A category's only row or cluster leaves no residual to estimate its variance from.
            return compute_trace_test(np.where(fewest > 1, ss_between, np.nan), rank, ways)
        if self.design.model.cluster:
            ways = self.read(partial(anova.summarize_mean_vcov, cells=self.cells))
            ways = [VcovSummary(*map(self._expand_to_all_groups, way)) for way in ways]
            return compute_trace_test(ss_between, rank, ways)
        variances, df = evaluate(categories.compute_jackknife_variance, self.used_cells).values()
        test = across.equality_test(
            means, weights=weights, variances=variances, df=df, starts=starts
        )
        return across.FTest(*map(self._expand_to_all_groups, test))
