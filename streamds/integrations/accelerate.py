"""A ``Loader`` under Accelerate, which must not split it among ranks a second time."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from streamds.errors import StreamdsError, needs_extra
from streamds.loader import Loader, progress_of
from streamds.loading.changes import Changes

try:
    from accelerate import Accelerator
    from accelerate.utils import gather, gather_object, recursively_apply, send_to_device
except ImportError as error:
    raise StreamdsError(needs_extra("This integration", "accelerate")) from error

__all__ = ["prepare"]

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def prepare(accelerator: Accelerator, loader: Loader) -> "PreparedLoader":
    """What ``accelerator.prepare`` does for a ``DataLoader``, and the loader's state in ``save_state`` too.

    Batches arrive on the device, ``accumulate`` steps at the end of an epoch, and inside the loop
    ``gather_for_metrics`` leaves out filler and takes batches of unequal sizes.

    Example::

        loader = prepare(accelerator, sds.Loader(stream, num_workers=4))
        for batch in loader:
            with accelerator.accumulate(model):
                ...
    """
    prepared = PreparedLoader(accelerator, loader)
    plugin, batching = accelerator.deepspeed_plugin, progress_of(loader).plan.batching
    if plugin and plugin.is_auto(_MICRO_BATCH):  # Accelerate would ask a DataLoader for it.
        plugin.deepspeed_config[_MICRO_BATCH] = (batching and batching.size) or 1
    accelerator.register_for_checkpointing(prepared)
    accelerator.gather_for_metrics = partial(gather_for_metrics, accelerator)
    return prepared


class PreparedLoader:
    """A loader that Accelerate knows of. It reads no batch ahead, and has all of ``Loader``'s methods."""

    remainder = -1  # Read by Accelerate, like ``end_of_dataloader``.

    def __init__(self, accelerator: Accelerator, loader: Loader) -> None:
        if not isinstance(loader, Loader):
            raise StreamdsError(f"prepare takes a loader, such as sds.Loader(stream), not {type(loader).__name__}.")
        require_own_share(accelerator, loader)
        self._accelerator, self.loader = accelerator, loader
        self.end_of_dataloader = False
        self.latest: object = None

    def state_dict(self, gather: bool = True) -> dict[str, Any]:
        """For all ranks by default, since only one of them writes the checkpoint."""
        return self.loader.state_dict(gather)

    def load_state_dict(self, state: Mapping[str, object], allow_changes: bool = False) -> Changes | None:
        """From Python 3.12, ``torch.distributed.checkpoint`` would overlook a method that ``__getattr__`` gives."""
        return self.loader.load_state_dict(state, allow_changes)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        accelerator, epoch = self._accelerator, self.loader.epoch
        self.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in self.loader:
                self.end_of_dataloader = self.loader.epoch != epoch
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
                self.latest = batch
                yield batch
        finally:
            self.latest = None
            accelerator.gradient_state._remove_dataloader(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)


def require_own_share(accelerator: Accelerator, loader: Loader) -> None:
    """Refuse a loader that is split in another way than the job is."""
    layout, plugin = getattr(accelerator, "parallelism_config", None), accelerator.deepspeed_plugin
    # These ranks need the same batches. Those of sequence parallelism each read their own, and exchange them.
    sharing = layout.tp_size * layout.cp_size if layout else 1
    if plugin:
        sharing = plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size") or sharing
    replicas, ranks = accelerator.num_processes // sharing, progress_of(loader).find_rank().world_size
    if ranks != replicas:
        mesh = f'init_device_mesh("{accelerator.device.type}", ({replicas}, {sharing})).get_group(0)'
        raise StreamdsError(
            f"The job has {replicas} data-parallel ranks, but the loader is split among {ranks}. "
            + (f"Use sds.Loader(batches, group={mesh})." if sharing > 1 else "Leave out rank=, world_size= and group=.")
        )


def gather_for_metrics(accelerator: Accelerator, input_data: object, use_gather_object: bool = False) -> object:
    """All ranks' rows of this step, without filler. Outside a loop over one of our loaders it is Accelerate's own."""
    active = accelerator.gradient_state.active_dataloader
    if not isinstance(active, PreparedLoader):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    if accelerator.num_processes == 1:
        return input_data
    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        return gather_object([] if active.filler else input_data)
    return recursively_apply(partial(gather_rows, active.filler), input_data)


def gather_rows(is_filler: bool, tensor: torch.Tensor) -> torch.Tensor:
    """All ranks' rows, of which each may have another number."""
    rows = torch.atleast_1d(tensor)[: 0 if is_filler else None]
    counts = gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    padded = torch.cat([rows, rows.new_zeros(max(*counts, 1) - len(rows), *rows.shape[1:])])
    parts = gather(padded).chunk(len(counts))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
