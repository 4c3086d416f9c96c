"""A model's inputs: padded ids, and the masks, labels and boundaries that follow from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamds.columns.ragged import Ragged
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.style import (
    ATTENTION_MASK,
    DECODER_INPUT_IDS,
    INPUT_IDS,
    LABELS,
    LOSS_MASKS,
    POSITION_IDS,
    SEQ_IDX,
    TOKEN_TYPE_IDS,
    USE_CACHE,
)
from streamds.recipe.traits import IGNORED_LABEL, Tokens
from streamds.stages.batch.padding import Grid, Nested, Padding
from streamds.stages.ids import read_aligned, read_ids, require_aligned
from streamds.stages.pack.stage import SEQ_LENGTHS
from streamds.stages.styles import style_of

_USER = "batch"

Made = dict[str, Sequence[Any]]  # By name, a value for each batch.


class TokenShape(NamedTuple):
    """How ``input_ids`` was padded, for the columns that have a value for each token."""

    lengths: np.ndarray  # By row, before any truncation.
    widths: np.ndarray  # By batch.
    lines: Span  # The rows themselves, unless they take several lines each.
    bounds: np.ndarray  # Of the batches among ``lines``.

    def extents(self, left: bool) -> np.ndarray:
        """Where the ids of each line start and stop."""
        widths = self.widths.repeat(np.diff(self.bounds))
        kept = np.minimum(self.lengths, widths)
        return np.column_stack([widths - kept, widths] if left else [np.zeros_like(kept), kept])


def no_pad_id(name: str, reason: str, suggested: int | None) -> StreamdsError:
    hint = "" if suggested is None else " (its end token will do, since padding is masked)"
    return StreamdsError(
        f"batch has no id to pad {name!r} with: {reason}. "
        f"Pass pad_values={{{name!r}: {'...' if suggested is None else suggested}}}{hint}."
    )


class ModelInputs:
    """What is known of a model's inputs before any row is read. The style decides which of them a batch gets."""

    def __init__(self, tokens: Tokens | None, columns: tuple[str, ...], packed: bool, padding: Padding) -> None:
        """``columns`` are ``input_ids``, and the other lists of ids that the rows have."""
        pad_id = padding.pad_values.get(INPUT_IDS, None if tokens is None else tokens.tokenizer.pad_id)
        if pad_id is None and tokens is not None:
            pad_id = tokens.tokenizer.eos_id  # Which is what the tails of packs hold.
            if not packed:
                raise no_pad_id(INPUT_IDS, f"the tokenizer {tokens.tokenizer.name!r} has no pad token", pad_id)
        if packed and {ATTENTION_MASK, POSITION_IDS} <= set(columns):
            raise StreamdsError(
                "Some of these packs keep their examples apart and some do not, and one batch cannot hold both. "
                "Give every pack isolate=True, or mix first and pack once."
            )
        # Beside restarting positions, even a mask of all ones lets packed examples attend to each other.
        self.makes_mask = ATTENTION_MASK not in columns and not (packed and POSITION_IDS in columns)
        self.padding, self.columns, self.pad_id, self.style = padding, columns, pad_id, style_of(tokens)
        self.decoder_start_id = tokens.decoder_start_id if tokens else None
        self.partial = tokens.partial if tokens else frozenset()

    @property
    def outputs(self) -> set[str]:
        return {*self.columns, ATTENTION_MASK, *self.style.outputs}

    def fixed_size(self, name: str) -> int | None:
        is_target = self.style.has_target_sequence and name in (LABELS, DECODER_INPUT_IDS)
        return self.padding.fixed_length(LABELS if is_target else INPUT_IDS)

    def make(self, span: Span, bounds: np.ndarray, counters: Counters) -> tuple[Made, TokenShape]:
        """The inputs of the batches ``bounds[i]:bounds[i + 1]``, and their shape."""
        padder = _SpanPadder(self, *self.style.as_lines(span, bounds), counters)
        self.style.pad(padder)
        return padder.made, padder.shape

    def mask_labels(self, made: Made, span: Span) -> None:
        """Set the labels to -100 where a loss mask in the batch is 0, or in a causal batch the rows' own mask."""
        if LABELS not in made or self.style.has_target_sequence:
            return
        names = (*LOSS_MASKS, ATTENTION_MASK) if self.style.predicts_next_token else LOSS_MASKS
        for name in (name for name in names if name in made and name in span.columns and name not in self.columns):
            made[LABELS] = [
                np.where(mask, labels, IGNORED_LABEL) if _is_per_token(labels, mask) else labels
                for labels, mask in zip(made[LABELS], made[name], strict=True)
            ]

    def keep_apart(self, batch: dict[str, Any], span: Span) -> None:
        """If a batch with ``position_ids`` is one of packs, give it what keeps their examples apart in a model."""
        positions = batch[POSITION_IDS]
        if POSITION_IDS not in self.columns or self.makes_mask:  # No ``pack`` of this recipe has made them.
            if ATTENTION_MASK in span.columns or not _holds_packs(batch):
                return
            del batch[ATTENTION_MASK]
        if SEQ_LENGTHS in span.columns:
            batch.pop(SEQ_LENGTHS, None)
            batch |= _boundaries(positions)
        if SEQ_IDX in span.columns:
            batch[SEQ_IDX] = self.padding.cast(SEQ_IDX, _numbered(positions))
        # With a cache, a transformers model ignores the boundaries. An array, unlike False, can be moved to a device.
        batch[USE_CACHE] = np.array(False)


