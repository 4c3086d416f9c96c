"""``pack``: rows of one length, made by cutting joined text or by fitting whole examples together."""

from bisect import bisect_left, insort
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

import numpy as np

from streamds.arguments import one_of, whole_number
from streamds.columns.arrays import Column
from streamds.columns.ragged import Ragged, offsets_of, ranges
from streamds.columns.span import KEY, Span
from streamds.errors import StreamdsError
from streamds.hashing import scramble
from streamds.recipe.counters import Counters
from streamds.recipe.stage import Cuts, CutStage, GroupStage, Stage, Wanted
from streamds.recipe.style import (
    ATTENTION_MASK,
    INPUT_IDS,
    LABELS,
    POSITION_IDS,
)
from streamds.recipe.traits import IGNORED_LABEL, Tokens, Traits
from streamds.stages.ids import is_present, list_lengths, may_gain, read_aligned, read_ids
from streamds.stages.provenance import PIECES, pieces_column

SEQ_LENGTHS = "seq_lengths"  # A packed row that has this column asks ``batch`` for ``cu_seq_lens_q`` and its kin.
PACKED = (INPUT_IDS, ATTENTION_MASK, POSITION_IDS, LABELS, SEQ_LENGTHS)  # All that a packed row may have.

# The default window decides the order of packs, so changing its bounds would change what saved states mean.
_PACK_WINDOW_ROWS = (1024, 8192)

_TooLong: TypeAlias = Literal["drop", "truncate", "error"]


def pack_stage(
    traits: Traits,
    length: int,
    whole: bool | None,
    isolate: bool,
    cu_seqlens: bool,
    too_long: str,
    window: int | None,
    end_id: int | None,
) -> Stage:
    """The stage of ``Stream.pack``, which describes the arguments."""
    tokens = traits.tokens
    length = whole_number("length", length, 1)
    one_of("whole", whole, (None, True, False))
    when_too_long: _TooLong = one_of("too_long", too_long, get_args(_TooLong))
    _require_packable(traits)
    has_labels = tokens.has_targets if tokens else LABELS in traits.columns
    may_gain_labels = may_gain(traits, LABELS)
    keeps_whole = has_labels if whole is None else whole

    end_id = _end_id(tokens) if end_id is None else whole_number("end_id", end_id)
    pad_id = None if tokens is None else tokens.tokenizer.pad_id
    if pad_id is None:
        pad_id = end_id or 0
    if keeps_whole:
        least, most = _PACK_WINDOW_ROWS
        return BestFit(
            length,
            end_id,
            pad_id,
            isolate=True,
            cu_seqlens=bool(cu_seqlens),
            reads_labels=has_labels or may_gain_labels,
            group_rows=min(max(length, least), most) if window is None else whole_number("window", window, 1),
            too_long=when_too_long,
        )
    if end_id is None:
        raise StreamdsError("pack joins documents with an end token, and knows of none for these ids. Pass end_id=.")
    return JoinAndCut(
        length,
        end_id,
        pad_id,
        isolate=bool(isolate or cu_seqlens),
        cu_seqlens=bool(cu_seqlens),
        reads_labels=whole is None and may_gain_labels,
    )


def _require_packable(traits: Traits) -> None:
    tokens = traits.tokens
    if traits.packed:
        raise StreamdsError("This stream is packed already. Pack it once, to the length that you train on.")
    if INPUT_IDS not in traits.columns and (traits.complete or tokens is not None):
        raise StreamdsError("pack needs input_ids. Call tokenize first.")
    if tokens is not None:
        tokens.style.require_packable(tokens.has_targets)


def _end_id(tokens: Tokens | None) -> int | None:
    """The end token, or else the one that closes every text, as BERT's separator does."""
    if tokens is None:
        return None
    # The import loads ``tokenizers``, which ``import streamds`` must not.
    from streamds.stages.tokenize.sequences import ids_around

    closing = ids_around(tokens.tokenizer.layout())[1]
    return closing[-1] if tokens.tokenizer.eos_id is None and closing else tokens.tokenizer.eos_id


