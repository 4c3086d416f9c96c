"""Memory for the large arrays of spans and batches."""

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike


def pooled(size: int, dtype: DTypeLike) -> np.ndarray:
    """An empty array of numbers in Arrow's memory, which is reused. NumPy's would cost a page fault for each page."""
    return np.frombuffer(memoryview(pa.allocate_buffer(int(size) * np.dtype(dtype).itemsize)), dtype)
