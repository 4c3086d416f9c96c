"""The stages that give TRL's collators the rows that TRL's own preparation would."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from trl import data_utils

from streamds.columns import arrays as cols
from streamds.columns.arrays import Column
from streamds.columns.media import refuse_left_out, watched
from streamds.columns.paths import shown
from streamds.columns.ragged import Part, Ragged, offsets_of, ranges
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import GroupStage, RowStage, Size, Wanted
from streamds.recipe.style import INPUT_IDS, LABELS, Side
from streamds.recipe.traits import IGNORED_LABEL, Traits
from streamds.stages.ids import flattened, read_aligned, read_ids, read_per_token
from streamds.stages.pack.stage import SEQ_LENGTHS
from streamds.stages.provenance import as_packs
from streamds.stages.tokenize.completion_encoder import (
    CompletionEncoder,
    Lines,
    count_identical,
    count_rows,
    count_truncation,
    shared_lengths,
)
from streamds.stages.tokenize.examples import read_examples

PAIR = ("chosen", "rejected")
GROUP_ROWS = 1000  # TRL packs and unpairs this many rows at a time. It is part of the order.

TRAINER = "The trainer"  # What errors call it.
_MEDIA_ADVICE = "Give it the model's processor, and a first row that has 'images', if only an empty list."


@dataclass(frozen=True)
class StoredIds:
    """Rows with a column of ids for each line. The first may have ``labels``, or ``masks`` of what is trained on."""

    names: tuple[str, ...]
    masks: tuple[str, ...] = ()

    @property
    def columns(self) -> frozenset[str]:
        return frozenset([*self.names, *self.masks, LABELS])

    def arguments(self) -> dict[str, object]:
        return {"ids": list(self.names), "masks": list(self.masks)}

    def encode(self, span: Span, counters: Counters) -> Lines:
        columns = [read_ids(span, name, TRAINER) for name in self.names]
        joined = Ragged(
            np.concatenate([each.values for each in columns], dtype=np.int64, casting="unsafe"),
            offsets_of(np.concatenate([each.lengths for each in columns])),
        )
        ids = joined.take(np.arange(len(joined.lengths)).reshape(len(columns), -1).T.ravel())
        labels = read_aligned(span, LABELS, ids, TRAINER).values if len(columns) == 1 else ids.values
        for name in self.masks:
            labels = np.where(read_per_token(span, name, ids, TRAINER).values, labels, IGNORED_LABEL)
        zeros = np.zeros(len(span), np.int64)
        return Lines(ids, labels, np.arange(len(span) + 1) * len(columns), zeros, zeros)


@dataclass(frozen=True)
class StoredCompletions:
    """Rows from ``tokenize_completions``, each with ``count`` lines."""

    count: int
    columns = frozenset([INPUT_IDS, LABELS])

    def arguments(self) -> dict[str, object]:
        return {"ids": [INPUT_IDS]}

    def encode(self, span: Span, counters: Counters) -> Lines:
        (ids, offsets), (labels, _) = (flattened(span.column(name, TRAINER)) for name in (INPUT_IDS, LABELS))
        counts = np.diff(offsets)
        if (counts != self.count).any():
            row = int(np.argmax(counts != self.count))
            raise StreamdsError(
                f"{TRAINER} needs {self.count} completion(s), but {span.locate(row)} has {counts[row]}."
            )
        lines = span.only(()).expand(counts).with_columns({INPUT_IDS: ids, LABELS: labels})
        line_ids = read_ids(lines, INPUT_IDS, TRAINER)
        line_labels = read_aligned(lines, LABELS, line_ids, TRAINER).values
        # An answer may begin with a turn of weight 0, so the prompt ends at a label or where the lines differ.
        whole = Part.of(line_ids)
        unlabelled = shared_lengths(
            whole._replace(ids=line_labels), whole._replace(ids=np.full_like(line_labels, IGNORED_LABEL))
        )
        firsts = offsets[:-1].repeat(counts)
        shared = shared_lengths(whole, Part(whole.ids, whole.starts[firsts], unlabelled))
        prompt_lengths = np.minimum.reduceat(shared, offsets[:-1])
        return Lines(line_ids, line_labels, offsets, prompt_lengths, np.zeros_like(prompt_lengths))


LineSource: TypeAlias = CompletionEncoder | StoredIds | StoredCompletions  # Where a stage gets its ids.


@dataclass(frozen=True)
class _Prepare(RowStage):
    """Makes the columns of ids that a collator takes, and leaves out the rows that TRL would."""

    source: LineSource
    outputs: tuple[str, ...]
    max_length: int | None
    cut_side: Side = "right"

    @property
    def revision(self) -> int:
        return self.source.revision if isinstance(self.source, CompletionEncoder) else 0

    def arguments(self) -> dict[str, object]:
        return {**self.source.arguments(), "max_length": self.max_length, "cut_side": self.cut_side}

    def traits(self, before: Traits) -> Traits:
        return replace(before.adding(self.outputs), tokens=None)

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else (wanted - set(self.outputs)) | self.source.columns

    def _output(self, span: Span, parts: list[Part], is_dropped: np.ndarray, wanted: Wanted) -> Span:
        """``parts`` has a run of ids for each row, for each of the outputs."""
        kept = np.flatnonzero(~is_dropped)
        made: dict[str, Column] = {
            name: Ragged(ids[ranges(starts[kept], lengths[kept])], offsets_of(lengths[kept])).to_arrow()
            for name, (ids, starts, lengths, _) in zip(self.outputs, parts, strict=True)
            if wanted is None or name in wanted
        }
        return span.only(wanted).take(kept).with_columns(made)


def _line_by_line(part: Part, count: int) -> list[Part]:
    """The first line of every row, the second, and so on, where all rows have ``count``."""
    return [part.take(slice(line, None, count)) for line in range(count)]


@dataclass(frozen=True)
class PrepareExamples(_Prepare):
    """``input_ids`` and ``labels`` for supervised fine-tuning."""

    masks_tokens: bool = True  # If not, every row has a target, so none is dropped and the stream keeps its length.

    verb = "prepare_examples"

    @property
    def one_to_one(self) -> bool:  # type: ignore[override]
        return self.max_length is None or not self.masks_tokens

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        lines = self.source.encode(span, counters)
        labels, ids = lines.labels.astype(np.int32), Part.of(lines.ids)
        labels[ranges(ids.starts, lines.prompt_lengths)] = IGNORED_LABEL
        if self.max_length is not None:
            ids = ids.cut(np.minimum(ids.lengths, self.max_length), self.cut_side)
        targets_before = offsets_of(labels != IGNORED_LABEL)
        is_untrained = targets_before[ids.starts + ids.lengths] == targets_before[ids.starts]
        if self.one_to_one:
            problem = "has no token to train on. Such rows are kept"
            count_rows("rows_without_target", is_untrained, problem, span, counters)
        else:
            problem = f"has no token to train on within max_length={self.max_length}. Such rows are left out"
            count_rows("dropped_rows_without_target", is_untrained, problem, span, counters)
        is_dropped = is_untrained & (not self.one_to_one)
        count_truncation(span, (lines.ids.lengths - ids.lengths) * ~is_dropped, counters)
        return self._output(span, [ids, ids._replace(ids=labels)], is_dropped, wanted)


@dataclass(frozen=True)
class PrepareCompletions(_Prepare):
    """The ids of a prompt, and of each answer apart from it. The collator cuts them, and the loss is counted here.

    TRL's rows have no mask, so an answer's id that is not to be trained on passes through the collator as ``~id``.
    """

    can_mask: bool = True  # The collator is TRL's own, so its batch can be mended afterwards.

    verb = "prepare_completions"

    @property
    def one_to_one(self) -> bool:  # type: ignore[override]
        return self.max_length is None or self.cut_side == "left"

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        lines, count = self.source.encode(span, counters), len(self.outputs) - 1
        answers, is_dropped = lines.answers, np.zeros(len(span), bool)
        whole = lines.answers._replace(ids=np.where(lines.labels == IGNORED_LABEL, ~answers.ids, answers.ids))
        if not self.can_mask and (whole.ids[whole.positions()] < 0).any():
            raise StreamdsError(
                f"{TRAINER} cannot keep an answer of weight 0 out of the loss under another data_collator. Leave the "
                "collator out, or move such answers into the prompt."
            )
        if self.max_length is not None:
            lost = np.maximum(lines.ids.lengths - self.max_length, 0)
            if self.cut_side == "right":
                is_dropped = lines.prompt_lengths >= self.max_length
                problem = f"has a prompt that fills max_length={self.max_length}. Such rows are left out"
                count_rows("dropped_long_rows", is_dropped, problem, span, counters)
                answers = answers.cut(np.maximum(answers.lengths - lost, 0), "right")
            count_truncation(span, lines.by_row(np.add, lost) * ~is_dropped, counters)
        if (kept := np.flatnonzero(~is_dropped)).size:
            own = ranges(lines.offsets[kept], np.full(len(kept), count))
            count_identical(span.only(()).take(kept), answers.take(own), np.arange(len(kept) + 1) * count, counters)
        parts = [_line_by_line(lines.prompts, count)[0], *_line_by_line(whole, count)]
        return self._output(span, parts, is_dropped, wanted)


class PrepareWholePairs(_Prepare):
    """The ids of two whole sequences. A reward is read at a sequence's end, so one that is too long is never cut."""

    verb = "prepare_pairs"

    @property
    def one_to_one(self) -> bool:  # type: ignore[override]
        return self.max_length is None

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        lines = self.source.encode(span, counters)
        is_dropped = lines.by_row(np.maximum, lines.ids.lengths) > (self.max_length or np.inf)
        problem = f"is longer than max_length={self.max_length}. Such rows are left out"
        count_rows("dropped_long_rows", is_dropped, problem, span, counters)
        count_identical(span, Part.of(lines.ids), lines.offsets, counters)
        return self._output(span, _line_by_line(Part.of(lines.ids), 2), is_dropped, wanted)