@dataclass(frozen=True)
class _Pack(Stage):
    """What both ways of packing share: ending each document, and laying pieces of documents out as rows."""

    verb = "pack"

    length: int
    end_id: int | None  # Ends each row that has no labels of its own, unless it ends so already.
    pad_id: int
    isolate: bool  # Rows get restarting ``position_ids`` in place of a mask.
    cu_seqlens: bool
    reads_labels: bool

    def arguments(self) -> dict[str, object]:
        return {
            "length": self.length,
            "end_id": self.end_id,
            "pad_id": self.pad_id,
            "isolate": self.isolate,
            "cu_seqlens": self.cu_seqlens,
        }

    @property
    def _inputs(self) -> tuple[str, ...]:
        inputs = (INPUT_IDS, POSITION_IDS if self.isolate else ATTENTION_MASK, LABELS)
        return (*inputs, SEQ_LENGTHS) if self.cu_seqlens else inputs

    def traits(self, before: Traits) -> Traits:
        tokens = before.tokens and replace(before.tokens, inputs=self._inputs, cells=())
        return replace(before, columns=self._inputs, complete=True, label_names={}, tokens=tokens, packed=True)

    def needs(self, wanted: Wanted) -> Wanted:
        return frozenset([INPUT_IDS, LABELS] if self.reads_labels else [INPUT_IDS])

    def _lacks_end(self, ids: Ragged) -> np.ndarray:
        if self.end_id is None:
            return np.zeros(len(ids.offsets) - 1, bool)
        lacks = ids.lengths == 0
        lacks[~lacks] = ids.values[ids.offsets[1:][~lacks] - 1] != self.end_id
        return lacks

    def _ended(self, lists: Ragged, lacks: np.ndarray) -> Ragged:
        if not lacks.any():
            return lists
        values = np.insert(_signed(lists.values), lists.offsets[1:][lacks], self.end_id or 0)
        return Ragged(values, offsets_of(lists.lengths + lacks))

    def _rows(
        self, span: Span, ids: np.ndarray, labels: np.ndarray, pieces: tuple[np.ndarray, ...], firsts: np.ndarray
    ) -> Span:
        """Packs from the pieces' tokens laid end to end.

        ``pieces`` is each piece's row in ``span``, its start in that row and its length. Pack ``i`` holds pieces
        ``firsts[i]:firsts[i + 1]``.
        """
        rows, starts, lengths = pieces
        used = np.diff(offsets_of(lengths)[firsts])
        tails = self.length - used
        runs = np.column_stack([used, tails]).ravel()
        real = np.repeat(np.tile([True, False], len(used)), runs)

        def padded(values: np.ndarray, pad: int) -> np.ndarray:
            if len(values) == len(real):
                return values
            result = np.full(len(real), pad, _signed(values).dtype)
            result[real] = values
            return result

        made = {INPUT_IDS: padded(ids, self.pad_id), LABELS: padded(labels, IGNORED_LABEL)}
        if self.isolate:
            # The tail is one more sequence, so that the sequences of a batch cover all of its positions.
            sequences = np.insert(lengths, firsts[1:][tails > 0], tails[tails > 0])
            beginnings = offsets_of(sequences)[:-1]
            made[POSITION_IDS] = np.arange(len(real), dtype=np.int32) - beginnings.astype(np.int32).repeat(sequences)
            made[LABELS] = made[LABELS].astype(_signed(labels).dtype)
            made[LABELS][beginnings] = IGNORED_LABEL  # Else the end of one example is trained to predict the next.
        else:
            made[ATTENTION_MASK] = real.view(np.int8)
        offsets = np.arange(len(used) + 1) * self.length
        columns: dict[str, Column] = {
            name: Ragged(made[name], offsets).to_arrow() for name in self._inputs if name in made
        }
        if self.cu_seqlens:
            columns[SEQ_LENGTHS] = Ragged(sequences, firsts + offsets_of(tails > 0)).to_arrow()
        columns[PIECES] = pieces_column(span.marks[rows], starts, lengths, firsts)
        marks = span.marks[rows[firsts[:-1]]]
        marks[:, KEY] = scramble(marks[:, KEY].view(np.uint64), starts[firsts[:-1]]).view(np.int64)
        return Span(columns, marks, span.sources)


