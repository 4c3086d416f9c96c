"""Nothing hangs in silence: long waits give a notice, and a forked worker needs no lock that a thread held."""

import io
import logging
import os
import re
import signal
import sys
import threading
from contextlib import contextmanager

import pytest

import streamds as sds
from streamds.concurrency import forking, waiting
from tests.numbered import ids, loader

ROWS = sds.from_rows([{"id": n} for n in range(40)])


@contextmanager
def on_notice(pattern, action):
    """Calls ``action`` with the match of the first notice that fits. Yields a list that then holds it."""
    heard, handler = [], logging.Handler()

    def emit(record):
        if not heard and (found := re.search(pattern, record.getMessage(), re.DOTALL)):
            heard.append(record.getMessage())
            action(found)

    handler.emit = emit
    logging.getLogger("streamds").addHandler(handler)
    try:
        yield heard
    finally:
        logging.getLogger("streamds").removeHandler(handler)


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(waiting, "NOTICE_SECONDS", 0.1)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_notice_of_a_stuck_function_names_the_stage_the_rows_and_the_line(soon, tmp_path, workers):
    os.mkfifo(pipe := tmp_path / "pipe")

    def stuck_on_a_pipe(row):
        return {"text": pipe.read_text()} if row["id"] == 0 else {}

    stream = ROWS.filter(bool).map(stuck_on_a_pipe).batch(4)
    pattern = r" map\b.* on the \d+ rows that begin with row 0 of.* in stuck_on_a_pipe"
    with on_notice(pattern, lambda _: pipe.write_text("go")) as heard:
        assert ids(loader(stream, num_workers=workers)) == list(range(40))
    assert heard


def test_a_stuck_collate_gives_a_notice(soon):
    released = threading.Event()

    def stuck_collate(rows):
        released.wait()
        return rows

    with on_notice("batches to be put together.* in stuck_collate", lambda _: released.set()):
        assert len(list(loader(ROWS.batch(4, collate=stuck_collate)))) == 10


def stop_once(marker):
    def stop(row):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return {}

    return stop


def test_a_stopped_worker_gives_a_notice(soon, tmp_path):
    running = loader(ROWS.map(stop_once(tmp_path / "stopped")).batch(4), num_workers=1)
    with on_notice(
        r"worker (\d+), which is in map.*been stopped", lambda found: os.kill(int(found[1]), signal.SIGCONT)
    ):
        assert ids(running) == list(range(40))
    assert running.stats["worker_restarts"] == 0


def test_a_worker_that_passes_its_timeout_is_replaced(tmp_path):
    running = loader(ROWS.map(stop_once(tmp_path / "stopped")).batch(4), num_workers=2, worker_timeout=2)
    assert ids(running) == list(range(40))
    assert running.stats["worker_restarts"] >= 1


def test_the_third_timeout_is_an_error_even_if_the_interpreter_is_held():
    def backtrack(row):
        return {"found": re.match("(a+)+b", "a" * 99)}

    with pytest.raises(sds.StreamdsError, match=r"(?s)worker_timeout=1.5 s, 3 times, in map, on .*row 0 of.*backtrack"):
        list(loader(ROWS.map(backtrack).batch(4), num_workers=1, worker_timeout=1.5))


@contextmanager
def while_a_thread_is_inside(action):
    """``action`` is given a function that stays where it is called until the block ends."""
    inside, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=action, args=(lambda: inside.set() or done.wait(),))
    thread.start()
    inside.wait()
    try:
        yield done
    finally:
        done.set()
        thread.join()


def in_a_forked_worker(function):
    stream = ROWS[:1].map(lambda row: {"result": function()})
    (row,) = loader(stream, num_workers=1, multiprocessing_context="fork", worker_timeout=20)
    return row["result"]


def test_a_worker_can_use_a_cached_property_and_a_lock_that_a_thread_was_in():
    lock = forking.new_lock()

    class Lazy:
        def __init__(self, compute):
            self.compute = compute

        @forking.cached_property
        def value(self):
            with lock:
                return self.compute()

    with while_a_thread_is_inside(lambda stay: Lazy(stay).value):
        assert in_a_forked_worker(lambda: Lazy(lambda: 7).value) == 7


def test_a_worker_can_print_although_a_thread_was_printing(monkeypatch):
    class Slow(io.RawIOBase):
        def __init__(self, stay):
            self.stay, self.process = stay, os.getpid()

        def writable(self):
            return True

        def write(self, data):
            if os.getpid() == self.process:
                self.stay()
            return len(data)

    def log_slowly(stay):
        handler.setStream(io.TextIOWrapper(io.BufferedWriter(Slow(stay))))
        logger.warning("from a thread")

    logger, handler = logging.getLogger("tests.slow"), logging.StreamHandler(io.StringIO())
    monkeypatch.setattr(logger, "handlers", [handler])
    with while_a_thread_is_inside(log_slowly):
        assert in_a_forked_worker(lambda: logger.warning("from a worker") or 7) == 7


def test_a_fork_waits_for_an_import_in_another_thread(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import sys\nsys.stay()\nVALUE = 7\n")
    monkeypatch.syspath_prepend(tmp_path)

    def import_slowly(stay):
        monkeypatch.setattr(sys, "stay", stay, raising=False)
        __import__("slow_to_import")

    with while_a_thread_is_inside(import_slowly) as done:
        look = forking._imports_of_other_threads
        monkeypatch.setattr(forking, "_imports_of_other_threads", lambda: (look(), done.set())[0])
        assert in_a_forked_worker(lambda: __import__("slow_to_import").VALUE) == 7
