"""Indexes, block tables and ledgers are all documents: a msgpack map in one zstd frame."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgpack
import numpy as np
import zstandard
from numpy.typing import ArrayLike

from streamds.arguments import describe_size
from streamds.columns.packing import packer, unpack
from streamds.errors import StreamdsError
from streamds.storage import Damaged


class DocumentLimits(NamedTuple):
    """Uncompressed bytes. Outside binary values a byte can unpack to 70 bytes of objects, hence the second figure."""

    size: int
    structure: int


INDEX = DocumentLimits(128 << 20, 4 << 20)
TABLE = DocumentLimits(64 << 20, 1 << 20)
LEDGER = DocumentLimits(1 << 30, 1 << 30)  # Only someone who writes to a dataset unpacks its ledger.
_MAP_MARKS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_BINARY_MARKS = frozenset([0xC4, 0xC5, 0xC6])


class TooNew(StreamdsError):
    """A file uses something that a later release added to the format."""

    def __str__(self) -> str:
        return f"{self.args[0]}, which this release cannot read. Install a newer release of streamds."


@contextmanager
def untrusted(where: str) -> Iterator[None]:
    """Around code that interprets stored bytes, where any exception at all means that they are wrong."""
    try:
        yield
    except StreamdsError:
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise Damaged(
            f"{where} is damaged ({reason[:200]!r}). Restore it from a copy, or convert the source again; "
            "`streamds verify` checks a whole dataset."
        ) from error


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def seal(document: Mapping[str, object], limits: DocumentLimits, what: str) -> bytes:
    try:
        packed = packer()(document)
        require(len(packed) <= limits.size, f"it is larger than {describe_size(limits.size)}")
        _check_structure(packed, limits.structure)
    except (TypeError, ValueError) as error:
        raise StreamdsError(f"{what} cannot be stored: {error}.") from None
    return zstandard.compress(packed, 3)


def unseal(frame: bytes | memoryview, limits: DocumentLimits) -> dict[str, Any]:
    """The inverse of ``seal``, to be called under ``untrusted``."""
    size = zstandard.frame_content_size(frame)
    require(0 < size <= limits.size, f"its size is unstated or over the limit of {describe_size(limits.size)}")
    packed = zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    _check_structure(packed, limits.structure)
    document = unpack(packed)
    require(type(document) is dict, "it is not a map")
    return document


def _check_structure(packed: bytes, limit: int) -> None:
    """Weighs what would become Python objects, without making them. Binary values in the outer maps weigh nothing."""
    if len(packed) <= limit:
        return
    scanner = msgpack.Unpacker(max_buffer_size=len(packed))
    scanner.feed(packed)
    weight, waiting = 0, 1
    while waiting:
        start, waiting = scanner.tell(), waiting - 1
        if packed[start] in _MAP_MARKS:
            waiting += 2 * scanner.read_map_header()
        else:
            scanner.skip()
        weight += 8 if packed[start] in _BINARY_MARKS else max(scanner.tell() - start, 8)
        require(weight <= limit, f"it holds over {describe_size(limit)} of names, types and labels")


def pack_numbers(numbers: ArrayLike) -> bytes:
    return np.asarray(numbers, "<u8").tobytes()


def unpack_numbers(data: bytes, *shape: int, low: int = 0, high: int = 1 << 62) -> np.ndarray:
    """Read-only int64 of this shape, all from ``low`` to ``high``."""
    numbers = np.frombuffer(data, "<i8").reshape(shape)
    require(not numbers.size or (numbers.min() >= low and numbers.max() <= high), "a number is out of range")
    return numbers


def unpack_hashes(data: bytes, *shape: int) -> np.ndarray:
    return np.frombuffer(data, "<u8").reshape(shape)
