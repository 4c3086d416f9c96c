"""Mosaic Streaming's MDS shards.

A shard is a count of samples, their offsets, JSON that describes the columns, then the samples. A sample is the sizes
of its columns of varying size, then each column's bytes. Counts, offsets and sizes are little-endian uint32.
"""

import json
import struct
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from itertools import pairwise
from typing import IO

import numpy as np

from streamds.errors import StreamdsError
from streamds.ingest.files import suffix_of, too_large
from streamds.ingest.readers.base import MIB, Report, RowByRow

_MAX_SAMPLES = 1 << 25
# An array states its dtype as its width in bits plus 0 if unsigned, 1 if signed and 2 if floating.
_DTYPES = {
    bits + code: f"{kind}{bits}"
    for code, kind in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_NUMBERS = dict(zip(_DTYPES.values(), "BHIQbhiqefd", strict=True)) | {"int": "q"}


class MdsSamples(RowByRow):
    place_name = "sample"

    def inspect(self) -> None:
        with self.file.open() as stream:
            _, columns = self._header(stream)
        for name, encoding, _ in columns:
            if _decoder(encoding) is bytes and encoding not in ("bytes", "jpeg", "png"):
                self.note(f"column {name!r} was kept as bytes in the encoding {encoding!r}, which is never loaded")

    def _header(self, stream: IO[bytes]) -> tuple[np.ndarray, list[tuple[str, str, int | None]]]:
        """The samples' offsets, and each column's name, encoding and fixed size."""
        try:
            (count,) = struct.unpack("<I", stream.read(4))
            if count > _MAX_SAMPLES or count != self.unit.details.get("samples", count):
                raise ValueError(f"it claims {count:,} samples")
            offsets = np.frombuffer(stream.read(4 * count + 4), "<u4", count + 1).astype(np.int64)
            length = int(offsets[0]) - 4 * count - 8
            if not 0 < length < 16 * MIB or (np.diff(offsets) < 0).any():
                raise ValueError("its offsets are out of order")
            config = json.loads(stream.read(length))
            names, encodings, sizes = config["column_names"], config["column_encodings"], config["column_sizes"]
            return offsets, list(zip(names, map(str, encodings), sizes, strict=True))
        except (ValueError, KeyError, TypeError, RecursionError, struct.error) as error:
            advice = "Copy it again." if suffix_of(self.file.name) == ".mds" else "If it is compressed, decompress it."
            raise StreamdsError(f"{self.file.url} is not a whole MDS shard: {error}. {advice}") from None

    def rows(self, report: Report) -> Iterator[tuple[int, dict[str, object], int]]:
        with self.file.open() as stream:
            offsets, columns = self._header(stream)
            decoders = [(name, _decoder(encoding), size) for name, encoding, size in columns]
            varying = struct.Struct(f"<{sum(not size for _, _, size in columns)}I")
            for place, (start, stop) in zip(report.advance(len(offsets) - 1), pairwise(offsets), strict=True):
                if stop - start > self.options.row_limit:
                    raise StreamdsError(f"{self.locate(place)} {too_large(self.options.row_limit)}")
                if len(data := stream.read(stop - start)) < stop - start:
                    raise StreamdsError(f"{self.locate(place)}: the file is cut short. Copy it again.")
                try:
                    row, sizes, offset = {}, iter(varying.unpack_from(data)), varying.size
                    for name, decode, fixed in decoders:
                        size = fixed or next(sizes)
                        row[name] = decode(data[offset : offset + size])
                        offset += size
                    if offset != len(data):
                        raise ValueError("its sizes do not add up")
                except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError, struct.error) as error:
                    report.reject(place, f"it is damaged: {error}.")
                else:
                    yield place, row, len(data)
            stream.read(1)  # A compressed stream's checksum comes last.


def _decoder(encoding: str) -> Callable[[bytes], object]:
    kind, *details = encoding.split(":")
    if kind in _NUMBERS:
        unpack = struct.Struct("<" + _NUMBERS[kind]).unpack
        return lambda data: unpack(data)[0]
    if kind == "ndarray":
        dtype, shape, *_ = *details, "", ""
        return partial(_array, dtype, shape)
    known: dict[str, Callable[[bytes], object]] = {
        "str": bytes.decode,
        "json": json.loads,
        "str_int": int,
        "str_float": float,
        "str_decimal": lambda data: Decimal(data.decode()),
        "pil": _pixels,
    }
    return known.get(kind, bytes)


def _array(dtype: str, fixed_shape: str, data: bytes) -> np.ndarray:
    """Whatever the encoding's name leaves open, dtype or shape, comes before the values."""
    if not dtype:
        dtype, data = _DTYPES[data[0]], data[1:]
    if fixed_shape:
        shape = np.array(list(map(int, fixed_shape.split(","))))
    else:
        dimensions, width = divmod(data[0], 4)
        shape = np.frombuffer(data, f"<u{1 << width}", dimensions, 1)
        data = data[1 + shape.nbytes :]
    return np.frombuffer(data, "<" + _NUMBERS[dtype]).reshape(shape.tolist())


def _pixels(data: bytes) -> dict[str, object]:
    """The arguments of ``PIL.Image.frombytes``."""
    width, height, length = struct.unpack_from("<3I", data)
    return {"mode": data[12 : 12 + length].decode(), "size": [width, height], "data": data[12 + length :]}
