"""The input of `compare`, `shrink` and `pool`: one estimate per group, from a fit or a contrast."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from slopewise.errors import (
    InterfaceText,
    Option,
    SlopewiseError,
    build_missing_column_error,
    check_choice,
)
from slopewise.estimation.design import Design
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.group_scores import TermScores, compute_loadings
from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import dot
from slopewise.formulas.segments import Segments
from slopewise.model.options import Columns, as_columns
from slopewise.model.result_schema import STATUSES
from slopewise.numeric.arrays import Array, to_arrays, to_frame
from slopewise.numeric.segments import find_segment_starts, sort_by_keys

if TYPE_CHECKING:
    from slopewise.estimation.differences import Differences

# A robust variance may be too large (positive) or too small by about this much over its df.
_VARIANCE_BIAS = dict(hc0=-15, hc1=-12, hc2=-5, hc3=4, cr1=-2, cr3=4, hac=-3, ar1=4)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupEstimates:
    """The estimate of one term in each group, with the standard error and df of the table."""

    result: Estimates | Differences
    # The passes over the rows for this term; None for a contrast, or without the rows.
    scores: TermScores | None
    design: Design
    term: str
    # The groups' keys under their internal names, in the order of the table.
    keys: pl.DataFrame
    # Keys whose values share rows, such as a contrast's category. They are always in `within`.
    implicit_keys: list[str]
    estimate: np.ndarray
    se: np.ndarray
    df: np.ndarray
    # The inverse of the estimate's variance if the errors' variance were 1: Sxx for a slope.
    weight: np.ndarray
    status: np.ndarray
    # With shared effects, each estimate's loading on the error that all groups have in common.
    common_error: np.ndarray | None = None

    @property
    def variance_bias(self) -> np.ndarray:
        """The relative bias that each squared standard error may have."""
        return _VARIANCE_BIAS.get(self.design.model.se, 0) / np.maximum(self.df, 1)

    def resolve_keys(self, parameter: str, names: Columns) -> list[str]:
        """The internal names of the keys that `parameter` names."""
        internal = dict(zip(self.result.design.key_names, self.keys.columns))
        for name in as_columns(names):
            if not isinstance(name, str):
                raise SlopewiseError(
                    t"{Option(parameter, name)} is not valid; give the names of keys: {[*internal]}"
                )
            if name not in internal:
                raise build_missing_column_error(name, internal, "the keys of this fit")
        return [internal[name] for name in as_columns(names)]

    def resolve_within(self, within: Columns) -> list[str]:
        """The keys whose values define the strata, in the order of the table."""
        named = {*self.resolve_keys("within", within), *self.implicit_keys}
        if self.design.model.wide_role and len(self.implicit_keys) == self.keys.width:
            raise SlopewiseError(
                t"{Option('by')} is needed to compare, shrink or pool, which work within each "
                t"{self.design.key_names[0]}: their estimates share rows and may differ in units"
            )
        if as_columns(within) and len(named) == self.keys.width:
            raise SlopewiseError(
                t"{Option('within', within)} names every key, which leaves one group per value; "
                t"name the coarser keys only"
            )
        return [key for key in self.keys.columns if key in named]

    def build_table(self, keys: pl.DataFrame, columns: dict[str, np.ndarray]) -> pl.DataFrame:
        """The `keys` under the user's names, followed by the `columns`."""
        return self.design.restore_names(to_frame(columns, keys.get_columns()))


def select_term(fit: Estimates, term: str) -> GroupEstimates:
    """The estimates of a term, which is named as in `tidy()`."""
    if term == "slope" and not fit.model.has_slope:
        raise SlopewiseError(
            t"{Option('x', None)} gives no slopes; for the groups' means give "
            t"term='intercept', or use {InterfaceText('slopewise.contrast', 'slopewise contrast')}"
        )
    check_choice("term", term, list(fit.term_indexes))
    index = -1 if term == "slope" else fit.term_indexes[term]

    def compute_columns(inference: Inference[Array]) -> dict[str, Array]:
        estimate, loadings = inference.estimate_term(index), compute_loadings(inference, index)
        weight = inference.solution.sxx if index == -1 else np.divide(1, dot(loadings, loadings))
        columns = dict(estimate=estimate.value, se=estimate.se, df=inference.df)
        return columns | dict(weight=weight, status=inference.status)

    columns, model = fit.evaluate(compute_columns), fit.model
    if model.shared_effects is not None and model.robust:
        # The table has the joint model's df, but a sandwich variance rests on its own group.
        own_df = (
            pl.col("cluster_count") - 1 if model.cluster else pl.col("n") - len(model.variables)
        )
        columns["df"] = fit.groups.select(own_df.clip(1).cast(float)).to_series().to_numpy()
    # A refreshed fit has a source, but its purpose is not to read all of it again.
    has_scores = fit.source is not None if fit.moments is None else bool(model.cluster)
    common_error = fit.groups.get_column(f"common_error_{fit.term_indexes[term]}", default=None)
    return GroupEstimates(
        common_error=None if common_error is None else common_error.to_numpy(),
        result=fit,
        scores=TermScores(fit, index) if has_scores else None,
        design=fit.design,
        term=term,
        keys=fit.groups.select(fit.model.keys),
        implicit_keys=["key0"] if fit.model.wide_role else [],
        **columns,
    )


def select_differences(contrast: Differences) -> GroupEstimates:
    """The differences from the reference, with the category as the last key."""
    design, table = contrast.group_design, contrast.result
    columns = table.select(
        "se",
        "df",
        estimate="difference",
        weight=1 / (1 / pl.col("n") + 1 / pl.col("reference_n")),
    )
    return GroupEstimates(
        result=contrast,
        scores=None,
        design=design,
        term="difference",
        keys=table.select(*design.model.keys, "category"),
        implicit_keys=["key0", "category"] if design.model.wide_role else ["category"],
        status=table["status"].cast(pl.Enum(list(STATUSES))).to_physical().to_numpy(),
        **to_arrays(columns, columns.columns),
    )


@dataclass(frozen=True, eq=False)
class Strata:
    """Groups partitioned by the values of the `within` keys."""

    # One row for each stratum, including those with too few usable groups.
    keys: pl.DataFrame
    is_usable: np.ndarray
    # The indexes of the groups in the usable strata, with one segment for each stratum.
    indexes: np.ndarray
    segments: Segments

    def expand(self, values: np.ndarray, fill: float = np.nan) -> np.ndarray:
        """A value for every stratum, from one for each usable stratum."""
        expanded = np.full(len(self.is_usable), fill)
        expanded[self.is_usable] = values
        return expanded


def partition_groups(
    keys: pl.DataFrame, within: list[str], is_usable: np.ndarray, min_groups: int
) -> Strata:
    """The strata with at least `min_groups` usable groups. `keys` may have no column."""
    indexes, counts, labels = np.flatnonzero(is_usable), np.array([is_usable.sum()]), pl.DataFrame()
    if within:
        ordered = sort_by_keys(keys.select(within).with_row_index(), within)
        if "category" in within:  # It is null in a group that has only the reference.
            ordered = ordered.drop_nulls("category")
        strata = Segments(find_segment_starts(ordered, within), ordered.height)
        indexes, labels = ordered["index"].to_numpy(), ordered.drop("index")[strata.starts]
        counts = strata.sum(is_usable[indexes].astype(np.intp))
        indexes = indexes[is_usable[indexes]]
    is_large = counts >= min_groups
    indexes, sizes = indexes[np.repeat(is_large, counts)], counts[is_large]
    return Strata(labels, is_large, indexes, Segments(np.cumsum(sizes) - sizes, len(indexes)))
