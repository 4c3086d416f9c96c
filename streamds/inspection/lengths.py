"""The lengths of one field: their figures, and their histogram."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from streamds.display import percent
from streamds.inspection.page import Note, PageBlock, Table, chart

Unit = Literal["tokens", "characters", "items"]

PERCENTILES = (50, 90, 95, 99)
BATCH_SIZES = (8, 32, 128)
_MOST_LIMITS = 5


@dataclass
class Lengths:
    """Lengths before truncation. ``counts`` maps each to the number of values that have it."""

    task: str
    name: str
    unit: Unit
    is_sequence: bool = False  # All of a model's input or target, so that cutting and padding apply to it.
    max_length: int | None = None
    counts: Counter[int] = field(default_factory=Counter)

    def add(self, lengths: np.ndarray) -> None:
        values, counts = np.unique(lengths, return_counts=True)
        self.counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def _arrays(self) -> np.ndarray:
        return np.array(sorted(self.counts.items()), np.int64).T

    @property
    def min(self) -> int:
        return min(self.counts)

    @property
    def max(self) -> int:
        return max(self.counts)

    @property
    def total(self) -> int:
        return sum(length * count for length, count in self.counts.items())

    @property
    def mean(self) -> float:
        return self.total / self.counts.total()

    def percentile(self, percent: float) -> int:
        """The least length that this share of values does not exceed."""
        values, counts = self._arrays()
        return int(values[np.searchsorted(100 * np.cumsum(counts), percent * counts.sum())])

    def at(self, max_length: int) -> dict[str, float]:
        """The shares of rows and of tokens that a limit cuts, and of padding if every row is padded to it."""
        values, counts = self._arrays()
        kept = int(np.minimum(values, max_length) @ counts)
        return {
            "rows_cut": float(counts[values > max_length].sum() / counts.sum()),
            "tokens_cut": 1 - kept / self.total if self.total else 0.0,
            "padding": 1 - kept / (max_length * int(counts.sum())),
        }

    def padding(self, batch_size: int) -> float:
        """The expected share of padding in batches of random rows, each padded to its longest."""
        values, counts = self._arrays()
        values, shares = np.minimum(values, self.max_length or self.max), counts / counts.sum()
        longest = values @ np.diff(np.cumsum(shares) ** batch_size, prepend=0)
        return max(float(1 - values @ shares / longest), 0.0) if longest else 0.0

    def likely_limits(self) -> list[int]:
        """Powers of two from the median to the first that cuts nothing, and the recipe's own."""
        first = max(self.percentile(50) - 1, 7).bit_length()
        powers = [1 << bits for bits in range(first, max((self.max - 1).bit_length(), first) + 1)]
        del powers[_MOST_LIMITS - 1 : -1]
        return sorted({*powers, *filter(None, [self.max_length])})

    def to_dict(self) -> dict[str, object]:
        facts = {name: getattr(self, name) for name in ("task", "name", "unit", "min", "mean", "max")}
        facts |= {"values": self.counts.total(), "percentiles": {str(p): self.percentile(p) for p in PERCENTILES}}
        if self.is_sequence:
            facts["max_length"] = self.max_length
            facts["limits"] = {str(limit): self.at(limit) for limit in self.likely_limits()}
            facts["padding_by_batch_size"] = {str(size): self.padding(size) for size in BATCH_SIZES}
        return facts

    def blocks(self) -> list[PageBlock]:
        figures = [f"{value:,}" for value in (*map(self.percentile, PERCENTILES), self.max, self.counts.total())]
        header = ["min", "mean", "median", "90%", "95%", "99%", "max", "count"]
        blocks: list[PageBlock] = [Table(header, [[f"{self.min:,}", f"{self.mean:,.1f}", *figures]], range(8))]
        blocks += [Histogram(self)] if self.min < self.max else []
        if self.is_sequence and (self.min < self.max or self.max > (self.max_length or self.max)):
            names = {limit: "(yours) " * (limit == self.max_length) + f"{limit:,}" for limit in self.likely_limits()}
            rows = [[name, *map(percent, self.at(limit).values())] for limit, name in names.items()]
            sizes = ", ".join(f"{percent(self.padding(size))} at {size}" for size in BATCH_SIZES)
            blocks.append(Table(["max_length", "rows cut", "tokens cut", "padding if fixed"], rows, range(4)))
            blocks.append(Note(f"Padding by batch size: {sizes}."))
        return blocks


@dataclass(frozen=True)
class Histogram(PageBlock):
    lengths: Lengths

    def _bins(self, most: int) -> tuple[list[int], list[str], np.ndarray]:
        """Each bin's start, name and count. Outliers share the last, or one would squeeze all the rest into a bar."""
        values, counts = self.lengths._arrays()
        low, high = self.lengths.min, self.lengths.percentile(99)
        steps = (step * 10**power for power in range(19) for step in (1, 2, 5))
        step = next(step for step in steps if high // step - low // step < most)
        starts = list(range(low - low % step, high + 1, step))
        names = [f"{start:,}" if step == 1 else f"{start:,}-{start + step - 1:,}" for start in starts]
        if self.lengths.max >= starts[-1] + step:
            starts.append(starts[-1] + step)
            names.append(f"{starts[-1]:,}+")
        return starts, names, np.bincount(np.searchsorted(starts, values, "right") - 1, counts).astype(np.int64)

    def text(self, indent: str) -> str:
        _, names, counts = self._bins(10)
        rows = [(name, percent(count / counts.sum())) for name, count in zip(names, counts.tolist(), strict=True)]
        return Table(("", ""), rows, (0, 1), (counts / counts.max()).tolist()).text(indent) + "\n"

    def html(self) -> str:
        starts, names, counts = self._bins(48)
        left, floor, width = 42, 112, 410 / len(starts)
        step = starts[1] - starts[0] if len(starts) > 1 else 1
        shapes = [
            f'<line x1="{left}" x2="456" y1="{floor}" y2="{floor}"/>',
            f'<text x="{left - 4}" y="20" text-anchor="end">{percent(counts.max() / counts.sum())}</text>',
        ]
        every, limit = next(n for n in (1, 2, 5, 10) if len(starts) <= 9 * n), self.lengths.max_length
        for place, (start, name, count) in enumerate(zip(starts, names, counts.tolist(), strict=True)):
            x, height = left + place * width, max(100 * count / counts.max(), count > 0)
            shapes.append(
                f'<rect class="{"cut" if limit is not None and start > limit else ""}" x="{x:.1f}" '
                f'y="{floor - height:.1f}" width="{width - 1:.1f}" height="{height:.1f}">'
                f"<title>{name} {self.lengths.unit}: {count:,}</title></rect>"
            )
            is_last = place == len(starts) - 1
            if is_last or (start // step % every == 0 and len(starts) - place > every * 0.8):
                label = name if name.endswith("+") else f"{start:,}"
                shapes.append(f'<text x="{x + width / 2:.1f}" y="127" text-anchor="middle">{label}</text>')
        if limit is not None and starts[-1] > limit:
            shapes.append(f'<text x="456" y="20" text-anchor="end">red: cut to {limit:,}</text>')
        return chart(f"Histogram of {self.lengths.name} in {self.lengths.unit}", shapes)
