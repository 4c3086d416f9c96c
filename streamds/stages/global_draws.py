"""Seeding Python's, NumPy's and torch's global generators for each row that a user's function sees.

Seeding costs more than many functions do. So a generator is seeded only once a function has been seen to move it, and
the rows on which that was found out are run again. No result depends on when that happens.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np

Result = TypeVar("Result")

# Whoever runs a stage sets this. It is safe only where no other thread draws from the generators meanwhile.
seeds_globals = ContextVar("seeds_globals", default=False)


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def _generators() -> dict[str, _Generator]:
    found = {
        "python": _Generator(random.seed, random.getstate, random.setstate),
        # These two take 32 bits of a seed. They would give the same numbers if they took the same ones.
        "numpy": _Generator(lambda key: np.random.seed(key >> 32), np.random.get_state, np.random.set_state),
    }
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "get_rng_state"):
        own = torch.default_generator
        found["torch"] = _Generator(
            own.manual_seed, lambda: own.get_state().numpy(), lambda state: own.set_state(torch.from_numpy(state))
        )
    return found


def _states() -> dict[str, object]:
    return {name: generator.get_state() for name, generator in _generators().items()}


def _moved(states: dict[str, object]) -> set[str]:
    """The generators that are not in these states."""
    return {name for name, now in _states().items() if pickle.dumps(now) != pickle.dumps(states.get(name))}


class GlobalDraws:
    """What is known of the generators from which one stage's functions draw."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._is_probed = False

    def run(self, keys: np.ndarray, work: Callable[[Iterator[None]], Result]) -> Result:
        """Call ``work``, which takes an item of its iterator before each row. The generators end as they began."""
        if not seeds_globals.get():
            return work(repeat(None, len(keys)))
        before = _states()
        try:
            while True:
                expected = _states() if self._used else dict(before)
                try:
                    result = work(self._seeding(keys, expected))
                except Exception:
                    if not self._has_learned(expected):  # Else the error may follow from unseeded draws.
                        raise
                else:
                    if not self._has_learned(expected):
                        return result
        finally:
            for name in _moved(before) & before.keys():
                _generators()[name].set_state(before[name])

    def _seeding(self, keys: np.ndarray, expected: dict[str, object]) -> Iterator[None]:
        generators, seeds = _generators(), iter(keys.tolist())
        if not self._is_probed:  # All are seeded for the very first row, so most functions never see a row twice.
            self._is_probed, key = True, next(seeds)
            for generator in generators.values():
                generator.seed(key)
            expected |= _states()
            yield
            self._used |= _moved(expected) & generators.keys()
        used = [generators[name].seed for name in self._used if name in generators]
        for key in seeds:
            for seed in used:
                seed(key)
            yield

    def _has_learned(self, expected: dict[str, object]) -> bool:
        new = _moved(expected) - self._used
        self._used |= new
        return bool(new)
