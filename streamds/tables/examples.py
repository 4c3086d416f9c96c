"""Keeps validation rows out of few-shot examples, whichever of the split and ``prompt`` comes first.

Examples are drawn from all rows of a dataset. A *guard* then turns down those that are held out, by their numbers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamds.columns.paths import columns_of
from streamds.columns.span import ROW
from streamds.errors import StreamdsError
from streamds.execution.run import RowsByNumber
from streamds.order.selection import Chosen, Selection
from streamds.recipe.nodes import (
    Mix,
    Node,
    Recipe,
    Source,
    Step,
    sources_of,
    stages_of,
    walk,
    with_inputs,
    with_sources,
)
from streamds.recipe.stage import RangeStage, RowStage, ShuffleStage
from streamds.stages.concat import ByDataset
from streamds.stages.holdout import Holdout
from streamds.stages.prompt.few_shot import Guard, own_prompts


def pool_of(node: Node, is_given: bool) -> Node:
    """What the examples of a recipe are drawn from. Unless it ``is_given`` as such, a test set's are the train set."""
    if isinstance(node, Step) and isinstance(node.stage, Holdout | ShuffleStage):
        if is_given and isinstance(node.stage, Holdout) and node.stage.held:
            raise StreamdsError(
                "The examples are held-out rows, which training would then see. Pass the other side of holdout; or, "
                "if no score is taken on these rows, examples=held.in_memory()."
            )
        return pool_of(node.before, is_given)
    if not isinstance(node, Source):
        return with_inputs(node, partial(pool_of, is_given=is_given))
    if not is_given and (sets := node.selection.sets) and node.selection.steps[0] is sets.test:
        return replace(node, selection=Selection((sets.train,)))
    return _numbered(node)


def _numbered(source: Source) -> Source:
    """JSON Lines and tars have rows by number in a converted copy, if one may be made."""
    if source.reader.is_exact:
        return source
    copy = source.reader.for_shuffling(False)
    return source if copy.bad_rows else Source.of(copy, source.traits.columns if source.traits.complete else None)


def guards_of(node: Node, pool: Source) -> list[Guard]:
    """The guards for the splits that a recipe has made of the data in ``pool``."""
    data, first = pool.reader.fingerprint, pool.selection.steps[:1]
    sets = [source.selection.sets for source in sources_of(node).values() if source.reader.fingerprint == data]
    guards = [outside(each.test) for each in sets if each and not any(step is each.test for step in first)]
    for _, step in walk(node):
        if isinstance(step, Step) and isinstance(step.stage, Holdout) and _includes(step, data):
            _require_numbered_alike(step, data)
            guards.append(_Rest(step))
    return guards


def outside(test: Chosen) -> Guard:
    """The guard for a test set."""
    return lambda rows: ~np.isin(rows, test.rows)


def guarded_by_holdout(node: Node, holdout: Holdout) -> Node:
    """The recipe, whose prompts show no row that ``holdout`` is about to hold out."""

    def guard(prompt: Step) -> Guard:
        stages = stages_of(node)
        later = [stage for stage in stages[stages.index(prompt.stage) :] if isinstance(stage, RowStage)]
        for name in (name for path in holdout.columns for name in columns_of(path)):
            if any(stage.origin_of(name) != name for stage in later):
                raise _cannot_tell(f"by= names {name!r}, which may change after prompt")
        return _Rest(Step(prompt.before, holdout, prompt.before.traits))

    return guarded(node, guard)


def guarded(node: Node, guard: Callable[[Step], Guard]) -> Node:
    """The recipe in which each prompt that shows rows of the recipe's own data has one more guard."""

    def rewritten(inner: Node) -> Node:
        made = with_inputs(inner, rewritten)
        if isinstance(inner, Step) and isinstance(made, Step):
            for data in filter(partial(_includes, node), inner.stage.shows_data):
                _require_numbered_alike(inner, data)
                prompt: Any = made.stage
                examples = prompt.examples._replace(guards=(*prompt.examples.guards, guard(inner)))
                made = replace(made, stage=prompt.with_examples(examples))
        return made

    return rewritten(node)


