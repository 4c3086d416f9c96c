"""The one interface that all stages share."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from streamds.errors import StreamdsError, notice, suggest
from streamds.stages.span import Span

if TYPE_CHECKING:
    from streamds.text import Tokenizer

# The columns that later stages will look at. None means all of them.
Wanted: TypeAlias = frozenset[str] | None

IGNORED_LABEL = -100


class Cells(NamedTuple):
    """A text column that ``tokenize(columns=...)`` has turned into ids."""

    path: str  # Where the text is: a column, or a field of a list of records, as in "lines.name".
    column: str  # Where the ids are: a list for each line of a ragged table, or one list if the row has one text.
    max_length: int | None  # No cell has more ids than this.


@dataclass(frozen=True)
class Tokens:
    """What ``tokenize`` tells ``pack``, ``batch`` and the training objectives."""

    tokenizer: "Tokenizer"
    inputs: tuple[str, ...]  # The columns that a model takes. ``batch`` adds the masks and ``decoder_input_ids``.
    style: str | None = None  # "seq2seq" or "causal"
    has_targets: bool = False  # Rows have ``labels`` of their own, so they are packed whole.
    decoder_start_id: int | None = None  # If set, ``batch`` makes ``decoder_input_ids`` from ``labels``.
    cells: tuple[Cells, ...] = ()  # Their columns are among ``inputs``, which may then lack ``input_ids``.
    partial: frozenset[str] = frozenset()  # The ``inputs`` that only some tasks of a mixture have.
    padding_side: str = "right"  # Where ``batch`` pads, unless it is told.


@dataclass(frozen=True)
class Traits:
    """What is known of a stream's rows before any is read."""

    columns: tuple[str, ...]
    complete: bool = True  # False once a user's function may have added columns.
    label_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    tokens: Tokens | None = None
    packed: bool = False  # Rows come from ``pack``.
    draws: int = 0  # How many stages so far draw at random. Each hashes its own number, so none repeats another.
    holdouts: int = 0  # Likewise for ``holdout``, or a second one would find nothing among the rest.

    def require(self, names: Iterable[str], user: str) -> None:
        for name in names:
            if self.complete and name not in self.columns:
                raise StreamdsError(f"{user} needs a column {name!r}, but there is none. {suggest(name, self.columns)}")

    def adding(self, names: Iterable[str]) -> "Traits":
        added = tuple(names)
        label_names = {name: labels for name, labels in self.label_names.items() if name not in added}
        return replace(self, columns=tuple(dict.fromkeys(self.columns + added)), label_names=label_names)


@dataclass
class Tally:
    """What stages report while they work. It ends up in ``Loader.stats``."""

    counts: Counter[str] = field(default_factory=Counter)
    facts: dict[str, str] = field(default_factory=dict)
    notices: dict[str, str] = field(default_factory=dict)  # Each is shown once, the first time it is reported.
    seconds: dict[str, float] = field(default_factory=dict)  # By verb; filled in by the runtime.
    _announced: set[str] = field(default_factory=set)

    def count(self, name: str, amount: int | np.integer, notice: str | None = None) -> None:
        self.counts[name] += int(amount)
        if amount and notice:
            self.notices.setdefault(name, notice)

    def spend(self, verb: str, seconds: float) -> None:
        self.seconds[verb] = self.seconds.get(verb, 0.0) + seconds

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.facts.update(other.facts)
        for name, text in other.notices.items():
            self.notices.setdefault(name, text)
        for verb, seconds in other.seconds.items():
            self.spend(verb, seconds)

    def announce(self) -> None:
        """Show the notices that have not been shown yet."""
        for name in self.notices.keys() - self._announced:
            self._announced.add(name)
            notice(self.notices[name])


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

    def apply(self, span: Span, wanted: Wanted, tally: Tally) -> Span:
        """Transform a span, which is never empty. Columns that are not ``wanted`` may be left unmade."""
        raise NotImplementedError


class GroupStage(Stage):
    """A stage that rearranges a fixed number of rows at a time. After a seek, the runtime hands it the group again."""

    group_rows: int
    length: int  # Tokens in an output row.

    def regroup(self, span: Span, tally: Tally) -> Span:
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

    def cut(self, span: Span, offset: int, final: bool, tally: Tally) -> Cuts:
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

    def arrange(self, span: Span, tally: Tally) -> tuple[Span, np.ndarray]:
        """One group's rows in the order of its batches, and the rows at which batches begin and the last ends."""
        raise NotImplementedError

    def assemble(self, span: Span, bounds: np.ndarray, tally: Tally) -> Sequence[Any]:
        """Rows ``bounds[i]:bounds[i + 1]`` as batch ``i``, in NumPy. A batch depends on its own rows alone."""
        raise NotImplementedError
