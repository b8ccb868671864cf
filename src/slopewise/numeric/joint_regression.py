"""One regression with separate coefficients for each group and fixed effects that all share.

Each group's own regressors Z are partialled out of the levels' dummies D, which leaves a
levels-by-levels system in the Schur complement S = D′D − B′B, where B = Z′D.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from slopewise.formulas.vcov import LEVERAGE_TOLERANCE
from slopewise.numeric.arrays import Array

# A dense array, or a sparse one where most entries are 0.
type Matrix = Any

# The largest dense clusters-by-levels matrix.
MAX_DENSE_ENTRIES = 50_000_000
_CHUNK_ENTRIES = 4_000_000
_MIN_DENSITY = 0.1
# A level's dummy is aliased if the other terms leave less than this of its sum of squares.
_RANK_TOLERANCE = 1e-11
_MAX_ITERATIONS = 2_000


class JointVcov(NamedTuple):
    """Before any scaling: each group's block, and the covariance matrix of the effects."""

    blocks: Array
    effects: Array


def _tabulate_sums(values: Array, rows: Array, columns: Array, shape: tuple[int, int]) -> Matrix:
    """The sum of the values at each pair of indexes."""
    if len(values) < _MIN_DENSITY * shape[0] * shape[1]:
        return sparse.csr_array((values, (rows, columns)), shape)
    sums = np.bincount(rows * shape[1] + columns, values, shape[0] * shape[1])
    return sums.astype(float, copy=False).reshape(shape)


def _to_dense(matrix: Matrix) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


