"""What a loader learns of the other ranks: whether they run the same stream, and how far they have come.

A rank may look at one batch by itself. So nothing here waits for another rank before a loop has gone past such a peek.
"""

import inspect
import json
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any, TypeAlias

from streamds.concurrency.forking import cached_property
from streamds.concurrency.processes import may_have_children
from streamds.errors import StreamdsError
from streamds.hashing import derive
from streamds.loading.channel import Channel, LostTouch
from streamds.loading.options import Options
from streamds.loading.ranks import RankInfo, can_reach
from streamds.loading.state import Bookmark, Identity, IdentityFields, RecipeLine, Start, bookmarks

_PEEK_SECONDS = 5.0
_PEEKED_ITEMS = 2  # A peek needs to know of its own step, and of whether another follows.
STEPS_A_MARK = 64  # Where only reading finds a lane's place, its rank posts that place after every so many steps.
_MARKS_KEPT = 4  # Ranks may be this many marks apart.
_ALONE_SECONDS = 120.0  # Rank 0 waits no longer for the others to begin. They wait longer, as it may be saving a model.
_ALONE = "To read all rows on one rank, as in `if rank == 0: evaluate()`, use sds.Loader(stream, world_size=1)."

_Mark: TypeAlias = tuple[str, int, Mapping[Any, Bookmark]]  # An epoch's name, a position, and a rank's lanes there.

_built: Counter[int] = Counter()
# By the topic of an epoch, how often any loader of this process ran it through.
_epochs_ended: Counter[str] = Counter()


def building_site() -> str:
    """A name for what is being built, which every rank that comes to the same lines of the program gives it too."""
    lines, frame = [], inspect.currentframe()
    while frame is not None:
        lines.append([frame.f_code.co_name, frame.f_lineno])
        frame = frame.f_back
    _built[site := derive(lines)] += 1
    return f"{site}/{_built[site]}"


class Agreement:
    """What the ranks know of the lengths of lanes in one epoch, where only reading tells.

    A fact is the number of items read, and whether the lane ends there. Each stays true, so stale notes do no harm.
    """

    def __init__(self, channel: Channel, topic: str) -> None:
        self._channel, self.topic = channel, topic
        self._heard: dict[int, tuple[int, bool]] = {}  # By lane. Of two facts, the greater knows more.
        self._told: dict[int, tuple[int, bool]] = {}

    def tell(self, lane: int, at_least: int, ended: bool) -> None:
        """Let the others know how far this rank has read a lane, if that is news."""
        if (at_least, ended) > self._told.get(lane, (0, False)):
            self._told[lane] = at_least, ended
            self._channel.post(self.topic, list(self._told.items()))

    def has(self, lane: int, number: int, rank: int, read: Callable[[], bool]) -> bool:
        """Whether a lane has an item. If that is not yet known, it waits for ``rank``, which reads the lane.

        That rank takes no part in a peek. So if it is silent about one of the first items, ``read`` finds out here.
        """
        began = time.monotonic()

        def is_known() -> bool:
            at_least, ended = self._heard.get(lane, (0, False))
            return ended or number < at_least

        def has_heard_enough() -> bool:
            for facts in self._channel.notes(self.topic, rank).values():
                for other, fact in facts:
                    self._heard[other] = max(self._heard.get(other, (0, False)), tuple(fact))
            is_overdue = time.monotonic() - began > min(_PEEK_SECONDS, self._channel.timeout / 2)
            return is_known() or (number < _PEEKED_ITEMS and is_overdue)

        if not is_known():
            self._channel.wait(has_heard_enough, f"rank {rank} to say if it has a next batch")
        return number < self._heard[lane][0] if is_known() else read()

    def finish(self) -> None:
        self._channel.post(f"{self.topic}/finished", 1)

    def linger(self) -> None:
        self._channel.linger(f"{self.topic}/finished", 1)

    def withdraw(self) -> None:
        self._channel.post(self.topic, [])
        self._channel.post(f"{self.topic}/finished", 0)


