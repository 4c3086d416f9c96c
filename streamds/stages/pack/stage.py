"""The two ways of packing: ``JoinAndCut`` for text, and ``BestFit`` for examples that stay whole."""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from streamds.columns.arrays import Column
from streamds.columns.ragged import Ragged, offsets_of, ranges
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import Cuts, CutStage, GroupStage, Stage, Wanted
from streamds.recipe.style import ATTENTION_MASK, INPUT_IDS, LABELS, POSITION_IDS, SEQ_IDX
from streamds.recipe.traits import IGNORED_LABEL, Traits
from streamds.stages.ids import is_present, list_lengths, read_aligned, read_ids, read_per_token
from streamds.stages.provenance import as_packs

SEQ_LENGTHS = "seq_lengths"  # A packed row that has this column asks ``batch`` for ``cu_seq_lens_q`` and its kin.
PACKED = (INPUT_IDS, ATTENTION_MASK, POSITION_IDS, LABELS, SEQ_LENGTHS, SEQ_IDX)  # All that ``pack`` itself may make.

TooLong: TypeAlias = Literal["drop", "truncate", "split", "error"]
_Flat: TypeAlias = dict[str, np.ndarray]  # By column, the values of all rows' tokens, end to end.


def would_discard(name: str) -> StreamdsError:
    return StreamdsError(
        f"pack would discard {name!r}, which says what to train on. Pack it along with keep=[{name!r}] "
        "and use it in your loss, since it does not change the labels; or drop it first."
    )


@dataclass(frozen=True)
class _Pack(Stage):
    """What both ways of packing share: ending each document, and laying pieces of documents out as rows."""

    verb = "pack"
    records = ("length", "end_id", "pad_id", "isolate", "cu_seqlens", "seq_idx")

    length: int
    end_id: int | None  # Ends each row that has no labels of its own, unless it ends so already.
    pad_id: int
    isolate: bool  # Rows get restarting ``position_ids`` in place of a mask.
    cu_seqlens: bool
    seq_idx: bool
    kept: Mapping[str, int]  # The columns that are packed along, each with what pads it.
    reads_labels: bool
    refused: tuple[str, ...]  # Loss masks that only the rows can show, as after a function or in JSON Lines.

    def arguments(self) -> dict[str, object]:
        return {**super().arguments(), "keep": list(self.kept)}

    @property
    def _inputs(self) -> tuple[str, ...]:
        inputs = [INPUT_IDS, POSITION_IDS if self.isolate else ATTENTION_MASK, LABELS]
        if self.cu_seqlens:
            inputs.append(SEQ_LENGTHS)
        if self.seq_idx:
            inputs.append(SEQ_IDX)
        return tuple(inputs)

    def traits(self, before: Traits) -> Traits:
        return replace(
            before,
            columns=(*self._inputs, *self.kept),
            complete=True,
            label_names={},
            tokens=before.tokens and replace(before.tokens, inputs=self._inputs, cells=(), kept=tuple(self.kept)),
            pad_values={name: pad for name, pad in self.kept.items() if pad},
            packed=True,
        )

    def needs(self, wanted: Wanted) -> Wanted:
        return frozenset([INPUT_IDS, LABELS] if self.reads_labels else [INPUT_IDS]).union(self.kept, self.refused)

    def sizes(self, span: Span) -> np.ndarray:
        ids = read_ids(span, INPUT_IDS, self.verb)
        return ids.lengths + self._lacks_end(ids)

    def _lacks_end(self, ids: Ragged) -> np.ndarray:
        if self.end_id is None:
            return np.zeros(len(ids.offsets) - 1, bool)
        lacks = ids.lengths == 0
        lacks[~lacks] = ids.values[ids.offsets[1:][~lacks] - 1] != self.end_id
        return lacks

    def _ended(self, span: Span, ids: Ragged, labels: Ragged, lacks: np.ndarray) -> tuple[_Flat, np.ndarray]:
        """The columns to pack and their rows' offsets, with an end token added to each row that ``lacks`` one."""
        for name in self.refused:
            if name in span.columns and list_lengths(span.columns[name]).any():
                raise would_discard(name)
        columns = {INPUT_IDS: ids.values, LABELS: labels.values}
        columns |= {name: read_per_token(span, name, ids, self.verb).values for name in self.kept}
        if not lacks.any():
            return columns, ids.offsets
        places = ids.offsets[1:][lacks]
        for name, values in columns.items():
            if name in self.kept:  # An added token gets the value of the token before it, as a weight should.
                added = np.full(len(places), self.kept[name], values.dtype)
                has_tokens = ids.lengths[lacks] > 0
                added[has_tokens] = values[places[has_tokens] - 1]
                columns[name] = np.insert(values, places, added)
            elif name == LABELS and labels is ids:
                columns[name] = columns[INPUT_IDS]
            else:
                columns[name] = np.insert(_signed(values), places, self.end_id or 0)
        return columns, offsets_of(ids.lengths + lacks)

    def _rows(self, span: Span, flat: _Flat, pieces: tuple[np.ndarray, ...], firsts: np.ndarray) -> Span:
        """Packs from the pieces' tokens laid end to end. ``as_packs`` describes ``pieces`` and ``firsts``."""
        _, _, lengths = pieces
        used = np.diff(offsets_of(lengths)[firsts])
        tails = self.length - used
        runs = np.column_stack([used, tails]).ravel()
        real = np.repeat(np.tile([True, False], len(used)), runs)

        def padded(values: np.ndarray, pad: int) -> np.ndarray:
            if len(values) == len(real):
                return values
            result = np.full(len(real), pad, _signed(values).dtype if pad else values.dtype)
            result[real] = values
            return result

        pads = {INPUT_IDS: self.pad_id, LABELS: IGNORED_LABEL, **self.kept}
        made = {name: padded(values, pads[name]) for name, values in flat.items()}
        if self.isolate:
            # The tail is one more sequence, so that the sequences of a batch cover all of its positions.
            sequences = np.insert(lengths, firsts[1:][tails > 0], tails[tails > 0])
            beginnings = offsets_of(sequences)[:-1]
            made[POSITION_IDS] = np.arange(len(real), dtype=np.int32) - beginnings.astype(np.int32).repeat(sequences)
            sequence_offsets = firsts + offsets_of(tails > 0)
            if self.seq_idx:
                numbers = ranges(np.zeros_like(used), np.diff(sequence_offsets))
                made[SEQ_IDX] = numbers.astype(np.int32).repeat(sequences)
            for name in (name for name, pad in pads.items() if pad == IGNORED_LABEL):
                made[name] = _signed(made[name]).copy()
                made[name][beginnings] = IGNORED_LABEL  # Else the end of one example is trained to predict the next.
        else:
            made[ATTENTION_MASK] = real.view(np.int8)
        offsets = np.arange(len(used) + 1) * self.length
        columns: dict[str, Column] = {
            name: Ragged(made[name], offsets).to_arrow() for name in (*self._inputs, *self.kept) if name in made
        }
        if self.cu_seqlens:
            columns[SEQ_LENGTHS] = Ragged(sequences, sequence_offsets).to_arrow()
        return as_packs(span, columns, pieces, firsts)


