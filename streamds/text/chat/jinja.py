"""Chat templates, run as transformers runs them, while noting which text was written for which message."""

import datetime as dt
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate
from typing import NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from streamds.errors import StreamdsError
from streamds.text.chat.blanks import Blank, captured, written
from streamds.text.templates.jinja import to_json
from streamds.text.templates.limits import Sandbox, captures, generate

Message = dict[str, object]  # One turn, as templates take it: "role", "content", and whatever else the data has.
Tools = list[dict[str, object]] | None  # The JSON schemas of the functions that the assistant may call.
Range = tuple[int, int]

_TRACE = "\0trace"
_TAG_OPENS, _TAG_CLOSES, _LOOP_BEGINS, _LOOP_ENDS = "\0tag", "\0endtag", "\0for", "\0endfor"


def _event(what: nodes.Expr | str) -> nodes.ExprStmt:
    value = nodes.Const(what) if isinstance(what, str) else what
    return nodes.ExprStmt(nodes.Filter(value, "_trace", [], [], None, None))


@jinja2.pass_context
def _trace(context: Context, what: object) -> None:
    chunks, events = context[_TRACE]
    events.append((len(chunks), what))


class _GenerationTag(Extension):
    """``{% generation %}``, with which a template marks what the assistant wrote."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Tracer(NodeTransformer):
    """Makes generation tags, and each turn of a loop, report how much has been written so far."""

    def visit(self, node: nodes.Node, *args: object, **kwargs: object) -> nodes.Node | list[nodes.Node]:
        if captures(node):
            return node
        self.generic_visit(node)
        if isinstance(node, nodes.Scope):
            return [_event(_TAG_OPENS), node, _event(_TAG_CLOSES)]
        if isinstance(node, nodes.For) and isinstance(node.target, nodes.Name):
            node.body.insert(0, _event(nodes.Name(node.target.name, "load")))
            return [_event(_LOOP_BEGINS), node, _event(_LOOP_ENDS)]
        return node


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_trim = jinja2.filters.do_trim
_JINJA = Sandbox(
    filters={
        "_trace": _trace,
        "tojson": to_json,
        "trim": lambda value, chars=None: value.strip(chars) if type(value) is Blank else _trim(value, chars),
    },
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=written,
    extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
)
_JINJA.concat = captured  # type: ignore[assignment]  # Jinja passes the result on as it would any value.
_JINJA.tests["string"] = lambda value: isinstance(value, str | Blank)
_JINJA.globals["raise_exception"] = _raise_exception


class Rendering:
    """A conversation's text, and the ranges of characters in it that the template's structure marks out."""

    def __init__(self, chunks: list[str], events: list[tuple[int, object]]) -> None:
        self.text = "".join(chunks)
        positions = list(accumulate(map(len, chunks), initial=0))
        self._events = [(positions[count], what) for count, what in events]

    def tagged(self) -> list[Range]:
        """What each pair of generation tags encloses."""
        ranges, start = [], 0
        for position, what in self._events:
            if type(what) is str and what == _TAG_OPENS:
                start = position
            elif type(what) is str and what == _TAG_CLOSES:
                ranges.append((start, position))
        return ranges

    def looped(self, messages: list[Message]) -> dict[int, Range]:
        """By message, the most that one turn of a loop wrote for it."""
        numbers = {id(message): number for number, message in enumerate(messages)}
        ranges: dict[int, Range] = {}
        loops: list[tuple[int, int | None]] = []  # Of those under way: where the turn began, and for which message.
        for position, what in self._events:
            name = what if type(what) is str else None
            if name == _LOOP_BEGINS:
                loops.append((position, None))
            elif name not in (_TAG_OPENS, _TAG_CLOSES):
                start, number = loops.pop()
                if number is not None:
                    known = ranges.setdefault(number, (start, position))
                    if position - start > known[1] - known[0]:
                        ranges[number] = (start, position)
                if name != _LOOP_ENDS:
                    loops.append((position, numbers.get(id(what))))
        return ranges


@lru_cache(maxsize=32)
def _compiled(source: str) -> tuple[jinja2.Template, set[str]]:
    """The template, and the names of the variables that it reads."""
    try:
        tree = _JINJA.parse(source)
        _Tracer().generic_visit(tree)
        tree.set_lineno(1).set_environment(_JINJA)
        names = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        return _JINJA.from_string(tree), names
    except jinja2.TemplateSyntaxError as error:
        raise StreamdsError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None


class ChatJinja:
    """A compiled chat template."""

    def __init__(self, source: str, variables: Mapping[str, object], now: dt.datetime) -> None:
        self._template, self.names = _compiled(source)
        self._variables = {**_JINJA.globals, "strftime_now": now.strftime, "documents": None, **variables}

    def render(self, messages: list[Message], tools: Tools = None, add_generation_prompt: bool = False) -> Rendering:
        chunks: list[str] = []
        events: list[tuple[int, object]] = []
        variables: dict[str, object] = {
            **self._variables,
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            _TRACE: (chunks, events),
        }
        for chunk in generate(self._template, variables):
            chunks.append(chunk)  # One at a time, since events count them.
        return Rendering(chunks, events)
