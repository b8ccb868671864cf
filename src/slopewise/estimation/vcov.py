"""The interface of a kind of standard error, and the classical and HC kinds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from slopewise.engines import Aggregate, ColumnBinder, Rows, Table
from slopewise.estimation.design import Design
from slopewise.estimation.fixed_effects import get_singleton_count
from slopewise.estimation.matrix_products import aggregate_outer_products
from slopewise.estimation.residuals import (
    get_check_sums,
    join_checked,
    read_row_fit,
    with_residuals,
)
from slopewise.formulas.ols import Solution
from slopewise.formulas.ops import Lookup
from slopewise.formulas.vcov import Vcov, compute_classical_vcov
from slopewise.formulas.vcov_hc import HcSums, HcType, compute_hc_vcov, compute_hc_weight
from slopewise.numeric.arrays import Array, ops


@dataclass(frozen=True)
class VcovEstimator(ABC):
    """Takes the sums that it needs from the rows, and turns them into a `Vcov`."""

    design: Design

    def accumulate(self, rows: Rows, cells: Table, groups: Table) -> Table:
        """The groups, with the columns that `compute_vcov` reads besides the moments."""
        return groups

    @abstractmethod
    def compute_vcov(self, solution: Solution[Array], get: Lookup[Array]) -> Vcov[Array]: ...


class ClassicalVcov(VcovEstimator):
    def compute_vcov(self, solution: Solution[Array], get: Lookup[Array]) -> Vcov[Array]:
        return compute_classical_vcov(ops, solution)


class HcVcov(VcovEstimator):
    """HC0 to HC3."""

    def accumulate(self, rows: Rows, cells: Table, groups: Table) -> Table:
        design, model = self.design, self.design.model
        binder = ColumnBinder(with_residuals(rows, design, cells, groups))
        row = read_row_fit(rows, design)
        is_singleton = rows.ops.col("singleton") if model.absorb else 0.0
        terms = compute_hc_weight(
            binder, design.spec, HcType.from_name(model.se), row, is_singleton
        )
        leverages = terms.get_maximum_columns(design.spec)
        maxima: dict[str, Aggregate] = {name: ("max", name) for name in leverages}
        rows, sums = binder.rows.with_columns(**leverages), get_check_sums(design) | maxima
        regressors = row.get_reported_regressors(design.spec)
        totals = aggregate_outer_products(
            rows, model.keys, sums, "meat", regressors, terms.meat[0, 0]
        )
        return join_checked(groups, totals, design)

    def compute_vcov(self, solution: Solution[Array], get: Lookup[Array]) -> Vcov[Array]:
        hc, sums = (
            HcType[Array].from_name(self.design.model.se),
            HcSums.from_columns(get, solution.spec),
        )
        return compute_hc_vcov(ops, solution, hc, sums, get_singleton_count(self.design, get))
