"""From Polars' struct of each group's moments or lists of rows to an expression's result."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from slopewise.formulas.inference import Inference
from slopewise.formulas.moments import get_product_columns
from slopewise.formulas.ols import Specification
from slopewise.formulas.ops import Lookup
from slopewise.model.options import Model
from slopewise.model.scales import Scale
from slopewise.numeric.arrays import Array, evaluate, to_arrays, to_series
from slopewise.numeric.listed_rows import ListedRows, solve_sums
from slopewise.numeric.results import (
    ResultBuffers,
    build_single_row,
    compute_result_columns,
    infer_one_pass,
)

type Output = Literal["slr", "residual", "fitted"]


@dataclass(frozen=True)
class Finisher:
    output: Output
    model: Model
    scales: dict[str, Scale]
    spec: Specification[Array]
    terms: list[str]

    def __call__(self, struct: pl.Series, **_: object) -> pl.Series:
        summary = struct.struct.unnest()
        if self.output != "slr":
            return self._compute_row_values(summary)
        sums = self._compute_sums(summary)
        if len(struct) == 1:
            # NumPy is several times quicker on a scalar than on an array of one.
            with np.errstate(all="ignore"):
                return build_single_row(
                    self._compute_inference(lambda name: sums[name][0]), self.terms
                )
        buffers = ResultBuffers(len(self.terms), len(struct))
        evaluate(
            lambda get: compute_result_columns(self._compute_inference(get)),
            sums,
            threads=False,
            out=buffers.arrays,
        )
        return pl.DataFrame(buffers.build_columns(self.terms)).to_struct()

    def _compute_inference(self, get: Lookup[Array]) -> Inference[Array]:
        return infer_one_pass(self.model, solve_sums(self.model, self.spec, get), get)

    def _read_lists(self, summary: pl.DataFrame) -> ListedRows:
        flat = {column.name: column.reshape((-1,)) for column in summary.get_columns()}
        is_single = summary.height == 1
        sizes = np.array([len(flat["y"])]) if is_single else summary["y"].list.len().to_numpy()
        return ListedRows(self.model, self.spec, self.scales, flat, sizes)

    def _compute_sums(self, summary: pl.DataFrame) -> dict[str, Array]:
        if "y" in summary.columns:
            return self._read_lists(summary).compute_sums()
        sums = to_arrays(summary, summary.columns, fill=0.0)
        for name in get_product_columns(self.model.variables):
            sums[name] = sums[name] * sums["n"]
        return sums | dict(weight=sums["n"], n_dropped=sums["rows"] - sums["n"])

    def _compute_row_values(self, summary: pl.DataFrame) -> pl.Series:
        import pyarrow as pa  # Polars cannot build lists from offsets

        rows = self._read_lists(summary)
        values = to_series("", rows.compute_residuals(as_fitted=self.output == "fitted"))
        return pl.Series(pa.LargeListArray.from_arrays(rows.offsets, values.to_arrow()))
