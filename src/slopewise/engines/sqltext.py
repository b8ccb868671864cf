"""SQL text with overloaded operators, so that running a formula on it writes the formula as SQL."""

from collections.abc import Callable

_OR, _AND, _NOT, _COMPARE, _SUM, _PRODUCT, _ATOM = range(7)

type Operand = Sql | float | str


def _build_operator(
    symbol: str, precedence: int, *, reflected: bool = False
) -> Callable[[Sql, Operand], Sql]:
    def apply_operator(self: Sql, other: Operand) -> Sql:
        if isinstance(other, bool) and precedence in (_AND, _OR):
            return self if other == (precedence == _AND) else to_literal(other)
        if (symbol, str(to_literal(other))) in (("*", "1e0"), ("+", "0e0")):
            return self
        if (symbol, self.text) == ("*", "1e0"):
            return to_literal(other)
        left, right = (to_literal(other), self) if reflected else (self, to_literal(other))
        left_text = left.parenthesize(precedence + (precedence == _COMPARE))
        result = Sql(f"{left_text} {symbol} {right.parenthesize(precedence + 1)}", precedence)
        if symbol == "/":
            result.quotient = (left, right)
        return result

    return apply_operator


class Sql:
    """An expression in the SQL that DuckDB and Spark share."""

    # The numerator and denominator, if this is a division.
    quotient: tuple[Sql, Sql] | None = None

    def __init__(self, text: str, precedence: int = _ATOM) -> None:
        self.text, self.precedence = text, precedence

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError("SQL text has no truth value; use where, & and |")

    def parenthesize(self, precedence: int) -> str:
        """The text as an operand that needs at least this precedence."""
        return self.text if self.precedence >= precedence else f"({self.text})"

    def cast(self, type_name: str) -> Sql:
        return Sql(f"cast({self} as {type_name})")

    def __neg__(self) -> Sql:
        return Sql(f"-{self.parenthesize(_ATOM)}", _SUM)

    def __invert__(self) -> Sql:
        return Sql(f"not {self.parenthesize(_ATOM)}", _NOT)

    __add__, __radd__ = _build_operator("+", _SUM), _build_operator("+", _SUM, reflected=True)
    __sub__, __rsub__ = _build_operator("-", _SUM), _build_operator("-", _SUM, reflected=True)
    __mul__ = _build_operator("*", _PRODUCT)
    __rmul__ = _build_operator("*", _PRODUCT, reflected=True)
    __truediv__ = _build_operator("/", _PRODUCT)
    __rtruediv__ = _build_operator("/", _PRODUCT, reflected=True)
    __and__ = __rand__ = _build_operator("and", _AND)
    __or__ = __ror__ = _build_operator("or", _OR)
    __lt__, __le__ = _build_operator("<", _COMPARE), _build_operator("<=", _COMPARE)
    __gt__, __ge__ = _build_operator(">", _COMPARE), _build_operator(">=", _COMPARE)
    __eq__ = _build_operator("=", _COMPARE)  # type: ignore[assignment]


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def to_literal(value: Operand) -> Sql:
    if isinstance(value, Sql):
        return value
    if isinstance(value, bool):
        return Sql(str(value).lower())
    if isinstance(value, str):
        return Sql("'" + value.replace("'", "''") + "'")
    text = repr(float(value))
    if "e" not in text:
        text = text.removesuffix(".0") + "e0"  # without an exponent it would be a DECIMAL
    return Sql(text, _SUM if value < 0 else _ATOM)


class _Function:
    """A SQL function, called by name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *arguments: Operand) -> Sql:
        return Sql(f"{self.name}({', '.join(str(to_literal(value)) for value in arguments)})")


class SqlOps:
    sqrt, abs, ln, exp, floor = map(_Function, ("sqrt", "abs", "ln", "exp", "floor"))
    greatest, least, coalesce = map(_Function, ("greatest", "least", "coalesce"))
    col = Sql

    @staticmethod
    def named(name: str, value: Sql | float, /) -> Sql:
        return to_literal(value)

    @staticmethod
    def where(condition: Sql | bool, then: Sql | float, otherwise: Sql | float, /) -> Sql:
        if isinstance(condition, bool):
            return to_literal(then if condition else otherwise)
        return Sql(
            f"case when {condition} then {to_literal(then)} else {to_literal(otherwise)} end"
        )

    @staticmethod
    def null_unless(condition: Sql | bool, value: Sql | float, /) -> Sql:
        return Sql(f"case when {to_literal(condition)} then {to_literal(value)} end")

    @staticmethod
    def between(value: Sql, low: Sql | float, high: Sql | float, /) -> Sql:
        bounds = " and ".join(to_literal(bound).parenthesize(_SUM) for bound in (low, high))
        return Sql(f"{value.parenthesize(_SUM)} between {bounds}", _NOT)

    @staticmethod
    def is_null(value: Sql, /) -> Sql:
        return Sql(f"{value.parenthesize(_ATOM)} is null", _NOT)

    @staticmethod
    def first_match(**conditions: Sql) -> Sql:
        cases = " ".join(
            f"when {test} then {to_literal(name)}" for name, test in conditions.items()
        )
        return Sql(f"case {cases} else 'ok' end")

    @staticmethod
    def is_status(status: Sql, name: str, /) -> Sql:
        return status == name
