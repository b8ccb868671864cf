"""`simulate()` and its result."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from slopewise.analysis.simulation import Draws, FunctionOfX, draw_samples
from slopewise.model.options import VcovType

if TYPE_CHECKING:
    from slopewise.display.charts.theme import Chart


def simulate(
    *,
    n: int | None = None,
    reps: int = 10_000,
    intercept: float = 0.0,
    slope: float = 1.0,
    x: Any = None,
    error_mean: FunctionOfX = 0.0,
    error_sd: FunctionOfX = 1.0,
    se: VcovType | Sequence[VcovType] = "classical",
    level: float = 0.95,
    seed: int | None = None,
) -> Simulation:
    """Fit `reps` samples of y = intercept + slope·x + u, with normal errors and the same x.

    Args:
        n: The rows in a sample, at least 3: 100 by default, or the number of values given as x.
        reps: The number of samples.
        intercept: The true intercept.
        slope: The true slope.
        x: The values of x; or, to draw them once, a frozen SciPy distribution or a function of a
            NumPy generator and n. By default they are standard normal.
        error_mean: The mean of u: a number, a value for each row, or a function of the array of x.
        error_sd: The standard deviation of u, in the same forms.
        se: "classical" or "hc0" to "hc3", or several of them to compare on the same samples.
        level: The nominal confidence level.
        seed: With one version of NumPy, a seed gives the same draws on any number of threads.
    """
    return Simulation(
        draw_samples(
            n=n,
            reps=reps,
            intercept=intercept,
            slope=slope,
            x=x,
            error_mean=error_mean,
            error_sd=error_sd,
            se=se,
            level=level,
            seed=seed,
        )
    )


class Simulation:
    """The fits of many samples from one known model."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws

    @property
    def draws(self) -> pl.DataFrame:
        """Each sample's `rep`, `errors` (the kind of standard error) and result row."""
        return self._draws.draws

    @property
    def table(self) -> pl.DataFrame:
        """A row per term and kind of standard error.

        - `true`, `mean`, `bias`: the true value, the mean estimate, and their difference.
        - `sd`: the standard deviation of the estimates. `theory_sd` is its exact value.
        - `mean_se`: the mean reported standard error, which should be near `sd`.
        - `coverage`: the share of confidence intervals that contain the true value, among the
          samples that have one.
        """
        return self._draws.table

    @property
    def x(self) -> np.ndarray:
        """The values of x, which all samples share."""
        return self._draws.x

    def plot(self, term: str = "slope") -> Chart:
        """A histogram of the estimates of "slope" or "intercept", with the true value."""
        from slopewise.display.charts.simulation import plot_sampling_distribution

        return plot_sampling_distribution(self._draws, term)

    def __repr__(self) -> str:
        return f"Simulation of {self._draws.reps:,} samples of {self._draws.n:,} rows\n{self.table}"
