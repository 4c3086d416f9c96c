"""A conversion's tasks on a Ray cluster."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from streamds.errors import StreamdsError, needs_extra
from streamds.ingest.files import Interrupted
from streamds.ingest.runners import TaskRunner

try:
    import ray
except ImportError:
    raise StreamdsError(needs_extra("The ray engine", "ray")) from None

T = TypeVar("T")


class _RayJob(NamedTuple):
    reference: "ray.ObjectRef"

    def done(self) -> bool:
        return bool(ray.wait([self.reference], timeout=0)[0])

    def result(self) -> Any:
        try:
            error, value = ray.get(self.reference)
        except Exception as failure:
            advice = "Does every node have this version of streamds?"
            raise Interrupted(f"A task failed on Ray. {advice}\n{failure}") from None
        if error is not None:
            raise error
        return value

    def cancel(self) -> None:
        """The runner does that as it closes, while it is still joined to the cluster."""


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
        self._running: list[ray.ObjectRef] = []

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._workers or max(int(ray.cluster_resources().get("CPU", 0)), 1)

    def submit(self, task: Callable[[], T]) -> _RayJob:
        # Tasks that wait are what makes an autoscaler add machines.
        if len(self._running) >= (self._workers or 2 * self.size):
            self._running = ray.wait(self._running)[1]
        self._running.append(self._remote.remote(task))
        return _RayJob(self._running[-1])

    def close(self) -> None:
        for reference in self._running:
            ray.cancel(reference, force=True)  # A task that has ended is left alone.
        if self._joined_here:
            ray.shutdown()


def _call(task: Callable[[], T]) -> tuple[StreamdsError | None, T | None]:
    try:
        return None, task()
    except StreamdsError as error:  # Ray would wrap it in a traceback.
        return error, None
