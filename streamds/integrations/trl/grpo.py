"""``GRPOTrainer``, which compares several generations from each prompt.

A *group* is the ``num_generations`` copies of one prompt. A *generation batch* is the groups that all ranks together
generate from at once. It is trained on for several steps, and at each of them the trainer is handed it again.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle, islice
from typing import NamedTuple

import trl

from streamds.columns.media import COLUMNS
from streamds.errors import StreamdsError
from streamds.integrations.trl.base import Row, StreamTrainer
from streamds.integrations.trl.hooks import require_hooks
from streamds.integrations.trl.pictures import RequireDecoded
from streamds.loader import Loader, is_batched, progress_of
from streamds.loading.state import State
from streamds.recipe.nodes import Node
from streamds.stream import Stream

# The key in a state for the steps that were taken on its generation batch, and the steps that this has in all.
_STEPS_TAKEN = "generation_batch_steps"


class PromptGroups(NamedTuple):
    """The shape of a generation batch, and one rank's share of it."""

    prompts: int
    copies: int
    steps: int
    rank: int
    world_size: int
    collate: Callable[[list[Row]], object]

    def share(self, prompts: list[Row]) -> object:
        """Ranks take adjacent slices, so a group may lie on several. Reward functions get all columns of any row."""
        columns = dict.fromkeys(name for row in prompts for name in row)
        rows = [row for row in prompts for _ in range(self.copies)]
        size = len(rows) // self.world_size
        return self.collate([copy.deepcopy({**columns, **row}) for row in rows[self.rank * size :][:size]])


class GenerationBatches(Loader):
    """Every rank reads all prompts, so the position is the same on any number of ranks.

    That position is the first prompt of the generation batch that is being trained on, and the steps taken on it.
    """

    groups: PromptGroups
    steps_taken = 0
    _start: State | None = None  # Set while a loop has read beyond the position.

    @property
    def epoch(self) -> int:
        return super().epoch if self._start is None else self._start["epoch"]

    def __len__(self) -> int:
        return super().__len__() // self.groups.prompts * self.groups.steps

    def __iter__(self) -> Iterator[object]:
        rows, steps = super().__iter__(), self.groups.steps
        self._start, prompts = self._read(rows)
        while prompts:
            # The next prompts are read early, so that the epoch is over as soon as its last step is handed out.
            following, batch = self._read(rows), self.groups.share(prompts)
            while self.steps_taken < steps - 1:
                self.steps_taken += 1
                yield batch
            (self._start, prompts), self.steps_taken = following, 0
            yield batch

    def _read(self, rows: Iterator[Row]) -> tuple[State | None, list[Row]]:
        """The position and the prompts of the next generation batch. There are none at the end of the epoch."""
        start, prompts = progress_of(self).state(), list(islice(rows, self.groups.prompts))
        if len(prompts) == self.groups.prompts:
            return start, prompts
        notice = "an epoch's last prompts do not fill a generation batch, so they are left out, as in TRL."
        progress_of(self).counters.count("dropped_rows", len(prompts), notice)
        progress_of(self).counters.announce()
        return None, []

    def state_dict(self, gather: bool = False) -> Mapping[str, object]:  # type: ignore[override]
        return {**(self._start or super().state_dict()), _STEPS_TAKEN: [self.steps_taken, self.groups.steps]}

    def load_state_dict(self, state: Mapping[str, object]) -> None:  # type: ignore[override]
        super().load_state_dict({name: value for name, value in state.items() if name != _STEPS_TAKEN})
        match state.get(_STEPS_TAKEN):
            case [int(taken), int(steps)]:  # On fewer ranks, the same generation batch takes more steps.
                self._start, self.steps_taken = None, taken * self.groups.steps // steps


