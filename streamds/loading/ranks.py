"""Who this rank is, and how it talks to the others.

Ranks leave small notes in the key-value store behind their process group. That needs no GPU, cannot be confused with
the training job's own collectives, and lets a rank wait for a note with a time limit.
"""

import contextlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from streamds.arguments import whole_number
from streamds.errors import StreamdsError

_LONGEST_WAIT = 600.0
_LONGEST_LINGER = 30.0

_channels_opened: Counter[str] = Counter()


def _distributed() -> Any:
    """torch.distributed if it is initialised, which it cannot be before torch is imported."""
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None


def in_job() -> bool:
    """Whether this process has others that it takes steps with."""
    return _default_rank(None).world_size > 1


class RankInfo(NamedTuple):
    rank: int
    world_size: int

    @classmethod
    def find(cls, rank: int | None = None, world_size: int | None = None, group: Any = None) -> "RankInfo":
        """As given; else by ``group``, by torch.distributed, or by torchrun's variables."""
        if rank is None or world_size is None:
            found = _default_rank(group)
            if rank is None and world_size not in (None, 1, found.world_size):
                raise StreamdsError(f"world_size={world_size!r} needs rank= too.")
            rank = (0 if world_size == 1 else found.rank) if rank is None else rank
            world_size = found.world_size if world_size is None else world_size
        rank_info = cls(whole_number("rank", rank), whole_number("world_size", world_size, 1))
        if rank_info.rank >= rank_info.world_size:
            raise StreamdsError(f"rank must be below world_size, but rank is {rank} and world_size is {world_size}.")
        return rank_info


def _default_rank(group: Any) -> RankInfo:
    if (distributed := _distributed()) is not None:
        if (rank := distributed.get_rank(group)) < 0:
            raise StreamdsError("This process is no member of the group it was given. Pass the group that holds it.")
        return RankInfo(rank, distributed.get_world_size(group))
    if group is not None:
        raise StreamdsError("group= needs torch.distributed to be initialised.")
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return RankInfo(int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else RankInfo(0, 1)


class Channel:
    """Notes between the ranks of one loader. Ranks must open their channels of one ``name`` in the same order."""

    def __init__(self, rank_info: RankInfo, group: Any, name: str, purpose: str, timeout: float | None) -> None:
        distributed = _distributed()
        if distributed is None or _default_rank(group) != rank_info:
            reason = (
                "torch.distributed is not initialised. Call init_process_group first"
                if distributed is None
                else f"its process group is not one of {rank_info.world_size} ranks with this as rank "
                f"{rank_info.rank}. Pass the data-parallel group as group="
            )
            raise StreamdsError(f"This loader needs to reach the other ranks, but {reason}; or {purpose}.")
        group = group or distributed.group.WORLD
        self.rank_info = rank_info
        self._hosts_store = distributed.get_rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._store = distributed.distributed_c10d._get_process_group_store(group)
        self._timeout = timeout or min(self._store.timeout.total_seconds(), _LONGEST_WAIT)
        name = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{group.group_name}/{name}"
        _channels_opened[name] += 1
        self._prefix = f"streamds/{name}/{_channels_opened[name]}"
        self._exchanges = 0

    def post(self, topic: str, note: Any) -> None:
        self._call(self._store.set, self._key(topic, self.rank_info.rank), json.dumps(note))

    def notes(self, topic: str, needed: int) -> dict[int, Any]:
        """The latest note of every rank if all have one, else that of rank ``needed`` if it has."""
        for ranks in (range(self.rank_info.world_size), [needed]):
            keys = [self._key(topic, rank) for rank in ranks]
            if self._call(self._store.check, keys):
                return dict(zip(ranks, map(json.loads, self._call(self._store.multi_get, keys)), strict=True))
        return {}

    def wait(self, is_done: Callable[[], bool], what: str, timeout: float | None = None) -> None:
        deadline, pause = time.monotonic() + min(timeout or self._timeout, self._timeout), 0.0005
        while not is_done():
            if time.monotonic() > deadline:
                raise StreamdsError(
                    f"Rank {self.rank_info.rank} waited {self._timeout:g} s for {what}. Every rank must build the same "
                    "loader and use it in step with the others. If a rank is only slow, raise timeout=."
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.02)

    def exchange(self, note: Any, what: str) -> list[Any]:
        """Every rank's note. Two keys serve in turn: no rank gets two exchanges ahead of another."""
        self._exchanges += 1
        topic, ranks = f"exchange{self._exchanges % 2}", range(self.rank_info.world_size)
        self.post(topic, [self._exchanges, note])
        found: dict[int, Any] = {}

        def all_found() -> bool:
            posted = self.notes(topic, self.rank_info.rank)
            found.update({rank: note for rank, (number, note) in posted.items() if number == self._exchanges})
            return len(found) == len(ranks)

        self.wait(all_found, what)
        self.post("heard", self._exchanges)
        self.linger(lambda: sum(heard >= self._exchanges for heard in self.notes("heard", 0).values()))
        return [found[rank] for rank in ranks]

    def linger(self, count_done: Callable[[], int]) -> None:
        """The process that serves the store gives slower ranks a while to read it, in case it is about to exit."""
        if self._hosts_store:
            with contextlib.suppress(StreamdsError):
                self.wait(lambda: count_done() == self.rank_info.world_size, "the others", _LONGEST_LINGER)

    def _key(self, topic: str, rank: int) -> str:
        return f"{self._prefix}/{topic}/{rank}"

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except RuntimeError as error:
            raise StreamdsError(f"Rank {self.rank_info.rank} lost touch with the other ranks: {error}") from error


class Agreement:
    """What the ranks know of the lengths of lanes in one epoch. Each fact stays true, so stale notes do no harm."""

    def __init__(self, channel: Channel, topic: str) -> None:
        self._channel, self._topic = channel, topic
        self._known: dict[int, tuple[int, bool]] = {}  # Lane: it has at least so many items; and whether no more.
        self._mine: dict[int, tuple[int, bool]] = {}
        self._finished: set[int] = set()

    def tell(self, lane: int, at_least: int, ended: bool) -> None:
        if (at_least, ended) > self._mine.get(lane, (0, False)):
            self._mine[lane] = at_least, ended
            self._post(finished=False)

    def has(self, lane: int, number: int, rank: int) -> bool:
        """Whether a lane has an item, which ``rank`` reads and will tell."""

        def is_settled() -> bool:
            at_least, ended = self._known.get(lane, (0, False))
            return ended or number < at_least

        if not is_settled():
            self._channel.wait(
                lambda: self._listen(rank) and is_settled(), f"rank {rank} to say if it has a next batch"
            )
        return number < self._known[lane][0]

    def finish(self) -> None:
        self._post(finished=True)

    def linger(self) -> None:
        self._channel.linger(lambda: self._listen(0) and len(self._finished))

    def _post(self, finished: bool) -> None:
        self._channel.post(self._topic, [finished, list(self._mine.items())])

    def _listen(self, rank: int) -> bool:
        notes = self._channel.notes(self._topic, rank)
        for teller, (finished, facts) in notes.items():
            if finished:
                self._finished.add(teller)
            for lane, (at_least, ended) in facts:
                self._known[lane] = max(self._known.get(lane, (0, False)), (at_least, ended))
        return bool(notes)
