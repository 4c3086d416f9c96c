"""Streams under Lightning, with the loader's place in each checkpoint.

The loader alone says where training is. Lightning's own count of steps is set from it on a resume, since it is wrong
on another number of ranks.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeAlias

from streamds.errors import StreamdsError, needs_extra
from streamds.loader import Loader, is_batched, progress_of
from streamds.loading.state import State
from streamds.stages.batch.batch import Batch
from streamds.stream import Stream

# Lightning comes under two names whose classes do not mix. The older serves if it alone is in use or installed.
_IS_OLDER = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not find_spec("lightning")
)
try:
    pl: Any = import_module("pytorch_lightning" if _IS_OLDER else "lightning.pytorch")
except ImportError as error:
    raise StreamdsError(needs_extra("This integration", "lightning")) from error

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["DataModule"]

_Data: TypeAlias = Stream | Loader


class DataModule(pl.LightningDataModule):
    """Batched streams, or loaders, for each of Lightning's loops. ``options`` go to the ``Loader`` of each stream.

    ``val``, ``test`` and ``predict`` may be lists. A subclass may set all four as attributes, in ``setup``.
    ``ignore_data_skip`` accepts a checkpoint that has no state of a loader, and reads the stream from its beginning.

    Example::

        data = DataModule(train=stream.batch(32), val=validation.batch(64), num_workers=4)
        trainer.fit(model, datamodule=data, ckpt_path="last")
    """

    def __init__(
        self,
        train: _Data | None = None,
        val: _Data | Sequence[_Data] | None = None,
        test: _Data | Sequence[_Data] | None = None,
        predict: _Data | Sequence[_Data] | None = None,
        *,
        ignore_data_skip: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self._may_restart = ignore_data_skip
        self.train, self.val, self.test, self.predict, self._options = train, val, test, predict, options
        if val is None and type(self) is DataModule:
            self.val_dataloader = None  # type: ignore[assignment]  # Else Lightning asks for a ``validation_step``.
        self._training: _Training | None = None
        self._saved: State | None = None

    def train_dataloader(self) -> "_Training":
        if self._training is None or self._training.trainer is not self.trainer:
            loader = self._loader("train", self.train)
            if self._saved is not None:
                loader.load_state_dict(self._saved)
            has_place = self._saved is not None or self._may_restart
            self._training, self._saved = _Training(loader, self.trainer, has_place), None
        self._follow()
        return self._training

    def val_dataloader(self) -> "list[_Evaluation]":
        return self._evaluating("val", self.val)

    def test_dataloader(self) -> "list[_Evaluation]":
        return self._evaluating("test", self.test)

    def predict_dataloader(self) -> "list[_Evaluation]":
        return self._evaluating("predict", self.predict, uneven="keep")  # Predicting takes no steps together.

    def state_dict(self) -> dict[str, State]:
        """The data module's part of a checkpoint, which is empty before training. The key never changes."""
        state = self._saved if self._training is None else self._training.progress.gather(self._training.place())
        return {} if state is None else {"loader": state}

    def load_state_dict(self, state_dict: Mapping[str, State]) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":
            self._saved, self._training = state_dict.get("loader"), None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_training": None}

    def _follow(self) -> None:
        callbacks = self.trainer.callbacks if self.trainer else None
        if callbacks is not None and not any(isinstance(callback, _Follower) for callback in callbacks):
            callbacks.insert(0, _Follower())

    def _evaluating(self, name: str, data: object, **defaults: object) -> "list[_Evaluation]":
        self._follow()
        if data is None and name == "val":
            return []
        listed = data if isinstance(data, list | tuple) else [data]
        return [_Evaluation(self._loader(name, one, **defaults)) for one in listed]

    def _loader(self, name: str, data: object, **defaults: Any) -> Loader:
        # Under tensor parallelism, the ranks that share out the data are only one dimension of the strategy's mesh.
        mesh = getattr(self.trainer.strategy, "_device_mesh", None) if self.trainer else None
        group = None if mesh is None else mesh["data_parallel"].get_group()
        if isinstance(data, Loader):
            progress_of(data).find_rank(group)
            return data
        if not isinstance(data, Stream) or not is_batched(data):
            raise StreamdsError(
                f"DataModule needs {name}= to be a batched stream, such as stream.batch(32), or a Loader. "
                f"It is {'not batched' if isinstance(data, Stream) else repr(data)}."
            )
        sampler = getattr(self.trainer, "distributed_sampler_kwargs", None)
        if sampler and not {"rank", "world_size", "group"} & set(self._options):
            defaults |= {"rank": sampler["rank"], "world_size": sampler["num_replicas"]}
        if "group" not in self._options:
            defaults["group"] = group
        return Loader(data, **self._options | defaults)


