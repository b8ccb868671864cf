"""Diagnostic tests, from sums over the residuals; and each row's influence measures.

`z` is a residual times √weight, over the root mean square of those, so its powers cannot overflow.
"""

import math
from collections.abc import Sequence

import numpy as np

from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import (
    Symmetric,
    Vector,
    add_all,
    drop_small_pivots,
    factorize,
    multiply,
    read_vector,
    residualize,
    to_columns,
)
from slopewise.formulas.moments import build_pseudo_observations
from slopewise.formulas.ols import Specification
from slopewise.formulas.ops import Element, Lookup, Ops, divide
from slopewise.formulas.precision import FOUR_DIGITS
from slopewise.formulas.residuals import RowFit

type Array = np.ndarray


def compute_row_scales[V: Element](inference: Inference[V]) -> dict[str, V | float]:
    """The columns of a group that `compute_residual_terms` reads."""
    ops, solution = inference.ops, inference.solution
    inverse_rms = ops.null_unless(inference.rss > 0.0, ops.sqrt(solution.counts.n / inference.rss))
    columns: dict[str, V | float] = dict(inverse_rms=inverse_rms)
    columns["root_weight"] = ops.sqrt(solution.counts.weight)
    if solution.spec.has_intercept:
        return columns
    means = residualize(ops, solution.ldl.lower, solution.mean[:-1], "mean")
    scaled = [ops.sqrt(bread) * mean for bread, mean in zip(solution.bread[1:], means)]
    return columns | to_columns("regressor_mean", scaled)


def _is_orthonormal[V](spec: Specification[V], is_weighted: bool) -> bool:
    """Whether the scaled regressors are uncorrelated, with mean 0 and mean square 1."""
    return bool(spec.has_intercept) and not is_weighted


def standardize_residual[V: Element](ops: Ops[V], row: RowFit[V], get: Lookup[V]) -> V:
    root_weight = 1.0 if isinstance(row.weight, float) else ops.sqrt(row.weight)
    return ops.named("z", multiply(root_weight, row.residual) * get("inverse_rms"))


def compute_residual_terms[V: Element](
    ops: Ops[V], spec: Specification[V], row: RowFit[V], z: V, get: Lookup[V]
) -> dict[str, V | float]:
    """The columns whose sums over rows `compute_diagnostics` reads."""
    regressors, square = row.regressors[1:], z * z
    if not spec.has_intercept:
        means = read_vector(get, "regressor_mean", len(regressors))
        regressors = [regressor - mean for regressor, mean in zip(regressors, means)]
    scaled = [regressor * get("root_weight") for regressor in regressors]
    terms: dict[str, V | float] = dict(z1=z, z3=square * z, z4=square * square)
    terms |= to_columns("z2_times", [square * regressor for regressor in scaled])
    if not isinstance(row.weight, float):
        terms["log_weight"] = ops.ln(row.weight)
    if not _is_orthonormal(spec, "log_weight" in terms):
        terms |= to_columns("scaled", scaled)
        terms |= Symmetric[V].from_outer_product(scaled).to_columns("scaled_product")
    return terms


def compute_diagnostics(
    inference: Inference[Array], get: Lookup[Array], *, is_weighted: bool
) -> dict[str, Array]:
    """The columns of `Fit.diagnose`, apart from Durbin-Watson."""
    n = inference.solution.counts.n
    skew, kurtosis = _compute_shape(inference, get)
    jarque_bera = n / 6.0 * (skew * skew + (kurtosis - 3.0) ** 2 / 4.0)
    omnibus_n = inference.ops.null_unless(n >= 8, n)
    omnibus = _normalize_skew(omnibus_n, skew) ** 2 + _normalize_kurtosis(omnibus_n, kurtosis) ** 2
    return {
        **_test_all_slopes(inference),
        **_compute_likelihood(inference, get("log_weight") if is_weighted else 0.0),
        "skew": skew,
        "kurtosis": kurtosis,
        # Both tests are χ² with 2 degrees of freedom.
        "jarque_bera": jarque_bera,
        "jarque_bera_p": np.exp(-jarque_bera / 2.0),
        "omnibus": omnibus,
        "omnibus_p": np.exp(-omnibus / 2.0),
        **_test_heteroskedasticity(inference, get, is_weighted),
        "condition_number": _compute_condition_number(inference),
    }


