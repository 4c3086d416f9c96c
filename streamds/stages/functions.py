"""The stages that run a user's function: map, filter, flat_map and map_batches."""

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
from streamds.stages.calls import ColumnSearch, Removal, require_function, user_error
from streamds.stages.captured import Captured
from streamds.stages.global_draws import GlobalDraws

# A note for ``batch`` that a function added a column after ``tokenize``. That column's name follows.
ADDED = HIDDEN + "added "


def _recorded(value: object) -> str | None:
    """A number as it is typed, and other plain data as its hash, since it may be large or secret. Else None."""
    if isinstance(value, int | float | None):
        return json.dumps(value)
    try:
        text = json.dumps(sorted(value) if isinstance(value, Set) else value, sort_keys=True)
    except (TypeError, ValueError):
        return None
    return f"#{derive(text):016x}"


class _OnRows(RowStage):
    """A stage that calls a user's function once for each row."""

    runs_user_code = True
    reads = None

    def __init__(self, before: Node, function: Callable[..., object], with_rng: bool, seed: int) -> None:
        require_function(self.verb, function)
        self.captured, self._name, self.seed = Captured(function), _name_of(function), whole_number("seed", seed, None)
        # The seed and the stage's number among those that draw, if the function gets a generator.
        self.draw = (self.seed, before.traits.draws) if with_rng else None
        self._number = sum(isinstance(stage, RowStage) and stage.runs_user_code for stage in stages_of(before))
        self._global_draws = GlobalDraws()

    def arguments(self) -> dict[str, object]:
        return {"with_rng": self.draw is not None, "seed": self.seed if self.draw or self.seed else None}

    def describe(self) -> Description:
        return Description([self._name], self.arguments())

    def traits(self, before: Traits) -> Traits:
        return replace(before, complete=False, draws=before.draws + (self.draw is not None))

    def _call(
        self, span: Span, function: Callable[..., object], *more: Iterable[object]
    ) -> tuple[list[Any], list[Any]]:
        """The dicts that the function got, and its results. After the row it gets an item of each of ``more``."""

        def work(seeding: Iterator[None]) -> tuple[list[Any], list[Any]]:
            rows, results, others = span.rows(), list[object](), more
            if self.draw is not None:
                seeds = span.random(self.verb, *self.draw).tolist()
                others += ((np.random.Generator(np.random.PCG64(seed)) for seed in seeds),)
            try:
                for _, arguments in zip(seeding, zip(rows, *others, strict=True), strict=True):
                    results.append(function(*arguments))
            except Exception as error:
                raise user_error(span, len(results), self.verb, error) from error
            return rows, results

        return self._global_draws.run(span.random("globals", self.seed, self._number), work)

    def _names(self, results: list[Any], span: Span, wanted: Wanted) -> list[str]:
        """The wanted keys of ``results``, which must hold one dict for each row of ``span``."""
        if set(map(type, results)) != {dict}:
            for index, result in enumerate(results):
                if not isinstance(result, Mapping):
                    raise StreamdsError(
                        f"The function given to {self.verb} gave {type(result).__name__} for {span.locate(index)}, "
                        "where a dict of columns is needed."
                    )
        names = dict.fromkeys(chain.from_iterable(results))
        _require_names(self.verb, names)
        return [name for name in names if is_wanted(name, (result.get(name) for result in results), wanted)]


def _name_of(function: object) -> str:
    """Never its repr, which for a partial or an object would show what it holds, such as a password."""
    return getattr(function, "__name__", type(function).__name__)


def _require_names(verb: str, names: Iterable[object]) -> None:
    for name in names:
        if not isinstance(name, str) or name.startswith(HIDDEN):
            raise StreamdsError(f"The function given to {verb} gave a column named {name!r}. Names must be text.")


class Map(_OnRows):
    """Merges the dict that the function returns into the row. ``given`` has the arguments of ``Stream.map``."""

    verb = "map"

    def __init__(self, before: Node, given: SimpleNamespace, search: ColumnSearch) -> None:
        super().__init__(before, given.function, given.with_rng, given.seed)
        keywords, removed = given.fn_kwargs, given.remove_columns
        if keywords is not None:
            if not isinstance(keywords, Mapping):
                raise StreamdsError(f"fn_kwargs must be a dict of the function's keywords, not {keywords!r:.80}.")
            self.captured = Captured(partial(given.function, **keywords))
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
        if self.removed:
            before = before.renamed({name: name for name in before.columns if name not in self.removed})
        return super().traits(before)

    def _removing(self, function: Callable[..., object], given: dict[str, Any], *more: object) -> object:
        """A function that changes the dict that it got and returns it does not thereby bring back removed columns."""
        result = function(given, *more)
        return {name: given[name] for name in given if name not in self.removed} if result is given else result

    def _indices(self, span: Span) -> list[list[int]]:
        """What the function gets after the rows: their indices, or nothing."""
        return [] if self.index is None else [self.index.of(span)]

    def _merge(self, span: Span, names: Iterable[str], added: Mapping[str, Column]) -> Span:
        """``names`` are all the columns that the function returned, and ``added`` those that are wanted."""
        new = [name for name in names if name not in span.columns] if self.follows_tokenize else []
        notes = {ADDED + name: pa.nulls(len(span)) for name in new}
        return span.without(self.removed).with_columns({**added, **notes})

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        self._removal.check(span)
        function = partial(self._removing, self.captured.function) if self.removed else self.captured.function
        rows, results = self._call(span, function, *self._indices(span))
        span = _without_deleted(span, rows)
        names, added = self._names(results, span, None), {}
        for name in names:
            if not is_wanted(name, (result.get(name) for result in results), wanted):
                continue
            if name in span.columns and name not in self.removed and not all(name in each for each in results):
                old = cols.to_values(span.columns[name])
                values = [result.get(name, value) for result, value in zip(results, old, strict=True)]
            else:
                values = [result.get(name, ABSENT) for result in results]
            added[name] = cols.from_values(values)
        return self._merge(span, names, added)


