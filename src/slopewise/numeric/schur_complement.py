"""The normal equations of two fixed effects, with the first effect eliminated exactly.

The levels of both effects are the nodes of a bipartite graph whose edges are the observed pairs.
The Schur complement is a graph Laplacian on the second effect's levels, and is singular once in
each connected component. It is solved by preconditioned conjugate gradients.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from slopewise.formulas.precision import ROUNDING
from slopewise.numeric.levels import Levels

type Preconditioner = Callable[[np.ndarray], np.ndarray]

JACOBI_ITERATIONS = 100
SPANNING_TREE_ITERATIONS = 100
FACTORIZED_ITERATIONS = 10
# The matrix of pair weights is dense up to this many entries per observation, and this width.
MAX_DENSE_ENTRIES_PER_ROW = 3
MAX_DENSE_LEVELS = 500


class SchurComplement:
    """`pair_weights[i, j]` is the weight of the rows with first level i and second level j."""

    def __init__(
        self, first: Levels, second: Levels, weight: np.ndarray | None, first_weight: np.ndarray
    ) -> None:
        height, width, size = len(first.sizes), len(second.sizes), len(first.codes)
        if width <= MAX_DENSE_LEVELS and height * width <= MAX_DENSE_ENTRIES_PER_ROW * size:
            pairs, indexes = np.zeros((height, width)), first.codes * width
            indexes += second.codes
            np.add.at(pairs.ravel(), indexes, 1.0 if weight is None else weight)
            degrees = np.count_nonzero(pairs, axis=1)
        else:
            coordinates = (first.codes.astype(np.int32), second.codes.astype(np.int32))
            values = np.ones(size) if weight is None else weight
            pairs = sparse.csr_array((values, coordinates), (height, width))
            degrees = np.diff(pairs.indptr)
        # A first level with one neighbor adds nothing to the Laplacian but rounding error.
        self.pair_weights, self.link_weight = pairs, first_weight[degrees > 1]
        self.links = pairs if len(self.link_weight) == height else pairs[degrees > 1]
        linked = np.ones(len(self.link_weight)) @ self.links
        # Without the margin, rounding could make it indefinite where light edges link heavy ones.
        self.diagonal = np.where(linked > 0.0, linked, 1.0) * (1.0 + ROUNDING)
        if sparse.issparse(pairs):
            graph = self._edges
            self.links = sparse.coo_array(self.links)  # its products are quicker for short rows
        else:
            # A first level with every neighbor, as in a balanced panel, connects them all.
            is_edge = np.ones((1, width)) if degrees.max() == width else np.sign(self.links)
            graph = is_edge.T @ is_edge
        labels = csgraph.connected_components(graph, directed=False)[1][-width:]
        # The connected component of each second level, and the first such level in each.
        self.component, self.reference_levels = labels, np.unique(labels, return_index=True)[1]
        self.component_share = self.diagonal / np.bincount(labels, self.diagonal)[labels]

    def solve(self, sums: np.ndarray, tolerance: float) -> tuple[np.ndarray, bool]:
        """The second effects for the right-hand side `sums`, and whether they need no refinement.

        `tolerance` bounds the estimated error of the fitted values, as a weighted Euclidean norm.
        That estimate is unreliable in an ill-conditioned system, unless little was left to solve.
        """
        effects, transposed = np.zeros_like(sums), self.links.T
        for stage, (precondition, max_iterations) in enumerate(self._iterate_preconditioners()):
            direction, previous, initial = 0.0, 1.0, 0.0
            for iteration in range(max_iterations):
                # Each component's sums total 0 but for rounding error, which no effect could fit.
                totals = np.bincount(self.component, sums)
                sums = sums - self.component_share * totals[self.component]
                gradient = precondition(sums)
                squared_error = np.einsum("i,i", sums, gradient)
                initial = initial or squared_error
                if squared_error <= tolerance * tolerance:
                    return effects, stage == 0 or initial <= 1e6 * tolerance * tolerance
                if stage == 0 and squared_error > 100 * initial * tolerance ** (
                    2 * iteration / max_iterations
                ):
                    break  # at this rate it would not converge in time
                direction = gradient + squared_error / previous * direction
                link_means = self.links @ direction / self.link_weight
                product = self.diagonal * direction - transposed @ link_means
                if (curvature := np.einsum("i,i", direction, product)) <= 0.0:
                    break
                step, previous = squared_error / curvature, squared_error
                effects, sums = effects + step * direction, sums - step * product
        return effects, False

    def _iterate_preconditioners(self) -> Iterator[tuple[Preconditioner, int]]:
        """Ever stronger preconditioners, each built on demand, with their iteration limits."""
        # Jacobi's suits a well-connected graph, where a factorization would fill in.
        yield (lambda sums: sums / self.diagonal), JACOBI_ITERATIONS
        # A maximum spanning tree has no fill-in, and captures long paths and dominant weights.
        yield self._tree_preconditioner, SPANNING_TREE_ITERATIONS
        yield self._tree_preconditioner, self._estimate_factorization_cost()
        yield self._exact_preconditioner, FACTORIZED_ITERATIONS

    @cached_property
    def _edges(self) -> sparse.csr_array:
        """Each edge of the graph once. The second effect's levels are the last nodes."""
        links, size = sparse.csr_array(self.links), sum(self.links.shape)
        pointers = np.pad(links.indptr, (0, links.shape[1]), "edge")
        return sparse.csr_array(
            (links.data, links.indices + links.shape[0], pointers), (size, size)
        )

    @cached_property
    def _tree_preconditioner(self) -> Preconditioner:
        return self._build_preconditioner(-csgraph.minimum_spanning_tree(-self._edges))

    @cached_property
    def _exact_preconditioner(self) -> Preconditioner:
        return self._build_preconditioner(self._edges)

    def _build_preconditioner(self, edges: sparse.csr_array) -> Preconditioner:
        """Invert the normal equations that have the whole diagonal, but only these edges."""
        diagonal = self.diagonal.copy()
        diagonal[self.reference_levels] *= 2  # fixes one effect of each component at 0
        matrix = sparse.diags_array(np.concatenate([self.link_weight, diagonal])) + edges + edges.T
        factors = linalg.splu(
            matrix.tocsc(),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0.0,
            options=dict(SymmetricMode=True),
        )
        offset = len(self.link_weight)
        return lambda sums: factors.solve(np.pad(sums, (offset, 0)))[offset:]

    def _estimate_factorization_cost(self) -> int:
        """An upper bound on the cost of factorizing the whole graph, in iterations.

        Fill-in is limited by the envelope of a good ordering, and by the number of cycles.
        """
        graph = self._edges + self._edges.T + sparse.eye_array(self._edges.shape[0])
        order = csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
        graph, size = graph[order][:, order], len(order)
        bandwidths = np.arange(size) - np.minimum.reduceat(graph.indices, graph.indptr[:-1])
        cycle_count = float(self._edges.nnz - size + len(self.reference_levels))
        operations = min(np.square(bandwidths, dtype=float).sum(), cycle_count**3)
        # Without rounding error, as many iterations as unknowns would suffice.
        return int(min(operations / (40 * graph.nnz), 3 * len(self.diagonal)))
