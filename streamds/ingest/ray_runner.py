"""A conversion's tasks on a Ray cluster."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

from streamds.errors import StreamdsError, needs_extra
from streamds.ingest.files import Interrupted
from streamds.ingest.runners import TaskRunner

try:
    import ray
except ImportError:
    raise StreamdsError(needs_extra("The ray engine", "ray")) from None

T = TypeVar("T")


class RayRunner(TaskRunner):
    """Uses the cluster that this process has joined, else the one at RAY_ADDRESS, else the one on this machine."""

    def __init__(self, workers: int | None) -> None:
        self._joined_here = not ray.is_initialized()
        if self._joined_here:
            try:
                ray.init(address="auto", logging_level="error")
            except ConnectionError:
                raise StreamdsError(
                    "There is no Ray cluster to run on. Set RAY_ADDRESS, start one with `ray start --head`, or call "
                    "ray.init() first. On one machine, the default engine uses all cores already."
                ) from None
        self._workers = workers
        self._remote = ray.remote(_call)
        self._running: dict[Future, ray.ObjectRef] = {}

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._workers or max(int(ray.cluster_resources().get("CPU", 0)), 1)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        # Tasks that wait are what makes an autoscaler add machines.
        if len(self._running) >= (self._workers or 2 * self.size):
            for done in wait(self._running, return_when=FIRST_COMPLETED).done:
                del self._running[done]
        reference = self._remote.remote(task)
        result: Future[T] = Future()
        self._running[result] = reference
        reference.future().add_done_callback(lambda done: _pass_on(done, result))
        return result

    def close(self) -> None:
        for future, reference in self._running.items():
            if not future.done():
                ray.cancel(reference, force=True)
        if self._joined_here:
            ray.shutdown()


def _call(task: Callable[[], T]) -> tuple[StreamdsError | None, T | None]:
    try:
        return None, task()
    except StreamdsError as error:  # Ray would wrap it in a traceback.
        return error, None


def _pass_on(done: Future[tuple[StreamdsError | None, T]], result: Future[T]) -> None:
    try:
        error, value = done.result()
    except BaseException as failure:
        advice = "Does every node have this version of streamds?"
        result.set_exception(Interrupted(f"A task failed on Ray. {advice}\n{failure}"))
    else:
        if error is None:
            result.set_result(value)
        else:
            result.set_exception(error)
