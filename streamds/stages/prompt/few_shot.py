"""Few-shot examples: drawing them for ``prompt``, and leaving some out again for ``tokenize``."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from streamds.columns import arrays as cols
from streamds.columns.span import HIDDEN, ROW, SOURCE, Span
from streamds.errors import NoRowAtFault, StreamdsError
from streamds.hashing import below, scramble
from streamds.recipe.nodes import Node, Source, sources_of
from streamds.recipe.stage import Stage

EXAMPLES = "examples"  # What templates and functions call the drawn rows.
SHOTS = HIDDEN + "shots"  # A column of ``Shots``.

Row = dict[str, object]
Guard = Callable[[np.ndarray], np.ndarray]  # Given rows' numbers in their split, it says which may be examples.


class Maker(Protocol):
    """A template or a function, which makes one field of a prompt."""

    def render(self, row: Row, key: int, /) -> object: ...


class ExampleSource(NamedTuple):
    """The rows that examples are drawn from."""

    take: Callable[[np.ndarray], Span]  # Gives rows by number.
    node: Node  # Their recipe.
    guards: tuple[Guard, ...]
    is_own: bool = False  # They are the prompted rows themselves, so a slice of those has only its own to draw from.
    whole: Node | None = None  # Their recipe before any such slice.

    @property
    def source(self) -> Source:
        return sources_of(self.node)[""]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.node.traits.columns

    def draw(self, span: Span, rows: Sequence[Row], keys: np.ndarray, shots: int, whole: set[str]) -> list[list[Row]]:
        """Distinct examples for each row. Fewer than ``shots`` only if the source has no more."""
        drawn: list[list[Row]] = [[] for _ in rows]
        origins, size = _origins(span), self.source.count
        # A candidate may be the row itself, a copy or held out. Rows that are left short draw twice as many.
        short, count = list(range(len(rows))), min(shots + 1, size)
        while short:
            indices, candidates = np.unique(distinct(keys[short], size, count), return_inverse=True)
            try:
                read, allowed = self.take(indices), np.ones(len(indices), bool)
                for guard in self.guards:
                    allowed &= guard(read.marks[:, ROW])
            except StreamdsError as error:
                raise NoRowAtFault(str(error)) from error.__cause__
            examples, example_origins = as_written(read, whole).rows(), _origins(read)
            for row, choices in zip(short, candidates.reshape(len(short), count).tolist(), strict=True):
                others = (examples[at] for at in choices if allowed[at] and example_origins[at] != origins[row])
                drawn[row] = [example for example in others if not self._is_copy(example, rows[row])][:shots]
            short = [row for row in short if len(drawn[row]) < shots and count < size]
            count = min(2 * count, size)
        return drawn

    def _is_copy(self, example: Row, row: Row) -> bool:
        """A duplicate, or the row as stored elsewhere, gives the answer away just as the row itself does."""
        names = [name for name in self.columns if name in example]
        return bool(names) and all(name in row and _equal(example[name], row[name]) for name in names)


def as_written(span: Span, names: set[str]) -> Span:
    """With the whole numbers of these columns, which a table's file had among fractions, as integers again."""

    def written(value: object) -> object:
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value

    values = {name: cols.to_values(span.columns[name]) for name in names & span.columns.keys()}
    return span.with_columns({name: cols.from_values(list(map(written, values[name]))) for name in values})


def own_prompts(stages: Iterable[Stage]) -> Iterator[Any]:
    """The prompts that draw examples from the rows that they prompt, also those within ``concat``."""
    for stage in stages:
        yield from own_prompts(getattr(stage, "inner_stages", ()))
        if (examples := getattr(stage, "examples", None)) is not None and examples.is_own:
            yield stage


def distinct(keys: np.ndarray, size: int, count: int) -> np.ndarray:
    """For each key, the first ``count`` numbers of a random order of ``range(size)``."""
    picks = np.empty((len(keys), count), np.int64)
    for turn in range(count):
        rank = below(scramble(keys, turn), size - turn)  # Among the numbers not yet picked.
        free_below = np.sort(picks[:, :turn], axis=1) - np.arange(turn)
        picks[:, turn] = rank + (free_below <= rank[:, None]).sum(axis=1)
    return picks


