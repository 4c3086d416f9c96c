"""Mixing within a lane, for counts that depend on the data, weights by tokens, and weights that change."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from streamds.columns.ragged import offsets_of
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.order.lanes import batches_before
from streamds.order.quotas import ENDLESS
from streamds.plan.backlog import Backlog
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Balance, Cursor, MixCursor
from streamds.plan.flows.base import Flow
from streamds.plan.flows.cut import Recut
from streamds.plan.flows.turns import FIRST_TASKS, ByBalance, ByLattice, Turns, Until, leads_of, weights_of
from streamds.plan.isolation import sizes_past_holes
from streamds.plan.lane import Lane
from streamds.recipe.counters import Counters
from streamds.recipe.mixture import Mixture, Weights
from streamds.recipe.nodes import task_path
from streamds.stages.mix import TOKEN_COUNT

_RAMP_STAIRS = 1024  # From one key to the next. Part of the order.
_MOST_TURNS = 1 << 15  # At a time.
TOKENS = "tokens"  # In ``Lane.balances``, the lane's tokens so far.


class Clock(NamedTuple):
    """How a mixture's output adds up to what its schedule counts."""

    per_key: int  # So many ticks are one batch, or one token.
    measure: Callable[[Span], np.ndarray] | None = None  # None counts rows.
    stair: int = 1  # A ramp's stairs are multiples of so many batches or tokens, so that none ends inside a pack.

    def ticks(self, span: Span) -> np.ndarray:
        return np.ones(len(span), np.int64) if self.measure is None else sizes_past_holes(self.measure, span)


