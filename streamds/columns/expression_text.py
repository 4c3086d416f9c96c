"""An Arrow expression from text such as ``score >= 3 and language == 'en'``. The text is parsed, and never run."""

import ast
import operator
from collections.abc import Callable
from functools import reduce

import pyarrow.compute as pc

from streamds.errors import StreamdsError

_OPERATORS: dict[type, Callable[[pc.Expression, pc.Expression], pc.Expression]] = {
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: left.cast("float64") / right,  # Arrow would round a quotient of whole numbers.
}
_CONSTANTS = {"true": True, "false": False, "null": None}  # As TOML, YAML and JSON spell them.
_ON_TEXT = ("starts_with", "ends_with", "match_substring", "match_substring_regex")
_ON_A_VALUE = ("utf8_length", "utf8_lower", "binary_length", "list_value_length", "abs", "is_nan")


def parse_expression(text: object) -> pc.Expression:
    """Its grammar is a part of Python's, in which a name stands for a column.

    >>> print(parse_expression("1 < score <= 3"))
    ((1 < score) and (score <= 3))
    """
    try:
        if not isinstance(text, str):
            raise TypeError("it is not text")
        return _expression(ast.parse(" ".join(text.strip().splitlines()), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise StreamdsError(
            f"{text!r:.200} is no filter: {reason}. Write it as in \"score >= 3 and language in ['en', 'de']\". "
            "A recipe runs no code: apply functions in Python, to what read_recipe returns."
        ) from None


def _expression(node: ast.expr) -> pc.Expression:
    match node:
        case ast.BoolOp(op, values):
            return reduce(_OPERATORS[type(op)], map(_expression, values))
        case ast.UnaryOp(ast.Not(), operand):
            return ~_expression(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_expression(left), _expression(right))
        case ast.Compare(left, ops, rights):
            return reduce(operator.and_, map(_comparison, [left, *rights], ops, rights))
        case ast.Call(ast.Name(name), [value], []) if name in _ON_A_VALUE:
            return getattr(pc, name)(_expression(value))
        case ast.Call(ast.Name(name), [value, ast.Constant(str(pattern))], []) if name in _ON_TEXT:
            return getattr(pc, name)(_expression(value), pattern)
        case ast.Constant() | ast.UnaryOp() | ast.Name("true" | "false" | "null"):
            return pc.scalar(_constant(node))  # type: ignore[arg-type]
    return pc.field(*_path(node))


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> pc.Expression:
    is_negated = isinstance(op, ast.NotIn | ast.IsNot | ast.NotEq)
    if isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple):
        test = _expression(left).isin(list(map(_constant, right.elts)))
    elif isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq) and ast.unparse(right) in ("None", "null"):
        test = _expression(left).is_null()
    elif type(op) in _OPERATORS:
        return _OPERATORS[type(op)](_expression(left), _expression(right))
    else:
        raise ValueError("'in' needs a list after it, and 'is' needs null")
    return ~test if is_negated else test


def _constant(node: ast.expr) -> object:
    match node:
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
            return -value
    raise ValueError(f"{ast.unparse(node)} is no number or text in quotes")


def _path(node: ast.expr) -> list[str]:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("field"), [ast.Constant(str(name))], []):
            return [name]
        case ast.Attribute(value, name):
            return [*_path(value), name]
    raise ValueError(f"{ast.unparse(node)} is no column, and no use of {', '.join((*_ON_A_VALUE, *_ON_TEXT))}")
