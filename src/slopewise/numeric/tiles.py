"""Each group's rows in tiles of equal length, for one stacked matrix product over all groups."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from slopewise.formulas.linalg import Symmetric
from slopewise.formulas.moments import Counts, CrossProducts
from slopewise.formulas.segments import Segments
from slopewise.numeric.arrays import BLOCK, Array

# OpenBLAS runs a larger matrix product on threads of its own, which compete with Polars' threads.
_MAX_MULTIPLICATIONS = 200_000
# The rounding errors within a tile add up sequentially.
_MAX_TILE_LENGTH = 120


class GroupProducts(NamedTuple):
    """Each group's weight, its centers, and the matrix of sums of products about those."""

    weight: Array
    centers: Array
    products: Array

    def to_symmetric(self) -> Symmetric[Array]:
        return Symmetric.build(self.products.shape[1], lambda i, j: self.products[:, i, j])

    def to_columns(self, variables: Sequence[str]) -> dict[str, Array]:
        """As `CrossProducts.to_columns`."""
        sums = CrossProducts(Counts(*[self.weight] * 4), list(self.centers.T), self.to_symmetric())
        return {name: np.asarray(v) for name, v in sums.to_columns(variables).items()}


class Tiles:
    """The layout of groups with these `sizes`, for `width` variables.

    `order` lists the row indexes of one group after another. A group has at least one tile, and
    its last tile is padded with copies of its last row.
    """

    def __init__(self, order: Array, sizes: Array, width: int) -> None:
        self.width, limit = width, min(_MAX_MULTIPLICATIONS // width**2 + 1, _MAX_TILE_LENGTH)
        length = min(limit, int(sizes.max(initial=0)), 2 * len(order) // max(len(sizes), 1))
        counts = np.maximum(-(-sizes // max(length, 1)), 1)
        self.segments = Segments(counts.cumsum() - counts, counts.sum())
        # The index of each tile's group.
        self.group = self.segments.repeat(np.arange(len(sizes)))
        ends = sizes.cumsum()[self.group, None]
        offsets = (np.arange(len(self.group)) - self.segments.starts[self.group]) * length
        positions = ends - (sizes[self.group] - offsets)[:, None] + np.arange(length)
        self.is_row = positions < ends
        self.indexes = order[np.minimum(positions, ends - 1)].astype(np.intp, copy=False)

    def sum_products(
        self, columns: Iterable[Array], weights: Array | None, *, center: bool
    ) -> GroupProducts:
        """About the means, by the corrected two-pass algorithm; without `center`, about 0."""
        w = self.is_row * (1.0 if weights is None else weights[self.indexes])
        weight = self.segments.sum(w.sum(axis=1))
        divisor = np.where(weight > 0.0, weight, 1.0)
        centers, values = np.zeros((self.width, len(weight))), np.empty((self.width + 1, *w.shape))
        # With the constant as a last variable, the product also sums the deviations.
        roots, padding = np.sqrt(w, out=values[-1]), np.flatnonzero(~self.is_row)
        for column, tiles, mean in zip(columns, values, centers):
            column.take(self.indexes, out=tiles, mode="clip")
            if center:
                mean += self.segments.sum(np.vecdot(tiles, w)) / divisor
                tiles -= mean[self.group, None]
            if weights is None:
                tiles.ravel()[padding] = 0.0
            else:
                tiles *= roots
        sums = np.matmul(values[:-1].transpose(1, 0, 2), values.transpose(1, 2, 0), order="C")
        if len(sums) > len(weight):
            sums = sum_matrices(sums, np.arange(len(sums)), self.segments.sizes)
        if not center:
            return GroupProducts(weight, centers.T, sums[..., :-1])
        corrections = sums[..., -1] / divisor[:, None]
        products = sums[..., -1:] * corrections[:, None]
        np.subtract(sums[..., :-1], products, out=products)
        diagonal = np.einsum("gii->gi", products)
        diagonal.clip(0.0, out=diagonal)
        return GroupProducts(weight, centers.T + corrections, products)

    def residualize(self, columns: Sequence[Array], lower: Array, groups: Array) -> Array:
        """`linalg.residualize` for every row. `groups` has each group's index in `lower`."""
        values = np.empty((len(columns), *self.indexes.shape))
        for column, tiles in zip(columns, values):
            column.take(self.indexes, out=tiles, mode="clip")
        step = 2 * BLOCK // max(values[:, :1].size, 1) + 1
        for start in range(0, len(self.group), step):
            block = values[:, start : start + step].swapaxes(0, 1)
            slopes = lower[groups[self.group[start : start + step]]]
            for j in range(1, len(columns)):
                block[:, j] -= np.vecmat(slopes[:, j, :j], block[:, :j])
        positions = np.empty(len(columns[0]), np.intp)
        positions[self.indexes[self.is_row]] = np.flatnonzero(self.is_row)
        return values.reshape(len(columns), -1).take(positions, axis=1)


def sum_matrices(matrices: Array, order: Array, sizes: Array) -> Array:
    """Sum a stack of matrices by group. It is several times faster than `np.add.reduceat`."""
    from scipy.sparse import csr_array

    shape, bounds = (len(sizes), len(matrices)), np.append(0, sizes.cumsum())
    indicator = csr_array((np.ones(len(order)), order, bounds), shape)
    sums = indicator @ matrices.reshape(len(matrices), math.prod(matrices.shape[1:]))
    return sums.reshape(len(sizes), *matrices.shape[1:])
