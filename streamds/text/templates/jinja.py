"""Prompt templates: sandboxed Jinja in which nothing missing ever turns into text."""

import copy
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError, suggest
from streamds.hashing import derive
from streamds.text.templates.limits import Sandbox, generate

# Not Jinja globals, so that a column with one of these names is still seen to be read.
_HELPERS = ("range", "dict", "namespace", "cycler", "joiner", "zip")
LIST_CHANGES = ("append", "extend", "insert", "pop", "remove", "reverse", "sort")
_DRAWS = "\0draws"


class _DataSandbox(Sandbox):
    """A sandbox in which ``record.items`` is the record's field of that name, if it has one."""

    def getattr(self, obj: object, attribute: str) -> object:
        if type(obj) is dict and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    **options: Any,
) -> str:
    """Plain JSON. Jinja's own filter escapes HTML, which no model should see."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, default=_null_as_none, **options
    )


class _Null:
    """Stands for None inside a template: it can be tested, but no filter or operator can spell it "None"."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise jinja2.UndefinedError(
            f"{self.name!r} is null where a value is needed. "
            f"Filter such rows out, or give a fallback, as in {{{{ {self.name} | default('') }}}}"
        )

    __str__ = __format__ = __iter__ = __len__ = __getitem__ = __add__ = __radd__ = __int__ = __float__ = _refuse

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Null)

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        return "None"


def _null_as_none(value: object) -> None:
    if not isinstance(value, _Null):
        str(value)  # For an undefined name, this raises the error that explains it.
        raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


def _guarded(value: object, name: str) -> object:
    """The value with a ``_Null`` for each None in it, at any depth."""
    if value is None:
        return _Null(name)
    if type(value) is dict:
        return {key: item if type(item) is str else _guarded(item, f"{name}.{key}") for key, item in value.items()}
    if type(value) is list:
        return [item if type(item) is str else _guarded(item, f"{name}[{n}]") for n, item in enumerate(value)]
    return value


def _printable(value: object) -> object:
    if type(value) is str or isinstance(value, jinja2.Undefined):
        return value
    if value is None:
        raise jinja2.UndefinedError("an expression gives None where text is needed")
    if isinstance(value, bytes):
        raise TypeError("a value is bytes, not text. Decode it, as in {{ name.decode() }}")
    if callable(value):
        raise jinja2.UndefinedError(f"{getattr(value, '__name__', value)!r} is a method here, not a field")
    if isinstance(value, Iterator):
        raise TypeError("a filter gives a sequence where text is needed. End it with '| join' or '| list'")
    return value


def _choose(index: object, choices: Sequence[object]) -> object:
    # Unlabelled rows often hold -1, which Python would quietly take for the last choice.
    if isinstance(index, _Null | jinja2.Undefined):
        str(index)  # Raises the error that explains it.
    if not hasattr(index, "__index__") or not 0 <= index.__index__() < len(choices):
        raise jinja2.UndefinedError(f"{index!r} is not a position in {list(choices)}. Filter such rows out")
    return choices[index.__index__()]


@jinja2.pass_context
def _random(context: Context, choices: Iterable[object]) -> object:
    key, calls = context[_DRAWS]
    if not (choices := list(choices)):
        raise jinja2.UndefinedError("there is nothing to choose from in an empty list. Filter such rows out")
    return choices[derive(key, next(calls)) % len(choices)]


def _most_frequent(items: Iterable[object]) -> list[object]:
    """All the items that tie for being the most frequent."""
    counts = Counter(items)
    most = max(counts.values(), default=0)
    return [item for item, times in counts.items() if times == most]


@jinja2.pass_context  # Without this, Jinja would call it while compiling.
def _change(context: Context, items: object, method: str, *arguments: object, **options: object) -> object:
    """Call one of ``LIST_CHANGES``, which the sandbox refuses. A template has copies of the row's lists."""
    if type(items) is not list or method not in LIST_CHANGES:
        raise TypeError(f"{method} changes only a list")
    # What goes in is copied, since a list that held itself could never be measured.
    return getattr(items, method)(*copy.deepcopy(arguments), **options)


def _default(value: object, default_value: object = "", boolean: bool = False) -> object:
    missing = isinstance(value, _Null | jinja2.Undefined) or (boolean and not value)
    return default_value if missing else value


class _Undefined(jinja2.StrictUndefined):
    __slots__ = ()
    __repr__ = jinja2.StrictUndefined.__str__  # Or it would be printed as part of a list.


_JINJA = _DataSandbox(
    filters={
        "tojson": to_json,
        "random": _random,
        "choice": _random,
        "most_frequent": _most_frequent,
        "default": _default,
        "d": _default,
        "choose": _choose,
        "_change": _change,
    },
    undefined=_Undefined,
    keep_trailing_newline=True,
    finalize=_printable,
    extensions=["jinja2.ext.loopcontrols"],
)
_JINJA.globals["zip"] = lambda *lists: list(zip(*lists, strict=False))
_GLOBALS = {name: _JINJA.globals[name] for name in _HELPERS}
_JINJA.globals.clear()
_JINJA.tests["none"] = lambda value: value is None or isinstance(value, _Null)


