"""A fit's coefficients: their table, their covariances, linear combinations and t tests."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from numbers import Real

import numpy as np
import polars as pl

from slopewise.errors import Option, SlopewiseError, check_choice
from slopewise.estimation.estimates import Estimates
from slopewise.formulas.inference import Inference
from slopewise.formulas.linalg import dot, to_columns
from slopewise.model.result_schema import TERM_STATISTICS
from slopewise.numeric.arrays import Array, ops, to_frame
from slopewise.numeric.hypotheses import Adjustment, Alternative, compute_t_tests


def _stack_by_group(
    fit: Estimates, labels: pl.DataFrame, parts: Sequence[pl.DataFrame]
) -> pl.DataFrame:
    """A row for each group and each row of `labels`, from a part with a row per group for each."""
    group_count = fit.groups.height
    group, label = np.divmod(np.arange(group_count * labels.height), labels.height)
    keys = [fit.groups[key].gather(group) for key in fit.model.keys]
    values = pl.concat(parts)[label * group_count + group]
    return fit.design.restore_names(pl.DataFrame([*keys, *labels[label], *values]))


def tidy(fit: Estimates) -> pl.DataFrame:
    """The intercept, the slope and then each control."""
    parts = [
        fit.result.select(estimate=term, **{name: f"{term}_{name}" for name in TERM_STATISTICS[1:]})
        for term in fit.terms
    ]
    for index in range(len(fit.model.controls)):
        parts.append(fit.result["controls"].list.get(index).struct.unnest().drop("term"))
    return _stack_by_group(fit, pl.DataFrame({"term": list(fit.term_indexes)}), parts)


def tabulate_vcov(fit: Estimates) -> pl.DataFrame:
    """Every ordered pair of terms. A covariance is null unless both have a standard error."""
    indexes = fit.term_indexes

    def compute_covariances(inference: Inference[Array]) -> dict[str, Array]:
        weights = [inference.to_orthogonal(inference.get_term_weights(i)) for i in indexes.values()]
        has_se = [~ops.is_null(inference.estimate_term(index).se) for index in indexes.values()]
        products = [inference.vcov.matrix.multiply(vector) for vector in weights]
        entries = [
            ops.null_unless(has_se[i] & has_se[j], dot(weights[min(i, j)], products[max(i, j)]))
            for i, j in product(range(len(weights)), repeat=2)
        ]
        return to_columns("covariance", entries)

    parts = [to_frame({"covariance": v}) for v in fit.evaluate(compute_covariances).values()]
    pairs = pl.DataFrame(list(product(indexes, repeat=2)), ["term_1", "term_2"], orient="row")
    return _stack_by_group(fit, pairs, parts)


def compute_linear_combination(fit: Estimates, weights: Mapping[str, float]) -> pl.DataFrame:
    if not isinstance(weights, Mapping) or not weights:
        raise SlopewiseError(
            t"{Option('weights', weights)} is not valid; give each term its weight, as in "
            t"{{'slope': 1, 'promo': -1}}"
        )
    vector = [0.0] * fit.design.spec.term_count
    for term, weight in weights.items():
        check_choice("term", term, list(fit.term_indexes))
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise SlopewiseError(
                t"{Option('weights', weights)} gives {term!r} the weight {weight!r}; give a "
                t"finite number"
            )
        vector[fit.term_indexes[term]] = float(weight)
    return fit.per_group(
        fit.evaluate(
            lambda inference: inference.test(inference.compute_linear_combination(vector))._asdict()
        )
    )


def test(
    fit: Estimates,
    slope: float | None,
    intercept: float | None,
    alternative: Alternative,
    adjust: Adjustment | None,
) -> pl.DataFrame:
    if slope is not None and intercept is not None:
        raise SlopewiseError("test either slope or intercept, not both at once")
    term, value = ("slope", slope or 0.0) if intercept is None else ("intercept", intercept)
    if term not in fit.terms:
        raise SlopewiseError(f"this fit has no {term} to test")
    estimate, se, df = (fit.result[name].to_numpy() for name in (term, f"{term}_se", "df"))
    return fit.per_group(compute_t_tests(estimate, se, df, value, alternative, adjust))
