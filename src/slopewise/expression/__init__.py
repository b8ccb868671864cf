"""`slr()`, `slr_residual()` and `slr_fitted()`: regressions as Polars expressions."""

from collections.abc import Sequence

import polars as pl

from slopewise.expression.planning import build_expression
from slopewise.model.options import Columns, Log, Per, VcovType


def slr(
    y: str | pl.Expr | Sequence[str],
    x: str | pl.Expr | None,
    *,
    controls: Columns = None,
    log: Log | None = None,
    intercept: bool = True,
    se: VcovType = "classical",
    weights: str | pl.Expr | None = None,
    level: float = 0.95,
    per: Per = "day",
) -> pl.Expr:
    """Regress y on x, and return the result row as a struct named `slr`.

    Use it in `agg`, `select`, `over`, `group_by_dynamic` or `rolling`:

        df.group_by("region").agg(slr("income", "age")).unnest("slr")

    In a lazy query the fit streams, as `sum` does. With `weights` or robust standard errors the
    expression holds each group's rows in memory; `slopewise.fit` streams those too.

    Args:
        y: The outcome: a column name, taken literally, or an expression. A selector or a list of
            names gives one struct for each outcome, named after it.
        x: The regressor. `None` fits the constant alone.
        controls: Numeric control variables: a column, a list or a selector.
        log: Take the natural log of "y", "x" or "both".
        intercept: False fits through the origin.
        se: "classical", or the heteroskedasticity-robust "hc0" to "hc3".
        weights: Analytic weights.
        level: The confidence level.
        per: The unit of a date, datetime or duration.
    """
    return build_expression("slr", locals())


def slr_residual(
    y: str | pl.Expr | Sequence[str],
    x: str | pl.Expr | None,
    *,
    controls: Columns = None,
    log: Log | None = None,
    intercept: bool = True,
    se: VcovType = "classical",
    weights: str | pl.Expr | None = None,
    level: float = 0.95,
    per: Per = "day",
) -> pl.Expr:
    """Each row's residual from the regression of y on x, as a column named `slr_residual`.

        df.with_columns(slr_residual("signal", "beta", controls="size").over("date"))

    The options are those of `slr`; `se` and `level` do not affect a residual. Under `log` it is on
    the log scale. A dropped row, or one whose group has no fit, gives null. Several outcomes give
    a column each, named `<outcome>_residual`.
    """
    return build_expression("residual", locals())


def slr_fitted(
    y: str | pl.Expr | Sequence[str],
    x: str | pl.Expr | None,
    *,
    controls: Columns = None,
    log: Log | None = None,
    intercept: bool = True,
    se: VcovType = "classical",
    weights: str | pl.Expr | None = None,
    level: float = 0.95,
    per: Per = "day",
) -> pl.Expr:
    """Each row's fitted value, as a column named `slr_fitted`. It is y minus `slr_residual`."""
    return build_expression("fitted", locals())
