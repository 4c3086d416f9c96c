"""The Jinja sandbox of prompt and chat templates, which also limits the work and the memory of one rendering.

Three things are checked, and none of them depends on time:

- Steps: each turn of a loop and each call counts.
- Output: what the template writes adds up, and so does what ``sizes`` foresees of an operation before it runs.
- Values: what a template builds is measured before it can be used again, so that nothing doubles unseen.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from streamds.text.templates import sizes

MOST_STEPS = 10_000_000
MOST_CHARACTERS = 32_000_000
INPUT_FACTOR = 16  # Both limits rise by this much for each character of the input, so no row is too long.

_BUDGET = "\0budget"
_CALL_STEPS = 50
_CHARACTERS_A_STEP = 1000
_NEGLIGIBLE = 64  # Characters that an operation may add uncounted.
_MOST_UNMEASURED = 8  # The weight of an expression at which it is measured even if it is only written out.
_WEIGHTS: dict[type, int] = {nodes.Filter: 3, nodes.Call: 3}
_WEIGHTS |= dict.fromkeys((nodes.Add, nodes.Concat, nodes.List, nodes.Tuple, nodes.Dict), 1)
# Text written inside these goes to a variable first, where a template can do anything to it.
CAPTURING = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock, nodes.Block)
_METHOD = (BuiltinMethodType, MethodType)
_DICT_ATTRIBUTES = frozenset(dir(dict))


class OverLimit(jinja2.TemplateRuntimeError):
    """A rendering took more than its limits allow."""


class _Budget:
    """What is left to one rendering. The input is measured only when the fixed limits have run out."""

    steps = MOST_STEPS
    characters = largest = MOST_CHARACTERS

    def __init__(self, variables: dict[str, object]) -> None:
        self._unmeasured = variables.copy()

    def spend(self, steps: int = 0, characters: int = 0, largest: int = 0) -> None:
        self.steps -= steps
        self.characters -= characters
        if self.steps >= 0 and self.characters >= 0 and largest <= self.largest:
            return
        if self._unmeasured:
            given = [value for name, value in self._unmeasured.items() if not name.startswith("\0")]
            more, self._unmeasured = INPUT_FACTOR * sizes.size_of(given, sys.maxsize), {}
            self.largest += more
            self.spend(-more, -more, largest)
        elif self.steps < 0:
            raise OverLimit(f"it takes more than the limit of {MOST_STEPS:,} steps for one row. Check its loops")
        else:
            raise OverLimit(
                f"it makes more than the limit of {MOST_CHARACTERS:,} characters for one row. "
                "Check what it repeats, pads or joins"
            )


def _budget(context: Context) -> _Budget:
    """Made on first use, since most templates never need one."""
    slot = context.parent[_BUDGET]
    if not slot:
        slot.append(_Budget(context.parent))
    return slot[0]


def _foresee(context: Context, growth: int) -> None:
    if growth > _NEGLIGIBLE:
        _budget(context).spend(characters=growth)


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
def measured(context: Context, value: object) -> object:
    size = len(value) if type(value) is str else sizes.size_of(value, 2 * _CHARACTERS_A_STEP)
    if size > _CHARACTERS_A_STEP:
        budget = _budget(context)
        while (size := sizes.size_of(value, budget.largest)) > budget.largest:
            budget.spend(largest=size)  # This refuses it, unless the input earns a higher limit.
        budget.spend(size // _CHARACTERS_A_STEP)
    return value


@jinja2.pass_context
def _captured(context: Context, value: object) -> object:
    _budget(context).spend(characters=1 + sizes.size_of(value, MOST_CHARACTERS))
    return value


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=node.environment)


def _weight(node: nodes.Node) -> int:
    """About how often an expression may have multiplied the size of the values that it starts from."""
    if isinstance(node, nodes.Compare | nodes.Test | nodes.Not) or getattr(node, "name", None) == "_measured":
        return 0
    return _WEIGHTS.get(type(node), 0) + sum(map(_weight, node.iter_child_nodes()))


def _measure(node: nodes.Node) -> nodes.Expr:
    assert isinstance(node, nodes.Expr)
    return _through("_measured", node) if _weight(node) else node


class _Checker(NodeTransformer):
    """Adds the checks to a template. Plain output, such as a sum of a few texts, gets none."""

    def __init__(self) -> None:
        self._capturing = False

    def visit(self, node: nodes.Node, *args: object, **kwargs: object) -> nodes.Node:
        outer = self._capturing
        self._capturing = outer or isinstance(node, CAPTURING) or (isinstance(node, nodes.For) and node.recursive)
        self.generic_visit(node)
        self._capturing = outer
        match node:
            case nodes.For():
                node.iter = _through("_looped", _measure(node.iter))
            case nodes.Assign():
                node.node = _measure(node.node)
            case nodes.With():
                node.values = list(map(_measure, node.values))
            case nodes.Macro() | nodes.CallBlock():
                node.defaults = list(map(_measure, node.defaults))
            case nodes.Output() if outer:
                node.nodes = [_through("_captured", part) for part in node.nodes]
            case nodes.Call():  # A call is not wrapped here, since a call block needs its own as it is.
                node.args = list(map(_measure, node.args))
            case nodes.Keyword():
                node.value = _measure(node.value)
            case nodes.Expr() if _weight(node) >= _MOST_UNMEASURED and _stands_alone(node):
                return _measure(node)
        return node


def _stands_alone(node: nodes.Expr) -> bool:
    """False for what only its parent can compile: a slice, and the filters of a filter block."""
    while isinstance(node, nodes.Filter) and node.node is not None:
        node = node.node
    return not isinstance(node, nodes.Slice | nodes.Filter)


class _CheckedGenerator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        checked = copy.deepcopy(node, {id(self.environment): self.environment})  # Others read the tree as written.
        _Checker().visit(checked)
        super().visit_Template(checked, frame)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # What it holds can grow after it was measured.


_HARMLESS = frozenset({str, LoopContext, _Namespace})  # No public attribute of these but ``format`` needs a guard.


class Sandbox(ImmutableSandboxedEnvironment):
    """An environment whose templates keep to the limits. They must be rendered by ``generate``."""

    code_generator_class = _CheckedGenerator
    intercepted_binops = frozenset(sizes.OPERATORS)

    def __init__(self, *, filters: dict[str, Callable[..., object]], **options: Any) -> None:
        super().__init__(**options)
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]
        self.filters.update(filters, _looped=_looped, _measured=measured, _captured=_captured)
        for name, foresee in sizes.FILTERS.items():
            self.filters[name] = _foreseen(self.filters[name], foresee)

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
        _foresee(context, sizes.OPERATORS[operator](left, right))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: object, /, *args: object, **kwargs: object) -> object:
        # The sandbox hands out ``str.format`` in a wrapper.
        method = vars(function).get("__wrapped__") if isinstance(function, FunctionType) else function
        if isinstance(method, _METHOD) and isinstance(owner := method.__self__, (str, bytes, int)):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            if foresee := sizes.METHODS.get(method.__name__):
                args = _listed(args)
                _foresee(context, foresee(owner, *args, **kwargs))
            if isinstance(function, BuiltinMethodType):
                return function(*args, **kwargs)  # It needs none of the sandbox's slower care.
        elif isinstance(function, LoopContext):
            args = tuple(_looped(context, items) if isinstance(items, Iterable) else items for items in args)
            _budget(context).spend(_CALL_STEPS)
        elif isinstance(function, Macro | BlockReference):
            _budget(context).spend(_CALL_STEPS)
        return super().call(context, function, *args, **kwargs)


def _listed(args: tuple[object, ...]) -> tuple[object, ...]:
    """With a list for a first argument that is an iterator, which measuring would use up."""
    first = args[0] if args else None
    return args if type(first) in (str, list) or not isinstance(first, Iterator) else (list(first), *args[1:])


def _foreseen(function: Callable[..., object], foresee: Callable[..., int]) -> Callable[..., object]:
    """The filter, with its growth counted before it runs."""
    passed = getattr(getattr(function, "jinja_pass_arg", None), "name", None)

    def checked(context: Context, *args: object, **kwargs: object) -> object:
        args = _listed(args)
        _foresee(context, foresee(*args, **kwargs))
        if passed is None:
            return function(*args, **kwargs)
        return function(context.eval_ctx if passed == "eval_context" else context.environment, *args, **kwargs)

    return jinja2.pass_context(functools.wraps(function)(checked))
