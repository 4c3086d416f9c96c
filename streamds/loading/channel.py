"""How the ranks of one loader talk to each other.

They leave small notes in the key-value store behind their process group. That needs no GPU, cannot be confused with
the training job's own collectives, and lets a rank wait for a note with a time limit.
"""

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from streamds.concurrency.job import job_prefix, torch_distributed
from streamds.concurrency.waiting import Wait
from streamds.errors import StreamdsError
from streamds.loading.ranks import RankInfo

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_LONGEST_WAIT = 600.0
_LONGEST_LINGER = 30.0
_SLOW_RANK = "Every rank must build the same loader and use it in step with the others."

_channels_opened: Counter[str] = Counter()


class LostTouch(StreamdsError):
    """The store does not answer, as when the process that served it has ended."""


class Channel:
    """Notes in JSON. Each rank has one note on a topic, and a new one replaces it.

    The store outlives a loader, so ranks must open their channels of one ``name`` in the same order, and each has notes
    of its own. All channels with no name have the same notes. Open one only if ``can_reach`` says so.
    """

    def __init__(self, rank_info: RankInfo, group: "ProcessGroup | None", name: str, timeout: float | None) -> None:
        distributed = torch_distributed()
        assert distributed is not None
        group = group or distributed.group.WORLD
        self.rank_info = rank_info
        self._hosts_store = distributed.get_rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._store = distributed.distributed_c10d._get_process_group_store(group)
        self.timeout = timeout or min(self._store.timeout.total_seconds(), _LONGEST_WAIT)
        self._name = f"{group.group_name}/{name}"
        _channels_opened[self._name] += bool(name)
        self._number = _channels_opened[self._name]
        self._prefix = ""
        self._posted: dict[str, str] = {}
        self._exchanges = 0

    def give_back(self) -> None:
        """Let the next channel of this name take the place of this one, if none has been opened since."""
        if _channels_opened[self._name] == self._number:
            _channels_opened[self._name] -= 1

    def first(self, topic: str, text: str = "") -> str:
        """The text that any rank gave first on a topic. It is empty if there is none."""
        with self._in_touch():
            key = self._key(topic, 0)
            return self._store.compare_set(key, "", text).decode() if text or self._store.check([key]) else ""

    def post(self, topic: str, note: object) -> None:
        with self._in_touch():
            self._posted[topic] = json.dumps(note)
            self._store.set(self._key(topic, self.rank_info.rank), self._posted[topic])

    def notes(self, topic: str, needed: int) -> dict[int, Any]:
        """The latest note of every rank if all have one, else that of rank ``needed`` if it has."""
        for ranks in (range(self.rank_info.world_size), [needed]):
            with self._in_touch():
                keys = [self._key(topic, rank) for rank in ranks]
                if self._store.check(keys):
                    return dict(zip(ranks, map(json.loads, self._store.multi_get(keys)), strict=True))
        return {}

    def wait(
        self, is_done: Callable[[], bool], what: str, timeout: float | None = None, advice: str = _SLOW_RANK
    ) -> None:
        rank, seconds = self.rank_info.rank, min(timeout or self.timeout, self.timeout)
        deadline, pause = time.monotonic() + seconds, 0.0005
        with Wait(lambda waited: f"Rank {rank} has waited {waited} for {what}, and gives up at {seconds:g} s."):
            while not is_done():
                if time.monotonic() > deadline:
                    raise StreamdsError(
                        f"Rank {rank} waited {seconds:g} s for {what}. {advice} If a rank is only slow, raise timeout=."
                    )
                time.sleep(pause)
                pause = min(2 * pause, 0.02)

    def exchange(self, note: object, what: str, timeout: float | None = None) -> list[object]:
        """Every rank's note. Two topics, used in turn, are enough: no rank gets two exchanges ahead of another."""
        self._exchanges += 1
        topic, ranks = f"exchange{self._exchanges % 2}", range(self.rank_info.world_size)
        self.post(topic, [self._exchanges, note])
        found: dict[int, object] = {}

        def all_found() -> bool:
            posted = self.notes(topic, self.rank_info.rank)
            found.update({rank: note for rank, (number, note) in posted.items() if number == self._exchanges})
            return len(found) == len(ranks)

        try:
            self.wait(all_found, what, timeout)
        finally:
            self.post("heard", self._exchanges)
        self.linger("heard", self._exchanges)
        return [found[rank] for rank in ranks]

    def all_reached(self, topic: str, count: int) -> bool:
        """Whether every rank has posted at least this number."""
        notes = self.notes(topic, self.rank_info.rank)
        return len(notes) == self.rank_info.world_size and min(notes.values()) >= count

    def linger(self, topic: str, count: int) -> None:
        """The process that serves the store gives slower ranks a while to read it, in case it is about to exit."""
        if self._hosts_store:
            with contextlib.suppress(StreamdsError):
                self.wait(lambda: self.all_reached(topic, count), "the others", _LONGEST_LINGER)

    def _key(self, topic: str, rank: int) -> str:
        return f"{self._prefix}/{self._name}/{self._number}/{topic}/{rank}"

    @contextlib.contextmanager
    def _in_touch(self) -> Iterator[None]:
        try:
            if (prefix := job_prefix(self._store, *self.rank_info)) != self._prefix:
                self._prefix = prefix  # Any notes so far lie among those of the job's earlier start.
                for topic, note in self._posted.items():
                    self._store.set(self._key(topic, self.rank_info.rank), note)
            yield
        except RuntimeError as error:
            raise LostTouch(f"Rank {self.rank_info.rank} lost touch with the other ranks: {error}") from error
