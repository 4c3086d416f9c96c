"""Large arrays arrive in memory that is used again, but never while any part of it is held."""

import socket
import threading

import numpy as np

from streamds.concurrency.messages import ReusedMemory, decode, encode, receive, send


def sent(value, memory):
    near, far = socket.socketpair()
    with near, far:
        (sender := threading.Thread(target=send, args=(far, encode(value)))).start()
        message = receive(near, memory.allocate)
        sender.join()
    return decode(message)


def test_memory_is_used_again_only_after_its_last_view():
    memory, size = ReusedMemory(), 17 << 20
    view = sent(np.full(size, 1, np.uint8), memory)[:8].view(np.int8)
    address = view.ctypes.data
    second = sent(np.full(size, 2, np.uint8), memory)
    assert (view == 1).all() and second.ctypes.data != address
    del view
    third = sent(np.full(size + 1000, 3, np.uint8), memory)
    assert third.ctypes.data == address and third.flags.writeable
    assert len(third) == size + 1000 and (third == 3).all() and (second == 2).all()
