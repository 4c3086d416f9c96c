"""``Column``: one column of a stream, and what can be asked of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from streamds.arguments import column_names, whole_number
from streamds.columns.values import MSGPACK, decode_values
from streamds.display import safe, type_name
from streamds.errors import StreamdsError, UnknownLength
from streamds.format.statistics import measure
from streamds.habits import explain_methods, missing_attribute
from streamds.recipe.indexing import indexed_source, positions, selected
from streamds.recipe.nodes import Recipe, Source
from streamds.tables import cells
from streamds.tables.quantiles import quantiles, rising_keys
from streamds.tables.rows import require_column, require_rows
from streamds.tables.scan import Scan

NOT_INDEXED = (
    "A Stream has no length or rows by number. For a shuffled Dataset, use permute(seed=0) in place of shuffle; to "
    "hold any stream's rows, use in_memory(). To train on it, use sds.Loader(stream), which has the length where one "
    "is known, or DataLoader(stream.to_torch(), batch_size=None)."
)


def column(recipe: Recipe, name: str, workers: int | None) -> "Column":
    if not isinstance(name, str):
        raise StreamdsError(f"column takes the name of one column, not {name!r:.80}. For several, use select.")
    recipe.node.traits.require_path(column_names("column", name)[0], "column")
    workers = None if workers is None else whole_number("workers", workers)
    require_rows(recipe.node, "column")
    return Column(Scan(recipe, name, workers))


def column_in_brackets(recipe: Recipe, index: object) -> "Column":
    """``stream[index]``, where the stream has no rows by number."""
    if not isinstance(index, str):
        raise UnknownLength(NOT_INDEXED)
    require_column(recipe, index)
    return column(recipe, index, None)


@explain_methods
class Column:
    """One column, from ``ds.column(name)``. Nothing is read until it is asked for, and then only this column.

    Nulls and NaN are skipped. Where that leaves no values, the sum is 0 and the other figures are None.

    >>> import streamds as sds
    >>> text = sds.from_rows([{"text": "one"}, {"text": "three"}, {"text": None}]).column("text")
    >>> text.lengths().max(), text.lengths().mean(), list(text[1:])
    (5, 4.0, ['three', None])
    """

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._kind = scan.kind()
        self._source = indexed_source(scan.recipe.node)  # None for the column of a Stream.

    @property
    def name(self) -> str:
        return self._scan.path

    def lengths(self) -> "Column":
        """The characters of each text, bytes of binary or items of a list: ``column.lengths().max()``."""
        if self._scan.measured:
            raise StreamdsError(f"These are already the lengths of {self.name!r}.")
        return Column(replace(self._scan, measured=True))

    def min(self) -> Any:
        """The least number, text or time: ``column.min()``."""
        return self._extreme("min")

    def max(self) -> Any:
        """The greatest number, text or time: ``column.max()``."""
        return self._extreme("max")

    def sum(self) -> Any:
        """The total, which for whole numbers is exact at any size: ``column.lengths().sum()``."""
        return self._total("sum")[0]

    def mean(self) -> Any:
        """The average: ``column.lengths().mean()``."""
        total, count = self._total("mean")
        return total / count if count else None

    def count(self) -> int:
        """How many values are neither null nor NaN: ``len(column) - column.count()`` are missing."""
        if known := self._scan.statistics():
            return known[1]
        return sum(self._scan.map(lambda part: len(part) - cells.nan_as_null(part).null_count, ordered=False))

    @overload
    def quantile(self, q: float = 0.5) -> float | None: ...
    @overload
    def quantile(self, q: Sequence[float] | np.ndarray) -> list[float | None]: ...
    def quantile(self, q: float | Sequence[float] | np.ndarray = 0.5) -> float | list[float | None] | None:
        """Exact, and interpolated as in pandas: ``column.quantile(0.99)``, or ``quantile([0.5, 0.9])`` for a list."""
        given: list[object] = list(q) if isinstance(q, list | tuple | np.ndarray) else [q]
        shares = [float(share) for share in given if isinstance(share, Real) and 0 <= float(share) <= 1]
        if len(shares) < len(given):
            raise StreamdsError(f"quantile takes shares from 0 to 1, such as 0.99, not {q!r}.")

        def keys(part: pa.Array) -> np.ndarray:
            return rising_keys(cells.numbers(part, self.name, "quantile").to_numpy(zero_copy_only=False))

        found = quantiles(lambda: self._scan.map(keys, ordered=False), shares)
        return found if isinstance(q, list | tuple | np.ndarray) else found[0]

    def value_counts(self, *, dropna: bool = True, label_names: bool = False) -> dict[Any, int]:
        """How often each value comes, the most frequent first: ``ds.column("label").value_counts()``.

        With ``dropna=False``, nulls and NaN are counted under None. ``label_names=True`` gives classes by name.
        """
        known = self._scan.recipe.node.traits.label_names
        if label_names and (self.name not in known or self._scan.measured):
            raise StreamdsError(f"{self!r} has no label names. They are given to convert, as labels=.")
        names: dict[object, str] = dict(enumerate(known[self.name])) if label_names else {}
        counts: Counter[object] = Counter()
        for value, count in self._counts("value_counts").items():
            if value is not None or not dropna:
                counts[names.get(value, value)] += count
        return dict(counts.most_common())

    def unique(self) -> list[Any]:
        """The distinct values as they first come, with None for nulls and NaN: ``column.unique()``."""
        return list(self._counts("unique"))

    def to_arrow(self) -> pa.ChunkedArray:
        """All of the column, in memory: ``column.to_arrow()``."""
        return cells.one_type(list(self._scan.map(lambda part: part)), self._kind)

    def to_numpy(self) -> np.ndarray:
        """All of the column, in memory: ``column.lengths().to_numpy()``. Numbers with nulls become floats with NaN."""
        return cells.as_numpy(self.to_arrow())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_numpy(), dtype)

    def __array_function__(
        self, function: Callable[..., object], types: object, arguments: Sequence[object], keywords: dict[str, object]
    ) -> object:
        # Otherwise ``np.max(column)`` would call ``column.max`` with NumPy's own keywords.
        def plain(value: object) -> object:
            if isinstance(value, list | tuple):
                return type(value)(map(plain, value))
            return value.to_numpy() if isinstance(value, Column) else value

        return function(*map(plain, arguments), **{name: plain(value) for name, value in keywords.items()})

    def __iter__(self) -> Iterator[Any]:
        return self._scan.values()

    def __eq__(self, other: object) -> bool:
        """A column equals a list or a column of the same values."""
        return other is self or list(self) == list(other) if isinstance(other, list | Column) else NotImplemented

    __hash__ = object.__hash__

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> object:
            return missing_attribute(self, "Column", name)

    def __len__(self) -> int:
        return self._indexed().count

    def __bool__(self) -> bool:
        return self._source is None or self._source.count > 0

    def __getitem__(self, index: Any) -> Any:
        """A value for a number; a ``Column`` for a slice or a list of numbers."""
        if isinstance(index, str):
            raise StreamdsError(f"A Column takes row numbers. For a field, write ds[{f'{self.name}.{index}'!r}].")
        source = self._indexed()
        if isinstance(index, slice) or np.ndim(index):
            return Column(replace(self._scan, recipe=selected(self._scan.recipe, index)))
        return self._scan.at(positions([index], source.count, source.reader.url))

    def __repr__(self) -> str:
        facts = [f"lengths of {self.name!r}" if self._scan.measured else repr(self.name)]
        if not pa.types.is_null(self._kind):
            facts.append(type_name(self._kind))
        if self._source is not None:
            facts.append(f"{self._source.count:,} rows")
        return safe(f"Column({', '.join(facts)})")

    def _indexed(self) -> Source:
        if self._source is None:
            raise UnknownLength("A Stream's column has no length or index. Loop over it, or use to_numpy().")
        return self._source

    def _extreme(self, which: Literal["min", "max"]) -> object:
        if known := self._scan.statistics():
            return known[0].min if which == "min" else known[0].max
        best = min if which == "min" else max

        def of_part(part: pa.Array) -> Any:
            part = cells.nan_as_null(part).drop_null()
            if part.type == MSGPACK or pa.types.is_duration(part.type):  # Arrow cannot compare these.
                values = decode_values(part)
                if part.type == MSGPACK and not all(isinstance(value, int | float) for value in values):
                    raise cells.unfit(part.type, self.name, which)
                return best(values, default=None)
            try:
                return pc.min_max(part)[which].as_py()
            except pa.ArrowNotImplementedError:
                raise cells.unfit(part.type, self.name, which) from None

        try:
            return best((each for each in self._scan.map(of_part, ordered=False) if each is not None), default=None)
        except TypeError:
            raise cells.unfit(MSGPACK, self.name, which) from None

    def _total(self, user: str) -> tuple[Any, int]:
        if known := self._scan.statistics():
            return known[0].sum or 0, known[1]

        def of_part(part: pa.Array) -> tuple[Any, int]:
            numbers = cells.numbers(part, self.name, user)
            if pa.types.is_decimal(numbers.type):
                return sum(decode_values(numbers)), len(numbers)
            return measure(pa.chunked_array([numbers])).sum or 0, len(numbers)

        parts = list(self._scan.map(of_part, ordered=False))
        return sum(total for total, _ in parts), sum(count for _, count in parts)

    def _counts(self, user: str) -> dict[object, int]:
        def of_part(part: pa.Array) -> Iterable[tuple[object, int]]:
            try:
                if isinstance(part.type, pa.BaseExtensionType):
                    return Counter(decode_values(cells.nan_as_null(part))).items()
                values, counts = pc.value_counts(cells.nan_as_null(part)).flatten()
            except (pa.ArrowNotImplementedError, TypeError):
                raise cells.unfit(part.type, self.name, user) from None
            return zip(decode_values(values), decode_values(counts), strict=True)

        counts: dict[object, int] = {}
        for value, count in chain.from_iterable(self._scan.map(of_part)):
            counts[value] = counts.get(value, 0) + count  # Even within one part: Arrow tells 0.0 from -0.0.
        return counts
