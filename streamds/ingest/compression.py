"""Compressed files, which are any number of streams end to end. Every byte of one must belong to a sound stream.

Python's own file classes take a damaged later stream for the end of the file, and pass over holes of zeros.
"""

import bz2
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ERRORS = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
TAR_BLOCK, TAR_RECORD = 512, 10240

_SKIPPABLE = rb"[\x50-\x5f]\x2a\x4d\x18"  # A frame of other data, which zstd and LZ4 both allow.
_CODECS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08": partial(zlib.decompressobj, wbits=31),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": partial(lzma.LZMADecompressor, lzma.FORMAT_XZ),
    # The larger window is that of zstd --long=31.
    rb"\x28\xb5\x2f\xfd|" + _SKIPPABLE: partial(
        zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}


def decompressing(stored: Any, name: str) -> Any:
    """A raw stream of the contents, by the first bytes of a buffered one. None if these are of no known codec."""
    magic = stored.peek(16)
    if re.match(rb"\x04\x22\x4d\x18", magic) or (re.match(_SKIPPABLE, magic) and name.lower().endswith(".lz4")):
        return pa.CompressedInputStream(stored, "lz4")  # Arrow offers no less than the whole loop, and is as strict.
    return next((_Streams(stored, codec) for pattern, codec in _CODECS.items() if re.match(pattern, magic)), None)


class _Streams(io.RawIOBase):
    def __init__(self, stored: io.BufferedReader, codec: Callable[[], Any]) -> None:
        self._stored, self._codec, self._stream, self._offset = stored, codec, codec(), 0

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._stream.eof:
                if not (data := self._after_padding(self._stream.unused_data)):
                    return 0
                self._stream = self._codec()
            else:
                # zlib hands back the input that it had no room for. The others keep it.
                data = getattr(self._stream, "unconsumed_tail", b"")
                if not data and getattr(self._stream, "needs_input", True) and not (data := self._more()):
                    raise EOFError("it is cut short, in the middle of a compressed stream")
            if contents := self._stream.decompress(data, len(buffer)):
                buffer[: len(contents)] = contents
                return len(contents)

    def _more(self) -> bytes:
        data = self._stored.read(32 << 10)
        self._offset += len(data)
        return data

    def _after_padding(self, data: bytes) -> bytes:
        """The start of the next stream, if any. xz may pad each stream with zeros, and tar pads the last one."""
        start = self._offset - len(data)
        while not (rest := data.lstrip(b"\0")) and (data := self._more()):
            pass
        zeros = self._offset - len(rest) - start
        is_xz = isinstance(self._stream, lzma.LZMADecompressor) and zeros % 4 == 0
        if zeros and not (is_xz if rest else zeros < TAR_RECORD and (is_xz or self._offset % TAR_BLOCK == 0)):
            raise EOFError(zeros_at(start, zeros))
        return rest


def zeros_at(offset: int, count: int) -> str:
    return f"it is damaged or not fully downloaded, with {count:,} zeros at byte {offset:,}. Copy it again."
