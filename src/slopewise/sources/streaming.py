"""Batches from another library's reader, as a lazy Polars frame."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import polars as pl
from polars.io.plugins import register_io_source


def scan_batches(
    schema: Mapping[str, pl.DataType], read_batches: Callable[[list[str]], Iterable[pl.DataFrame]]
) -> pl.LazyFrame:
    """`read_batches` is called on every pass, with the columns that the query reads."""

    def generate_batches(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        for batch in read_batches(columns or list(schema)):
            if limit is not None:
                batch, limit = batch.head(limit), limit - batch.height
            batch = pl.DataFrame([values.cast(schema[values.name]) for values in batch])
            yield batch if predicate is None else batch.filter(predicate)
            if limit is not None and limit <= 0:
                return

    return register_io_source(generate_batches, schema=schema)
