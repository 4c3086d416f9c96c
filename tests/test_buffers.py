import numpy as np
import pyarrow as pa
import pytest
import torch

from streamds.buffers import pooled

SIZE = 100_000


def address(array):
    return array.__array_interface__["data"][0]


def test_free_memory_is_used_again():
    first = address(pooled(SIZE, np.int64))
    assert address(pooled(2 * SIZE - 7, np.int32)) == first


@pytest.mark.parametrize(
    "keep",
    [
        lambda array: array[5:].reshape(5, -1)[1],
        lambda array: np.ndarray([4], array.dtype, array[1:], 8),
        lambda array: torch.from_numpy(array[:4])[1:],
        lambda array: pa.array(array[:4]).slice(1),
        lambda array: memoryview(array[:4]),
    ],
)
def test_memory_is_never_handed_out_while_anything_refers_to_it(keep):
    array = pooled(SIZE, np.int64)
    array.fill(7)
    kept = keep(array)
    del array
    for other in [pooled(SIZE, np.int64) for _ in range(10)]:
        other.fill(0)
    assert set(kept.tolist()) == {7}


@pytest.mark.parametrize("size", [0, 1, SIZE, 5_000_000])
def test_an_array_has_the_size_that_was_asked_for(size):
    array = pooled(size, np.int32)
    assert (array.shape, array.dtype, array.flags.writeable) == ((size,), np.int32, True)
