"""Tables whose groups lie end to end."""

from collections.abc import Sequence

import numpy as np
import polars as pl


def sort_by_keys(table: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    return table.sort(keys, maintain_order=True) if keys else table


def find_segment_starts(table: pl.DataFrame, keys: Sequence[str]) -> np.ndarray:
    """The first row of each run of equal keys."""
    if not keys or table.is_empty():
        return np.zeros(min(table.height, 1), np.intp)
    differs = pl.any_horizontal(pl.col(key).ne_missing(pl.col(key).shift()) for key in keys)
    later = table.select(differs).to_series().slice(1).arg_true().to_numpy()
    return np.concatenate([[0], later + 1]).astype(np.intp)
