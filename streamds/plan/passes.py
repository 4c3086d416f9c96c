"""From the recipe that a user wrote to the one that is run, by passes that each rewrite one thing.

Both the flows (``planner.py``) and a forecast (``inspection/estimating.py``) are made of the result, so a new pass
reaches both. What a pass makes is part of the order, and decides the shape of cursors.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress

from streamds.order.windows import Fixed
from streamds.plan.planned import Cap, Finish, FormBatches, ShuffleGroups, SourceScan
from streamds.plan.sizes import shuffled_rows, size_of, weights_by_size
from streamds.recipe.nodes import Mix, Node, Source, Step, batching_of, is_mixed, with_inputs
from streamds.recipe.stage import BatchStage, CutStage, RangeStage, RepeatStage, RowStage, ShuffleStage, Stage
from streamds.recipe.style import INPUT_IDS
from streamds.stages.holdout import HashRows, Holdout, has_stored_values
from streamds.stages.mix import CountTokens, NameTask, RecountTokens
from streamds.stages.ordering import Repeat, Take


def planned(node: Node) -> Node:
    """The recipe as it is run. Each of its nodes stands in one place only, even if the user's stood in several."""
    node = hash_rows_early(node)  # a.map(f).holdout() -> a.hash_rows().map(f).holdout()
    node = form_batches_early(node)  # a.decode().batch() -> a.form_batches().decode().batch()
    node = finish_last(node)  # a.tokenize(processor).batch() -> a.tokenize().form_batches().make_pixels().batch()
    # These three estimate sizes, so they come before any task or repeat is taken out.
    node = weigh_tasks_by_size(node)  # mix(a, b, temperature=2) -> mix(a, b, weights=[1, 0.3])
    node = move_skips_into_scans(node)  # jsonl.map(f).skip(5) -> jsonl.scan(skipped=5).map(f)
    node = move_shuffles_into_scans(node)  # mix(a, b.map(f)).shuffle() -> mix(a.scan(shuffle), b.scan(shuffle).map(f))
    node = fix_samples(node)  # a.scan(shuffle).take(5) -> a.scan(fixed shuffle).take(5)
    node = drop_unused_tasks(node)  # mix(a, b, weights=[1, 0]) -> mix(a)
    node = finish_tasks(node)  # mix(a, b, cap=9) -> mix(a.cap(9).name_task(), b.cap(9).name_task())
    # Each step is to have the asked shares, so a mixture must see its output as the batches will.
    node = move_repeat_into_mix(node)  # mix(a, b).pack().repeat() -> mix(a, b, endless).pack()
    node = flatten_mixtures(node)  # mix(a, mix(b, c)) -> mix(a, b, c)
    node = move_row_stages_into_mix(node)  # mix(a, b).filter(f) -> mix(a.filter(f), b.filter(f))
    node = flatten_mixtures(node)  # Again, for those that a filter stood after.
    node = pack_each_task(node)  # mix(a, b, by="tokens").pack() -> mix(a.pack(), b.pack())
    return mark_drawn_sources(node)  # mix(a.filter(f), b, weights) -> mix(a.scan(drawn, filtered).filter(f), ...)


def hash_rows_early(node: Node, is_needed: bool = False) -> Node:
    """Rows are hashed for a holdout before any value is computed, since a computed one may differ in each epoch."""
    if is_needed and has_stored_values(node):
        return _then(hash_rows_early(node), HashRows(is_mixed=is_mixed(node)))
    is_needed |= isinstance(node, Step) and isinstance(node.stage, Holdout) and node.stage.rule.by is None
    return with_inputs(node, lambda before: hash_rows_early(before, is_needed))


def form_batches_early(node: Node) -> Node:
    """Batches are formed before a stage that inflates rows, so that a window of buckets holds encoded images."""
    if not isinstance(node, Step):
        return node
    if not isinstance(batching := node.stage, BatchStage):
        return with_inputs(node, form_batches_early)
    rows, passed, late = node.before, list[Step](), 0  # The last step of the recipe is the first in ``passed``.
    while batching.group_rows is not None and isinstance(rows, Step) and _can_wait(rows, batching):
        passed.append(rows)
        if isinstance(rows.stage, RowStage) and rows.stage.inflates:
            late = len(passed)
        rows = rows.before
    # Shuffles and repeats stay where they are, since they do not look at the rows.
    waiting = [step for step in passed[:late] if isinstance(step.stage, RowStage)]
    rows = _chained(rows, [step for step in reversed(passed) if step not in waiting])
    return _chained(_then(rows, FormBatches(batching)), [*reversed(waiting), node])


