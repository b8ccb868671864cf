"""`slopewise fit`, `contrast` and `rolling`."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import signature
from itertools import takewhile
from typing import Any, NamedTuple

import polars as pl

import slopewise as sw
from slopewise.cli import outputs, tables
from slopewise.cli.arguments import (
    EXIT_SLOPE_CHANGED,
    check_flag_dependencies,
    get_csv_options,
    get_row_filter,
    get_storage_options,
)
from slopewise.cli.error_messages import format_with_flags
from slopewise.cli.log import RunLog
from slopewise.cli.terminal import escape_control_characters, show_progress
from slopewise.display import descriptions
from slopewise.display.result_frames import split_result
from slopewise.errors import SlopewiseError, build_no_rows_error
from slopewise.sources.base import FileSet
from slopewise.sources.paths import open_paths

_ROLLING_COLUMNS_SHOWN = ("n", "intercept", "slope", "slope_se", "slope_p", "r2", "status")


class _Result(NamedTuple):
    table: pl.DataFrame
    format_text: Callable[[], str]
    notes: list[str]
    # The counts of input rows, for the log line.
    row_counts: str
    # The terms in the table's last column, if that is the list of controls.
    controls: Sequence[str] = ()
    exit_status: int = 0


def run_analysis(arguments: Namespace) -> int:
    """Returns the exit status."""
    check_flag_dependencies(arguments)
    if len(arguments.y) == 1:
        arguments.y = arguments.y[0]
    storage_options = get_storage_options(arguments)
    given = {f"--{name}": getattr(arguments, name, None) for name in ("out", "report", "state")}
    output_paths = {flag: path for flag, path in given.items() if path is not None}
    if arguments.out is not None:
        outputs.get_output_format(arguments.out)
    with RunLog() as log, warnings.catch_warnings(record=True) as notices:
        with show_progress("listing"):
            source = open_paths(arguments.sources, storage_options, get_csv_options(arguments))
        outputs.check_output_paths(output_paths, source)
        command = dict(fit=_run_fit, contrast=_run_contrast, rolling=_run_rolling)[
            arguments.command
        ]
        result = command(arguments, source)
        _write_result(result, arguments)
    notes = [*(str(notice.message) for notice in notices), *result.notes]
    if not arguments.quiet:
        file_count = len(source.prune_partitions(get_row_filter(arguments)).file_versions)
        read = log.describe_inputs(arguments.sources, file_count, storage_options)
        wrote = log.describe_outputs(result.table.height, output_paths)
        notes.append(
            f"slopewise: {read}; {result.row_counts}; {wrote}; {log.elapsed_seconds:.1f} s"
        )
    for note in notes:
        print(escape_control_characters(note), file=sys.stderr)
    return result.exit_status


def _write_result(result: _Result, arguments: Namespace) -> None:
    if arguments.out:
        with _translate_write_errors(arguments.out):
            outputs.write_table(result.table, arguments.out, controls=result.controls)
    if arguments.format in ("csv", "json"):
        content = outputs.encode_table(result.table, arguments.format, controls=result.controls)
        _print_text(content.decode(), exact=True)
    elif arguments.format or not arguments.out:
        _print_text(result.format_text() + "\n", exact=False)
    sys.stdout.flush()


def _get_call_options(arguments: Namespace, *functions: Callable[..., object]) -> dict[str, Any]:
    """The given flags that are parameters of any of the functions. `x` has no default."""
    parameters = {name for function in functions for name in signature(function).parameters}
    values = vars(arguments) | dict(where=get_row_filter(arguments))
    return {
        name: value
        for name, value in values.items()
        if name in parameters and (value is not None or name == "x")
    }


def _check_not_empty(row_count: int, arguments: Namespace) -> None:
    """An empty result must not replace the files of an earlier run."""
    if not row_count:
        raise build_no_rows_error(get_row_filter(arguments))


def _count_rows(counts: pl.DataFrame, arguments: Namespace) -> str:
    """The row counts for the log line. Raises if there are no rows."""
    used, dropped = counts.select("n", "n_dropped").sum().row(0)
    _check_not_empty(used + dropped, arguments)
    return f"rows used: {used:,}, dropped: {dropped:,}"


def _run_fit(arguments: Namespace, source: FileSet) -> _Result:
    options, pool_options = _get_call_options(arguments, sw.fit, sw.refresh), {}
    if arguments.pool and arguments.order_by in arguments.by:  # it orders the groups, not the rows
        pool_options = {name: options.pop(name, None) for name in ("order_by", "lags")}
    if arguments.state:
        with _translate_write_errors(arguments.state, "refreshing"):
            fit = sw.refresh(arguments.state, source, allow_empty=False, **options)
    else:
        with show_progress("fitting"):
            fit = sw.fit(source, **options)
    estimates = fit._estimates
    row_counts = _count_rows(estimates.groups, arguments)
    notes = tables.build_fit_notes(estimates)
    with show_progress("fitting"):
        table = _derive_table(fit, arguments, pool_options)
    if table is None:
        controls = estimates.design.control_names
        result = _Result(fit.table, partial(_format_fit, fit), notes, row_counts, controls)
    else:
        # The keys come first, and a table may have only some of them.
        key_count = len(list(takewhile(estimates.design.key_names.__contains__, table.columns)))
        title = tables.format_fit_title(estimates)
        text = partial(tables.format_table, title, table, key_count=key_count)
        result = _Result(table, text, notes, row_counts)
        if arguments.compare_within:
            p_adjusted = split_result(table, key_count).statistics["p_adjusted"]
            changed_count = int((p_adjusted < 1 - estimates.model.level).sum())
            notes.append(f"The slopes differ in {changed_count:,} of {p_adjusted.count():,} tests.")
            if changed_count and arguments.fail_on_change:
                result = result._replace(exit_status=EXIT_SLOPE_CHANGED)
    if arguments.report:
        # The charts' libraries load slowly.
        from slopewise.display.report.page import write_report

        with _translate_write_errors(arguments.report):
            write_report(
                estimates, arguments.report, title=arguments.title, format_hint=format_with_flags
            )
    return result


def _derive_table(
    fit: sw.Fit, arguments: Namespace, pool_options: dict[str, Any]
) -> pl.DataFrame | None:
    """The table that a flag requests in place of the fit's own."""
    if arguments.shrink:
        return fit.shrink(within=arguments.within)
    if arguments.pool:
        return fit.pool(within=arguments.within, **pool_options)
    if arguments.compare_within:
        return fit.compare(within=arguments.compare_within).table
    return fit.tidy() if arguments.tidy else None


