"""Simple templates run a column at a time, as Arrow string joins.

Only what is sure to equal Jinja's text is done here. Everything else, and so every error, is left to Jinja.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from jinja2 import nodes

from streamds.text.templates import Template

_TEXT = pa.large_string()


class _NotSimple(Exception):
    pass


def render_columns(template: Template, columns: Mapping[str, Any], count: int) -> pa.Array | None:
    """The template's text for each of ``count`` rows, or None if it takes Jinja."""
    variables = {name: columns.get(column) for name, column in template.inputs.items()}
    try:
        parts = [_text(node, variables) for statement in template.tree.body for node in _printed(statement)]
    except _NotSimple:
        return None
    if all(isinstance(part, str) for part in parts):
        return pa.repeat(pa.scalar("".join(parts), _TEXT), count)
    if len(parts) == 1:
        return parts[0]
    operands = [pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in [*parts, ""]]
    return pc.binary_join_element_wise(*operands)


def _printed(statement: nodes.Node) -> list[nodes.Expr]:
    if not isinstance(statement, nodes.Output):
        raise _NotSimple
    return statement.nodes


def _text(node: nodes.Node, variables: Mapping[str, Any]) -> Any:
    if isinstance(node, nodes.TemplateData):
        return node.data
    if isinstance(node, nodes.Const) and isinstance(node.value, str):
        return node.value
    array = _value(node, variables)
    if not (array.type in (pa.string(), _TEXT) or pa.types.is_integer(array.type)):
        raise _NotSimple
    return array.cast(_TEXT)


def _value(node: nodes.Node | None, variables: Mapping[str, Any]) -> pa.Array:
    if isinstance(node, nodes.Name):
        array = variables.get(node.name)
    elif isinstance(node, nodes.Getattr):
        array = _item(_value(node.node, variables), node.attr)
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        array = _item(_value(node.node, variables), node.arg.value)
    elif isinstance(node, nodes.Filter) and node.name == "choose" and len(node.args) == 1:
        array = _choice(_value(node.node, variables), node.args[0])
    else:
        raise _NotSimple
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if not isinstance(array, pa.Array) or array.null_count:
        raise _NotSimple
    return array


def _item(array: pa.Array, key: Any) -> pa.Array:
    if pa.types.is_struct(array.type) and type(key) is str and (index := array.type.get_field_index(key)) >= 0:
        return array.field(index)
    is_list = pa.types.is_list(array.type) or pa.types.is_large_list(array.type)
    if is_list and type(key) is int and 0 <= key < pc.min(pc.list_value_length(array)).as_py():
        return array.values.take(array.offsets.to_numpy()[:-1] + key)
    raise _NotSimple


def _choice(positions: pa.Array, choices: nodes.Node) -> pa.Array:
    if not isinstance(choices, nodes.List | nodes.Tuple):
        raise _NotSimple
    texts = [item.value if isinstance(item, nodes.Const) else None for item in choices.items]
    if pa.types.is_boolean(positions.type):
        positions = positions.cast(pa.int8())
    if not pa.types.is_integer(positions.type) or not all(isinstance(text, str) for text in texts):
        raise _NotSimple
    extremes = pc.min_max(positions).as_py()
    if extremes["min"] < 0 or extremes["max"] >= len(texts):
        raise _NotSimple
    return pa.array(texts, _TEXT).take(positions)
