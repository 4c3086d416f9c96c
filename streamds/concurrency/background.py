"""Work done in a thread beside the training loop."""

import atexit
import threading
import time
from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

T = TypeVar("T")


class BackgroundTask(Generic[T]):
    """A task in a thread of its own. It is given an event that tells it to stop."""

    running: ClassVar[set["BackgroundTask"]] = set()

    def __init__(self, task: Callable[[threading.Event], T], stop: threading.Event | None = None) -> None:
        self.stop = stop or threading.Event()
        self._error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, args=(task,), name="streamds-background", daemon=True)
        self.thread.start()

    def result(self) -> T:
        self.thread.join()
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, task: Callable[[threading.Event], T]) -> None:
        self.running.add(self)
        try:
            self._result = task(self.stop)
        except BaseException as error:  # A panic in Rust is no Exception.
            self._error = error
        finally:
            self.running.discard(self)


@atexit.register
def _stop_all() -> None:
    # A thread caught inside Arrow as the interpreter ends can abort the process. One stalled on a socket cannot.
    deadline, tasks = time.monotonic() + 1, list(BackgroundTask.running)
    for task in tasks:
        task.stop.set()
    for task in tasks:
        task.thread.join(max(0.0, deadline - time.monotonic()))
