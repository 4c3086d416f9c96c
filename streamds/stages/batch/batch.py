"""``Batch``: what a training loop receives."""

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from streamds.stages.provenance import Origin, Origins, Piece

if TYPE_CHECKING:
    import torch

_Batch = TypeVar("_Batch")
_Columns = TypeVar("_Columns", bound=dict[str, Any])


class Batch(dict[str, Any]):
    """A dict of tensors (or NumPy arrays) and lists that knows where its rows came from.

    ``filler`` is true for a batch that a ``Loader`` repeats so that all ranks take the same number of steps.

    Example::

        for batch in loader:
            loss = model(**batch.to("cuda")).loss
            if loss.isnan():
                print(batch.rows)  # [Origin(task='sentiment', row=4012), ...]
    """

    filler = False
    _origins: tuple[Origins, int, int] | None = None  # Those of a whole span, and this batch's range in it.
    _lines: tuple[Origins, int, int] | None = None  # Likewise for its lines, where a row takes several.

    @property
    def rows(self) -> list[Origin] | list[list[Origin]]:
        """Each row's ``(task, row)``: its source's name in a mixture (else ``""``) and its number in that split.

        A packed row has a list of them, one for each document or example in it.
        """
        if self._origins is None:
            return []
        origins, start, stop = self._origins
        return origins.slice(start, stop).listed()

    def origins(self) -> list[list[Piece]]:
        """For each line of the batch, its pieces: one for each document or example in it.

        A piece has its ``task``, its ``file``, its ``row`` in that file from 0, and the ``start`` and ``stop`` of its
        tokens in the line's ``input_ids``. Finding the row may read from the source, so this is not for every step.

        >>> import streamds as sds
        >>> packs = sds.from_rows([{"input_ids": [5, 6]}, {"input_ids": [7]}]).pack(5, end_id=0).batch(1)
        >>> next(iter(sds.Loader(packs, format="numpy"))).origins()[0][1]
        Piece(task='', file='memory', row=1, start=3, stop=5)
        """
        if (found := self._lines or self._origins) is None:
            return []
        origins, start, stop = found
        return origins.slice(start, stop).in_files()

    def to(self, device: "torch.device | str | int", non_blocking: bool = False) -> "Batch":
        """A batch with every array as a tensor on ``device``. Lists stay as they are."""
        return self._with_tensors(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """A batch with every array as a tensor in page-locked memory, from which ``to`` need not block."""
        return self._with_tensors(lambda tensor: tensor.pin_memory())

    def copy(self) -> "Batch":
        """A shallow copy that keeps ``rows`` and ``filler``."""
        copied = Batch(self)
        vars(copied).update(vars(self))
        return copied

    __copy__ = copy

    def __getstate__(self) -> dict[str, object]:
        state = dict(vars(self))
        for name in state.keys() & {"_origins", "_lines"}:
            origins, start, stop = state[name]
            state[name] = origins.slice(start, stop), 0, stop - start
        return state

    def _with_tensors(self, change: "Callable[[torch.Tensor], torch.Tensor]") -> "Batch":
        import torch

        return _convert(self.copy(), (np.ndarray, torch.Tensor), lambda array: change(torch.as_tensor(array)))


class LastingBatch(Batch):
    """A batch that keeps ``filler`` and ``rows`` when a framework builds it anew.

    DDP on GPUs, FSDP and Lightning's precision plugins make ``type(batch)(...)`` of what ``batch.items()`` gave them.
    So a new one has the attributes of the one whose items were asked for last.
    """

    _latest: ClassVar[dict[str, Any]] = {}

    def __init__(self, *arguments: Any, **columns: object) -> None:
        super().__init__(*arguments, **columns)
        vars(self).update(LastingBatch._latest)

    @classmethod
    def of(cls, batch: dict[str, Any]) -> "LastingBatch":
        made = cls(batch)
        made.__dict__ = dict(getattr(batch, "__dict__", {}))
        return made

    def items(self) -> Any:
        LastingBatch._latest = vars(self)
        return super().items()

    def copy(self) -> Batch:
        return self.of(self)

    __copy__ = copy


class FillerBatch(LastingBatch):
    """Its flag is its type's, and so survives any copy."""

    filler = True


def set_origins(batches: list[Batch], origins: Origins, bounds: np.ndarray, name: str = "_origins") -> None:
    """Let batch ``i`` know that it holds the rows ``bounds[i]:bounds[i + 1]`` of ``origins``."""
    for batch, (start, stop) in zip(batches, pairwise(bounds.tolist()), strict=True):
        setattr(batch, name, (origins, start, stop))


def as_torch(batch: _Batch) -> _Batch:
    """Turn a ``Batch``'s arrays into tensors that share their memory, in place. A user's collated result is left."""
    if isinstance(batch, Batch):
        import torch

        _convert(batch, np.ndarray, torch.from_numpy)
    return batch


def _convert(columns: _Columns, kinds: type | tuple[type, ...], change: Callable[[Any], object]) -> _Columns:
    for name, value in columns.items():
        if isinstance(value, kinds):
            columns[name] = change(value)
        elif isinstance(value, dict):
            columns[name] = _convert(dict(value), kinds, change)  # Copies of a batch share their records.
    return columns
