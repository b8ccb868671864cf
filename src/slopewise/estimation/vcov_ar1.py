"""Standard errors under errors that are AR(1) plus white noise."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from slopewise.engines import ColumnBinder, Rows, Table
from slopewise.engines import polars as polars_engine
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.residuals import (
    filter_used,
    get_check_sums,
    join_checked,
    read_row_fit,
    sort_by_time,
    with_residuals,
)
from slopewise.estimation.vcov import VcovEstimator
from slopewise.estimation.vcov_hac import flag_single_period
from slopewise.formulas.linalg import Symmetric
from slopewise.formulas.ols import Solution
from slopewise.formulas.ops import Lookup, divide
from slopewise.formulas.vcov import Vcov, compute_sandwich_vcov, is_leverage_below_one
from slopewise.formulas.vcov_hc import HcType, compute_hc_meat
from slopewise.numeric.ar1 import MIN_DF, GroupedSeries, estimate_ar1
from slopewise.numeric.arrays import Array, ops, to_frame


class Ar1Vcov(VcovEstimator):
    """The least-squares coefficients' covariance, averaged over the plausible error processes.

    Each autocorrelation ρ and share of white noise gives every coefficient its own sandwich
    variance. These are averaged in logs over the restricted likelihood (Harville, 1974, "Bayesian
    inference for variance components using only error contrasts"). The degrees of freedom are 2
    over the variance of the slope's log variance, after Satterthwaite (1946, "An approximate
    distribution of estimates of variance components").
    """

    def accumulate(self, rows: Rows, cells: Table, groups: Table) -> Table:
        design, model = self.design, self.design.model
        used, row = filter_used(rows), read_row_fit(rows, design)
        # Polars sorts here, before the rows widen, and numbers the groups in `run`.
        rows, _ = sort_by_time(used.select(design.row_columns), design)
        binder = ColumnBinder(with_residuals(rows, design, cells, groups))
        leverage = compute_hc_meat(binder, design.spec, HcType.from_name("hc0"), row).slope_leverage
        rows = binder.rows.with_columns(
            cluster_leverage=leverage, partial_leverage=row.partial_leverage
        )
        names = [*model.cell_keys, "time", *self._get_series_names(), *self._get_maximum_names()]
        names += [name for function, name in get_check_sums(design).values() if function == "sum"]
        names += [name for name in ("w", "run") if name in rows.columns]
        estimates = rows.select(names).map_groups(model.keys, self._estimate_groups)
        groups = join_checked(groups, estimates, design, only_used=True)
        if groups.any(lambda frame: frame["tie_count"] > 0):
            raise SlopewiseError(
                t"{Option('se', 'ar1')} needs one row for each time, but a group repeats a value "
                t"of {design.column_infos['time'].name!r}; add the series' key to {Option('by')}, "
                t"or use {Option('se', 'hac')}"
            )
        if len(model.absorb) == 2:
            return flag_single_period(used, rows, design, groups)
        return groups

    def _get_series_names(self) -> list[str]:
        return [*(f"regressor_{i}" for i in range(self.design.spec.term_count)), "residual"]

    def _get_maximum_names(self) -> list[str]:
        return ["cluster_leverage"] + ["partial_leverage"] * (len(self.design.model.absorb) == 2)

    def _estimate_groups(self, frame: pl.DataFrame) -> pl.DataFrame:
        """From the rows of whole groups to one row for each group."""
        model = self.design.model
        if "run" not in frame.columns:
            frame = polars_engine.sort_by_time(frame.lazy(), model.keys, "time")
        is_start = _mark_changes(frame["run"])
        starts = np.flatnonzero(is_start)

        def read_column(name: str) -> Array:
            return frame[name].cast(pl.Float64).fill_null(0.0).to_numpy()

        # A fixed effect whose levels never recur, such as a year's, cuts the series into segments.
        is_segment_start = is_start
        for key in model.absorb_keys:
            changes = is_start | _mark_changes(frame[key])
            has_recurring_level = pl.struct("run", key).is_duplicated().any().over("run")
            recurs = frame.filter(changes).select(has_recurring_level).to_series().to_numpy()
            changes[changes] = ~recurs
            is_segment_start = is_segment_start | changes
        columns = [read_column(name) for name in self._get_series_names()]
        if model.absorb:
            columns[0] = np.zeros(frame.height)
        weights = None if model.weights is None else read_column("w")
        segment_starts = np.flatnonzero(is_segment_start)
        series = GroupedSeries(columns, weights, starts, segment_starts, model.intercept)
        estimate = estimate_ar1(series, len(columns) - 2 if model.has_slope else 0)
        result = dict(
            **estimate.meat.to_columns("meat"),
            log_variance_variance=estimate.log_variance_variance,
            contrast_count=estimate.contrast_count,
            variance_inflation=estimate.variance_inflation,
            tie_count=np.add.reduceat(~(is_start | _mark_changes(frame["time"])), starts),
        )
        for name in self._get_maximum_names():
            result[name] = np.maximum.reduceat(read_column(name), starts)
        for name, (function, column) in get_check_sums(self.design).items():
            values = read_column(column) if function == "sum" else np.ones(frame.height)
            result[name] = np.add.reduceat(values, starts)
        keys = [frame[key].gather(starts) for key in model.keys]
        table = to_frame({name: np.asarray(values) for name, values in result.items()}, keys)
        # Without keys there is one group, even if it has no rows.
        return table if keys or table.height else table.clear(1)

    def compute_vcov(self, solution: Solution[Array], get: Lookup[Array]) -> Vcov[Array]:
        df_residual = np.minimum(solution.df_residual, get("contrast_count"))
        df = np.ceil(2.0 / (get("log_variance_variance") + 2.0 / df_residual) - 1e-9)
        precision = solution.precision
        is_rounding = precision.is_perfect_fit | precision.is_rss_imprecise | precision.y_constant
        vcov = compute_sandwich_vcov(
            ops,
            solution,
            Symmetric[Array].from_columns(get, "meat", solution.spec.term_count),
            small_sample_correction=divide(ops, 1.0, df_residual),
            df=np.where(is_rounding, solution.df_residual, np.clip(df, MIN_DF, df_residual)),
            slope_defined=is_leverage_below_one(ops, solution, get("cluster_leverage")),
        )
        vcov.observation_variance = get("variance_inflation") * solution.rss / df_residual
        return vcov


def _mark_changes(column: pl.Series) -> NDArray[np.bool_]:
    """Whether each value differs from the one before; true for the first."""
    return column.ne_missing(column.shift()).to_numpy()
