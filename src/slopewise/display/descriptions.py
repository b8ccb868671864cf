"""A model in words, and the notes and warnings that accompany its estimates."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from slopewise.analysis.reversal import compute_common_slopes
from slopewise.display.labels import join_keys
from slopewise.display.result_frames import get_group_key_names
from slopewise.engines.sqltext import quote_identifier
from slopewise.errors import Message, Option, format_message
from slopewise.estimation.design import Design
from slopewise.estimation.differences import Differences
from slopewise.estimation.estimates import Estimates
from slopewise.model.expression_names import name_expression
from slopewise.model.numerals import format_count, format_number, format_percent, format_quantity
from slopewise.model.options import Column
from slopewise.model.result_schema import STATUSES

# Each message, with the indexes of the groups that it applies to.
type Warnings = dict[str, np.ndarray]
NO_GROUPS = np.array([], np.intp)


def join_names(names: Sequence[str]) -> str:
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def get_column_names(design: Design, keys: Sequence[str]) -> list[str]:
    return [design.column_infos[key].name for key in keys]


def get_variable_name(design: Design, role: str, *, fitted: bool = False) -> str:
    """The name of "y", "x" or "w" in all text and charts. If `fitted`, it shows any `log`."""
    if role not in design.model.numbers:
        return "a constant"
    name = name_expression(design.model.numbers[role], design.column_infos[f"raw_{role}"].name)
    return f"log({name})" if fitted and design.model.log in (role, "both") else name


def get_fixed_effect_names(design: Design) -> list[str]:
    return get_column_names(design, design.model.absorb_keys)


def describe_partialled(design: Design) -> str:
    """The controls and the fixed effects."""
    effects = [f"{name} fixed effects" for name in get_fixed_effect_names(design)]
    if design.spec.has_shared_effects:
        effects.append(f"shared effects of {get_column_names(design, ['shared'])[0]}")
    return join_names([*design.control_names, *effects])


def describe_adjustment(design: Design) -> str:
    return f", controlling for {describe_partialled(design)}" if design.model.partialled else ""


def format_reference(contrast: Differences) -> str:
    return join_keys(contrast.reference_value.to_frame())[0]


def describe_fit(fit: Estimates) -> str:
    design = fit.design
    text = " on ".join(get_variable_name(design, role, fitted=True) for role in "yx")
    text += ("" if fit.model.intercept else " through the origin") + describe_adjustment(design)
    if fit.model.keys:
        text += (
            f", by {', '.join(design.key_names)} ({format_quantity(fit.groups.height, 'group')})"
        )
    return text


def describe_contrast(contrast: Differences) -> str:
    design, names = contrast.design, get_group_key_names(contrast.design)
    return (
        f"{get_variable_name(design, 'y', fitted=True)} by {design.key_names[-1]}"
        f"{describe_adjustment(design)}, against {format_reference(contrast)}"
        + (f", in each {', '.join(names)}" if names else "")
    )


def describe_vcov(fit: Estimates | Differences) -> str:
    model, name = fit.design.model, fit.design.model.se.upper()
    if model.cluster:
        clusters = "clustered by " + join_names(get_column_names(fit.design, model.cluster_keys))
        return f"{name}, {clusters}" if name.startswith("CR") else clusters
    if model.se == "hac" and isinstance(fit, Estimates):
        name = "Driscoll-Kraay" if (fit.groups["periods"] < fit.groups["n"]).any() else "Newey-West"
        return name if model.lags is None else f"{name}, {format_quantity(model.lags, 'lag')}"
    return name.replace("AR1", "AR(1)") if model.robust else "classical"


def describe_error_bars(fit: Estimates | Differences) -> str:
    level = format_percent(fit.design.model.level)
    return f"Bars are {level} confidence intervals (standard errors: {describe_vcov(fit)})."


def get_r2_label(design: Design) -> str:
    if design.model.has_fixed_effects:
        return "R² (within)"
    return "R²" if design.model.intercept else "R² (uncentred)"


def describe_slope(design: Design) -> str:
    """What a slope measures, such as "change in income per year of date"."""
    model = design.model
    y, x = (get_variable_name(design, role, fitted=model.log != "both") for role in "yx")
    if model.log == "both":
        return f"elasticity of {y} with respect to {x}"
    unit = f" ({model.per}s)" if design.scales["y"].temporal and not model.log_y else ""
    step = model.per if design.scales["x"].temporal and not model.log_x else "unit"
    return f"change in {y}{unit} per {step} of {x}"


def format_expression(expression: Column) -> str:
    """A filter or a computed column as one would type it, with credentials in URLs redacted."""
    text = str(expression)
    if isinstance(expression, pl.Expr):
        # Quoted text is matched too, so that its contents are left unchanged.
        syntax = r'\(col\("([^"]*)"\)\)|col\("([^"]*)"\)|\(dyn \w+: ([^()]*)\)|("[^"]*")|dyn \w+: '
        text = re.sub(syntax, lambda match: "".join(filter(None, match.groups())), text)
        text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(r"""(://[^\s'"?]*\?)[^\s'"]+""", r"\1***", text)


def describe_method(fit: Estimates | Differences) -> dict[str, str]:
    design, is_weighted = fit.design, fit.design.model.weights is not None
    return {
        "Dependent variable": get_variable_name(design, "y", fitted=True),
        "Method": f"WLS, weights {get_variable_name(design, 'w')}" if is_weighted else "OLS",
        "Standard errors": describe_vcov(fit),
    }


def describe_row_counts(table: pl.DataFrame) -> dict[str, str]:
    used, dropped = table.select("n", "n_dropped").sum().row(0)
    return {"Rows used": format_count(used), "Rows dropped": format_count(dropped)}


def build_filter_notes(design: Design) -> list[str]:
    where = design.model.where
    return [] if where is None else [f"Only rows where {format_expression(where)}."]


def build_adjustment_notes(design: Design) -> list[str]:
    """For a contrast, whose adjusted differences are not those of the means beside them."""
    note = f"The differences control for {describe_partialled(design)}; the means do not."
    return [note] if design.model.partialled else []


def build_time_notes(design: Design) -> list[str]:
    note = f"Times are in {design.model.per}s, and dates count from 1970-01-01."
    return [note] if any(scale.temporal for scale in design.scales.values()) else []


def get_status_reasons(design: Design) -> dict[str, str]:
    """The meaning of each status. Without an x, the last two occur only in a contrast."""
    reasons = STATUSES | dict(too_few_rows="there are too few rows to estimate a standard error")
    contrast_reasons = dict(
        constant_x="the group has only the reference category",
        collinear_x="the category is perfectly collinear with the controls and fixed effects",
    )
    return reasons if design.model.has_slope else reasons | contrast_reasons


def format_where_hint(y: str, format_hint: Callable[[Message], str] = format_message) -> str:
    return format_hint(t"pass {Option('where', f'{quote_identifier(y)} > 0')}")


def build_status_warnings(
    design: Design,
    status: pl.Series,
    *,
    noun: str,
    format_filter_hint: Callable[[str], str] = format_where_hint,
) -> Warnings:
    """A warning for each status but `ok`. `format_filter_hint` says how to keep positive y."""
    warnings = {}
    for name in status.filter(status != "ok").unique().sort():
        rows = (status == name).arg_true().to_numpy()
        text = f"{format_quantity(len(rows), noun)} with status {name}: "
        text += f"{get_status_reasons(design)[name]}."
        if name == "nonpositive_y":
            text += (
                f" To leave those rows out, {format_filter_hint(design.y_name)}. "
                "That selects on the outcome, and can bias the slope."
            )
        warnings[text] = rows
    return warnings


def build_fit_warnings(
    fit: Estimates, *, format_filter_hint: Callable[[str], str] = format_where_hint
) -> Warnings:
    """Warnings of statuses other than `ok`, omitted controls and Simpson's reversal."""
    result = fit.result
    warnings = build_status_warnings(
        fit.design, result["status"], noun="group", format_filter_hint=format_filter_hint
    )
    for index, name in enumerate(fit.design.control_names):
        estimate = result["controls"].list.get(index).struct["estimate"]
        if len(rows := (estimate.is_null() & result["slope"].is_not_null()).arg_true()):
            warnings[
                f"The control {name} is left out of {format_quantity(len(rows), 'group')}, "
                "where it is constant or perfectly collinear with the other regressors."
            ] = rows.to_numpy()
    if (slopes := compute_common_slopes(fit)) and slopes.reversal:
        warnings[
            f"Simpson's reversal: the slope is {format_number(slopes.pooled)} with all groups "
            f"pooled, but {format_number(slopes.within)} within them."
        ] = NO_GROUPS
    return warnings
