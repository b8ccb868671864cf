"""Demean variables by one or two fixed effects, in all groups at once.

An observation is a row, or the mean of a cell's rows. Observations are sorted by group, and no
level is shared between groups.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slopewise.formulas.precision import ROUNDING, Resolution
from slopewise.formulas.segments import Segments
from slopewise.numeric.arrays import BLOCK, Array
from slopewise.numeric.levels import Levels, drop_singletons

# The solver's error relative to the values that it is given: at first, and in a refinement.
SOLVER_TOLERANCE, REFINEMENT_TOLERANCE = 1e-12, 1e-16
MAX_SOLVES = 8
# A float that was computed as a sum of effects may carry this many roundings of their spread.
EFFECT_ROUNDINGS = 100


class Demeaned(NamedTuple):
    # Exactly 0 for a singleton.
    residuals: Array
    # For each fixed effect, the coefficient of each level.
    effects: list[Array]
    # Each group's mean, and its standard deviation before and after demeaning.
    mean: Array
    total_sd: Array
    residual_sd: Array

    def is_absorbed(self, resolution: Resolution[Array]) -> Array:
        """Whether each group's residuals are only the rounding error of its values."""
        magnitude = np.abs(self.mean) + EFFECT_ROUNDINGS * self.total_sd
        return self.residual_sd <= ROUNDING * np.minimum(magnitude, resolution.max_magnitude)


class FixedEffects:
    """The weighted least-squares projection on the dummies of one or two `encode_levels`.

    `row_counts` are the rows of each observation, unless each is one row.
    """

    def __init__(
        self,
        levels: Sequence[Levels],
        groups: Segments,
        weight: Array | None,
        row_counts: Array | None = None,
    ) -> None:
        self.levels, self.groups, self.weight, self.system = levels, groups, weight, None
        self.codes = [effect.codes for effect in levels]
        if weight is not None:
            # Each group's weights average 1, so that one tolerance suits all groups.
            self.weight = weight / groups.repeat(groups.sum(weight) / groups.sizes)
        # Each level's rows that are not singletons, and each fixed effect's levels by group.
        self.level_sizes = [effect.sum(row_counts) for effect in levels]
        self.singletons = drop_singletons(levels, self.level_sizes)
        self.level_groups = [effect.split(groups) for effect in levels]
        # The effect with more levels comes first, and is eliminated exactly.
        self.order = sorted(range(len(levels)), key=lambda i: -len(levels[i].sizes))
        self.first_weight = levels[self.order[0]].sum(self.weight)
        if len(levels) == 2:
            from slopewise.numeric.schur_complement import SchurComplement  # SciPy loads slowly

            first, second = (levels[i] for i in self.order)
            self.system = SchurComplement(first, second, self.weight, self.first_weight)

    def label_components(self) -> Array:
        """Each observation's connected component."""
        return self.system.component[self.codes[self.order[1]]] if self.system else self.codes[0]

    def flag_singletons(self) -> Array:
        """1 for each observation that is a singleton, and 0 for the others."""
        flags = np.zeros(len(self.codes[0]))
        flags[self.singletons] = 1.0
        return flags

    def count_effects(self, keys: Sequence[str]) -> dict[str, Array]:
        """Each group's free effects, its singletons, and its levels that have other rows."""
        rank = np.sum([levels.sizes for levels in self.level_groups], axis=0)
        if self.system:  # each connected component has one redundant effect
            rank = rank - self.level_groups[self.order[1]].count(self.system.reference_levels)
        return dict(effect_count=rank, n_singletons=self.groups.count(self.singletons)) | {
            f"{key}_levels": levels.sum(sizes > 0)
            for key, levels, sizes in zip(keys, self.level_groups, self.level_sizes)
        }

    def apply_weight(self, values: Array) -> Array:
        return values if self.weight is None else self.weight * values

    def _compute_rms(self, values: Array) -> Array:
        """Each group's weighted root mean square."""
        squares = sum_products(self.apply_weight(values), values, self.groups)
        return np.sqrt(squares / self.groups.sizes)

    def demean(
        self, values: Array, mean: Array, correction: Array | None = None, *, precise: bool = True
    ) -> Demeaned:
        """The residuals of `values + correction`, given each group's approximate `mean`.

        Their error is at the level of their own rounding if `precise`, and otherwise about
        `SOLVER_TOLERANCE` times the standard deviation of the values.
        """
        means = mean if len(mean) == 1 else self.groups.repeat(mean)
        residuals = values - means if correction is None else (values - means) + correction
        total_sd = sd = self._compute_rms(residuals)
        effects = [np.zeros(len(sizes)) for sizes in self.level_sizes]
        for solve_count in range(MAX_SOLVES):
            tolerance = REFINEMENT_TOLERANCE if precise and solve_count else SOLVER_TOLERANCE
            is_final = self._subtract_effects(residuals, effects, sd, tolerance)
            if precise and solve_count == 0:
                terms = [means, *map(np.take, effects, self.codes)]
                residuals, is_final = subtract_exactly(values, terms), False
                residuals += 0.0 if correction is None else correction
            previous_sd, sd = sd, self._compute_rms(residuals)
            # A refinement that removed nearly everything has left its own rounding error.
            has_cancelled = precise & (previous_sd > 100 * sd) & (sd > 1e-24 * total_sd)
            if is_final and not has_cancelled.any():
                break
        residuals[self.singletons] = 0.0
        return Demeaned(residuals, effects, mean, total_sd, sd)

    def _subtract_effects(
        self, residuals: Array, effects: list[Array], sd: Array, tolerance: float
    ) -> bool:
        """Move the fitted effects from `residuals` to `effects`. False asks for a refinement."""
        weighted = self.apply_weight(residuals)
        sums = [self.levels[i].sum(weighted) for i in self.order]
        steps, is_reliable = [sums[0] / self.first_weight], True
        if self.system:
            pairs, norm = self.system.pair_weights, sd * np.sqrt(self.groups.sizes)
            scale = self.level_groups[self.order[1]].repeat(np.where(norm > 0.0, norm, 1.0))
            second, is_reliable = self.system.solve((sums[1] - steps[0] @ pairs) / scale, tolerance)
            steps = [steps[0] - pairs @ (second * scale) / self.first_weight, second * scale]
        for i, step in zip(self.order, steps):
            effects[i] += step
            for start in range(0, len(residuals), BLOCK):
                block = slice(start, start + BLOCK)
                residuals[block] -= step.take(self.codes[i][block], mode="clip")  # no bounds check
        return is_reliable


def subtract_exactly(values: Array, terms: Sequence[Array]) -> Array:
    """`values - sum(terms)`, compensated for each subtraction's rounding error (Knuth's TwoSum)."""
    error = np.zeros_like(values)
    for term in terms:
        difference = values - term
        subtracted = values - difference
        error += (values - (difference + subtracted)) + (subtracted - term)
        values = difference
    return values + error


def sum_products(left: Array, right: Array, groups: Segments) -> Array:
    """Each group's dot product. A single group needs no temporary array."""
    return (
        np.einsum("i,i", left, right)[None] if len(groups.starts) == 1 else groups.sum(left * right)
    )
