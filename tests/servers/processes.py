"""Running a server on loopback for the length of a ``with`` block."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools"


def find_program(name: str, folder: str) -> str | None:
    """On PATH, or in that folder of the repository's ``.tools``."""
    return shutil.which(name) or shutil.which(name, path=TOOLS / folder)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve(command: list[str], env: dict[str, str] | None = None) -> Iterator[str]:
    """Runs ``command``, in which ``{port}`` stands for a free port, and gives its URL once it listens."""
    port = free_port()
    command = [str(word).replace("{port}", str(port)) for word in command]
    if setpriv := shutil.which("setpriv"):  # So that it ends even if this process is killed.
        command = [setpriv, "--pdeathsig", "KILL", *command]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+") as output:
        process = subprocess.Popen(
            command, env=os.environ | (env or {}), cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            give_up_at = time.monotonic() + 120
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > give_up_at:
                    raise RuntimeError(f"{command} did not start:\n{Path(output.name).read_text()}")
                time.sleep(0.02)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
