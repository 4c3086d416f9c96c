"""Simple templates run a column at a time, as Arrow string joins.

Only what is sure to equal Jinja's text is done here. Everything else, and so every error, is left to Jinja.
"""

from collections.abc import Mapping, Sequence
from typing import TypeGuard, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from jinja2 import nodes

from streamds.columns.paths import TEXT
from streamds.text.engines.texts import joined
from streamds.text.templates.jinja import Template

_Texts = TypeVar("_Texts", bound=pa.StringArray | pa.LargeStringArray)

WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))  # U+3000 is the last.


class _NotSimple(Exception):
    """The template, or the data, needs Jinja."""


def trimmed(texts: _Texts) -> _Texts:
    """As ``str.strip`` leaves them."""
    return pc.utf8_trim(texts, WHITESPACE)


def render_columns(template: Template, columns: Mapping[str, object], count: int) -> pa.Array | None:
    """The template's text for each of ``count`` rows, or None if it takes Jinja."""
    if not template.has_one_text:
        return None
    variables = {name: columns.get(column) for name, column in template.inputs.items()}
    try:
        texts = _joined(template.tree.body, variables)
    except _NotSimple:
        return None
    return pa.repeat(texts, count) if isinstance(texts, pa.LargeStringScalar) else texts


def _joined(parts: Sequence[nodes.Node], variables: Mapping[str, object]) -> pa.Array | pa.LargeStringScalar:
    texts = [_text(part, variables) for part in parts] or [pa.scalar("", TEXT)]
    return texts[0] if len(texts) == 1 else joined(*texts)


def _text(node: nodes.Node, variables: Mapping[str, object]) -> pa.Array | pa.LargeStringScalar:
    """An array, or a scalar if the text is the same in every row."""
    match node:
        case nodes.TemplateData(data=str(text)) | nodes.Const(value=str(text)):
            return pa.scalar(text, TEXT)
        case nodes.Output() | nodes.Concat():
            return _joined(node.nodes, variables)
        case nodes.CondExpr(expr2=nodes.Expr() as otherwise):
            return pc.if_else(_truth(node.test, variables), _text(node.expr1, variables), _text(otherwise, variables))
        case nodes.If():
            texts = _joined(node.else_, variables)
            for branch in reversed([node, *node.elif_]):
                texts = pc.if_else(_truth(branch.test, variables), _joined(branch.body, variables), texts)
            return texts
    array = _value(node, variables)
    if not (_is_text(array) or pa.types.is_integer(array.type)):
        raise _NotSimple
    return array.cast(TEXT)


def _truth(node: nodes.Node, variables: Mapping[str, object]) -> pa.Array:
    if isinstance(node, nodes.Not):
        return pc.invert(_truth(node.node, variables))
    if isinstance(node, nodes.Compare):
        array = _value(node.expr, variables)
        match node.ops:
            case [nodes.Operand(op="eq" | "ne" as operator, expr=nodes.Const(value=other))] if (
                _is_text(array) if type(other) is str else type(other) is int and pa.types.is_integer(array.type)
            ):
                equal = pc.equal(array.cast(TEXT), pa.scalar(str(other), TEXT))  # As text, no number overflows.
                return equal if operator == "eq" else pc.invert(equal)
        raise _NotSimple
    array = _value(node, variables)
    if not (_is_text(array) or pa.types.is_integer(array.type) or pa.types.is_boolean(array.type)):
        raise _NotSimple
    return (pc.binary_length(array) if _is_text(array) else array).cast(pa.bool_())


def _value(node: nodes.Node | None, variables: Mapping[str, object]) -> pa.Array:
    match node:
        case nodes.Name():
            array = variables.get(node.name)
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
            array = _item(_value(node.node, variables), key)
        case nodes.Filter(name="choose", args=[choices]):
            array = _choice(_value(node.node, variables), choices)
        case nodes.Filter(name="trim", args=[], kwargs=[], dyn_args=None, dyn_kwargs=None):
            array = _value(node.node, variables)
            array = trimmed(array) if _is_text(array) else None
        case _:
            raise _NotSimple
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if not isinstance(array, pa.Array) or array.null_count:
        raise _NotSimple
    return array


def _is_text(array: object) -> TypeGuard[pa.StringArray | pa.LargeStringArray]:
    return isinstance(array, pa.StringArray | pa.LargeStringArray)


def _item(array: pa.Array, key: object) -> pa.Array:
    if isinstance(array, pa.StructArray) and type(key) is str and (index := array.type.get_field_index(key)) >= 0:
        return array.field(index)
    if not isinstance(array, pa.ListArray | pa.LargeListArray) or isinstance(array, pa.MapArray):
        raise _NotSimple
    if type(key) is int and 0 <= key < pc.min(pc.list_value_length(array)).as_py():
        return array.values.take(array.offsets.to_numpy()[:-1] + key)
    raise _NotSimple


def _choice(positions: pa.Array, choices: nodes.Expr) -> pa.Array:
    # Jinja may have folded a list of constants into one constant.
    items = choices.items if isinstance(choices, nodes.List | nodes.Tuple) else [choices]
    if not all(isinstance(item, nodes.Const) for item in items):
        raise _NotSimple
    texts = choices.as_const()
    if pa.types.is_boolean(positions.type):
        positions = positions.cast(pa.int8())
    if not pa.types.is_integer(positions.type) or not all(isinstance(text, str) for text in texts):
        raise _NotSimple
    extremes = pc.min_max(positions)
    if extremes["min"].as_py() < 0 or extremes["max"].as_py() >= len(texts):
        raise _NotSimple
    return pa.array(texts, TEXT).take(positions)
