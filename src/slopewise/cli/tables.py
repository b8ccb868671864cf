"""Results as short tables for a terminal."""

import re
import shlex

import numpy as np
import polars as pl

from slopewise.display import descriptions
from slopewise.display.result_frames import get_group_key_names, split_result
from slopewise.display.summary import build_group_table
from slopewise.display.text_tables import Summary, TextTable, build_text_table
from slopewise.engines.sqltext import quote_identifier
from slopewise.estimation.differences import Differences
from slopewise.estimation.estimates import Estimates

_MAX_ROWS_SHOWN = 60


def _format_truncated(title: str, text_table: TextTable, row_count: int) -> str:
    more = f"{row_count - _MAX_ROWS_SHOWN:,} more rows; for all, use --out FILE or --format csv."
    return repr(Summary(title, [text_table], [more] if row_count > _MAX_ROWS_SHOWN else []))


def format_table(title: str, table: pl.DataFrame, *, key_count: int) -> str:
    """Any result table, whose first `key_count` columns are the user's own."""
    keys, statistics = split_result(table.head(_MAX_ROWS_SHOWN), key_count)
    headers = dict(zip(statistics.columns, table.columns[key_count:]))
    return _format_truncated(title, build_text_table(keys, statistics, headers), table.height)


def format_fit_title(fit: Estimates) -> str:
    dropped = descriptions.describe_row_counts(fit.result)["Rows dropped"]
    vcov = descriptions.describe_vcov(fit)
    model = descriptions.describe_fit(fit)
    return f"Regression of {model}; standard errors: {vcov}; rows dropped: {dropped}"


def format_fit(fit: Estimates) -> str:
    shown = fit.select_groups(np.arange(min(fit.groups.height, _MAX_ROWS_SHOWN)))
    return _format_truncated(format_fit_title(fit), build_group_table(shown), fit.groups.height)


def format_contrast(contrast: Differences, table: pl.DataFrame) -> str:
    title = f"Contrast of {descriptions.describe_contrast(contrast)}"
    title += f"; standard errors: {descriptions.describe_vcov(contrast)}"
    return format_table(title, table, key_count=len(get_group_key_names(contrast.design)))


def _format_filter_hint(y: str) -> str:
    name = y if re.fullmatch("[a-z][a-z0-9_]*", y) else quote_identifier(y)
    return f"add --where {shlex.quote(f'{name} > 0')}"


def build_fit_notes(fit: Estimates) -> list[str]:
    """The notes of `summary`, with a flag in place of the Python argument."""
    warnings = descriptions.build_fit_warnings(fit, format_filter_hint=_format_filter_hint)
    return [*descriptions.build_time_notes(fit.design), *warnings]


def build_contrast_notes(contrast: Differences, table: pl.DataFrame) -> list[str]:
    status = split_result(table, len(get_group_key_names(contrast.design))).statistics["status"]
    notes = list(
        descriptions.build_status_warnings(
            contrast.design, status, noun="row", format_filter_hint=_format_filter_hint
        )
    )
    return (
        notes + descriptions.build_adjustment_notes(contrast.design)
        if "mean" in table.columns
        else notes
    )
