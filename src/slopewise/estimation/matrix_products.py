"""The steps of a pass that cost k² per row, as matrix products over batches of Polars rows.

An engine needs one column for each pair of variables, which is faster only for a few variables.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeIs

import numpy as np
import polars as pl

from slopewise.engines import Aggregate, ColumnBinder, Expression, Rows, Table, build_sums
from slopewise.engines.polars import PolarsRows, build_aggregate
from slopewise.formulas.linalg import Symmetric, read_vector, residualize, to_columns
from slopewise.formulas.residuals import Projection
from slopewise.numeric.arrays import Array, raise_mmap_threshold, to_array, to_frame
from slopewise.numeric.tiles import GroupProducts, Tiles, sum_matrices

MIN_VARIABLES = 7
_MIN_BATCH_ROWS = 30_000
# These two bound the memory of the batches in progress.
_MAX_BATCH_VALUES, _MAX_THREADS = 16_000_000, 6

# The keys and aggregates of some groups, and their products.
type _GroupSums = tuple[pl.DataFrame, GroupProducts]


def uses_matrix_products(rows: Rows, variable_count: int) -> TypeIs[PolarsRows]:
    return isinstance(rows, PolarsRows) and variable_count >= MIN_VARIABLES


def sum_products(
    rows: PolarsRows,
    keys: Sequence[str],
    sums: Mapping[str, Aggregate],
    vector: Sequence[Expression],
    weight: Expression,
    *,
    center: bool,
) -> _GroupSums:
    """The keys and `sums`, and the weighted products of a vector. A null `weight` counts as 0."""
    values = to_columns("value", vector)
    inputs = {*keys, *(source for _, source in sums.values())}
    frame = rows.frame.select(*inputs, row_weight=weight, **values)

    def sum_batch(batch: pl.DataFrame) -> _GroupSums:
        table, order, sizes = _group_rows(batch, keys, sums)
        # The search for nulls loads each column into the cache just before it is gathered.
        columns = (to_array(batch[name], fill_null=0.0) for name in values)
        is_unweighted = batch["row_weight"].dtype == pl.Boolean and batch["row_weight"].all()
        weights = None if is_unweighted else to_array(batch["row_weight"], fill_null=0.0)
        tiles = Tiles(order, sizes, len(values))
        with np.errstate(all="ignore"):
            return table, tiles.sum_products(columns, weights, center=center)

    merge = partial(_merge_products, keys, sums, center=center)
    parts, thread_count = list[_GroupSums](), min(pl.thread_pool_size(), _MAX_THREADS)
    raise_mmap_threshold()
    with ThreadPoolExecutor(thread_count) as pool:
        for part in pool.map(sum_batch, _read_batches(frame, keys), buffersize=thread_count):
            parts.append(part)
            # Merging once the number of groups has tripled takes linear time and bounded memory.
            if sum(table.height for table, _ in parts) > 3 * parts[0][0].height + 1000:
                parts = [merge(parts)]
    return merge(parts) if len(parts) > 1 else parts[0]


def _read_batches(frame: pl.LazyFrame, keys: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Batches in which the rows of a group hold more values than their matrix, if they fit."""
    batch, row_count = pl.DataFrame(schema=frame.collect_schema()), 0
    # With a `chunk_size`, Polars would copy every chunk.
    for chunk in frame.collect_batches(engine="streaming", maintain_order=False):
        if batch.height >= max(row_count, _MIN_BATCH_ROWS):
            yield batch
            batch = batch.clear()
        batch = batch.vstack(chunk)
        if not row_count and batch.height >= _MIN_BATCH_ROWS:
            group_count = batch.select(keys).n_unique() if keys else 1
            row_count = min(2 * batch.width * group_count, _MAX_BATCH_VALUES // batch.width)
    yield batch


def _group_rows(
    frame: pl.DataFrame, keys: Sequence[str], sums: Mapping[str, Aggregate]
) -> tuple[pl.DataFrame, Array, Array]:
    """Each group's keys and `sums`, the row indexes in group order, and the group sizes."""
    values = {name: build_aggregate(*aggregate) for name, aggregate in sums.items()}
    values["row_index"] = pl.col("row_index").implode()
    rows = frame.lazy().with_row_index("row_index")
    query = rows.group_by(keys).agg(**values) if keys else rows.select(**values)
    counts = [name for name, (function, _) in sums.items() if function in ("count", "rows")]
    table = query.cast(dict.fromkeys(counts, pl.Int64)).collect(engine="in-memory")
    indexes = table.drop_in_place("row_index")
    order = indexes.explode(empty_as_null=False).to_numpy()
    return table, order, indexes.list.len().to_numpy().astype(np.intp)


@np.errstate(all="ignore")
def _merge_products(
    keys: Sequence[str],
    sums: Mapping[str, Aggregate],
    parts: Sequence[_GroupSums],
    *,
    center: bool,
) -> _GroupSums:
    """The sums of products within the parts of a group, plus those between their centers."""
    merged: dict[str, Aggregate] = {
        name: (function if function in ("min", "max") else "sum", name)
        for name, (function, _) in sums.items()
    }
    tables, arrays = zip(*parts)
    table, order, sizes = _group_rows(pl.concat(tables), keys, merged)
    weight, centers, products = map(np.concatenate, zip(*arrays))
    tiles = Tiles(order, sizes, centers.shape[1])
    weight, centers, between = tiles.sum_products(centers.T, weight, center=center)
    between += sum_matrices(products, order, sizes)
    return table, GroupProducts(weight, centers, between)


def aggregate_outer_products(
    rows: Rows,
    keys: Sequence[str],
    sums: Mapping[str, Aggregate],
    prefix: str,
    vector: Sequence[Expression],
    weight: Expression,
) -> Table:
    """The `sums`, and the sum of weight·vector·vector′ as the columns of a `Symmetric`."""
    if uses_matrix_products(rows, len(vector)):
        table, products = sum_products(rows, keys, sums, vector, weight, center=False)
        return Table(table.hstack(pl.DataFrame(products.to_symmetric().to_columns(prefix))))
    terms = Symmetric[Expression].from_outer_product(vector, weight).to_columns(prefix)
    return rows.with_columns(**terms).aggregate(keys, {**sums, **build_sums(terms)}).materialize()


def residualize_rows(
    rows: Rows, keys: Sequence[str], projections: Table, vector: Sequence[Expression]
) -> tuple[Rows, list[Expression]]:
    """`linalg.residualize` of a vector, in rows that are joined to these `projections`."""
    size = len(vector)
    if not uses_matrix_products(rows, size):
        binder, joined = ColumnBinder(rows), Projection.from_columns(rows.ops.col, size).lower
        net = residualize(binder, joined, vector, "net")
        return binder.rows, net
    table = projections.frame
    # The last matrix is for the rows of an unknown group.
    lower = np.zeros((table.height + 1, size, size))
    for j in range(1, size):
        lower[:-1, j, :j] = table.select(read_vector(str, f"lower_{j}", j)).to_numpy()
    names = read_vector(str, "net", size)

    @np.errstate(all="ignore")
    def residualize_batch(columns: Sequence[pl.Series]) -> pl.Series:
        index, *values = (column.to_numpy() for column in columns)
        groups, sizes = np.unique_counts(index)
        net = Tiles(index.argsort(stable=True), sizes, size).residualize(values, lower, groups)
        return to_frame(dict(zip(names, net))).to_struct()

    rows = rows.join(
        Table(table.with_row_index("projection_index").select(*keys, "projection_index")), keys
    )
    index_type = pl.UInt16 if table.height < 2**16 else pl.UInt32  # NumPy radix-sorts 16 bits
    inputs = [pl.col("projection_index").fill_null(table.height).cast(index_type), *vector]
    dtype = pl.Struct(dict.fromkeys(names, pl.Float64))
    rows = rows.with_columns(
        net=pl.map_batches(inputs, residualize_batch, dtype, is_elementwise=True)
    )
    fields = {name: pl.col("net").struct.field(name) for name in names}
    return rows.with_columns(**fields), list(map(pl.col, names))
