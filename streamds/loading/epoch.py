"""Which item a rank gets at each step of one epoch.

The epoch is a row of *slots*. Slot g holds item ``g // lanes`` of lane ``g % lanes``, or is empty if that lane has
ended. A *step* is ``world_size`` consecutive slots, one for each rank, and is known by its first slot. The *position*
is the first slot that the training loop has not passed. ``uneven.py`` has an example, and decides which steps are
taken once some slots are empty.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamds.columns.bad_rows import FailedRow
from streamds.columns.span import Span
from streamds.concurrency.forking import cached_property
from streamds.execution.items import Faulty, Items, first_items
from streamds.execution.run import Execution
from streamds.loading.lane_reader import LaneReader, Tally, replay_bar
from streamds.loading.options import Uneven
from streamds.loading.peers import Agreement
from streamds.loading.ranks import RankInfo, unreachable
from streamds.loading.skipping import nothing_but_bad_rows
from streamds.loading.state import Bookmark, Start
from streamds.loading.takes import takes_of
from streamds.loading.uneven import policy_for, share_of_step
from streamds.order.lanes import batches_before, lanes_of, ranks_per_lane
from streamds.plan.flows.batches import Batches
from streamds.plan.lane import Lane
from streamds.recipe.counters import Counters
from streamds.sources import SequentialReader

_FILLER_BYTES = 8 << 20  # Of each lane's first items, kept so that filler need not fetch their window again.
_MOST_SHARED_BYTES = 4 * 10**9  # Of data that each rank reads whole, if it cannot ask the others where their lanes end.
_LEAST_ROOM = 1 / 4  # Smaller spans would cost speed, and save little beside a shuffle buffer.
MOST_EMPTY_ITEMS = 1000  # So many items in a row with nothing but bad rows mean that there is nothing else.


class Setting(NamedTuple):
    """What stays the same from one epoch to the next."""

    run: Execution
    rank_info: RankInfo
    uneven: Uneven
    tally: Tally
    on_bad_rows: Callable[[Sequence[FailedRow]], None]  # Raises unless they may be left out.
    agreement: Callable[[Start], Agreement | None]  # None if the other ranks cannot be reached.


class Upcoming(NamedTuple):
    """This rank's items for one or more consecutive steps, or none if it passes over a step."""

    items: Sequence[object]
    is_filler: bool = False
    is_last: bool = False


