"""One side of a split by the hash of each row's identity."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamds.errors import StreamdsError
from streamds.format import IDENTITY
from streamds.order.hashing import derive, scramble, uniform
from streamds.stages.span import Span
from streamds.stages.stage import RowStage, Tally, Traits, Wanted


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

    def apply(self, span: Span, wanted: Wanted, tally: Tally) -> Span:
        identities = np.asarray(span.columns[IDENTITY])
        held = uniform(scramble(derive("holdout", self.seed, self.earlier), identities)) < self.fraction
        return span.take(np.flatnonzero(held == self.held))
