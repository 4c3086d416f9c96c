"""Memory for the large arrays of spans and batches, which is used again once nothing refers to it.

Allocators hand free memory back to the system within a second, and fresh pages cost more than the ids written to them.
"""

import weakref
from collections import deque

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

_SMALLEST = 1 << 17
# By size, a power of two up to 8 MiB. A deque needs no lock, which a finalizer could not take.
_idle = {_SMALLEST << doublings: deque[pa.Buffer](maxlen=6) for doublings in range(7)}


def pooled(size: int, dtype: DTypeLike) -> np.ndarray:
    """As ``np.empty``, for numbers. Every view and tensor of the array keeps it alive, and so keeps its memory."""
    room = 1 << (int(size) * np.dtype(dtype).itemsize - 1).bit_length()
    if room < _SMALLEST:
        return np.empty(size, dtype)
    idle = _idle.get(room, deque(maxlen=0))
    try:
        buffer = idle.pop()
    except IndexError:
        buffer = pa.allocate_buffer(room)
    array = np.frombuffer(memoryview(buffer), dtype, size)
    weakref.finalize(array, idle.append, buffer).atexit = False
    return array
