"""``Forecast``: how many steps a run takes and what each task gives to it, and the page that shows that."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np

from streamds.arguments import whole_number
from streamds.display import count, percent
from streamds.errors import StreamdsError, UnknownLength
from streamds.inspection.estimating import ITEMS, STORED, TOKENS, Estimator, knots, ratio
from streamds.inspection.page import Note, Page, PageBlock, ShareChart, Table
from streamds.inspection.sampling import VARIATION, VARIATIONS
from streamds.order.quotas import mixture_end
from streamds.plan.planner import Plan
from streamds.recipe.nodes import Node

# The sample starts small and grows, until the error is small enough or the next one would take too long.
_FIRST_ROWS, _FIRST_BYTES, _GROWTH = 512, 1 << 20, 4
_ROUNDS, _MOST_BYTES = 7, 256 << 20
_GOOD_ERROR = 0.015
_MOST_SECONDS = 12
_FEWEST_ROUNDS = 3  # A smaller sample can seem precise only because it has missed what is rare.
_MOST_TASKS_SHOWN = 50
_RAMP_STAIRS = 256
_CHART_STEPS = 201


@dataclass(frozen=True)
class TaskForecast:
    """What one task gives to a run. Its figures can also be read by key, like those in ``Loader.stats``."""

    tokens: int
    passes: float
    error: float  # The larger of the two figures' likely errors.

    def __getitem__(self, name: str) -> float:
        return vars(self)[name]


@dataclass(frozen=True, repr=False)
class Forecast(Page):
    """What ``stream.plan()`` returns. Print it, or read its figures. They count all ranks together."""

    steps: int
    tokens: int  # Without padding.
    error: float  # Of those two, as a fraction. The true figures are this near in about 19 of 20 cases.
    epochs: float | None  # None for an endless stream.
    world_size: int
    tasks: dict[str, TaskForecast]  # A stream that is no mixture has one, whose name is "".
    notes: list[str]
    at_steps: list[int]  # Some steps from all over the run.
    shares: dict[str, list[float]]  # Each task's, of the tokens at those steps or, if there are none, of the rows.

    def to_dict(self) -> dict[str, object]:
        """The figures, as plain JSON."""
        return asdict(self)

    @property
    def title(self) -> str:
        title = f"Plan for {count(self.steps, 'step')} on {count(self.world_size, 'rank')}"
        return title + (f": {count(self.tokens, 'token')}" if self.tokens else "")

    def _content(self) -> tuple[str, Iterator[PageBlock]]:
        return self.title, self.blocks()

    def blocks(self) -> Iterator[PageBlock]:
        shown = self.tasks
        if len(shown) > _MOST_TASKS_SHOWN:
            shown = dict(sorted(shown.items(), key=lambda item: -item[1].passes)[:_MOST_TASKS_SHOWN])
            yield Note(f"Of {len(self.tasks):,} tasks, these are repeated most.")
        rows = []
        for name, task in shown.items():
            tokens = [f"{task.tokens:,}", percent(task.tokens / self.tokens)] if self.tokens else []
            passes = f"{task.passes:,.2f}" if task.passes >= 0.1 else f"{task.passes:.2g}"
            rows.append([name or "(all)", *tokens, passes, f"±{task.error:.1%}"])
        header = ["task", *(["tokens", "share"] if self.tokens else []), "passes", "error"]
        yield Table(header, rows, range(1, len(header)))
        if len(self.shares) > 1:
            yield ShareChart(f"Share of the {'tokens' if self.tokens else 'rows'}, by step", self.at_steps, self.shares)
        yield from map(Note, self.notes)


def forecast(node: Node, tokens: float | None, steps: int | None, world_size: int) -> Forecast:
    world_size = whole_number("world_size", world_size, 1)
    if tokens is not None and steps is not None:
        raise StreamdsError("plan takes tokens= or steps=, and tells the other. Leave one out.")
    tokens, steps = _budget("tokens", tokens), _budget("steps", steps)
    plan = Plan(node, 1)
    if plan.endless and not (tokens or steps):
        raise UnknownLength("This stream never ends, so plan needs a budget. Give tokens= or steps=.")
    for tokenizer in plan.tokenizers():
        tokenizer.prepare()
    began, number = time.monotonic(), 0
    while True:
        round_began = time.monotonic()
        estimate = Estimator(plan, _FIRST_ROWS * _GROWTH**number, min(_FIRST_BYTES * _GROWTH**number, _MOST_BYTES))
        now, number = time.monotonic(), number + 1
        is_last = estimate.is_whole or number == _ROUNDS or now - began + _GROWTH * (now - round_began) > _MOST_SECONDS
        if is_last or (number >= _FEWEST_ROUNDS and not estimate.barren):
            made = _forecast(estimate, tokens, steps, world_size)
            if is_last or max(made.error, *(task.error for task in made.tasks.values())) <= _GOOD_ERROR:
                return made


def _budget(name: str, value: float | None) -> int | None:
    whole = round(value) if isinstance(value, float) and math.isfinite(value) else value
    return None if whole is None else whole_number(name, whole, 1)


def _forecast(estimate: Estimator, tokens: int | None, steps: int | None, ranks: int) -> Forecast:
    runs = [_ProjectedRun(estimate, variation, ranks) for variation in range(1 + VARIATIONS)]
    if not runs[0].rates[-1, ITEMS].sum():
        rows = "row" if estimate.is_whole else f"row of a sample of {estimate.sampled_rows:,}"
        raise StreamdsError(
            f"No {rows} reaches the end of this stream, so there is nothing to plan. Check its filters."
        )
    if tokens and not runs[0].rates[-1, TOKENS].sum():
        raise StreamdsError("This stream has no tokens to count. Tokenize it first, or give steps=.")
    all_steps = np.array([steps or (run.steps_for(tokens) if tokens else run.epoch_steps) for run in runs])
    whole_steps = math.ceil(all_steps[0] - 1e-6)
    totals = np.array([run.after(own + whole_steps - all_steps[0]) for run, own in zip(runs, all_steps, strict=True)])
    by_task, passes = totals[:, TOKENS], ratio(totals[:, STORED], np.column_stack(list(estimate.counts.values())))
    errors = np.maximum(_error(by_task), _error(passes)).tolist()
    tasks = zip(estimate.counts, by_task[0].tolist(), passes[0].tolist(), errors, strict=True)
    error = float(max(_error(all_steps), _error(by_task.sum(axis=1))))
    epochs = whole_steps / runs[0].epoch_steps if math.isfinite(runs[0].epoch_steps) else None

    notes = [f"From a sample of {count(estimate.sampled_rows, 'row')}. Steps and tokens are likely within {error:.1%}."]
    notes = [f"From all {count(estimate.sampled_rows, 'row')}."] if estimate.is_whole else notes
    if epochs is not None:
        share = "" if epochs == 1 else f" This is {epochs:,.3g} of them."
        notes.append(f"An epoch has {count(int(runs[0].epoch_steps), 'step')}.{share}")
    if estimate.barren:
        notes.append(f"No sampled row of {', '.join(map(repr, estimate.barren))} was kept, so nothing is known of it.")
    if estimate.bad_rows:
        notes.append(f"A stage fails on {count(estimate.bad_rows, 'row')} of these. A run needs Loader(skip_errors=).")
    by_name = dict.fromkeys(estimate.plan.sources, TaskForecast(0, 0.0, 0.0))
    by_name |= {name: TaskForecast(round(own), passes, error) for name, own, passes, error in tasks}
    at_steps = sorted({round(step) for step in np.linspace(0, max(whole_steps - 1, 0), _CHART_STEPS)})
    kind = TOKENS if by_task[0].any() else ITEMS
    amounts = np.array([(runs[0].after(step + 1) - runs[0].after(step))[kind] for step in at_steps])
    shares = dict(zip(estimate.counts, ratio(amounts, amounts.sum(axis=1, keepdims=True)).T.tolist(), strict=True))
    return Forecast(whole_steps, round(by_task[0].sum()), error, epochs, ranks, by_name, notes, at_steps, shares)


def _error(values: np.ndarray) -> np.ndarray:
    """Two standard errors, as a fraction of the estimate."""
    return ratio(2 / VARIATION * np.sqrt(((values[1:] - values[0]) ** 2).mean(axis=0)), values[0])


def _in_stairs(keys: np.ndarray, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rates that move in a straight line from key to key, as many short phases."""
    pieces = -(-_RAMP_STAIRS // len(keys))
    knot, piece = np.divmod(np.arange((len(keys) - 1) * pieces), pieces)
    starts = keys[knot] + np.diff(keys)[knot] * piece / pieces
    middles = rates[knot] + np.diff(rates, axis=0)[knot] * ((piece + 0.5) / pieces)[:, None, None]
    return np.append(starts, keys[-1]), np.concatenate([middles, rates[-1:]])


class _ProjectedRun:
    """A run by one variation of an estimate: epochs, each of phases in which every batch is alike."""

    def __init__(self, estimate: Estimator, variation: int, ranks: int) -> None:
        self._ranks, last = ranks, estimate.phases[-1]
        # The amounts of one batch, by phase, kind and source.
        amounts = np.array([each.amounts[:, variation] for each in estimate.phases])
        self.rates = ratio(amounts, amounts[:, ITEMS].sum(axis=1)[:, None, None])
        self._edges = [0.0, math.inf]
        self._batches = math.inf if last.is_endless else last.total(ITEMS)[variation]  # Of an epoch.
        if estimate.scheduled is not None:
            mixture, tasks = estimate.scheduled
            keys = np.array(knots(mixture))
            if mixture.ramp:
                keys, self.rates = _in_stairs(keys, self.rates)
            if mixture.counts_tokens:
                keys = np.append(0, np.cumsum(ratio(np.diff(keys), self.rates[:-1, TOKENS].sum(axis=1))))
            self._edges = [*keys.tolist(), math.inf]
            first_pass = np.hstack([np.where(t.is_endless, np.inf, t.amounts[STORED, variation]) for t in tasks])
            ends = []
            for stored, rates in zip(first_pass, self.rates[:, STORED].T, strict=True):
                if rates.any():
                    # A task that is switched off before its first pass is over is not waited for.
                    off = self._edges[np.flatnonzero(rates)[-1] + 1] if mixture.until == "all" else math.inf
                    ends.append(min(self._reaching(stored, rates), off))
            if not mixture.endless:
                self._batches = min(self._batches, mixture_end(ends or [0], mixture.until))
        self.epoch_steps = max(np.ceil(self._batches / ranks - 1e-6), 1)

    def after(self, steps: float) -> np.ndarray:
        """The amounts of so many steps, by kind and source."""
        epochs, rest = (0.0, steps) if math.isinf(self._batches) else divmod(steps, self.epoch_steps)
        batches = self._by_phase(min(rest * self._ranks, self._batches))
        batches += epochs * self._by_phase(self._batches) if epochs else 0
        return np.tensordot(batches, self.rates, 1)

    def steps_for(self, tokens: float) -> float:
        rates, steps = self.rates[:, TOKENS].sum(axis=1), 0.0
        if math.isfinite(self._batches):
            each = self._by_phase(self._batches) @ rates
            epochs = math.ceil(tokens / each - 1e-9) - 1
            tokens, steps = tokens - epochs * each, epochs * self.epoch_steps
        return steps + self._reaching(tokens, rates) / self._ranks

    def _by_phase(self, batches: float) -> np.ndarray:
        return np.diff(np.minimum(self._edges, batches))

    def _reaching(self, amount: float, rates: np.ndarray) -> float:
        """The batch at which so much has come, at these rates by phase."""
        for begins, ends, rate in zip(self._edges, self._edges[1:], rates, strict=False):
            if rate and begins + amount / rate <= ends:
                return begins + amount / rate
            amount -= rate * (ends - begins) if rate else 0
        return math.inf
