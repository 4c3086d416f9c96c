"""Batches that keep ``filler`` and ``rows`` when a framework builds them anew.

DDP on GPUs, FSDP and Lightning's precision plugins make ``type(batch)(...)`` of what ``batch.items()`` gave them, which
loses the attributes of a plain ``Batch``.
"""

from typing import Any, ClassVar

from streamds.stages.batch.batch import Batch


class LastingBatch(Batch):
    """A new one has the attributes of the one whose items were asked for last."""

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
