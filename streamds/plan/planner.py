"""From a recipe to flows.

The planner goes from the recipe's last node down to its sources, and carries along what later stages ask of earlier
ones. On the way back it builds the flows, and folds whatever it can into one ``Read``.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal

from streamds.columns.expressions import Condition
from streamds.errors import StreamdsError
from streamds.format import IDENTITY, PartReader
from streamds.hashing import derive
from streamds.order.layouts import Mixed, Rows, Sliced
from streamds.order.quotas import ENDLESS
from streamds.order.windows import SourceShuffle
from streamds.plan.backlog import Backlog
from streamds.plan.compose import ShuffleRequest, is_endless, limited, repeated, shuffled, with_stage
from streamds.plan.flows.apply import Apply
from streamds.plan.flows.base import Flow, nothing_to_repeat
from streamds.plan.flows.batches import Batches
from streamds.plan.flows.cut import Recut
from streamds.plan.flows.late_stages import BatchesBeforeStages, split_late_stages
from streamds.plan.flows.mix import Clock, Mixer
from streamds.plan.flows.parts import ReadParts
from streamds.plan.flows.read import Read
from streamds.plan.pipeline import Action, Pipeline
from streamds.plan.sizes import weights_of
from streamds.reading.block_cache import CACHE_BYTES, BlockCache
from streamds.reading.parts import PartSource
from streamds.reading.prefetch import SourceReader, portion
from streamds.recipe.mixture import TASK, Weights
from streamds.recipe.nodes import Mix, Node, Source, Step, is_mixed, sources_of, stages_of, task_path
from streamds.recipe.stage import (
    BatchStage,
    CutStage,
    GroupStage,
    RangeStage,
    RepeatStage,
    RowStage,
    ShuffleStage,
    Stage,
    Wanted,
    wanted_along,
)
from streamds.recipe.traits import Tokens
from streamds.stages.holdout import holdout_after_pack
from streamds.stages.mix import CountTokens, NameTask, RecountTokens
from streamds.stages.provenance import token_counts

_SMALL_SOURCE_BYTES = 8 << 20  # Kept decoded, since a mixture may pass over it many times.

_Phases = tuple[tuple[int, Weights], ...]  # A mixture's weights, by the global batch at which they begin.


@dataclass(frozen=True)
class _Demand:
    """What later stages ask of a part of the recipe."""

    wanted: Wanted
    clock: Clock | None  # How the part's output adds up to batches, if that is known.
    path: str = ""  # The task that the part belongs to.
    shuffles: tuple[ShuffleRequest, ...] = ()
    identities: bool = False
    conditions: tuple[Condition, ...] = ()  # Rows that fail one are dropped before any stage looks at their values.
    share: Callable[[int], float] = lambda batch: 1.0  # The part's share of the whole stream, by global batch.
    # A mixture with a schedule counts batches, so it must see its output as batches will. It therefore does an
    # endless repeat by itself, and runs the row stages that follow it at the end of each task.
    endless: bool = False
    later: tuple[tuple[RowStage, Wanted], ...] = ()
    skipped: int = 0  # The first rows of a source of unknown length that are left out, before any shuffle.


class Plan:
    """A recipe as a tree of flows, for a fixed number of lanes. It reads nothing and holds no position.

    Args:
        wanted: The columns that the caller will look at.
        identities: Rows bring the hidden column ``IDENTITY``, unless they are packed somewhere in the recipe.
    """

    def __init__(self, node: Node, lanes: int, wanted: Wanted = None, identities: bool = False) -> None:
        self.node, self.lanes = node, lanes
        self.sources = sources_of(node)
        self.infos = tuple(source.info(name) for name, source in self.sources.items())
        self.shares: dict[str, Callable[[int], float]] = {}  # What is asked of each source, by global batch.
        self.batching: BatchStage | None = None
        self._numbers = {name: number for number, name in enumerate(self.sources)}
        self._shuffles: dict[str, tuple[ShuffleRequest, ...]] = {}  # Those that reach each source.
        is_packed = node.traits.packed or any(isinstance(stage, CutStage | GroupStage) for stage in stages_of(node))
        self.flow = self._flow(node, _Demand(wanted, Clock(1), identities=identities and not is_packed))
        self.endless = is_endless(self.flow, lanes)

    def flows(self) -> Iterator[Flow]:
        """Every flow, each before its inputs."""
        waiting = [self.flow]
        while waiting:
            flow = waiting.pop()
            yield flow
            waiting += reversed(flow.inputs)

    def buffer_bytes(self) -> float:
        """The shuffle buffers of one lane, each as far as the lane's share of its source can fill it."""
        total = 0.0
        for name, requests in self._shuffles.items():
            source = self.sources[name]
            if isinstance(source.reader, PartReader):  # Its rows have no known size until some are read.
                total += min(max(each.in_bytes(1) for each in requests), source.reader.stored_size / self.lanes)
            elif source.windowed_rows is not None:
                row_size = source.row_size
                total += min(max(each.in_bytes(row_size) for each in requests), source.count * row_size / self.lanes)
        return total

    def pipelines(self) -> list[Pipeline]:
        return [
            flow.pipeline for flow in self.flows() if isinstance(flow, Read | ReadParts | Apply | BatchesBeforeStages)
        ]

    def _flow(self, node: Node, demand: _Demand) -> Flow:
        if isinstance(node, Source):
            return self._read(node, demand)
        if isinstance(node, Mix):
            return self._mix(node, demand)
        if isinstance(node.stage, RangeStage) and (below := _skipping_in_parts(node, node.stage, demand)):
            return self._flow(node.before, below)
        if demand.shuffles and node.stage.stops_shuffle:
            return shuffled(self._flow(node, replace(demand, shuffles=())), node, demand.shuffles)
        return self._step(node, demand)

    def _step(self, node: Step, demand: _Demand) -> Flow:
        stage, clock = node.stage, demand.clock
        if demand.identities and isinstance(stage, CutStage | GroupStage):
            raise holdout_after_pack()
        below = replace(
            demand,
            wanted=stage.needs(demand.wanted),
            identities=demand.identities or stage.needs_identities,
            conditions=stage.conditions(demand.conditions),
        )
        match stage:
            case RowStage():
                if mix := _scheduled_mix(node.before, (RowStage, ShuffleStage)):
                    moved = _inside_mixture(stage, node, mix)
                    later = ((moved, demand.wanted), *demand.later)
                    return self._flow(node.before, replace(below, wanted=moved.needs(demand.wanted), later=later))
                below = replace(below, clock=clock if stage.one_to_one and clock and not clock.measure else None)
                return with_stage(self._flow(node.before, below), stage, demand.wanted)
            case ShuffleStage():
                request = ShuffleRequest(stage.buffer, stage.unit, stage.seed)
                return self._flow(node.before, replace(below, shuffles=(request, *demand.shuffles)))
            case RangeStage():
                start, stop = (ENDLESS if edge is None else min(edge, ENDLESS) for edge in stage.edges)
                rows = self._flow(node.before, replace(below, clock=None) if start else below)
                return limited(rows, self.lanes, start, stop, stage.verb)
            case RepeatStage():
                passed = (RowStage, ShuffleStage, CutStage, GroupStage, BatchStage)
                if stage.times is None and _scheduled_mix(node.before, passed):
                    return self._flow(node.before, replace(below, endless=True))
                return repeated(self._flow(node.before, replace(below, clock=None)), self.lanes, stage.times)
            case CutStage():
                clock = clock and Clock(clock.per_batch * stage.length, stage.sizes)
                return Recut(self._flow(node.before, replace(below, clock=clock)), stage)
            case GroupStage():
                clock = clock and Clock(clock.per_batch * stage.length, token_counts)
                pipeline = Pipeline("", (Action(stage.verb, stage.regroup, False),), False, stage.group_rows)
                limit = stage.group_tokens
                grouper = partial(Backlog.groups_of_size, limit=limit, measure=stage.sizes) if limit else None
                return Apply(self._flow(node.before, replace(below, clock=clock)), pipeline, grouper)
            case BatchStage():
                self.batching = stage
                return self._batches(
                    node.before, stage, replace(below, clock=Clock(stage.size) if clock and stage.size else None)
                )
        raise NotImplementedError(stage)

    def _read_parts(self, source: Source, reader: PartReader, demand: _Demand) -> ReadParts:
        name, traits = demand.path, source.traits
        only = tuple(each for each in traits.columns if demand.wanted is None or each in demand.wanted)
        if traits.complete:
            parts = PartSource(
                reader, only, demand.identities, (*only, IDENTITY) if demand.identities else only, demand.skipped
            )
        else:
            parts = PartSource(reader, demand.wanted, demand.identities, None, demand.skipped)
        self.shares[name] = demand.share
        return ReadParts(parts, _shuffle_of(source, demand), self._numbers[name], self.infos, Pipeline(name))

    def _batches(self, before: Node, stage: BatchStage, demand: _Demand) -> Batches:
        before, late = split_late_stages(before, stage)
        wanted = wanted_along(late, demand.wanted)
        rows = self._flow(before, replace(demand, wanted=None if wanted[0] is None else wanted[0] | stage.keys))
        rows = rows.aligned(stage.size, stage.drop_last) if stage.size else rows
        if not late:
            return Batches(rows, stage)
        pipeline = Pipeline("")
        for each, after in zip(late, wanted[1:], strict=True):
            pipeline = pipeline.then(each, after)
        return BatchesBeforeStages(rows, stage, pipeline)

    def _read(self, source: Source, demand: _Demand) -> Flow:
        if demand.shuffles:
            self._shuffles[demand.path] = demand.shuffles
        if isinstance(source.reader, PartReader):
            return self._read_parts(source, source.reader, demand)
        name, shuffle = demand.path, _shuffle_of(source, demand)
        small = int(_SMALL_SOURCE_BYTES * portion(len(self.sources)))
        if demand.shuffles and self.lanes == 1:
            small = max(small, *(int(request.in_bytes(source.row_size)) for request in demand.shuffles))
        columns = [column for column in source.traits.columns if demand.wanted is None or column in demand.wanted]
        if source.windowed_rows is None:
            cache = int(CACHE_BYTES * portion(len(self.sources)))
        else:
            cache = 2 * small if source.count * source.row_size <= small else 0
        split = reduce(lambda split, condition: split.skipping(condition), demand.conditions, source.reader)
        stored = BlockCache(split, [*columns, IDENTITY] if demand.identities else columns, cache)
        self.shares[name] = demand.share
        reader = SourceReader(source, stored, self._numbers[name], self.infos)
        return Read(Rows(name, source.count, shuffle), Pipeline(name), {name: reader})

    def _mix(self, node: Mix, demand: _Demand) -> Flow:
        mixture = node.mixture
        weighted, by_tokens = mixture.is_weighted, _weighed_tokens(node) is not None
        phases = ((0, weights_of(node)), *mixture.schedule)
        used = [task for task in range(len(node.parts)) if any(weights[task] for _, weights in phases)]
        parts = [self._task(node, task, phases, demand) for task in used]
        phases = tuple((batch, tuple(weights[task] for task in used)) for batch, weights in phases)
        endless = [is_endless(part, self.lanes) for part in parts]
        if any(endless) and not weighted:
            name = mixture.names[used[endless.index(True)]]
            raise StreamdsError(f"Task {name!r} is endless, so the mixture needs weights or a temperature.")
        repeats = weighted and (mixture.until == "all" or demand.endless)

        # Where all counts are known, the mixture is one global layout. Otherwise each lane mixes as it reads.
        reads = [part for part in parts if isinstance(part, Read) and (part.pipeline.one_to_one or not weighted)]
        if len(reads) == len(parts) and not by_tokens and not mixture.schedule:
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
            return Mixer(tuple(parts), phases, by_tokens, "first" if weighted else "last", clock)
        until: Literal["last", "all"] = "last" if demand.endless or any(endless) else "all"
        return Mixer(tuple(repeated(part, self.lanes, None) for part in parts), phases, by_tokens, until, clock)

    def _task(self, node: Mix, task: int, phases: _Phases, demand: _Demand) -> Flow:
        """One task of a mixture, with the stages that the mixture runs at its end."""

        def share(batch: int) -> float:
            weights = next(weights for begins, weights in reversed(phases) if begins <= batch)
            return weights[task] / (sum(weights) or 1)

        name, part, cap = node.mixture.names[task], node.parts[task], node.mixture.caps[task]
        of_buffer = sum(share(begins) for begins, _ in phases) / len(phases)
        shuffles = tuple(asked._replace(buffer=max(1, round(asked.buffer * of_buffer))) for asked in demand.shuffles)
        tokens, path = _weighed_tokens(node), task_path(demand.path, name)
        wanted = None if demand.wanted is None else demand.wanted.union([TASK], tokens.inputs if tokens else ())
        flow = self._flow(
            part, _Demand(wanted, None, path, shuffles, demand.identities, (), lambda at: demand.share(at) * share(at))
        )
        if cap is not None:
            # On stored rows, so that it also holds before a filter, on any number of lanes.
            if isinstance(flow, Read):
                flow = replace(flow, layout=Sliced(flow.layout, 0, cap))
            elif isinstance(flow, ReadParts):
                flow = flow.sliced(0, cap)
            else:
                flow = limited(flow, self.lanes, 0, cap, "cap")
        if tokens and (own := part.traits.tokens):
            has_input_ids = "input_ids" in own.inputs and "input_ids" not in own.partial
            flow = with_stage(flow, CountTokens(tokens, has_input_ids), wanted)
        for stage, wanted in ((NameTask(name, is_mixed(part)), demand.wanted), *demand.later):
            flow = with_stage(flow, stage, wanted)
        return flow


