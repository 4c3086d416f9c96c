"""From one CSV file of 1 GB to the first shuffled batch, with an empty cache and then with a filled one.

The file is in the page cache, both libraries are imported, and each is called with its defaults.
"""

import csv
import tempfile
from functools import partial
from itertools import cycle
from pathlib import Path

import datasets

import streamds as sds

from ..corpus import NOVELS, SST2, Corpus
from ..harness import Bench, seconds_of
from ..report import Report

BATCH = 32


def _table(bench: Bench, corpus: Corpus, megabytes: int) -> Path:
    def write(folder: Path) -> None:
        with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
            writer, size = csv.writer(file), 0
            writer.writerow(["id", "text", "label"])
            for number, row in enumerate(cycle(corpus.read(bench))):
                if (
                    size := size + writer.writerow([number, row.get("sentence") or row["text"], row.get("label", 0)])
                ) > megabytes * 1e6:
                    break

    return bench.prepared(f"{corpus.name}/csv-{megabytes}", write) / "rows.csv"


def _ours(path: Path, cache: str) -> dict:
    return next(iter(sds.open(path, cache=cache).shuffle().batch(BATCH)))


def _theirs(path: Path, cache: str) -> dict:
    data = datasets.load_dataset("csv", data_files=str(path), split="train", cache_dir=cache)
    return next(data.shuffle().iter(BATCH))


def _first_batch(side, path: Path, bench: Bench) -> float:
    with tempfile.TemporaryDirectory(dir=bench.cache) as cache:
        batches = []
        seconds = seconds_of(lambda: batches.append(side(path, cache)))
    if len(batches[0]["text"]) != BATCH:
        raise AssertionError(f"the first batch has {len(batches[0]['text'])} rows")
    return seconds


def _second_open(path: Path, bench: Bench) -> float:
    with tempfile.TemporaryDirectory(dir=bench.cache) as cache:
        sds.open(path, cache=cache)
        return seconds_of(lambda: len(sds.open(path, cache=cache)))


def opening(bench: Bench) -> Report:
    datasets.config.HF_HUB_OFFLINE = True  # Or ``load_dataset`` would spend time on reporting the call.
    report, rows = Report("Opening a CSV file"), []
    for case, corpus in (("Short rows", SST2), ("Documents", NOVELS)):
        path = _table(bench, corpus, 20 if bench.quick else 1000)
        runs = {side: partial(_first_batch, side, path, bench) for side in (_ours, _theirs)}
        ours, theirs, again = bench.medians(runs | {"again": partial(_second_open, path, bench)}).values()
        rows.append([case, ours, theirs, again])
        report.at_most(f"{case}: the time to the first batch over `load_dataset`'s", ours / theirs, 1, is_listed=False)
        report.at_most(f"{case}: a second `open`", again, 0.5, " s", is_listed=False)
    report.table(["To the first batch", "streamds (s)", "`load_dataset` (s)", "A second `open` (s)"], rows)
    return report
