"""The form in which a chat template wants each thing, learnt by rendering small conversations of our own (probes)."""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from streamds.concurrency.forking import cached_property
from streamds.text.chat.jinja import ChatJinja, Message, Tools
from streamds.text.chat.pieces import REASONING_KEYS, TAG

_SOUGHT = "Sought"
_SPELLED = "Spelled"  # It comes out only if a template prints a part as it would any dict.
_CALL_ID = "probe0000"  # Mistral's templates insist on nine characters.
_ARGUMENTS = {"key": "Argument"}
_TOOL: dict[str, object] = {
    "name": "probe",
    "description": "Probe.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Probe."}}},
}


class RoleForm(NamedTuple):
    """How a template takes the content of one role. Both are False if it fails on that role."""

    takes_text: bool
    takes_parts: bool
    is_left_out: bool  # The template passes over such messages in silence.


class CallForm(NamedTuple):
    """How a template takes a call of a tool."""

    no_content: object = ""  # The content of a message that only calls tools.
    takes_object: bool = True  # As arguments.
    takes_text: bool = False  # As arguments. It then writes them just as it would an object, and not in quotes.
    layouts: tuple[bool, ...] = (True,)  # For each layout that it takes, whether that has a "function" around a call.
    shows_arguments: bool = True


def as_parts(text: str) -> list[object]:
    return [{"type": "text", "text": text}]


def nested(function: dict[str, object]) -> dict[str, object]:
    """A call, or a tool's schema, in OpenAI's layout."""
    return {"type": "function", "function": function}


