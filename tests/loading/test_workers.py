import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pytest

import streamds as sds
from streamds.concurrency import ahead
from streamds.loading.lane_reader import LaneReader
from streamds.plan.flows import read
from tests.numbered import ids, loader, numbered, plain


@pytest.mark.parametrize(("workers", "context"), [(1, "fork"), (5, "fork"), (2, "spawn"), (2, "forkserver")])
def test_batches_do_not_depend_on_workers(tmp_path, workers, context):
    suffix = "!"
    stream = (
        numbered(tmp_path, [1, 70, 930], 50)
        .map(lambda row, rng: {"text": row["text"] + suffix * int(rng.integers(4))}, with_rng=True)
        .shuffle(buffer=200)
        .prompt(text=["{{ text }}?", "So: {{ text }}"])
        .tokenize("bytes")
        .batch(8)
    )
    expected = list(map(plain, loader(stream)))
    assert list(map(plain, loader(stream, num_workers=workers, multiprocessing_context=context))) == expected
    assert not multiprocessing.active_children()


def test_workers_draw_differently_from_the_global_generator(tmp_path):
    stream = numbered(tmp_path, 400).map(lambda row: {"noise": np.random.random()})
    assert len({row["noise"] for row in loader(stream, num_workers=4)}) == 400


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_error_names_its_row_and_keeps_its_traceback(tmp_path, workers):
    def divide_by_distance(row):
        return {"x": 1 / (row["id"] - 77)}

    with pytest.raises(sds.StreamdsError, match=f"row 77 of {tmp_path}") as caught:
        list(loader(numbered(tmp_path, 100).shuffle(buffer=50).map(divide_by_distance), num_workers=workers))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "in divide_by_distance" in str(caught.getrepr(style="native"))
    assert not multiprocessing.active_children()


def test_a_dead_workers_span_is_run_again(tmp_path):
    def die_once(row):
        if row["id"] == 150 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {}

    running = loader(numbered(tmp_path / "data", 600).map(die_once), num_workers=2)
    assert ids(running) == list(range(600))
    assert running.stats["worker_restarts"] == 1


def test_a_span_that_always_kills_is_an_error(tmp_path):
    stream = numbered(tmp_path, 600).map(lambda row: os._exit(7) if row["id"] == 150 else {})
    with pytest.raises(sds.StreamdsError, match=r"died 3 times \(exit code 7\)"):
        list(loader(stream, num_workers=2))
    assert not multiprocessing.active_children()


def test_what_cannot_be_pickled_is_an_error_and_no_stall(tmp_path):
    data, lock = numbered(tmp_path, 10), threading.Lock()
    with pytest.raises(sds.StreamdsError, match="pickle"):
        list(loader(data.map(lambda row: {"lock": lock}), num_workers=1))
    with pytest.raises(sds.StreamdsError, match="cannot be sent"):
        list(loader(data.filter(lambda row: lock), num_workers=1, multiprocessing_context="spawn"))


def test_abandoned_iterators_leave_nothing_behind(tmp_path):
    stream = numbered(tmp_path, [10] * 500, 10).map(dict).shuffle(buffer=50).batch(8)

    def resources(rounds):
        for round in range(rounds):
            running = loader(stream, num_workers=0 if round % 10 else 2)
            assert len(list(islice(running, 3))) == 3
        assert len(ids(running)) == 5000
        gc.collect()
        for thread in threading.enumerate():
            if thread.name == "streamds-background":
                thread.join()
        return psutil.Process().num_fds(), threading.active_count(), psutil.Process().memory_info().rss

    warm, later = resources(10), resources(100)
    assert later[0] <= warm[0] and later[1] <= warm[1] and later[2] < warm[2] + 30e6
    assert not multiprocessing.active_children()


