"""Which rows to take, and in what order, for ``sort`` and ``deduplicate``.

They hold no column in memory. Each row gets a record of a fixed size: a key, and then the row's number. Both
are big-endian, so sorting the records in place, as bytes, orders the rows by key and leaves equal keys in row order.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from streamds.arguments import column_names
from streamds.columns.arrays import is_number, is_text
from streamds.columns.packing import packer
from streamds.columns.values import MSGPACK, decode_values
from streamds.display import type_name
from streamds.errors import StreamdsError
from streamds.order.selection import chunks, row_number_type
from streamds.tables.quantiles import SIGN_BIT, rising_keys
from streamds.tables.scan import Scan

_KEY_BYTES = 8  # For each row of the dataset. Rows that are still tied share the room of those that are not.
_FEWEST_KEY_BYTES = 16 << 20
_WIDEST_KEY = 60_000  # A key's length must fit in its two bytes of ``tail``.
_HASH = np.dtype("V12")  # Among a billion rows, the chance that two different ones share it is below 1e-11.
_NUMBER, _TIME, _TEXT, _NULL = range(4)  # The kinds of value, in their order.
_NANOSECONDS = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def sort_keys(columns: object, reverse: object) -> list[tuple[str, bool]]:
    """Each column to sort by, and whether it falls. ``reverse`` is one flag for all, or a list of one for each."""
    names = column_names("sort", columns)
    flags = list(reverse) if isinstance(reverse, list | tuple) else [reverse] * len(names)
    if not names:
        raise StreamdsError('sort needs at least one column, as in sort("label").')
    if len(flags) != len(names):
        raise StreamdsError(f"reverse must be True, False, or a list with one of these for each of {list(names)}.")
    return list(zip(names, map(bool, flags), strict=True))


def sorted_rows(scan: Scan, count: int, reverse: bool) -> np.ndarray:
    """The positions of ``count`` rows in the order of a column. Equal values keep their order, and nulls come last.

    Text is ordered a few bytes at a time. Each round reads the column again, for the next bytes of the rows that are
    still tied. A tied row's rank is the place at which its group begins.
    """
    ranks, tied = np.zeros(count, row_number_type(count)), np.ones(count, bool)
    start, width = 0, _KEY_BYTES
    while tied.any():
        _rank(_keys(scan, ranks, tied, start, width, reverse), ranks, tied, reverse)
        room = max(_KEY_BYTES * count, _FEWEST_KEY_BYTES) // max(int(np.count_nonzero(tied)), 1)
        start, width = start + width, min(room, _WIDEST_KEY)
    order = np.empty_like(ranks)
    for rows in chunks(count):
        order[ranks[rows]] = rows
    return order


def _keys(scan: Scan, ranks: np.ndarray, tied: np.ndarray, start: int, width: int, reverse: bool) -> np.ndarray:
    """The sorted records of the tied rows, whose keys hold ``width`` bytes of each text from ``start`` on."""
    number = ranks.dtype.newbyteorder(">")
    fields = [("rank", number), ("kind", "u1"), ("key", "u1", width), ("tail", ">u2"), ("row", number)]
    records = np.zeros(np.count_nonzero(tied), np.dtype(fields))
    first = filled = 0
    for part in scan.map(lambda part: part):
        chosen = np.flatnonzero(tied[first : first + len(part)])
        made = records[filled : filled + len(chosen)]
        made["rank"], made["row"] = ranks[first + chosen], first + chosen
        made["kind"], made["key"], made["tail"] = _key_of(part.take(chosen), start, width, scan.path)
        if reverse:
            made["key"], made["tail"] = ~made["key"], ~made["tail"]
        first, filled = first + len(part), filled + len(chosen)
    if sum((records["kind"] == kind).any() for kind in (_NUMBER, _TIME, _TEXT)) > 1:
        raise _unordered(scan.path, MSGPACK)
    _as_bytes(records, records.itemsize).sort()
    return records


def _key_of(values: pa.Array, start: int, width: int, path: str) -> tuple[np.ndarray, np.ndarray | int, np.ndarray]:
    """Each value's kind, the bytes of its key, and a ``tail`` that settles the order of values with equal keys."""
    if values.type == MSGPACK:
        return _mixed_keys(decode_values(values), start, width, path)
    kind = values.type
    is_null = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if is_null.all():
        return np.full(len(values), _NULL), 0, np.zeros(len(values))
    if is_text(kind) or kind in (pa.binary(), pa.large_binary()):
        # One byte more than the key holds, so that the length tells whether the text goes on.
        pieces = pc.binary_slice(values.cast(pa.large_binary()), start, start + width + 1).fill_null(b"")
        keys = np.array(pieces.to_pylist(), f"S{width}").view(np.uint8).reshape(-1, width)
        return np.where(is_null, _NULL, _TEXT), keys, np.asarray(pc.binary_length(cast(pa.LargeBinaryArray, pieces)))
    if pa.types.is_temporal(kind):
        return np.where(is_null, _NULL, _TIME), *_time_keys(values)
    if not (is_number(kind) or pa.types.is_boolean(kind)):
        raise _unordered(path, kind)
    return np.where(is_null, _NULL, _NUMBER), *_number_keys(values, is_null)


