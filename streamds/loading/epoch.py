"""One rank's way through one epoch, a step at a time.

A step is ``world_size`` consecutive slots, one for each rank. Slot g holds item ``g // lanes`` of lane ``g % lanes``,
or is empty if that lane has ended.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from streamds.columns.span import Span
from streamds.errors import notice
from streamds.execution.executor import Executor
from streamds.loading.lane_reader import LaneReader
from streamds.loading.ranks import Agreement, RankInfo
from streamds.order.lanes import batches_before, lanes_of, ranks_per_lane, slot_of
from streamds.order.layouts import Places
from streamds.plan.flows.base import Cursor, Lane
from streamds.plan.planner import Plan
from streamds.recipe.counters import Counters

_FILLER_BYTES = 8 << 20  # Of each lane's first items, kept so that filler need not fetch their window again.


@dataclass(frozen=True)
class Carried:
    """Where the recipe was changed in the middle of an epoch. The rest of that epoch counts from slot 0 again."""

    places: Sequence[Places]  # By lane.
    batches: int


@dataclass(frozen=True)
class Start:
    epoch: int
    position: int = 0
    cursors: dict[int, tuple[int, Cursor]] = field(default_factory=dict)  # By lane: items used, and the cursor there.
    carried: Carried | None = None


class Setting(NamedTuple):
    """What stays the same from one epoch to the next."""

    plan: Plan
    rank_info: RankInfo
    uneven: str
    executor: Executor
    counters: Counters
    delivered: Callable[[Span], None]
    agreement: Callable[[Start], Agreement]


class Upcoming(NamedTuple):
    items: Sequence[Any]  # One for each of the next steps.
    is_filler: bool = False
    is_last: bool = False


class Epoch:
    def __init__(self, setting: Setting, start: Start) -> None:
        self.start, self.position = start, start.position  # ``position`` is the first slot of the next step.
        self._setting, self._flow, self._lanes = setting, setting.plan.flow, setting.plan.lanes
        self._rank, self._ranks = setting.rank_info
        # Alone, a rank has no one to keep step with.
        self._uneven = "keep" if self._ranks == 1 and setting.uneven == "pad" else setting.uneven
        self._mine = lanes_of(self._rank, self._ranks, self._lanes)
        self._readers: dict[int, LaneReader] = {}
        self._spare: tuple[int, int, LaneReader] | None = None  # For filler: lane, last item used, reader.

    @cached_property
    def counts(self) -> list[int] | None:
        first = self._flow.count(self._lane(0))
        return None if first is None else [self._flow.count(self._lane(lane)) or 0 for lane in range(self._lanes)]

    def length(self) -> int | None:
        """The steps that this rank takes from ``position`` to the end of the epoch."""
        if self.counts is None or self._setting.plan.endless:
            return None
        steps = max(self._first_empty - self.position, 0) // self._ranks
        if self._uneven == "drop":
            return steps
        if self._uneven == "keep":
            used = {lane: batches_before(self.position, lane, self._lanes) for lane in self._mine}
            return sum(self._own_slots(lane, used[lane], self.counts[lane]) for lane in self._mine)
        start = self._next_step(self.position + steps * self._ranks)
        while start is not None:
            steps, start = steps + 1, self._next_step(start + self._ranks)
        return steps

    def upcoming(self) -> Upcoming:
        """Items for one or more steps from ``position``, which the caller moves on as it delivers them."""
        if (start := self._next_step(self.position)) is None:
            return Upcoming([], is_last=True)
        self.position = start
        slot = slot_of(self._rank, self._ranks, start)
        number, lane = divmod(slot, self._lanes)
        if lane in self._readers:  # Each lane at its own turn, so that a step costs the same with many.
            self._readers[lane].release(batches_before(start, lane, self._lanes))
        if not self._is_filled(slot):
            return Upcoming([self._filler(lane, number)], True, self._next_step(start + self._ranks) is None)
        items = self._reader(lane).items(number)
        if (sure := self._steps_surely_after(lane, number)) > 0:
            return Upcoming(items[:sure])
        return Upcoming(items[:1], False, self._next_step(start + self._ranks) is None)

    def skip(self, steps: int) -> tuple[int, bool]:
        """Pass over steps. Returns how many there were, and whether the epoch is over."""
        self.settle()
        for reader in self._readers.values():
            reader.forget()
        skipped = 0
        if self.counts is not None:
            skipped = max(0, min(steps, (self._first_empty - self.position) // self._ranks))
            self.position += skipped * self._ranks
        while (start := self._next_step(self.position)) is not None and skipped < steps:
            self.position, skipped = start + self._ranks, skipped + 1
            self._release()
        return skipped, start is None

    def cursors(self) -> dict[int, tuple[int, Cursor]]:
        """Each lane's place at ``position``: all lanes' if that is arithmetic, else this rank's."""
        used = [batches_before(self.position, lane, self._lanes) for lane in range(self._lanes)]
        if self._flow.seekable:
            used = list(map(min, used, self.counts or ()))
            return {lane: (items, self._flow.seek(self._lane(lane), items)) for lane, items in enumerate(used)}
        self._release()
        return {lane: self._reader(lane).cursor(used[lane]) for lane in self._mine}

    def settle(self) -> None:
        for lane, reader in self._readers.items():
            reader.settle(batches_before(self.position, lane, self._lanes))

    def finish(self) -> None:
        """Count what this rank leaves undelivered, and tell the others that it is through."""
        self.settle()
        left = 0
        for lane in self._mine:
            if not (self.counts and self.counts[lane]) or (lane in self._readers and self._readers[lane].is_open):
                self._reader(lane).drain()
            count = self._readers[lane].read if self.counts is None else self.counts[lane]
            left += self._own_slots(lane, batches_before(self.position, lane, self._lanes), count)
        what = "rows" if self._setting.plan.batching is None else "batches"
        self._setting.counters.count(f"dropped_{what}", left)
        if "_agreement" in self.__dict__:
            self._agreement.finish()

    def linger(self) -> None:
        if "_agreement" in self.__dict__:
            self._agreement.linger()

    def close(self) -> None:
        self._spare = None
        for reader in self._readers.values():
            reader.close()

    def _next_step(self, start: int) -> int | None:
        """The first slot of the next step, from ``start`` on, in which this rank delivers."""
        # Once a whole round of lanes is empty, so is everything after it.
        span = len(self._mine) * self._ranks if self._uneven == "keep" else self._lanes
        for first in range(start, start + span, self._ranks):
            # Its own slot first: the others may be waiting to hear of it.
            own, slots = self._is_filled(slot_of(self._rank, self._ranks, first)), range(first, first + self._ranks)
            if self._uneven == "drop":
                is_full = slots.stop <= self._first_empty if self.counts else own and all(map(self._is_filled, slots))
                return first if is_full else None
            if own or (self._uneven == "pad" and any(map(self._is_filled, slots))):
                return first
        return None

    def _steps_surely_after(self, lane: int, number: int) -> int:
        """For a rank with a lane to itself: how many steps are known to follow the one that holds this item."""
        if self._lanes != self._ranks:
            return 0
        if self._uneven != "drop" or self._ranks == 1:
            return (self.counts[lane] if self.counts else self._readers[lane].read) - number - 1
        return (self._first_empty - self.position) // self._ranks - 1 if self.counts else 0

    def _is_filled(self, slot: int) -> bool:
        number, lane = divmod(slot, self._lanes)
        if self.counts is not None:
            return number < self.counts[lane]
        if lane not in self._mine:
            return self._agreement.has(lane, number, slot % self._ranks)
        agreement = self._agreement if self._uneven != "keep" and len(self._mine) < self._lanes else None
        reader = self._reader(lane)
        filled = reader.has(number)
        if agreement is not None:
            agreement.tell(lane, reader.read, reader.ended)
        return filled

    def _filler(self, lane: int, number: int) -> Any:
        """A lane that has ended begins again. One that never had an item borrows from a lane of this step."""
        count = self.counts[lane] if self.counts else self._readers[lane].read
        if count:
            wanted = number % count
            if lane in self._readers and (kept := self._readers[lane].again(wanted)):
                return kept[0]
        else:
            slot = next(filter(self._is_filled, range(self.position, self.position + self._ranks)))
            wanted, lane = divmod(slot, self._lanes)
        if self._spare is None or self._spare[0] != lane or self._spare[1] > wanted:
            uncounted = replace(self._lane(lane), counters=Counters())
            reader = LaneReader(self._setting.plan, uncounted, 1, None, lambda span: None)
        else:
            reader = self._spare[2]
        self._spare = lane, wanted, reader
        reader.release(wanted)
        return reader.items(wanted)[0]

    @cached_property
    def _first_empty(self) -> int:
        return min(count * self._lanes + lane for lane, count in enumerate(self.counts or ()))

    @cached_property
    def _agreement(self) -> Agreement:
        return self._setting.agreement(self.start)

    def _own_slots(self, lane: int, start: int, stop: int) -> int:
        """How many of a lane's items [start, stop) go to this rank."""
        stride = ranks_per_lane(self._ranks, self._lanes)
        first = next(n for n in range(start, start + stride) if (n * self._lanes + lane) % self._ranks == self._rank)
        return len(range(first, stop, stride))

    def _lane(self, lane: int) -> Lane:
        carried, setting = self.start.carried, self._setting
        places, earlier = (carried.places[lane], carried.batches) if carried else ({}, 0)
        return Lane(self._lanes, lane, self.start.epoch, setting.executor, setting.counters, (), places, earlier)

    def _release(self) -> None:
        for lane, reader in self._readers.items():
            reader.release(batches_before(self.position, lane, self._lanes))

    def _reader(self, lane: int) -> LaneReader:
        if lane not in self._readers:
            setting, stride = self._setting, ranks_per_lane(self._ranks, self._lanes)
            start = None if self._flow.seekable else self.start.cursors.get(lane)
            reader = self._readers[lane] = LaneReader(setting.plan, self._lane(lane), stride, start, setting.delivered)
            reader.release(batches_before(self.position, lane, self._lanes))
            if self._uneven == "pad" and not setting.plan.endless:
                reader.head_bytes = _FILLER_BYTES
            # Users' functions stay in the loop's own thread, and only one thread at a time talks to the workers.
            executor = setting.executor
            reader.may_work_ahead = len(self._mine) == 1 if executor.workers else not executor.runs_user_code
            missed = batches_before(self.start.position, lane, self._lanes)
            if missed and start is None and not self._flow.seekable:
                reader.progress = _replay_bar(lane, missed)
        return self._readers[lane]


def _replay_bar(lane: int, total: int) -> Callable[[int], None]:
    from tqdm.auto import tqdm

    notice(
        f"The state has no place for lane {lane}, so its {total} steps are being made again to find it. "
        "Save with state_dict(gather=True), or load the list of all ranks' states, to resume at once."
    )
    bar = tqdm(total=total, desc=f"Replaying lane {lane}", unit="batch", leave=False)

    def show(read: int) -> None:
        bar.update(min(read, total) - bar.n)
        if not 0 <= read < total:
            bar.close()

    return show
