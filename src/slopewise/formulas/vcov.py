"""Covariance matrices of the coefficients: classical, and the sandwich bread·meat·bread.

All are in the orthogonal basis of `ols.Solution`. A meat is summed over orthonormal regressors, so
that it cannot overflow, and it lacks the constant if the model cannot report an intercept.
"""

from dataclasses import dataclass

from slopewise.formulas.linalg import Symmetric
from slopewise.formulas.ols import Solution
from slopewise.formulas.ops import Element, Ops, divide
from slopewise.formulas.precision import FOUR_DIGITS

# Closer than this to leverage 1, a residual has fewer than 9 digits.
LEVERAGE_TOLERANCE = 1e-6


@dataclass(slots=True)
class Vcov[V: Element]:
    matrix: Symmetric[V]
    df: V
    # A variance below this multiple of its bread is rounding.
    noise_floor: V | None = None
    # Whether the data supports a standard error for the slope, and for the other terms.
    slope_defined: V | bool = True
    others_defined: V | bool = True
    # The sum of v·v′ over the unit directions v, on the scale of the bread, that only one cluster
    # identifies. A combination of the coefficients along any of them has no standard error.
    unidentified: Symmetric[V] | None = None
    # The variance of one new observation of weight 1, if it is not sigma².
    observation_variance: V | None = None


def compute_classical_vcov[V: Element](ops: Ops[V], solution: Solution[V]) -> Vcov[V]:
    """sigma²·(X′WX)⁻¹."""
    variance = ops.named("error_variance", divide(ops, solution.rss, solution.df_residual))
    diagonal = [variance * bread for bread in solution.bread]
    return Vcov(Symmetric.from_diagonal(diagonal), solution.df_residual)


def apply_bread[V: Element](
    ops: Ops[V], solution: Solution[V], meat: Symmetric[V], factor: V | float = 1.0
) -> Symmetric[V]:
    """factor·bread·meat·bread."""
    missing = len(solution.bread) - len(meat)
    roots = [ops.sqrt(bread) for bread in solution.bread]

    def compute_entry(i: int, j: int) -> V | float:
        if i < missing:
            return 0.0
        bread = solution.bread[i] if i == j else roots[i] * roots[j]
        return ops.named(f"vcov_{i}_{j}", bread * meat[i - missing, j - missing] * factor)

    return Symmetric.build(len(roots), compute_entry)


def compute_sandwich_vcov[V: Element](
    ops: Ops[V],
    solution: Solution[V],
    meat: Symmetric[V],
    *,
    small_sample_correction: V | float,
    df: V,
    slope_defined: V | bool = True,
    others_defined: V | bool = True,
) -> Vcov[V]:
    """A robust vcov, whose variances must stand above the rounding of the sums."""
    noise = FOUR_DIGITS * solution.precision.relative_error_bound
    return Vcov(
        apply_bread(ops, solution, meat, small_sample_correction),
        df,
        noise_floor=ops.named(
            "noise_floor", noise * divide(ops, solution.rss, solution.df_residual)
        ),
        slope_defined=(df > 0) & slope_defined,
        others_defined=others_defined,
    )


def is_leverage_below_one[V: Element](ops: Ops[V], solution: Solution[V], leverage: V) -> V:
    noise = FOUR_DIGITS * solution.precision.relative_error_bound
    return 1.0 - leverage > ops.greatest(noise, LEVERAGE_TOLERANCE)
