"""The report's HTML, section by section."""

import json
import os
from collections.abc import Iterator
from functools import cache
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import altair as alt
import numpy as np
import polars as pl
import vl_convert

from slopewise.display import descriptions, summary
from slopewise.display.charts import line, residuals, slopes
from slopewise.display.charts.group_selection import DEFAULT_PANELS, GroupSelection, choose_groups
from slopewise.display.charts.theme import Chart
from slopewise.display.charts.view import build_view
from slopewise.display.descriptions import Warnings
from slopewise.display.interpretation import interpret_fit
from slopewise.display.report import ranking as rankings
from slopewise.display.report import warnings as checks
from slopewise.display.report.ranking import MAX_UNSHRUNK_GROUPS, Ranking
from slopewise.display.result_frames import get_keys
from slopewise.display.text_tables import TextTable, build_key_value_table
from slopewise.errors import Option, SlopewiseError, format_message
from slopewise.estimation.design import get_source_columns
from slopewise.estimation.estimates import Estimates
from slopewise.model.numerals import format_count, format_percent, format_quantity
from slopewise.sources.base import FileSet
from slopewise.sources.file_identity import is_input_file
from slopewise.sources.writing import write_atomically

_MAX_TABLE_ROWS, _MAX_ROWS_PER_WARNING, _MAX_FAILED_ROWS = 10_000, 2_000, 50
# With this policy the browser blocks every request, whatever the data holds.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; "
    "style-src 'unsafe-inline'; img-src data: blob:"
)


def write_report(
    fit: Estimates,
    path: str | os.PathLike[str],
    *,
    title: str | None,
    groups: object = None,
    format_hint: checks.HintFormatter = format_message,
) -> Path:
    target = Path(path).expanduser()
    if isinstance(fit.source, FileSet) and is_input_file(fit.source, target):
        raise SlopewiseError(f"{path} is, or would become, an input of this fit; write elsewhere")
    if not isinstance(title, str | None):
        raise SlopewiseError(t"{Option('title')} must be text, not {type(title).__name__}")
    with write_atomically(target) as file:
        file.write(_render_page(fit, title, groups, format_hint).encode())
    return target


def _render_page(
    fit: Estimates, title: str | None, groups: object, format_hint: checks.HintFormatter
) -> str:
    ranking = rankings.build_ranking(fit)
    featured = _choose_featured_groups(ranking, groups)
    serial = checks.check_serial_correlation(fit, format_hint)
    vcov_warnings = serial.warnings | checks.build_cluster_warnings(fit)
    warnings = vcov_warnings | checks.build_estimate_warnings(fit, format_hint)
    table_rows = _choose_table_rows(ranking, featured, warnings)
    model = f"Regression of {descriptions.describe_fit(fit)}"
    scope = [f"{model}." if title else "", f"Standard errors: {descriptions.describe_vcov(fit)}."]
    caveat = "These estimates may be less certain than they seem; see the warnings."
    sections = [
        _render_paragraph(" ".join(scope + descriptions.build_filter_notes(fit.design)), "note"),
        *_render_findings(ranking),
        _render_paragraph(caveat * bool(vcov_warnings), "lead"),
        *_render_warnings(warnings, table_rows),
        *_render_ranking(ranking),
        *_render_featured_groups(fit, featured),
        *_render_group_table(ranking, table_rows),
        *_render_model(fit, serial.description),
        *_render_diagnostics(fit, featured),
    ]
    scripts = [_bundle_vega()] if any(s.startswith("<figure>") for s in sections) else []
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<title>{escape(title or model)}</title>\n<link rel="icon" href="data:,">',
        f"<style>{_read_asset('page.css')}</style>\n</head>\n<body>\n<main>",
        f"<h1>{escape(title or model)}</h1>",
        *sections,
        "</main>",
        *(
            f"<script>{s}</script>"
            for s in (_read_asset("table.js"), *scripts, _read_asset("charts.js"))
        ),
        "</body>\n</html>\n",
    ]
    return "\n".join(filter(None, lines))


def _choose_featured_groups(ranking: Ranking, groups: object) -> GroupSelection:
    """The groups that get a sentence and a panel."""
    fit, count = ranking.fit, DEFAULT_PANELS // 2
    if groups is None and fit.groups.height > DEFAULT_PANELS <= len(ranking.order):
        note = (
            f"The {count} highest and lowest of {format_count(fit.groups.height)} groups by "
            f"{ranking.criterion}{', shown with their unshrunk estimates' * ranking.is_shrunk}."
        )
        return GroupSelection(ranking.get_extremes(count), note)
    return choose_groups(get_keys(fit), fit.groups["n"].to_numpy(), groups)


