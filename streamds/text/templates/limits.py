"""The Jinja sandbox of prompt and chat templates, which also stops a rendering that runs away.

It counts steps (each turn of a loop and each call of a macro) and characters (what is written, and what ``*`` and
``**`` make). Neither depends on time, so every machine refuses the same rows.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

MOST_STEPS = 10_000_000
MOST_CHARACTERS = 32_000_000
INPUT_FACTOR = 16  # Both limits rise by this much for each character of the input, so no row is too long.

_BUDGET = "\0budget"
_CALL_STEPS = 50
_ITEM = 16  # What an item of a list or a dict weighs beyond its own text.
_FREE_BITS = 256
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS = frozenset({str, LoopContext, Namespace})  # No public attribute of these but ``format`` needs a guard.


class OverLimit(jinja2.TemplateRuntimeError):
    """A rendering took more than its limits allow."""


class _Budget:
    """What is left to one rendering. The input is measured only when the fixed limits have run out."""

    steps = MOST_STEPS
    characters = MOST_CHARACTERS

    def __init__(self, variables: dict[str, object]) -> None:
        self._unmeasured = variables.copy()

    def spend(self, steps: int = 0, characters: int = 0) -> None:
        self.steps -= steps
        self.characters -= characters
        if self.steps >= 0 and self.characters >= 0:
            return
        if self._unmeasured:
            given = [value for name, value in self._unmeasured.items() if not name.startswith("\0")]
            more, self._unmeasured = INPUT_FACTOR * _size_of(given, sys.maxsize), {}
            self.spend(-more, -more)
        elif self.steps < 0:
            raise OverLimit(f"it takes more than the limit of {MOST_STEPS:,} steps for one row. Check its loops")
        else:
            raise OverLimit(
                f"it makes more than the limit of {MOST_CHARACTERS:,} characters for one row. Check what it repeats"
            )


def _budget(context: Context) -> _Budget:
    """Made on first use, since most templates never need one."""
    slot = context.parent[_BUDGET]
    if not slot:
        slot.append(_Budget(context.parent))
    return slot[0]


def _size_of(value: object, most: int) -> int:
    """About the length of the value as text. Measuring stops once it is over ``most``."""
    size, waiting = 0, [value]
    while waiting and size <= most:
        item = waiting.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, list | tuple | dict):
            size += _ITEM * len(item)
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def _growth(operator: str, left: object, right: object) -> int:
    """The characters that ``*`` or ``**`` would make."""
    if isinstance(left, int) and isinstance(right, int):
        if operator == "*":
            bits = left.bit_length() + right.bit_length()
        else:
            bits = left.bit_length() * right if abs(left) > 1 else 0
        # Multiplying takes time that grows faster than the digits, so a long number weighs far more than its text.
        return bits * bits // _FREE_BITS if bits > _FREE_BITS else 0
    times, repeated = (left, right) if isinstance(left, int) else (right, left)
    return max(times, 0) * _size_of(repeated, MOST_CHARACTERS) if isinstance(times, int) else 0


def generate(template: jinja2.Template, variables: dict[str, object]) -> Iterator[str]:
    """``template.generate`` within the limits, less its copying of globals, which ``variables`` must hold."""
    variables[_BUDGET] = []
    context = Context(template.environment, variables, None, template.blocks)
    written = 0
    for chunk in template.root_render_func(context):
        written += len(chunk)
        if written > 65_536:
            _budget(context).spend(characters=written)
            written = 0
        yield chunk


@jinja2.pass_context
def _looped(context: Context, items: Iterable[object]) -> Iterable[object]:
    listed = items if isinstance(items, (list, range, str)) else list(items)
    _budget(context).spend(len(listed))
    return listed


@jinja2.pass_context
def _captured(context: Context, value: object) -> object:
    _budget(context).spend(characters=1 + _size_of(value, MOST_CHARACTERS))
    return value


def captures(node: nodes.Node) -> bool:
    """Whether text that is written inside the node goes to a variable first, and not to the output."""
    kinds = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock, nodes.Block)
    return isinstance(node, kinds) or (isinstance(node, nodes.For) and node.recursive)


def _add_counting(node: nodes.Node, is_captured: bool) -> None:
    """Pass the items of each loop, and the text that ``generate`` will not see written, through a counting filter."""

    def through(name: str, value: nodes.Node) -> nodes.Filter:
        return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno, environment=value.environment)

    for child in node.iter_child_nodes():
        _add_counting(child, is_captured or captures(node))
    if isinstance(node, nodes.For):
        node.iter = through("_looped", node.iter)
    elif isinstance(node, nodes.Output) and is_captured:
        node.nodes = [through("_captured", part) for part in node.nodes]


class _CountingGenerator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        _add_counting(node, False)
        super().visit_Template(node, frame)


class Sandbox(ImmutableSandboxedEnvironment):
    """An environment whose templates keep to the limits. They must be rendered by ``generate``."""

    code_generator_class = _CountingGenerator
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, *, filters: dict[str, Callable[..., object]], **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]  # Its text is random.
        self.filters.update(filters, _looped=_looped, _captured=_captured)

    def getattr(self, obj: object, attribute: str) -> object:
        # These short cuts find what the sandbox would, and save more time than the limits cost.
        kind = type(obj)
        if isinstance(obj, dict):
            if kind is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
                return obj[attribute]
        elif kind in _HARMLESS and not attribute.startswith(("_", "format")):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: object, right: object) -> object:
        _budget(context).spend(characters=_growth(operator, left, right))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: object, /, *args: object, **kwargs: object) -> object:
        if isinstance(function, BuiltinMethodType) and type(function.__self__) is str:
            # It needs none of the sandbox's slower care. ``str.format`` does, and the sandbox has wrapped it.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        if isinstance(function, LoopContext):
            args = tuple(_looped(context, items) if isinstance(items, Iterable) else items for items in args)
            _budget(context).spend(_CALL_STEPS)
        elif isinstance(function, Macro | BlockReference):
            _budget(context).spend(_CALL_STEPS)
        return super().call(context, function, *args, **kwargs)
