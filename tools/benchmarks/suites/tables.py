"""Ragged tables of two text and two number columns, beside a collate function in plain Python."""

from collections import Counter
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader

import streamds as sds

from ..corpus import TABLES
from ..harness import BUFFER_ROWS, Bench, epoch, isolated
from ..report import Report
from ..sides import our_folder
from ..tokenizing import BERT, streamds_tokenizer, transformers_tokenizer

TEXTS, NUMBERS, SIZE = {"name": 16, "figure": 8}, ("latest", "earliest"), 32
PLAIN = "A Python collate, over rows in memory"


def _collate(rows: list[dict]) -> dict[str, np.ndarray]:
    tables = [row["lines"] for row in rows]
    shape = (len(tables), max(map(len, tables)))
    places = [(row, number, line) for row, lines in enumerate(tables) for number, line in enumerate(lines)]
    batch = {"lines.line_mask": np.arange(shape[1]) < np.array([[len(lines)] for lines in tables])}
    for name, length in TEXTS.items():
        cells = transformers_tokenizer(BERT)([line[name] for *_, line in places], truncation=True, max_length=length)
        ids, mask = np.zeros((*shape, length), np.int64), np.zeros((*shape, length), bool)
        for (row, number, _), cell in zip(places, cells["input_ids"], strict=True):
            ids[row, number, : len(cell)], mask[row, number, : len(cell)] = cell, True
        batch |= {f"lines.{name}_ids": ids, f"lines.{name}_token_mask": mask, f"lines.{name}_mask": mask}
    for name in NUMBERS:
        values, mask = np.zeros(shape, np.float32), np.zeros(shape, bool)
        for row, number, line in places:
            if line[name] is not None:
                values[row, number], mask[row, number] = line[name], True
        batch |= {f"lines.{name}": values, f"lines.{name}_mask": mask}
    return batch


def _contents(batches) -> Counter:
    return Counter(
        tuple(batch[name][row][real].numpy().tobytes() for name in sorted(batch))
        for batch in batches
        for row, real in enumerate(batch["lines.line_mask"])
    )


def tables(bench: Bench) -> Report:
    report, tokenizer = Report("Ragged tables"), streamds_tokenizer(BERT)

    def sides(corpus):
        folder = our_folder(bench, corpus)
        rows = bench.remembered(f"{corpus.name}/rows", lambda: corpus.read(bench))
        lengths = {f"lines.{name}": length for name, length in TEXTS.items()}

        def ours(workers):
            stream = sds.open(folder).shuffle(buffer=BUFFER_ROWS).tokenize(tokenizer, columns=lengths)
            stream = stream.batch(SIZE, table=[f"lines.{name}" for name in NUMBERS], length=lengths)
            return sds.Loader(stream, num_workers=workers)

        def plain(workers):
            loader = DataLoader(rows, SIZE, shuffle=True, collate_fn=_collate, num_workers=workers)
            return ({name: torch.from_numpy(array) for name, array in batch.items()} for batch in loader)

        return {"streamds": ours, PLAIN: plain}

    ours, plain = (isolated(lambda side=side: _contents(side(0))) for side in sides(TABLES).values())
    if ours != plain:
        raise AssertionError("the two sides gave different batches")
    corpus = TABLES.times(40)
    total = corpus.size(bench)

    def run(side, workers):
        return epoch(partial(side, workers), lambda batch: batch["lines.line_mask"].shape[0], total, bench.limit)

    results = bench.contest({name: partial(run, side) for name, side in sides(corpus).items()})
    report.ranking("Tables", results)
    report.at_least("Over a Python collate", results["streamds"].rate / results[PLAIN].rate, 5, is_listed=False)
    return report
