"""A stream as an ``IterableDataset``, for torch's ``DataLoader`` and torchdata's ``StatefulDataLoader``.

Each worker of each rank reads one lane, through a ``RankLoader`` of its own. Workers cannot talk to other ranks, so
equal numbers of steps come from arithmetic on the lanes' lengths alone.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from streamds.adapters.callers import callers
from streamds.adapters.piping import PipedBatch
from streamds.arguments import one_of, whole_number
from streamds.errors import StreamdsError, UnknownLength
from streamds.loading.channel import LostTouch
from streamds.loading.options import Format, Options, Uneven
from streamds.loading.peers import Peers, building_site
from streamds.loading.rank_loader import RankLoader
from streamds.loading.ranks import RankInfo, in_job, process_group
from streamds.loading.state import Identity, State
from streamds.order.lanes import deal
from streamds.plan.planner import Plan
from streamds.recipe.nodes import Recipe, batching_of, followed_by
from streamds.stages.batch.batch import Batch, FillerBatch
from streamds.stages.batch.options import lists_of_rows
from streamds.storage import pickling

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The cells that a dataset shares with its workers. From ``_ENDED`` on, each worker has one for the epoch that it ended.
_EPOCH, _CHOICES, _USED_WORKERS, _ENDED = range(4)
_MOST_WORKERS = 1024


class WorkerState(TypedDict):
    """What ``TorchStream.state_dict`` returns. The keys are in users' checkpoints and never change."""

    epoch: int
    reading: list[int] | None  # The rank, the world size, the worker and the number of workers, once a pass has begun.
    items: int  # Given so far, filler included.
    loader: State | None


class _AccelerateSplit(NamedTuple):
    """How Accelerate splits the dataset among ranks, if it does."""

    ranks: int = 1
    dispatches: bool = False  # Rank 0 reads for all. Otherwise each rank reads everything and keeps a part.
    batches_at_once: int = 1


class _Parent(NamedTuple):
    """What the process that pickled a dataset knew. A spawned worker has neither its process group nor its stack."""

    rank_info: RankInfo = RankInfo(0, 1)
    prefetch: int = 2
    split: _AccelerateSplit = _AccelerateSplit()


class _Reading(NamedTuple):
    """How one pass is split."""

    rank_info: RankInfo
    workers: int
    rows: int | None  # How many rows of an unbatched stream the ``DataLoader`` takes from a worker at a time.
    drop_last: bool


def _data_loaders() -> list[object]:
    """The loaders and their iterators that are asking."""
    return [each["self"] for each in callers("torch.utils.data.dataloader", "stateful_dataloader.stateful_dataloader")]


