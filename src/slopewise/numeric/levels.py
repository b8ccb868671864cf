"""The levels of fixed effects and clusters as integer codes, and their singletons."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from slopewise.formulas.segments import Segments


class Levels:
    """Each observation's level as an integer code from 0, and each level's count of observations.

    The given codes may have gaps, which are closed.
    """

    def __init__(self, codes: np.ndarray) -> None:
        sizes = np.bincount(codes)
        self.codes = codes if sizes.all() else (np.cumsum(sizes > 0) - 1).take(codes)
        self.sizes = sizes[sizes > 0]
        # Summing segments is several times quicker than scattering.
        is_sorted = all((part[1:] >= part[:-1]).all() for part in (codes[:100], codes))
        self.starts = np.cumsum(self.sizes) - self.sizes if is_sorted else None

    def sum(self, values: np.ndarray | None) -> np.ndarray:
        """Each level's sum of a value for each observation, which is 1 by default."""
        if values is None:
            return self.sizes.astype(float)
        return self.add_block(np.zeros(len(self.sizes)), values, 0)

    def add_block(self, totals: np.ndarray, values: np.ndarray, start: int) -> np.ndarray:
        """Add the values of the observations from `start` on to their levels' `totals`."""
        codes = self.codes[start : start + len(values)]
        if self.starts is not None:
            span = slice(codes[0], codes[-1] + 1)
            totals[span] += np.add.reduceat(values, np.maximum(self.starts[span] - start, 0))
        elif len(totals) <= len(values):
            totals += np.bincount(codes, values, len(totals))  # it releases the GIL
        else:
            np.add.at(totals, codes, values)
        return totals

    def split(self, groups: Segments) -> Segments:
        """The levels of each group of observations."""
        return Segments(np.minimum.reduceat(self.codes, groups.starts), len(self.sizes))

    def combine(self, minor: Levels) -> Levels:
        """The observed pairs of levels, in lexicographic order."""
        return _encode_values(pl.Series(self.codes * len(minor.sizes) + minor.codes))


def encode_levels(column: pl.Series, groups: Segments) -> Levels:
    """A column's values within each group. Each group's codes follow those of the one before."""
    levels = _encode_values(column)
    if len(groups.starts) == 1:
        return levels
    return Levels(groups.repeat(np.arange(len(groups.starts)))).combine(levels)


def _encode_values(column: pl.Series) -> Levels:
    """The codes of integers are in the order of their values."""
    if column.dtype == pl.String:
        column = column.cast(pl.Categorical(pl.Categories.random()))
    column = column.to_physical()
    if column.dtype.is_integer() and column.dtype not in (pl.Int128, pl.UInt128):
        values = column.to_numpy()
        lowest = values.min()
        # A lookup table of this size is quicker than hashing.
        if int(values.max()) - int(lowest) < 4 * len(values):
            return Levels(np.subtract(values, lowest, dtype=np.intp))
    rows = column.to_frame("value").lazy()
    levels = rows.unique().sort("value").with_row_index("code")
    coded = rows.join(levels, "value", "left", nulls_equal=True, maintain_order="left")
    return Levels(coded.select("code").collect().to_series().to_numpy().astype(np.intp))


def drop_singletons(effects: Sequence[Levels], level_sizes: Sequence[np.ndarray]) -> np.ndarray:
    """The indexes of the singletons, which are subtracted in place from the `level_sizes`.

    A singleton is the only row of some level, once other singletons are dropped.
    """
    singletons, levels = [np.empty(0, np.intp)], [np.flatnonzero(n == 1) for n in level_sizes]
    if not any(map(len, levels)):
        return singletons[0]
    # Once a level has one observation left, the sum of its observations' indexes is that index.
    index_sums = [effect.sum(np.arange(len(effect.codes), dtype=float)) for effect in effects]
    while any(map(len, levels)):
        indexes = np.unique(np.concatenate(list(map(np.take, index_sums, levels)))).astype(np.intp)
        singletons.append(indexes)
        for i, (effect, sizes) in enumerate(zip(effects, level_sizes)):
            touched = effect.codes[indexes]
            np.subtract.at(sizes, touched, 1.0)
            np.subtract.at(index_sums[i], touched, indexes.astype(float))
            levels[i] = touched[sizes[touched] == 1]
    return np.concatenate(singletons)
