r"""Finding the text of each of the assistant's turns in a rendered conversation.

The template's own structure gives a first answer: its generation tags, else the turns of its loop over the messages,
else what each message adds to the text. The places of the pieces then correct it. Whatever the assistant wrote is in
its turn, and whatever another wrote is not.

One turn, as a template in the ChatML style renders it::

    <|im_start|>assistant\nIt is 42.<|im_end|>\n<|im_start|>user\nWhy?
    [------- header ------][answer ][- stop -][]
                                              separator

The model is given the header, and generates the answer and the stop token, so those two are trained on. The *tail* is
the stop token and the separator together. A ``PlacedPiece`` is where a text of the data lies, here "It is 42.".
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from streamds.concurrency.forking import cached_property
from streamds.text.chat.forms import CallForm, Forms
from streamds.text.chat.jinja import ChatJinja, Message, Range, Rendering, Tools
from streamds.text.chat.pieces import TAG, UNIT, Marked, PlacedPiece, tags_of

_ADD_TAGS = "Pass a chat_template= that has {% generation %} and {% endgeneration %} around them"


class Located(NamedTuple):
    """A conversation, its rendering, and where its pieces are in that."""

    messages: list[Message]
    tools: Tools
    rendering: Rendering
    marked: Marked
    places: list[PlacedPiece]


Turns = dict[int, list[Range]]  # By the number of an answer. A range may hold a header before it and a separator after.
Finder = Callable[[Located], Turns]


class _Tail(NamedTuple):
    """What a template writes after an answer."""

    stop: str  # Up to the end of the stop token.
    separator: str

    @property
    def text(self) -> str:
        return self.stop + self.separator


class _TurnFormat(NamedTuple):
    """What a template writes around an answer, learnt from a probe."""

    find: Finder
    headers: list[str]  # Longest first.
    prompt: str  # What ``add_generation_prompt`` adds. Generation tags leave it out, so it may be no header.
    tails: list[_Tail]  # Longest first. Empty if only whitespace follows an answer within its turn.


class Answers:
    """Finds the answers in the conversations of one template."""

    def __init__(self, jinja: ChatJinja, forms: Forms, special_pattern: str, eos_token: object) -> None:
        self._jinja, self._forms, self._special, self._eos = jinja, forms, special_pattern, eos_token
        self._tags = tags_of(forms.source)
        self.missing_stop = cache(self._missing_stop)

    def locate(self, messages: list[Message], tools: Tools = None, add_generation_prompt: bool = False) -> Located:
        rendering = self._jinja.render(messages, tools, add_generation_prompt)
        marked = Marked(messages, tools, self._tags, (self._forms.calls or CallForm()).shows_arguments)
        with_marks = self._jinja.render(marked.messages, marked.tools, add_generation_prompt).text
        return Located(messages, tools, rendering, marked, marked.places_in(rendering.text, with_marks))

    def find(self, chat: Located, numbers: Sequence[int]) -> Turns:
        """What the model generates for each of these answers: all from the end of its header to its stop token."""
        turns = self._format.find(chat)
        found = {number: self._answer(chat, number, turns.get(number, [])) for number in numbers}
        return {
            number: [part for each in ranges for part in self._without_others(chat, found, *each)]
            for number, ranges in found.items()
        }

    def _answer(self, chat: Located, number: int, turn: list[Range]) -> list[Range]:
        text = chat.rendering.text
        headers = self._format.headers
        if number and chat.messages[number - 1]["role"] == "tool" and self._header_after_result:
            headers = [self._header_after_result, *headers]
        ranges = [self._trimmed(text, start, stop, headers) for start, stop in turn]
        own = [place for place in chat.places if place.piece.message == number and place.piece.is_answer]
        if not all(any(start <= place.start and place.stop <= stop for start, stop in ranges) for place in own):
            starts, stops = zip(*ranges, (self._start(chat, own[0], headers), self._stop(chat, own[-1])), strict=True)
            ranges = [(min(starts), max(stops))]
        return ranges

    def _without_others(self, chat: Located, answers: Turns, start: int, stop: int) -> list[Range]:
        """Some templates look ahead, and write the next message, such as a tool's result, inside an answer."""
        parts: list[Range] = []
        opened: int | None = start
        last = None  # The latest of the answer's own pieces since ``opened``.
        for place in chat.places:
            if not start <= place.start <= place.stop <= stop or place.start == stop:
                continue
            if place.piece.message in answers and place.piece.is_answer:
                opened, last = place.start if opened is None else opened, place
            else:
                if opened is not None and last is not None:
                    parts.append((opened, self._stop(chat, last)))
                opened = last = None
        return parts if opened is None else [*parts, (opened, stop)]

    def _start(self, chat: Located, first: PlacedPiece, headers: list[str]) -> int:
        """Where an answer starts, judged from its first piece alone."""
        earlier = max((place.stop for place in chat.places if place.stop <= first.start), default=0)
        for header in filter(None, [*headers, self._format.prompt]):
            if (found := chat.rendering.text.rfind(header, earlier, first.start)) >= 0:
                return found + len(header)
        return first.start

    def _stop(self, chat: Located, last: PlacedPiece) -> int:
        r"""Where the text ends that belongs with this piece: it is written even if no later message exists.

        It is 42.<|im_end|>\n<|im_start|>user\nWhy?
        [- last ][----------- gap ------------]      up to the next piece
                 [-- own ---]                        what of that is written with no later message
                 [- stop -]                          the result is where this ends
        """
        text, marked = chat.rendering.text, chat.marked
        later = min((place.start for place in chat.places if place.start >= last.stop and place != last), default=None)
        gap = text[last.stop : later]
        alone, places = marked.read(self._jinja.render(marked.messages[: last.piece.message + 1], marked.tools).text)
        after = next((alone[place.stop :] for place in places if place.number == last.number), "")
        own = _shared_start(after[: len(gap)], gap)
        for tail in self._format.tails:
            if 0 <= (tail_start := gap.find(tail.text)) <= len(own):
                return last.stop + tail_start + len(tail.stop)
        closing = self._closing.match(gap, len(own))
        is_closed = len(own) == len(after) and own.rstrip().endswith(">")
        return last.stop + (closing.end() if closing and not is_closed else len(own.rstrip()))

    def _trimmed(self, text: str, start: int, stop: int, headers: list[str]) -> Range:
        """A turn without the header that prompts it, up to the end of its stop token."""
        tails = self._format.tails
        header = next((header for header in headers if text.startswith(header, start, stop)), None)
        start += len(_shared_start(headers[-1], text[start:stop]) if header is None else header)
        for tail in tails:
            if text.endswith(tail.text, start, stop):
                return start, stop - len(tail.separator)
        if tails:  # Ended in some other way, as tool calls may be.
            return start, start + len(text[start:stop].rstrip())
        # The stop token stands outside the turn: after the closing tag, after the loop, or first in the next turn.
        closing = self._closing.match(text, stop)
        return start, closing.end() if closing else stop

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{self._special}|{TAG})")

    def _missing_stop(self, after_call: bool) -> str:
        """What stops an answer if the template writes that only as it opens the next turn, as GLM's does. Else ""."""
        forms = self._forms
        try:
            if self._format.tails:
                return ""
            probe = [forms.say("user", "Probe."), forms.call()] if after_call else forms.exchanges(1)
            following = forms.result() if after_call else forms.say("user", "Next.")
            closed, longer = self.locate(probe, forms.tools), self.locate([*probe, following], forms.tools)
            (_, stop), (_, next_stop) = (self._format.find(chat)[1][-1] for chat in (closed, longer))
        except Exception:  # The template refuses the probe, so nothing is known to be missing.
            return ""
        closing = self._closing.match(longer.rendering.text, next_stop)
        return closing[0] if closing and not closed.rendering.text[stop:].strip() else ""

    @cached_property
    def _format(self) -> _TurnFormat:
        probe = self._probe()
        text = probe.rendering.text
        answers = [place for place in probe.places if place.piece.is_answer]
        finders: list[Finder] = [_by_loops, self._by_prefixes]
        # Tags come first only if there is one pair for each answer. More pairs may take in what ends a conversation.
        finders.insert(0 if len(probe.rendering.tagged()) == len(answers) else 2, by_tags)
        for find in finders:
            found = find(probe)
            turns = [found[number][0] for number in answers_in(probe.messages) if len(found.get(number, ())) == 1]
            if len(turns) == len(answers) == len(answers_in(probe.messages)) and all(
                start <= place.start and place.stop <= stop for (start, stop), place in zip(turns, answers, strict=True)
            ):
                break
        else:
            raise ValueError(f"the assistant's turns cannot be told from the rest. {_ADD_TAGS}")
        befores = [text[start : place.start] for (start, _), place in zip(turns, answers, strict=True)]
        tails = [text[place.stop : stop] for (_, stop), place in zip(turns, answers, strict=True)]

        # A header is what the model is given at inference, and so need not learn.
        try:
            closed, opened = (self._jinja.render(probe.messages[:-1], probe.tools, flag).text for flag in (False, True))
        except Exception:  # A template made for training may insist on a last answer.
            closed = opened = ""
        prompt = opened.removeprefix(_shared_start(closed, opened))
        if find is by_tags:  # Generation tags are taken at their word.
            headers = {_shared_start(before, prompt) for before in befores}
        elif prompt:
            headers = {_shared_start(before, prompt) or _overlap(opened, before) for before in befores}
        else:
            headers = {before.rstrip(" ") for before in befores}  # A space belongs to the answer's first token.
        endings = [self._split_tail(tail) for tail in sorted(tails, key=len, reverse=True) if tail.strip()]
        return _TurnFormat(find, sorted(headers, key=len, reverse=True), prompt, endings)

    @cached_property
    def _header_after_result(self) -> str:
        """What opens an answer to a tool's result, if that is not the usual header."""
        question, answer = self._forms.exchanges(1)
        messages = [question, self._forms.call(), self._forms.result(), answer]
        try:
            probe = self.locate(messages, self._forms.tools)
            opened = self._jinja.render(messages[:-1], probe.tools, add_generation_prompt=True).text
            before = probe.rendering.text[self._format.find(probe)[3][0][0] : probe.places[-1].start]
        except Exception:  # The template refuses the probe.
            return ""
        return "" if any(map(before.startswith, filter(None, self._format.headers))) else _overlap(opened, before)

    def _probe(self) -> Located:
        exchanges = self._forms.exchanges(2)
        # Some templates insist on a system message, or on one turn.
        for probe in (exchanges, [self._forms.say("system", "Probe."), *exchanges], exchanges[:2]):
            try:
                return self.locate(probe, self._forms.tools)
            except Exception as error:
                problem = error
        raise problem

    def _split_tail(self, tail: str) -> _Tail:
        """The stop token is the first run of special tokens, or that run up to the end token if it holds one."""
        specials = re.search(f"(?:{self._special})+", tail)
        if specials is None:
            end = len(tail.rstrip())
        elif self._eos and isinstance(self._eos, str) and self._eos in specials[0]:
            end = tail.index(self._eos) + len(self._eos)
        else:
            end = specials.end()
        return _Tail(tail[:end], tail[end:])

    def _by_prefixes(self, chat: Located) -> Turns:
        """It has no range for an answer if the template rewrites earlier turns when that one is added."""
        turns: Turns = {}
        for number in answers_in(chat.messages):
            before = self._jinja.render(chat.messages[:number], chat.tools).text if number else ""
            after = self._jinja.render(chat.messages[: number + 1], chat.tools).text
            if after.startswith(before) and chat.rendering.text.startswith(after):
                turns[number] = [(len(before), len(after))]
        return turns