class TorchStream(IterableDataset):
    """What ``Stream.to_torch`` returns."""

    def __init__(
        self,
        recipe: Recipe,
        rank: int | None,
        world_size: int | None,
        group: "ProcessGroup | None",
        uneven: Uneven | None,
        format: Format,
    ) -> None:
        rank_info = RankInfo.find(rank, world_size, group)
        self._node, self._is_batched = recipe.node, batching_of(recipe.node) is not None
        self._format: Format = one_of("format", format, ("torch", "numpy"))
        self._uneven = one_of("uneven", uneven, (None, "pad", "drop", "keep"))
        self._given_rank = rank_info if (rank, world_size, group) != (None, None, None) else None
        self._parent = _Parent()
        self._shared = torch.tensor([recipe.epoch, 0, 0, *[-1] * _MOST_WORKERS]).share_memory_()
        self._pass: _WorkerPass | None = None
        self._loaded: WorkerState | None = None
        options = Options(group=process_group(group), site=building_site())
        if rank_info.world_size > 1 and (peers := Peers(options, rank_info, Identity(Plan(self._node, 1)))).in_touch:
            with suppress(LostTouch):
                peers.require_same_stream()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, in persistent workers too."""
        # Accelerate calls this on every rank, so it is where all of them can hear of a refusal.
        self._rank_info(self._accelerate_split())
        self._shared[_CHOICES] += 1  # Workers that still read ahead in an earlier pass must not undo this.
        self._shared[_EPOCH], self._shared[_ENDED:] = whole_number("epoch", epoch), -1

    def state_dict(self) -> WorkerState:
        """The place of this process in its pass. With workers, a ``StatefulDataLoader`` asks each of them."""
        if self._shared[_USED_WORKERS] and get_worker_info() is None:
            raise StreamdsError(
                "The place in this dataset is known only to the DataLoader's workers. Use the state_dict() of "
                "torchdata's StatefulDataLoader, or of sds.Loader."
            )
        if self._loaded is not None:
            return {**self._loaded}
        return (self._pass or _WorkerPass(self, None)).state()

    def load_state_dict(self, state: WorkerState) -> None:
        """Have the next pass go on from a state, in the state's epoch."""
        if not isinstance(state, Mapping) or set(state) != {"epoch", "reading", "items", "loader"}:
            raise StreamdsError("This is not a state of to_torch(). Give what its state_dict() returned.")
        self._loaded = state

    def __len__(self) -> int:
        asking = next((each for each in _data_loaders() if isinstance(each, DataLoader) and self._is_in(each)), None)
        reading = self._reading(0, None, False)
        if asking is not None and self._accelerate_split().ranks == 1:
            reading = self._reading(asking.num_workers, asking.batch_size, asking.drop_last)
        loader = self._lane_loader(reading, 0, int(self._shared[_EPOCH]))
        if loader.progress.steps_left() is None:
            raise UnknownLength("This stream has no length: it is endless, or only reading tells. Count steps instead.")
        real, filler = self._shares(reading, loader.progress.current.counts or [])
        return (sum(real) + sum(filler)) * (reading.rows or 1)  # A ``DataLoader`` divides by its batch size.

    def __iter__(self) -> Iterator[object]:
        # Nothing here may fail: an error in a persistent worker's ``iter`` kills it, and its message is lost.
        self._shared[_USED_WORKERS] = get_worker_info() is not None
        loaded, self._loaded = self._loaded, None
        self._pass, info = _WorkerPass(self, loaded), get_worker_info()
        if loaded and (info is None or info.id == 0):  # The resumed pass may have nothing left, and not be asked.
            self._shared[_EPOCH] = loaded["epoch"] + bool(loaded["reading"])
        return self._pass.items()

    def __getstate__(self) -> dict[str, object]:
        parent = _Parent(self._own_rank(), self._prefetch(), self._accelerate_split())
        return vars(self) | {"_node": pickling.dumps(self._node), "_pass": None, "_parent": parent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_node": pickling.loads(state["_node"])}
        self._shared.share_memory_()

    def _is_in(self, wrapper: object) -> bool:
        """Whether a loader reads this dataset, itself or through others that wrap it."""
        inner = getattr(wrapper, "dataset", None)
        if not isinstance(inner, IterableDataset):
            return False
        return inner is self or self._is_in(inner) or any(value is self for value in vars(inner).values())

    def _accelerate_split(self) -> _AccelerateSplit:
        for wrapper in (caller["self"] for caller in callers("accelerate.data_loader")):
            if not self._is_in(wrapper):
                continue
            # Accelerate's classes are told apart by their attributes, so that it need not be imported.
            if hasattr(wrapper, "slice_fn"):
                return _AccelerateSplit(wrapper.state.num_processes, dispatches=True)
            if hasattr(wrapper, "num_processes"):
                ranks = wrapper.num_processes
                return _AccelerateSplit(ranks, batches_at_once=1 if wrapper.split_batches else ranks)
        return self._parent.split

    def _prefetch(self) -> int:
        """How many batches a ``DataLoader`` asks of each worker before the loop has taken any."""
        factors = (getattr(each, "prefetch_factor", None) for each in _data_loaders())
        return next(filter(None, factors), self._parent.prefetch)

    def _own_rank(self) -> RankInfo:
        if self._given_rank is not None:
            return self._given_rank
        inherited = self._parent.rank_info
        return RankInfo.find() if in_job() or inherited.world_size == 1 else inherited

    def _rank_info(self, split: _AccelerateSplit) -> RankInfo:
        way_out = "use streamds.integrations.accelerate.prepare or streamds.integrations.transformers.Trainer"
        # Batches of packs that are kept apart hold values that have no line for each row.
        has_boundaries = self._node.traits.has_packs and "position_ids" in self._node.traits.columns
        if self._is_batched and (split.ranks > 1 or (split.dispatches and has_boundaries)):
            raise StreamdsError(f"Accelerate would cut this stream's batches apart. Leave out batch(), or {way_out}.")
        if split.ranks == 1:
            return self._own_rank()
        if self._given_rank is not None and self._given_rank.world_size > 1:
            raise StreamdsError(
                "Accelerate splits this dataset among ranks, so splitting it in to_torch too would lose rows. "
                f"Leave out rank=, world_size= and group=, or {way_out}."
            )
        return RankInfo(0, 1)

    def _reading(self, workers: int, batch_size: int | None, drop_last: bool) -> _Reading:
        split = self._accelerate_split()
        # The dispatcher loses rows of a short batch unless that comes last, as it does only from a lone worker.
        workers = 1 if split.dispatches and split.ranks > 1 else max(workers, 1)
        if batch_size is None or self._is_batched:
            return _Reading(self._rank_info(split), workers, None, False)
        return _Reading(self._rank_info(split), workers, batch_size * split.batches_at_once, drop_last)

    def _lane_loader(self, reading: _Reading, lane: int, epoch: int) -> RankLoader:
        node = self._node
        if reading.rows is not None:  # Grouped as the ``DataLoader`` will batch them, lanes are cut at whole batches.
            node = followed_by(node, [lists_of_rows(node.traits, reading.rows, reading.drop_last)])
        lanes = reading.rank_info.world_size * reading.workers
        return RankLoader(Recipe(node, epoch), Options(lane, lanes, uneven="keep", format=self._format))

    def _shares(self, reading: _Reading, counts: list[int]) -> tuple[list[int], list[int]]:
        """For each worker of this rank, how many real items and how many fillers it gives. ``counts`` are by lane."""
        rank, ranks = reading.rank_info
        totals = [sum(counts[other::ranks]) for other in range(ranks)]
        steps = {"drop": min(totals), "keep": totals[rank]}.get(self._uneven or "pad", max(totals))
        real = deal(min(steps, totals[rank]), counts[rank::ranks])
        next_in_turn = real.index(min(real))
        return real, [steps - sum(real) if worker == next_in_turn else 0 for worker in range(len(real))]


class _WorkerPass:
    """One worker's way through one epoch."""

    def __init__(self, dataset: TorchStream, loaded: WorkerState | None) -> None:
        self._dataset, self._loaded = dataset, loaded if loaded and loaded["reading"] else None
        self._epoch = loaded["epoch"] if loaded else int(dataset._shared[_EPOCH])
        self._is_resumed = loaded is not None
        self._reading: list[int] | None = None
        self._loader: RankLoader | None = None
        self._given = loaded["items"] if loaded else 0

    def state(self) -> WorkerState:
        if self._loader is None and self._loaded is not None:
            return {**self._loaded}
        loader = self._loader.progress.state() if self._loader else None
        return {"epoch": self._epoch, "reading": self._reading, "items": self._given, "loader": loader}

    def items(self) -> Iterator[object]:
        """A pass that goes past a peek, or to its end, is followed by the next epoch."""
        info, shared = get_worker_info(), self._dataset._shared
        if not self._is_resumed:  # A persistent worker may have been at work on the last pass when this one was made.
            self._epoch = int(shared[_EPOCH])
        choices, peeked = int(shared[_CHOICES]), 1 + (self._dataset._prefetch() if info else 0)

        def move_on() -> None:
            if shared[_CHOICES] == choices:
                shared[_EPOCH] = self._epoch + 1

        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        reading = self._dataset._reading(workers, *self._batching_outside())
        if worker >= reading.workers:
            return
        for count, (item, is_filler) in enumerate(self._steps(reading, worker), 1):
            self._given += 1
            for part in [item] if reading.rows is None else item:
                if is_filler and isinstance(part, dict):
                    part = FillerBatch.of(part)
                yield PipedBatch.of(part) if info and type(part) is Batch and self._is_for_torch else part
            # Worker 0 is asked for this one only once the loop has had a batch of each, so all have read the epoch.
            # That does not hold after a short list of rows, which the ``DataLoader`` tries to fill up at once.
            if worker == 0 and count == peeked and (reading.rows is None or len(item) == reading.rows):
                move_on()
        shared[_ENDED + worker] = self._epoch
        if (shared[_ENDED : _ENDED + reading.workers] == self._epoch).all():
            move_on()

    @property
    def _is_for_torch(self) -> bool:
        return self._dataset._format == "torch" and self._dataset._is_batched

    def _batching_outside(self) -> tuple[int | None, bool]:
        """The batch size and ``drop_last`` of the ``DataLoader`` that is asking."""
        found = callers("torch.utils.data._utils.fetch")
        if not found:
            return None, False
        fetcher = found[0]["self"]
        if not fetcher.auto_collation or not hasattr(fetcher, "dataset_iter") or not self._dataset._is_in(fetcher):
            return None, False
        size = len(found[0]["possibly_batched_index"])
        if self._dataset._is_batched and (size > 1 or fetcher.collate_fn is default_collate):
            raise StreamdsError(
                "This stream is batched already, and would be batched again. Give the DataLoader batch_size=None; "
                "for a Trainer, leave out batch() or use streamds.integrations.transformers.Trainer."
            )
        return size, fetcher.drop_last

    def _steps(self, reading: _Reading, worker: int) -> Iterator[tuple[Any, bool]]:
        dataset, (rank, ranks) = self._dataset, reading.rank_info
        loader = self._open(reading, worker, worker * ranks + rank)
        # A lane that has given its last item is in the next epoch.
        with closing(loader.progress):
            rest: Iterable[object] = loader if loader.progress.epoch == self._epoch else ()
            items = iter(rest)
            if loader.progress.steps_left() is None:
                if ranks > 1 and dataset._uneven != "keep" and not loader.progress.plan.endless:
                    raise StreamdsError(
                        "After filter, flat_map or pack, to_torch cannot give ranks equal numbers of steps, and a rank "
                        "that ends early leaves the others waiting. Use sds.Loader or an endless repeat(), or "
                        'accept it with uneven="keep".'
                    )
                yield from ((item, False) for item in items)
                return
            counts, own = self._donor(reading).progress.current.counts or [], worker
            if loader.progress.current.start.carried:
                # Only the workers of one number went on from the same step, so these keep step among themselves.
                counts, own = (loader.progress.current.counts or [])[worker * ranks : (worker + 1) * ranks], 0
            real, filler = (share[own] for share in dataset._shares(reading, counts))
            if (last := self._divided_step(reading)) is not None:
                # The last step's batch, if this rank has one, is that of the lane whose turn it is.
                is_in_turn = (sum(counts) - 1) // ranks % reading.workers == worker
                whole = real - (is_in_turn and not filler)
                taken = loader.progress.steps_taken() if loader.progress.epoch == self._epoch else real
                yield from ((item, False) for item in islice(items, max(whole - (taken or 0), 0)))
                if is_in_turn and self._given <= whole:
                    yield from ((item, last.filler) for item in last)
                return
            # Rows after a short batch would join it, so among rows the filler comes before the last batch.
            first = real if reading.rows is None else max(real - 1, 0)
            for step in range(self._given, real + filler):
                is_filler = first <= step < first + filler
                for item in islice(self._donor(reading) if is_filler else items, 1):
                    yield item, is_filler

    def _divided_step(self, reading: _Reading) -> RankLoader | None:
        """A loader at the epoch's last step, if that lacks a batch for some rank and its rows are divided among all."""
        (rank, ranks), dataset = reading.rank_info, self._dataset
        assert self._loader is not None
        if ranks == 1 or dataset._uneven not in (None, "pad") or self._loader.progress.current.start.carried:
            return None
        lane = self._loader.progress
        options = Options(rank, ranks, lanes=lane.plan.lanes, format=dataset._format)
        loader = RankLoader(Recipe(lane.recipe.node, self._epoch), options)
        epoch = loader.progress.current
        steps, counts = epoch.full_steps_from(0), epoch.counts or []
        if not (
            epoch.shares_rows and 0 < sum(counts) - steps * ranks < ranks and counts == sorted(counts, reverse=True)
        ):
            return None
        # A ``DataLoader`` would join a worker's part to a short batch that came before it.
        before = range(steps * ranks - epoch.lanes, steps * ranks - epoch.lanes + ranks)
        if reading.rows is not None and any(slot >= 0 and epoch.size_of(slot) < reading.rows for slot in before):
            return None
        loader.progress.skip(steps)
        return loader

    def _donor(self, reading: _Reading) -> RankLoader:
        """A new loader of the first lane that has an item. That item serves as filler."""
        loader = self._dataset._lane_loader(reading, 0, self._epoch)
        lane = next((lane for lane, count in enumerate(loader.progress.current.counts or ()) if count), 0)
        return self._dataset._lane_loader(reading, lane, self._epoch) if lane else loader

    def _open(self, reading: _Reading, worker: int, lane: int) -> RankLoader:
        loader = self._dataset._lane_loader(reading, lane, self._epoch)
        self._reading = [*reading.rank_info, worker, reading.workers]
        if self._loaded is not None:
            saved = list(self._loaded["reading"] or ())
            if saved != self._reading:
                was, now = ("rank {} of {}, worker {} of {}".format(*numbers) for numbers in (saved, self._reading))
                raise StreamdsError(
                    f"The state is of {was}, but this is {now}. A state of to_torch resumes only where it was saved; "
                    "one of sds.Loader resumes anywhere."
                )
            if loader.load(self._loaded["loader"]) and loader.progress.current.start.carried:
                self._given = 0  # The rest of the epoch counts from the change.
        self._loader = loader
        return loader