def _mixed_keys(values: list[Any], start: int, width: int, path: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The keys of each Python type are made apart, since one Arrow type for all would round some of the values."""
    kinds, keys, tails = np.zeros(len(values)), np.zeros((len(values), width), np.uint8), np.zeros(len(values))
    for kind in set(map(type, values)):
        places = [place for place, value in enumerate(values) if type(value) is kind]
        arrow_type: Any = pa.timestamp("ns") if hasattr(kind, "nanosecond") else None  # Arrow would infer microseconds.
        try:
            alike = pa.array([values[place] for place in places], arrow_type)
        except (pa.ArrowException, OverflowError):
            raise _unordered(path, MSGPACK) from None
        kinds[places], keys[places], tails[places] = _key_of(alike, start, width, path)
    return kinds, keys, tails


def _number_keys(values: pa.Array, is_null: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keys of float64, so that whole numbers and floats compare. The bits that a float would lose are the tail."""
    numbers = np.zeros(len(values), values.type.to_pandas_dtype())
    numbers[~is_null] = values.filter(pa.array(~is_null)).to_numpy(zero_copy_only=False)
    tails = np.zeros(len(numbers), numbers.dtype)
    if numbers.dtype in (np.int64, np.uint64):
        tails = np.where(np.abs(numbers.astype(np.float64)) >= 2**53, numbers & 2047, tails)
        numbers = numbers - tails
    return rising_keys(numbers).astype(">u8").view(np.uint8).reshape(-1, 8), tails


def _time_keys(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Keys of microseconds, since joined datasets may count time in different units. The nanoseconds are the tail."""
    kind = values.type
    unit = _NANOSECONDS[getattr(kind, "unit", "day" if kind == pa.date32() else "ms")]  # A date has no ``unit``.
    ticks = np.asarray(values.view(pa.int64() if kind.bit_width == 64 else pa.int32()).fill_null(0), np.int64)
    ticks, tails = np.divmod(ticks, 1000 if unit == 1 else 1)
    scale = max(unit // 1000, 1)
    most = np.iinfo(np.int64).max // scale  # That is 292,000 years, beyond which times stand for "never".
    rising = (ticks.clip(-most, most) * scale).view(np.uint64) ^ SIGN_BIT
    return rising.astype(">u8").view(np.uint8).reshape(-1, 8), tails


def _unordered(path: str, kind: pa.DataType) -> StreamdsError:
    held = "values of several kinds" if kind == MSGPACK else type_name(kind)
    return StreamdsError(
        f"sort orders numbers, text or times, but {path!r} holds {held}. Make a column to sort by with map, such as "
        "each value's length."
    )


def _rank(records: np.ndarray, ranks: np.ndarray, tied: np.ndarray, reverse: bool) -> None:
    """Give the records' rows their new ranks, and mark those that later bytes must tell apart."""
    row_bytes, width = ranks.itemsize, records["key"].shape[1]
    keys = _as_bytes(records, records.itemsize - row_bytes)
    runs = zip(chunks(len(records)), _run_starts(records["rank"]), _run_starts(keys), strict=True)
    for places, group_starts, key_starts in runs:
        chunk = records[places]
        lengths = ~chunk["tail"] if reverse else chunk["tail"]
        has_next = places + 1 < len(records)
        has_twin = (key_starts < places) | (has_next & (keys[places] == keys[places + has_next]))
        still_tied = has_twin & (chunk["kind"] == _TEXT) & (lengths > width)
        ranks[chunk["row"]] = chunk["rank"] + np.where(still_tied, key_starts, places) - group_starts
        tied[chunk["row"]] = still_tied


def _run_starts(values: np.ndarray) -> Iterator[np.ndarray]:
    """For each of the sorted values, a chunk at a time, the place of the first that equals it."""
    latest = 0
    for places in chunks(len(values)):
        starts = np.maximum.accumulate(np.where(values[places] != values[places - 1], places, latest))
        latest = starts[-1]
        yield starts


def _as_bytes(records: np.ndarray, size: int) -> np.ndarray:
    """A view of each record's first bytes as one value."""
    return np.ndarray(len(records), f"S{size}", records, strides=records.strides)


def first_rows(scans: Sequence[Scan], count: int) -> np.ndarray:
    """The positions of the rows that differ from all earlier ones in these columns, as a hash tells."""
    number = row_number_type(count)
    records = np.zeros(count, [("hash", _HASH), ("row", number.newbyteorder(">"))])
    pack = packer()
    for scan in scans:
        first = 0
        for part in scan.map(lambda part: part):
            values = decode_values(part)
            if not (is_text(part.type) or pa.types.is_integer(part.type)):
                values = list(map(_comparable, values))
            made = records[first : first + len(part)]
            pairs = zip(made["hash"].tolist(), map(pack, values), strict=True)
            digests = [xxhash.xxh3_128_digest(old + new)[: _HASH.itemsize] for old, new in pairs]
            made["hash"] = np.frombuffer(b"".join(digests), _HASH)
            made["row"], first = np.arange(first, first + len(part)), first + len(part)
    _as_bytes(records, records.itemsize).sort()
    is_first = np.zeros(count, bool)
    for places, starts in zip(chunks(count), _run_starts(_as_bytes(records, _HASH.itemsize)), strict=True):
        is_first[records["row"][places]] = starts == places
    return np.arange(count, dtype=number)[is_first]


def _comparable(value: object) -> object:
    """A value that packs into the same bytes as those that equal it, whichever type its column was given."""
    if isinstance(value, dict):
        return {key: _comparable(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, np.ndarray | np.generic):
        return _comparable(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, float) and math.isnan(value):
        return math.nan  # NaNs differ in their bits, by how they were made.
    return int(value) if isinstance(value, float) and value.is_integer() else value
