"""How everything is measured: each run in a fresh fork of a parent that has imported, but has seen no text."""

import atexit
import fcntl
import gc
import importlib
import math
import os
import pickle
import platform
import re
import select
import shutil
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
WORKERS = (0, 2)
BUFFER_ROWS = 10_000
_CONTENDER = 0.8  # A setting slower than this share of its side's best is not run again.
_LAGGARD = 0.5  # Nor is a side that is slower than this share of the median peer.
_TIMED_SECONDS, _MOST_RUNS = 1.5, 11  # A short epoch is run until it has been timed for so long, or so often.
_SHORT_EPOCH_SECONDS = 3  # Such an epoch is let finish, since a side with caches is slowest at its start.
_PATIENCE_SECONDS = 900
_unfinished: list = []  # Kept from being closed, which takes some peers long. Their processes are killed instead.


@dataclass(frozen=True)
class Bench:
    data: Path
    cache: Path
    quick: bool

    @property
    def repeats(self) -> int:
        return 1 if self.quick else 3

    @property
    def limit(self) -> float:
        """The seconds that an epoch may go on after its first batch."""
        return 0.5 if self.quick else 1.0

    def public(self, name: str) -> Path:
        if not (self.data / name).exists():
            raise FileNotFoundError(f"{self.data / name} is missing; docs/benchmarks.md says where it comes from.")
        return self.data / name

    def result(self, suite: str) -> Path:
        return self.cache / ("quick-results" if self.quick else "results") / f"{suite}.json"

    def prepared(self, name: str, make: Callable[[Path], Any], version: str = "") -> Path:
        """A folder that ``make`` fills, in another process, unless it did so before for this version."""
        folder = self.cache / "data" / name
        stamp = folder.with_name(f"{folder.name}.ready")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f"{folder.name}.lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # Runs that share a cache wait for each other, and prepare it once.
            if not (stamp.exists() and stamp.read_text() == version):
                print(f"  preparing {name}", flush=True)
                stamp.unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                isolated(lambda: make(folder) and None)
                stamp.write_text(version)
        return folder

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        folder = self.prepared(name, lambda folder: (folder / "value").write_bytes(pickle.dumps(compute())))
        return pickle.loads((folder / "value").read_bytes())

    def middle(self, run: Callable[[], Any]) -> Any:
        """The median run's result. Tuples go by their first entry."""
        return sorted(measured(run) for _ in range(self.repeats))[self.repeats // 2]

    def medians(self, runs: Mapping[Any, Callable[[], float]]) -> dict[Any, float]:
        """The runs take turns, so that a slow spell of the machine falls on all of them."""
        rounds = [{name: measured(run) for name, run in runs.items()} for _ in range(self.repeats)]
        return {name: statistics.median(values[name] for values in rounds) for name in runs}

    def contest(
        self, sides: Mapping[str, Callable[[int], "Run"]], workers: Sequence[int] = WORKERS
    ) -> dict[str, "Best"]:
        """Each side's median rate at its best count of workers. The sides take turns."""
        runs: dict[str, dict[int, list[Run]]] = {name: {count: [] for count in workers} for name in sides}
        due = [(name, count) for name in sides for count in workers]
        while due:
            for name, count in due:
                runs[name][count].append(run := measured(partial(sides[name], count)))
                print(f"  {name}, {count} workers: {run.rate:,.0f} a second", flush=True)
            best = {name: _best(settings) for name, settings in runs.items()}
            middle = statistics.median([side.rate for name, side in best.items() if name != "streamds"] or [0])
            due = [
                (name, count)
                for name in sides
                for count, rate in best[name].by_workers.items()
                if rate >= _CONTENDER * best[name].rate
                and (name == "streamds" or best[name].rate >= _LAGGARD * middle)
                and self._needs_another(runs[name][count])
            ]
        return best

    def _needs_another(self, runs: Sequence["Run"]) -> bool:
        is_short = sum(run.seconds for run in runs) < _TIMED_SECONDS and len(runs) < _MOST_RUNS
        return len(runs) < self.repeats or (is_short and not self.quick)

    def machine(self) -> str:
        models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return (
            f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()}, "
            f"Python {platform.python_version()}{', with --quick' * self.quick}"
        )


