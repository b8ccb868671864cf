"""The regression table of `summary()`, and the shorter preview of `repr`."""

import numpy as np
import polars as pl

from slopewise.analysis.terms import tidy
from slopewise.display import descriptions
from slopewise.display.labels import format_values
from slopewise.display.result_frames import (
    KeyedFrame,
    get_differences,
    get_group_key_names,
    get_keys,
    split_result,
)
from slopewise.display.text_tables import (
    Summary,
    TextTable,
    build_key_value_table,
    build_text_table,
)
from slopewise.estimation.design import Design
from slopewise.estimation.differences import Differences
from slopewise.estimation.estimates import Estimates
from slopewise.model.numerals import format_count, format_number, format_percent, format_proportion

_MAX_ROWS = 12
_RESIDUAL_STATISTICS = {
    "Omnibus": "omnibus",
    "Prob (Omnibus)": "omnibus_p",
    "Skew": "skew",
    "Kurtosis": "kurtosis",
    "Breusch-Pagan": "breusch_pagan",
    "Durbin-Watson": "durbin_watson",
    "Jarque-Bera": "jarque_bera",
    "Prob (Jarque-Bera)": "jarque_bera_p",
    "Condition number": "condition_number",
    "Prob (Breusch-Pagan)": "breusch_pagan_p",
}


def _get_inference_headers(design: Design, *, prefix: str = "") -> dict[str, str]:
    """The columns that follow an estimate."""
    level = format_percent(design.model.level)
    headers = dict(se="std err", p="p", low=f"{level} low", high=f"{level} high")
    return {prefix + name: header for name, header in headers.items()}


def build_group_table(
    fit: Estimates, *, intercept_se: bool = False, n_dropped: bool = False
) -> TextTable:
    """A row of the main statistics for each group."""
    headers = {name: name for name in ["n"] + ["n_dropped"] * n_dropped}
    for term in fit.terms:
        headers |= {term: term} | ({f"{term}_se": "std err"} if intercept_se else {})
    headers |= _get_inference_headers(fit.design, prefix=f"{fit.terms[-1]}_")
    headers |= dict(r2=descriptions.get_r2_label(fit.design)) if fit.model.has_slope else {}
    return build_text_table(get_keys(fit), fit.result, headers | dict(status="status"))


def collect_coefficients(fit: Estimates, *, intercept: str = "intercept") -> KeyedFrame:
    """The rows of `tidy`, with the slope named after x."""
    keys, statistics = split_result(tidy(fit), len(fit.model.keys))
    x = descriptions.get_variable_name(fit.design, "x", fitted=True)
    terms = pl.col("term").cast(pl.String).replace(dict(intercept=intercept, slope=x))
    return KeyedFrame(keys, statistics.with_columns(terms))


def build_coefficient_table(fit: Estimates) -> TextTable:
    """Every term of one group, or the controls of several."""
    headers = dict(term="", estimate="estimate", se="", t="t") | _get_inference_headers(fit.design)
    coefficients = collect_coefficients(fit)
    if fit.groups.height == 1:
        return build_text_table(pl.DataFrame(), coefficients.statistics, headers)
    is_control = [False] * len(fit.terms) + [True] * len(fit.design.control_names)
    controls = coefficients.select_rows(np.flatnonzero(np.tile(is_control, fit.groups.height)))
    return build_text_table(*controls, headers | dict(term="control"))


def _build_difference_table(design: Design, differences: KeyedFrame) -> TextTable:
    headers = dict(n="n", mean="mean", reference_mean="reference", difference="difference")
    headers |= _get_inference_headers(design)
    return build_text_table(*differences, headers | dict(status="status"))