def _can_wait(step: Step, batching: BatchStage) -> bool:
    if isinstance(step.stage, RowStage):
        return step.stage.one_to_one and batching.can_precede(step.stage, step.before.traits)
    return isinstance(step.stage, ShuffleStage | RepeatStage)


def finish_last(node: Node) -> Node:
    """What the rows' traits leave for later is done to each batch, or else to the rows as they are handed out."""
    if (batching := batching_of(node)) is None:
        return _then(node, Finish(node.traits.late)) if node.traits.late else node
    assert isinstance(node, Step)
    if node.stage is not batching:
        return with_inputs(node, finish_last)
    return replace(node, before=_then(node.before, Finish(batching.late))) if batching.late else node


def weigh_tasks_by_size(node: Node) -> Node:
    """A mixture that was given no weights gets those that follow from its tasks' sizes."""
    if isinstance(node, Mix) and node.mixture.weights is None:
        node = replace(node, mixture=replace(node.mixture, by_size=weights_by_size(node)))
    return with_inputs(node, weigh_tasks_by_size)


def move_skips_into_scans(node: Node) -> Node:
    """The reader of JSON Lines or tars skips first rows itself, so lanes still get parts of their own to shuffle."""
    if isinstance(node, Step) and isinstance(node.stage, RangeStage) and node.stage.edges[1] is None:
        source, passed = node.before, list[Step]()
        while isinstance(source, Step) and isinstance(source.stage, RowStage) and source.stage.one_to_one:
            passed.insert(0, source)
            source = source.before
        if isinstance(source, Source) and (not source.reader.is_exact or source.reader.was_sequential):
            return _chained(_then(source, SourceScan(skipped=node.stage.edges[0])), passed)
    return with_inputs(node, move_skips_into_scans)


def move_shuffles_into_scans(node: Node, shuffles: tuple[ShuffleStage, ...] = ()) -> Node:
    """A shuffle goes as near to the sources as it can. Where a stage stops it, it shuffles that stage's output."""
    if isinstance(node, Source):
        return _then(node, SourceScan(shuffles=shuffles))
    if isinstance(node, Mix):
        # Each task gets the part of every buffer that is its mean share over the recipe's phases. Weights that are
        # set later must not change that, or cursors would point at other rows.
        mixture = replace(node.mixture, given=None)
        by_phase = [mixture.shares(begins) for begins, _ in mixture.phases]
        parts = []
        for part, cap, shares in zip(node.parts, mixture.caps, zip(*by_phase, strict=True), strict=True):
            share = sum(shares) / len(shares) or 1 / len(node.parts)
            own = tuple(replace(each, buffer=max(1, round(each.buffer * share))) for each in shuffles)
            parts.append(_as_task(move_shuffles_into_scans(part, own), share, cap is not None))
        return replace(node, parts=tuple(parts))
    if isinstance(stage := node.stage, SourceScan):
        return replace(node, stage=replace(stage, shuffles=shuffles))
    if isinstance(stage, ShuffleStage):
        return move_shuffles_into_scans(node.before, (stage, *shuffles))
    if shuffles and stage.stops_shuffle:
        groups = ShuffleGroups(shuffled_rows(node, shuffles), tuple(each.seed for each in shuffles))
        # a.flat_map(f).shuffle() -> a.scan(shuffle).flat_map(f).shuffle_groups()
        earlier = tuple(each for each in shuffles if each.also_before and isinstance(stage, RowStage))
        return _then(replace(node, before=move_shuffles_into_scans(node.before, earlier)), groups)
    return replace(node, before=move_shuffles_into_scans(node.before, shuffles))


def _as_task(node: Node, share: float, is_capped: bool) -> Node:
    """Tells the scans of a task what their mixture does with it."""
    if isinstance(node, Step) and isinstance(node.stage, RangeStage):
        return node  # Another order would give it other rows.
    if isinstance(node, Step) and isinstance(scan := node.stage, SourceScan):
        return replace(node, stage=replace(scan, share=scan.share * share, is_capped=scan.is_capped or is_capped))
    return with_inputs(node, lambda before: _as_task(before, share, is_capped))


