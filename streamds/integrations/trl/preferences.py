"""``DPOTrainer``, ``RewardTrainer`` and ``KTOTrainer``, which learn from answers that are preferred or not."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
import trl

from streamds.errors import StreamdsError
from streamds.integrations.accelerate import PreparedLoader, gather_rows
from streamds.integrations.trl.base import Row, StreamTrainer, cut_side
from streamds.integrations.trl.hooks import StandIn, require_hooks
from streamds.integrations.trl.stages import (
    PAIR,
    LineSource,
    PrepareCompletions,
    PrepareWholePairs,
    Require,
    StoredCompletions,
    StoredIds,
    Unpair,
)
from streamds.loader import Loader, progress_of
from streamds.recipe.style import INPUT_IDS, LABELS, Style
from streamds.recipe.traits import IGNORED_LABEL
from streamds.stages.styles import Completions
from streamds.stream import Stream
from streamds.text.chat.messages import role_of


def _prompt_of(row: Row, completion: str) -> str | None:
    """Many datasets have whole conversations as their answers, and beside them the question as plain text."""
    answer = row.get(completion)
    if not (isinstance(row.get("prompt"), str) and isinstance(answer, list)):
        return "prompt" if "prompt" in row else None
    if answer and "user" not in map(role_of, answer):
        raise StreamdsError(
            f"The first row's 'prompt' is text, and its {completion!r} is a chat that has no question. Make the prompt "
            "a list of messages with map."
        )
    return None


def _is_tokenized(stream: Stream) -> bool:
    """Whether the rows are from ``tokenize_completions``."""
    tokens = stream._traits.tokens
    return tokens is not None and not tokens.style.has_one_line


def _is_label(value: object) -> bool:
    """TRL would take any other number for true, even -1."""
    return isinstance(value, Real | np.bool_) and value in (0, 1)


class _PreferenceTrainer(StreamTrainer):
    """A trainer that takes rows of a prompt and its answers."""

    _batch_style: ClassVar[Style | None] = None  # That of the batches which it can take as they are.

    def _source(self, stream: Stream, completions: tuple[str, ...], finds_prompt: bool) -> LineSource:
        row = self._columns_of(stream)
        if _is_tokenized(stream):
            return StoredCompletions(len(completions))
        if not all(name in row for name in completions):
            raise StreamdsError(
                f"{self._stock.__name__} needs rows with {' and '.join(map(repr, completions))}. These have "
                f"{', '.join(map(repr, row))}. Rename or add columns before you pass the stream."
            )
        return self._encoder(_prompt_of(row, completions[0]), completions, finds_prompt)

    def _train_loader(self, data: Stream | Loader) -> Loader:
        loader = super()._train_loader(data)
        plan = progress_of(loader).plan
        tokens = plan.node.traits.tokens if plan.batching and plan.batching.collate is None else None
        if tokens is not None and tokens.style != self._batch_style:
            raise StreamdsError(
                f"{self._stock.__name__} cannot tell which lines of these batches to compare. Pass the rows, without "
                "tokenize or batch."
            )
        return loader

    def _precompute_ref_logps(self, dataset: object, *arguments: object, **options: object) -> object:
        if isinstance(dataset, StandIn | Stream | Loader):
            self._refuse(["precompute_ref_log_probs"], "a stream, which stores nothing")
        return super()._precompute_ref_logps(dataset, *arguments, **options)


class _PairTrainer(_PreferenceTrainer):
    """A trainer whose batches have all the chosen answers and then all the rejected ones."""

    _batch_style = Completions.of(2)

    def _count_rows(self, batch: object) -> int:
        return super()._count_rows(batch) // 2

    def compute_loss(self, model: object, inputs: Mapping[str, Any], *arguments: object, **options: object) -> object:
        if LABELS in inputs:  # The batch is from ``tokenize_completions``.
            inputs = dict(inputs)
            labels = inputs.pop(LABELS)
            if isinstance(self, DPOTrainer):
                inputs["completion_mask"] = labels.ne(IGNORED_LABEL).long()
        active = self.accelerator.gradient_state.active_dataloader
        is_ours = isinstance(active, PreparedLoader) or (self.model.training and self._loader is not None)
        if self.accelerator.num_processes == 1 or not is_ours:
            return super().compute_loss(model, inputs, *arguments, **options)
        # TRL gathers a value for each row as if all ranks had equally many, but a lane's last batch may be short.
        self.accelerator.gather = partial(gather_rows, isinstance(active, PreparedLoader) and active.filler)
        try:
            return super().compute_loss(model, inputs, *arguments, **options)
        finally:
            del self.accelerator.gather


class DPOTrainer(_PairTrainer, trl.DPOTrainer):
    """``trl.DPOTrainer`` for streams and datasets.

    Example::

        DPOTrainer(model, args=args, processing_class=tokenizer, train_dataset=sds.open("preferences")).train()
    """

    _stock = trl.DPOTrainer
    _collated = ("prompt_ids", "chosen_ids", "rejected_ids")

    def _prepared(self, stream: Stream, training: bool) -> Stream:
        source = self._source(stream, PAIR, finds_prompt=True)
        stream = self._like_first_row(stream, ["prompt"])
        limits = self.args.max_length, cut_side(self.args)
        return stream._then(PrepareCompletions(source, self._collated, *limits, self._has_stock_collator))

    def _collator(self) -> Callable[..., object]:
        return partial(_with_masks, self.data_collator) if self._has_stock_collator else self.data_collator


class RewardTrainer(_PairTrainer, trl.RewardTrainer):
    """``trl.RewardTrainer`` for streams and datasets.

    Example::

        RewardTrainer(classifier, args=args, processing_class=tokenizer, train_dataset=sds.open("preferences")).train()
    """

    _stock = trl.RewardTrainer
    _collated = ("chosen_ids", "rejected_ids")

    def _prepared(self, stream: Stream, training: bool) -> Stream:
        row, layouts = self._columns_of(stream), (self._collated, tuple(f"{name}_{INPUT_IDS}" for name in PAIR))
        stored = [names for names in layouts if all(name in row for name in names)]
        source = StoredIds(stored[0]) if stored else self._source(stream, PAIR, finds_prompt=False)
        stream = self._like_first_row(stream, ["margin"] if stored else ["prompt", "margin"])
        if "margin" in row:
            needed = "a margin in every row or in none"
            stream = stream._then(Require("margin", lambda value: isinstance(value, Real), needed))
        return stream._then(PrepareWholePairs(source, self._collated, self.args.max_length))


class KTOTrainer(_PreferenceTrainer, trl.KTOTrainer):
    """``trl.KTOTrainer`` for streams and datasets.

    Example::

        KTOTrainer(model, args=args, processing_class=tokenizer, train_dataset=sds.open("ratings")).train()
    """

    _stock = trl.KTOTrainer
    _collated = ("prompt_ids", "completion_ids")

    def _shuffles(self, stream: Stream) -> bool:
        """TRL shuffles a dataset itself, and then needs the "sequential" strategy."""
        return self._lacks_shuffle(stream)

    def _prepared(self, stream: Stream, training: bool) -> Stream:
        row = self._columns_of(stream)
        source: LineSource
        if _is_tokenized(stream) and "label" not in row:
            raise StreamdsError(
                "From tokenize_completions, KTOTrainer needs rows with one completion and a 'label'. Pass pairs "
                "without tokenizing them."
            )
        if all(name in row for name in PAIR) and not _is_tokenized(stream):
            stream = self._regrouped(self._like_first_row(stream, ["prompt"]), Unpair(_prompt_of(row, PAIR[0])))
            source = self._encoder("prompt", ("completion",), finds_prompt=True)
        elif "label" in row:
            source = self._source(stream, ("completion",), finds_prompt=True)
            if "prompt" not in row and isinstance(row.get("completion"), str) and not _is_tokenized(stream):
                raise StreamdsError("KTOTrainer needs a 'prompt' beside a 'completion' that is text. Add one with map.")
            stream = self._like_first_row(stream, ["prompt"])
            stream = stream._then(Require("label", _is_label, "a label that is true or false, or 1 or 0"))
        else:
            raise StreamdsError(
                "KTOTrainer needs rows with 'completion' and 'label', or with 'chosen' and 'rejected'. These have "
                f"{', '.join(map(repr, row))}. Rename or add columns before you pass the stream."
            )
        stage = PrepareCompletions(source, self._collated, self.args.max_length, can_mask=self._has_stock_collator)
        return stream._then(stage)

    def _collator(self) -> Callable[..., object]:
        require_hooks(self, ("calculate_KL", "_is_vision_dataset"))
        collate = partial(_with_masks, self.data_collator) if self._has_stock_collator else self.data_collator
        if not self.calculate_KL or self._is_vision_dataset:
            return collate
        return partial(_with_mismatches, collate, self.args.per_device_train_batch_size)


def _with_masks(collate: Callable[[list[Row]], dict[str, torch.Tensor]], rows: list[Row]) -> object:
    """Takes the ids that ``PrepareCompletions`` inverted out of the completion mask, and restores them."""
    batch = collate(rows)
    for prefix in ("", "KL_"):
        if (ids := batch.get(prefix + INPUT_IDS)) is not None:
            batch[f"{prefix}completion_mask"][ids < 0] = 0
            batch[prefix + INPUT_IDS] = ids.where(ids >= 0, ~ids)
    return batch


def _with_mismatches(collate: Callable[[list[Row]], object], size: int, rows: list[Row]) -> object:
    """KTO estimates its KL term from each prompt with the previous row's completion, in groups of ``size`` rows."""
    groups = [rows[start : start + size] for start in range(0, len(rows), size)]
    mismatched = [group[place - 1]["completion_ids"] for group in groups for place in range(len(group))]
    return collate([{**row, "KL_completion_ids": ids} for row, ids in zip(rows, mismatched, strict=True)])
