"""What is asked of a recipe before all its rows are read: that they end, and which columns they have."""

from contextlib import closing
from difflib import get_close_matches

import numpy as np

from streamds.columns.paths import columns_of
from streamds.errors import NoRowAtFault, StreamdsError, suggest
from streamds.execution import run
from streamds.habits import UnknownColumn
from streamds.plan.planner import Plan
from streamds.recipe.indexing import indexed_source
from streamds.recipe.nodes import Node, Recipe, batching_of, sources_of, without_shuffles
from streamds.stages.ids import present_columns

_SEARCHED_ROWS = 100_000
_MISSED_GROUPS = 30  # That one seed holds out so many and another none has a chance of one in a billion.


def require_rows(node: Node, user: str) -> None:
    """Refuses a recipe whose rows ``user``, such as "to_arrow", could not read to the end."""
    if batching_of(node) is not None:
        raise StreamdsError(f"{user} works on rows, not batches. Use the stream as it is before batch.")
    if indexed_source(node) is None and Plan(node, 1).endless:
        raise StreamdsError(f"{user} reads every row, but this stream never ends. Use take(n) or repeat(times).")


def first_columns(recipe: Recipe) -> list[str]:
    """The columns of a recipe's rows. If a function may have changed them, those of the first few rows."""
    node = recipe.node
    if node.traits.complete:
        return list(node.traits.columns)
    with closing(run.spans(recipe, is_sample=True)) as spans:
        first = next(spans, None)
    return list(node.traits.columns) if first is None else first.visible


def all_columns(recipe: Recipe) -> list[str]:
    """The columns that any row has. If a function may have changed them, every row is read to tell."""
    if recipe.node.traits.complete:
        return list(recipe.node.traits.columns)
    return list(dict.fromkeys(name for span in run.spans(recipe) for name in span.visible))


def search_columns(recipe: Recipe, names: frozenset[str]) -> None:
    """Refuses names to remove that no row has. In a long stream, only those that look like a slip for another."""
    seen, rows = set[str](), 0
    with closing(run.spans(recipe, is_sample=True)) as spans:
        while not names <= seen and rows < _SEARCHED_ROWS and (span := next(spans, None)) is not None:
            seen, rows = seen.union(present_columns(span)), rows + len(span)
    for name in sorted(names - seen):
        if rows < _SEARCHED_ROWS or get_close_matches(name, seen - names):
            raise NoRowAtFault(
                f"The column {name!r} is to be removed, but none of the {rows:,} rows read has it. "
                f"{suggest(name, sorted(seen))} If only some data has it, name the columns to keep with select."
            )


class HeldRowsCheck:
    """Refuses a held side that is empty since the same seed has made these rows a training side, and not by chance."""

    def __init__(self, held: Recipe | None) -> None:
        self._held, self._missed = held, set[int]()  # The recipe is let go once it is known to have rows.

    def __call__(self, missed: np.ndarray, has_rows: bool) -> None:
        if has_rows or (held := self._held) is None:
            self._held = None
            return
        self._missed.update(missed.tolist())
        if len(self._missed) < _MISSED_GROUPS:
            return
        with closing(run.spans(Recipe(without_shuffles(held.node), held.epoch), is_sample=True)) as spans:
            if not any(map(len, spans)):  # Other rows may follow a training side, or lie in other lanes.
                raise NoRowAtFault(
                    "holdout holds out none of these rows, since they are the training side of an earlier holdout "
                    "with the same seed. Pass another seed=."
                )
        self._held = None

    def __reduce__(self) -> tuple[object, ...]:
        return HeldRowsCheck, (None,)  # The recipe may hold all the data, of which no worker is to get a copy.


def require_column(recipe: Recipe, path: str) -> None:
    """Refuses ``stream[path]`` if that is known to be no column. People also type a split's name there."""
    sources = sources_of(recipe.node).values()
    is_split = path in ("train", "validation", "test") or any(path in source.reader.splits for source in sources)
    if not (is_split or recipe.node.traits.complete):
        return
    columns = first_columns(recipe)
    if set(columns_of(path)).isdisjoint(columns):
        hint = f"A dataset is one split. Write: sds.open(url, split={path!r})" if is_split else suggest(path, columns)
        raise UnknownColumn(f"There is no column {path!r}. {hint}")
