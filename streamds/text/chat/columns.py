"""Plain conversations rendered a column at a time.

Most templates write the same text around the messages whatever these say. That text is found once for each sequence
of roles, by rendering blanks, and Arrow fills it in. Every other conversation, and so every error, is left to Jinja.
"""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.ragged import offsets_of, ranges
from streamds.text.chat.jinja import Blank, Inspected
from streamds.text.chat.messages import LAYOUTS, role_of
from streamds.text.chat.template import ChatTemplate
from streamds.text.engines.texts import as_texts, bytes_of, texts_of
from streamds.text.templates import arrow as templates_arrow

_TEXT = pa.large_string()


class Rendered(NamedTuple):
    """Some rows' texts, and the ranges of bytes to train on."""

    rows: np.ndarray
    texts: pa.LargeStringArray
    targets: np.ndarray  # One line a range: row, start, stop.


class _Form(NamedTuple):
    """A conversation's text as pieces: the template's own, a message, the template's own, and so on."""

    literals: list[str]
    pieces: np.ndarray  # The index of a literal or of a message, in turn.
    trimmed: np.ndarray  # For each piece, whether it is a message that loses the whitespace at its ends.
    targets: np.ndarray  # Starts and stops in turn, each as a literal's piece and a count of bytes into it.


class ColumnRenderer:
    """Renders the plain conversations of a column with one template."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    def render(self, chats: pa.Array, allowed: np.ndarray, avoid: str | None) -> Rendered | None:
        """Those of the ``allowed`` rows that are plain, and in which the regular expression ``avoid`` finds nothing."""
        if not (self.template.jinja.takes_blanks and isinstance(chats, pa.ListArray | pa.LargeListArray)):
            return None
        messages = chats.flatten()
        if not isinstance(messages, pa.StructArray):
            return None
        fields = dict(zip(messages.type.names, messages.flatten(), strict=True))
        keys = next((keys for keys in LAYOUTS if set(keys) <= fields.keys()), None)
        if keys is None or any(fields[key].type not in (pa.string(), _TEXT) for key in keys):
            return None
        roles = fields[keys[0]].fill_null("").dictionary_encode()
        contents = as_texts(fields[keys[1]].fill_null(""))
        trimmed = templates_arrow.trimmed(contents)
        odd = pc.binary_length(trimmed).to_numpy() == 0  # The messages that are left to Jinja.
        for name in fields.keys() - keys:
            odd |= fields[name].is_valid().to_numpy(zero_copy_only=False)
        if avoid is not None:
            odd |= pc.match_substring_regex(contents, avoid).to_numpy(zero_copy_only=False)
        offsets = offsets_of(pc.list_value_length(chats).fill_null(0).to_numpy())
        rows = np.flatnonzero(allowed & (np.diff(offsets_of(odd)[offsets]) == 0))

        # Each row's sequence of roles is viewed as one binary value, so that Arrow can find the distinct ones.
        codes = roles.indices.to_numpy()
        buffers = [None, pa.py_buffer((offsets * codes.itemsize).data), pa.py_buffer(codes.data)]
        shapes = pa.Array.from_buffers(pa.large_binary(), len(chats), buffers).take(rows).dictionary_encode()
        role_names = [role.as_py() for role in roles.dictionary]
        found = [
            _form(self.template, tuple(role_names[code] for code in np.frombuffer(shape.as_py(), codes.dtype)))
            for shape in shapes.dictionary
        ]
        forms = [form for form in found if form is not None]
        if not forms:
            return None
        has_form, kinds = np.array([form is not None for form in found]), shapes.indices.to_numpy()
        rows, kinds = rows[has_form[kinds]], (np.cumsum(has_form) - 1)[kinds[has_form[kinds]]]
        return _filled(forms, kinds, rows, offsets[rows], contents, trimmed)


@lru_cache(maxsize=4096)
def _form(template: ChatTemplate, roles: tuple[str, ...]) -> _Form | None:
    """None if conversations with these roles need Jinja."""
    if not roles or "function_call" in roles:
        return None
    try:
        text, targets = template.render(
            [
                {"role": role_of(role, template), "content": Blank(Blank.spelling(number))}
                for number, role in enumerate(roles)
            ]
        )
    except (Exception, Inspected):
        return None
    parts = text.split("\ud800")
    starts = list(accumulate((len(part) + 1 for part in parts), initial=0))
    places = []
    for position in (position for target in targets for position in target):
        piece = bisect_right(starts, position) - 1
        if piece % 2:
            return None
        places.append((piece, len(parts[piece][: position - starts[piece]].encode())))
    pieces = [int(part.rstrip("t")) if place % 2 else place // 2 for place, part in enumerate(parts)]
    trimmed = [place % 2 and part.endswith("t") for place, part in enumerate(parts)]
    return _Form(parts[::2], np.array(pieces), np.array(trimmed, bool), np.array(places, np.int64).reshape(-1, 2))


def _filled(
    forms: list[_Form], kinds: np.ndarray, rows: np.ndarray, firsts: np.ndarray, contents: pa.Array, trimmed: pa.Array
) -> Rendered:
    """Row ``rows[i]`` has the form ``kinds[i]``, and its messages begin at ``firsts[i]`` in ``contents``."""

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
        entries = form.pieces + np.where(is_message, len(literals) + form.trimmed * len(contents), base)
        tables.append(np.column_stack([entries, is_message]))
    pieces, counts = for_rows(tables)
    stock = [pa.array(literals, _TEXT), contents]
    if any(form.trimmed.any() for form in forms):
        stock.append(trimmed)
    joined = pa.concat_arrays(stock).take(pieces[:, 0] + pieces[:, 1] * np.repeat(firsts, counts))

    # The pieces now lie end to end, so the texts are the same bytes under fewer offsets.
    data, piece_starts = bytes_of(joined)
    row_starts = offsets_of(counts)
    text_starts = piece_starts[row_starts]
    texts = texts_of(data, text_starts)
    places, counts = for_rows([form.targets for form in forms])
    owners = np.repeat(np.arange(len(rows)), counts)
    positions = piece_starts[row_starts[owners] + places[:, 0]] + places[:, 1] - text_starts[owners]
    return Rendered(rows, texts, np.column_stack([rows[owners[::2]], positions[::2], positions[1::2]]))