def fix_samples(node: Node, fixed: Fixed = "") -> Node:
    """Before a take that is a sample, each order is that of the first epoch."""
    if isinstance(node, Source):
        return node
    if isinstance(node, Mix):  # It may pass over a small task many times, and each pass still gets a new order.
        fixed = "epoch" if fixed and node.mixture.is_weighted else fixed
    elif isinstance(node.stage, Take) and node.stage.is_sample:
        fixed = "pass"
    elif isinstance(node.stage, SourceScan | ShuffleGroups):
        node = replace(node, stage=replace(node.stage, fixed=fixed))
    return with_inputs(node, lambda before: fix_samples(before, fixed))


def drop_unused_tasks(node: Node) -> Node:
    """A task whose weight is always 0 is never opened. Weights that were set may be set again, so they drop none."""
    if isinstance(node, Mix) and node.mixture.given is None:
        used = node.mixture.used
        node = replace(node, parts=tuple(compress(node.parts, used)), mixture=node.mixture.only(used))
    return with_inputs(node, drop_unused_tasks)


def finish_tasks(node: Node) -> Node:
    """What a mixture does to each task alone becomes that task's last stages."""
    node = with_inputs(node, finish_tasks)
    if not isinstance(node, Mix):
        return node
    parts = []
    for name, part, cap in zip(node.mixture.names, node.parts, node.mixture.caps, strict=True):
        stages: list[Stage] = [] if cap is None else [Cap(cap)]
        if node.mixture.by_tokens:
            own = part.traits.tokens
            has_input_ids = own is None or (INPUT_IDS in own.inputs and INPUT_IDS not in own.partial)
            stages.append(CountTokens(node.traits.tokens, has_input_ids))
        parts.append(reduce(_then, [*stages, NameTask(name, is_mixed(part))], part))
    return replace(node, parts=tuple(parts))


def move_repeat_into_mix(node: Node) -> Node:
    """Tasks repeat by themselves. A new pass over all would begin a schedule anew, and put lanes out of step."""
    if not isinstance(node, Step):
        return node
    node = replace(node, before=move_repeat_into_mix(node.before))
    mix, steps = _mix_before(node.before, lambda stage: not isinstance(stage, RangeStage | RepeatStage))
    if mix is None or not isinstance(repeat := node.stage, RepeatStage) or repeat.times == 0:
        return node
    mixture, stages = mix.mixture, [step.stage for step in steps]
    if repeat.times is None:
        if mixture.by_tokens and any(isinstance(stage, CutStage) for stage in stages):
            stages = [stage for stage in stages if not isinstance(stage, ShuffleGroups)]  # Each task does these.
        # Other stages gather rows from far apart, and would put a small dataset's copies of a row side by side.
        if mixture.schedule or mixture.given or (mixture.is_weighted and all(map(_keeps_order, stages))):
            return _chained(replace(mix, mixture=replace(mixture, endless=True)), steps)
    elif not (mixture.schedule or mixture.endless) and all(isinstance(stage, RowStage) for stage in stages):
        return _chained(replace(mix, parts=tuple(_then(part, repeat) for part in mix.parts)), steps)
    return node


def _keeps_order(stage: Stage) -> bool:
    if isinstance(stage, FormBatches):
        return stage.batching.group_rows is None
    return isinstance(stage, RowStage | CutStage | BatchStage | Finish)


def flatten_mixtures(node: Node) -> Node:
    """Lanes come to a nested mixture at different steps, so only the outer one can give its tasks their shares."""
    if isinstance(node, Mix) and (outer := node.mixture).is_weighted:
        for task, part in enumerate(node.parts):
            mix, steps = _mix_before(part, lambda stage: isinstance(stage, RowStage) and stage.one_to_one)
            if mix is None or not (inner := mix.mixture).is_weighted or inner.schedule or inner.by != outer.by:
                continue
            if outer.endless or inner.until == outer.until:
                parts = (*node.parts[:task], *(_chained(each, steps) for each in mix.parts), *node.parts[task + 1 :])
                return flatten_mixtures(replace(node, parts=parts, mixture=outer.nesting(task, inner)))
    return with_inputs(node, flatten_mixtures)


