"""Heteroskedasticity-robust covariance: HC0 to HC3 (MacKinnon and White, 1985)."""

from dataclasses import dataclass
from typing import Self

from slopewise.formulas.linalg import Symmetric, multiply
from slopewise.formulas.ols import Solution, Specification
from slopewise.formulas.ops import Element, Lookup, Ops, divide
from slopewise.formulas.residuals import RowFit
from slopewise.formulas.vcov import (
    LEVERAGE_TOLERANCE,
    Vcov,
    compute_sandwich_vcov,
    is_leverage_below_one,
)

# A smaller partial leverage is rounding.
_MIN_PARTIAL_LEVERAGE = 1e-18
# The columns of `HcSums` that are maxima over the rows.
MAXIMUM_COLUMNS = ("slope_leverage", "any_leverage")


@dataclass(frozen=True, slots=True)
class HcType[V]:
    """Which estimator it is; HC0 if none of these. In SQL they are columns."""

    is_hc1: V | bool
    is_hc2: V | bool
    is_hc3: V | bool

    @classmethod
    def from_name(cls, name: str) -> Self:
        return cls(name == "hc1", name == "hc2", name == "hc3")


@dataclass(slots=True)
class HcSums[V: Element]:
    """A row's terms, or over a group's rows the sum of the meat and the maxima of the leverages."""

    meat: Symmetric[V]
    # Among the rows that influence the slope, and among all rows but singletons.
    slope_leverage: V
    any_leverage: V

    @classmethod
    def from_columns(cls, get: Lookup[V], spec: Specification[V]) -> Self:
        meat = Symmetric[V].from_columns(get, "meat", get_meat_size(spec))
        any_leverage = get("any_leverage" if spec.control_count else "slope_leverage")
        return cls(meat, get("slope_leverage"), any_leverage)

    def get_maximum_columns(self, spec: Specification[V]) -> dict[str, V]:
        others = {"any_leverage": self.any_leverage} if spec.control_count else {}
        return {"slope_leverage": self.slope_leverage, **others}


def get_meat_size[V](spec: Specification[V]) -> int:
    return spec.term_count - (spec.reports_intercept is False)


def apply_leverage_adjustment[V: Element](
    ops: Ops[V], hc: HcType[V], squared_score: V, leverage: V
) -> V:
    """HC2 divides a squared residual by 1 − leverage, and HC3 by the square of that."""
    if hc.is_hc2 is False and hc.is_hc3 is False:
        return squared_score
    one_minus_leverage = ops.greatest(1.0 - leverage, 1e-30)
    divisor = ops.where(hc.is_hc2, one_minus_leverage, 1.0)
    return squared_score / ops.where(hc.is_hc3, one_minus_leverage * one_minus_leverage, divisor)


def compute_hc_weight[V: Element](
    ops: Ops[V],
    spec: Specification[V],
    hc: HcType[V],
    row: RowFit[V],
    is_singleton: V | float = 0.0,
) -> HcSums[V]:
    """A row's weight in the meat, as the one entry of `meat`, and its leverages."""
    residual = row.residual
    slope_leverage = leverage = ops.named("leverage", row.leverage)
    if spec.control_count or spec.absorb_count:
        # A dummy or a fixed effect of its own gives a row leverage 1 but no influence on the slope.
        # An outlier in a control leaves it a little, which only HC2 and HC3 can enlarge.
        partial = ops.named("partial_leverage", row.partial_leverage)
        threshold = ops.where(hc.is_hc2, _MIN_PARTIAL_LEVERAGE, LEVERAGE_TOLERANCE)
        threshold = ops.where(hc.is_hc3, _MIN_PARTIAL_LEVERAGE, threshold)
        slope_leverage = ops.where(partial > threshold, leverage, 0.0)
        is_outlier = (partial > _MIN_PARTIAL_LEVERAGE) & (partial <= threshold)
        has_residual = is_outlier | (leverage < 1.0 - LEVERAGE_TOLERANCE)
        residual = ops.where(has_residual, residual, 0.0)
    score = ops.named("score", multiply(row.weight, residual))
    adjusted = ops.named(
        "squared_score", apply_leverage_adjustment(ops, hc, score * score, leverage)
    )
    any_leverage = leverage * (1.0 - is_singleton) if spec.absorb_count else leverage
    return HcSums(Symmetric([[adjusted]]), slope_leverage, any_leverage)


def compute_hc_meat[V: Element](
    ops: Ops[V], spec: Specification[V], hc: HcType[V], row: RowFit[V]
) -> HcSums[V]:
    """A row's term of the meat of HC0, HC1, HC2 or HC3."""
    terms = compute_hc_weight(ops, spec, hc, row)
    terms.meat = Symmetric.from_outer_product(row.get_reported_regressors(spec), terms.meat[0, 0])
    return terms


def compute_hc_vcov[V: Element](
    ops: Ops[V],
    solution: Solution[V],
    hc: HcType[V],
    sums: HcSums[V],
    n_singletons: V | float = 0.0,
) -> Vcov[V]:
    """HC1 scales by n / (n − k). The singleton correction leaves singletons out of n."""
    df, others_defined = solution.df_residual, None
    if solution.spec.control_count:
        # HC2 and HC3 divide 0 by 0 for a row that alone determines another coefficient.
        is_adjusted = ops.where(hc.is_hc2, 1.0, ops.where(hc.is_hc3, 1.0, 0.0))
        others_defined = 1.0 - sums.any_leverage * is_adjusted > LEVERAGE_TOLERANCE
    hc1_correction = divide(ops, solution.counts.n - n_singletons, df)
    return compute_sandwich_vcov(
        ops,
        solution,
        sums.meat,
        small_sample_correction=ops.where(hc.is_hc1, hc1_correction, 1.0),
        df=df,
        slope_defined=is_leverage_below_one(ops, solution, sums.slope_leverage),
        others_defined=True if others_defined is None else others_defined,
    )
