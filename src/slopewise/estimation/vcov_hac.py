"""HAC standard errors: Newey-West, or Driscoll-Kraay where rows tie in time."""

from functools import partial

import numpy as np
import polars as pl

from slopewise.engines import Aggregate, ColumnBinder, Order, Rows, Table, build_sums
from slopewise.estimation.accumulation import accumulate_moments
from slopewise.estimation.design import Design
from slopewise.estimation.fixed_effects import get_singleton_count
from slopewise.estimation.residuals import (
    add_group_sums,
    evaluate_groups,
    filter_used,
    get_check_sums,
    mark_period_starts,
    read_row_fit,
    sort_by_time,
    with_residuals,
)
from slopewise.estimation.vcov import VcovEstimator
from slopewise.estimation.vcov_cluster import flag_single_cluster, sum_clusters
from slopewise.formulas.linalg import Symmetric, read_vector, to_columns
from slopewise.formulas.ols import Solution
from slopewise.formulas.ops import Lookup
from slopewise.formulas.vcov import Vcov
from slopewise.formulas.vcov_cluster import (
    ClusterSums,
    compute_cluster_correction,
    compute_cluster_vcov,
)
from slopewise.formulas.vcov_hc import HcType, compute_hc_meat, get_meat_size
from slopewise.numeric.arrays import Array, ops

# A period that alone identifies the slope has a partial leverage of at least 1 minus its leverage
# on the controls and fixed effects. In a panel of two periods, that is 1/2.
_MIN_DOMINANT_PARTIAL_LEVERAGE = 0.25


