"""Vectors, symmetric matrices and the LDL′ factorization, with one element per entry.

A plain float entry is a constant. Products with a constant 0 or 1 are skipped, so a diagonal
matrix or a unit vector costs only its other entries.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Protocol, Self

from slopewise.formulas.ops import Element, Lookup, Ops, divide

type Vector[V] = Sequence[V | float]


def is_zero(value: object) -> bool:
    """Whether an entry is the constant 0. A NumPy scalar is data, and never a constant."""
    return type(value) is float and value == 0.0


def multiply[V: Element](a: V | float, b: V | float) -> V | float:
    if type(a) is float and a in (0.0, 1.0):
        return b if a else 0.0
    if type(b) is float and b in (0.0, 1.0):
        return a if b else 0.0
    return a * b


def add_all[V: Element](terms: Iterable[V | float]) -> V | float:
    nonzero = [term for term in terms if not is_zero(term)]
    return reduce(add, nonzero) if nonzero else 0.0


def dot[V: Element](a: Vector[V], b: Vector[V]) -> V | float:
    """The inner product over the length of the shorter vector."""
    return add_all([multiply(x, y) for x, y in zip(a, b)])


def subtract_products[V: Element](value: V | float, a: Vector[V], b: Vector[V]) -> V | float:
    """value − a·b, term by term, so that each partial result is already a residual."""
    for x, y in zip(a, b):
        if not is_zero(product := multiply(x, y)):
            value = -product if is_zero(value) else value - product
    return value


def build_unit_vector(index: int, size: int) -> list[float]:
    return [float(position == index) for position in range(size)]


def to_columns[T](prefix: str, vector: Sequence[T]) -> dict[str, T]:
    return {f"{prefix}_{index}": value for index, value in enumerate(vector)}


def read_vector[V](get: Lookup[V], prefix: str, size: int) -> list[V]:
    """The inverse of `to_columns`."""
    return [get(f"{prefix}_{index}") for index in range(size)]


@dataclass(slots=True)
class Symmetric[V: Element]:
    """A symmetric matrix. `rows[i]` holds row i from the diagonal on."""

    rows: Sequence[Vector[V]]

    @classmethod
    def build(cls, size: int, get_entry: Callable[[int, int], V | float]) -> Self:
        return cls([[get_entry(i, j) for j in range(i, size)] for i in range(size)])

    @classmethod
    def from_diagonal(cls, diagonal: Vector[V]) -> Self:
        return cls.build(len(diagonal), lambda i, j: diagonal[i] if i == j else 0.0)

    @classmethod
    def from_outer_product(cls, vector: Vector[V], weight: V | float = 1.0) -> Self:
        weighted = [multiply(weight, value) for value in vector]
        return cls.build(len(vector), lambda i, j: multiply(weighted[i], vector[j]))

    @classmethod
    def from_columns(cls, get: Lookup[V], prefix: str, size: int) -> Self:
        return cls.build(size, lambda i, j: get(f"{prefix}_{i}_{j}"))

    def to_columns(self, prefix: str) -> dict[str, V | float]:
        return {
            f"{prefix}_{i}_{j}": entry
            for i, row in enumerate(self.rows)
            for j, entry in enumerate(row, i)
        }

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: tuple[int, int]) -> V | float:
        i, j = index
        return self.rows[i][j - i] if i <= j else self.rows[j][i - j]

    def __add__(self, other: Self) -> Self:
        return self.build(len(self), lambda i, j: add_all((self[i, j], other[i, j])))

    @property
    def diagonal(self) -> Vector[V]:
        return [row[0] for row in self.rows]

    def compute_quadratic_form(self, vector: Vector[V]) -> V | float:
        """vector′ · self · vector."""
        return add_all(
            multiply(
                u, add_all((multiply(row[0], u), multiply(2.0, dot(row[1:], vector[i + 1 :]))))
            )
            for i, (row, u) in enumerate(zip(self.rows, vector))
            if not is_zero(u)
        )

    def multiply(self, vector: Vector[V]) -> Vector[V]:
        """self · vector."""
        indexes = range(len(self))
        return [dot([self[i, j] for j in indexes], vector) for i in indexes]

    def compute_first_row(self) -> Vector[V]:
        return self.rows[0]

    def partial_out_first(self, products: Sequence[V], slopes: Sequence[V]) -> Self:
        """The Schur complement of the first variable."""
        return type(self)(
            [
                [entry - slope * product for entry, product in zip(row, products[i:])]
                for i, (row, slope) in enumerate(zip(self.rows[1:], slopes), 1)
            ]
        )


class Gram[V](Protocol):
    """The cross-products of some variables: a `Symmetric`, or rows that they are summed from."""

    def __len__(self) -> int: ...

    def compute_first_row(self) -> Vector[V]:
        """The products of the first variable with itself and with each later one."""

    def partial_out_first(self, products: Sequence[V], slopes: Sequence[V]) -> Self:
        """The later variables, residualized on the first with these slopes."""


@dataclass(slots=True)
class LDL[V: Element]:
    """The factorization L·D·L′ of a Gram matrix, which is Gram-Schmidt on its variables.

    `pivots[j]` is the sum of squares of variable j, residualized on the variables before it, or 0
    if it is collinear with them. `lower[j][i]` is the slope of variable j on residualized i < j.
    """

    lower: list[list[V]]
    pivots: list[V]

    def compute_explained(self, index: int) -> V | float:
        """The sum of squares of a variable that the variables before it explain."""
        # The square of a slope alone may overflow or underflow.
        return add_all(b * pivot * b for b, pivot in zip(self.lower[index], self.pivots))

    def compute_total(self, index: int) -> V:
        """A variable's sum of squares before it is residualized."""
        explained = self.compute_explained(index)
        return self.pivots[index] if is_zero(explained) else self.pivots[index] + explained

    def regress(self, index: int, count: int) -> list[V | float]:
        """The coefficients of a variable's multiple regression on the first `count` variables."""
        return solve_upper(self.lower, self.lower[index][:count])


