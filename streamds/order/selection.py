"""Which rows of a split a dataset shows, and in what order: slices, lists of rows and true shuffles."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from streamds.hashing import derive, permute

_CHUNK_ROWS = 1 << 16


def row_number_type(count: int) -> np.dtype:
    return np.dtype(np.uint32 if count < 2**32 else np.int64)


def chunks(count: int) -> Iterator[np.ndarray]:
    """The numbers below ``count``, a few at a time, so that work on them needs little memory beside its result."""
    for start in range(0, count, _CHUNK_ROWS):
        yield np.arange(start, min(start + _CHUNK_ROWS, count))


@dataclass(eq=False)
class Chosen:
    """Row numbers of the split that a verb has computed. It is only ever a selection's first step."""

    rows: np.ndarray
    digest: str  # What a state says of the rows.
    is_rising: bool  # They are in file order, so they can be read in windows.
    sets: "Sets | None" = None  # If it is one of these.

    @classmethod
    def of(cls, rows: np.ndarray) -> "Chosen":
        digest = xxhash.xxh3_64()
        for places in chunks(len(rows)):
            digest.update(rows[places].astype("<i8").tobytes())
        return cls(rows, digest.hexdigest(), bool((rows[1:] > rows[:-1]).all()))

    def take_rows_of(self, other: "Chosen") -> None:
        self.rows, self.digest, self.is_rising = other.rows, other.digest, other.is_rising

    def __len__(self) -> int:
        return len(self.rows)


class Sets(NamedTuple):
    """The two sets of ``train_test_split``. Loading a state may change their rows: see ``loading/splits.py``."""

    train: Chosen
    test: Chosen
    by_origin: Callable[[], list[Chosen]]  # The two as ``by="@origin"`` would make them.


# For rows that were computed from such sets, in the order of their making: the first splits behind them, and a way to
# compute them again once those go by origin.
derived: WeakKeyDictionary[Chosen, tuple[list[Sets], Callable[[], Chosen]]] = WeakKeyDictionary()


def following(selections: Sequence["Selection"], chosen: Chosen, again: Callable[[], Chosen]) -> Chosen:
    """Note that ``chosen`` was computed from these selections."""
    if splits := [sets for selection in selections for sets in selection.first_splits]:
        derived[chosen] = splits, again
    return chosen


class Permutation(NamedTuple):
    """A true shuffle of row numbers."""

    seed: int
    epoch: int | None = None  # None: drawn anew for each epoch and pass.


@dataclass(frozen=True)
class Selection:
    """Steps are kept as written, not as row numbers, so that they also apply to another version of the data."""

    steps: tuple[slice | np.ndarray | Permutation | Chosen, ...] = ()

    def picking(self, rows: slice | np.ndarray, epoch: int) -> "Selection":
        # Picking pins earlier permutations, or rows left out of one epoch would turn up in the next.
        pinned = tuple(
            step._replace(epoch=epoch) if isinstance(step, Permutation) and step.epoch is None else step
            for step in self.steps
        )
        return Selection((*pinned, rows))

    def chosen(self, total: int, positions: np.ndarray, epoch: int) -> Chosen:
        """The rows at ``positions``, which may be very many."""
        rows = np.empty(len(positions), row_number_type(total))
        for places in chunks(len(rows)):
            rows[places] = self.rows(total, positions[places].astype(np.int64), epoch)
        return Chosen.of(rows)

    @property
    def sets(self) -> Sets | None:
        """The sets of ``train_test_split``, if the rows are from one of them."""
        return first.sets if self.steps and isinstance(first := self.steps[0], Chosen) else None

    @property
    def first_splits(self) -> list[Sets]:
        """The earliest calls of ``train_test_split`` on which the rows depend."""
        if self.steps and isinstance(first := self.steps[0], Chosen) and first in derived:
            return derived[first][0]
        return [self.sets] if self.sets else []

    @property
    def is_computed(self) -> bool:
        """Whether a verb computed the rows from one version of the data, so that they may not suit another."""
        return any(isinstance(step, Chosen) for step in self.steps)

    @property
    def subset(self) -> np.ndarray | None:
        """The rows, if they are chosen ones in file order, or a range of those."""
        if not (self.steps and isinstance(first := self.steps[0], Chosen) and first.is_rising):
            return None
        places = Selection(self.steps[1:]).contiguous(len(first))
        return None if places is None else first.rows[places.start : places.stop]

    def permuted(self, seed: int) -> "Selection":
        return replace(self, steps=(*self.steps, Permutation(seed)))

    @property
    def varies(self) -> bool:
        """Whether the order is new in each epoch."""
        return any(isinstance(step, Permutation) and step.epoch is None for step in self.steps)

    def count(self, total: int) -> int:
        return self._sizes(total)[-1]

    def contiguous(self, total: int) -> range | None:
        """The rows, if they are adjacent and in file order."""
        rows = range(total)
        for step in self.steps:
            if not isinstance(step, slice):
                return None
            rows = rows[step]
        return rows if rows.step == 1 else None

    def rows(self, total: int, positions: np.ndarray, epoch: int, turn: tuple[int, ...] = ()) -> np.ndarray:
        """The split's row numbers at ``positions``."""
        for step, size in reversed(list(zip(self.steps, self._sizes(total), strict=False))):
            if isinstance(step, Permutation):
                moment = (epoch, turn) if step.epoch is None else (step.epoch, ())
                positions = permute(derive("permute", step.seed, *moment), size, positions)
            elif isinstance(step, slice):
                start, _, stride = step.indices(size)
                positions = start + positions * stride
            elif isinstance(step, Chosen):
                positions = step.rows[positions].astype(np.int64)
            else:
                positions = step[positions]
        return positions

    def describe(self) -> list[object]:
        described: list[object] = []
        for step in self.steps:
            if isinstance(step, Permutation):
                described.append({"permute": [step.seed, step.epoch]})
            elif isinstance(step, slice):
                described.append({"slice": [step.start, step.stop, step.step]})
            elif isinstance(step, Chosen):
                described.append({"chosen": step.digest})
            else:
                described.append({"rows": f"{derive(step.tolist()):016x}"})
        return described

    def _sizes(self, total: int) -> list[int]:
        """How many rows go into each step, and how many come out of the last."""
        sizes = [total]
        for step in self.steps:
            if isinstance(step, slice):
                sizes.append(len(range(sizes[-1])[step]))
            else:
                sizes.append(sizes[-1] if isinstance(step, Permutation) else len(step))
        return sizes


def chosen_digest(described: object) -> str | None:
    """The digest of the computed rows in what ``Selection.describe`` gave, if it has any."""
    steps = described if isinstance(described, list) else []
    return next((step["chosen"] for step in steps if isinstance(step, dict) and "chosen" in step), None)
