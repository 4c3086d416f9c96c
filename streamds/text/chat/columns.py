"""Plain conversations rendered a column at a time.

Most templates write the same text around the messages whatever these say. That text is found once for each *shape*, a
sequence of roles and weights, and Arrow fills it in. Every other conversation, and so every error, is left to Jinja.
"""

import re
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate, chain, repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.arrays import Column, from_values, is_number, is_text, to_values, with_nulls
from streamds.columns.paths import TEXT
from streamds.columns.ragged import copy_runs, offsets_of, pooled, ranges
from streamds.text.chat.blanks import Blank, Inspected, recording_exceptions
from streamds.text.chat.jinja import Message
from streamds.text.chat.messages import LAYOUTS, READ_KEYS, TOOL_KEYS, WEIGHT_KEYS, as_chat, read_conversation
from streamds.text.chat.template import ChatTemplate
from streamds.text.engines.texts import as_texts, bytes_of, matches, texts_of
from streamds.text.marks import PLACEHOLDER_EDGE
from streamds.text.templates.arrow import trimmed

_KEYS_FOR_JINJA = frozenset({*READ_KEYS, *TOOL_KEYS, "images", *chain.from_iterable(LAYOUTS)})
_SWAPPED = {"from": "role", "value": "content", "content": "value"}
_SYSTEM_COLUMN = "\0system"  # In a shape, the role of a system prompt that comes from a column.

# A form is rendered with placeholders for the messages. The spaces around one show whether the template trims it.
_SPACE = "\u2005"
_PLACEHOLDER = f"{_SPACE}{PLACEHOLDER_EDGE}{{}}{PLACEHOLDER_EDGE}{_SPACE}"
_PLACEHOLDERS = re.compile(rf"({_SPACE}?{PLACEHOLDER_EDGE}\d+{PLACEHOLDER_EDGE}{_SPACE}?)")

_LITERAL, _MESSAGE, _TRIMMED = range(3)  # The stocks from which the pieces of a text are copied.

_Shape = tuple[tuple[str, int], ...]  # The role and the weight of each message.


class Rendered(NamedTuple):
    """Some rows' texts, and the ranges of bytes to train on."""

    rows: np.ndarray
    texts: pa.LargeStringArray
    targets: np.ndarray  # One line a range: row, start, stop.


_NOTHING = Rendered(np.zeros(0, np.int64), pa.array([], TEXT), np.zeros((0, 3), np.int64))


class _Form(NamedTuple):
    """A conversation's text as pieces: the template's own, a message, the template's own, and so on."""

    literals: list[str]
    pieces: np.ndarray  # One line a piece: its stock, and the number of the literal or of the message.
    targets: np.ndarray  # Starts and stops in turn, each as a literal's piece and a count of bytes into it.
    exceptions: set[str]  # The form does not hold for a message in which one of these regular expressions is found.


class _Messages(NamedTuple):
    """The messages of all rows, end to end."""

    role_names: list[str]
    codes: np.ndarray  # Twice the index of the role, plus the weight. -1 for a message that is left to Jinja.
    texts: pa.LargeStringArray
    offsets: np.ndarray  # Where each row's messages begin.

    def rows_without(self, flags: np.ndarray) -> np.ndarray:
        """Which rows have no message that is flagged."""
        return np.diff(offsets_of(flags)[self.offsets]) == 0


