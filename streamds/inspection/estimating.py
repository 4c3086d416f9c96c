"""What one pass over a plan amounts to, estimated by running its stages on samples.

This follows the recipe that the planner's passes made, and has no rule of its own for where a stage runs. Row stages
run on each task's own sample, so a task with a tiny weight is known as well as any other. Mixtures, ranges and repeats
only scale the amounts. Packing and batching run on rows drawn from all samples in their right shares.

*Amounts* are an array of shape (3, 1 + VARIATIONS, sources). Its first axis holds the stored rows that are read, the
items given (rows, packs or batches) and their tokens. A pack or a batch is shared among the sources of its rows. The
second axis holds the estimate and its variations (see ``sampling.py``).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamds.columns.bad_rows import faults_of, sound_rows
from streamds.columns.span import ROW, SLOT, SOURCE, Span
from streamds.hashing import permutation
from streamds.inspection.sampling import VARIATIONS, Sample, Sampler
from streamds.inspection.tracing import Silent
from streamds.order.quotas import mixture_end
from streamds.plan.pipeline import Pipeline
from streamds.plan.planned import Cap
from streamds.plan.planner import Plan
from streamds.recipe.mixture import Mixture
from streamds.recipe.nodes import Mix, Node, Source, Step, stages_of, task_path
from streamds.recipe.stage import BatchStage, CutStage, GroupStage, RowStage, Size, Wanted
from streamds.recipe.style import INPUT_IDS, LABELS
from streamds.recipe.traits import Tokens
from streamds.stages.mix import counted_tokens
from streamds.stages.provenance import token_counts, tokens_by_row_number

STORED, ITEMS, TOKENS = range(3)

_MOST_BAD_ROWS = 100  # So many rows of one sample may fail. They are left out, as with ``skip_errors``.
_ARRANGED_TOKENS = 2 << 20  # About how much is packed or batched, in whole groups,
_ARRANGED_ROWS = 16_384  # if that is fewer rows than this.
_RAMP_KNOTS = 12


class _Share(NamedTuple):
    """The part of a pass that one sample stands for: one source's rows or, after ``pack``, packs of several."""

    amounts: np.ndarray
    sample: Sample | None  # None if no row is left of it.


class Pass(NamedTuple):
    """One pass over a node. If it is endless, its amounts are those of any stretch of it."""

    shares: list[_Share]
    is_endless: bool = False

    @property
    def amounts(self) -> np.ndarray:
        return np.concatenate([share.amounts for share in self.shares], axis=2)

    def total(self, kind: int) -> np.ndarray:
        return self.amounts[kind].sum(axis=1)

    def summed(self, measure: Callable[[Span], np.ndarray]) -> np.ndarray:
        """A measure of each item, summed by source."""
        return np.hstack([own[ITEMS] * ratio(_sum(each, measure), _sum(each))[:, None] for own, each in self.shares])

    def times(self, factor: np.ndarray) -> "Pass":
        return Pass([_Share(amounts * factor[:, None], sample) for amounts, sample in self.shares], self.is_endless)

    def resized(self, kind: int, resize: Callable[[Size], Size]) -> "Pass":
        """Scaled so that it has as many rows of this kind as ``resize`` leaves."""
        before = self.total(kind)
        after = [resize(Size(rows, 0, self.is_endless)) for rows in before]
        return Pass(self.times(ratio(np.array([size.rows for size in after]), before)).shares, after[0].is_endless)


def ratio(above: np.ndarray | float, below: np.ndarray) -> np.ndarray:
    """0 where there is nothing to divide by."""
    return np.where(below > 0, above / np.where(below > 0, below, 1), 0.0)


