"""Processes that want the same work done take turns, so that all but the first find it finished."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from streamds.concurrency.waiting import Wait

_LONGEST_WAIT = 3600.0  # A holder that is suspended, not dead, must not hold up the others for ever.


@contextmanager
def taking_turns(path: str, work: str) -> Iterator[bool]:
    """Holds the lock file at ``path``, and tells whether it had to wait. ``work`` is what a notice calls the work.

    The lock only saves work. Where it cannot be had, as on a read-only disk, the caller goes on without it.
    """
    from filelock import FileLock, Timeout  # Importing it takes tens of milliseconds.

    lock, waited = FileLock(path), False
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            try:
                stack.enter_context(lock.acquire(0))
            except Timeout:  # Only now is a thread started to watch the wait, which keeps workers from being forked.
                with Wait(lambda long: f"Waiting for another process, which has been {work} for {long}."):
                    stack.enter_context(lock.acquire(_LONGEST_WAIT))
                waited = True
        try:
            yield waited
        finally:
            if lock.is_locked:
                with suppress(OSError):  # Whoever waits opens the path anew at each try.
                    os.unlink(path)
