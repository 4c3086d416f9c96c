"""The stages that run a user's function: map, flat_map and map_batches."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from operator import contains
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from streamds.arguments import describe_size, distinct_names, whole_number
from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column
from streamds.columns.media import is_wanted
from streamds.columns.span import HIDDEN, Span
from streamds.errors import StreamdsError
from streamds.hashing import derive
from streamds.recipe.counters import Counters
from streamds.recipe.indexing import RowIndex
from streamds.recipe.nodes import Node, stages_of
from streamds.recipe.stage import LARGE_GROUP_BYTES, RowStage, Wanted
from streamds.recipe.trace import Description
from streamds.recipe.traits import Traits
from streamds.stages.calls import UserFunction
from streamds.stages.reshape import ADDED, ColumnSearch, Removal

Row = dict[str, Any]


def _recorded(value: object) -> str | None:
    """A number as it is typed, and other plain data as its hash, since it may be large or secret. Else None."""
    if isinstance(value, int | float | None):
        return json.dumps(value)
    try:
        text = json.dumps(sorted(value) if isinstance(value, Set) else value, sort_keys=True)
    except (TypeError, ValueError):
        return None
    return f"#{derive(text):016x}"


class OnRows(RowStage):
    """A stage that calls a user's function once for each row."""

    runs_user_code = True
    reads = None

    def __init__(self, before: Node, function: Callable[..., object], with_rng: bool, seed: int) -> None:
        self.function, self.seed = UserFunction(self.verb, function), whole_number("seed", seed, None)
        # Never its repr, which for a partial or an object would show what it holds, such as a password.
        self._name = getattr(function, "__name__", type(function).__name__)
        # The seed and the stage's number among those that draw, if the function gets a generator.
        self.draw = (self.seed, before.traits.draws) if with_rng else None
        self._number = sum(isinstance(stage, RowStage) and stage.runs_user_code for stage in stages_of(before))

    def arguments(self) -> dict[str, object]:
        return {"with_rng": self.draw is not None, "seed": self.seed if self.draw or self.seed else None}

    def describe(self) -> Description:
        return Description([self._name], self.arguments())

    def traits(self, before: Traits) -> Traits:
        return replace(before, complete=False, draws=before.draws + (self.draw is not None))

    def _call(
        self, span: Span, finish: Callable[[Any], object] | None, *more: Iterable[object]
    ) -> tuple[list[Row], list[Any]]:
        """The dicts that the function got, and ``finish`` of its results. It also gets an item of each of ``more``."""
        rows: list[Row] = []

        def calls(function: Callable[..., object]) -> Iterator[object]:
            rows[:] = span.rows()
            generators = [map(np.random.default_rng, span.random(self.verb, *self.draw).tolist())] if self.draw else []
            results = map(function, rows, *more, *generators)
            return results if finish is None else map(finish, results)

        return rows, self.function.run(span, span.random("globals", self.seed, self._number), calls)

    def _names(self, results: list[Any], locate: Callable[[int], str]) -> list[str]:
        """The keys of ``results``, which must be dicts."""
        if set(map(type, results)) != {dict}:
            for index, result in enumerate(results):
                if not isinstance(result, Mapping):
                    raise StreamdsError(
                        f"The function given to {self.verb} gave {type(result).__name__} for {locate(index)}, "
                        f"where a dict of {'lists, arrays or tensors' if self.group_rows else 'columns'} is needed."
                    )
        for name in (names := list(dict.fromkeys(chain.from_iterable(results)))):
            if not isinstance(name, str) or name.startswith(HIDDEN):
                raise StreamdsError(
                    f"The function given to {self.verb} gave a column named {name!r}. Names must be text."
                )
        return names


def _wanted_columns(names: list[str], results: list[Row], wanted: Wanted, old: Span) -> dict[str, Column]:
    """A result that lacks a name leaves its row what it has in ``old``."""
    made = {}
    for name in names:
        if is_wanted(name, (result.get(name) for result in results), wanted):
            is_needed = name in old.columns and not all(map(contains, results, repeat(name)))
            others = cols.to_values(old.columns[name]) if is_needed else repeat(ABSENT)
            made[name] = cols.from_values([each.get(name, other) for each, other in zip(results, others, strict=False)])
    return made


class Map(OnRows):
    """Merges the dict that the function returns into the row. ``given`` has the arguments of ``Stream.map``."""

    verb = "map"

    def __init__(self, before: Node, given: SimpleNamespace, search: ColumnSearch) -> None:
        super().__init__(before, given.function, given.with_rng, given.seed)
        keywords, removed = given.fn_kwargs, given.remove_columns
        if keywords is not None:
            if not isinstance(keywords, Mapping):
                raise StreamdsError(f"fn_kwargs must be a dict of the function's keywords, not {keywords!r:.80}.")
            self.function = UserFunction(self.verb, partial(given.function, **keywords))
        # These are left out before the merge, so the function may make them anew.
        self.removed = [] if removed is None else distinct_names("remove_columns", removed)
        self._removal = Removal(self.removed, before.traits, search)
        self.index = RowIndex(before) if given.with_indices else None
        self.follows_tokenize = before.traits.tokens is not None
        self._merging = {
            "remove_columns": list(self.removed),
            "with_indices": self.index is not None,
            "fn_kwargs": {name: _recorded(value) for name, value in keywords.items()} if keywords else None,
        }

    def arguments(self) -> dict[str, object]:
        return super().arguments() | self._merging

    def traits(self, before: Traits) -> Traits:
        before.require(self.removed, "remove_columns")
        return super().traits(before.without(self.removed) if self.removed else before)

    def _indices(self, span: Span) -> list[list[int]]:
        """What the function gets after the rows: their indices, or nothing."""
        return [] if self.index is None else [self.index.of(span)]

    def _returned(self, given: Row, result: Any) -> Any:
        """A function that changes the dict that it got and returns it does not thereby bring back removed columns."""
        return {name: given[name] for name in given if name not in self.removed} if result is given else result

    def _notes(self, span: Span, names: list[str]) -> dict[str, Column]:
        """``names`` are all the columns that the function returned, whether or not they are wanted."""
        new = [name for name in names if name not in span.columns] if self.follows_tokenize else []
        return {ADDED + name: pa.nulls(len(span)) for name in new}

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        self._removal.check(span)
        rows, results = self._call(span, None, *self._indices(span))
        if self.removed:
            results = list(map(self._returned, rows, results))
        names, left = self._names(results, span.locate), _without_deleted(span.without(self.removed), rows)
        return left.with_columns(_wanted_columns(names, results, wanted, left) | self._notes(span, names))


