"""The first pass over several outcomes or regressors, without the long form.

Each batch of rows is grouped once. The columns are then summed a block at a time, by a product with
the sparse matrix of group indicators, against shared variables that are centered once.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from slopewise.engines import Table
from slopewise.engines.polars import PolarsRows, to_float
from slopewise.formulas.linalg import Symmetric
from slopewise.formulas.moments import Counts, CrossProducts
from slopewise.formulas.ops import divide
from slopewise.formulas.rows import is_usable, to_fitted_scale
from slopewise.model.options import Model
from slopewise.model.scales import get_scale
from slopewise.numeric.arrays import Array, ops, run_in_threads, to_array

# A batch is one chunk, or several if there are many groups. These bound the memory.
_CHUNK_VALUES, _MAX_CHUNKS, _ROWS_PER_GROUP = 2_000_000, 16, 100
# A block of columns should fit the CPU cache.
_BLOCK_VALUES, _MIN_BLOCK_WIDTH = 250_000, 8

# Each sum, as a matrix of groups by wide columns.
type Sums = dict[str, Array]


@dataclass(frozen=True)
class UnpivotedRows(PolarsRows):
    """The long form, which keeps the wide one until it is transformed."""

    # Its variables are on the fitted scale, with a placeholder for the `wide_role`.
    wide: pl.LazyFrame = field(kw_only=True)
    wide_schema: pl.Schema = field(kw_only=True)
    key_dtype: pl.Enum = field(kw_only=True)


class _Groups:
    """The groups of a frame's rows. Arrays have one row for each of them, or for each group."""

    def __init__(self, frame: pl.DataFrame, keys: Sequence[str]) -> None:
        from scipy.sparse import csc_array  # deferred, since a single fit does not need it

        size = frame.height
        self.keys, self.codes = pl.DataFrame(), np.zeros(size, np.intp)
        if keys:
            rows = pl.DataFrame(list(map(frame.get_column, keys))).lazy().with_row_index()
            self.keys = rows.group_by(keys).agg("index").sort(keys).collect(engine="in-memory")
            indexes = self.keys.drop_in_place("index")
            codes = np.arange(len(indexes)).repeat(indexes.list.len().to_numpy())
            self.codes[indexes.explode(empty_as_null=False).to_numpy()] = codes
        self.indicators = csc_array((np.ones(size), self.codes, np.arange(size + 1)))
        self.sizes = np.bincount(self.codes).astype(float)[:, None]

    def sum(self, values: Array) -> Array:
        return self.indicators @ values if self.keys.width else values.sum(axis=0, keepdims=True)

    def sum_product(self, a: Array, b: Array) -> Array:
        factor, values = sorted((a, b), key=np.size)
        if not self.keys.width:
            return np.vecdot(a, b, axis=0)[None]
        if factor.shape[1] > 1:
            return self.sum(a * b)
        # In place of the indicators' ones, a shared factor saves a pass over the values.
        scaled = copy(self.indicators)
        scaled.data = factor.ravel()
        return scaled @ values

    def center(self, values: Array, w: Array | None, weight: Array) -> _Centered:
        mean = divide(ops, self.sum(values) if w is None else self.sum_product(w, values), weight)
        mean = np.broadcast_to(mean, (len(weight), max(values.shape[1], weight.shape[1])))
        expanded = mean.take(self.codes, axis=0, mode="clip") if self.keys.width else None
        deviations = np.subtract(values, mean if expanded is None else expanded, out=expanded)
        weighted = deviations if w is None else w * deviations
        return _Centered(mean, deviations, weighted, self.sum(weighted))

    def sum_products(self, variables: dict[str, _Centered], weight: Array) -> Sums:
        """The columns of each group's `CrossProducts`."""
        items = list(variables.values())

        def get_product(i: int, j: int) -> Array:
            # The products of shared variables are computed for the first block only.
            if items[j] not in (cache := items[i].products):
                cache[items[j]] = self.sum_product(items[i].weighted, items[j].deviations)
            return cache[items[j]]

        products = Symmetric.build(len(items), get_product)
        totals = [item.total for item in items]
        result = CrossProducts.from_raw_sums(ops, Counts(*[weight] * 4), totals, products)
        result.mean = [item.mean + correction for item, correction in zip(items, result.mean)]
        return {name: np.asarray(v) for name, v in result.to_columns(list(variables)).items()}


@dataclass(eq=False)
class _Centered:
    mean: Array
    deviations: Array
    weighted: Array
    total: Array
    products: WeakKeyDictionary[_Centered, Array] = field(default_factory=WeakKeyDictionary)


def sum_wide_rows(rows: UnpivotedRows, model: Model, keys: Sequence[str]) -> Table | None:
    """The counts and cross-products for each value of the keys, or None if there are no rows."""
    parts: list[tuple[pl.DataFrame, Sums]] = []
    for batch in _read_batches(rows, model, keys[1:]):
        if "n_negative" in batch and batch["n_negative"].count():
            raise model.build_negative_weight_error()
        parts += [_sum_batch(batch, model, keys[1:])] if batch.height else []
        # Merging once the groups have grown fourfold takes linear time and bounded memory.
        if (
            len(parts) > 4
            and sum(p["n"].size for _, p in parts) > 4 * parts[0][1]["n"].size + _BLOCK_VALUES
        ):
            parts = [_merge_parts(parts, model)]
    if not parts:
        return None
    groups, sums = _merge_parts(parts, model) if len(parts) > 1 else parts[0]
    column_indexes, group_indexes = np.indices(sums["n"].T.shape).reshape(2, -1)
    labels = pl.Series("key0", rows.key_dtype.categories, rows.key_dtype).gather(column_indexes)
    columns = [labels, *(key.gather(group_indexes) for key in groups)]
    return Table(pl.DataFrame(columns + [pl.Series(name, v.T.ravel()) for name, v in sums.items()]))


