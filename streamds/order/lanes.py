"""Cutting an epoch into lanes, and dealing the lanes' batches to ranks.

Global batch g is number ``g // lanes`` of lane ``g % lanes``, and goes to rank ``g % world_size``.
"""

from bisect import bisect_right
from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from streamds.order.quotas import ENDLESS


class Cut(NamedTuple):
    """How a count of rows is divided among lanes."""

    lanes: int
    unit: int = 1  # Lanes begin at multiples of this, so that only one of them ends in a partial batch.
    whole_units: bool = False  # The partial batch will be dropped, so it does not count as one of a lane's.

    def share(self, count: int, lane: int) -> tuple[int, int]:
        """The positions that a lane reads. Early lanes take the spare units, which leaves no gap among the g.

        10 rows on 2 lanes in units of 4 are three units: lane 0 reads [0, 8), and lane 1 the partial one, [8, 10).
        """
        each, spare = divmod(count // self.unit if self.whole_units else -(-count // self.unit), self.lanes)
        start, stop = (min((each * edge + min(edge, spare)) * self.unit, count) for edge in (lane, lane + 1))
        return start, count if lane == self.lanes - 1 else stop


def batches_before(position: int, lane: int, lanes: int) -> int:
    """How many of a lane's slots come before global batch ``position``."""
    return max(0, -(-(position - lane) // lanes))


def lanes_of(rank: int, world_size: int, lanes: int) -> range:
    """The lanes from which a rank gets batches."""
    common = gcd(world_size, lanes)
    return range(rank % common, lanes, common)


def ranks_per_lane(world_size: int, lanes: int) -> int:
    return world_size // gcd(world_size, lanes)


def deal(items: int, counts: Sequence[int]) -> list[int]:
    """How many of the first ``items`` each lane gives, when those that have any left give one in turn.

    7 items from lanes that have 1, 5 and 5 are 1, 3 and 3.
    """
    if items == ENDLESS:
        return list(counts)
    rounds = bisect_right(range(items + 1), items, key=lambda level: sum(min(size, level) for size in counts)) - 1
    given = [min(size, rounds) for size in counts]
    for lane in [lane for lane, size in enumerate(counts) if size > rounds][: items - sum(given)]:
        given[lane] += 1
    return given
