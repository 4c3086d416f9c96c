"""Forks, exits and a cache shared by processes. Each scenario is a script, so that it has an interpreter to itself."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers.proxy import Rule
from tests.storage.blocks import expected, stocked

PRELUDE = """
import json, multiprocessing, os, signal, sys
from streamds.storage import Store
from tests.storage.blocks import *
signal.signal(signal.SIGINT, signal.default_int_handler)
def opened(**options):
    return Store(sys.argv[1], storage_options=json.loads(sys.argv[2]), retry=UNRACED, **options)
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def run(remote, body, *arguments):
        script = tmp_path / f"script{len(started)}.py"
        script.write_text(PRELUDE + body)
        command = [sys.executable, script, remote.url, json.dumps(remote.options), *arguments]
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        started.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


def outcome(process, timeout=120):
    errors = process.communicate("\n", timeout)[1]
    return process.returncode, errors


CHILDREN = """
def two_epochs(store):
    for order in (range(0, 40, 2), range(39, 0, -3)):
        assert read(store, order) == expected(order)
    assert store.exists("shard")

if __name__ == "__main__":
    store = opened()
    for method in ("fork", "spawn", "forkserver"):
        under_way = store.read_ranges([block(number) for number in range(0, 40, 2)])
        first = next(under_way)
        children = [multiprocessing.get_context(method).Process(target=two_epochs, args=[store]) for _ in range(2)]
        for child in children:
            child.start()
        two_epochs(store)
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0, 0], method
        assert [first, *under_way] == expected(range(0, 40, 2))
    assert store.stats["retries"] == 0
"""


def test_children_of_a_parent_that_is_reading(remote, start):
    stocked(remote)
    assert outcome(start(remote, CHILDREN)) == (0, "")


def test_a_read_goes_on_in_both_halves_of_a_fork(web, start):
    stocked(web)
    web.proxy.set(delay=0.1)
    body = """
under_way = opened().read_ranges([block(number) for number in range(0, 40, 2)])
child = os.fork()
assert list(under_way) == expected(range(0, 40, 2))
sys.exit(child and os.waitpid(child, 0)[1] != 0)
"""
    assert outcome(start(web, body))[0] == 0


@pytest.mark.parametrize(
    ("kind", "ending", "code"),
    [("web", "input()", 0), ("web", "input(); 1 / 0", 1), ("web", "next(views)", -signal.SIGINT), ("s3", "input()", 0)],
)
def test_a_stalled_request_does_not_hold_up_exit(request, start, kind, ending, code):
    remote = request.getfixturevalue(kind)
    stocked(remote)
    remote.proxy.set(rules=[Rule("stall", r"^PUT|Range: bytes=[1-9]", times=None)])
    body = f"""
store = opened()
upload = store.start_write("new", b"data")
views = store.read_ranges([block(0), block(2), block(4)])
next(views)
{ending}
"""
    process = start(remote, body)
    for method in ["GET", "PUT"] if kind == "s3" else ["GET"]:  # A web server is never written to.
        remote.proxy.wait_for("stall", f"^{method}")
    if code < 0:
        process.send_signal(signal.SIGINT)
    returned, errors = outcome(process, timeout=12)  # Less than any of the time-outs that would end the stall.
    assert returned == code
    assert "Exception ignored" not in errors and (code or not errors)


def test_jobs_share_a_cache_that_a_killed_one_left(web, start, tmp_path):
    stocked(web)
    folder = tmp_path / "cache"
    body = """
import random
order = random.Random(sys.argv[4]).sample(range(40), 40)
assert read(opened(cache=sys.argv[3]), order) == expected(order)
"""
    dies_mid_write = "os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
    assert outcome(start(web, dies_mid_write + body, folder, "0"))[0] == -signal.SIGKILL
    web.proxy.set(delay=0.1, rules=[Rule("cut", times=8, skip=10)])
    jobs = [start(web, body, folder, str(seed)) for seed in range(4)]
    assert [outcome(job) for job in jobs] == [(0, "")] * 4
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in ("ledger", "lock")]
    assert sorted(path.read_bytes() for path in files) == sorted(expected(range(40)))