def render_columns(
    template: ChatTemplate, chats: Column, systems: Column, rows: np.ndarray, avoid: str = ""
) -> Rendered:
    """Those of the ``rows``, which rise, that are plain and in which the regular expression ``avoid`` finds nothing."""
    messages = _read(template, chats if len(rows) == len(chats) else chats.take(rows))
    if messages is None:
        return _NOTHING
    if not isinstance(systems, pa.NullArray):
        messages = _with_systems(messages, systems.take(rows))
    plain = np.flatnonzero(messages.rows_without((messages.codes < 0) | _is_blank(messages.texts)))

    # Each row's codes are viewed as one binary value, so that Arrow can find the distinct shapes.
    codes = messages.codes
    buffers = [None, pa.py_buffer((messages.offsets * codes.itemsize).data), pa.py_buffer(codes.data)]
    shapes = pa.Array.from_buffers(pa.large_binary(), len(rows), buffers).take(plain).dictionary_encode()
    found = []
    for shape in shapes.dictionary:
        row_codes = np.frombuffer(shape.as_py(), codes.dtype).tolist()
        found.append(_form(template, tuple((messages.role_names[code // 2], code % 2) for code in row_codes)))
    forms = [form for form in found if form is not None]
    has_form, kinds = np.array([form is not None for form in found], bool), shapes.indices.to_numpy()
    exceptions = set[str]().union(*(form.exceptions for form in forms), [avoid] if avoid else [])
    usable = has_form[kinds] & messages.rows_without(matches(messages.texts, "|".join(sorted(exceptions))))[plain]
    if not usable.any():
        return _NOTHING
    plain, kinds = plain[usable], (np.cumsum(has_form) - 1)[kinds[usable]]
    return _filled(forms, kinds, rows[plain], messages.texts, messages.offsets[plain])


def _matters(template: ChatTemplate, key: str) -> bool:
    """Whether a message with this key, beside those of its role, text and weight, must be left to Jinja."""
    return key in _KEYS_FOR_JINJA or key in template.forms.words or (not key.isidentifier() and key in template.source)


def _fields(template: ChatTemplate, chats: Column) -> tuple[dict[str, Column], np.ndarray]:
    """A column for each key of the messages that may matter, and how many messages each row has."""
    if isinstance(chats, pa.ListArray | pa.LargeListArray) and isinstance(structs := chats.flatten(), pa.StructArray):
        counts = pc.list_value_length(chats).fill_null(0).to_numpy()
        return dict(zip(structs.type.names, structs.flatten(), strict=True)), counts
    # Chats are objects when their messages differ in their keys, or just in the order of these. That is common, so
    # no function of Python's is called for a message.
    stored = [chat if type(chat) is list else as_chat(chat) for chat in to_values(chats)]
    lists = [chat if type(chat) is list else () for chat in stored]
    records = [message if type(message) is dict else {} for message in chain.from_iterable(lists)]
    if {"role", "from"} <= (names := set(chain.from_iterable(records))):  # A mixture's tasks differ in their layouts.
        records = [each if "role" in each else {_SWAPPED.get(key, key): each[key] for key in each} for each in records]
        names = set(chain.from_iterable(records))
    keys = [key for key in names if key in WEIGHT_KEYS or _matters(template, str(key))]
    fields = {str(key): from_values(list(map(dict.get, records, repeat(key)))) for key in keys}
    return fields, np.fromiter(map(len, lists), np.int64, len(lists))


def _read(template: ChatTemplate, chats: Column) -> _Messages | None:
    fields, counts = _fields(template, chats)
    keys = next((keys for keys in LAYOUTS if set(keys) <= fields.keys()), None)
    if keys is None:
        return None
    names, texts = (_texts(fields.pop(key)) for key in keys)
    is_trained, odd = np.ones(len(texts), bool), _is_blank(names)
    for key, field in fields.items():
        if _matters(template, key):
            odd |= _is_set(field)
        elif key in WEIGHT_KEYS:
            weights = _weights(field)
            is_trained &= weights == 1
            odd |= (weights != 0) & (weights != 1)
    roles = names.dictionary_encode()
    codes = np.where(odd, -1, 2 * roles.indices.to_numpy() + is_trained).astype(np.int32)
    return _Messages([role.as_py() for role in roles.dictionary], codes, texts, offsets_of(counts))


def _texts(column: Column) -> pa.LargeStringArray:
    """A null becomes an empty text. Any other value that is no text becomes a space, which leaves its row to Jinja."""
    if isinstance(column, pa.Array) and (is_text(column.type) or pa.types.is_null(column.type)):
        return as_texts(column.cast(TEXT).fill_null(""))
    texts = [value if type(value) is str else "" if value is None else " " for value in with_nulls(column)]
    try:
        return pa.array(texts, TEXT)
    except UnicodeError:
        return pa.array([" "] * len(texts), TEXT)


def _weights(column: Column) -> np.ndarray:
    """A null becomes 1. What is neither 0 nor 1 stays neither."""
    if isinstance(column, pa.Array) and (is_number(column.type) or pa.types.is_null(column.type)):
        return column.cast(pa.float64(), safe=False).fill_null(1).to_numpy()
    values = (1 if value is None else value for value in to_values(column))
    return np.array([value if type(value) in (int, float, bool) and value in (0, 1) else -1 for value in values])


def _is_set(column: Column) -> np.ndarray:
    if isinstance(column, pa.Array):
        return column.is_valid().to_numpy(zero_copy_only=False)
    return np.array([value is not None for value in column], bool)


def _is_empty(texts: pa.LargeStringArray) -> np.ndarray:
    return np.diff(bytes_of(texts)[1]) == 0


def _is_blank(texts: pa.LargeStringArray) -> np.ndarray:
    return pc.utf8_is_space(texts).to_numpy(zero_copy_only=False) | _is_empty(texts)


def _with_systems(messages: _Messages, systems: Column) -> _Messages:
    texts = _texts(systems)
    has_one = ~_is_empty(texts)
    places, count = messages.offsets[:-1][has_one], len(messages.texts)
    order = np.insert(np.arange(count), places, count + np.flatnonzero(has_one))
    return _Messages(
        [*messages.role_names, _SYSTEM_COLUMN],
        np.insert(messages.codes, places, 2 * len(messages.role_names) + 1),
        as_texts(pa.concat_arrays([messages.texts, texts]).take(order)),
        messages.offsets + offsets_of(has_one),
    )


@lru_cache(maxsize=4096)
def _form(template: ChatTemplate, shape: _Shape) -> _Form | None:
    """None if conversations of this shape need Jinja."""
    stored: list[Message] = [
        {"role": role, "content": _PLACEHOLDER.format(number), "weight": weight}
        for number, (role, weight) in enumerate(shape)
    ]
    system = stored.pop(0)["content"] if shape and shape[0][0] == _SYSTEM_COLUMN else None
    if system and stored and stored[0]["role"] in ("system", "developer"):
        return None  # Whether anything is lost depends on what the two say.
    try:
        conversation = read_conversation(stored, template.forms, system=system)
        with recording_exceptions() as exceptions:
            # The rows may have other keys, which the template does not name. It must not list them either.
            blanks = [{**message, "content": _blanked(message["content"])} for message in conversation.messages]
            others = [{**message, "\0other": "Other"} for message in blanks]
            is_prompt = template.settings.train_on is None
            if len({template.jinja.render(each, None, is_prompt).text for each in (blanks, others)}) > 1:
                return None
        text, targets, notes = template.render(conversation)
    except (Exception, Inspected):
        return None
    if notes:  # They are counted row by row.
        return None
    parts = _PLACEHOLDERS.split(text)
    starts = list(accumulate(map(len, parts), initial=0))
    places = []
    for position in (position for target in targets for position in target):
        literal = bisect_right(starts[:-1:2], position) * 2 - 2
        if position > starts[literal + 1]:
            return None  # It lies inside a message.
        places.append((literal, len(parts[literal][: position - starts[literal]].encode())))
    pieces = [(_LITERAL, place // 2) for place in range(len(parts))]
    pieces[1::2] = [
        (_MESSAGE if _SPACE in part else _TRIMMED, int(part.strip(_SPACE + PLACEHOLDER_EDGE))) for part in parts[1::2]
    ]
    return _Form(parts[::2], np.array(pieces), np.array(places, np.int64).reshape(-1, 2), exceptions)


def _blanked(content: object) -> object:
    return [{**part, "text": Blank()} for part in content] if isinstance(content, list) else Blank()


def _filled(
    forms: list[_Form], kinds: np.ndarray, rows: np.ndarray, texts: pa.LargeStringArray, firsts: np.ndarray
) -> Rendered:
    """Row ``rows[i]`` has the form ``kinds[i]``, and its messages begin at ``texts[firsts[i]]``."""

    def for_rows(tables: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        bounds = offsets_of(np.array([len(table) for table in tables]))
        counts = np.diff(bounds)[kinds]
        return np.concatenate(tables).take(ranges(bounds[kinds], counts), axis=0).T, counts

    (stock_of, numbers), counts = for_rows([form.pieces for form in forms])
    first_literals = offsets_of(np.array([len(form.literals) for form in forms]))[kinds]
    numbers = numbers + np.where(stock_of == _LITERAL, first_literals.repeat(counts), firsts.repeat(counts))
    literals = pa.array([literal for form in forms for literal in form.literals], TEXT)
    stocks = list(map(bytes_of, [literals, texts, trimmed(texts)] if _TRIMMED in stock_of else [literals, texts]))
    starts, stops = np.zeros((2, len(numbers)), np.int64)
    for stock, (_, offsets) in enumerate(stocks):
        own = np.flatnonzero(stock_of == stock)
        starts[own], stops[own] = offsets[numbers[own]], offsets[numbers[own] + 1]
    piece_starts = offsets_of(stops - starts)
    data = pooled(piece_starts[-1], np.uint8)
    for stock, (source, _) in enumerate(stocks):
        copy_runs(source, starts, (stops - starts) * (stock_of == stock), data, piece_starts[:-1])

    # The pieces now lie end to end, so the rows' texts are the same bytes under fewer offsets.
    first_pieces = offsets_of(counts)
    row_starts = piece_starts[first_pieces]
    (pieces, into), counts = for_rows([form.targets for form in forms])
    owners = np.repeat(np.arange(len(rows)), counts)
    edges = piece_starts[first_pieces[owners] + pieces] + into - row_starts[owners]
    return Rendered(rows, texts_of(data, row_starts), np.column_stack([rows[owners[::2]], edges[::2], edges[1::2]]))
