"""Whose turn it is in each lane of a mixture, so that the lanes together have the asked shares at every step.

The tasks divide a circle in proportion to their shares. The lanes stand evenly spaced on it, and each draws from the
task on whose arc it stands. So an arc holds its share of the lanes, give or take one. After each draw, all lanes move
on by the same angle, which is chosen so that each lane soon has its shares too. All of this is part of the order.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from math import gcd
from typing import Literal, NamedTuple

import numpy as np

from streamds.order.lanes import Cut
from streamds.order.quotas import ENDLESS

GOLDEN = (5**0.5 - 1) / 2  # Of all angles, this one spreads its multiples most evenly.
_ENDLESS_POINTS = 1 << 40


class Lattice(NamedTuple):
    """One lane's turns. Draw d is at point ``(first + d * angle) % points``. It has the methods of ``Schedule``."""

    points: int
    angle: int
    first: int
    edges: tuple[int, ...]  # Where each task's arc ends.
    length: int = ENDLESS

    def points_of(self, start: int, stop: int) -> np.ndarray:
        draws = np.arange(stop - start).astype(np.int64 if self.points * (stop - start) < ENDLESS else object)
        return ((draws * self.angle + (self.first + start * self.angle) % self.points) % self.points).astype(np.int64)

    def turns(self, start: int, stop: int) -> np.ndarray:
        """The task of each of these draws."""
        return np.searchsorted(self.edges, self.points_of(start, stop), "right")

    def counts_before(self, position: int) -> np.ndarray:
        """How many draws each task has had among the first ``position``."""
        # Moved back by an edge, just the points before that edge fall into the lap before their own.
        laps = (_floor_sum(int(position), self.angle, self.first - edge, self.points) for edge in (0, *self.edges))
        return np.array([before - after for before, after in pairwise(laps)], np.int64)

    def between(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self.counts_before(start), self.turns(start, stop)


def endless_lattice(weights: Sequence[float], lane: int, lanes: int, draws: int = 0) -> Lattice:
    """A lane's turns after so many ``draws``."""
    rounds, ends = _ENDLESS_POINTS // lanes, np.cumsum(weights, dtype=np.float64)
    points, angle = rounds * lanes, _angle(rounds, lanes)
    edges = np.round(ends / ends[-1] * points).astype(np.int64)
    return Lattice(points, angle, (seat_of(lane, lanes) * rounds + draws * angle) % points, tuple(edges.tolist()))


@lru_cache(4096)
def ending_after(lattice: Lattice, counts: tuple[int, ...], until: Literal["all", "first"]) -> Lattice:
    """An endless lattice cut off when "all" tasks have had these counts, or before the "first" would have more."""

    def is_over(draws: int) -> bool:
        drawn = lattice.counts_before(draws + (until == "first"))
        return bool((drawn >= counts).all() if until == "all" else (drawn > counts).any())

    most = 1
    while most < ENDLESS and not is_over(most):
        most *= 4
    return lattice._replace(length=bisect_left(range(most), True, key=is_over))


def exact_lattice(quotas: tuple[int, ...], lane: int, cut: Cut) -> tuple[Lattice, np.ndarray]:
    """A lane's turns, where all lanes together draw just these quotas, and where its draws begin in each quota."""
    whole, rounds, gap_rows, gap_tasks = _grid(quotas, cut)
    row = _row_of(lane, cut.lanes, whole.angle)
    before = whole.counts_before(row * rounds) - np.bincount(gap_tasks[gap_rows < row], minlength=len(quotas))
    start, stop = cut.share(sum(quotas), lane)
    return whole._replace(first=row * rounds * whole.angle % whole.points, length=stop - start), before


@lru_cache(64)
def _grid(quotas: tuple[int, ...], cut: Cut) -> tuple[Lattice, int, np.ndarray, np.ndarray]:
    """A lattice that visits each of its points once, cut into a row of equally many draws for each lane.

    A lane that is shorter leaves a gap at the end of its row, and the arcs are widened by the points in those gaps.
    Returns the lattice, the length of a row, and the row and the task of each point that is left out.
    """
    lengths = [stop - start for start, stop in (cut.share(sum(quotas), lane) for lane in range(cut.lanes))]
    rounds = max(*lengths, 1)
    whole = Lattice(rounds * cut.lanes, _angle(rounds, cut.lanes), 0, ())
    rows = [_row_of(lane, cut.lanes, whole.angle) for lane in range(cut.lanes)]
    gaps = [whole.points_of(row * rounds + size, (row + 1) * rounds) for row, size in zip(rows, lengths, strict=True)]
    unused, ends = np.concatenate(gaps), np.cumsum(quotas)
    edges = ends + np.searchsorted(np.sort(unused) - np.arange(len(unused)), ends, "right")
    gap_rows = np.repeat(rows, [len(gap) for gap in gaps])
    return whole._replace(edges=tuple(edges.tolist())), rounds, gap_rows, np.searchsorted(edges, unused, "right")


@lru_cache(64)
def spread_rows(rows: int, first: int, low: int, high: int) -> np.ndarray:
    """Positions [low, high) of an order of ``rows`` in which every stretch is spread evenly over all, but sorted."""
    return np.sort(Lattice(rows, _angle(rows, 1), first, ()).points_of(low, high))


def _row_of(lane: int, lanes: int, angle: int) -> int:
    """The row of the grid that begins at the lane's seat."""
    return seat_of(lane, lanes) * pow(angle, -1, lanes) % lanes


@lru_cache(4096)
def seat_of(lane: int, lanes: int) -> int:
    """A lane's place on the circle. Neighbours sit far apart, since a step on fewer ranks takes only some lanes.

    Of 8 lanes, the seats are 0, 4, 2, 6, 1, 5, 3, 7.
    """
    if lanes == 1:
        return 0
    prime = next(factor for factor in range(2, lanes + 1) if not lanes % factor)
    later, digit = divmod(lane, prime)
    return digit * round(prime * GOLDEN) % prime * (lanes // prime) + seat_of(later, lanes // prime)


@lru_cache(64)
def _angle(rounds: int, lanes: int) -> int:
    """An angle near the golden one that visits all points. It must also move well between two seats."""
    points, seats, between = rounds * lanes, round(lanes * GOLDEN), round(rounds * GOLDEN)
    near = {((seats + whole) * rounds + between + part) % points for whole in range(-4, 4) for part in range(-24, 24)}
    usable = sorted(angle for angle in near if gcd(angle, points) == 1)
    return min(usable, key=lambda angle: _roughness(angle, points) + _roughness(angle % rounds, rounds), default=1)


def _roughness(angle: int, points: int) -> int:
    """How much an angle's multiples clump: the terms of its continued fraction, of which the first matter most."""
    total, depth = 0, 2
    while angle:
        total, depth = total + 1000 * (points // angle) // depth, depth + 1
        angle, points = points % angle, angle
    return total


def _floor_sum(count: int, slope: int, offset: int, divisor: int) -> int:
    """The sum of ``(offset + slope * i) // divisor`` for i below ``count``, in as many steps as Euclid's algorithm."""
    total = 0
    while count:
        total += count * (count - 1) // 2 * (slope // divisor) + count * (offset // divisor)
        slope %= divisor
        count, offset = divmod(slope * count + offset % divisor, divisor)
        slope, divisor = divisor, slope
    return total