class _SpanPadder:
    """The ``Padder`` for the batches of one span."""

    def __init__(self, model: ModelInputs, span: Span, bounds: np.ndarray, counters: Counters) -> None:
        self.span, self.bounds = span, bounds
        self._model, self._padding, self._counters = model, model.padding, counters
        left_out = {INPUT_IDS, SEQ_LENGTHS, SEQ_IDX}
        if LABELS in model.partial and LABELS not in span.columns:
            left_out.add(LABELS)
        self.columns = tuple(name for name in model.columns if name not in left_out)
        self.made: Made = {}
        self._ids = read_ids(span, INPUT_IDS, _USER)
        self._grid, self._kept_ids = self._lay_out(INPUT_IDS, self._ids, left=self._padding.side == "left")
        self.shape = TokenShape(self._ids.lengths, self._grid.widths[0], span, bounds)

    def add_inputs(self, aligned: Sequence[str]) -> Ragged:
        ids, grid, pad_id = self._ids, self._grid, self._model.pad_id
        if pad_id is None and grid.padding:
            raise no_pad_id(INPUT_IDS, "these ids do not come from tokenize, or its tokenizer has none", None)
        self.add(INPUT_IDS, self._padding.arrays(INPUT_IDS, grid, self._kept_ids, pad_id or 0, np.int64))
        for name in aligned:
            if name == TOKEN_TYPE_IDS and name in self._model.partial:  # A single text is all of the first type.
                values = read_aligned(self.span, name, ids._replace(values=np.zeros_like(ids.values)), _USER)
            else:
                values = read_ids(self.span, name, _USER)
            self.add_aligned(name, values)
        if self._model.makes_mask:
            self.add(ATTENTION_MASK, self._padding.masks(ATTENTION_MASK, grid, np.int64))
        return ids

    def add_aligned(self, name: str, values: Ragged) -> None:
        require_aligned(self.span, self._ids, values, name)
        padding, fixed = self._padding, self._padding.fixed_length(INPUT_IDS)
        # What truncation takes has been counted with the ids.
        kept = padding.fit(Nested(values.values, (values.lengths,)), 0, fixed, name, self.span, Counters()).values
        self.add(name, padding.arrays(name, self._grid, kept, padding.pad_value(name), np.int64))

    def add_decoder_targets(self) -> None:
        padding = self._padding
        # A decoder has no padding mask, so its side is always padded on the right.
        grid, kept = self._lay_out(LABELS, read_ids(self.span, LABELS, _USER), left=False)
        self.add(LABELS, padding.arrays(LABELS, grid, kept, padding.pad_value(LABELS), np.int64))
        if self._model.decoder_start_id is not None:
            pad = padding.pad_values.get(DECODER_INPUT_IDS, self._model.pad_id or 0)
            shifted = np.empty(grid.size + 1, np.int64)  # The last place takes the start of rows that have no width.
            shifted[1:] = grid.place(np.where(kept == IGNORED_LABEL, pad, kept), pad, np.int64)
            shifted[grid.row_starts] = self._model.decoder_start_id
            self.add(DECODER_INPUT_IDS, grid.split(padding.cast(DECODER_INPUT_IDS, shifted)))

    def add(self, name: str, batches: Sequence[object]) -> None:
        self.made[name] = batches

    def _lay_out(self, name: str, ids: Ragged, left: bool) -> tuple[Grid, np.ndarray]:
        """Where a sequence's ids go, and those of them that fit."""
        padding, fixed = self._padding, self._padding.fixed_length(name)
        nested = padding.fit(Nested(ids.values, (ids.lengths,)), 0, fixed, name, self.span, self._counters)
        grid = Grid(self.bounds, nested.lengths, [padding.widths(nested.longest(0, self.bounds), fixed)], left)
        self._counters.count("padding_tokens", grid.padding)
        return grid, nested.values


def _holds_packs(batch: dict[str, Any]) -> bool:
    """Whether stored rows are packs: their positions restart, or each is one labelled example that fills its line."""
    real, positions, labels = batch[ATTENTION_MASK] != 0, batch[POSITION_IDS], batch.get(LABELS)
    if not _is_per_token(positions, real):
        return False
    restarts = (positions[:, 1:] == 0) & real[:, 1:] & real[:, :-1]
    return bool(restarts.any() or (real.all() and _is_per_token(labels, real) and (positions[:, :1] == 0).all()))


def _is_per_token(values: object, ids: object) -> bool:
    return isinstance(values, np.ndarray) and isinstance(ids, np.ndarray) and values.shape == ids.shape


def _numbered(position_ids: np.ndarray) -> np.ndarray:
    """For each position, the number of its sequence among all those of the batch."""
    is_first = position_ids == 0
    return is_first.cumsum(dtype=np.int32).reshape(is_first.shape) - 1


def _boundaries(position_ids: np.ndarray) -> dict[str, object]:
    """Flash attention's arguments: where sequences begin in the flattened batch, and the longest of them."""
    ends = np.append(np.flatnonzero(position_ids.ravel() == 0), position_ids.size).astype(np.int32)
    longest = int(position_ids.max()) + 1
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}
