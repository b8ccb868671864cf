"""Residual diagnostics as charts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

from slopewise.display.charts import binning, fitted_lines, theme
from slopewise.display.charts.binning import build_bin_window
from slopewise.display.charts.scatter import read_scatter
from slopewise.display.charts.theme import Axis, Chart, build_bar_layer, build_layer, build_tooltip
from slopewise.display.charts.view import View, build_axis, build_view, check_row_count
from slopewise.display.descriptions import describe_fit
from slopewise.engines import Expression, Rows
from slopewise.errors import SlopewiseError
from slopewise.estimation.estimates import Estimates
from slopewise.model.numerals import format_count
from slopewise.model.options import Column, normalize_choice

_MAX_QUANTILES = 3_000


def _get_residual(view: View, rows: Rows) -> Expression:
    """Under weights, the residual times √w, which should be homoskedastic."""
    ops, weighted = rows.ops, view.fit.model.weights is not None
    return ops.col("residual") * ops.sqrt(ops.col("w")) if weighted else ops.col("residual")


def _build_residual_axis(view: View) -> Axis:
    model = view.fit.model
    template = "residual of {}" if model.weights is None else "residual of {} × √weight"
    return build_axis(view.fit.design, "y", logged=model.log_y, template=template)


def _compute_residual_sd(view: View) -> np.ndarray:
    n = view.fit.groups["n"].to_numpy().clip(1)
    return np.sqrt(view.line_fields["rss"].clip(0) / n)


def _build_fitted_axis(view: View) -> tuple[Axis, dict[str, np.ndarray]]:
    axis, (centre, sd) = view.build_axis("y"), view.get_moments("y")
    if view.fit.model.partialled:
        explained = sd**2 - _compute_residual_sd(view) ** 2
        sd = np.maximum(np.sqrt(explained.clip(0)), sd / 100)
    else:
        x_mean, x_sd = view.get_moments("x")
        centre = fitted_lines.predict_lines(view, np.arange(len(x_mean)), x_mean)["predicted"]
        sd = np.abs(view.line_fields["slope"]) * x_sd
    return replace(axis, title=f"fitted {axis.title}", is_integer=False), build_bin_window(
        "x", centre, sd
    )


def _build_chart(
    fit: Estimates, view: View, title: str, layers: list[Any], parts: Any, notes: list[str]
) -> Chart:
    captions = fitted_lines.build_captions(view, equation=False)
    return theme.build_panels(
        layers, parts, captions, title=f"{title}: {describe_fit(fit)}", notes=notes
    )


def _plot_scatter(
    fit: Estimates, groups: object, color: Column | None, *, against: str, is_actual: bool
) -> Chart:
    """The residuals, or if `is_actual` y itself, against "x" or the "fitted" values."""
    if not fit.model.has_slope:
        raise SlopewiseError("this chart needs an x; with x=None use residual_histogram or qq")
    view = build_view(fit, groups)
    if against == "x":
        x, windows = view.build_axis("x"), build_bin_window("x", *view.get_moments("x"))
    else:
        view = view.without_partialling()
        x, windows = _build_fitted_axis(view)
    y = view.build_axis("y") if is_actual else _build_residual_axis(view)
    centre, sd = view.get_moments("y") if is_actual else (0.0, _compute_residual_sd(view))

    def select_xy(rows: Rows) -> dict[str, Expression]:
        actual = view.get_values(rows, "y")
        return dict(
            x=view.get_values(rows, "x") if against == "x" else actual - rows.ops.col("residual"),
            y=actual if is_actual else _get_residual(view, rows),
        )

    points = read_scatter(
        view,
        (x, y),
        windows | build_bin_window("y", centre, sd),
        select_xy,
        color=color,
        residuals=True,
        weighted=is_actual and fit.model.weights is not None,
    )
    guide = (
        points.x_ranges.unpivot(["low", "high"], index="panel", value_name="x")
        .with_columns(y=pl.col("x") if is_actual else 0.0)
        .select("panel", x.convert_units("x"), y.convert_units("y"))
    )
    rule = build_layer("guide", "line", theme.GUIDE, x=x.encode_x("x"), y=y.encode_y("y"))
    return _build_chart(
        fit,
        view,
        "Actual against fitted" if is_actual else "Residuals",
        [*points.layers[:1], rule, *points.layers[1:]],
        points.parts | dict(guide=guide),
        [*view.notes, *points.notes, "On the line, the two are equal." if is_actual else ""],
    )


def plot_residuals(
    fit: Estimates, *, against: str = "fitted", groups: object = None, color: Column | None = None
) -> Chart:
    against = normalize_choice("against", against, ("fitted", "x"))
    return _plot_scatter(fit, groups, color, against=against, is_actual=False)


def plot_actual_vs_fitted(
    fit: Estimates, *, groups: object = None, color: Column | None = None
) -> Chart:
    return _plot_scatter(fit, groups, color, against="fitted", is_actual=True)


def _reduce_residuals[T](view: View, reduce: Callable[[Rows, pl.DataFrame], T]) -> T:
    windows = binning.build_window_frame(build_bin_window("x", 0.0, _compute_residual_sd(view)))
    return view.read(
        lambda rows, _: reduce(rows.with_columns(x=_get_residual(view, rows)), windows),
        residuals=True,
    )


def plot_histogram(fit: Estimates, *, groups: object = None) -> Chart:
    view = build_view(fit, groups)
    bars, bins = _reduce_residuals(view, binning.compute_histogram)
    sizes = view.count_rows(residuals=True)
    check_row_count(bins["count"].sum(), sizes.sum())
    panel, left, right = (bars[name].to_numpy() for name in ("panel", "x", "x2"))
    bars = bars.select("panel", "x", "x2", y="count")
    # The count that a bar would have if it were centred at each of these points.
    first = np.flatnonzero(np.diff(panel, prepend=-1))
    x_values = np.linspace(left[first], np.maximum.reduceat(right, first), 81)
    half, shown = (right - left)[first] / 2, panel[first]
    sigma = np.where(view.line_fields["sigma"] > 0, view.line_fields["sigma"], np.nan)[shown]
    expected = sizes[shown] * (ndtr((x_values + half) / sigma) - ndtr((x_values - half) / sigma))
    normal = pl.DataFrame(dict(panel=np.tile(shown, 81), x=x_values.ravel(), y=expected.ravel()))
    x, y = _build_residual_axis(view), Axis("rows", zero=True)
    layers = [
        build_bar_layer(x, y, dict(color=theme.SKY)),
        build_layer("normal", "line", theme.GUIDE, x=x.encode_x("x"), y=y.encode_y("y")),
    ]
    curve = "The curve is a normal distribution with the fit's sigma."
    notes = [view.note, curve, binning.describe_outliers(bins, "x")]
    parts = dict(bar=bars, normal=normal.drop_nans())
    return _build_chart(fit, view, "Residual histogram", layers, parts, notes)


def plot_qq(fit: Estimates, *, groups: object = None) -> Chart:
    view = build_view(fit, groups)
    sizes = view.count_rows(residuals=True)
    size = int(sizes.sum())
    runs = _reduce_residuals(
        view, lambda rows, windows: binning.compute_sorted_runs(rows, windows, size)
    )
    check_row_count(runs["count"].sum(), size)
    # The ends of a run are rows whose ranks are known exactly.
    last = pl.col("count").cum_sum().over("panel")
    points = pl.concat(
        [
            runs.select("panel", rank=last - pl.col("count") + 1, y="x_min"),
            runs.select("panel", rank=last, y="x_max"),
        ]
    )
    points = points.unique(["panel", "rank"]).sort("panel", "rank")
    panel, rank = points["panel"].to_numpy(), points["rank"].to_numpy()
    points = points.with_columns(x=ndtri(rank / (sizes[panel] + 1)))
    notes = [view.note, "Normal residuals with the fit's sigma would follow the line."]
    if size > binning.MAX_POINTS:
        quantile = pl.col("x")
        slots = _MAX_QUANTILES // max(len(sizes), 6)
        slot = (quantile / (2 * quantile.max().over("panel")) * slots).floor()
        is_last = quantile == quantile.max().over("panel")
        points = points.filter(pl.struct("panel", slot).is_first_distinct() | is_last)
        notes.append(
            f"{format_count(points.height)} of {format_count(size)} residuals, "
            "each at its exact rank."
        )
    ends = points.filter(pl.col("panel").is_first_distinct() | pl.col("panel").is_last_distinct())
    sigma = view.line_fields["sigma"][ends["panel"].to_numpy()]
    guide = ends.select("panel", "x", y=pl.col("x") * sigma).drop_nans()
    x, y = Axis("normal quantile"), _build_residual_axis(view)
    tooltips = [x.build_tooltip("x"), y.build_tooltip("y"), build_tooltip("rank", "rank", ",")]
    dots = dict(color=theme.BLUE, size=18, opacity=0.7)
    layers = [
        build_layer(
            "point", "circle", dots, x=x.encode_x("x"), y=y.encode_y("y"), tooltip=tooltips
        ),
        build_layer("guide", "line", theme.GUIDE, x=x.encode_x("x"), y=y.encode_y("y")),
    ]
    return _build_chart(fit, view, "Normal Q-Q", layers, dict(point=points, guide=guide), notes)
