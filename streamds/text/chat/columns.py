"""Plain conversations rendered a column at a time.

Most templates write the same text around the messages whatever these say. That text is found once for each *shape*, a
sequence of roles and weights, and Arrow fills it in. Every other conversation, and so every error, is left to Jinja.
"""

import re
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.arrays import Column, from_values, is_number, is_text, to_values, with_nulls
from streamds.columns.paths import TEXT
from streamds.columns.ragged import offsets_of, ranges
from streamds.text.chat.blanks import Blank, Inspected, recording_exceptions
from streamds.text.chat.jinja import Message
from streamds.text.chat.messages import (
    LAYOUTS,
    READ_KEYS,
    TOOL_KEYS,
    WEIGHT_KEYS,
    as_chat,
    read_conversation,
    weight_of,
)
from streamds.text.chat.notes import Note
from streamds.text.chat.template import ChatTemplate
from streamds.text.engines.texts import as_texts, bytes_of, matches, texts_of
from streamds.text.marks import PLACEHOLDER_EDGE
from streamds.text.templates import arrow as templates_arrow

_KEYS_FOR_JINJA = frozenset({*READ_KEYS, *TOOL_KEYS, "images", *chain.from_iterable(LAYOUTS)})
_SYSTEM_COLUMN = "\0system"  # In a shape, the role of a system prompt that comes from a column.

# A form is rendered with placeholders for the messages. The spaces around one show whether the template trims it.
_SPACE = "\u2005"
_PLACEHOLDER = f"{_SPACE}{PLACEHOLDER_EDGE}{{}}{PLACEHOLDER_EDGE}{_SPACE}"
_PLACEHOLDERS = re.compile(rf"({_SPACE}?{PLACEHOLDER_EDGE}\d+{PLACEHOLDER_EDGE}{_SPACE}?)")

_Shape = tuple[tuple[str, int], ...]  # The role and the weight of each message.


class Rendered(NamedTuple):
    """Some rows' texts, and the ranges of bytes to train on."""

    rows: np.ndarray
    texts: pa.LargeStringArray
    targets: np.ndarray  # One line a range: row, start, stop.
    notes: dict[Note, list[int]]  # A row for each thing that is to be counted.


class _Form(NamedTuple):
    """A conversation's text as pieces: the template's own, a message, the template's own, and so on."""

    literals: list[str]
    pieces: np.ndarray  # The index of a literal or of a message, in turn.
    trimmed: np.ndarray  # For each piece, whether it is a message that loses the whitespace at its ends.
    targets: np.ndarray  # Starts and stops in turn, each as a literal's piece and a count of bytes into it.
    notes: list[Note]
    exceptions: set[str]  # The form does not hold for a message in which one of these regular expressions is found.


class _Messages(NamedTuple):
    """The messages of all rows, end to end."""

    role_names: list[str]
    codes: np.ndarray  # Twice the index of the role, plus the weight. -1 for a message that is left to Jinja.
    texts: pa.LargeStringArray
    entries: np.ndarray  # Each message's index in ``texts``.
    offsets: np.ndarray  # Where each row's messages begin.

    def rows_without(self, flags: np.ndarray) -> np.ndarray:
        """Which rows have no message that is flagged."""
        return np.diff(offsets_of(flags)[self.offsets]) == 0


