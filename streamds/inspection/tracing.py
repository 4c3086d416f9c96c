"""A recipe rewritten so that its rows tell what was done to them. It runs in this process only."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from streamds.columns.arrays import object_column
from streamds.columns.ragged import Ragged
from streamds.columns.span import HIDDEN, ROW, SOURCE, Span
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Mix, Node, Source, Step, batching_of, walk
from streamds.recipe.stage import BatchStage, RowStage, Stage, Wanted
from streamds.recipe.traits import Traits
from streamds.stages.tokenize.cells import TokenizeCells
from streamds.stages.tokenize.sequences import Part
from streamds.stages.tokenize.stage import Tokenize
from streamds.text import Tokenizer

_TRACE = HIDDEN + "trace "


class Silent(Counters):
    """For a run whose result shows what notices would say."""

    def announce(self) -> None:
        pass


class Encoded(NamedTuple):
    """One column of ids for the rows of a span, before and after truncation."""

    column: str
    fields: tuple[str, ...]  # One for each of the parts.
    limit: int | None
    lengths: np.ndarray  # Before truncation, with special tokens.
    whole: tuple[Part, ...]
    kept: tuple[Part, ...]
    lines: np.ndarray | None = None  # For a ragged table, whose cells these are: where each row's begin.

    def places(self, row: int) -> range:
        return range(row, row + 1) if self.lines is None else range(self.lines[row], self.lines[row + 1])

    def cut(self, row: int) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for name, whole, kept in zip(self.fields, self.whole, self.kept, strict=False):
            for at in self.places(row):
                before = whole.ids[whole.starts[at] : kept.starts[at]]
                after = whole.ids[kept.starts[at] + kept.lengths[at] : whole.starts[at] + whole.lengths[at]]
                found.setdefault(name, []).extend([*before.tolist(), *after.tolist()])
        return {name: ids for name, ids in found.items() if ids}


@dataclass(eq=False)
class Trace:
    """What one stage saw of one span."""

    span: Span
    shown: tuple[str, ...]  # The fields that a prompt made, or that were encoded.
    tokenizer: Tokenizer | None = None
    encoded: tuple[Encoded, ...] = ()
    in_windows: bool = False


class Traced(RowStage):
    """Runs a stage, and leaves in a hidden column a ``(Trace, row in it)`` for each row."""

    def __init__(self, stage: Any, number: int, lost: dict[tuple[int, int], int] | None) -> None:
        self.stage, self._column, self._lost = stage, f"{_TRACE}{number}", lost
        self.one_to_one, self.multiplies, self.group_rows = stage.one_to_one, stage.multiplies, stage.group_rows

    @property
    def verb(self) -> str:  # type: ignore[override]
        return self.stage.verb

    def needs(self, wanted: Wanted) -> Wanted:
        return None

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        stage = self.stage
        if not isinstance(stage, Tokenize | TokenizeCells):
            made = stage.apply(span, None, counters)
            return self._marked(made, Trace(made, tuple(stage.fields)))
        trace = _trace_cells(stage, span) if isinstance(stage, TokenizeCells) else _trace_text(stage, span)
        if self._lost is not None and isinstance(stage, Tokenize):
            lost = sum(
                a.lengths - b.lengths for each in trace.encoded for a, b in zip(each.whole, each.kept, strict=True)
            )
            for row in np.flatnonzero(lost).tolist():
                self._lost[int(span.marks[row, SOURCE]), int(span.marks[row, ROW])] = int(np.asarray(lost)[row])
        return stage.apply(self._marked(span, trace), None, counters)

    def _marked(self, span: Span, trace: Trace) -> Span:
        return span.with_columns({self._column: object_column([(trace, row) for row in range(len(span))])})


def _trace_text(stage: Tokenize, span: Span) -> Trace:
    seen, traced = stage.trace(span)
    limits = (stage.limits.max_length, stage.limits.max_target_length)
    encoded = tuple(
        Encoded(column, encoder.fields[: len(whole.parts)], limit, whole.lengths, whole.parts, kept.parts)
        for column, limit, (encoder, whole, kept) in zip(("input_ids", "labels"), limits, traced, strict=False)
    )
    shown = tuple(name for each in encoded for name in each.fields)
    return Trace(seen, shown, stage.tokens.tokenizer, encoded, stage.multiplies)


def _trace_cells(stage: TokenizeCells, span: Span) -> Trace:
    uncut = [each._replace(max_length=None) for each in stage.cells]
    bare = tuple(piece for piece in stage.layout if piece.sequence is not None)
    made = TokenizeCells(stage.tokenizer, uncut, bare, stage.limits).apply(span, None, Counters())
    encoded, specials = [], len(stage.layout) - len(bare)
    for each in stage.cells:
        ids: Any = made.columns[each.column]
        lines = ids.offsets.to_numpy() if ids.type.value_type.num_fields else None
        whole = Part.of(Ragged.from_arrow(ids if lines is None else ids.flatten()))
        room = whole.lengths if each.max_length is None else np.minimum(whole.lengths, each.max_length - specials)
        kept = whole.cut(room, stage.limits.side_of(each.path))
        lengths = whole.lengths + specials
        encoded.append(Encoded(each.column, (each.path,), each.max_length, lengths, (whole,), (kept,), lines))
    return Trace(span, (), stage.tokenizer, tuple(encoded))


def trace_columns(span: Span) -> list[Any]:
    """In the order of their stages. A row of a task that lacks the stage has ABSENT."""
    names = sorted((name for name in span.columns if name.startswith(_TRACE)), key=lambda name: int(name.split()[1]))
    return [span.columns[name] for name in names]


def traced(node: Node, verbs: tuple[str, ...], lost: dict[tuple[int, int], int] | None = None) -> Node:
    """``lost`` is filled with the tokens cut from each (source, row), since ``pack`` keeps no hidden column."""
    stages: list[Stage] = []

    def change(step: Step) -> Node:
        if step.stage.verb not in verbs:
            return step
        stages.append(step.stage)
        return replace(step, stage=Traced(step.stage, len(stages), lost))

    return _rewritten(node, change)


def traits_along(node: Node, task: str) -> list[Traits]:
    """What is known of one task's rows after each step that they pass through."""
    return [found.traits for path, found in walk(node) if not path or f"{task}/".startswith(f"{path}/")]


