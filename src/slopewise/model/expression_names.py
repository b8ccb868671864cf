"""Names for Polars expressions that say what they compute, such as `log(ndi)` or `age^2`."""

import ast
import math
import re

import polars as pl


def name_expression(expression: object, output_name: str) -> str:
    """The formula of an expression that Polars names after an input, or else `output_name`."""
    if not isinstance(expression, pl.Expr):
        return output_name
    meta = expression.meta
    has_alias = not meta.undo_aliases().meta.eq(expression)
    if (
        has_alias
        or meta.is_column_selection()
        or output_name not in (*meta.root_names(), "literal")
    ):
        return output_name
    # Without the types of its literals, Polars' text for an expression is nearly always Python.
    text = re.sub(r'("[^"]*")|dyn \w+: |(?<![\w)\]])\.(?=when\()', r"\1", str(expression))
    try:
        return ast.unparse(_Simplifier().visit(ast.parse(text, mode="eval"))).replace(" ** ", "^")
    except SyntaxError:
        return text


class _Simplifier(ast.NodeTransformer):
    def visit_List(self, node: ast.List) -> ast.AST:
        """Polars prints square brackets around operations and arguments."""
        return self.visit(node.elts[0]) if len(node.elts) == 1 else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node.func, node.args:
            case ast.Name("col"), [ast.Constant(str(name))]:
                return ast.Name(name)
            case ast.Attribute(value, "cast" | "strict_cast"), [ast.Name("Float64")]:
                return value
            case ast.Attribute(value, "pow"), [exponent]:
                return ast.BinOp(value, ast.Pow(), exponent)
            case ast.Attribute(value, "log"), [ast.Constant(int() | float() as base)]:
                return ast.Call(ast.Name("log" if base == math.e else f"log{base:g}"), [value], [])
            case ast.Attribute(value, "sqrt" | "exp" | "abs" | "log1p" | "sin" | "cos" as name), []:
                return ast.Call(ast.Name(name), [value], [])
        return node
