"""The ways in which ``tokenize`` turns a row's fields into sequences."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.paths import TEXT, columns_of, read_lists, read_texts
from streamds.columns.ragged import Part, Ragged, inserted, offsets_of, ranges
from streamds.columns.span import Span
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.traits import IGNORED_LABEL
from streamds.stages.tokenize.sequences import Sequences, count_by_row, ids_around, layout_of
from streamds.text import Slot, Tokenizer
from streamds.text.engines.texts import bytes_of, joined

_USER = "tokenize"
# In the tagging schemes BIO, BIOES and BILOU: by a word's mark, those of its first, middle and last tokens.
_MARKS = {"B": "BII", "E": "IIE", "L": "IIL", "S": "BIE", "U": "BIL"}


@dataclass(frozen=True)
class Encoder:
    """One text, or a pair of texts, as the tokenizer lays them out."""

    tokenizer: Tokenizer
    fields: tuple[str, ...]
    layout: tuple[Slot, ...]
    revision = 0  # Its part of the stage's revision.
    has_labels = False

    @property
    def is_pair(self) -> bool:
        """Whether the model is given two separate texts."""
        return any(slot.sequence == 1 for slot in self.layout)

    @property
    def optional_fields(self) -> tuple[str, ...]:
        """The paths that it reads in the rows that have them."""
        return ()

    @property
    def columns(self) -> list[str]:
        """The columns that it may read."""
        return list(dict.fromkeys(name for field in self.fields + self.optional_fields for name in columns_of(field)))

    def arguments(self) -> dict[str, object]:
        return {"fields": list(self.fields), "layout": [list(slot) for slot in self.layout]}

    def encode(self, span: Span, counters: Counters) -> Sequences:
        texts = [read_texts(span, field, _USER) for field in self.fields]
        return Sequences(tuple(Part.of(self.tokenizer.encode(column)) for column in texts), self.layout)


def ending_of(tokenizer: Tokenizer, closing: list[int], way_out: str) -> tuple[int, ...]:
    """What follows an answer: the ``closing`` ids of a text, and the end token if it is not among them."""
    ending = closing if tokenizer.eos_id is None or tokenizer.eos_id in closing else [*closing, tokenizer.eos_id]
    if not ending:
        raise StreamdsError(
            f"The tokenizer {tokenizer.name!r} has no end token, so a model could not learn to stop. Pass a "
            f"transformers tokenizer with eos_token set, or {way_out}."
        )
    return tuple(ending)


@dataclass(frozen=True)
class AnswerEncoder(Encoder):
    """A prompt and its answer as one text, trained on the answer and on ``ending``."""

    ending: tuple[int, ...]
    is_pair = False
    has_labels = True

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str, target: str, add_special_tokens: bool) -> "AnswerEncoder":
        if not add_special_tokens:
            return cls(tokenizer, (text, target), layout_of(parts=2), ())
        opening, closing = ids_around(tokenizer.layout())
        ending = ending_of(tokenizer, closing, "end the target yourself and pass add_special_tokens=False")
        return cls(tokenizer, (text, target), layout_of(opening, parts=2), ending)

    def arguments(self) -> dict[str, object]:
        return {**super().arguments(), "ending": list(self.ending)}

    def encode(self, span: Span, counters: Counters) -> Sequences:
        prompts, answers = (read_texts(span, field, _USER) for field in self.fields)
        # Encoded apart, the two would not give the tokens of the whole: "Answer: " + "yes" ends in " yes".
        ids, _, ends = self.tokenizer.encode_with_ends(joined(prompts, answers))
        boundaries = np.repeat(np.diff(bytes_of(prompts)[1]), ids.lengths)
        answer_lengths = count_by_row(ends > boundaries, ids.offsets)
        prompt_lengths = ids.lengths - answer_lengths

        unended = np.ones(len(span), bool)
        if len(self.ending) == 1:
            answered = answer_lengths > 0
            unended[answered] = ids.values[ids.offsets[1:][answered] - 1] != self.ending[0]
        added = unended * len(self.ending)
        values = inserted(ids.values, ids.offsets[1:].repeat(added), np.tile(self.ending, unended.sum()))
        starts = offsets_of(ids.lengths + added)[:-1]
        answer = Part(values, starts + prompt_lengths, answer_lengths + added, labels=values)
        return Sequences((Part(values, starts, prompt_lengths), answer), self.layout)


@dataclass(frozen=True)
class WordEncoder(Encoder):
    """A list of words and a label for each, which goes to the word's first token or to all of them."""

    label_all_tokens: bool
    classes: tuple[str, ...]  # The labels' names, if they are known and go to all tokens.
    has_labels = True

    @property
    def revision(self) -> int:  # type: ignore[override]
        return int((self._tags != np.arange(len(self.classes))).any())

    @cached_property
    def _tags(self) -> np.ndarray:
        """By a word's label, that of its first token, of those in its middle and of its last, if it has several."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        tags = np.tile(np.arange(len(self.classes)), (3, 1))
        for number, name in enumerate(self.classes):
            mark, kind = name[:1], name[1:]
            if mark in _MARKS and kind[:1] in "-_" and {f"B{kind}", f"I{kind}"} <= numbers.keys():
                tags[:, number] = [numbers.get(each + kind, numbers[f"I{kind}"]) for each in _MARKS[mark]]
        return tags

    def arguments(self) -> dict[str, object]:
        return {**super().arguments(), "label_all_tokens": self.label_all_tokens}

    @cached_property
    def _spells_spaces(self) -> bool:
        """Whether a word's tokens differ after a space, as GPT-2's do. Words encoded bare would then run together."""
        ids = self.tokenizer.encode(pa.array(["a", "b", "a b"]))
        return not np.array_equal(ids.values[: ids.offsets[2]], ids.values[ids.offsets[2] :])

    def encode(self, span: Span, counters: Counters) -> Sequences:
        words = read_lists(span, self.fields[0], str, _USER)
        labels = Ragged.from_arrow(read_lists(span, self.fields[1], int, _USER))
        word_counts = pc.list_value_length(words).to_numpy()
        if not np.array_equal(word_counts, labels.lengths):
            row = int(np.argmax(word_counts != labels.lengths))
            raise StreamdsError(
                f"{span.locate(row)} has {word_counts[row]} words in {self.fields[0]!r} but {labels.lengths[row]} "
                f"labels in {self.fields[1]!r}. Give each word one label."
            )
        texts: pa.Array = pc.list_flatten(words)
        if self._spells_spaces:
            follows = np.ones(len(texts), np.int8)
            follows[labels.offsets[:-1][word_counts > 0]] = 0
            texts = joined(pa.array(["", " "], TEXT).take(follows), texts)
        ids = self.tokenizer.encode(texts)
        spelled = ids.lengths > 0
        notice = "the tokenizer gives some words no token, so their labels are unused."
        counters.count("words_without_tokens", np.count_nonzero(~spelled), notice)
        if self.label_all_tokens:
            aligned = np.repeat(labels.values.astype(np.int32), ids.lengths)
            places, sizes = ranges(np.zeros_like(ids.lengths), ids.lengths), ids.lengths.repeat(ids.lengths)
            changed = (sizes > 1) & (aligned >= 0) & (aligned < len(self.classes))
            parts = (places > 0).astype(int) + (places == sizes - 1)
            aligned[changed] = self._tags[parts[changed], aligned[changed]]
        else:
            aligned = np.full(len(ids.values), IGNORED_LABEL, np.int32)
            aligned[ids.offsets[:-1][spelled]] = labels.values[spelled]
        return Sequences((Part.of(Ragged(ids.values, ids.offsets[labels.offsets]), aligned),), self.layout)
