"""Parquet with FineWeb's columns, read where it lies in MinIO, behind a proxy that adds 30 ms to each request."""

import math
import random
import time
import uuid
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import streamds as sds

from ..corpus import NOVELS
from ..fresh import in_new_interpreter, read_classes
from ..harness import Bench, epoch, format_version, isolated, measured
from ..peers import huggingface, litdata
from ..report import Report, figure
from ..sides import HUGGING_FACE, LITDATA, collate_of, total_of
from ..tokenizing import GPT2, streamds_tokenizer
from ..workloads import Pretraining, Rows
from .cloud import DELAY, RANKS, boto_options, served
from .epochs import PROSE

FILES, SMALL_FILES, SMALL_ROWS = 20, 1000, 150


def _table(texts: list[str], label: int, draw: random.Random) -> pa.Table:
    names = [uuid.UUID(int=draw.getrandbits(128)) for _ in texts]
    columns = {
        "text": texts,
        "id": [f"<urn:uuid:{name}>" for name in names],
        "dump": [f"CC-MAIN-2024-{label:02}"] * len(texts),
        "url": [f"https://example.org/{name.hex}" for name in names],
        "language": ["en"] * len(texts),
        "language_score": [draw.random() for _ in texts],
        "token_count": [len(text) // 4 for text in texts],
        "label": [label] * len(texts),
    }
    return pa.table(columns)


def _write(bench: Bench, copies: int, folder: Path) -> None:
    """Each large file is one row group, and holds one class. Snappy is what FineWeb and pyarrow compress with."""
    texts, draw = [row["text"] for row in NOVELS.read(bench)], random.Random(0)
    for kind in ("large", "small"):
        (folder / kind).mkdir()
    for number in range(FILES):
        table = _table([text for _ in range(copies) for text in draw.sample(texts, len(texts))], number, draw)
        pq.write_table(table, folder / f"large/part-{number}.parquet", row_group_size=len(table))
    for number in range(SMALL_FILES):
        pq.write_table(_table(draw.sample(texts, SMALL_ROWS), 0, draw), folder / f"small/part-{number}.parquet")


def in_place(bench: Bench) -> Report:
    report, copies = Report("In place"), 1 if bench.quick else 5
    name = f"fineweb-like-x{copies}"
    local = bench.prepared(f"{name}/files", partial(_write, bench, copies))
    folders = {kind: local / kind for kind in ("large", "small")}
    folders["streamds"] = bench.prepared(f"{name}/streamds", partial(sds.convert, local / "large"), format_version())
    index = bench.prepared(f"{name}/litdata", partial(litdata.index_parquet, local / "large"))
    tokens, documents = FILES * copies * total_of(bench, PROSE), FILES * copies * NOVELS.size(bench)
    paths = list((local / "large").iterdir())
    stored, size = sum(path.stat().st_size for path in paths), pq.read_metadata(paths[0]).row_group(0).total_byte_size
    packed, plain = Pretraining((NOVELS,), GPT2), Rows((NOVELS,))
    streamds_tokenizer(GPT2)

    with served(bench, name, folders) as (bucket, front):
        options = bucket.behind(front.url)

        def remote(kind: str, columns: list[str] | None = None) -> sds.Dataset:
            # Without a cache, each run fetches the footers again.
            return sds.open(f"{bucket.url}/{kind}", columns=columns, storage_options=options, cache=False)

        def race(workload, total, columns, limit) -> float:
            def ours(kind, workers):
                def build():
                    return sds.Loader(workload.stream([remote(kind, columns)]), num_workers=workers)

                return epoch(build, workload.count, total, limit, workload.slack)

            def theirs(read, workers):
                build = partial(read, f"{bucket.url}/large", columns, workload, collate_of(workload), workers)
                return epoch(build, workload.count, total, limit, workload.slack)

            sides = {
                "streamds": partial(ours, "large"),
                LITDATA: partial(theirs, partial(litdata.in_place, index, boto_options(front))),
                HUGGING_FACE: partial(theirs, partial(huggingface.in_place, FILES, options)),
            }
            # Loading 2 GB takes long, so there is one run of each.
            results = Bench(bench.data, bench.cache, quick=True).contest(sides)
            case, best = "Packed" if workload.tokenizer else "No tokenizer", results["streamds"]
            report.ranking(workload.unit, results, case)
            if workload.tokenizer:
                converted = measured(partial(ours, "streamds", best.workers)).rate
                report.at_least("Packed: speed, of that from converted shards", 100 * best.rate / converted, 70, "%")
            return best.rate / max(results[peer].rate for peer in (LITDATA, HUGGING_FACE))

        def first_batch() -> float:
            began = time.perf_counter()
            next(iter(sds.Loader(packed.stream([remote("small")], "64MiB"))))
            return time.perf_counter() - began

        def state_after(steps: int) -> dict:
            loader = sds.Loader(remote("large").shuffle().batch(64))
            loader.skip(steps)
            return loader.state_dict()

        def resume(state: dict) -> None:
            loader = sds.Loader(remote("large").shuffle().batch(64))
            loader.load_state_dict(state)
            next(iter(loader))

        def read_rank(rank: int) -> None:
            stream = remote("large", ["text"]).shuffle().batch(64)
            sum(1 for _ in sds.Loader(stream, rank=rank, world_size=RANKS))

        report.blocks.append(
            f"{documents:,} documents in {FILES} files, {figure(stored / 1e6)} MB as stored. Each file is one row "
            f"group of {figure(size / 1e6)} MB. Packed with GPT-2:"
        )
        lead = race(packed, tokens, ["text"], 1.5 * bench.limit)
        report.at_least("Packed: over the better peer", lead, 15, is_listed=False)
        report.blocks.append("With no tokenizer, as shuffled Python rows of all columns:")
        lead = race(plain, documents, None, 2 * bench.limit)
        report.at_least("No tokenizer: over the better peer", lead, 1.3, is_listed=False)
        report.at_most(
            f"From `open` to the first packed batch, on {SMALL_FILES:,} files", measured(first_batch), 3, " s"
        )

        mixed = in_new_interpreter(read_classes, f"{bucket.url}/large", options, documents // 64 // 8)
        report.at_least(f"Classes in a batch of 64, of {FILES} sorted into files", mixed["classes"], 8, "")
        report.at_most("Peak memory while doing so", mixed["peak"], 1000, " MB")

        state = isolated(partial(state_after, math.floor(0.6 * documents / 64)))
        front.set(delay=DELAY)
        isolated(partial(resume, state))
        opened = sum(front.bytes_sent(f"/part-{number}.parquet") > 1 << 20 for number in range(FILES))
        report.at_most("Row groups that a resume at 60% reads from, of 16 that were open", opened, 16, "")

        front.set(delay=DELAY)
        for rank in range(RANKS):
            isolated(partial(read_rank, rank))
        used = sum(pq.read_metadata(path).row_group(0).column(0).total_compressed_size for path in paths)
        report.at_most(f"Bytes fetched by {RANKS} ranks over those of the column used", front.bytes_sent() / used, 1.1)
    return report
