"""The stored rows that an epoch reads, as a tree of sources, slices, repetitions and mixtures of known counts.

A layout is plain data. States keep it, so that a later run can find each source's place under another recipe. So what
a kind of layout reads never changes: other arithmetic is a new kind.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError
from streamds.order.lanes import Cut
from streamds.order.lattice import ending_after, endless_lattice, exact_lattice, seat_of
from streamds.order.quotas import ENDLESS, Schedule, quotas
from streamds.order.routes import Extended, Interleaving, Passes, Piece, Place, Portions, Route, Stretch, Turn
from streamds.order.windows import SourceShuffle

Places = Mapping[str, Place]


class LaneRange(NamedTuple):
    """One lane's positions [start, stop) in a layout of which all lanes together read [0, end).

    Under ``take(10)`` on 2 lanes, lane 1 has ``LaneRange(start=5, stop=10, end=10)``, however long the layout is.
    """

    start: int
    stop: int
    end: int

    @property
    def length(self) -> int:
        return ENDLESS if self.stop == ENDLESS else self.stop - self.start

    def moved(self, move: Callable[[int], int]) -> "LaneRange":
        """The same range among an inner layout's positions, to which ``move`` leads."""
        return LaneRange(*map(move, self))


class Layout:
    """A sequence of stored rows, from which the route of any lane can be worked out."""

    @property
    def count(self) -> int:
        raise NotImplementedError

    @property
    def sources(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def period(self) -> int:
        """How many positions it takes to pass over every source once."""
        return self.count

    def cut(self, own: LaneRange, turn: Turn) -> Route:
        """The route over exactly these positions."""
        raise NotImplementedError

    def spread(self, own: LaneRange, turn: Turn) -> Route:
        """A route of that length, where it matters only that the lanes read [0, end) between them.

        With 10 rows, 2 passes and 2 lanes, ``cut`` gives lane 0 the whole first pass. This gives it 0 to 4 of both.
        """
        return self.cut(own, turn)

    def lane(self, lane: int, cut: Cut, turn: Turn) -> Route:
        return self.spread(LaneRange(*cut.share(self.count, lane), self.count), turn)

    def go_on(self, places: Places, lane: int, lanes: int, turn: Turn, steps: int) -> Route:
        """A lane's route for the rest of an epoch in which another layout had brought its sources to ``places``.

        That took so many ``steps``, each of one batch from every lane.
        """
        raise NotImplementedError

    def to_json(self) -> list[object]:
        raise NotImplementedError

    @staticmethod
    def from_json(fields: list[Any]) -> "Layout":
        match fields:
            case ["rows", name, count, shuffle]:
                return SourcePass(name, count, shuffle and SourceShuffle(*shuffle))
            case ["sliced", inner, start, stop]:
                return Sliced(Layout.from_json(inner), start, stop)
            case ["repeated", inner, times]:
                return Repeated(Layout.from_json(inner), times)
            case ["mixed", parts, weights, *rest]:
                return Mixed(tuple(map(Layout.from_json, parts)), weights and tuple(weights), *rest)
        raise ValueError(f"unknown layout {fields!r}")


def pass_reached(places: Places, sources: tuple[str, ...], depth: int) -> int:
    """The pass that a repetition enclosed by ``depth`` others had come to."""
    turns = [places[name].piece.turn for name in sources if name in places]
    return max((turn[depth] for turn in turns if len(turn) > depth), default=0)


def cannot_go_on(verb: str) -> StreamdsError:
    return StreamdsError(
        f"allow_changes cannot keep the sources' places under {verb}, which counts over the whole stream. "
        "Leave it out and stop the loop yourself."
    )


@dataclass(frozen=True)
class SourcePass(Layout):
    """One pass over one source."""

    name: str
    rows: int
    shuffle: SourceShuffle | None

    @property
    def count(self) -> int:
        return self.rows

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name,)

    def cut(self, own: LaneRange, turn: Turn) -> Route:
        piece = own
        if self.shuffle is not None and not self.shuffle.fixed and 0 < own.end < self.rows:
            # In part of a shuffled pass each lane begins a full-sized piece, so that it samples whole windows.
            # Of 100 rows, take(10) on 2 lanes reads positions 0 to 4 and 50 to 54.
            piece = own.moved(lambda edge: edge * self.rows // own.end)
        return Stretch(Piece(self.name, self.shuffle, turn, piece.start, piece.stop), 0, own.length)

    def go_on(self, places: Places, lane: int, lanes: int, turn: Turn, steps: int) -> Route:
        if self.name not in places:
            return self.lane(lane, Cut(lanes), turn)
        piece, done, left, _, is_sliced, spare = places[self.name]
        stretch = Stretch(piece, done, left if is_sliced else piece.high - piece.low - done)
        return Extended(stretch, *spare) if spare and not is_sliced else stretch

    def to_json(self) -> list[object]:
        return ["rows", self.name, self.rows, self.shuffle and self.shuffle.to_json()]


@dataclass(frozen=True)
class Sliced(Layout):
    """Positions [start, stop) of another layout."""

    inner: Layout
    start: int
    stop: int

    @property
    def count(self) -> int:
        stop = min(self.stop, self.inner.count)
        return ENDLESS if stop == ENDLESS else max(0, stop - self.start)

    @property
    def sources(self) -> tuple[str, ...]:
        return self.inner.sources

    @property
    def period(self) -> int:
        return self.inner.period

    def cut(self, own: LaneRange, turn: Turn) -> Route:
        start = min(self.start, self.inner.count)
        return self.inner.cut(own.moved(lambda edge: min(start + edge, ENDLESS)), turn)

    def spread(self, own: LaneRange, turn: Turn) -> Route:
        return (self.cut if self.start else self.inner.spread)(own, turn)

    def lane(self, lane: int, cut: Cut, turn: Turn) -> Route:
        inner, start = self.inner, self.start
        while isinstance(inner, Sliced):
            start, inner = start + inner.start, inner.inner
        if isinstance(inner, Mixed) and inner.is_staggered and cut.lanes > 1 and 0 < self.count < ENDLESS:
            return inner.dealt(start, start + self.count, lane, cut, turn)
        return super().lane(lane, cut, turn)

    def go_on(self, places: Places, lane: int, lanes: int, turn: Turn, steps: int) -> Route:
        if not any(name in places for name in self.sources):
            return self.lane(lane, Cut(lanes), turn)
        # The places lie past the slice's start, and say how much of each source's present pass it still holds.
        inside = {name: places[name]._replace(is_sliced=True) for name in self.sources if name in places}
        route = self.inner.go_on(inside, lane, lanes, turn, steps)
        low, high = Cut(lanes).share(self.count, lane)
        route.length = min(route.length, high - low if self.count < self.inner.count == ENDLESS else self.count)
        return route

    def to_json(self) -> list[object]:
        return ["sliced", self.inner.to_json(), self.start, self.stop]


def split_take(layout: Layout) -> tuple[Layout, int]:
    """The layout inside a final take, and the take's count."""
    if isinstance(layout, Sliced) and not layout.start:
        return layout.inner, layout.stop
    return layout, ENDLESS


@dataclass(frozen=True)
class Repeated(Layout):
    """Several passes over another layout, or passes without end."""

    inner: Layout  # Finite.
    times: int | None = None

    @property
    def count(self) -> int:
        if self.times is None:
            return ENDLESS if self.inner.count else 0
        return min(self.inner.count * self.times, ENDLESS)

    @property
    def sources(self) -> tuple[str, ...]:
        return self.inner.sources

    @property
    def period(self) -> int:
        return self.inner.count

    def cut(self, own: LaneRange, turn: Turn) -> Route:
        size = self.inner.count
        if size == 0:
            return self.inner.cut(LaneRange(0, 0, 0), (*turn, 0))

        def part(number: int) -> Route:
            return self.inner.cut(own.moved(lambda edge: min(max(edge - number * size, 0), size)), (*turn, number))

        first = own.start // size
        return Passes(part(first), [size], lambda later: part(first + 1 + later), own.length)

    def spread(self, own: LaneRange, turn: Turn) -> Route:
        """Lanes share each pass. With whole passes of their own, ranks would train on the same rows side by side.

        Of 25 positions over 10 rows on 2 lanes, lane 0 reads 5, 6 and 2 in the three passes, and lane 1 5, 4 and 3.
        """
        size = self.inner.count
        if own.end <= size or own.stop - own.start == own.end:
            return self.cut(own, turn)
        whole_passes, rest = divmod(own.end, size)

        def read_before(edge: int, passes: int) -> int:
            """Of the rows that the lanes before ``edge`` read, how many are in the first so many passes."""
            in_rest = edge * rest // own.end
            each, spare = divmod(edge - in_rest, whole_passes)  # The last whole passes take one spare row each.
            return edge if passes > whole_passes else each * passes + max(0, passes + spare - whole_passes)

        def part(number: int) -> Route:
            start, stop = (read_before(edge, number + 1) - read_before(edge, number) for edge in (own.start, own.stop))
            return self.inner.spread(LaneRange(start, stop, size if number < whole_passes else rest), (*turn, number))

        def begins(number: int) -> int:
            return read_before(own.stop, number) - read_before(own.start, number)

        return Portions(whole_passes + (rest > 0), begins, part)

    def lane(self, lane: int, cut: Cut, turn: Turn) -> Route:
        if self.times is not None:
            return super().lane(lane, cut, turn)
        return self._rotate(self.inner.lane(lane, Cut(cut.lanes), (*turn, 0)), 0, lane, cut.lanes, turn)

    def go_on(self, places: Places, lane: int, lanes: int, turn: Turn, steps: int) -> Route:
        reached = pass_reached(places, self.sources, len(turn))
        head = self.inner.go_on(places, lane, lanes, (*turn, reached), steps)
        return self._rotate(head, reached, lane, lanes, turn)

    def _rotate(self, head: Route, first: int, lane: int, lanes: int, turn: Turn) -> Route:
        """After ``head``, which is pass ``first``, pass p reads share (lane + p) mod lanes: none is favoured.

        Of a counted number of passes each lane keeps its own share, as in ``spread``.
        """
        cut = Cut(lanes)
        numbers = [(lane + first + 1 + later) % lanes for later in range(lanes)] if self.times is None else [lane]
        shares = [cut.share(self.inner.count, number) for number in numbers]

        def part(later: int) -> Route:
            return self.inner.cut(LaneRange(*shares[later % len(shares)], self.inner.count), (*turn, first + 1 + later))

        sizes = [high - low for low, high in shares]
        length = self.count if self.times is None else head.length + max(0, self.times - first - 1) * sizes[0]
        return Passes(head, sizes, part, length)

    def to_json(self) -> list[object]:
        return ["repeated", self.inner.to_json(), self.times]


@dataclass(frozen=True)
class Mixed(Layout):
    """Several layouts interleaved by one schedule."""

    parts: tuple[Layout, ...]
    weights: tuple[float, ...] | None  # None: every row once.
    until: Literal["all", "first"]
    # Lanes take their turns from a lattice, and together have the shares at every step. Else each reads a range of the
    # schedule, as only the layouts of old states do.
    is_staggered: bool = False
    # After a change, "all" waits only for tasks in their first pass. Else many changes would never let an epoch end.
    may_change_often: bool = False

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(quotas([part.count for part in self.parts], self.weights, self.until), self.weights)

    @cached_property
    def _supplies(self) -> list[Layout]:
        repeats = self.weights is not None and self.until == "all"
        return [Repeated(part) if repeats and part.count < ENDLESS else part for part in self.parts]

    @property
    def count(self) -> int:
        return self._schedule.length

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.sources)

    @property
    def period(self) -> int:
        if self.weights is None:
            return self.count
        longest = max(part.period / weight for part, weight in zip(self.parts, self.weights, strict=True))
        return int(longest * sum(self.weights)) + 1

    def cut(self, own: LaneRange, turn: Turn) -> Route:
        draws = (
            [ENDLESS] * len(self.parts) if edge == ENDLESS else self._schedule.counts_before(edge).tolist()
            for edge in own
        )
        by_part = zip(*draws, strict=True)
        routes = [supply.cut(LaneRange(*edges), turn) for supply, edges in zip(self._supplies, by_part, strict=True)]
        route = Interleaving(routes, self._schedule, own.start, own.length)
        route.length = ENDLESS if own.stop == ENDLESS else route.length
        return route

    def lane(self, lane: int, cut: Cut, turn: Turn) -> Route:
        is_dealt = self.is_staggered and cut.lanes > 1 and self.count > 0
        if self.count < ENDLESS:
            return self.dealt(0, self.count, lane, cut, turn) if is_dealt else super().lane(lane, cut, turn)
        turns = endless_lattice(self.weights or (), lane, cut.lanes) if is_dealt else self._schedule
        return Interleaving([supply.lane(lane, cut, turn) for supply in self._supplies], turns)

    def dealt(self, start: int, stop: int, lane: int, cut: Cut, turn: Turn) -> Route:
        """A lane's route, where all lanes together read the rows that one lane has at positions [start, stop)."""
        firsts, ends = self._schedule.counts_before(start), self._schedule.counts_before(stop)
        lattice, before = exact_lattice(tuple((ends - firsts).tolist()), lane, cut)
        edges = firsts + before, firsts + before + lattice.counts_before(lattice.length), ends
        ranges = map(LaneRange, *(each.tolist() for each in edges))
        supplies = zip(self._supplies, ranges, strict=True)
        return Interleaving([(each.cut if start else each.spread)(own, turn) for each, own in supplies], lattice)

    def go_on(self, places: Places, lane: int, lanes: int, turn: Turn, steps: int) -> Route:
        left = [part.go_on(places, lane, lanes, turn, steps).length for part in self.parts]
        routes = [supply.go_on(places, lane, lanes, turn, steps) for supply in self._supplies]
        if not self.is_staggered:
            return Interleaving(routes, Schedule(quotas(left, self.weights, self.until), self.weights))
        if self.weights is None:
            whole, _ = exact_lattice(tuple(left), 0, Cut(1))
            return Interleaving(routes, whole._replace(first=seat_of(lane, lanes) * whole.points // lanes))
        lattice = endless_lattice(self.weights, lane, lanes, steps)
        if self.count == ENDLESS:
            return Interleaving(routes, lattice)
        is_past = [pass_reached(places, part.sources, len(turn)) > 0 for part in self.parts]
        if self.may_change_often and self.until == "all" and not all(is_past):
            left = [0 if past else rows for past, rows in zip(is_past, left, strict=True)]
        return Interleaving(routes, ending_after(lattice, tuple(left), self.until))

    def without_end(self) -> Layout:
        """With each part repeated by itself, if all have an end, so that no end of a pass puts lanes out of step."""
        counts = tuple(float(part.count) for part in self.parts)
        if not all(0 < count < ENDLESS for count in counts):
            return self
        return Mixed(tuple(map(Repeated, self.parts)), self.weights or counts, "all", is_staggered=True)

    def to_json(self) -> list[object]:
        parts, weights = [part.to_json() for part in self.parts], self.weights and list(self.weights)
        return ["mixed", parts, weights, self.until, self.is_staggered, self.may_change_often]
