"""What a suite found: tables, targets and the figures that other suites and the chart use."""

import json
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
    losses: list[list[str]] = field(default_factory=list)  # The sides that beat streamds, and by how much.
    machine: str = ""

    def table(self, header: Sequence[str], rows: Sequence[Sequence]) -> None:
        self.blocks.append(table(header, rows))

    def ranking(self, unit: str, results: Mapping[str, Best], case: str = "") -> None:
        ours = results["streamds"].rate
        self.losses += [
            [f"{self.title}: {case.lower()}" if case else self.title, name, f"{figure(best.rate / ours)}×"]
            for name, best in results.items()
            if best.rate > ours
        ]
        rows = [
            [name, figure(best.rate) + ("" if best.whole else " †"), best.workers, f"{figure(ours / best.rate)}×"]
            for name, best in sorted(results.items(), key=lambda entry: -entry[1].rate)
        ]
        self.table(["Side", f"{unit}/s", "Workers", "streamds over it"], rows)

    def at_least(self, name: str, value: float, bound: float, unit: str = "×") -> None:
        self.targets.append(Target(name, value, bound, True, unit))

    def at_most(self, name: str, value: float, bound: float, unit: str = "×") -> None:
        self.targets.append(Target(name, value, bound, False, unit))

    def markdown(self) -> str:
        rows = [[each.name, each.shown, each.goal, "met" if each.met else "**missed**"] for each in self.targets]
        targets = [table(["Measure", "Result", "Target", ""], rows)] if rows else []
        return "\n\n".join([*self.blocks, *targets])

    def save(self, path: Path, machine: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self) | {"machine": machine}, indent=1))

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        return cls(**saved | {"targets": [Target(**target) for target in saved["targets"]]})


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
