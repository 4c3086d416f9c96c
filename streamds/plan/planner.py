"""From a recipe to flows.

``passes.py`` first rewrites the recipe. Each node of the result then becomes a flow, or is folded into its input's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress
from typing import TYPE_CHECKING, TypeVar, cast

from streamds.columns.expressions import Condition
from streamds.errors import StreamdsError
from streamds.format import IDENTITY
from streamds.hashing import derive
from streamds.order.layouts import Mixed, SourcePass
from streamds.order.quotas import ENDLESS
from streamds.order.windows import SourceShuffle
from streamds.plan.backlog import Backlog
from streamds.plan.compose import capped, finished, is_endless, limited, repeated, shuffled, with_stage
from streamds.plan.copying import with_copies
from streamds.plan.flows.apply import Apply
from streamds.plan.flows.base import Flow, nothing_to_repeat
from streamds.plan.flows.batches import Batches, BatchesBeforeStages
from streamds.plan.flows.cut import Recut
from streamds.plan.flows.mix import Clock, Mixer
from streamds.plan.flows.parts import ReadParts
from streamds.plan.flows.read import Read
from streamds.plan.flows.turns import Until
from streamds.plan.passes import planned
from streamds.plan.pipeline import Action, Pipeline
from streamds.plan.planned import Cap, Finish, FormBatches, ShuffleGroups, SourceScan
from streamds.reading.block_cache import CACHE_BYTES, BlockCache
from streamds.reading.counted import SourceReader
from streamds.reading.parts import PartSource
from streamds.reading.prefetch import portion
from streamds.recipe.mixture import may_have_tokens
from streamds.recipe.nodes import Mix, Node, Source, Step, batching_of, sources_of, stages_of, task_path, walk
from streamds.recipe.stage import (
    BatchStage,
    CutStage,
    GroupStage,
    PackStage,
    RangeStage,
    RepeatStage,
    RowStage,
    ShuffleStage,
    Size,
    Stage,
    Wanted,
)
from streamds.sources import SequentialReader
from streamds.stages.holdout import holdout_after_pack
from streamds.stages.mix import with_tokens
from streamds.stages.provenance import token_counts

if TYPE_CHECKING:
    from streamds.text import Tokenizer

_SMALL_SOURCE_BYTES = 8 << 20  # Kept decoded, since a mixture may pass over it many times.
# These are part of the order. Each lane reads all of a source that is spread over the lanes.
_MOST_SPREAD_BYTES = 128 << 20  # Of all sources together, and half of it for one.
_ENOUGH_BLOCKS = 128  # Lanes that have so many each are alike without it.
# Of JSON Lines or tars, all of which each lane goes through in every pass.
_MOST_DEALT_BYTES, _MOST_DEALT_LANES = 8 << 20, 64

AnyFlow = TypeVar("AnyFlow", bound=Flow)


@dataclass(frozen=True)
class _Demand:
    """What later stages ask of a part of the recipe. None of it changes which rows come, so it is free to tune."""

    wanted: Wanted
    identities: bool
    path: str = ""  # The task that the part belongs to.
    conditions: tuple[Condition, ...] = ()  # Rows that fail one are dropped before any stage looks at their values.

    def before(self, stage: Stage) -> "_Demand":
        if self.identities and isinstance(stage, PackStage):
            raise holdout_after_pack()
        identities = self.identities or stage.needs_identities
        return _Demand(stage.needs(self.wanted), identities, self.path, stage.conditions(self.conditions))


class Plan:
    """A recipe as a tree of flows, for a fixed number of lanes. It reads nothing and holds no position.

    Args:
        wanted: The columns that the caller will look at.
        identities: Rows bring the hidden column ``IDENTITY``, unless they are packed somewhere in the recipe.
    """

    def __init__(self, node: Node, lanes: int, wanted: Wanted = None, identities: bool = False) -> None:
        node = with_copies(node)
        self.node, self.planned, self.lanes = node, planned(node), lanes
        self.sources, self.batching = sources_of(node), batching_of(node)
        self.infos = tuple(source.info(name) for name, source in self.sources.items())
        self.numbers = {name: number for number, name in enumerate(self.sources)}
        self.flow_at: dict[Node, Flow] = {}  # For the nodes of ``planned``.
        is_packed = node.traits.packed or any(isinstance(stage, PackStage) for stage in stages_of(node))
        self.flow = self._flow(self.planned, _Demand(wanted, identities and not is_packed))
        self.endless = is_endless(self.flow, lanes)

    def shares(self, key: float) -> dict[str, float]:
        """The share of the whole stream that is asked of each source at a key of the schedule."""
        of_part = {"": 1.0}
        for path, node in reversed(list(walk(self.planned))):
            if isinstance(node, Mix):
                for name, share in zip(node.mixture.names, node.mixture.shares(key), strict=True):
                    of_part[task_path(path, name)] = of_part[path] * share
        return {name: of_part.get(name, 0.0) for name in self.sources}

    def rows_in_pass(self, name: str, stored: float) -> float:
        """Of so many rows of a source, those that its own ``take`` or ``skip`` leaves."""
        size = Size(stored, 0)
        for stage in (node.stage for path, node in walk(self.node) if path == name and isinstance(node, Step)):
            if not (isinstance(stage, RangeStage | ShuffleStage) or (isinstance(stage, RowStage) and stage.one_to_one)):
                break
            size = stage.output_size(size)
        return size.rows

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
        for name, node in walk(self.planned):
            if not (isinstance(node, Step) and isinstance(node.stage, SourceScan) and node.stage.shuffles):
                continue
            source, requests = self.sources[name], node.stage.shuffles
            if isinstance(source.reader, SequentialReader):  # Its rows have no known size until some are read.
                total += min(max(each.in_bytes(1) for each in requests), source.reader.stored_size / self.lanes)
            elif source.windowed_rows is not None:
                row_size = source.row_size
                total += min(max(each.in_bytes(row_size) for each in requests), source.count * row_size / self.lanes)
        return total

    def tokenizers(self) -> list["Tokenizer"]:
        return list({node.traits.tokens.tokenizer: None for _, node in walk(self.node) if node.traits.tokens})

    def pipelines(self) -> list[Pipeline]:
        return [
            flow.pipeline for flow in self.flows() if isinstance(flow, Read | ReadParts | Apply | BatchesBeforeStages)
        ]

    def _flow(self, node: Node, demand: _Demand) -> Flow:
        assert not isinstance(node, Source), "The passes put a SourceScan after each source."
        if isinstance(node, Mix):
            flow = self._mix(node, demand)
        elif isinstance(node.stage, SourceScan):
            flow = self._read(self.sources[demand.path], node.stage, demand)
        else:
            flow = self._step(self._flow(node.before, demand.before(node.stage)), node.stage, demand.wanted)
        self.flow_at[node] = flow
        return flow

    def _step(self, rows: Flow, stage: Stage, wanted: Wanted) -> Flow:
        match stage:
            case RowStage():
                return with_stage(rows, stage, wanted)
            case Finish():
                return finished(rows, stage.stage, wanted)
            case ShuffleGroups():
                most = ENDLESS if stage.pass_rows is None else stage.pass_rows // self.lanes + 1
                return shuffled(rows, replace(stage, rows=min(stage.rows, most)))
            case RangeStage():
                start, stop = (ENDLESS if edge is None else min(edge, ENDLESS) for edge in stage.edges)
                return limited(rows, self.lanes, start, stop, stage.verb)
            case Cap():
                return capped(rows, self.lanes, stage.rows)
            case RepeatStage():
                if stage.times is None and isinstance(rows, Read) and isinstance(rows.layout, Mixed):
                    rows = replace(rows, layout=rows.layout.without_end())
                return repeated(rows, self.lanes, stage.times)
            case CutStage():
                return Recut(rows, stage)
            case GroupStage():
                action = Action(stage.verb, stage.regroup, is_light=False, releases_gil=stage.releases_gil)
                pipeline = Pipeline("", (action,), False, stage.group_rows)
                limit = stage.group_tokens
                grouper = partial(Backlog.groups_of_size, limit=limit, measure=stage.sizes) if limit else None
                return Apply(rows, pipeline, grouper)
            case FormBatches(batching):
                return Batches(rows.aligned(batching.size, batching.drop_last) if batching.size else rows, batching)
            case BatchStage():
                return rows  # Padding waits until a batch is known to be wanted: see ``Execution.items``.
        raise NotImplementedError(stage)

    def _read_parts(self, source: Source, reader: SequentialReader, scan: SourceScan, demand: _Demand) -> ReadParts:
        name, traits = demand.path, source.traits
        only = tuple(each for each in traits.columns if demand.wanted is None or each in demand.wanted)
        may_repeat = bool(name) or any(isinstance(stage, RepeatStage) for stage in stages_of(self.node))
        room = int(_SMALL_SOURCE_BYTES * portion(len(self.sources))) if may_repeat else 0
        parts = PartSource(reader, demand.wanted, demand.identities, None, scan.skipped, room)
        if traits.complete:
            parts = replace(parts, columns=only, only=(*only, IDENTITY) if demand.identities else only)
        shuffle = _shuffle_of(source, name, scan)
        is_dealt = scan.is_drawn and 1 < self.lanes <= _MOST_DEALT_LANES and reader.stored_size <= _MOST_DEALT_BYTES
        return ReadParts(parts, shuffle, self.numbers[name], self.infos, Pipeline(name), is_dealt=is_dealt)

    def _read(self, source: Source, scan: SourceScan, demand: _Demand) -> Flow:
        if isinstance(source.reader, SequentialReader):
            return self._read_parts(source, source.reader, scan, demand)
        if scan.fixed and source.selection.varies:
            source = replace(source, selection=source.selection.picking(slice(None), epoch=0))
        if scan.skipped:  # Of a copy that stands in for a sequential source.
            source = replace(source, selection=source.selection.picking(slice(scan.skipped, None), 0))
        name, shuffle = demand.path, _shuffle_of(source, demand.path, scan)
        small = int(_SMALL_SOURCE_BYTES * portion(len(self.sources)))
        if scan.shuffles and self.lanes == 1:
            small = max(small, *(int(request.in_bytes(source.row_size)) for request in scan.shuffles))
        columns = [column for column in source.traits.columns if demand.wanted is None or column in demand.wanted]
        spread_bytes = _MOST_SPREAD_BYTES // max(len(self.sources), 2)
        is_small = source.reader.num_rows * source.row_size <= spread_bytes
        has_few_blocks = self.lanes > 1 and source.counted.shard_blocks.sum() < _ENOUGH_BLOCKS * self.lanes
        if scan.is_drawn and scan.is_filtered and is_small and has_few_blocks:
            # The rows that pass a filter often lie together, so a lane with blocks of its own might have none of them.
            shuffle = shuffle._replace(unit="spread") if shuffle else SourceShuffle(0, 0, "spread")
            cache = 2 * spread_bytes
        elif source.windowed_rows is None:
            cache = int(CACHE_BYTES * portion(len(self.sources)))
        else:
            cache = 2 * small if source.count * source.row_size <= small else 0
        split = reduce(lambda split, condition: split.skipping(condition), demand.conditions, source.counted)
        stored = BlockCache(split, [*columns, IDENTITY] if demand.identities else columns, cache)
        reader = SourceReader(source, stored, self.numbers[name], self.infos)
        return Read(SourcePass(name, source.count, shuffle), Pipeline(name), {name: reader})

    def _mix(self, node: Mix, demand: _Demand) -> Flow:
        mixture, weighted = node.mixture, node.mixture.is_weighted
        wanted = with_tokens(demand.wanted, node.traits.tokens) if mixture.counts_tokens else demand.wanted
        parts = [
            self._flow(part, _Demand(wanted, demand.identities, task_path(demand.path, name)))
            for name, part in zip(mixture.names, node.parts, strict=True)
        ]
        endless = [is_endless(part, self.lanes) for part in parts]
        if any(endless) and not weighted:
            name = mixture.names[endless.index(True)]
            raise StreamdsError(f"Task {name!r} is endless, so the mixture needs weights or a temperature.")
        repeats = weighted and (mixture.until == "all" or mixture.endless)

        # Where all counts are known, the mixture is one global layout. Otherwise each lane mixes as it reads. So it
        # does where weights were set and a later stage gathers rows, since only then can they be set without a repeat.
        reads = [part for part in parts if isinstance(part, Read) and (part.pipeline.one_to_one or not weighted)]
        may_change = mixture.schedule or (mixture.given and _gathers_rows(self.planned))
        if len(reads) == len(parts) and not mixture.by_tokens and not may_change:
            weights = mixture.phases[0][1]
            reads = list(compress(reads, weights))
            for read in reads:
                if not read.layout.count and (repeats or (weighted and any(each.layout.count for each in reads))):
                    raise nothing_to_repeat(read.sources)
            layouts = tuple(self._endless(read).layout if mixture.endless else read.layout for read in reads)
            asked = tuple(filter(None, weights)) if weighted else None
            layout = Mixed(layouts, asked, mixture.until, is_staggered=True, may_change_often=mixture.given is not None)
            readers = {name: reader for read in reads for name, reader in read.readers.items()}
            return Read(layout, Pipeline.merging(tuple(read.pipeline for read in reads)), readers)

        clock = _clock_at(node, self.planned) if mixture.schedule else Clock(1)
        if not repeats:
            return Mixer(tuple(parts), mixture, demand.path, "first" if weighted else "last", clock)
        until: Until = "last" if mixture.endless or any(endless) else "all"
        return Mixer(tuple(map(self._endless, parts, mixture.used)), mixture, demand.path, until, clock)

    def _endless(self, task: AnyFlow, is_used: bool = True) -> AnyFlow:
        """A task that is repeated before it is cut into packs, so that no pass ends in a padded one."""
        if isinstance(task, Recut):
            return replace(task, input=self._endless(task.input, is_used))
        if not is_used and isinstance(task, Read) and not task.layout.count:
            return task  # A task of weight 0 may be empty, and then has nothing to repeat.
        return cast(AnyFlow, repeated(task, self.lanes, None))


def _gathers_rows(node: Node) -> bool:
    """Whether a stage after the outermost mixture may have used only part of a row or of a group."""
    if not isinstance(node, Step):
        return False
    is_grouped = isinstance(stage := node.stage, RowStage | BatchStage) and bool(stage.group_rows)
    is_regrouped = isinstance(stage, PackStage | ShuffleGroups) or (isinstance(stage, RowStage) and stage.multiplies)
    return is_grouped or is_regrouped or _gathers_rows(node.before)


def _clock_at(mix: Mix, node: Node) -> Clock:
    """How the output of ``mix`` adds up to the batches or the tokens of the recipe that ends in ``node``."""
    clock, counts_tokens = Clock(1), mix.mixture.counts_tokens
    while isinstance(node, Step):
        match stage := node.stage:
            case FormBatches(batching) if batching.size or counts_tokens:
                clock = Clock(batching.size or 1)
            case CutStage():
                clock = Clock(clock.per_key * stage.length, stage.sizes)
            case GroupStage():
                clock = Clock(clock.per_key * stage.length, token_counts)
            case RowStage() if stage.one_to_one and not clock.measure:
                pass
            case RangeStage() if not stage.edges[0]:
                pass
            case ShuffleGroups() | BatchStage() | Finish():
                pass
            case _:
                break
        node = node.before
    if node is not mix:
        raise StreamdsError(
            "A schedule must know which rows reach which batch, so it cannot be nested in another mixture, or be "
            'followed by skip or repeat(times). After it, max_tokens and group_by need schedule_by="tokens".'
        )
    if not counts_tokens:
        return clock
    if not may_have_tokens(mix.traits):
        raise StreamdsError('schedule_by="tokens" needs tokens to count, and these rows have none. Tokenize them.')
    pack = max((each.length for each in stages_of(mix) if isinstance(each, PackStage)), default=1)
    return Clock(1, clock.measure or partial(token_counts, tokens=mix.traits.tokens), pack)


def _shuffle_of(source: Source, path: str, scan: SourceScan) -> SourceShuffle | None:
    """All shuffles that have reached a source, as one with the largest of their buffers."""
    if not (shuffles := scan.shuffles):
        return None
    largest, *others = shuffles
    if others:  # Only then, since the size of a row may take a sample to tell.
        largest = max(shuffles, key=lambda request: request.in_bytes(source.row_size))
    key = derive(path, [request.seed for request in shuffles]) >> 11  # Exact in any reader of JSON.
    shuffle = SourceShuffle(key, largest.buffer, largest.unit, scan.fixed)
    if isinstance(source.reader, SequentialReader) or source.counted.large_groups is not None:
        return shuffle._replace(portion=round(scan.share, 6), is_rotated=scan.is_capped)
    return shuffle
