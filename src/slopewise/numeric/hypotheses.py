"""t tests against any value, and corrections for testing many groups."""

import math
from numbers import Real
from typing import Literal, get_args

import numpy as np

from slopewise.errors import SlopewiseError, check_choice
from slopewise.formulas.ops import Lookup
from slopewise.numeric.arrays import Array, evaluate, ops

Alternative = Literal["two-sided", "greater", "less"]
Adjustment = Literal["bonferroni", "holm", "bh"]


def compute_t_tests(
    estimate: np.ndarray,
    se: np.ndarray,
    df: np.ndarray | float,
    value: float = 0.0,
    alternative: Alternative = "two-sided",
    adjust: Adjustment | None = None,
) -> dict[str, np.ndarray]:
    """estimate, t and p, and p_adjusted if asked for."""
    check_choice("alternative", alternative, get_args(Alternative))
    check_choice("adjust", adjust, (None, *get_args(Adjustment)))
    if not isinstance(value, Real) or not math.isfinite(value):
        raise SlopewiseError(f"cannot test against {value!r}; give a finite number")

    def compute_test(get: Lookup[Array]) -> dict[str, Array]:
        t = (get("estimate") - float(value)) / get("se")
        p = ops.t_p(t, get("df"))
        if alternative != "two-sided":
            p = np.where(t > 0.0 if alternative == "greater" else t < 0.0, p / 2.0, 1.0 - p / 2.0)
        return dict(estimate=get("estimate"), t=t, p=p)

    result = evaluate(compute_test, dict(estimate=estimate, se=se, df=np.broadcast_to(df, len(se))))
    if adjust:
        result["p_adjusted"] = adjust_p_values(result["p"], adjust)
    return result


def adjust_p_values(p: np.ndarray, method: Adjustment) -> np.ndarray:
    """p-values corrected for the number of tests. A NaN is no test, and does not count."""
    tests = np.count_nonzero(~np.isnan(p))
    if method == "bonferroni":
        return np.minimum(p * tests, 1.0)
    order = np.argsort(np.nan_to_num(p, nan=2.0))[:tests]
    rank = np.arange(1, tests + 1)
    if method == "holm":
        stepped = np.maximum.accumulate(p[order] * (tests + 1 - rank))
    else:
        stepped = np.minimum.accumulate((p[order] * tests / rank)[::-1])[::-1]
    result = np.full_like(p, np.nan)
    result[order] = np.minimum(stepped, 1.0)
    return result
