"""The result row as Polars columns."""

from collections.abc import Sequence
from functools import cache
from math import isnan

import numpy as np
import polars as pl

from slopewise.formulas.inference import Inference, compute_result_row
from slopewise.formulas.linalg import to_columns
from slopewise.formulas.ols import Solution
from slopewise.formulas.ops import Lookup
from slopewise.formulas.vcov import compute_classical_vcov
from slopewise.formulas.vcov_hc import HcSums, HcType, compute_hc_vcov
from slopewise.model.options import Model
from slopewise.model.result_schema import RESULT_COLUMNS, RESULT_SCHEMA, STATUSES, TERM_STATISTICS
from slopewise.numeric.arrays import STATUS_DTYPE, Array, ops, to_series

_DTYPES = {"count": pl.Int64, "number": pl.Float64, "text": pl.String}
_COUNTS = [entry.name for entry in RESULT_SCHEMA if entry.kind == "count"]
_NUMBERS = [entry.name for entry in RESULT_SCHEMA if entry.kind == "number"]
_MAX_SHARED_ROWS = 4_096
_TERMS = pl.List(pl.Struct({"term": pl.String} | dict.fromkeys(TERM_STATISTICS, pl.Float64)))


@cache
def get_result_dtype(*, controls: bool) -> pl.Struct:
    columns = {entry.name: _DTYPES[entry.kind] for entry in RESULT_SCHEMA}
    return pl.Struct({**columns, "controls": _TERMS} if controls else columns)


def infer_one_pass(model: Model, solution: Solution[Array], get: Lookup[Array]) -> Inference[Array]:
    """With classical standard errors, or the `HcSums` among the columns."""
    if not model.robust:
        return Inference(ops, solution, compute_classical_vcov(ops, solution))
    hc, sums = HcType[Array].from_name(model.se), HcSums.from_columns(get, solution.spec)
    return Inference(ops, solution, compute_hc_vcov(ops, solution, hc, sums))


def compute_result_columns(inference: Inference[Array]) -> dict[str, Array]:
    """The result row, and the statistics of each control."""
    columns = compute_result_row(inference)
    for index in range(inference.solution.spec.control_count):
        statistics = inference.test(inference.estimate_term(index + 1))
        columns |= to_columns(f"control_{index}", statistics)
    return columns


def build_single_row(inference: Inference[Array], terms: Sequence[str]) -> pl.Series:
    """The result of one group as a struct, in a third of the time that its columns take."""

    def to_number(value: Array) -> float | None:
        return None if isnan(number := float(value)) else number

    values = compute_result_row(inference)
    row: dict[str, object] = {name: int(values[name]) for name in _COUNTS}
    row |= {name: to_number(values[name]) for name in _NUMBERS}
    row["status"] = list(STATUSES)[values["status"]]
    if terms:
        tests = (inference.test(inference.estimate_term(i + 1)) for i in range(len(terms)))
        row["controls"] = [
            {"term": term, **dict(zip(TERM_STATISTICS, map(to_number, statistics)))}
            for term, statistics in zip(terms, tests)
        ]
    struct = pl.Series([row])
    # A null has no type to infer.
    typed = not terms and None not in row.values()
    return struct if typed else struct.cast(get_result_dtype(controls=bool(terms)))


class ResultBuffers:
    """Memory for result rows. `arrays` are for `compute_result_columns` to fill."""

    def __init__(self, control_count: int, size: int) -> None:
        self.size = size
        # Few rows share one array, since each that is handed to Polars costs more than its formula.
        self._shared = np.empty((len(_NUMBERS), size)) if size <= _MAX_SHARED_ROWS else None
        numbers = [np.empty(size) for _ in _NUMBERS] if self._shared is None else self._shared
        self.arrays: dict[str, Array] = dict(zip(_NUMBERS, numbers))
        self.arrays |= {name: np.empty(size, np.int64) for name in _COUNTS}
        self.arrays["status"] = np.empty(size, STATUS_DTYPE)
        # A row's controls are adjacent, as they are in the list column.
        self._controls = [np.empty((size, control_count)) for _ in TERM_STATISTICS]
        for index in range(control_count):
            self.arrays |= to_columns(f"control_{index}", [a[:, index] for a in self._controls])

    def build_columns(self, terms: Sequence[str]) -> list[pl.Series]:
        """The filled rows, where `terms` names the controls."""
        sliced = {}
        if self._shared is not None:
            shared, size = to_series("", self._shared.ravel()), self.size
            sliced = {c: shared.slice(i * size, size).alias(c) for i, c in enumerate(_NUMBERS)}
        columns = [
            sliced[c] if c in sliced else to_series(c, self.arrays[c]) for c in RESULT_COLUMNS
        ]
        if not terms:
            return columns
        if not self.size:
            return [*columns, pl.Series("controls", [], _TERMS)]
        term_index = np.tile(np.arange(len(terms), dtype=np.uint32), self.size)
        statistics = (
            to_series(name, values.ravel()) for name, values in zip(TERM_STATISTICS, self._controls)
        )
        flat = pl.DataFrame([pl.Series("term", terms).gather(term_index), *statistics]).to_struct(
            "controls"
        )
        return [*columns, flat.reshape((self.size, len(terms))).arr.to_list()]
