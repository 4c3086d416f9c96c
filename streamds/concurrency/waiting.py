"""Waits that say what they are for.

A thread that waits cannot speak, so one other thread watches all of a process's waits. It lives only while there are
any, and a moment longer.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Self

from streamds.concurrency.forking import brief_lock
from streamds.errors import notice

NOTICE_SECONDS = 30.0  # The first notice. Each later one comes when the wait has doubled.
_TICK_SECONDS = 0.25
# Python acts on a signal only between calls. One that comes just before a blocking call would wait for that to end, so
# the loop's thread blocks no longer than this at a time.
SIGNAL_SECONDS = 0.25

_waits: set["Wait"] = set()
_is_watched = False


class Wait:
    """A context that gives a notice if it lasts long, and calls ``give_up`` from another thread after ``timeout``.

    Args:
        describe: Gives the notice, from the words for how long it has been.
        is_vague: It only knows that something is slow, so it keeps quiet while a wait that knows more is as old.
        give_up: Is told the seconds, and says whether it has ended the wait. If not, it is asked again.
    """

    def __init__(
        self,
        describe: Callable[[str], str],
        is_vague: bool = False,
        timeout: float | None = None,
        give_up: Callable[[float], bool] = lambda waited: True,
    ) -> None:
        self._describe, self._is_vague, self._timeout, self._give_up = describe, is_vague, timeout, give_up

    def __enter__(self) -> Self:
        global _is_watched
        self._began, self._notice_at = time.monotonic(), NOTICE_SECONDS
        try:
            with brief_lock:
                _waits.add(self)
                is_watched, _is_watched = _is_watched, True
            if not is_watched:
                threading.Thread(target=_watch, name="streamds-background", daemon=True).start()
        except BaseException:  # Such as Ctrl-C. A second watcher would do no harm, but a missing one would.
            _waits.discard(self)
            _is_watched = False
            raise
        return self

    def __exit__(self, *_: object) -> None:
        _waits.discard(self)

    def _look(self, others: list["Wait"]) -> None:
        now = time.monotonic()
        waited = now - self._began
        if waited >= self._notice_at:
            self._notice_at = 2 * waited
            explained = any(not other._is_vague and now - other._began > NOTICE_SECONDS / 2 for other in others)
            if not (self._is_vague and explained):
                notice(self._describe(f"{waited:.0f} s"))
        if self._timeout is not None and waited >= self._timeout and self in _waits and self._give_up(waited):
            self._timeout = None


def _watch() -> None:
    global _is_watched
    while True:
        time.sleep(_TICK_SECONDS)
        with brief_lock:
            waits = list(_waits)
            if not waits:
                _is_watched = False
                return
        for wait in waits:
            try:
                wait._look(waits)
            except Exception as error:  # What it describes may change under it. The other waits still need watching.
                notice(f"A long wait could not be described ({type(error).__name__}: {error}).")


def _forget() -> None:
    global _is_watched
    _waits.clear()
    _is_watched = False


os.register_at_fork(after_in_child=_forget)


def where_thread_stands(thread: int, frames: int = 4) -> str:
    """The innermost calls of a thread of this process, one a line."""
    frame = sys._current_frames().get(thread)
    calls = traceback.StackSummary.extract(traceback.walk_stack(frame), limit=frames) if frame else []
    return "\n".join(f'  File "{call.filename}", line {call.lineno} in {call.name}' for call in calls)
