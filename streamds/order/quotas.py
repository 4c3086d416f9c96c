"""How many rows each source gives to a mixture, and in which order the sources take their turns."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from math import inf
from typing import Literal, TypeVar

import numpy as np

from streamds.columns.ragged import ranges
from streamds.errors import StreamdsError

ENDLESS = 1 << 62  # A count that is never reached.
_MOST_ROWS = 1 << 52  # Beyond this, a float cannot tell one draw's time from the next.

Time = TypeVar("Time", bound=float | Fraction)


def mixture_end(first_passes: Iterable[Time], until: Literal["all", "first"]) -> Time:
    """When a weighted mixture ends, given when each task ends its first pass. An endless task's time is infinite."""
    return max(first_passes) if until == "all" else min(first_passes)


def quotas(counts: Sequence[int], weights: Sequence[float] | None, until: Literal["all", "first"]) -> list[int]:
    """Rows per source in one pass over a mixture. Weights are positive; exact fractions keep rounding out of it.

    Sources of 10 and 100 rows with weights 1 and 2 give 50 and 100 rows until "all", and 10 and 20 until "first".
    """
    if weights is None:
        return list(counts)
    shares = [Fraction(weight) for weight in weights]
    ends = (count / share if count < ENDLESS else inf for count, share in zip(counts, shares, strict=True))
    if (end := mixture_end(ends, until)) == inf:
        return [ENDLESS] * len(counts)
    if end * sum(shares) > _MOST_ROWS:
        raise StreamdsError(
            f"With the weights {list(weights)}, a full pass over every task would take over {_MOST_ROWS:.0e} rows. "
            'Even them out, give a task 0 to leave it out, or use until="first".'
        )
    return [round(end * share) for share in shares]


class Schedule:
    """Sources in turn, evenly spread: draw d of a source comes at time (d + 1/2) / rate, ties in source order."""

    def __init__(self, quotas: Sequence[int], weights: Sequence[float] | None = None) -> None:
        self.length = min(sum(quotas), ENDLESS)
        self._quotas = np.array(quotas, np.int64)
        rates = np.array(weights if self.length == ENDLESS else quotas, np.float64)
        self._total_rate = float(sum(rates.tolist())) or 1.0
        self._rates = np.where(rates > 0, rates, 1.0)

    def counts_before(self, position: int) -> np.ndarray:
        """How many draws each source has had among the first ``position``."""
        return self.between(position, position)[0]

    def between(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Each source's draws before ``start``, and whose turn it is at each position from there to ``stop``."""
        margin = len(self._rates) + 1  # Each source's count is within one of its exact share.
        first = self._drawn_by((start - margin) / self._total_rate)
        counts = self._drawn_by((stop + margin) / self._total_rate) - first
        sources = np.repeat(np.arange(len(counts)), counts)
        turns = sources[np.argsort((ranges(first, counts) + 0.5) / self._rates[sources], kind="stable")]
        early = start - int(first.sum())
        return first + np.bincount(turns[:early], minlength=len(first)), turns[early : early + stop - start]

    def _drawn_by(self, time: float) -> np.ndarray:
        # The estimate is put right by the very division that orders the draws, so the two never disagree.
        counts = np.ceil(time * self._rates - 0.5).astype(np.int64)
        counts -= (counts - 0.5) / self._rates >= time
        counts += (counts + 0.5) / self._rates < time
        return np.clip(counts, 0, self._quotas)
