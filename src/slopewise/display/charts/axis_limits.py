"""Axis limits for estimates, robust to a few outliers."""

from typing import NamedTuple

import numpy as np
import polars as pl

# An interval wider than this multiple of the median width does not set the limits.
_MAX_MARGIN_RATIO = 10
# With fewer estimates, none is treated as an outlier.
_MIN_ESTIMATES = 8
_FENCE, _MARGIN = 2.0, 0.04


class Limits(NamedTuple):
    low: float
    high: float

    @property
    def span(self) -> float:
        return self.high - self.low

    def contains(self, value: pl.Expr) -> pl.Expr:
        return value.is_between(self.low, self.high)

    def expand(self, fraction: float) -> Limits:
        return Limits(self.low - fraction * self.span, self.high + fraction * self.span)


def compute_limits(estimates: pl.Series, *, margins: pl.Series | None = None) -> Limits:
    """The range of the estimates ± their margins, without values far beyond the middle 80%."""
    values = estimates.to_numpy()
    known = ~np.isnan(values)
    values = values[known]
    half = np.zeros(len(values)) if margins is None else margins.fill_null(0).to_numpy()[known]
    median_margin = float(np.quantile(half[half > 0], 0.5, method="lower")) if half.any() else 0.0
    is_typical = half <= _MAX_MARGIN_RATIO * median_margin
    tail = 0.1 if is_typical.sum() >= _MIN_ESTIMATES else 0.0
    low = np.quantile(values[is_typical], tail, method="higher")
    high = np.quantile(values[is_typical], 1 - tail, method="lower")
    fence = _FENCE * max(high - low, 2 * median_margin) or np.inf
    ends = np.concatenate([values, values - half, values + half]) if median_margin else values
    ends = ends[(ends >= low - fence) & (ends <= high + fence)]
    limits = Limits(float(ends.min()), float(ends.max()))
    if not limits.span:
        size = abs(limits.low) / 10 or 1.0
        return Limits(limits.low - size, limits.high + size)
    return limits.expand(_MARGIN)
