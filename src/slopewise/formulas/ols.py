"""From moments to the least-squares `Solution`.

The solution is in an orthogonal basis: the constant, each control residualized on the constant and
the earlier controls, and x residualized on all of them. There the bread (X′WX)⁻¹ is diagonal, and
a distant origin costs no digits. x's coefficient is the same in every basis.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from slopewise.formulas.linalg import LDL, Symmetric, add_all, factorize
from slopewise.formulas.moments import (
    Counts,
    CrossProducts,
    Moments,
    PseudoObservation,
    PseudoObservationGram,
    build_pseudo_observations,
)
from slopewise.formulas.ops import EPSILON, Element, Ops, divide
from slopewise.formulas.precision import (
    FOUR_DIGITS,
    MAX_CONDITION_NUMBER,
    NINE_DIGITS,
    ROUNDING,
    OnePassRankTest,
    RankTest,
    Resolution,
    compute_maximum,
    compute_sd,
    is_constant,
    propagate_rounding,
    scale_to_input_rounding,
)
from slopewise.model.options import Model
from slopewise.model.scales import Scale

# Up to this many ticks, a double holds integers so finely that no difference passes for rounding.
_MAX_DISTINCT_TICKS = 1e14


@dataclass(frozen=True, slots=True, kw_only=True)
class Specification[V]:
    """The model as the formulas read it. An option that may be an element is a column in SQL."""

    # One for each variable: the controls, x and y.
    resolutions: Sequence[Resolution[V]]
    has_intercept: V | bool = True
    # False through the origin and with fixed effects.
    reports_intercept: V | bool = True
    has_slope: bool = True
    # The number of columns whose fixed effects are absorbed.
    absorb_count: int = 0
    has_shared_effects: bool = False
    level: V | float = 0.95
    # For each text control that has a reference level, the indexes of its dummies.
    factors: Sequence[Sequence[int]] = ()

    @classmethod
    def from_model(cls, model: Model, scales: Mapping[str, Scale]) -> Self:
        def get_resolution(variable: str) -> Resolution[V]:
            scale, is_log = scales.get(variable), model.is_logged(variable)
            if scale is None:
                return Resolution(is_log=is_log)
            tick = (
                1.0 / scale.per_unit if (scale.exact or scale.has_remainder) and not is_log else 0.0
            )
            return Resolution(tick, max(scale.epsilon / ROUNDING, 1.0), is_log)

        return cls(
            resolutions=[get_resolution(variable) for variable in model.variables],
            has_intercept=bool(model.intercept),
            reports_intercept=bool(model.intercept) and not model.has_fixed_effects,
            has_slope=model.has_slope,
            absorb_count=len(model.absorb),
            has_shared_effects=model.shared_effects is not None,
            level=model.level,
            factors=[i for i in model.text_controls if model.controls[i[0]].index],
        )

    @property
    def control_count(self) -> int:
        return len(self.resolutions) - 2

    @property
    def term_count(self) -> int:
        """The intercept, the controls and x, whether or not the model has the first and last."""
        return len(self.resolutions)

    @property
    def may_be_collinear(self) -> bool:
        return self.control_count > 0 or self.absorb_count == 2 or self.has_shared_effects


@dataclass(slots=True)
class FixedEffects[V]:
    """What a group's absorbed fixed effects add to its demeaned moments."""

    # The number of linearly independent effects.
    count: V
    # Each regressor's standard deviation between cells; 0 if that is only rounding.
    between_sd: Sequence[V]


@dataclass(slots=True, kw_only=True)
class Precision[V]:
    """What rounding leaves of a solution."""

    relative_error_bound: V
    x_constant: V
    y_constant: V
    # The residuals are at the level of rounding.
    is_perfect_fit: V
    # Cancellation leaves the residual sum of squares fewer than 4 digits.
    is_rss_imprecise: V
    # A bound on the absolute rounding of one row's residual, for refined moments.
    residual_rounding: V | float = 0.0