SCRIPT = """
import multiprocessing, sys, time
import streamds as sds
stream = sds.open(sys.argv[1]).map(lambda row: time.sleep(600) if row["id"] > 100 else {})
rows = iter(sds.Loader(stream, num_workers=2))
next(rows)
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
if sys.argv[2] == "raise":
    raise ValueError
if sys.argv[2] != "return":
    list(rows)
"""


@pytest.mark.parametrize(("ending", "code"), [("return", 0), ("raise", 1), ("SIGINT", -2), ("SIGKILL", -9)])
def test_a_script_that_stops_early_leaves_no_process(tmp_path, ending, code):
    numbered(tmp_path, 1000)
    command = [sys.executable, "-c", "import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT]
    with subprocess.Popen([*command, tmp_path, ending], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as script:
        workers = [int(pid) for pid in script.stdout.readline().split()]
        if ending.startswith("SIG"):
            script.send_signal(getattr(signal, ending))
        assert script.wait(30) == code

    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(workers) == 2 and not any(map(alive, workers))


UNGUARDED = """
import multiprocessing, sys
import streamds as sds
# Python 3.14 runs the main script in the fork server, where starting a process is an error.
multiprocessing.set_forkserver_preload(["unguarded"])
assert __name__ != "unguarded"
large = "x" * 10_000_000  # More than a pipe holds.
stream = sds.from_rows([{"n": 1}]).map(lambda row: {"n": len(large)})
try:
    list(sds.Loader(stream, num_workers=1, multiprocessing_context=sys.argv[1]))
except sds.StreamdsError as error:
    print(error)
"""


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path, context):
    (tmp_path / "unguarded.py").write_text(UNGUARDED)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, tmp_path / "unguarded.py", context]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout.count('under `if __name__ == "__main__":`') == 1


def test_a_spawned_worker_shares_an_event_of_multiprocessing():
    called = multiprocessing.get_context("spawn").Event()
    stream = sds.from_rows([{"n": 1}]).map(lambda row: called.set() or {})
    assert list(sds.Loader(stream, num_workers=1, multiprocessing_context="spawn")) and called.is_set()


@pytest.mark.parametrize("workers", [0, 2])
def test_working_ahead_of_a_slow_loop_changes_nothing(tmp_path, monkeypatch, workers):
    def journey(pause):
        running = loader(stream, num_workers=workers, persistent_workers=True)
        seen = [plain(batch) for batch in islice(running, 9)]
        for step, batch in enumerate(running):
            time.sleep(pause)
            seen += [plain(batch), running.state_dict()]
            if step == 20:
                running.skip(30)
            if step == 25:
                running.close()
        running.close()
        return seen, running.stats["rows"]

    data, threads, assemble = (
        numbered(tmp_path, 900, 50).shuffle(buffer=100).tokenize("bytes"),
        [],
        LaneReader._assemble,
    )
    monkeypatch.setattr(read, "SPAN_ROWS", 40)
    monkeypatch.setattr(
        LaneReader, "_assemble", lambda *given: threads.append(threading.get_ident()) or assemble(*given)
    )
    monkeypatch.setattr(ahead, "AWAY_SECONDS", 0)
    for stream in (data.batch(4), data.pack(32).batch(2)):  # noqa: B007
        with monkeypatch.context() as patched:
            patched.setattr(ahead.Ahead, "_work", lambda *given: None)
            expected = journey(0)
        assert journey(0.001) == expected
    prepared = [thread for thread in threads if thread != threading.get_ident()]
    assert len(prepared) > 10 and not multiprocessing.active_children()


def test_leaving_a_loop_does_not_wait_for_stalled_work_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(ahead, "AWAY_SECONDS", 0)
    monkeypatch.setattr(read, "SPAN_ROWS", 10)
    stream = numbered(tmp_path, 100).map(lambda row: time.sleep(600) if row["id"] >= 20 else {})
    assert ids(islice(loader(stream, num_workers=2), 15)) == list(range(15))
    for thread in threading.enumerate():
        if thread.name == "streamds-background":
            thread.join()
    assert not multiprocessing.active_children()
