"""What TRL's five trainers need alike to take a stream: being built around one, and counting its steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, ClassVar

import torch
from transformers import ProcessorMixin, TrainingArguments

from streamds.arguments import one_of, whole_number
from streamds.columns.media import COLUMNS
from streamds.errors import StreamdsError
from streamds.integrations.transformers import TrainerMixin
from streamds.integrations.trl.hooks import StandIn, moved, point_out_untested_release, require_hooks
from streamds.integrations.trl.pictures import Collate, collated
from streamds.integrations.trl.stages import TRAINER, KeepColumns, Require
from streamds.loader import Loader, is_batched, progress_of
from streamds.recipe.nodes import Node, stages_of, without_shuffles
from streamds.recipe.stage import GroupStage, RowStage, ShuffleStage
from streamds.recipe.style import Side
from streamds.stages.tokenize.completion_encoder import CompletionEncoder
from streamds.stages.tokenize.options import chat_encoder
from streamds.stages.tokenize.sequences import ids_around
from streamds.stream import Stream
from streamds.text import load_tokenizer
from streamds.text.chat.messages import as_chat
from streamds.text.chat.template import TrainOn

if TYPE_CHECKING:
    from transformers.trainer_utils import EvalLoopOutput

Row = Mapping[str, object]


class StreamTrainer(TrainerMixin):
    """A TRL trainer that is built around stand-ins for its streams, and prepares each stream when it loads it."""

    _stock: ClassVar[type]  # TRL's own class.
    _hooks: ClassVar[tuple[str, ...]] = ("_prepare_dataset", "_set_signature_columns_if_needed")
    _collated: ClassVar[tuple[str, ...]] = ()  # The columns that its collator must take.
    _row_options: ClassVar[tuple[str, ...]] = ()  # The config's flags that cannot apply to finished batches.

    eval_dataset: object

    def __init__(self, *arguments: object, **options: object) -> None:
        self._first_row: Callable[[Stream], Row] = cache(partial(_first_row, options.get("skip_errors", 0)))
        self._train_rows: Stream | None = None  # The rows of the latest training, if the collator batches them.
        self._epoch_iterator: object = None  # The latest from which Trainer has taken batches.
        options = {name: self._stand_in(value) for name, value in options.items()}
        super().__init__(*map(self._stand_in, arguments), **options)
        self.train_dataset, self.eval_dataset = _restored(self.train_dataset), _restored(self.eval_dataset)

    def _stand_in(self, value: object) -> object:
        if type(value) is dict and any(isinstance(each, Stream | Loader) for each in value.values()):
            return {name: self._stand_in(each) for name, each in value.items()}
        if not isinstance(value, Stream | Loader):
            return value
        require_hooks(self._stock, self._hooks)
        for kind in type(self).__mro__:
            if "_prepare_dataset" in vars(kind) and kind not in (StreamTrainer, *self._stock.__mro__):
                raise StreamdsError(
                    f"{kind.__name__} prepares its datasets in a way of its own, which cannot be done to a stream. "
                    "Leave out its _prepare_dataset, and change the stream's rows with map before you pass it."
                )
        if isinstance(value, Loader) and progress_of(value).plan.batching is None:
            raise StreamdsError("A Loader is used as it is, and this one gives rows. Pass its stream instead.")
        return StandIn(value, {} if isinstance(value, Loader) or is_batched(value) else self._sample(value))

    def _sample(self, stream: Stream) -> Row:
        """The row by which TRL judges the layout. Whether it has images must not depend on which row is the first."""
        row, traits = self._first_row(stream), stream._traits
        if traits.tokens is not None:  # TRL would tokenize such rows again, and make labels of its own.
            return {name: value for name, value in row.items() if name not in COLUMNS["image"]}
        return row if traits.column_set.isdisjoint(COLUMNS["image"]) else {"images": [], **row}

    def _prepare_dataset(self, dataset: object, *arguments: object, **options: object) -> object:
        if isinstance(dataset, StandIn | Stream | Loader):
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)

    def _prepared(self, stream: Stream, training: bool) -> Stream:
        """The rows that the collator takes."""
        raise NotImplementedError

    def _collator(self) -> Callable[..., object]:
        return self.data_collator

    @property
    def _has_stock_collator(self) -> bool:
        return type(self.data_collator).__module__.startswith("trl.")

    def _batched(self, stream: Stream, batch_size: int, training: bool, bucket: bool) -> Stream:
        args, drop_last = self.args, training and self.args.dataloader_drop_last
        if is_batched(stream) or stream._traits.has_packs:
            # TRL's own collator would overlook the position_ids that keep the examples of our packs apart.
            collate = None if self._has_stock_collator else self.data_collator
            if training:
                self._refuse(self._row_options, "a stream that is packed or batched already")
            return stream if is_batched(stream) else stream.batch(batch_size, drop_last=drop_last, collate=collate)
        is_vision = getattr(self, "_is_vision_dataset", False) and stream._traits.late is None
        rows = stream if is_vision else self._prepared(stream, training)
        if training:
            self._train_rows = rows
        sorted_by = bucket and self._collated[-1]
        if rows._traits.late is not None and self._has_stock_collator:
            return self._with_media(rows, batch_size, drop_last, sorted_by)
        if args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            if rows is not stream and not set(self._collated) <= set(self._signature_columns):
                raise moved(f"its {self._stock.__name__} does not take {', '.join(self._collated)}")
            rows = rows._then(KeepColumns(frozenset(self._signature_columns)))
        collate = self._collator()
        if is_vision and self._has_stock_collator:
            rows, collate = with_late(rows, Collate(collate, rows._traits.folders)), collated
        return rows.batch(batch_size, drop_last=drop_last, collate=collate, bucket=sorted_by)

    def _with_media(self, rows: Stream, batch_size: int, drop_last: bool, bucket: str | bool) -> Stream:
        """The batches of prepared rows whose media ``tokenize`` has taken."""
        raise StreamdsError(f"{self._stock.__name__} cannot take rows from tokenize(processor). Pass them as they are.")

    def _refuse(self, options: Sequence[str], what: str) -> None:
        for name in options:
            if value := getattr(self.args, name, None):
                raise StreamdsError(f"{name}={value!r} cannot be applied to {what}. Leave it out of the config.")

    def _columns_of(self, stream: Stream) -> Row:
        """The first row, with None for the columns that only other rows are known to have."""
        return {**dict.fromkeys(stream._traits.columns), **self._first_row(stream)}

    def _like_first_row(self, stream: Stream, names: Sequence[str]) -> Stream:
        """The first row decides the layout, so those of these columns that only later rows have would be lost."""
        row = self._columns_of(stream)
        for name in names:
            if name not in row:
                needed = f"all rows to be like the first, which has no {name!r}"
                stream = stream._then(Require(name, lambda value: value is None, needed))
        return stream

    def _regrouped(self, stream: Stream, stage: GroupStage) -> Stream:
        """TRL's groups come out sorted, so a stream that was shuffled is shuffled again after one."""
        shuffles = [each for each in stages_of(stream._node) if isinstance(each, ShuffleStage)]
        stream = stream._then(stage)
        return stream.shuffle(buffer=2 * stage.group_rows, seed=shuffles[-1].seed) if shuffles else stream

    def _encoder(
        self, prompt: str | None, completions: tuple[str, ...], finds_prompt: bool, train_on: TrainOn = "all"
    ) -> CompletionEncoder:
        """Encodes as TRL does. It is made late, since TRL may change the tokenizer as the trainer is built."""
        processor = self.processing_class
        source = processor.tokenizer if isinstance(processor, ProcessorMixin) else processor
        tokenizer = load_tokenizer(source)
        template = getattr(self, "chat_template", None) or processor.chat_template
        # TRL writes the end token after each text, and the tokenizer may add ids of its own around both.
        opening, _ = ids_around(tokenizer.layout())
        ending = source(source.eos_token or "")["input_ids"][len(opening) :]
        if source.eos_token_id in ending:
            ending = ending[ending.index(source.eos_token_id) :]
        own_template = template if isinstance(template, str) else None
        return CompletionEncoder(
            tokenizer,
            prompt,
            completions,
            tuple(opening),
            tuple(ending),
            partial(chat_encoder, tokenizer, train_on=train_on, chat_template=own_template),
            has_template=bool(template),
            finds_prompt=finds_prompt,
            user=TRAINER,
            may_spell_opening=bool(opening) and opening[0] == source.bos_token_id,
        )

    def get_train_dataloader(self) -> object:
        self._train_rows = None
        if isinstance(self.train_dataset, Stream):
            point_out_untested_release()
        elif isinstance(self.train_dataset, Loader):
            self._refuse(self._row_options, "a Loader")
        return super().get_train_dataloader()

    def _count_steps(self, loader: Loader, node: Node) -> int:
        if self._train_rows is not None:  # They need not be collated for this, nor their pictures decoded.
            rows = with_late(self._train_rows._then(KeepColumns(frozenset())), None)
            batches = rows.batch(self._train_batch_size, drop_last=self.args.dataloader_drop_last)
            node = batches._node
        return super()._count_steps(loader, node)

    def get_batch_samples(self, epoch_iterator: object, *arguments: object, **options: object) -> object:
        if self._loader and epoch_iterator is not self._epoch_iterator:
            self._epoch_iterator = epoch_iterator
            if self._is_at_beginning(self._loader):  # A resumed run has the generator as it was after the draw.
                _draw_as_a_dataloader_does()
        return super().get_batch_samples(epoch_iterator, *arguments, **options)

    def _is_at_beginning(self, loader: Loader) -> bool:
        return progress_of(loader).position == 0

    def evaluation_loop(self, dataloader: object, *arguments: object, **options: object) -> "EvalLoopOutput":
        if not isinstance(dataloader, torch.utils.data.DataLoader):
            _draw_as_a_dataloader_does()
        return super().evaluation_loop(dataloader, *arguments, **options)