class _Rewriter(NodeTransformer):
    """Turns label names into constants, ``row['a b']`` into a variable, and ``[...][label]`` into a checked choice."""

    def __init__(self, label_names: Mapping[str, Sequence[str]], row_is_taken: bool) -> None:
        self.label_names = label_names
        self.row_is_taken = row_is_taken
        self.aliases: dict[str, str] = {}
        self.labels_used: dict[str, list[str]] = {}

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        owner, index = node.node, node.arg
        if isinstance(owner, nodes.Name) and owner.name == "row" and not self.row_is_taken:
            if not isinstance(index, nodes.Const):
                raise StreamdsError("row[...] takes a column's name in quotes.")
            alias = f"_column_{len(self.aliases)}"
            self.aliases[alias] = str(index.value)
            return nodes.Name(alias, "load", lineno=node.lineno)
        if isinstance(owner, nodes.List | nodes.Tuple) and isinstance(
            index, nodes.Name | nodes.Getattr | nodes.Getitem
        ):
            return nodes.Filter(index, "choose", [owner], [], None, None, lineno=node.lineno)
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.name not in ("label_name", "label_names"):
            return node
        column = self._last_name(node.node)
        if column not in self.label_names:
            raise StreamdsError(
                f"The column {column!r} has no label names. Store them when converting, or write them out, as in "
                f"{{{{ ['no', 'yes'][{column}] }}}}. {suggest(column, self.label_names)}"
            )
        self.labels_used[column] = list(self.label_names[column])
        names = nodes.List([nodes.Const(name) for name in self.label_names[column]])
        if node.name == "label_names":
            return names.set_lineno(node.lineno)
        return nodes.Filter(node.node, "choose", [names], [], None, None).set_lineno(node.lineno)

    def _last_name(self, node: nodes.Node | None) -> str:
        if isinstance(node, nodes.Name):
            return self.aliases.get(node.name, node.name)
        if isinstance(node, nodes.Getattr):
            return node.attr
        if isinstance(node, nodes.Getitem):
            is_field = isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str)
            return node.arg.as_const() if is_field else self._last_name(node.node)
        raise StreamdsError("label_name and label_names must follow a column, as in {{ label | label_name }}.")


class Template:
    """One template, checked when it is made.

    >>> Template("{{ ['no', 'yes'][label] }}").render({"label": 1})
    'yes'
    """

    has_one_text = True  # Its result is just the text that ``tree`` writes.
    fits_every_row = True  # If not, ask ``fits``.

    def __init__(
        self, source: str, columns: Collection[str] = (), label_names: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self.source = source
        self._columns = tuple(columns)
        try:
            tree = self._parse(source)
            assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
            rewriter = _Rewriter(label_names or {}, "row" in assigned or "row" in columns)
            self.tree: nodes.Template = rewriter.visit(tree).set_environment(_JINJA)
            variables = sorted(meta.find_undeclared_variables(self.tree))
        except jinja2.TemplateSyntaxError as error:
            raise StreamdsError(f"{self} is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except StreamdsError as error:
            raise StreamdsError(f"{self} cannot be used. {error}") from None
        self.label_names = rewriter.labels_used
        # From each variable to its column.
        self.inputs = {name: rewriter.aliases.get(name) or self._column_of(name) for name in variables}
        optional = {*assigned, *_HELPERS, *self._tested_for_presence()}
        self.required = [column for name, column in self.inputs.items() if name not in optional]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.source, self._columns, self.label_names)

    def __str__(self) -> str:
        return f"The template {self.source if len(self.source) <= 120 else self.source[:117] + '...'!r}"

    def _parse(self, source: str) -> nodes.Template:
        return _JINJA.parse(source)

    def _column_of(self, name: str) -> str:
        return name

    def _tested_for_presence(self) -> Iterator[str]:
        for node in self.tree.find_all((nodes.Filter, nodes.Test)):
            assert isinstance(node, nodes.Filter | nodes.Test)
            if node.name in ("default", "d", "defined", "undefined") and isinstance(node.node, nodes.Name):
                yield node.node.name

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return _JINJA.from_string(copy.deepcopy(self.tree, {id(_JINJA): _JINJA}))  # Compiling changes a tree.

    def fits(self, row: Mapping[str, object], key: int) -> bool:
        """Whether the template has a prompt for this row."""
        return True

    def render(self, row: Mapping[str, object], key: int = 0) -> object:
        """The field's value for one row. ``key`` decides what the ``random`` filter draws."""
        return self.text(row, key)

    def text(self, row: Mapping[str, object], key: int) -> str:
        variables: dict[str, object] = {**_GLOBALS, _DRAWS: (key, count())}
        for name, column in self.inputs.items():
            if column in row:
                variables[name] = _guarded(row[column], column)
            elif name != column:
                variables[name] = _Undefined(name=column)
        return "".join(generate(self._compiled, variables))
