"""A category's difference from the reference, as the slope of a simple regression on its dummy."""

from dataclasses import dataclass, replace

from slopewise.formulas.linalg import LDL, Symmetric, Vector, build_unit_vector, dot, residualize
from slopewise.formulas.ols import Solution
from slopewise.formulas.ops import Element, Ops, divide
from slopewise.formulas.vcov import Vcov

# Dummies are of size 1, so a smaller squared share of one in another is rounding.
ALIASING_TOLERANCE = 1e-14


def isolate_difference[V: Element](
    solution: Solution[V], difference: V, sxx: V, is_undetermined: V
) -> Solution[V]:
    """The solution with one difference as its slope, so that each has a status of its own.

    `sxx` is the sum of squares of its dummy, net of all the other regressors.
    """
    spec = solution.spec
    return replace(
        solution,
        spec=replace(spec, resolutions=spec.resolutions[-2:], has_slope=True, absorb_count=0),
        ldl=LDL([[], [difference]], [sxx, solution.rss]),
        bread=[solution.bread[0], 1.0 / sxx],
        precision=replace(solution.precision, x_constant=is_undetermined),
    )


@dataclass(slots=True)
class DummyCoefficient[V: Element]:
    """One dummy's coefficient in a regression whose last regressors are the dummies."""

    # The linear combination of the orthogonal coefficients that gives it.
    weights: Vector[V]
    solution: Solution[V]

    @classmethod
    def from_solution(cls, ops: Ops[V], solution: Solution[V], index: int) -> DummyCoefficient[V]:
        """`index` counts the regressors, without the intercept."""
        ldl, count = solution.ldl, solution.spec.control_count + 1
        weights = residualize(ops, ldl.lower, build_unit_vector(index, count), "weight")
        bread = Symmetric[V].from_diagonal(solution.bread[1:]).compute_quadratic_form(weights)
        sxx = divide(ops, 1.0, ops.named("bread", bread))
        # If a later dummy was dropped as a combination that includes this one, the coefficient
        # measures the category from a mixture of that other category and the reference.
        is_aliased = ldl.pivots[index] == 0.0
        for later in range(index + 1, count):
            share = weights[later] * weights[later] * sxx
            is_included = share > ALIASING_TOLERANCE * ldl.compute_explained(later)
            is_aliased = is_aliased | ((ldl.pivots[later] == 0.0) & is_included)
        difference = ops.named("difference", dot(weights, solution.coef[1:]))
        return cls([0.0, *weights], isolate_difference(solution, difference, sxx, is_aliased))

    def transform_vcov(self, vcov: Vcov[V], is_defined: V | bool) -> Vcov[V]:
        """The vcov of `solution`, from that of the whole regression."""

        def transform(matrix: Symmetric[V]) -> Symmetric[V]:
            return Symmetric.from_diagonal([0.0, matrix.compute_quadratic_form(self.weights)])

        unidentified = vcov.unidentified and transform(vcov.unidentified)
        matrix = transform(vcov.matrix)
        return replace(vcov, matrix=matrix, unidentified=unidentified, slope_defined=is_defined)


def compute_welch_df[V: Element](share: V, treatment_df: V, reference_df: V) -> V:
    """The Welch-Satterthwaite df of a variance, of which the treatment contributes `share`."""
    return 1.0 / (share * share / treatment_df + (1.0 - share) * (1.0 - share) / reference_df)


def compute_fieller_interval[V: Element](
    ops: Ops[V], lift: V, relative_vcov: Symmetric[V], critical_value: V
) -> tuple[V, V]:
    """Every lift L for which difference − L·mean passes the t test against 0.

    `relative_vcov` is that of the reference's mean and the difference, over the squared mean. The
    interval is unbounded, and null, when the mean itself passes.
    """
    mean_term, covariance, difference_term = (
        critical_value * critical_value * relative_vcov[index] for index in ((0, 0), (0, 1), (1, 1))
    )
    fieller_denominator = ops.null_unless(mean_term < 1.0, 1.0 - mean_term)
    discriminant = difference_term * fieller_denominator + covariance * covariance
    margin = ops.sqrt(ops.greatest(discriminant + lift * (lift * mean_term - 2.0 * covariance), 0))
    center = lift - covariance
    return (center - margin) / fieller_denominator, (center + margin) / fieller_denominator


def compute_ratio_score[V: Element](
    ops: Ops[V], ratio: V, treatment: tuple[V, V], reference: tuple[V, V]
) -> V:
    """Miettinen and Nurminen's z for a ratio of proportions, from each proportion and its n.

    The variance is taken at the maximum-likelihood proportions that have this ratio.
    """
    (p1, n1), (p0, n0) = treatment, reference
    total, events = n1 + n0, n1 * p1 + n0 * p0
    b = n1 * (ratio + p1) + n0 * (1.0 + p0 * ratio)
    q0 = 2.0 * events / (b + ops.sqrt(ops.greatest(b * b - 4.0 * total * ratio * events, 0.0)))
    variance = ratio * q0 * ((1.0 - ratio * q0) / n1 + ratio * (1.0 - q0) / n0)
    return (p1 - ratio * p0) / ops.sqrt(ops.greatest(variance, 1e-300) * total / (total - 1.0))
