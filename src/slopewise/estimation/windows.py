"""`rolling()`: the result row for each row's trailing window."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from slopewise.engines import Rows
from slopewise.engines.polars import sort_by_time
from slopewise.errors import Option, SlopewiseError
from slopewise.estimation.design import Design, read, resolve_name_conflicts
from slopewise.estimation.window_bounds import (
    Span,
    Window,
    check_time_dtype,
    compute_window_bounds,
    is_count,
    parse_window_length,
)
from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import multiply
from slopewise.formulas.moments import Counts, CrossProducts, read_raw_sums
from slopewise.formulas.ols import Shift, solve_one_pass
from slopewise.formulas.ops import Lookup
from slopewise.formulas.rows import FLAG_COLUMNS
from slopewise.formulas.vcov import compute_classical_vcov
from slopewise.model.options import Model
from slopewise.numeric.arrays import BLOCK, Array, evaluate, ops, run_in_threads
from slopewise.numeric.results import ResultBuffers, compute_result_columns
from slopewise.numeric.window_sums import WindowSums
from slopewise.sources.base import Source


def fit_windows(source: Source, model: Model, window: Window, min_rows: int = 1) -> pl.DataFrame:
    length = parse_window_length(window)
    if not is_count(min_rows) or min_rows < 1:
        raise SlopewiseError(
            t"{Option('min_rows', min_rows)} is not valid; give a count of 1 or more"
        )
    if isinstance(length, int) and min_rows > length:
        raise SlopewiseError(
            t"{Option('min_rows', min_rows)} is more than {Option('window', length)} holds; "
            t"lower it"
        )

    def collect(rows: Rows, design: Design) -> tuple[pl.DataFrame, Design]:
        if isinstance(length, Span):
            check_time_dtype(length, *design.column_infos["time"])
        flags = [flag for flag in FLAG_COLUMNS if flag in rows.columns]
        return rows.select([*design.row_columns, *flags]).collect(), design

    table, design = read(source, model, collect)
    if table["time"].dtype.is_float():
        table = table.with_columns(pl.col("time").fill_nan(None))
    table = sort_by_time(table.lazy(), model.keys, "time")
    labels = {name: table[key] for key, name in zip(model.keys, design.key_names)}
    time = design.column_infos["time"].name
    if not isinstance(model.order_by, str):
        time = resolve_name_conflicts(labels, [time])[time]
    labels[time] = table["time"]
    results = _fit_each(
        table, design, *compute_window_bounds(table, length), min(min_rows, table.height + 1)
    )
    names = resolve_name_conflicts(labels, [column.name for column in results])
    return pl.DataFrame(labels | {names[column.name]: column for column in results})


def _get_values(used: pl.DataFrame, design: Design, variable: str) -> tuple[Array, float | None]:
    """A variable as whole ticks, with the ticks per unit, if their differences fit in 64 bits."""
    if (scale := design.get_exact_scale(variable)) and used.height:
        ticks = used[f"raw_{variable}"].to_physical().cast(pl.Int64, strict=False)
        if not ticks.has_nulls() and np.ptp(ticks.to_numpy().astype(float)) < 9e18:
            return ticks.to_numpy(), scale.per_unit
    return used[variable].to_numpy(), None


def _infer_windows(
    design: Design, ticks_per_unit: Sequence[float | None], get: Lookup[Array]
) -> Inference[Array]:
    """From the sums of `WindowSums`, which are in ticks and about one of each window's rows."""
    model, size = design.model, len(ticks_per_unit)
    n_nonpositive = get("n_nonpositive") if model.log_y else ops.named("zero", 0.0)
    counts = Counts(get("n"), get("n_dropped"), n_nonpositive, get("n"))
    raw, units = read_raw_sums(ops, counts, get, size), [1.0 / (t or 1.0) for t in ticks_per_unit]
    shifts, means = [], []
    for index, (variable, ticks) in enumerate(zip(model.variables, ticks_per_unit)):
        is_rounded = model.is_logged(variable) or (not ticks and design.get_exact_scale(variable))
        mean, distance = get(f"base_{index}") + raw.mean[index], raw.mean[index]
        if ticks not in (None, 1.0):
            mean, distance = mean / ticks, distance / ticks
        means.append(mean)
        shifts.append(Shift(distance, bool(ticks), bool(is_rounded)))
    sums = raw.sums.build(size, lambda i, j: multiply(raw.sums[i, j], units[i] * units[j]))
    solution = solve_one_pass(ops, design.spec, CrossProducts(counts, means, sums), shifts=shifts)
    return Inference(ops, solution, compute_classical_vcov(ops, solution))


def _fit_each(
    table: pl.DataFrame, design: Design, starts: Array, ends: Array, min_rows: int
) -> list[pl.Series]:
    def count_preceding(name: str) -> Array:
        """How many rows before each have a value in this column."""
        return np.concatenate([[0], np.cumsum(table[name].is_not_null().to_numpy())])

    # The sums run over the used rows alone, so each window's bounds become indexes of those.
    model, is_complete = design.model, not table["y"].has_nulls()
    used = table if is_complete else table.drop_nulls("y")
    used_before = None if is_complete else count_preceding("y")
    nonpositive_before = count_preceding("n_nonpositive") if model.log_y else None
    values, ticks_per_unit = zip(*(_get_values(used, design, v) for v in model.variables))
    max_length = int((ends - starts).max(initial=0))
    sums, buffers = WindowSums(values, max_length), ResultBuffers(len(model.controls), table.height)
    # A chunk reads up to one window before it again, so it must be long beside the windows.
    chunk_size = max(BLOCK, 2 * max_length)

    def compute_results(get: Lookup[Array]) -> dict[str, Array]:
        columns = compute_result_columns(_infer_windows(design, ticks_per_unit, get))
        if min_rows == 1:
            return columns
        # A window with fewer rows keeps only its counts.
        has_enough = get("n") >= min_rows
        kept = {name: columns.pop(name) for name in ("n", "n_dropped", "df")}
        kept["status"] = ops.where(
            has_enough, columns.pop("status"), ops.first_match(too_few_rows=~has_enough)
        )
        return kept | {name: ops.null_unless(has_enough, v) for name, v in columns.items()}

    def fit_chunk(first: int) -> None:
        chunk = slice(first, first + chunk_size)
        start, end = starts[chunk], ends[chunk]
        lengths, counts = end - start, {}
        if nonpositive_before is not None:
            counts["n_nonpositive"] = nonpositive_before[end] - nonpositive_before[start]
        if used_before is not None:
            start, end = used_before[start], used_before[end]
        n = end - start
        counts |= dict(n=n.astype(float), n_dropped=lengths - n)
        out = {name: array[chunk] for name, array in buffers.arrays.items()}
        evaluate(compute_results, counts | sums.compute(start, n), out=out)

    run_in_threads(fit_chunk, range(0, table.height, chunk_size))
    return buffers.build_columns(design.control_names)
