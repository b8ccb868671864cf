"""`pool`: the mean of the groups' estimates, with a standard error from their spread."""

from numbers import Integral

import numpy as np
import polars as pl

from slopewise.analysis.group_estimates import (
    GroupEstimates,
    Strata,
    partition_groups,
    select_term,
)
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.estimates import Estimates
from slopewise.formulas.segments import Segments
from slopewise.model.options import MAX_LAGS, Columns
from slopewise.numeric.arrays import STATUS_CODES, to_frame
from slopewise.numeric.hypotheses import compute_t_tests
from slopewise.numeric.segments import find_segment_starts
from slopewise.numeric.student import t_crit


def pool(
    fit: Estimates,
    *,
    order_by: str | None = None,
    lags: int | None = None,
    within: Columns = None,
    term: str | None = None,
) -> pl.DataFrame:
    """A row for each value of the `within` keys and each term."""
    tables = []
    for name in fit.term_indexes if term is None else [term]:
        keys, statistics = _compute_means(select_term(fit, name), order_by, lags, within)
        labels = pl.Series("term", [name]).new_from_index(0, statistics.height)
        tables.append(pl.DataFrame([*keys, labels, *statistics]).with_row_index())
    return fit.design.restore_names(
        pl.concat(tables).sort("index", maintain_order=True).drop("index")
    )


def pool_differences(
    groups: GroupEstimates, *, order_by: str | None, lags: int | None, within: Columns
) -> pl.DataFrame:
    """A row for each value of the `within` keys and each category."""
    keys, statistics = _compute_means(groups, order_by, lags, within)
    return groups.design.restore_names(keys.hstack(statistics))


def _compute_means(
    groups: GroupEstimates, order_by: str | None, lags: int | None, within: Columns
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The mean-group estimator, or Fama-MacBeth if the groups are periods, for each stratum."""
    within_keys = groups.resolve_within(within)
    time = _resolve_time(groups, order_by, lags, within_keys)
    is_usable = ~np.isnan(groups.estimate)
    if time is not None:
        is_usable &= time.is_not_null().to_numpy()
    if (count := np.count_nonzero(is_usable)) < 2:
        raise SlopewiseError(
            t"{Option('pool')} needs 2 groups with a {groups.term!r}, and there are {count}"
        )
    strata = partition_groups(groups.keys, within_keys, is_usable, min_groups=1)
    segments, sizes = strata.segments, strata.segments.sizes
    estimates, variances = groups.estimate[strata.indexes], groups.se[strata.indexes] ** 2
    mean = segments.sum(estimates) / sizes
    deviations = estimates - segments.repeat(mean)
    meat, period_count = segments.sum(deviations**2), sizes
    if time is not None:
        meat, period_count = _compute_newey_west_meat(deviations, time, strata, lags)
    with np.errstate(invalid="ignore", divide="ignore"):
        se = np.sqrt(meat * period_count / (period_count - 1)) / sizes
        if groups.common_error is not None:  # which the spread of the estimates cannot show
            se = np.hypot(se, segments.sum(groups.common_error[strata.indexes]) / sizes)
        # A spread within the rounding error of the estimates gives no inference.
        se[~(se > 1e-14 * np.abs(mean))] = np.nan
        has_se = ~np.isnan(variances)
        se_count = segments.sum(has_se.astype(np.intp))
        total = segments.sum(has_se * segments.center(estimates, has_se) ** 2) / (se_count - 1)
        between = total - segments.sum(np.nan_to_num(variances)) / se_count
    mean, se, df = strata.expand(mean), strata.expand(se), strata.expand(period_count - 1, 0)
    margin, tests = (
        se * t_crit(groups.design.model.level, np.maximum(df, 1)),
        compute_t_tests(mean, se, df),
    )
    status = np.where(df > 0, STATUS_CODES["no_inference"], STATUS_CODES["too_few_rows"])
    return strata.keys, to_frame(
        dict(estimate=mean, se=se, t=tests["t"], p=tests["p"], low=mean - margin)
        | dict(high=mean + margin, between_sd=strata.expand(np.sqrt(np.maximum(between, 0))))
        | dict(df=df, n_groups=strata.expand(sizes, 0))
        | dict(status=np.where(np.isnan(se), status, STATUS_CODES["ok"]))
    )


def _resolve_time(
    groups: GroupEstimates, order_by: str | None, lags: int | None, within_keys: list[str]
) -> pl.Series | None:
    """The rank of each group's period."""
    if lags is not None and not (isinstance(lags, Integral) and 0 <= lags <= MAX_LAGS):
        raise SlopewiseError(
            t"{Option('lags', lags)} is not valid; give an integer from 0 to {MAX_LAGS}"
        )
    if order_by is None:
        if lags is not None:
            raise SlopewiseError(t"{Option('lags', lags)} needs {Option('order_by')}")
        return None
    (key,) = groups.resolve_keys("order_by", [order_by])
    if key in within_keys:
        raise SlopewiseError(
            t"{Option('order_by', order_by)} is also in {Option('within')}; remove it from there"
        )
    return groups.keys[key].rank("dense")


def _compute_newey_west_meat(
    deviations: np.ndarray, time: pl.Series, strata: Strata, lags: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The Bartlett-weighted sum of autocovariances, and the period count, for each stratum.

    Groups with the same time are one period. The meat is NaN if `lags` exceeds half the periods.
    """
    stratum = strata.segments.repeat(np.arange(len(strata.segments.sizes)))
    periods = (
        pl.DataFrame(dict(stratum=stratum, time=time.gather(strata.indexes), score=deviations))
        .group_by("stratum", "time")
        .sum()
        .sort("stratum", "time")
    )
    segments = Segments(find_segment_starts(periods, ["stratum"]), periods.height)
    stratum, scores, counts = *(periods[n].to_numpy() for n in ("stratum", "score")), segments.sizes
    default_lags = np.minimum(np.floor(4 * (counts / 100) ** (2 / 9) + 1e-9), counts // 2)
    max_lags = default_lags if lags is None else np.full(len(counts), lags)
    meat = segments.sum(scores**2)
    for lag in range(1, int(max_lags.max()) + 1):
        products = scores[lag:] * scores[:-lag] * (stratum[lag:] == stratum[:-lag])
        kernel = np.maximum(1 - lag / (max_lags + 1), 0)
        meat += 2 * kernel * np.bincount(stratum[lag:], products, len(counts))
    return np.where(2 * max_lags <= counts, meat, np.nan), counts
