"""``concat``: datasets one after another, each with its own columns and stages."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streamds.columns.arrays import ABSENT
from streamds.columns.span import HIDDEN, ROW, SOURCE, SourceInfo, Span
from streamds.errors import StreamdsError
from streamds.order.selection import Chosen, Selection, chunks, following, row_number_type
from streamds.recipe.counters import Counters
from streamds.recipe.mixture import joined_traits
from streamds.recipe.nodes import Node, Recipe, Source, Step, describe, sources_of, stages_of
from streamds.recipe.stage import RowStage, Wanted, wanted_along
from streamds.recipe.trace import Description
from streamds.recipe.traits import Traits
from streamds.sources.concatenated import ConcatenatedSplit


def concatenated(recipes: Sequence[Recipe]) -> Node:
    """The recipe of one dataset that has the rows of these."""
    nodes = [recipe.node for recipe in recipes]
    sources = [sources_of(node)[""] for node in nodes]
    _require_same_classes([node.traits for node in nodes])
    traits = joined_traits({f"dataset {number}": node.traits for number, node in enumerate(nodes)})
    reader = ConcatenatedSplit([source.counted for source in sources], [source.traits.columns for source in sources])
    selections, choose = [source.selection for source in sources], partial(_chosen, reader, sources, recipes[0].epoch)
    selection = Selection((following(selections, choose(), choose),) if any(each.steps for each in selections) else ())
    if all(isinstance(node, Source) for node in nodes) and all(tuple(own) == traits.columns for own in reader.names):
        return Source(reader, traits, selection)
    stored = Source(reader, Traits(tuple(reader.schema.names)), selection)
    return Step(stored, ByDataset(reader, nodes, traits), traits)


def _require_same_classes(parts: Sequence[Traits]) -> None:
    known: dict[str, tuple[str, ...]] = {}
    for number, traits in enumerate(parts):
        for column, names in traits.label_names.items():
            if known.setdefault(column, names) != names:
                raise StreamdsError(
                    f"concat cannot join {column!r}: its classes are {list(known[column])} in one dataset and "
                    f"{list(names)} in dataset {number}, so a number would have two meanings. Convert both with the "
                    "same labels=, or rename the column in one."
                )


def _chosen(reader: ConcatenatedSplit, sources: Sequence[Source], epoch: int) -> Chosen:
    rows = np.empty(sum(source.count for source in sources), row_number_type(reader.num_rows))
    filled = 0
    for source, first in zip(sources, reader.first_rows.tolist(), strict=False):
        for positions in chunks(source.count):
            rows[filled + positions] = first + source.selection.rows(source.reader.num_rows, positions, epoch)
        filled += source.count
    return Chosen.of(rows)


class ByDataset(RowStage):
    """Gives each row the columns of the dataset that it is from, and runs that dataset's stages on it."""

    verb = "concat"

    def __init__(self, reader: ConcatenatedSplit, nodes: Sequence[Node], traits: Traits) -> None:
        self._names, self._first_rows, self._traits = reader.names, reader.first_rows, traits
        self._origins = [(part.url, part.fingerprint) for part in reader.parts]
        self._stages = [[stage for stage in stages_of(node) if isinstance(stage, RowStage)] for node in nodes]
        self._described = [describe(node)[1:] for node in nodes]
        every = [stage for stages in self._stages for stage in stages]
        self.inner_stages = every
        self.runs_user_code = any(stage.runs_user_code for stage in every)
        self.is_light = all(stage.is_light for stage in every)
        self.shows_data = tuple(data for stage in every for data in stage.shows_data)
        self.group_rows = max((stage.group_rows or 0 for stage in every), default=0) or None

    def arguments(self) -> dict[str, object]:
        return {"stages": self._described}

    @property
    def revision(self) -> int:
        return sum(stage.revision for stages in self._stages for stage in stages)

    @property
    def keeps_values(self) -> bool:
        return all(stage.keeps_values for stages in self._stages for stage in stages)

    def describe(self) -> Description:
        return Description([" + ".join(stage.verb for stage in stages) or "as stored" for stages in self._stages], {})

    def traits(self, before: Traits) -> Traits:
        return self._traits

    def needs(self, wanted: Wanted) -> Wanted:
        needed: set[str] = set()
        for names, stages in zip(self._names, self._stages, strict=True):
            own = wanted_along(stages, wanted)[0]
            needed.update(here for here, name in names.items() if own is None or name in own)
        return frozenset(needed)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        owners = np.searchsorted(self._first_rows, span.marks[:, ROW], "right") - 1
        places = {owner: np.flatnonzero(owners == owner) for owner in np.unique(owners).tolist()}
        made = Span.join([self._run(owner, span.take(rows), wanted, counters) for owner, rows in places.items()])
        made = made.take(np.argsort(np.concatenate(list(places.values()))))
        # Every span has all the known columns, so that no later stage depends on which datasets its rows are from.
        lacking = [name for name in self._traits.columns if name not in made.columns]
        columns = {**made.columns, **dict.fromkeys(lacking, np.full(len(span), ABSENT, object))}
        return replace(span, columns=columns)

    def _run(self, number: int, span: Span, wanted: Wanted, counters: Counters) -> Span:
        """Rows of one dataset after its stages, which see them as they would without ``concat``."""
        columns = {name: span.columns[here] for here, name in self._names[number].items() if here in span.columns}
        columns |= {name: column for name, column in span.columns.items() if name.startswith(HIDDEN)}
        task = span.sources[span.marks[0, SOURCE]].name
        span = Span(columns, span.marks.copy(), (SourceInfo(task, *self._origins[number]),))
        span.marks[:, SOURCE] = 0
        span.marks[:, ROW] -= self._first_rows[number]
        stages = self._stages[number]
        for stage, after in zip(stages, wanted_along(stages, wanted)[1:], strict=True):
            span = stage.apply(span, after, counters).only(after)
        return span
