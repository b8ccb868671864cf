"""Each group's sums for `slr()`, from its rows laid end to end.

The rows are read a block at a time, so that every pass over them finds them in the cache. A group
that is longer than a block is summed in parts.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import Symmetric
from slopewise.formulas.moments import Counts, CrossProducts
from slopewise.formulas.ols import Solution, Specification, solve_one_pass
from slopewise.formulas.ops import Lookup
from slopewise.formulas.residuals import Projection, RowFit, fit_row
from slopewise.formulas.rows import MAX_MAGNITUDE, is_negative, is_row_used, to_fitted_scale
from slopewise.formulas.segments import Segments
from slopewise.formulas.vcov import compute_classical_vcov
from slopewise.formulas.vcov_hc import MAXIMUM_COLUMNS, HcType, compute_hc_meat
from slopewise.model.options import Model
from slopewise.model.scales import Scale
from slopewise.numeric.arrays import BLOCK, Array, ops, run_in_threads
from slopewise.numeric.tiles import Tiles

_BLOCK_ROWS = 2 * BLOCK
# From so many variables, and rows in a segment, matrix products are quicker than a sum per pair.
_MIN_MATRIX_VARIABLES, _MIN_MATRIX_ROWS = 8, 64

type Columns = dict[str, Array]


class Block(NamedTuple):
    rows: slice
    # The indexes of the used rows within the block, and their values on the fitted scale.
    used: Array | slice
    values: Columns
    # The used rows by group, and each segment's group.
    segments: Segments
    groups: Array


def solve_sums(model: Model, spec: Specification[Array], get: Lookup[Array]) -> Solution[Array]:
    """From one pass's counts and cross-products."""
    n_nonpositive = get("n_nonpositive") if model.log_y else ops.named("zero", 0.0)
    counts = Counts(get("n"), get("n_dropped"), n_nonpositive, get("weight"))
    return solve_one_pass(ops, spec, CrossProducts.from_columns(counts, get, model.variables))


