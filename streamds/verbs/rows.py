"""The verbs that choose columns and run users' functions."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Self, cast

from streamds.arguments import column_names, whole_number
from streamds.errors import StreamdsError
from streamds.stages.calls import require_function
from streamds.stages.functions import Filter, FlatMap, Map, MapBatches
from streamds.stages.holdout import Holdout
from streamds.stages.reshape import Drop, Rename, Select
from streamds.verbs.base import Verbs

if TYPE_CHECKING:
    from streamds.stream import Stream


class RowVerbs(Verbs):
    def select(self, *columns: str | Iterable[str]) -> Self:
        """Keep only these columns, in this order: ``ds.select("text", "label")``."""
        return self._then(Select(column_names("select", *columns), self._traits))

    def drop(self, *columns: str | Iterable[str]) -> Self:
        """Leave out these columns: ``ds.drop("url")``."""
        names, traits = column_names("drop", *columns), self._traits
        return self._then(Drop(names, frozenset(traits.columns) - frozenset(names) if traits.complete else None))

    def rename(self, names: Mapping[str, str] | str | None = None, new: str | None = None, /, **more: str) -> Self:
        """Give columns new names: ``rename(old="new")``, ``rename({"old": "new"})`` or ``rename("old", "new")``."""
        given = {names: new} if isinstance(names, str) else names or {}
        if not isinstance(given, Mapping) or not all(
            isinstance(name, str) for name in (*given.values(), *more.values())
        ):
            raise StreamdsError('rename takes old names and new ones, as in rename(sentence="text").')
        renames = cast(dict[str, str], {**given, **more})
        column_names("rename", *renames, *renames.values())
        return self._then(Rename(renames, self._traits))

    def map(self, function: Callable[..., Mapping[str, Any]], *, with_rng: bool = False, seed: int = 0) -> Self:
        """Merge the dict that ``function(row)`` returns into each row.

        With ``with_rng=True`` it also gets a NumPy generator, seeded by ``seed``, the row and the epoch.

        >>> import streamds as sds
        >>> sds.from_rows([{"text": "Hi"}]).map(lambda row: {"size": len(row["text"])})[0]
        {'text': 'Hi', 'size': 2}
        """
        return self._then(Map(function, self._draw("map", function, with_rng, seed)))

    def filter(self, function: Callable[..., Any], *, with_rng: bool = False, seed: int = 0) -> "Stream":
        """Keep the rows for which ``function(row)`` is true: ``ds.filter(lambda row: len(row["text"]) > 20)``."""
        return cast("Stream", self._then(Filter(function, self._draw("filter", function, with_rng, seed))))

    def flat_map(
        self, function: Callable[..., Iterable[Mapping[str, Any]]], *, with_rng: bool = False, seed: int = 0
    ) -> "Stream":
        """Replace each row by the dicts, any number of them, that ``function(row)`` returns or yields.

        >>> import streamds as sds
        >>> list(sds.from_rows([{"text": "a b"}]).flat_map(lambda row: [{"word": w} for w in row["text"].split()]))
        [{'word': 'a'}, {'word': 'b'}]
        """
        return cast("Stream", self._then(FlatMap(function, self._draw("flat_map", function, with_rng, seed))))

    def map_batches(self, function: Callable[[dict[str, list[Any]]], Any], size: int = 1000) -> Self:
        """Give ``function`` a dict of lists, at most ``size`` rows, and merge in the lists or arrays it returns.

        >>> import streamds as sds
        >>> sds.from_rows([{"text": "Hi"}]).map_batches(lambda rows: {"size": [len(t) for t in rows["text"]]})[0]
        {'text': 'Hi', 'size': 2}
        """
        require_function("map_batches", function)
        return self._then(MapBatches(function, whole_number("size", size, 1)))

    def holdout(self, fraction: float, seed: int = 0) -> tuple["Stream", "Stream"]:
        """Split into (rest, held) by a hash of where each row came from: ``train, valid = ds.holdout(0.01)``.

        No shuffle, epoch, append or sync of other files ever moves a row to the other side.
        """
        if isinstance(fraction, bool) or not isinstance(fraction, Real) or not 0 <= float(fraction) <= 1:
            raise StreamdsError(f"holdout takes the fraction to hold out, from 0 to 1, not {fraction!r}.")
        seed, earlier = whole_number("seed", seed, None), self._traits.holdouts
        rest, held = (self._then(Holdout(float(fraction), seed, side, earlier)) for side in (False, True))
        return cast("Stream", rest), cast("Stream", held)

    def _draw(self, verb: str, function: Any, with_rng: bool, seed: int) -> tuple[int, int] | None:
        require_function(verb, function)
        return (whole_number("seed", seed, None), self._traits.draws) if with_rng else None
