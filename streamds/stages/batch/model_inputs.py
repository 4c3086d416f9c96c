"""A model's inputs: padded ids, and the masks, labels and boundaries that follow from them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamds.columns.ragged import Ragged
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.traits import IGNORED_LABEL, Tokens
from streamds.stages.batch.padding import Grid, Nested, Padding
from streamds.stages.ids import read_aligned, read_ids, require_aligned
from streamds.stages.pack import SEQ_LENGTHS

_USER = "batch"

Made = dict[str, list[Any]]  # By name, a value for each batch.


class TokenShape(NamedTuple):
    """How ``input_ids`` was padded, for the columns that have a value for each token."""

    lengths: np.ndarray  # By row, before any truncation.
    widths: np.ndarray  # By batch.


def no_pad_id(name: str, reason: str, suggested: int | None) -> StreamdsError:
    hint = "" if suggested is None else " (its end token will do, since padding is masked)"
    return StreamdsError(
        f"batch has no id to pad {name!r} with: {reason}. "
        f"Pass pad_values={{{name!r}: {'...' if suggested is None else suggested}}}{hint}."
    )


@dataclass(frozen=True)
class ModelInputs:
    padding: Padding
    columns: tuple[str, ...]  # ``input_ids``, and the other lists of ids that the rows have.
    pad_id: int | None
    style: str | None
    decoder_start_id: int | None
    makes_mask: bool
    partial: frozenset[str]  # The columns that only some tasks of a mixture have.

    @classmethod
    def of(cls, tokens: Tokens | None, columns: tuple[str, ...], packed: bool, padding: Padding) -> "ModelInputs":
        pad_id = padding.pad_values.get("input_ids", tokens and tokens.tokenizer.pad_id)
        if pad_id is None and tokens is not None:
            pad_id = tokens.tokenizer.eos_id  # Which is what the tails of packs hold.
            if not packed:
                raise no_pad_id("input_ids", f"the tokenizer {tokens.tokenizer.name!r} has no pad token", pad_id)
        if packed and {"attention_mask", "position_ids"} <= set(columns):
            raise StreamdsError(
                "Some of these packs keep their examples apart and some do not, and one batch cannot hold both. "
                "Give every pack isolate=True, or mix first and pack once."
            )
        # Beside restarting positions, even a mask of all ones lets packed examples attend to each other.
        makes_mask = "attention_mask" not in columns and not (packed and "position_ids" in columns)
        if tokens is None:
            return cls(padding, columns, pad_id, None, None, makes_mask, frozenset())
        return cls(padding, columns, pad_id, tokens.style, tokens.decoder_start_id, makes_mask, tokens.partial)

    @property
    def outputs(self) -> set[str]:
        targets = {None: (), "causal": ("labels",)}.get(self.style, ("labels", "decoder_input_ids"))
        return {*self.columns, "attention_mask", *targets}

    def fixed_size(self, name: str) -> int | None:
        is_target = self.style == "seq2seq" and name in ("labels", "decoder_input_ids")
        return self.padding.fixed_length("labels" if is_target else "input_ids")

    def make(self, span: Span, bounds: np.ndarray, counters: Counters) -> tuple[Made, TokenShape]:
        padding, fixed = self.padding, self.padding.fixed_length("input_ids")
        ids = read_ids(span, "input_ids", _USER)
        grid, values = self._lay_out(span, ids, "input_ids", bounds, padding.side == "left", counters)
        if self.pad_id is None and grid.padding:
            raise no_pad_id("input_ids", "these ids do not come from tokenize, or its tokenizer has none", None)
        made: Made = {"input_ids": padding.arrays("input_ids", grid, values, self.pad_id or 0, np.int64)}

        def add_aligned(name: str, lists: Ragged) -> None:
            require_aligned(span, ids, lists, name)
            kept = padding.fit(Nested(lists.values, (lists.lengths,)), 0, fixed, name, span, Counters()).values
            made[name] = padding.arrays(name, grid, kept, self._pad(name), np.int64)

        has_labels = "labels" in self.columns and ("labels" in span.columns or "labels" not in self.partial)
        for name in self.columns:
            if name == "token_type_ids" and name in self.partial:  # A single text is all of the first type.
                add_aligned(name, read_aligned(span, name, ids._replace(values=np.zeros_like(ids.values)), _USER))
            elif name not in ("input_ids", SEQ_LENGTHS) and (name != "labels" or (has_labels and self.style is None)):
                add_aligned(name, read_ids(span, name, _USER))
        if self.makes_mask:
            made["attention_mask"] = padding.masks("attention_mask", grid, np.int64)
        if self.style == "seq2seq" and has_labels:
            made |= self._targets(span, bounds, counters)
        elif self.style == "causal":
            add_aligned("labels", read_aligned(span, "labels", ids, _USER) if has_labels else ids)
        if SEQ_LENGTHS in self.columns and "position_ids" in made:
            made |= _boundaries(made["position_ids"])
        return made, TokenShape(ids.lengths, grid.widths[0])

    def _pad(self, name: str) -> int:
        return self.padding.pad_values.get(name, IGNORED_LABEL if name == "labels" else 0)

    def _lay_out(
        self, span: Span, ids: Ragged, name: str, bounds: np.ndarray, left: bool, counters: Counters
    ) -> tuple[Grid, np.ndarray]:
        fixed = self.padding.fixed_length(name)
        nested = self.padding.fit(Nested(ids.values, (ids.lengths,)), 0, fixed, name, span, counters)
        grid = Grid(bounds, nested.lengths, [self.padding.widths(nested.longest(0, bounds), fixed)], left)
        counters.count("padding_tokens", grid.padding)
        return grid, nested.values

    def _targets(self, span: Span, bounds: np.ndarray, counters: Counters) -> Made:
        """A decoder has no padding mask, so its side is always padded on the right."""
        grid, labels = self._lay_out(span, read_ids(span, "labels", _USER), "labels", bounds, False, counters)
        made = {"labels": self.padding.arrays("labels", grid, labels, self._pad("labels"), np.int64)}
        if self.decoder_start_id is not None:
            pad = self.padding.pad_values.get("decoder_input_ids", self.pad_id or 0)
            shifted = np.empty(grid.size + 1, np.int64)  # The last place takes the start of rows that have no width.
            shifted[1:] = grid.place(np.where(labels == IGNORED_LABEL, pad, labels), pad, np.int64)
            shifted[grid.row_starts] = self.decoder_start_id
            made["decoder_input_ids"] = grid.split(self.padding.cast("decoder_input_ids", shifted))
        return made


def _boundaries(position_ids: list[np.ndarray]) -> Made:
    """Flash attention's arguments: where sequences begin in each flattened batch, and the longest of them."""
    ends = [np.append(np.flatnonzero(batch.ravel() == 0), batch.size).astype(np.int32) for batch in position_ids]
    longest = [int(batch.max()) + 1 for batch in position_ids]
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}