def _choose_rows(status: pl.Series) -> np.ndarray:
    """The first rows, always including a few whose status is not `ok`."""
    failed = (status != "ok").arg_true().head(_MAX_ROWS // 2).to_numpy()
    others = np.setdiff1d(np.arange(min(len(status), _MAX_ROWS)), failed)
    return np.sort(np.concatenate([failed, others])[:_MAX_ROWS])


def _build_truncation_notes(total: int, noun: str) -> list[str]:
    return [f"{_MAX_ROWS} of {format_count(total)} {noun}; see .table."] * (total > _MAX_ROWS)


def describe_fit_statistics(fit: Estimates) -> dict[str, str]:
    """The statistics of a fit of one group."""
    row, r2 = fit.result.row(0, named=True), descriptions.get_r2_label(fit.design)
    statistics = {
        "Df residuals": format_count(row["df"]),
        "Df model": format_count(get_model_df(fit)),
        "Status": row["status"],
        r2: format_proportion(row["r2"]),
        f"Adjusted {r2}": format_proportion(row["adj_r2"]),
        "Sigma": format_number(row["sigma"]),
    }
    if fit.source is not None:
        row = fit.diagnostics.row(0, named=True)
        statistics |= {
            "F statistic": format_number(row["f"]),
            "Prob (F)": format_proportion(row["f_p"]),
            # Only differences between models matter, and those to one decimal.
            "Log-likelihood": format_number(row["log_likelihood"], error=1.0),
            "AIC": format_number(row["aic"], error=1.0),
            "BIC": format_number(row["bic"], error=1.0),
        }
    return statistics


def get_model_df(fit: Estimates) -> int:
    """The number of regressors of a fit of one group, without the omitted controls."""
    controls = fit.evaluate(lambda inference: {"rank": inference.solution.control_rank})["rank"][0]
    return int(fit.model.has_slope) + int(controls)


def describe_residuals(fit: Estimates) -> dict[str, str]:
    row = fit.diagnostics.row(0, named=True)
    return {
        label: (format_proportion if name.endswith("_p") else format_number)(row[name])
        if name in row
        else "needs order_by"
        for label, name in _RESIDUAL_STATISTICS.items()
    }


def summarize_fit(fit: Estimates) -> Summary:
    details = descriptions.describe_method(fit) | descriptions.describe_row_counts(fit.result)
    if fit.groups.height == 1:
        keys = {f"Group: {key.name}": format_values(key)[0] for key in get_keys(fit)}
        details = keys | details | describe_fit_statistics(fit)
        tables = [build_coefficient_table(fit)]
        tables += [] if fit.source is None else [build_key_value_table(describe_residuals(fit))]
    else:
        shown = fit.select_groups(_choose_rows(fit.result["status"]))
        tables = [build_group_table(shown, intercept_se=True)]
        tables += [build_coefficient_table(shown)] if fit.model.controls else []
    notes = [
        *_build_truncation_notes(fit.groups.height, "groups"),
        *descriptions.build_filter_notes(fit.design),
        *descriptions.build_time_notes(fit.design),
        *descriptions.build_fit_warnings(fit),
    ]
    title = f"Regression of {descriptions.describe_fit(fit)}"
    return Summary(title, [build_key_value_table(details), *tables], notes)


def preview_fit(fit: Estimates) -> Summary:
    """The first estimates with their intervals. It reads no rows, and computes no other group."""
    total, vcov = fit.groups.height, descriptions.describe_vcov(fit)
    title = f"Fit of {descriptions.describe_fit(fit)}; standard errors: {vcov}"
    notes = _build_truncation_notes(total, "groups") + descriptions.build_time_notes(fit.design)
    if fit.model.keys:
        shown = fit.select_groups(np.arange(min(total, _MAX_ROWS)))
        return Summary(title, [build_group_table(shown)], notes)
    notes += descriptions.build_status_warnings(fit.design, fit.result["status"], noun="group")
    title += f"; n = {format_count(fit.result['n'][0])}"
    return Summary(title, [build_coefficient_table(fit)], notes)


def summarize_contrast(contrast: Differences) -> Summary:
    design, differences = contrast.design, get_differences(contrast)
    status = differences.statistics["status"]
    anova = split_result(contrast.anova, len(get_group_key_names(design)))
    headers = dict(f="F of no difference", df_between="df between", df="df", p="p", status="status")
    counts = descriptions.describe_row_counts(contrast.cells)
    tables = [
        build_key_value_table(descriptions.describe_method(contrast) | counts),
        _build_difference_table(design, differences.select_rows(_choose_rows(status))),
        build_text_table(*anova.select_rows(_choose_rows(anova.statistics["status"])), headers),
    ]
    notes = [
        *_build_truncation_notes(len(status), "differences"),
        *descriptions.build_filter_notes(design),
        *descriptions.build_adjustment_notes(design),
        *descriptions.build_time_notes(design),
        *descriptions.build_status_warnings(design, status, noun="difference"),
    ]
    return Summary(f"Contrast of {descriptions.describe_contrast(contrast)}", tables, notes)


def preview_contrast(contrast: Differences) -> Summary:
    design, total = contrast.design, contrast.table.height
    shown = get_differences(contrast).select_rows(np.arange(min(total, _MAX_ROWS)))
    return Summary(
        f"Contrast of {descriptions.describe_contrast(contrast)}; "
        f"standard errors: {descriptions.describe_vcov(contrast)}",
        [_build_difference_table(design, shown)],
        _build_truncation_notes(total, "differences")
        + descriptions.build_adjustment_notes(design)
        + descriptions.build_time_notes(design),
    )
