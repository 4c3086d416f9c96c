"""How a batch crosses from a ``DataLoader``'s worker to the training process."""

from typing import SupportsIndex

import numpy as np
import torch

from streamds.stages.batch.batch import Batch, as_torch

_MOST_BYTES_BY_PIPE = 256 << 10


class PipedBatch(Batch):
    """A batch that leaves its worker as NumPy arrays: for small ones, shared memory costs five times as much."""

    @classmethod
    def of(cls, batch: Batch) -> "PipedBatch":
        piped = cls(batch)
        vars(piped).update(vars(batch))
        return piped

    def __copy__(self) -> "PipedBatch":
        return self.of(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        batch = self.copy()
        if any(type(value) is np.ndarray for value in batch.values()):
            return Batch.copy, (batch,)  # A ``collate_fn`` made that array, and it must not become a tensor.
        batch.update({name: value.numpy() for name, value in batch.items() if _is_small(value)})
        return as_torch, (batch,)


_NUMPY_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.float32)


def _is_small(value: torch.Tensor) -> bool:
    is_plain = type(value) is torch.Tensor and value.dtype in _NUMPY_TYPES and value.is_cpu and not value.requires_grad
    return is_plain and value.layout == torch.strided and value.nbytes <= _MOST_BYTES_BY_PIPE
