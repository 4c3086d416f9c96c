"""Hugging Face trainers that take streams and loaders, and keep their place in each checkpoint."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from streamds.dataset import Dataset
from streamds.errors import StreamdsError, needs_extra, notice
from streamds.integrations.accelerate import PreparedLoader, gather_for_metrics, require_own_share
from streamds.loader import Loader, is_batched, progress_of
from streamds.recipe.style import USE_CACHE
from streamds.stream import Stream, is_shuffled, recipe_of

try:
    import transformers
    from accelerate.utils import find_batch_size
    from transformers.trainer_utils import has_length
except ImportError as error:
    raise StreamdsError(needs_extra("This integration", "transformers")) from error

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]

STATE_FILE = "streamds_state.json"

if TYPE_CHECKING:
    from torch.utils.data import DataLoader
    from transformers import Trainer as _Host
    from transformers import TrainingArguments
    from transformers.trainer_utils import EvalLoopOutput
else:
    _Host = object


class _StepsNeeded(StreamdsError, ValueError):
    """Also a ValueError, as from the stock trainer."""


class TrainerMixin(_Host):
    """Lets any subclass of ``transformers.Trainer`` take a ``Stream`` or a ``Loader`` wherever it takes a dataset.

    The keywords ``skip_errors`` and ``worker_timeout`` go to every ``Loader`` that it builds.

    Example::

        class MyTrainer(TrainerMixin, SomeTrainer): ...
    """

    train_dataset: object

    def __init__(self, *arguments: object, **options: object) -> None:
        if not hasattr(super(), "get_resumed_dataloader"):
            raise StreamdsError(f"This needs transformers 5.27 or later, not {transformers.__version__}. Upgrade it.")
        self._limits: dict[str, object] = {
            name: options.pop(name) for name in ("skip_errors", "worker_timeout") if name in options
        }
        self._loader: Loader | None = None  # That of the latest training, if it is ours.
        self._checkpoint: str | None = None  # The folder that the loader is resumed from.
        self._evaluation_loaders: dict[Stream, Loader] = {}
        super().__init__(*arguments, **options)
        # Trainer makes a collator if it gets none. Any other is the user's or a subclass's, and takes the place of
        # the padding of ``batch``.
        defaults = (transformers.default_data_collator, transformers.DataCollatorWithPadding(self.processing_class))
        is_given = any(value is self.data_collator for value in (*arguments, *options.values()))
        self._default_collator = self.data_collator if self.data_collator in defaults and not is_given else None

    def get_train_dataloader(self) -> "Loader | DataLoader":
        data, args, self._loader = self.train_dataset, self.args, None
        if not isinstance(data, Stream | Loader):
            return super().get_train_dataloader()
        if isinstance(data, Stream) and self._shuffles(data):
            data = data.shuffle(seed=args.seed if args.data_seed is None else args.data_seed)
        loader = self._train_loader(data)
        if self._checkpoint:
            loader.load_state_dict(_saved_state(self._checkpoint))
        self._loader = loader
        return loader

    def get_resumed_dataloader(self, dataloader: "Loader | DataLoader", num_batches: int) -> "Loader | DataLoader":
        return dataloader if self._loader else super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: object = None) -> "PreparedLoader | DataLoader":
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return self._evaluating(data) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: object) -> "PreparedLoader | DataLoader":
        return self._evaluating(test_dataset) or super().get_test_dataloader(test_dataset)

    def set_initial_training_values(self, args: "TrainingArguments", dataloader: object) -> tuple[object, ...]:
        if self._loader and args.max_steps <= 0 and not has_length(dataloader):
            raise _StepsNeeded(
                "train_dataset has no length, as after filter, pack or repeat(), or for JSON Lines that are read in "
                "place. Set max_steps. Or, to train by epochs, make it a Dataset with in_memory() or save(folder)."
            )
        values = super().set_initial_training_values(args, dataloader)
        loader = self._loader
        if not (loader and self._checkpoint) or progress_of(loader).steps_left() is None:
            return values
        # On another number of ranks an epoch has another number of steps, so count on from the checkpoint's.
        epochs, per_epoch, *unchanged, max_steps = values
        step = trainer_state(self._checkpoint)["global_step"]
        as_if = loader.epoch * per_epoch + self._updates_taken(loader)
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - step + as_if) / per_epoch)
        else:
            max_steps += step - as_if
        return epochs, per_epoch, *unchanged, max_steps

    def evaluation_loop(self, dataloader: object, *arguments: object, **options: object) -> "EvalLoopOutput":
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        averaged, self._rows_evaluated = self.args.average_tokens_across_devices, 0
        self.args.average_tokens_across_devices = False  # That would count the tokens of filler.
        self.gather_function = lambda data: self._gather(dataloader, data)
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.args.average_tokens_across_devices = averaged
            self.gather_function = self.accelerator.gather_for_metrics
        rows = self.accelerator.gather(torch.tensor([self._rows_evaluated], device=self.args.device))
        return output._replace(num_samples=int(rows.sum()))

    def prediction_step(self, model: torch.nn.Module, inputs: object, *arguments: object, **options: object) -> object:
        active = self.accelerator.gradient_state.active_dataloader
        if isinstance(active, PreparedLoader) and not active.filler:
            self._rows_evaluated += self._count_rows(inputs)
        return super().prediction_step(model, inputs, *arguments, **options)

    def _gather(self, loader: PreparedLoader, data: object) -> object:
        rows = self._count_rows(loader.latest)
        if isinstance(data, torch.Tensor) and data.shape == (self.args.eval_batch_size,) and len(data) != rows:
            data = data[:1].repeat(rows)  # The batch's loss, which Trainer repeats for what it takes to be each row.
        return gather_for_metrics(self.accelerator, data)

    def _validate_args(self) -> None:
        data = self.train_dataset
        if isinstance(data, Stream):  # It has no length of its own; its loader's is checked when training begins.
            self.train_dataset = None
        super()._validate_args()
        self.train_dataset = data

    def _inner_training_loop(self, *arguments: object, **options: Any) -> object:
        self._checkpoint = None if self.args.ignore_data_skip else options.get("resume_from_checkpoint")
        try:
            return super()._inner_training_loop(*arguments, **options)
        finally:
            self._checkpoint = None
            if self._loader:
                self._loader.close()

    def _init_training_state(self, *arguments: object, **options: object) -> tuple[int, int]:
        place = super()._init_training_state(*arguments, **options)
        if not (self._loader and self._checkpoint):
            return place
        return self._loader.epoch, self._updates_taken(self._loader) * self.args.gradient_accumulation_steps

    def _save_checkpoint(self, model: torch.nn.Module, trial: object, *arguments: object, **options: object) -> None:
        if self._loader:  # First, so that whatever Trainer takes for a whole checkpoint has it.
            state = self._loader.state_dict(gather=True)
            if self.args.should_save:
                folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(json.dumps(state))
        super()._save_checkpoint(model, trial, *arguments, **options)

    def _updates_taken(self, loader: Loader) -> int:
        """In the resumed epoch. Rounded down, so that Trainer never ends the epoch before the loader does."""
        return self._steps_taken(loader) // self.args.gradient_accumulation_steps

    def _steps_taken(self, loader: Loader) -> int:
        return progress_of(loader).steps_taken() or 0

    def _count_rows(self, batch: object) -> int:
        """How many rows of the data a batch holds."""
        return find_batch_size(batch)

    def _shuffles(self, stream: Stream) -> bool:
        return isinstance(stream, Dataset) and self.args.train_sampling_strategy != "sequential"

    def _train_loader(self, data: Stream | Loader) -> Loader:
        self._refuse_groups()
        self._refuse_shifted(data)
        loader = data if isinstance(data, Loader) else self._load(data, self._train_batch_size, training=True)
        require_own_share(self.accelerator, loader)
        return loader

    def _prepare_inputs(self, inputs: Any) -> Any:
        # DataParallel cannot divide a tensor that has no axes, and on a GPU the model would wait for its value.
        if isinstance(inputs, dict) and isinstance(inputs.get(USE_CACHE), torch.Tensor):
            inputs[USE_CACHE] = bool(inputs[USE_CACHE])
        return super()._prepare_inputs(inputs)

    def _refuse_shifted(self, data: Stream | Loader) -> None:
        recipe = progress_of(data).recipe if isinstance(data, Loader) else recipe_of(data)
        if recipe.node.traits.shifted and self.compute_loss_func is None:
            raise StreamdsError("A transformers model shifts its labels itself. Leave shift=True out of pack.")

    def _refuse_groups(self) -> None:
        """Such a trainer would take rows that follow each other for generations from one prompt."""
        if (getattr(self.args, "num_generations", None) or 1) > 1:
            raise StreamdsError(
                f"{type(self).__name__} needs each prompt num_generations times in a row, which TrainerMixin does not "
                "arrange. For GRPO, use or subclass streamds.integrations.trl.GRPOTrainer."
            )

    def _evaluating(self, data: object) -> PreparedLoader | None:
        if not isinstance(data, Stream | Loader):
            return None
        self._refuse_groups()
        self._refuse_shifted(data)
        if isinstance(data, Stream):
            if data not in self._evaluation_loaders:
                self._evaluation_loaders[data] = self._load(data, self.args.eval_batch_size, training=False)
            data = self._evaluation_loaders[data]
        data.set_epoch(progress_of(data).recipe.epoch)  # The same prompts and masks each time, so that scores compare.
        return PreparedLoader(self.accelerator, data)

    def _load(self, stream: Stream, batch_size: int, training: bool) -> Loader:
        # With one lane, gathered predictions are in the stream's order.
        lanes = None if training else 1
        return Loader(self._batched(stream, batch_size, training), lanes=lanes, **self._loader_options())

    def _batched(self, stream: Stream, batch_size: int, training: bool) -> Stream:
        if is_batched(stream):
            return stream
        if training and self.is_world_process_zero():
            self._point_out_order(stream)
        is_stock, traits = self.data_collator is self._default_collator, recipe_of(stream).node.traits
        has_model_inputs = traits.tokens is not None or traits.has_packs  # ``batch`` knows what to hold and pad.
        # The rows are left as they are if a checkpoint was saved on them so, or its state would be refused.
        is_raw = is_stock and not has_model_inputs and not (training and self._was_saved_on(stream))
        collate = None
        if not is_stock or (is_raw and self.data_collator is not transformers.default_data_collator):
            collate = self._get_collator_with_removed_columns(self.data_collator)
        elif is_raw:
            stream = self._as_model_inputs(stream)
        return stream.batch(batch_size, drop_last=training and self.args.dataloader_drop_last, collate=collate)

    def _point_out_order(self, stream: Stream) -> None:
        """The stock trainer has a sampler for each strategy, while a stream keeps the order that it was given."""
        strategy = self.args.train_sampling_strategy
        if strategy != "sequential" and not is_shuffled(stream):
            notice("train_dataset is a Stream, which Trainer reads in its own order. To mix it, call shuffle().")
        if strategy == "group_by_length":
            notice('"group_by_length" has no effect on a stream. For that, end it with batch(size, bucket=True).')

    def _as_model_inputs(self, stream: Stream) -> Stream:
        """The columns that the model takes, under the names that the stock collator gives them."""
        names = stream.column_names
        if self.args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            used = [name for name in names if name in self._signature_columns]
            if not used:
                raise StreamdsError(
                    f"The model takes none of the columns {names}. Tokenize the rows, or set "
                    "remove_unused_columns=False."
                )
            stream, names = stream if used == names else stream.select(used), used
        label = next((name for name in ("label", "label_ids") if name in names), None)
        return stream if label is None or "labels" in names else stream.rename(label, "labels")

    def _was_saved_on(self, stream: Stream) -> bool:
        """Whether the checkpoint's recipe is this stream followed by a ``batch`` that pads by itself."""
        if not self._checkpoint:
            return False
        *stages, (_, _, batch) = _saved_state(self._checkpoint)["recipe"]
        return not batch.get("collate") and len(stages) == len(Loader(stream).state_dict()["recipe"])

    def _loader_options(self) -> dict[str, Any]:
        args = self.args
        return {
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            **self._limits,
        }


class Trainer(TrainerMixin, transformers.Trainer):
    """``transformers.Trainer`` for streams and loaders.

    Example::

        trainer = Trainer(model, args, train_dataset=stream, eval_dataset=validation)
        trainer.train(resume_from_checkpoint=True)
    """


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """The same for ``transformers.Seq2SeqTrainer``: ``Seq2SeqTrainer(model, args, train_dataset=stream)``."""


def trainer_state(checkpoint: str) -> Mapping[str, Any]:
    return json.loads(Path(checkpoint, "trainer_state.json").read_text())


def _saved_state(checkpoint: str) -> Mapping[str, Any]:
    path = Path(checkpoint, STATE_FILE)
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise StreamdsError(
            f"The loader's state cannot be read from {path} ({error}). Resume from another checkpoint, or set "
            "ignore_data_skip=True to begin the epoch again."
        ) from None
