"""What a child process is doing, for when it takes too long.

A child reports each stage that it begins through a socket of its own. On a signal it writes its stack there too,
which works even while C code holds the interpreter.
"""

import contextlib
import faulthandler
import os
import signal
import socket
import time

_STAGE = "\1"  # Begins a line that names the stage. The name is empty between jobs.
_STACK_SIGNAL = signal.SIGURG  # It is ignored by default, so it cannot end a worker that is starting.
_STACK_SECONDS = 1.0
_FRAMES = 4


class StatusWriter:
    """The child's side."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        channel.setblocking(False)
        faulthandler.register(_STACK_SIGNAL, channel.fileno(), all_threads=False)
        self.report("")

    def report(self, stage: str) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(f"\n{_STAGE}{stage}\n".encode())


class StatusReader:
    """The parent's side."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        channel.setblocking(False)
        self.stage: str | None = None  # None until the worker has started, and empty between jobs.

    def read(self) -> list[str]:
        """Take in what the worker has written. Returns the frames of a stack among it."""
        data = b""
        with contextlib.suppress(OSError):
            while more := self.channel.recv(1 << 16):
                data += more
        lines = data.decode(errors="replace").split("\n")
        for line in lines:
            if line.startswith(_STAGE):
                self.stage = line.removeprefix(_STAGE)
        return [line for line in lines if line.startswith("  File")]

    def where(self, process: int) -> str:
        """A sentence on where the worker stands."""
        self.read()
        if self.stage is None:
            return "It has not finished starting."
        with contextlib.suppress(OSError):
            os.kill(process, _STACK_SIGNAL)
        deadline = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if frames := self.read():
                return "\n".join(["It stands here, innermost call first:", *frames[:_FRAMES]])
        return "It does not answer a signal, so it has probably been stopped, as by SIGSTOP or a debugger."
