"""The stages that decide which rows come, and when. They only hold arguments: the planner turns them into order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from streamds.arguments import describe_size
from streamds.recipe.stage import RangeStage, RepeatStage, ShuffleStage, Size
from streamds.recipe.trace import Description


@dataclass(frozen=True)
class Shuffle(ShuffleStage):
    buffer: int
    unit: Literal["rows", "bytes"]
    seed: int
    verb = "shuffle"

    def arguments(self) -> Mapping[str, object]:
        return {"buffer": self.buffer if self.unit == "rows" else f"{self.buffer}B", "seed": self.seed}

    def describe(self) -> Description:
        buffer = self.buffer if self.unit == "rows" else describe_size(self.buffer)
        return Description((), {"buffer": buffer, "seed": self.seed})


@dataclass(frozen=True)
class Take(RangeStage):
    count: int
    verb = "take"

    @property
    def edges(self) -> tuple[int, int | None]:
        return 0, self.count

    def arguments(self) -> Mapping[str, object]:
        return {"count": self.count}

    def output_size(self, before: Size) -> Size:
        return before.at_most(self.count)


@dataclass(frozen=True)
class Skip(RangeStage):
    count: int
    verb = "skip"

    @property
    def edges(self) -> tuple[int, int | None]:
        return self.count, None

    def arguments(self) -> Mapping[str, object]:
        return {"count": self.count}

    def output_size(self, before: Size) -> Size:
        return before if before.is_endless else before.of_rows(max(before.rows - self.count, 0))


@dataclass(frozen=True)
class Repeat(RepeatStage):
    times: int | None
    verb = "repeat"

    def arguments(self) -> Mapping[str, object]:
        return {} if self.times is None else {"times": self.times}

    def describe(self) -> Description:
        return Description(["without end"], {}) if self.times is None else super().describe()

    def output_size(self, before: Size) -> Size:
        return before._replace(is_endless=True) if self.times is None else before.of_rows(before.rows * self.times)
