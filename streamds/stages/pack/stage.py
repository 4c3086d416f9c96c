"""The two ways of packing: ``JoinAndCut`` for text, and ``BestFit`` for examples that stay whole."""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from streamds.buffers import pooled
from streamds.columns.arrays import Column
from streamds.columns.media import refuse_left_out
from streamds.columns.ragged import Ragged, copy_runs, offsets_of, ranges
from streamds.columns.span import HIDDEN, SOURCE, Span
from streamds.errors import StreamdsError
from streamds.format.features import SHIFTED
from streamds.recipe.counters import Counters
from streamds.recipe.stage import Cuts, CutStage, GroupStage, Stage, Wanted, recorded
from streamds.recipe.style import ATTENTION_MASK, INPUT_IDS, LABELS, LOSS_MASKS, POSITION_IDS, SEQ_IDX
from streamds.recipe.traits import IGNORED_LABEL, Traits
from streamds.stages.ids import list_lengths
from streamds.stages.pack.documents import DocumentReader, Documents, signed
from streamds.stages.provenance import as_packs

SEQ_LENGTHS = "seq_lengths"  # A packed row that has this column asks ``batch`` for ``cu_seq_lens_q`` and its kin.
PACKED = (INPUT_IDS, ATTENTION_MASK, POSITION_IDS, LABELS, SEQ_LENGTHS, SEQ_IDX)  # All that ``pack`` itself may make.
TASK_IDS = "task_ids"
_INNER_ENDS = HIDDEN + "inner ends"  # See ``DocumentReader.inner_ends``.

TooLong: TypeAlias = Literal["drop", "truncate", "split", "error"]


