"""Hugging Face trainers that take streams and loaders, and keep their place in each checkpoint."""

import copy
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from tqdm.auto import tqdm

from streamds.dataset import Dataset
from streamds.errors import StreamdsError, needs_extra, notice
from streamds.integrations.accelerate import PreparedLoader, gather_for_metrics, require_own_share
from streamds.integrations.order import is_shuffled, shuffled, unbucketed
from streamds.loader import Loader, is_batched, progress_of
from streamds.loading.rank_loader import RankLoader
from streamds.recipe.nodes import Node, Recipe, batching_of
from streamds.recipe.style import INPUT_IDS, USE_CACHE
from streamds.stages.batch.stage import Batcher
from streamds.stream import Stream

try:
    import transformers
    from accelerate.utils import find_batch_size
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback
except ImportError as error:
    raise StreamdsError(needs_extra("This integration", "transformers")) from error

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]

STATE_FILE = "streamds_state.json"
_LIMITS: tuple[str, ...] = ("skip_errors", "worker_timeout")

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

    _stock: ClassVar[type] = transformers.Seq2SeqTrainer  # The samplers of this class and its bases are followed.
    # What it adds to a stream. These follow its arguments and its release, so a checkpoint may differ in them.
    _own_verbs: tuple[str, ...] = ("shuffle", "select", "rename", "batch")

    train_dataset: object

    def __init__(self, *arguments: object, **options: object) -> None:
        if not hasattr(super(), "get_resumed_dataloader"):
            raise StreamdsError(f"This needs transformers 5.27 or later, not {transformers.__version__}. Upgrade it.")
        self._limits = {name: options.pop(name) for name in _LIMITS if name in options}
        self._loader: Loader | None = None  # That of the latest training, if it is ours.
        self._checkpoint: str | None = None  # The folder that the loader is resumed from.
        self._counted: tuple[int, int] | None = None  # The updates in an epoch, and the step at which the first began.
        self._signal_saver: JITCheckpointCallback | None = None
        self._evaluation_loaders: dict[Stream, Loader] = {}
        super().__init__(*arguments, **options)
        # Trainer makes a collator if it gets none. Any other is the user's or a subclass's, and takes the place of
        # the padding of ``batch``.
        defaults = (transformers.default_data_collator, transformers.DataCollatorWithPadding(self.processing_class))
        is_given = any(value is self.data_collator for value in (*arguments, *options.values()))
        self._default_collator = self.data_collator if self.data_collator in defaults and not is_given else None

    def get_train_dataloader(self) -> "Loader | DataLoader":
        data, args, self._loader, self._counted = self.train_dataset, self.args, None, None
        if not isinstance(data, Stream | Loader):
            return super().get_train_dataloader()
        self._refuse_own_order("train")
        if isinstance(data, Stream) and self._shuffles(data):
            seed = args.seed if args.data_seed is None else args.data_seed
            data = Stream._from(shuffled(data._node, seed), data._epoch)
        loader = self._train_loader(data)
        if loader is not data:
            progress_of(loader).free_verbs = self._own_verbs
        if self._checkpoint:
            _resume(loader, Path(self._checkpoint, STATE_FILE))
        self._loader = loader
        return loader

    def get_resumed_dataloader(self, dataloader: "Loader | DataLoader", num_batches: int) -> "Loader | DataLoader":
        return dataloader if self._loader else super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: object = None) -> "PreparedLoader | DataLoader":
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return self._evaluating(data) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: object) -> "PreparedLoader | DataLoader":
        loader = self._evaluating(test_dataset)
        plan = progress_of(loader.loader).plan if isinstance(loader, PreparedLoader) else None
        if plan and isinstance(plan.batching, Batcher):
            grouping = plan.batching.grouping
            if grouping.bucket or grouping.group_by or grouping.distinct or plan.lanes > 1:
                raise StreamdsError(
                    "These batches are not in the order of the rows, so neither would the predictions be. Leave out "
                    "group_by and distinct. With a Loader, also leave out bucket, and pass lanes=1."
                )
        return loader or super().get_test_dataloader(test_dataset)

    def set_initial_training_values(self, args: "TrainingArguments", dataloader: object) -> tuple[object, ...]:
        if self._loader and args.max_steps <= 0 and progress_of(self._loader).steps_per_epoch() is None:
            args, self._counted = copy.copy(args), self._count_updates(self._loader)
            args.max_steps = self._counted[1] + math.ceil(args.num_train_epochs * self._counted[0])
            _, *others = super().set_initial_training_values(args, dataloader)
            return math.ceil(args.num_train_epochs), *others
        values = super().set_initial_training_values(args, dataloader)
        loader = self._loader
        if not (loader and self._checkpoint) or progress_of(loader).steps_left() is None:
            return values
        # On another number of ranks an epoch has another number of steps, so count on from the checkpoint's.
        epochs, per_epoch, *unchanged, max_steps = values
        step = _trainer_state(self._checkpoint)["global_step"]
        as_if = loader.epoch * per_epoch + self._updates_taken(loader)
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - step + as_if) / per_epoch)
        else:
            max_steps += step - as_if
        return epochs, per_epoch, *unchanged, max_steps

    def _count_updates(self, loader: Loader) -> tuple[int, int]:
        """Read a stream whose length only reading tells. Returns the value for ``_counted``."""
        if progress_of(loader).plan.endless:
            raise _StepsNeeded("train_dataset is endless, so it has no epochs. Set max_steps, or leave out repeat().")
        if self.is_world_process_zero():
            notice("the data is read once to count the steps of an epoch. To begin at once, set max_steps.")
        steps = self._count_steps(loader, progress_of(loader).recipe.node) * self.get_sp_size()
        if not (updates := math.ceil(steps / self.args.gradient_accumulation_steps)):
            raise StreamdsError("train_dataset has too few rows for one step, once those that do not fit are left out.")
        if not self._checkpoint:
            return updates, 0
        # With updates of another size, the steps so far stand for another share of the data.
        saved = _trainer_state(self._checkpoint)
        return updates, saved["global_step"] - math.floor(round(saved["epoch"] * updates, 3))

    def _count_steps(self, loader: Loader, node: Node) -> int:
        """The steps of the first epoch of ``node``, if it is run as the loader is."""
        progress, is_hidden = progress_of(loader), self.args.disable_tqdm or not self.is_world_process_zero()
        site = progress.options.site and f"{progress.options.site}/count"
        counter = RankLoader(Recipe(node), progress.options._replace(lanes=progress.plan.lanes, site=site))
        try:
            return sum(1 for _ in tqdm(counter, "Counting", disable=is_hidden, leave=False))
        finally:
            counter.progress.close()
            progress.counters.skip_notices_of(counter.progress.counters)

    def _maybe_log_save_evaluate(self, *arguments: object, **options: object) -> None:
        if self._counted and self._loader:
            updates, began = self._counted
            self.state.epoch = (self.state.global_step - began) / updates
            # Later epochs may be a few steps shorter than the first. The run then ends as it would at its last step.
            if self._loader.epoch >= self.state.num_train_epochs and not self.control.should_training_stop:
                self.control.should_training_stop = True
                self.control.should_save |= self.args.save_strategy == "steps"
        if saver := self._signal_saver:  # Each rank gets the signal at a moment of its own, and all must save.
            is_asked = torch.tensor([int(saver.jit_manager.is_checkpoint_requested)], device=self.args.device)
            if self.accelerator.gather(is_asked).any():
                saver.jit_manager.is_checkpoint_requested = True
                saver.on_step_end(self.args, self.state, self.control)
        super()._maybe_log_save_evaluate(*arguments, **options)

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
        if isinstance(data, Stream | Loader):  # Its steps are counted when training begins.
            self.train_dataset = None
        super()._validate_args()
        self.train_dataset = data

    def _inner_training_loop(self, *arguments: object, **options: Any) -> object:
        self._checkpoint = None if self.args.ignore_data_skip else options.get("resume_from_checkpoint")
        if isinstance(self.train_dataset, Stream | Loader):
            # On SIGTERM it would save in mid-update, when the loader has given out batches that are not yet learned.
            self._signal_saver = self.pop_callback(JITCheckpointCallback)
        try:
            return super()._inner_training_loop(*arguments, **options)
        finally:
            self._checkpoint = None
            if self._loader:
                self._loader.close()
            if saver := self._signal_saver:
                self._signal_saver = None
                self.add_callback(saver)
                saver.on_train_end(self.args, self.state, self.control)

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
        return self._steps_taken(loader) * self.get_sp_size() // self.args.gradient_accumulation_steps

    def _steps_taken(self, loader: Loader) -> int:
        return progress_of(loader).steps_taken() or 0

    def _count_rows(self, batch: object) -> int:
        """How many rows of the data a batch holds."""
        return find_batch_size(batch)

    def _shuffles(self, stream: Stream) -> bool:
        return self.args.train_sampling_strategy != "sequential" and self._lacks_shuffle(stream)

    def _lacks_shuffle(self, stream: Stream) -> bool:
        return isinstance(stream, Dataset) or not is_shuffled(stream._node)

    def _train_loader(self, data: Stream | Loader) -> Loader:
        self._refuse_shifted(data)
        if self.args.gradient_accumulation_steps % (size := self.get_sp_size()) and self.args.save_strategy != "no":
            raise StreamdsError(
                f"Sequence parallelism holds {size} batches at once, of which a checkpoint would lose some. Set "
                f"gradient_accumulation_steps to a multiple of {size}."
            )
        loader = data if isinstance(data, Loader) else self._load(data, self._train_batch_size, training=True)
        require_own_share(self.accelerator, loader)
        return loader

    def _prepare_inputs(self, inputs: Any) -> Any:
        # DataParallel cannot divide a tensor that has no axes, and on a GPU the model would wait for its value.
        if isinstance(inputs, dict) and isinstance(inputs.get(USE_CACHE), torch.Tensor):
            inputs[USE_CACHE] = bool(inputs[USE_CACHE])
        return super()._prepare_inputs(inputs)

    def _refuse_shifted(self, data: Stream | Loader) -> None:
        recipe = progress_of(data).recipe if isinstance(data, Loader) else data._recipe
        if recipe.node.traits.shifted and self.compute_loss_func is None:
            raise StreamdsError("A transformers model shifts its labels itself. Leave shift=True out of pack.")

    def _refuse_own_order(self, role: str) -> None:
        """A stream goes through no sampler, and no loader is built by the classes that come after this one."""
        kinds = type(self).__mro__
        for kind in (kind for kind in kinds if kind not in self._stock.__mro__):
            names = [f"_get_{role}_sampler", "get_batch_sampler", "_get_dataloader"]
            names += [f"get_{role}_dataloader"] * (kinds.index(kind) > kinds.index(TrainerMixin))
            if own := [name for name in names if name in vars(kind)]:
                raise StreamdsError(
                    f"{kind.__name__} chooses the rows of its batches itself, in {own[0]}, which cannot be done to a "
                    "stream. Give it a datasets.Dataset, or do without that method and use mix or batch(distinct=). "
                    "For GRPO, use streamds.integrations.trl.GRPOTrainer."
                )

    def _evaluating(self, data: object) -> PreparedLoader | None:
        if not isinstance(data, Stream | Loader):
            return None
        self._refuse_own_order("eval")
        self._refuse_shifted(data)
        if isinstance(data, Stream):
            if data not in self._evaluation_loaders:
                self._evaluation_loaders[data] = self._load(data, self.args.eval_batch_size, training=False)
            data = self._evaluation_loaders[data]
        data.set_epoch(progress_of(data).recipe.epoch)  # The same prompts and masks each time, so that scores compare.
        return PreparedLoader(self.accelerator, data)

    def _load(self, stream: Stream, batch_size: int, training: bool) -> Loader:
        if self.args.accelerator_config.split_batches:
            raise StreamdsError("accelerator_config's split_batches does not go with a stream. Divide the batch size.")
        strategy = self.args.train_sampling_strategy if training else "sequential"
        if strategy not in ("random", "sequential", "group_by_length"):
            raise StreamdsError(f'train_sampling_strategy="{strategy}" does not go with a stream. Use another.')
        batching = batching_of(stream._node)
        if strategy == "group_by_length" and isinstance(batching, Batcher) and not batching.grouping.bucket:
            raise StreamdsError('"group_by_length" cannot regroup batches. Use batch(size, bucket=True).')
        batches = self._batched(stream, batch_size, training, bucket=strategy == "group_by_length")
        if training:
            return Loader(batches, **self._loader_options())
        # With one lane and no buckets, gathered predictions are in the rows' order.
        return Loader(Stream._from(unbucketed(batches._node), batches._epoch), lanes=1, **self._loader_options())

    def _batched(self, stream: Stream, batch_size: int, training: bool, bucket: bool) -> Stream:
        if is_batched(stream):
            return stream
        is_stock, traits = self.data_collator is self._default_collator, stream._traits
        has_model_inputs = traits.tokens is not None or traits.has_packs  # ``batch`` knows what to hold and pad.
        is_raw = is_stock and not has_model_inputs
        collate = None
        if not is_stock or (is_raw and self.data_collator is not transformers.default_data_collator):
            collate = self._get_collator_with_removed_columns(self.data_collator)
        elif is_raw:
            stream = self._as_model_inputs(stream)
        drop_last = training and self.args.dataloader_drop_last
        return stream.batch(batch_size, drop_last=drop_last, collate=collate, bucket=bucket and INPUT_IDS)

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


def _trainer_state(checkpoint: str) -> Mapping[str, Any]:
    return json.loads(Path(checkpoint, "trainer_state.json").read_text())


def _resume(loader: Loader, path: Path) -> None:
    try:
        loader.load_state_dict(json.loads(path.read_text()))
    except (OSError, ValueError, StreamdsError) as error:
        advice = "Under a trainer, ignore_data_skip=True begins the epoch again."
        raise StreamdsError(f"The loader cannot go on from {path}. {advice}\n{error}") from error
