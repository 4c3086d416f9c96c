"""``Stream``: an immutable recipe for rows or batches."""

from collections.abc import Iterable, Iterator
from typing import Any, Self, cast

import cloudpickle

from streamds.arguments import byte_size, whole_number
from streamds.columns.span import Span
from streamds.errors import StreamdsError, UnknownLength
from streamds.loader import Loader
from streamds.plan.flows.base import Lane
from streamds.plan.planner import Plan
from streamds.recipe.counters import Counters
from streamds.recipe.nodes import Node, Recipe, Step, describe, sources_of, stages_of
from streamds.recipe.stage import BatchStage, Stage
from streamds.recipe.traits import Traits
from streamds.stages.ordering import Repeat, Shuffle, Skip, Take
from streamds.verbs.batching import BatchingVerbs
from streamds.verbs.frameworks import FrameworkVerbs
from streamds.verbs.inspecting import InspectingVerbs
from streamds.verbs.rows import RowVerbs
from streamds.verbs.saving import SavingVerbs
from streamds.verbs.text import TextVerbs

_NOT_INDEXED = (
    "A Stream has no length or index, so a DataLoader cannot take it as it is. Use sds.Loader(stream), which also has "
    "the length where one is known, or DataLoader(stream.to_torch(), batch_size=None)."
)


class Stream(RowVerbs, TextVerbs, BatchingVerbs, FrameworkVerbs, SavingVerbs, InspectingVerbs):
    """A lazy recipe. Every verb returns a new stream; iterating one yields a whole epoch, in this process.

    >>> import streamds as sds
    >>> stream = sds.from_rows([{"id": n} for n in range(9)]).filter(lambda row: row["id"] % 2).take(2)
    >>> list(stream)
    [{'id': 1}, {'id': 3}]
    """

    _node: Node
    _epoch: int

    def __init__(self) -> None:
        raise StreamdsError("Streams and datasets come from sds.open, sds.convert, sds.from_rows and sds.mix.")

    @classmethod
    def _from(cls, node: Node, epoch: int = 0) -> Self:
        stream = cls.__new__(cls)
        stream._node, stream._epoch = node, epoch
        return stream

    def at_epoch(self, epoch: int) -> Self:
        """The stream with this epoch's shuffle and random draws: ``for row in stream.at_epoch(3): ...``."""
        return self._from(self._node, whole_number("epoch", epoch))

    def shuffle(self, buffer: int | str = "64MiB", seed: int = 0) -> "Stream":
        """Shuffle anew in each epoch: ``ds.shuffle(buffer=50_000, seed=0)``.

        ``buffer`` is rows (a number) or bytes (``"64MiB"``) for each lane, shared among the sources.
        """
        seed = whole_number("seed", seed, None)
        if isinstance(buffer, str):
            return self._then(Shuffle(byte_size("buffer", buffer), "bytes", seed))
        return self._then(Shuffle(whole_number("buffer", buffer, 1), "rows", seed))

    def take(self, count: int) -> "Stream":
        """The first rows, or batches after ``batch``, of the whole stream, not of each rank: ``stream.take(100)``."""
        return self._then(Take(whole_number("count", count)))

    def skip(self, count: int) -> "Stream":
        """All but the first rows, or batches after ``batch``, of the whole stream: ``stream.skip(100)``."""
        is_permuted = any(source.selection.varies for source in sources_of(self._node).values())
        if is_permuted or any(isinstance(stage, Shuffle) for stage in stages_of(self._node)):
            verb, where = ("permute", "straight after") if is_permuted else ("shuffle", "before")
            raise StreamdsError(
                f"This skip after {verb} would skip other rows in each epoch, so held-out rows would leak into "
                f"training. Use holdout(fraction), put skip {where} {verb}, or use Loader.skip to pass over steps."
            )
        return self._then(Skip(whole_number("count", count)))

    def repeat(self, times: int | None = None) -> "Stream":
        """Pass over the stream so many times, or without end, with new shuffles and draws: ``stream.repeat()``."""
        return self._then(Repeat(None if times is None else whole_number("times", times)))

    def __iter__(self) -> Iterator[Any]:
        return iter(Loader(self, rank=0, world_size=1))

    def __len__(self) -> int:
        raise UnknownLength(_NOT_INDEXED)

    def __getitem__(self, index: Any) -> Any:
        raise UnknownLength(_NOT_INDEXED)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        # By cloudpickle, so that lambdas and a notebook's functions survive plain pickle too.
        return _unpickle, (type(self), cloudpickle.dumps(self._node), self._epoch)

    @property
    def _traits(self) -> Traits:
        return self._node.traits

    @property
    def _batching(self) -> BatchStage | None:
        return next((stage for stage in stages_of(self._node) if isinstance(stage, BatchStage)), None)

    def _then(self, stage: Stage) -> Self:
        if self._batching is not None and not isinstance(stage, Take | Skip | Repeat):
            raise StreamdsError(
                f"{stage.verb} works on rows, so it cannot follow batch. Put it before batch, or give batch a collate=."
            )
        kind = type(self) if self._stays_itself(stage) else Stream
        return cast(Self, kind._from(Step(self._node, stage, stage.traits(self._traits)), self._epoch))

    def _stays_itself(self, stage: Stage) -> bool:
        return True

    @property
    def _recipe(self) -> Recipe:
        return Recipe(self._node, self._epoch)

    def _described(self) -> Any:
        """JSON that differs whenever the rows do."""
        return [describe(self._node), [source.reader.fingerprint for source in sources_of(self._node).values()]]

    def _spans(
        self, columns: Iterable[str] | None = None, workers: int = 0, counters: Counters | None = None
    ) -> Iterator[Span]:
        """The epoch's rows, before they are padded into batches. Spans have those of ``columns`` that exist."""
        plan = Plan(self._node, 1, None if columns is None else frozenset(columns))
        lane = Lane(1, 0, self._epoch, plan.executor(workers), counters or Counters())
        try:
            for chunk in plan.flow.read(lane, plan.flow.seek(lane, 0)):
                lane.counters.announce()
                yield chunk.span
        finally:
            lane.executor.close()


def _unpickle(kind: type[Stream], node: bytes, epoch: int) -> Stream:
    return kind._from(cloudpickle.loads(node), epoch)
