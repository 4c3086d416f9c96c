"""Byte ranges as requests: neighbours joined, fetched ahead of need, delivered in order."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from streamds.concurrency.ordered import ordered_map
from streamds.storage.backend import Backend
from streamds.storage.faults import Fault, Kind
from streamds.storage.retry import Call

LARGEST_JOIN = 4 << 20
BYTES_AHEAD = 32 << 20
REQUESTS_AHEAD = 256


class Range(NamedTuple):
    """Bytes ``start`` to ``stop`` of a file.

    ``check`` says whether they are right, and may be called from any thread. ``key`` names their contents by its
    ``repr``, among all files of the store. Only ranges that have one are cached.
    """

    name: str
    start: int
    stop: int
    check: Callable[[memoryview], bool] | None = None
    key: object = None

    def accepts(self, data: memoryview) -> bool:
        return len(data) == self.stop - self.start and (self.check is None or bool(self.check(data)))


@dataclass
class Request:
    """One stretch of one file, which holds all of ``parts``."""

    name: str
    start: int
    stop: int
    parts: list[Range]

    @property
    def size(self) -> int:
        return self.stop - self.start

    def absorb(self, part: Range, largest: int) -> bool:
        """Takes in a part that lies close enough. Says whether it did."""
        last = self.parts[-1]
        gap = max(part.start - self.stop, self.start - part.stop)
        # A gap is fetched for nothing, so it must be small beside what is wanted on either side of it.
        bearable = 1024 + (last.stop - last.start + part.stop - part.start) // 16
        start, stop = min(self.start, part.start), max(self.stop, part.stop)
        if part.name != self.name or gap > bearable or stop - start > largest:
            return False
        self.start, self.stop = start, stop
        self.parts.append(part)
        return True

    def download(self, backend: Backend, path: str) -> list[memoryview]:
        if not 0 <= self.start <= self.stop:
            raise Fault(Kind.PERMANENT, f"bytes {self.start} to {self.stop} are no range")
        return self.cut(backend.get(path, self.start, self.stop) if self.size else b"")

    def cut(self, data: bytes) -> list[memoryview]:
        """The checked parts of what was fetched."""
        whole = memoryview(data)
        views = [whole[part.start - self.start : part.stop - self.start] for part in self.parts]
        for part, view in zip(self.parts, views, strict=True):
            if len(view) < part.stop - part.start:
                raise Fault(Kind.DAMAGED, f"it ends before byte {part.stop}")
            if not part.accepts(view):
                raise Fault(Kind.DAMAGED, f"bytes {part.start} to {part.stop} fail their check")
        return views


def join(ranges: Iterable[Range], largest: int = LARGEST_JOIN) -> Iterator[Request]:
    request = None
    for part in ranges:
        if request is None or not request.absorb(part, largest):
            if request is not None:
                yield request
            request = Request(part.name, part.start, part.stop, [part])
    if request is not None:
        yield request


def read_ahead(
    requests: Iterator[Request], start: Callable[[Request], Call[list[memoryview]]]
) -> Generator[memoryview, None, None]:
    """The parts of all requests. Fetching begins now, and ends when the generator is closed or dropped."""

    def has_room(ahead: Sequence[Request]) -> bool:
        return len(ahead) < REQUESTS_AHEAD and sum([each.stop - each.start for each in ahead]) < BYTES_AHEAD

    fetched = ordered_map(start, requests, has_room, eager=True)
    return (part for _, parts in fetched for part in parts)