@dataclass(frozen=True)
class Unpair(GroupStage):
    """Makes two rows of each pair, with a ``completion`` and a ``label``. A group's chosen answers come first."""

    prompt: str | None

    verb = "unpair"
    group_rows, group_tokens, length = GROUP_ROWS, None, 1

    def traits(self, before: Traits) -> Traits:
        return before.adding(["prompt", "completion", "label"])

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {"prompt", *PAIR}

    def output_size(self, before: Size) -> Size:
        return before.of_rows(2 * before.rows)

    def regroup(self, span: Span, counters: Counters) -> Span:
        examples = read_examples(span, self.prompt, PAIR, TRAINER).with_shared_prompts(span)
        assert examples.prompts is not None
        answers = cols.to_values(examples.completions)
        is_identical = np.array(list(map(operator.eq, answers[::2], answers[1::2])))
        problem = "has the same answer twice, which gets both labels. Such rows are kept"
        count_rows("rows_with_identical_completions", is_identical, problem, span, counters)
        is_chosen = np.arange(2 * len(span)) % 2 == 0
        rows = span.with_columns({"prompt": examples.prompts}).expand(np.full(len(span), 2))
        rows = rows.with_columns({"completion": examples.completions, "label": cols.from_values(is_chosen.tolist())})
        return rows.take(np.argsort(~is_chosen, kind="stable"))


