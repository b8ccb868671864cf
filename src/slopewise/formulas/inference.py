"""From a `Solution` and its `Vcov` to the status, any linear combination and the result row."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from slopewise.formulas.linalg import (
    Symmetric,
    Vector,
    add_all,
    build_unit_vector,
    dot,
    is_zero,
    residualize,
    subtract_products,
)
from slopewise.formulas.ols import Solution
from slopewise.formulas.ops import Element, InferenceOps
from slopewise.formulas.precision import FOUR_DIGITS, ROUNDING, UNDERFLOW_THRESHOLD
from slopewise.formulas.vcov import Vcov

# A smaller share of a combination's bread along an unidentified direction is rounding.
ALIASING_TOLERANCE = 1e-12
# A level of a text control with a smaller share of a group's weight does not occur in it.
MIN_LEVEL_SHARE = 1e-13


@dataclass(slots=True)
class Estimate[V]:
    """Each is null where the data does not support it."""

    value: V
    se: V


class TermStatistics[V](NamedTuple):
    estimate: V
    se: V
    t: V
    p: V
    low: V
    high: V


class Inference[V: Element]:
    """A fitted model: `coef`, `vcov` and `df`. Every reported term is a linear combination.

    A vector of weights has an entry for the intercept, each control and x, in that order.
    """

    def __init__(self, ops: InferenceOps[V], solution: Solution[V], vcov: Vcov[V]) -> None:
        self.ops, self.solution, self.vcov, self.df = ops, solution, vcov, vcov.df
        spec, counts, precision = solution.spec, solution.counts, solution.precision
        center, *slopes = solution.coef
        slopes = [ops.where(precision.y_constant, 0.0, slope) for slope in slopes]
        self.coef = [center, *(ops.named("coef", slope) for slope in slopes)]

        self.has_means = ops.named("has_means", (counts.n_nonpositive == 0) & (counts.n > 0))
        is_determined = self.has_means & ~precision.x_constant
        collinear = {"collinear_x": solution.sxx == 0.0} if spec.may_be_collinear else {}
        if collinear:
            is_determined = is_determined & (solution.sxx > 0.0)
        underflows = solution.total_sum_of_squares < UNDERFLOW_THRESHOLD
        if spec.has_slope:
            underflows = underflows | (solution.sxx < UNDERFLOW_THRESHOLD)
        is_rounding = (precision.relative_error_bound * FOUR_DIGITS >= 1.0) | underflows
        is_imprecise = ops.named("is_imprecise", ~precision.y_constant & is_rounding)
        self.has_coef = ops.named("has_coef", is_determined & ~is_imprecise)

        main_term = build_unit_vector(spec.term_count - 1 if spec.has_slope else 0, spec.term_count)
        self._main_variance, is_valid = self._compute_variance(main_term, "main_variance")
        status = ops.first_match(
            nonpositive_y=counts.n_nonpositive > 0,
            too_few_rows=solution.df_residual == 0,
            constant_x=precision.x_constant,
            **collinear,
            constant_y=precision.y_constant,
            imprecise=is_imprecise,
            perfect_fit=precision.is_perfect_fit,
            no_inference=precision.is_rss_imprecise | ~(is_valid & vcov.slope_defined),
        )
        self.status = ops.named("status", status)
        self.is_ok = ops.is_status(self.status, "ok")

    def to_orthogonal(self, weights: Vector[V]) -> Vector[V]:
        """The weights on `coef` that give the same linear combination."""
        constant, *others = weights
        centers = self.solution.center
        centered = [subtract_products(w, [constant], [c]) for w, c in zip(others, centers)]
        return [constant, *residualize(self.ops, self.solution.ldl.lower, centered, "weight")]

    def _compute_variance(self, orthogonal: Vector[V], name: str) -> tuple[V, V]:
        """A combination's variance, and whether that is representable and more than rounding."""
        ops, vcov = self.ops, self.vcov
        variance = ops.named(name, vcov.matrix.compute_quadratic_form(orthogonal))
        is_valid = ops.between(variance, 1e-300, 1e300)
        if vcov.noise_floor is not None:
            is_valid = is_valid & (variance > vcov.noise_floor * self._compute_bread(orthogonal))
        if vcov.unidentified is not None:
            is_valid = is_valid & self._is_identified(orthogonal, vcov.unidentified)
        return variance, is_valid

    def _compute_bread(self, orthogonal: Vector[V]) -> V | float:
        return Symmetric[V].from_diagonal(self.solution.bread).compute_quadratic_form(orthogonal)

    def _is_identified(self, orthogonal: Vector[V], directions: Symmetric[V]) -> V:
        share = self.ops.named("unidentified", directions.compute_quadratic_form(orthogonal))
        return share <= ALIASING_TOLERANCE * self._compute_bread(orthogonal)

    def compute_linear_combination(self, weights: Vector[V], name: str = "estimate") -> Estimate[V]:
        """weights′·β. It is null if it has weight on an intercept or a control that is absent."""
        ops, solution = self.ops, self.solution
        is_estimable = self.has_coef
        if not is_zero(weights[0]):
            is_estimable = is_estimable & solution.spec.reports_intercept
        for weight, pivot in zip(weights[1:-1], solution.ldl.pivots):
            if not is_zero(weight):
                is_estimable = is_estimable & (pivot > 0.0)
        for dummies in solution.spec.factors:
            # In a group without the reference level, these terms would refer to another level.
            if not all(is_zero(weights[i]) for i in (0, *(index + 1 for index in dummies))):
                reference_share = 1.0 - add_all(solution.mean[index] for index in dummies)
                is_estimable = is_estimable & (reference_share > MIN_LEVEL_SHARE)
        orthogonal = self.to_orthogonal(weights)
        if solution.aliased is not None:
            is_estimable = is_estimable & self._is_identified(orthogonal, solution.aliased)
        variance, is_valid = self._compute_variance(orthogonal, f"{name}_variance")
        has_se = self.is_ok & is_estimable & is_valid & self.vcov.others_defined
        return Estimate(
            ops.named(name, ops.null_unless(is_estimable, dot(orthogonal, self.coef))),
            ops.named(f"{name}_se", ops.null_unless(has_se, ops.sqrt(variance))),
        )

    def compute_covariance(self, a: Vector[V], b: Vector[V]) -> V | float:
        """Of two linear combinations. It is valid where both have a standard error."""
        return dot(self.to_orthogonal(b), self.vcov.matrix.multiply(self.to_orthogonal(a)))

    def get_term_weights(self, index: int) -> Vector[V]:
        """The weights of one term: 0 is the intercept, and -1 the slope."""
        return build_unit_vector(index % len(self.coef), len(self.coef))

    def estimate_term(self, index: int) -> Estimate[V]:
        if index % len(self.coef) < len(self.coef) - 1:
            name = f"control_{index - 1}" if index else "intercept"
            return self.compute_linear_combination(self.get_term_weights(index), name)
        # The status already says whether the slope has a standard error.
        ops, has_slope = self.ops, self.solution.spec.has_slope
        se = ops.null_unless(self.is_ok & has_slope, ops.sqrt(self._main_variance))
        slope = ops.null_unless(self.has_coef & has_slope, self.coef[-1])
        return Estimate(ops.named("slope", slope), ops.named("slope_se", se))

    @cached_property
    def t_critical(self) -> V:
        return self.ops.named("t_critical", self.ops.t_crit(self.solution.spec.level, self.df))

    def test(self, estimate: Estimate[V]) -> TermStatistics[V]:
        """The two-sided t test against 0, and the confidence interval."""
        value, se = estimate.value, estimate.se
        t, margin = self.ops.named("t", value / se), self.t_critical * se
        return TermStatistics(
            value, se, t, self.ops.t_p(t, self.df), value - margin, value + margin
        )

    @cached_property
    def has_residual_df(self) -> V:
        return self.ops.named("has_residual_df", self.has_coef & (self.solution.df_residual > 0))

    @cached_property
    def rss(self) -> V:
        """The residual sum of squares as reported: 0 for an exact fit, and null if imprecise."""
        ops, precision = self.ops, self.solution.precision
        rss = ops.null_unless(~precision.is_rss_imprecise, self.solution.rss)
        rss = ops.where(precision.y_constant | precision.is_perfect_fit, 0.0, rss)
        return ops.named("ss_residual", ops.null_unless(self.has_residual_df, rss))

    @cached_property
    def sigma(self) -> V:
        rss, joint_rss = self.rss, self.solution.joint_rss
        if joint_rss is not None:
            rss = self.ops.where(self.solution.precision.is_perfect_fit, rss, 0.0 * rss + joint_rss)
        return self.ops.sqrt(rss / self.solution.df_residual)

    @cached_property
    def x_sd(self) -> V:
        ops, solution, counts = self.ops, self.solution, self.solution.counts
        squares, is_valid = solution.x_sum_of_squares, self.has_coef & (counts.n > 1)
        if solution.spec.has_intercept is not True:
            # The fit can be valid while x's variation about its mean is only rounding.
            rounding = FOUR_DIGITS * ROUNDING * solution.mean[-2]
            varies = (squares == 0.0) | (squares > counts.weight * rounding * rounding)
            is_valid = is_valid & (varies | solution.spec.has_intercept)
        sd = ops.sqrt(squares / counts.weight * counts.n / (counts.n - 1))
        return ops.null_unless(is_valid & solution.spec.has_slope, sd)


