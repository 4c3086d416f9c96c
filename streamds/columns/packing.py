"""Python values as msgpack, with extension codes for what msgpack lacks. Nothing is pickled."""

import datetime as dt
import enum
import uuid
import zoneinfo
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

import msgpack
import numpy as np


class _Absent(enum.Enum):
    ABSENT = enum.auto()

    def __repr__(self) -> str:
        return "ABSENT"


# Stands for a row that lacks a column altogether, which is not the same as holding None.
ABSENT = _Absent.ABSENT

_ABSENT, _INTEGER, _TUPLE, _ARRAY, _DECIMAL, _DATETIME, _DATE, _TIME, _TIMEDELTA, _UUID, _NANOSECONDS = range(11)
_ARRAY_KINDS = "biufcmMSU"
# Each level of extension inside extension is a fresh unpacker, with tens of kilobytes of C stack.
_MAX_EXTENSION_DEPTH = 16


def packer(depth: int = 0) -> Callable[[object], bytes]:
    """A function that packs one value, or raises TypeError or ValueError. Not thread-safe."""
    if depth > _MAX_EXTENSION_DEPTH:
        raise ValueError(f"tuples are nested more than {_MAX_EXTENSION_DEPTH} deep")
    return msgpack.Packer(default=partial(_extend, depth + 1), strict_types=True, buf_size=1024).pack


def unpack(data: bytes, depth: int = 0, **limits: int) -> Any:
    """The one value in ``data``, which may be damaged: any exception means that it is."""
    if depth > _MAX_EXTENSION_DEPTH:
        raise ValueError("extensions are nested too deep")
    if len(data) > 256:
        # Unpacking allocates each list at its declared length. Skipping allocates nothing, and finds false lengths.
        scanner = msgpack.Unpacker(max_buffer_size=len(data))
        scanner.feed(data)
        scanner.skip()
        del scanner
    return msgpack.unpackb(data, ext_hook=partial(_restore, depth + 1), strict_map_key=False, **limits)


def _extend(depth: int, value: object) -> object:
    def extension(code: int, *parts: object) -> msgpack.ExtType:
        return msgpack.ExtType(code, packer(depth)(list(parts)))

    if value is ABSENT:
        return msgpack.ExtType(_ABSENT, b"")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; store its data and its mask apart")
    if isinstance(value, np.ndarray | np.datetime64 | np.timedelta64 | np.complexfloating):
        if value.dtype.kind not in _ARRAY_KINDS:
            raise TypeError(f"a NumPy array of dtype {value.dtype} cannot be stored; use .tolist()")
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return extension(_ARRAY, value.dtype.str, shape, value.tobytes())
    if isinstance(value, np.generic) and not isinstance(value, np.longdouble | np.void):
        return value.item()
    if isinstance(value, int):
        number = int(value)
        if -(2**63) <= number < 2**64:
            return number
        return msgpack.ExtType(_INTEGER, number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True))
    if isinstance(value, tuple):
        return extension(_TUPLE, *value)
    if isinstance(value, Decimal):
        return extension(_DECIMAL, str(value))
    if isinstance(value, dt.datetime | dt.timedelta):
        # The subclasses in pandas, which Arrow gives for nanosecond columns, carry three more digits.
        nanoseconds = getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)
        if value != value:
            return None  # NaT, the null of pandas
        if isinstance(value, dt.timedelta):
            whole = extension(_TIMEDELTA, value.days, value.seconds, value.microseconds)
        else:
            whole = extension(_DATETIME, dt.datetime.isoformat(value), getattr(value.tzinfo, "key", None), value.fold)
        return extension(_NANOSECONDS, whole, nanoseconds) if nanoseconds else whole
    if isinstance(value, dt.date):
        return extension(_DATE, value.isoformat())
    if isinstance(value, dt.time):
        return extension(_TIME, value.isoformat(), getattr(value.tzinfo, "key", None), value.fold)
    if isinstance(value, uuid.UUID):
        return msgpack.ExtType(_UUID, value.bytes)
    if isinstance(value, str):
        return str.__str__(value)  # Not str(), which gives an enum's name.
    if isinstance(value, Mapping):
        return dict(value)
    for built_in in (list, float, bytes):
        if isinstance(value, built_in):
            return built_in(value)  # type: ignore[arg-type]
    hint = "call .numpy() on it" if hasattr(value, "numpy") else "turn it into bytes, text, numbers, lists or dicts"
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored; {hint}")


def _restore(depth: int, code: int, data: bytes) -> object:
    if code == _ABSENT:
        return ABSENT
    if code == _INTEGER:
        return int.from_bytes(data, "little", signed=True)
    if code == _UUID:
        return uuid.UUID(bytes=data)
    parts = unpack(data, depth)
    if code == _TUPLE:
        return tuple(parts)
    if code == _ARRAY:
        name, shape, raw = parts
        if name[0] not in "<>|" or name[1] not in _ARRAY_KINDS or "," in name:
            raise ValueError(f"unknown dtype {name!r}")
        array = np.frombuffer(raw, name)
        return array.reshape(())[()] if shape is None else array.reshape(shape).copy()
    if code == _DECIMAL:
        return Decimal(parts[0])
    if code in (_DATETIME, _TIME):
        text, zone, fold = parts
        moment = (dt.datetime if code == _DATETIME else dt.time).fromisoformat(text).replace(fold=fold)
        return moment if zone is None else moment.replace(tzinfo=zoneinfo.ZoneInfo(zone))
    if code == _DATE:
        return dt.date.fromisoformat(parts[0])
    if code == _TIMEDELTA:
        return dt.timedelta(*parts)
    if code == _NANOSECONDS:
        import pandas as pd  # Python's own types stop at microseconds.

        return parts[0] + pd.Timedelta(parts[1], "ns")
    raise ValueError(f"unknown extension code {code}")
