"""How ``tokenize`` turns conversations into sequences, with the assistant's tokens as labels."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.paths import as_text_array, read_field
from streamds.columns.ragged import Part, Ragged, offsets_of
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import ROWS_IN_PYTHON, Counters
from streamds.recipe.traits import IGNORED_LABEL
from streamds.stages.tokenize.encoders import Encoder
from streamds.stages.tokenize.sequences import Sequences
from streamds.text import Tokenizer
from streamds.text.chat.columns import Rendered, render_columns
from streamds.text.chat.messages import read_conversation, read_tools
from streamds.text.chat.notes import NOTICES, Note
from streamds.text.chat.template import ChatTemplate
from streamds.text.marks import QUOTED

SYSTEM = "system"
_OLD_TOOLS = "functions"  # OpenAI's older name for the column "tools".

Tools: TypeAlias = list[dict[str, object]]  # JSON schemas.


@dataclass(frozen=True)
class ChatEncoder(Encoder):
    """Renders each conversation with a chat template, encodes the text, and labels the tokens of its targets."""

    templates: Mapping[str, ChatTemplate]  # "default", and perhaps "tool_use" for rows that have tools.
    tools: str | Tools | None  # A column, or the tools of every row.
    literal_tokenizer: Tokenizer | None  # Set if special-token text in messages is to stay text.
    system: str | None = SYSTEM  # The column of system prompts, which rows need not have.

    @property
    def has_labels(self) -> bool:
        return self.templates["default"].settings.train_on is not None

    @property
    def optional_fields(self) -> tuple[str, ...]:
        return self._tool_columns if self.system is None else (*self._tool_columns, self.system)

    @property
    def _tool_columns(self) -> tuple[str, ...]:
        if not isinstance(self.tools, str):
            return ()
        return (_OLD_TOOLS, self.tools) if self.tools == "tools" else (self.tools,)

    def arguments(self) -> dict[str, object]:
        settings = self.templates["default"].settings
        return {
            **super().arguments(),
            "templates": {name: template.source for name, template in self.templates.items()},
            "variables": settings.variables,
            "train_on": settings.train_on,
            "tools": self.tools,
            "system": self.system,
            "split_special_tokens": self.literal_tokenizer is not None,
        }

    def encode(self, span: Span, counters: Counters) -> Sequences:
        (_, texts, targets, notes), quoted = self._render(span, counters)
        for note, rows in notes.items():
            if rows:
                notice = f"in {span.locate(min(rows))}, {NOTICES[note]} Loader.stats counts this as {note}."
                counters.count(note, len(rows), notice)
        sizes = pc.binary_length(texts).to_numpy()
        trains_on_all = (targets[:, 2] - targets[:, 1]).sum() == sizes.sum() and len(targets) == len(span)
        if not quoted and (trains_on_all or not self.has_labels):
            ids = self.tokenizer.encode(texts)
            return Sequences((Part.of(ids, ids.values if self.has_labels else None),), self.layout)
        ids, starts, ends = self.tokenizer.encode_with_ends(texts)
        if quoted:
            ids, starts, ends = self._as_text(texts, ids, starts, ends, quoted)
        labels = _labels(ids, starts, ends, targets) if self.has_labels else None
        return Sequences((Part.of(ids, labels),), self.layout)

    def _render(self, span: Span, counters: Counters) -> tuple[Rendered, dict[int, list[int]]]:
        """All rows as text, and by row the bytes at which data spells a special token."""
        chats, tools = read_field(span, self.fields[0], "tokenize"), self._tools(span)
        systems = None
        if self.system is not None and (self.system != SYSTEM or SYSTEM in span.columns):
            systems = span.columns[SYSTEM] if self.system == SYSTEM else read_field(span, self.system, "tokenize")

        # Rows without tools may be plain enough to be rendered a column at a time. The rest go through Jinja.
        remains = np.zeros(len(span), bool)
        remains[list(tools)] = True
        template = self.templates["default"]
        avoid = None if self.literal_tokenizer is None else template.special_pattern
        plain = render_columns(template, chats, systems, ~remains, avoid)
        if plain is not None and len(plain.rows) == len(span):
            return plain, {}
        rows = np.setdiff1d(np.arange(len(span)), [] if plain is None else plain.rows)
        counters.count(ROWS_IN_PYTHON, len(rows))
        prompts = [None] * len(rows) if systems is None else cols.with_nulls(systems.take(rows))
        rest, quoted = self._render_rows(span, rows, cols.to_values(chats.take(rows)), prompts, tools)
        if plain is None:
            return rest, quoted
        texts = pa.concat_arrays([plain.texts, rest.texts]).take(np.argsort(np.concatenate([plain.rows, rows])))
        targets = np.concatenate([plain.targets, rest.targets])
        notes = {note: plain.notes.get(note, []) + rest.notes.get(note, []) for note in NOTICES}
        return Rendered(np.arange(len(span)), texts, targets[np.argsort(targets[:, 0], kind="stable")], notes), quoted

    def _tools(self, span: Span) -> dict[int, Tools]:
        if not isinstance(self.tools, str):
            return dict.fromkeys(range(len(span)), self.tools) if self.tools else {}
        found = {}
        for name in filter(span.columns.__contains__, self._tool_columns):
            for row, stored in enumerate(cols.with_nulls(span.columns[name])):
                try:
                    if tools := read_tools(stored):
                        found[row] = tools
                except ValueError as error:
                    raise StreamdsError(
                        f"tokenize cannot read {name!r} of {span.locate(row)}: {error}. To ignore it, pass tools=[]."
                    ) from None
        return found

    def _render_rows(
        self, span: Span, rows: np.ndarray, chats: list[object], systems: list[object], tools: Mapping[int, Tools]
    ) -> tuple[Rendered, dict[int, list[int]]]:
        texts, targets, quoted = [], [], {}
        notes: dict[Note, list[int]] = {}
        for row, chat, system in zip(rows.tolist(), chats, systems, strict=True):
            template = self.templates["tool_use" if row in tools and "tool_use" in self.templates else "default"]
            try:
                read = read_conversation(chat, template.forms, tools.get(row), system)
                read = read._replace(messages=self._quote(read.messages), tools=self._quote(read.tools))
                text, answers, found = template.render(read)
            except Exception as error:
                reason = error if type(error) is ValueError else f"the chat template fails: {error}"
                raise StreamdsError(
                    f"tokenize cannot use {self.fields[0]!r} of {span.locate(row)}: {reason}."
                ) from error
            for note in found:
                notes.setdefault(note, []).append(row)
            targets += [(row, _size(text[:start]), _size(text[:stop])) for start, stop in answers]
            if self.literal_tokenizer is not None and QUOTED in text:
                quoted[row] = np.cumsum([_size(part) for part in text.split(QUOTED)[:-1]]).tolist()
                text = text.replace(QUOTED, "")
            texts.append(text)
        array = as_text_array(texts, lambda index: span.locate(rows[index]), self.fields[0])
        assert isinstance(array, pa.LargeStringArray)
        return Rendered(rows, array, np.array(targets, np.int64).reshape(-1, 3), notes), quoted

    def _quote(self, value: Any) -> Any:
        """A JSON value in whose texts the spelling of each special token is marked, if that is to stay text."""
        if self.literal_tokenizer is None:
            return value
        if isinstance(value, str):
            pattern = self.templates["default"].special_pattern
            return re.sub(pattern, lambda match: match[0][0] + QUOTED + match[0][1:], value)
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return [self._quote(item) for item in value] if isinstance(value, list | tuple) else value

    def _as_text(
        self, texts: pa.Array, ids: Ragged, starts: np.ndarray, ends: np.ndarray, quoted: dict[int, list[int]]
    ) -> tuple[Ragged, np.ndarray, np.ndarray]:
        """Encode anew, as plain text, each stretch between the template's special tokens where data spelled one."""
        assert self.literal_tokenizer is not None
        rows = np.split(np.stack([ids.values, starts, ends]), ids.offsets[1:-1], axis=1)
        for row, marks in quoted.items():
            tokens, data = rows[row], texts[row].as_py().encode()
            is_special = np.isin(tokens[0], list(self.tokenizer.special_ids))
            is_quoted = np.searchsorted(marks, tokens[1], "right") < np.searchsorted(marks, tokens[2], "right")
            edges = [-1, *np.flatnonzero(is_special & ~is_quoted).tolist(), tokens.shape[1]]
            parts = []
            for before, after in pairwise(edges):
                part = tokens[:, before + 1 : after]
                if is_special[before + 1 : after].any():
                    start, stop = part[1, 0], part[2, -1]
                    again, *places = self.literal_tokenizer.encode_with_ends(pa.array([data[start:stop].decode()]))
                    part = np.stack([again.values, *(place + start for place in places)])
                parts += [part, tokens[:, after : after + 1]]
            rows[row] = np.concatenate(parts, axis=1)
        values, starts, ends = np.concatenate(rows, axis=1)
        return Ragged(values.astype(np.int32), offsets_of(np.array([row.shape[1] for row in rows]))), starts, ends


