"""Rounding error bounds, and the rank tests that tell collinearity from rounding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from slopewise.formulas.linalg import LDL, Vector, add_all
from slopewise.formulas.ops import EPSILON, Element, Ops, divide

# The constant of the error bound, times ε. tests/facade/test_accuracy.py checks it against exact
# fractions.
ROUNDING = 4 * EPSILON
# A statistic is reported only if it exceeds its error bound by this factor.
FOUR_DIGITS = 1e4
NINE_DIGITS = 1e-9
# Squares of values below about 1e-140 lose digits to underflow.
UNDERFLOW_THRESHOLD = 1e-280
# One pass gives 9 digits up to this |mean| / standard deviation.
MAX_CONDITION_NUMBER = NINE_DIGITS / ROUNDING
# A variable is collinear if its residual has less than this share of its standard deviation.
COLLINEARITY_TOLERANCE = 1e-10
# Beyond this many ticks, the rounding of a double can hide real differences between integers.
_MAX_SAFE_TICKS = 1e9


@dataclass(frozen=True, slots=True)
class Resolution[V]:
    """How finely a variable's column type holds its values."""

    # The step between the values of an integer, decimal or temporal type; 0 for a float or a log.
    tick: float = 0.0
    # The rounding of a float that is narrower than a double, in units of `ROUNDING`.
    coarseness: V | float = 1.0
    is_log: bool = False

    @property
    def max_magnitude(self) -> float:
        """Ticks are subtracted exactly, so the rounding of larger values does not count."""
        return _MAX_SAFE_TICKS * self.tick if self.tick else float("inf")

    @property
    def is_narrow(self) -> bool:
        return not (isinstance(self.coarseness, float) and self.coarseness == 1.0)


def scale_to_input_rounding[V: Element](magnitude: V, resolution: Resolution[V]) -> V:
    """The magnitude of a double whose rounding is that of the variable's own type."""
    if not resolution.is_narrow:
        return magnitude
    if resolution.is_log:  # a relative error before the log is an absolute error after it
        return magnitude + resolution.coarseness
    return magnitude * resolution.coarseness


def is_constant[V: Element](sd: V, magnitude: V) -> V:
    """Whether a standard deviation is only rounding of such values, and not underflow."""
    return (sd <= ROUNDING * magnitude) & ((magnitude > 1e-130) | (magnitude == 0.0))


def compute_sd[V: Element](ops: Ops[V], sum_of_squares: V | float, weight: V) -> V:
    return ops.sqrt(divide(ops, sum_of_squares, weight))


def compute_maximum[V: Element](ops: Ops[V], values: Sequence[V]) -> V:
    return reduce(ops.greatest, values)


def propagate_rounding[V: Element](
    ops: Ops[V], coefficients: Vector[V], roundings: Vector[V]
) -> V | float:
    """The rounding that a residual inherits from its regressors.

    Each counts by its multiple-regression coefficient. Adding up along the elimination would
    double the bound with every correlated control.
    """
    pairs = zip(coefficients, roundings)
    return add_all(ops.abs(ops.named("coefficient", b)) * rounding for b, rounding in pairs)


class RankTest[V: Element]:
    """A `PivotRule` for accurate sums: a regressor whose residual is rounding gets a pivot of 0.

    `magnitudes` are the sizes of the values. With `input_rounding`, the tolerance is that of each
    column's own type, and otherwise that of a double.
    """

    def __init__(
        self,
        ops: Ops[V],
        weight: V,
        magnitudes: Sequence[V],
        resolutions: Sequence[Resolution[V]],
        *,
        input_rounding: bool = False,
    ) -> None:
        self.ops, self.weight, self.input_rounding = ops, weight, input_rounding
        self.magnitudes, self.resolutions = magnitudes, resolutions
        self.roundings: list[V] = []

    def __call__(self, ldl: LDL[V], products: Sequence[V]) -> V:
        if len(products) == 1:  # y
            return products[0]
        total = products[0] + ldl.compute_explained(len(ldl.pivots))
        collinear = self.is_collinear(ldl, products[0], compute_sd(self.ops, total, self.weight))
        return self.ops.where(collinear, 0.0, products[0])

    def is_collinear(self, ldl: LDL[V], residual_sum_of_squares: V, sd: V) -> V:
        """Test the next regressor, whose row of `ldl.lower` must be complete."""
        ops, index = self.ops, len(self.roundings)
        resolution, magnitude = self.resolutions[index], self.magnitudes[index]
        if resolution.tick:
            magnitude = ops.least(magnitude, resolution.max_magnitude + MAX_CONDITION_NUMBER * sd)
        rounding = magnitude + sd
        if self.input_rounding:
            rounding = scale_to_input_rounding(rounding, resolution)
        inherited = propagate_rounding(ops, ldl.regress(index, index), self.roundings)
        self.roundings.append(ops.named(f"rounding_{index}", rounding))
        residual_sd = compute_sd(ops, residual_sum_of_squares, self.weight)
        return is_constant(residual_sd, rounding + inherited) | (
            residual_sd < COLLINEARITY_TOLERANCE * sd
        )


class OnePassRankTest[V: Element]:
    """A `PivotRule` for sums with the relative error `sum_error`, which tracks the pivots' errors.

    `norms` are the square roots of the variables' sums of squares, and 0 for a constant. A
    variable's `sizes` entry bounds the errors of its products; it grows as controls are
    partialled out.
    """

    def __init__(self, ops: Ops[V], sum_error: V, norms: Sequence[V]) -> None:
        self.ops, self.sum_error, self.norms = ops, sum_error, norms
        self.sizes = list(norms)
        # Each variable's multiple-regression coefficients on the controls so far.
        self.coefficients: list[list[V]] = [[] for _ in norms]
        self.pivot_error = sum_error

    def __call__(self, ldl: LDL[V], products: Sequence[V]) -> V:
        ops, index = self.ops, len(ldl.pivots)
        if len(products) == 1:  # y
            return products[0]
        if index:
            self._update_sizes(ldl, index - 1)
        size, norm = self.sizes[index], self.norms[index]
        error = self.sum_error * size
        collinear = error * size <= 1e-6 * norm * norm
        # A small true residual vanishes in its own square much sooner than in its other products.
        for product, other_norm, other_size in zip(
            products, self.norms[index:], self.sizes[index:]
        ):
            collinear = collinear & ((other_norm == 0.0) | (ops.abs(product) <= error * other_size))
        collinear = ops.named(f"collinear_{index}", collinear | (norm == 0.0))
        own_error = error * size / ops.greatest(products[0], error * size + 1e-300)
        largest = ops.greatest(self.pivot_error, ops.where(collinear, 0.0, own_error))
        self.pivot_error = ops.named(f"pivot_error_{index}", largest)
        return ops.where(collinear, 0.0, ops.greatest(products[0], 1e-300))

    def _update_sizes(self, ldl: LDL[V], control: int) -> None:
        for j in range(control + 1, len(self.norms)):
            slope, pairs = (
                ldl.lower[j][control],
                zip(self.coefficients[j], self.coefficients[control]),
            )
            earlier = [self.ops.named(f"coefficient_{j}", a - slope * b) for a, b in pairs]
            self.coefficients[j] = [*earlier, slope]
            size = self.norms[j] + propagate_rounding(self.ops, self.coefficients[j], self.norms)
            self.sizes[j] = self.ops.named(f"size_{j}", size)