def _signed(values: np.ndarray) -> np.ndarray:
    """Stored ids may be of a type, such as uint16, that has no room for -100 or for an added end token."""
    return values if values.dtype in (np.int32, np.int64) else values.astype(np.int64)


@dataclass(frozen=True)
class JoinAndCut(_Pack, CutStage):
    """Joins documents and cuts them anywhere. It reads labels only to refuse those that a function added."""

    def sizes(self, span: Span) -> np.ndarray:
        ids = read_ids(span, INPUT_IDS, self.verb)
        return ids.lengths + self._lacks_end(ids)

    def cut(self, span: Span, offset: int, final: bool, counters: Counters) -> Cuts:
        if self.reads_labels and LABELS in span.columns:
            labelled = np.flatnonzero(list_lengths(span.columns[LABELS]))
            if len(labelled):
                raise StreamdsError(
                    f"{span.locate(labelled[0])} has labels of its own, which pack would replace. Pass whole=True to "
                    "keep each example whole with its labels, or whole=False to train on every token."
                )
        ids = read_ids(span, INPUT_IDS, self.verb)
        ids = self._ended(ids, self._lacks_end(ids))
        total = len(ids.values)
        edges = np.arange(offset, total + 1, self.length)
        if final and edges[-1] < total:
            counters.count("padding_tokens", edges[-1] + self.length - total)
            edges = np.append(edges, total)
        # Every row has at least its end token, so no two rows start at the same place.
        breaks = np.union1d(edges, ids.offsets[(ids.offsets > offset) & (ids.offsets < edges[-1])])
        rows = np.searchsorted(ids.offsets, breaks, side="right") - 1
        starts = breaks - ids.offsets[rows]
        firsts = np.searchsorted(breaks, edges)
        values = ids.values[offset : edges[-1]]
        packs = self._rows(span, values, values, (rows[:-1], starts[:-1], np.diff(breaks)), firsts)
        return Cuts(packs, rows[firsts[1:]], starts[firsts[1:]])


@dataclass(frozen=True)
class BestFit(_Pack, GroupStage):
    """Fits whole examples together, ``group_rows`` at a time, and keeps their labels."""

    group_rows: int
    too_long: _TooLong

    def arguments(self) -> dict[str, object]:
        return {**super().arguments(), "group_rows": self.group_rows, "too_long": self.too_long}

    def regroup(self, span: Span, counters: Counters) -> Span:
        ids = read_ids(span, INPUT_IDS, self.verb)
        labels, lacks = ids, self._lacks_end(ids)
        if self.reads_labels and LABELS in span.columns:
            labels = read_aligned(span, LABELS, ids, self.verb)
            lacks &= ~is_present(span.columns[LABELS])  # Whatever made a row's labels has decided how it ends.
        ids, labels = self._ended(ids, lacks), self._ended(labels, lacks)
        lengths = self._kept_lengths(span, ids.lengths, counters)
        packs = best_fit(lengths, self.length)
        rows = np.flatnonzero(lengths)
        rows = rows[np.argsort(packs[rows], kind="stable")]
        firsts = np.append(np.flatnonzero(np.diff(packs[rows], prepend=-1)), len(rows))
        counters.count("padding_tokens", (len(firsts) - 1) * self.length - lengths.sum())
        taken = ranges(ids.offsets[rows], lengths[rows])
        pieces = (rows, np.zeros_like(rows), lengths[rows])
        return self._rows(span, ids.values[taken], labels.values[taken], pieces, firsts)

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
            raise StreamdsError(f'{found}. {advice}, or pass too_long="drop" or "truncate".')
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
