"""The stages that decide which rows come, and when. They only hold arguments: the planner turns them into order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from streamds.arguments import byte_size, describe_size, whole_number
from streamds.errors import StreamdsError
from streamds.recipe.nodes import Mix, Node, Source, is_mixed, sources_of, stages_of
from streamds.recipe.stage import BatchStage, RangeStage, RepeatStage, RowStage, ShuffleStage, Size
from streamds.recipe.trace import Description

_DEFAULT_BUFFER = 64 << 20


def reordering_verb(node: Node) -> Literal["permute", "shuffle"] | None:
    """The verb that gives a recipe's rows a new order in each epoch, if it has one."""
    if isinstance(node, Source):
        return "permute" if node.selection.varies else None
    if isinstance(node, Mix):
        return next(filter(None, map(reordering_verb, node.parts)), None)
    if isinstance(node.stage, Take) and node.stage.is_sample:
        return None
    return reordering_verb(node.before) or ("shuffle" if isinstance(node.stage, ShuffleStage) else None)


def _multiplies_stored_order(node: Node, is_multiplied: bool = False) -> bool:
    """Whether a stage such as ``flat_map`` gets some source's rows as they are stored, and could get them shuffled.

    Before ``pack`` or ``take`` it could not: they would join or keep other rows.
    """
    if isinstance(node, Source):
        return is_multiplied and not node.selection.varies
    if isinstance(node, Mix):
        return any(_multiplies_stored_order(part, is_multiplied) for part in node.parts)
    multiplies = isinstance(node.stage, RowStage) and node.stage.multiplies
    if isinstance(node.stage, ShuffleStage) or (node.stage.stops_shuffle and not multiplies):
        return False
    return _multiplies_stored_order(node.before, is_multiplied or multiplies)


class Shuffle(ShuffleStage):
    verb = "shuffle"

    @classmethod
    def of(cls, before: Node, buffer: int | str | None, seed: int) -> "Shuffle":
        seed, also_before = whole_number("seed", seed, None), _multiplies_stored_order(before)
        default = cls(_DEFAULT_BUFFER, "bytes", seed, copying="required", also_before=also_before)
        if buffer is None:
            return default
        if isinstance(buffer, str):
            return replace(default, buffer=byte_size("buffer", buffer), copying="wanted")
        return replace(default, buffer=whole_number("buffer", buffer, 1), unit="rows", copying="wanted")

    @property
    def revision(self) -> int:
        return int(self.also_before)

    def arguments(self) -> Mapping[str, object]:
        return {"buffer": self.buffer if self.unit == "rows" else f"{self.buffer}B", "seed": self.seed}

    def describe(self) -> Description:
        buffer = self.buffer if self.unit == "rows" else describe_size(self.buffer)
        return Description((), {"buffer": buffer, "seed": self.seed})


@dataclass(frozen=True)
class Take(RangeStage):
    is_sample: bool = False  # The shuffles before it are then the same in every epoch, so that its rows are.
    verb = "take"

    @classmethod
    def of(cls, before: Node, count: int) -> "Take":
        """After ``batch`` or ``repeat``, a take says how long an epoch is. One that keeps every row samples nothing."""
        count, stages, sources = whole_number("count", count), stages_of(before), sources_of(before).values()
        is_length = any(isinstance(stage, BatchStage | RepeatStage) for stage in stages)
        is_bounded = not is_mixed(before) and not any(stage.stops_shuffle for stage in stages)
        keeps_all = is_bounded and all(source.reader.is_exact and source.count <= count for source in sources)
        return cls(count, reordering_verb(before) is not None and not is_length and not keeps_all)

    @property
    def revision(self) -> int:
        return int(self.is_sample)

    @property
    def edges(self) -> tuple[int, int | None]:
        return 0, self.count

    def output_size(self, before: Size) -> Size:
        return before.at_most(self.count)


class Skip(RangeStage):
    verb = "skip"

    @classmethod
    def of(cls, before: Node, count: int) -> "Skip":
        if verb := reordering_verb(before):
            where = "straight after" if verb == "permute" else "before"
            raise StreamdsError(
                f"This skip after {verb} would skip other rows in each epoch, so held-out rows would leak into "
                f"training. Use holdout(fraction), put skip {where} {verb}, or use Loader.skip to pass over steps."
            )
        return cls(whole_number("count", count))

    @property
    def edges(self) -> tuple[int, int | None]:
        return self.count, None

    def output_size(self, before: Size) -> Size:
        return before if before.is_endless else before.of_rows(max(before.rows - self.count, 0))


@dataclass(frozen=True)
class Repeat(RepeatStage):
    times: int | None
    verb = "repeat"
    records = ("times",)

    def describe(self) -> Description:
        return Description(["without end"], {}) if self.times is None else super().describe()

    def output_size(self, before: Size) -> Size:
        return before._replace(is_endless=True) if self.times is None else before.of_rows(before.rows * self.times)
