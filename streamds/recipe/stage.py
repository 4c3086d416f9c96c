"""The one interface that all stages share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from streamds.columns.span import Span
from streamds.recipe.counters import Counters
from streamds.recipe.traits import Traits

if TYPE_CHECKING:
    pass

# The columns that later stages will look at. None means all of them.
Wanted: TypeAlias = frozenset[str] | None


class Stage:
    """One step of a recipe. Immutable once built, and picklable with cloudpickle."""

    verb: ClassVar[str]

    def arguments(self) -> dict[str, Any]:
        """The arguments that decide the output, as JSON. A state is refused if they differ."""
        return {}

    def traits(self, before: Traits) -> Traits:
        """What is known of the output. Called as the recipe is built, so this is where to refuse it."""
        return before

    def needs(self, wanted: Wanted) -> Wanted:
        """The input columns needed to give ``wanted``. A name that the input lacks is harmless."""
        return wanted


class RowStage(Stage):
    """A stage whose output for a row depends on that row alone, so that any worker can run it on any span."""

    one_to_one: bool = True  # False if it drops or multiplies rows, which it must do by ``take`` or ``expand``.
    multiplies: bool = False  # It makes several rows of one, so a later shuffle cannot move below it.
    runs_user_code: bool = False
    is_light: bool = False  # Cheaper than handing a span to a worker.
    group_rows: int | None = None  # Set if it sees several rows at once: spans then follow a fixed grid.

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        """Transform a span, which is never empty. Columns that are not ``wanted`` may be left unmade."""
        raise NotImplementedError


class GroupStage(Stage):
    """A stage that rearranges a fixed number of rows at a time. After a seek, the runtime hands it the group again."""

    group_rows: int
    length: int  # Tokens in an output row.

    def regroup(self, span: Span, counters: Counters) -> Span:
        """The output for one group: ``group_rows`` rows, or fewer at the end of a lane."""
        raise NotImplementedError


class Cuts(NamedTuple):
    """Output rows, and after each the input row and the offset in it from which the next one begins."""

    span: Span
    rows: np.ndarray
    offsets: np.ndarray


class CutStage(Stage):
    """A stage that joins rows end to end and cuts them anew."""

    length: int  # Tokens in an output row.

    def sizes(self, span: Span) -> np.ndarray:
        """How many tokens each input row adds."""
        raise NotImplementedError

    def cut(self, span: Span, offset: int, final: bool, counters: Counters) -> Cuts:
        """All the full rows that ``span`` makes from ``offset`` in its first row; if ``final``, the tail too.

        A row that is used up never remains as (row, its length): that place is (row + 1, 0).
        """
        raise NotImplementedError


class BatchStage(Stage):
    """The stage that turns rows into batches."""

    size: int | None  # None if the rows in a batch vary.
    collate: Callable[[list[dict[str, Any]]], Any] | None  # The user's function, if that makes the batches.
    drop_last: bool  # The runtime drops the one short batch of a lane, and counts its rows.
    group_rows: int | None  # None: a batch is ``size`` consecutive rows. Else a multiple of ``size``, if there is one.

    def arrange(self, span: Span, counters: Counters) -> tuple[Span, np.ndarray]:
        """One group's rows in the order of its batches, and the rows at which batches begin and the last ends."""
        raise NotImplementedError

    def assemble(self, span: Span, bounds: np.ndarray, counters: Counters) -> Sequence[Any]:
        """Rows ``bounds[i]:bounds[i + 1]`` as batch ``i``, in NumPy. A batch depends on its own rows alone."""
        raise NotImplementedError
