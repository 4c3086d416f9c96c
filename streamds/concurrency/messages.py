"""Objects through a socket. Large arrays go as they lie in memory, and are used where they arrive."""

import pickle
import socket
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

_LARGE_BYTES = 64 << 10
_REUSED_BYTES = 16 << 20  # Arrow's allocator keeps smaller blocks by itself.
_SPARE_BLOCKS = 2  # Such as the pixels and the mask of one batch.

Message = list[memoryview]  # A pickle, and the buffers that it leaves out.


class ReusedMemory:
    """Memory for one thread at a time to receive into. The system takes ten times as long to give it as to fill it."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_SPARE_BLOCKS)

    def allocate(self, size: int) -> Any:
        """A buffer to take a ``memoryview`` of. It becomes spare once nothing refers to any part of that."""
        if size < _REUSED_BYTES:
            return pa.allocate_buffer(size)
        for _ in range(len(self._spare)):
            if size <= len(block := self._spare.popleft()) <= 1.5 * size:
                break
            self._spare.append(block)
        else:
            block = np.empty(size + size // 8, np.uint8)  # So that it fits a slightly larger array next time.
        weakref.finalize(lent := block[:size], self._spare.append, block)
        return lent


def encode(value: object) -> Message:
    buffers: Message = []

    def goes_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE_BYTES:
            buffers.append(buffer.raw())
        return not is_large

    return [memoryview(cloudpickle.dumps(value, 5, goes_inside)), *buffers]


def decode(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


def send(channel: socket.socket, message: Message) -> None:
    channel.sendall(np.array([len(message), *map(len, message)], np.int64).tobytes())
    for part in message:
        channel.sendall(part)


def receive(channel: socket.socket, allocate: Callable[[int], Any] = pa.allocate_buffer) -> Message | None:
    """One message, or None if the other side is gone."""

    def exactly(size: int) -> memoryview:
        data = missing = memoryview(allocate(size)).cast("B")
        while missing:
            if not (received := channel.recv_into(missing, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            missing = missing[received:]
        return data

    try:
        (count,) = exactly(8).cast("q")
        return [exactly(size) for size in exactly(8 * count).cast("q")]
    except ConnectionError:
        return None
