"""Widen the integer arithmetic in a user's Polars expression, which otherwise wraps silently."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import polars as pl

from slopewise.errors import SlopewiseError

# Polars exposes an operation's name only in the text of the expression.
_ADDITION = r"\) [-+] \(|\.(diff|negate|abs|\w*sum\w*)\("
_MULTIPLICATION = r"\) \* \(|\.sql_mul\("
_POWER = r"\.(pow|product|cum_prod)\("
_ARITHMETIC = re.compile(f"{_ADDITION}|{_MULTIPLICATION}|{_POWER}")
# A Python function, such as a NumPy ufunc. Its output type is fixed, so it cannot be widened.
_FUNCTION = re.compile(r"\.(python_udf|fold|reduce)\(")

Schema = Mapping[str, pl.DataType]


class _Operand(NamedTuple):
    original: pl.Expr
    dtype: pl.DataType
    widened: pl.Expr
    # The magnitude of an integer result is at most 2 ** bit_count.
    bit_count: float

    @property
    def is_changed(self) -> bool:
        return self.widened is not self.original


def has_arithmetic(expression: pl.Expr) -> bool:
    return any(pattern.search(str(expression)) for pattern in (_ARITHMETIC, _FUNCTION))


def widen_integers(expression: pl.Expr, schema: Schema, *, is_label: bool = False) -> pl.Expr:
    """Compute each sum, product and power of integers in Int64, Int128 or Float64, as it requires.

    With `is_label` the result is a key, and is cast back to 64 bits, which raises on overflow.
    """
    if not has_arithmetic(expression):
        return expression
    widest = pl.Int128() if is_label else pl.Float64()  # a float would merge distinct keys
    result = _widen_operand(expression, pl.LazyFrame(schema=schema), widest)
    return _cast_to_64_bits(result) if is_label else result.widened


def widen_integers_lazily(expression: pl.Expr) -> pl.Expr:
    """`widen_integers` at plan time, for an expression that has no frame yet."""
    if not has_arithmetic(expression):
        return expression
    return expression.pipe_with_dtype(_widen_expanded)


def _widen_expanded(expression: pl.Expr, _: pl.DataType) -> pl.Expr:
    """Polars has replaced any selector by now, so the root names are all of the inputs."""
    names = list(dict.fromkeys(expression.meta.root_names()))
    columns = [pl.selectors.by_name(name).as_expr() for name in names]
    if not columns:
        return widen_integers(expression, {})
    return pl.pipe_with_dtype(columns, partial(_widen_with_inputs, expression, names))


def _widen_with_inputs(
    expression: pl.Expr, names: Sequence[str], inputs: list[tuple[pl.Expr, pl.DataType]]
) -> pl.Expr:
    return widen_integers(expression, {name: dtype for name, (_, dtype) in zip(names, inputs)})


def resolve_dtype(expression: pl.Expr, empty_frame: pl.LazyFrame) -> pl.DataType:
    """The expression's type, or Null if it is valid only inside another, as `pl.element()` is."""
    try:
        return empty_frame.select(expression).collect_schema().dtypes()[0]
    except pl.exceptions.PolarsError, IndexError:
        return pl.Null()


def _get_bit_count(dtype: pl.DataType) -> int:
    if not dtype.is_integer():
        return int(dtype == pl.Boolean)
    return int(str(dtype).lstrip("UInt")) - dtype.is_signed_integer()