def _without_deleted(span: Span, rows: list[dict[str, Any]]) -> Span:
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


class Filter(_OnRows):
    """Keeps the rows for which the function is true."""

    verb = "filter"
    makes = ()
    one_to_one = False

    def traits(self, before: Traits) -> Traits:
        return replace(super().traits(before), complete=before.complete)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        function = self.captured.function
        kept = np.flatnonzero(self._call(span, lambda *arguments: bool(function(*arguments)))[1])
        counters.count("filtered_rows", len(span) - len(kept))
        return span.only(wanted).take(kept)


class FlatMap(_OnRows):
    """Replaces each row by those that the function gives."""

    verb = "flat_map"
    one_to_one = False
    multiplies = True

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        _, made = self._call(span, partial(self._rows_of_one, self.captured.function))
        copies = span.only(()).expand(np.array(list(map(len, made))))
        rows = list(chain.from_iterable(made))
        names = self._names(rows, copies, wanted)
        return copies.with_columns({name: cols.from_values([row.get(name, ABSENT) for row in rows]) for name in names})

    def _rows_of_one(self, function: Callable[..., object], *arguments: object) -> list[Any]:
        made = function(*arguments)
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
        self._is_proven = False  # The function has returned a value for each of several rows.

    def arguments(self) -> dict[str, object]:
        return {"size": self.group_rows, "seed": self.seed or None, **self._merging}

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        starts = range(0, len(span), self.group_rows)
        groups = [self._one(span.slice(at, min(at + self.group_rows, len(span))), wanted) for at in starts]
        if groups[0].size > LARGE_GROUP_BYTES:
            counters.notices["large map_batches"] = (
                f"A batched function makes {describe_size(groups[0].size)} from {len(groups[0]):,} rows at once. For "
                "less memory, lower size= of map_batches or batch_size= of map."
            )
        return Span.join(groups)

    def _one(self, span: Span, wanted: Wanted) -> Span:
        self._removal.check(span)
        result, deleted = self._call_once(span)
        if not self._is_proven and self.group_rows > 1:
            # A function that makes one value of all its rows looks right on a single row, so it is tried on two.
            if len(span) == 1:
                self._call_once(span.take(np.zeros(2, np.int64)))
            self._is_proven = True
        added = {name: _as_column(values) for name, values in result.items() if is_wanted(name, values, wanted)}
        return self._merge(span.without(deleted), result, added).only(wanted)

    def _call_once(self, span: Span) -> tuple[Mapping[str, Any], list[str]]:
        """What the function returns, and the columns that it deletes from the dict that it gets."""
        where = f"the {len(span)} rows that begin with {span.locate(0)}"

        def work(seeding: Iterator[None]) -> tuple[dict[str, Any], object]:
            batch = {name: cols.with_nulls(span.columns[name]) for name in span.visible}
            indices = self._indices(span)
            try:
                (result,) = (self._removing(self.captured.function, batch, *indices) for _ in seeding)
            except Exception as error:
                raise StreamdsError(
                    f"The function given to map_batches failed on {where}: {type(error).__name__}: {error}"
                ) from error
            return batch, result

        batch, result = self._global_draws.run(span.random("globals", self.seed, self._number)[:1], work)
        if not isinstance(result, Mapping):
            raise StreamdsError(
                f"The function given to map_batches gave {type(result).__name__} for {where}, "
                "where a dict of lists, arrays or tensors is needed."
            )
        _require_names(self.verb, result)
        for name, values in result.items():
            count = _count_values(values)
            if count != len(span):
                raise StreamdsError(
                    f"The function given to map_batches returned {1 if count is None else count} value(s) in {name!r} "
                    f"for {where}. It must return a list with one value for each row. The usual cause is a function "
                    "written for one row, which treats the whole list as a single example: give that to map. To "
                    "change the number of rows, give filter or flat_map a function of one row. For windows over long "
                    "texts, use tokenize(..., max_length=384, overlap=128), with answers= for question answering."
                )
        return result, [name for name in span.visible if name not in batch]


def _count_values(values: object) -> int | None:
    """The length of a list, array or tensor. None for a single value, which includes a text and a dict."""
    if isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0:
        return None
    return len(values) if isinstance(values, Sized) else None


def _as_column(values: Any) -> Column:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    if hasattr(values, "detach"):  # A tensor, told without importing torch.
        values = values.detach().cpu()
        values = (values.float() if "bfloat" in str(values.dtype) else values).numpy()
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return pa.array(values) if values.dtype.kind in "biuf" else cols.from_values(values.tolist())
    return cols.from_values(list(values))