def _compute_wald_statistic(
    ops: Ops[Array], vector: Vector[Array], matrix: Symmetric[Array]
) -> tuple[Array, Array]:
    """vector′·matrix⁻¹·vector over the directions that are more than rounding, and their count."""
    tolerances = [1e-10 * np.abs(value) for value in matrix.diagonal]
    ldl = factorize(ops, matrix, drop_small_pivots(ops, tolerances))
    net = residualize(ops, ldl.lower, vector, "net")
    total = add_all(divide(ops, value, pivot) * value for value, pivot in zip(net, ldl.pivots))
    rank = add_all(ops.where(pivot > 0.0, 1.0, 0.0) for pivot in ldl.pivots)
    return ops.named("wald", total), ops.named("rank", rank)


def _test_all_slopes(inference: Inference[Array]) -> dict[str, Array]:
    """The F test that x and all the controls have no effect. It is Wald's under a robust vcov."""
    from scipy.special import fdtrc

    ops, vcov, slope = inference.ops, inference.vcov, inference.estimate_term(-1)
    if not inference.solution.spec.control_count:
        test = inference.test(slope)
        return dict(f=test.t * test.t, f_p=test.p)
    chi2, rank = _compute_wald_statistic(ops, inference.coef[1:], Symmetric(vcov.matrix.rows[1:]))
    is_defined = ~ops.is_null(slope.se) & (rank == inference.solution.control_rank + 1.0)
    if vcov.unidentified is not None:
        is_defined &= add_all(vcov.unidentified.diagonal) == 0.0
    f = ops.null_unless(is_defined & vcov.others_defined, chi2 / rank)
    return dict(f=f, f_p=fdtrc(rank, inference.df, f))


def _compute_likelihood(inference: Inference[Array], log_weight: Array | float) -> dict[str, Array]:
    """The Gaussian log-likelihood and the information criteria, which count coefficients only."""
    n = inference.solution.counts.n
    # With shared effects, no group has a likelihood of its own.
    is_defined = (inference.rss > 0.0) & (not inference.solution.spec.has_shared_effects)
    variance = inference.ops.null_unless(is_defined, inference.rss / n)
    value = (log_weight - n * (np.log(2.0 * math.pi * variance) + 1.0)) / 2.0
    rank = n - inference.solution.df_residual
    return dict(log_likelihood=value, aic=2.0 * (rank - value), bic=np.log(n) * rank - 2.0 * value)


def _compute_shape(inference: Inference[Array], get: Lookup[Array]) -> tuple[Array, Array]:
    """The skew and kurtosis of the residuals about their own mean; a normal has 0 and 3."""
    ops, n = inference.ops, inference.solution.counts.n
    mean, third, fourth = (
        ops.null_unless(inference.rss > 0.0, get("z1") / n),
        get("z3") / n,
        get("z4") / n,
    )
    variance = ops.null_unless(1.0 - mean * mean > 1e-6, 1.0 - mean * mean)
    central_third = third - mean * (3.0 - 2.0 * mean * mean)
    central_fourth = fourth - mean * (4.0 * third - mean * (6.0 - 3.0 * mean * mean))
    return central_third / (variance * np.sqrt(variance)), central_fourth / (variance * variance)


def _normalize_skew(n: Array, skew: Array) -> Array:
    """D'Agostino's transformation of the sample skew to a normal score."""
    scaled = skew * np.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    # Its kurtosis minus 3, as one fraction so that it keeps its digits at a large n.
    excess = 36 * (n - 7) * (n * n + 2 * n - 5) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    w2_minus_1 = 2 * excess / (np.sqrt(4 + 2 * excess) + 2)
    return np.arcsinh(scaled * np.sqrt(w2_minus_1 / 2)) / np.sqrt(np.log1p(w2_minus_1) / 2)


def _normalize_kurtosis(n: Array, kurtosis: Array) -> Array:
    """Anscombe and Glynn's transformation of the sample kurtosis to a normal score."""
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) * (n + 1) * (n + 3) * (n + 5))
    scaled = (kurtosis - 3 * (n - 1) / (n + 1)) / np.sqrt(variance)
    skew = 6 * (n * n - 5 * n + 2) / ((n + 7) * (n + 9))
    skew = skew * np.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    a = 6 + 8 / skew * (2 / skew + np.sqrt(1 + 4 / (skew * skew)))
    cube_root = np.cbrt((1 - 2 / a) / (1 + scaled * np.sqrt(2 / (a - 4))))
    return (1 - 2 / (9 * a) - cube_root) / np.sqrt(2 / (9 * a))


