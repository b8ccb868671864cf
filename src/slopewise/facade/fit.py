"""`fit()` and its result."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import polars as pl

from slopewise.analysis import predictions, terms
from slopewise.estimation.estimates import estimate
from slopewise.facade.base import ReprMixin
from slopewise.facade.maketables_protocol import MaketablesMixin
from slopewise.model.options import Column, Columns, Log, Model, Per, VcovType
from slopewise.numeric.hypotheses import Adjustment, Alternative
from slopewise.sources import collect_frame, open_source

# Charts and text are imported on first use, so that a plain fit starts quickly.
if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    from slopewise.analysis.comparison import Comparison
    from slopewise.display.text_tables import Summary
    from slopewise.facade.plots import Plots


def fit(
    data: Any,
    y: Column,
    x: Column | None,
    by: Columns = None,
    *,
    controls: Columns = None,
    log: Log | None = None,
    intercept: bool = True,
    se: VcovType = "classical",
    cluster: Columns = None,
    weights: Column | None = None,
    absorb: Columns = None,
    shared_effects: Column | None = None,
    order_by: Column | None = None,
    lags: int | None = None,
    where: Any = None,
    level: float = 0.95,
    per: Per = "day",
    storage_options: Mapping[str, str] | None = None,
    csv: Mapping[str, Any] | None = None,
) -> Fit:
    """Regress y on x in each group, with the engine that holds the data.

    Columns are names, or expressions of that engine. Option values may be in any letter case.

    Args:
        data: A Polars, pandas, Arrow or Spark table, a DuckDB relation, or paths and URLs.
        y: The outcome. A list or a selector fits each column, under the key `outcome`.
        x: The regressor. `None` fits the constant alone, and `each(...)` fits a simple regression
            on each column, under the key `regressor`.
        by: The group keys: none, one or a list.
        controls: Control variables (covariates), up to 50 columns. Text becomes dummies.
        log: Take the natural log of "y", "x" or "both".
        intercept: False fits through the origin. R² is then uncentred, as in R and statsmodels.
        se: The standard errors: "classical", the heteroskedasticity-robust "hc0" to "hc3", or for
            serial correlation "hac" (Newey-West) or "ar1". With `cluster`, "cr3" (the cluster
            jackknife, and the default) or "cr1".
        cluster: One or two columns for cluster-robust standard errors.
        weights: Analytic weights, as in statsmodels' WLS.
        absorb: One or two columns of fixed effects, estimated within each group.
        shared_effects: One column whose fixed effects are common to all groups, such as the week.
        order_by: The order of the rows in time, for "hac", "ar1" and Durbin-Watson: a number,
            date, time or Enum.
        lags: The lags of "hac", up to 1,000. By default T periods have ⌈1.3√T⌉ − 1 lags and a
            fixed-b correction.
        where: A row filter, as an expression or SQL text. It is pushed down to the scan.
        level: The confidence level.
        per: The unit of a date, datetime or duration: "second", "minute", "hour", "day", "week",
            "year" or "decade".
        storage_options: The endpoint, keys and region for `s3://`, `gs://` and `az://`.
        csv: How to read ambiguous CSV files: "delimiter", "decimal", "thousands", "date_format",
            "encoding", "null", "not_null", "escape" and "skip".

    Raises:
        SlopewiseError: An option or the data is invalid. A degenerate group raises nothing, and
            gets a `status`.
    """
    model = Model(
        y=y,
        x=x,
        by=by,
        controls=controls,
        absorb=absorb,
        shared_effects=shared_effects,
        log=log,
        intercept=intercept,
        se=se,
        cluster=cluster,
        weights=weights,
        order_by=order_by,
        lags=lags,
        where=where,
        level=level,
        per=per,
    )
    return Fit(
        estimate(open_source(data, storage_options=storage_options, csv=csv, where=where), model)
    )


class Fit(MaketablesMixin, ReprMixin):
    """A regression per group. It holds a few sums for each, and reads the source on demand."""

    @property
    def table(self) -> pl.DataFrame:
        """The keys and the result row, sorted by key."""
        return self._estimates.table

    def tidy(self) -> pl.DataFrame:
        """A row per group and term: `term`, `estimate`, `se`, `t`, `p`, `low` and `high`."""
        return terms.tidy(self._estimates)

    def vcov(self) -> pl.DataFrame:
        """The covariance matrix of the coefficients: the keys, term_1, term_2 and covariance.

        It has every ordered pair of the terms of `tidy`, under the fit's kind of standard error.
        """
        return terms.tabulate_vcov(self._estimates)

    def linear_combination(self, weights: Mapping[str, float]) -> pl.DataFrame:
        """A weighted sum of coefficients in each group: estimate, se, t, p, low and high.

        Args:
            weights: The weight of each term, named as in `tidy`: `{"slope": 1, "promo": 1}`.
        """
        return terms.compute_linear_combination(self._estimates, weights)

    def test(
        self,
        slope: float | None = None,
        *,
        intercept: float | None = None,
        alternative: Alternative = "two-sided",
        adjust: Adjustment | None = None,
    ) -> pl.DataFrame:
        """Test in each group that the slope, or the intercept, has the given value.

        Args:
            slope: The slope under the null hypothesis; 0 if no value is given.
            intercept: The intercept under the null hypothesis, to test that instead.
            alternative: "two-sided", "greater" or "less".
            adjust: The multiple-testing adjustment: "bonferroni", "holm" or "bh"
                (Benjamini-Hochberg). It counts only the groups that have a p-value.

        Returns:
            The keys, `estimate`, `t` and `p`, and with `adjust` also `p_adjusted`.
        """
        return terms.test(self._estimates, slope, intercept, alternative, adjust)

    def predict(self, new: Any) -> pl.DataFrame:
        """Predict y for new rows, in y's own units.

        Under log y this takes one pass over the fitted rows, for Duan's smearing factor.

        Args:
            new: A table or a dict of columns, with the keys, x and any controls in their own units.

        Returns:
            `new` with `predicted`, the confidence interval of the mean (`mean_low`, `mean_high`)
            and the prediction interval (`obs_low`, `obs_high`). Under log y, `predicted` is the
            mean and `predicted_median` is exp of the fitted log. An unseen key gives nulls.
        """
        return predictions.predict(self._estimates, collect_frame(new))

    def augment(self) -> Any:
        """Every row that passes `where`, with its residual and influence measures.

        Returns:
            A Polars LazyFrame, or for Spark a Spark frame, with `fitted`, `residual`, `leverage`,
            `studentized` (externally, as R's `rstudent`) and `cooks_d`. They are on the fitted
            scale, and null for a dropped row.
        """
        return self._estimates.augment()

    def diagnose(self) -> pl.DataFrame:
        """Regression diagnostics for each group. With weights, residuals are times √weight.

        - `f`, `f_p`: the F test of x and any controls, under the fit's standard errors.
        - `log_likelihood`, `aic`, `bic`: Gaussian, counting the coefficients only.
        - `skew`, `kurtosis`: of the residuals; a normal distribution has 0 and 3.
        - `jarque_bera`, `jarque_bera_p`, `omnibus`, `omnibus_p`: normality tests. The omnibus test
          needs 8 rows.
        - `breusch_pagan`, `breusch_pagan_p`: Koenker's test for heteroskedasticity, which is n·R²
          of the squared residuals on x and any controls.
        - `condition_number`: of the design matrix.
        - `durbin_watson`: in the order of `order_by`, and null if that ties. Without `order_by`,
          only for a frame in memory, in its own order.
        """
        return self._estimates.design.restore_names(self._estimates.diagnostics)

    def summary(self) -> Summary:
        """The regression table, as text or in a notebook as HTML.

        For one group it has every statistic of statsmodels' OLS summary. For many it has a short
        table, the dropped rows and the groups whose status is not `ok`.
        """
        from slopewise.display.summary import summarize_fit

        return summarize_fit(self._estimates)

    def interpret(self) -> list[str]:
        """A sentence on each group's slope, in the order of `table`.

        It is worded for the model's logs or a 0/1 x. Percentages are exact, not 100·slope.
        """
        from slopewise.display.interpretation import interpret_fit

        return interpret_fit(self._estimates)

    def compare(
        self,
        adjust: Adjustment = "holm",
        *,
        within: Columns = None,
        term: str = "slope",
        equal_variance: bool = False,
    ) -> Comparison:
        """Test whether the groups' slopes are equal, and each group against the others.

        Args:
            adjust: The multiple-testing adjustment: "holm", "bonferroni" or "bh".
            within: Keys whose values each get their own test, in `.table`.
            term: The coefficient to compare, named as in `tidy()`.
            equal_variance: True gives the textbook F test of x interacted with the groups. It
                assumes independent rows with one error variance, and includes every group that
                has a slope.
        """
        from slopewise.analysis.comparison import compare

        return compare(
            self._estimates, adjust, within=within, term=term, equal_variance=equal_variance
        )

    def shrink(self, *, within: Columns = None, term: str = "slope") -> pl.DataFrame:
        """Empirical-Bayes slopes and their intervals, for ranking many small groups.

        Args:
            within: Keys whose values each get their own prior.
            term: The coefficient to shrink, named as in `tidy()`.

        Returns:
            The keys, `slope`, `slope_se`, `slope_shrunk`, `slope_shrunk_se`, the interval
            `slope_shrunk_low` to `slope_shrunk_high`, `shrinkage` (0 for none, 1 for complete) and
            `status`. Another term's name takes the place of `slope`.
        """
        from slopewise.analysis.shrinkage import shrink

        return shrink(self._estimates, within=within, term=term)

    def pool(
        self,
        *,
        order_by: str | None = None,
        lags: int | None = None,
        within: Columns = None,
        term: str | None = None,
    ) -> pl.DataFrame:
        """The mean of the groups' estimates of each term, with a standard error from their spread.

        This is the mean-group estimator, and Fama-MacBeth if the groups are periods.

        Args:
            order_by: The key that orders the groups in time, for Newey-West standard errors.
                Groups with the same value are one period.
            lags: The lags of Newey-West; by default ⌊4(T/100)^(2/9)⌋ for T periods.
            within: Keys whose values each get their own rows.
            term: One term, named as in `tidy()`; by default all.

        Returns:
            The columns of `tidy()`; `between_sd`, the standard deviation of the true coefficients
            net of sampling error; `df`, the periods or groups less one; `n_groups`; and `status`,
            which is `ok`, `too_few_rows` or `no_inference`.
        """
        from slopewise.analysis.pooling import pool

        return pool(self._estimates, order_by=order_by, lags=lags, within=within, term=term)

    @property
    def plot(self) -> Plots:
        """The Altair charts of this fit, as a `Plots` object."""
        from slopewise.facade.plots import Plots

        return Plots(self._estimates)

    def report(
        self, path: str | PathLike[str], *, title: str | None = None, groups: Any = None
    ) -> Path:
        """Write one HTML page that opens offline, and return its path.

        The page has these parts:

        - Findings: the highest and the lowest slope, shrunk if there are over 10 groups; the test
          of `compare()`; and the average slope from `pool()`. It says so if one does not apply.
        - Warnings, linked to their groups: a status other than `ok`, serial correlation, Simpson's
          reversal, over 5% of rows dropped, fewer than 10 clusters, and controls that are
          functions of x.
        - The ranking: the 5 highest and lowest, and ranked confidence intervals, or above 2,000
          groups a histogram. A slope with no standard error cannot be shrunk, and is then unranked.
        - A sentence and a panel for each of the 3 highest and lowest groups.
        - A table that sorts and searches. Beyond 10,000 groups it has the 10,000 nearest to either
          end, with `groups` among them, and up to 2,000 for each warning.
        - The model, and diagnostics: up to 50 groups with problems, and the residual charts.

        Args:
            path: The file to write, atomically. It must not be an input of the fit.
            title: The page's heading.
            groups: Up to 24 groups to describe and draw, in place of the highest and the lowest.
        """
        from slopewise.display.report.page import write_report

        return write_report(self._estimates, path, title=title, groups=groups)

    def _build_preview(self) -> Summary:
        from slopewise.display.summary import preview_fit

        return preview_fit(self._estimates)
