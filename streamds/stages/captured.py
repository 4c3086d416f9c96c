"""A user's function runs long after its verb was called, but is to see its variables as they were then."""

import dis
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from streamds.concurrency.forking import cached_property

Namespace = dict[str, Any]
_GONE = object()


class Captured:
    """Notes the global and enclosing variables that a function reads, and those of the functions that it calls.

    Objects are not copied. A variable that one of these functions assigns to, or that is unbound, stays shared.

    >>> name = "first"
    >>> captured = Captured(lambda: name)
    >>> name = "second"
    >>> captured.function()
    'first'
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.given = function
        self._functions: set[FunctionType] = set()
        self._cells: dict[int, tuple[CellType, object]] = {}
        self._globals: dict[tuple[int, str], tuple[Namespace, object]] = {}
        is_object = isinstance(type(function).__call__, FunctionType)
        self._called = function.__call__ if is_object else function  # type: ignore[operator]
        self._note(self._called)
        self._assigned: list[tuple[Namespace, str]] = []
        for each in self._functions:
            for name in _names(each.__code__, "STORE_GLOBAL", "DELETE_GLOBAL"):
                self._assigned.append((each.__globals__, name))
                self._globals.pop((id(each.__globals__), name), None)
            for name, cell in _closure(each):
                if name in _names(each.__code__, "STORE_DEREF", "DELETE_DEREF"):
                    self._cells.pop(id(cell), None)

    def _note(self, value: object, module: Namespace | None = None) -> None:
        """A function that is reached by a global name counts only in the same module, so libraries are not walked."""
        if isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._note(part, module)
        elif isinstance(value, MethodType):
            self._note(value.__func__, module)
        if not isinstance(value, FunctionType) or value in self._functions:
            return
        if module is not None and value.__globals__ is not module:
            return
        self._functions.add(value)
        for _, cell in _closure(value):
            if (held := _contents(cell)) is not _GONE:
                self._cells[id(cell)] = cell, held
                self._note(held)
        namespace = value.__globals__
        for name in _names(value.__code__, "LOAD_GLOBAL"):
            if name in namespace:
                self._globals[id(namespace), name] = namespace, namespace[name]
                self._note(namespace[name], namespace)

    @property
    def function(self) -> Callable[..., Any]:
        """The function itself until one of its variables is bound anew, and from then on a copy with the old ones."""
        if any(_contents(cell) is not held for cell, held in self._cells.values()) or any(
            namespace.get(name, _GONE) is not held for (_, name), (namespace, held) in self._globals.items()
        ):
            return self._copy
        return self.given

    @cached_property
    def _copy(self) -> Callable[..., Any]:
        cells = {key: CellType() for key in self._cells}
        layers = {id(each.__globals__): _Layer(each.__globals__) for each in self._functions}
        copies = {}
        for each in self._functions:
            closure = tuple(cells.get(id(cell), cell) for _, cell in _closure(each))
            made = copies[each] = FunctionType(each.__code__, layers[id(each.__globals__)], None, None, closure)
            made.__defaults__, made.__kwdefaults__, made.__dict__ = each.__defaults__, each.__kwdefaults__, vars(each)

        def copied(value: Any) -> Any:
            if type(value) is partial:
                keywords = {name: copied(each) for name, each in value.keywords.items()}
                return partial(copied(value.func), *map(copied, value.args), **keywords)
            if isinstance(value, MethodType):
                return MethodType(copied(value.__func__), value.__self__)
            return copies.get(value, value) if isinstance(value, FunctionType) else value

        for key, (_, held) in self._cells.items():
            cells[key].cell_contents = copied(held)
        for (key, name), (_, held) in self._globals.items():
            layers[key][name] = copied(held)
        function, assigned = copied(self._called), [(layers[id(namespace)], name) for namespace, name in self._assigned]
        return partial(_sharing, function, assigned) if assigned else function

    def __reduce__(self) -> tuple[object, ...]:
        function = self.function
        return Captured, (function.args[0] if getattr(function, "func", None) is _sharing else function,)  # type: ignore[attr-defined]


class _Layer(dict[str, Any]):
    """The globals of a copied function. A name that it lacks is looked up in the module."""

    def __init__(self, module: Namespace) -> None:
        # The interpreter reads some of the module's own names without asking ``__missing__``.
        super().__init__({name: module[name] for name in list(module) if name.startswith("__")})
        self.module = module

    def __missing__(self, name: str) -> object:
        return self.module[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.module


def _sharing(function: Callable[..., Any], assigned: list[tuple[_Layer, str]], *arguments: object) -> Any:
    """Call a copied function, and move the globals that it has assigned to into their module."""
    try:
        return function(*arguments)
    finally:
        for layer, name in assigned:
            with suppress(KeyError):
                layer.module[name] = layer.pop(name)


def _closure(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _GONE


@lru_cache(4096)
def _names(code: CodeType, *operations: str) -> set[str]:
    """The names to which this code, or any that is defined in it, applies one of these operations."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    return own.union(*(_names(inner, *operations) for inner in code.co_consts if isinstance(inner, CodeType)))