@dataclass(frozen=True)
class PackAsTRL(GroupStage):
    """Packs with TRL's own functions. ``Stream.pack`` would make other packs, and so other losses than TRL's."""

    length: int
    strategy: str

    verb = "pack"
    group_rows, group_tokens = GROUP_ROWS, None
    records = ("length", "strategy")

    def traits(self, before: Traits) -> Traits:
        columns = (INPUT_IDS, LABELS) if self.strategy == "wrapped" else (INPUT_IDS, LABELS, SEQ_LENGTHS)
        return replace(before, columns=columns, complete=True, label_names={}, packed=True)

    def needs(self, wanted: Wanted) -> Wanted:
        return watched({}) | {INPUT_IDS, LABELS}

    def regroup(self, span: Span, counters: Counters) -> Span:
        refuse_left_out(span, watched({}), (INPUT_IDS, LABELS), TRAINER, "Pass rows from tokenize(processor).")
        ids, labels = read_ids(span, INPUT_IDS, self.verb), read_ids(span, LABELS, self.verb)
        # What is packed is each token's place among all of the group's, which also tells whose token it is.
        table = pa.table({"places": ids._replace(values=np.arange(len(ids.values))).to_arrow()})
        if self.strategy == "wrapped":
            table = data_utils._pack_wrapped(table, self.length)
        else:
            table = data_utils._pack_bfd(table, self.length, "split" if self.strategy == "bfd_split" else "truncate")
        if self.strategy == "bfd":
            count_truncation(span, np.maximum(ids.lengths - self.length, 0), counters)
        places, offsets = Ragged.from_arrow(table["places"].combine_chunks())
        columns: dict[str, Column] = {
            INPUT_IDS: Ragged(ids.values[places], offsets).to_arrow(),
            LABELS: Ragged(labels.values[places], offsets).to_arrow(),
        }
        if SEQ_LENGTHS in table.column_names:
            columns[SEQ_LENGTHS] = table[SEQ_LENGTHS].combine_chunks()

        owners = np.repeat(np.arange(len(span)), ids.lengths)[places]
        breaks = np.union1d(offsets, np.flatnonzero(np.diff(owners)) + 1)
        rows, firsts = owners[breaks[:-1]], np.searchsorted(breaks, offsets)
        starts = places[breaks[:-1]] - ids.offsets[rows]
        return as_packs(span, columns, (rows, starts, np.diff(breaks)), firsts)


@dataclass(frozen=True)
class Require(RowStage):
    """Refuses a row whose value in one column TRL would pass over, misread, or fail on without naming the row."""

    name: str
    accepts: Callable[[object], bool]  # It gets None for a row that lacks the column.
    needed: str

    verb = "require"
    is_light = True

    def arguments(self) -> dict[str, object]:
        return {"column": self.name}

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {self.name}

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        for row, value in enumerate(cols.with_nulls(span.columns[self.name]) if self.name in span.columns else [None]):
            if not self.accepts(value):
                raise StreamdsError(
                    f"{TRAINER} needs {self.needed}, but {span.locate(row)} has {shown(value)} as its {self.name!r}. "
                    "Filter such rows out, or change them with map."
                )
        return span


@dataclass(frozen=True)
class KeepColumns(RowStage):
    """As ``select``, but rows may lack any of the columns. The others are then not even read."""

    names: frozenset[str]

    verb = "keep_columns"
    is_light = True

    def arguments(self) -> dict[str, object]:
        return {"columns": sorted(self.names)}

    def traits(self, before: Traits) -> Traits:
        return before.renamed({name: name for name in before.columns if name in self.names})

    def needs(self, wanted: Wanted) -> Wanted:
        return (self.names if wanted is None else self.names & wanted) | (watched({}) if self.names else set())

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        if self.names:  # With none, rows are only being counted.
            refuse_left_out(span, watched({}), self.names, TRAINER, _MEDIA_ADVICE)
        return span.only(self.names)
