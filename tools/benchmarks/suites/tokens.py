"""Megatron's files: an epoch of shuffled packs, and the first batch from an index of 50 million documents.

The ids are random, since no side looks at them, and the files are in the page cache. ``GPTDataset`` is timed once it
has built and saved its indexes.
"""

import struct
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
from torch.utils.data import DataLoader

import streamds as sds

from .. import fresh
from ..harness import Bench, epoch, isolated
from ..report import Report

LENGTH, BATCH, END = 2048, 8, 50256
_WRITTEN_AT_ONCE = 1 << 16


def _corpus(bench: Bench, documents: int, median: int) -> Path:
    """Documents whose lengths are log-normal, as those of the web are."""

    def write(folder: Path) -> None:
        random = np.random.default_rng(0)
        lengths = (random.lognormal(np.log(median), 1, documents) + 2).astype("<i4")
        with (folder / "text.idx").open("wb") as index:
            index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1))
            for table in (lengths, 2 * (lengths.cumsum(dtype="<i8") - lengths), np.arange(documents + 1, dtype="<i8")):
                table.tofile(index)
        with (folder / "text.bin").open("wb") as data:
            for first in range(0, documents, _WRITTEN_AT_ONCE):
                ends = lengths[first : first + _WRITTEN_AT_ONCE].cumsum()
                ids = random.integers(0, END, ends[-1], np.uint16)
                ids[ends - 1] = END
                ids.tofile(data)

    return bench.prepared(f"tokens/{documents}-{median}", write) / "text"


def _ours(prefix: Path, workers: int):
    packs = sds.open_tokens(prefix).shuffle().pack(LENGTH, shift=True, end_id=END)
    return (batch["input_ids"] for batch in sds.Loader(packs.batch(BATCH), num_workers=workers))


def _gpt_dataset(prefix: Path, workers: int):
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([str(prefix)], None),
        split="1,0,0",
        path_to_cache=str(prefix.parent / "cache"),
        tokenizer=SimpleNamespace(vocab_size=END + 1, eod=END, unique_identifiers="gpt2"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    indexed = IndexedDataset(str(prefix))
    dataset = GPTDataset(indexed, str(prefix), np.arange(len(indexed), dtype=np.int32), None, Split.train, config)
    return (batch["tokens"] for batch in DataLoader(dataset, BATCH, num_workers=workers))


def _memory_map(prefix: Path, workers: int):
    """Inputs and next tokens as int64, which the other sides give too, but with no regard to documents."""
    ids = np.asarray(np.memmap(prefix.with_suffix(".bin"), np.uint16, "r"))
    packs = np.lib.stride_tricks.sliding_window_view(ids, LENGTH + 1)[::LENGTH]
    order = np.random.default_rng(0).permutation(len(packs))
    for at in range(0, len(order), BATCH):
        rows = packs[order[at : at + BATCH]]
        inputs, _ = torch.from_numpy(rows[:, :-1].astype(np.int64)), torch.from_numpy(rows[:, 1:].astype(np.int64))
        yield inputs


def tokens(bench: Bench) -> Report:
    report, prefix = Report("Megatron's files"), _corpus(bench, 20_000 if bench.quick else 500_000, 600)
    total = prefix.with_suffix(".bin").stat().st_size // 2
    isolated(lambda: _gpt_dataset(prefix, 0) and None)

    def run(side, workers: int):
        return epoch(partial(side, prefix, workers), torch.numel, total, bench.limit, slack=0.001)

    sides = {"streamds": _ours, "GPTDataset": _gpt_dataset, "A bare memory map": _memory_map}
    best = bench.contest({name: partial(run, side) for name, side in sides.items()})
    report.ranking("tokens", best)
    report.at_least("streamds over `GPTDataset`", best["streamds"].rate / best["GPTDataset"].rate, 1)
    report.at_least("streamds over a bare memory map", best["streamds"].rate / best["A bare memory map"].rate, 0.2)

    documents = 500_000 if bench.quick else 50_000_000
    first = fresh.in_new_interpreter(fresh.first_pack, _corpus(bench, documents, 12), LENGTH, BATCH, END)
    report.at_most(f"The first batch from an index of {documents:,} documents", first["seconds"], 1, " s")
    report.at_most("The whole process's memory until then", first["peak"], 300, " MB")
    return report
