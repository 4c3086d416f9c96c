"""The one owner of a loader's position."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import lcm
from typing import TYPE_CHECKING

from streamds.errors import StreamdsError, notice
from streamds.execution.run import Execution
from streamds.execution.workers import FailureLimits
from streamds.loading.agreement import Agreement
from streamds.loading.channel import Channel
from streamds.loading.combining import combine, part_of, totals_of_rank
from streamds.loading.epoch import MOST_EMPTY_ITEMS, Epoch, Setting, Upcoming, nothing_but_bad_rows
from streamds.loading.options import Options
from streamds.loading.ranks import RankInfo, can_reach
from streamds.loading.skipping import SkippedRows
from streamds.loading.state import Identity, Start, State, Totals, checked, start_of
from streamds.loading.stats import Meter
from streamds.loading.takes import is_endless_but_for_take
from streamds.order.lanes import ranks_per_lane
from streamds.plan.planner import Plan
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Recipe

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_PATIENCE_SECONDS = 25.0  # How long a rank whose own state would do waits for the others'. After one miss, it is 1 s.


class Progress:
    """Where one rank's training loop is, and the ways in which that changes.

    The position counts the batches that all ranks have received in this epoch, so each step adds ``world_size``. A
    *loop* is one iterator of the loader. At most one is active, and the position may be set while it is.
    """

    position: int
    current: Epoch  # Reads the epoch that the position is in.
    # These are replaced together, when a state is loaded or the rank is found.
    rank_info: RankInfo
    plan: Plan
    identity: Identity
    meter: Meter
    _setting: Setting

    def __init__(self, recipe: Recipe, options: Options) -> None:
        self.recipe, self.options, self.counters = recipe, options, Counters()
        self.revision = 0  # Grows whenever the position is set, so that the active loop drops what it has ready.
        self.is_resuming = False  # A state or a skip chose the position, so the next loop does not restart the epoch.
        self.active_loop: object | None = None  # Lets an older loop tell that it was replaced.
        self.skipped_loop: object | None = None  # The loop whose epoch ``skip`` ended. It stops without an error.
        self._skipped_rows = SkippedRows(options.skip_errors, self.counters)
        self._unreported: tuple[Epoch, int] | None = None  # An epoch whose last item the statistics lack, and its end.
        self._channel: Channel | None = None
        self._patience = _PATIENCE_SECONDS
        self._agreements: dict[str, Agreement] = {}
        rank_info = self.look_up_rank()
        self._adopt(rank_info, Plan(recipe.node, options.lanes or rank_info.world_size), Start(recipe.epoch))

    @property
    def epoch(self) -> int:
        return self.current.start.epoch

    def steps_per_epoch(self) -> int | None:
        """None if the stream is endless, or if only reading tells."""
        self.find_rank()
        return Epoch(self._setting, Start(self.epoch)).steps_from(0)

    def steps_left(self) -> int | None:
        self.find_rank()
        return self.current.steps_from(self.position)

    def steps_taken(self) -> int | None:
        """The steps of this epoch that lie behind, as if it had been run on the present number of ranks."""
        steps, left = self.steps_per_epoch(), self.steps_left()
        return None if steps is None or left is None else max(steps - left, 0)

    def look_up_rank(self) -> RankInfo:
        return RankInfo.find(self.options.rank, self.options.world_size, self.options.group)

    def find_rank(self, group: "ProcessGroup | None" = None) -> RankInfo:
        """A loader built before its process joined a job, as under Lightning, finds its rank when it is first used.

        Args:
            group: The data-parallel group, from a framework that knows it. It serves if the loader was given none.
        """
        is_told = group is not None and self.options.group is None
        if is_told:
            self.options = self.options._replace(group=group)
        if (is_told or self.rank_info.world_size == 1) and not self.meter.steps:
            found = self.look_up_rank()
            if found != self.rank_info:
                was_alone = self.rank_info.world_size == 1
                has_lanes = self.options.lanes is not None or self.is_resuming
                plan = self.plan if has_lanes else Plan(self.plan.node, found.world_size)
                self._adopt(found, plan, replace(self.current.start, position=self.position))
                if was_alone:  # It has loaded the totals of the whole job, if any.
                    self.meter.restore(part_of(self.meter.totals(), found))
        return self.rank_info

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._enter(epoch)

    def skip(self, steps: int) -> None:
        self.find_rank()
        left = steps
        try:
            while left:
                was_at_beginning = self._is_at_beginning
                skipped, is_over = self._skip_within_epoch(left)
                left -= skipped
                self.counters.count("skipped", skipped)
                if is_over:
                    self._enter(self.epoch + 1)
                    self.skipped_loop, self.active_loop = self.active_loop or self.skipped_loop, None
                if was_at_beginning and not skipped:
                    break  # The stream is empty.
        finally:
            self.revision += 1
            if left < steps:
                self.is_resuming = True
            self._rest_if_idle()

    def state(self) -> State:
        rank, world_size = self.find_rank()
        try:
            here = self._here()
        finally:
            self._rest_if_idle()
        self.report_delivered()
        if world_size == 1:
            return self.identity.state(here, self.meter.totals())
        has_passed_steps = self.options.uneven == "keep" and (
            self.epoch != self.recipe.epoch
            or self.counters.counts["bad_rows"] > 0
            or self.current.has_passed_steps(here.position, here.cursors)
        )
        return self.identity.state(here, self.meter.totals(), (rank, world_size, has_passed_steps))

    @property
    def can_reach_ranks(self) -> bool:
        return can_reach(self.rank_info, self.options.group)

    def covers_all_lanes(self, state: State) -> bool:
        """Whether a run can go on from this rank's state alone without replaying anything."""
        parts = [state, state["ended"]] if "ended" in state else [state]
        return self.rank_info.world_size == 1 or all(len(part["cursors"]) == self.plan.lanes for part in parts)

    def gather(self, state: State) -> State:
        """The state of the whole job. Every rank must call it, with a state of the same step."""
        is_enough = self.covers_all_lanes(state)
        if self.rank_info.world_size == 1 or (is_enough and not self.can_reach_ranks):
            return state
        channel = self._open_channel("save state_dict() on every rank and load the list of them")
        what = "every rank to call state_dict(gather=True)"
        try:
            combined = combine(checked(channel.exchange(state, what, self._patience if is_enough else None)))
        except StreamdsError as error:
            if not is_enough:
                raise
            if self._patience == _PATIENCE_SECONDS:
                notice(f"{error} This rank's own state serves instead, so the run's totals in it are estimates.")
            self._patience = 1.0
            return state
        return self.identity.state(start_of(combined), combined["totals"])

    def resume(self, plan: Plan, start: Start, states: Sequence[State], renamed: Mapping[str, str] | None) -> None:
        """Go to a saved position. The plan is over the saved lanes and versions of the data.

        Args:
            renamed: If the recipe has changed, the tasks' new names by their old ones.
        """
        self._adopt(self.look_up_rank(), plan, start)
        self.is_resuming = True
        saved = totals_of_rank(states, self.rank_info)
        # A loader that is rolled back goes on counting what it has delivered, as it does when a loop begins again.
        if not self.meter.steps or _rows_in(saved) >= _rows_in(self.meter.totals()):
            totals = {(renamed or {}).get(task, task): counts for task, counts in saved.items()}
            self.meter.restore(totals, is_changed=renamed is not None)

    def begin_loop(self) -> object:
        """Make a new loop the active one, and return what identifies it. A finite epoch that was left begins again."""
        if not (self.is_resuming or self.plan.endless or self._is_at_beginning):
            self._enter(self.epoch)
        self.report_delivered()
        self.active_loop = object()
        self.revision += 1
        return self.active_loop

    def upcoming(self) -> Upcoming:
        """The active loop's next items. It adds ``world_size`` to the position as it hands out each of them."""
        bad_steps = 0
        while bad_steps < MOST_EMPTY_ITEMS + self.options.skip_errors:
            bad_rows = self.counters.counts["bad_rows"]
            step = self.current.step_at(self.position)
            if step is None:
                return Upcoming([], is_last=True)
            self.position = step  # Under uneven="keep", steps that have nothing for this rank are passed over.
            upcoming = self.current.items_at(step)
            self.is_resuming = False
            if upcoming.items:
                return upcoming
            self.position += self.rank_info.world_size
            bad_steps += self.counters.counts["bad_rows"] > bad_rows
        raise nothing_but_bad_rows()

    def finish_epoch(self, last_steps: int) -> None:
        """The epoch is over as soon as its last item is handed out, whether or not the loop asks for another.

        An interrupt may come at any moment before that, and must find the last item still to be delivered. So the slow
        work comes first, while a new reader stands in for the epoch, and the caller yields as soon as this returns.
        """
        old, end = self.current, self.position + last_steps * self.rank_info.world_size
        self.report_delivered()
        self.current = Epoch(self._setting, self._here())
        following = Start(self.epoch + 1, ahead=old.start.ahead)
        try:
            if is_endless_but_for_take(self.plan):
                following = replace(following, ended=Start(self.epoch, end, old.cursors(end), old.start.carried))
            old.finish(end)
        finally:
            old.close()
        self.end_loop()
        self.counters.announce()
        next_epoch = Epoch(self._setting, following)
        # Python handles signals at calls and loops, and there is none from here to the caller's yield.
        self.current, self.position, self._unreported = next_epoch, 0, (old, end)
        self.meter.steps += last_steps
        self.revision += 1
        self.is_resuming = False

    def report_delivered(self) -> None:
        """Bring the statistics up to the position."""
        if self._unreported is not None:
            (epoch, end), self._unreported = self._unreported, None
            epoch.report_delivered(end)
        self.current.report_delivered(self.position)

    def end_loop(self) -> None:
        self.active_loop = None
        self._rest_if_idle()

    def close(self) -> None:
        """Stop the workers and the reading ahead. Both start again when they are needed."""
        self.current.close()
        self._setting.run.close()

    @property
    def _is_at_beginning(self) -> bool:
        return self.position == 0 and self.current.start.carried is None

    def _here(self) -> Start:
        return replace(self.current.start, position=self.position, cursors=self.current.cursors(self.position))

    def _skip_within_epoch(self, steps: int) -> tuple[int, bool]:
        """Returns how many steps were skipped, and whether the epoch is over."""
        epoch, world_size = self.current, self.rank_info.world_size
        self.report_delivered()
        epoch.forget_undelivered()
        # Steps that are known to be full are passed by arithmetic, and the rest one at a time.
        skipped = min(steps, epoch.full_steps_from(self.position))
        self.position += skipped * world_size
        while (step := epoch.step_at(self.position)) is not None and skipped < steps:
            self.position, skipped = step + world_size, skipped + 1
            epoch.release(self.position)
        return skipped, step is None

    def _enter(self, epoch: int) -> None:
        self.report_delivered()
        self.current.close()
        ahead = self.current.start.ahead if epoch > self.epoch else ()
        self.current, self.position = Epoch(self._setting, Start(epoch, ahead=ahead)), 0
        self.revision += 1
        self.is_resuming = False

    def _adopt(self, rank_info: RankInfo, plan: Plan, start: Start) -> None:
        """Run this plan as this rank from now on."""
        meter = Meter(plan, self.counters)
        limits = FailureLimits(self.options.skip_errors, self.options.worker_timeout)
        run = Execution(plan, self.options.workers, self.options.context, self.counters, limits)
        leave_out = partial(self._skipped_rows.leave_out, plan)
        setting = Setting(run, rank_info, self.options.uneven, meter.count, leave_out, self._agreement)
        epoch = Epoch(setting, start)
        if start.carried:
            epoch.steps_from(0)  # Refuses a recipe that cannot go on from these places, before anything is changed.
        if hasattr(self, "meter"):
            self.report_delivered()
            self.close()
            meter.take_over(self.meter)
        self.rank_info, self.plan, self.identity, self._setting = rank_info, plan, Identity(plan), setting
        self.meter, self.current, self.position = meter, epoch, start.position
        self.revision += 1
        sharing = ranks_per_lane(rank_info.world_size, plan.lanes)
        if sharing > 1 and not plan.flow.strides:
            notice(
                f"{rank_info.world_size} ranks share {plan.lanes} lanes, so each rank prepares {sharing} times the "
                f"rows it uses. To avoid that, begin a run with lanes={lcm(plan.lanes, rank_info.world_size)} or "
                "another multiple of every world size."
            )

    def _rest_if_idle(self) -> None:
        if self.active_loop is None:
            self.current.close()
            if not self.options.persistent_workers:
                self._setting.run.close()

    def _open_channel(self, way_out: str) -> Channel:
        if self._channel is None:
            name = self.identity.state(Start(0))["check"]
            self._channel = Channel(self.rank_info, self.options.group, name, way_out, self.options.timeout)
        return self._channel

    def _agreement(self, start: Start) -> Agreement:
        """The latest is kept, since what the ranks have learnt of an epoch still holds when it begins again."""
        # Ranks that each went on from a state of their own agree on when the recipe changed, but not on all places.
        topic = self.identity.state(Start(start.epoch, start.carried.batches if start.carried else 0))["check"]
        if topic not in self._agreements:
            way_out = 'since only reading tells where this stream ends, use uneven="keep" or an endless repeat()'
            self._agreements = {topic: Agreement(self._open_channel(way_out), topic)}
        return self._agreements[topic]


def _rows_in(totals: Totals) -> int:
    return sum(rows for rows, _ in totals.values())
