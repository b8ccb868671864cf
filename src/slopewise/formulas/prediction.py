"""Predictions with their confidence and prediction intervals."""

from dataclasses import dataclass
from typing import Self

from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import Symmetric, Vector, dot, read_vector, to_columns
from slopewise.formulas.ops import Element, Lookup, Ops


@dataclass(slots=True)
class Predictor[V: Element]:
    """What a prediction needs from a group's `Inference`, in the orthogonal basis."""

    coef: Vector[V]
    vcov: Symmetric[V]
    t_critical: V
    observation_variance: V

    @classmethod
    def from_inference(cls, inference: Inference[V]) -> Self:
        ops, variance = inference.ops, inference.vcov.observation_variance
        # A group without inference may still hold variances, which are only noise.
        return cls(
            [ops.null_unless(inference.has_coef, value) for value in inference.coef],
            inference.vcov.matrix,
            ops.null_unless(inference.is_ok, inference.t_critical),
            inference.sigma * inference.sigma if variance is None else variance,
        )

    @classmethod
    def from_columns(cls, get: Lookup[V], size: int) -> Self:
        coef, vcov = read_vector(get, "coef", size), Symmetric.from_columns(get, "vcov", size)
        return cls(coef, vcov, get("t_critical"), get("observation_variance"))

    def to_columns(self) -> dict[str, V | float]:
        scalars = dict(t_critical=self.t_critical, observation_variance=self.observation_variance)
        return to_columns("coef", self.coef) | self.vcov.to_columns("vcov") | scalars


@dataclass(slots=True)
class Smearing[V]:
    """Duan's factor, the mean of exp(residual), and what it adds to the variance of a log mean."""

    factor: V
    variance: V

    @classmethod
    def from_columns(cls, get: Lookup[V]) -> Self:
        return cls(get("smearing"), get("smearing_variance"))

    def to_columns(self) -> dict[str, V]:
        return dict(smearing=self.factor, smearing_variance=self.variance)


def predict[V: Element](
    ops: Ops[V], predictor: Predictor[V], point: Vector[V], smearing: Smearing[V] | None = None
) -> dict[str, V]:
    """The prediction at a point in the orthogonal basis. `smearing` undoes a log of y."""
    fitted = ops.named("fitted", dot(point, predictor.coef))
    variance = ops.named("variance", predictor.vcov.compute_quadratic_form(point))
    # A robust variance can cancel to nothing, as at an x whose rows all lie in one cluster.
    diagonal = Symmetric[V].from_diagonal(predictor.vcov.diagonal)
    floor = 1e-10 * ops.abs(ops.named("gross_variance", diagonal.compute_quadratic_form(point)))
    variance = ops.named(
        "mean_variance", ops.null_unless(ops.between(variance, floor, 1e300), variance)
    )
    mean_variance = variance if smearing is None else variance + smearing.variance
    mean_margin = predictor.t_critical * ops.sqrt(mean_variance)
    margin = predictor.t_critical * ops.sqrt(variance + predictor.observation_variance)
    if smearing is None:
        return dict(
            predicted=fitted,
            mean_low=fitted - mean_margin,
            mean_high=fitted + mean_margin,
            obs_low=fitted - margin,
            obs_high=fitted + margin,
        )
    median = ops.exp(fitted)
    return dict(
        predicted=median * smearing.factor,
        predicted_median=median,
        mean_low=median * smearing.factor / ops.exp(mean_margin),
        mean_high=median * smearing.factor * ops.exp(mean_margin),
        obs_low=ops.exp(fitted - margin),
        obs_high=ops.exp(fitted + margin),
    )


def compute_smearing_terms[V: Element](ops: Ops[V], residual: V) -> dict[str, V]:
    """The columns whose sums over rows `estimate_smearing` reads."""
    ratio = ops.null_unless(~ops.is_null(residual), ops.exp(ops.least(residual, 300.0)))
    return dict(ratio=ratio, squared_ratio=ratio * ratio, unweighted_rss=residual * residual)


def estimate_smearing[V: Element](inference: Inference[V], get: Lookup[V]) -> Smearing[V]:
    """The variance of the residuals' own mean is already in the intercept's, if there is one.

    Samples seldom show the tail that matters, so the remainder is at least its leading term under
    normal errors. Correlated errors enlarge it by the design effect of the mean.
    """
    ops, solution, n = inference.ops, inference.solution, inference.solution.counts.n
    factor, variance = get("ratio") / n, get("unweighted_rss") / n
    excess = get("squared_ratio") / n / (factor * factor) - 1.0
    design_effect: V | float = 1.0
    if solution.spec.reports_intercept:
        excess = excess - variance
        classical = inference.sigma * inference.sigma / solution.counts.weight
        design_effect = ops.greatest(inference.vcov.matrix[0, 0] / classical, 1.0)
    excess = ops.greatest(excess, variance * variance / 2.0)
    return Smearing(factor, excess / ops.greatest(solution.df_residual, 1.0) * design_effect)
