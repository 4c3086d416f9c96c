"""``Loader``: runs a stream for one rank, and remembers exactly where it is."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import lcm
from typing import TYPE_CHECKING, Any

from streamds.adapters.callers import filler_warning, follow_lightning
from streamds.arguments import one_of, whole_number
from streamds.errors import StreamdsError, UnknownLength, notice
from streamds.inspection.reprs import describe_loader, never_failing
from streamds.loading import state as states
from streamds.loading.changes import Changes, carry_over
from streamds.loading.epoch import Epoch, Setting, Start
from streamds.loading.ranks import Agreement, Channel, RankInfo
from streamds.loading.stats import Meter
from streamds.order.lanes import ranks_per_lane
from streamds.plan.planner import Plan
from streamds.recipe.counters import Counters
from streamds.stages.batch.batch import Batch, as_torch

if TYPE_CHECKING:
    from streamds.stream import Stream


class Loader:
    """Runs a stream for one rank. Its batches do not depend on ``num_workers``, and it resumes on any hardware.

    Args:
        num_workers: Processes that run the row stages: functions, prompts and tokenizing.
        rank, world_size: By default those of ``group``, of torch.distributed, or of torchrun's variables.
        group: The data-parallel process group, where that is not the whole world.
        lanes: The ranges that an epoch is cut into. By default the world size, or what a loaded state has.
        uneven: At the end of an epoch, ``"pad"`` gives ranks that have run out batches flagged as filler, ``"drop"``
            stops when the first runs out, and ``"keep"`` lets ranks take unequal numbers of steps.
        format: ``"torch"`` or ``"numpy"``, for the arrays of batches.
        pin_memory: Put tensors in page-locked memory, if there is a GPU.
        persistent_workers: Keep the workers between epochs, until ``close``.
        multiprocessing_context: ``"fork"``, ``"spawn"`` or ``"forkserver"``. By default Python's own.
        timeout: Seconds to wait for another rank. By default the process group's, up to 600.

    >>> import streamds as sds
    >>> stream = sds.from_rows([{"id": n} for n in range(6)]).batch(2)
    >>> loader, resumed = sds.Loader(stream, format="numpy"), sds.Loader(stream, format="numpy")
    >>> next(iter(loader))["id"].tolist()
    [0, 1]
    >>> resumed.load_state_dict(loader.state_dict())
    >>> [batch["id"].tolist() for batch in resumed]
    [[2, 3], [4, 5]]
    """

    _epoch: Epoch
    _meter: Meter

    def __init__(
        self,
        stream: "Stream",
        *,
        num_workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        lanes: int | None = None,
        uneven: str = "pad",
        format: str = "torch",
        pin_memory: bool = False,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
        timeout: float | None = None,
    ) -> None:
        if not hasattr(stream, "_node"):
            raise StreamdsError(f"Loader takes a stream, such as sds.open(url).batch(32), not {type(stream).__name__}.")
        if isinstance(multiprocessing_context, str):
            one_of("multiprocessing_context", multiprocessing_context, multiprocessing.get_all_start_methods())
        if pin_memory and format != "torch":
            raise StreamdsError('pin_memory=True needs format="torch".')
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise StreamdsError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._stream, self._group, self._timeout = stream, group, timeout
        self._workers = (whole_number("num_workers", num_workers), multiprocessing_context)
        self._persistent_workers = persistent_workers
        self._uneven = one_of("uneven", uneven, ("pad", "drop", "keep"))
        self._format, self._pin_memory = one_of("format", format, ("torch", "numpy")), pin_memory
        self._asked_rank = (rank, world_size, group)
        self._asked_lanes = None if lanes is None else whole_number("lanes", lanes, 1)
        self._rank_info = RankInfo.find(*self._asked_rank)
        self._counters = Counters()
        self._channel: Channel | None = None
        self._agreements: dict[str, Agreement] = {}
        self._iterator: object | None = None  # Stands for the one that is live.
        self._skipped_out: object | None = None  # And for one whose epoch ``skip`` has ended.
        self._revision = 0  # Moves whenever the position is set, so that a live iterator drops what it has ready.
        self._goes_on = False  # The next ``iter`` does not restart the epoch.
        self._filler = False
        self._adopt(Plan(stream._node, self._asked_lanes or self._rank_info.world_size), Start(stream._epoch))

    @property
    def epoch(self) -> int:
        return self._epoch.start.epoch

    @property
    def filler(self) -> bool:
        """Whether the latest item was filler. This also serves where a ``collate`` makes the batches."""
        return self._filler

    @property
    def stats(self) -> dict[str, Any]:
        """What this rank has delivered, dropped, truncated, fetched and waited for since the loader was built."""
        self._epoch.settle()
        carried = self._epoch.start.carried
        batch = self._epoch.position + (carried.batches if carried else 0)
        return {"epoch": self.epoch} | self._meter.report(batch, self._rank_info.world_size)

    def set_epoch(self, epoch: int) -> None:
        """Go to the beginning of another epoch. For the current one it does nothing."""
        if whole_number("epoch", epoch) != self.epoch:
            self._enter(Start(int(epoch)))

    def skip(self, steps: int) -> None:
        """Pass over the next steps, into the next epoch if need be, which ends a running loop. All ranks must."""
        left = whole_number("steps", steps)
        self._find_rank()
        try:
            while left:
                is_whole = self._epoch.position == 0 and self._epoch.start.carried is None
                skipped, is_over = self._epoch.skip(left)
                left -= skipped
                self._counters.count("skipped", skipped)
                if is_over:
                    self._enter(Start(self.epoch + 1))
                    self._skipped_out, self._iterator = self._iterator or self._skipped_out, None
                if is_whole and not skipped:
                    break
        finally:
            self._revision += 1
            self._goes_on |= left < steps
            self._rest_if_idle()

    def state_dict(self, gather: bool = False) -> dict[str, Any]:
        """Where the training loop is, as plain JSON.

        With ``gather=True``, which every rank must then ask for at the same step, it covers all ranks' lanes.
        """
        self._find_rank()
        try:
            start = Start(self.epoch, self._epoch.position, self._epoch.cursors(), self._epoch.start.carried)
        finally:
            self._rest_if_idle()
        state = self._identity.state(start)
        return self._gathered(state) if gather else state

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], allow_changes: bool = False
    ) -> Changes | None:
        """Go on from one state, or from the list of all ranks' states, saved on any number of ranks and workers.

        ``allow_changes=True`` accepts other weights, sources or stages, keeps each named source's place, and returns
        a report of what changed, if anything did.
        """
        saved = states.combine(state)
        if self._asked_lanes not in (None, saved["lanes"]):
            raise StreamdsError(
                f"The state has {saved['lanes']} lanes, but this loader has lanes={self._asked_lanes}. "
                "Lanes fix the order, so they cannot change: leave lanes= out."
            )
        node = self._stream._node
        differences = states.recipe_differences(saved["recipe"], self._identity.fields["recipe"])
        if differences and not allow_changes:
            raise StreamdsError(
                f"The state is of another recipe: {'; '.join(differences)}. Build the same stream, or pass "
                "allow_changes=True to keep each source's place under the new one."
            )
        plan = Plan(states.at_saved_versions(node, saved["data"], not allow_changes), saved["lanes"])
        identity = states.Identity(plan).fields
        differences += [
            f"{plan.sources[name].reader.url} holds other data"
            for name, (_, _, fingerprint) in identity["data"].items()
            if name in saved["data"] and saved["data"][name][2] != fingerprint
        ]
        start, changes = carry_over(saved, identity, differences) if differences else (states.start_of(saved), None)
        self._rank_info = RankInfo.find(*self._asked_rank)
        self._adopt(plan, start)
        self._goes_on = True
        if changes is not None:
            notice(str(changes))
        return changes

    def to_tf(self, *, labels: str | Sequence[str] | None = None, element_spec: Any = None) -> Any:
        """The loader as a ``tf.data.Dataset``, as ``Stream.to_tf`` describes. Build it with ``format="numpy"``."""
        from streamds.adapters.tensorflow import to_tf

        return to_tf(self, labels=labels, element_spec=element_spec)

    def close(self) -> None:
        """Stop the workers and the reading ahead. The position stays, and the loader can be used again."""
        self._epoch.close()
        self._setting.executor.close()

    def __len__(self) -> int:
        self._find_rank()
        length = Epoch(self._setting, Start(self.epoch)).length()
        if length is None:
            why = "it is endless" if self._plan.endless else "only reading tells, after filter, flat_map or pack"
            raise UnknownLength(f"This loader has no length: {why}. Give the training loop a number of steps instead.")
        return length

    def __getitem__(self, index: Any) -> Any:
        raise StreamdsError(
            "A Loader makes its own batches and is no dataset, so loop over it as it is. For a Hugging Face Trainer, "
            "use streamds.integrations.transformers.Trainer; for a DataLoader, stream.to_torch()."
        )

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        # A generator, so nothing happens until the first item is asked for: frameworks call ``iter`` just to check.
        self._find_rank()
        follow_lightning(self)
        if not self._goes_on and not self._plan.endless and (self._epoch.position or self._epoch.start.carried):
            self._enter(Start(self.epoch))
        convert = self._converter()
        self._iterator = me = object()
        self._revision += 1
        try:
            while self._iterator is me:
                began, epoch, ranks = time.perf_counter(), self._epoch, self._rank_info.world_size
                items, self._filler, is_last = epoch.upcoming()
                self._goes_on = False
                if convert is not None:
                    items = list(map(convert, items))
                if self._filler:
                    items = [self._as_filler(items[0])]
                if is_last:
                    self._finish(len(items))
                self._counters.announce()
                meter, revision = self._meter, self._revision
                meter.wait_seconds += time.perf_counter() - began
                if is_last:
                    yield from items
                    epoch.linger()
                    return
                for item in items:
                    epoch.position += ranks
                    meter.steps += 1
                    yield item
                    if self._revision != revision:
                        break
            if self._skipped_out is not me:
                raise StreamdsError("A newer iterator of this loader has begun. Build a Loader for each loop.")
        except (Exception, KeyboardInterrupt):
            if self._iterator is me:
                self.close()  # A message to or from a worker may have been cut short.
            raise
        finally:
            if self._iterator is me:
                self._iterator = None
                self._rest_if_idle()

    @never_failing
    def __repr__(self) -> str:
        return str(describe_loader(self))

    @never_failing
    def _repr_html_(self) -> str:
        return describe_loader(self)._repr_html_()

    def __getstate__(self) -> None:
        raise StreamdsError("A Loader cannot be pickled or copied. Pickle its stream, and save its state_dict().")

    def _gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        if len(state["cursors"]) == self._plan.lanes:
            return state
        channel = self._open_channel("save state_dict() on every rank and load the list of them")
        gathered = states.combine(channel.exchange(state, "every rank to call state_dict(gather=True)"))
        return self._identity.state(states.start_of(gathered))

    def _steps_left(self) -> int | None:
        self._find_rank()
        return self._epoch.length()

    def _finish(self, steps: int) -> None:
        """The epoch is over as soon as its last item is handed out, whether or not the loop asks for another."""
        self._epoch.position += steps * self._rank_info.world_size
        self._meter.steps += steps
        self._epoch.finish()
        self._enter(Start(self.epoch + 1))
        self._iterator = None
        self._rest_if_idle()

    def _converter(self) -> Callable[[Any], Any] | None:
        if self._plan.batching is None or self._format == "numpy":
            return None
        if self._pin_memory:
            import torch
            from torch.utils.data._utils.pin_memory import pin_memory

            if torch.accelerator.is_available() and not torch.backends.mps.is_available():  # MPS cannot pin.
                return lambda batch: batch.pin_memory() if isinstance(as_torch(batch), Batch) else pin_memory(batch)
            self._counters.notices["pin_memory"] = "pin_memory=True does nothing, since there is no GPU that needs it."
        return as_torch

    def _as_filler(self, item: Any) -> Any:
        self._counters.count("filler", 1, filler_warning())
        if isinstance(item, Batch) or self._plan.batching is None:
            item = item.copy() if isinstance(item, Batch) else Batch(item)
            item.filler = True
        return item

    def _find_rank(self) -> None:
        """A loader built before its process joined a job, as under Lightning, finds its rank when it is first used."""
        if (
            self._rank_info.world_size == 1
            and not self._meter.steps
            and (rank_info := RankInfo.find(*self._asked_rank)) != self._rank_info
        ):
            self._rank_info, start = rank_info, replace(self._epoch.start, position=self._epoch.position)
            is_fresh = self._asked_lanes is None and not self._goes_on
            self._adopt(Plan(self._plan.node, rank_info.world_size) if is_fresh else self._plan, start)

    def _adopt(self, plan: Plan, start: Start) -> None:
        meter = Meter(plan, self._counters)
        setting = Setting(
            plan,
            self._rank_info,
            self._uneven,
            plan.executor(*self._workers),
            self._counters,
            meter.delivered,
            self._agreement,
        )
        epoch = Epoch(setting, start)
        if start.carried:
            _ = epoch.counts  # Refuses a recipe that cannot go on from these places, before anything is changed.
        if hasattr(self, "_epoch"):
            self._epoch.settle()
            self.close()
            meter.take_over(self._meter)
        self._plan, self._meter, self._setting, self._epoch = plan, meter, setting, epoch
        self._identity = states.Identity(plan)
        self._revision += 1
        if (factor := ranks_per_lane(self._rank_info.world_size, plan.lanes)) > 1 and not plan.flow.strides:
            even = lcm(plan.lanes, self._rank_info.world_size)
            notice(
                f"{self._rank_info.world_size} ranks share {plan.lanes} lanes, so each rank prepares {factor} times "
                f"the rows it uses. To avoid that, begin a run with lanes={even} or another multiple of every "
                "world size."
            )

    def _enter(self, start: Start) -> None:
        self._epoch.settle()
        self._epoch.close()
        self._epoch = Epoch(self._setting, start)
        self._revision += 1
        self._goes_on = False

    def _rest_if_idle(self) -> None:
        if self._iterator is None:
            self._epoch.close()
            if not self._persistent_workers:
                self._setting.executor.close()

    def _open_channel(self, way_out: str) -> Channel:
        if self._channel is None:
            name = self._identity.state(Start(0))["check"]
            self._channel = Channel(self._rank_info, self._group, name, way_out, self._timeout)
        return self._channel

    def _agreement(self, start: Start) -> Agreement:
        topic = self._identity.state(Start(start.epoch, carried=start.carried))["check"]
        if topic not in self._agreements:
            way_out = 'since only reading tells where this stream ends, use uneven="keep" or an endless repeat()'
            self._agreements = {topic: Agreement(self._open_channel(way_out), topic)}
        return self._agreements[topic]
