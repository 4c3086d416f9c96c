"""The stages that decide which rows come, and when. They only hold arguments: the planner turns them into order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Literal, ParamSpec, TypeVar

from streamds.arguments import byte_size, describe_size, whole_number
from streamds.errors import StreamdsError, notice
from streamds.recipe.nodes import Node, sources_of, stages_of
from streamds.recipe.stage import RangeStage, RepeatStage, ShuffleStage, Size
from streamds.recipe.trace import Description

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_SMALL_BUFFER = 10_000  # Below this, a number that is not in whole thousands looks like a seed.


def points_out_seeds(shuffle: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wraps ``Stream.shuffle``. Hugging Face's takes the seed first, so ``shuffle(42)`` is probably a slip."""

    @wraps(shuffle)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        buffer = arguments[1] if len(arguments) == 2 and not keywords else None
        if isinstance(buffer, int) and buffer < _SMALL_BUFFER and (buffer == 0 or buffer % 1000):
            notice(
                f"shuffle({buffer}) asks for a buffer of {buffer} rows, which mixes little. For a seed, write "
                f"shuffle(seed={buffer}); if the buffer is meant, write shuffle(buffer={buffer})."
            )
        return shuffle(*arguments, **keywords)

    return checked


def reordering_verb(node: Node) -> Literal["permute", "shuffle"] | None:
    """The verb that gives a recipe's rows a new order in each epoch, if it has one."""
    if any(source.selection.varies for source in sources_of(node).values()):
        return "permute"
    return "shuffle" if any(isinstance(stage, ShuffleStage) for stage in stages_of(node)) else None


class Shuffle(ShuffleStage):
    verb = "shuffle"

    @classmethod
    def of(cls, buffer: int | str, seed: int) -> "Shuffle":
        seed = whole_number("seed", seed, None)
        if isinstance(buffer, str):
            return cls(byte_size("buffer", buffer), "bytes", seed)
        return cls(whole_number("buffer", buffer, 1), "rows", seed)

    def arguments(self) -> Mapping[str, object]:
        return {"buffer": self.buffer if self.unit == "rows" else f"{self.buffer}B", "seed": self.seed}

    def describe(self) -> Description:
        buffer = self.buffer if self.unit == "rows" else describe_size(self.buffer)
        return Description((), {"buffer": buffer, "seed": self.seed})


class Take(RangeStage):
    verb = "take"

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
