"""A conversation as text, through a chat template, with the ranges of it that the assistant wrote."""

import datetime as dt
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple, get_args

from streamds.errors import StreamdsError
from streamds.forking import cached_property
from streamds.text.chat.jinja import ChatJinja, Message, Range, Rendering, Tools

TrainOn = Literal["assistant", "last", "all"]
TRAIN_ON = get_args(TrainOn)

# Templates that print the date get this one. With the real clock, a run resumed the next day would change.
DEFAULT_NOW = "2025-01-01"

_PROBE = [Message(role=role, content=f"Probe{number}.") for number, role in enumerate(["user", "assistant"] * 2)]
_SOUGHT, _CALL_ID = "Sought", "probe0000"
_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_ADD_TAGS = "Pass a chat_template= that has {% generation %} and {% endgeneration %} around them"

# Finds the text of each of the assistant's turns, perhaps with a header before it and a separator after it.
Finder = Callable[[Rendering, list[Message], Tools], list[Range]]


class ChatSettings(NamedTuple):
    """All that decides a conversation's text and targets, besides the template's source."""

    variables: Mapping[str, object]  # The special tokens by role, and the user's options.
    special_tokens: tuple[str, ...]
    train_on: TrainOn | None  # None: the text ends with the assistant's header, for the model to go on from.


class CallForm(NamedTuple):
    """How a template wants a call of a tool."""

    no_content: str | None = ""  # The content of a message that only calls tools.
    arguments_as_text: bool = False


class _AnswerFormat(NamedTuple):
    """What a template writes around an answer, learnt from a conversation of our own."""

    find: Finder
    headers: list[str]  # Longest first.
    tails: list[tuple[str, int]]  # What follows an answer, and how much of it comes after the stop token.


