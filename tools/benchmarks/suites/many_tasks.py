"""The peak memory of a shuffled mixture of many tasks, read in place and converted.

Each task is the same 16 files of 12 MB of prose. A Parquet file is one row group. The run is a new interpreter with one
lane and no torch, and it goes through the buffer twice.
"""

import gzip
import json
import os
from functools import partial
from itertools import accumulate, cycle, takewhile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import streamds as sds

from .. import fresh
from ..corpus import NOVELS
from ..harness import Bench, format_version
from ..report import Report

FILES, FILE_BYTES, READ_BYTES = 16, 12e6, 128 << 20
KINDS = {"jsonl.gz": "JSON Lines with gzip", "parquet": "Parquet"}


def _write(bench: Bench, kind: str, folder: Path) -> None:
    rows = [{"text": row["text"]} for row in NOVELS.read(bench)]
    ends = takewhile(lambda end: end < FILE_BYTES, accumulate(len(row["text"]) for row in cycle(rows)))
    rows, first = [row for _, row in zip(ends, cycle(rows))], folder / f"0.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), first)
    else:
        first.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode(), 1))
    for number in range(1, FILES):
        os.link(first, folder / f"{number}.{kind}")


def many_tasks(bench: Bench) -> Report:
    def peak(folder: Path, tasks: int) -> float:
        return fresh.in_new_interpreter(fresh.read_mixture, folder, tasks, READ_BYTES)["peak"]

    folders = {kind: bench.prepared(f"many-tasks/{kind}", partial(_write, bench, kind)) for kind in KINDS}
    shards = bench.prepared("many-tasks/streamds", partial(sds.convert, folders["parquet"]), format_version())
    report, converted = Report("Many tasks"), peak(shards, 20)
    rows = [["Converted", converted, peak(shards, 100)]]
    for kind, name in KINDS.items():
        twenty, hundred = peak(folders[kind], 20), peak(folders[kind], 100)
        rows.append([name, twenty, hundred])
        report.at_most(f"{name}: peak memory of 20 tasks over that of converted ones", twenty / converted, 2)
        report.at_most(f"{name}: peak memory of 100 tasks", hundred, 1000, " MB", is_listed=False)
    report.table(["Peak memory", "20 tasks (MB)", "100 tasks (MB)"], rows)
    return report
