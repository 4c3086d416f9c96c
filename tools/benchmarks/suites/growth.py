"""What grows with the number of columns, tasks and lanes, and with the length of a pack.

The data is made up, and the tasks are opened before the clock starts. A lane's memory is the difference in peak
resident size between four lanes and one. It varies by about a tenth from run to run.
"""

import time
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

import streamds as sds

from .. import fresh
from ..harness import Bench, format_version, isolated, seconds_of
from ..report import Report

TASKS, LANES, BUFFER_MB, PACK = 2000, 4, 67.1, 1_000_000


def _texts(bench: Bench, name: str, rows: int, typical: int, copies: int = 1) -> Path:
    def write(folder: Path) -> None:
        lengths = np.random.default_rng(0).lognormal(np.log(typical), 0.7, rows).astype(int) + 1
        table = pa.table({"text": [f"{row} ".ljust(length, "x") for row, length in enumerate(lengths.tolist())]})
        sds.convert(pa.concat_tables([table] * copies), folder)

    return bench.prepared(f"growth/{name}", write, format_version())


def _convert_and_read(columns: int) -> float:
    table = pa.table({f"c{column}": np.arange(200) * column % 97 for column in range(columns)})

    def run() -> None:
        dataset = sds.convert(table, "memory://wide")
        assert sum(1 for _ in dataset) == 200
        assert sum(1 for _ in sds.Loader(dataset.shuffle().batch(32), format="numpy")) == 7

    return seconds_of(run)


def _many_tasks(folder: Path) -> tuple[float, float]:
    """The seconds from making a loader to its first batch: at the start, and in a resume."""
    tasks = {f"task {number}": sds.open(folder).tokenize("bytes") for number in range(TASKS)}
    mixture = sds.mix(tasks, weights=[1 + number % 5 for number in range(TASKS)], by="tokens")
    stream = mixture.shuffle().repeat().pack(1024).batch(8)
    began = time.perf_counter()
    with closing(sds.Loader(stream, format="numpy")) as loader:
        batches = iter(loader)
        next(batches)
        first = time.perf_counter() - began
        list(islice(batches, 5))
        state, due = loader.state_dict(), next(batches)
    began = time.perf_counter()
    resumed = sds.Loader(stream, format="numpy")
    resumed.load_state_dict(state)
    assert (next(iter(resumed))["input_ids"] == due["input_ids"]).all()
    return first, time.perf_counter() - began


def _padding(folder: Path) -> float:
    stream = sds.open(folder).shuffle().tokenize("bytes").repeat().pack(PACK, whole=True, window_packs=8).batch(1)
    loader = sds.Loader(stream, format="numpy")
    packs = sum(1 for _ in islice(loader, 32))
    return 100 * (1 - loader.stats["tokens"] / (packs * PACK))


def growth(bench: Bench) -> Report:
    report = Report("Growth")
    seconds = bench.medians({columns: partial(_convert_and_read, columns) for columns in (500, 5000)})
    report.at_most("Converting and reading 5,000 columns, over 500", seconds[5000] / seconds[500], 15)

    first, resume = bench.middle(partial(_many_tasks, _texts(bench, "task", 2000, 120)))
    report.at_most(f"{TASKS:,} tasks mixed by tokens: the first batch", first, 3, " s")
    report.at_most(f"{TASKS:,} tasks mixed by tokens: a resume", resume, 3, " s")

    large = _texts(bench, "large", 60_000, 400, copies=32)
    one, many = (fresh.in_new_interpreter(fresh.read_lanes, large, lanes)["peak"] for lanes in (1, LANES))
    each = (many - one) / (LANES - 1) / BUFFER_MB
    report.at_most("Memory for each further lane that a rank holds", each, 1.5, " buffers")

    report.at_most(f"`pack({PACK:_}, whole=True, window_packs=8)`: padding", isolated(partial(_padding, large)), 2, "%")
    return report
