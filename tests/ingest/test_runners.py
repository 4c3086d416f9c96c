import gzip
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest

from streamds.errors import StreamdsError
from streamds.format import IDENTITY, identities
from streamds.ingest import runners
from tests.ingest.converting import files_of, ids_of, jsonl, numbered, rows_of, run

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.fixture(params=[True, False], ids=["forked", "fresh"])
def either_start(request, monkeypatch):
    if request.param and sys.platform != "linux":
        pytest.skip("workers are forked only on Linux")
    monkeypatch.setattr(runners, "_may_fork", lambda: request.param)


def test_any_number_of_workers_writes_the_same_bytes(raw, tmp_path, either_start):
    data = jsonl(raw / "a.jsonl", numbered(0, 4000)).read_bytes()
    (raw / "b.jsonl.gz").write_bytes(gzip.compress(data))
    (raw / "c.csv").write_text("id,text\n" + "".join(f'{n},"a\nb"\n' for n in range(6000)))
    before = set(psutil.Process().children())
    for workers in (1, 3):
        run(raw, tmp_path / str(workers), workers=workers, shard_size=1000)
    assert files_of(tmp_path / "1") == files_of(tmp_path / "3")
    rows = rows_of(tmp_path / "3", identities=True)
    assert [row["id"] for row in rows] == [*range(4000), *range(4000), *range(6000)]
    assert [row[IDENTITY] for row in rows[:4000]] == identities("a.jsonl", 0, 4000).tolist()
    assert set(psutil.Process().children()) == before


def test_a_small_input_starts_no_process(raw, dest, monkeypatch):
    monkeypatch.setattr(runners, "_TaskWorker", None)
    run(jsonl(raw / "a.jsonl", numbered(0, 5000)), dest, shard_size=1000)
    assert len(ids_of(dest)) == 5000


def test_memory_urls_stay_in_this_process(raw):
    run(jsonl(raw / "a.jsonl", numbered(0, 50)), "memory://pool-test", workers=2, mode="overwrite")
    assert ids_of("memory://pool-test") == list(range(50))


def test_errors_and_deaths_reach_the_caller(either_start):
    workers = runners.local_runner(2, 0)
    try:
        assert len(set(workers.run([os.getpid] * 2)) - {os.getpid()}) >= 1
        with pytest.raises(ValueError, match="invalid literal"):
            list(workers.run([partial(int, "x")]))
        with pytest.raises(StreamdsError, match="worker process died"):
            list(workers.run([partial(os._exit, 1)]))
    finally:
        workers.close()


def test_an_unguarded_script_with_threads_runs_once(raw, dest, tmp_path):
    jsonl(raw / "a.jsonl", numbered(0, 100))
    script = f"""
        import sys, threading, streamds
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        print("begun")
        print(len(streamds.convert({str(raw)!r}, {str(dest)!r}, workers=2)), "torch" in sys.modules)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("begun\n100 False\n", "")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_busy_workers_end_with_their_parent(ending):
    script = """
        import functools, os, signal, time
        from streamds.ingest.runners import local_runner
        signal.signal(signal.SIGINT, signal.default_int_handler)
        workers = local_runner(2, 0)
        try:
            busy = workers.submit(functools.partial(time.sleep, 1000))
            print(flush=True)
            busy.result()
        finally:
            workers.close()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.send_signal(ending)
        assert parent.stdout.read() == b""  # Returns once every process that shares the pipe has ended.


def test_memory_files_and_threads_level_off(raw, dest):
    import tracemalloc

    import pyarrow as pa

    def footprint():
        own = [thread for thread in threading.enumerate() if thread.name != "streamds-io"]
        return tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes(), psutil.Process().num_fds(), len(own)

    def rows():
        for number in range(1500):
            if number in (300, 1499):
                samples.append(footprint())
            yield {"text": f"{number:>30000}"}

    samples = []
    tracemalloc.start()
    try:
        run(rows(), dest, shard_size=90_000)
    finally:
        tracemalloc.stop()
    assert len(files_of(dest / "shards")) == 500
    early, late = samples
    assert late[0] - early[0] < 10 << 20  # Of 36 MB that passed, beside a buffer that is 4 MiB at most.
    assert late[1] <= early[1] + 2 and late[2] <= early[2]


def test_a_worker_of_a_data_loader_can_convert_on_workers_of_its_own(raw, dest):
    source = jsonl(raw / "a.jsonl", numbered(0, 100))
    daemon = multiprocessing.get_context("fork").Process(target=partial(run, source, dest, workers=2), daemon=True)
    daemon.start()
    daemon.join(120)
    assert daemon.exitcode == 0 and ids_of(dest) == list(range(100))
