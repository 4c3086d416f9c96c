"""The steady state: one epoch of hundreds of megabytes with all defaults, packed 8 × 4,096, beside a bare loop.

The bare loop decompresses zstd frames that are in memory, calls gigatoken, and cuts tensors of ids from the result. It
does not shuffle, end documents, check anything or keep a place. Both sides are timed in CPU seconds of all threads.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import awkward
import gigatoken
import numpy as np
import pyarrow as pa
import torch
import zstandard
from huggingface_hub import hf_hub_download

import streamds as sds
from streamds.text.tokenizers.loading import load_tokenizer

from ..corpus import CODE, NOVELS, Corpus, parts
from ..fresh import resident_megabytes
from ..harness import Bench, isolated, measured
from ..report import Report, ratio
from ..sides import our_folder
from ..tokenizing import GPT2, large_vocabulary

SIZE, LENGTH = 8, 4096
FRAME_BYTES = 1 << 20


def steady(bench: Bench) -> Report:
    report = Report("The steady state")
    corpora = {"Code": CODE, "Prose": NOVELS.times(20)}
    if bench.quick:
        corpora = {"Code": CODE.sample(6000), "Prose": NOVELS.times(4)}
    vocabularies = {"GPT-2": hf_hub_download(GPT2, "tokenizer.json"), "150,000": str(large_vocabulary(bench))}
    rows = []
    for text, corpus in corpora.items():
        folder, frames = our_folder(bench, corpus), _frames(bench, corpus)
        for vocabulary, file in vocabularies.items():
            runs = {
                "bare": partial(_bare, frames, file),
                1: partial(_ours, folder, file, 1),
                2: partial(_ours, folder, file, 2),
            }
            # The sides take turns, so that a slow spell of the machine falls on all of them.
            rounds = [[measured(run) for run in runs.values()] for _ in range(bench.repeats)]
            (bare, _), (_, one), (ours, two) = np.median(rounds, axis=0).tolist()
            size = f"{corpus.megabytes(bench):.0f} MB"
            rows.append([text, size, vocabulary, ours, bare, f"{ours / bare:.0%}", two, ratio(two / one)])
            case = f"{text}, {vocabulary}"
            report.figures |= {case: two, f"{case}, of the bare loop": ours / bare}
            report.at_least(f"{case}: of the bare loop", 100 * ours / bare, 70, "%", is_listed=False)
            report.at_least(f"{case}: two cores over one", two / one, 1.7, is_listed=False)
    header = ["Text", "Size", "Vocabulary", "Tokens a CPU second", "Bare loop", "Of that", "Tokens/s", "2 cores over 1"]
    report.table(header, rows)
    tokens = 10**8 if bench.quick else 10**9
    growth = isolated(partial(_growth, our_folder(bench, corpora["Code"]), vocabularies["GPT-2"], tokens))
    report.at_most(f"Most memory in the last third of {tokens:,} tokens of code, over that in the first", growth, 1.1)
    return report


def _frames(bench: Bench, corpus: Corpus) -> Path:
    def write(folder: Path) -> None:
        texts = [row["text"] for row in corpus.read(bench)]
        for number, part in enumerate(parts(texts, sum(map(len, texts)) // FRAME_BYTES)):
            _, offsets, data = pa.array(part, pa.large_string()).buffers()
            frame = np.int64(len(part)).tobytes() + offsets.to_pybytes()[: 8 * len(part) + 8] + data.to_pybytes()
            (folder / f"{number:05}").write_bytes(zstandard.compress(frame, 3))

    return bench.prepared(f"{corpus.name}/frames", write)


def _rates(batches: Callable[[], Iterable]) -> tuple[float, float]:
    """Tokens a CPU second, and tokens a second."""
    worked, began = time.process_time(), time.perf_counter()
    tokens = sum(batch["input_ids"].numel() for batch in batches())
    return tokens / (time.process_time() - worked), tokens / (time.perf_counter() - began)


def _bare(frames: Path, file: str) -> tuple[float, float]:
    tokenizer, stored = gigatoken.Tokenizer(file), [path.read_bytes() for path in sorted(frames.iterdir())]

    def batches() -> Iterator[dict]:
        left, step = np.empty(0, np.int64), SIZE * LENGTH
        for frame in map(pa.py_buffer, map(zstandard.decompress, stored)):
            count = int(np.frombuffer(frame, np.int64, 1)[0])
            start = 8 * count + 16
            texts = pa.LargeStringArray.from_buffers(count, frame[8:start], frame[start:])
            ids = tokenizer.encode_batch(awkward.Array(texts), parallel=False).layout.content.data
            left = np.concatenate([left, ids], dtype=np.int64)
            whole = len(left) - len(left) % step
            yield from ({"input_ids": torch.from_numpy(each)} for each in left[:whole].reshape(-1, SIZE, LENGTH))
            left = left[whole:]

    return _rates(batches)


def _packs(file: str) -> Callable[[sds.Stream], sds.Loader]:
    tokenizer = load_tokenizer(file)
    tokenizer.prepare()
    return lambda rows: sds.Loader(rows.tokenize(tokenizer).pack(LENGTH, end_id=0).batch(SIZE))


def _ours(folder: Path, file: str, cores: int) -> tuple[float, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    packs = _packs(file)
    return _rates(lambda: packs(sds.open(folder).shuffle()))


def _growth(folder: Path, file: str, tokens: int) -> float:
    batches = islice(_packs(file)(sds.open(folder).shuffle().repeat()), tokens // (SIZE * LENGTH))
    first, _, last = parts([resident_megabytes() for _ in islice(batches, 0, None, 20)], 3)
    return max(last) / max(first)
