"""How ``tokenize`` turns conversations into sequences, with the assistant's tokens as labels."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns import arrays as cols
from streamds.columns.paths import as_text_array, read_field
from streamds.columns.ragged import Part, Ragged
from streamds.columns.span import Span
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.recipe.counters import ROWS_IN_PYTHON, Counters
from streamds.recipe.traits import IGNORED_LABEL
from streamds.stages.tokenize.encoders import Encoder
from streamds.stages.tokenize.sequences import Sequences
from streamds.text.chat.columns import Rendered, render_columns
from streamds.text.chat.messages import TOOL_KEYS, read_conversation, read_tools, without_nulls
from streamds.text.chat.notes import NOTICES, Note
from streamds.text.chat.template import ChatTemplate, pattern_of
from streamds.text.marks import QUOTED

SYSTEM = "system"
OPTIONS = "chat_template_kwargs"  # The column of a row's own template variables.
_ESCAPED_QUOTED = ascii(QUOTED)[1:-1]  # As JSON and ``repr`` may spell it.

Tools: TypeAlias = list[dict[str, object]]  # JSON schemas.


@dataclass(frozen=True)
class ChatEncoder(Encoder):
    """Renders each conversation with a chat template, encodes the text, and labels the tokens of its targets."""

    templates: Mapping[str, ChatTemplate]  # "default", and perhaps "tool_use" for rows that have tools.
    tools: str | Tools | None  # A column, or the tools of every row.
    system: str | None = SYSTEM  # The column of system prompts, which rows need not have.
    quotes_all: bool = False  # Every special token that a message spells stays text, and not just those of turns.
    revision = 1

    @property
    def has_labels(self) -> bool:
        return self.templates["default"].settings.train_on is not None

    @property
    def optional_fields(self) -> tuple[str, ...]:
        return (*self._tool_columns, *filter(None, [self.system]), OPTIONS)

    @property
    def _tool_columns(self) -> tuple[str, ...]:
        if not isinstance(self.tools, str):
            return ()
        return TOOL_KEYS if self.tools == "tools" else (self.tools,)

    def arguments(self) -> dict[str, object]:
        settings = self.templates["default"].settings
        return {
            **super().arguments(),
            "templates": {name: template.source for name, template in self.templates.items()},
            "variables": settings.variables,
            "train_on": settings.train_on,
            "tools": self.tools,
            "system": self.system,
            "split_special_tokens": self.quotes_all,
        }

    @cached_property
    def _quoted_pattern(self) -> str:
        """Finds the tokens that stay text where a message spells them."""
        template, tokenizer = self.templates["default"], self.tokenizer
        tokens = template.forms.turn_markers(template.special_pattern)
        tokens |= {tokenizer.special_tokens.get(f"{role}_token", "") for role in ("bos", "eos", "pad", "unk")}
        tokens |= set(template.settings.special_tokens if self.quotes_all else ())
        return pattern_of(token for token in tokens if token and tokenizer.token_id(token) is not None)

    def encode(self, span: Span, counters: Counters) -> Sequences:
        parts, quoted = [], dict[int, np.ndarray]()
        for options, rows in _by_options(span).items():
            own = span if len(rows) == len(span) else span.take(rows)
            made, marks = self._with_options(options, own)._render(own, counters)
            parts += [(rows, each) for each in made]
            quoted |= {int(rows[row]): each for row, each in marks.items()}
        texts, targets = _merged(parts, span, counters)
        sizes = pc.binary_length(texts).to_numpy()
        trains_on_all = (targets[:, 2] - targets[:, 1]).sum() == sizes.sum() and len(targets) == len(span)
        if not quoted and (trains_on_all or not self.has_labels):
            ids = self.tokenizer.encode(texts)
            return Sequences((Part.of(ids, ids.values if self.has_labels else None),), self.layout)
        ids, starts, ends = self.tokenizer.encode_with_ends(texts, quoted)
        labels = _labels(ids, starts, ends, targets) if self.has_labels else None
        return Sequences((Part.of(ids, labels),), self.layout)

    def _with_options(self, options: str, span: Span) -> "ChatEncoder":
        """The encoder for rows that have these variables. It is only asked to render."""
        if options == "{}":
            return self
        try:
            tools = read_tools(json.loads(options).get("tools")) or self.tools
            templates = {name: _varied(template, options) for name, template in self.templates.items()}
        except (StreamdsError, ValueError) as error:
            raise StreamdsError(f"tokenize cannot use {OPTIONS!r} of {span.locate(0)}: {error}") from None
        return replace(self, templates=templates, tools=tools)

    def _render(self, span: Span, counters: Counters) -> tuple[list[Rendered], dict[int, np.ndarray]]:
        """All rows as text, and by row the bytes at which data spells a token that is to stay text."""
        chats, tools = read_field(span, self.fields[0], "tokenize"), self.tools_by_row(span)
        systems = None
        if self.system is not None and (self.system != SYSTEM or SYSTEM in span.columns):
            systems = span.columns[SYSTEM] if self.system == SYSTEM else read_field(span, self.system, "tokenize")

        # Rows without tools may be plain enough to be rendered a column at a time. The rest go through Jinja.
        remains = np.zeros(len(span), bool)
        remains[list(tools)] = True
        plain = render_columns(self.templates["default"], chats, systems, ~remains, self._quoted_pattern)
        if plain is not None and len(plain.rows) == len(span):
            return [plain], {}
        rows = np.setdiff1d(np.arange(len(span)), [] if plain is None else plain.rows)
        counters.count(ROWS_IN_PYTHON, len(rows))
        prompts = [None] * len(rows) if systems is None else cols.with_nulls(systems.take(rows))
        rest, quoted = self._render_rows(span, rows, cols.to_values(chats.take(rows)), prompts, tools)
        return [rest] if plain is None else [plain, rest], quoted

    def tools_by_row(self, span: Span) -> dict[int, Tools]:
        if not isinstance(self.tools, str):
            return dict.fromkeys(range(len(span)), self.tools) if self.tools else {}
        found = {}
        for name in filter(span.columns.__contains__, self._tool_columns):
            for row, stored in enumerate(cols.with_nulls(span.columns[name])):
                try:
                    if stored and (tools := read_tools(without_nulls(stored))):
                        found[row] = tools
                except ValueError as error:
                    raise StreamdsError(
                        f"tokenize cannot read {name!r} of {span.locate(row)}: {error}. To ignore it, pass tools=[]."
                    ) from None
        return found

    def _render_rows(
        self, span: Span, rows: np.ndarray, chats: list[object], systems: list[object], tools: Mapping[int, Tools]
    ) -> tuple[Rendered, dict[int, np.ndarray]]:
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
            stretches = text.replace(_ESCAPED_QUOTED, QUOTED).split(QUOTED)
            if len(stretches) > 1:
                quoted[row], text = np.cumsum(list(map(_size, stretches[:-1]))), "".join(stretches)
            texts.append(text)
        array = as_text_array(texts, lambda index: span.locate(rows[index]), self.fields[0])
        assert isinstance(array, pa.LargeStringArray)
        return Rendered(rows, array, np.array(targets, np.int64).reshape(-1, 3), notes), quoted

    def _quote(self, value: Any) -> Any:
        """A JSON value in whose texts each token that is to stay text is marked."""
        if isinstance(value, str):
            return re.sub(self._quoted_pattern, lambda match: match[0][0] + QUOTED + match[0][1:], value)
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return [self._quote(item) for item in value] if isinstance(value, list | tuple) else value


def _by_options(span: Span) -> dict[str, np.ndarray]:
    """The rows that have each set of template variables, which is given as JSON."""
    if OPTIONS not in span.columns:
        return {"{}": np.arange(len(span))}
    groups: dict[str, list[int]] = {}
    for row, stored in enumerate(cols.with_nulls(span.columns[OPTIONS])):
        try:
            given = json.loads(stored) if stored and isinstance(stored, str) else stored
            groups.setdefault(json.dumps({**without_nulls(given or {})}), []).append(row)
        except (TypeError, ValueError):
            raise StreamdsError(
                f"{OPTIONS!r} must be a JSON object, but {span.locate(row)} has {stored!r:.80}."
            ) from None
    return {options: np.array(rows) for options, rows in groups.items()}


@lru_cache(maxsize=256)
def _varied(template: ChatTemplate, options: str) -> ChatTemplate:
    variables = {**template.settings.variables, **json.loads(options)}
    variables.pop("tools", None)
    return ChatTemplate(template.source, template.settings._replace(variables=variables))


def _merged(parts: list[tuple[np.ndarray, Rendered]], span: Span, counters: Counters) -> tuple[Any, np.ndarray]:
    """The texts and targets of all rows in order. Each part comes with the span's numbers for its rows."""
    for rows, part in parts:
        for note, own in part.notes.items():
            notice = f"in {span.locate(rows[min(own)])}, {NOTICES[note]} Loader.stats counts this as {note}."
            counters.count(note, len(own), notice)
    if len(parts) == 1:
        return parts[0][1].texts, parts[0][1].targets
    order = np.argsort(np.concatenate([rows[part.rows] for rows, part in parts]))
    targets = np.concatenate([np.column_stack([rows[part.targets[:, 0]], part.targets[:, 1:]]) for rows, part in parts])
    texts = pa.concat_arrays([part.texts for _, part in parts]).take(order)
    return texts, targets[np.argsort(targets[:, 0], kind="stable")]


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
    text = text.replace(_ESCAPED_QUOTED, "")
    return len(text) if text.isascii() else len(text.encode(errors="ignore"))