@dataclass(slots=True, kw_only=True)
class Solution[V: Element]:
    spec: Specification[V]
    counts: Counts[V]
    mean: Sequence[V]
    # A point on the fitted plane: the means, or the origin.
    center: Sequence[V]
    # Of the sums of products about the center.
    ldl: LDL[V]
    # x's sum of squares about its mean, and y's about the center.
    x_sum_of_squares: V
    total_sum_of_squares: V
    df_total: V
    precision: Precision[V]
    # The diagonal of (X′WX)⁻¹; 0 for a term that is absent or collinear.
    bread: Sequence[V]
    # The number of controls that are not collinear.
    control_rank: V | float
    df_residual: V
    # With shared effects: the residual sum of squares of all groups, whose df is `df_residual`,
    # and the sum of v·v′ over the directions v, on the scale of the bread, that they alias.
    joint_rss: V | None = None
    aliased: Symmetric[V] | None = None

    @property
    def coef(self) -> list[V]:
        """The fitted value at the center, then each orthogonal regressor's coefficient."""
        return [self.center[-1], *self.ldl.lower[-1]]

    @property
    def rss(self) -> V:
        """The residual sum of squares."""
        return self.ldl.pivots[-1]

    @property
    def sxx(self) -> V:
        """x's sum of squares, net of the controls and fixed effects."""
        return self.ldl.pivots[-2]


def _build_solution[V: Element](
    ops: Ops[V],
    spec: Specification[V],
    moments: Moments[V] | CrossProducts[V],
    center: Sequence[V],
    ldl: LDL[V],
    totals: tuple[V, V],
    precision: Precision[V],
    effects: FixedEffects[V] | None,
) -> Solution[V]:
    counts = moments.counts
    intercept_count = ops.where(spec.has_intercept, 1, 0) if effects is None else effects.count
    df_total = ops.named("df_total", counts.n - intercept_count)
    control_rank = add_all(ops.where(pivot > 0.0, 1.0, 0.0) for pivot in ldl.pivots[:-2])
    df_residual = ops.greatest(df_total - (control_rank + float(spec.has_slope)), 0)
    bread = [ops.where(spec.has_intercept, divide(ops, 1.0, counts.weight), 0.0)]
    bread += [divide(ops, 1.0, pivot) for pivot in ldl.pivots[:-1]]
    return Solution(
        spec=spec,
        counts=counts,
        mean=moments.mean,
        center=center,
        ldl=ldl,
        x_sum_of_squares=totals[0],
        total_sum_of_squares=totals[1],
        df_total=df_total,
        precision=precision,
        bread=[ops.named(f"bread_{index}", value) for index, value in enumerate(bread)],
        control_rank=control_rank,
        df_residual=ops.named("df_residual", df_residual),
    )


def _compute_center[V: Element](ops: Ops[V], spec: Specification[V], mean: Sequence[V]) -> list[V]:
    centers = (ops.where(spec.has_intercept, value, 0.0) for value in mean)
    return [ops.named(f"center_{index}", value) for index, value in enumerate(centers)]


def _add_between_sd[V: Element](
    magnitudes: Sequence[V], effects: FixedEffects[V] | None
) -> Sequence[V]:
    """The sizes of the values before they were demeaned."""
    if effects is None:
        return magnitudes
    return [*(size + sd for size, sd in zip(magnitudes, effects.between_sd)), magnitudes[-1]]


def _refactorize[V: Element](
    ops: Ops[V],
    spec: Specification[V],
    weight: V,
    magnitudes: Sequence[V],
    observations: Sequence[PseudoObservation[V]],
) -> LDL[V]:
    """Factorize again, with a rank test at the precision of each column's own type."""
    rank_test = RankTest(ops, weight, magnitudes, spec.resolutions, input_rounding=True)
    return factorize(ops, PseudoObservationGram(observations), rank_test)


def _has_narrow_regressors[V](spec: Specification[V]) -> bool:
    return spec.may_be_collinear and any(r.is_narrow for r in spec.resolutions[:-1])


def _is_x_constant[V: Element](spec: Specification[V], sd: V, magnitude: V) -> V:
    rounding = scale_to_input_rounding(magnitude, spec.resolutions[-2])
    return is_constant(sd, rounding) & spec.has_slope


@dataclass(slots=True)
class Shift[V]:
    """How a variable was shifted before it was summed, as in a rolling window."""

    # The mean minus the value that was subtracted.
    distance: V
    # The values are whole ticks, and the subtraction was exact.
    is_exact: V | bool
    # The values were rounded on their way to doubles, as a log is.
    is_rounded: V | bool