def _read_batches(rows: UnpivotedRows, model: Model, keys: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Batches with many rows for each group, since every batch adds a part to merge."""
    schema = rows.wide_schema
    frame = rows.wide.drop(name for name in schema if name not in keys and name[:4] != "wide")
    frame = frame.with_columns(
        to_float(pl.col(name), get_scale(name, dtype, model.per))
        for name, dtype in schema.items()
        if name[:4] == "wide" and not isinstance(dtype, pl.Float64)
    )
    chunk_size = max(_CHUNK_VALUES // len(rows.wide_schema), 1_000)
    chunks = iter(frame.collect_batches(chunk_size=chunk_size))
    group_count = 0
    for first in chunks:
        group_count = group_count or (first.select(keys).n_unique() if keys else 1)
        extra_count = min(_ROWS_PER_GROUP * group_count // chunk_size, _MAX_CHUNKS - 1)
        yield pl.concat([first, *islice(chunks, extra_count)], rechunk=False)


@np.errstate(all="ignore")
def _sum_batch(batch: pl.DataFrame, model: Model, keys: Sequence[str]) -> tuple[pl.DataFrame, Sums]:
    groups, role = _Groups(batch, keys), model.wide_role or ""
    is_logged = model.is_logged(role)

    def read_column(name: str) -> Array:
        return to_array(batch[name], fill_null=0.0)[:, None]

    # None means a weight of 1 in every row.
    w = read_column("w") if model.weights is not None else None
    if w is None and batch[role].has_nulls():
        w = batch[role].is_not_null().to_numpy().astype(float)[:, None]
    shared = {name: read_column(name) for name in model.variables if name != role}
    flags = read_column("n_nonpositive") if model.log_y else None

    def center_shared(w: Array | None) -> tuple[Array, Array, dict[str, _Centered]]:
        n = groups.sizes if w is None else groups.sum((w > 0.0).astype(float))
        weight = n if w is None or model.weights is None else groups.sum(w)
        return n, weight, {name: groups.center(v, w, weight) for name, v in shared.items()}

    complete, columns = center_shared(w), batch.clone()
    for name in batch.columns:
        if not name.startswith("wide"):
            columns.drop_in_place(name)  # `drop` would plan a query over every column

    @np.errstate(all="ignore")
    def sum_block(start: int) -> Sums:
        block = columns if block_width >= columns.width else columns[:, start : start + block_width]
        values = block.to_numpy(order="c" if keys else "fortran")
        block_w, (n, weight, centered), positive = w, complete, is_logged and role == "x"
        # Both extremes are NaN if any value is, and finding them is cheaper than a mask.
        if not is_usable(ops, np.array([values.min(), values.max()]), positive).all():
            is_used = is_usable(ops, values, positive)
            values, block_w = np.where(is_used, values, 1.0), is_used * (1.0 if w is None else w)
            n, weight, centered = center_shared(block_w)
        own = groups.center(to_fitted_scale(ops, values, is_logged), block_w, weight)
        sums = groups.sum_products({v: centered.get(v, own) for v in model.variables}, weight)
        sums |= dict(n=n, row_count=groups.sizes)
        if flags is not None:
            is_flagged = (values <= 0.0 if role == "y" else flags > 0.0) & (
                block_w is None or block_w > 0.0
            )
            sums["n_nonpositive"] = groups.sum(is_flagged.astype(float))
        return {name: np.broadcast_to(v, own.mean.shape) for name, v in sums.items()}

    block_width = max((_BLOCK_VALUES if keys else _CHUNK_VALUES) // batch.height, _MIN_BLOCK_WIDTH)
    results = run_in_threads(sum_block, range(0, columns.width, block_width))
    return groups.keys, {name: np.hstack([sums[name] for sums in results]) for name in results[0]}


@np.errstate(all="ignore")
def _merge_parts(
    parts: Sequence[tuple[pl.DataFrame, Sums]], model: Model
) -> tuple[pl.DataFrame, Sums]:
    """The sums of products within a group's parts, plus those between their means."""
    keys = pl.concat(keys for keys, _ in parts)
    groups = _Groups(keys if keys.width else pl.DataFrame(height=len(parts)), keys.columns)
    sums = {name: np.vstack([part[name] for _, part in parts]) for name in parts[0][1]}
    w = sums.pop("weight")
    weight = groups.sum(w)
    means = {v: groups.center(sums.pop(f"{v}_mean"), w, weight) for v in model.variables}
    between = groups.sum_products(means, weight)
    return groups.keys, between | {
        name: between.get(name, 0) + groups.sum(v) for name, v in sums.items()
    }
