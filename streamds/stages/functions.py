"""The stages that run a user's function: map, filter, flat_map and map_batches."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column
from streamds.columns.span import HIDDEN, Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import Traits
from streamds.stages.calls import call_on_rows


@dataclass(frozen=True)
class _OnRows(RowStage):
    function: Callable[..., Any]
    draw: tuple[int, int] | None  # The seed and the stage's number among those that draw, if it gets a generator.
    runs_user_code = True

    def arguments(self) -> dict[str, Any]:
        return {} if self.draw is None else {"with_rng": True, "seed": self.draw[0]}

    def traits(self, before: Traits) -> Traits:
        return replace(before, complete=False, draws=before.draws + (self.draw is not None))

    def needs(self, wanted: Wanted) -> Wanted:
        return None

    def _call(self, span: Span, function: Callable[..., Any]) -> list[Any]:
        seeds = None if self.draw is None else span.random(self.verb, *self.draw)
        return call_on_rows(self.verb, function, span, span.rows(), seeds)

    def _names(self, results: list[Any], span: Span, wanted: Wanted) -> list[str]:
        """The wanted keys of ``results``, one dict for each row of ``span``."""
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


def _require_names(verb: str, names: Iterable[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or name.startswith(HIDDEN):
            raise StreamdsError(f"The function given to {verb} gave a column named {name!r}. Names must be text.")


class Map(_OnRows):
    verb = "map"

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        results = self._call(span, self.function)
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
    verb = "filter"
    one_to_one = False

    def traits(self, before: Traits) -> Traits:
        return replace(super().traits(before), complete=before.complete)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        kept = np.flatnonzero(self._call(span, lambda *arguments: bool(self.function(*arguments))))
        counters.count("filtered_rows", len(span) - len(kept))
        return span.only(wanted).take(kept)


class FlatMap(_OnRows):
    verb = "flat_map"
    one_to_one = False
    multiplies = True

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        families = self._call(span, self._children)
        born = span.only(()).expand(np.array(list(map(len, families))))
        rows = list(chain.from_iterable(families))
        names = self._names(rows, born, wanted)
        return born.with_columns({name: cols.from_values([row.get(name, ABSENT) for row in rows]) for name in names})

    def _children(self, *arguments: Any) -> list[Any]:
        made = self.function(*arguments)
        if isinstance(made, Mapping) or not isinstance(made, Iterable):
            raise TypeError(f"it must return or yield any number of dicts, not one {type(made).__name__}")
        # Copied as they come, since a generator may yield the same dict again with other values.
        return [dict(child) if isinstance(child, Mapping) else child for child in made]


@dataclass(frozen=True)
class MapBatches(RowStage):
    function: Callable[[dict[str, list[Any]]], Any]
    group_rows: int = 1000
    verb = "map_batches"
    runs_user_code = True

    def arguments(self) -> dict[str, Any]:
        return {"size": self.group_rows}

    def traits(self, before: Traits) -> Traits:
        return replace(before, complete=False)

    def needs(self, wanted: Wanted) -> Wanted:
        return None

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        starts = range(0, len(span), self.group_rows)
        return Span.join([self._one(span.slice(at, min(at + self.group_rows, len(span))), wanted) for at in starts])

    def _one(self, span: Span, wanted: Wanted) -> Span:
        where = f"the {len(span)} rows that begin with {span.locate(0)}"
        batch = {name: cols.to_values(span.columns[name]) for name in span.visible}
        for name, values in batch.items():
            if isinstance(span.columns[name], np.ndarray):
                batch[name] = [None if value is ABSENT else value for value in values]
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
            single = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
            count = 1 if single or not hasattr(values, "__len__") else len(values)
            if count != len(span) or single or not hasattr(values, "__len__"):
                raise StreamdsError(
                    f"The function given to map_batches returned {count} value(s) in {name!r} for {where}. It must "
                    "return a list with one value for each row. The usual cause is a function written for one row, "
                    "which treats the whole list as a single example: give that to map. To change the number of rows, "
                    "use filter or flat_map."
                )
            if wanted is None or name in wanted:
                added[name] = _as_column(values)
        return span.with_columns(added).only(wanted)


def _as_column(values: Any) -> Column:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if "bfloat" in str(values.dtype) else values).numpy()
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return pa.array(values) if values.dtype.kind in "biuf" else cols.from_values(values.tolist())
    return cols.from_values(list(values))
