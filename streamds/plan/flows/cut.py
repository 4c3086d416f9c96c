"""The flow that packs plain text: it joins rows end to end and cuts them anew."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streamds.columns.bad_rows import Faults, sound_rows, with_faults
from streamds.columns.span import BAD, Span
from streamds.plan.chunk import Chunk
from streamds.plan.cursors import Cursor
from streamds.plan.flows.base import Flow, UnaryFlow
from streamds.plan.isolation import Work, holes_at, no_rows
from streamds.plan.lane import Lane
from streamds.recipe.counters import Counters
from streamds.recipe.stage import Cuts, CutStage

# So many bad rows in a row end a pack, as the end of a lane does. Else an endless run of them would go unreported.
_MOST_HOLES = 256


@dataclass(frozen=True, eq=False)
class Recut(UnaryFlow):
    """Its cursor is an input row and an offset in that row's tokens."""

    stage: CutStage
    unit: int = 1  # Chunks end with a batch where they can, so that no packs are copied to join two of them.

    def aligned(self, unit: int, whole_units: bool) -> Flow:
        return replace(self, unit=unit)

    def has_repeated(self, lane: Lane, cursor: Cursor) -> bool:
        assert "done" in cursor and "input" in cursor
        row = cursor["input"]
        return self.input.has_repeated(lane, row | {"done": 1} if "read" in row and cursor["done"] else row)

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        assert "done" in cursor and "input" in cursor
        backlog, offset = self.input.backlog(lane, cursor["input"]), cursor["done"]
        given = 0
        while not backlog.ended and backlog.fill(backlog.rows + 1):
            began = time.perf_counter()
            held = backlog.peek(backlog.rows)
            span, rows, offsets = self._cut(held.span, offset, backlog.ended, lane.counters)
            lane.counters.spend(self.stage.verb, time.perf_counter() - began)
            if count := len(span):
                if not backlog.ended and count > self.unit:
                    count -= (given + count) % self.unit
                backlog.drop(int(rows[count - 1]))
                given, offset = given + count, int(offsets[count - 1])
                cursor_at = partial(_at_cut, replace(held, span=held.span.only(())), rows, offsets)
                yield Chunk(span.slice(0, count), cursor_at)

    def _cut(self, span: Span, offset: int, final: bool, counters: Counters) -> Cuts:
        if BAD not in span.columns:
            with contextlib.suppress(Exception):  # It is raised again below, by the rows that are at fault.
                return self.stage.cut(span, offset, final, counters)
        trial = Work(self.stage.verb, lambda rows, counted: self.stage.cut(rows, 0, True, counted))
        faults = trial.attempt(span, Counters()).faults
        stops, holes = [], 0
        for row, each in faults.items():
            holes = (holes + 1 if row - 1 in faults else 1) if each.is_hole else 0
            if holes == _MOST_HOLES:
                stops.append(row + 1)
                holes = 0
        parts = []
        for number, (start, stop) in enumerate(zip([0, *stops], [*stops, len(span)], strict=True)):
            own = {row - start: each for row, each in faults.items() if start <= row < stop}
            is_end = final or number < len(stops)
            cuts = self._cut_past(span.slice(start, stop), own, 0 if start else offset, is_end, counters)
            parts.append(cuts._replace(rows=cuts.rows + start))
        spans, rows, offsets = zip(*parts, strict=True)
        return Cuts(Span.join(spans), np.concatenate(rows), np.concatenate(offsets))

    def _cut_past(self, span: Span, faults: dict[int, Faults], offset: int, final: bool, counters: Counters) -> Cuts:
        """The packs of the sound rows. A bad row is reported by the pack in which it would have begun."""
        sound, indexes = sound_rows(span, faults)
        packs, rows, offsets = no_rows(span), indexes[:0], indexes[:0]
        if len(sound):
            packs, used, offsets = self.stage.cut(sound, offset, final, counters)
            # A pack that ends with its row ends before the holes that follow.
            rows = indexes[used - (offsets == 0)] + (offsets == 0)
        reports: dict[int, Faults] = {}
        for row, each in faults.items():
            pack = int(np.searchsorted(rows, row, "right"))
            reports[pack] = Faults((reports[pack].bad_rows if pack in reports else ()) + each.bad_rows, False)
        left = reports.pop(len(packs), None)
        packs = with_faults(packs, reports)
        if left is None or not final:
            return Cuts(packs, rows, offsets)
        hole = holes_at(span, {len(span) - 1: left.bad_rows})
        return Cuts(Span.join([packs, hole]), np.append(rows, len(span)), np.append(offsets, 0))


def _at_cut(held: Chunk, rows: np.ndarray, offsets: np.ndarray, items: int) -> Cursor:
    return {"input": held.after(rows[items - 1]), "done": int(offsets[items - 1])}
