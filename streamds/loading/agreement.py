"""How ranks agree on where an epoch ends, when only reading tells how long a lane is."""

import time
from collections.abc import Callable
from typing import NamedTuple

from streamds.loading.channel import Channel

_PEEK_SECONDS = 5.0
_PEEKED_ITEMS = 2  # A peek needs to know of its own step, and of whether another follows.


class _Length(NamedTuple):
    """What is known of a lane's length. Of two of these, the greater knows more."""

    at_least: int = 0
    is_exact: bool = False


class Agreement:
    """What the ranks know of the lengths of lanes in one epoch. Each fact stays true, so stale notes do no harm."""

    def __init__(self, channel: Channel, topic: str) -> None:
        self._channel, self._topic = channel, topic
        self._heard: dict[int, _Length] = {}  # By lane.
        self._told: dict[int, _Length] = {}
        self._finished_ranks: set[int] = set()

    def tell(self, lane: int, at_least: int, ended: bool) -> None:
        """Let the others know how far this rank has read a lane, if that is news."""
        if (at_least, ended) > self._told.get(lane, _Length()):
            self._told[lane] = _Length(at_least, ended)
            self._post(finished=False)

    def has(self, lane: int, number: int, rank: int, read: Callable[[], bool]) -> bool:
        """Whether a lane has an item. If that is not yet known, it waits for ``rank``, which reads the lane.

        That rank takes no part in a peek. So if it is silent about one of the first items, ``read`` finds out here.
        """
        began = time.monotonic()

        def is_known() -> bool:
            length = self._heard.get(lane, _Length())
            return length.is_exact or number < length.at_least

        def is_overdue() -> bool:
            return number < _PEEKED_ITEMS and time.monotonic() - began > min(_PEEK_SECONDS, self._channel.timeout / 2)

        if not is_known():
            what = f"rank {rank} to say if it has a next batch"
            self._channel.wait(lambda: (self._listen(rank) and is_known()) or is_overdue(), what)
        return number < self._heard[lane].at_least if is_known() else read()

    def finish(self) -> None:
        self._post(finished=True)

    def linger(self) -> None:
        self._channel.linger(lambda: len(self._finished_ranks) if self._listen(0) else 0)

    def _post(self, finished: bool) -> None:
        self._channel.post(self._topic, [finished, list(self._told.items())])

    def _listen(self, rank: int) -> bool:
        """Take in the others' notes. Returns whether ``rank`` has left one."""
        notes = self._channel.notes(self._topic, rank)
        for teller, (finished, lengths) in notes.items():
            if finished:
                self._finished_ranks.add(teller)
            for lane, length in lengths:
                self._heard[lane] = max(self._heard.get(lane, _Length()), _Length(*length))
        return bool(notes)
