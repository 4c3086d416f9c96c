"""A resumed run keeps its validation split, since moving it would put trained rows on the held side.

A state is loaded into one loader, but a split has two sides. So the change is made to what both sides share.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from streamds.concurrency.processes import may_have_children
from streamds.errors import StreamdsError, notice
from streamds.loading.state import RecipeLine, counterparts, recipe_of
from streamds.order.selection import Chosen, Selection, chosen_digest, derived
from streamds.recipe.nodes import Node, Source, Step, walk
from streamds.stages.holdout import BY_ORIGIN, Holdout


def keep_splits(node: Node, saved: Sequence[RecipeLine]) -> None:
    """Have the splits of a recipe go by origin, where they were given no ``by`` and the saved ones did so."""
    for (_, found), index in zip(walk(node), counterparts(recipe_of(node), saved), strict=True):
        if index is None:
            continue
        arguments = saved[index][2]
        if isinstance(found, Step) and isinstance(found.stage, Holdout):
            if found.stage.rule.by is None and arguments["by"] == list(BY_ORIGIN):
                _announce("holdout")
                found.stage.rule.by = BY_ORIGIN
        elif isinstance(found, Source) and found.selection.first_splits:
            _keep_sets(found.selection, chosen_digest(arguments["rows"]))


def _keep_sets(selection: Selection, digest: str | None) -> None:
    """Have the sets behind a selection go by origin, with all that was made of them, if that gives it this digest."""
    if chosen_digest(selection.describe()) == digest:
        return
    splits, before = selection.first_splits, dict[Chosen, Chosen]()
    firsts = (pair for sets in splits for pair in zip((sets.train, sets.test), sets.by_origin(), strict=True))
    later = ((chosen, again()) for chosen, (roots, again) in list(derived.items()) if set(roots) & set(splits))
    try:
        for chosen, other in chain(firsts, later):
            if len(other) != len(chosen):  # Datasets and loaders have counted their rows, so the state is refused.
                return
            before.setdefault(chosen, replace(chosen))
            chosen.take_rows_of(other)
        if chosen_digest(selection.describe()) == digest:
            _announce("train_test_split")
            before.clear()
    finally:
        for chosen, other in before.items():
            chosen.take_rows_of(other)


def _announce(verb: str) -> None:
    line = f'{verb}(..., by="{BY_ORIGIN[0]}")'
    if not may_have_children():  # A DataLoader's worker can tell neither the other side nor the next epoch's workers.
        raise StreamdsError(f"The saved run split its rows by where they are stored. To keep its sides, write {line}.")
    notice(f"This run keeps its validation split. To score it in another program, write {line} there.")


def has_other_splits(node: Node, planned: Sequence[RecipeLine]) -> bool:
    """Whether ``keep_splits`` has changed a recipe since it was planned, for a loader of the other side."""
    lines = zip(walk(node), planned, strict=True)
    return any(
        isinstance(found, Step)
        and isinstance(found.stage, Holdout)
        and found.stage.needs_identities != (arguments["by"] == list(BY_ORIGIN))
        for (_, found), (_, _, arguments) in lines
    )
