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

from streamds.concurrency.waiting import Wait
from streamds.errors import StreamdsError
from streamds.loading.ranks import RankInfo, can_reach, torch_distributed

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_LONGEST_WAIT = 600.0
_LONGEST_LINGER = 30.0

_channels_opened: Counter[str] = Counter()


class Channel:
    """Notes in JSON. Each rank has one note on a topic, and a new one replaces it.

    Ranks must open their channels of one ``name`` in the same order. ``way_out`` is what the user can do instead if
    the other ranks cannot be reached.
    """

    def __init__(
        self, rank_info: RankInfo, group: "ProcessGroup | None", name: str, way_out: str, timeout: float | None
    ) -> None:
        distributed = torch_distributed()
        if distributed is None or not can_reach(rank_info, group):
            reason = (
                "torch.distributed is not initialised. Call init_process_group first"
                if distributed is None
                else f"its process group is not one of {rank_info.world_size} ranks with this as rank "
                f"{rank_info.rank}. Pass the data-parallel group as group="
            )
            raise StreamdsError(f"This loader needs to reach the other ranks, but {reason}; or {way_out}.")
        group = group or distributed.group.WORLD
        self.rank_info = rank_info
        self._hosts_store = distributed.get_rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._store = distributed.distributed_c10d._get_process_group_store(group)
        self._timeout = timeout or min(self._store.timeout.total_seconds(), _LONGEST_WAIT)
        # The store outlives a restart of the job and a loader, so neither may find the notes of an earlier one.
        name = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{group.group_name}/{name}"
        _channels_opened[name] += 1
        self._prefix = f"streamds/{name}/{_channels_opened[name]}"
        self._exchanges = 0

    def post(self, topic: str, note: object) -> None:
        with self._in_touch():
            self._store.set(self._key(topic, self.rank_info.rank), json.dumps(note))

    def notes(self, topic: str, needed: int) -> dict[int, Any]:
        """The latest note of every rank if all have one, else that of rank ``needed`` if it has."""
        for ranks in (range(self.rank_info.world_size), [needed]):
            keys = [self._key(topic, rank) for rank in ranks]
            with self._in_touch():
                if self._store.check(keys):
                    return dict(zip(ranks, map(json.loads, self._store.multi_get(keys)), strict=True))
        return {}

    def wait(self, is_done: Callable[[], bool], what: str, timeout: float | None = None) -> None:
        rank, seconds = self.rank_info.rank, min(timeout or self._timeout, self._timeout)
        deadline, pause = time.monotonic() + seconds, 0.0005
        with Wait(lambda waited: f"Rank {rank} has waited {waited} for {what}, and gives up at {seconds:g} s."):
            while not is_done():
                if time.monotonic() > deadline:
                    raise StreamdsError(
                        f"Rank {rank} waited {seconds:g} s for {what}. Every rank must build the same "
                        "loader and use it in step with the others. If a rank is only slow, raise timeout=."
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
        self.linger(lambda: sum(heard >= self._exchanges for heard in self.notes("heard", 0).values()))
        return [found[rank] for rank in ranks]

    def linger(self, count_done: Callable[[], int]) -> None:
        """The process that serves the store gives slower ranks a while to read it, in case it is about to exit."""
        if self._hosts_store:
            with contextlib.suppress(StreamdsError):
                self.wait(lambda: count_done() == self.rank_info.world_size, "the others", _LONGEST_LINGER)

    def _key(self, topic: str, rank: int) -> str:
        return f"{self._prefix}/{topic}/{rank}"

    @contextlib.contextmanager
    def _in_touch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise StreamdsError(f"Rank {self.rank_info.rank} lost touch with the other ranks: {error}") from error
