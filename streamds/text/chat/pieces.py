"""Finding out where a chat template writes each piece of a conversation, and which pieces it leaves out.

A *piece* is a text that the data holds: a message's text or reasoning, a call's name or argument, a tool's result or
its description. The conversation is rendered a second time with a mark at each end of each piece. A piece whose marks
come out was written there. This holds for any template, and for texts that are short, repeated or escaped.
"""

import re
from bisect import bisect_right
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

from streamds.text.chat.jinja import Message, Tools
from streamds.text.marks import PIECE_EDGE

# What a template may do amiss with a conversation. A note is refused, or else counted in ``Loader.stats``.
Note: TypeAlias = Literal["unshown_texts", "unshown_system_prompts", "unshown_reasoning", "input", "call", "tool"]

# The model would learn to answer from what it was not shown, or to make half a call.
REFUSALS: dict[Note, str] = {
    "input": "a question, a system prompt or a tool's result. Merge it into another message with map",
    "call": "a tool call or its arguments. Give each call a message of its own with map",
    "tool": "the definition of a tool. Describe it in a system message and pass tools=[]",
}

# What is left is still a conversation as the model would have it.
NOTICES: dict[Note, str] = {
    "unshown_texts": "the chat template leaves out text of an answer, as some do beside a tool call.",
    "unshown_system_prompts": "the conversation has a system prompt of its own, which takes the place of the column's.",
    "unshown_reasoning": (
        "the chat template leaves out reasoning, so the model does not learn it. Many templates keep only that of the "
        'last turn: train_on="each" trains on each turn with its own.'
    ),
}

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Three names for one field.
# The keys of a message that hold pieces, besides its content and its calls.
TEXT_KEYS: dict[str, Note] = {
    **dict.fromkeys(REASONING_KEYS, "unshown_reasoning"),
    "tool_plan": "unshown_reasoning",
    "refusal": "unshown_texts",
    "tool_responses": "input",
}

