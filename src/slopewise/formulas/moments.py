"""The sufficient statistics of a regression, and their columns in a table.

The variables are always in one order: the controls, then x, then y.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Self

from slopewise.formulas.linalg import (
    LDL,
    Symmetric,
    Vector,
    add_all,
    is_zero,
    multiply,
    read_vector,
    subtract_products,
    to_columns,
)
from slopewise.formulas.ops import Element, Lookup, Ops, divide

COUNT_COLUMNS = ("n", "n_dropped", "n_nonpositive")


def get_variable_names(size: int) -> list[str]:
    """The internal names of the variables, from which those of their stored columns are made."""
    return [*(f"c{index}" for index in range(size - 2)), "x", "y"]


@dataclass(slots=True)
class Counts[V]:
    n: V
    n_dropped: V
    # Rows with y ≤ 0 under log y.
    n_nonpositive: V
    # The sum of the weights.
    weight: V

    @classmethod
    def from_columns(cls, get: Lookup[V]) -> Self:
        return cls(get("n"), get("n_dropped"), get("n_nonpositive"), get("weight"))


@dataclass(slots=True)
class CrossProducts[V: Element]:
    """What one pass over the rows gives: the means, and the sums of products about them."""

    counts: Counts[V]
    mean: Sequence[V]
    sums: Symmetric[V]

    @classmethod
    def from_columns(cls, counts: Counts[V], get: Lookup[V], variables: Sequence[str]) -> Self:
        """From the columns of an engine's moment aggregates."""
        sums = Symmetric[V].build(
            len(variables), lambda i, j: get(f"s{variables[i]}{variables[j]}")
        )
        return cls(counts, [get(f"{variable}_mean") for variable in variables], sums)

    def to_columns(self, variables: Sequence[str]) -> dict[str, V | float]:
        """The weight, and the columns that `from_columns` reads."""
        means = {f"{variable}_mean": mean for variable, mean in zip(variables, self.mean)}
        sums = zip(get_product_columns(variables), (v for row in self.sums.rows for v in row))
        return {"weight": self.counts.weight, **means, **dict(sums)}

    @classmethod
    def from_raw_sums(
        cls, ops: Ops[V], counts: Counts[V], sums: Sequence[V], products: Symmetric[V]
    ) -> Self:
        """From sums about 0, which lose digits as the means exceed the standard deviations."""
        mean = [divide(ops, total, counts.weight) for total in sums]

        def center(i: int, j: int) -> V:
            centered = products[i, j] - sums[i] * mean[j]
            return ops.greatest(centered, 0.0) if i == j else centered

        return cls(counts, mean, Symmetric.build(len(sums), center))


def get_product_columns(variables: Sequence[str]) -> dict[str, tuple[str, str]]:
    """The name of each sum of products, with its two variables."""
    return {f"s{a}{b}": (a, b) for a, b in combinations_with_replacement(variables, 2)}


def compute_raw_terms[V: Element](weight: V, values: Sequence[V]) -> dict[str, V | float]:
    """The columns whose sums over rows `read_raw_sums` reads."""
    weighted = [weight * value for value in values]
    products = Symmetric[V].from_outer_product(values, weight)
    return {"weight": weight, **to_columns("sum", weighted), **products.to_columns("product")}


def read_raw_sums[V: Element](
    ops: Ops[V], counts: Counts[V], get: Lookup[V], size: int
) -> CrossProducts[V]:
    products = Symmetric[V].from_columns(get, "product", size)
    return CrossProducts.from_raw_sums(ops, counts, read_vector(get, "sum", size), products)


@dataclass(slots=True)
class Moments[V: Element]:
    """Factorized moments, which merge without cancellation. A mean is `mean + mean_correction`."""

    counts: Counts[V]
    mean: Sequence[V]
    mean_correction: Sequence[V]
    ldl: LDL[V]

    @classmethod
    def from_columns(cls, ops: Ops[V], get: Lookup[V], variables: Sequence[str]) -> Self:
        controls = variables[:-2]
        lower = [[get(f"{v}_on_{c}") for c in controls[:j]] for j, v in enumerate(variables)]
        pivots = [*(get(f"{c}_pivot") for c in controls), get("sxx"), get("ss_residual")]
        lower[-1].append(divide(ops, get("sxy"), pivots[-2]))
        mean, correction = ([get(f"{v}_{part}") for v in variables] for part in ("mean", "rest"))
        return cls(Counts.from_columns(get), mean, correction, LDL(lower, pivots))

    def to_columns(self, variables: Sequence[str]) -> dict[str, V]:
        """The columns of docs/state-format.md. sxx, sxy and syy are net of the controls."""
        counts, lower, pivots = self.counts, self.ldl.lower, self.ldl.pivots
        sxy = lower[-1][-1] * pivots[-2]
        syy = pivots[-1] + lower[-1][-1] * sxy
        values = [counts.n, counts.n_dropped, counts.n_nonpositive, counts.weight]
        values += [*self.mean[-2:], pivots[-2], sxy, syy, *self.mean_correction[-2:], pivots[-1]]
        for i in range(len(variables) - 2):
            values += [self.mean[i], self.mean_correction[i], pivots[i]]
            values += [row[i] for row in lower[i + 1 :]]
        return dict(zip(get_moment_columns(variables), values, strict=True))


def get_moment_columns(variables: Sequence[str]) -> list[str]:
    names = [*COUNT_COLUMNS, "weight", "x_mean", "y_mean", "sxx", "sxy", "syy"]
    names += ["x_rest", "y_rest", "ss_residual"]
    for i, control in enumerate(variables[:-2]):
        names += [f"{control}_mean", f"{control}_rest", f"{control}_pivot"]
        names += [f"{later}_on_{control}" for later in variables[i + 1 :]]
    return names


@dataclass(slots=True)
class PseudoObservation[V]:
    """A weighted row. A few of them have the same cross-products as all the rows of a cell."""

    weight: V
    values: Vector[V]


def build_pseudo_observations[V: Element](ldl: LDL[V]) -> list[PseudoObservation[V]]:
    """One for each pivot: a column of L, with the pivot as its weight."""
    return [
        PseudoObservation(pivot, [*[0.0] * i, 1.0, *(row[i] for row in ldl.lower[i + 1 :])])
        for i, pivot in enumerate(ldl.pivots)
    ]


@dataclass(slots=True)
class PseudoObservationGram[V: Element]:
    """A `Gram` that residualizes the observations before it squares them, so nothing cancels.

    With the parts of a group side by side, `sum_parts` adds up a value for each part, and
    `repeat` gives each part its group's value.
    """

    observations: Sequence[PseudoObservation[V]]
    sum_parts: Callable[[V], V] = lambda values: values
    repeat: Callable[[V], V] = lambda values: values

    def __len__(self) -> int:
        return len(self.observations[0].values)

    def compute_first_row(self) -> list[V | float]:
        rows = [(multiply(row.weight, row.values[0]), row.values) for row in self.observations]
        sums = (add_all(multiply(w, values[j]) for w, values in rows) for j in range(len(self)))
        return [0.0 if is_zero(total) else self.sum_parts(total) for total in sums]  # type: ignore[arg-type]

    def partial_out_first(self, products: Sequence[V], slopes: Sequence[V]) -> Self:
        repeated = [self.repeat(slope) for slope in slopes]

        def residualize(first: V | float, *later: V | float) -> Vector[V]:
            return [subtract_products(value, [b], [first]) for value, b in zip(later, repeated)]

        rows = [
            PseudoObservation(row.weight, residualize(*row.values)) for row in self.observations
        ]
        return replace(self, observations=rows)
