"""The stages that run a user's function: map, filter, flat_map and map_batches."""

from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa

from streamds.arguments import whole_number
from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column
from streamds.columns.span import HIDDEN, Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.trace import Description
from streamds.recipe.traits import Traits
from streamds.stages.calls import Result, call_on_rows, require_function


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
        return {} if self.draw is None else {"with_rng": True, "seed": self.draw[0]}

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


class Map(_OnRows):
    """Merges the dict that the function returns into the row."""

    verb = "map"

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        results: list[Any] = self._call(span, self.function)
        added = {}
        for name in self._names(results, span, wanted):
            if name in span.columns and not all(name in result for result in results):
                old = cols.to_values(span.columns[name])
                values = [result.get(name, value) for result, value in zip(results, old, strict=True)]
            else:
                values = [result.get(name, ABSENT) for result in results]
            added[name] = cols.from_values(values)
        return span.with_columns(added)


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
    group_rows: int = 1000
    verb = "map_batches"
    runs_user_code = True

    @classmethod
    def of(cls, function: Callable[..., object], size: int) -> Self:
        require_function(cls.verb, function)
        return cls(function, whole_number("size", size, 1))

    def arguments(self) -> dict[str, object]:
        return {"size": self.group_rows}

    def describe(self) -> Description:
        return Description([_name_of(self.function)], self.arguments())

    def traits(self, before: Traits) -> Traits:
        return replace(before, complete=False)

    def needs(self, wanted: Wanted) -> Wanted:
        return None

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        starts = range(0, len(span), self.group_rows)
        return Span.join([self._one(span.slice(at, min(at + self.group_rows, len(span))), wanted) for at in starts])

    def _one(self, span: Span, wanted: Wanted) -> Span:
        where = f"the {len(span)} rows that begin with {span.locate(0)}"
        batch = {name: cols.with_nulls(span.columns[name]) for name in span.visible}
        try:
            result = self.function(batch)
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
        added = {}
        for name, values in result.items():
            count = _count_values(values)
            if count != len(span):
                raise StreamdsError(
                    f"The function given to map_batches returned {1 if count is None else count} value(s) in {name!r} "
                    f"for {where}. It must return a list with one value for each row. The usual cause is a function "
                    "written for one row, which treats the whole list as a single example: give that to map. To "
                    "change the number of rows, use filter or flat_map."
                )
            if wanted is None or name in wanted:
                added[name] = _as_column(values)
        return span.with_columns(added).only(wanted)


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