@dataclass(frozen=True, eq=False)
class Mixer(Flow):
    """Merges its parts' rows, in the turns that a rule of ``turns.py`` gives for the shares that hold."""

    parts: tuple[Flow, ...]
    mixture: Mixture
    path: str  # The task that the mixture is, if it is nested.
    until: Until
    clock: Clock

    @property
    def inputs(self) -> tuple[Flow, ...]:
        return self.parts

    def count(self, lane: Lane) -> int | None:
        used = compress(self.parts, self.mixture.used)
        return ENDLESS if self.until != "all" and all(part.count(lane) == ENDLESS for part in used) else None

    def seek(self, lane: Lane, items: int) -> Cursor:
        mixture, parts = self.mixture, [part.seek(lane, 0) for part in self.parts]
        # Were the draws to begin anew with each change, a run of many changes would only ever see the first ones.
        cursor: MixCursor = {"parts": parts, "draws": lane.earlier_batches // lane.lanes, "clock": 0}
        if mixture.counts_tokens:
            cursor |= {"clock": int(lane.balances.get(TOKENS, 0)), "counts_tokens": True}
        # One lane has nobody to take turns with, so it keeps a balance, which is closer. But that cannot end in a pack.
        ends_in_pack = self.until == "all" and any(isinstance(part, Recut) for part in self.parts)
        if mixture.by_tokens or (lane.lanes == 1 and not ends_in_pack):
            names = [f"{mixture.by} {task_path(self.path, name)}" for name in mixture.names]
            lead, nothing = [lane.balances.get(name, 0.0) for name in names], [0] * len(names)
            cursor["balance"] = Balance(names=names, lead=lead, sent=nothing, shares=list(nothing))
        return cursor

    def turns(self, lane: Lane, cursor: Cursor) -> int:
        assert "parts" in cursor
        # By the last weights: a task that is yet to come has not been tried.
        parts = zip(self.parts, cursor["parts"], self.mixture.phases[-1][1], strict=True)
        return min(part.turns(lane, place) for part, place, weight in parts if weight)

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        assert "parts" in cursor
        feeds = [part.backlog(lane, start) for part, start in zip(self.parts, cursor["parts"], strict=True)]
        given = self.parts, feeds, lane, self.until
        rule = ByBalance(*given, self.mixture.by_tokens) if "balance" in cursor else ByLattice(*given)
        most = FIRST_TASKS
        while True:
            mixture = self.mixture
            if held := cursor.get("held"):
                last_draw, weights = held[0]
                mixture = replace(mixture, given=tuple(weights) if weights else None)
                most = min(most, last_draw - cursor["draws"])
            shares, awaited, room = self._phase(mixture, lane, cursor["clock"])
            if (old := cursor.get("balance")) and old["shares"] != list(shares):
                new = Balance(names=old["names"], lead=leads_of(old), sent=[0] * len(feeds), shares=list(shares))
                cursor = cursor | {"balance": new}
            if (turns := rule.turns(cursor, shares, awaited, most)) is None:
                if self.until == "first" and not (lane.places or lane.turn):  # A repetition judges by many passes.
                    self._refuse_empty_tasks(lane, feeds)
                return
            before = cursor["draws"]
            if len(turns.tasks):
                chunk = self._merged(feeds, turns, room, cursor)
                cursor = chunk.after(len(chunk))
                assert "parts" in cursor
                yield chunk
            else:
                cursor = _drawn(cursor, turns.passed)
            most = min(max(4 * (cursor["draws"] - before), FIRST_TASKS), _MOST_TURNS)

    def _refuse_empty_tasks(self, lane: Lane, feeds: list[Backlog]) -> None:
        """A task may end the mixture before its first row because a lane has none of it, but not if no lane has."""
        lanes = [replace(lane, share=share, counters=Counters()) for share in range(lane.lanes)]
        for part, feed in zip(self.parts, feeds, strict=True):
            gave_nothing = feed.ended and not feed.latest and feed.cursor == part.seek(lane, 0)
            if gave_nothing and not any(part.backlog(each, part.seek(each, 0)).fill(1) for each in lanes):
                raise StreamdsError(
                    f"Task {', '.join(map(repr, part.sources))} gave nothing, so the mixture would end at once. "
                    "Check its filter, or give it the weight 0."
                )

    def _phase(self, mixture: Mixture, lane: Lane, clock: int) -> tuple[Weights, list[int], int]:
        """The shares that hold, the tasks that have a share now or later, and for how many ticks that stays so."""
        first, own = 0 if mixture.counts_tokens else lane.earlier_batches, clock // self.clock.per_key
        key = first + own * lane.lanes + lane.share  # The whole job's batches or tokens, judged by the lane's own.
        (begins, _), *later = phases = mixture.phases_from(key)
        awaited = [task for task in range(len(self.parts)) if any(weights[task] for _, weights in phases)]
        if not later:
            return mixture.shares(key), awaited, ENDLESS
        ends = batches_before(later[0][0] - first, lane.share, lane.lanes)
        if mixture.ramp:  # It is climbed in stairs, on each of which all lanes have the shares of its middle.
            width = max((later[0][0] - begins) // (_RAMP_STAIRS * lane.lanes * self.clock.stair), 1) * self.clock.stair
            stair = own - own % width
            ends, middle = min(ends, stair + width), first + (stair + width / 2) * lane.lanes - 0.5
            return mixture.shares(middle), awaited, ends * self.clock.per_key - clock
        return mixture.shares(key), awaited, ends * self.clock.per_key - clock

    def _merged(self, feeds: list[Backlog], turns: Turns, room: int, cursor: MixCursor) -> Chunk:
        """Takes the rows of these turns from the feeds, as far as they begin within ``room`` ticks."""
        counts = np.bincount(turns.tasks).tolist()
        taken = {task: feeds[task].peek(rows) for task, rows in enumerate(counts) if rows}
        order = np.empty_like(turns.tasks)
        order[np.argsort(turns.tasks, kind="stable")] = np.arange(len(order))
        span = Span.join([chunk.span for chunk in taken.values()]).take(order)
        ticks, sizes = offsets_of(self.clock.ticks(span)), weights_of(span, self.mixture.by_tokens)
        rows = min(len(span), int(np.searchsorted(ticks, room)))
        for task, used in enumerate(np.bincount(turns.tasks[:rows]).tolist()):
            feeds[task].drop(used)
        span = span.without([TOKEN_COUNT]) if self.mixture.by_tokens else span
        return Chunk(span.slice(0, rows), partial(_cursor_after, cursor, taken, turns, sizes, ticks))


def _cursor_after(
    before: MixCursor, taken: Mapping[int, Chunk], turns: Turns, sizes: np.ndarray, ticks: np.ndarray, items: int
) -> Cursor:
    tasks, parts = turns.tasks[:items], list(before["parts"])
    for task, rows in enumerate(np.bincount(tasks).tolist()):
        if rows:
            parts[task] = taken[task].after(rows)
    cursor = _drawn(before, int(turns.draws[items])) | {"parts": parts, "clock": before["clock"] + int(ticks[items])}
    if balance := before.get("balance"):
        sent = balance["sent"] + np.bincount(tasks, sizes[:items], len(parts)).astype(np.int64)
        cursor["balance"] = balance | {"sent": sent.tolist()}
    return cursor


def _drawn(cursor: MixCursor, draws: int) -> MixCursor:
    cursor = cursor | {"draws": cursor["draws"] + draws}
    if held := [each for each in cursor.pop("held", []) if each[0] > cursor["draws"]]:
        cursor["held"] = held
    return cursor


def balances_of(cursor: MixCursor) -> dict[str, float]:
    """What a mixture of another recipe takes over from this cursor, as ``Lane.balances``."""
    balances: dict[str, float] = {TOKENS: cursor["clock"]} if "counts_tokens" in cursor else {}
    if balance := cursor.get("balance"):
        balances |= zip(balance["names"], leads_of(balance), strict=True)
    return balances
