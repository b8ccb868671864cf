"""From a model and a source to `Estimates`, the plain data behind a fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from slopewise.engines import Rows, Table
from slopewise.engines.polars import PolarsRows
from slopewise.errors import SlopewiseError
from slopewise.estimation import diagnostics
from slopewise.estimation.accumulation import accumulate_moments
from slopewise.estimation.demeaned_rows import fit_loaded_rows, load_rows
from slopewise.estimation.design import Design, get_required_columns, prepare_rows, read
from slopewise.estimation.fixed_effects import absorb_fixed_effects, demean_cells
from slopewise.estimation.inference import build_result_table, get_vcov_estimator, infer_groups
from slopewise.estimation.matrix_products import MIN_VARIABLES
from slopewise.estimation.shared_effects import (
    check_absorbed_levels,
    find_shared_levels,
    fit_shared_effects,
    subtract_shared_effects,
)
from slopewise.estimation.vcov_cluster import ClusterVcov
from slopewise.estimation.wide import expand_columns
from slopewise.formulas.inference import Inference
from slopewise.model.options import Column, Model, is_same_column
from slopewise.numeric.arrays import Array, evaluate, to_frame
from slopewise.numeric.merging import merge_moments
from slopewise.numeric.segments import sort_by_keys
from slopewise.sources.base import Source


def estimate(source: Source, model: Model) -> Estimates:
    def fit_rows(rows: Rows, design: Design) -> Estimates:
        if design.spec.has_shared_effects:
            return _estimate_with_shared_effects(rows, design, source)
        frame = load_rows(rows, design, in_memory=source.in_memory)
        if frame is None or (groups := fit_loaded_rows(frame, design)) is None:
            estimates = _build_estimates(design, *fit_tables(rows, design), source)
        else:
            sorted_groups = sort_by_keys(groups.frame, design.model.keys)
            estimates = Estimates(design, sorted_groups, partial(_sum_cells, frame, design), source)
        check_absorbed_levels(design, lambda: estimates.cells, estimates.groups)
        return estimates

    return read(source, expand_columns(source, model), fit_rows, allow_text_controls=True)


def _estimate_with_shared_effects(rows: Rows, design: Design, source: Source) -> Estimates:
    model, levels = design.model, find_shared_levels(rows, design)
    # With clusters, the separate fits tell which coefficients rest on one cluster.
    separate_model = replace(
        model, shared_effects=None, se=model.se if model.cluster else "classical"
    )
    separate = replace(design, model=separate_model)
    groups = sort_by_keys(fit_tables(rows, separate)[1].frame, model.keys)
    if not design.is_immutable:
        diagnostics.confirm_rows(rows, separate, groups, groups)
    groups, effects = fit_shared_effects(rows, design, groups, levels)
    return Estimates(design, groups, None, source, effects)


def estimate_from_moments(
    design: Design, moments: pl.DataFrame, source: Source | None
) -> Estimates:
    """The fit of moments by `moment_keys`, with classical or clustered standard errors."""
    estimates = _build_estimates(design, *_fit_moments(design, moments), source)
    return replace(estimates, moments=moments)


def _build_estimates(
    design: Design, cells: Table, groups: Table, source: Source | None
) -> Estimates:
    model = design.model
    sorted_groups = sort_by_keys(groups.frame, model.keys)
    return Estimates(design, sorted_groups, cells.frame.clone if model.absorb else None, source)


def _sum_cells(frame: pl.DataFrame, design: Design) -> pl.DataFrame:
    rows, keys = PolarsRows(frame.lazy()), design.model.cell_keys
    return demean_cells(design, accumulate_moments(rows, design, keys, will_merge=True).frame)


def fit_tables(rows: Rows, design: Design) -> tuple[Table, Table]:
    """The moments of the cells, and those of the groups with the sums for their vcov."""
    model = design.model
    # For a serial correlation, Polars would sort all rows in memory.
    if len(model.variables) >= MIN_VARIABLES and model.se not in ("hac", "ar1"):
        rows = rows.stream_to_polars()
    if len(model.cluster) == 1 and isinstance(rows, PolarsRows) and _are_clusters_cells(model):
        moments = accumulate_moments(rows, design, model.moment_keys, will_merge=True)
        return _fit_moments(design, moments.frame)
    moments = accumulate_moments(rows, design, model.cell_keys, will_merge=bool(model.absorb))
    cells, groups = absorb_fixed_effects(design, moments)
    return cells, get_vcov_estimator(design).accumulate(rows, cells, groups)


def _are_clusters_cells(model: Model) -> bool:
    """Whether one pass by cluster keeps no more rows than two passes would."""
    return not model.absorb or any(is_same_column(model.cluster[0], c) for c in model.absorb)


def _fit_moments(design: Design, moments: pl.DataFrame) -> tuple[Table, Table]:
    model = design.model
    if not model.cluster:
        return absorb_fixed_effects(design, Table(moments))
    if model.absorb and _are_clusters_cells(model):
        cell_moments = moments.drop(model.cluster_keys)
    else:
        cell_moments = merge_moments(moments, model.cell_keys, design.spec.resolutions)
    cells, groups = absorb_fixed_effects(design, Table(cell_moments))
    return cells, ClusterVcov(design).accumulate_from_moments(moments, cells, groups)


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """A regression per group. It holds a few sums for each."""

    design: Design
    # Internal keys in sort order, moments, and the sums behind robust errors.
    groups: pl.DataFrame
    # With fixed effects. Where cells have few rows, it holds those and sums them on demand.
    load_cells: Callable[[], pl.DataFrame] | None
    source: Source | None
    # With `shared_effects`, each level's effect.
    shared_effects: pl.DataFrame | None = None
    # For a fit from stored moments, those by `moment_keys`.
    moments: pl.DataFrame | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds sums alone: a source may be the rows themselves, or hold keys to them."""
        load_cells = self.load_cells and self.cells.clone
        design = self.design.to_picklable()
        sums = dict(groups=self.groups, moments=self.moments if self.model.cluster else None)
        return dict(design=design, load_cells=load_cells, source=None, **sums)

    @property
    def model(self) -> Model:
        return self.design.model

    @cached_property
    def cells(self) -> pl.DataFrame:
        return self.groups if self.load_cells is None else self.load_cells()

    def select_groups(self, indexes: np.ndarray) -> Estimates:
        """The fit of only the groups at these indexes."""
        groups, keys = self.groups[indexes], self.model.keys

        def select_cells() -> pl.DataFrame:
            return self.cells.join(groups, keys, "semi", nulls_equal=True, maintain_order="left")

        load_cells = select_cells if self.load_cells and keys else self.load_cells
        return replace(self, groups=groups, load_cells=load_cells)

    @cached_property
    def table(self) -> pl.DataFrame:
        """The keys and the result row, sorted by key."""
        return self.design.restore_names(self.result)

    @cached_property
    def result(self) -> pl.DataFrame:
        """As `table`, under internal names whatever the keys are called."""
        return build_result_table(self.design, self.groups)

    @property
    def terms(self) -> list[str]:
        reported = dict(intercept=self.design.spec.reports_intercept, slope=self.model.has_slope)
        return [term for term, present in reported.items() if present]

    @cached_property
    def term_indexes(self) -> dict[str, int]:
        """Each term's name as in `tidy()`, with its index in an `Inference`."""
        indexes = dict(intercept=0, slope=self.design.spec.term_count - 1)
        controls = {name: index for index, name in enumerate(self.design.control_names, 1)}
        return {term: indexes[term] for term in self.terms} | controls

    def evaluate(
        self, formula: Callable[[Inference[Array]], Mapping[str, Array | float]]
    ) -> dict[str, Array]:
        """A formula's columns, with a value for each group."""
        return evaluate(
            lambda get: formula(infer_groups(self.design, get)), self.groups, fill_null=0.0
        )

    def per_group(self, columns: dict[str, np.ndarray]) -> pl.DataFrame:
        """A table of the keys and the given columns."""
        keys = [self.groups[key] for key in self.model.keys]
        return self.design.restore_names(to_frame(columns, keys))

    def read[T](
        self, job: Callable[[Rows, Design], T], extra: Mapping[str, Column] | None = None
    ) -> T:
        """Run a job on the prepared rows, which are read again."""
        return read(
            self._get_source(),
            self.model,
            lambda rows, design: job(*subtract_shared_effects(rows, design, self.shared_effects)),
            extra,
            again=True,
        )

    def _get_source(self) -> Source:
        if self.source is None:
            raise SlopewiseError(
                "this needs the rows, and a fit from stored moments or a pickle has none"
            )
        return self.source

    def _run_pass[T](self, job: Callable[..., T], **options: Any) -> T:
        return self.read(partial(job, cells=self.cells, groups=self.groups, **options))

    @cached_property
    def smearing(self) -> pl.DataFrame:
        return self._run_pass(diagnostics.compute_smearing)

    @cached_property
    def diagnostics(self) -> pl.DataFrame:
        ordered = self.model.order_by is not None or self._get_source().in_memory
        return sort_by_keys(self._run_pass(diagnostics.diagnose, ordered=ordered), self.model.keys)

    def augment(self) -> Any:
        """Lazily, the source's rows with their residuals and influence."""
        source = self._get_source()
        if not source.is_immutable:
            self._run_pass(diagnostics.confirm_rows)

        def job(rows: Rows) -> Any:
            prepared, design = prepare_rows(rows, self.model, carry=True)
            prepared, design = subtract_shared_effects(prepared, design, self.shared_effects)
            return diagnostics.augment(prepared, design, self.cells, self.groups, rows.columns)

        return source.read_all_columns(job, get_required_columns(self.model)[0])
