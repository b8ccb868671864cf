"""`Fit.plot`."""

from collections.abc import Mapping
from typing import Literal

from slopewise.display.charts import line, residuals, slopes
from slopewise.display.charts.theme import Chart
from slopewise.facade.base import ResultBase
from slopewise.model.options import Column, Columns
from slopewise.numeric.hypotheses import Adjustment


class Plots(ResultBase):
    """The charts of a fit, as Altair objects.

    A chart with panels shows the 6 largest groups, unless `groups` names up to 24 others: a value,
    a list of values, tuples for several keys, or a Polars frame that has the key columns. All but
    `slopes` and `volcano` read the rows again.
    """

    def line(
        self,
        *,
        groups: object = None,
        color: Column | None = None,
        band: Literal["confidence", "prediction"] | None = "confidence",
        scale: Literal["fitted", "original"] = "fitted",
        overlay: Mapping[str, ResultBase | tuple[float, float]] | None = None,
    ) -> Chart:
        """The rows, the line with its band, and its equation, in a panel per group.

        With `controls` or `absorb` it is the added-variable plot, with those partialled out. Times
        are drawn in UTC, and the equation counts units of `per` from 1970-01-01. Times within a
        fraction of a second are drawn as distances from the group's mean.

        Args:
            groups: The groups to show.
            color: A column or expression. Up to 8 values get a colour each. More numbers get a
                ramp; of more labels (at most 1,000), the 7 most common get a colour.
            band: "confidence" draws the confidence band, "prediction" adds the prediction interval
                for a weight of 1, and None draws neither. With `absorb` the band is for the slope
                alone, and "prediction" is an error.
            scale: "original" draws a log fit in the columns' own units. Under log y that takes one
                more pass, for the mean and bands of `Fit.predict`; the dotted line and overlaid
                lines of log y are medians. It is an error in an added-variable plot.
            overlay: Up to 5 more lines by label: `(intercept, slope)` on this fit's scale, or
                another fit with the same `by` or none. In an added-variable plot, an overlaid fit
                needs `controls` or `absorb` too.
        """
        if isinstance(overlay, Mapping):
            overlay = {label: getattr(o, "_estimates", o) for label, o in overlay.items()}
        return line.plot_line(
            self._estimates, groups=groups, color=color, band=band, scale=scale, overlay=overlay
        )

    def residuals(
        self,
        against: Literal["fitted", "x"] = "fitted",
        *,
        groups: object = None,
        color: Column | None = None,
    ) -> Chart:
        """The residuals against fitted values or x, to show curvature or heteroskedasticity.

        With weights they are times √weight. With `controls` or `absorb`, x is residualized on
        those, and the fitted values are the whole model's.
        """
        return residuals.plot_residuals(
            self._estimates, against=against, groups=groups, color=color
        )

    def actual_vs_fitted(self, *, groups: object = None, color: Column | None = None) -> Chart:
        """y against its fitted value, with the line where they are equal."""
        return residuals.plot_actual_vs_fitted(self._estimates, groups=groups, color=color)

    def residual_histogram(self, *, groups: object = None) -> Chart:
        """The residuals' histogram, under a normal curve."""
        return residuals.plot_histogram(self._estimates, groups=groups)

    def qq(self, *, groups: object = None) -> Chart:
        """The sorted residuals against normal quantiles."""
        return residuals.plot_qq(self._estimates, groups=groups)

    def slopes(
        self,
        *,
        groups: object = None,
        kind: Literal["auto", "intervals", "funnel", "histogram"] = "auto",
        shrink: bool = False,
        within: Columns = None,
        color: Column | None = None,
        term: str = "slope",
    ) -> Chart:
        """Every group's slope in one chart, with the 3 highest and lowest named.

        A few outlying groups do not set the axis. They are arrowheads at its edge, or in a
        histogram are counted in the subtitle.

        Args:
            groups: The groups to show; by default all.
            kind: "intervals" (the default up to 60 groups) ranks the confidence intervals. Up to
                200 are labelled, and beyond 2,000 they are evenly spaced by rank. "funnel" (up to
                2,000) draws slope against standard error for the 2,000 largest groups, with normal
                limits about the median. "histogram" draws the distribution of all slopes.
            shrink: Add the estimates and intervals of `Fit.shrink`, and rank by them.
            within: As for `Fit.shrink`.
            color: A key, or a column that has one value in each group, which takes a pass over
                the rows.
            term: "slope", "intercept" or the name of a control.
        """
        return slopes.plot_slopes(
            self._estimates,
            groups=groups,
            kind=kind,
            shrink=shrink,
            within=within,
            color=color,
            term=term,
        )

    def volcano(self, adjust: Adjustment | None = "bh", *, term: str = "slope") -> Chart:
        """Each estimate against its adjusted p-value, with the 10 most significant labelled.

        Groups with an adjusted p-value below 1 − `level` are coloured. Beyond the 1,000 smallest
        p-values, points that overlap are drawn once.

        Args:
            adjust: The multiple-testing adjustment, as for `Fit.test`, or None.
            term: "slope", "intercept" or the name of a control.
        """
        return slopes.plot_volcano(self._estimates, adjust=adjust, term=term)