def render_columns(
    template: ChatTemplate, chats: Column, systems: object, allowed: np.ndarray, avoid: str = ""
) -> Rendered | None:
    """Those of the ``allowed`` rows that are plain, and in which the regular expression ``avoid`` finds nothing.

    ``systems`` is the column of system prompts, or None.
    """
    is_listed = isinstance(chats, pa.ListArray | pa.LargeListArray)
    messages = _from_arrow(template, chats) if is_listed else _from_objects(template, to_values(chats))
    if messages is not None and systems is not None:
        messages = _with_systems(messages, systems)
    if messages is None:
        return None
    is_blank = pc.utf8_is_space(messages.texts).to_numpy(zero_copy_only=False)
    is_blank = is_blank | (pc.binary_length(messages.texts).to_numpy() == 0)
    rows = np.flatnonzero(allowed & messages.rows_without((messages.codes < 0) | is_blank[messages.entries]))

    # Each row's codes are viewed as one binary value, so that Arrow can find the distinct shapes.
    codes = messages.codes
    buffers = [None, pa.py_buffer((messages.offsets * codes.itemsize).data), pa.py_buffer(codes.data)]
    shapes = pa.Array.from_buffers(pa.large_binary(), len(allowed), buffers).take(rows).dictionary_encode()
    found = []
    for shape in shapes.dictionary:
        row_codes = np.frombuffer(shape.as_py(), codes.dtype).tolist()
        found.append(_form(template, tuple((messages.role_names[code // 2], code % 2) for code in row_codes)))
    forms = [form for form in found if form is not None]
    has_form, kinds = np.array([form is not None for form in found], bool), shapes.indices.to_numpy()
    usable = has_form[kinds]
    if exceptions := set[str]().union(*(form.exceptions for form in forms), [avoid] if avoid else []):
        usable &= messages.rows_without(matches(messages.texts, "|".join(sorted(exceptions)))[messages.entries])[rows]
    if not usable.any():
        return None
    return _filled(forms, (np.cumsum(has_form) - 1)[kinds[usable]], rows[usable], messages)


def _matters(template: ChatTemplate, key: str) -> bool:
    """Whether a message with this key, beside those of its role, text and weight, must be left to Jinja."""
    return key in _KEYS_FOR_JINJA or key in template.forms.words or (not key.isidentifier() and key in template.source)


def _from_objects(template: ChatTemplate, chats: list[object]) -> _Messages | None:
    """Chats are objects when their messages differ in their keys, or just in the order of these."""
    names: dict[str, int] = {}
    codes, texts = [], []
    lists = [chat if type(chat) is list else () for chat in map(as_chat, chats)]
    for message in chain.from_iterable(lists):
        code, text = -1, None
        if type(message) is dict:
            role_key, text_key = keys = LAYOUTS[LAYOUTS[0][0] not in message]
            role, text = message.get(role_key), message.get(text_key)
            weight: object = 1
            if len(message) > 2:
                others = (key for key in message if key not in keys and message[key] is not None)
                weight = None if any(_matters(template, key) for key in others) else weight_of(message)
            if type(role) is str and type(weight) in (int, float, bool) and weight in (0, 1):
                code = 2 * names.setdefault(role, len(names)) + (weight == 1)
        codes.append(code)
        texts.append(text if type(text) is str else "")
    try:
        array = pa.array(texts, TEXT)
    except UnicodeError:
        return None
    offsets = offsets_of(np.fromiter(map(len, lists), np.int64, len(lists)))
    return _Messages(list(names), np.array(codes, np.int32), array, np.arange(len(codes)), offsets)


def _from_arrow(template: ChatTemplate, chats: Any) -> _Messages | None:
    messages = chats.flatten()
    if not isinstance(messages, pa.StructArray):
        return None
    fields = dict(zip(messages.type.names, messages.flatten(), strict=True))
    keys = next((keys for keys in LAYOUTS if set(keys) <= fields.keys()), None)
    if keys is None or not all(is_text(fields[key].type) for key in keys):
        return None
    roles = fields[keys[0]].fill_null("").dictionary_encode()
    is_trained, odd = np.ones(len(messages), bool), np.zeros(len(messages), bool)
    for name in fields.keys() - keys:
        if name in WEIGHT_KEYS and is_number(fields[name].type) and not _matters(template, name):
            weights = fields[name].cast(pa.float64(), safe=False).fill_null(1).to_numpy()
            is_trained &= weights == 1
            odd |= (weights != 0) & (weights != 1)
        elif name in WEIGHT_KEYS or _matters(template, name):
            odd |= fields[name].is_valid().to_numpy(zero_copy_only=False)
    codes = np.where(odd, -1, 2 * roles.indices.to_numpy() + is_trained).astype(np.int32)
    offsets = offsets_of(pc.list_value_length(chats).fill_null(0).to_numpy())
    texts = as_texts(fields[keys[1]].fill_null(""))
    return _Messages([role.as_py() for role in roles.dictionary], codes, texts, np.arange(len(codes)), offsets)


def _with_systems(messages: _Messages, systems: object) -> _Messages | None:
    if isinstance(systems, np.ndarray):  # Some tasks of a mixture lack the column.
        systems = from_values(with_nulls(systems))
    if isinstance(systems, pa.NullArray):
        return messages
    if not isinstance(systems, pa.Array) or not is_text(systems.type):
        return None
    texts = as_texts(systems.fill_null(""))
    has_one = pc.binary_length(texts).to_numpy() > 0
    places = messages.offsets[:-1][has_one]
    return _Messages(
        [*messages.role_names, _SYSTEM_COLUMN],
        np.insert(messages.codes, places, 2 * len(messages.role_names) + 1),
        pa.concat_arrays([messages.texts, texts]),
        np.insert(messages.entries, places, len(messages.texts) + np.flatnonzero(has_one)),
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
    parts = _PLACEHOLDERS.split(text)
    starts = list(accumulate(map(len, parts), initial=0))
    places = []
    for position in (position for target in targets for position in target):
        literal = bisect_right(starts[:-1:2], position) * 2 - 2
        if position > starts[literal + 1]:
            return None  # It lies inside a message.
        places.append((literal, len(parts[literal][: position - starts[literal]].encode())))
    pieces = [
        int(part.strip(_SPACE + PLACEHOLDER_EDGE)) if place % 2 else place // 2 for place, part in enumerate(parts)
    ]
    trimmed = [place % 2 and _SPACE not in part for place, part in enumerate(parts)]
    edges = np.array(places, np.int64).reshape(-1, 2)
    return _Form(parts[::2], np.array(pieces), np.array(trimmed, bool), edges, notes, exceptions)


def _blanked(content: object) -> object:
    return [{**part, "text": Blank()} for part in content] if isinstance(content, list) else Blank()


def _filled(forms: list[_Form], kinds: np.ndarray, rows: np.ndarray, messages: _Messages) -> Rendered:
    """Row ``rows[i]`` has the form ``kinds[i]``."""

    def for_rows(tables: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        bounds = offsets_of(np.array([len(table) for table in tables]))
        counts = np.diff(bounds)[kinds]
        return np.concatenate(tables)[ranges(bounds[kinds], counts)], counts

    # Every piece is an entry of one array: the literals, then the messages, then the messages trimmed.
    literals = [literal for form in forms for literal in form.literals]
    bases = offsets_of(np.array([len(form.literals) for form in forms]))
    tables = []
    for form, base in zip(forms, bases, strict=False):
        is_message = np.arange(len(form.pieces)) % 2
        firsts = np.where(is_message, len(literals) + form.trimmed * len(messages.texts), base + form.pieces)
        tables.append(np.column_stack([firsts, is_message, form.pieces * is_message]))
    pieces, counts = for_rows(tables)
    stock: list[pa.Array] = [pa.array(literals, TEXT), messages.texts]
    if any(form.trimmed.any() for form in forms):
        stock.append(templates_arrow.trimmed(messages.texts))
    entries = messages.entries[np.repeat(messages.offsets[rows], counts) + pieces[:, 2]]
    joined = pa.concat_arrays(stock).take(pieces[:, 0] + pieces[:, 1] * entries)

    # The pieces now lie end to end, so the texts are the same bytes under fewer offsets.
    data, piece_starts = bytes_of(joined)
    row_starts = offsets_of(counts)
    text_starts = piece_starts[row_starts]
    texts = texts_of(data, text_starts)
    places, counts = for_rows([form.targets for form in forms])
    owners = np.repeat(np.arange(len(rows)), counts)
    positions = piece_starts[row_starts[owners] + places[:, 0]] + places[:, 1] - text_starts[owners]
    notes: dict[Note, list[int]] = {}
    for kind, form in enumerate(forms):
        for note in form.notes if form.notes and kind in kinds else ():
            notes.setdefault(note, []).extend(rows[kinds == kind].tolist())
    return Rendered(rows, texts, np.column_stack([rows[owners[::2]], positions[::2], positions[1::2]]), notes)