class Run(NamedTuple):
    rate: float
    whole: bool = True  # It was not cut short by the time limit.
    seconds: float = math.inf  # How long it took, if it may be too short to be timed well.


class Best(NamedTuple):
    rate: float
    workers: int
    whole: bool
    by_workers: dict[int, float]
    rates: Sequence[float] = ()  # Of each run with that count of workers.


def _median_rate(runs: Sequence[Run]) -> float:
    return statistics.median(run.rate for run in runs)


def _best(settings: Mapping[int, list[Run]]) -> Best:
    rates = {count: _median_rate(runs) for count, runs in settings.items()}
    workers = max(rates, key=rates.__getitem__)
    runs = settings[workers]
    return Best(rates[workers], workers, all(run.whole for run in runs), rates, [run.rate for run in runs])


def epoch(build: Callable[[], Iterable], count: Callable | None, total: int, limit: float, slack: float = 0) -> Run:
    """Times an epoch from building its loader, and checks that it delivers ``total``, give or take the share ``slack``.

    An epoch that passes the limit, and is not about to end, is taken to go on at the rate it has had since
    its first batch. So its start-up is spread over the whole epoch, as that of a quicker side is.
    Without ``count``, each item counts as one.
    """
    clock = time.perf_counter
    began = clock()
    items = iter(build())
    _unfinished.append(items)
    first = next(items)
    done = at_first = count(first) if count else 1
    started = clock()
    deadline = started + limit
    for item in items:
        done += count(item) if count else 1
        if (count or not done % 1024) and clock() > deadline and done < total:
            rest = (total - at_first) * (clock() - started) / (done - at_first)
            if rest > max(2 * limit, _SHORT_EPOCH_SECONDS):
                return Run(total / (started - began + rest), whole=False)
    seconds = clock() - began
    if abs(done - total) > slack * total:
        raise AssertionError(f"an epoch delivered {done:,} where {total:,} were due")
    return Run(total / seconds, seconds=seconds)


def seconds_of(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


@cache
def format_version() -> str:
    """Changes with the bytes that streamds writes, so that prepared datasets never outlive their layout."""

    def shard_names() -> str:
        import streamds as sds

        folder = Path(tempfile.mkdtemp())
        rows = [{"text": f"row {n} " * (n % 99), "ids": [n] * (n % 7), "file": bytes(n % 50)} for n in range(5000)]
        sds.convert(rows, folder)
        return " ".join(sorted(path.name for path in folder.glob("shards/*")))  # A shard is named by its digest.

    return isolated(shard_names)


def measured(function: Callable[[], Any]) -> Any:
    """Like ``isolated``; but a run that had to import something is made again, with those imports done."""
    value, imported = _fork(function)
    return _fork(function)[0] if imported else value


def isolated(function: Callable[[], Any]) -> Any:
    """Calls ``function`` in a fork, with a temporary folder of its own, and ends every process that it started."""
    return _fork(function)[0]


def _fork(function: Callable[[], Any]) -> tuple[Any, bool]:
    sys.stdout.flush()
    gc.freeze()  # Or each collection in the child would walk, and so copy, all that the parent has imported.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        answer, log = Path(scratch, "answer"), Path(scratch, "log")
        child = os.fork()
        if not child:
            try:
                _serve(function, scratch, answer, log)
            finally:
                os._exit(0)
        handle = os.pidfd_open(child)
        try:
            select.select([handle], [], [], _PATIENCE_SECONDS)
        finally:
            os.close(handle)
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            os.waitpid(child, 0)
        if not answer.exists():
            raise RuntimeError(f"A run failed. Its output ended:\n{log.read_text(errors='replace')[-4000:]}")
        value, modules = pickle.loads(answer.read_bytes())
    known = len(sys.modules)
    for module in modules:
        with suppress(Exception):  # Some entries of sys.modules are aliases that cannot be imported by name.
            importlib.import_module(module)
    return value, len(sys.modules) > known


def _serve(function: Callable[[], Any], scratch: str, answer: Path, log: Path) -> None:
    os.setpgid(0, 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    atexit._clear()
    known = set(sys.modules)
    try:
        value = function()
        answer.write_bytes(pickle.dumps((value, [name for name in list(sys.modules) if name not in known])))
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    signal.alarm(1)
    atexit._run_exitfuncs()  # Mosaic frees its shared memory here.
