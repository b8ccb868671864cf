"""A row's residual and leverage under its group's solution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from slopewise.formulas.linalg import (
    Vector,
    dot,
    multiply,
    read_vector,
    residualize,
    subtract_products,
    to_columns,
)
from slopewise.formulas.ols import Solution, Specification
from slopewise.formulas.ops import Element, Lookup, Ops
from slopewise.formulas.precision import ROUNDING, UNDERFLOW_THRESHOLD


@dataclass(slots=True)
class Projection[V: Element]:
    """The part of a `Solution` that a later pass joins to the rows."""

    lower: Sequence[Sequence[V]]
    # The square root of each term's bread, which scales its orthogonal regressor to length 1.
    root_bread: Vector[V]

    @classmethod
    def from_solution(cls, ops: Ops[V], solution: Solution[V]) -> Self:
        return cls(solution.ldl.lower, [ops.sqrt(value) for value in solution.bread])

    @classmethod
    def from_columns(cls, get: Lookup[V], size: int) -> Self:
        lower = [read_vector(get, f"lower_{j}", j) for j in range(size)]
        return cls(lower, read_vector(get, "root_bread", size))

    def normalize(self, net: Vector[V]) -> Vector[V]:
        """The orthonormal regressors, from the residualized controls and x."""
        return [multiply(*pair) for pair in zip([1.0, *net], self.root_bread)]

    def to_columns(self) -> dict[str, V | float]:
        columns = to_columns("root_bread", self.root_bread)
        for j, row in enumerate(self.lower):
            columns.update(to_columns(f"lower_{j}", row))
        return columns


@dataclass(slots=True)
class RowFit[V: Element]:
    weight: V | float
    # The orthonormal regressors: the constant, the controls and x. With one absorbed column, the
    # first is the dummy of the row's own fixed effect.
    regressors: Vector[V]
    residual: V
    # x and y with the center, the fixed effects and the controls partialled out.
    net_x: V | float
    net_y: V | float

    @classmethod
    def from_columns(cls, get: Lookup[V], size: int, weight: V | float) -> Self:
        regressors = read_vector(get, "regressor", size)
        return cls(weight, regressors, get("residual"), get("dx"), get("dy"))

    def to_columns(self) -> dict[str, V | float]:
        columns = dict(dx=self.net_x, dy=self.net_y, residual=self.residual)
        return columns | to_columns("regressor", self.regressors)

    @property
    def leverage(self) -> V | float:
        return multiply(self.weight, dot(self.regressors, self.regressors))

    @property
    def partial_leverage(self) -> V | float:
        """The row's share of the sum of squares of the residualized x."""
        return multiply(self.weight, multiply(self.regressors[-1], self.regressors[-1]))

    @property
    def squared_residual(self) -> V | float:
        """The row's share of the residual sum of squares."""
        return multiply(self.weight, self.residual) * self.residual

    def get_reported_regressors(self, spec: Specification[V]) -> Vector[V]:
        """The regressors without the constant, unless the model may report an intercept."""
        return self.regressors[spec.reports_intercept is False :]


def fit_row[V: Element](
    ops: Ops[V], projection: Projection[V], deviations: Vector[V], weight: V | float
) -> RowFit[V]:
    """From a row's deviations from the center: the controls, x and y."""
    net = residualize(ops, projection.lower, deviations[:-1], "net")
    *control_slopes, slope = projection.lower[-1]
    net_y = subtract_products(deviations[-1], control_slopes, net)
    if control_slopes:
        net_y = ops.named("net_y", net_y)
    residual = ops.named("residual", subtract_products(net_y, [slope], net[-1:]))
    return RowFit(weight, projection.normalize(net), residual, net[-1], net_y)


def has_source_changed[V: Element](
    ops: Ops[V], solution: Solution[V], *, rss: V, leverage_sum: V
) -> V:
    """Whether a later pass's squared residuals or leverages sum to other than they must."""
    spec, counts, precision = solution.spec, solution.counts, solution.precision
    error, y_rounding = precision.relative_error_bound, ROUNDING * solution.center[-1]
    rounding = y_rounding * y_rounding + precision.residual_rounding * precision.residual_rounding
    rss_tolerance = 1e-7 * solution.rss + 100.0 * error * solution.total_sum_of_squares
    rss_tolerance = rss_tolerance + 16.0 * counts.weight * rounding + UNDERFLOW_THRESHOLD
    rank = ops.where(solution.sxx > 0.0, 1.0, 0.0) + solution.control_rank
    if spec.absorb_count < 2:  # a pass cannot compute the leverage of two sets of fixed effects
        rank = rank + (counts.n - solution.df_total)
    is_comparable = (counts.n_nonpositive == 0) & (counts.n > 0) & (error < 1e-4)
    if spec.has_slope:
        is_comparable = is_comparable & (solution.sxx > UNDERFLOW_THRESHOLD)
    y_changed = ops.abs(rss - solution.rss) > rss_tolerance
    x_changed = ops.abs(leverage_sum - rank) > (1e-7 + 100.0 * error) * rank
    return is_comparable & ~precision.x_constant & (y_changed | x_changed)
