"""A lane: one of the fixed number of sequences into which an epoch is divided, whatever the number of ranks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from streamds.columns.span import Span
from streamds.order.layouts import Places
from streamds.order.routes import Turn
from streamds.plan.pipeline import Inputs, Pipeline
from streamds.recipe.counters import Counters

Note = TypeVar("Note")


class PipelineRunner:
    """All that flows know of ``Executor``, its subclass. By itself it serves a lane that is never read."""

    @property
    def workers(self) -> int:
        """The number of worker processes."""
        return 0

    def results(
        self, pipeline: Pipeline, jobs: Iterable[tuple[Inputs, Note]], counters: Counters, eager: bool = True
    ) -> Iterator[tuple[Span | None, Note, float]]:
        """For each job in order: the pipeline's output, the job's note, and the seconds that it took."""
        raise AssertionError("A lane that is read must come from Execution.lane.")


@dataclass(frozen=True)
class Lane:
    """Which lane of which epoch a flow is asked about, and what it may use in order to read it."""

    lanes: int
    share: int = 0  # The lane's number, until a repetition rotates it.
    epoch: int = 0
    executor: PipelineRunner = field(default_factory=PipelineRunner)
    counters: Counters = field(default_factory=Counters)
    turn: Turn = ()  # The number of the pass in each repetition around the flow, outermost first.
    places: Places = field(default_factory=dict)  # Where sources stood when the recipe was changed.
    earlier_batches: int = 0  # Global batches of this epoch before that change.
    balances: Mapping[str, float] = field(default_factory=dict)  # What its mixtures had sent: see ``balances_of``.
    takes: Mapping[object, int] = field(default_factory=dict)  # By flow, how many items its take has left since then.
    room: float = 1.0  # Its fraction of the usual size of a span. The lanes that one rank holds share their memory.
