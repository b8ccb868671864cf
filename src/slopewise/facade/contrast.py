"""`contrast()` and its result."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import polars as pl

from slopewise.analysis import contrasts
from slopewise.analysis.group_estimates import select_differences
from slopewise.estimation.differences import Differences, estimate_contrast
from slopewise.estimation.wide import expand_columns
from slopewise.facade.base import ReprMixin
from slopewise.model.options import (
    Column,
    Columns,
    Log,
    Model,
    Per,
    VcovType,
    as_columns,
    normalize_choice,
)
from slopewise.numeric.hypotheses import Adjustment, Alternative
from slopewise.sources import open_source

if TYPE_CHECKING:
    from slopewise.analysis.comparison import Comparison
    from slopewise.display.charts.theme import Chart
    from slopewise.display.text_tables import Summary


def contrast(
    data: Any,
    y: Column,
    category: Column,
    by: Columns = None,
    *,
    reference: Any = None,
    controls: Columns = None,
    absorb: Columns = None,
    log: Log | None = None,
    se: VcovType = "classical",
    cluster: Columns = None,
    weights: Column | None = None,
    where: Any = None,
    level: float = 0.95,
    per: Per = "day",
    storage_options: Mapping[str, str] | None = None,
    csv: Mapping[str, Any] | None = None,
) -> Contrast:
    """Regress y on the dummies of a category in each group.

    The options that are not listed here are those of `fit`.

    Args:
        category: A Boolean, text, Categorical, Enum or integer column of up to 1,000 values.
        reference: The category that the others are measured from. By default it is the first in
            sort order, the same for all groups.
        log: "y" takes the natural log of the outcome.
        se: "classical", "hc0" to "hc3", or with `cluster` "cr3" or "cr1". Without `controls` or
            `absorb`, "hc2" is Welch's t test.
    """
    model = Model(
        y=y,
        x=None,
        by=(*as_columns(by), category),
        categorical=True,
        controls=controls,
        absorb=absorb,
        log=normalize_choice("log", log, (None, "y")),
        se=normalize_choice("se", se, ("classical", "hc0", "hc1", "hc2", "hc3", "cr1", "cr3")),
        cluster=cluster,
        weights=weights,
        where=where,
        level=level,
        per=per,
    )
    source = open_source(data, storage_options=storage_options, csv=csv, where=where)
    return Contrast(estimate_contrast(source, expand_columns(source, model), reference))


class Contrast(ReprMixin):
    """Differences between the means of categories, in every group."""

    def __init__(self, differences: Differences) -> None:
        self._differences = differences

    @property
    def reference(self) -> Any:
        """The category that the others are measured from."""
        return self._differences.reference

    @property
    def table(self) -> pl.DataFrame:
        """A row per group and category other than the reference, sorted by both.

        After the keys come `category`, `reference`, `difference`, `se`, `t`, `p`, `low`, `high`,
        `df`, `n_dropped` (of the group), `mean`, `reference_mean`, `n`, `reference_n` and `status`.
        """
        return self._differences.table

    @property
    def anova(self) -> pl.DataFrame:
        """Each group's F test of equal means, as `f`, `p`, `df_between`, `df` and `status`."""
        return self._differences.anova

    def test(
        self,
        difference: float = 0.0,
        *,
        alternative: Alternative = "two-sided",
        adjust: Adjustment | None = None,
    ) -> pl.DataFrame:
        """Test that each difference has the given value.

        `alternative` is "two-sided", "greater" or "less". `adjust` of "bonferroni", "holm" or "bh"
        adds `p_adjusted`, over all the rows of `table` that have a p-value.
        """
        return contrasts.compute_difference_tests(
            self._differences, difference, alternative, adjust
        )

    def lift(self) -> pl.DataFrame:
        """Each difference over the reference's mean, as `category`, `lift`, `low` and `high`.

        The interval is Fieller's, null where that mean is not significant, or for a 0/1
        outcome Miettinen and Nurminen's score interval. Under log y the lift is the relative change
        in the geometric mean, exp(difference) − 1. With weights, clusters, controls or fixed
        effects this reads the rows again.
        """
        return contrasts.compute_lifts(self._differences)

    def compare(self, adjust: Adjustment = "holm", *, within: Columns = None) -> Comparison:
        """For each category, test whether the groups' differences are equal. See `Fit.compare`."""
        from slopewise.analysis.comparison import compare_differences

        return compare_differences(self._differences, adjust, within=within)

    def shrink(self, *, within: Columns = None) -> pl.DataFrame:
        """Empirical-Bayes differences, with a prior for each category. See `Fit.shrink`."""
        from slopewise.analysis.shrinkage import shrink_estimates

        return shrink_estimates(select_differences(self._differences), within)

    def pool(
        self, *, order_by: str | None = None, lags: int | None = None, within: Columns = None
    ) -> pl.DataFrame:
        """For each category, the mean of the groups' differences. See `Fit.pool`."""
        from slopewise.analysis.pooling import pool_differences

        groups = select_differences(self._differences)
        return pool_differences(groups, order_by=order_by, lags=lags, within=within)

    def summary(self) -> Summary:
        """The differences with their intervals, and the F test of each group."""
        from slopewise.display.summary import summarize_contrast

        return summarize_contrast(self._differences)

    def interpret(self) -> list[str]:
        """A sentence on each difference, in the order of `table`."""
        from slopewise.display.interpretation import interpret_contrast

        return interpret_contrast(self._differences)

    def plot(self, *, kind: Literal["boxes", "forest"] = "boxes", groups: Any = None) -> Chart:
        """Box plots by category, beside the differences and their confidence intervals.

        At most 20 categories are shown: the reference and the most common. Whiskers run from the
        5th to the 95th percentile.

        Args:
            kind: "forest" ranks the differences of all groups instead, and reads no rows.
            groups: Up to 12 groups to show; by default the 4 largest.
        """
        from slopewise.display.charts.contrast import plot_contrast

        return plot_contrast(self._differences, kind=kind, groups=groups)

    def _build_preview(self) -> Summary:
        from slopewise.display.summary import preview_contrast

        return preview_contrast(self._differences)