@dataclass(frozen=True)
class _Pack(Stage):
    """What both ways of packing share: shifting labels, and laying pieces of documents out as rows."""

    verb = "pack"
    records = ("length", "pad_id", "isolate", "cu_seqlens", "seq_idx", "shift", "task_ids")

    length: int
    reader: DocumentReader
    pad_id: int
    isolate: bool  # Rows get restarting ``position_ids`` in place of a mask.
    cu_seqlens: bool
    seq_idx: bool
    shift: bool  # A position's label is the next token's.
    task_ids: bool
    obeys_masks: bool  # The recipe shows a loss mask, or stored ids that may have padding.
    watched: frozenset[str]  # The columns in which it looks for media, which it would leave behind.

    def arguments(self) -> dict[str, object]:
        return {**super().arguments(), **recorded(self.reader, "start_id", "end_id"), "keep": list(self.kept)}

    @property
    def revision(self) -> int:
        return int(self.obeys_masks)

    @property
    def kept(self) -> Mapping[str, int]:
        return self.reader.kept

    @property
    def _inputs(self) -> tuple[str, ...]:
        inputs = [INPUT_IDS, POSITION_IDS if self.isolate else ATTENTION_MASK, LABELS]
        if self.cu_seqlens:
            inputs.append(SEQ_LENGTHS)
        if self.seq_idx:
            inputs.append(SEQ_IDX)
        return tuple(inputs)

    @property
    def _extras(self) -> Mapping[str, int]:
        """The columns that are no input of a model, each with what pads it."""
        return {**self.kept, TASK_IDS: -1} if self.task_ids else self.kept

    def traits(self, before: Traits) -> Traits:
        if self.shift and before.shifted:
            raise StreamdsError("These labels are shifted already. Leave shift=True out of this pack.")
        return replace(
            before,
            columns=(*self._inputs, *self._extras),
            complete=True,
            label_names={},
            tokens=before.tokens and replace(before.tokens, inputs=self._inputs, cells=(), kept=tuple(self._extras)),
            pad_values={name: pad for name, pad in self._extras.items() if pad},
            packed=True,
            features={**before.features, LABELS: SHIFTED} if self.shift else before.features,
        )

    def needs(self, wanted: Wanted) -> Wanted:
        return self.reader.columns | self.watched

    def sizes(self, span: Span) -> np.ndarray:
        return self.reader.sizes(span)

    def _documents(self, span: Span) -> Documents:
        """With ``shift``, labels and loss masks move one place forward, before any document is cut."""
        refuse_left_out(span, self.watched, self.reader.columns, self.verb, "Give tokenize the model's processor.")
        documents = self.reader.read(span)
        if self.isolate and (inner_ends := self.reader.inner_ends(span, documents)) is not None:
            documents.flat[_INNER_ENDS] = inner_ends
        if self.shift:
            flat, offsets, _ = documents
            # Nothing follows the last token, nor a document that is kept apart from the next.
            ends = offsets[1:] if self.isolate else offsets[-1:]
            ends = np.append(ends, np.flatnonzero(flat.get(_INNER_ENDS, ())) + 1)
            for name, pad in {LABELS: IGNORED_LABEL, **self.kept}.items():
                if pad == IGNORED_LABEL or name in LOSS_MASKS:
                    values = flat[name]
                    flat[name] = pooled(len(values), signed(values[:0]).dtype if pad else values.dtype)
                    flat[name][:-1] = values[1:]
                    flat[name][ends[ends > 0] - 1] = pad
        return documents

    def _rows(self, span: Span, documents: Documents, pieces: tuple[np.ndarray, ...], firsts: np.ndarray) -> Span:
        """Packs from pieces of documents. ``as_packs`` describes ``pieces`` and ``firsts``."""
        (rows, starts, lengths), flat = pieces, documents.flat
        if self.task_ids:
            flat = {**flat, TASK_IDS: span.marks[:, SOURCE].astype(np.int32).repeat(np.diff(documents.offsets))}
        tails = self.length - np.diff(offsets_of(lengths)[firsts])
        size, starts = len(tails) * self.length, documents.offsets[rows] + starts
        places = offsets_of(lengths)[:-1] + offsets_of(tails)[:-1].repeat(np.diff(firsts))
        shifts = starts - places

        def laid_out(values: np.ndarray, pad: int) -> np.ndarray:
            if size and not tails.any() and (shifts == shifts[0]).all():  # As text that is cut nearly always is.
                return values[starts[0] : starts[0] + size]
            result = pooled(size, signed(values[:0]).dtype if pad else values.dtype)
            result.fill(pad)
            return copy_runs(values, starts, lengths, result, places)

        pads = {INPUT_IDS: self.pad_id, LABELS: IGNORED_LABEL, _INNER_ENDS: False, **self._extras}
        made = {name: laid_out(values, pads[name]) for name, values in flat.items()}
        if self.isolate:
            # The tail is one more sequence, so that the sequences of a batch cover all of its positions.
            sequences = np.insert(lengths, firsts[1:][tails > 0], tails[tails > 0])
            beginnings = offsets_of(sequences)[:-1]
            if _INNER_ENDS in made:
                beginnings = np.union1d(beginnings, np.flatnonzero(made[_INNER_ENDS][:-1]) + 1)
                sequences = np.diff(beginnings, append=size)
            counting, positions = np.arange(self.length), pooled(size, np.int32)
            made[POSITION_IDS] = copy_runs(counting, np.zeros_like(sequences), sequences, positions, beginnings)
            sequence_offsets = np.searchsorted(beginnings, np.arange(len(tails) + 1) * self.length)
            if self.seq_idx:
                numbers = ranges(np.zeros_like(tails), np.diff(sequence_offsets))
                made[SEQ_IDX] = numbers.astype(np.int32).repeat(sequences)
            for name in (name for name, pad in pads.items() if pad == IGNORED_LABEL and not self.shift):
                made[name] = signed(made[name]).copy()
                made[name][beginnings] = IGNORED_LABEL  # Else the end of one example is trained to predict the next.
        else:
            made[ATTENTION_MASK] = pooled(size, np.int8)
            made[ATTENTION_MASK].fill(1)
            made[ATTENTION_MASK][ranges(np.arange(1, len(tails) + 1) * self.length - tails, tails)] = 0
        offsets = np.arange(len(tails) + 1) * self.length
        columns: dict[str, Column] = {
            name: Ragged(made[name], offsets).to_arrow() for name in (*self._inputs, *self._extras) if name in made
        }
        if self.cu_seqlens:
            columns[SEQ_LENGTHS] = Ragged(sequences, sequence_offsets).to_arrow()
        return as_packs(span, columns, pieces, firsts)