def _choose_table_rows(
    ranking: Ranking, featured: GroupSelection, warnings: Warnings
) -> np.ndarray:
    """In rank order: the groups nearest to either end, and those that have warnings."""
    total, ranks = ranking.fit.groups.height, np.arange(len(ranking.order))
    distance = np.full(total, total)
    distance[ranking.order], distance[featured.rows] = np.minimum(ranks, ranks[::-1]), -1
    included = [np.argsort(distance, kind="stable")[:_MAX_TABLE_ROWS]]
    included += [rows[:_MAX_ROWS_PER_WARNING] for rows in warnings.values()]
    rows = np.concatenate([ranking.order, np.setdiff1d(np.arange(total), ranking.order)])
    return rows[np.isin(rows, np.concatenate(included))] if total > 1 else rows[:0]


def _render_paragraph(text: str, css_class: str = "") -> str:
    return f'<p class="{css_class}">{escape(text.strip(), quote=False)}</p>' if text else ""


def _render_table(table: TextTable, *, key_count: int = 0, sortable: bool = False) -> str:
    """A table that scrolls, with its first `key_count` columns pinned."""
    return f'<div class="scroll" data-keys="{key_count}">{table.to_html(sortable=sortable)}</div>'


def _render_figure(chart: Chart) -> str:
    """The chart with its title as a caption, which wraps on a narrow screen."""
    spec = chart.to_dict(validate=False)
    heading = spec.pop("title")
    title, notes = (escape(" ".join(heading[part])) for part in ("text", "subtitle"))
    source = json.dumps(spec, separators=(",", ":")).replace("<", "\\u003c")
    return (
        f"<figure><figcaption><b>{title}</b>{notes}</figcaption><div></div>"
        f'<script type="application/json">{source}</script></figure>'
    )


def _render_findings(ranking: Ranking) -> Iterator[str]:
    fit = ranking.fit
    if not fit.groups.height:
        yield _render_paragraph("The data has no rows.", "lead")
    elif fit.groups.height == 1:
        yield _render_paragraph(interpret_fit(fit)[0], "lead")
        yield _render_table(summary.build_coefficient_table(fit), key_count=1)
    else:
        yield _render_paragraph(rankings.describe_extremes(ranking), "lead")
        if fit.model.has_slope and len(ranking.order) > 1:
            if not fit.model.wide_role:
                yield _render_paragraph(rankings.describe_comparison(fit), "lead")
                yield _render_paragraph(rankings.describe_average(fit), "lead")
            elif (
                len(fit.model.keys) > 1
                and len(fit.design.column_labels) <= slopes.MAX_GROUPS_PER_PAGE
            ):
                yield _render_table(rankings.build_average_table(fit), key_count=1)
            yield _render_paragraph(rankings.describe_signs(fit))
        yield _render_paragraph(rankings.explain_ranking(ranking), "note")


def _render_warnings(warnings: Warnings, table_rows: np.ndarray) -> Iterator[str]:
    yield "<h2>Warnings</h2>" if warnings else ""
    for text, rows in warnings.items():
        indexes = np.flatnonzero(np.isin(table_rows, rows)).tolist()
        label = format_quantity(len(indexes), "group") + " of these" * (len(indexes) < len(rows))
        link = f' <a href="#groups" data-rows="{indexes}">Show {label}</a>' if indexes else ""
        yield f'<p class="warning"><span>{escape(text, quote=False)}</span>{link}</p>'


def _render_ranking(ranking: Ranking) -> Iterator[str]:
    fit, order, count = ranking.fit, ranking.order, MAX_UNSHRUNK_GROUPS // 2
    if not len(order) or (fit.groups.height == 1 and fit.source is not None):
        return
    yield "<h2>Ranking</h2>" if fit.groups.height > 1 else ""
    if len(order) > MAX_UNSHRUNK_GROUPS:
        for name, rows in (("Highest", order[:count]), ("Lowest", order[::-1][:count])):
            table = _render_table(ranking.build_short_table(rows), key_count=len(fit.model.keys))
            yield f'<div class="extremes"><h3>{name} by {ranking.criterion}</h3>{table}</div>'
    if fit.model.wide_role:
        yield _render_figure(slopes.plot_volcano(fit, adjust="bh", term=fit.terms[-1]))
        return
    kind = "intervals" if fit.groups.height <= slopes.MAX_DOTS else "histogram"
    yield _render_figure(
        slopes.plot_slopes(
            fit,
            kind=kind,
            shrink=ranking.is_shrunk,
            term=fit.terms[-1],
            max_labelled=slopes.MAX_GROUPS_PER_PAGE,
        )
    )


def _render_featured_groups(fit: Estimates, featured: GroupSelection) -> Iterator[str]:
    if fit.groups.height > 1:
        sentences = interpret_fit(fit.select_groups(featured.rows))
        yield "<h2>Group by group</h2>" + _render_paragraph(featured.note, "note")
        yield f"<ul>{''.join(f'<li>{escape(sentence)}</li>' for sentence in sentences)}</ul>"
    if fit.source is None:
        yield _render_paragraph("This fit holds only moments, so its rows are not drawn.", "note")
    elif fit.model.has_slope and _has_rows_to_draw(fit, featured, residuals=False):
        yield _render_figure(line.plot_line(fit, groups=featured))