TAG = r"<[^<>\s]+>"
UNIT = re.compile(rf"{TAG}|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # A tag, a word or any other character.

_ESCAPED_EDGE = re.escape(ascii(PIECE_EDGE)[1:-1])  # As JSON and ``repr`` may spell it.
_MARK = re.compile(rf"{PIECE_EDGE}(\d+){PIECE_EDGE}|{_ESCAPED_EDGE}(\d+){_ESCAPED_EDGE}")


class ChatPiece(NamedTuple):
    """What is known of a piece before it is rendered. Equal pieces are parts of one thing, and are counted once."""

    message: int  # The number of its message, or -1 for a tool's description.
    if_unshown: Note | None  # None for a text that is empty.
    is_answer: bool  # The assistant wrote it.
    item: int = 0  # The number of its call.


class PlacedPiece(NamedTuple):
    """Where a piece was written, in characters."""

    start: int
    stop: int
    number: int  # Among the ``pieces`` of its ``Marked``.
    piece: ChatPiece


def tags_of(source: str) -> re.Pattern[str]:
    """The tags at which a template may cut a message apart, as many do at ``</think>``."""
    tags = set(re.findall(TAG, source))
    tags |= {"<" + tag[2:] for tag in tags if tag.startswith("</")}
    return re.compile("(" + ("|".join(map(re.escape, sorted(tags))) or r"\b\B") + ")")


class Marked:
    """A copy of a conversation with marks around its pieces."""

    def __init__(self, messages: list[Message], tools: Tools, tags: re.Pattern[str], shows_arguments: bool) -> None:
        self._tags, self._shows_arguments = tags, shows_arguments
        self._roles = [message["role"] for message in messages]
        self.pieces: list[ChatPiece] = []
        self.messages = [self._message(message, number) for number, message in enumerate(messages)]
        self.tools = tools and [self._tool(tool) for tool in tools]

    def _message(self, message: Message, number: int) -> Message:
        is_answer = message["role"] == "assistant"
        text = ChatPiece(number, "unshown_texts" if is_answer else "input", is_answer)
        marked = {**message, "content": self._content(message["content"], text)}
        for key in message.keys() & TEXT_KEYS.keys():
            # Data may hold one text under two names, of which a template writes one.
            same = (other for other in TEXT_KEYS if marked.get(other) is not message.get(other))
            twin = next((other for other in same if message[other] == message[key]), None)
            piece = ChatPiece(number, TEXT_KEYS[key], is_answer and key != "tool_responses")
            marked[key] = marked[twin] if twin else self._values(message[key], piece)
        if isinstance(calls := message.get("tool_calls"), list):
            pieces = (ChatPiece(number, "call", is_answer, item) for item in range(len(calls)))
            marked["tool_calls"] = list(map(self._call, calls, pieces))
        return marked

    def _content(self, content: object, piece: ChatPiece) -> object:
        if isinstance(content, list):
            return [self._content(part, piece) for part in content]
        if isinstance(content, dict):
            pieces = {"text": piece, "thinking": piece._replace(if_unshown="unshown_reasoning")}
            return {key: self._content(item, pieces[key]) if key in pieces else item for key, item in content.items()}
        if not isinstance(content, str):
            return content
        if not content.strip() and self._roles[piece.message] == "tool":
            # What a template writes around an empty result is no target either, so its place is needed.
            return self._with_marks(content, piece._replace(if_unshown=None))
        parts = self._tags.split(content)  # Texts and tags in turn.
        if not any(map(str.strip, parts[::2])):
            return self._values(content, piece)
        for place in range(0, len(parts), 2):
            is_reasoning = piece.is_answer and "</think>" in parts[place + 1 :: 2]
            own = piece._replace(if_unshown="unshown_reasoning") if is_reasoning else piece
            parts[place] = self._values(parts[place], own)
        return "".join(parts)

    def _call(self, call: dict[str, object], piece: ChatPiece) -> dict[str, object]:
        if isinstance(function := call.get("function"), dict):
            return {**call, "function": self._call(function, piece)}
        if call.get("arguments") and not self._shows_arguments:
            self.pieces.append(piece)  # A number can bear no mark, so this stands for what will not be found.
        return {key: self._values(item, piece) if key in ("name", "arguments") else item for key, item in call.items()}

    def _tool(self, tool: dict[str, object]) -> dict[str, object]:
        if isinstance(function := tool.get("function"), dict):
            return {**tool, "function": self._tool(function)}
        key = "description" if tool.get("description") else "name"
        piece = ChatPiece(-1, "tool", False)
        return {**tool, key: self._values(tool[key], piece)} if key in tool else tool

    def _values(self, value: object, piece: ChatPiece) -> object:
        """A JSON value with each of its texts marked."""
        if isinstance(value, dict):
            return {key: self._values(item, piece) for key, item in value.items()}
        if isinstance(value, list):
            return [self._values(item, piece) for item in value]
        return self._with_marks(value, piece) if isinstance(value, str) and value.strip() else value

    def _with_marks(self, text: str, piece: ChatPiece) -> str:
        """The marks go inside any whitespace at the ends, so that a template trims what it would have trimmed."""
        core, first = text.strip(), 2 * len(self.pieces)
        start = len(text) - len(text.lstrip())
        self.pieces.append(piece)
        opening, closing = (f"{PIECE_EDGE}{number}{PIECE_EDGE}" for number in (first, first + 1))
        return text[:start] + opening + core + closing + text[start + len(core) :]

    def read(self, rendered: str) -> tuple[str, list[PlacedPiece]]:
        """A rendering of the marked messages without its marks, and the places of the pieces in it, in order."""
        parts = _MARK.split(rendered)
        texts, starts, places, seen = parts[::3], {}, [], set()
        for position, raw, escaped in zip(accumulate(map(len, texts)), parts[1::3], parts[2::3], strict=False):
            number, is_end = divmod(int(raw or escaped), 2)
            if not is_end:
                starts[number] = position
            elif number in starts and number not in seen:
                places.append(PlacedPiece(starts[number], position, number, self.pieces[number]))
                # A repeat, such as a call's name above its result, is the template's.
                if self.pieces[number].is_answer:
                    seen.add(number)
        return "".join(texts), places

    def places_in(self, text: str, rendered: str) -> list[PlacedPiece]:
        """The places of the pieces in ``text``, the real rendering, given that of the marked messages."""
        unmarked, places = self.read(rendered)
        if unmarked == text:
            return places
        # The marks changed one of the template's decisions, such as a test of how a message ends.
        old, new = UNIT.findall(unmarked), UNIT.findall(text)
        old_starts, new_starts = ([0, *accumulate(map(len, units))] for units in (old, new))
        blocks = [(0, 0, 0), *SequenceMatcher(None, old, new).get_matching_blocks()]

        def moved(position: int) -> int:
            a, b, size = blocks[bisect_right(blocks, position, key=lambda block: old_starts[block[0]]) - 1]
            return min(new_starts[b] + position - old_starts[a], new_starts[b + size])

        return [
            place._replace(start=moved(place.start), stop=min(moved(max(place.start, place.stop - 1)) + 1, len(text)))
            for place in places
        ]

    def unshown(self, places: list[PlacedPiece]) -> set[ChatPiece]:
        shown = {place.number for place in places}
        return {piece for number, piece in enumerate(self.pieces) if number not in shown}