class Peers:
    """The other ranks of one loader. ``options.site`` is None where each rank is meant to go its own way."""

    def __init__(self, options: Options, rank_info: RankInfo, identity: Identity) -> None:
        self._options, self._rank_info, self._identity = options, rank_info, identity
        self._as_built = identity.fields  # A state may change them later, when one rank has peeked already.
        # Weights may come back to earlier ones. Notes on lanes hold only since the position at which they were set.
        self._weighed_at = 0
        self._channel: Channel | None = None  # This loader's own.
        self._agreement: Agreement | None = None
        self._is_peek = True  # Nothing has happened yet that all ranks must take part in.
        self._roll = ""  # The topic of the loop's epoch, if the other ranks must read that too.
        self._has_answered = self._all_began = False
        self._marks: list[_Mark] = []
        self._heard: list[list[_Mark]] = []  # Each rank's.

    def adopt(self, options: Options, rank_info: RankInfo, identity: Identity, position: int) -> None:
        self.end_loop()  # The iterator of a peek may still be open, and its channel has the old identity's name.
        self._options, self._rank_info, self._identity = options, rank_info, identity
        self._weighed_at = position if "weights" in identity.fields else 0

    @property
    def in_touch(self) -> bool:
        """A ``DataLoader``'s worker has only a copy of its parent's connection, which it must not use."""
        is_shared = self._rank_info.world_size > 1 and self._options.site is not None
        return is_shared and can_reach(self._rank_info, self._options.group) and may_have_children()

    def begin_loop(self, epoch: int) -> None:
        """Refuse a stream that is not the other ranks'."""
        if self.in_touch:
            # Under "keep", ranks need not end an epoch together, so it is enough that they read the stream at all.
            self._roll = self._topic(None if self._options.uneven == "keep" else epoch)
            self._has_answered = self._all_began = False
            with suppress(LostTouch):
                self.require_same_stream()

    def require_same_stream(self) -> None:
        """Of two ranks that differ, the later to come finds out at once, and the earlier when it next asks."""
        fields, channel = self._as_built.copy(), self._board
        fields["lanes"] = self._options.lanes or self._rank_info.world_size
        own = json.dumps([self._rank_info.rank, {key: fields[key] for key in ("recipe", "data", "lanes")}])
        rank, other = json.loads(channel.first(f"built/{self._options.site}", own))
        if _difference(other, fields):
            channel.first(f"differs/{self._options.site}", own)
        elif differing := channel.first(f"differs/{self._options.site}"):
            rank, other = json.loads(differing)
        if difference := _difference(other, fields):
            raise StreamdsError(
                f"Ranks {rank} and {self._rank_info.rank} built different streams: {difference}. Each takes only its "
                "share of its stream, so rows would be lost. Build the same stream on every rank, with one seed and no "
                "slice by rank. To give each rank all of a stream of its own, pass world_size=1."
            )

    def call_roll(self, is_last: bool, has_moved_on: bool) -> None:
        """Say that this rank is past a peek, and ask the same of the others. At the last step, this waits for them.

        So it does if this rank ``has_moved_on`` from an epoch that it left early, and they read the stream too.
        """
        self._is_peek = False
        if not self._roll:
            return
        board, (rank, world_size) = self._board, self._rank_info

        def all_began() -> bool:
            if board.all_reached(self._roll, _epochs_ended[self._roll]):
                return True
            self.require_same_stream()
            return False

        # The process that serves the store ends only after its own roll call, so there is nothing to ask once it has.
        with suppress(LostTouch):
            if not self._has_answered:
                self._has_answered = True
                for topic in {self._topic(None), self._roll}:
                    board.post(topic, _epochs_ended[topic])
            self._all_began = self._all_began or all_began()
            if not self._all_began and (
                is_last or (has_moved_on and board.notes(self._topic(None), (rank + 1) % world_size))
            ):
                what = "every rank to loop over this loader, in the same epoch, as each gets only a share of the rows"
                board.wait(all_began, what, self._options.timeout or (_ALONE_SECONDS if rank == 0 else None), _ALONE)
        if is_last and self._options.uneven != "keep":
            _epochs_ended[self._roll] += 1

    def end_loop(self) -> None:
        """After a mere peek, leave no trace that would pair this rank's next loader with the wrong one of another's."""
        if self._is_peek and self._channel is not None:
            with suppress(LostTouch):
                if self._agreement is not None:
                    self._agreement.withdraw()
            self._channel.give_back()
            self._channel = self._agreement = None

    def exchange(self, note: object, what: str, timeout: float | None) -> list[object]:
        self._is_peek = False
        return self._open().exchange(note, what, timeout)

    def agreement(self, start: Start) -> Agreement | None:
        """The latest is kept, since what the ranks have learnt of an epoch still holds when it begins again."""
        if not can_reach(self._rank_info, self._options.group):
            return None
        # Ranks that each went on from a state of their own agree on when the recipe changed, but not on all places.
        topic = self._name_of(Start(start.epoch, self._weighed_at + start.earlier_batches))
        if self._agreement is None or self._agreement.topic != topic:
            self._agreement = Agreement(self._open(), topic)
        return self._agreement

    def post_mark(self, start: Start, position: int, cursors: Mapping[int, Bookmark]) -> None:
        self._marks = [*self._marks[1 - _MARKS_KEPT :], (self._name_of_epoch(start), position, cursors)]
        with suppress(LostTouch):
            self._board.post(f"marks/{self._options.site}", self._marks)

    def places_before(self, here: Start) -> dict[int, Bookmark]:
        """Where the lanes stood at the latest marks. One that lies at the position may not have been posted yet."""
        name, slots_a_mark = self._name_of_epoch(here), STEPS_A_MARK * self._rank_info.world_size
        since = (here.position - 1) // slots_a_mark * slots_a_mark

        def latest(marks: list[_Mark]) -> _Mark:
            return next((mark for mark in marks[::-1] if mark[0] == name and mark[1] < here.position), ("", -1, {}))

        # A state may be asked for at every step, so the store is asked only until all have posted this mark.
        if min((latest(marks)[1] for marks in self._heard), default=-1) < since:
            with suppress(LostTouch):
                self._heard = list(self._board.notes(f"marks/{self._options.site}", 0).values())
        return {lane: place for marks in self._heard for lane, place in bookmarks(latest(marks)[2]).items()}

    @cached_property
    def _board(self) -> Channel:
        """For notes that must not depend on which other loaders a rank has used."""
        return Channel(self._rank_info, self._options.group, "", self._options.timeout)

    def _topic(self, epoch: int | None) -> str:
        group = self._options.group.group_name if self._options.group else ""
        return f"began/{group}/{self._name_of(Start(0))}/{epoch}"

    def _name_of_epoch(self, start: Start) -> str:
        return self._name_of(Start(start.epoch, self._weighed_at, carried=start.carried))

    def _name_of(self, start: Start) -> str:
        return self._identity.state(start)["check"]

    def _open(self) -> Channel:
        if self._channel is None:
            self._channel = Channel(
                self._rank_info, self._options.group, self._name_of(Start(0)), self._options.timeout
            )
        return self._channel


def _difference(one: IdentityFields, other: IdentityFields) -> str | None:
    """The first thing in which two ranks' streams differ, in words."""
    nothing: RecipeLine = ("", "nothing", {})
    for (_, verb, arguments), (_, other_verb, others) in zip_longest(one["recipe"], other["recipe"], fillvalue=nothing):
        if verb != other_verb:
            return f"one has {verb} where the other has {other_verb}"
        for name in arguments | others:
            if arguments.get(name) != others.get(name):
                return f"their {verb} has {name}={arguments.get(name)!r} and {name}={others.get(name)!r}"
    if [data[2] for data in one["data"].values()] != [data[2] for data in other["data"].values()]:
        return "they opened different data"
    return None if one["lanes"] == other["lanes"] else f"they have {one['lanes']} and {other['lanes']} lanes"
