"""Cluster-robust covariance: CR1, and the cluster jackknife CR3, with pyfixest's factors.

CR3 is from MacKinnon, Nielsen and Webb (2023). It needs only each cluster's score and its block of
the hat matrix, and with fixed effects it works on the demeaned data.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from slopewise.formulas.linalg import (
    LDL,
    Symmetric,
    Vector,
    add_all,
    build_unit_vector,
    drop_small_pivots,
    factorize,
    multiply,
    read_vector,
    solve,
    solve_upper,
    to_columns,
)
from slopewise.formulas.ols import Solution, Specification
from slopewise.formulas.ops import Element, Lookup, Ops, divide
from slopewise.formulas.residuals import RowFit
from slopewise.formulas.vcov import Vcov, compute_sandwich_vcov, is_leverage_below_one

# Without the cluster, a regressor that keeps less than this share of its sum of squares is dropped.
SINGULAR_TOLERANCE = 1e-9


@dataclass(slots=True)
class ClusterSums[V: Element]:
    """Z′We and Z′WZ over a cluster's rows, where Z holds the orthonormal regressors."""

    score: Vector[V]
    leverage: Symmetric[V]

    @classmethod
    def from_row(cls, spec: Specification[V], row: RowFit[V]) -> Self:
        regressors = row.get_reported_regressors(spec)
        score = multiply(row.weight, row.residual)
        leverage = Symmetric[V].from_outer_product(regressors, row.weight)
        return cls([multiply(score, regressor) for regressor in regressors], leverage)

    @classmethod
    def from_columns(cls, get: Lookup[V], size: int) -> Self:
        return cls(read_vector(get, "score", size), Symmetric.from_columns(get, "hat", size))

    def to_columns(self) -> dict[str, V | float]:
        return to_columns("score", self.score) | self.leverage.to_columns("hat")

    def __add__(self, other: Self) -> Self:
        score = [add_all(pair) for pair in zip(self.score, other.score)]
        return type(self)(score, self.leverage + other.leverage)


def factorize_without_cluster[V: Element](ops: Ops[V], cluster: ClusterSums[V]) -> LDL[V]:
    """The Gram matrix of all the other clusters. Its last pivot is what they keep of x."""
    size = len(cluster.score)
    others = Symmetric[V].build(size, lambda i, j: float(i == j) - cluster.leverage[i, j])
    return factorize(ops, others, drop_small_pivots(ops, [SINGULAR_TOLERANCE] * size))


def compute_cluster_leverage[V: Element](spec: Specification[V], others: LDL[V]) -> V:
    """The cluster's share in identifying the slope; without an x, the mean."""
    return 1.0 - others.pivots[-1 if spec.has_slope else 0]


def compute_dfbeta[V: Element](ops: Ops[V], cluster: ClusterSums[V], others: LDL[V]) -> Vector[V]:
    """How far the coefficients move when the cluster is left out: CR3's influence function.

    CR1's is the score itself.
    """
    return solve(ops, others, cluster.score)


def find_unidentified_directions[V: Element](ops: Ops[V], others: LDL[V]) -> Symmetric[V]:
    """The sum of v·v′ over the null vectors v of the other clusters' Gram matrix."""
    size = len(others.pivots)
    null_vectors = (solve_upper(others.lower, build_unit_vector(j, size), ops) for j in range(size))
    products: Sequence[Symmetric[V]] = [
        Symmetric.from_outer_product(
            vector, ops.named("is_dropped", ops.where(pivot == 0.0, 1.0, 0.0))
        )
        for vector, pivot in zip(null_vectors, others.pivots)
    ]
    return sum(products[1:], products[0])


def compute_cluster_correction[V: Element](ops: Ops[V], cluster_count: V) -> V:
    """G / (G − 1), which scales the meat of each way of clustering."""
    return divide(ops, cluster_count, cluster_count - 1)


def compute_cluster_vcov[V: Element](
    ops: Ops[V],
    solution: Solution[V],
    meat: Symmetric[V],
    *,
    cluster_count: V,
    max_leverage: V,
    n_singletons: V | float = 0.0,
    df_nested: V | float = 0.0,
) -> Vcov[V]:
    """The vcov with the further factor (n − 1) / (n − k), and G − 1 degrees of freedom.

    The singleton correction leaves singletons out of n, and k leaves out the `df_nested` fixed
    effects that are nested in the clusters. A slope that rests on one cluster has no inference.
    """
    n, df = solution.counts.n - n_singletons, solution.df_residual + df_nested
    return compute_sandwich_vcov(
        ops,
        solution,
        meat,
        small_sample_correction=divide(ops, n - 1, df),
        df=ops.greatest(cluster_count - 1, 0),
        slope_defined=is_leverage_below_one(ops, solution, max_leverage),
    )