def up_to(node: Node, kinds: tuple[type, ...]) -> Node:
    """The recipe without stages of these kinds and all that follows them. Mixtures stay."""
    ends: set[Node] = set()

    def change(step: Step) -> Node:
        if isinstance(step.stage, kinds) or is_cut(step.before):
            ends.add(step.before)
            return step.before
        return step

    def is_cut(before: Node) -> bool:
        return before in ends or (isinstance(before, Mix) and any(map(is_cut, before.parts)))

    return _rewritten(node, change)


def before_batching(node: Node) -> Node:
    """The recipe of the rows that go into batches. A schedule counts batches, so it is made to count these rows."""
    batching = batching_of(node)
    size = batching.size if batching is not None and batching.size else 1

    def scaled(node: Node) -> Node:
        if isinstance(node, Step):
            return replace(node, before=scaled(node.before))
        if isinstance(node, Mix):  # Only the outermost mixture can have a schedule.
            schedule = tuple((batch * size, weights) for batch, weights in node.mixture.schedule)
            return replace(node, mixture=replace(node.mixture, schedule=schedule))
        return node

    return scaled(up_to(node, (BatchStage,)))


def _rewritten(node: Node, change: Callable[[Step], Node]) -> Node:
    if isinstance(node, Source):
        return replace(node)  # A copy, as one source may stand in several places.
    if isinstance(node, Mix):
        return replace(node, parts=tuple(_rewritten(part, change) for part in node.parts))
    return change(replace(node, before=_rewritten(node.before, change)))