def with_late(stream: Stream, stage: RowStage | None) -> Stream:
    """With this stage to be run on the rows of each batch, in the workers. No state records it."""
    return Stream._from(replace(stream._node, traits=replace(stream._traits, late=stage)), stream._epoch)


def _draw_as_a_dataloader_does() -> None:
    """Each pass takes a seed from torch's generator, on which the dropout and sampling of a stock trainer depend."""
    torch.empty((), dtype=torch.int64).random_()


def _first_row(skip_errors: object, stream: Stream) -> Row:
    spare = whole_number("skip_errors", skip_errors)
    unshuffled = Stream._from(without_shuffles(stream._node), stream._epoch)
    for row in Loader(unshuffled.take(1 + spare), rank=0, world_size=1, skip_errors=spare):
        return {name: as_chat(value) for name, value in row.items()}
    raise StreamdsError(f"A trainer was given a stream that has no rows:\n{stream!r}")


def _restored(data: object) -> object:
    if type(data) is dict:
        return {name: _restored(each) for name, each in data.items()}
    return data.stream if isinstance(data, StandIn) else data


def cut_side(args: TrainingArguments) -> Side:
    """The end of a long sequence that is lost."""
    mode = one_of("truncation_mode", getattr(args, "truncation_mode", "keep_start"), ("keep_start", "keep_end"))
    return "right" if mode == "keep_start" else "left"
