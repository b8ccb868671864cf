"""Run formulas on NumPy arrays of groups, with NaN for null."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl

from slopewise.formulas.ops import InferenceOps, Lookup
from slopewise.model.result_schema import STATUSES
from slopewise.numeric import student

type Array = np.ndarray[Any, Any]

# Small enough that a formula's temporaries stay in the processor's cache, and large enough that
# threads seldom wait for the GIL.
BLOCK = 65_536
STATUS_DTYPE = np.uint8
STATUS_CODES: dict[str, Any] = {name: STATUS_DTYPE(code) for code, name in enumerate(STATUSES)}
_NUMPY = (np.ndarray, np.generic)
_STATUS_NAMES = pl.Series(list(STATUSES))


class ArrayOps:
    """`InferenceOps` on arrays. A value that is the same in all groups may be a NumPy scalar."""

    sqrt, abs, ln, exp = np.sqrt, np.abs, np.log, np.exp
    greatest, least, is_null = np.maximum, np.minimum, np.isnan
    t_p, t_crit = staticmethod(student.t_p), staticmethod(student.t_crit)

    @staticmethod
    def named(name: str, value: Array | float) -> Array:
        return value if isinstance(value, _NUMPY) else np.asarray(value)[()]

    @staticmethod
    def where(condition: Array | bool, then: Array | float, otherwise: Array | float) -> Array:
        # Nearly every group takes the same branch, and counting costs far less than choosing.
        hits: Array | int = condition
        if isinstance(condition, np.ndarray):
            hits = np.count_nonzero(condition)
            if 0 < hits < condition.size:
                return np.where(condition, then, otherwise)
        chosen = then if hits else otherwise
        return chosen if isinstance(chosen, _NUMPY) else np.asarray(chosen)[()]

    @classmethod
    def null_unless(cls, condition: Array | bool, value: Array | float) -> Array:
        return cls.where(condition, value, np.nan)

    @staticmethod
    def between(value: Array, low: Array | float, high: Array | float) -> Array:
        return (value >= low) & (value <= high)

    @classmethod
    def first_match(cls, **conditions: Array) -> Array:
        code = cls.named("status", STATUS_CODES["ok"])
        for name, condition in reversed(conditions.items()):
            code = cls.where(condition, STATUS_CODES[name], code)
        return code

    @staticmethod
    def is_status(status: Array, name: str) -> Array:
        return status == STATUS_CODES[name]


ops: InferenceOps[Array] = ArrayOps()


def evaluate(
    formula: Callable[[Lookup[Array]], Mapping[str, Array | float]],
    table: pl.DataFrame | Mapping[str, Array],
    *,
    fill_null: float | None = None,
    threads: bool = True,
    out: Mapping[str, Array] | None = None,
) -> dict[str, Array]:
    """A formula's columns for every row of a table, computed a block of rows at a time.

    A null of a frame is read as NaN, or as `fill_null`. The results fill `out`, if that is given.
    """
    size = table.height if isinstance(table, pl.DataFrame) else len(next(iter(table.values())))
    results = dict(out or {})

    def evaluate_block(start: int) -> None:
        def get_column(name: str) -> Array:
            if not isinstance(table, pl.DataFrame):
                return table[name][start : start + BLOCK]
            column = table.get_column(name)
            return to_array(column.slice(start, BLOCK) if size > BLOCK else column, fill_null)

        with np.errstate(all="ignore"):
            for name, values in formula(get_column).items():
                if name not in results:
                    # A constant such as 0 says nothing about the type of other blocks.
                    dtype = np.result_type(values)
                    dtype = dtype if dtype in (np.bool_, STATUS_DTYPE) else np.dtype(float)
                    results.setdefault(name, np.empty(size, dtype))
                results[name][start : start + BLOCK] = values

    run_in_threads(evaluate_block, range(0, max(size, 1), BLOCK), threads=threads)
    return results


def run_in_threads[T, R](
    work: Callable[[T], R], items: Sequence[T], *, threads: bool = True, min_items: int = 3
) -> list[R]:
    """Call `work` on each item, on as many threads as Polars uses. NumPy releases the GIL."""
    if len(items) >= min_items:
        raise_mmap_threshold()
    if threads and len(items) >= min_items:
        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            return list(pool.map(work, items))
    return list(map(work, items))


def raise_mmap_threshold() -> None:
    """Once it has freed one large array, glibc reuses a block's memory without page faults."""
    np.empty(30 << 20, np.uint8)


def to_array(column: pl.Series, fill_null: float | None = None) -> Array:
    """A column as Float64, so that no count wraps. A null becomes NaN, or `fill_null`."""
    values = column.to_numpy().astype(np.float64, copy=False)
    if fill_null is not None and has_nan(values):
        return np.where(np.isnan(values), fill_null, values)
    return values


def to_arrays(
    frame: pl.DataFrame, names: Iterable[str], *, fill: float | None = None
) -> dict[str, Array]:
    return {name: to_array(frame.get_column(name), fill) for name in names}


def has_nan(values: np.ndarray) -> bool:
    # The minimum is NaN if any value is, and finding it is cheaper than building a mask.
    return values.dtype.kind == "f" and values.size > 0 and math.isnan(values.min())


def to_series(name: str, values: np.ndarray) -> pl.Series:
    if values.dtype == STATUS_DTYPE:
        return _STATUS_NAMES[pl.Series(values)].alias(name)
    return pl.Series(name, values, nan_to_null=has_nan(values))


def to_frame(columns: Mapping[str, np.ndarray], keys: Sequence[pl.Series] = ()) -> pl.DataFrame:
    return pl.DataFrame([*keys, *(to_series(name, values) for name, values in columns.items())])
