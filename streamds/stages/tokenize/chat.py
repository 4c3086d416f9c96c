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
from streamds.columns.ragged import Ragged, offsets_of, ranges
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.forking import cached_property
from streamds.recipe.counters import Counters
from streamds.recipe.traits import IGNORED_LABEL
from streamds.stages.tokenize.encoders import Encoder
from streamds.stages.tokenize.sequences import Part, Sequences
from streamds.text import Tokenizer
from streamds.text.chat.columns import ColumnRenderer, Rendered
from streamds.text.chat.messages import read_messages, read_tools
from streamds.text.chat.template import ChatTemplate

# Put inside special-token text in users' data, to find it again once rendered. No real text holds a lone surrogate.
_QUOTED = "\udbff\ud801"

Tools: TypeAlias = list[dict[str, object]]  # JSON schemas.


@dataclass(frozen=True)
class ChatEncoder(Encoder):
    """Renders each conversation with a chat template, encodes the text, and labels the tokens of its targets."""

    templates: Mapping[str, ChatTemplate]  # "default", and perhaps "tool_use" for rows that have tools.
    tools: str | Tools | None  # A column, or the tools of every row.
    literal_tokenizer: Tokenizer | None  # Set if special-token text in messages is to stay text.

    @property
    def has_labels(self) -> bool:
        return self.templates["default"].settings.train_on is not None

    @property
    def optional_fields(self) -> tuple[str, ...]:
        return (self.tools,) if isinstance(self.tools, str) else ()

    def arguments(self) -> dict[str, object]:
        settings = self.templates["default"].settings
        return {
            **super().arguments(),
            "templates": {name: template.source for name, template in self.templates.items()},
            "variables": settings.variables,
            "train_on": settings.train_on,
            "tools": self.tools,
        }

    @cached_property
    def _renderer(self) -> ColumnRenderer:
        return ColumnRenderer(self.templates["default"])

    def encode(self, span: Span, counters: Counters) -> Sequences:
        texts, targets, quoted = self._render(span, counters)
        if not self.has_labels and not quoted:
            return Sequences((Part.of(self.tokenizer.encode(texts)),), self.layout)
        ids, starts, ends = self.tokenizer.encode_with_ends(texts)
        if quoted:
            ids, starts, ends = self._as_text(texts, ids, starts, ends, quoted)
        # A token is a target if any of its bytes is. In bytes from the start of the first text, one search finds all.
        text_starts = offsets_of(pc.binary_length(texts).to_numpy())[:-1]
        shift = np.repeat(text_starts, ids.lengths)
        rows, target_starts, target_stops = targets[targets[:, 1] < targets[:, 2]].T
        first = np.searchsorted(ends + shift, text_starts[rows] + target_starts, side="right")
        first = np.where(target_starts == 0, ids.offsets[rows], first)
        stop = np.minimum(np.searchsorted(starts + shift, text_starts[rows] + target_stops), ids.offsets[rows + 1])
        trained = ranges(first, np.maximum(stop - first, 0))
        labels = np.full(len(ids.values), IGNORED_LABEL, np.int32)
        labels[trained] = ids.values[trained]
        return Sequences((Part.of(ids, labels if self.has_labels else None),), self.layout)

    def _render(self, span: Span, counters: Counters) -> tuple[pa.LargeStringArray, np.ndarray, dict[int, list[int]]]:
        """The texts, the targets as (row, start, stop), and by row the bytes at which data spells a special token."""
        chats, tools = read_field(span, self.fields[0], "tokenize"), self._tools(span)
        if not self.templates.get("tool_use", self.templates["default"]).shows_tools:
            counters.count(
                "rows_with_unshown_tools",
                len(tools),
                "the chat template has no place for tools, so the model does not see them. Pass a chat_template= that "
                "has, or describe them in a system message.",
            )
            tools = {}
        # Rows without tools may be plain enough to be rendered a column at a time. The rest go through Jinja.
        without_tools = np.ones(len(span), bool)
        without_tools[list(tools)] = False
        avoid = None if self.literal_tokenizer is None else self.templates["default"].special_pattern
        plain = self._renderer.render(chats, without_tools, avoid) if isinstance(chats, pa.Array) else None
        if plain is not None and len(plain.rows) == len(span):
            return plain.texts, plain.targets, {}
        rows = np.setdiff1d(np.arange(len(span)), [] if plain is None else plain.rows)
        rest, quoted = self._render_rows(span, rows, cols.to_values(chats.take(rows)), tools, counters)
        if plain is None:
            return rest.texts, rest.targets, quoted
        texts = pa.concat_arrays([plain.texts, rest.texts]).take(np.argsort(np.concatenate([plain.rows, rows])))
        return texts, np.concatenate([plain.targets, rest.targets]), quoted

    def _tools(self, span: Span) -> dict[int, Tools]:
        if not isinstance(self.tools, str):
            return dict.fromkeys(range(len(span)), self.tools) if self.tools else {}
        found = {}
        for row, stored in enumerate(cols.to_values(span.columns[self.tools]) if self.tools in span.columns else ()):
            try:
                if stored is not cols.ABSENT and (tools := read_tools(stored)):
                    found[row] = tools
            except ValueError as error:
                raise StreamdsError(
                    f"tokenize cannot read {self.tools!r} of {span.locate(row)}: {error}. To ignore it, pass tools=[]."
                ) from None
        return found

    def _render_rows(
        self, span: Span, rows: np.ndarray, chats: list[object], tools: Mapping[int, Tools], counters: Counters
    ) -> tuple[Rendered, dict[int, list[int]]]:
        texts, targets, quoted, calls_as_text = [], [], {}, 0
        for row, chat in zip(rows.tolist(), chats, strict=True):
            template = self.templates["tool_use" if row in tools and "tool_use" in self.templates else "default"]
            try:
                messages, rewritten = read_messages(chat, template)
                text, answers = template.render(*self._quote([messages, tools.get(row)]))
            except Exception as error:
                reason = error if type(error) is ValueError else f"the chat template fails: {error}"
                raise StreamdsError(
                    f"tokenize cannot use {self.fields[0]!r} of {span.locate(row)}: {reason}."
                ) from error
            calls_as_text += rewritten
            targets += [(row, _size(text[:start]), _size(text[:stop])) for start, stop in answers]
            if self.literal_tokenizer is not None and _QUOTED in text:
                quoted[row] = np.cumsum([_size(part) for part in text.split(_QUOTED)[:-1]]).tolist()
                text = text.replace(_QUOTED, "")
            texts.append(text)
        if calls_as_text:
            counters.count(
                "rows_with_tool_calls_as_text",
                calls_as_text,
                "the chat template has no form for tool calls, so each is written in its message as a line of JSON.",
            )
        array = as_text_array(texts, lambda index: span.locate(rows[index]), self.fields[0])
        assert isinstance(array, pa.LargeStringArray)
        return Rendered(rows, array, np.array(targets, np.int64).reshape(-1, 3)), quoted

    def _quote(self, value: Any) -> Any:
        """A JSON value in whose texts the spelling of each special token is marked, if that is to stay text."""
        if self.literal_tokenizer is None:
            return value
        if isinstance(value, str):
            pattern = self.templates["default"].special_pattern
            return re.sub(pattern, lambda match: match[0][0] + _QUOTED + match[0][1:], value)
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


def _size(text: str) -> int:
    """In bytes, not counting surrogates: ours are taken out, and any other is an error."""
    return len(text) if text.isascii() else len(text.encode(errors="ignore"))
