"""What one pass over each node of a recipe amounts to, estimated by running its stages on samples.

Row stages run on each task's own sample, so a task with a tiny weight is known as well as any other. Mixtures, ranges
and repetitions only scale the amounts. Packing and batching run on rows drawn from all samples in their right shares.
Every amount is an array whose first axis holds the estimate and its variations (see ``sampling.py``).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streamds.columns.bad_rows import faults_of, sound_rows
from streamds.columns.span import ROW, SLOT, SOURCE, Span
from streamds.hashing import permutation
from streamds.inspection.sampling import VARIATIONS, Sample, Sampler
from streamds.inspection.tracing import Silent
from streamds.plan.pipeline import Pipeline
from streamds.plan.sizes import weights_by_size
from streamds.recipe.mixture import Weights
from streamds.recipe.nodes import Mix, Node, Source, Step, is_mixed, sources_of, stages_of, task_path
from streamds.recipe.stage import (
    BatchStage,
    CutStage,
    GroupStage,
    RangeStage,
    RepeatStage,
    RowStage,
    ShuffleStage,
    Wanted,
)
from streamds.recipe.style import INPUT_IDS, LABELS
from streamds.recipe.traits import Tokens
from streamds.stages.mix import NameTask
from streamds.stages.provenance import token_counts, tokens_by_row_number

_MOST_BAD_ROWS = 100  # So many rows of one sample may fail. They are left out, as with ``skip_errors``.
_ARRANGED_TOKENS = 2 << 20  # About how much is packed or batched, in whole groups,
_ARRANGED_ROWS = 16_384  # if that is fewer rows than this.


@dataclass(frozen=True)
class Amounts:
    """Totals, each of shape (1 + VARIATIONS, sources). A pack or a batch is shared among the sources of its rows."""

    stored: np.ndarray  # Rows read.
    items: np.ndarray  # Rows, packs or batches given.
    tokens: np.ndarray

    def times(self, factor: np.ndarray | float) -> "Amounts":
        by = np.reshape(factor, (-1, 1))
        return Amounts(self.stored * by, self.items * by, self.tokens * by)

    @classmethod
    def join(cls, parts: Sequence["Amounts"]) -> "Amounts":
        return cls(*(np.hstack([getattr(part, name) for part in parts]) for name in ("stored", "items", "tokens")))


class _Share(NamedTuple):
    """The part of a pass that one sample stands for: one source's rows or, after ``pack``, packs of several."""

    amounts: Amounts
    sample: Sample | None  # None if no row is left of it.


class Pass(NamedTuple):
    """One pass over a node. If it is endless, its amounts are those of any stretch of it."""

    shares: list[_Share]
    is_endless: bool = False

    @property
    def amounts(self) -> Amounts:
        return Amounts.join([share.amounts for share in self.shares])

    def total(self, name: str) -> np.ndarray:
        return getattr(self.amounts, name).sum(axis=1)

    def times(self, factor: np.ndarray | float) -> "Pass":
        return self._replace(shares=[share._replace(amounts=share.amounts.times(factor)) for share in self.shares])

    def at_most(self, count: int, name: str = "items") -> "Pass":
        factor = ratio(count, self.total(name))
        return Pass(self.times(factor if self.is_endless else np.minimum(factor, 1)).shares)


class Phase(NamedTuple):
    """What the stream gives from one global batch on."""

    begins: int
    output: Pass


class Tasks(NamedTuple):
    """The end of a mixture with a schedule, which no single phase can tell."""

    passes: list[Pass]  # One over each task.
    until_all: bool


def ratio(above: np.ndarray | float, below: np.ndarray) -> np.ndarray:
    """0 where there is nothing to divide by."""
    return np.where(below > 0, above / np.where(below > 0, below, 1), 0.0)


