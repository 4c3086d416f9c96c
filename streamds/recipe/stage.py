"""The interface that all stages share, and the kinds of stage that the planner knows how to run.

A stage answers for itself. The planner and inspection may ask which of these kinds it is, but never which verb.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from streamds.columns.expressions import Condition
from streamds.columns.span import Span
from streamds.recipe.counters import Counters
from streamds.recipe.trace import Description, Trace
from streamds.recipe.traits import Traits

# The columns that later stages will look at. None means all of them.
Wanted: TypeAlias = frozenset[str] | None

LARGE_GROUP_BYTES = 256 << 20  # A stage that holds more than this at once says which argument to lower.
_BYTES_PER_TOKEN = 4  # Part of the order.


class Size(NamedTuple):
    """An estimate of one pass. It sets weights by temperature and shuffle groups, so it is part of the order."""

    rows: float
    bytes: float
    is_endless: bool = False

    def of_rows(self, rows: float) -> "Size":
        return Size(rows, self.bytes * rows / self.rows if self.rows else 0.0, self.is_endless)

    def at_most(self, rows: int) -> "Size":
        return self.of_rows(rows if self.is_endless else min(self.rows, rows))._replace(is_endless=False)

    def packed(self, length: int) -> "Size":
        return self._replace(rows=self.bytes / (_BYTES_PER_TOKEN * length))


def recorded(holder: object, *names: str) -> dict[str, object]:
    """These attributes as a state holds them. JSON has lists in place of tuples."""
    values = {name: getattr(holder, name) for name in names}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


class Stage:
    """One step of a recipe. Immutable once built, and picklable with cloudpickle."""

    verb: str
    needs_identities: bool = False  # It reads the hidden column ``IDENTITY``.
    records: tuple[str, ...] = ()  # The attributes that are its ``arguments``, unless it overrides that method.
    shows_data: tuple[str, ...] = ()  # The fingerprints of the data from which it draws few-shot examples.

    def arguments(self) -> Mapping[str, object]:
        """All the arguments that decide the output, defaults included, as JSON. A state is refused if they differ."""
        return recorded(self, *self.records)

    @property
    def revision(self) -> int:
        """Rises whenever these arguments come to give other output. A state then goes on from its sources' places."""
        return 0

    def describe(self) -> Description:
        """What a printed recipe shows after the verb."""
        return Description((), self.arguments())

    def traits(self, before: Traits) -> Traits:
        """What is known of the output. Called as the recipe is built, so this is where to refuse it."""
        return before

    def needs(self, wanted: Wanted) -> Wanted:
        """The input columns needed to give ``wanted``. A name that the input lacks is harmless."""
        return wanted

    def conditions(self, later: tuple[Condition, ...]) -> tuple[Condition, ...]:
        """Given what every output row must meet to be of any use, what every input row must.

        A row that is known to fail one may come with nulls for all of its values.
        """
        return ()

    def output_size(self, before: Size) -> Size:
        """The size of the output, as far as it is known without reading. A filter is taken to keep every row."""
        return before

    @property
    def keeps_values(self) -> bool:
        """Whether it only chooses, orders or renames rows and columns."""
        return isinstance(self, ShuffleStage | RangeStage | RepeatStage)

    @property
    def stops_shuffle(self) -> bool:
        """Whether a later shuffle must work on this stage's output, and cannot be done as the sources are read."""
        return False


@dataclass(frozen=True)
class ShuffleStage(Stage):
    """A stage that asks for a random order. The planner moves it as near to the sources as it can go."""

    buffer: int
    unit: Literal["rows", "bytes"]
    seed: int
    # Whether a source in too few parts to mix is read from a converted copy: see ``plan/copying.py``.
    copying: Literal["required", "wanted", "never"] = field(default="never", kw_only=True)
    # It follows a stage that makes several rows of one, and is also done before that stage.
    also_before: bool = field(default=False, kw_only=True)

    def in_bytes(self, row_size: float) -> float:
        return self.buffer * row_size if self.unit == "rows" else self.buffer


@dataclass(frozen=True)
class RangeStage(Stage):
    """A stage that keeps a range of the whole stream's rows or batches."""

    count: int
    records = ("count",)
    stops_shuffle = True

    @property
    def edges(self) -> tuple[int, int | None]:
        """The start and the stop of the range. A stop of None is the stream's end."""
        raise NotImplementedError


class RepeatStage(Stage):
    """A stage that passes over its input several times."""

    times: int | None  # None for no end.


