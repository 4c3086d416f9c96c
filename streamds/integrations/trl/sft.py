"""``SFTTrainer``: supervised fine-tuning on texts, conversations, or prompts with completions."""

from collections.abc import Mapping
from typing import Literal

import trl
from trl import data_utils

from streamds.arguments import one_of
from streamds.columns.media import COLUMNS, kind_of_part
from streamds.errors import StreamdsError
from streamds.integrations.trl.base import Row, StreamTrainer, cut_side
from streamds.integrations.trl.hooks import require_hooks
from streamds.integrations.trl.pictures import parts_of
from streamds.integrations.trl.stages import KeepColumns, LineSource, PackAsTRL, PrepareExamples, StoredIds
from streamds.loader import is_batched
from streamds.recipe.nodes import is_mixed
from streamds.recipe.style import INPUT_IDS, LABELS, POSITION_IDS
from streamds.recipe.traits import IGNORED_LABEL
from streamds.stages.media.processor import is_processor
from streamds.stream import Stream
from streamds.text.chat.template import TrainOn

_CHATS = ("messages", "conversations")
_MEDIA_VERBS = ("gather_media", "tokenize", "prepare_examples", "pack", "keep_columns")
_MASKS = ("completion_mask", "assistant_masks")


class SFTTrainer(StreamTrainer, trl.SFTTrainer):
    """``trl.SFTTrainer`` for streams and datasets.

    Example::

        SFTTrainer(model, args=trl.SFTConfig(packing=True), train_dataset=sds.open("chats")).train()
    """

    _stock = trl.SFTTrainer
    _collated = (LABELS, INPUT_IDS)
    _row_options = ("packing", "padding_free", "assistant_only_loss", "completion_only_loss")

    def _shuffles(self, stream: Stream) -> bool:
        return self.args.shuffle_dataset or super()._shuffles(stream)

    def _sample(self, stream: Stream) -> Row:
        """TRL knows chats in one layout only, and looks for it in whichever of several columns it meets first."""
        row = super()._sample(stream)
        names = ("prompt",) if "prompt" in row and "completion" in row else _CHATS
        if not any(isinstance(row.get(name), list) for name in names):
            return row
        judged = (row.keys() & {"prompt", "completion", "chosen", "rejected"}) | {"messages"}
        return {**row, **{name: [{"role": "user", "content": ""}] for name in judged}}

    def _batched(self, stream: Stream, batch_size: int, training: bool, bucket: bool) -> Stream:
        if chats := self._chats_with_media(stream):
            train_on: Literal["assistant", "all"] = "assistant" if self.args.assistant_only_loss else "all"
            processor, template = self.processing_class, self.chat_template
            stream = stream.tokenize(processor, messages=chats, train_on=train_on, system=False, chat_template=template)
            self._own_verbs = (*SFTTrainer._own_verbs, *_MEDIA_VERBS)
        return super()._batched(stream, batch_size, training, bucket)

    def _chats_with_media(self, stream: Stream) -> str | None:
        """The column of chats, if a processor is to make the batches since any row may turn out to have media."""
        node, args = stream._node, self.args
        if is_batched(stream) or not (self._has_stock_collator and is_processor(self.processing_class)):
            return None
        row = self._columns_of(stream)
        chats = next((name for name in _CHATS if isinstance(row.get(name), list)), None)
        if INPUT_IDS in row or "completion" in row or self._formatting_func is not None:
            return None
        parts = parts_of(row)
        if any(name in row for names in COLUMNS.values() for name in names) or any(map(kind_of_part, parts)):
            return chats
        # These options are for text. Media that come later in such a run are refused.
        is_for_text = args.packing or self.padding_free
        return chats if (parts or is_mixed(node) or not node.traits.complete) and not is_for_text else None

    def _with_media(self, rows: Stream, batch_size: int, drop_last: bool, bucket: str | bool) -> Stream:
        self._refuse(["padding_free"], "rows with media")
        if rows._traits.packed:
            return rows.batch(batch_size, drop_last=drop_last)
        rows = rows._then(KeepColumns(frozenset(self._collated)))
        pads = {INPUT_IDS: self._tokenizer.pad_token_id, LABELS: IGNORED_LABEL}
        multiple = self.args.pad_to_multiple_of or 1
        return rows.batch(batch_size, drop_last=drop_last, bucket=bucket, pad_values=pads, multiple_of=multiple)

    def _reject_skip_prepare_without_labels(self, datasets: Mapping[str, object], *arguments: object) -> None:
        checked = {name: self._stand_in(data) for name, data in datasets.items()} if self._skip_prepare_dataset else {}
        super()._reject_skip_prepare_without_labels(checked, *arguments)

    def _prepared(self, stream: Stream, training: bool) -> Stream:
        require_hooks(self, ("_skip_prepare_dataset", "_formatting_func", "completion_only_loss", "chat_template"))
        has_media = stream._traits.late is not None
        if self._skip_prepare_dataset and not has_media:
            return stream
        args, row, format_row = self.args, self._columns_of(stream), self._formatting_func
        if format_row is not None and INPUT_IDS not in row:
            stream, row = stream.map(lambda row: {"text": format_row(row)}), {**row, "text": ""}
        source, masks_tokens = self._source(row)
        if INPUT_IDS in row and LABELS not in row:
            stream = self._like_first_row(stream, self._masks)
        if format_row is not None and "text" not in source.columns:
            raise StreamdsError("formatting_func has no effect on ids, chats or completions. Rename those columns.")
        packs = args.packing if training or args.eval_packing is None else args.eval_packing
        max_length = None if packs else args.max_length
        if packs and has_media and args.max_length is not None:
            return stream.pack(args.max_length, too_long="truncate")
        rows = stream._then(PrepareExamples(source, (INPUT_IDS, LABELS), max_length, cut_side(args), masks_tokens))
        if not packs:
            return rows
        if args.max_length is None:
            raise StreamdsError("packing=True needs a max_length, which is the length of a pack.")
        require_hooks(data_utils, ("_pack_bfd", "_pack_wrapped"))
        strategy = one_of("packing_strategy", args.packing_strategy, ("bfd", "bfd_split", "wrapped"))
        return self._regrouped(rows, PackAsTRL(args.max_length, strategy))

    @property
    def _masks(self) -> tuple[str, ...]:
        """The columns that choose among stored ids."""
        return _MASKS if self.completion_only_loss else _MASKS[1:]

    def _source(self, row: Row) -> tuple[LineSource, bool]:
        """Where ids come from for rows like this one, and whether some of their tokens may not be trained on."""
        if INPUT_IDS in row:
            masks = () if LABELS in row else tuple(name for name in self._masks if name in row)
            return StoredIds((INPUT_IDS,), masks), LABELS in row or bool(masks)
        only_assistant = self.args.assistant_only_loss
        train_on: TrainOn = "tags" if only_assistant else "all"
        if "prompt" in row and "completion" in row:
            encoder = self._encoder("prompt", ("completion",), self.completion_only_loss, train_on)
            return encoder, self.completion_only_loss or only_assistant
        chats = [name for name in _CHATS if isinstance(row.get(name), list)]
        for name in (*chats, self.args.dataset_text_field, *_CHATS):
            if name != self.args.dataset_text_field and isinstance(row.get(name), str):
                raise StreamdsError(
                    f"SFTTrainer needs a list of messages in {name!r}, but the first row has other text. "
                    f"To train on it as it is, set dataset_text_field={name!r}."
                )
            if name in row:
                return self._encoder(None, (name,), False, train_on), only_assistant
        raise StreamdsError(
            f"SFTTrainer needs rows with {self.args.dataset_text_field!r}, with 'messages', with 'prompt' and "
            f"'completion', or with 'input_ids'. These have {', '.join(map(repr, row))}. Rename a column, or set "
            "dataset_text_field."
        )

    def _count_rows(self, batch: object) -> int:
        if self.padding_free and isinstance(batch, Mapping):  # All rows are joined into one line.
            return int((batch[POSITION_IDS] == 0).sum())
        return super()._count_rows(batch)