class EvaluationBatches:
    """Each prompt's group once. Only if the last batch cannot be divided among the ranks do some come again."""

    def __init__(self, rows: Loader, groups: PromptGroups) -> None:
        self.dataset, self._groups = rows, groups  # Trainer counts the samples of an evaluation by ``dataset``.

    def __len__(self) -> int:
        return -(-len(self.dataset) // self._groups.prompts)

    def __iter__(self) -> Iterator[object]:
        rows, (size, copies, _, _, world_size, _) = iter(self.dataset), self._groups
        while prompts := list(islice(rows, size)):
            count = next(count for count in range(len(prompts), size + 1) if count * copies % world_size == 0)
            yield self._groups.share(list(islice(cycle(prompts), count)))


class GRPOTrainer(StreamTrainer, trl.GRPOTrainer):
    """``trl.GRPOTrainer`` for streams and datasets of prompts. Their other columns go to the reward functions.

    Example::

        GRPOTrainer(model, reward_funcs=is_right, args=args, train_dataset=sds.open("problems")).train()
    """

    _stock = trl.GRPOTrainer
    _hooks = ("_prepare_inputs", "_generate_and_score_completions")

    _step: int
    _buffered_inputs: object

    def _shuffles(self, stream: Stream) -> bool:
        return bool(self.args.shuffle_dataset) and not is_batched(stream)

    def _train_loader(self, data: Stream | Loader) -> Loader:
        require_hooks(self, ("_step", "_buffered_inputs", "num_iterations"))
        self._buffered_inputs = None
        loader = GenerationBatches(self._prompts(data), rank=0, world_size=1, **self._loader_options())
        steps = self.args.steps_per_generation * self.num_iterations
        loader.groups = self._groups(self.args.generation_batch_size, self.num_generations, steps)
        if progress_of(loader).steps_per_epoch() in range(prompts := loader.groups.prompts):
            raise StreamdsError(f"train_dataset has fewer than the {prompts} prompts of a generation batch.")
        return loader

    def _evaluating(self, data: object) -> EvaluationBatches | None:  # type: ignore[override]
        if not isinstance(data, Stream | Loader):
            return None
        groups = self._groups(self.args.eval_batch_size * self.accelerator.num_processes, self.num_generations_eval, 1)
        options = self._loader_options()
        options["persistent_workers"] = False  # Each evaluation has a loader of its own.
        return EvaluationBatches(Loader(self._prompts(data), rank=0, world_size=1, **options), groups)

    def _prompts(self, data: Stream | Loader) -> Stream:
        if isinstance(data, Loader) or is_batched(data):
            raise StreamdsError("GRPOTrainer repeats and batches prompts itself. Pass a stream of rows, without batch.")
        if getattr(self, "environment_factories", None) is not None:  # An environment may supply the prompts.
            return data
        traits, needed = data._traits, "a text or a list of messages with a 'role' as a prompt"
        is_light = traits.column_set.isdisjoint(COLUMNS["image"])
        return data._then(RequireDecoded("prompt", _is_prompt, needed, traits.folders, is_light))

    def _groups(self, rows: int, copies: int, steps: int) -> PromptGroups:
        sharing = getattr(self, "_tp_size", 1)  # From TRL 1.21, a tensor-parallel group has the same prompts.
        if (rows := rows // sharing) % copies:
            raise StreamdsError(f"All ranks' batches have {rows} rows, which num_generations={copies} must divide.")
        collate = self._get_collator_with_removed_columns(self.data_collator)
        rank, world_size = self.accelerator.process_index // sharing, self.accelerator.num_processes // sharing
        return PromptGroups(rows // copies, copies, steps, rank, world_size, collate)

    def _count_steps(self, loader: Loader, node: Node) -> int:
        assert isinstance(loader, GenerationBatches)
        return super()._count_steps(loader, node) // loader.groups.prompts * loader.groups.steps

    def _steps_taken(self, loader: Loader) -> int:
        assert isinstance(loader, GenerationBatches)
        if (prompts := progress_of(loader).steps_taken()) is None:
            return 0
        return prompts // loader.groups.prompts * loader.groups.steps + loader.steps_taken

    def _is_at_beginning(self, loader: Loader) -> bool:
        return super()._is_at_beginning(loader) and isinstance(loader, GenerationBatches) and not loader.steps_taken

    def _init_training_state(self, *arguments: object, **options: object) -> tuple[int, int]:
        if isinstance(self._loader, GenerationBatches):
            self._step = self._loader.steps_taken
        return super()._init_training_state(*arguments, **options)

    def _prepare_inputs(self, inputs: object) -> object:
        # TRL generates whenever its count of steps says that a generation batch begins. At the first step it would
        # guess that count from global_step, which is wrong on other ranks, unless ignore_data_skip is set.
        given = self.args.ignore_data_skip
        self.args.ignore_data_skip = given or self._loader is not None
        try:
            return super()._prepare_inputs(inputs)
        finally:
            self.args.ignore_data_skip = given


def _is_prompt(value: object) -> bool:
    """TRL renders GRPO's prompts itself, so only its own layouts will do."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(message, dict) and "role" in message for message in value)
    return isinstance(value, str)
