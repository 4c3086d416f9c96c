"""Locks and caches that a forked child can use.

A fork copies every lock as it is, but none of the other threads. So a lock that another thread held stays held in the
child for ever. Loaders fork while other loaders read ahead, and so do users, so the whole package takes its locks from
here. Ruff refuses the standard library's.
"""

import _imp
import _thread
import contextlib
import io
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
Lock = _thread.LockType

_IMPORT_SECONDS = 20.0  # How long a fork waits for an import in another thread.

# A fork waits for this lock, so the child never sees what it guards half-changed. Hold it only for a few statements
# that neither wait nor take another lock.
brief_lock = threading.RLock()

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_endless_imports: set[str] = set()  # Such as a module that trains as it is imported. Forks wait for each only once.


def new_lock() -> Lock:
    """A lock that is free in a forked child. What it guards must be of use there in any state, or not be used."""
    lock = threading.Lock()
    _locks.add(lock)
    return lock


class cached_property(Generic[T]):
    """``functools.cached_property`` without the lock that it has on Python 3.11. Racing threads get the same value."""

    def __init__(self, compute: Callable[..., T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]  # Only tools that inspect a class ask this way.
        return vars(instance).setdefault(self._name, self._compute(instance))


def free_output_streams() -> None:
    """In a new worker: give standard output and the logs new buffers, since a buffer has a lock that a fork copies."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    logs = [getattr(handler, "stream", None) for logger in loggers for handler in getattr(logger, "handlers", ())]
    for stream in (sys.stdout, sys.stderr, *logs):
        if isinstance(buffer := getattr(stream, "buffer", None), io.BufferedWriter):
            with contextlib.suppress(ValueError):  # It is closed.
                io.BufferedWriter.__init__(buffer, buffer.raw)


def _imports_of_other_threads() -> set[str]:
    locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    alive = {name: lock for name, reference in list(locks.items()) if (lock := reference()) is not None}
    return {name for name, lock in alive.items() if lock.owner not in (None, threading.get_ident())}


def _before_fork() -> None:
    # A module that is half imported stays locked in the child. No import can begin while the global lock is held.
    deadline = time.monotonic() + _IMPORT_SECONDS
    _imp.acquire_lock()
    while importing := _imports_of_other_threads() - _endless_imports:
        if time.monotonic() > deadline:
            _endless_imports.update(importing)
        _imp.release_lock()
        try:
            time.sleep(0.005)
        finally:
            _imp.acquire_lock()
    brief_lock.acquire()


def _after_fork() -> None:
    _imp.release_lock()
    brief_lock.release()


def _in_child() -> None:
    for lock in _locks:
        if lock.locked():
            lock._at_fork_reinit()  # type: ignore[attr-defined]  # The standard library's own way, which has no stub.
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
