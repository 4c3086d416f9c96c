"""Objectives that hide tokens at random, anew in each epoch: masked language modelling and span corruption."""

from dataclasses import replace
from itertools import count, takewhile

import numpy as np
import pyarrow as pa

from streamds.arguments import share, whole_number
from streamds.columns.ragged import Part, Ragged, offsets_of, ranges
from streamds.columns.span import Span
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.hashing import below, scramble, uniform
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.style import INPUT_IDS, LABELS
from streamds.recipe.traits import IGNORED_LABEL, Tokens, Traits
from streamds.stages.ids import read_ids
from streamds.stages.provenance import token_counts
from streamds.stages.styles import PLAIN, SEQ2SEQ
from streamds.stages.tokenize.sequences import Sequences, ids_around
from streamds.stages.tokenize.stage import decoder_start


class _Objective(RowStage):
    """A stage that makes labels from the ids of rows that have none."""

    def __init__(self, before: Traits, rate: float, seed: int) -> None:
        if before.tokens is None or INPUT_IDS not in before.tokens.inputs:
            raise StreamdsError(f"{self.verb} works on input_ids. Call tokenize before it.")
        if before.tokens.has_targets:
            raise StreamdsError(
                f"{self.verb} makes its own labels, but these rows have some. Tokenize them without a target; in a "
                f"mixture of tasks, call {self.verb} on its own source, before mix."
            )
        self.tokens: Tokens = before.tokens
        self.tokenizer = before.tokens.tokenizer
        self.rate, self.seed = share("rate", rate), whole_number("seed", seed, None)
        self.draw, self.packed = before.draws, before.packed

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else (wanted - {LABELS}) | {INPUT_IDS}

    def _read(self, span: Span) -> tuple[Ragged, np.ndarray, np.ndarray]:
        """The ids, how many in each row are not padding, and each row's random key."""
        ids = read_ids(span, INPUT_IDS, self.verb)
        ids = ids._replace(values=ids.values.astype(np.int32, copy=False))
        lengths = token_counts(span) if self.packed else ids.lengths
        return ids, lengths, span.random(self.verb, self.seed, self.draw)


class MaskTokens(_Objective):
    """BERT's objective. ``Stream.mask_tokens`` describes the arguments."""

    verb = "mask_tokens"
    records = ("rate", "mask", "random", "seed")

    def __init__(self, before: Traits, rate: float, mask: float, random: float, seed: int) -> None:
        super().__init__(before, rate, seed)
        self.mask, self.random = share("mask", mask), share("random", random)
        if self.mask + self.random > 1 + 1e-9:
            raise StreamdsError(f"mask and random are shares of the chosen tokens, but {mask} + {random} is over 1.")
        if self.mask and self.tokenizer.mask_id is None:
            raise StreamdsError(
                f"The tokenizer {self.tokenizer.name!r} has no mask token. Pass a transformers tokenizer to which you "
                "have added one, or for T5 use corrupt_spans."
            )

    def traits(self, before: Traits) -> Traits:
        inputs = tuple(dict.fromkeys((*self.tokens.inputs, LABELS)))
        tokens = replace(self.tokens, inputs=inputs, style=PLAIN, has_targets=True, masked=True)
        return replace(before.adding([LABELS]), tokens=tokens, draws=before.draws + 1)

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.tokenizer.vocab_size), list(self.tokenizer.special_ids))

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        ids, lengths, keys = self._read(span)
        hashes = _hash_positions(keys, ids.lengths)
        # This is ``uniform(hashes) < rate``, without making a float for each token.
        chosen = np.flatnonzero((hashes >> np.uint64(11)) < np.uint64(self.rate * 2**53))
        rows = np.searchsorted(ids.offsets, chosen, side="right") - 1
        is_real = chosen - ids.offsets[rows] < lengths[rows]
        is_ordinary = is_real & ~np.isin(ids.values[chosen], list(self.tokenizer.special_ids))
        chosen, rows = chosen[is_ordinary], rows[is_ordinary]

        labels, inputs = np.full(len(ids.values), IGNORED_LABEL, np.int32), ids.values.copy()
        labels[chosen] = ids.values[chosen]
        fates = uniform(scramble(hashes[chosen], 0))
        swapped = chosen[(fates >= self.mask) & (fates < self.mask + self.random)]
        inputs[chosen[fates < self.mask]] = self.tokenizer.mask_id or 0
        inputs[swapped] = self._ordinary_ids[below(scramble(hashes[swapped], 1), len(self._ordinary_ids))]
        counters.count("rows_without_target", np.count_nonzero(np.bincount(rows, minlength=len(span)) == 0))
        return span.with_columns(
            {INPUT_IDS: Ragged(inputs, ids.offsets).to_arrow(), LABELS: Ragged(labels, ids.offsets).to_arrow()}
        )


