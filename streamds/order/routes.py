"""A route is what one lane reads: it turns the lane's positions into positions in pieces of sources."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from streamds.order.lattice import Lattice
from streamds.order.quotas import ENDLESS, Schedule
from streamds.order.windows import SourceShuffle

Turn = tuple[int, ...]  # Which pass this is, for each repetition from the outermost in.


def without_first_passes(turn: Turn) -> Turn:
    """Without trailing zeros, so that the first pass is the same however many repetitions enclose it."""
    while turn and turn[-1] == 0:
        turn = turn[:-1]
    return turn


class Piece(NamedTuple):
    """Positions [low, high) of the run order of one pass over a source."""

    source: str
    shuffle: SourceShuffle | None
    turn: Turn
    low: int
    high: int

    @property
    def plain_turn(self) -> Turn:
        return without_first_passes(self.turn)


class Place(NamedTuple):
    """How far a lane has come in a source."""

    piece: Piece
    done: int
    left: int
    cursor: Mapping[str, object] | None = None  # In a source of unknown length. Then only ``piece.turn`` counts too.
    is_sliced: bool = False  # A slice passes its places on so. Then just ``left`` rows are read, not the whole piece.
    spare: tuple[int, ...] = ()  # The ``low`` and ``high`` of more of this pass, to be read after the piece.

    def to_json(self) -> list[object]:
        piece = self.piece
        shuffle = piece.shuffle and piece.shuffle.to_json()
        fields: list[object] = [shuffle, list(piece.turn), piece.low, piece.high, self.done, self.left]
        if self.spare:
            return [*fields, None, list(self.spare)]
        return fields if self.cursor is None else [*fields, self.cursor]

    @classmethod
    def from_json(cls, source: str, fields: list[Any]) -> "Place":
        shuffle, turn, low, high, done, left, cursor, spare, *_ = *fields, None, None
        piece = Piece(source, shuffle and SourceShuffle(*shuffle), tuple(turn), low, high)
        return cls(piece, done, left, cursor, spare=tuple(spare or ()))


Located = tuple[Piece, np.ndarray, np.ndarray]  # A piece, positions in it, and their slots.


class Route:
    """The stored rows that one lane reads, in order."""

    length: int

    def locate(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Located]:
        """Split rising ``positions`` by piece. Each position's slot travels with it, to restore the order by."""
        raise NotImplementedError

    def places(self, position: int) -> dict[str, Place]:
        """How far each source has been read before ``position``."""
        raise NotImplementedError


@dataclass
class Stretch(Route):
    """Consecutive positions of one piece, from ``start`` on."""

    piece: Piece
    start: int
    length: int

    def locate(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Located]:
        yield self.piece, positions + self.start, slots

    def places(self, position: int) -> dict[str, Place]:
        return {self.piece.source: Place(self.piece, self.start + position, self.length - position)}


class Passes(Route):
    """``head``, then further passes whose sizes go round ``sizes``. Later passes are made when they are reached."""

    def __init__(self, head: Route, sizes: Sequence[int], later: Callable[[int], Route], length: int) -> None:
        self.head, self._later, self.length = head, later, length
        self._starts = [0, *accumulate(sizes)]
        self._made: tuple[int, Route] | None = None

    def locate(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Located]:
        done = 0
        while done < len(positions):
            route, start = self._pass_at(int(positions[done]))
            stop = int(np.searchsorted(positions, start + route.length))
            yield from route.locate(positions[done:stop] - start, slots[done:stop])
            done = stop

    def places(self, position: int) -> dict[str, Place]:
        # The pass of the last row read: a finished pass is a place, one not yet begun may not exist.
        route, start = self._pass_at(position - 1)
        return route.places(position - start)

    def _pass_at(self, position: int) -> tuple[Route, int]:
        if position < self.head.length:
            return self.head, 0
        rounds, within = divmod(position - self.head.length, self._starts[-1])
        index = bisect_right(self._starts, within) - 1
        number = rounds * (len(self._starts) - 1) + index
        if self._made is None or self._made[0] != number:
            self._made = number, self._later(number)
        return self._made[1], position - within + self._starts[index]


class Portions(Passes):
    """So many passes of any sizes, where ``start`` gives the position at which each begins."""

    def __init__(self, passes: int, start: Callable[[int], int], make: Callable[[int], Route]) -> None:
        super().__init__(make(0), (), make, start(passes))
        self._passes, self._start = range(passes), start

    def _pass_at(self, position: int) -> tuple[Route, int]:
        number = max(bisect_right(self._passes, position, key=self._start) - 1, 0)
        return self._later(number), self._start(number)


class Extended(Passes):
    """A stretch to the end of its piece, and then positions [low, high) of the same pass."""

    def __init__(self, head: Stretch, low: int, high: int) -> None:
        tail = Stretch(head.piece._replace(low=low, high=high), 0, high - low)
        super().__init__(head, [tail.length], lambda _: tail, head.length + tail.length)
        self._spare = low, high

    def places(self, position: int) -> dict[str, Place]:
        spare = self._spare if position <= self.head.length else ()
        return {name: place._replace(spare=spare) for name, place in super().places(position).items()}


class Interleaving(Route):
    """Positions [start, start + length) of a schedule, whose sources read ``routes`` from their beginnings."""

    def __init__(
        self, routes: Sequence[Route], schedule: Schedule | Lattice, start: int = 0, length: int = ENDLESS
    ) -> None:
        self._routes, self._schedule, self._start = routes, schedule, start
        self.length = min(length, schedule.length - start)
        self._first = schedule.counts_before(start)

    def locate(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Located]:
        low = int(positions[0])
        counts, turns = self._schedule.between(self._start + low, self._start + int(positions[-1]) + 1)
        asked = positions - low
        owners = turns[asked]
        for source in np.unique(owners):
            mine = np.flatnonzero(owners == source)
            draws = np.searchsorted(np.flatnonzero(turns == source), asked[mine])
            yield from self._routes[source].locate(draws + (counts[source] - self._first[source]), slots[mine])

    def places(self, position: int) -> dict[str, Place]:
        counts = self._schedule.counts_before(self._start + position) - self._first
        places: dict[str, Place] = {}
        for route, count in zip(self._routes, counts.tolist(), strict=True):
            places |= route.places(count)
        return places
