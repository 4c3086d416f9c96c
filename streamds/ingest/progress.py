"""A progress bar that costs nothing where nobody would see it."""

import sys


class ProgressBar:
    """Shown on stderr: if ``shown`` is None, only on a terminal or in a notebook, and only after a second."""

    def __init__(self, shown: bool | None, title: str, total: float | None, unit: str = "B") -> None:
        self._bar = None
        if shown or (shown is None and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()))):
            from tqdm import tqdm

            class Bar(tqdm):
                monitor_interval = 0  # Its thread would keep workers from being forked.

            delay = 0 if shown else 1
            self._bar = Bar(desc=title, total=total, unit=unit, unit_scale=True, delay=delay, leave=bool(shown))

    def advance(self, amount: float, total: float | None = None) -> None:
        if self._bar is not None:
            self._bar.total = total or self._bar.total
            self._bar.update(amount)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
