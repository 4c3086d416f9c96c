"""What a suite found: tables, targets and the figures that other suites and the chart use."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from .harness import Best


@dataclass
class Target:
    name: str
    value: float
    bound: float
    is_floor: bool
    unit: str
    is_listed: bool = True  # False if the report's tables give the figure already.

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.is_floor else self.value <= self.bound

    @property
    def shown(self) -> str:
        return f"{figure(self.value)}{self.unit}"

    @property
    def goal(self) -> str:
        return f"at {'least' if self.is_floor else 'most'} {self.bound:g}{self.unit}"


@dataclass
class Report:
    title: str
    blocks: list[str] = field(default_factory=list)  # Markdown.
    targets: list[Target] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    losses: list[list[str]] = field(default_factory=list)  # Each workload that streamds loses, and to which sides.
    races: list[list[str]] = field(default_factory=list)  # Each workload, and streamds beside the fastest other side.
    machine: str = ""

    def table(self, header: Sequence[str], rows: Sequence[Sequence]) -> None:
        self.blocks.append(table(header, rows))

    def ranking(self, unit: str, results: Mapping[str, Best], case: str = "") -> None:
        ours, ranked = results["streamds"].rate, sorted(results.items(), key=lambda entry: -entry[1].rate)
        workload = f"{self.title}: {case.lower()}" if case else self.title
        if faster := [name for name, best in ranked if best.rate > ours]:
            self.losses.append([workload, "; ".join(faster)])
        rival, theirs = next(entry for entry in ranked if entry[0] != "streamds")
        speed = f"{figure(ours)} {unit if unit.isupper() else unit.lower()}/s{_mark(results['streamds'])}"
        self.races.append([workload, speed, rival + _mark(theirs), ratio(ours / theirs.rate)])
        rows = [
            [name, figure(best.rate) + _mark(best), _spread(best), best.workers, ratio(ours / best.rate)]
            for name, best in ranked
        ]
        self.table(["Side", f"{unit}/s", "Spread", "Workers", "streamds over it"], rows)

    def at_least(self, name: str, value: float, bound: float, unit: str = "×", is_listed: bool = True) -> None:
        self.targets.append(Target(name, value, bound, True, unit, is_listed))

    def at_most(self, name: str, value: float, bound: float, unit: str = "×", is_listed: bool = True) -> None:
        self.targets.append(Target(name, value, bound, False, unit, is_listed))

    def markdown(self) -> str:
        """The results, each once and with no target."""
        rows = [[each.name, each.shown] for each in self.targets if each.is_listed]
        return "\n\n".join([*self.blocks, table(["Measure", "Result"], rows)] if rows else self.blocks)

    def save(self, path: Path, machine: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self) | {"machine": machine}, indent=1))

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        return cls(**saved | {"targets": [Target(**target) for target in saved["targets"]]})


def _mark(best: Best) -> str:
    """A dagger marks a speed that was reckoned from the beginning of an epoch."""
    return "" if best.whole else " †"


def _spread(best: Best) -> str:
    if len(best.rates) < 2:
        return "1 run"
    deviation = statistics.median(abs(rate - best.rate) for rate in best.rates)
    return f"±{deviation / best.rate:.0%} in {len(best.rates)}"


def ratio(value: float) -> str:
    return f"{figure(value)}×"


def figure(value: float) -> str:
    """Three significant digits, as in 1.25, 304k and 11.2M."""
    value = float(f"{value:.3g}")
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e3 if suffix == 'k' else size):g}{suffix}"
    return f"{value:,.10f}".rstrip("0").rstrip(".")


def table(header: Sequence[str], rows: Sequence[Sequence]) -> str:
    lines = [[figure(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
