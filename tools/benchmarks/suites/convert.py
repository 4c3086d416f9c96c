"""From JSON Lines to each library's own format, on two cores."""

import json
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import litdata
import pyarrow as pa
import pyarrow.json
from tfrecord import TFRecordWriter

import streamds as sds

from .. import fresh
from ..corpus import NOVELS, SST2, Corpus, parts, write_json_lines
from ..harness import Bench, Run, seconds_of
from ..peers import litdata as litdata_peer
from ..peers import mosaic
from ..report import Report, figure

CORES, FILES = 2, 10
MOSAIC, LITDATA = "Mosaic `MDSWriter`", "LitData `optimize`"
TFRECORD, LIMIT = "TFRecord, uncompressed", "The limit: bare Arrow with zstd"


def _rows(*paths: Path):
    for path in paths:
        with path.open("rb") as file:
            yield from map(json.loads, file)


def _in_processes(write, files: list[Path], folder: Path) -> int:
    """A process for each core, with a share of the files each, as Mosaic's guide to parallel conversion has it."""
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        return sum(pool.starmap(write, [(share, folder / str(n)) for n, share in enumerate(parts(files, CORES))]))


def _write_mosaic(files, folder):
    with mosaic.writer(next(_rows(*files)), folder) as writer:
        return sum(writer.write(row) or 1 for row in _rows(*files))


def _write_tfrecord(files, path):
    writer, count = TFRecordWriter(str(path)), 0
    for row in _rows(*files):
        writer.write({k: (v.encode(), "byte") if isinstance(v, str) else (v, "int") for k, v in row.items()})
        count += 1
    writer.close()
    return count


def _write_arrow(files, path):
    options, count = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False), 0
    for number, file in enumerate(files):
        table = pyarrow.json.read_json(file, pyarrow.json.ReadOptions(use_threads=False))
        with pa.ipc.new_file(f"{path}-{number}", table.schema, options=options) as writer:
            writer.write(table)
        count += len(table)
    return count


def _write_litdata(files, folder):
    def read(number):
        yield from _rows(files[number])

    litdata_peer.optimize(read, list(range(len(files))), folder, CORES)
    return len(litdata.StreamingDataset(str(folder)))


def _write_hugging_face(files, folder):
    return len(datasets.Dataset.from_json(list(map(str, files)), cache_dir=str(folder), num_proc=CORES))


WRITERS = {
    "streamds": lambda files, folder: len(sds.convert(files, folder)),
    MOSAIC: partial(_in_processes, _write_mosaic),
    LITDATA: _write_litdata,
    "Hugging Face, uncompressed": _write_hugging_face,
    TFRECORD: partial(_in_processes, _write_tfrecord),
    LIMIT: partial(_in_processes, _write_arrow),
}


def _source(bench: Bench, corpus: Corpus, count: int = FILES) -> list[Path]:
    def write(folder: Path) -> None:
        for number, rows in enumerate(parts(corpus.read(bench), count)):
            write_json_lines(rows, folder / f"part-{number:03}.jsonl")

    return sorted(bench.prepared(f"{corpus.name}/jsonl-{count}", write).iterdir())


def _megabytes(files: list[Path]) -> float:
    return sum(path.stat().st_size for path in files) / 1e6


def convert(bench: Bench) -> Report:
    report, copies = Report("Converting"), 2 if bench.quick else 10
    documents = NOVELS.times(copies)
    for case, corpus, bound in (("Short rows", SST2.times(copies), 10), ("Documents", documents, 4)):
        files, rows = _source(bench, corpus), corpus.size(bench)

        def run(write, _, files=files, rows=rows):
            is_sampled = write is WRITERS[TFRECORD]  # It is slow, and has no start-up to spread over more files.
            files = files[:CORES] if is_sampled else files
            folder, began = Path(tempfile.mkdtemp()), time.perf_counter()
            written, seconds = write(files, folder), time.perf_counter() - began
            if written != (rows * CORES // FILES if is_sampled else rows):
                raise AssertionError(f"{written:,} rows were written, of {rows:,}")
            return Run(_megabytes(files) / seconds, seconds=seconds)

        results = bench.contest({name: partial(run, write) for name, write in WRITERS.items()}, workers=[CORES])
        limit = results.pop(LIMIT).rate
        report.blocks.append(
            f"{case}, {figure(_megabytes(files))} MB. The limit, bare Arrow with zstd, is {figure(limit)} MB/s."
        )
        report.ranking("MB", results, case)
        lead = results["streamds"].rate / max(results[MOSAIC].rate, results[LITDATA].rate)
        report.at_least(f"{case}: over the better of Mosaic and LitData", lead, bound, is_listed=False)

    files = _source(bench, documents)
    small, large = _peak(bench, files, 1), _peak(bench, files, 10)
    size = figure(_megabytes(files))
    report.at_most(f"Peak memory of a process, on {size} MB", small, 500, " MB")
    report.at_most(f"Peak memory on {figure(10 * _megabytes(files))} MB over that on {size} MB", large / small, 1.05)
    files = _source(bench, documents, 100)
    share = bench.middle(partial(_sync, files))
    report.at_most("A `sync` after editing 1 file of 100, of the first run", 100 * share, 5, "%")
    return report


def _peak(bench: Bench, files: list[Path], times: int) -> float:
    with tempfile.TemporaryDirectory(dir=bench.cache) as scratch:
        source = Path(scratch, "source")
        source.mkdir()
        for number, path in enumerate(files * times):
            os.link(path, source / f"part-{number}.jsonl")
        return fresh.in_new_interpreter(fresh.convert, source, Path(scratch, "dest"))["peak"]


def _sync(files: list[Path]) -> float:
    source, dest = Path(tempfile.mkdtemp()), tempfile.mkdtemp()
    for path in files:
        (source / path.name).write_bytes(path.read_bytes())
    first = seconds_of(lambda: sds.convert(source, dest, mode="sync"))
    before = len(sds.open(dest))
    with (source / files[50].name).open("a") as file:
        file.write('{"text": "One more row."}\n')
    second = seconds_of(lambda: sds.convert(source, dest, mode="sync"))
    if len(sds.open(dest)) != before + 1:
        raise AssertionError("the sync missed the edit")
    return second / first
