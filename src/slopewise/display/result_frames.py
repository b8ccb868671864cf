"""The estimates of a fit or a contrast, under names that cannot conflict with the keys."""

from typing import NamedTuple

import numpy as np
import polars as pl

from slopewise.analysis.shrinkage import shrink
from slopewise.display.labels import select_renamed
from slopewise.estimation.design import Design
from slopewise.estimation.differences import Differences
from slopewise.estimation.estimates import Estimates
from slopewise.model.options import Columns
from slopewise.model.result_schema import TERM_STATISTICS


class KeyedFrame(NamedTuple):
    """A result table, split into the user's keys and the statistics."""

    keys: pl.DataFrame
    statistics: pl.DataFrame

    def select_rows(self, rows: np.ndarray | pl.Series) -> KeyedFrame:
        return KeyedFrame(self.keys[rows] if self.keys.width else self.keys, self.statistics[rows])


def split_result(table: pl.DataFrame, key_count: int) -> KeyedFrame:
    """Split by position, since a key may have the name of a statistic."""
    columns = table.get_columns()
    statistics = [column.alias(column.name.replace("slr_", "")) for column in columns[key_count:]]
    return KeyedFrame(pl.DataFrame(columns[:key_count]), pl.DataFrame(statistics))


def get_keys(fit: Estimates) -> pl.DataFrame:
    return select_renamed(fit.groups, fit.model.keys, fit.design.key_names)


def get_group_key_names(design: Design) -> list[str]:
    """The keys of a contrast, whose design has the category as its last."""
    return design.key_names[:-1]


def get_differences(contrast: Differences) -> KeyedFrame:
    """A contrast's table, with the category as the last key, under the name of its column."""
    keys, statistics = split_result(contrast.table, len(get_group_key_names(contrast.design)))
    category = statistics["category"].alias(contrast.design.key_names[-1])
    return KeyedFrame(pl.DataFrame([*keys, category]), statistics.drop("category"))


def get_term_statistics(fit: Estimates, term: str) -> pl.DataFrame:
    """Each group's estimate of a term, named as in `tidy`, with its inference."""
    if term in fit.terms:
        inference = {name: f"{term}_{name}" for name in TERM_STATISTICS[1:]}
        return fit.result.select("n", "status", estimate=term, **inference)
    control = pl.col("controls").list.get(fit.design.control_names.index(term))
    return fit.result.select("n", "status", control.struct.field(*TERM_STATISTICS))


def compute_shrunk_statistics(
    fit: Estimates, *, term: str = "slope", within: Columns = None
) -> pl.DataFrame:
    """The shrunk estimates of `Fit.shrink`, with their standard errors and intervals."""
    table = shrink(fit, within=within, term=term)
    columns = table.get_columns()[len(fit.model.keys) + 2 : -2]
    return pl.DataFrame(dict(zip(("shrunk", "shrunk_se", "shrunk_low", "shrunk_high"), columns)))
