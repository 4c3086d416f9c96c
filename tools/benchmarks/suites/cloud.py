"""Prose in MinIO on loopback, behind a proxy that adds 30 ms to each request."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import fsspec

import streamds as sds
from tests.servers.processes import find_program
from tests.servers.proxy import proxy
from tests.servers.stores import S3_KEY, S3_SECRET, s3_server

from ..corpus import NOVELS
from ..harness import BUFFER_ROWS, Bench, Best, epoch, format_version, isolated, measured
from ..peers import huggingface, litdata
from ..report import Report, figure
from ..sides import HUGGING_FACE, LITDATA, collate_of, our_folder, peer_folder, total_of
from ..tokenizing import GPT2, streamds_tokenizer
from ..workloads import Pretraining, Rows
from .epochs import PROSE

DELAY, RANKS = 0.03, 4


@contextmanager
def served(bench: Bench, name: str, folders: dict[str, Path]) -> Iterator:
    if not find_program("minio", "minio/bin"):
        raise FileNotFoundError("Put MinIO on PATH, or: micromamba create -p .tools/minio -c conda-forge minio-server")

    def upload(data: Path) -> None:
        with s3_server(data) as bucket:
            for side, folder in folders.items():
                fsspec.filesystem("s3", **bucket.options).put(f"{folder}/", f"{bucket.url}/{side}/", recursive=True)

    data = bench.prepared(f"{name}/minio", upload, format_version())
    with s3_server(data) as bucket, proxy(bucket.endpoint, delay=DELAY) as front:
        yield bucket, front


def boto_options(front) -> dict[str, str]:
    keys = {"aws_access_key_id": S3_KEY, "aws_secret_access_key": S3_SECRET}
    return keys | {"endpoint_url": front.url, "region_name": "us-east-1"}


def cloud(bench: Bench) -> Report:
    report, copies = Report("Cloud"), 5 if bench.quick else 25
    corpus = NOVELS.times(copies)
    local, tokens, documents = our_folder(bench, corpus), copies * total_of(bench, PROSE), corpus.size(bench)
    stored = sum(path.stat().st_size for path in local.rglob("*") if path.is_file())
    folders = {"streamds": local, "parquet": peer_folder(bench, corpus, huggingface)}
    folders["litdata"] = peer_folder(bench, corpus, litdata)
    packed, plain = Pretraining((corpus,), GPT2), Rows((corpus,))
    streamds_tokenizer(GPT2)

    with served(bench, corpus.name, folders) as (bucket, front):
        options = bucket.behind(front.url)

        def remote() -> sds.Dataset:
            return sds.open(f"{bucket.url}/streamds", storage_options=options)

        def ours(workload, total, dataset, limit, workers):
            def build():
                return sds.Loader(workload.stream([dataset()]), num_workers=workers)

            return epoch(build, workload.count, total, limit, workload.slack)

        def race(workload, total, limit) -> Best:
            def theirs(peer, name, options, workers):
                build = partial(peer.batches, [f"{bucket.url}/{name}"], workload, collate, workers, options)
                return epoch(build, workload.count, total, limit, workload.slack)

            collate = collate_of(workload)
            results = bench.contest(
                {
                    "streamds": partial(ours, workload, total, remote, limit),
                    LITDATA: partial(theirs, litdata, "litdata", boto_options(front)),
                    HUGGING_FACE: partial(theirs, huggingface, "parquet", options),
                }
            )
            case = "Packed" if workload.tokenizer else "No tokenizer"
            report.ranking(workload.unit, results, case)
            for peer in (LITDATA, HUGGING_FACE):
                lead = results["streamds"].rate / results[peer].rate
                report.at_least(f"{case}: over {peer}", lead, 1, is_listed=False)
            return results["streamds"]

        def first_batch() -> int:
            batches = iter(sds.Loader(packed.stream([remote()])))
            next(batches)
            return front.round_trips()

        def read_rank(rank: int) -> float:
            began = time.process_time()
            stream = remote().shuffle(buffer=BUFFER_ROWS).batch(64)
            sum(1 for _ in sds.Loader(stream, rank=rank, world_size=RANKS))
            return time.process_time() - began

        report.blocks.append(f"{documents:,} documents, {figure(stored / 1e6)} MB compressed. Packed with GPT-2:")
        workers = race(packed, tokens, 2 * bench.limit).workers
        far, near = (
            measured(partial(ours, packed, tokens, dataset, math.inf, workers)).rate
            for dataset in (remote, partial(sds.open, local))
        )
        report.at_least("Packed: speed of a whole epoch, of that from the local disk", 100 * far / near, 80, "%")
        report.blocks.append("With no tokenizer, as shuffled Python rows:")
        race(plain, documents, 3 * bench.limit)
        front.set(delay=0.5)  # So that requests which merely wait for the processor do not look like a sequence.
        report.at_most("Round trips in sequence before the first batch", isolated(first_batch), 6, "")
        front.set(delay=DELAY)
        seconds = sum(isolated(partial(read_rank, rank)) for rank in range(RANKS))
        report.at_most(f"Bytes fetched by {RANKS} ranks over the dataset's", front.bytes_sent() / stored, 1.1)
        costs = {"bytes": front.bytes_sent(), "requests": len(front.log()), "cpu_seconds": seconds}
    report.figures = {name: cost / tokens for name, cost in costs.items()}
    return report
