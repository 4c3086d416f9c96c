"""``holdout``: one side of a split, by a hash of each row's values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from streamds.arguments import column_names, share, whole_number
from streamds.columns.paths import columns_of, read_field
from streamds.columns.span import HIDDEN, Span
from streamds.columns.value_hashes import row_hashes
from streamds.errors import NoRowAtFault, StreamdsError
from streamds.format import IDENTITY
from streamds.hashing import derive, scramble, uniform
from streamds.recipe.counters import Counters
from streamds.recipe.mixture import TASK
from streamds.recipe.nodes import Node, sources_of, stages_of
from streamds.recipe.stage import PackStage, RowStage, Size, Wanted
from streamds.recipe.traits import Traits

ROW_HASH = HIDDEN + "hash"
BY_ORIGIN = ("@origin",)  # As ``by``, it splits by where rows are stored. A run that began so must go on so.


def holdout_after_pack() -> StreamdsError:
    return StreamdsError("holdout cannot follow pack, which joins rows of both sides. Put it before pack.")


def checked_by(verb: str, by: str | Sequence[str] | None, before: Traits) -> tuple[str, ...] | None:
    """The paths of a verb's ``by``."""
    if by is None:
        return None
    if not (paths := column_names("by", by)):
        raise StreamdsError(f"by= of {verb} needs at least one column. Leave it out to go by all of a row's values.")
    for path in paths if paths != BY_ORIGIN else ():
        before.require_path(path, verb)
    return tuple(sorted(paths))


def has_stored_values(node: Node) -> bool:
    """Whether no value of a recipe's rows is computed. Only then are they sure to be the same in every epoch."""
    return all(stage.keeps_values for stage in stages_of(node))


@dataclass(frozen=True)
class HashRows(RowStage):
    """Notes the hash of each row's values, or of those at the paths ``by``, in the column ``ROW_HASH``."""

    by: tuple[str, ...] | None = None
    is_mixed: bool = False  # The task's name is then left out, so that a row has one side in all tasks.
    verb = "holdout"
    is_light = True
    makes = ()

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None or self.by is None else wanted.union(*map(columns_of, self.by))

    def hashes(self, span: Span) -> np.ndarray:
        if self.by is None:
            names = (name for name in span.visible if not (self.is_mixed and name == TASK))
            return row_hashes((span.columns[name] for name in names), len(span))
        return row_hashes((read_field(span, path, "by=") for path in self.by), len(span))

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        return span.with_columns({ROW_HASH: pa.array(self.hashes(span))})


@dataclass(eq=False)
class _Rule:
    """What decides a row's side. Loading a state may change it for both sides: see ``loading/splits.py``."""

    by: tuple[str, ...] | None


# A program may call ``holdout`` once for each side, so equal calls on the same data share their rule.
_rules: WeakValueDictionary[object, _Rule] = WeakValueDictionary()


@dataclass(frozen=True)
class Holdout(RowStage):
    fraction: float
    seed: int
    held: bool
    earlier: int  # How many holdouts the rows have been through.
    rule: _Rule
    # For the held side. It gets the hashes that another seed would hold out of a span, and whether this one holds any.
    check: Callable[[np.ndarray, bool], None] | None = field(default=None, compare=False)
    verb = "holdout"
    one_to_one = False
    is_light = True
    makes = ()

    @classmethod
    def sides(cls, node: Node, fraction: float, seed: int, by: str | Sequence[str] | None) -> tuple["Holdout", ...]:
        """The stage for the rest, and that for the rows held out."""
        if node.traits.packed or any(isinstance(stage, PackStage) for stage in stages_of(node)):
            raise holdout_after_pack()
        fraction, seed = share("fraction", fraction), whole_number("seed", seed, None)
        paths, earlier = checked_by(cls.verb, by, node.traits), node.traits.holdouts
        data = tuple(source.reader.fingerprint for source in sources_of(node).values())
        rule = _rules.setdefault((data, fraction, seed, earlier, paths), _Rule(paths))
        return cls(fraction, seed, False, earlier, rule), cls(fraction, seed, True, earlier, rule)

    @property
    def needs_identities(self) -> bool:  # type: ignore[override]
        return self.rule.by == BY_ORIGIN

    @property
    def columns(self) -> tuple[str, ...]:
        """The paths that it hashes itself. Whole rows are hashed before any value is computed, by ``HashRows``."""
        return () if self.rule.by is None or self.needs_identities else self.rule.by

    def arguments(self) -> Mapping[str, object]:
        side, by = "held" if self.held else "rest", self.rule.by and list(self.rule.by)
        return {"fraction": self.fraction, "seed": self.seed, "side": side, "by": by}

    def output_size(self, before: Size) -> Size:
        return before.of_rows(before.rows * (self.fraction if self.held else 1 - self.fraction))

    def traits(self, before: Traits) -> Traits:
        return replace(before, holdouts=before.holdouts + 1)

    def needs(self, wanted: Wanted) -> Wanted:
        return HashRows(self.columns).needs(wanted)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        if self.columns:
            hashes = HashRows(self.columns).hashes(span)
        elif (name := IDENTITY if self.needs_identities else ROW_HASH) in span.columns:
            hashes = np.asarray(span.columns[name], np.uint64)
        else:
            raise NoRowAtFault("A state with another validation split was loaded during this loop. Begin it again.")
        held = uniform(scramble(derive("holdout", self.seed, self.earlier), hashes)) < self.fraction
        if self.check is not None and self.held:
            self.check(hashes[uniform(scramble(derive("another seed"), hashes)) < self.fraction], bool(held.any()))
        return span.take(np.flatnonzero(held == self.held))