def _skipping_in_parts(node: Step, stage: RangeStage, demand: _Demand) -> _Demand | None:
    """The demand with this stage in it, if that only skips the first rows of JSON Lines or tars.

    Their reader then leaves those rows out itself, so lanes still get parts of their own, and a shuffle mixes them.
    """
    before, (start, stop) = node.before, stage.edges
    while isinstance(before, Step) and isinstance(before.stage, RowStage) and before.stage.one_to_one:
        before = before.before
    if stop is None and isinstance(before, Source) and isinstance(before.reader, PartReader):
        return replace(demand, skipped=demand.skipped + start)
    return None


def _shuffle_of(source: Source, demand: _Demand) -> SourceShuffle | None:
    """All shuffles that have reached a source, as one with the largest of their buffers."""
    if not demand.shuffles:
        return None
    largest, *others = demand.shuffles
    if others:  # Only then, since the size of a row may take a sample to tell.
        largest = max(demand.shuffles, key=lambda request: request.in_bytes(source.row_size))
    key = derive(demand.path, [request.seed for request in demand.shuffles]) >> 11  # Exact in any reader of JSON.
    return SourceShuffle(key, largest.buffer, largest.unit)


def _scheduled_mix(node: Node, through: tuple[type[Stage], ...]) -> Mix | None:
    """The mixture with a schedule that ``node`` follows, if only these kinds and endless repeats lie between."""
    while isinstance(node, Step):
        is_endless_repeat = isinstance(node.stage, RepeatStage) and node.stage.times is None
        if not is_endless_repeat and not isinstance(node.stage, through):
            return None
        node = node.before
    return node if isinstance(node, Mix) and node.mixture.schedule else None


def _weighed_tokens(mix: Mix) -> Tokens | None:
    """The mixture's tokens, if its weights count them."""
    return mix.traits.tokens if mix.mixture.is_weighted and mix.mixture.by == "tokens" else None


def _inside_mixture(stage: RowStage, step: Step, mix: Mix) -> RowStage:
    """A stage that follows a mixture with a schedule, as the mixture's tasks run it."""
    # Light stages only choose and rename columns, so their tokens are the same ones whatever the traits say.
    makes_tokens = not stage.is_light and step.traits.tokens != step.before.traits.tokens
    tokens = _weighed_tokens(mix)
    return RecountTokens(stage, tokens) if tokens and (stage.multiplies or makes_tokens) else stage
