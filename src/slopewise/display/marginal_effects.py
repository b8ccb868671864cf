"""Controls that are functions of x, beside which x's coefficient is not its marginal effect."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.polynomial import Polynomial

from slopewise.engines import Rows, build_sums
from slopewise.errors import SlopewiseError
from slopewise.estimation.design import Design
from slopewise.estimation.estimates import Estimates
from slopewise.estimation.residuals import filter_used, join_groups
from slopewise.model.options import Column

_SAMPLE_ROWS, _MAX_DEGREE = 20_000, 4
# The residual of an exact relation, relative to the column's range. It allows for Float32.
_TOLERANCE = 1e-6
_TRANSFORMS = (np.log, np.log1p, np.sqrt, np.reciprocal, np.exp)
# An expression that reads other rows, as a lag does, can vary while its input stays fixed.
_READS_OTHER_ROWS = re.compile(r"\.(shift|diff|pct_change|rolling|cum_|ewm_)")


class DependentControl(NamedTuple):
    index_in_controls: int
    # The control as a polynomial in the fitted x, if it is one.
    polynomial: Polynomial | None = None


def find_derived_controls(design: Design, regressor: Column) -> list[DependentControl]:
    """The controls whose expressions read every column that `regressor` reads."""

    def find_inputs(column: Column) -> set[str]:
        names = re.findall(r'col\("(.*?)"\)', text := str(column))
        return set() if _READS_OTHER_ROWS.search(text) else set(names or [text])

    inputs, controls = find_inputs(regressor), enumerate(design.model.controls)
    return [DependentControl(i) for i, c in controls if inputs and inputs <= find_inputs(c)]


def find_dependent_controls(fit: Estimates) -> list[DependentControl]:
    """Functions of x: from the expressions, and from the first rows if those can be read."""
    keys = fit.model.control_keys
    found = {c.index_in_controls: c for c in find_derived_controls(fit.design, fit.model.x)}

    def read_sample(rows: Rows, _: Design) -> pl.DataFrame:
        return filter_used(rows).select(["x", *keys]).head(_SAMPLE_ROWS).collect()

    with suppress(SlopewiseError), np.errstate(all="ignore"):
        sample = fit.read(read_sample) if keys else pl.DataFrame()
        for index, key in enumerate(keys):
            x, control = sample["x"].to_numpy(), sample[key].to_numpy()
            others = sample.drop("x", key).to_numpy().T
            bases = [*(transform(x) for transform in _TRANSFORMS), *(x * z for z in others)]
            polynomial = _fit_exactly(x, control, _MAX_DEGREE)
            # A control that is linear in x is collinear with it, which the status reports.
            if _fit_exactly(x, control, 1) is None and (
                polynomial is not None
                or _fit_exactly(control, x, _MAX_DEGREE) is not None
                or any(_fit_exactly(basis, control, 1) is not None for basis in bases)
            ):
                found[index] = DependentControl(index, polynomial)
    return [found[index] for index in sorted(found)]


def _fit_exactly(x: np.ndarray, y: np.ndarray, max_degree: int) -> Polynomial | None:
    """The polynomial of lowest degree that gives y from x. A dummy y can only be linear."""
    if np.isfinite(x).all():
        # With a higher degree than these, a polynomial would fit whatever the relation is.
        limit = min(max_degree, len(x) - 3, len(np.unique(x)) - 1, len(np.unique(y)) - 1)
        for degree in range(1, limit + 1):
            polynomial = Polynomial.fit(x, y, degree, full=True)[0]
            if np.abs(polynomial(x) - y).max() <= _TOLERANCE * np.ptp(y):
                return polynomial
    return None


def is_slope_at_zero(controls: list[DependentControl]) -> bool:
    """Whether x's coefficient is the slope at x = 0, as it is beside pure powers of x."""
    return all(
        p is not None and abs(p.deriv()(0)) <= _TOLERANCE * np.abs(p.deriv()(p.domain)).max()
        for _, p in controls
    )


def compute_average_slopes(fit: Estimates, controls: list[DependentControl]) -> pl.Series:
    """Each group's average marginal effect of x. It is null unless all controls are polynomials."""
    polynomials = {index: p for index, p in controls if p is not None}
    if len(polynomials) < len(controls):
        return pl.repeat(None, fit.groups.height, dtype=pl.Float64, eager=True)

    def sum_derivatives(rows: Rows, design: Design) -> pl.DataFrame:
        col = rows.ops.col
        weight = col("x") * 0.0 + 1.0 if design.model.weights is None else col("w")
        terms = dict(total=weight)
        for index, polynomial in polynomials.items():
            misfit = polynomial(col("x")) - col(design.model.control_keys[index])
            terms[f"derivative{index}"] = weight * polynomial.deriv()(col("x"))
            terms[f"misfit{index}"] = weight * misfit * misfit
        rows = filter_used(rows).with_columns(**terms)
        return rows.aggregate(design.model.keys, build_sums(list(terms))).collect()

    keys = fit.model.keys
    sums = join_groups(fit.groups.select(*keys, "n"), fit.read(sum_derivatives), keys)
    average = pl.lit(fit.result["slope"])
    for index, polynomial in polynomials.items():
        coefficient = fit.result["controls"].list.get(index).struct["estimate"].fill_null(0)
        # The polynomial comes from the first rows, and need not hold in every group.
        tolerance = 100 * _TOLERANCE * np.ptp(polynomial.linspace()[1])
        holds = pl.col(f"misfit{index}") <= pl.col("total") * tolerance**2
        average += pl.when(holds).then(pl.col(f"derivative{index}") / pl.col("total") * coefficient)
    return sums.select(average).to_series()
