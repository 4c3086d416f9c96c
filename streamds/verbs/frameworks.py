"""The verb that hands a stream to torch's own loaders."""

from typing import TYPE_CHECKING, Any

from streamds.verbs.base import Verbs

if TYPE_CHECKING:
    from streamds.adapters.torch import TorchStream


class FrameworkVerbs(Verbs):
    def to_torch(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        uneven: str | None = None,
        format: str = "torch",
    ) -> "TorchStream":
        """An ``IterableDataset`` that splits the stream among ranks, then among a ``DataLoader``'s workers.

        Call its ``set_epoch`` before each epoch. It resumes exactly under torchdata's ``StatefulDataLoader``, on the
        same numbers of ranks and workers, on which its order also depends. ``Loader`` has neither limit.

        >>> import streamds as sds
        >>> from torch.utils.data import DataLoader
        >>> stream = sds.from_rows([{"id": n} for n in range(5)]).batch(2)
        >>> [batch["id"].tolist() for batch in DataLoader(stream.to_torch(), batch_size=None)]
        [[0, 1], [2, 3], [4]]

        Args:
            rank, world_size: By default those of ``group``, of torch.distributed, or of torchrun's variables. Where
                Accelerate splits the dataset, leave them out.
            uneven: ``"pad"``, ``"drop"`` or ``"keep"``, as for ``Loader``. The first is the default, and the first
                two need a stream whose length is known.
            format: ``"torch"`` or ``"numpy"``, for the arrays of batches.
        """
        from streamds.adapters.torch import TorchStream

        return TorchStream(self, rank, world_size, group, uneven, format)  # type: ignore[arg-type]
