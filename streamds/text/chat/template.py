"""A conversation as text, through a chat template, with the ranges of it to train on.

One rule holds for any template. Every piece of a conversation either reaches the text, and is a target if the assistant
wrote it and its weight is not 0, or the conversation is refused, or the piece is among the notes.
"""

import datetime as dt
import re
from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest
from typing import Literal, NamedTuple

from streamds.errors import StreamdsError
from streamds.text.chat.answers import Answers, Located, Turns, answers_in, by_tags
from streamds.text.chat.forms import Forms
from streamds.text.chat.jinja import ChatJinja, Range
from streamds.text.chat.messages import Conversation, is_trained
from streamds.text.chat.pieces import REFUSALS, Note

TrainOn = Literal["assistant", "last", "each", "all", "tags"]  # "tags" is just what generation tags enclose.
TRAIN_ON: tuple[TrainOn, ...] = ("assistant", "last", "each", "all")  # What ``tokenize`` offers.

# Templates that print the date get this one. With the real clock, a run resumed the next day would change.
DEFAULT_NOW = "2025-01-01"

# ``apply_chat_template`` takes these beside a template's variables, and acts on them itself.
_NO_VARIABLES = ("tools", "chat_template", "add_generation_prompt", "continue_final_message")


class ChatSettings(NamedTuple):
    """All that decides a conversation's text and targets, besides the template's source."""

    variables: Mapping[str, object]  # The special tokens by role, and the user's options.
    special_tokens: tuple[str, ...]
    # None: the text ends with the assistant's header, for the model to go on from. With "each", the conversation has
    # already been cut after the answer to train on.
    train_on: TrainOn | None


class ChatText(NamedTuple):
    """A rendered conversation."""

    text: str
    targets: list[Range]  # In characters.
    notes: list[Note]  # One for each thing that is to be counted.


def pattern_of(tokens: Iterable[str]) -> str:
    """A regular expression, for Python and for Arrow, that finds the longest of these."""
    return "|".join(map(re.escape, sorted(sorted(tokens), key=len, reverse=True))) or r"\b\B"


class ChatTemplate:
    """A chat template, and what has been learnt about it."""

    def __init__(self, source: str, settings: ChatSettings) -> None:
        self.source, self.settings = source, settings
        date = settings.variables.get("now", DEFAULT_NOW)
        try:
            now = dt.datetime.fromisoformat(date if isinstance(date, str) else "")
        except ValueError:
            raise StreamdsError(f'chat_options["now"] must be a date such as "{DEFAULT_NOW}".') from None
        for name in filter(settings.variables.get, _NO_VARIABLES):
            raise StreamdsError(f"{name!r} is no variable of a chat template. Leave it out, or pass it to tokenize.")
        self.special_pattern = pattern_of(settings.special_tokens)
        self.jinja = ChatJinja(source, settings.variables, now)
        self.forms = Forms(self.jinja, source)
        self._answers = Answers(self.jinja, self.forms, self.special_pattern, settings.variables.get("eos_token"))

    def __reduce__(self) -> tuple[object, ...]:
        return ChatTemplate, (self.source, self.settings)

    def render(self, conversation: Conversation) -> ChatText:
        messages, train_on = conversation.messages, self.settings.train_on
        chat = self._answers.locate(messages, conversation.tools, add_generation_prompt=train_on is None)
        answers = answers_in(messages)
        trained = [number for number in answers if is_trained(messages[number])]
        # What comes up to an earlier answer has been counted in that answer's own row.
        counted = trained[-2] if train_on == "each" and len(trained) > 1 else -2
        unshown = (piece for piece in chat.marked.unshown(chat.places) if piece.message > counted)
        notes = [*conversation.notes, *(piece.if_unshown for piece in unshown if piece.if_unshown)]
        if "tool" in notes and not self.forms.describes_tools:  # The definitions have been written as text.
            notes.remove("tool")
        for note in sorted(REFUSALS.keys() & notes):
            raise ValueError(f"the chat template leaves out {REFUSALS[note]}, or pass another chat_template=")
        text = chat.rendering.text
        if train_on is None:
            return ChatText(text, [], notes)
        if train_on == "tags":
            return ChatText(text, _tagged(chat, trained), notes)

        if train_on == "all":
            wanted = [number for number in answers if number not in trained]
        else:
            wanted = [number for number in trained if train_on == "assistant" or number == answers[-1]]
        turns = self._answers.find(chat, wanted) if wanted else {}
        last = len(messages) - 1
        if last in answers and (stop_token := self._answers.missing_stop(bool(messages[last].get("tool_calls")))):
            text += stop_token
            if turns.get(last):
                turns[last][-1] = (turns[last][-1][0], len(text))
        targets = sorted(chain.from_iterable(turns.values()))
        if train_on == "all":
            edges = [0, *chain.from_iterable(targets), len(text)]
            return ChatText(text, list(zip(edges[::2], edges[1::2], strict=True)), notes)
        _require_stops(chat, text, turns)
        return ChatText(text, targets, notes)


def _tagged(chat: Located, trained: list[int]) -> list[Range]:
    """What generation tags enclose, less the answers of weight 0. One pair of tags may hold several answers."""
    left_out = [each for number, turn in by_tags(chat).items() if number not in trained for each in turn]
    targets: list[Range] = []
    for start, stop in chat.rendering.tagged():
        held = [place for place in chat.places if place.piece.is_answer and start <= place.start < stop]
        muted = [(place.start, place.stop) for place in held if place.piece.message not in trained]
        if len(muted) < len(held) or not any(a <= start < b for a, b in left_out):
            edges = [start, *chain.from_iterable(muted), stop]
            targets += zip(edges[::2], edges[1::2], strict=True)
    return targets


def _require_stops(chat: Located, text: str, turns: Turns) -> None:
    """A target may end with the answer's own last piece only if the next answer goes on from there."""
    places = [place for place in chat.places if place.piece.is_answer]
    for place, following in zip_longest(places, places[1:]):
        ranges = turns.get(place.piece.message)
        is_unstopped = ranges and not text[place.stop : ranges[-1][1]].strip()
        if is_unstopped and (following is None or text[place.stop : following.start].strip()):
            raise ValueError(
                "the chat template writes no stop token after an answer, so the model would not learn to stop. Pass a "
                "chat_template= that ends each answer with {{ eos_token }}"
            )
