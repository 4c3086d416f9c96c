"""``Loader``: runs a stream for one rank, and remembers exactly where it is."""

import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any, NoReturn

from streamds.adapters.callers import follow_lightning, for_distributed_checkpoint, refuse_unprepared, unpacked
from streamds.arguments import one_of, whole_number
from streamds.display import count
from streamds.errors import StreamdsError, UnknownLength
from streamds.habits import explain_methods, missing_attribute
from streamds.inspection.page import Fields, Page
from streamds.inspection.reprs import steps
from streamds.loading.changes import Changes
from streamds.loading.options import Format, Options, Uneven
from streamds.loading.peers import building_site
from streamds.loading.progress import Progress
from streamds.loading.rank_loader import RankLoader
from streamds.loading.ranks import in_job, process_group
from streamds.loading.skipping import require_full_batches
from streamds.loading.weights import set_weights
from streamds.recipe.nodes import batching_of

if TYPE_CHECKING:
    import tensorflow as tf
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from streamds.stream import Stream


@explain_methods
class Loader:
    """Runs a stream for one rank. Its batches do not depend on ``num_workers``, and it resumes on any hardware.

    Args:
        num_workers: Processes that run the row stages: functions, prompts and tokenizing. Where those only tokenize
            text with a fast engine, they are threads.
        rank, world_size: By default those of ``group``, of torch.distributed, or of torchrun's variables.
        group: The data-parallel process group, or its ``DeviceMesh``, where that is not the whole world.
        lanes: The ranges that an epoch is cut into. By default the world size, or what a loaded state has.
        uneven: At the end of an epoch, ``"pad"`` gives ranks that have run out a part of the others' rows, or else
            batches flagged as filler. ``"drop"`` stops when the first runs out, and ``"keep"`` allows unequal steps.
        format: ``"torch"`` or ``"numpy"``, for the arrays of batches.
        pin_memory: Put tensors in page-locked memory, if there is a GPU.
        persistent_workers: Keep the workers between epochs, until ``close``.
        multiprocessing_context: ``"fork"``, ``"spawn"`` or ``"forkserver"``. By default Python's own.
        timeout: Seconds to wait for another rank. By default the process group's, up to 600.
        skip_errors: How many rows on which a stage raises this rank may leave out. Each is logged, and its batch is
            one row short. It is no part of the recipe, so it can be switched on at a resume.
        worker_timeout: Seconds that a worker process may take over one span of rows, or None for no limit. Then it is
            killed and replaced, and the third time is an error.

    >>> import streamds as sds
    >>> stream = sds.from_rows([{"id": n} for n in range(6)]).batch(2)
    >>> loader, resumed = sds.Loader(stream, format="numpy"), sds.Loader(stream, format="numpy")
    >>> next(iter(loader))["id"].tolist()
    [0, 1]
    >>> resumed.load_state_dict(loader.state_dict())
    >>> [batch["id"].tolist() for batch in resumed]
    [[2, 3], [4, 5]]
    >>> halves = sds.from_rows([{"id": n} for n in range(4)]).map(lambda row: {"half": 1 / row["id"]}).batch(2)
    >>> [batch["id"].tolist() for batch in sds.Loader(halves, format="numpy", skip_errors=1)]
    [[1], [2, 3]]
    """

    def __init__(
        self,
        stream: "Stream",
        *,
        num_workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group: "ProcessGroup | DeviceMesh | None" = None,
        lanes: int | None = None,
        uneven: Uneven = "pad",
        format: Format = "torch",
        pin_memory: bool = False,
        persistent_workers: bool = False,
        multiprocessing_context: str | BaseContext | None = None,
        timeout: float | None = None,
        skip_errors: int = 0,
        worker_timeout: float | None = 600,
    ) -> None:
        from streamds.stream import Stream  # That module imports this one.

        if not isinstance(stream, Stream):
            raise StreamdsError(f"Loader takes a stream, such as sds.open(url).batch(32), not {type(stream).__name__}.")
        if isinstance(multiprocessing_context, str):
            one_of("multiprocessing_context", multiprocessing_context, multiprocessing.get_all_start_methods())
        if pin_memory and format != "torch":
            raise StreamdsError('pin_memory=True needs format="torch".')
        for name, seconds in (("timeout", timeout), ("worker_timeout", worker_timeout)):
            if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
                raise StreamdsError(f"{name} must be a positive number of seconds, not {seconds!r}.")
        options = Options(
            rank=rank,
            world_size=world_size,
            group=process_group(group),
            lanes=None if lanes is None else whole_number("lanes", lanes, 1),
            uneven=one_of("uneven", uneven, ("pad", "drop", "keep")),
            format=one_of("format", format, ("torch", "numpy")),
            pin_memory=pin_memory,
            workers=whole_number("num_workers", num_workers),
            persistent_workers=persistent_workers,
            context=multiprocessing_context,
            timeout=timeout,
            skip_errors=whole_number("skip_errors", skip_errors),
            worker_timeout=worker_timeout,
            seeds_globals=not isinstance(self, _PlainLoop),
            site=None if world_size == 1 else building_site(),
        )
        if skip_errors:
            require_full_batches(stream._recipe.node)
        self._stream, self._rank_loader = stream, RankLoader(stream._recipe, options)
        self._progress = self._rank_loader.progress

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    @property
    def filler(self) -> bool:
        """Whether the latest item was filler. This also serves where a ``collate`` makes the batches."""
        return self._rank_loader.filler

    @property
    def stats(self) -> dict[str, Any]:
        """What this rank has delivered, dropped, truncated, fetched and waited for.

        Rows, tokens and passes are those of the whole run, across resumes. The rest count since the loader was built.
        """
        return self._rank_loader.stats()

    def set_epoch(self, epoch: int) -> None:
        """Go to the beginning of another epoch. A loop that is running or resuming in that epoch keeps its place."""
        self._progress.set_epoch(whole_number("epoch", epoch))

    def skip(self, steps: int) -> None:
        """Pass over the next steps, into the next epoch if need be, which ends a running loop. All ranks must."""
        self._progress.skip(whole_number("steps", steps))

    def set_weights(self, weights: Mapping[str, float] | Sequence[float]) -> None:
        """Give the outermost mixture these weights from the next step on, in place of its own and of its schedule.

        All ranks must call it at the same step, with the same weights. A state holds them.

        >>> import streamds as sds
        >>> tasks = {name: sds.from_rows([{"x": 1}]) for name in ("web", "code")}
        >>> loader = sds.Loader(sds.mix(tasks, weights=[1, 1]).repeat())
        >>> loader.set_weights({"web": 0, "code": 1})
        >>> next(iter(loader))["task"]
        'code'
        """
        set_weights(self._progress, weights)

    def state_dict(self, gather: bool = False) -> dict[str, Any]:
        """Where the training loop is, as plain JSON.

        With ``gather=True``, which every rank must then ask for at the same step, it covers all ranks' lanes.
        ``torch.distributed.checkpoint`` always gets the gathered state, as one string.
        """
        if (packed := for_distributed_checkpoint(self._progress)) is not None:
            return packed
        state = self._progress.state()
        return dict(self._progress.gather(state) if gather else state)

    def load_state_dict(
        self, state: Mapping[str, object] | Sequence[Mapping[str, object]] | str, allow_changes: bool = False
    ) -> Changes | None:
        """Go on from one state, or from the list of all ranks' states, saved on any number of ranks and workers.

        A state may also be given as its JSON text. ``allow_changes=True`` accepts other weights, sources or stages,
        keeps each named source's place, and returns a report of what changed, if anything did.
        """
        return self._rank_loader.load(unpacked(state), allow_changes)

    def to_tf(
        self, *, labels: str | Sequence[str] | None = None, element_spec: "Mapping[str, tf.TensorSpec] | None" = None
    ) -> "tf.data.Dataset":
        """The loader as a ``tf.data.Dataset``, as ``Stream.to_tf`` describes. Build it with ``format="numpy"``."""
        from streamds.adapters.tensorflow import to_tf

        return to_tf(self._progress.recipe, self, labels=labels, element_spec=element_spec)

    def close(self) -> None:
        """Stop the workers and the reading ahead. The position stays, and the loader can be used again."""
        self._progress.close()

    def __len__(self) -> int:
        length = self._progress.steps_per_epoch()
        if length is None:
            unknown = "only reading tells, after a verb such as filter, flat_map or pack, and for JSON Lines or tars"
            why = "it is endless" if self._progress.plan.endless else unknown
            raise UnknownLength(f"This loader has no length: {why}. Give the training loop a number of steps instead.")
        return length

    def __getitem__(self, index: object) -> NoReturn:
        raise StreamdsError(
            "A Loader makes its own batches and is no dataset, so loop over it as it is. For a Hugging Face Trainer, "
            "use streamds.integrations.transformers.Trainer; for a DataLoader, stream.to_torch()."
        )

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> object:
            return missing_attribute(self, "Loader", name)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        on_start = partial(follow_lightning, self, self._stream, self._progress)
        return self._rank_loader.items(on_start, partial(refuse_unprepared, self._progress))

    def __repr__(self) -> str:
        return str(self._page())

    def _repr_html_(self) -> str:
        return self._page()._repr_html_()

    def __getstate__(self) -> None:
        raise StreamdsError("A Loader cannot be pickled or copied. Pickle its stream, and save its state_dict().")

    def _page(self) -> Page:
        progress, (rank, world_size) = self._progress, self._progress.rank_info
        node, options = progress.plan.node, progress.options
        facts = [
            ("position", f"epoch {progress.epoch}, step {progress.position // world_size:,}"),
            ("runs on", f"rank {rank} of {world_size}, {count(progress.plan.lanes, 'lane')}"),
            ("workers", str(options.workers)),
        ]
        title = f"Loader of {options.format} batches" if progress.plan.batching else "Loader of rows"
        return Page(title, [Fields([*facts, *steps(node)])])


def progress_of(loader: Loader) -> Progress:
    """All that an integration sees of a loader beyond its public methods."""
    return loader._progress


class _PlainLoop(Loader):
    """It begins at the same epoch each time, so seeded global generators would repeat their numbers."""


def whole_loop(stream: "Stream") -> Iterator[Any]:
    """``iter(stream)``. In a job it gives only a peek at batches, since every rank would train on the same."""
    items = iter(_PlainLoop(stream, world_size=1))
    if not is_batched(stream):
        return items

    def batches() -> Iterator[Any]:
        yield from islice(items, 1)
        if in_job():
            raise StreamdsError(
                "A loop over a batched stream gives every rank of this job the same batches. Loop over "
                "sds.Loader(stream), or over sds.Loader(stream, world_size=1) if this rank is to read them all."
            )
        yield from items

    return batches()


def is_batched(stream: "Stream") -> bool:
    """Whether a loader of this stream gives batches, and not rows."""
    return batching_of(stream._recipe.node) is not None
