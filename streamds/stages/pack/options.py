"""The arguments of ``pack``: their checks, their defaults, and the way of packing that they choose."""

from collections.abc import Iterable, Mapping
from math import ceil
from types import SimpleNamespace
from typing import Any, get_args

from streamds.arguments import listed_names, one_of, whole_number
from streamds.columns.media import watched
from streamds.errors import StreamdsError
from streamds.recipe.stage import Stage
from streamds.recipe.style import ATTENTION_MASK, INPUT_IDS, LABELS, LOSS_MASKS, POSITION_IDS, START_POSITIONS
from streamds.recipe.traits import IGNORED_LABEL, Tokens, Traits
from streamds.stages.ids import may_gain
from streamds.stages.pack.documents import DocumentReader
from streamds.stages.pack.stage import PACKED, TASK_IDS, BestFit, JoinAndCut, TooLong

# These three decide the order of packs, so changing one would change what saved states mean. Each window may leave one
# pack partly empty. So it holds many packs, or as many as fit in the most tokens, which bound its memory.
_WINDOW_PACKS = (16, 256)
_WINDOW_TOKENS = 1 << 21
_WINDOW_FILL = 0.99  # A window is filled only this far, so that gaps in the fit seldom open one more pack.


def pack_stage(traits: Traits, given: SimpleNamespace) -> Stage:
    """The stage of ``Stream.pack``, which describes the arguments."""
    tokens, window, window_packs = traits.tokens, given.window, given.window_packs
    length = whole_number("length", given.length, 1)
    whole = one_of("whole", given.whole, (None, True, False))
    too_long: TooLong | None = one_of("too_long", given.too_long, (None, *get_args(TooLong)))
    _require_packable(traits)
    kept = _kept(traits, given.keep)
    _require_targets_kept(traits, kept)
    if given.task_ids and TASK_IDS in kept:
        raise StreamdsError(
            f"task_ids=True makes {TASK_IDS!r} itself. Leave it out of keep, or rename the column first."
        )

    # What the recipe shows of the rows' targets, and what only the rows can show, as after a function.
    has_labels = tokens.has_targets if tokens else LABELS in traits.columns
    masks = tuple(name for name in LOSS_MASKS if name in kept or (name in traits.columns and whole is not False))
    unseen = tuple(name for name in (LABELS, *LOSS_MASKS) if may_gain(traits, name) and name not in masks)
    has_targets = has_labels or bool(masks)
    keeps_whole = (has_targets or too_long == "split" or window_packs is not None) if whole is None else whole
    if window_packs is not None and (window is not None or not keeps_whole):
        raise StreamdsError("window_packs goes with neither window nor whole=False. Leave one of them out.")

    end_id = _end_id(tokens or traits.some_tokens) if given.end_id is None else whole_number("end_id", given.end_id)
    pad_id = None if tokens is None else tokens.tokenizer.pad_id
    # A mask that was there before ``tokenize`` belongs to other ids.
    reads_padding = may_gain(traits, ATTENTION_MASK) or (tokens is None and ATTENTION_MASK in traits.columns)
    reader = DocumentReader(
        start_id=_start_id(given.start_id, tokens or traits.some_tokens),
        end_id=end_id,
        kept=kept,
        reads_labels=keeps_whole and (has_labels or LABELS in unseen),
        reads_padding=reads_padding,
        masks=masks + tuple(name for name in unseen if keeps_whole and name != LABELS),
    )
    shared: dict[str, Any] = {
        "length": length,
        "reader": reader,
        "pad_id": (end_id or 0) if pad_id is None else pad_id,
        "isolate": bool(keeps_whole or given.isolate or given.cu_seqlens or given.seq_idx),
        "cu_seqlens": bool(given.cu_seqlens),
        "seq_idx": bool(given.seq_idx),
        "shift": bool(one_of("shift", given.shift, (True, False))),
        "task_ids": bool(one_of("task_ids", given.task_ids, (True, False))),
        "watched": watched(traits.features),
        "obeys_masks": bool(masks) or (tokens is None and reads_padding),
    }
    if end_id is None and shared["isolate"] and traits.has_running:
        raise StreamdsError("In a flat file, pack tells the documents to keep apart by their end token. Pass end_id=.")
    if keeps_whole:
        least, most = _WINDOW_PACKS
        packs = min(max(_WINDOW_TOKENS // length, least), most) if window_packs is None else window_packs
        by_tokens = ceil(whole_number("window_packs", packs, 1) * length * _WINDOW_FILL)
        has_no_text = tokens is not None and has_labels and LABELS not in tokens.partial
        return BestFit(
            **shared,
            group_rows=length if window is None else whole_number("window", window, 1),
            group_tokens=by_tokens if window is None else None,
            too_long=too_long or "error",
            # Beside examples, ``too_long`` is a choice about those. Only where all is plain text is it about text.
            splits_text=too_long != "split" and not has_no_text and (has_targets or too_long is None),
        )
    if end_id is None and not traits.has_ends:
        raise StreamdsError("pack joins documents with an end token, and knows of none for these ids. Pass end_id=.")
    return JoinAndCut(**shared, refused=unseen if whole is None else ())


def _require_packable(traits: Traits) -> None:
    tokens = traits.tokens
    if traits.packed:
        raise StreamdsError("This stream is packed already. Pack it once, to the length that you train on.")
    if tokens is None and POSITION_IDS in traits.columns:
        raise StreamdsError(
            'These rows have position_ids, as saved packs do. Batch them as they are, or drop("position_ids") first.'
        )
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


def _require_targets_kept(traits: Traits, kept: Mapping[str, int]) -> None:
    """Refuse to leave behind a column that says what to train on."""
    if START_POSITIONS in traits.columns:
        raise StreamdsError("pack would move the answers away from their positions. Use batch(..., bucket=True).")
    for name, pad in traits.pad_values.items():
        if pad == IGNORED_LABEL and name not in kept:
            raise StreamdsError(
                f"pack would discard {name!r}, which says what to train on. Pack it along with keep=[{name!r}] "
                "and use it in your loss, or drop it first."
            )


def _start_id(given: object, tokens: Tokens | None) -> int | None:
    if given is True and (given := tokens.tokenizer.bos_id if tokens else None) is None:
        raise StreamdsError("start_id=True takes the tokenizer's start token, and none is known. Pass its id.")
    return None if given is None else whole_number("start_id", given)


def _end_id(tokens: Tokens | None) -> int | None:
    """The end token, or else the one that closes every text, as BERT's separator does."""
    if tokens is None:
        return None
    # The import loads ``tokenizers``, which ``import streamds`` must not.
    from streamds.stages.tokenize.sequences import ids_around

    closing = ids_around(tokens.tokenizer.layout())[1]
    return closing[-1] if tokens.tokenizer.eos_id is None and closing else tokens.tokenizer.eos_id