def _has_rows_to_draw(fit: Estimates, featured: GroupSelection, *, residuals: bool) -> bool:
    has_rows = fit.source is not None and fit.groups.height > 0
    return has_rows and bool(build_view(fit, featured).count_rows(residuals=residuals).any())


def _render_group_table(ranking: Ranking, rows: np.ndarray) -> Iterator[str]:
    total, heading = ranking.fit.groups.height, f"All {format_count(len(rows))} groups"
    if len(rows) < total:
        heading = f"The {_MAX_TABLE_ROWS:,} highest and lowest of {format_count(total)} groups"
        heading += f", and {format_count(len(rows) - _MAX_TABLE_ROWS)} with warnings" * (
            len(rows) > _MAX_TABLE_ROWS
        )
    if len(rows):
        table, key_count = ranking.build_full_table(rows), len(ranking.fit.model.keys)
        yield (
            f'<section id="groups"><h2>{heading}</h2>'
            '<input type="search" placeholder="Search" aria-label="Search the groups">'
            f"<output></output>{_render_table(table, key_count=key_count, sortable=True)}"
            '<button id="more" hidden>Show all</button></section>'
        )


def _render_model(fit: Estimates, serial_correlation: str) -> Iterator[str]:
    design, model = fit.design, fit.model
    computed = [user for user in get_source_columns(model).values() if not isinstance(user, str)]
    # Stored moments do not record the filter that selected their rows.
    no_filter = "none" if fit.source is not None else "none recorded"
    details = descriptions.describe_method(fit) | {
        "Regressor": descriptions.get_variable_name(design, "x", fitted=True),
        "Controls": ", ".join(design.control_names),
        "Groups": ", ".join(design.key_names),
        "Fixed effects": ", ".join(descriptions.get_fixed_effect_names(design)),
        "Intercept": "" if model.intercept else "none: the line goes through the origin",
        "Ordered by": "" if model.order_by is None else design.column_infos["time"].name,
        "Computed columns": "; ".join(map(descriptions.format_expression, computed)),
        "Confidence level": format_percent(model.level),
        "Serial correlation": serial_correlation,
        "Filter": no_filter if model.where is None else descriptions.format_expression(model.where),
        **descriptions.describe_row_counts(fit.result),
    }
    table = build_key_value_table({k: v for k, v in details.items() if v}, column_count=1)
    notes = _render_paragraph(" ".join(descriptions.build_time_notes(design)), "note")
    yield f'<section id="model"><h2>The model</h2>{_render_table(table)}{notes}</section>'


def _render_diagnostics(fit: Estimates, featured: GroupSelection) -> Iterator[str]:
    parts = list(_render_failed_groups(fit))
    if fit.groups.height == 1:
        details = summary.describe_fit_statistics(fit)
        details |= {} if fit.source is None else summary.describe_residuals(fit)
        parts.append(_render_table(build_key_value_table(details, column_count=1)))
    if _has_rows_to_draw(fit, featured, residuals=True):
        plots = [residuals.plot_residuals, residuals.plot_actual_vs_fitted] * fit.model.has_slope
        for plot in (*plots, residuals.plot_histogram, residuals.plot_qq):
            parts.append(_render_figure(plot(fit, groups=featured)))
    if parts:
        yield from ("<details><summary><h2>Diagnostics</h2></summary>", *parts, "</details>")


def _render_failed_groups(fit: Estimates) -> Iterator[str]:
    failed = fit.result.select("status").with_row_index("row").filter(pl.col("status") != "ok")
    if failed.height and fit.groups.height > 1:
        # Statuses take turns, so that a common one cannot hide a rare one.
        turn = pl.int_range(pl.len()).over("status")
        rows = failed.sort(turn, "row").head(_MAX_FAILED_ROWS)["row"].sort().to_numpy()
        note = f"{len(rows)} of the {format_count(failed.height)} groups whose status is not ok:"
        table = summary.build_group_table(fit.select_groups(rows), n_dropped=True)
        yield "<h3>Groups with problems</h3>" + _render_paragraph(
            note * (len(rows) < failed.height)
        )
        yield _render_table(table, key_count=len(fit.model.keys))


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


@cache
def _bundle_vega() -> str:
    """Vega, Vega-Lite and Vega-Embed as one script, from the copy inside vl-convert."""
    version = ".".join(alt.SCHEMA_VERSION.split(".")[:2])
    bundle: Any = vl_convert.javascript_bundle  # its stub wrongly requires a snippet
    return bundle(vl_version=version).replace("</script", "<\\/script")