def answers_in(messages: Sequence[Message]) -> list[int]:
    return [number for number, message in enumerate(messages) if message["role"] == "assistant"]


def _by_loops(chat: Located) -> Turns:
    return {number: [turn] for number, turn in chat.rendering.looped(chat.messages).items()}


def by_tags(chat: Located) -> Turns:
    turns: Turns = {}
    answers = answers_in(chat.messages)
    for start, stop in chat.rendering.tagged():
        if answers and (owner := _owner(chat, start, stop, answers, turns)) is not None:
            ranges = turns.setdefault(owner, [])
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, stop))
    return turns


def _owner(chat: Located, start: int, stop: int, answers: list[int], turns: Turns) -> int | None:
    """The answer that a pair of generation tags was written for."""
    before, after = -1, len(chat.messages)  # The messages of the pieces on either side.
    for place in chat.places:
        if place.stop <= start:
            before = max(before, place.piece.message)
        elif place.start >= stop:
            after = place.piece.message
            break
        elif place.piece.is_answer:
            return place.piece.message
    # These tags hold no piece. They are an empty answer's, or else hold the opening or the end of a nearby one.
    empty = [number for number in answers if before < number < after and number not in turns]
    if empty or start == stop:
        return empty[0] if empty else None
    if after in answers and before not in answers:
        return after
    return max((number for number in answers if number < after), default=answers[0])


def _shared_start(first: str, second: str) -> str:
    """In whole tags and words: ``<think>`` and ``</think>`` share nothing."""
    pairs = zip(UNIT.finditer(first), UNIT.finditer(second), strict=False)
    return "".join(unit[0] for unit, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def _overlap(opened: str, before: str) -> str:
    """The end of a header that began with the previous turn."""
    starts = (before[:length] for length in range(len(before), 0, -1))
    return next(filter(opened.endswith, starts), "")