def compute_result_row[V: Element](inference: Inference[V]) -> dict[str, V]:
    """The columns of `result_schema.RESULT_SCHEMA`."""
    ops, solution, precision = inference.ops, inference.solution, inference.solution.precision
    intercept, slope = (inference.test(inference.estimate_term(index)) for index in (0, -1))
    total = ops.where(precision.y_constant, 0.0, solution.total_sum_of_squares)
    ss_total = ops.named("ss_total", ops.null_unless(inference.has_residual_df, total))
    is_exact = precision.y_constant | precision.is_perfect_fit
    explained = ops.where(is_exact, total, solution.ldl.compute_explained(-1))
    ss_explained = ops.named("ss_explained", ops.null_unless(inference.has_residual_df, explained))
    r2 = ops.named("r2", ops.null_unless(ss_total > 0.0, ops.least(ss_explained / ss_total, 1.0)))
    covariance = inference.compute_covariance(*map(inference.get_term_weights, (-1, 0)))
    return dict(
        n=solution.counts.n,
        n_dropped=solution.counts.n_dropped,
        df=inference.df,
        intercept=intercept.estimate,
        slope=slope.estimate,
        intercept_se=intercept.se,
        intercept_t=intercept.t,
        intercept_p=intercept.p,
        intercept_low=intercept.low,
        intercept_high=intercept.high,
        slope_se=slope.se,
        slope_t=slope.t,
        slope_p=slope.p,
        slope_low=slope.low,
        slope_high=slope.high,
        r2=r2,
        adj_r2=1.0 - (1.0 - r2) * (solution.df_total / solution.df_residual),
        sigma=inference.sigma,
        ss_total=ss_total,
        ss_explained=ss_explained,
        ss_residual=inference.rss,
        x_mean=ops.null_unless(inference.has_means & solution.spec.has_slope, solution.mean[-2]),
        y_mean=ops.null_unless(inference.has_means, solution.mean[-1]),
        x_sd=inference.x_sd,
        intercept_slope_cov=ops.null_unless(intercept.se + slope.se > 0.0, covariance),
        status=inference.status,
    )
