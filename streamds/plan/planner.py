"""From a recipe to flows. Whatever can be is folded into one ``Read``, whose order is arithmetic on the index."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streamds.columns.span import SourceInfo, Span
from streamds.errors import StreamdsError
from streamds.execution.executor import Executor
from streamds.format import IDENTITY
from streamds.hashing import derive
from streamds.order import windows
from streamds.order.layouts import Mixed, Repeated, Rows, Sliced
from streamds.order.quotas import ENDLESS
from streamds.plan.flows.apply import Apply, Batches, Recut, UnaryFlow
from streamds.plan.flows.base import Flow, Lane
from streamds.plan.flows.mix import Clock, Mixer
from streamds.plan.flows.read import Read, nothing_to_repeat
from streamds.plan.flows.repeat import Limit, Repetition
from streamds.plan.pipeline import Action, Pipeline
from streamds.plan.sizes import size_of, weights_of
from streamds.reading.block_cache import CACHE_BYTES, BlockCache
from streamds.reading.prefetch import SourceReader, portion
from streamds.recipe.counters import Counters
from streamds.recipe.mixture import TASK, NameTask, Weights
from streamds.recipe.nodes import Mix, Node, Source, Step, is_mixed, sources_of, stages_of, task_path, walk
from streamds.recipe.stage import BatchStage, CutStage, GroupStage, RowStage, Stage, Wanted
from streamds.stages.holdout import Holdout
from streamds.stages.ordering import Repeat, Shuffle, Skip, Take
from streamds.stages.provenance import token_counts

_SMALL_SOURCE_BYTES = 8 << 20  # Kept decoded, since a mixture may pass over it many times.
# These two are part of the order: they turn a buffer in bytes into a group of rows.
_BYTES_PER_PACKED_TOKEN = 12
_MOST_SHUFFLED_ROWS = 1 << 16


@dataclass(frozen=True)
class _Demand:
    """What later stages ask of a part of the recipe."""

    wanted: Wanted
    clock: Clock | None
    path: str = ""
    shuffles: tuple[Shuffle, ...] = ()  # On their way down to the sources.
    identities: bool = False
    share: Callable[[int], float] = lambda batch: 1.0
    # For a mixture with a schedule, which must see its output as batches will: it repeats by itself, and runs the
    # row stages that follow it.
    endless: bool = False
    later: tuple[tuple[RowStage, Wanted], ...] = ()


class Plan:
    def __init__(self, node: Node, lanes: int, wanted: Wanted = None, identities: bool = False) -> None:
        self.node, self.lanes = node, lanes
        self.sources = sources_of(node)
        self.infos = tuple(SourceInfo(name, s.reader.url, s.reader.fingerprint) for name, s in self.sources.items())
        self.shares: dict[str, Callable[[int], float]] = {}  # What is asked of each source, by global batch.
        self.batching: BatchStage | None = None
        is_packed = node.traits.packed or any(isinstance(stage, CutStage | GroupStage) for stage in stages_of(node))
        self.flow = self._flow(node, _Demand(wanted, Clock(1), identities=identities and not is_packed))
        self.endless = self._is_endless(self.flow)

    def flows(self, flow: Flow | None = None) -> Iterator[Flow]:
        flow = flow or self.flow
        yield flow
        for inner in flow.parts if isinstance(flow, Mixer) else [flow.input] if isinstance(flow, UnaryFlow) else []:
            yield from self.flows(inner)

    def pipelines(self) -> list[Pipeline]:
        return [flow.pipeline for flow in self.flows() if isinstance(flow, Read | Apply)]

    def executor(self, workers: int = 0, context: Any = None) -> Executor:
        pipelines = [flow.pipeline for flow in self.flows() if isinstance(flow, Read | Apply)]
        tokenizers = {node.traits.tokens.tokenizer: None for _, node in walk(self.node) if node.traits.tokens}
        return Executor(pipelines, list(tokenizers), workers, context)

    def _is_endless(self, flow: Flow) -> bool:
        return flow.count(Lane(self.lanes)) == ENDLESS

    def _flow(self, node: Node, demand: _Demand) -> Flow:
        if isinstance(node, Source):
            return self._read(node, demand)
        if isinstance(node, Mix):
            return self._mix(node, demand)
        stage, clock = node.stage, demand.clock
        if demand.shuffles and _stops_shuffles(stage):
            return _shuffled(self._flow(node, replace(demand, shuffles=())), node, demand.shuffles)
        below = replace(demand, wanted=stage.needs(demand.wanted))
        match stage:
            case RowStage():
                below = replace(below, identities=below.identities or isinstance(stage, Holdout))
                if _has_schedule(node.before, (RowStage, Shuffle)):
                    return self._flow(node.before, replace(below, later=((stage, demand.wanted), *demand.later)))
                below = replace(below, clock=clock if stage.one_to_one and clock and not clock.measure else None)
                return _then(self._flow(node.before, below), stage, demand.wanted)
            case Shuffle():
                return self._flow(node.before, replace(below, shuffles=(stage, *demand.shuffles)))
            case Take(count):
                return self._limited(self._flow(node.before, below), 0, min(count, ENDLESS))
            case Skip(count):
                return self._limited(
                    self._flow(node.before, replace(below, clock=None)), min(count, ENDLESS), ENDLESS, "skip"
                )
            case Repeat(None) if _has_schedule(node.before, (RowStage, Shuffle, CutStage, GroupStage, BatchStage)):
                return self._flow(node.before, replace(below, endless=True))
            case Repeat(times):
                return self._repeated(self._flow(node.before, replace(below, clock=None)), times)
            case CutStage():
                clock = clock and Clock(clock.per_batch * stage.length, stage.sizes)
                return Recut(self._flow(node.before, replace(below, clock=clock)), stage)
            case GroupStage():
                clock = clock and Clock(clock.per_batch * stage.length, token_counts)
                pipeline = Pipeline("", (Action(stage.verb, stage.regroup, False),), False, stage.group_rows)
                return Apply(self._flow(node.before, replace(below, clock=clock)), pipeline)
            case BatchStage():
                self.batching = stage
                rows = self._flow(
                    node.before, replace(below, clock=Clock(stage.size) if clock and stage.size else None)
                )
                return Batches(rows.aligned(stage.size, stage.drop_last) if stage.size else rows, stage)
        raise NotImplementedError(stage)

    def _read(self, source: Source, demand: _Demand) -> Read:
        name, shuffle, small = demand.path, None, int(_SMALL_SOURCE_BYTES * portion(len(self.sources)))
        if demand.shuffles:
            largest = max(demand.shuffles, key=partial(_in_bytes, source.row_size))
            key = derive(name, [shuffle.seed for shuffle in demand.shuffles]) >> 11  # Exact in any reader of JSON.
            shuffle = windows.Shuffle(key, largest.buffer, largest.unit)
            if self.lanes == 1:
                small = max(small, int(_in_bytes(source.row_size, largest)))
        columns = [column for column in source.traits.columns if demand.wanted is None or column in demand.wanted]
        if source.windowed_rows is None:
            cache = int(CACHE_BYTES * portion(len(self.sources)))
        else:
            cache = 2 * small if source.count * source.row_size <= small else 0
        stored = BlockCache(source.reader, [*columns, IDENTITY] if demand.identities else columns, cache)
        self.shares[name] = demand.share
        reader = SourceReader(source, stored, list(self.sources).index(name), self.infos)
        return Read(Rows(name, source.count, shuffle), Pipeline(name), {name: reader})

    def _limited(self, flow: Flow, start: int, stop: int, verb: str = "take") -> Flow:
        # An endless layout cannot be cut into ranges, so lanes skip in their own rounds.
        can_cut = stop < ENDLESS or self.lanes == 1 or not self._is_endless(flow)
        if can_cut and _is_counted(flow):
            assert isinstance(flow, Read)
            return replace(flow, layout=Sliced(flow.layout, start, stop))
        if can_cut and isinstance(flow, Batches) and flow.stage.group_rows is None and _is_counted(flow.input):
            low, high = (min(edge * (flow.stage.size or 1), ENDLESS) for edge in (start, stop))
            return replace(flow, input=self._limited(flow.input, low, high))
        if self.lanes > 1 and flow.count(Lane(self.lanes)) is None:
            raise StreamdsError(
                f"{verb} counts over the whole stream, but after filter, holdout, flat_map, pack or a mixture that is "
                f"weighed as it is read, {self.lanes} lanes cannot know each other's counts. Put "
                f"{'take' if verb == 'cap' else verb} before that stage, or use lanes=1."
            )
        return Limit(flow, start, stop)

    def _repeated(self, flow: Flow, times: int | None) -> Flow:
        if self._is_endless(flow):
            return flow if times != 0 else self._limited(flow, 0, 0)
        if not isinstance(flow, Read):
            return Repetition(flow, times) if times != 0 else Limit(flow, 0, 0)
        if times is None and not flow.layout.count:
            raise nothing_to_repeat(flow.sources)
        return replace(flow, layout=Repeated(flow.layout, times))

    def _mix(self, node: Mix, demand: _Demand) -> Flow:
        mixture = node.mixture
        weighted = mixture.weights is not None or mixture.temperature is not None
        phases = ((0, weights_of(node)), *mixture.schedule)
        used = [task for task in range(len(node.parts)) if any(weights[task] for _, weights in phases)]
        tokens = node.traits.tokens if weighted and mixture.by == "tokens" else None
        parts = [self._task(node, task, phases, demand, tokens.inputs if tokens else ()) for task in used]
        phases = tuple((batch, tuple(weights[task] for task in used)) for batch, weights in phases)
        endless = [self._is_endless(part) for part in parts]
        if any(endless) and not weighted:
            name = mixture.names[used[endless.index(True)]]
            raise StreamdsError(f"Task {name!r} is endless, so the mixture needs weights or a temperature.")
        repeats = weighted and (mixture.until == "all" or demand.endless)

        reads = [part for part in parts if isinstance(part, Read) and (part.pipeline.one_to_one or not weighted)]
        if len(reads) == len(parts) and tokens is None and not mixture.schedule:
            for read in reads:
                if repeats and not read.layout.count:
                    raise nothing_to_repeat(read.sources)
            layout = Mixed(tuple(read.layout for read in reads), phases[0][1] if weighted else None, mixture.until)
            readers = {name: reader for read in reads for name, reader in read.readers.items()}
            return Read(layout, Pipeline.merging(tuple(read.pipeline for read in reads)), readers)

        clock = demand.clock if mixture.schedule else Clock(1)
        if clock is None:
            raise StreamdsError(
                "A schedule counts batches, so what follows its mixture must make batches of a known number of rows "
                "or tokens: row stages, shuffle, pack, take, batch(size) and an endless repeat. It cannot be nested "
                "in another mixture, or be followed by skip, repeat(times), max_tokens or group_by."
            )
        if not repeats:
            return Mixer(tuple(parts), phases, tokens, "first" if weighted else "last", clock)
        until = "last" if demand.endless or any(endless) else "all"
        return Mixer(tuple(self._repeated(part, None) for part in parts), phases, tokens, until, clock)

    def _task(
        self, node: Mix, task: int, phases: tuple[tuple[int, Weights], ...], demand: _Demand, counted: tuple[str, ...]
    ) -> Flow:
        """One task of a mixture. The columns ``counted`` are read whether or not anything later wants them."""

        def share(batch: int) -> float:
            weights = next(weights for begins, weights in reversed(phases) if begins <= batch)
            return weights[task] / (sum(weights) or 1)

        def keeping(wanted: Wanted, *more: str) -> Wanted:
            return None if wanted is None else wanted | {*counted, *more}

        name, part, cap = node.mixture.names[task], node.parts[task], node.mixture.caps[task]
        of_buffer = sum(share(begins) for begins, _ in phases) / len(phases)
        shuffles = tuple(replace(asked, buffer=max(1, round(asked.buffer * of_buffer))) for asked in demand.shuffles)
        wanted, path = keeping(demand.wanted, TASK), task_path(demand.path, name)
        flow = self._flow(
            part, _Demand(wanted, None, path, shuffles, demand.identities, lambda at: demand.share(at) * share(at))
        )
        if cap is not None:
            # On stored rows, so that it also holds before a filter, on any number of lanes.
            if isinstance(flow, Read):
                flow = replace(flow, layout=Sliced(flow.layout, 0, cap))
            else:
                flow = self._limited(flow, 0, cap, "cap")
        for stage, wanted in ((NameTask(name, is_mixed(part)), demand.wanted), *demand.later):
            flow = _then(flow, stage, keeping(wanted))
        return flow


def _is_counted(flow: Flow) -> bool:
    return isinstance(flow, Read) and flow.pipeline.one_to_one


def _has_schedule(node: Node, through: tuple[type[Stage], ...]) -> bool:
    while isinstance(node, Step) and (isinstance(node.stage, through) or node.stage == Repeat(None)):
        node = node.before
    return isinstance(node, Mix) and bool(node.mixture.schedule)


def _then(flow: Flow, stage: RowStage, wanted: Wanted) -> Flow:
    if isinstance(flow, Read) or (isinstance(flow, Apply) and not flow.pipeline.group_rows and not stage.group_rows):
        return replace(flow, pipeline=flow.pipeline.then(stage, wanted))
    return Apply(flow, Pipeline("").then(stage, wanted))


def _stops_shuffles(stage: Stage) -> bool:
    return isinstance(stage, Take | Skip | CutStage | GroupStage) or (isinstance(stage, RowStage) and stage.multiplies)


def _in_bytes(row_size: float, shuffle: Shuffle) -> float:
    return shuffle.buffer * row_size if shuffle.unit == "rows" else shuffle.buffer


def _shuffled(flow: Flow, node: Step, shuffles: tuple[Shuffle, ...]) -> Flow:
    """Shuffle fixed groups of a flow's output."""
    if isinstance(node.stage, CutStage | GroupStage):
        row_size = _BYTES_PER_PACKED_TOKEN * node.stage.length
    else:
        size = size_of(node)
        row_size = int(size.bytes / size.rows) + 1 if size.rows else 1
    rows = max(s.buffer if s.unit == "rows" else min(s.buffer // row_size + 1, _MOST_SHUFFLED_ROWS) for s in shuffles)
    seeds = [shuffle.seed for shuffle in shuffles]

    def shuffle(span: Span, counters: Counters) -> Span:
        return span.take(np.argsort(span.random("shuffle", seeds), kind="stable"))

    return Apply(flow, Pipeline("", (Action("shuffle", shuffle, True),), True, rows))