class ChatTemplate:
    """A chat template, and what has been learnt about it by rendering small conversations (probes)."""

    def __init__(self, source: str, settings: ChatSettings) -> None:
        self.source, self.settings = source, settings
        date = settings.variables.get("now", DEFAULT_NOW)
        try:
            now = dt.datetime.fromisoformat(date if isinstance(date, str) else "")
        except ValueError:
            raise StreamdsError(f'chat_options["now"] must be a date such as "{DEFAULT_NOW}".') from None
        self.jinja = ChatJinja(source, settings.variables, now)
        self.shows_tools = "tools" in self.jinja.names
        self.takes_parts = re.search(r"""\.text\b|['"]text['"]""", source) is not None
        self._shown_roles: dict[str, bool] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ChatTemplate, (self.source, self.settings)

    def render(self, messages: list[Message], tools: Tools = None) -> tuple[str, list[Range]]:
        """The text, and the ranges of characters to train on."""
        train_on = self.settings.train_on
        rendering = self.jinja.render(messages, tools, add_generation_prompt=train_on is None)
        text = rendering.text
        if train_on is None:
            return text, []
        if train_on == "all":
            return text, [(0, len(text))]
        turns = self._answer_format.find(rendering, messages, tools)
        return text, [self._answer(text, *turn) for turn in (turns[-1:] if train_on == "last" else turns)]

    def shows(self, role: str) -> bool:
        """False if the template passes over messages of this role in silence."""
        if role not in self._shown_roles:
            message = Message(role=role, content=_SOUGHT, name="probe", tool_call_id=_CALL_ID)
            probes = [[*_PROBE, message], [_PROBE[0], _call(self.call_form or CallForm()), message]]
            if role != "tool":  # A tool's reply never opens a conversation.
                probes.append([message, *_PROBE])
            self._shown_roles[role] = any(self._writes(probe) is not False for probe in probes)
        return self._shown_roles[role]

    @cached_property
    def call_form(self) -> CallForm | None:
        """How the template wants tool calls, or None if it would leave them out."""
        forms = [CallForm(content, as_text) for as_text in (False, True) for content in ("", None)]
        verdicts = [self._writes([_PROBE[0], _call(form, _SOUGHT)]) for form in forms]
        if True in verdicts:
            return forms[verdicts.index(True)]
        return forms[0] if "tool_calls" in self.source and False not in verdicts else None

    def _writes(self, messages: list[Message]) -> bool | None:
        """Whether the marker is written. None if the template raises, as it then will for a real conversation."""
        try:
            return _SOUGHT in self.jinja.render(messages).text
        except Exception:
            return None

    def _answer(self, text: str, start: int, stop: int) -> Range:
        """A turn without the header that prompts it, up to the end of its stop token."""
        _, headers, tails = self._answer_format
        header = next((header for header in headers if text.startswith(header, start, stop)), None)
        start += len(_shared_start(headers[-1], text[start:stop]) if header is None else header)
        for tail, after_stop in tails:
            if tail.strip() and text.endswith(tail, start, stop):
                return start, stop - after_stop
        if any(tail.strip() for tail, _ in tails):  # Ended in some other way, as tool calls may be.
            return start, start + len(text[start:stop].rstrip())
        # The stop token stands outside the turn: after the closing tag, after the loop, or first in the next turn.
        closing = self._special_next.match(text, stop)
        return start, closing.end() if closing else stop

    @cached_property
    def special_pattern(self) -> str:
        return "|".join(map(re.escape, sorted(self.settings.special_tokens, key=len, reverse=True))) or r"\b\B"

    @cached_property
    def _special_next(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{self.special_pattern})")

    @cached_property
    def _answer_format(self) -> _AnswerFormat:
        probe, rendering = self._probe()
        answers = [str(probe[number]["content"]) for number in _answers(probe)]
        for find in (_by_tags, self._by_loops, self._by_prefixes):
            try:
                turns = [rendering.text[start:stop] for start, stop in find(rendering, probe, None)]
            except ValueError:
                continue
            if len(turns) == len(answers) and all(map(str.__contains__, turns, answers)):
                break
        else:
            raise ValueError(f"the assistant's turns cannot be told from the rest. {_ADD_TAGS}")
        befores, _, tails = zip(*map(str.partition, turns, answers), strict=True)

        # A header is what the model is given at inference, and so need not learn.
        try:
            closed, opened = (self.jinja.render(probe[:-1], None, flag).text for flag in (False, True))
        except Exception:  # A template made for training may insist on a last answer.
            closed = opened = ""
        prompt = opened.removeprefix(_shared_start(closed, opened))
        if prompt or find is _by_tags:
            headers = {_shared_start(before, prompt) or _overlap(opened, before, find) for before in befores}
        else:
            headers = {before.rstrip(" ") for before in befores}  # A space belongs to the answer's first token.
        endings = [(tail, self._after_stop(tail)) for tail in sorted(tails, key=len, reverse=True)]
        return _AnswerFormat(find, sorted(headers, key=len, reverse=True), endings)

    def _probe(self) -> tuple[list[Message], Rendering]:
        system = Message(role="system", content="Probe.")
        for probe in (_PROBE, [system, *_PROBE], _PROBE[:2]):  # Some insist on a system message, or on one turn.
            try:
                return probe, self.jinja.render(probe)
            except Exception as error:
                problem = error
        raise problem

    def _after_stop(self, tail: str) -> int:
        """How much of the text after an answer comes after the special tokens that end it."""
        stop = re.search(f"(?:{self.special_pattern})+", tail)
        if stop is None:
            return len(tail) - len(tail.rstrip())
        eos = self.settings.variables.get("eos_token")
        if eos and isinstance(eos, str) and eos in stop[0]:
            return len(tail) - tail.index(eos) - len(eos)
        return len(tail) - stop.end()

    def _by_loops(self, rendering: Rendering, messages: list[Message], tools: Tools) -> list[Range]:
        looped, turns = rendering.looped(messages), []
        for number in filter(looped.__contains__, _answers(messages)):
            (start, stop), (next_start, next_stop) = looped[number], looped.get(number + 1, (0, 0))
            if number + 1 < len(messages) and next_start == next_stop:
                # The template looked ahead, and wrote the next message, such as a tool's reply, in this one's turn.
                so_far = self.jinja.render(messages[: number + 1], tools).text
                own = len(_shared_start(so_far, rendering.text))
                stop = own if start < own < stop else stop
            turns.append((start, stop))
        return turns

    def _by_prefixes(self, rendering: Rendering, messages: list[Message], tools: Tools) -> list[Range]:
        def end_of(count: int) -> int:
            text = self.jinja.render(messages[:count], tools).text if count else ""
            if not rendering.text.startswith(text):
                raise ValueError(f"the template rewrites earlier turns, so the answers cannot be found. {_ADD_TAGS}")
            return len(text)

        return [(end_of(number), end_of(number + 1)) for number in _answers(messages)]


def _by_tags(rendering: Rendering, messages: list[Message], tools: Tools) -> list[Range]:
    return rendering.tagged()


def _answers(messages: Sequence[Message]) -> list[int]:
    return [number for number, message in enumerate(messages) if message["role"] == "assistant"]


def _call(form: CallForm, name: str = "probe") -> Message:
    function = {"name": name, "arguments": "{}" if form.arguments_as_text else {}}
    call: dict[str, object] = {"type": "function", "id": _CALL_ID, "function": function}
    return {"role": "assistant", "content": form.no_content, "tool_calls": [call]}


def _shared_start(first: str, second: str) -> str:
    """In whole tags and words: ``<think>`` and ``</think>`` share nothing."""
    pairs = zip(_UNIT.findall(first), _UNIT.findall(second), strict=False)
    return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _overlap(opened: str, before: str, find: Finder) -> str:
    """The end of a header that began with the previous turn. Generation tags are taken at their word."""
    starts = (before[:length] for length in range(len(before), 0, -1))
    return "" if find is _by_tags else next(filter(opened.endswith, starts), "")
