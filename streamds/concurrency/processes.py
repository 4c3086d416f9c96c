"""The one kind of child process. It answers requests in order, and ends with its parent.

No thread of the parent serves it: the child queues its own requests and replies, so that the only work left on this
side is to copy bytes through a socket when it wants to.

No library's pool is used. Those of ``multiprocessing`` run the user's main script again in each fresh process, and a
script that only converts a file rarely has a ``__main__`` guard. loky needs no guard, but starts an interpreter for
each worker, which takes over a second where a fork takes 20 ms, and it leaves two resource trackers running.
"""

import contextlib
import ctypes
import errno
import gc
import multiprocessing
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any, NoReturn

import numpy as np

from streamds.concurrency.forking import free_output_streams
from streamds.concurrency.messages import Message, ReusedMemory, decode, encode, receive, send
from streamds.concurrency.status import StatusReader, StatusWriter
from streamds.concurrency.waiting import SIGNAL_SECONDS
from streamds.errors import MORE_FILES, NoRowAtFault, StreamdsError

Answer = Callable[[Any, Callable[[str], None]], object]  # From a request, and a way to report a stage, to the reply.

_FRESH_START = (
    "import socket, sys; sys.path[:] = sys.argv[3:]; from streamds.concurrency.processes import _serve; "
    "_serve(*(socket.socket(fileno=int(number)) for number in sys.argv[1:3]), None)"
)

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h. Other C libraries are left as they are.
_IDLE_SECONDS = 0.1

# A child learns of its parent's death from the end of its socket, which no other child may hold open.
_parent_ends: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_parent_ends() -> None:
    for end in list(_parent_ends):
        end.close()


os.register_at_fork(after_in_child=_close_parent_ends)


def may_have_children() -> bool:
    """``multiprocessing`` starts no process from one of its daemons, such as a ``DataLoader``'s worker."""
    return not multiprocessing.current_process().daemon


@dataclass(eq=False)
class Job:
    """A request that was sent to a child. It is kept until the reply comes, in case the child dies."""

    child: "Child"
    request: Message
    about: Any = None  # What the sender wants to know of it later.
    attempts: int = 1
    reply: Message | None = None

    def done(self) -> bool:
        return self.reply is not None

    def result(self) -> Any:
        while self.reply is None:
            self.child.collect()
        error, value = decode(self.reply)  # Beside an error stands its cause, which pickling would drop.
        if error is not None:
            raise error from value
        return value

    def cancel(self) -> None:
        """A request that has been sent is answered all the same."""