class JointRegression:
    """`regressors` are orthonormal within each group, and they and `root` include √weight."""

    def __init__(
        self,
        group: Array,
        level: Array,
        root: Array,
        regressors: Sequence[Array],
        shape: tuple[int, int],
    ) -> None:
        self.group, self.level, self.root, self.regressors = group, level, root, regressors
        self.group_count, self.level_count = shape
        self.loadings = [_tabulate_sums(root * z, group, level, shape) for z in regressors]
        weight = np.bincount(level, root * root, self.level_count)
        scale = np.where(weight > 0, weight, np.inf) ** -0.5
        system = np.diag(weight) - sum(_to_dense(b.T @ b) for b in self.loadings)
        system *= np.outer(scale, scale)
        upper, order, self.rank, _ = linalg.lapack.dpstrf(system, _RANK_TOLERANCE)
        if system.diagonal().max() <= _RANK_TOLERANCE:  # LAPACK does not test its first pivot
            self.rank = 0
        kept, dropped = order[: self.rank] - 1, order[self.rank :] - 1
        factor = np.triu(upper[: self.rank, : self.rank])
        root_inverse = linalg.solve_triangular(factor, np.eye(self.rank))
        # A generalized inverse of S, and a basis of the effects that the data does not identify.
        self.inverse = np.zeros_like(system)
        self.inverse[np.ix_(kept, kept)] = root_inverse @ root_inverse.T
        self.inverse *= np.outer(scale, scale)
        null_vectors = np.zeros((self.level_count, len(dropped)))
        null_vectors[kept] = -root_inverse @ upper[: self.rank, self.rank :]
        null_vectors[dropped, np.arange(len(dropped))] = 1.0
        self.null_basis = np.linalg.qr(null_vectors)[0] * scale[:, None]

    def solve(self, residuals: Array) -> tuple[Array, list[Array], Array]:
        """From the separate fits' residuals: the effects, the coefficients' shifts, residuals."""
        effects = self.inverse @ np.bincount(self.level, self.root * residuals, self.level_count)
        shifts = [-(b @ effects) for b in self.loadings]
        residuals = residuals - self.root * effects[self.level]
        for z, shift in zip(self.regressors, shifts):
            residuals -= z * shift[self.group]
        return effects, shifts, residuals

    def _compute_blocks(
        self, left: Sequence[Matrix], middle: Array, right: Sequence[Matrix] | None = None
    ) -> Array:
        """Each group's block of left·middle·right′, or of left·middle times its own transpose."""
        blocks = np.empty((len(left), len(left), self.group_count))
        step = max(_CHUNK_ENTRIES // (self.level_count * len(left)), 1)
        for start in range(0, self.group_count, step):
            chunk = slice(start, start + step)
            products = np.stack([matrix[chunk] @ middle for matrix in left])
            others = products if right is None else np.stack([_to_dense(m[chunk]) for m in right])
            blocks[..., chunk] = np.einsum("igl,jgl->ijg", products, others)
        return blocks

    def find_aliased_directions(self) -> Array:
        """Each group's sum of v·v′ over the directions v that the effects leave unidentified."""
        return self._compute_blocks(self.loadings, self.null_basis)

    def compute_bread(self) -> Array:
        """Each group's block of the joint (X′X)⁻¹."""
        blocks = self._compute_blocks(self.loadings, self.inverse, self.loadings)
        return blocks + np.eye(len(blocks))[..., None]

    def compute_leverages(self, bread: Array) -> tuple[Array, Array]:
        """Each row's leverage, and the same where it influences its group's slope and else 0."""
        leverage, size = self.root**2 * self.inverse.diagonal()[self.level], len(bread)
        step = max(_CHUNK_ENTRIES // self.level_count, 1)
        chunks = [
            np.flatnonzero(self.group // step == i) for i in range(-(-self.group_count // step))
        ]
        for i, (z, loadings) in enumerate(zip(self.regressors, self.loadings)):
            cross = np.empty_like(z)
            for index, rows in enumerate(chunks):
                products = loadings[index * step : (index + 1) * step] @ self.inverse
                cross[rows] = products[self.group[rows] % step, self.level[rows]] * self.root[rows]
            influence = (
                sum(bread[i, j][self.group] * self.regressors[j] for j in range(size)) - cross
            )
            leverage += z * (influence - cross)
        has_influence = influence**2 > LEVERAGE_TOLERANCE * bread[-1, -1][self.group]
        return leverage, np.where(has_influence, leverage, 0.0)

    def _sum_scores(self, residuals: Array, unit: Array, count: int) -> tuple[list[Matrix], Matrix]:
        """For each cluster, Z′e by group and D′e by level."""
        shape = (count, self.group_count)
        own = [_tabulate_sums(z * residuals, unit, self.group, shape) for z in self.regressors]
        return own, _tabulate_sums(
            self.root * residuals, unit, self.level, (count, self.level_count)
        )

    def compute_hc_sandwich(self, squares: Array) -> JointVcov:
        """Each group's block of the sandwich over rows with these squared residuals."""
        shape, weighted = (
            (self.group_count, self.level_count),
            [squares * z for z in self.regressors],
        )
        own = [
            [np.bincount(self.group, a * z, shape[0]) for z in self.regressors] for a in weighted
        ]
        mixed = [_tabulate_sums(a * self.root, self.group, self.level, shape) for a in weighted]
        shared = np.diag(np.bincount(self.level, squares * self.root**2, shape[1]))
        own_loadings = [
            sum(sparse.diags_array(m, dtype=float) @ b for m, b in zip(row, self.loadings))
            for row in own
        ]
        return self._assemble_sandwich(np.array(own), mixed, shared, own_loadings)

    def compute_cluster_sandwich(self, residuals: Array, cluster: Array, count: int) -> JointVcov:
        own, shared = self._sum_scores(residuals, cluster, count)
        pairs = list(zip(own, self.loadings))
        if count * self.level_count <= MAX_DENSE_ENTRIES:
            projected = sum(_to_dense(p @ b) for p, b in pairs)
            own_loadings = [q.T @ projected for q in own]
        else:  # so many clusters each span few groups
            own_loadings = [sum((q.T @ p) @ b for p, b in pairs) for q in own]
        own_products = np.array([[(p * q).sum(axis=0) for q in own] for p in own])
        mixed = [p.T @ shared for p in own]
        return self._assemble_sandwich(
            own_products, mixed, _to_dense(shared.T @ shared), own_loadings
        )

    def _assemble_sandwich(
        self, own: Array, mixed: Sequence[Matrix], shared: Array, own_loadings: Sequence[Matrix]
    ) -> JointVcov:
        """From the sums of products of the scores p = Z′e and q = D′e: p·p′, p·q′, q·q′ and p·p′·B.

        The score of the effects is d = q − B′p, and a coefficient's influence is p − B·S⁻¹·d.
        """
        cross = [a - b for a, b in zip(mixed, own_loadings)]
        for a, b, k in zip(mixed, self.loadings, cross):
            shared = shared - _to_dense(a.T @ b) - _to_dense(b.T @ k)
        effects = self.inverse @ shared @ self.inverse
        blocks = self._compute_blocks(self.loadings, effects, self.loadings)
        covariance = self._compute_blocks(self.loadings, self.inverse, cross)
        return JointVcov(own + blocks - covariance - covariance.swapaxes(0, 1), effects)

    def compute_common_error(self, weights: Array, effects_vcov: Array) -> Array:
        """Each group's loading on the error that the effects add to the sum of all estimates.

        `weights` combine a group's coefficients, apart from the constant, into its estimate.
        """
        pairs = list(zip(weights, self.loadings[1:]))
        total = np.sum([w @ b for w, b in pairs], axis=0)
        covariance = effects_vcov @ total
        return np.nan_to_num(
            sum(w * (b @ covariance) for w, b in pairs) / np.sqrt(total @ covariance)
        )

    def jackknife_residuals(self, residuals: Array, cluster: Array, count: int) -> Array:
        """Each row's residual under the fit without its cluster: (I − H_cc)⁻¹·e_c.

        Their sandwich is CR3. Conjugate gradients run on all the clusters at once.
        """

        def multiply(vector: Array) -> Array:
            own, shared = self._sum_scores(vector, cluster, count)
            scores = _to_dense(shared) - sum(_to_dense(p @ b) for p, b in zip(own, self.loadings))
            effects = scores @ self.inverse
            fitted = self.root * effects[cluster, self.level]
            for z, p, b in zip(self.regressors, own, self.loadings):
                fitted += z * (_to_dense(p) - effects @ b.T)[cluster, self.group]
            return vector - fitted

        result, remainder, direction = np.zeros_like(residuals), residuals, residuals
        norm = np.bincount(cluster, remainder * remainder, count)
        tolerance = 1e-20 * np.maximum(norm, 1e-4 * norm.mean())
        for _ in range(_MAX_ITERATIONS):
            if not (is_active := norm > tolerance).any():
                return result
            product = multiply(direction)
            curvature = np.bincount(cluster, direction * product, count)
            # In a direction that only this cluster identifies, what remains is rounding.
            is_active &= curvature > 1e-12 * np.bincount(cluster, direction * direction, count)
            step = np.where(is_active, norm / curvature, 0.0)[cluster]
            result, remainder = result + step * direction, remainder - step * product
            previous, norm = norm, is_active * np.bincount(cluster, remainder * remainder, count)
            direction = remainder + np.where(is_active, norm / previous, 0.0)[cluster] * direction
        return result * np.nan
