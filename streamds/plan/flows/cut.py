"""The flow that packs plain text: it joins rows end to end and cuts them anew."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Cursor
from streamds.plan.flows.base import UnaryFlow
from streamds.plan.lane import Lane
from streamds.recipe.stage import CutStage


@dataclass(frozen=True, eq=False)
class Recut(UnaryFlow):
    """Its cursor is an input row and an offset in that row's tokens."""

    stage: CutStage

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        assert "done" in cursor and "input" in cursor
        backlog, offset = self.input.backlog(lane, cursor["input"]), cursor["done"]
        while not backlog.ended and backlog.fill(backlog.rows + 1):
            began = time.perf_counter()
            held = backlog.peek(backlog.rows)
            span, rows, offsets = self.stage.cut(held.span, offset, backlog.ended, lane.counters)
            lane.counters.spend(self.stage.verb, time.perf_counter() - began)
            if len(span):
                backlog.drop(int(rows[-1]))
                offset = int(offsets[-1])
                yield Chunk(span, partial(_at_cut, replace(held, span=held.span.only(())), rows, offsets))


def _at_cut(held: Chunk, rows: np.ndarray, offsets: np.ndarray, items: int) -> Cursor:
    return {"input": held.after(rows[items - 1]), "done": int(offsets[items - 1])}