def solve_one_pass[V: Element](
    ops: Ops[V],
    spec: Specification[V],
    products: CrossProducts[V],
    *,
    effects: FixedEffects[V] | None = None,
    shifts: Sequence[Shift[V]] = (),
) -> Solution[V]:
    """Solve from one pass's sums, whose relative error is c·ε·(√n + max |mean| / sd)."""
    counts, sums, has_controls = products.counts, products.sums, spec.control_count > 0
    center = _compute_center(ops, spec, products.mean)
    if spec.has_intercept is not True:
        raw = sums + Symmetric.from_outer_product(products.mean, counts.weight)
        sums = sums.build(
            len(sums), lambda i, j: ops.where(spec.has_intercept, products.sums[i, j], raw[i, j])
        )
    totals = [ops.named(f"total_{index}", value) for index, value in enumerate(sums.diagonal)]
    sds = [ops.named(f"sd_{i}", compute_sd(ops, v, counts.weight)) for i, v in enumerate(totals)]
    magnitudes = [ops.abs(value) for value in center]
    accumulation_error = ops.sqrt(counts.n)
    if shifts:
        magnitudes = [
            ops.where(shift.is_exact, 0.0, size) for size, shift in zip(magnitudes, shifts)
        ]
        gaps = [divide(ops, ops.abs(shift.distance), sd) for shift, sd in zip(shifts, sds)]
        gap = compute_maximum(ops, gaps)
        accumulation_error = accumulation_error * (1.0 + gap * gap)

    if has_controls:
        varies = [~is_constant(sd, size) for sd, size in zip(sds, magnitudes)]
        for i, resolution in enumerate(spec.resolutions[:-2]):
            # Dropping a control that only looks constant as a double would give a wrong slope.
            if resolution.tick:
                varies[i] = varies[i] | (magnitudes[i] > _MAX_DISTINCT_TICKS * resolution.tick)
        varies = [ops.named(f"varies_{index}", value) for index, value in enumerate(varies)]
        offsets = [
            ops.where(flag, size / ops.greatest(sd, 1e-200), 0.0)
            for flag, size, sd in zip(varies, magnitudes, sds)
        ]
    else:
        counted = [shift.is_rounded for shift in shifts] or [True, True]
        offsets = [
            ops.where(flag, divide(ops, size, sd), 0.0)
            for flag, size, sd in zip(counted, magnitudes, sds)
            if flag is not False
        ]
    if offsets:
        accumulation_error = accumulation_error + compute_maximum(ops, offsets)
    error = rss_error = ops.named("sum_error", ROUNDING * accumulation_error)

    if has_controls:
        norms = [ops.where(flag, ops.sqrt(total), 0.0) for flag, total in zip(varies, totals)]
        test = OnePassRankTest(ops, error, [ops.named("norm", norm) for norm in norms])
        ldl = factorize(ops, sums, test)
        y_size = test.sizes[-1] + ops.abs(ldl.lower[-1][-1]) * test.sizes[-2]
        rss_error = ops.named("rss_error", error * divide(ops, y_size * y_size, totals[-1]))
        error = test.pivot_error
    else:
        ldl = factorize(ops, sums, lambda _, row: row[0])
    magnitudes = list(_add_between_sd(magnitudes, effects))
    if _has_narrow_regressors(spec):
        ldl = _refactorize(ops, spec, counts.weight, magnitudes, build_pseudo_observations(ldl))

    rss = ldl.pivots[-1]
    # With a larger error bound, a visible residual could hide within it.
    is_perfect_fit = (rss <= rss_error * totals[-1]) & (rss_error < NINE_DIGITS)
    precision = Precision(
        relative_error_bound=error,
        x_constant=ops.named("x_constant", _is_x_constant(spec, sds[-2], magnitudes[-2])),
        y_constant=ops.named("y_constant", is_constant(sds[-1], magnitudes[-1])),
        is_perfect_fit=ops.named("is_perfect_fit", is_perfect_fit),
        is_rss_imprecise=ops.named("is_rss_imprecise", rss <= FOUR_DIGITS * rss_error * totals[-1]),
    )
    x_sum_of_squares = ops.named("x_sum_of_squares", products.sums.diagonal[-2])
    return _build_solution(
        ops, spec, products, center, ldl, (x_sum_of_squares, totals[-1]), precision, effects
    )