def _origins(span: Span) -> list[tuple[str, int]]:
    """For each row, which data it is from and its number there."""
    return [(span.sources[source].fingerprint, row) for source, row in span.marks[:, [SOURCE, ROW]].tolist()]


def _equal(first: object, second: object) -> bool:
    try:
        return bool(first == second)
    except (ValueError, RuntimeError):  # Arrays and tensors have no single truth value.
        return np.array_equal(np.asarray(first), np.asarray(second))


@dataclass(slots=True, eq=False)
class Shots:
    """How one row's few-shot fields were made, so that they can be made again with fewer examples."""

    makers: Sequence[Maker]
    made: Sequence[object]  # What each maker gave.
    row: Row
    examples: list[Row]
    key: int  # Of the row's random choices.

    def changes(self, count: int) -> list[tuple[object, object]]:
        """Each field as it is, and as it would be with the first ``count`` examples."""
        row = {**self.row, EXAMPLES: self.examples[:count]}
        pairs = [(old, maker.render(row, self.key)) for maker, old in zip(self.makers, self.made, strict=True)]
        return [(old, new) for old, new in pairs if not _equal(old, new)]


def _changed(value: object, changes: list[tuple[object, object]]) -> object:
    # Matching by content follows a prompt through renames, and into whatever a later stage has wrapped around it.
    for old, new in changes:
        if type(value) is type(old) and _equal(value, old):
            return new
    if isinstance(value, str):
        for old, new in changes:
            if isinstance(old, str) and isinstance(new, str) and old and old in value:
                return value.replace(old, new)
    if isinstance(value, list):
        return [_changed(item, changes) for item in value]
    if isinstance(value, dict):
        return {key: _changed(item, changes) for key, item in value.items()}
    return value


def with_fewer_shots(
    span: Span, too_long: np.ndarray, names: Sequence[str], measure: Callable[[Span], np.ndarray]
) -> tuple[Span, int]:
    """Remake the columns ``names`` of rows that are too long, with as many examples as fit.

    ``measure`` says which rows of a span are too long. Returns the span and the count of rows that changed.
    """
    shots = span.columns[SHOTS]
    rows = [row for row in np.flatnonzero(too_long).tolist() if isinstance(shots[row], Shots) and shots[row].examples]
    if not rows:
        return span, 0
    names = [name for name in names if name in span.columns]
    values = {name: cols.to_values(span.columns[name]) for name in names}

    def remade(row: int, count: int) -> Row:
        changes = shots[row].changes(count)
        return {name: _changed(values[name][row], changes) for name in names}

    # A binary search for all rows at once. ``kept`` is the most examples known to fit, and ``too_many`` the fewest
    # known not to. A row that fits with none of them keeps 0.
    kept, too_many = dict.fromkeys(rows, 0), {row: len(shots[row].examples) for row in rows}
    best: dict[int, Row] = {}
    while trials := {row: (kept[row] + too_many[row]) // 2 for row in rows if too_many[row] - kept[row] > 1}:
        made = [remade(row, count) for row, count in trials.items()]
        columns = {name: cols.from_values([fields[name] for fields in made]) for name in names}
        verdicts = measure(Span(columns, span.marks[list(trials)], span.sources))
        for (row, count), fields, is_too_long in zip(trials.items(), made, verdicts, strict=True):
            if is_too_long:
                too_many[row] = count
            else:
                kept[row], best[row] = count, fields
    changed = 0
    for row in rows:
        fields = best[row] if row in best else remade(row, 0)
        changed += not all(_equal(fields[name], values[name][row]) for name in names)
        for name in names:
            values[name][row] = fields[name]
    return span.with_columns({name: cols.from_values(values[name]) for name in names}), changed
