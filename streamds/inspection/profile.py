"""``profile``, in two runs: the recipe as it is, for times and shares; and traced, for lengths and labels."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.arguments import byte_size, whole_number
from streamds.columns.arrays import ABSENT, Column, ListArray, is_list, is_text
from streamds.columns.ragged import ranges
from streamds.columns.span import HIDDEN, SOURCE, Span
from streamds.columns.values import decode_values
from streamds.display import count, percent
from streamds.errors import StreamdsError
from streamds.execution import run
from streamds.inspection.forecast import Forecast
from streamds.inspection.lengths import Lengths, Unit
from streamds.inspection.page import Field, Fields, Note, Page, PageBlock, PageSection, Table
from streamds.inspection.reprs import steps
from streamds.inspection.tracing import Silent, trace_columns, traced, traits_along, up_to
from streamds.order.quotas import ENDLESS
from streamds.plan.flows.read import READ, Read
from streamds.plan.lane import Lane
from streamds.plan.planner import Plan
from streamds.reading.counted import SourceReader
from streamds.recipe.nodes import Mix, Node, Recipe, Source, Step, followed_by, sources_of, stages_of
from streamds.recipe.stage import BatchStage, PackStage, RangeStage, RepeatStage
from streamds.recipe.style import INPUT_IDS, LABELS, TOKEN_TYPE_IDS
from streamds.recipe.trace import Trace
from streamds.stages.ids import is_present
from streamds.stages.ordering import Shuffle, Take
from streamds.stages.provenance import task_totals
from streamds.storage.filesystems import scheme_of
from streamds.tables import cells

_MOST_ROWS = 100_000  # In a sample that is given in bytes.
_BATCHES_AT_ONCE = 32
_SHUFFLED_BYTES = 64 << 20
_TIMED_BYTES = 8 << 20
_MOST_CLASSES = 12  # A column with no label names and more distinct values than this is not taken for labels,
_MOST_LABELS = 10_000  # unless its name says so.
_LABEL_COLUMNS = ("label", "labels", "class", "category")
_MOST_FIELDS = 24  # Of text that is not tokenized, for each task.
_SHOWN_LABELS = 20
_ADVICE = {"read": "Reading fewer columns may help.", "pack": "", "batch": "", "shuffle": ""}


@dataclass(repr=False)
class Profile(Page):
    """What ``stream.profile()`` returns. Print it, write ``to_html()`` to a file, or read its figures."""

    rows: int = 0  # That were looked at, before packing.
    tokens: int = 0  # In them, without padding.
    sampled: bool = False
    lengths: list[Lengths] = field(default_factory=list)
    labels: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)  # By task, column and class.
    tasks: dict[str, dict[str, float]] = field(default_factory=dict)  # Shares: asked for, of rows and of tokens.
    padding: float | None = None  # The share of positions, if the stream is packed or batched.
    counts: dict[str, int] = field(default_factory=dict)  # What stages cut or dropped, named as in ``Loader.stats``.
    seconds: dict[str, float] = field(default_factory=dict)  # By stage, in one process.
    recipe: list[Field] = field(default_factory=list)
    remote: bool = False  # Whether any source is read from a URL, which a disk cache could serve.
    plan: Forecast | None = None  # ``streamds stats`` adds one.

    _side_by_side = True

    @property
    def bottleneck(self) -> str | None:
        return max(self.seconds, key=self.seconds.__getitem__, default=None)

    def to_dict(self) -> dict[str, Any]:
        """The figures as JSON values: ``json.dumps(profile.to_dict())``."""
        names = ("rows", "tokens", "sampled", "labels", "tasks", "padding", "counts", "seconds", "bottleneck")
        figures = {name: getattr(self, name) for name in names} | {"lengths": [each.to_dict() for each in self.lengths]}
        return figures if self.plan is None else figures | {"plan": self.plan.to_dict()}

    def _content(self) -> tuple[str, Iterator[PageBlock]]:
        rows = count(self.rows, "row")
        if self.sampled:
            title = f"Profile of a sample of {rows}"
        else:
            title = f"Profile of all {rows}" if self.rows > 1 else f"Profile of {rows}"
        return title + (f", {count(self.tokens, 'token')}" if self.tokens else ""), self._blocks()

    def _blocks(self) -> Iterator[PageBlock]:
        if self.sampled:
            yield Note(
                "These figures are estimates. Lengths and labels are from shuffled rows, the rest from the first rows. "
                "For the whole epoch, set sample to None (on the command line, to all)."
            )
        for each in self.lengths:
            yield PageSection(f"{_of(each.task, each.name)}: {each.unit}", each.blocks())
        for task, columns in self.labels.items():
            for name, counts in columns.items():
                yield PageSection(f"{_of(task, name)}: balance", list(_balance(counts)))
        if self.tasks:
            yield PageSection("Task shares", [self._task_table()])
        if self.plan is not None:
            yield PageSection(self.plan.title, list(self.plan.blocks()))
        if self.padding is not None or self.counts:
            rows = [] if self.padding is None else [["padding", percent(self.padding)]]
            rows += [[name.replace("_", " "), f"{number:,}"] for name, number in self.counts.items()]
            yield PageSection("Padding and losses", [Table(["in this recipe", ""], rows, [1])])
        if self.rows and (total := sum(self.seconds.values())):
            yield PageSection("Time, in one process", list(self._times(total)))
        yield PageSection("Recipe", [Fields(self.recipe)])

    def _task_table(self) -> Table:
        kinds = ["asked", "rows", "tokens"] if self.tokens else ["asked", "rows"]
        rows = [[task, *(percent(shares[kind]) for kind in kinds)] for task, shares in self.tasks.items()]
        return Table(["task", *kinds], rows, range(1, 4), [shares[kinds[-1]] for shares in self.tasks.values()])

    def _times(self, total: float) -> Iterator[PageBlock]:
        rows = [[verb, f"{1e6 * each / self.rows:,.1f}", percent(each / total)] for verb, each in self.seconds.items()]
        yield Table(["stage", "µs a row", "share"], rows, [1, 2], [each / total for each in self.seconds.values()])
        advice = _ADVICE.get(str(self.bottleneck), "Loader(num_workers=) runs it on more cores.")
        if self.bottleneck == "read" and self.remote:
            advice += " So may a disk cache, as with sds.open(url, cache=True)."
        yield Note(f"{self.rows / total:,.0f} rows a second. The bottleneck is {self.bottleneck}. {advice}".strip())


def _of(task: str, name: str) -> str:
    return f"{task} / {name}" if task else name


def _balance(counts: dict[str, int]) -> Iterator[PageBlock]:
    total, shown = sum(counts.values()), list(counts.items())[:_SHOWN_LABELS]
    rows = [[name, f"{number:,}", percent(number / total)] for name, number in shown]
    yield Table(["value", "count", "share"], rows, [1, 2], [number / total for _, number in shown])
    if len(counts) > len(shown):
        yield Note(f"... and {len(counts) - len(shown):,} more, down to a count of {min(counts.values()):,}.")


def profile(recipe: Recipe, sample: int | str | None) -> Profile:
    plan, made = Plan(recipe.node, 1), Profile(recipe=steps(recipe.node))
    made.remote = any(scheme_of(source.reader.url) for source in plan.sources.values())
    limit, total = _most_rows(plan, sample), plan.flow.count(Lane(1))
    size = 1 if plan.batching is None else plan.batching.size
    # Where rows can be counted the sample is exact. Elsewhere it ends with the span in which it is full.
    if total is not None and size is not None and not plan.node.traits.packed and total * size >= limit + size:
        plan, made.sampled = Plan(followed_by(recipe.node, [Take(math.ceil(limit / size))]), 1), True
    _run(plan, recipe.epoch, limit, made)

    node = up_to(recipe.node, (BatchStage, PackStage))
    rows = traced(node)
    if made.sampled:  # The first rows of a sorted file say little of the rest.
        rows = _shuffled_at_sources(rows, _SHUFFLED_BYTES // len(plan.sources))
    # Rows that pack or drop_last left out are surveyed too, but not those beyond a take that follows them.
    left = made.rows if made.sampled or _limits(node) < _limits(recipe.node) else ENDLESS
    survey = _Survey(node)
    spans = run.spans(Recipe(rows, recipe.epoch), counters=Silent())
    with closing(spans):
        while left > 0 and (span := next(spans, None)) is not None:
            survey.add(span.slice(0, min(left, len(span))))
            left -= len(span)
    made.lengths, made.labels = survey.lengths(), survey.labels()
    return made


def _most_rows(plan: Plan, sample: int | str | None) -> float:
    """The size of the sample in rows."""
    if sample is None and plan.endless:
        raise StreamdsError("This stream never ends, so it has no whole epoch to profile. Give a size of sample.")
    if not isinstance(sample, str):
        return math.inf if sample is None else whole_number("sample", sample, 1)
    row_size = sum(plan.sources[name].row_size * share for name, share in plan.shares(0).items() if share)
    return min(max(byte_size("sample", sample) // max(row_size, 1), 1), _MOST_ROWS)


def _shuffled_at_sources(node: Node, buffer: int) -> Node:
    """The same rows in another order. Stored rows are shuffled, so no stage runs on more of them than are used."""
    if isinstance(node, Source):
        return followed_by(node, [Shuffle(buffer, "bytes", 0)])
    if isinstance(node, Step) and isinstance(node.stage, RangeStage):
        return node  # A shuffle before take or skip would change which rows are kept.
    if isinstance(node, Mix):  # So would one before a cap.
        tasks = zip(node.parts, node.mixture.caps, strict=True)
        return replace(node, parts=tuple(part if cap else _shuffled_at_sources(part, buffer) for part, cap in tasks))
    return replace(node, before=_shuffled_at_sources(node.before, buffer))


def _limits(node: Node) -> int:
    """How many stages set the number of rows or passes."""
    return sum(isinstance(stage, RangeStage | RepeatStage) for stage in stages_of(node))


def _run(plan: Plan, epoch: int, limit: float, made: Profile) -> None:
    """Runs the plan until it has given ``limit`` rows, and writes its times, counts and task shares into ``made``."""
    pa.array([0])  # Arrow's first conversion imports pandas. That and loading an engine are no part of a row's cost.
    for tokenizer in plan.tokenizers():
        tokenizer.prepare()
    counters, first_read = Silent(), None
    running = run.Execution(plan, counters=counters)
    rows, tokens = np.zeros((2, len(plan.sources)), np.int64)
    with closing(running.chunks(epoch)) as chunks:
        for chunk in chunks:
            if rows.sum() >= limit:
                made.sampled = True
                break
            first_read = counters.seconds.get("read", 0.0) if first_read is None else first_read
            if chunk.bounds is not None:
                for at in range(0, len(chunk), _BATCHES_AT_ONCE):
                    running.items(chunk.span, chunk.bounds[at : at + _BATCHES_AT_ONCE + 1], counters)
            more_rows, more_tokens = task_totals(chunk.span, plan.node.traits.tokens)
            rows, tokens = rows + more_rows, tokens + more_tokens
            made.seconds = dict(counters.seconds)
            made.counts = {name: n for name, n in counters.counts.items() if n and not name.startswith(HIDDEN)}
    made.rows, made.tokens = int(rows.sum()), int(tokens.sum())
    padding = made.counts.pop("padding_tokens", 0)
    if made.tokens and (plan.batching is not None or plan.node.traits.packed):
        made.padding = padding / (padding + made.tokens)
    by_task = dict(zip(plan.sources, rows.tolist(), strict=True))
    if made.sampled:
        # The first read fills a whole shuffle buffer, of which a sample uses a part.
        readers = {
            name: reader for flow in plan.flows() if isinstance(flow, Read) for name, reader in flow.readers.items()
        }
        fetching = sum(
            _cost_of_a_row(reader) * (counters.counts[READ + n] or by_task[n]) for n, reader in readers.items()
        )
        made.seconds["read"] = max(made.seconds.get("read", 0.0) - (first_read or 0.0), fetching)
    if list(plan.sources) != [""]:
        for (name, asked), own_tokens in zip(plan.shares(0).items(), tokens.tolist(), strict=True):
            shares = by_task[name] / max(made.rows, 1), own_tokens / max(made.tokens, 1)
            made.tasks[name] = dict(zip(("asked", "rows", "tokens"), (asked, *shares), strict=True))


def _cost_of_a_row(source: SourceReader) -> float:
    """Seconds to fetch and decode one, judged by some blocks."""
    reader = source.stored.reader
    if not reader.num_rows:
        return 0.0
    (table,) = reader.block_tables([0])
    blocks = min(int(np.searchsorted(np.cumsum(table.sizes), _TIMED_BYTES)) + 1, len(table.rows))
    began = time.perf_counter()
    for _ in source.stored.with_cache(0).blocks([(0, number) for number in range(blocks)]):
        pass
    return (time.perf_counter() - began) / int(table.rows[:blocks].sum())


class _Survey:
    """Lengths and labels by task, in memory that does not grow with the rows."""

    def __init__(self, node: Node) -> None:
        self._tasks = list(sources_of(node))
        # A mixture forgets label names on which its tasks differ, but each task's own still hold.
        self._names = {
            task: {name: names for each in traits_along(node, task) for name, names in each.label_names.items()}
            for task in self._tasks
        }
        self._lengths: dict[tuple[str, str], Lengths] = {}
        self._labels: dict[tuple[str, str], Counter[object] | None] = {}

    def add(self, span: Span) -> None:
        for number in np.unique(span.marks[:, SOURCE]).tolist():
            task = span.sources[number].name
            own = span if len(span.sources) == 1 else span.take(np.flatnonzero(span.marks[:, SOURCE] == number))
            traces = [column for column in trace_columns(own) if column[0] is not ABSENT and column[0][0].encoded]
            for column in traces:
                rows: dict[Trace, list[int]] = {}
                for trace, row in column:
                    rows.setdefault(trace, []).append(row)
                for trace, chosen in rows.items():
                    self._add_tokens(task, trace, np.unique(chosen))  # The windows on one row count once.
            made = {TOKEN_TYPE_IDS, LABELS} if traces else set()
            made |= {encoded.column for column in traces for encoded in column[0][0].encoded}
            for name in own.visible:
                if not (task and name == "task") and is_present(own.columns[name]).any():
                    self._add_column(task, name, own.columns[name], name in made, bool(traces))

    def _series(self, task: str, name: str, unit: Unit, is_sequence: bool = False, limit: int | None = None) -> Lengths:
        return self._lengths.setdefault((task, name), Lengths(task, name, unit, is_sequence, limit))

    def _add_tokens(self, task: str, trace: Trace, rows: np.ndarray) -> None:
        for each in trace.encoded:
            places = rows if each.lines is None else ranges(each.lines[rows], np.diff(each.lines)[rows])
            name = f"{each.column} ({' + '.join(each.fields)})" if trace.shown else each.fields[0]
            self._series(task, name, "tokens", True, each.limit).add(each.lengths[places])
            for text, part in zip(each.fields, each.whole, strict=True) if len(each.whole) > 1 else ():
                self._series(task, text, "tokens").add(part.lengths[places])

    def _add_column(self, task: str, name: str, column: Column, is_made: bool, is_tokenized: bool) -> None:
        if is_made and not isinstance(column, pa.Array):
            return
        try:
            array = cells.typed(column)
        except StreamdsError:  # Objects of a user's own, such as decoded images.
            return
        names = self._names[task]
        if name in names and isinstance(array, ListArray) and not is_made:
            array = array.flatten()
        for path, leaf in _leaves(name, array):
            if pa.types.is_integer(leaf.type) or pa.types.is_boolean(leaf.type) or is_text(leaf.type):
                self._add_labels(task, path, leaf)
            is_known = (task, path) in self._lengths
            has_room = is_known or sum(own == task for own, _ in self._lengths) < _MOST_FIELDS
            if not is_tokenized and has_room and (is_text(leaf.type) or is_list(leaf.type)):
                is_ids = path == INPUT_IDS
                unit: Unit = "tokens" if is_ids else "items" if is_list(leaf.type) else "characters"
                self._series(task, path, unit, is_ids).add(cells.lengths(leaf, path).drop_null().to_numpy())

    def _is_named(self, task: str, path: str) -> bool:
        return path in self._names[task] or path in _LABEL_COLUMNS

    def _add_labels(self, task: str, path: str, array: pa.Array) -> None:
        if (counts := self._labels.setdefault((task, path), Counter())) is None:
            return
        values, numbers = pc.value_counts(array).flatten()
        most = np.inf if path in self._names[task] else _MOST_LABELS if self._is_named(task, path) else _MOST_CLASSES
        if len(values) <= most:
            counts.update(dict(zip(decode_values(values), decode_values(numbers), strict=True)))
        if max(len(values), len(counts)) > most:
            self._labels[task, path] = None

    def labels(self) -> dict[str, dict[str, dict[str, int]]]:
        found: dict[str, dict[str, dict[str, int]]] = {}
        for (task, path), counts in sorted(self._labels.items(), key=lambda item: self._tasks.index(item[0][0])):
            if counts and (self._is_named(task, path) or 1 < len(counts) <= counts.total() / 4):
                names: dict[object, str] = dict(enumerate(self._names[task].get(path, ())))
                named = Counter(dict.fromkeys(names.values(), 0))  # A class that never comes is worth seeing.
                for value, number in counts.items():
                    named["(missing)" if value is None else names.get(value, str(value))] += number
                found.setdefault(task, {})[path] = dict(named.most_common())
        return found

    def lengths(self) -> list[Lengths]:
        labels = self.labels()
        found = (each for each in self._lengths.values() if each.counts)
        shown = (each for each in found if each.unit == "tokens" or each.name not in labels.get(each.task, ()))
        return sorted(shown, key=lambda each: self._tasks.index(each.task))


def _leaves(path: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """The fields of records; for lists of records, the lists and then their fields."""
    if isinstance(array, pa.StructArray):
        for name, values in zip(array.type.names, array.flatten(), strict=True):
            yield from _leaves(f"{path}.{name}", values)
        return
    yield path, array
    if isinstance(array, ListArray) and pa.types.is_struct(array.type.value_type):
        yield from _leaves(path, array.flatten())