class CorruptSpans(_Objective):
    """T5's objective. ``Stream.corrupt_spans`` describes the arguments."""

    verb = "corrupt_spans"
    records = ("rate", "mean_span", "seed", "start")

    def __init__(self, before: Traits, rate: float, mean_span: float, seed: int, decoder_start_id: int | None) -> None:
        super().__init__(before, rate, seed)
        if isinstance(mean_span, bool) or not isinstance(mean_span, int | float) or not mean_span >= 1:
            raise StreamdsError(f"mean_span must be a number of at least 1, not {mean_span!r}.")
        self.mean_span = float(mean_span)
        found = (self.tokenizer.token_id(f"<extra_id_{number}>") for number in count())
        self.sentinels = np.array(list(takewhile(lambda id: id is not None, found)), np.int32)
        if not len(self.sentinels):
            raise StreamdsError(
                f"corrupt_spans needs the tokens <extra_id_0>, <extra_id_1> and so on, which the tokenizer "
                f"{self.tokenizer.name!r} lacks. Add them to a transformers tokenizer, or use mask_tokens."
            )
        self.start = decoder_start(self.tokenizer, decoder_start_id)
        # Other inputs, such as a pack's mask, would no longer line up with the ids.
        self.stale = tuple(name for name in self.tokens.inputs if name not in SEQ2SEQ.sequences)

    def traits(self, before: Traits) -> Traits:
        after = before.adding([LABELS])
        tokens = replace(
            self.tokens,
            style=SEQ2SEQ,
            inputs=SEQ2SEQ.sequences,
            has_targets=True,
            decoder_start_id=self.start,
            masked=False,
            cells=(),
            partial=frozenset(),
        )
        return replace(
            after,
            columns=tuple(name for name in after.columns if name not in self.stale),
            tokens=tokens,
            packed=False,
            draws=before.draws + 1,
        )

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        ids, lengths, keys = self._read(span)
        layout = self.tokenizer.layout()
        # A packed row is all text, so that rows of one length give inputs of one length.
        ids = ids.cut(ids.offsets[:-1], lengths) if self.packed else _stripped(ids, *ids_around(layout))
        lengths = ids.lengths

        # The counts are T5's. A row needs a token to hide and one to keep.
        hidden = np.where(lengths > 1, np.clip(np.rint(lengths * self.rate), 1, lengths - 1), 0).astype(np.int64)
        kept = lengths - hidden
        spans = np.minimum(np.maximum(np.rint(hidden / self.mean_span), 1).astype(np.int64), np.minimum(hidden, kept))
        counters.count("rows_without_target", np.count_nonzero(spans == 0))
        counters.count(
            "rows_short_of_sentinels",
            np.count_nonzero(spans > len(self.sentinels)),
            f"some rows need more than the tokenizer's {len(self.sentinels)} sentinels, so their spans are longer "
            "than mean_span. Use shorter rows.",
        )
        spans = np.minimum(spans, len(self.sentinels))

        # Spans go into distinct gaps among the kept tokens, and share out the hidden ones at distinct cuts.
        number, rows = ranges(np.zeros_like(spans), spans), np.repeat(np.arange(len(span)), spans)
        kept_before = _choose(scramble(keys, 0), kept + 1, spans)
        hidden_before, hidden_through = np.zeros_like(number), hidden[rows]
        cuts = 1 + _choose(scramble(keys, 1), np.maximum(hidden - 1, 0), np.maximum(spans - 1, 0))
        hidden_before[number > 0], hidden_through[number < spans[rows] - 1] = cuts, cuts
        is_hidden = np.zeros(len(ids.values), bool)
        is_hidden[ranges(ids.offsets[rows] + kept_before + hidden_before, hidden_through - hidden_before)] = True

        def with_sentinels(values: np.ndarray, counts: np.ndarray, places: np.ndarray) -> pa.Array:
            values = np.insert(values, offsets_of(counts)[rows] + places, self.sentinels[number])
            part = Part.of(Ragged(values, offsets_of(counts + spans)))
            return Sequences((part,), layout).laid_out()[INPUT_IDS].to_arrow()

        made = {
            INPUT_IDS: with_sentinels(ids.values[~is_hidden], kept, kept_before),
            LABELS: with_sentinels(ids.values[is_hidden], hidden, hidden_before),
        }
        return span.without(self.stale).with_columns(made)


def _hash_positions(keys: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return scramble(np.repeat(keys, lengths), ranges(np.zeros_like(lengths), lengths))


def _choose(keys: np.ndarray, sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each row, ``counts`` distinct numbers below ``sizes``, in rising order; all rows joined."""
    # One sort shuffles every row: each number rides in the low bits of its hash, below the row's own number.
    low = np.uint64(2) ** np.frexp(sizes)[1].astype(np.uint64) - np.uint64(1)
    rows = np.arange(len(sizes), dtype=np.uint64) << np.uint64(40)
    tickets = (_hash_positions(keys, sizes) >> np.uint64(24)) & ~np.repeat(low, sizes)
    tickets |= ranges(rows.astype(np.int64), sizes).astype(np.uint64)
    drawn = np.sort(tickets)[ranges(offsets_of(sizes)[:-1], counts)]
    return (np.sort(drawn & np.repeat(rows | low, counts)) & np.repeat(low, counts)).astype(np.int64)


def _stripped(ids: Ragged, opening: list[int], ending: list[int]) -> Ragged:
    """Rows without the special ids that stand around them."""
    starts, stops = ids.offsets[:-1].copy(), ids.offsets[1:].copy()
    for id in opening:
        rows = np.flatnonzero(starts < stops)
        starts[rows] += ids.values[starts[rows]] == id
    for id in reversed(ending):
        rows = np.flatnonzero(starts < stops)
        stops[rows] -= ids.values[stops[rows] - 1] == id
    return ids.cut(starts, stops - starts)