class Estimator:
    """One estimate of a plan, from samples of about so many ``rows`` or bytes over all its sources."""

    def __init__(self, plan: Plan, rows: int, size: int) -> None:
        self.plan, self._rows, self._size = plan, rows // len(plan.sources), size // len(plan.sources)
        self._identities = any(stage.needs_identities for stage in stages_of(plan.node))
        self.counts: dict[str, np.ndarray] = {}  # The rows in a pass over each source, in the order of amounts.
        self.sampled_rows = self.bad_rows = 0
        self.is_whole = True  # Every row was read.
        self.barren: list[str] = []  # The tasks of which no sampled row is left, though others may be.
        self.scheduled: tuple[Mixture, list[Pass]] | None = None  # A mixture with a schedule, and its tasks.
        self.phases = self._passes(plan.planned, frozenset(), "")

    def _passes(self, node: Node, wanted: Wanted, path: str) -> list[Pass]:
        """One for each of the ``knots`` of a schedule, or else just one."""
        tokens = node.traits.tokens
        wanted = None if wanted is None else wanted.union([INPUT_IDS, LABELS], tokens.inputs if tokens else ())
        if isinstance(node, Source):
            return [self._source(node, wanted, path)]
        if isinstance(node, Mix):
            named = zip(node.mixture.names, node.parts, strict=True)
            tasks = [self._passes(part, wanted, task_path(path, name))[0] for name, part in named]
            if node.mixture.schedule:
                self.scheduled = node.mixture, tasks
            return [_mixed(node.mixture, tasks, key) for key in knots(node.mixture)]
        return [self._step(each, node, wanted) for each in self._passes(node.before, node.stage.needs(wanted), path)]

    def _source(self, source: Source, wanted: Wanted, path: str) -> Pass:
        sampler = Sampler(source, self.plan.numbers[path], self.plan.infos, self._rows, self._size)
        if (sample := sampler.draw(wanted, self._identities)) is not None:
            self.sampled_rows += len(sample.span)
            self.is_whole &= sample.is_whole
        rows = _sum(sample)
        self.counts[path] = np.array([self.plan.rows_in_pass(path, stored) for stored in rows])
        return Pass([_Share(np.array([rows, rows, _sum(sample, token_counts)])[:, :, None], sample)])

    def _step(self, before: Pass, step: Step, wanted: Wanted) -> Pass:
        match stage := step.stage:
            case RowStage():
                shares = [self._rows_through(share, stage, wanted, step.traits.tokens) for share in before.shares]
                return before._replace(shares=shares)
            case CutStage() | GroupStage():
                return _packed(before, stage)
            case BatchStage():
                return _batched(before, stage, step.traits.tokens)
            case Cap(rows):  # It counts stored rows only where it was folded into the flow that reads them.
                kind = ITEMS if self.plan.flow_at[step].inputs else STORED
                return before.resized(kind, lambda size: size.at_most(rows))
        return before.resized(ITEMS, stage.output_size)

    def _rows_through(self, share: _Share, stage: RowStage, wanted: Wanted, tokens: Tokens | None) -> _Share:
        (stored, items, shared), sample = share
        made = sample and self._apply(stage, wanted, sample)
        if sample and not made and not sample.is_whole:
            self.barren.append(self.plan.infos[sample.span.marks[0, SOURCE]].name)
        items = items * ratio(_sum(made), _sum(sample))[:, None]
        total = items.sum(axis=1) * ratio(_sum(made, lambda span: token_counts(span, tokens)), _sum(made))
        # The tokens of packs stay divided among their sources as they were.
        shared = shared if items.shape[1] > 1 else np.ones_like(items)
        return _Share(np.array([stored, items, shared * ratio(total, shared.sum(axis=1))[:, None]]), made)

    def _apply(self, stage: RowStage, wanted: Wanted, sample: Sample) -> Sample | None:
        span = _numbered(sample.span, SLOT)
        made = Pipeline("").then(stage, wanted)({"": span}, Silent(), _MOST_BAD_ROWS)
        if made is not None and (faults := faults_of(made)):
            if len(faults) > min(_MOST_BAD_ROWS, len(span) // 2):
                raise next(iter(faults.values())).bad_rows[0].failure.error()
            made, self.bad_rows = sound_rows(made, faults)[0], self.bad_rows + len(faults)
        return sample._replace(span=made, weights=sample.weights[:, made.marks[:, SLOT]]) if made else None


def _numbered(span: Span, field: int) -> Span:
    marks = span.marks.copy()
    marks[:, field] = np.arange(len(span))
    return replace(span, marks=marks)


def _sum(sample: Sample | None, measure: Callable[[Span], np.ndarray] | None = None) -> np.ndarray:
    """The weighted sum of a measure of each row, or else of the rows themselves."""
    if sample is None:
        return np.zeros(1 + VARIATIONS)
    return sample.weights.sum(axis=1) if measure is None else sample.weights @ measure(sample.span)


def knots(mixture: Mixture) -> list[float]:
    """The keys at which a schedule is estimated. A ramp has some more, and is taken to be straight between them."""
    keys = [key for key, _ in mixture.phases]
    pieces = -(-_RAMP_KNOTS // len(keys)) if mixture.ramp else 1
    return np.interp(np.arange((len(keys) - 1) * pieces + 1) / pieces, range(len(keys)), keys).tolist()


def _mixed(mixture: Mixture, tasks: list[Pass], key: float) -> Pass:
    """The tasks in the shares that are asked at a key of the schedule. A schedule's end is left to the forecast."""
    if not mixture.is_weighted:
        return Pass([share for task in tasks for share in task.shares])
    sizes = [task.summed(counted_tokens).sum(axis=1) if mixture.by_tokens else task.total(ITEMS) for task in tasks]
    weighed = list(zip(tasks, sizes, mixture.shares(key), strict=True))
    end = np.full(1 + VARIATIONS, np.inf)
    if not (mixture.schedule or mixture.endless):
        ends = np.array([end if task.is_endless else size / asked for task, size, asked in weighed])
        end = np.array([mixture_end(variation, mixture.until) for variation in ends.T])
    is_endless = bool(np.isinf(end[0]))
    scaled = (task.times(ratio(asked if is_endless else asked * end, size)) for task, size, asked in weighed)
    return Pass([share for task in scaled for share in task.shares], is_endless)


def _groups(before: Pass, group_rows: float | None) -> list[Span]:
    """Whole groups of rows, or else one, in random order. A pass that is short gives what it has."""
    shares = [(rows, sample) for amounts, sample in before.shares if sample and (rows := amounts[ITEMS, 0].sum())]
    if not shares:
        return []
    most = max(min(_ARRANGED_ROWS, _ARRANGED_TOKENS // _row_length(before)), 1)
    group_rows = group_rows or most
    count = max(most // group_rows, 1) * group_rows
    count = max(round(count if before.is_endless else min(count, before.total(ITEMS)[0])), 1)
    weights = [sample.weights[0] * rows / sample.weights[0].sum() for rows, sample in shares]
    # Evenly spaced, so that a pass that is drawn whole has each of its rows once.
    ends = np.cumsum(np.concatenate(weights))
    chosen = ends.searchsorted((np.arange(count) + 0.5) * ends[-1] / count)
    span = Span.join([sample.span for _, sample in shares]).take(chosen[permutation(0, count)])
    return [span.slice(start, min(start + int(group_rows), count)) for start in range(0, count, int(group_rows))]


def _row_length(rows: Pass) -> float:
    return max(ratio(rows.total(TOKENS), rows.total(ITEMS))[0], 1)


def _packed(before: Pass, stage: CutStage | GroupStage) -> Pass:
    """``kept`` gives each row's tokens in packs: with its end token, and less what does not fit."""
    kept: Callable[[Span], np.ndarray]
    if isinstance(stage, CutStage):
        made, kept = [stage.cut(rows, 0, True, Silent()).span for rows in _groups(before, None)], stage.sizes
    else:
        group_rows = -(-stage.group_tokens // _row_length(before)) if stage.group_tokens else stage.group_rows
        made = [stage.regroup(group, Silent()) for group in _groups(before, group_rows)]

        def kept(span: Span) -> np.ndarray:
            return tokens_by_row_number(stage.regroup(_numbered(span, ROW), Silent()), len(span))

    if not sum(map(len, made)):
        return _joined(before, 0 * before.amounts[ITEMS], 0 * before.amounts[TOKENS])
    packs, tokens = Span.join(made), before.summed(kept)
    filled = stage.length if isinstance(stage, CutStage) else token_counts(packs).mean()
    return _joined(before, tokens / filled, tokens, Sample(packs, np.ones((1 + VARIATIONS, len(packs)))))


def _batched(before: Pass, stage: BatchStage, tokenized: Tokens | None) -> Pass:
    if stage.size and stage.drop_last and not before.is_endless:
        whole = stage.size * np.floor(before.total(ITEMS) / stage.size + 1e-6)
        before = before.times(ratio(whole, before.total(ITEMS)))
    _, items, tokens = before.amounts
    if stage.size:
        return _joined(before, items / stage.size, tokens)
    groups = _groups(before, stage.group_rows)
    arranged = [stage.arrange(group, Silent()) for group in groups]
    rows, count = max(sum(map(len, groups)), 1), sum(len(bounds) - 1 for _, bounds in arranged)
    kept = sum(len(span) for span, _ in arranged) / rows
    # Batches that are filled up to a number of tokens follow the tokens, which are better known than these groups.
    sampled = sum(int(token_counts(group, tokenized).sum()) for group in groups)
    return _joined(before, tokens * count / sampled if sampled else items * count / rows, tokens * kept)


def _joined(before: Pass, items: np.ndarray, tokens: np.ndarray, sample: Sample | None = None) -> Pass:
    """The packs or batches made of a pass. The last, which is not full, counts as one."""
    if not before.is_endless:
        total = items.sum(axis=1, keepdims=True)
        items = items * ratio(np.ceil(total - 1e-6), total)
    return Pass([_Share(np.array([before.amounts[STORED], items, tokens]), sample)], before.is_endless)
