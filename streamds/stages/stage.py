"""The one interface that all stages share."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from streamds.errors import StreamdsError, suggest
from streamds.stages.span import Span

if TYPE_CHECKING:
    from streamds.text import Tokenizer

# The columns that later stages will look at. None means all of them.
Wanted: TypeAlias = frozenset[str] | None

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Tokens:
    """What ``tokenize`` tells ``pack``, ``batch`` and the training objectives."""

    tokenizer: "Tokenizer"
    inputs: tuple[str, ...]  # The columns that a model takes. ``batch`` adds the masks and ``decoder_input_ids``.
    style: str | None = None  # "seq2seq" or "causal"
    has_targets: bool = False  # Rows have ``labels`` of their own, so they are packed whole.
    decoder_start_id: int | None = None  # If set, ``batch`` makes ``decoder_input_ids`` from ``labels``.


@dataclass(frozen=True)
class Traits:
    """What is known of a stream's rows before any is read."""

    columns: tuple[str, ...]
    complete: bool = True  # False once a user's function may have added columns.
    label_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    tokens: Tokens | None = None
    draws: int = 0  # How many stages so far draw at random. Each hashes its own number, so none repeats another.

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

    def count(self, name: str, amount: int, notice: str | None = None) -> None:
        self.counts[name] += int(amount)
        if amount and notice:
            self.notices.setdefault(name, notice)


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
    runs_user_code: bool = False

    def apply(self, span: Span, wanted: Wanted, tally: Tally) -> Span:
        """Transform a span, which is never empty. Columns that are not ``wanted`` may be left unmade."""
        raise NotImplementedError
