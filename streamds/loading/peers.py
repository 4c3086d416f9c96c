"""What a loader learns of the other ranks: whether they run the same stream, and how far they have come.

A rank may look at one batch by itself. So nothing here waits for another rank before a loop has gone past such a peek.
"""

import inspect
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any, TypeAlias

from streamds.concurrency.processes import may_have_children
from streamds.errors import StreamdsError
from streamds.hashing import derive
from streamds.loading.agreement import Agreement
from streamds.loading.channel import Channel, LostTouch
from streamds.loading.options import Options
from streamds.loading.ranks import RankInfo, can_reach
from streamds.loading.state import Bookmark, Identity, IdentityFields, Start, bookmarks

STEPS_A_MARK = 64  # Where only reading finds a lane's place, its rank posts that place after every so many steps.
_MARKS_KEPT = 4  # Ranks may be this many marks apart.
_ALONE_SECONDS = 120.0  # Rank 0 waits no longer for the others to begin. They wait longer, as it may be saving a model.
_ALONE = "To read all rows on one rank, as in `if rank == 0: evaluate()`, use sds.Loader(stream, world_size=1)."

_Mark: TypeAlias = tuple[str, int, Mapping[Any, Bookmark]]  # An epoch's name, a position, and a rank's lanes there.

_built: Counter[int] = Counter()


def building_site() -> str:
    """A name for what is being built, which every rank that comes to the same lines of the program gives it too."""
    lines, frame = [], inspect.currentframe()
    while frame is not None:
        lines.append([frame.f_code.co_name, frame.f_lineno])
        frame = frame.f_back
    _built[site := derive(lines)] += 1
    return f"{site}/{_built[site]}"


class Peers:
    """The other ranks of one loader. ``options.site`` is None where each rank is meant to go its own way."""

    def __init__(self, options: Options, rank_info: RankInfo, identity: Identity) -> None:
        self._options, self._rank_info, self._identity = options, rank_info, identity
        self._channel: Channel | None = None
        self._agreements: dict[str, Agreement] = {}
        self._is_peek = True  # Nothing has happened yet that all ranks must take part in.
        self._roll: str | None = None  # The topic on which all ranks have yet to be heard in this loop.
        self._marks: list[_Mark] = []
        self._heard: list[list[_Mark]] = []  # Each rank's.

    def adopt(self, options: Options, rank_info: RankInfo, identity: Identity) -> None:
        self._options, self._rank_info, self._identity = options, rank_info, identity

    @property
    def in_touch(self) -> bool:
        """A ``DataLoader``'s worker has only a copy of its parent's connection, which it must not use."""
        is_shared = self._rank_info.world_size > 1 and self._options.site is not None
        return is_shared and can_reach(self._rank_info, self._options.group) and may_have_children()

    def begin_loop(self, epoch: int) -> None:
        """Refuse a stream that is not the other ranks', and let them know that this rank reads the epoch."""
        if self.in_touch:
            # Under "keep", ranks that resume from states of their own may be in different epochs.
            self._roll = "began" if self._options.uneven == "keep" else f"began {epoch}"
            with suppress(LostTouch):
                self.require_same_stream()
                for topic in {"began", self._roll}:
                    self._open().post(topic, True)

    def require_same_stream(self) -> None:
        """Of two ranks that differ, the later to come finds out at once, and the earlier when it next asks."""
        fields, channel = self._identity.fields, self._open()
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

    def call_roll(self, is_due: bool, has_moved_on: bool = False, any_epoch: bool = False) -> None:
        """Make sure that the other ranks read their shares of the epoch.

        Args:
            is_due: The epoch ends, so wait for them.
            has_moved_on: This rank has left an epoch early. If the others read this stream too, so must they have.
            any_epoch: The epoch has one step, so that a peek on one rank ends it.
        """
        self._is_peek = False
        if self._roll is None:
            return
        channel, (rank, world_size) = self._open(), self._rank_info
        topic = "began" if any_epoch else self._roll

        def all_began() -> bool:
            return len(channel.notes(topic, rank)) == world_size

        # The process that serves the store ends only after its own roll call, so there is nothing to ask once it has.
        with suppress(LostTouch):
            if is_due or (has_moved_on and channel.notes("began", (rank + 1) % world_size)):
                what = (
                    "every rank to loop over this loader, in the same epoch, since each gets only a share of the rows"
                )
                seconds = self._options.timeout or (_ALONE_SECONDS if rank == 0 else None)
                channel.wait(lambda: all_began() or bool(self.require_same_stream()), what, seconds, _ALONE)
            elif not all_began():
                return
        self._roll = None

    def end_loop(self) -> None:
        """After a mere peek, leave no trace that would pair this rank's next loader with the wrong one of another's."""
        if self._is_peek and self._channel is not None:
            with suppress(LostTouch):
                for topic in self._agreements:
                    self._channel.post(topic, [False, []])
            self._channel.give_back()
            self._channel, self._agreements = None, {}

    def exchange(self, note: object, what: str, timeout: float | None) -> list[object]:
        self._is_peek = False
        return self._open().exchange(note, what, timeout)

    def agreement(self, start: Start) -> Agreement | None:
        """The latest is kept, since what the ranks have learnt of an epoch still holds when it begins again."""
        if not can_reach(self._rank_info, self._options.group):
            return None
        # Ranks that each went on from a state of their own agree on when the recipe changed, but not on all places.
        topic = self._name_of(Start(start.epoch, start.carried.batches if start.carried else 0))
        if topic not in self._agreements:
            self._agreements = {topic: Agreement(self._open(), topic)}
        return self._agreements[topic]

    def post_mark(self, start: Start, position: int, cursors: Mapping[int, Bookmark]) -> None:
        self._marks = [*self._marks[1 - _MARKS_KEPT :], (self._name_of_epoch(start), position, cursors)]
        with suppress(LostTouch):
            self._open().post("marks", self._marks)

    def places_before(self, here: Start) -> dict[int, Bookmark]:
        """Where the lanes stood at the latest marks. One that lies at the position may not have been posted yet."""
        name, slots_a_mark = self._name_of_epoch(here), STEPS_A_MARK * self._rank_info.world_size
        since = (here.position - 1) // slots_a_mark * slots_a_mark

        def latest(marks: list[_Mark]) -> _Mark:
            return next((mark for mark in marks[::-1] if mark[0] == name and mark[1] < here.position), ("", -1, {}))

        # A state may be asked for at every step, so the store is asked only until all have posted this mark.
        if self._channel is not None and min((latest(marks)[1] for marks in self._heard), default=-1) < since:
            with suppress(LostTouch):
                self._heard = list(self._channel.notes("marks", 0).values())
        return {lane: place for marks in self._heard for lane, place in bookmarks(latest(marks)[2]).items()}

    def _name_of_epoch(self, start: Start) -> str:
        return self._name_of(Start(start.epoch, carried=start.carried))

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
    for lines in zip_longest(one["recipe"], other["recipe"], fillvalue=("", "nothing", {})):
        (_, verb, arguments), (_, other_verb, others) = lines
        if verb != other_verb:
            return f"one has {verb} where the other has {other_verb}"
        for name in arguments | others:
            if arguments.get(name) != others.get(name):
                return f"their {verb} has {name}={arguments.get(name)!r} and {name}={others.get(name)!r}"
    if [data[2] for data in one["data"].values()] != [data[2] for data in other["data"].values()]:
        return "they opened different data"
    return None if one["lanes"] == other["lanes"] else f"they have {one['lanes']} and {other['lanes']} lanes"