def _widen_operand(node: pl.Expr, empty_frame: pl.LazyFrame, widest: pl.DataType) -> _Operand:
    dtype = resolve_dtype(node, empty_frame)
    if (constant := _get_integer_literal(node)) is not None:
        return _Operand(node, dtype, node, constant.bit_length())
    operands = [_widen_operand(child, empty_frame, widest) for child in reversed(node.meta.pop())]
    operation = str(node)
    for text in sorted((str(operand.original) for operand in operands), key=len, reverse=True):
        operation = operation.replace(text, "", 1)
    inputs = [operand.widened for operand in operands]
    bit_counts = [operand.bit_count for operand in operands]
    changed = [operand.bit_count for operand in operands if operand.is_changed]
    bit_count = max([_get_bit_count(dtype), *changed])
    if _FUNCTION.search(operation) and dtype.is_integer() and _get_bit_count(dtype) < 63:
        # A ufunc with several arguments gets them as a struct.
        if widest.is_float() and any(repr(dtype) in repr(o.dtype) for o in operands):
            raise _build_overflow_error(node, dtype)
        inputs = [o.widened.cast(o.dtype) if o.is_changed else o.original for o in operands]
    elif "python_udf" in operation or not (dtype.is_numeric() or dtype == pl.Boolean):
        inputs, bit_count = list(map(_cast_to_64_bits, operands)), min(bit_count, 64)
    elif "cast(" in operation:
        bit_count = _get_bit_count(dtype)
    elif dtype.is_integer() and operands and _ARITHMETIC.search(operation):
        if re.search(_MULTIPLICATION, operation):
            bit_count = sum(bit_counts)
        elif re.search(_POWER, operation):
            exponent = _get_integer_literal(operands[-1].original)
            bit_count = bit_counts[0] * exponent if exponent and exponent > 0 else math.inf
        else:
            # A sum overflows Int64 or Int128 only if its terms nearly do, so those types stay.
            extra_bits = 0 if dtype in (pl.Int64, pl.Int128) and not changed else 1
            bit_count = max(bit_counts) + extra_bits * (32 if "sum" in operation else 1)
        wide = pl.Int64() if bit_count <= 63 else pl.Int128() if bit_count <= 127 else widest
        if "negate" in operation and wide == pl.Int128:  # which Polars cannot negate
            return _Operand(node, dtype, inputs[0].cast(wide) * -1, bit_count)
        if changed or dtype != wide:
            inputs[0] = inputs[0].cast(wide)
    return _Operand(node, dtype, _replace_inputs(node, operands, inputs), bit_count)


def _get_integer_literal(node: pl.Expr) -> int | None:
    literal = re.fullmatch(r"(?:dyn int: )?(-?\d+)", str(node))
    return int(literal[1]) if literal else None


def _cast_to_64_bits(operand: _Operand) -> pl.Expr:
    if operand.is_changed and operand.dtype.is_integer() and operand.bit_count > 63:
        return operand.widened.cast(
            operand.dtype if _get_bit_count(operand.dtype) > 63 else pl.Int64
        )
    return operand.widened


def _replace_inputs(
    node: pl.Expr, operands: Sequence[_Operand], inputs: Sequence[pl.Expr]
) -> pl.Expr:
    """Polars cannot rebuild a node, but a serialized node contains its serialized inputs."""
    if all(new is operand.original for new, operand in zip(inputs, operands)):
        return node
    try:
        replacements: dict[bytes, list[bytes]] = {}
        for operand, new in zip(operands, inputs):
            old = operand.original.meta.serialize()
            replacements.setdefault(old, []).append(new.meta.serialize())
        # Not a regular expression, since compiling one for each node would be slow.
        remainder, parts = node.meta.serialize(), []
        for _ in operands:
            index, old = min((remainder.index(k), k) for k, new in replacements.items() if new)
            parts += [remainder[:index], replacements[old].pop(0)]
            remainder = remainder[index + len(old) :]
        return pl.Expr.deserialize(io.BytesIO(b"".join([*parts, remainder])))
    except pl.exceptions.PolarsError, ValueError:  # a Python function that cannot be pickled
        variables = (o for o in operands if _get_integer_literal(o.original) is None)
        if narrow := [o.dtype for o in variables if o.dtype.is_integer() and o.dtype != pl.Int64]:
            raise _build_overflow_error(node, narrow[0]) from None
        return node


def _build_overflow_error(node: pl.Expr, dtype: pl.DataType) -> SlopewiseError:
    return SlopewiseError(
        f"{node} may overflow {dtype}; apply .cast(pl.Int64) to its integer inputs"
    )
