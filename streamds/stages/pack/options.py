"""The arguments of ``pack``: their checks, their defaults, and the way of packing that they choose."""

from collections.abc import Iterable, Mapping
from math import ceil
from types import SimpleNamespace
from typing import Any, get_args

from streamds.arguments import listed_names, one_of, whole_number
from streamds.errors import StreamdsError, notice
from streamds.recipe.stage import Stage
from streamds.recipe.style import INPUT_IDS, LABELS, START_POSITIONS
from streamds.recipe.traits import IGNORED_LABEL, Tokens, Traits
from streamds.stages.ids import may_gain
from streamds.stages.pack.stage import PACKED, BestFit, JoinAndCut, TooLong, would_discard

# The columns with which trainers mark the tokens to train on, in data that has no ``labels``.
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")

# The default window decides the order of packs, so changing its bounds would change what saved states mean.
_PACK_WINDOW_ROWS = (1024, 8192)
# A window of ``window_packs`` is filled only this far, so that gaps in the fit seldom open one more pack. This, too, is
# part of the order.
_WINDOW_FILL = 0.99


def pack_stage(traits: Traits, given: SimpleNamespace) -> Stage:
    """The stage of ``Stream.pack``, which describes the arguments."""
    tokens, window, window_packs = traits.tokens, given.window, given.window_packs
    length = whole_number("length", given.length, 1)
    whole = one_of("whole", given.whole, (None, True, False))
    when_too_long: TooLong = one_of("too_long", given.too_long, get_args(TooLong))
    _require_packable(traits)
    has_labels = tokens.has_targets if tokens else LABELS in traits.columns
    may_gain_labels = may_gain(traits, LABELS)
    keeps_whole = (has_labels or when_too_long == "split" or window_packs is not None) if whole is None else whole
    if window_packs is not None and (window is not None or not keeps_whole):
        raise StreamdsError("window_packs goes with neither window nor whole=False. Leave one of them out.")
    kept = _kept(traits, given.keep)
    _require_targets_kept(traits, kept, trains_on_all=whole is False)
    masks = tuple(name for name in _LOSS_MASKS if whole is not False and may_gain(traits, name) and name not in kept)

    end_id = _end_id(tokens) if given.end_id is None else whole_number("end_id", given.end_id)
    pad_id = None if tokens is None else tokens.tokenizer.pad_id
    if pad_id is None:
        pad_id = end_id or 0
    shared: dict[str, Any] = {
        "length": length,
        "end_id": end_id,
        "pad_id": pad_id,
        "isolate": bool(keeps_whole or given.isolate or given.cu_seqlens or given.seq_idx),
        "cu_seqlens": bool(given.cu_seqlens),
        "seq_idx": bool(given.seq_idx),
        "kept": kept,
        "refused": masks,
    }
    if keeps_whole:
        least, most = _PACK_WINDOW_ROWS
        packs = None if window_packs is None else whole_number("window_packs", window_packs, 1)
        return BestFit(
            **shared,
            reads_labels=has_labels or may_gain_labels,
            group_rows=min(max(length, least), most) if window is None else whole_number("window", window, 1),
            group_tokens=packs and ceil(packs * length * _WINDOW_FILL),
            too_long=when_too_long,
        )
    if end_id is None:
        raise StreamdsError("pack joins documents with an end token, and knows of none for these ids. Pass end_id=.")
    return JoinAndCut(**shared, reads_labels=whole is None and may_gain_labels)


def _require_packable(traits: Traits) -> None:
    tokens = traits.tokens
    if traits.packed:
        raise StreamdsError("This stream is packed already. Pack it once, to the length that you train on.")
    if INPUT_IDS not in traits.columns and (traits.complete or tokens is not None):
        raise StreamdsError("pack needs input_ids. Call tokenize first.")
    if tokens is not None:
        tokens.style.require_packable(tokens.has_targets)


def _kept(traits: Traits, keep: str | Iterable[str]) -> dict[str, int]:
    """The columns to pack along, each with what pads it."""
    names = listed_names("keep", keep or ())
    traits.require(names, "keep")
    for name in names:
        if name in PACKED:
            raise StreamdsError(f"pack makes {name!r} itself. Leave it out of keep, or rename the column first.")
    return {name: traits.pad_values.get(name, 0) for name in names}


def _require_targets_kept(traits: Traits, kept: Mapping[str, int], trains_on_all: bool) -> None:
    """Refuse to leave behind a column that says what to train on."""
    if START_POSITIONS in traits.columns:
        raise StreamdsError("pack would move the answers away from their positions. Use batch(..., bucket=True).")
    renamed_labels = [name for name, pad in traits.pad_values.items() if pad == IGNORED_LABEL]
    masks = [] if trains_on_all else [name for name in _LOSS_MASKS if name in traits.columns]
    for name in (*renamed_labels, *masks):
        if name not in kept:
            raise would_discard(name)
    # Corpora with classes are also used as plain text, so a class is only pointed out.
    tokens = traits.tokens
    if tokens is not None and not tokens.style.predicts_next_token and not trains_on_all:
        for name in ("label", LABELS):
            if name in traits.columns and name not in kept:
                notice(
                    f"pack discards {name!r}, and makes each token a label in its place. To train a classifier, use "
                    f"batch(..., bucket=True) instead. To train on the text and not be told, drop({name!r}) first."
                )


def _end_id(tokens: Tokens | None) -> int | None:
    """The end token, or else the one that closes every text, as BERT's separator does."""
    if tokens is None:
        return None
    # The import loads ``tokenizers``, which ``import streamds`` must not.
    from streamds.stages.tokenize.sequences import ids_around

    closing = ids_around(tokens.tokenizer.layout())[1]
    return closing[-1] if tokens.tokenizer.eos_id is None and closing else tokens.tokenizer.eos_id
