"""The stages that run a user's function: map, filter, flat_map and map_batches."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.arguments import describe_size, distinct_names, whole_number
from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column
from streamds.columns.span import HIDDEN, Span
from streamds.errors import StreamdsError
from streamds.hashing import derive
from streamds.recipe.counters import Counters
from streamds.recipe.indexing import RowIndex
from streamds.recipe.nodes import Node
from streamds.recipe.stage import LARGE_GROUP_BYTES, RowStage, Wanted
from streamds.recipe.trace import Description
from streamds.recipe.traits import Traits
from streamds.stages.calls import Result, call_on_rows, require_function
from streamds.stages.expression_filter import ExpressionFilter

# A note for ``batch`` that a function added a column after ``tokenize``. That column's name follows.
ADDED = HIDDEN + "added "


@dataclass(frozen=True)
class Merging:
    """How ``map`` calls its function, and merges what it returns into the rows."""

    removed: tuple[str, ...] = ()  # Left out before the merge, so the function may make them anew.
    index: RowIndex | None = None  # Set if the function also gets each row's index.
    follows_tokenize: bool = False
    keywords: Mapping[str, object] | None = None  # What a state has of ``fn_kwargs``.

    def arguments(self) -> dict[str, object]:
        return {
            "remove_columns": list(self.removed),
            "with_indices": self.index is not None,
            "fn_kwargs": self.keywords,
        }

    def traits(self, before: Traits) -> Traits:
        before.require(self.removed, "remove_columns")
        if self.removed:
            before = before.renamed({name: name for name in before.columns if name not in self.removed})
        return replace(before, complete=False)

    def call(self, function: Callable[..., object], given: dict[str, Any], *more: object) -> object:
        """A function that changes the dict that it got and returns it does not thereby bring back removed columns."""
        result = function(given, *more)
        return {name: given[name] for name in given if name not in self.removed} if result is given else result

    def merge(self, span: Span, names: Iterable[str], added: Mapping[str, Column]) -> Span:
        """``names`` are all the columns that the function returned, and ``added`` those that are wanted."""
        new = [name for name in names if name not in span.columns] if self.follows_tokenize else []
        notes = {ADDED + name: pa.nulls(len(span)) for name in new}
        return span.only(span.columns.keys() - self.removed).with_columns({**added, **notes})


def map_stage(
    before: Node,
    function: Callable[..., object],
    batched: bool,
    batch_size: int,
    remove_columns: str | Iterable[str] | None,
    with_indices: bool,
    fn_kwargs: Mapping[str, object] | None,
    with_rng: bool,
    seed: int,
) -> RowStage:
    """The stage of ``map``. It calls the function on single rows, or on batches."""
    require_function("map_batches" if batched else "map", function)
    if fn_kwargs is not None:
        if not isinstance(fn_kwargs, Mapping):
            raise StreamdsError(f"fn_kwargs must be a dict of the function's keywords, not {fn_kwargs!r:.80}.")
        function = update_wrapper(partial(function, **fn_kwargs), function, updated=())
    removed = () if remove_columns is None else tuple(distinct_names("remove_columns", remove_columns))
    keywords = {name: _recorded(value) for name, value in fn_kwargs.items()} if fn_kwargs else None
    merging = Merging(removed, RowIndex(before) if with_indices else None, before.traits.tokens is not None, keywords)
    if not batched:
        return replace(Map.of(before.traits, function, with_rng, seed), merging=merging)
    if with_rng:
        raise StreamdsError("with_rng gives each row a generator of its own, so it cannot go with batched=True.")
    return MapBatches(function, merging, whole_number("batch_size", batch_size, 1))


def _recorded(value: object) -> str | None:
    """A number as it is typed, and other plain data as its hash, since it may be large or secret. Else None."""
    if isinstance(value, int | float | None):
        return json.dumps(value)
    try:
        text = json.dumps(sorted(value) if isinstance(value, Set) else value, sort_keys=True)
    except (TypeError, ValueError):
        return None
    return f"#{derive(text):016x}"


def filter_stage(before: Traits, test: Callable[..., object] | pc.Expression, with_rng: bool, seed: int) -> RowStage:
    """The stage of ``filter``, for a function or an Arrow expression."""
    if isinstance(test, pc.Expression):
        return ExpressionFilter.of(before, test, with_rng)
    return Filter.of(before, test, with_rng, seed)


@dataclass(frozen=True)
class _OnRows(RowStage):
    """A stage that calls a user's function once for each row."""

    function: Callable[..., object]
    draw: tuple[int, int] | None  # The seed and the stage's number among those that draw, if it gets a generator.
    runs_user_code = True

    @classmethod
    def of(cls, before: Traits, function: Callable[..., object], with_rng: bool, seed: int) -> Self:
        require_function(cls.verb, function)
        return cls(function, (whole_number("seed", seed, None), before.draws) if with_rng else None)

    def arguments(self) -> dict[str, object]:
        return {"with_rng": self.draw is not None, "seed": self.draw and self.draw[0]}

    def describe(self) -> Description:
        return Description([_name_of(self.function)], self.arguments())

    def traits(self, before: Traits) -> Traits:
        return replace(before, complete=False, draws=before.draws + (self.draw is not None))

    def needs(self, wanted: Wanted) -> Wanted:
        return None

    def _call(self, span: Span, function: Callable[..., Result]) -> list[Result]:
        seeds = None if self.draw is None else span.random(self.verb, *self.draw)
        return call_on_rows(self.verb, function, span, seeds)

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
        return [name for name in names if wanted is None or name in wanted]


