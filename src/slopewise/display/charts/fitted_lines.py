"""A fit's line, bands and equation, from the formulas that `predict` runs."""

import numpy as np
import polars as pl

from slopewise.display.charts.view import View
from slopewise.display.descriptions import get_r2_label, get_variable_name
from slopewise.formulas.ops import Lookup
from slopewise.formulas.prediction import Predictor, Smearing, predict
from slopewise.model.numerals import format_count, format_number, format_statistic
from slopewise.numeric.arrays import Array, evaluate, ops

_MAX_NAMES_LENGTH = 22


def predict_lines(
    view: View, group: np.ndarray, x: np.ndarray, *, as_mean: bool = False
) -> dict[str, np.ndarray]:
    """The prediction and its intervals at each x of the given groups, on the fitted scale.

    With `as_mean`, those of a log are in y's own units, with `predicted_median` beside them.
    """
    statistics = view.line_fields | view.compute_smearing() if as_mean else view.line_fields
    columns = {name: values[group] for name, values in statistics.items()}
    zeros = dict(x_center=view.is_centred("x"), coef_0=view.is_centred("y"))
    columns |= {name: np.zeros(len(x)) for name, is_zero in zeros.items() if is_zero}
    columns["dx"] = x - columns["x_center"] if view.fit.model.has_slope else np.zeros(len(x))
    if view.fit.model.has_fixed_effects:
        # Fixed effects have no common intercept, so the band shows only the slope's variance.
        columns |= dict.fromkeys(("vcov_0_0", "vcov_0_1"), np.zeros(len(x)))

    def compute_predictions(get: Lookup[Array]) -> dict[str, Array]:
        smearing = Smearing.from_columns(get) if as_mean else None
        return predict(ops, Predictor.from_columns(get, 2), [1.0, get("dx")], smearing)

    return evaluate(compute_predictions, columns)


def build_captions(view: View, *, equation: bool) -> pl.DataFrame:
    """Each panel's label with its n and R², any status, and on request its equation."""
    rows = view.fit.result.to_dicts()
    name = get_r2_label(view.fit.design)
    details = [
        f"n = {format_count(row['n'])}"
        + ("" if row["r2"] is None else f", {format_statistic(name, row['r2'])}")
        + ("" if row["status"] == "ok" else f", {row['status']}")
        for row in rows
    ]
    texts = dict(first=[_format_equation(view, row) for row in rows]) if equation else {}
    return view.captions.hstack(pl.DataFrame(texts | dict(second=details)))


def _format_equation(view: View, row: dict) -> str:
    if row["slope"] is None:
        return "no line"
    model = view.fit.model
    y, x = (get_variable_name(view.fit.design, role, fitted=True) for role in "yx")
    if len(y + x) > _MAX_NAMES_LENGTH or model.wide_role:
        y, x = "log(y)" if model.log_y else "y", "log(x)" if model.log_x else "x"
    slope = format_number(row["slope"], row["slope_se"])
    if view.net:
        return f"slope = {slope.replace('-', '−')}"
    if row["intercept"] is None:
        return f"{y} = {slope.replace('-', '−')} × {x}"
    terms = f"{format_number(row['intercept'], row['intercept_se'])} + {slope}".replace("+ -", "- ")
    return f"{y} = {terms.replace('-', '−')} × {x}"