class HacVcov(VcovEstimator):
    """Newey and West (1987), on the sums of each period's scores (Driscoll and Kraay, 1998).

    Without `lags`, T periods have the bandwidth S = 1.3√T and fixed-b inference, as Lazarus, Lewis,
    Stock and Watson (2018, "HAR Inference: Recommendations for Practice") recommend. The fixed-b
    distribution is approximated by two moments: the variance is divided by 1 − b, and t has 1.5 / b
    degrees of freedom. Here b is the Bartlett-weighted sum of products of the periods' partial
    leverages. That is about S / T if they are equal, and more if x varies in a few periods only.
    """

    def accumulate(self, rows: Rows, cells: Table, groups: Table) -> Table:
        design, model, col = self.design, self.design.model, rows.ops.col
        used, row = filter_used(rows), read_row_fit(rows, design)
        binder = ColumnBinder(with_residuals(used, design, cells, groups))
        leverage = compute_hc_meat(binder, design.spec, HcType.from_name("hc0"), row).slope_leverage
        terms = to_columns("score", ClusterSums.from_row(design.spec, row).score)
        main_regressor = row.regressors[-1 if model.has_slope else 0]
        terms["partial_leverage"] = row.weight * main_regressor * main_regressor
        rows = binder.rows.with_columns(cluster_leverage=leverage, **terms)
        if model.absorb:
            rows = rows.with_columns(
                time=rows.ops.null_unless(col("singleton") == 0.0, col("time"))
            )
        checked = [c for function, c in get_check_sums(design).values() if function != "rows"]
        rows = rows.select([*model.keys, "time", "cluster_leverage", *terms, *checked])
        rows, order = sort_by_time(rows, design)
        sums: dict[str, Aggregate] = dict(
            cluster_leverage=("max", "cluster_leverage"),
            periods=("count", "period_start"),
            timed_row_count=("count", "time"),
        )
        groups = add_group_sums(
            mark_period_starts(rows, order), design, groups, sums, only_used=True
        )
        if model.absorb:
            rows = rows.filter(~rows.ops.is_null(col("time")))
        has_ties = groups.any(lambda frame: frame["periods"] < frame["timed_row_count"])
        if has_ties:
            periods = rows.aggregate([*model.keys, "time"], build_sums(terms))
            rows, order = sort_by_time(periods, design)
        groups = groups.join(self._sum_kernel_products(rows, order, groups), model.keys)
        if has_ties or len(model.absorb) == 2:
            return flag_single_period(used, binder.rows, design, groups)
        return groups

    def _sum_kernel_products(self, periods: Rows, order: Order, groups: Table) -> Table:
        """Each group's meat, highest partial leverage and, without `lags`, its b − 1.

        Bartlett's weights give the sum of squares of all moving sums over S periods, divided by S.
        For a series with the total c, that is c² plus twice the sum of (running total − c) times
        the moving sum that ends with it, over S. This needs no period beyond the last. The scores
        sum to 0, and the partial leverages to 1.
        """
        model, col, size = self.design.model, periods.ops.col, get_meat_size(self.design.spec)
        series = read_vector(col, "score", size) + [col("partial_leverage")] * (model.lags is None)
        periods = periods.with_columns(
            **to_columns("running", [*map(order.sum_cumulatively, series)])
        )
        bandwidths = groups.apply(partial(evaluate_groups, self.design, self._compute_bandwidth))
        largest = int(bandwidths.find_maximum("bandwidth") or 1)
        if bandwidths.any(lambda frame: frame["bandwidth"] < largest):
            periods, bandwidth = periods.join(bandwidths, model.keys), col("bandwidth")
            shift = partial(order.lag_by, steps=bandwidth, most=largest)
        else:
            shift, bandwidth = partial(order.lag, steps=largest), float(largest)
        running = read_vector(col, "running", len(series))
        differences = [total - periods.ops.coalesce(shift(total), 0.0) for total in running]
        periods = periods.with_columns(**to_columns("moving", differences))
        moving = read_vector(col, "moving", len(series))
        products = Symmetric.build(
            size, lambda i, j: (running[i] * moving[j] + running[j] * moving[i]) / bandwidth
        ).to_columns("meat")
        if model.lags is None:
            products["b_minus_one"] = 2.0 * (running[-1] - 1.0) * moving[-1] / bandwidth
        sums = build_sums(products)
        sums["partial_leverage"] = ("max", "partial_leverage")
        return periods.with_columns(**products).aggregate(model.keys, sums).materialize()

    def _compute_bandwidth(self, get: Lookup[Array]) -> dict[str, Array | float]:
        """S, which is 1 more than the number of lags."""
        default = np.ceil(1.3 * np.sqrt(np.maximum(get("periods"), 1.0)) - 1e-9)
        lags = self.design.model.lags
        return {"bandwidth": default if lags is None else lags + 1.0}

    def compute_vcov(self, solution: Solution[Array], get: Lookup[Array]) -> Vcov[Array]:
        model, size = self.design.model, get_meat_size(solution.spec)
        period_count, meat = get("periods"), Symmetric[Array].from_columns(get, "meat", size)
        factors = [compute_cluster_correction(ops, period_count)] * size
        df = np.minimum(np.maximum(period_count - 1.0, 0.0), solution.df_residual)
        if model.lags is None:
            # The other terms take the b of equal leverages.
            share = np.minimum(self._compute_bandwidth(get)["bandwidth"] / period_count, 1.0)
            factors = [factor / (1.0 - share + share * share / 3.0) for factor in factors]
            b = np.clip(1.0 + get("b_minus_one"), 1e-12, 1.0 - 1e-12)
            factors[-1 if model.has_slope else 0] = period_count / (period_count - 1.0) / (1.0 - b)
            df = np.minimum(df, np.floor(1.5 / b + 1e-6))
        roots = np.sqrt(factors)
        vcov = compute_cluster_vcov(
            ops,
            solution,
            meat.build(size, lambda i, j: meat[i, j] * roots[i] * roots[j]),
            cluster_count=period_count,
            max_leverage=get("cluster_leverage"),
            n_singletons=get_singleton_count(self.design, get),
        )
        vcov.df = df
        # As the lags approach the length of the series, the meat tends to 0 whatever the data.
        vcov.slope_defined &= 2 * (model.lags or 0) <= period_count
        return vcov


def flag_single_period(rows: Rows, fitted: Rows, design: Design, groups: Table) -> Table:
    """Set `cluster_leverage` to 1 where x is collinear once one period is left out.

    A row's own leverage does not show that if rows tie in time, or with two sets of fixed effects.
    `fitted` is `rows` with residuals, and `groups` has the periods' highest `partial_leverage`.
    """
    is_dominated = pl.col("partial_leverage") > _MIN_DOMINANT_PARTIAL_LEVERAGE
    dominated = groups.apply(lambda frame: frame.filter(is_dominated))
    if not design.model.has_slope or not dominated.any(lambda frame: frame["n"] > 0):
        return groups
    if keys := design.model.keys:
        fitted = fitted.join(dominated.apply(lambda frame: frame.select(keys)), keys, inner=True)
    periods = sum_clusters(fitted, design, ["time"], {})
    to_moments = partial(accumulate_moments, design=design, will_merge=True)
    return flag_single_cluster(rows, design, groups, periods, "time", to_moments)
