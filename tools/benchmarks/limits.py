"""What no loader can beat: the tokenizer engine alone, or zstd alone, on data that is in memory already."""

import multiprocessing
import time
from collections.abc import Callable, Sequence

import msgpack
import pyarrow as pa
import zstandard

from .corpus import Row, parts
from .harness import Bench
from .tokenizing import streamds_tokenizer
from .workloads import Workload

CORES = 2
PIECE_BYTES = 1 << 20


def limit_of(bench: Bench, workload: Workload) -> tuple[str, float]:
    """The limit's name, and its seconds for one epoch."""
    tokenizer = workload.tokenizer and streamds_tokenizer(workload.tokenizer)

    def pieces() -> list:
        rows = [row for corpus in workload.corpora for row in corpus.read(bench)]
        if not tokenizer:
            return [zstandard.compress(piece, 1) for piece in _serialized(rows)]
        texts = workload.texts(rows)
        count = CORES * -(-sum(map(len, texts)) // (CORES * PIECE_BYTES))
        return [pa.array(texts[start::count], pa.large_string()) for start in range(count)]

    name = f"the {tokenizer.engine} engine" if tokenizer else "zstd"
    function = tokenizer.encode if tokenizer else zstandard.decompress
    return name, bench.middle(lambda: on_all_cores(function, pieces()))


def on_all_cores(function: Callable, pieces: Sequence) -> float:
    """The seconds from when all processes are ready until the last has done its share of the pieces."""
    context = multiprocessing.get_context("fork")
    ready, results = context.Barrier(CORES), context.SimpleQueue()

    def work(share: Sequence) -> None:
        ready.wait()
        began = time.perf_counter()
        for piece in share:
            function(piece)
        results.put(time.perf_counter() - began)

    processes = [context.Process(target=work, args=(pieces[core::CORES],)) for core in range(CORES)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a process failed")
    return max(results.get() for _ in processes)


def _serialized(rows: list[Row]) -> list[bytes]:
    data = msgpack.packb([[row[name] for row in rows] for name in rows[0]])
    return parts(data, -(-len(data) // PIECE_BYTES))
