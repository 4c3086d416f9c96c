"""The stages that only the planner's passes put into a recipe, and that become flows. No state records them."""

from dataclasses import dataclass

from streamds.order.windows import Fixed
from streamds.recipe.stage import BatchStage, RowStage, ShuffleStage, Size, Stage, Wanted


@dataclass(frozen=True)
class SourceScan(Stage):
    """What the reader of the source just before it does by itself: it skips the first rows, and shuffles the rest."""

    skipped: int = 0
    shuffles: tuple[ShuffleStage, ...] = ()
    fixed: Fixed = ""
    share: float = 1.0  # Its mean share of the mixtures around it.
    is_capped: bool = False
    is_drawn: bool = False  # All lanes of a mixture draw from it alike, so each needs a like part of it.
    is_filtered: bool = False  # A later stage decides how many rows each stored one gives.

    def output_size(self, before: Size) -> Size:
        return before.of_rows(max(before.rows - self.skipped, 0))


@dataclass(frozen=True)
class ShuffleGroups(Stage):
    """A shuffle that cannot be done by a source's reader. It reorders so many rows at a time."""

    rows: int
    seeds: tuple[int, ...]
    pass_rows: int | None = None  # No group is larger than a lane's share of so many, so that it holds no copies.
    fixed: Fixed = ""


@dataclass(frozen=True)
class Cap(Stage):
    """A mixture's limit on one pass over a task."""

    rows: int


@dataclass(frozen=True)
class Finish(Stage):
    """Runs a stage whose output is very large on one batch at a time or, if there are none, on one row."""

    stage: RowStage

    def needs(self, wanted: Wanted) -> Wanted:
        return self.stage.needs(wanted)


@dataclass(frozen=True)
class FormBatches(Stage):
    """Decides which rows share a batch. ``batching`` itself comes later in the recipe, and only pads them."""

    batching: BatchStage

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | self.batching.keys