@dataclass(frozen=True)
class JoinAndCut(_Pack, CutStage):
    """Joins documents and cuts them anywhere."""

    refused: tuple[str, ...]  # Labels and loss masks that only the rows can show, as after a function.

    def needs(self, wanted: Wanted) -> Wanted:
        return self.reader.columns.union(self.refused, self.watched)

    def cut(self, span: Span, offset: int, final: bool, counters: Counters) -> Cuts:
        for name in self.refused:
            if name in span.columns and len(rows := np.flatnonzero(list_lengths(span.columns[name]))):
                raise StreamdsError(
                    f"{span.locate(rows[0])} has {name!r} of its own, which says what to train on. Pass whole=True to "
                    "keep each example whole with its targets, or whole=False to train on every token."
                )
        documents = self._documents(span)
        offsets, total = documents.offsets, documents.offsets[-1]
        # With ``shift``, a pack waits for the token after it, and a last token alone has nothing to predict.
        last = max(total - self.shift, offset)
        edges = np.arange(offset, last + 1, self.length)
        if final and edges[-1] < last:
            counters.count("padding_tokens", edges[-1] + self.length - total)
            edges = np.append(edges, total)
        # Empty rows are passed over, so that no two start at the same place.
        inner = offsets[(offsets > offset) & (offsets < edges[-1]) & (np.diff(offsets, prepend=0) > 0)]
        breaks = np.sort(np.append(edges, inner[(inner - offset) % self.length != 0]))
        rows = np.searchsorted(offsets, breaks, side="right") - 1
        starts = breaks - offsets[rows]
        firsts = np.searchsorted(breaks, edges)
        packs = self._rows(span, documents, (rows[:-1], starts[:-1], np.diff(breaks)), firsts)
        return Cuts(packs, rows[firsts[1:]], starts[firsts[1:]])


@dataclass(frozen=True)
class BestFit(_Pack, GroupStage):
    """Fits whole examples together, a group at a time, and keeps their labels."""

    group_rows: int
    group_tokens: int | None
    too_long: TooLong
    splits_text: bool  # Long rows that have no targets are split, whatever ``too_long`` is.
    releases_gil = True  # Only choosing the packs holds it, for a microsecond a row.

    def arguments(self) -> dict[str, object]:
        group = {"group_tokens": self.group_tokens, "group_rows": None if self.group_tokens else self.group_rows}
        return {**super().arguments(), **group, **recorded(self, "too_long", "splits_text")}

    def regroup(self, span: Span, counters: Counters) -> Span:
        documents = self._documents(span)
        lengths = self._kept_lengths(span, np.diff(documents.offsets), documents.has_targets, counters)

        # A row is one piece, unless it is left out or split.
        counts = -(-lengths // self.length)
        rows = np.arange(len(span)).repeat(counts)
        starts = ranges(np.zeros_like(counts), counts) * self.length
        lengths = np.minimum(lengths[rows] - starts, self.length)
        packs = best_fit(lengths, self.length)
        order = np.argsort(packs, kind="stable")
        rows, starts, lengths = rows[order], starts[order], lengths[order]
        firsts = np.append(np.flatnonzero(np.diff(packs[order], prepend=-1)), len(rows))
        counters.count("padding_tokens", (len(firsts) - 1) * self.length - lengths.sum())
        return self._rows(span, documents, (rows, starts, lengths), firsts)

    def _kept_lengths(self, span: Span, lengths: np.ndarray, has_targets: np.ndarray, counters: Counters) -> np.ndarray:
        """How many of each document's tokens are packed."""
        counters.count("dropped_empty_rows", np.count_nonzero(lengths == 0))
        is_long = lengths > self.length
        if not is_long.any():
            return lengths
        is_split = is_long & ((self.too_long == "split") | (self.splits_text & ~has_targets))
        counters.count("split_rows", np.count_nonzero(is_split))
        over = is_long & ~is_split
        if self.too_long == "error" and over.any():
            row = int(np.argmax(over))
            raise StreamdsError(
                f"{span.locate(row)} has {lengths[row]} tokens, more than a pack of {self.length} holds. Raise the "
                f'length, give tokenize max_length={self.length}, or pass too_long="drop", "truncate" or "split".'
            )
        kept = np.where(over, self.length if self.too_long == "truncate" else 0, lengths)
        if over.any():
            name = "truncated" if self.too_long == "truncate" else "dropped_long"
            counters.count(f"{name}_rows", np.count_nonzero(over))
            counters.count(f"{name}_tokens", (lengths - kept).sum())
        return kept


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each row's pack: longest first, each goes where it leaves the least room.

    A pack is numbered by the row that opened it, so packs come in the order of the input and not by length.
    """
    count = len(lengths)
    packs = [0] * count
    open_packs: list[int] = []  # Sorted ``room * count + pack``; plain integers compare faster than pairs.
    order = np.argsort(-lengths, kind="stable")
    for row, size in zip(order.tolist(), (lengths[order] * count).tolist(), strict=True):
        place = bisect_left(open_packs, size)
        chosen = open_packs.pop(place) if place < len(open_packs) else capacity * count + row
        packs[row] = chosen % count
        insort(open_packs, chosen - size)
    return np.array(packs, np.int64)