def _name_of(function: object) -> str:
    """Never its repr, which for a partial or an object would show what it holds, such as a password."""
    return getattr(function, "__name__", type(function).__name__)


def _require_names(verb: str, names: Iterable[object]) -> None:
    for name in names:
        if not isinstance(name, str) or name.startswith(HIDDEN):
            raise StreamdsError(f"The function given to {verb} gave a column named {name!r}. Names must be text.")


@dataclass(frozen=True)
class Map(_OnRows):
    """Merges the dict that the function returns into the row."""

    merging: Merging = field(default_factory=Merging)
    verb = "map"

    def arguments(self) -> dict[str, object]:
        return super().arguments() | self.merging.arguments()

    def traits(self, before: Traits) -> Traits:
        return super().traits(self.merging.traits(before))

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        function = partial(self.merging.call, self.function) if self.merging.removed else self.function
        if self.merging.index is not None:
            function = partial(_with_index, function, iter(self.merging.index.of(span)))
        results: list[Any] = self._call(span, function)
        names, added = self._names(results, span, None), {}
        for name in names:
            if wanted is not None and name not in wanted:
                continue
            if name in span.columns and name not in self.merging.removed and not all(name in each for each in results):
                old = cols.to_values(span.columns[name])
                values = [result.get(name, value) for result, value in zip(results, old, strict=True)]
            else:
                values = [result.get(name, ABSENT) for result in results]
            added[name] = cols.from_values(values)
        return self.merging.merge(span, names, added)


def _with_index(function: Callable[..., object], indices: Iterator[int], row: object, *rng: object) -> object:
    return function(row, next(indices), *rng)


class Filter(_OnRows):
    """Keeps the rows for which the function is true."""

    verb = "filter"
    one_to_one = False

    def traits(self, before: Traits) -> Traits:
        return replace(super().traits(before), complete=before.complete)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        kept = np.flatnonzero(self._call(span, lambda *arguments: bool(self.function(*arguments))))
        counters.count("filtered_rows", len(span) - len(kept))
        return span.only(wanted).take(kept)


class FlatMap(_OnRows):
    """Replaces each row by those that the function gives."""

    verb = "flat_map"
    one_to_one = False
    multiplies = True

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        made = self._call(span, self._rows_of_one)
        copies = span.only(()).expand(np.array(list(map(len, made))))
        rows = list(chain.from_iterable(made))
        names = self._names(rows, copies, wanted)
        return copies.with_columns({name: cols.from_values([row.get(name, ABSENT) for row in rows]) for name in names})

    def _rows_of_one(self, *arguments: object) -> list[Any]:
        made = self.function(*arguments)
        if isinstance(made, Mapping) or not isinstance(made, Iterable):
            raise TypeError(f"it must return or yield any number of dicts, not one {type(made).__name__}")
        # Copied as they come, since a generator may yield the same dict again with other values.
        return [dict(row) if isinstance(row, Mapping) else row for row in made]


@dataclass(frozen=True)
class MapBatches(RowStage):
    """Calls a function with the columns of ``group_rows`` rows at a time, and merges in those that it returns."""

    function: Callable[..., object]
    merging: Merging
    group_rows: int = 1000
    # It has an item once the function has returned a value for each of several rows.
    _proofs: list[bool] = field(default_factory=list, compare=False)
    verb = "map_batches"
    runs_user_code = True

    def arguments(self) -> dict[str, object]:
        return {"size": self.group_rows} | self.merging.arguments()

    def describe(self) -> Description:
        return Description([_name_of(self.function)], self.arguments())

    def traits(self, before: Traits) -> Traits:
        return self.merging.traits(before)

    def needs(self, wanted: Wanted) -> Wanted:
        return None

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
        result = self._call(span)
        if not self._proofs and self.group_rows > 1:
            # A function that makes one value of all its rows looks right on a single row, so it is tried on two.
            if len(span) == 1:
                self._call(span.take(np.zeros(2, np.int64)))
            self._proofs.append(True)
        added = {name: _as_column(values) for name, values in result.items() if wanted is None or name in wanted}
        return self.merging.merge(span, result, added).only(wanted)

    def _call(self, span: Span) -> Mapping[str, object]:
        where = f"the {len(span)} rows that begin with {span.locate(0)}"
        batch = {name: cols.with_nulls(span.columns[name]) for name in span.visible}
        indices = [] if self.merging.index is None else [self.merging.index.of(span)]
        try:
            result = self.merging.call(self.function, batch, *indices)
        except Exception as error:
            raise StreamdsError(
                f"The function given to map_batches failed on {where}: {type(error).__name__}: {error}"
            ) from error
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
        return result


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