def move_row_stages_into_mix(node: Node, moved: tuple[Step, ...] = ()) -> Node:
    """Row stages run on each task, so that weights count the rows that they give.

    Those are all that follow a schedule, and otherwise the stages up to the last that filters or multiplies rows.
    """
    if isinstance(node, Step) and isinstance(node.stage, Cap):
        return node  # A cap counts stored rows, and lanes can share it only if they know how many of those they draw.
    if isinstance(node, Step):
        mix, _ = _mix_before(node, lambda stage: isinstance(stage, RowStage | ShuffleGroups))
        if isinstance(node.stage, RowStage) and mix:
            changes_shares = bool(moved) or node.stage.verb == "filter" or node.stage.multiplies
            if mix.mixture.schedule or (mix.mixture.is_weighted and changes_shares):
                return move_row_stages_into_mix(node.before, (node, *moved))
        return replace(node, before=move_row_stages_into_mix(node.before, moved))
    if moved and isinstance(node, Mix):
        steps = [_recounting(step, node) for step in moved]
        node = replace(node, parts=tuple(_chained(part, steps) for part in node.parts), traits=moved[-1].traits)
    return with_inputs(node, move_row_stages_into_mix)


def _recounting(step: Step, mix: Mix) -> Step:
    """In a mixture by tokens, a stage that makes new rows or new tokens must weigh them again."""
    stage, tokens = step.stage, mix.traits.tokens
    assert isinstance(stage, RowStage)
    # Light stages only choose and rename columns, so their tokens are the same ones whatever the traits say.
    makes_tokens = not stage.is_light and step.traits.tokens != step.before.traits.tokens
    if mix.mixture.by_tokens and (stage.multiplies or makes_tokens):
        return replace(step, stage=RecountTokens(stage, tokens))
    return step


def pack_each_task(node: Node) -> Node:
    """Where text is cut, each task makes its own packs. Those weigh alike, so every step has the shares of tokens."""
    mix, steps = _mix_before(node, lambda stage: isinstance(stage, RowStage | ShuffleGroups | CutStage))
    is_cut = any(isinstance(step.stage, CutStage) for step in steps)
    if not (mix and mix.mixture.by_tokens and is_cut and isinstance(steps[-1].stage, CutStage | ShuffleGroups)):
        return with_inputs(node, pack_each_task)
    parts = []
    for part in mix.parts:
        size, part = size_of(part), _then(part, Repeat(None)) if mix.mixture.endless else part
        for step in steps:
            size = step.stage.output_size(size)
            if isinstance(stage := step.stage, ShuffleGroups):
                pass_rows = int(size.rows) if mix.mixture.endless else None
                stage = replace(stage, rows=-(-stage.rows // len(mix.parts)), pass_rows=pass_rows)
            part = Step(part, stage, step.traits)
        parts.append(part)
    return Mix(tuple(parts), replace(mix.mixture, by="rows"), node.traits)


def mark_drawn_sources(node: Node, is_drawn: bool = False, is_filtered: bool = False) -> Node:
    """All lanes draw equally often from a weighted task, so the rows of one that has few of them would come oftener."""
    if isinstance(node, Mix):
        return with_inputs(node, lambda part: mark_drawn_sources(part, is_drawn or node.mixture.is_weighted))
    if isinstance(node, Source):
        return node
    if isinstance(stage := node.stage, SourceScan):
        return replace(node, stage=replace(stage, is_drawn=is_drawn, is_filtered=is_filtered))
    is_drawn &= not isinstance(stage, RangeStage | Cap)  # Another order would give these other rows.
    is_filtered |= isinstance(stage, RowStage) and not stage.one_to_one
    return replace(node, before=mark_drawn_sources(node.before, is_drawn, is_filtered))


def _mix_before(node: Node, may_lie_between: Callable[[Stage], bool]) -> tuple[Mix | None, list[Step]]:
    """The mixture that only such stages follow, if there is one, and their steps."""
    steps: list[Step] = []
    while isinstance(node, Step) and may_lie_between(node.stage):
        steps.insert(0, node)
        node = node.before
    return node if isinstance(node, Mix) else None, steps


def _then(node: Node, stage: Stage) -> Node:
    return Step(node, stage, node.traits)


def _chained(node: Node, steps: Sequence[Step]) -> Node:
    """``node``, followed by the stages of ``steps``."""
    for step in steps:
        node = replace(step, before=node)
    return node