class Estimator:
    """One estimate of a recipe, from samples of about so many ``rows`` or bytes over all its sources."""

    def __init__(self, node: Node, rows: int, size: int) -> None:
        self._sources = sources_of(node)
        self._numbers = {name: number for number, name in enumerate(self._sources)}
        self._infos = tuple(source.info(name) for name, source in self._sources.items())
        self._rows, self._size = rows // len(self._sources), size // len(self._sources)
        self._identities = any(stage.needs_identities for stage in stages_of(node))
        self.counts = np.zeros((1 + VARIATIONS, len(self._sources)))  # Each source's rows.
        self.sampled_rows = self.bad_rows = 0
        self.is_whole = True  # Every row was read.
        self.barren: list[str] = []  # The tasks of which no sampled row is left, though others may be.
        self.tasks: Tasks | None = None
        self.phases = self._phases(node)

    def _phases(self, node: Node) -> list[Phase]:
        steps: list[tuple[Step, Wanted]] = []
        wanted: Wanted = frozenset()
        while isinstance(node, Step):
            steps.insert(0, (node, wanted := _with_tokens(wanted, node)))
            wanted, node = node.stage.needs(wanted), node.before
        if not (isinstance(node, Mix) and node.mixture.schedule):
            return [Phase(0, self._after(self._pass(node, wanted, ""), steps))]
        # A schedule's weights count the rows that pass the row stages after it, so those run on each task first.
        repeats = any(isinstance(step.stage, RepeatStage) for step, _ in steps)
        steps = [each for each in steps if not isinstance(each[0].stage, RepeatStage | ShuffleStage)]
        leading = next((at for at, (step, _) in enumerate(steps) if not isinstance(step.stage, RowStage)), len(steps))
        tasks = [self._after(task, steps[:leading]) for task in self._tasks(node, wanted, "")]
        self.tasks = None if repeats else Tasks(tasks, node.mixture.until == "all")
        return [
            Phase(begins, self._after(_mixed(node, tasks, weights)._replace(is_endless=True), steps[leading:]))
            for begins, weights in ((0, node.mixture.weights or weights_by_size(node)), *node.mixture.schedule)
        ]

    def _pass(self, node: Node, wanted: Wanted, path: str) -> Pass:
        wanted = _with_tokens(wanted, node)
        if isinstance(node, Source):
            return self._source(node, wanted, path)
        if isinstance(node, Mix):
            return _mixed(node, self._tasks(node, wanted, path), node.mixture.weights or weights_by_size(node))
        return self._after(self._pass(node.before, node.stage.needs(wanted), path), [(node, wanted)])

    def _source(self, source: Source, wanted: Wanted, path: str) -> Pass:
        number = self._numbers[path]
        sample = Sampler(source, number, self._infos, self._rows, self._size).draw(wanted, self._identities)
        if sample is not None:
            self.counts[:, number] = sample.weights.sum(axis=1)
            self.sampled_rows += len(sample.span)
            self.is_whole &= sample.is_whole
        rows = self.counts[:, [number]]
        return Pass([_Share(Amounts(rows, rows, _sum(sample, token_counts)[:, None]), sample)])

    def _tasks(self, node: Mix, wanted: Wanted, path: str) -> list[Pass]:
        tasks = []
        for name, part, cap in zip(node.mixture.names, node.parts, node.mixture.caps, strict=True):
            task = self._pass(part, _with_tokens(wanted, node), task_path(path, name))
            task = task if cap is None else task.at_most(cap, "items" if part.traits.packed else "stored")
            tasks.append(self._rows_through(task, NameTask(name, is_mixed(part)), None, part.traits.tokens))
        return tasks

    def _after(self, before: Pass, steps: Sequence[tuple[Step, Wanted]]) -> Pass:
        for step, wanted in steps:
            match stage := step.stage:
                case RowStage():
                    before = self._rows_through(before, stage, wanted, step.traits.tokens)
                case RangeStage():
                    start, stop = stage.edges
                    before = before if stop is None else before.at_most(stop)
                    if start and not before.is_endless:
                        before = before.times(np.maximum(1 - ratio(start, before.total("items")), 0))
                case RepeatStage():
                    before = before._replace(is_endless=True) if stage.times is None else before.times(stage.times)
                case CutStage() | GroupStage():
                    before = _packed(before, stage)
                case BatchStage():
                    before = _batched(before, stage)
        return before

    def _rows_through(self, before: Pass, stage: RowStage, wanted: Wanted, tokens: Tokens | None) -> Pass:
        def counts(span: Span) -> np.ndarray:
            return token_counts(span, tokens)

        shares = []
        for amounts, sample in before.shares:
            made = sample and self._apply(stage, wanted, sample)
            if sample and not made and not sample.is_whole:
                self.barren.append(self._infos[sample.span.marks[0, SOURCE]].name)
            items = amounts.items * ratio(_sum(made), _sum(sample))[:, None]
            # The tokens of packs stay divided among their sources as they were.
            shared = amounts.tokens if items.shape[1] > 1 else np.ones_like(items)
            total = items.sum(axis=1) * ratio(_sum(made, counts), _sum(made))
            shares.append(
                _Share(Amounts(amounts.stored, items, shared * ratio(total, shared.sum(axis=1))[:, None]), made)
            )
        return before._replace(shares=shares)

    def _apply(self, stage: RowStage, wanted: Wanted, sample: Sample) -> Sample | None:
        span = _numbered(sample.span, SLOT)
        made = Pipeline("").then(stage, wanted)({"": span}, Silent(), _MOST_BAD_ROWS)
        if made is not None and (faults := faults_of(made)):
            if len(faults) > min(_MOST_BAD_ROWS, len(span) // 2):
                raise next(iter(faults.values())).bad_rows[0].failure.error()
            made, self.bad_rows = sound_rows(made, faults)[0], self.bad_rows + len(faults)
        return sample._replace(span=made, weights=sample.weights[:, made.marks[:, SLOT]]) if made else None


def _with_tokens(wanted: Wanted, node: Node) -> Wanted:
    tokens = node.traits.tokens
    return None if wanted is None else wanted.union([INPUT_IDS, LABELS], tokens.inputs if tokens else ())


def _numbered(span: Span, field: int) -> Span:
    marks = span.marks.copy()
    marks[:, field] = np.arange(len(span))
    return replace(span, marks=marks)


def _sum(sample: Sample | None, measure: Callable[[Span], np.ndarray] | None = None) -> np.ndarray:
    """The weighted sum of a measure of each row, or else of the rows themselves."""
    if sample is None:
        return np.zeros(1 + VARIATIONS)
    return sample.weights.sum(axis=1) if measure is None else sample.weights @ measure(sample.span)


def _mixed(node: Mix, tasks: list[Pass], weights: Weights) -> Pass:
    mixture = node.mixture
    if not mixture.is_weighted:
        return Pass([share for task in tasks for share in task.shares])
    sizes = [task.total("tokens" if mixture.by == "tokens" else "items") for task in tasks]
    used = [(task, size / weight) for task, size, weight in zip(tasks, sizes, weights, strict=True) if weight]
    is_endless = (any if mixture.until == "all" else all)(task.is_endless for task, _ in used)
    ends = [end for task, end in used if is_endless or not task.is_endless]
    end = np.max(ends, axis=0) if mixture.until == "all" else np.min(ends, axis=0)
    scaled = (task.times(ratio(end * weight, size)) for task, size, weight in zip(tasks, sizes, weights, strict=True))
    return Pass([share for task in scaled for share in task.shares], is_endless)


def _groups(before: Pass, group_rows: float) -> list[Span]:
    """Whole groups of rows in random order, as the pass would give them. A pass that is short gives what it has."""
    shares = [(amounts, sample) for amounts, sample in before.shares if sample and amounts.items[0].sum()]
    rows, tokens = before.total("items")[0], before.total("tokens")[0]
    if not shares:
        return []
    count = max(min(_ARRANGED_ROWS, _ARRANGED_TOKENS * rows / max(tokens, 1)) // group_rows, 1) * group_rows
    count = max(round(count if before.is_endless else min(count, rows)), 1)
    weights = [sample.weights[0] * amounts.items[0].sum() / sample.weights[0].sum() for amounts, sample in shares]
    # Evenly spaced, so that a pass that is drawn whole has each of its rows once.
    ends = np.cumsum(np.concatenate(weights))
    chosen = ends.searchsorted((np.arange(count) + 0.5) * ends[-1] / count)
    span = Span.join([sample.span for _, sample in shares]).take(chosen[permutation(0, count)])
    return [span.slice(start, min(start + int(group_rows), count)) for start in range(0, count, int(group_rows))]


def _packed(before: Pass, stage: CutStage | GroupStage) -> Pass:
    def pack(span: Span) -> Span:
        return stage.cut(span, 0, True, Silent()).span if isinstance(stage, CutStage) else stage.regroup(span, Silent())

    def kept(span: Span) -> np.ndarray:
        """Each row's tokens in packs: with its end token, and less what does not fit."""
        return (
            stage.sizes(span)
            if isinstance(stage, CutStage)
            else tokens_by_row_number(pack(_numbered(span, ROW)), len(span))
        )

    group_rows = 1.0
    if isinstance(stage, GroupStage):
        length = ratio(before.total("tokens"), before.total("items"))[0]
        group_rows = -(-stage.group_tokens // max(length, 1)) if stage.group_tokens else stage.group_rows
    groups = _groups(before, group_rows)
    made = [pack(group) for group in ([Span.join(groups)] if groups and isinstance(stage, CutStage) else groups)]
    amounts = before.amounts
    if not sum(map(len, made)):
        return Pass([_Share(Amounts(amounts.stored, 0 * amounts.items, 0 * amounts.tokens), None)], before.is_endless)
    packs = Span.join(made)
    tokens = np.hstack(
        [each.items * ratio(_sum(sample, kept), _sum(sample))[:, None] for each, sample in before.shares]
    )
    filled = stage.length if isinstance(stage, CutStage) else token_counts(packs).mean()
    sample = Sample(packs, np.ones((1 + VARIATIONS, len(packs))))
    return _whole_items(Pass([_Share(Amounts(amounts.stored, tokens / filled, tokens), sample)], before.is_endless))


def _batched(before: Pass, stage: BatchStage) -> Pass:
    amounts = before.amounts
    if stage.group_rows is None:
        assert stage.size is not None
        batches = Pass([_Share(replace(amounts, items=amounts.items / stage.size), None)], before.is_endless)
        if not stage.drop_last or before.is_endless:
            return _whole_items(batches)
        return batches.times(ratio(np.floor(batches.total("items") + 1e-6), batches.total("items")))
    groups = _groups(before, stage.group_rows)
    arranged = [stage.arrange(group, Silent()) for group in groups]
    rows, count = max(sum(map(len, groups)), 1), sum(len(bounds) - 1 for _, bounds in arranged)
    kept = sum(len(span) for span, _ in arranged) / rows
    # Batches that are filled up to a number of tokens follow the tokens, which are better known than these groups.
    tokens = sum(int(token_counts(group).sum()) for group in groups) if stage.size is None else 0
    items = amounts.tokens * count / tokens if tokens else amounts.items * count / rows
    return _whole_items(Pass([_Share(Amounts(amounts.stored, items, amounts.tokens * kept), None)], before.is_endless))


def _whole_items(before: Pass) -> Pass:
    """With the last pack or batch of a pass, which is not full, counted as one."""
    if before.is_endless:
        return before
    ((amounts, sample),), total = before.shares, before.total("items")
    items = amounts.items * ratio(np.ceil(total - 1e-6), total)[:, None]
    return Pass([_Share(replace(amounts, items=items), sample)])