def _without_deleted(span: Span, rows: list[Row]) -> Span:
    """The span without the cells whose keys a function has deleted from ``rows``."""
    for name in span.visible:
        if all(map(contains, rows, repeat(name))):
            continue
        cells = list(zip(rows, cols.to_values(span.columns[name]), strict=True))
        if any(name not in row and value is not ABSENT for row, value in cells):
            left = [value if name in row else ABSENT for row, value in cells]
            is_gone = all(value is ABSENT for value in left)
            span = span.without([name]) if is_gone else span.with_columns({name: cols.from_values(left)})
    return span


class FlatMap(OnRows):
    """Replaces each row by those that the function gives."""

    verb = "flat_map"
    one_to_one = False
    multiplies = True

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        _, made = self._call(span, _listed_rows)
        copies, rows = span.only(()).expand(np.array(list(map(len, made)))), list(chain.from_iterable(made))
        return copies.with_columns(_wanted_columns(self._names(rows, copies.locate), rows, wanted, copies))


def _listed_rows(made: object) -> list[object]:
    if isinstance(made, Mapping) or not isinstance(made, Iterable):
        raise TypeError(f"it must return or yield any number of dicts, not one {type(made).__name__}")
    # Copied as they come, since a generator may yield the same dict again with other values.
    return [dict(row) if isinstance(row, Mapping) else row for row in made]


class MapBatches(Map):
    """Calls a function with the columns of ``group_rows`` rows at a time, and merges in those that it returns."""

    verb = "map_batches"
    group_rows: int

    def __init__(self, before: Node, given: SimpleNamespace, search: ColumnSearch) -> None:
        super().__init__(before, given, search)
        if given.with_rng:
            raise StreamdsError("with_rng gives each row a generator of its own, so it cannot go with batched=True.")
        self.group_rows = whole_number("batch_size", given.batch_size, 1)
        self._is_proven = self.group_rows == 1  # The function has returned a value for each of several rows.

    def arguments(self) -> dict[str, object]:
        return {"size": self.group_rows, "seed": self.seed or None, **self._merging}

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        self._removal.check(span)
        starts = range(0, len(span), self.group_rows)
        groups = [self._group(span.slice(at, min(at + self.group_rows, len(span))), wanted) for at in starts]
        if not self._is_proven and len(span) == 1:
            # A function that makes one value of all its rows looks right on a single row, so it is tried on two.
            self._group(span.take(np.zeros(2, np.int64)), wanted)
        self._is_proven = True
        if groups[0].size > LARGE_GROUP_BYTES:
            counters.notices["large map_batches"] = (
                f"A batched function makes {describe_size(groups[0].size)} from {len(groups[0]):,} rows at once. For "
                "less memory, lower size= of map_batches or batch_size= of map."
            )
        return Span.join(groups)

    def _group(self, span: Span, wanted: Wanted) -> Span:
        batch: Row = {}

        def calls(function: Callable[..., object]) -> Iterator[object]:
            batch.clear()
            batch.update({name: cols.with_nulls(span.columns[name]) for name in span.visible})
            return map(function, [batch], *([indices] for indices in self._indices(span)))

        keys = span.random("globals", self.seed, self._number)
        result = self._returned(batch, *self.function.run(span, keys, calls, np.array([0, len(span)])))
        names = self._names([result], lambda _: span.describe())
        for name in names:
            if (count := _count_values(result[name])) != len(span):
                raise StreamdsError(
                    f"The function given to map_batches returned {1 if count is None else count} value(s) in {name!r} "
                    f"for {span.describe()}. It must return a list with one value for each row. The usual cause is a "
                    "function written for one row, which treats the whole list as a single example: give that to map. "
                    "To change the number of rows, give filter or flat_map a function of one row. For windows over "
                    "long texts, use tokenize(..., max_length=384, overlap=128), with answers= for question answering."
                )
        added = {name: _as_column(result[name]) for name in names if is_wanted(name, result[name], wanted)}
        left = span.without([*self.removed, *(name for name in span.visible if name not in batch)])
        return left.with_columns(added | self._notes(span, names)).only(wanted)


def _count_values(values: object) -> int | None:
    """The length of a list, array or tensor. None for a single value, which includes a text and a dict."""
    if isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0:
        return None
    return len(values) if isinstance(values, Sized) else None


def _as_column(values: Any) -> Column:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if hasattr(values, "detach"):  # A tensor, told without importing torch.
        values = values.detach().cpu()
        values = (values.float() if "bfloat" in str(values.dtype) else values).numpy()
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return pa.array(values) if values.dtype.kind in "biuf" else cols.from_values(values.tolist())
    return cols.from_values(list(values))
