"""What stages count and point out while they work."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from streamds.errors import notice

# A key in ``Counters.counts``, for the rows on which a stage that usually releases the GIL had to run Python.
ROWS_IN_PYTHON = "\0rows in Python"


@dataclass
class Counters:
    """What stages report while they work. It ends up in ``Loader.stats``."""

    counts: Counter[str] = field(default_factory=Counter)
    facts: dict[str, str] = field(default_factory=dict)
    notices: dict[str, str] = field(default_factory=dict)  # Each is shown once, the first time it is reported.
    seconds: dict[str, float] = field(default_factory=dict)  # By verb; filled in by pipelines and flows.
    _announced: set[str] = field(default_factory=set)

    def count(self, name: str, amount: int | np.integer, notice: str | None = None) -> None:
        self.counts[name] += int(amount)
        if amount and notice:
            self.notices.setdefault(name, notice)

    def spend(self, verb: str, seconds: float) -> None:
        self.seconds[verb] = self.seconds.get(verb, 0.0) + seconds

    def add(self, other: "Counters") -> None:
        self.counts.update(other.counts)
        self.facts.update(other.facts)
        for name, text in other.notices.items():
            self.notices.setdefault(name, text)
        for verb, seconds in other.seconds.items():
            self.spend(verb, seconds)

    def skip_notices_of(self, other: "Counters") -> None:
        """Never show the notices that ``other`` has shown."""
        self._announced |= other._announced

    def announce(self) -> None:
        """Show the notices that have not been shown yet."""
        for name in self.notices.keys() - self._announced:
            self._announced.add(name)
            notice(self.notices[name])
