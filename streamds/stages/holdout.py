"""One side of a split by the hash of each row's identity."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from streamds.arguments import share, whole_number
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.format import IDENTITY
from streamds.hashing import derive, scramble, uniform
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Size, Wanted
from streamds.recipe.traits import Traits


def holdout_after_pack() -> StreamdsError:
    return StreamdsError("holdout cannot follow pack, which joins rows of both sides. Put it before pack.")


@dataclass(frozen=True)
class Holdout(RowStage):
    fraction: float
    seed: int
    held: bool
    earlier: int = 0  # How many holdouts the rows have been through.
    verb = "holdout"
    one_to_one = False
    is_light = True
    needs_identities = True
    makes = ()

    @classmethod
    def sides(cls, before: Traits, fraction: float, seed: int) -> tuple["Holdout", "Holdout"]:
        """The stage for the rest, and that for the rows held out."""
        rest = cls(share("fraction", fraction), whole_number("seed", seed, None), False, before.holdouts)
        return rest, replace(rest, held=True)

    def arguments(self) -> Mapping[str, object]:
        return {"fraction": self.fraction, "seed": self.seed, "side": "held" if self.held else "rest"}

    def output_size(self, before: Size) -> Size:
        return before.of_rows(before.rows * (self.fraction if self.held else 1 - self.fraction))

    def traits(self, before: Traits) -> Traits:
        if before.packed:
            raise holdout_after_pack()
        return replace(before, holdouts=before.holdouts + 1)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        identities = np.asarray(span.columns[IDENTITY])
        held = uniform(scramble(derive("holdout", self.seed, self.earlier), identities)) < self.fraction
        return span.take(np.flatnonzero(held == self.held))
