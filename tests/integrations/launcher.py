"""Jobs of several real processes, forked from one that has imported their frameworks already."""

import importlib
import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
KILLED = "killed"
_PATIENCE = 120


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Launcher:
    def __init__(self):
        self._warm = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "", "TQDM_DISABLE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __call__(self, job, ranks, **arguments):
        """What ``job``, such as "ranks.gather", returns on each rank; KILLED for all if one is killed."""
        with tempfile.TemporaryDirectory() as folder:
            self._warm.stdin.write(json.dumps([job, ranks, arguments, folder], default=str).encode() + b"\n")
            self._warm.stdin.flush()
            codes = json.loads(self._warm.stdout.readline() or "null")
            output = Path(folder, "output").read_text()
            print(output)
            assert codes is not None, f"{job} did not end"
            if codes[0] == -signal.SIGKILL:
                return KILLED
            assert not any(codes), output[-4000:]
            return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]

    def close(self):
        self._warm.communicate()


def _run(function, rank, ranks, port, arguments, folder):
    code = 1
    try:
        if ranks > 1:
            places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            os.environ.update({name: str(value) for name, value in places.items()})
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        Path(folder, str(rank)).write_bytes(pickle.dumps(function(**arguments)))
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _wait(children):
    """Exit codes in the order of ending. As under torchrun, a rank that fails takes the others with it."""
    codes, deadline = [], time.monotonic() + _PATIENCE
    while children and not any(codes) and time.monotonic() < deadline:
        child, status = os.waitpid(-1, os.WNOHANG)
        if child in children:
            children.remove(child)
            codes.append(os.waitstatus_to_exitcode(status))
        select.select([], [], [], 0.01)
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return None if children and not any(codes) else sorted(codes, key=lambda code: code != -signal.SIGKILL)


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    for line in sys.stdin:
        job, ranks, arguments, folder = json.loads(line)
        with open(Path(folder, "output"), "a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        module, name = job.split(".")
        function = getattr(importlib.import_module(f"tests.integrations.jobs.{module}"), name)
        port, children = free_port(), []
        for rank in range(ranks):
            if (child := os.fork()) == 0:
                replies.close()
                _run(function, rank, ranks, port, arguments, folder)
            children.append(child)
        print(json.dumps(_wait(children)), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    _serve()
