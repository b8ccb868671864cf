"""The rows with the fitted line, its bands, and any overlaid lines."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from slopewise.display.charts import fitted_lines, theme
from slopewise.display.charts.binning import build_bin_window
from slopewise.display.charts.scatter import Scatter, read_scatter
from slopewise.display.charts.theme import Axis, Chart, build_layer, build_text_tooltip
from slopewise.display.charts.view import View, build_view
from slopewise.display.descriptions import (
    build_time_notes,
    describe_fit,
    describe_vcov,
    get_variable_name,
)
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.residuals import join_groups
from slopewise.model.numerals import format_percent
from slopewise.model.options import Column, Model, normalize_choice

_STEPS = 41
_COLORS = [theme.VERMILION, theme.INK, theme.GREEN, theme.PINK, theme.ORANGE, theme.GREY]
_DASHES = [[1, 0], [7, 4], [2, 3], [10, 3, 2, 3], [4, 2], [12, 6]]


def plot_line(
    fit: Estimates,
    *,
    groups: object = None,
    color: Column | None = None,
    band: str | None = "confidence",
    scale: str = "fitted",
    overlay: Any = None,
) -> Chart:
    model, overlay = fit.model, {} if overlay is None else overlay
    band = normalize_choice("band", band, ("confidence", "prediction", None))
    scale = normalize_choice("scale", scale, ("fitted", "original"))
    _check_options(fit, band=band, scale=scale, overlay=overlay)
    view = build_view(fit, groups)
    original = scale == "original"
    # Whether each axis shows the log of its column.
    logged = dict(x=model.log_x and not original, y=model.log_y and not original)
    x, y = axes = view.build_axis("x", original=original), view.build_axis("y", original=original)
    points = _read_points(view, axes, original=original, color=color)

    panel = np.repeat(points.x_ranges["panel"].to_numpy(), _STEPS)
    low, high = points.x_ranges["low"].to_numpy(), points.x_ranges["high"].to_numpy()
    x_grid = np.linspace(low, high, _STEPS).T.ravel()

    def build_line_frame(name: str, predictions: dict[str, np.ndarray]) -> pl.DataFrame:
        frame = pl.DataFrame(dict(panel=panel, x=x_grid) | predictions).rename({"predicted": "y"})
        frame = frame.filter(pl.col("y").is_finite())
        shown = frame.select("panel", x.convert_units("x"), y.convert_units(*frame.columns[2:]))
        return shown.with_columns(name=pl.lit(name))

    own_name = "fit" if "fit" not in overlay else "this fit"
    as_mean = model.log_y and original
    if as_mean:
        fitted_x = _convert_scale(x_grid, is_log=logged["x"], to_log=model.log_x)
        own = build_line_frame(
            own_name, fitted_lines.predict_lines(view, panel, fitted_x, as_mean=True)
        )
    else:
        own = build_line_frame(own_name, _predict_on_axes(view, panel, x_grid, logged))
    true_x, y_origin = x_grid + view.get_origin("x")[panel], view.get_origin("y")[panel]
    others = [
        build_line_frame(
            str(name),
            {"predicted": _predict_overlay(view, other, panel, true_x, logged) - y_origin},
        )
        for name, other in overlay.items()
    ]
    parts = points.parts | dict(line=pl.concat([own.select("panel", "x", "y", "name"), *others]))
    parts["band"] = own.drop("name").filter(pl.col("mean_low").is_finite())
    # Among coloured points, a coloured line would seem to belong to one of their categories.
    colors = _COLORS if color is None else [theme.INK, theme.VERMILION, *_COLORS[2:]]
    layers = [
        *points.layers[:1],
        *_build_line_layers(x, y, [own_name, *map(str, overlay)], band, colors),
        *points.layers[1:],
    ]
    notes = [*view.notes, *points.notes, *_build_notes(fit, band if parts["band"].height else None)]
    if as_mean:
        dotted = dict(color=colors[0], strokeWidth=1.5, strokeDash=[1, 3])
        parts["median"] = own.select("panel", "x", y="predicted_median")
        layers.append(build_layer("median", "line", dotted, x=x.encode_x("x"), y=y.encode_y("y")))
        notes.append("The line is the mean, as from predict. Dotted: the median.")
    if not logged["y"] and any(_has_log_y(other, model) for other in overlay.values()):
        notes.append("Overlaid lines of log y are medians.")
    title = f"Added-variable plot: {describe_fit(fit)}" if model.partialled else describe_fit(fit)
    return theme.build_panels(
        layers, parts, fitted_lines.build_captions(view, equation=True), title=title, notes=notes
    )


def _has_log_y(other: Any, own: Model) -> bool:
    return (other.model if isinstance(other, Estimates) else own).log_y


def _check_options(fit: Estimates, *, band: str | None, scale: str, overlay: Any) -> None:
    model = fit.model
    if not model.has_slope:
        raise SlopewiseError("line needs an x; pass this fit as the overlay of one that has")
    if not isinstance(overlay, Mapping) or len(overlay) >= len(_COLORS):
        raise SlopewiseError(
            f"overlay takes a dict of up to {len(_COLORS) - 1} labels, "
            "each with a fit or an (intercept, slope)"
        )
    if model.has_fixed_effects and band == "prediction":
        raise SlopewiseError(
            t"{Option('band', 'prediction')} has no meaning with absorb, where each level has its "
            t"own intercept; use predict for a given level"
        )
    if model.partialled and scale == "original":
        raise SlopewiseError(
            t"{Option('scale', 'original')} has no meaning with absorb or controls, where the "
            t"chart shows residualized x and y; use predict for given values of them"
        )


def _read_points(
    view: View, axes: tuple[Axis, Axis], *, original: bool, color: Column | None
) -> Scatter:
    design, windows = view.fit.design, dict[str, np.ndarray]()
    unlogged = [role for role in "xy" if original and design.model.log in (role, "both")]
    for role in "xy":
        centre, sd = view.get_moments(role)
        if role in unlogged:
            centre, sd = np.exp(centre), np.exp(centre) * sd
        windows |= build_bin_window(role, centre, sd)
    return read_scatter(
        view,
        axes,
        windows,
        lambda rows: (
            {role: view.get_values(rows, role) for role in "xy"}
            | {role: rows.to_float(f"raw_{role}", design.scales[role]) for role in unlogged}
        ),
        color=color,
        residuals=False,
        weighted=design.model.weights is not None,
    )


def _convert_scale(values: np.ndarray, *, is_log: bool, to_log: bool) -> np.ndarray:
    with np.errstate(all="ignore"):
        return values if is_log == to_log else np.log(values) if to_log else np.exp(values)


def _predict_on_axes(
    view: View, group: np.ndarray, x_grid: np.ndarray, logged: dict[str, bool]
) -> dict[str, np.ndarray]:
    model = view.fit.model
    predictions = fitted_lines.predict_lines(
        view, group, _convert_scale(x_grid, is_log=logged["x"], to_log=model.log_x)
    )
    return {
        name: _convert_scale(v, is_log=model.log_y, to_log=logged["y"])
        for name, v in predictions.items()
    }


def _predict_overlay(
    view: View, other: Any, panel: np.ndarray, x_grid: np.ndarray, logged: dict[str, bool]
) -> np.ndarray:
    model = view.fit.model
    if not isinstance(other, Estimates):
        pair = isinstance(other, tuple | list) and len(other) == 2
        if not pair or not all(isinstance(value, Real) for value in other):
            raise SlopewiseError(f"an overlay is a fit or an (intercept, slope), not {other!r}")
        known = other[0] + other[1] * _convert_scale(x_grid, is_log=logged["x"], to_log=model.log_x)
        return _convert_scale(known, is_log=model.log_y, to_log=logged["y"])
    _check_compatible(model, other.model)
    if other.model.keys and other.design.key_names != view.fit.design.key_names:
        raise SlopewiseError("an overlaid fit needs the same by, or none")
    numbered = other.groups.select(*other.model.keys, row=pl.int_range(pl.len()))
    panel_keys = view.fit.groups.select(*other.model.keys, panel=pl.int_range(pl.len()))
    rows = join_groups(panel_keys, numbered, other.model.keys)["row"]
    if not other.groups.height:
        return np.full(len(x_grid), np.nan)
    matched = View(
        other.select_groups(rows.fill_null(0).to_numpy()), view.captions, "", net=view.net
    )
    predictions = _predict_on_axes(matched, panel, x_grid, logged)["predicted"]
    return np.where(rows.is_null().to_numpy()[panel], np.nan, predictions)


def _check_compatible(model: Model, other: Model) -> None:
    if model.partialled != other.partialled or (model.partialled and model.log != other.log):
        raise SlopewiseError(
            "a fit with absorb or controls is drawn net of them, so it shares a chart only with "
            "another that has some and the same log; give any other line as (0, slope)"
        )
    if other.has_slope and other.per != model.per:
        raise SlopewiseError(f"an overlaid fit needs the same per, which is {model.per!r}")


def _build_line_layers(
    x: Axis, y: Axis, names: list[str], band: str | None, colors: list[str]
) -> list[alt.Chart]:
    """The confidence band, the prediction limits, and then the lines."""
    position, shade = x.encode_x("x"), dict(color=colors[0], opacity=0.25)
    layers = [
        build_layer("band", "area", shade, x=position, y=y.encode_y("mean_low"), y2="mean_high")
    ]
    # The prediction limits are lines, since a second shaded area would obscure the points.
    dashed = dict(color=colors[0], strokeWidth=1, strokeDash=[4, 3])
    for edge in ("obs_low", "obs_high") if band == "prediction" else ():
        layers.append(build_layer("band", "line", dashed, x=position, y=y.encode_y(edge)))
    tooltips = [build_text_tooltip("name", "line"), x.build_tooltip("x"), y.build_tooltip("y")]
    channels: dict[str, Any] = dict(x=position, y=y.encode_y("y"), tooltip=tooltips)
    symbols = dict(legend=dict(symbolType="stroke", symbolSize=500, symbolStrokeWidth=2))
    for channel, values in (("stroke", colors), ("strokeDash", _DASHES)) if len(names) > 1 else ():
        channels[channel] = theme.build_legend("name", None, dict(zip(names, values))) | symbols
    line = build_layer("line", "line", dict(strokeWidth=2, color=colors[0]), **channels)
    return [*layers, line] if band else [line]


def _build_notes(fit: Estimates, band: str | None) -> list[str]:
    level = format_percent(fit.model.level)
    unit = "; predictions are for a weight of 1" if band == "prediction" else ""
    weights = f"Weighted by {get_variable_name(fit.design, 'w')}{unit}."
    return [
        f"Shaded: {level} confidence band (standard errors: {describe_vcov(fit)})." if band else "",
        f"Dashed: {level} prediction band." if band == "prediction" else "",
        "" if fit.model.weights is None else weights,
        *build_time_notes(fit.design),
    ]
