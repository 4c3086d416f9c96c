"""Which item a rank gets at each step of one epoch.

The epoch is a row of *slots*. Slot g holds item ``g // lanes`` of lane ``g % lanes``, or is empty if that lane has
ended. A *step* is ``world_size`` consecutive slots, one for each rank, and is known by its first slot. The *position*
is the first slot that the training loop has not passed. With two ranks, and lanes a and b of 3 items and 1:

    slot    0   1  |  2   3  |  4   5
    item    a0  b0 |  a1  -  |  a2  -

``uneven="pad"`` gives rank 1 filler for slots 3 and 5, ``"keep"`` ends its epoch after slot 1, and ``"drop"`` ends
the epoch of both ranks there.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from streamds.columns.bad_rows import BadRow
from streamds.columns.span import Span
from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError, notice
from streamds.execution.items import Faulty
from streamds.execution.run import Run
from streamds.loading.agreement import Agreement
from streamds.loading.lane_reader import LaneReader
from streamds.loading.memory import note_memory
from streamds.loading.options import Uneven
from streamds.loading.ranks import RankInfo
from streamds.loading.state import Bookmark, Start
from streamds.loading.takes import takes_of
from streamds.order.lanes import batches_before, lanes_of, ranks_per_lane, slot_of
from streamds.plan.lane import Lane
from streamds.recipe.counters import Counters

_FILLER_BYTES = 8 << 20  # Of each lane's first items, kept so that filler need not fetch their window again.
MOST_EMPTY_ITEMS = 1000  # So many items in a row with nothing but bad rows mean that there is nothing else.


class Setting(NamedTuple):
    """What stays the same from one epoch to the next."""

    run: Run
    rank_info: RankInfo
    uneven: Uneven
    on_delivered: Callable[[Span], None]
    on_bad_rows: Callable[[Sequence[BadRow]], None]  # Raises unless they may be left out.
    agreement: Callable[[Start], Agreement]


class Upcoming(NamedTuple):
    """This rank's items for one or more consecutive steps, or none if it passes over a step."""

    items: Sequence[object]
    is_filler: bool = False
    is_last: bool = False


class _FillerSource(NamedTuple):
    """A second reader of a lane, whose work is not counted, and the item that it gave last."""

    lane: int
    number: int
    reader: LaneReader


