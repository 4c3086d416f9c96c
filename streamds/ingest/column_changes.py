"""What the user asked of the columns: which to keep, their names, their types and their class labels."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.arguments import distinct_names, is_name
from streamds.columns.extensions import ObjectType
from streamds.columns.ragged import offsets_of
from streamds.columns.values import ABSENT, decode_values, native_array
from streamds.errors import StreamdsError, suggest
from streamds.format.schema import plain_array
from streamds.ingest.readers.base import Report, Rows

MAX_LABELS = 100_000
UNLABELLED = -1  # As in many published test sets.

Labels = Mapping[str, Sequence[str]]  # The class names of each column.
T = TypeVar("T")

_ALIASES = {"int": "int64", "integer": "int64", "float": "float64", "text": "string", "bytes": "binary"}
_ALIASES |= {"date": "date32", "timestamp": "timestamp[us]", "datetime": "timestamp[us]"}


class _Unfit(Exception):
    """Some value does not suit its column."""


@dataclass(frozen=True)
class ColumnChanges:
    """Selects, renames, casts and labels columns.

    ``columns`` goes by the source's names, and ``types`` and ``labels`` by the new ones.
    """

    columns: tuple[str, ...] | None = None
    rename: dict[str, str] = field(default_factory=dict)
    types: dict[str, pa.DataType] = field(default_factory=dict)
    labels: dict[str, list[str] | None] = field(default_factory=dict)  # None: the names are found in the data.

    @classmethod
    def of(cls, columns: object, rename: object, types: object, labels: object) -> "ColumnChanges":
        """From a user's arguments, in which a renamed column may go by either name."""
        given = _mapping("rename", rename, '{"sentence": "text"}')
        renames = dict(zip(given, distinct_names("rename", list(given.values())), strict=True))
        if labels is not None and not isinstance(labels, Mapping):
            labels = dict.fromkeys(distinct_names("labels", labels))
        classes = _mapping("labels", labels, '{"label": ["no", "yes"]}')
        kinds = _mapping("types", types, '{"id": "string"}')
        old = {new: name for name, new in renames.items() if new not in renames}
        new = {name: to for name, to in renames.items() if name not in renames.values()}
        kept = None if columns is None else tuple(old.get(name, name) for name in distinct_names("columns", columns))
        if kept == ():
            raise StreamdsError("columns is empty. Name at least one, or leave it out to keep all.")
        casts = {new.get(name, name): parse_type(kind) for name, kind in kinds.items()}
        label_names = {
            new.get(name, name): None if names is None else distinct_names(f"labels[{name!r}]", names)
            for name, names in classes.items()
        }
        return cls(kept, renames, casts, label_names)

    def source_name(self, name: str) -> str:
        return next((old for old, new in self.rename.items() if new == name), name)

    def renamed(self, by_column: Mapping[str, T]) -> dict[str, T]:
        """The entries of the columns that are kept, under their new names."""
        kept = by_column if self.columns is None else [name for name in self.columns if name in by_column]
        renamed = {self.rename.get(name, name): by_column[name] for name in kept}
        if len(renamed) < len(kept):
            clash = next(new for new in self.rename.values() if new in kept and new not in self.rename)
            raise StreamdsError(
                f"There is a column {clash!r} already. Rename that too, or leave it out of the columns."
            )
        return renamed

    def check_found(self, seen: Sequence[str]) -> None:
        """Whether every column that the user named is among those of the source."""
        for name in [*(self.columns or ()), *self.rename, *map(self.source_name, [*self.types, *self.labels])]:
            if name not in seen:
                raise StreamdsError(f"The source has no column {name!r}. {suggest(name, seen)}")

    def apply(self, rows: Rows, own: Labels, names: Labels, report: Report) -> Iterator[Rows]:
        """``own`` names the codes in the source's columns, ``names`` those in the result's."""
        columns, own = self.renamed(rows.columns), self.renamed(own)
        try:
            for name, column in columns.items():
                if name in self.types:
                    column = _cast(column, self.types[name])
                if name in names:
                    by_name = name in self.labels and not self.labels[name]
                    column = _encode(column, own.get(name), names[name], by_name)
                columns[name] = column
        except _Unfit as error:
            yield from self._reject_unfit(rows, f"in column {name!r}, {error}", own, names, report)
        else:
            yield Rows(columns, rows.size, rows.place)

    def _reject_unfit(self, rows: Rows, reason: str, own: Labels, names: Labels, report: Report) -> Iterator[Rows]:
        """Finds the unfit rows by halving, so that the usual case needs no look at single values."""
        if rows.size == 1:
            row = {name: decode_values(column)[0] for name, column in rows.columns.items()}
            report.reject(rows.place(0), reason, json.dumps(row, ensure_ascii=False, default=repr))
            return
        own = {self.source_name(name): labels for name, labels in own.items()}
        for start, stop in ((0, rows.size // 2), (rows.size // 2, rows.size)):
            half = {name: column[start:stop] for name, column in rows.columns.items()}
            places = [rows.place(index) for index in range(start, stop)]
            yield from self.apply(Rows(half, stop - start, places.__getitem__), own, names, report)

    def classes_in(self, rows: Rows, own: Labels) -> dict[str, set[str]]:
        """The values of each label column whose names are to be found."""
        columns, found = self.renamed(rows.columns), {}
        for name in self.labels.keys() & (columns.keys() - self.renamed(own).keys()):
            if not self.labels[name]:
                column = _label_column(columns[name])
                while type(column) is pa.ListArray:
                    column = column.flatten()
                found[name] = set(filter(None, _as_text(column).unique().to_pylist()))
        return found


def extend_labels(names: dict[str, list[str]], column: str, more: Sequence[str]) -> None:
    """Known classes keep their numbers."""
    names[column] = list(dict.fromkeys([*names.get(column, ()), *more]))
    if len(names[column]) > MAX_LABELS:
        raise StreamdsError(f"{column!r} has over {MAX_LABELS:,} different values, so it is no class label.")


def parse_type(kind: object) -> pa.DataType:
    """From an Arrow type, a Python type, or a name such as "int32" or "list<string>"."""
    if isinstance(kind, pa.DataType):
        return kind
    name = str(getattr(kind, "__name__", kind)).strip().lower()
    if match := re.fullmatch(r"list[<\[](.+)[>\]]", name):
        return pa.list_(parse_type(match[1]))
    try:
        return pa.type_for_alias(_ALIASES.get(name, name))  # type: ignore[call-overload]
    except ValueError:
        usual = "string bool int8 int16 int32 int64 uint64 float32 float64 binary date timestamp list<int32>"
        raise StreamdsError(f"There is no type {name!r}. {suggest(name, usual.split())}") from None


def _cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type == kind:
        return column
    if pa.types.is_string(kind):
        return _as_text(column)
    try:
        if isinstance(column.type, ObjectType):
            return _cast_mixed(decode_values(column), kind)
        source = column
        if pa.types.is_string(column.type) and not pa.types.is_binary(kind):  # An empty cell is no number.
            source = pc.utf8_trim_whitespace(column)
            source = pc.if_else(pc.equal(source, pa.scalar("")), pa.scalar(None, pa.string()), source)
            if pa.types.is_nested(kind):
                return _cast_mixed([text and json.loads(text) for text in source.to_pylist()], kind)
        if source.null_count == len(source):
            return pa.nulls(len(column), kind)  # type: ignore[call-overload]
        result = source.cast(kind)
        if pa.types.is_floating(kind) and kind.bit_width < 64:
            wide, narrow = (pc.is_inf(array.cast(pa.float64())).true_count for array in (source, result))
            if wide != narrow:
                raise ValueError
        numbers = pa.types.is_integer(source.type) or pa.types.is_floating(source.type)
        drops_time = pa.types.is_timestamp(source.type) and pa.types.is_date(kind)
        if drops_time and pc.not_equal(pc.floor_temporal(source, unit="day"), source).true_count:
            raise ValueError
        if numbers and pa.types.is_boolean(kind) and not result.cast(source.type).equals(source):
            raise ValueError  # Arrow would take 2 for true.
        return result
    except (pa.ArrowException, ValueError):
        raise _Unfit(f"{_first(column)} cannot be made {kind}.") from None


def _cast_mixed(values: list[object], kind: pa.DataType) -> pa.Array:
    groups = defaultdict(list)
    for index, value in enumerate(values):
        groups[type(value)].append(index)
    parts = []
    for indices in groups.values():
        group = [None if values[index] is ABSENT else values[index] for index in indices]
        array = native_array([value.tolist() if isinstance(value, np.ndarray) else value for value in group])
        parts.append(pa.array(group, kind) if array is None else _cast(array, kind))
    return pa.concat_arrays(parts).take(np.argsort(np.concatenate(list(groups.values()))))


def _as_text(column: pa.Array) -> pa.Array:
    """Text as it is, and other values as JSON has them."""
    kind = column.type
    try:
        if isinstance(kind, ObjectType) or pa.types.is_nested(kind) or pa.types.is_floating(kind):
            return pa.array(list(map(_text, decode_values(column))), pa.string())
        return column.cast(pa.string())
    except (pa.ArrowException, ValueError, TypeError):
        raise _Unfit(f"{_first(column)} cannot be made text.") from None


def _text(value: object) -> str | None:
    if value is None or value is ABSENT:
        return None
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, int | float | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=_text)
    return value.decode() if isinstance(value, bytes) else str(value)


def _encode(column: pa.Array, own: Sequence[str] | None, names: Sequence[str], by_name: bool) -> pa.Array:
    """Each value's number among ``names``. Integers are such numbers already, unless ``own`` or ``by_name`` says."""
    # A card can name the classes of a text file, whose cells then hold names as often as numbers.
    if own is not None and list(own) == list(names[: len(own)]) and not re.search("string|msgpack", str(column.type)):
        return column
    column = _label_column(column)
    if type(column) is pa.ListArray:
        offsets = pa.array(offsets_of(column.value_lengths().fill_null(0).to_numpy()), pa.int32())
        return pa.ListArray.from_arrays(offsets, _encode(column.flatten(), own, names, by_name), mask=column.is_null())
    numbers = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type) or pa.types.is_floating(column.type)
    if numbers and (own is not None or not by_name):
        codes, known = _cast(column, pa.int64()), names if own is None else own
        low, high = pc.min(codes).as_py(), pc.max(codes).as_py()
        if low is not None and (low < UNLABELLED or high >= len(known)):
            raise _Unfit(f"{_first(column)} is no class: the {len(known)} names number them 0 to {len(known) - 1}.")
        if own is None:
            return codes
        unlabelled = pc.equal(codes, pa.scalar(UNLABELLED))
        own_names = pa.array(own, pa.string()).take(pc.if_else(unlabelled, None, codes))
        return pc.if_else(unlabelled, codes, _encode(own_names, None, names, True))
    texts = _as_text(column)
    codes = pc.index_in(texts, pa.array(names, pa.string())).cast(pa.int64())
    if pc.and_(codes.is_null(), pc.not_equal(texts, pa.scalar(""))).true_count:
        raise _Unfit(f"{_first(column)} is none of the label's names. {suggest(str(texts[0]), names)}")
    return codes


def _label_column(column: pa.Array) -> pa.Array:
    """In one type. A row without the key has no label."""
    column = plain_array(column)
    if not isinstance(column.type, ObjectType):
        return column
    native = native_array([None if value is ABSENT else value for value in decode_values(column)])
    return _as_text(column) if native is None else native


def _first(column: pa.Array) -> str:
    """Only the message about a single row is ever shown."""
    return repr(decode_values(column[:1])[0])[:60]


def _mapping(argument: str, value: object, example: str) -> dict[str, object]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(map(is_name, value)):
        raise StreamdsError(f"{argument} must be a dict such as {example}, not {value!r}.")
    return dict(value)