def _signed(values: np.ndarray) -> np.ndarray:
    """Stored ids may be of a type, such as uint16, that has no room for -100 or for an added end token."""
    return values if values.dtype in (np.int32, np.int64) else values.astype(np.int64)


@dataclass(frozen=True)
class JoinAndCut(_Pack, CutStage):
    """Joins documents and cuts them anywhere. It reads labels only to refuse those that a function added."""

    def cut(self, span: Span, offset: int, final: bool, counters: Counters) -> Cuts:
        if self.reads_labels and LABELS in span.columns:
            labelled = np.flatnonzero(list_lengths(span.columns[LABELS]))
            if len(labelled):
                raise StreamdsError(
                    f"{span.locate(labelled[0])} has labels of its own, which pack would replace. Pass whole=True to "
                    "keep each example whole with its labels, or whole=False to train on every token."
                )
        ids = read_ids(span, INPUT_IDS, self.verb)
        flat, offsets = self._ended(span, ids, ids, self._lacks_end(ids))
        total = offsets[-1]
        edges = np.arange(offset, total + 1, self.length)
        if final and edges[-1] < total:
            counters.count("padding_tokens", edges[-1] + self.length - total)
            edges = np.append(edges, total)
        # Every row has at least its end token, so no two rows start at the same place.
        breaks = np.union1d(edges, offsets[(offsets > offset) & (offsets < edges[-1])])
        rows = np.searchsorted(offsets, breaks, side="right") - 1
        starts = breaks - offsets[rows]
        firsts = np.searchsorted(breaks, edges)
        flat = {name: values[offset : edges[-1]] for name, values in flat.items()}
        packs = self._rows(span, flat, (rows[:-1], starts[:-1], np.diff(breaks)), firsts)
        return Cuts(packs, rows[firsts[1:]], starts[firsts[1:]])


@dataclass(frozen=True)
class BestFit(_Pack, GroupStage):
    """Fits whole examples together, a group at a time, and keeps their labels."""

    group_rows: int
    group_tokens: int | None
    too_long: TooLong

    def arguments(self) -> dict[str, object]:
        group = {"group_tokens": self.group_tokens, "group_rows": None if self.group_tokens else self.group_rows}
        return {**super().arguments(), **group, "too_long": self.too_long}

    def regroup(self, span: Span, counters: Counters) -> Span:
        ids = read_ids(span, INPUT_IDS, self.verb)
        labels, lacks = ids, self._lacks_end(ids)
        if self.reads_labels and LABELS in span.columns:
            labels = read_aligned(span, LABELS, ids, self.verb)
            lacks &= ~is_present(span.columns[LABELS])  # Whatever made a row's labels has decided how it ends.
        flat, offsets = self._ended(span, ids, labels, lacks)
        lengths = self._kept_lengths(span, np.diff(offsets), counters)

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
        taken = ranges(offsets[rows] + starts, lengths)
        return self._rows(span, {name: values[taken] for name, values in flat.items()}, (rows, starts, lengths), firsts)

    def _kept_lengths(self, span: Span, lengths: np.ndarray, counters: Counters) -> np.ndarray:
        """How many of each example's tokens are packed."""
        counters.count("dropped_empty_rows", np.count_nonzero(lengths == 0), "pack left out rows that have no tokens.")
        over = lengths > self.length
        if not over.any():
            return lengths
        row = int(np.argmax(over))
        found = f"{span.locate(row)} has {lengths[row]} tokens, more than a pack of {self.length} holds"
        advice = "Raise the length, or give tokenize a max_length"
        if self.too_long == "error":
            raise StreamdsError(f'{found}. {advice}, or pass too_long="drop", "truncate" or "split".')
        if self.too_long == "split":
            counters.count("split_rows", np.count_nonzero(over))
            return lengths
        kept = np.where(over, self.length if self.too_long == "truncate" else 0, lengths)
        name, fate = ("truncated", "cut short") if self.too_long == "truncate" else ("dropped_long", "left out")
        notice = f"{found}. Such examples are {fate}, and Loader.stats counts them as {name}_rows. {advice}."
        counters.count(f"{name}_rows", np.count_nonzero(over), notice)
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