class _Evaluation:
    """A loader whose every pass is the same epoch, so that scores compare."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.fillers: set[int] = set()  # By number, as Lightning may have read ahead of the batch it is at.

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[object]:
        self.loader.set_epoch(progress_of(self.loader).recipe.epoch)
        for number, batch in enumerate(self.loader):
            if self.loader.filler:
                self.fillers.add(number)
            yield batch


class _Training:
    """The training loader, and its place without the batch that Lightning may have read ahead."""

    def __init__(self, loader: Loader, trainer: "Trainer", has_place: bool) -> None:
        self.loader, self.progress, self.trainer, self._has_place = loader, progress_of(loader), trainer, has_place
        self._before_latest: State | None = None
        self._epoch = loader.epoch  # That of the latest pass.

    def place(self) -> State:
        if self._before_latest is not None and getattr(self.trainer.fit_loop._data_fetcher, "batches", None):
            return self._before_latest
        return self.progress.state()

    def begin(self) -> None:
        """Tell Lightning how many steps of the epoch are behind it."""
        loop = self.trainer.fit_loop.epoch_loop
        counted = loop.batch_progress
        if not self.trainer.fit_loop.is_resuming:
            return
        if self.trainer.global_step and not self._has_place:
            raise StreamdsError(
                "The checkpoint has no state of a loader. To read the stream from its beginning, pass "
                "ignore_data_skip=True to DataModule."
            )
        if not counted.is_last_batch:
            if (taken := self.progress.steps_taken()) is not None:
                counted.current.increment_by(taken - counted.current.ready)
        elif loop.restarted_on_train_batch_end or self.trainer.fit_loop.restarted_on_epoch_end:
            # It has moved on to the next epoch, but would take that for finished too.
            counted.reset_on_run()
            counted.current.completed -= loop.restarted_on_train_batch_end  # It is about to add that batch.

    def end_epoch(self) -> None:
        """An epoch that ``limit_train_batches`` cuts short is over too."""
        if self.loader.epoch == self._epoch and not self.progress.plan.endless:
            self.loader.set_epoch(self._epoch + 1)

    def stop(self) -> None:
        """Give back what was read ahead, for a later checkpoint or ``fit``."""
        state = self.place()
        self.loader.load_state_dict(state)
        self.progress.meter.restore(state["totals"])
        self._before_latest = None

    def state_dict(self) -> dict[str, object]:
        """Empty, since Lightning does not always load it: the data module keeps the state."""
        return {}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        if state:  # From a run that gave Lightning a plain ``Loader``.
            self.loader.load_state_dict(state)
            self._has_place = True

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[object]:
        loader, self._epoch = self.loader, self.loader.epoch
        is_read_ahead = self.trainer is not None and self.progress.steps_left() is None
        self._before_latest = None
        before = self.progress.state() if is_read_ahead else None
        for batch in loader:
            self._before_latest = before
            yield batch
            before = self.progress.state() if is_read_ahead else None


class _Follower(pl.Callback):
    """Tells a data module of the moments for which it has no hooks."""

    def on_train_start(self, trainer: "Trainer", module: "LightningModule") -> None:
        if isinstance(training := trainer.train_dataloader, _Training):
            training.begin()

    def on_train_batch_start(self, trainer: "Trainer", *_: object) -> None:
        if trainer.is_last_batch and isinstance(training := trainer.train_dataloader, _Training):
            training.end_epoch()

    def on_train_end(self, trainer: "Trainer", module: "LightningModule") -> None:
        if isinstance(training := trainer.train_dataloader, _Training):
            training.stop()

    def on_exception(self, trainer: "Trainer", module: "LightningModule", exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):  # As in a notebook, where a checkpoint or a ``fit`` may follow.
            self.on_train_end(trainer, module)

    def on_validation_batch_start(
        self, trainer: "Trainer", module: "LightningModule", batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Set the weight of what ``self.log`` is given in this step."""
        sources = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        if not isinstance(sources, list) or not isinstance(source := sources[dataloader_idx], _Evaluation):
            return
        with suppress(pl.utilities.exceptions.MisconfigurationException):  # Then ``self.log`` asks for the size.
            rows = (isinstance(batch, Batch) and len(batch.rows)) or pl.utilities.data.extract_batch_size(batch)
            # Lightning averages the ranks' total weights as whole numbers, which is exact only for such multiples.
            trainer._results.batch_size = 0 if batch_idx in source.fillers else rows * trainer.world_size

    on_test_batch_start = on_validation_batch_start