class Forms:
    """Each question is put to the template once."""

    def __init__(self, jinja: ChatJinja, source: str) -> None:
        self._jinja, self.source = jinja, source
        self.words = frozenset(re.findall(r"\w+", source))
        self.tools: Tools = None  # Those of each probe. A template made for the use of tools may fail without any.
        question = [_message("user", "Probe.", in_parts=False)]
        if "tools" in jinja.names and self._text(question) is None and self._text(question, [nested(_TOOL)]):
            self.tools = [nested(_TOOL)]
        self.role = cache(self._role)
        self.shows_part = cache(self._shows_part)

    def _text(self, messages: list[Message], tools: Tools = None) -> str | None:
        """None if the template raises, as it then will for a real conversation."""
        try:
            return self._jinja.render(messages, tools or self.tools).text
        except Exception:
            return None

    def _shows(self, messages: list[Message], tools: Tools = None) -> bool | None:
        text = self._text(messages, tools)
        return None if text is None else _SOUGHT in text and _SPELLED not in text

    def names_role(self, name: str) -> bool:
        """Whether the template's source compares something with this name, or lists it."""
        mention = rf"""(==|\[|,)\s*['"]{re.escape(name)}['"]"""
        return name not in ("role", "content") and re.search(mention, self.source) is not None

    @cached_property
    def _in_parts(self) -> dict[str, bool]:
        """Whether the probes' questions and answers must be given as parts."""
        for wanted in product((False, True), repeat=2):
            choice = dict(zip(("user", "assistant"), wanted, strict=True))
            text = self._text([_message(role, f"{_SOUGHT}{role}", in_parts) for role, in_parts in choice.items()])
            if text and all(f"{_SOUGHT}{role}" in text for role in choice):
                return choice
        return {}

    def say(self, role: str, text: str) -> Message:
        """A message for a probe."""
        if role in ("user", "assistant"):
            return _message(role, text, self._in_parts.get(role, False))
        return _message(role, text, self.role(role).takes_parts and not self.role(role).takes_text)

    def exchanges(self, count: int) -> list[Message]:
        """So many questions, each with an answer."""
        return [self.say(role, f"Probe{number}.") for number, role in enumerate(["user", "assistant"] * count)]

    def call(self, name: str = "probe") -> Message:
        """An answer for a probe, which calls a tool."""
        form = self.calls or CallForm()
        return _call(form.no_content, name, form.takes_object, form.layouts[0])

    def result(self) -> Message:
        return {**self.say("tool", "Result."), "name": "probe", "tool_call_id": _CALL_ID}

    def _settings_of(self, role: str, content: object) -> Iterator[list[Message]]:
        """Conversations with this message in each place where its role may belong."""
        message: Message = {"role": role, "content": content, "name": "probe", "tool_call_id": _CALL_ID}
        exchanges = self.exchanges(2)
        yield [*exchanges, message]
        yield [exchanges[0], message] if role == "assistant" else [exchanges[0], self.call(), message]
        if role != "tool":  # A tool's result never opens a conversation.
            yield [message, *exchanges[1:]] if role == "user" else [message, *exchanges]
        if role in ("system", "developer"):  # Some templates write a system prompt only into a last question.
            yield [message, exchanges[0]]

    def _role(self, role: str) -> RoleForm:
        text, parts = (
            [self._shows(probe) for probe in self._settings_of(role, content)]
            for content in (_SOUGHT, [{"type": "text", "text": _SOUGHT, "probe": _SPELLED}])
        )
        return RoleForm(any(text), any(parts), is_left_out=set(text) == {False} and not any(parts))

    def _shows_part(self, role: str, kind: str) -> bool | None:
        """Whether a part of this type, such as "image", changes the text. None if the template raises."""
        plain = as_parts(_SOUGHT)
        probes = (self._settings_of(role, content) for content in (plain, [{"type": kind, kind: "Probe."}, *plain]))
        texts = [(self._text(without), self._text(having)) for without, having in zip(*probes, strict=True)]
        verdicts = [without != having for without, having in texts if having is not None]
        return any(verdicts) if verdicts else None

    @cached_property
    def calls(self) -> CallForm | None:
        """None if the template would leave tool calls out."""
        question, passed_over = self.say("user", "Probe."), False
        for no_content, is_nested in product((self.say("assistant", "")["content"], None), (True, False)):
            as_object, as_text = (
                self._text([question, _call(no_content, _SOUGHT, in_object, is_nested)]) for in_object in (True, False)
            )
            if _SOUGHT not in f"{as_object}{as_text}":
                passed_over |= as_object is not None or as_text is not None
                continue
            written, text = as_object or "", as_text or ""
            takes_object = _ARGUMENTS["key"] in written and repr(_ARGUMENTS) not in written
            is_alike = text.replace(" ", "") == written.replace(" ", "")
            takes_text = json.dumps(_ARGUMENTS) in text and (is_alike or not takes_object)
            shows_arguments = takes_object or takes_text
            takes_object = takes_object or not takes_text
            other = self._text([question, _call(no_content, _SOUGHT, takes_object, not is_nested)]) or ""
            takes_other = _SOUGHT in other and repr(_SOUGHT) not in other  # Some print an unknown call as Python does.
            layouts = (is_nested, not is_nested) if takes_other else (is_nested,)
            return CallForm(no_content, takes_object, takes_text, layouts, shows_arguments)
        return CallForm() if "tool_calls" in self.source and not passed_over else None

    @cached_property
    def tool_layouts(self) -> tuple[bool, ...]:
        """As ``CallForm.layouts``, for the schemas of tools. Empty if the template has no place for them."""
        return tuple(is_nested for is_nested in (True, False) if self._shows_tool("name", is_nested))

    @cached_property
    def describes_tools(self) -> bool:
        return any(self._shows_tool("description", is_nested) for is_nested in self.tool_layouts)

    def _shows_tool(self, key: str, is_nested: bool) -> bool:
        tool, exchange = {**_TOOL, key: _SOUGHT}, self.exchanges(1)
        probes = (exchange, exchange[:1], [self.say("system", "Probe."), *exchange])
        return any(self._shows(probe, [nested(tool) if is_nested else tool]) for probe in probes)

    def turn_markers(self, special_pattern: str) -> set[str]:
        """The tags and special tokens that are written around plain messages, and between a call and its result.

        Those of reasoning and of lists of functions, and any that it looks for in a message, are the data's to write.
        """
        exchanges, called = self.exchanges(2), [self.say("user", "Probe."), self.call()]
        probes = (exchanges[:1], exchanges[:2], exchanges, [self.say("system", "Probe."), *exchanges])
        found = set(re.findall(f"{special_pattern}|{TAG}", "".join(self._text(probe) or "" for probe in probes)))
        call, result = (
            re.findall(special_pattern, self._text(each) or "") for each in (called, [*called, self.result()])
        )
        found |= {*call[-1:], *set(result).difference(call)}
        sought = re.findall(r"""split\(['"](.+?)['"]|['"]([^'"\s]+)['"] (?:not )?in\b""", self.source)
        return {each for each in found if not re.search("(?i)think|functions", each)}.difference(*sought)

    @cached_property
    def reasoning_keys(self) -> list[str]:
        """The names under which the template looks for an answer's reasoning."""
        question, answer = self.exchanges(1)
        return [
            key
            for key in REASONING_KEYS
            if any(self._shows([question, {**message, key: _SOUGHT}]) for message in (answer, self.call()))
        ]


def _message(role: str, text: str, in_parts: bool) -> Message:
    return {"role": role, "content": as_parts(text) if in_parts else text}


def _call(content: object, name: str, in_object: bool, is_nested: bool) -> Message:
    function: dict[str, object] = {"name": name, "arguments": _ARGUMENTS if in_object else json.dumps(_ARGUMENTS)}
    call = {**(nested(function) if is_nested else function), "id": _CALL_ID}
    return {"role": "assistant", "content": content, "tool_calls": [call]}