class ListedRows:
    """`columns` hold the model's numbers as ticks or floats, and `sizes` the groups' lengths."""

    def __init__(
        self,
        model: Model,
        spec: Specification[Array],
        scales: Mapping[str, Scale],
        columns: Mapping[str, pl.Series],
        sizes: Array,
    ) -> None:
        self.model, self.spec, self.scales, self.columns = model, spec, scales, columns
        self.variables, self.sizes, self.group_count = model.variables, sizes, len(sizes)
        self.offsets = np.zeros(len(sizes) + 1, np.intp)
        sizes.cumsum(dtype=np.intp, out=self.offsets[1:])

    @np.errstate(all="ignore")
    def compute_sums(self) -> Columns:
        """The counts, the cross-products and any `HcSums` of each group."""
        sums = self._compute_moments()
        if not self.model.robust:
            return sums
        solution = solve_sums(self.model, self.spec, sums.__getitem__)
        return sums | self._sum_groups(partial(self._sum_meat, solution), _merge_meat)

    def _compute_moments(self) -> Columns:
        sums = self._sum_groups(self._sum_moments, self._merge_moments)
        row_count = self.columns["rows"].to_numpy() if "rows" in self.columns else self.sizes
        return sums | {"n_dropped": row_count - sums["n"]}

    @np.errstate(all="ignore")
    def compute_residuals(self, *, as_fitted: bool) -> Array:
        """Each row's residual or fitted value; NaN if it is dropped or its group has no fit."""
        solution = solve_sums(self.model, self.spec, self._compute_moments().__getitem__)
        has_coef = Inference(ops, solution, compute_classical_vcov(ops, solution)).has_coef
        solution.center = [*solution.center[:-1], ops.null_unless(has_coef, solution.center[-1])]
        results = np.empty(self.offsets[-1])

        def fill_block(block: Block) -> None:
            residuals = self._fit_rows(solution, block).residual
            results[block.rows] = np.nan
            results[block.rows][block.used] = (
                block.values["y"] - residuals if as_fitted else residuals
            )

        self._map_blocks(fill_block)
        return results

    def _map_blocks[T](self, function: Callable[[Block], T]) -> list[T]:
        bounds = list(pairwise(self._find_block_bounds()))
        results: dict[tuple[int, int], T] = {}

        @np.errstate(all="ignore")
        def process_block(block_bounds: tuple[int, int]) -> None:
            results[block_bounds] = function(self._read_block(*block_bounds))

        run_in_threads(process_block, bounds)
        return [results[block_bounds] for block_bounds in bounds]

    def _sum_groups(
        self, sum_block: Callable[[Block], Columns], merge: Callable[[Columns, Segments], Columns]
    ) -> Columns:
        """Sum each block's segments, and merge those of one group. A group without rows has 0."""
        blocks = self._map_blocks(lambda block: (block.groups, sum_block(block)))
        groups, sums = blocks[0]
        if len(blocks) > 1:
            groups = np.concatenate([groups for groups, _ in blocks])
            sums = {name: np.concatenate([part[name] for _, part in blocks]) for name in sums}
            starts = np.flatnonzero(np.diff(groups, prepend=-1))
            if len(starts) < len(groups):
                groups, sums = groups[starts], merge(sums, Segments(starts, len(groups)))
        if len(groups) == self.group_count:
            return sums
        return {
            name: np.bincount(groups, values, self.group_count).astype(float)
            for name, values in sums.items()
        }

    def _find_block_bounds(self) -> list[int]:
        """Blocks start and end between groups, but a long group has blocks of its own."""
        total = int(self.offsets[-1])
        if total <= _BLOCK_ROWS:
            return [0, total]
        even = np.arange(0, total, _BLOCK_ROWS)
        group = self.offsets.searchsorted(even, "right") - 1
        start, end = self.offsets[group], self.offsets[group + 1]
        is_long = end - start > _BLOCK_ROWS
        return np.unique(np.concatenate([start, even[is_long], end[is_long], [total]])).tolist()

    def _read_block(self, start: int, end: int) -> Block:
        model, size, values = self.model, end - start, {}
        known_finite: dict[str, Array | bool] = {}
        for role, scale in self.scales.items():
            v = self.columns[role].slice(start, size).to_numpy().astype(float, copy=False)
            values[role] = v if scale.per_unit == 1.0 else v / scale.per_unit
            # Both extremes are NaN if any value is, and finding them is cheaper than a mask.
            if size and v.min() >= -MAX_MAGNITUDE and v.max() <= MAX_MAGNITUDE:
                known_finite[role] = True
        if "w" in values and is_negative(ops, values["w"]).any():
            raise model.build_negative_weight_error()
        is_used = is_row_used(ops, values, log_x=model.log_x, known_finite=known_finite)
        first_group, offsets = 0, self.offsets
        if size < offsets[-1]:
            first_group = int(offsets.searchsorted(start, "right")) - 1
            offsets = (offsets[first_group : offsets.searchsorted(end) + 1] - start).clip(0, size)
        kept: Array | slice = slice(None)
        if is_used is not True and not np.all(is_used):
            kept = np.flatnonzero(is_used)
            values = {role: v.take(kept) for role, v in values.items()}
            offsets = kept.searchsorted(offsets)
        if model.log_y:
            values["n_nonpositive"] = (values["y"] <= 0.0).astype(float)
        values["y"] = to_fitted_scale(ops, values["y"], model.log_y)
        x: Array = values["x"] if model.has_slope else np.zeros(offsets[-1])
        values["x"] = to_fitted_scale(ops, x, model.log_x)
        (nonempty,) = (offsets[1:] > offsets[:-1]).nonzero()
        segments = Segments(offsets[nonempty], int(offsets[-1]))
        return Block(slice(start, end), kept, values, segments, nonempty + first_group)

    def _sum_moments(self, block: Block) -> Columns:
        values, segments = block.values, block.segments
        sums = self._compute_products(
            [values[v] for v in self.variables], values.get("w"), segments
        )
        sums["n"] = segments.sizes.astype(float) if "w" in values else sums["weight"]
        if self.model.log_y:
            sums["n_nonpositive"] = segments.sum(values["n_nonpositive"])
        return sums

    def _merge_moments(self, parts: Columns, segments: Segments) -> Columns:
        """The sums of products within a group's parts, plus those between their means."""
        means = [f"{variable}_mean" for variable in self.variables]
        merged = self._compute_products([parts[name] for name in means], parts["weight"], segments)
        for name in parts.keys() - {"weight", *means}:
            merged[name] = merged.get(name, 0.0) + segments.sum(parts[name])
        return merged

    def _compute_products(
        self, values: Sequence[Array], w: Array | None, segments: Segments
    ) -> Columns:
        """Each segment's `CrossProducts` by two passes: the means, then the sums about them."""
        size, length = len(values), len(values[0])
        if size >= _MIN_MATRIX_VARIABLES and length > _MIN_MATRIX_ROWS * len(segments.starts):
            tiles = Tiles(np.arange(length), segments.sizes, size)
            return tiles.sum_products(values, w, center=True).to_columns(self.variables)
        weight = segments.sizes.astype(float) if w is None else segments.sum(w)
        bases = [segments.sum(v if w is None else w * v) / weight for v in values]
        deviations = [v - _repeat_per_row(base, segments) for v, base in zip(values, bases)]
        weighted = deviations if w is None else [w * deviation for deviation in deviations]
        sums, products = (
            list(map(segments.sum, weighted)),
            _sum_products(weighted, deviations, segments),
        )
        result = CrossProducts.from_raw_sums(ops, Counts(*[weight] * 4), sums, products)
        result.mean = [base + mean for base, mean in zip(bases, result.mean)]
        return {name: np.asarray(v) for name, v in result.to_columns(self.variables).items()}

    def _fit_rows(self, solution: Solution[Array], block: Block) -> RowFit[Array]:
        def expand(per_group: Array) -> Array:
            return (
                _repeat_per_row(per_group[block.groups], block.segments)
                if np.ndim(per_group)
                else per_group
            )

        # A residual needs no orthonormal regressors.
        roots = [expand(np.sqrt(bread)) for bread in solution.bread if self.model.robust]
        projection = Projection([list(map(expand, row)) for row in solution.ldl.lower], roots)
        deviations = [block.values[v] - expand(c) for v, c in zip(self.variables, solution.center)]
        return fit_row(ops, projection, deviations, block.values.get("w", 1.0))

    def _sum_meat(self, solution: Solution[Array], block: Block) -> Columns:
        row, values, segments = self._fit_rows(solution, block), block.values, block.segments
        terms = compute_hc_meat(ops, self.spec, HcType.from_name(self.model.se), row)
        columns = terms.meat.to_columns("meat") | terms.get_maximum_columns(self.spec)
        length = len(values["y"])
        return _merge_meat(
            {name: np.broadcast_to(v, length) for name, v in columns.items()}, segments
        )


def _merge_meat(parts: Columns, segments: Segments) -> Columns:
    return {
        name: (np.maximum if name in MAXIMUM_COLUMNS else np.add).reduceat(values, segments.starts)
        for name, values in parts.items()
    }


def _repeat_per_row(values: Array, segments: Segments) -> Array:
    return values if len(values) == 1 else segments.repeat(values)


def _sum_products(
    left: Sequence[Array], right: Sequence[Array], segments: Segments
) -> Symmetric[Array]:
    """Each segment's sums of products."""
    size, count, length = len(right), len(segments.starts), len(right[0])
    if count == 1 and length > _BLOCK_ROWS // 16:
        return Symmetric.build(size, lambda i, j: _compute_dot_product(left[i], right[j]))
    return Symmetric.build(size, lambda i, j: segments.sum(left[i] * right[j]))


def _compute_dot_product(a: Array, b: Array, chunk_size: int = 512) -> Array:
    """A sum of products with no temporary array. In one long chunk, roundings would add up."""
    end = len(a) - len(a) % chunk_size
    parts = np.vecdot(a[:end].reshape(-1, chunk_size), b[:end].reshape(-1, chunk_size))
    return parts.sum(keepdims=True) + a[end:] @ b[end:]
