"""From prompts and completions to ids: one whole sequence for each completion, and where its prompt ends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column
from streamds.columns.paths import columns_of, read_field
from streamds.columns.ragged import Part, Ragged, offsets_of, ranges
from streamds.columns.span import Span
from streamds.recipe.counters import Counters
from streamds.recipe.style import INPUT_IDS, LABELS
from streamds.stages.ids import flattened
from streamds.stages.tokenize.chat import OPTIONS, ChatEncoder
from streamds.stages.tokenize.examples import CompletionExamples, as_texts, read_examples
from streamds.stages.tokenize.sequences import Sequences, count_by_row, layout_of
from streamds.stages.tokenize.stage import reporting_engine
from streamds.text import Tokenizer
from streamds.text.chat.messages import is_unanswered
from streamds.text.engines.texts import bytes_of

USER = "tokenize_completions"


class Lines(NamedTuple):
    """The sequences of some rows, one for each completion, before any is cut."""

    ids: Ragged
    labels: np.ndarray  # Beside the ids: what the chat encoder would train on, or for texts the ids themselves.
    offsets: np.ndarray  # Row ``i`` has the lines ``offsets[i]:offsets[i + 1]``.
    prompt_lengths: np.ndarray  # By row, how many ids at the start of each of its lines are prompt.
    opening_lengths: np.ndarray  # By row, how many of those the tokenizer put before the text.

    @classmethod
    def join(cls, groups: list["Lines"]) -> "Lines":
        arrays = ((each.ids.values, each.ids.lengths, each.labels, np.diff(each.offsets), *each[3:]) for each in groups)
        ids, lengths, labels, counts, prompts, openings = map(np.concatenate, zip(*arrays, strict=True))
        return cls(Ragged(ids, offsets_of(lengths)), labels, offsets_of(counts), prompts, openings)

    def take(self, rows: np.ndarray) -> "Lines":
        counts = np.diff(self.offsets)[rows]
        lines = ranges(self.offsets[rows], counts)
        ids, labels = self.ids.take(lines), self.ids._replace(values=self.labels).take(lines).values
        return Lines(ids, labels, offsets_of(counts), self.prompt_lengths[rows], self.opening_lengths[rows])

    def by_line(self, by_row: np.ndarray) -> np.ndarray:
        return np.repeat(by_row, np.diff(self.offsets))

    def by_row(self, combine: np.ufunc, by_line: np.ndarray) -> np.ndarray:
        return combine.reduceat(by_line, self.offsets[:-1])

    @property
    def prompts(self) -> Part:
        """One for each line."""
        return Part(self.ids.values, self.ids.offsets[:-1], self.by_line(self.prompt_lengths))

    @property
    def answers(self) -> Part:
        ids, starts, lengths, _ = self.prompts
        return Part(ids, starts + lengths, self.ids.lengths - lengths, self.labels)


def count_identical(span: Span, answers: Part, offsets: np.ndarray, counters: Counters) -> None:
    """Count the rows that have nothing to compare. Row ``i`` has the answers ``offsets[i]:offsets[i + 1]``."""
    firsts = np.repeat(offsets[:-1], np.diff(offsets))
    is_as_long = (answers.lengths == answers.lengths[firsts]) & (firsts != np.arange(len(firsts)))
    first = Part(answers.ids, answers.starts[firsts], answers.lengths * is_as_long)
    repeats = count_by_row(is_as_long & (shared_lengths(answers, first) == answers.lengths), offsets)
    is_identical = (repeats > 0) & (repeats == np.diff(offsets) - 1)
    problem = "has completions with the same tokens, so nothing tells them apart. Such rows are kept"
    count_rows("rows_with_identical_completions", is_identical, problem, span, counters)


def count_rows(name: str, flags: np.ndarray, problem: str, span: Span, counters: Counters) -> None:
    """Count the flagged rows, and point out the first."""
    if flags.any():
        notice = f"{span.locate(int(flags.argmax()))} {problem}. Loader.stats counts them as {name}."
        counters.count(name, np.count_nonzero(flags), notice)


def count_truncation(span: Span, lost: np.ndarray, counters: Counters) -> None:
    """``lost`` is how many tokens each row had beyond ``max_length``."""
    counters.count("truncated_tokens", lost.sum())
    count_rows("truncated_rows", lost > 0, "is longer than max_length. Such rows are cut", span, counters)


def shared_lengths(first: Part, second: Part) -> np.ndarray:
    """For each pair of runs, how many ids at their starts are the same."""
    lengths = np.minimum(first.lengths, second.lengths)
    offsets = offsets_of(lengths)
    differences = np.flatnonzero(first.ids[ranges(first.starts, lengths)] != second.ids[ranges(second.starts, lengths)])
    next_difference = np.append(differences, offsets[-1])[np.searchsorted(differences, offsets[:-1])]
    return np.minimum(next_difference - offsets[:-1], lengths)


@dataclass(frozen=True)
class CompletionEncoder:
    """Encodes each completion together with its prompt, since apart they would not give the tokens of the whole.

    The prompt is also encoded alone. It ends at the first id in which any of the row's sequences differs from that.
    """

    tokenizer: Tokenizer
    prompt: str | None
    completions: str | tuple[str, ...]
    opening: tuple[int, ...]  # The special ids before a text.
    ending: tuple[int, ...]  # Those after it. If there are none, a chat's last turn is left open too.
    chat_encoder: Callable[..., ChatEncoder]  # ``options.chat_encoder``, with all arguments bound but the column.
    has_template: bool
    finds_prompt: bool = True  # If not, every prompt has the length 0.
    user: str = USER  # What errors call it.
    may_spell_opening: bool = False  # A text that begins with the start token then gets no second one.
    _chat_encoders: dict[bool, ChatEncoder] = field(default_factory=dict, compare=False)

    @property
    def completion_fields(self) -> tuple[str, ...]:
        return (self.completions,) if isinstance(self.completions, str) else self.completions

    @property
    def fields(self) -> tuple[str, ...]:
        return self.completion_fields if self.prompt is None else (self.prompt, *self.completion_fields)

    @property
    def columns(self) -> frozenset[str]:
        """The columns that it may read."""
        paths = [*self.fields, *(self._chats(False).optional_fields if self.has_template else ())]
        return frozenset(name for path in paths for name in columns_of(path))

    @property
    def revision(self) -> int:
        return (self._chats(False).revision if self.has_template else 0) + self.may_spell_opening

    def arguments(self) -> dict[str, object]:
        return {
            "tokenizer": self.tokenizer.fingerprint,
            "prompt": self.prompt,
            "completions": self.completions if isinstance(self.completions, str) else list(self.completions),
            "opening": list(self.opening),
            "ending": list(self.ending),
            "chat": self._chats(False).arguments() if self.has_template else None,
        }

    def encode(self, span: Span, counters: Counters) -> Lines:
        examples = read_examples(span, self.prompt, self.completions, self.user)
        if (is_chat := examples.is_chat).any() and not is_chat.all():  # Texts and chats are encoded apart.
            groups = np.flatnonzero(~is_chat), np.flatnonzero(is_chat)
            made = Lines.join([self.encode(span.take(rows), counters) for rows in groups])
            return made.take(np.argsort(np.concatenate(groups)))
        if self.finds_prompt:
            examples = examples.with_shared_prompts(span)
        with reporting_engine(self.tokenizer, counters):
            return self._encode_alike(span, examples, is_chat[0], counters)

    def _encode_alike(self, span: Span, examples: CompletionExamples, is_chat: bool, counters: Counters) -> Lines:
        rows = examples.rows
        if is_chat:
            made = self._encode_chats(span.take(rows), examples.whole_chats(), False, counters)
            if not self.ending:
                made = made._replace(lengths=made.lengths - self._closing_lengths(span, made))
            laid_out = Sequences((made,), layout_of()).laid_out()
            if self.finds_prompt or len(rows) > len(span):  # A chat that is trained on as a whole needs no answer.
                self._count_empty(span, examples, _are_unanswered(examples.completions), counters)
        else:
            lengths = np.diff(bytes_of(as_texts(examples.completions, span, rows))[1])
            self._count_empty(span, examples, lengths == 0, counters)
            self._count_system_prompts(span, examples, counters)
            laid_out = self._encode_texts(examples.whole_texts(span), self.ending)
        ids, prompt_lengths = laid_out[INPUT_IDS], np.zeros(len(span), np.int64)
        if self.finds_prompt and examples.prompts is not None:
            if is_chat:  # What the template leaves out of the prompt has been counted with the whole chats.
                prompts = self._encode_chats(span, examples.prompts, True, Counters())
            else:
                prompts = Part.of(self._encode_texts(as_texts(examples.prompts, span, np.arange(len(span))))[INPUT_IDS])
            shared = shared_lengths(Part.of(ids), prompts.take(rows))
            prompt_lengths = np.minimum.reduceat(shared, examples.offsets[:-1])
        opening_lengths = np.minimum(prompt_lengths, 0 if is_chat else len(self.opening))
        return Lines(ids, laid_out.get(LABELS, ids).values, examples.offsets, prompt_lengths, opening_lengths)

    def _encode_texts(self, texts: pa.Array, ending: tuple[int, ...] = ()) -> dict[str, Ragged]:
        part = Part.of(self.tokenizer.encode(texts))
        if ending:  # A text that spells the end token itself does not get a second one.
            part = part._replace(lengths=part.lengths - _ending_lengths(part, np.array(ending[:1])))
        if self.may_spell_opening:
            zeros = np.zeros_like(part.lengths)
            spelled = shared_lengths(part, Part(np.array(self.opening), zeros, zeros + 1))
            part = part._replace(starts=part.starts + spelled, lengths=part.lengths - spelled)
        return Sequences((part,), layout_of(self.opening, ending)).laid_out()

    def _encode_chats(self, span: Span, chats: Column, is_prompt: bool, counters: Counters) -> Part:
        encoder = self._chats(is_prompt)
        return encoder.encode(span.with_columns({encoder.fields[0]: chats}), counters).parts[0]

    def _closing_lengths(self, span: Span, chats: Part) -> np.ndarray:
        """How many ids close each chat's last turn. They are those with which two unlike answers both end."""
        probes = [[{"role": "user", "content": "Probe"}, {"role": "assistant", "content": text}] for text in "ab"]
        rows = span.only([OPTIONS]).take(np.zeros(2, np.int64))
        ids, starts, lengths, _ = self._encode_chats(rows, cols.object_column(probes), False, Counters())
        first, second = (ids[start : start + length] for start, length in zip(starts, lengths, strict=True))
        (closing,) = _ending_lengths(Part(first, np.array([0]), lengths[:1]), second)
        return _ending_lengths(chats, first[len(first) - closing :])

    def _chats(self, is_prompt: bool) -> ChatEncoder:
        if is_prompt not in self._chat_encoders:
            # Errors speak of a column by this name, which the joined conversations are given.
            name = self.prompt if is_prompt and self.prompt else " or ".join(self.completion_fields)
            self._chat_encoders[is_prompt] = self.chat_encoder(name, **({"train_on": None} if is_prompt else {}))
        return self._chat_encoders[is_prompt]

    def _count_empty(self, span: Span, examples: CompletionExamples, is_empty: np.ndarray, counters: Counters) -> None:
        problem = f"has an empty answer in {' or '.join(map(repr, self.completion_fields))}. Such rows are kept"
        has_empty = np.logical_or.reduceat(is_empty, examples.offsets[:-1])
        count_rows("rows_with_empty_completions", has_empty, problem, span, counters)

    def _count_system_prompts(self, span: Span, examples: CompletionExamples, counters: Counters) -> None:
        """Texts go through no template, so a system prompt reaches the model only if the prompt spells it out."""
        path = self._chats(False).system if self.has_template else None
        if path is None or examples.prompts is None or span.columns.keys().isdisjoint(columns_of(path)):
            return
        systems = cols.with_nulls(span.columns[path] if path in span.columns else read_field(span, path, self.user))
        pairs = zip(systems, cols.to_values(examples.prompts), strict=True)
        is_lost = np.array([isinstance(system, str) and system.strip() not in prompt for system, prompt in pairs])
        problem = f"is plain text, so its {path!r} does not reach the model. Make its prompt a chat with map"
        count_rows("unshown_system_prompts", is_lost, problem, span, counters)


def _are_unanswered(chats: Column) -> np.ndarray:
    messages, offsets = flattened(chats)
    return np.array(list(map(is_unanswered, cols.to_values(messages.take(offsets[1:] - 1)))))


def _ending_lengths(part: Part, ending: np.ndarray) -> np.ndarray:
    """How many ids at the end of each run are the same as those at the end of ``ending``."""
    backwards = Part(part.ids[::-1], len(part.ids) - part.starts - part.lengths, part.lengths)
    zeros = np.zeros_like(part.lengths)
    return shared_lengths(backwards, Part(ending[::-1], zeros, zeros + len(ending)))