def within_slice(node: Node, cut: slice | None, epoch: int, dataset: Callable[[Node, int], Any]) -> Node:
    """A sliced recipe, whose prompts show no row from outside the slice. ``dataset`` makes a ``Dataset``.

    A dataset's source says which rows it has. For a stream, ``cut`` says which are about to be taken.
    """
    keeps_order = all(isinstance(each, RangeStage) or getattr(each, "one_to_one", False) for each in stages_of(node))
    if not isinstance(node, Step) or not any(stage.shows_data for stage in stages_of(node)) or not keeps_order:
        return node
    prompt: Any = node.stage
    made = replace(node, before=within_slice(node.before, cut, epoch, dataset))
    if (examples := getattr(prompt, "examples", None)) is None or not examples.is_own:
        return made
    rows = sources_of(node)[""].selection if cut is None else examples.source.selection.picking(cut, epoch)
    source = replace(examples.source, selection=rows)
    if source.count <= prompt.shots:  # Too few to fill a prompt, as in a look at the first rows.
        return made
    first = rows.rows(source.reader.num_rows, np.zeros(1, np.int64), epoch)
    if not all(guard(first).all() for guard in examples.guards):  # A part of a test set draws from the train set.
        return made
    pool = with_sources(examples.node, lambda *_: source)
    examples = examples._replace(take=dataset(pool, epoch)._take, node=pool, whole=examples.whole or examples.node)
    return replace(made, stage=prompt.with_examples(examples))


def require_guarded_rest(node: Node) -> None:
    """Refuse to leave out the first rows where prompts would still show them. A split needs that; a look does not."""
    stages = stages_of(node)
    if not all(isinstance(stage, RowStage | RangeStage | ShuffleStage) for stage in stages):
        return
    for at, stage in enumerate(stages):
        if any(own_prompts([stage])):
            if isinstance(stage, ByDataset):
                raise _cannot_tell("they are sliced after concat")
            if any(later.verb == "filter" for later in stages[at:]):
                raise _cannot_tell("they are sliced after filter")


def _includes(node: Node, data: str) -> bool:
    """Whether a recipe reads the data with this fingerprint, perhaps as a part of ``concat``."""
    readers = [source.reader for source in sources_of(node).values()]
    return any(each.fingerprint == data for reader in readers for each in (reader, *getattr(reader, "parts", ())))


def _require_numbered_alike(node: Node, data: str) -> None:
    if [source.reader.fingerprint for source in sources_of(node).values()] != [data]:
        raise _cannot_tell("they are split after mix or concat")


def _cannot_tell(reason: str) -> StreamdsError:
    return StreamdsError(
        f"prompt cannot tell which few-shot examples are held out, since {reason}. Split each dataset first, and "
        "draw from its training side: train, held = ds.holdout(0.1), and then prompt(examples=train, ...)."
    )


class _Rest:
    """The guard for a recipe that ends in a holdout. It runs that recipe on the rows in question."""

    def __init__(self, step: Step) -> None:
        self._step, self._node = step, _by_number(step)
        total = sources_of(self._node)[""].count
        self._range = sources_of(step)[""].selection.contiguous(total) or range(total)
        self._readers: dict[tuple[bool, ...], RowsByNumber] = {}  # Loading a state may change a holdout's rule.

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        rules = tuple(stage.needs_identities for stage in stages_of(self._node))
        if rules not in self._readers:
            self._readers[rules] = RowsByNumber(Recipe(self._node), ())
        is_split = (self._range.start <= rows) & (rows < self._range.stop)
        left = self._readers[rules].take(rows[is_split]).marks[:, ROW] if is_split.any() else rows
        return ~is_split | np.isin(rows, left)

    def __reduce__(self) -> tuple[object, ...]:
        return _Rest, (self._step,)


def _by_number(node: Node) -> Node:
    """A recipe for any row of the split, with all that decides the row's sides. It gives the training sides."""
    if isinstance(node, Source):
        return replace(_numbered(node), selection=Selection())
    if isinstance(node, Mix):
        raise _cannot_tell("they are split after mix or concat")
    before, stage = _by_number(node.before), node.stage
    if isinstance(stage, Holdout):
        return Step(before, replace(stage, held=False), node.traits)
    if isinstance(stage, RowStage) and stage.one_to_one:
        return Step(before, stage, node.traits)
    if not stage.keeps_values:
        raise _cannot_tell(f"they are split after {stage.verb}")
    return before