def solve_refined[V: Element](
    ops: Ops[V],
    spec: Specification[V],
    moments: Moments[V],
    effects: FixedEffects[V] | None = None,
) -> Solution[V]:
    """Solve from moments that iterative refinement has given 9 digits."""
    counts, ldl = moments.counts, moments.ldl
    center = _compute_center(ops, spec, moments.mean)
    magnitudes = _add_between_sd([ops.abs(value) for value in center], effects)
    if not spec.has_intercept or _has_narrow_regressors(spec):
        observations = build_pseudo_observations(ldl)
        if not spec.has_intercept:
            mean = [a + b for a, b in zip(moments.mean, moments.mean_correction)]
            observations.append(PseudoObservation(counts.weight, mean))
        ldl = _refactorize(ops, spec, counts.weight, magnitudes, observations)

    totals = [ldl.compute_total(index) for index in range(spec.term_count)]
    sds = [compute_sd(ops, total, counts.weight) for total in totals]
    x_size, y_size = (
        ops.least(size, resolution.max_magnitude) if resolution.tick else size
        for size, resolution in zip(magnitudes[-2:], spec.resolutions[-2:])
    )
    error, input_rounding, own_rounding = _bound_refined_errors(ops, spec, counts, center, ldl, sds)
    residual_sd = compute_sd(ops, ldl.pivots[-1], counts.weight)
    x_constant = _is_x_constant(spec, sds[-2], x_size)
    if effects is not None and spec.may_be_collinear:
        # An x that varies only between cells is collinear with their effects.
        ldl = LDL(
            ldl.lower,
            [*ldl.pivots[:-2], ops.where(x_constant, 0.0, ldl.pivots[-2]), ldl.pivots[-1]],
        )
        x_constant = x_constant & (effects.between_sd[-1] == 0.0)
    precision = Precision(
        relative_error_bound=error,
        x_constant=x_constant,
        y_constant=is_constant(sds[-1], y_size),
        is_perfect_fit=residual_sd <= ops.least(input_rounding, 1e-8 * sds[-1]),
        is_rss_imprecise=residual_sd <= FOUR_DIGITS * own_rounding,
        residual_rounding=input_rounding,
    )
    x_sum_of_squares = moments.ldl.compute_total(spec.control_count)
    return _build_solution(
        ops, spec, moments, center, ldl, (x_sum_of_squares, totals[-1]), precision, effects
    )


def _bound_refined_errors[V: Element](
    ops: Ops[V],
    spec: Specification[V],
    counts: Counts[V],
    center: Sequence[V],
    ldl: LDL[V],
    sds: Sequence[V],
) -> tuple[V, V, V]:
    """The solution's relative error; a residual's rounding with the inputs' own, and without."""
    # How much of each center's distance from 0 still costs digits. Two floats hold a mean to ε² of
    # its size, and a log's own rounding cannot be undone.
    offsets = [
        size + 1.0
        if resolution.is_log
        else ops.least(size, MAX_CONDITION_NUMBER * sd + EPSILON * size)
        for size, sd, resolution in zip(map(ops.abs, center), sds, spec.resolutions)
    ]
    (x_offset, y_offset), (x_sd, y_sd), slope = offsets[-2:], sds[-2:], ops.abs(ldl.lower[-1][-1])
    log_x, log_y = (float(resolution.is_log) for resolution in spec.resolutions[-2:])
    offset = ops.greatest(divide(ops, x_offset, x_sd), divide(ops, y_offset, y_sd))
    error = ROUNDING * (ops.sqrt(counts.n) + offset)
    input_rounding = ROUNDING * (y_sd + y_offset + slope * x_offset)
    own_rounding = EPSILON * (y_sd + log_y * y_offset + log_x * slope * x_offset)
    if not (count := spec.control_count):
        return error, input_rounding, own_rounding

    coefficients = [ldl.regress(index, min(index, count)) for index in range(count + 2)]
    sizes = [sd + propagate_rounding(ops, b, sds) for sd, b in zip(sds, coefficients)]
    x_inherited, y_inherited = (propagate_rounding(ops, b, offsets) for b in coefficients[-2:])
    y_size = sizes[-1] + slope * sizes[-2]
    residual_sds = [compute_sd(ops, pivot, counts.weight) for pivot in ldl.pivots[:-1]]
    growth = compute_maximum(ops, [divide(ops, *pair) for pair in zip(sizes, residual_sds)])
    # The rows' roundings are independent, so they average out.
    is_lost = EPSILON * growth > 2 * NINE_DIGITS * ops.sqrt(counts.n)
    for mean, sd in zip(center[:count], sds):
        is_lost = is_lost | (ops.between(ops.abs(mean), 1e-320, 1e-130) & (sd < 1e-130))
    if log_x:  # its rounding weighs more on the residualized x
        error = error * ops.greatest(divide(ops, x_sd, residual_sds[-1]), 1.0)
    return (
        ops.where(is_lost, 1.0, error + ROUNDING * growth),
        input_rounding + ROUNDING * (y_size + y_inherited + slope * x_inherited),
        own_rounding + EPSILON * (y_size - y_sd),
    )
