"""``Profile``: the figures of a stream, and the page that shows them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from streamds.display.terminal import count, percent
from streamds.inspection.forecast import Forecast
from streamds.inspection.lengths import Lengths
from streamds.inspection.page import Field, Fields, Note, Page, PageBlock, PageSection, Table

_MOST_LABELS = 20


@dataclass(repr=False)
class Profile(Page):
    """What ``stream.profile()`` returns. Print it, write ``to_html()`` to a file, or read its figures."""

    rows: int = 0  # That were looked at, before packing.
    tokens: int = 0  # In them, without padding.
    sampled: bool = False
    lengths: list[Lengths] = field(default_factory=list)
    labels: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)  # By task, column and class.
    tasks: dict[str, dict[str, float]] = field(default_factory=dict)  # Shares: asked for, of rows and of tokens.
    padding: float | None = None  # The share of positions, if the stream is packed or batched.
    counts: dict[str, int] = field(default_factory=dict)  # What stages cut or dropped, named as in ``Loader.stats``.
    seconds: dict[str, float] = field(default_factory=dict)  # By stage, in one process.
    recipe: list[Field] = field(default_factory=list)
    plan: Forecast | None = None  # ``streamds stats`` adds one.

    _side_by_side = True

    @property
    def bottleneck(self) -> str | None:
        return max(self.seconds, key=self.seconds.__getitem__, default=None)

    def to_dict(self) -> dict[str, Any]:
        """The figures as JSON values: ``json.dumps(profile.to_dict())``."""
        names = ("rows", "tokens", "sampled", "labels", "tasks", "padding", "counts", "seconds", "bottleneck")
        figures = {name: getattr(self, name) for name in names} | {"lengths": [each.to_dict() for each in self.lengths]}
        return figures if self.plan is None else figures | {"plan": self.plan.to_dict()}

    def _content(self) -> tuple[str, Iterator[PageBlock]]:
        title = f"Profile of {'a sample of' if self.sampled else 'all'} {count(self.rows, 'row')}"
        return title + (f", {count(self.tokens, 'token')}" if self.tokens else ""), self._blocks()

    def _blocks(self) -> Iterator[PageBlock]:
        if self.sampled:
            yield Note(
                "These figures are estimates. Lengths and labels are from shuffled rows, the rest from the first rows. "
                "For the whole epoch, set sample to None (on the command line, to all)."
            )
        for each in self.lengths:
            yield PageSection(f"{_of(each.task, each.name)}: {each.unit}", each.blocks())
        for task, columns in self.labels.items():
            for name, counts in columns.items():
                yield PageSection(f"{_of(task, name)}: balance", list(_balance(counts)))
        if self.tasks:
            yield PageSection("Task shares", [self._task_table()])
        if self.plan is not None:
            yield PageSection(self.plan.title, list(self.plan.blocks()))
        if self.padding is not None or self.counts:
            rows = [] if self.padding is None else [["padding", percent(self.padding)]]
            rows += [[name.replace("_", " "), f"{number:,}"] for name, number in self.counts.items()]
            yield PageSection("Padding and losses", [Table(["in this recipe", ""], rows, [1])])
        if self.rows and (total := sum(self.seconds.values())):
            yield PageSection("Time, in one process", list(self._times(total)))
        yield PageSection("Recipe", [Fields(self.recipe)])

    def _task_table(self) -> Table:
        kinds = ["asked", "rows", "tokens"] if self.tokens else ["asked", "rows"]
        rows = [[task, *(percent(shares[kind]) for kind in kinds)] for task, shares in self.tasks.items()]
        return Table(["task", *kinds], rows, range(1, 4), [shares[kinds[-1]] for shares in self.tasks.values()])

    def _times(self, total: float) -> Iterator[PageBlock]:
        rows = [[verb, f"{1e6 * each / self.rows:,.1f}", percent(each / total)] for verb, each in self.seconds.items()]
        yield Table(["stage", "µs a row", "share"], rows, [1, 2], [each / total for each in self.seconds.values()])
        yield Note(f"{self.rows / total:,.0f} rows a second. The bottleneck is {self.bottleneck}.")


def _of(task: str, name: str) -> str:
    return f"{task} / {name}" if task else name


def _balance(counts: dict[str, int]) -> Iterator[PageBlock]:
    total, shown = sum(counts.values()), list(counts.items())[:_MOST_LABELS]
    rows = [[name, f"{number:,}", percent(number / total)] for name, number in shown]
    yield Table(["value", "count", "share"], rows, [1, 2], [number / total for _, number in shown])
    if len(counts) > len(shown):
        yield Note(f"... and {len(counts) - len(shown):,} more, down to a count of {min(counts.values()):,}.")