def residualize[V: Element](
    ops: Ops[V], lower: Sequence[Sequence[V]], vector: Vector[V], name: str
) -> list[V | float]:
    """L⁻¹·vector: each entry with the earlier ones partialled out (Frisch-Waugh-Lovell)."""
    result: list[V | float] = []
    for index, (value, slopes) in enumerate(zip(vector, lower)):
        residual = subtract_products(value, slopes, result)
        result.append(value if residual is value else ops.named(f"{name}_{index}", residual))
    return result


def solve_upper[V: Element](
    lower: Sequence[Sequence[V]], vector: Vector[V], ops: Ops[V] | None = None
) -> list[V | float]:
    """L′⁻¹·vector, by back substitution. With `ops`, each entry is named."""
    result: list[V | float] = []
    for index in reversed(range(len(vector))):
        column = [row[index] for row in lower[index + 1 : len(vector)]]
        value = subtract_products(vector[index], column, result)
        if ops is not None and type(value) is not float:
            value = ops.named(f"backward_{index}", value)
        result.insert(0, value)
    return result


# From the factorization so far and the next variable's residualized products, to its pivot.
type PivotRule[V: Element] = Callable[[LDL[V], Sequence[V]], V]


def factorize[V: Element](ops: Ops[V], gram: Gram[V], select_pivot: PivotRule[V]) -> LDL[V]:
    """Factorize in every group at once. A pivot of 0 drops its variable in that group alone."""
    ldl = LDL[V]([[] for _ in range(len(gram))], [])
    for i in range(len(gram)):
        row = enumerate(gram.compute_first_row(), i)
        products = [ops.named(f"product_{i}_{j}", value) for j, value in row]
        pivot = ops.named(f"pivot_{i}", select_pivot(ldl, products))
        slopes = [
            ops.named(f"slope_{j}_on_{i}", divide(ops, product, pivot))
            for j, product in enumerate(products[1:], i + 1)
        ]
        ldl.pivots.append(pivot)
        for lower, slope in zip(ldl.lower[i + 1 :], slopes):
            lower.append(slope)
        gram = gram.partial_out_first(products, slopes)
    return ldl


def drop_small_pivots[V: Element](ops: Ops[V], tolerances: Vector[V]) -> PivotRule[V]:
    return lambda ldl, products: ops.where(
        products[0] > tolerances[len(ldl.pivots)], products[0], 0.0
    )


def solve[V: Element](ops: Ops[V], ldl: LDL[V], vector: Vector[V]) -> list[V | float]:
    """A solution of L·D·L′·result = vector, with 0 for each dropped variable."""
    forward = residualize(ops, ldl.lower, vector, "forward")
    return solve_upper(ldl.lower, [divide(ops, *pair) for pair in zip(forward, ldl.pivots)], ops)
