"""How ``tokenize`` turns conversations into sequences, with the assistant's tokens as labels."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.paths import as_text_array, columns_of, read_field
from streamds.columns.ragged import Part, Ragged, copy_runs, pooled
from streamds.columns.span import Span
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.recipe.counters import ROWS_IN_PYTHON, Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import IGNORED_LABEL, Traits
from streamds.stages.tokenize.encoders import Encoder
from streamds.stages.tokenize.sequences import Sequences
from streamds.text.chat.columns import Rendered, render_columns
from streamds.text.chat.messages import TOOL_KEYS, as_chat, is_trained, read_conversation, read_tools, without_nulls
from streamds.text.chat.pieces import NOTICES
from streamds.text.chat.template import ChatTemplate, pattern_of
from streamds.text.engines.texts import as_texts, bytes_of
from streamds.text.marks import QUOTED

SYSTEM = "system"
OPTIONS = "chat_template_kwargs"  # The column of a row's own template variables.
_ESCAPED_QUOTED = ascii(QUOTED)[1:-1]  # As JSON and ``repr`` may spell it.

Tools: TypeAlias = list[dict[str, object]]  # JSON schemas.


class SplitTurns(RowStage):
    """For ``train_on="each"``: a row for each answer of a conversation, which ends with that answer.

    Each answer then is a last turn, which templates write as the model generates it, with its reasoning.
    """

    verb = "split_turns"
    one_to_one = False
    multiplies = True

    def __init__(self, path: str) -> None:
        self.path, self.makes, self.reads = path, (path,), columns_of(path)

    def arguments(self) -> dict[str, object]:
        return {"messages": self.path}

    def traits(self, before: Traits) -> Traits:
        before.require_path(self.path, "tokenize")
        return before.adding([self.path])

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        made: list[list[object]] = []
        for row, chat in enumerate(cols.to_values(read_field(span, self.path, "tokenize"))):
            messages = listed if isinstance(listed := as_chat(chat), list | tuple) else []
            ends = [number + 1 for number, message in enumerate(messages) if is_trained(message)]
            # A row with no answer stays as it is, for ``tokenize`` to count or to refuse.
            made.append(
                [json.dumps(messages[:end]) if isinstance(chat, str) else messages[:end] for end in ends] or [chat]
            )
            if ends and ends[-1] < len(messages):
                notice = f'{span.locate(row)} goes on after its last answer, and train_on="each" leaves that out.'
                counters.count("messages_after_last_answer", len(messages) - ends[-1], notice)
        chats = cols.from_values([chat for chats in made for chat in chats])
        return span.expand(np.array(list(map(len, made)))).with_columns({self.path: chats})


@dataclass(frozen=True)
class ChatEncoder(Encoder):
    """Renders each conversation with a chat template, encodes the text, and labels the tokens of its targets."""

    templates: Mapping[str, ChatTemplate]  # "default", and perhaps "tool_use" for rows that have tools.
    tools: str | Tools | None  # A column, or the tools of every row.
    system: str | None = SYSTEM  # The column of system prompts, which rows need not have.
    quotes_all: bool = False  # Every special token that a message spells stays text, and not just those of turns.
    revision = 1

    @property
    def has_labels(self) -> bool:  # type: ignore[override]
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
        chats, tools = read_field(span, self.fields[0], "tokenize"), self._tools_by_row(span)
        if self.system in (None, SYSTEM):
            systems = span.columns[SYSTEM] if self.system in span.columns else pa.nulls(len(span))
        else:
            systems = read_field(span, self.system, "tokenize")

        # Rows without tools may be plain enough to be rendered a column at a time. The rest go through Jinja.
        parts, remaining = [], dict[int, ChatEncoder]()
        for options, rows in _by_options(span).items():
            try:
                templates = {name: _varied(template, options) for name, template in self.templates.items()}
                if own_tools := read_tools(json.loads(options).get("tools")):
                    tools |= dict.fromkeys(rows.tolist(), own_tools)
            except (StreamdsError, ValueError) as error:
                raise StreamdsError(f"tokenize cannot use {OPTIONS!r} of {span.locate(rows[0])}: {error}") from None
            own = self if options == "{}" else replace(self, templates=templates)  # Its turns may have other markers.
            bare = np.setdiff1d(rows, list(tools), assume_unique=True) if tools else rows
            parts.append(render_columns(templates["default"], chats, systems, bare, own._quoted_pattern))
            if len(parts[-1].rows) < len(rows):
                remaining |= dict.fromkeys(np.setdiff1d(rows, parts[-1].rows).tolist(), own)
        quoted, with_tools = dict[int, np.ndarray](), set[int]()
        if remaining:
            rest, quoted, with_tools = self._render_rows(span, remaining, chats, systems, tools, counters)
            parts.append(rest)
        return Sequences((self._labelled(parts, quoted),), self.layout, frozenset(with_tools))

    def _tools_by_row(self, span: Span) -> dict[int, Tools]:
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
        self,
        span: Span,
        encoders: Mapping[int, "ChatEncoder"],
        chats: cols.Column,
        systems: cols.Column,
        tools: Mapping[int, Tools],
        counters: Counters,
    ) -> tuple[Rendered, dict[int, np.ndarray], set[int]]:
        """The rows that have ``encoders``; by row, the bytes at which a token is to stay text; the rows with tools."""
        rows, texts, targets, quoted, with_tools = np.array(list(encoders)), [], [], {}, set()
        counters.count(ROWS_IN_PYTHON, len(rows))
        prompts = cols.with_nulls(systems.take(rows))
        for (row, own), chat, system in zip(encoders.items(), cols.to_values(chats.take(rows)), prompts, strict=True):
            template = own.templates["tool_use" if row in tools and "tool_use" in own.templates else "default"]
            try:
                read = read_conversation(chat, template.forms, tools.get(row), system)
                read = read._replace(messages=own._quote(read.messages), tools=own._quote(read.tools))
                text, answers, notes = template.render(read)
            except Exception as error:
                reason = error if type(error) is ValueError else f"the chat template fails: {error}"
                raise StreamdsError(
                    f"tokenize cannot use {self.fields[0]!r} of {span.locate(row)}: {reason}."
                ) from error
            for note in notes:
                counters.count(note, 1, f"in {span.locate(row)}, {NOTICES[note]} Loader.stats counts this as {note}.")
            if read.has_tools:
                with_tools.add(row)
            targets += [(row, _size(text[:start]), _size(text[:stop])) for start, stop in answers]
            stretches = text.replace(_ESCAPED_QUOTED, QUOTED).split(QUOTED)
            if len(stretches) > 1:
                quoted[row] = np.cumsum(list(map(_size, stretches[:-1])))
            texts.append("".join(stretches))
        array = as_texts(as_text_array(texts, lambda index: span.locate(rows[index]), self.fields[0]))
        return Rendered(rows, array, np.array(targets, np.int64).reshape(-1, 3)), quoted, with_tools

    def _labelled(self, parts: list[Rendered], quoted: Mapping[int, np.ndarray]) -> Part:
        """The ids and labels of all rows, in order."""
        texts, targets = parts[0].texts, np.concatenate([part.targets for part in parts])
        if len(parts) > 1:
            order = np.argsort(np.concatenate([part.rows for part in parts]))
            texts = as_texts(pa.concat_arrays([part.texts for part in parts]).take(order))
        trains_on_all = (targets[:, 2] - targets[:, 1]).sum() == len(bytes_of(texts)[0]) and len(targets) == len(texts)
        if not quoted and (trains_on_all or not self.has_labels):
            ids = self.tokenizer.encode(texts)
            return Part.of(ids, ids.values if self.has_labels else None)
        ids, starts, ends = self.tokenizer.encode_with_ends(texts, quoted)
        return Part.of(ids, _labels(ids, starts, ends, targets) if self.has_labels else None)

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
    if options == "{}":
        return template
    variables = {**template.settings.variables, **json.loads(options)}
    variables.pop("tools", None)
    return ChatTemplate(template.source, template.settings._replace(variables=variables))


def _labels(ids: Ragged, starts: np.ndarray, ends: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A token is a target if any of its bytes is."""
    rows, target_starts, target_stops = targets[targets[:, 1] < targets[:, 2]].T
    lows, highs = ids.offsets[rows], ids.offsets[rows + 1]
    firsts = np.where(target_starts == 0, lows, _first_above(ends, target_starts, lows, highs))
    stops = np.maximum(_first_above(starts, target_stops - 1, lows, highs), firsts)
    labels = pooled(len(ids.values), np.int32)
    labels.fill(IGNORED_LABEL)
    return copy_runs(ids.values, firsts, stops - firsts, labels, firsts)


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