class Epoch:
    """One rank's lanes in one epoch. It is told the position, which ``Progress`` owns and only moves forward."""

    def __init__(self, setting: Setting, start: Start) -> None:
        self.start, self._setting, self._run, self._plan = start, setting, setting.run, setting.run.plan
        self._flow, self._lanes = self._plan.flow, self._plan.lanes
        self._rank, self._world_size = setting.rank_info
        # Alone, a rank has no one to keep step with.
        self._uneven = "keep" if self._world_size == 1 and setting.uneven == "pad" else setting.uneven
        self._own_lanes = lanes_of(self._rank, self._world_size, self._lanes)
        note_memory(self._plan, len(self._own_lanes), self._run.counters)
        self._stride = ranks_per_lane(self._world_size, self._lanes)  # This rank gets every so many items of a lane.
        self._readers: dict[int, LaneReader] = {}  # Each is made when its lane is first needed.
        self._floor = start.position  # Slots before this will not be asked for again.
        self._filler_source: _FillerSource | None = None
        self._agreement: Agreement | None = None
        self._takes = takes_of(self._plan) if start.carried else {}
        self._ahead = start.ahead_of(start.position)
        # Lanes of which the ranks of an earlier run have delivered everything. The state has no cursor for them.
        self.spent_lanes = {
            lane
            for places in self._ahead
            for lane in range(self._lanes)
            if all(places[rank][0] > start.epoch for rank in lanes_of(lane, self._lanes, len(places)))
        }

    @cached_property
    def counts(self) -> list[int] | None:
        """The number of items in each lane, or None if only reading tells."""
        if self._flow.count(self._lane(0)) is None:
            return None
        return [self._flow.count(self._lane(lane)) or 0 for lane in range(self._lanes)]

    def steps_from(self, position: int) -> int | None:
        """How many steps this rank has left, if that is known and finite."""
        if self.counts is None or self._plan.endless:
            return None
        if self._uneven == "keep":
            return sum(self._own_items(lane, position, self.counts[lane]) for lane in self._own_lanes)
        steps = self.full_steps_from(position)
        step = self._next_step(position + steps * self._world_size)
        while step is not None:
            steps, step = steps + 1, self._next_step(step + self._world_size)
        return steps

    def full_steps_from(self, position: int) -> int:
        """How many steps are known, without reading, to have an item for every rank."""
        return max(self._first_empty_slot - position, 0) // self._world_size if self.counts else 0

    def step_at(self, position: int) -> int | None:
        """The step that this rank takes next, or None if its epoch is over."""
        self._floor = position
        return self._next_step(position)

    def items_at(self, step: int) -> Upcoming:
        """The items from a step on. The epoch's last always comes alone, so that the caller can end the epoch."""
        self._floor = step
        slot = slot_of(self._rank, self._world_size, step)
        number, lane = divmod(slot, self._lanes)
        if lane in self._readers:  # Each lane is released at its own turn, so that a step costs the same with many.
            self._readers[lane].release(batches_before(step, lane, self._lanes))
        is_filler = not self._is_filled(slot) or self._was_delivered(slot)
        if is_filler and self._uneven == "keep":
            return Upcoming([])
        if is_filler:
            items: Sequence[object] = [self._filler(step, lane, number)]
        else:
            items = self._reader(lane).items(number)
            if isinstance(faulty := items[0], Faulty):
                self._setting.on_bad_rows(faulty.bad_rows)
                items = faulty.rest
                if is_filler := not items and self._fills_gaps:
                    items = [self._sound_item(lane, 0)]
            elif (following := self._steps_known_to_follow(step, lane, number)) > 0:
                return Upcoming(items[:following])
        return Upcoming(items[:1], is_filler, self._next_step(step + self._world_size) is None)

    def cursors(self, position: int) -> dict[int, Bookmark]:
        """Where each lane stands. A flow that can seek tells that for all lanes, any other for this rank's alone."""
        used = [batches_before(position, lane, self._lanes) for lane in range(self._lanes)]
        if self._flow.seekable:
            used = list(map(min, used, self.counts or ()))
            return {lane: (items, self._flow.seek(self._lane(lane), items)) for lane, items in enumerate(used)}
        self.release(position)
        return {
            lane: self._reader(lane).bookmark(used[lane]) for lane in self._own_lanes if lane not in self.spent_lanes
        }

    def has_passed_steps(self, position: int, cursors: Mapping[int, Bookmark]) -> bool:
        """Whether this rank may have passed over steps that others took, so that it stands further on than they do."""
        used = {lane: cursors[lane][0] for lane in self._own_lanes if lane in cursors}
        return bool(self._ahead) or any(used[lane] < batches_before(position, lane, self._lanes) for lane in used)

    def release(self, position: int) -> None:
        """Free what lies before the position."""
        self._floor = position
        for lane, reader in self._readers.items():
            reader.release(batches_before(position, lane, self._lanes))

    def report_delivered(self, position: int) -> None:
        """Bring the statistics up to the position."""
        for lane, reader in self._readers.items():
            reader.report_delivered(batches_before(position, lane, self._lanes))

    def forget_undelivered(self) -> None:
        for reader in self._readers.values():
            reader.forget_undelivered()

    def finish(self, position: int) -> None:
        """Count what this rank leaves undelivered, and tell the others that it is through."""
        self._floor = position
        left = 0
        for lane in set(self._own_lanes) - self.spent_lanes:
            # Rows that a stage drops at a lane's end are counted only when the lane is read to there.
            is_unknown_or_empty = not (self.counts and self.counts[lane])
            if is_unknown_or_empty or (lane in self._readers and self._readers[lane].is_open):
                self._reader(lane).drain()
            left += self._own_items(lane, position, self._known_items(lane))
        self._run.counters.count("dropped_rows" if self._plan.batching is None else "dropped_batches", left)
        if self._agreement is not None:
            self._agreement.finish()

    def linger(self) -> None:
        """After the last item, stay for the ranks that may still need to hear from this one."""
        if self._agreement is not None:
            self._agreement.linger()

    def close(self) -> None:
        self._filler_source = None
        for reader in self._readers.values():
            reader.close()

    def _next_step(self, position: int) -> int | None:
        # Once a whole round of the lanes that matter is empty, so is everything after it.
        one_round = len(self._own_lanes) * self._world_size if self._uneven == "keep" else self._lanes
        for step in range(position, position + one_round, self._world_size):
            slots = range(step, step + self._world_size)
            # A rank looks at its own slot first, since the others may be waiting to hear of it.
            has_own = self._is_filled(slot_of(self._rank, self._world_size, step))
            if self._uneven == "drop":
                if self.counts:
                    return step if slots.stop <= self._first_empty_slot else None
                return step if has_own and all(map(self._is_filled, slots)) else None
            if has_own or (self._uneven == "pad" and any(map(self._is_filled, slots))):
                return step
        return None

    def _steps_known_to_follow(self, step: int, lane: int, number: int) -> int:
        """How many later steps surely take the later items of this lane. That needs one lane for each rank."""
        if self._lanes != self._world_size or self._ahead:
            return 0
        if self._uneven == "drop" and self._world_size > 1:
            return self.full_steps_from(step) - 1
        return self._known_items(lane) - number - 1

    def _known_items(self, lane: int) -> int:
        """All of a lane's items if they can be counted, and otherwise those read so far."""
        if self.counts:
            return self.counts[lane]
        return self._readers[lane].items_read if lane in self._readers else 0

    def _was_delivered(self, slot: int) -> bool:
        """Whether a rank of an earlier run had delivered this slot, being ahead of the others when they saved."""
        return any([self.start.epoch, slot] < places[slot % len(places)] for places in self._ahead)

    def _is_filled(self, slot: int) -> bool:
        """Whether a slot has an item. Without counts, a rank reads its own lanes and hears of the others."""
        number, lane = divmod(slot, self._lanes)
        if lane in self.spent_lanes:
            return False
        if self.counts is not None:
            return number < self.counts[lane]
        if lane not in self._own_lanes:
            return self._agree().has(lane, number, slot % self._world_size)
        others_ask = self._uneven != "keep" and len(self._own_lanes) < self._lanes
        agreement = self._agree() if others_ask else None
        reader = self._reader(lane)
        is_filled = reader.has(number)
        if agreement is not None:
            agreement.tell(lane, reader.items_read, reader.ended)
        return is_filled

    @property
    def _fills_gaps(self) -> bool:
        """Whether a step with nothing left for this rank gets filler: for the other ranks' sake, or for ``len``."""
        if self._world_size > 1 or self._setting.uneven == "keep":
            return self._uneven != "keep"
        return self._plan.batching is not None and self.counts is not None and not self._plan.endless

    def _filler(self, step: int, lane: int, number: int) -> object:
        """A lane that has ended begins again. One that never had an item borrows the first item of this step."""
        if count := self._known_items(lane):
            return self._sound_item(lane, number % count)
        number, lane = divmod(next(filter(self._is_filled, range(step, step + self._world_size))), self._lanes)
        return self._sound_item(lane, number)

    def _sound_item(self, lane: int, number: int) -> object:
        """This item without its bad rows. If nothing is left of it, the next that has a row, in any lane."""
        for other, first in [(lane, number), *(((lane + later) % self._lanes, 0) for later in range(self._lanes))]:
            for at in range(first, first + MOST_EMPTY_ITEMS):
                if not (items := self._uncounted_item(other, at)):
                    break
                if sound := items[0].rest if isinstance(items[0], Faulty) else items:
                    return sound[0]
        raise nothing_but_bad_rows()

    def _uncounted_item(self, lane: int, number: int) -> Sequence[object]:
        """An item that is made a second time, or nothing past the lane's end."""
        if lane in self._readers and (kept := self._readers[lane].early_item(number)):
            return kept
        source = self._filler_source
        if source is not None and source.lane == lane and source.number <= number:
            reader = source.reader
        else:
            uncounted = replace(self._lane(lane), counters=Counters())
            reader = LaneReader(self._run, uncounted, 1, None, lambda span: None)
        self._filler_source = _FillerSource(lane, number, reader)
        reader.release(number)
        exists = number < self.counts[lane] if self.counts else reader.has(number)
        return reader.items(number) if exists else []

    @cached_property
    def _first_empty_slot(self) -> int:
        return min(count * self._lanes + lane for lane, count in enumerate(self.counts or ()))

    def _agree(self) -> Agreement:
        if self._agreement is None:
            self._agreement = self._setting.agreement(self.start)
        return self._agreement

    def _own_items(self, lane: int, position: int, count: int) -> int:
        """Of a lane of ``count`` items, how many from the position on go to this rank."""
        first = batches_before(position, lane, self._lanes)
        while (first * self._lanes + lane) % self._world_size != self._rank:
            first += 1
        return len(range(first, count, self._stride))

    def _lane(self, lane: int) -> Lane:
        if (carried := self.start.carried) is None:
            return self._run.lane(lane, self.start.epoch)
        takes: dict[object, int] = {
            flow: carried.takes[name][1][lane] for flow, name in self._takes.items() if name in carried.takes
        }
        return replace(self._run.lane(lane, self.start.epoch, carried.places[lane], carried.batches), takes=takes)

    def _reader(self, lane: int) -> LaneReader:
        if lane in self._readers:
            return self._readers[lane]
        executor = self._run.executor
        saved = None if self._flow.seekable else self.start.cursors.get(lane)
        reader = LaneReader(self._run, self._lane(lane), self._stride, saved, self._setting.on_delivered)
        reader.release(batches_before(self._floor, lane, self._lanes))
        if self._uneven == "pad" and not self._plan.endless:
            reader.early_bytes = _FILLER_BYTES
        # Users' functions stay in the loop's own thread, and only one thread at a time talks to the workers.
        reader.may_work_ahead = len(self._own_lanes) == 1 if executor.workers else not executor.runs_user_code
        missed = batches_before(self.start.position, lane, self._lanes)
        if missed and saved is None and not self._flow.seekable:
            reader.on_read = _replay_bar(lane, missed)
        self._readers[lane] = reader
        return reader


def nothing_but_bad_rows() -> StreamdsError:
    return StreamdsError("The stream gives nothing but bad rows. The log has the error of each.")


def _replay_bar(lane: int, total: int) -> Callable[[int, bool], None]:
    from tqdm.auto import tqdm

    notice(
        f"The state has no place for lane {lane}, so its {total} steps are being made again to find it. "
        "Save with state_dict(gather=True), or load the list of all ranks' states, to resume at once."
    )
    bar = tqdm(total=total, desc=f"Replaying lane {lane}", unit="batch", leave=False)

    def show(items_read: int, ended: bool) -> None:
        bar.update(min(items_read, total) - bar.n)
        if ended or items_read >= total:
            bar.close()

    return show