def _test_heteroskedasticity(
    inference: Inference[Array], get: Lookup[Array], is_weighted: bool
) -> dict[str, Array]:
    """Koenker's Breusch-Pagan test: n·R² of the squared residuals on the regressors."""
    from scipy.special import chdtrc

    ops, solution, n = inference.ops, inference.solution, inference.solution.counts.n
    size = solution.spec.term_count - 1
    products = read_vector(get, "z2_times", size)
    rank: Array | float = 1.0 + solution.control_rank
    if _is_orthonormal(solution.spec, is_weighted):
        explained = add_all(product * product for product in products) / n
    else:
        sums, raw = (
            read_vector(get, "scaled", size),
            Symmetric.from_columns(get, "scaled_product", size),
        )
        gram = Symmetric[Array].build(size, lambda i, j: raw[i, j] - sums[i] * sums[j] / n)
        explained, rank = _compute_wald_statistic(
            ops, [a - b for a, b in zip(products, sums)], gram
        )
    total = get("z4") - n
    is_defined = (total > 1e-6 * n) & (inference.x_sd > 0.0) & (inference.rss > 0.0)
    statistic = ops.null_unless(is_defined, n * explained / total)
    return dict(breusch_pagan=statistic, breusch_pagan_p=chdtrc(rank, statistic))


def _compute_condition_number(inference: Inference[Array]) -> Array:
    """That of the design matrix, which has a closed form without controls."""
    solution, spec = inference.solution, inference.solution.spec
    weight, is_known = (
        solution.counts.weight,
        inference.has_coef & (spec.reports_intercept == spec.has_intercept),
    )
    if not spec.control_count:
        variance = solution.sxx / weight
        half_trace = (1.0 + variance + solution.center[0] ** 2) / 2.0
        root_determinant = np.sqrt(variance) / half_trace
        largest = 1.0 + np.sqrt(np.maximum(1.0 - root_determinant**2, 0.0))
        condition = largest / root_determinant if spec.has_intercept and spec.has_slope else 1.0
        return inference.ops.null_unless(is_known, condition)
    # The pseudo-observations have the same singular values as the rows.
    rows: list[tuple[Array, Sequence[Array | float]]]
    rows = [(weight * bool(spec.has_intercept), [1.0, *solution.center[:-1]])]
    rows += [
        (r.weight, [0.0, *r.values[:-1]]) for r in build_pseudo_observations(solution.ldl)[:-1]
    ]
    matrices = np.zeros((len(weight), len(rows), len(rows)))
    for i, (row_weight, values) in enumerate(rows):
        for j, value in enumerate(values):
            matrices[:, i, j] = np.sqrt(row_weight) * value
    is_kept = np.einsum("gii->gi", matrices) > 0
    singular = np.linalg.svd(np.nan_to_num(matrices * is_kept[:, None]), compute_uv=False)
    smallest = singular[np.arange(len(singular)), is_kept.sum(axis=1) - 1]
    return inference.ops.null_unless(is_known, singular[:, 0] / smallest)


def compute_influence_scales[V: Element](inference: Inference[V]) -> dict[str, V]:
    """The columns of a group that `compute_row_influence` reads."""
    ops, solution = inference.ops, inference.solution
    return dict(
        error_variance=ops.null_unless(inference.sigma > 0.0, inference.sigma * inference.sigma),
        leverage_error=FOUR_DIGITS * solution.precision.relative_error_bound,
        rank=solution.counts.n - solution.df_residual,
        df_residual=solution.df_residual,
        one_if_fitted=ops.null_unless(inference.has_coef, 1.0),
    )


def compute_row_influence[V: Element](
    ops: Ops[V], row: RowFit[V], y: V, leverage: V, get: Lookup[V]
) -> dict[str, V]:
    """The columns of `Fit.augment`. The studentized residual is the external one."""
    df, is_fitted = get("df_residual"), get("one_if_fitted")
    one_minus_leverage = ops.null_unless(1.0 - leverage > get("leverage_error"), 1.0 - leverage)
    internal = ops.named(
        "internal", row.squared_residual / (get("error_variance") * one_minus_leverage)
    )
    df_remaining = ops.null_unless(df - internal > 1e-8 * df, df - internal)
    size = ops.sqrt(internal * ops.null_unless(df > 1.0, df - 1.0) / df_remaining)
    return dict(
        fitted=(y - row.residual) * is_fitted,
        residual=row.residual * is_fitted,
        leverage=leverage * is_fitted,
        studentized=ops.where(row.residual < 0.0, -size, size),
        cooks_d=internal * leverage / (one_minus_leverage * get("rank")),
    )
