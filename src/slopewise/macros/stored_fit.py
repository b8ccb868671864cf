"""slr_predict's input: a `Predictor` recovered from a stored result row."""

from slopewise.engines.sqltext import Sql
from slopewise.formulas.linalg import Symmetric
from slopewise.formulas.precision import FOUR_DIGITS, ROUNDING
from slopewise.formulas.prediction import Predictor, predict
from slopewise.macros.tracing import Schedule, Trace


def _is_simple_regression(ops: Trace, through_origin: Sql, sigma_squared: Sql) -> Sql:
    """Controls and fixed effects cost df. Without residuals, the line must pass the means."""
    read = ops.read
    simple_df = ops.named("simple_df", read("n") - ops.where(through_origin, 1, 2))
    fitted = read("slope") * read("x_mean")
    gap = read("y_mean") - fitted - ops.where(through_origin, 0.0, read("intercept"))
    tolerance = FOUR_DIGITS * ROUNDING * (ops.abs(read("y_mean")) + ops.abs(fitted))
    return ops.where(
        sigma_squared > 0.0,
        ops.abs(read("ss_residual") / sigma_squared - simple_df) < 0.5,
        (read("df") == simple_df) | (ops.abs(gap) <= tolerance),
    )


def _recover_vcov(ops: Trace, through_origin: Sql, sigma_squared: Sql) -> Symmetric[Sql]:
    """The vcov at the center. It is a difference, which cancels if x's mean is far from 0."""
    read, x_mean, covariance = ops.read, ops.read("x_mean"), ops.read("intercept_slope_cov")
    intercept_variance, slope_variance = (
        ops.named(f"{term}_variance", read(f"{term}_se") * read(f"{term}_se"))
        for term in ("intercept", "slope")
    )
    centered = ops.named("center_covariance", covariance + x_mean * slope_variance)
    variance = ops.named("center_variance", intercept_variance + x_mean * (covariance + centered))
    # The classical variance needs no subtraction, so use it wherever the row is consistent with it.
    classical, rounding = sigma_squared / read("n"), ROUNDING * intercept_variance
    ratio = slope_variance * read("x_sd") * read("x_sd") * (read("n") - 1) / sigma_squared
    is_classical = (ops.abs(ratio - 1.0) < 1e-12) & (ops.abs(variance - classical) <= 4 * rounding)
    recovered = ops.null_unless(ops.abs(variance) > FOUR_DIGITS * rounding, variance)
    variance = ops.where(through_origin, 0.0, ops.where(is_classical, classical, recovered))
    is_uncorrelated = through_origin | (ops.abs(centered) <= ROUNDING * ops.abs(covariance))
    first_row = [variance, ops.where(is_uncorrelated, 0.0, centered)]
    return Symmetric([[ops.named("vcov", entry) for entry in first_row], [slope_variance]])


def trace_prediction() -> Schedule:
    ops = Trace()
    through_origin = ops.named("through_origin", ops.is_null(ops.read("intercept")))
    sigma_squared = ops.named("sigma_squared", ops.read("sigma") * ops.read("sigma"))
    x_center, y_center = (ops.where(through_origin, 0.0, ops.read(f"{v}_mean")) for v in "xy")
    is_simple = _is_simple_regression(ops, through_origin, sigma_squared)
    predictor = Predictor(
        [y_center, ops.read("slope")],
        _recover_vcov(ops, through_origin, sigma_squared),
        ops.named("t_critical", ops.t_crit(ops.read("level"), ops.read("df"))),
        sigma_squared,
    )
    dx = ops.named("dx", ops.null_unless(is_simple, ops.read("x") - x_center))
    return ops.schedule(predict(ops, predictor, [1.0, dx]))
