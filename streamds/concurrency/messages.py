"""Objects through a socket. Large arrays go as they lie in memory, and are used where they arrive."""

import pickle
import socket
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

_LARGE_BYTES = 64 << 10

Message = list[memoryview]  # A pickle, and the buffers that it leaves out.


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


def receive(channel: socket.socket) -> Message | None:
    """One message, or None if the other side is gone."""

    def exactly(size: int) -> memoryview:
        data = missing = memoryview(pa.allocate_buffer(size)).cast("B")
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
