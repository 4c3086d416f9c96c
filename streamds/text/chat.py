"""A conversation as text, through a chat template, with the ranges of it that the assistant wrote."""

import datetime as dt
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from streamds.errors import StreamdsError
from streamds.text.chat_jinja import ChatJinja, Message, Range, Rendering

TRAIN_ON = ("assistant", "last", "all")

# Templates that print the date get this one. With the real clock, a run resumed the next day would change.
DEFAULT_NOW = "2025-01-01"

_PROBE = [{"role": role, "content": f"Probe{number}."} for number, role in enumerate(["user", "assistant"] * 2)]

# Finds the text of each of the assistant's turns, perhaps with a header before it and a separator after it.
Finder = Callable[[Rendering, list[Message], Any], list[Range]]


class ChatSettings(NamedTuple):
    variables: dict[str, Any]  # The special tokens by role, and the user's options.
    special_tokens: tuple[str, ...]
    train_on: str | None  # None: the conversation ends with the assistant's header, for the model to go on from.


class _Habits(NamedTuple):
    """What a template writes around an answer, learnt from a conversation of our own."""

    find: Finder
    headers: list[str]  # Longest first.
    tails: list[tuple[str, int]]  # What follows an answer, and how much of it comes after the stop token.


class ChatTemplate:
    def __init__(self, source: str, settings: ChatSettings) -> None:
        self.source, self.settings = source, settings
        try:
            now = dt.datetime.fromisoformat(settings.variables.get("now", DEFAULT_NOW))
        except (TypeError, ValueError):
            raise StreamdsError(f'chat_options["now"] must be a date such as "{DEFAULT_NOW}".') from None
        self.jinja = ChatJinja(source, settings.variables, now)
        self.shows_tools = "tools" in self.jinja.names
        self.shows_tool_calls = "tool_calls" in source
        self.takes_parts = re.search(r"""\.text\b|['"]text['"]""", source) is not None
        self._shown_roles: dict[str, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatTemplate, (self.source, self.settings)

    def render(self, messages: list[Message], tools: Any = None) -> tuple[str, list[Range]]:
        """The text, and the ranges of characters to train on."""
        train_on = self.settings.train_on
        rendering = self.jinja.render(messages, tools, add_generation_prompt=train_on is None)
        text = rendering.text
        if train_on is None or train_on == "all":
            return text, [(0, len(text))] if train_on else []
        turns = self._habits.find(rendering, messages, tools)
        return text, [self._answer(text, *turn) for turn in (turns[-1:] if train_on == "last" else turns)]

    def shows(self, role: str) -> bool:
        """False if the template passes over messages of this role in silence."""
        if role not in self._shown_roles:
            message = {"role": role, "content": "Probe4."}
            try:
                probe = [message, *_PROBE] if role in ("system", "developer") else [*_PROBE, message]
                self._shown_roles[role] = "Probe4." in self.jinja.render(probe).text
            except Exception:  # Then it is not silent, and will speak for itself about a real conversation.
                self._shown_roles[role] = True
        return self._shown_roles[role]

    def _answer(self, text: str, start: int, stop: int) -> Range:
        """A turn without the header that prompts it, up to the end of its stop token."""
        headers, tails = self._habits.headers, self._habits.tails
        header = next((header for header in headers if text.startswith(header, start, stop)), None)
        start += len(_shared_start(headers[-1], text[start:stop]) if header is None else header)
        for tail, after_stop in tails:
            if tail.strip() and text.endswith(tail, start, stop):
                return start, stop - after_stop
        if any(tail.strip() for tail, _ in tails):  # Ended in some other way, as tool calls may be.
            stop = start + len(text[start:stop].rstrip())
        closing = self._closing.match(text, stop)
        return start, closing.end() if closing else stop

    @cached_property
    def special_pattern(self) -> str:
        return "|".join(map(re.escape, sorted(self.settings.special_tokens, key=len, reverse=True))) or "(?!)"

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        """A stop token that stands just outside its turn: after the closing tag, or after the loop."""
        if any(re.search(self.special_pattern, tail) for tail, _ in self._habits.tails):
            return re.compile("(?!)")
        if self._habits.find is _by_tags:
            return re.compile(rf"\s*(?:{self.special_pattern})")
        eos = self.settings.variables.get("eos_token")
        return re.compile(rf"\s*{re.escape(eos)}" if eos else "(?!)")

    @cached_property
    def _habits(self) -> _Habits:
        probe, rendering = self._probe()
        answers = [message["content"] for message in probe if message["role"] == "assistant"]
        for find in (_by_tags, _by_loops, self._by_prefixes):
            try:
                turns = [rendering.text[start:stop] for start, stop in find(rendering, probe, None)]
            except ValueError:
                continue
            if len(turns) == len(answers) and all(map(str.__contains__, turns, answers)):
                break
        else:
            raise ValueError(
                "the assistant's turns cannot be told from the rest. Pass a chat_template= that has "
                "{% generation %} and {% endgeneration %} around them"
            )
        befores, _, tails = zip(*map(str.partition, turns, answers), strict=True)
        headers = {self._header(before, probe, find) for before in befores}
        endings = [(tail, self._after_stop(tail)) for tail in sorted(tails, key=len, reverse=True)]
        return _Habits(find, sorted(headers, key=len, reverse=True), endings)

    def _probe(self) -> tuple[list[Message], Rendering]:
        system = {"role": "system", "content": "Probe."}
        for probe in (_PROBE, [system, *_PROBE], _PROBE[:2]):  # Some insist on a system message, or on one turn.
            try:
                return probe, self.jinja.render(probe)
            except Exception as error:
                problem = error
        raise problem

    def _header(self, before: str, probe: list[Message], find: Finder) -> str:
        """Of the text before an answer, the part that the model is given at inference, and so need not learn."""
        closed, opened = (self.jinja.render(probe[:-1], None, flag).text for flag in (False, True))
        if opened == closed:
            return "" if find is _by_tags else before.rstrip(" ")  # A space belongs to the answer's first token.
        for length in range(len(before), 0, -1):
            if opened.endswith(before[:length]):
                return before[:length]
        return _shared_start(before, opened.removeprefix(closed))

    def _after_stop(self, tail: str) -> int:
        stop = re.search(self.special_pattern, tail)
        return len(tail) - (stop.end() if stop else len(tail.rstrip()))

    def _by_prefixes(self, rendering: Rendering, messages: list[Message], tools: Any) -> list[Range]:
        def end_of(count: int) -> int:
            text = self.jinja.render(messages[:count], tools).text if count else ""
            if not rendering.text.startswith(text):
                raise ValueError(
                    "the template rewrites earlier turns, so the assistant's cannot be found. Pass a "
                    "chat_template= that has {% generation %} and {% endgeneration %} around them"
                )
            return len(text)

        return [(end_of(number), end_of(number + 1)) for number in _answers(messages)]


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (They are not paths.)


def _answers(messages: Sequence[Message]) -> list[int]:
    return [number for number, message in enumerate(messages) if message["role"] == "assistant"]


def _by_tags(rendering: Rendering, messages: list[Message], tools: Any) -> list[Range]:
    return rendering.tagged()


def _by_loops(rendering: Rendering, messages: list[Message], tools: Any) -> list[Range]:
    ranges = rendering.looped(messages)
    return [ranges[number] for number in _answers(messages) if number in ranges]