def _labels(ids: Ragged, starts: np.ndarray, ends: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A token is a target if any of its bytes is. The ``targets`` are in order."""
    rows, target_starts, target_stops = targets[targets[:, 1] < targets[:, 2]].T
    lows, highs = ids.offsets[rows], ids.offsets[rows + 1]
    firsts = np.where(target_starts == 0, lows, _first_above(ends, target_starts, lows, highs))
    stops = np.maximum(_first_above(starts, target_stops - 1, lows, highs), firsts)
    # Two targets may share a token, so an edge never steps back.
    edges = np.maximum.accumulate(np.column_stack([firsts, stops]).ravel())
    runs = np.diff(edges, prepend=0, append=len(ids.values))
    labels = ids.values.astype(np.int32)
    np.putmask(labels, np.repeat(np.arange(len(runs)) % 2 == 0, runs), IGNORED_LABEL)
    return labels


def _first_above(values: np.ndarray, limits: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """A binary search in each of the sorted runs ``values[lows[i]:highs[i]]``, for the first above ``limits[i]``."""
    while (is_open := lows < highs).any():
        middles = (lows + highs) // 2
        is_above = values.take(middles, mode="clip") > limits
        lows, highs = np.where(is_open & ~is_above, middles + 1, lows), np.where(is_above, middles, highs)
    return lows


def _size(text: str) -> int:
    """In bytes, not counting surrogates: ours are taken out, and any other is an error."""
    return len(text) if text.isascii() else len(text.encode(errors="ignore"))