class Epoch:
    """One rank's lanes in one epoch. It is told the position, which ``Progress`` owns and only moves forward."""

    def __init__(self, setting: Setting, start: Start) -> None:
        self.start, self._setting, self._run, self._plan = start, setting, setting.run, setting.run.plan
        self._flow, self.lanes = self._plan.flow, self._plan.lanes
        self._rank, self.world_size = setting.rank_info
        self._policy = policy_for(setting.uneven, self.world_size)
        self.own_lanes = lanes_of(self._rank, self.world_size, self.lanes)
        self._stride = ranks_per_lane(self.world_size, self.lanes)  # This rank gets every so many items of a lane.
        self._readers: dict[int, LaneReader] = {}  # Each is made when its lane is first needed.
        self._floor = start.position  # Slots before this will not be asked for again.
        self._filler_source: tuple[int, int, LaneReader] | None = None  # A lane, the item it gave last, its reader.
        self._agreement: Agreement | None = None
        self._lengths: dict[int, int] = {}  # Of other ranks' lanes that were read through here.
        self._shared: tuple[int, Span] | None = None  # A divided step, and this rank's rows that are not yet reported.
        self._takes = takes_of(self._plan) if start.carried else {}
        self._ahead = start.ahead_of(start.position)
        # Lanes of which the ranks of an earlier run have delivered everything. The state has no cursor for them.
        self.spent_lanes = {
            lane
            for places in self._ahead
            for lane in range(self.lanes)
            if all(places[rank][0] > start.epoch for rank in lanes_of(lane, self.lanes, len(places)))
        }

    @cached_property
    def counts(self) -> list[int] | None:
        """The number of items in each lane, or None if only reading tells."""
        if self._flow.count(self._lane(0)) is None:
            return None
        return [self._flow.count(self._lane(lane)) or 0 for lane in range(self.lanes)]

    @cached_property
    def shares_rows(self) -> bool:
        """Whether the rows of a step that lacks a batch for some rank are divided among all, in place of filler."""
        batching = self._plan.batching
        may_be_short = batching is not None and not batching.drop_last
        return self._policy.repeats_lanes and may_be_short and self._flow.seekable and not self._ahead

    def steps_from(self, position: int) -> int | None:
        """How many steps this rank has left, if that is known and finite."""
        if self.counts is None or self._plan.endless:
            return None
        return self._policy.steps_from(self, position)

    def full_steps_from(self, position: int) -> int:
        """How many steps are known, without reading, to have an item for every rank."""
        return max(self._first_empty_slot - position, 0) // self.world_size if self.counts else 0

    def step_at(self, position: int) -> int | None:
        """The step that this rank takes next, or None if its epoch is over."""
        self._floor = position
        return self._policy.next_step(self, position)

    def items_at(self, step: int) -> Upcoming:
        """The items from a step on. The epoch's last always comes alone, so that the caller can end the epoch."""
        self._floor = step
        slot = self.own_slot(step)
        number, lane = divmod(slot, self.lanes)
        if lane in self._readers:  # Each lane is released at its own turn, so that a step costs the same with many.
            self._readers[lane].release(batches_before(step, lane, self.lanes))
        is_filler = not self.wait_for_item(slot) or self._was_delivered(slot)
        if is_filler and not self._policy.keeps_step:
            return Upcoming([])
        may_share = self.shares_rows and not self.full_steps_from(step)
        if may_share and not all(map(self.wait_for_item, self.slots_of(step))):
            items, is_filler = self._share(step)
        elif is_filler:
            items = [self._filler(step, lane, number)]
        else:
            items = self._reader(lane).items(number)
            if isinstance(faulty := items[0], Faulty):
                self._setting.on_bad_rows(faulty.bad_rows)
                items = faulty.rest
                if is_filler := not items and self._fills_gaps:
                    items = [self._sound_item(lane, 0)]
            elif (following := self._steps_known_to_follow(step, lane, number)) > 0:
                return Upcoming(items[:following])
        return Upcoming(items[:1], is_filler, self._policy.next_step(self, step + self.world_size) is None)

    def cursors(self, position: int) -> dict[int, Bookmark]:
        """Where each lane stands. A flow that can seek tells that for all lanes, any other for this rank's alone."""
        used = [batches_before(position, lane, self.lanes) for lane in range(self.lanes)]
        if self._flow.seekable:
            used = list(map(min, used, self.counts or ()))
            return {lane: (items, self._flow.seek(self._lane(lane), items)) for lane, items in enumerate(used)}
        self.release(position)
        return {
            lane: self._reader(lane).bookmark(used[lane]) for lane in self.own_lanes if lane not in self.spent_lanes
        }

    def has_passed_steps(self, position: int, cursors: Mapping[int, Bookmark]) -> bool:
        """Whether this rank may have passed over steps that others took, so that it stands further on than they do."""
        used = {lane: cursors[lane][0] for lane in self.own_lanes if lane in cursors}
        return bool(self._ahead) or any(used[lane] < batches_before(position, lane, self.lanes) for lane in used)

    def release(self, position: int) -> None:
        """Free what lies before the position."""
        self._floor = position
        for lane, reader in self._readers.items():
            reader.release(batches_before(position, lane, self.lanes))

    def report_delivered(self, position: int) -> None:
        """Bring the statistics up to the position."""
        for lane, reader in self._readers.items():
            reader.report_delivered(batches_before(position, lane, self.lanes))
        if self._shared is not None and self._shared[0] < position:
            (_, rows), self._shared = self._shared, None
            self._setting.tally(rows)()

    def forget_undelivered(self) -> None:
        self._shared = None
        for reader in self._readers.values():
            reader.forget_undelivered()

    def finish(self, position: int) -> None:
        """Count what this rank leaves undelivered, and tell the others that it is through."""
        self._floor = position
        left = 0
        for lane in set(self.own_lanes) - self.spent_lanes:
            # Rows that a stage drops at a lane's end are counted only when the lane is read to there.
            is_unknown_or_empty = not (self.counts and self.counts[lane])
            if is_unknown_or_empty or (lane in self._readers and self._readers[lane].is_open):
                self._reader(lane).drain()
            left += self.own_items(lane, position)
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

    def uncounted_lane(self, lane: int) -> Lane:
        return replace(self._lane(lane), counters=Counters())

    def own_slot(self, step: int) -> int:
        return step + (self._rank - step) % self.world_size

    def slots_of(self, step: int) -> Iterator[int]:
        """This rank's own comes first, since the others may be waiting to hear of it."""
        yield (own := self.own_slot(step))
        yield from (slot for slot in range(step, step + self.world_size) if slot != own)

    def wait_for_item(self, slot: int) -> bool:
        """Whether a slot has an item. Without counts, this reads an own lane up to there, or waits for another rank."""
        number, lane = divmod(slot, self.lanes)
        if lane in self.spent_lanes:
            return False
        if self.counts is not None:
            return number < self.counts[lane]
        if lane not in self.own_lanes:
            if (agreement := self._agree()) is not None:
                return agreement.has(
                    lane, number, slot % self.world_size, lambda: self._second_reader(lane).has(number)
                )
            return number < self._length_of(lane)
        others_ask = self._policy.keeps_step and len(self.own_lanes) < self.lanes
        agreement = self._agree() if others_ask else None
        reader = self._reader(lane)
        has_item = reader.has(number)
        if agreement is not None:
            agreement.tell(lane, reader.items_read, reader.ended)
        return has_item

    def own_items(self, lane: int, position: int) -> int:
        """How many of a lane's known items, from the position on, go to this rank."""
        first = batches_before(position, lane, self.lanes)
        while (first * self.lanes + lane) % self.world_size != self._rank:
            first += 1
        return len(range(first, self._known_items(lane), self._stride))

    def _steps_known_to_follow(self, step: int, lane: int, number: int) -> int:
        """How many later steps surely take the later items of this lane. That needs one lane for each rank."""
        if self.lanes != self.world_size or self._ahead:
            return 0
        return self._policy.sure_steps(self, step, self._known_items(lane) - number) - 1

    def _known_items(self, lane: int) -> int:
        """All of a lane's items if they can be counted, and otherwise those read so far."""
        if self.counts:
            return self.counts[lane]
        return self._readers[lane].items_read if lane in self._readers else 0

    def _was_delivered(self, slot: int) -> bool:
        """Whether a rank of an earlier run had delivered this slot, being ahead of the others when they saved."""
        return any([self.start.epoch, slot] < places[slot % len(places)] for places in self._ahead)

    @property
    def _fills_gaps(self) -> bool:
        """Whether a step with nothing left for this rank gets filler: for the other ranks' sake, or for ``len``."""
        if self.world_size > 1 or self._setting.uneven == "keep":
            return self._policy.keeps_step
        return self._plan.batching is not None and self.counts is not None and not self._plan.endless

    def _share(self, step: int) -> tuple[Sequence[object], bool]:
        """This rank's part of a step's rows as one batch, and whether that is filler since the rows have run out."""
        self.report_delivered(step)
        self.forget_undelivered()  # The lanes' readers would report their whole batches.
        slots = filter(self.wait_for_item, range(step, step + self.world_size))
        sizes = {slot: self.size_of(slot) for slot in slots}
        if parts := list(share_of_step(sizes, self.own_slot(step) - step, self.world_size)):
            made = self._batch_of(parts, self._run.counters)
            items = made.items
            if isinstance(faulty := items[0], Faulty):
                self._setting.on_bad_rows(faulty.bad_rows)
                items = faulty.rest
            if items:
                self._shared = step, made.span
                return items, False
        items = self._batch_of([(min(sizes), 0, 1)], Counters()).items  # One row is the least that can be repeated.
        return [self._sound_item(0, 0)] if isinstance(items[0], Faulty) else items, True

    def _batch_of(self, parts: Sequence[tuple[int, int, int]], counters: Counters) -> Items:
        rows = Span.join([self._rows_in(slot).slice(start, stop) for slot, start, stop in parts])
        return first_items(self._run.items, rows, np.array([0, len(rows)]), counters, self._run.limits.skip_errors)

    def size_of(self, slot: int) -> int:
        """A batch's rows. Arithmetic spares each rank from fetching every other's batch."""
        if not isinstance(self._flow, Batches):
            return len(self._rows_in(slot))
        (number, lane), size = divmod(slot, self.lanes), self._flow.stage.size or 1
        return min((self._flow.input.count(self._lane(lane)) or 0) - number * size, size)

    def _rows_in(self, slot: int) -> Span:
        number, lane = divmod(slot, self.lanes)
        return (self._reader(lane) if slot % self.world_size == self._rank else self._second_reader(lane)).rows(number)

    def _length_of(self, lane: int) -> int:
        """The items of another rank's lane, found by reading it through."""
        if lane not in self._lengths:
            reader = self._second_reader(lane)
            reader.drain()
            self._lengths[lane] = reader.items_read
        return self._lengths[lane]

    def _second_reader(self, lane: int, from_start: bool = False) -> LaneReader:
        """One whose work is not counted."""
        if self._run.executor.workers:  # Only one thread at a time talks to them.
            for reader in self._readers.values():
                reader.close()
        saved = None if from_start else self._saved_place(lane)
        return LaneReader(self._run, self.uncounted_lane(lane), 1, saved, lambda span: lambda: None)

    def _saved_place(self, lane: int) -> Bookmark | None:
        return None if self._flow.seekable else self.start.cursors.get(lane) or self.start.earlier.get(lane)

    def _filler(self, step: int, lane: int, number: int) -> object:
        """A lane that has ended begins again. One that never had an item borrows the first item of this step."""
        if count := self._known_items(lane):
            return self._sound_item(lane, number % count)
        number, lane = divmod(next(filter(self.wait_for_item, range(step, step + self.world_size))), self.lanes)
        return self._sound_item(lane, number)

    def _sound_item(self, lane: int, number: int) -> object:
        """This item without its bad rows. If nothing is left of it, the next that has a row, in any lane."""
        for other, first in [(lane, number), *(((lane + later) % self.lanes, 0) for later in range(self.lanes))]:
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
        last_lane, last_number, reader = self._filler_source or (None, 0, None)
        if reader is None or last_lane != lane or last_number > number:
            reader = self._second_reader(lane, from_start=True)
        self._filler_source = lane, number, reader
        reader.release(number)
        exists = number < self.counts[lane] if self.counts else reader.has(number)
        return reader.items(number) if exists else []

    @cached_property
    def _first_empty_slot(self) -> int:
        return min(count * self.lanes + lane for lane, count in enumerate(self.counts or ()))

    def _agree(self) -> Agreement | None:
        self._agreement = self._setting.agreement(self.start)
        if self._agreement is None and self._stored_bytes > _MOST_SHARED_BYTES:
            raise unreachable(
                self._setting.rank_info,
                'since only reading tells where it ends, use uneven="keep" or an endless repeat()',
            )
        return self._agreement

    @cached_property
    def _stored_bytes(self) -> float:
        return sum(
            source.reader.stored_size if isinstance(source.reader, SequentialReader) else source.count * source.row_size
            for source in self._plan.sources.values()
        )

    def _lane(self, lane: int) -> Lane:
        room = max(1 / len(self.own_lanes), _LEAST_ROOM)
        return self.start.lane(replace(self._run.lane(lane, self.start.epoch), room=room), self._takes)

    def _reader(self, lane: int) -> LaneReader:
        if lane in self._readers:
            return self._readers[lane]
        executor, saved = self._run.executor, self._saved_place(lane)
        reader = LaneReader(self._run, self._lane(lane), self._stride, saved, self._setting.tally)
        reader.release(batches_before(self._floor, lane, self.lanes))
        if self._policy.repeats_lanes and not self._plan.endless and not self.shares_rows:
            reader.early_bytes = _FILLER_BYTES
        # Users' functions stay in the loop's own thread, unless workers run them.
        reader.may_work_ahead = executor.workers > 0 or not executor.runs_user_code
        missed = batches_before(self.start.position, lane, self.lanes)
        if missed and saved is None and not self._flow.seekable:
            reader.on_read = replay_bar(lane, missed)
        self._readers[lane] = reader
        return reader
