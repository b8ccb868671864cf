"""Iterative refinement: tell where one pass lacks 9 digits, and fold a further pass into it.

A further pass sums each row's residuals about the means and slopes found so far, so that nothing
cancels in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from slopewise.formulas.linalg import LDL, add_all, dot, factorize
from slopewise.formulas.moments import CrossProducts, Moments
from slopewise.formulas.ops import EPSILON, Element, Ops
from slopewise.formulas.precision import (
    FOUR_DIGITS,
    NINE_DIGITS,
    ROUNDING,
    RankTest,
    Resolution,
    compute_sd,
    is_constant,
)


@dataclass(slots=True)
class Refinement[V: Element]:
    moments: Moments[V]
    converged: V
    # The pass met other rows than the previous one.
    source_changed: V | bool


def refine[V: Element](
    ops: Ops[V],
    products: CrossProducts[V],
    previous: Moments[V] | None,
    resolutions: Sequence[Resolution[V]],
    *,
    from_raw_sums: bool,
    will_merge: bool,
) -> Refinement[V]:
    """The moments after a pass, which summed the residuals about `previous` if that is given.

    `will_merge` says that the moments will be combined, so that even those of one row matter.
    """
    counts = products.counts
    source_changed: V | bool = False
    if previous is None:
        mean, correction = products.mean, [ops.named("zero", 0.0)] * len(resolutions)
    else:
        mean, correction, source_changed = _update_means(ops, products, previous)
        counts = previous.counts
    # In a part that its own slopes fit exactly, their error would pass for a residual once merged.
    exact_fit_tolerance = 4.0 * ROUNDING if from_raw_sums and will_merge else NINE_DIGITS
    errors = _bound_sum_errors(ops, products, from_raw_sums=from_raw_sums)
    rule = _RefinementRule(ops, products, previous, mean, resolutions, errors, exact_fit_tolerance)
    factorize(ops, products.sums, rule)
    is_unused = (counts.n == 0) | (counts.n_nonpositive > 0) | ((counts.n == 1) & (not will_merge))
    moments = Moments(counts, mean, correction, rule.ldl)
    return Refinement(moments, is_unused | rule.converged, source_changed)


def _bound_sum_errors[V: Element](
    ops: Ops[V], products: CrossProducts[V], *, from_raw_sums: bool
) -> list[V]:
    """The absolute error of each variable's sum of squares."""
    root_n, errors = ops.sqrt(products.counts.n), []
    for mean, entry in zip(products.mean, products.sums.diagonal):
        squares, offset = ops.named("squares", entry), products.counts.weight * mean * mean
        if from_raw_sums:
            errors.append(ROUNDING * root_n * (squares + offset))
        else:
            drift = root_n * squares + ops.sqrt(offset) * ops.sqrt(squares)
            errors.append(ROUNDING * drift + EPSILON * EPSILON * offset)
    return errors


def _update_means[V: Element](
    ops: Ops[V], products: CrossProducts[V], previous: Moments[V]
) -> tuple[list[V], list[V], V]:
    """The variables' own means as two floats each, and whether they or the count moved."""
    weight, means, corrections, sizes = products.counts.weight, [], [], list[V]()
    moved = ~(products.counts.n == previous.counts.n)
    for j, (base, slopes) in enumerate(zip(previous.mean, previous.ldl.lower)):
        size = ops.abs(base) + compute_sd(ops, previous.ldl.pivots[j], weight)
        size = size + compute_sd(ops, products.sums[j, j], weight)
        sizes.append(size + dot([ops.abs(slope) for slope in slopes], sizes))
        moved = moved | (ops.abs(products.mean[j]) > 1e-7 * sizes[j])
        shift = products.mean[j] + dot(slopes, products.mean) + previous.mean_correction[j]
        means.append(base + shift)
        corrections.append((base - means[j]) + shift)
    return means, corrections, moved


class _RefinementRule[V: Element]:
    """A `PivotRule` for one pass's sums, which builds the variables' own `ldl` beside the pass's.

    What is only rounding becomes exactly 0 there.
    """

    def __init__(
        self,
        ops: Ops[V],
        products: CrossProducts[V],
        previous: Moments[V] | None,
        mean: Sequence[V],
        resolutions: Sequence[Resolution[V]],
        errors: list[V],
        exact_fit_tolerance: float,
    ) -> None:
        self.ops, self.previous, self.weight = ops, previous, products.counts.weight
        self.errors, self.exact_fit_tolerance = errors, exact_fit_tolerance
        self.rank_test = RankTest(ops, self.weight, [ops.abs(value) for value in mean], resolutions)
        self.ldl = LDL[V]([], [])
        # n rows have at most n − 1 pivots.
        self.df_remaining = products.counts.n - 1.0
        self.converged: V | bool = True

    def __call__(self, own: LDL[V], products: Sequence[V]) -> V:
        ops, index, test = self.ops, len(own.pivots), self.rank_test
        residual = ops.greatest(products[0], 0.0)
        inherited = add_all(b * error * b for b, error in zip(own.lower[index], self.errors))
        error = self.errors[index] = self.errors[index] + inherited
        self.ldl.lower.append(self._compose_slopes(own))
        total = residual + self.ldl.compute_explained(index)
        sd = compute_sd(ops, total + error, self.weight)
        is_rounding = is_constant(
            sd, ops.least(test.magnitudes[index], test.resolutions[index].max_magnitude)
        )
        self.ldl.lower[index] = [ops.where(is_rounding, 0.0, b) for b in self.ldl.lower[index]]
        if len(self.errors) > 2 and len(products) > 1:  # a regressor among several
            is_rounding = is_rounding | test.is_collinear(self.ldl, residual + error, sd)
        is_saturated = self.df_remaining <= 0.0
        tolerance = ops.where(
            is_saturated, self.exact_fit_tolerance * total, NINE_DIGITS * residual
        )
        is_accurate = error <= tolerance + 0.01 * EPSILON * EPSILON * total
        self.converged = (is_rounding | is_accurate) & self.converged
        pivot = ops.where(is_rounding | is_saturated, 0.0, residual)
        self.ldl.pivots.append(pivot)
        self.df_remaining = self.df_remaining - (pivot > 0.0)
        # A slope with fewer than 4 digits would make the next pass worse.
        return ops.where(error * FOUR_DIGITS < pivot, pivot, 0.0)

    def _compose_slopes(self, own: LDL[V]) -> list[V]:
        """The next row of the previous L times the pass's own."""
        index = len(own.pivots)
        if self.previous is None:
            return own.lower[index]
        subtracted, slopes = self.previous.ldl.lower[index], []
        for i, pivot in enumerate(self.ldl.pivots):
            indirect = dot(subtracted[i + 1 :], [row[i] for row in own.lower[i + 1 : index]])
            slope = own.lower[index][i] + subtracted[i] + indirect
            slopes.append(self.ops.where(pivot > 0.0, slope, 0.0))
        return slopes


def subtract_origin[V: Element](mean: V, origin: V, ticks_per_unit: float) -> V:
    """mean − origin / ticks_per_unit to full precision, by Dekker's exact product."""
    scaled, scaled_ticks = mean * 134217729.0, ticks_per_unit * 134217729.0
    a, c = scaled - (scaled - mean), scaled_ticks - (scaled_ticks - ticks_per_unit)
    b, d, product = mean - a, ticks_per_unit - c, mean * ticks_per_unit
    rounding_error = ((a * c - product) + a * d + b * c) + b * d
    return ((product - origin) + rounding_error) / ticks_per_unit
