"""The test that categories share one mean, when their estimates are dependent.

As in `across.equality_test`, the sum of squares between the categories is compared with its
expected value. Scaled so that this sum is their squared norm, the differences have a covariance
matrix M, and the expected value is its trace. Wald's test would invert M, which fails as the number
of categories approaches that of the rows or clusters.

A *unit* is a row or a cluster, and M is the sum of the outer products of the units' scores.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slopewise.formulas.across import FTest
from slopewise.formulas.linalg import Symmetric, Vector, add_all
from slopewise.formulas.ops import Element, Lookup, Ops, divide
from slopewise.formulas.vcov import LEVERAGE_TOLERANCE


class VcovSummary(NamedTuple):
    """M as estimated from one kind of unit, with a value per group."""

    trace: np.ndarray
    # The sum of the squares of its entries.
    squared_norm: np.ndarray
    unit_count: np.ndarray
    # Upper bounds on the degrees of freedom of the trace: for each direction, and in all.
    df_per_direction: np.ndarray
    df_total: np.ndarray


def compute_trace_test(
    ss_between: np.ndarray, rank: np.ndarray, ways: Sequence[VcovSummary]
) -> FTest:
    """The test from the rows, from one cluster column, or from two and their intersection."""
    numerators, denominators = [], []
    for way in ways:
        # Box's df, with Huynh and Feldt's correction for the sampling error of M's entries.
        box = way.trace * way.trace / way.squared_norm
        df_remaining = np.maximum(way.unit_count - 1 - box, LEVERAGE_TOLERANCE)
        df = np.clip(np.maximum((way.unit_count * box - 2) / df_remaining, box), 1, rank)
        numerators.append(df)
        denominators.append(np.maximum(np.minimum(df * way.df_per_direction, way.df_total), 1))
    traces = [way.trace for way in ways]
    if len(ways) > 1:
        traces[0] = traces[1] + traces[2] - traces[0]
    f = ss_between / np.maximum.reduce(traces)
    return FTest(f, np.minimum.reduce(numerators), np.minimum.reduce(denominators))


def compute_squared_norm[V: Element](matrix: Symmetric[V]) -> V | float:
    rows = matrix.rows
    return add_all((2.0 if j else 1.0) * v * v for row in rows for j, v in enumerate(row))


def compute_unit_terms[V: Element](
    ops: Ops[V],
    scores: Vector[V],
    *,
    partial_leverage: V,
    self_leverage: V,
    leverage: V,
    absorb_count: int,
) -> dict[str, V | float]:
    """What a unit adds to its group's sums. Its scores are enlarged as HC3 enlarges a row's.

    `partial_leverage` is the trace of its block of the dummies' hat matrix. Of its scores, the
    dummies fit the share `self_leverage`, and the whole model the share `leverage`.
    """
    is_used = partial_leverage > 1e-14
    # With two absorbed columns the leverage is an approximation, which may even exceed 1.
    minimum = 0.1 if absorb_count == 2 else LEVERAGE_TOLERANCE
    one_minus_leverage = ops.named("one_minus_leverage", ops.greatest(1.0 - leverage, minimum))
    adjustment = divide(ops, ops.where(is_used, 1.0, 0.0), one_minus_leverage * one_minus_leverage)
    meat = Symmetric[V].from_outer_product(scores, ops.named("adjustment", adjustment))
    trace = ops.named("trace", add_all(meat.diagonal))
    return meat.to_columns("meat") | dict(
        trace=trace,
        squared_trace=trace * trace,
        trace_per_df=trace * self_leverage / one_minus_leverage,
        one_minus_leverage=ops.where(is_used, one_minus_leverage, 0.0),
        unit_count=ops.where(is_used, 1.0, 0.0),
        exact_fits=ops.where(is_used & (one_minus_leverage <= LEVERAGE_TOLERANCE), 1.0, 0.0),
    )


def summarize_unit_terms(get: Lookup[np.ndarray], size: int, absorb_count: int) -> VcovSummary:
    """From the sums of `compute_unit_terms`. A unit that is fitted exactly hides its own error."""
    squared_norm = compute_squared_norm(Symmetric.from_columns(get, "meat", size))
    trace, unit_count = get("trace"), get("unit_count")
    # The jackknife's (n − 1) / n, which makes the trace unbiased in a balanced design.
    factor = get("one_minus_leverage") / unit_count
    if absorb_count:
        # A fixed effect spreads a noisy row's error over its other rows, where it counts for less.
        factor = np.sqrt(factor)
    return VcovSummary(
        trace=np.where(get("exact_fits") > 0, np.nan, factor * trace),
        squared_norm=factor * factor * squared_norm,
        unit_count=unit_count,
        df_per_direction=np.minimum(trace / get("trace_per_df"), unit_count - 1),
        # A few units may hold most of the variance, although the design does not show it. A normal
        # score in d directions has a fourth moment of 1 + 2 / d times its squared variance.
        df_total=(trace**2 / squared_norm + 2) * trace**2 / get("squared_trace") - 2,
    )
