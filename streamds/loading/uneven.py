"""What ranks do when their lanes end at different steps: the three values of ``Loader(uneven=)``.

With two ranks, and lanes a and b of 3 items and 1 (``epoch.py`` defines slots and steps):

    slot    0   1  |  2   3  |  4   5
    item    a0  b0 |  a1  -  |  a2  -

``Pad`` gives rank 1 filler for slots 3 and 5, ``Keep`` ends its epoch after slot 1, and ``Drop`` ends the epoch of both
ranks there. Where the sizes of batches are known, ``Pad`` divides the rows of a1 and a2 between the ranks instead.
A policy holds no state, and learns of slots only through the epoch that it is given.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from streamds.loading.options import Uneven
from streamds.order.lanes import Cut

if TYPE_CHECKING:
    from streamds.loading.epoch import Epoch


class Policy:
    """The defaults are those of ranks that keep step."""

    keeps_step = True  # All ranks take the same steps. So they tell one another of their lanes, and gaps get filler.
    repeats_lanes = False  # A lane that has ended begins again as filler, so its first items are worth keeping.

    def next_step(self, epoch: "Epoch", position: int) -> int | None:
        """The first step from the position on that this rank takes, or None if its epoch is over."""
        raise NotImplementedError

    def steps_from(self, epoch: "Epoch", position: int) -> int:
        """How many steps this rank has left. The lanes' counts are known."""
        steps = epoch.full_steps_from(position)
        step = self.next_step(epoch, position + steps * epoch.world_size)
        while step is not None:
            steps, step = steps + 1, self.next_step(epoch, step + epoch.world_size)
        return steps

    def sure_steps(self, epoch: "Epoch", step: int, known_items: int) -> int:
        """How many steps from this one on are surely taken, if this rank's one lane has so many items for them."""
        return known_items


class Pad(Policy):
    """Every step in which any rank has an item."""

    repeats_lanes = True

    def next_step(self, epoch: "Epoch", position: int) -> int | None:
        # Once a whole round of the lanes is empty, so is everything after it.
        steps = range(position, position + epoch.lanes, epoch.world_size)
        return next((step for step in steps if any(map(epoch.wait_for_item, epoch.slots_of(step)))), None)

    def sure_steps(self, epoch: "Epoch", step: int, known_items: int) -> int:
        return min(known_items, epoch.full_steps_from(step) + 1) if epoch.shares_rows else known_items


class Drop(Policy):
    """The steps in which every rank has an item, up to the first in which one has none."""

    def next_step(self, epoch: "Epoch", position: int) -> int | None:
        if epoch.counts:
            return position if epoch.full_steps_from(position) else None
        return position if all(map(epoch.wait_for_item, epoch.slots_of(position))) else None

    def sure_steps(self, epoch: "Epoch", step: int, known_items: int) -> int:
        return epoch.full_steps_from(step) if epoch.world_size > 1 else known_items


class Keep(Policy):
    """The steps in which this rank has an item, whatever the others have."""

    keeps_step = False

    def next_step(self, epoch: "Epoch", position: int) -> int | None:
        # Once a whole round of this rank's lanes is empty, so is everything after it.
        for step in range(position, position + len(epoch.own_lanes) * epoch.world_size, epoch.world_size):
            if epoch.wait_for_item(epoch.own_slot(step)):
                return step
        return None

    def steps_from(self, epoch: "Epoch", position: int) -> int:
        return sum(epoch.own_items(lane, position) for lane in epoch.own_lanes)


def share_of_step(sizes: Mapping[int, int], place: int, world_size: int) -> Iterator[tuple[int, int, int]]:
    """One rank's even part of a step's rows, as ranges of its batches. ``sizes`` are the batches' rows, by slot.

    Of ``{6: 4, 7: 2}`` on 3 ranks, the one whose slot comes last gets ``(7, 0, 2)``, and the first ``(6, 0, 2)``.
    """
    start, stop = Cut(world_size).share(sum(sizes.values()), place)
    for slot, size in sizes.items():
        if max(start, 0) < min(stop, size):
            yield slot, max(start, 0), min(stop, size)
        start, stop = start - size, stop - size


def policy_for(uneven: Uneven, world_size: int) -> Policy:
    if uneven == "keep" or (uneven == "pad" and world_size == 1):  # Alone, a rank has no one to keep step with.
        return Keep()
    return Pad() if uneven == "pad" else Drop()