class RowStage(Stage):
    """A stage whose output for a row depends on that row alone, so that any worker can run it on any span."""

    one_to_one: bool = True  # False if it drops or multiplies rows, which it must do by ``take`` or ``expand``.
    multiplies: bool = False  # It makes several rows of one.
    runs_user_code: bool = False
    is_light: bool = False  # Cheaper than handing a span to a worker.
    # For nearly all of its work, but for what its tokenizer holds and for the ``ROWS_IN_PYTHON`` that it counts.
    releases_gil: bool = False
    group_rows: int | None = None  # Set if it sees several rows at once: spans then follow a fixed grid.
    inflates: bool = False  # Its rows are far larger than its input's, so it should run as late as it can.
    traces: bool = False  # It has ``trace``.
    reads: Collection[str] | None = ()  # The columns that it looks at even if none is wanted. None stands for any.
    makes: Collection[str] | None = None  # The columns that it adds or replaces, if it is sure to change no other.

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None or self.reads is None else wanted.difference(self.makes or ()).union(self.reads)

    @property
    def keeps_values(self) -> bool:
        return self.makes == ()

    @property
    def stops_shuffle(self) -> bool:
        return self.multiplies  # Else the rows made of one row would stay side by side.

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        """Transform a span, which is never empty. Columns that are not ``wanted`` may be left unmade."""
        raise NotImplementedError

    def trace(self, before: Span, after: Span) -> Trace:
        """What ``preview`` and ``profile`` show of how the stage made ``after`` from ``before``."""
        raise NotImplementedError

    def conditions(self, later: tuple[Condition, ...]) -> tuple[Condition, ...]:
        # A light stage that passes columns on unchanged only chooses among columns or rows, so nulls do it no harm.
        passed = (each for each in later if all(self.origin_of(name) == name for name in each.columns))
        return tuple(passed) if self.is_light else ()

    def origin_of(self, name: str) -> str | None:
        """The input column of which the output column ``name`` is an unchanged copy, if that is sure."""
        return None if self.makes is None or name in self.makes else name

    def type_of(self, name: str) -> str | None:
        """Words for the type of a column that the stage makes, if that is known without reading."""
        return None


def wanted_along(stages: Sequence[RowStage], wanted: Wanted) -> list[Wanted]:
    """The columns wanted before each stage, and after the last."""
    along = [wanted]
    for stage in reversed(stages):
        along.insert(0, stage.needs(along[0]))
    return along


class PackStage(Stage):
    """A stage that makes its rows out of several input rows. It is of one of the next two kinds."""

    length: int  # Tokens in an output row.
    stops_shuffle = True

    def output_size(self, before: Size) -> Size:
        return before.packed(self.length)

    def sizes(self, span: Span) -> np.ndarray:
        """How many tokens each input row adds."""
        raise NotImplementedError


class GroupStage(PackStage):
    """A stage that rearranges one group of rows at a time. After a seek, it is handed the group again."""

    group_rows: int
    group_tokens: int | None  # If set, a group is as many rows as have this many tokens, in place of ``group_rows``.
    releases_gil: bool = False  # As for a ``RowStage``.

    def regroup(self, span: Span, counters: Counters) -> Span:
        """The output for one group, which may be short at the end of a lane."""
        raise NotImplementedError


class Cuts(NamedTuple):
    """Output rows, and after each the input row and the offset in it from which the next one begins."""

    span: Span
    rows: np.ndarray
    offsets: np.ndarray


class CutStage(PackStage):
    """A stage that joins rows end to end and cuts them anew."""

    def cut(self, span: Span, offset: int, final: bool, counters: Counters) -> Cuts:
        """All the full rows that ``span`` makes from ``offset`` in its first row; if ``final``, the tail too.

        A row that is used up never remains as (row, its length): that place is (row + 1, 0).
        """
        raise NotImplementedError


class BatchStage(Stage):
    """The stage that turns rows into batches."""

    size: int | None  # None if the rows in a batch vary.
    collate: Callable[[list[dict[str, Any]]], object] | None  # The user's function, if that makes the batches.
    late: RowStage | None  # Is to be run on each batch's rows before ``assemble``.
    drop_last: bool  # The flow drops the one short batch of a lane, and counts its rows.
    group_rows: int | None  # None: a batch is ``size`` consecutive rows. Else a multiple of ``size``, if there is one.

    @property
    def keys(self) -> frozenset[str]:
        """The columns that ``arrange`` may read."""
        raise NotImplementedError

    def can_precede(self, stage: RowStage, before: Traits) -> bool:
        """Whether ``arrange`` may be given the rows as they are before a stage that keeps them one for one."""
        raise NotImplementedError

    def arrange(self, span: Span, counters: Counters) -> tuple[Span, np.ndarray]:
        """One group's rows in the order of its batches, and the rows at which batches begin and the last ends."""
        raise NotImplementedError

    def assemble(self, span: Span, bounds: np.ndarray, counters: Counters) -> Sequence[object]:
        """Rows ``bounds[i]:bounds[i + 1]`` as batch ``i``, in NumPy. A batch depends on its own rows alone."""
        raise NotImplementedError
