"""The one owner of a loader's position."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import lcm
from typing import TYPE_CHECKING

from streamds.arguments import describe_size
from streamds.errors import StreamdsError, notice
from streamds.execution.run import Execution
from streamds.execution.workers import FailureLimits
from streamds.loading.combining import combine, part_of, totals_of_rank
from streamds.loading.epoch import MOST_EMPTY_ITEMS, Epoch, Setting, Upcoming
from streamds.loading.options import Options
from streamds.loading.peers import STEPS_A_MARK, Peers
from streamds.loading.ranks import RankInfo, can_reach, unreachable
from streamds.loading.skipping import SkippedRows, nothing_but_bad_rows
from streamds.loading.splits import has_other_splits
from streamds.loading.state import Identity, Start, State, Totals, checked, start_of
from streamds.loading.stats import Meter
from streamds.loading.takes import is_endless_but_for_take
from streamds.order.lanes import ranks_per_lane
from streamds.plan.planner import Plan
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Recipe

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_BUFFERS_A_LANE, _NOTICED_BYTES = 1.5, 2 * 10**9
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
    peers: Peers
    _setting: Setting

    free_verbs: tuple[str, ...] = ()  # A state may differ in these stages without ``allow_changes``.

    def __init__(self, recipe: Recipe, options: Options) -> None:
        self.recipe, self.options, self.counters = recipe, options, Counters()
        self.revision = 0  # Grows whenever the position is set, so that the active loop drops what it has ready.
        self.is_resuming = False  # A state or a skip chose the position, so the next loop does not restart the epoch.
        self.active_loop: object | None = None  # Lets an older loop tell that it was replaced.
        self.skipped_loop: object | None = None  # The loop whose epoch ``skip`` ended. It stops without an error.
        # Where a peek began that ended its epoch. In a job it is undone too, or this rank would be an epoch ahead.
        self.peeked_at: Start | None = None
        self._skipped_rows = SkippedRows(options.skip_errors, self.counters)
        self._unreported: tuple[Epoch, int] | None = None  # An epoch whose last item the statistics lack, and its end.
        self._patience = _PATIENCE_SECONDS
        self._steps_before_loop = 0  # The meter's, when the latest loop began or its epoch was chosen.
        self._loop_began: int | None = None  # The position to which a peek goes back. None restarts the epoch.
        self._marked: tuple[Epoch, int] | None = None  # The latest mark that was posted.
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
        self.peeked_at = None
        if epoch != self.epoch:
            self._enter(epoch)
        elif self._loop_steps > 1:  # The epoch was left early, and is asked for again.
            self._steps_before_loop, self._loop_began = self.meter.steps, None

    def skip(self, steps: int) -> None:
        self.find_rank()
        left, self.peeked_at = steps, None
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
        if not self.plan.flow.seekable:
            posted = self.peers.places_before(here) if self.peers.in_touch else {}
            here = replace(here, earlier=here.earlier | self.current.start.cursors | posted)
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
        if not self.can_reach_ranks:
            raise unreachable(self.rank_info, "save state_dict() on every rank and load the list of them")
        what = "every rank to call state_dict(gather=True)"
        try:
            combined = combine(checked(self.peers.exchange(state, what, self._patience if is_enough else None)))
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

    def reweigh(self, plan: Plan, start: Start) -> None:
        """Go on from here by a plan that has other weights. The tasks' shares count from here too."""
        self._adopt(self.rank_info, plan, start)
        self.meter.restore(self.meter.totals(), is_changed=True)

    def begin_loop(self) -> tuple[object, bool]:
        """Make a new loop the active one. Returns what identifies it, and whether it has moved on to the next epoch.

        It does so if a finite epoch was left early. But a *peek*, which is a loop of one step, is undone.
        """
        if has_other_splits(self.plan.node, self.identity.fields["recipe"]):
            self._adopt(self.rank_info, Plan(self.plan.node, self.plan.lanes), Start(self.epoch))
        if moves_on := self._was_left and self._loop_steps > 1:
            self._enter(self.epoch + 1)
        elif self.peeked_at is not None:
            self._go_to(self.peeked_at)
        else:
            self.undo_peek()
        self.peeked_at = None
        self.report_delivered()
        self._steps_before_loop, self._loop_began = self.meter.steps, self.position
        self.peers.begin_loop(self.epoch)
        self.active_loop = object()
        self.revision += 1
        return self.active_loop, moves_on

    def undo_peek(self) -> None:
        """Go back to where the latest loop began, if it was a peek, or to where ``set_epoch`` asked for."""
        if self._was_left and self._loop_steps <= 1:
            if self._loop_began is None:
                self._enter(self.epoch)
            else:
                self._go_to(replace(self.current.start, position=self._loop_began))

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
                return upcoming if self.plan.flow.seekable else self._up_to_mark(upcoming)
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

    @property
    def _was_left(self) -> bool:
        """Whether a loop has stopped within a finite epoch."""
        return not (self.is_resuming or self.plan.endless or self._is_at_beginning)

    @property
    def _loop_steps(self) -> int:
        return self.meter.steps - self._steps_before_loop

    def _up_to_mark(self, upcoming: Upcoming) -> Upcoming:
        """Post this rank's places if it has come to a mark, and keep the items that come before the next."""
        if not self.peers.in_touch:
            return upcoming
        mark, steps_past = divmod(self.position // self.rank_info.world_size, STEPS_A_MARK)
        if (self.current, mark) != self._marked:
            self._marked = self.current, mark
            self.peers.post_mark(self.current.start, self.position, self.current.cursors(self.position))
        return upcoming._replace(items=upcoming.items[: STEPS_A_MARK - steps_past])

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
        self._go_to(Start(epoch, ahead=self.current.start.ahead if epoch > self.epoch else ()))

    def _go_to(self, start: Start) -> None:
        self.report_delivered()
        self.current.close()
        self.current, self.position = Epoch(self._setting, start), start.position
        self._steps_before_loop, self._loop_began = self.meter.steps, start.position
        self.revision += 1
        self.is_resuming = False

    def _adopt(self, rank_info: RankInfo, plan: Plan, start: Start) -> None:
        """Run this plan as this rank from now on."""
        meter = Meter(plan, self.counters)
        limits = FailureLimits(self.options.skip_errors, self.options.worker_timeout)
        run = Execution(
            plan, self.options.workers, self.options.context, self.counters, limits, self.options.seeds_globals
        )
        leave_out = partial(self._skipped_rows.leave_out, plan)
        setting = Setting(
            run, rank_info, self.options.uneven, meter.tally, leave_out, lambda at: self.peers.agreement(at)
        )
        epoch = Epoch(setting, start)
        if start.carried:
            epoch.steps_from(0)  # Refuses a recipe that cannot go on from these places, before anything is changed.
        identity = Identity(plan)
        if hasattr(self, "meter"):
            self.report_delivered()
            self.close()
            meter.take_over(self.meter)
            self.peers.adopt(self.options, rank_info, identity, start.position)
        else:
            self.peers = Peers(self.options, rank_info, identity)
        self.rank_info, self.plan, self.identity, self._setting = rank_info, plan, identity, setting
        self.meter, self.current, self.position = meter, epoch, start.position
        self._loop_began, self.peeked_at = start.position, None
        self.revision += 1
        self._note_costs()

    def _note_costs(self) -> None:
        plan, world_size, lanes = self.plan, self.rank_info.world_size, len(self.current.own_lanes)
        if (held := int(lanes * _BUFFERS_A_LANE * plan.buffer_bytes())) > _NOTICED_BYTES:
            own, way_out = (f"{lanes} lanes", ", or use more ranks") if lanes > 1 else ("lane", "")
            self.counters.notices["memory"] = (
                f"this rank will hold about {describe_size(held)} of shuffle buffers for its {own}. If that is too "
                f"much, give shuffle a smaller buffer{way_out}."
            )
        sharing = ranks_per_lane(world_size, plan.lanes)
        if sharing > 1 and not plan.flow.strides:
            notice(
                f"{world_size} ranks share {plan.lanes} lanes, so each rank prepares {sharing} times the "
                f"rows it uses. To avoid that, begin a run with lanes={lcm(plan.lanes, world_size)} or "
                "another multiple of every world size."
            )

    def _rest_if_idle(self) -> None:
        if self.active_loop is None:
            self.current.close()
            if not self.options.persistent_workers:
                self._setting.run.close()


def _rows_in(totals: Totals) -> int:
    return sum(rows for rows, _ in totals.values())
