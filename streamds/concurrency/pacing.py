"""Letting a training loop keep the GIL while it launches operations.

Each operation of a model lets go of the GIL, and then has to win it back from any thread that works ahead. A step also
has stretches in which its thread only waits, as for a backward pass on a GPU. So threads that work ahead pause while
the loop's thread is running, unless that would leave the loop without its next batch.
"""

import os
import threading
import time
from contextlib import suppress
from typing import NamedTuple

AWAY_SECONDS = 0.004  # A loop that comes back sooner does little but read.
_GLANCE, _PAUSE = 0.0005, 0.002  # In seconds: how long the loop's thread is watched, and how long a finding holds.
_MOST_BUSY = 0.8  # A loop that runs for more of its time leaves too little to work in.
_PACED_SECONDS = 2.0  # After so long the loop may be over, and other work must not be held up.


class _Absence(NamedTuple):
    """The loop since it last took something from a loader."""

    thread: int
    clock: int  # Of that thread's CPU time.
    began: float
    worked: float  # What that clock showed then.


class Pacer:
    """Threads share it with no lock. At worst one pauses or works when it should not."""

    def __init__(self) -> None:
        self._absence: _Absence | None = None
        self._pace_until = self._hurry_until = self._free_until = 0.0

    @property
    def is_pacing(self) -> bool:
        """Whether there is a loop to give way to, and enough is ready for it."""
        return self._hurry_until < time.monotonic() < self._pace_until

    def loop_enters(self) -> None:
        absence, self._absence = self._absence, None
        if absence is None or absence.thread != threading.get_ident():
            return
        if (away := time.monotonic() - absence.began) > AWAY_SECONDS:
            has_pauses = time.thread_time() - absence.worked < _MOST_BUSY * away
            self._pace_until = time.monotonic() + _PACED_SECONDS * has_pauses

    def loop_leaves(self, hurry: float) -> None:
        """``hurry`` is for how many seconds work must not pause, since nothing more is ready."""
        thread, now = threading.get_ident(), time.monotonic()
        self._hurry_until, self._free_until = max(self._hurry_until, now + hurry), now + AWAY_SECONDS
        if hasattr(time, "pthread_getcpuclockid"):  # macOS lacks it.
            self._absence = _Absence(thread, time.pthread_getcpuclockid(thread), now, time.thread_time())

    def give_way(self) -> None:
        """Returns once the loop's thread waits for something. Call it before a stretch of work that needs the GIL."""
        while self.is_pacing and time.monotonic() > self._free_until:
            if (absence := self._absence) is None or absence.thread == threading.get_ident():
                return
            with suppress(OSError):  # The thread has ended.
                before = time.clock_gettime(absence.clock)
                time.sleep(_GLANCE)
                if time.clock_gettime(absence.clock) != before:
                    time.sleep(_PAUSE)
                    continue
            self._free_until = time.monotonic() + _PAUSE
            return


pacer = Pacer()
os.register_at_fork(after_in_child=pacer.__init__)  # type: ignore[misc]
