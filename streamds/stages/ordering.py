"""The stages that decide which rows come, and when. They only hold arguments: the planner turns them into order."""

from dataclasses import dataclass
from typing import Any

from streamds.recipe.stage import Stage


@dataclass(frozen=True)
class Shuffle(Stage):
    buffer: int
    unit: str  # "rows" or "bytes"
    seed: int
    verb = "shuffle"

    def arguments(self) -> dict[str, Any]:
        return {"buffer": self.buffer if self.unit == "rows" else f"{self.buffer}B", "seed": self.seed}


@dataclass(frozen=True)
class Take(Stage):
    count: int
    verb = "take"

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}


@dataclass(frozen=True)
class Skip(Stage):
    count: int
    verb = "skip"

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}


@dataclass(frozen=True)
class Repeat(Stage):
    times: int | None
    verb = "repeat"

    def arguments(self) -> dict[str, Any]:
        return {} if self.times is None else {"times": self.times}
