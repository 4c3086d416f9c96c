"""Questions about a column of token lists.

Every side's dataset is open before the clock starts. streamds finds the longest list in its index, and reads no row.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

import streamds as sds

from .. import fresh
from ..corpus import SST2
from ..harness import Bench, format_version, seconds_of
from ..report import Report
from ..sides import our_folder
from ..tokenizing import BERT, streamds_tokenizer, transformers_tokenizer

ROWS = 300_000


def _token_lists() -> pa.Table:
    random = np.random.default_rng(0)
    offsets = np.concatenate([[0], random.integers(8, 128, ROWS).cumsum()]).astype(np.int32)
    ids = (random.zipf(1.2, offsets[-1]) % 30_000).astype(np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, ids)})


def _stored(bench: Bench, times: int) -> Path:
    def write(folder: Path) -> None:
        sds.convert(pa.concat_tables([_token_lists()] * times), folder)

    return bench.prepared(f"token-lists-x{times}/streamds", write, format_version())


def _stored_frame(bench: Bench) -> Path:
    """Converted from a DataFrame, in which each cell is a NumPy array."""

    def write(folder: Path) -> None:
        sds.convert(_token_lists().to_pandas(), folder)

    return bench.prepared("token-arrays/streamds", write, format_version())


def _timed(load: Callable, ask: Callable) -> tuple[float, int]:
    """The seconds that ``ask`` takes on what ``load`` gives, and the sum of its answer."""
    data = load()
    began = time.perf_counter()
    answer = ask(data)
    return time.perf_counter() - began, int(np.sum(answer))


def _batching_seconds(count: int) -> float:
    wide = sds.from_rows(pa.table({f"column {number}": np.arange(1000) + number for number in range(count)}))
    return seconds_of(lambda: list(sds.Loader(wide.batch(32), format="numpy")))


def columns(bench: Bench) -> Report:
    report, ours, sentences = Report("Columns"), _stored(bench, 1), our_folder(bench, SST2)
    saved = bench.prepared("token-lists-x1/arrow", lambda folder: datasets.Dataset(_token_lists()).save_to_disk(folder))
    tokenizer, reference = streamds_tokenizer(BERT), transformers_tokenizer(BERT)
    stored, theirs = partial(sds.open, ours), partial(datasets.load_from_disk, saved)

    def longest(dataset):
        return dataset.column("input_ids").lengths().max()

    def map_and_max(dataset):
        mapped = dataset.map(lambda rows: {"n": list(map(len, reference(rows["sentence"])["input_ids"]))}, batched=True)
        return max(mapped["n"][:])

    questions = {
        "The longest of a DataFrame's NumPy arrays": {
            "streamds": (partial(sds.open, _stored_frame(bench)), longest),
            "pandas, in memory": (lambda: theirs().to_pandas(), lambda frame: frame.input_ids.apply(len).max()),
        },
        "All lengths": {
            "streamds": (stored, lambda dataset: dataset.column("input_ids").lengths().to_numpy()),
            "Hugging Face, lists": (theirs, lambda dataset: list(map(len, dataset["input_ids"][:]))),
            "Hugging Face, NumPy": (theirs, lambda ds: list(map(len, ds.with_format("numpy")["input_ids"][:]))),
        },
        "The longest of SST-2, tokenized on the way": {
            "streamds": (partial(sds.open, sentences), lambda ds: longest(ds.tokenize(tokenizer, "sentence"))),
            "Hugging Face `map`": (lambda: datasets.Dataset.from_list(SST2.read(bench)), map_and_max),
        },
    }
    rows = []
    for question, sides in questions.items():
        seconds, answers = {}, set()
        for name, side in sides.items():
            seconds[name], answer = bench.middle(partial(_timed, *side))
            answers.add(answer)
            rows.append([question, name, 1000 * seconds[name]])
        if len(answers) > 1:
            raise AssertionError(f"{question}: the answers differ: {answers}")
        our_seconds = seconds.pop("streamds")
        report.at_least(f"{question}: over the best other way", min(seconds.values()) / our_seconds, 10)
    report.table(["Question", "Side", "Time (ms)"], rows)
    small, large = (fresh.in_new_interpreter(fresh.median_length, _stored(bench, n))["peak"] for n in (1, 10))
    report.at_most("Peak memory for the median length, at ten times the rows", large / small, 1.2)
    narrow, wide = bench.medians({count: partial(_batching_seconds, count) for count in (500, 5000)}).values()
    report.at_most("Time to batch 5,000 columns in memory, over 500", wide / narrow, 15)
    return report
