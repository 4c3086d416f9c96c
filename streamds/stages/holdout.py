"""One side of a split by the hash of each row's identity."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.format import IDENTITY
from streamds.hashing import derive, scramble, uniform
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import Traits


@dataclass(frozen=True)
class Holdout(RowStage):
    fraction: float
    seed: int
    held: bool
    earlier: int = 0  # How many holdouts the rows have been through.
    verb = "holdout"
    one_to_one = False
    is_light = True

    def arguments(self) -> dict[str, Any]:
        return {"fraction": self.fraction, "seed": self.seed, "side": "held" if self.held else "rest"}

    def traits(self, before: Traits) -> Traits:
        if before.packed:
            raise StreamdsError("holdout cannot follow pack, which joins rows of both sides. Put it before pack.")
        return replace(before, holdouts=before.holdouts + 1)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        identities = np.asarray(span.columns[IDENTITY])
        held = uniform(scramble(derive("holdout", self.seed, self.earlier), identities)) < self.fraction
        return span.take(np.flatnonzero(held == self.held))