class Child:
    """The parent's side of a process that calls ``answer`` on each request. A subclass says what its death means.

    Args:
        context: How to start it. With None it is a fresh interpreter, which does not run the user's main script.
        memory: For the replies, if several children are to share it.
    """

    def __init__(self, answer: Answer, context: BaseContext | None, memory: ReusedMemory | None = None) -> None:
        self._answer, self._context, self._memory = answer, context, memory or ReusedMemory()
        self.jobs: deque[Job] = deque()  # Those with no reply yet.
        self._is_stopped = False  # For good. A thread that still waits for a reply must not replace the process.
        self._start()

    def submit(self, request: object, about: object = None) -> Job:
        self.jobs.append(job := Job(self, encode(request), about))
        self._send(job.request)
        return job

    def fileno(self) -> int:
        """It becomes readable when there is something to ``collect``."""
        return self._socket.fileno()

    def collect(self) -> None:
        """Wait for the oldest job's reply, or for the process to die."""
        with self._waiting():
            readable = select.poll()
            readable.register(self._socket, select.POLLIN)
            while not self._is_stopped and not readable.poll(1000 * SIGNAL_SECONDS):
                pass
            reply = None if self._is_stopped else receive(self._socket, self._memory.allocate)
        self._status.read()
        if reply is not None:
            job = self.jobs.popleft()
            job.request, job.reply = [], reply
        elif self._is_stopped:
            raise StreamdsError("The workers have been stopped.")
        else:
            self._process.join(1)
            code = self._process.exitcode
            if self._is_starting and self._context is not None and code is not None and code >= 0:
                raise _failed_start()
            self._died(f"exit code {code}" if code is None or code >= 0 else signal.Signals(-code).name)

    def _died(self, how: str) -> None:
        """Raise an error, or call ``_replace``."""
        raise NotImplementedError

    def _waiting(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds each wait for the process. Killing the process ends the wait, since its socket closes."""
        return contextlib.nullcontext()

    @property
    def _is_starting(self) -> bool:
        """Whether a process that was not forked has yet to get through its imports."""
        return self._status.stage is None and not self._is_forked

    @property
    def _is_forked(self) -> bool:
        return self._context is not None and self._context.get_start_method() == "fork"

    def _replace(self) -> None:
        """Start another process, and send it the jobs that have no reply."""
        self.jobs[0].attempts += 1
        self._kill()
        self._reap()
        self._start()
        for job in self.jobs:
            self._send(job.request)

    def _start(self) -> None:
        parcel = _Parcel(self._answer)
        try:
            (self._socket, far_end), (status, far_status) = socket.socketpair(), socket.socketpair()
            _parent_ends.update([self._socket, status])
            self._status = StatusReader(status)
            with far_end, far_status:
                for end in (self._socket, far_end):
                    end.setblocking(True)
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
                self._process = _started(self._context, far_end, far_status, parcel)
        except (ConnectionError, EOFError) as error:  # From Python 3.14 on, the fork server runs the main script.
            raise _failed_start() from error
        except OSError as error:
            advice = f"{MORE_FILES}, or use" if error.errno in (errno.EMFILE, errno.ENFILE) else "Use"
            raise NoRowAtFault(f"A worker process cannot be started: {error}. {advice} fewer workers.") from error
        if not self._is_forked:
            with contextlib.suppress(OSError):  # ``collect`` will find it dead.
                send(self._socket, parcel.message or encode(self._answer))

    def _send(self, request: Message) -> None:
        try:
            with self._waiting():
                send(self._socket, request)
        except OSError:
            self._process.join(1)  # It is probably ending already, and its own exit code says more than ours.
            self._process.kill()

    def _kill(self) -> None:
        self._process.kill()
        self._socket.close()
        self._status.channel.close()

    def _reap(self) -> None:
        self._process.join()
        self._process.close()


def stop(children: Collection[Child], owner: int) -> None:
    """End these for good, unless this is a fork of the process ``owner``, which started them."""
    if os.getpid() == owner:
        for child in children:
            child._is_stopped = True
            child._kill()
        for child in children:
            child._reap()


def _failed_start() -> StreamdsError:
    return NoRowAtFault(
        "A worker process ended as it started, and printed its own error. Workers that are not forked run the main "
        'script again, so put what the script does under `if __name__ == "__main__":`. Or use num_workers=0.'
    )


@dataclass
class _Parcel:
    """A forked child inherits ``answer``. The others get it as their first message, lambdas and all.

    It is pickled while ``multiprocessing`` starts the child, since only then can its locks and events be. But it does
    not go through that library's pipe, where a large one would wait for ever on a child that has died.
    """

    answer: Answer
    message: Message | None = None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        try:
            self.message = encode(self.answer)
        except Exception as error:
            raise StreamdsError(
                f"A function of this stream cannot be sent to a worker ({type(error).__name__}: {error}). Open files "
                'and locks inside the function, or use multiprocessing_context="fork" or num_workers=0.'
            ) from error
        return type(None), ()


class _FreshProcess(subprocess.Popen):
    """With the names of a ``multiprocessing.Process``."""

    exitcode = property(subprocess.Popen.poll)

    def join(self, timeout: float | None = None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout)

    def close(self) -> None:
        pass


def _started(context: Any, channel: socket.socket, status: socket.socket, parcel: _Parcel) -> Any:
    if context is None:
        ends = channel.fileno(), status.fileno()
        command = [sys.executable, "-c", _FRESH_START, *map(str, (*ends, *sys.path))]
        return _FreshProcess(command, stdin=subprocess.DEVNULL, pass_fds=ends)
    process = context.Process(target=_serve, args=(channel, status, parcel), daemon=True)
    with warnings.catch_warnings():  # Python counts Arrow's and NumPy's own threads too, which survive a fork.
        warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning)
        process.start()
    return process


def _serve(channel: socket.socket, status_channel: socket.socket, parcel: _Parcel | None) -> NoReturn:
    """A child's life. Threads receive and send, so that neither side waits on a full socket while a job runs."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent stops its children.
    channel.setblocking(True)
    answer = decode(receive(channel) or sys.exit()) if parcel is None else parcel.answer
    _reset_inherited_settings()
    status = StatusWriter(status_channel)
    requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
    replies: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def listen() -> None:
        while (request := receive(channel)) is not None:
            requests.put(request)
        os._exit(0)

    def speak() -> None:
        try:
            while True:
                send(channel, replies.get())
        finally:
            os._exit(0)

    for loop in (listen, speak):
        threading.Thread(target=loop, daemon=True).start()
    while True:
        try:
            reply = _encoded_value(answer(decode(_next_request(requests)), status.report))
        except Exception as error:
            reply = _encoded_error(error)
        for stream in (sys.stdout, sys.stderr):  # Children end by being killed, which flushes nothing.
            if stream is not None:
                stream.flush()
        status.report("")
        replies.put(reply)
        del reply


def _next_request(requests: queue.SimpleQueue[Message]) -> Message:
    """A child keeps the memory that it frees for its next job, unless none comes."""
    with contextlib.suppress(queue.Empty):
        return requests.get(timeout=_IDLE_SECONDS)
    with contextlib.suppress(AttributeError):
        _LIBC.malloc_trim(0)
    return requests.get()


def _encoded_value(value: object) -> Message:
    try:
        return encode((None, value))
    except Exception as error:
        raise StreamdsError(f"A worker cannot send back its result: {type(error).__name__}: {error}") from error


def _encoded_error(error: Exception) -> Message:
    """As much of the error as survives pickling: it and its cause, it alone, or its words."""
    text = "".join(traceback.format_exception(error))
    if error.__cause__ is not None or not isinstance(error, StreamdsError):
        error.add_note(f"In a worker process:\n{text}")
    for cause in (error.__cause__, None):
        with contextlib.suppress(Exception):
            decode(reply := encode((error, cause)))
            return reply
    return encode((StreamdsError(f"A worker process failed:\n{text}"), None))


def _reset_inherited_settings() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.setswitchinterval(0.001)  # The parent waits while ``listen`` waits for the GIL.
    with contextlib.suppress(AttributeError, OSError):  # Else, on waking, it would push the training loop off its core.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(AttributeError):  # Else a third of the time for pixels goes on getting memory back.
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    gc.freeze()  # A collection would touch, and so copy, every page that a forked child shares with its parent.
    free_output_streams()
    # Else forked children would all draw alike from the global generators. Seeding NumPy's would need its lock.
    np.random.set_bit_generator(np.random.MT19937())  # type: ignore[attr-defined]  # The stubs leave it out.
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
        torch.default_generator.seed()