def _format_fit(fit: sw.Fit) -> str:
    text = tables.format_fit(fit._estimates)
    return (
        f"{text}\nFor the controls' coefficients, add --tidy."
        if fit._estimates.model.controls
        else text
    )


def _run_contrast(arguments: Namespace, source: FileSet) -> _Result:
    with show_progress("fitting"):
        contrast = sw.contrast(source, **_get_call_options(arguments, sw.contrast))
        row_counts = _count_rows(contrast._differences.cells, arguments)
        with_status = contrast.anova if arguments.anova else contrast.table
        table = contrast.lift() if arguments.lift else with_status
    differences = contrast._differences
    text = partial(tables.format_contrast, differences, table)
    notes = tables.build_contrast_notes(differences, with_status)
    return _Result(table, text, notes, row_counts)


def _run_rolling(arguments: Namespace, source: FileSet) -> _Result:
    with show_progress("fitting"):
        table = sw.rolling(source, **_get_call_options(arguments, sw.rolling))
    _check_not_empty(table.height, arguments)
    row_counts = f"rows: {table.height:,}"
    return _Result(
        table, partial(_format_rolling, arguments, table), [], row_counts, arguments.controls
    )


def _format_rolling(arguments: Namespace, table: pl.DataFrame) -> str:
    """The keys and the time come first, and may have the name of any result column."""
    key_count = len(dict.fromkeys([*arguments.by, arguments.order_by]))
    keys, results = table.get_columns()[:key_count], table.get_columns()[key_count:]
    shown = [
        column for column in results if column.name.replace("slr_", "") in _ROLLING_COLUMNS_SHOWN
    ]
    title = f"Rolling regression of {arguments.y} on {arguments.x or 'a constant'}"
    if arguments.controls:
        title += f", controlling for {descriptions.join_names(arguments.controls)}"
    if arguments.log:
        title += f"; log of {arguments.log}"
    title += f"; window: {arguments.window or 'expanding'}"
    return tables.format_table(title, pl.DataFrame([*keys, *shown]), key_count=key_count)


@contextmanager
def _translate_write_errors(path: str, stage: str = "writing") -> Iterator[None]:
    try:
        with show_progress(stage):
            yield
    except OSError as error:
        raise SlopewiseError(f"cannot write {path}: {error.strerror or error}") from None


def _print_text(text: str, *, exact: bool) -> None:
    """`exact` text is data, which is altered only when it would reach a terminal."""
    if not exact or sys.stdout.isatty():
        text = "\n".join(map(escape_control_characters, text.split("\n")))
    sys.stdout.write(text)
