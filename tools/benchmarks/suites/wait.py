"""How long a job waits for data. It goes at the pace of its slowest rank.

One rank runs steps of 20 ms on 8 × 4,096 tokens, with all defaults. For each step of a job of 64 ranks, the longest of
64 of that rank's waits is drawn. The first batch is left out. A step either sleeps, as while a GPU works, or launches
small operations, each of which needs the GIL. For those, what the step itself loses to the loader's threads counts too.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import streamds as sds

from ..corpus import CHATS, NOVELS, Corpus, parts, write_json_lines
from ..harness import Bench, isolated, seconds_of
from ..report import Report
from ..sides import our_folder
from ..tokenizing import GPT2, SMOLLM, streamds_tokenizer

STEP_SECONDS, RANKS, FILES = 0.02, 64, 8


def wait(bench: Bench) -> Report:
    report, steps, rows = Report("Waiting in a training loop"), 150 if bench.quick else 600, []
    texts = {
        "Prose": (NOVELS.times(4), {"tokenizer": streamds_tokenizer(GPT2)}),
        "Chats": (CHATS.times(12), {"tokenizer": streamds_tokenizer(SMOLLM), "messages": "messages"}),
    }
    for text, (corpus, arguments) in texts.items():
        converted = our_folder(bench, corpus)
        cases = {
            "converted": (converted, 0),
            "in place": (_lines(bench, corpus), 0),
            "a Python filter on two workers": (converted, 2),
        }
        for case, (folder, workers) in cases.items():
            train = partial(_train, partial(_loader, folder, arguments, workers), steps)
            # A run is hundreds of steps, so one is enough.
            waited, _ = isolated(partial(train, _sleeping))
            _, lost = isolated(partial(train, _launching))
            rows.append([f"{text}, {case}", waited, lost])
            report.at_most(f"{text}, {case}: the slowest rank's wait", waited, 1, " ms", is_listed=False)
    report.table(["Data", "Slowest rank's wait (ms)", "Slowest rank's loss in a step of small operations (ms)"], rows)
    return report


def _lines(bench: Bench, corpus: Corpus) -> Path:
    def write(folder: Path) -> None:
        for number, part in enumerate(parts(corpus.read(bench), FILES)):
            write_json_lines(part, folder / f"{number}.jsonl")

    return bench.prepared(f"{corpus.name}/lines", write)


def _loader(folder: Path, arguments: dict, workers: int) -> sds.Loader:
    rows = sds.open(folder).shuffle().repeat()
    if workers:
        rows = rows.filter(lambda row: len(str(row)) % 10)
    return sds.Loader(rows.tokenize(**arguments).pack(4096, too_long="drop").batch(8), num_workers=workers)


def _sleeping() -> Callable[[], None]:
    return partial(time.sleep, STEP_SECONDS)


def _launching() -> Callable[[], None]:
    """Thousands of operations that take half of the step, and then a wait for the device."""
    tensor = torch.zeros(8)

    def launch(count: int) -> None:
        for _ in range(count):
            torch.neg(tensor)
        bytes(8192)  # A real step allocates more, at which malloc tidies up. Else the loader would pay for that.

    count = int(2000 * STEP_SECONDS / 2 / min(seconds_of(partial(launch, 2000)) for _ in range(5)))
    return lambda: launch(count) or time.sleep(STEP_SECONDS / 2)


def _train(loader: Callable[[], sds.Loader], steps: int, make_step: Callable[[], Callable]) -> tuple[float, float]:
    """The slowest rank's mean wait, and how much longer its whole step is than with no loader, in milliseconds."""
    step = make_step()
    alone = [_idle_seconds(step) for _ in range(steps // 6)]
    batches = iter(loader())
    next(batches)
    idle, waits = np.array([(_idle_seconds(step), seconds_of(partial(next, batches))) for _ in range(steps)]).T
    return _slowest(waits), _slowest(idle + waits) - _slowest(alone)


def _idle_seconds(step: Callable[[], None]) -> float:
    """How long a step's thread does not run. Unlike its whole time, that does not follow the machine's speed."""
    worked = time.thread_time()
    return seconds_of(step) - (time.thread_time() - worked)


def _slowest(seconds) -> float:
    return 1000 * float(np.random.default_rng(0).choice(seconds, (20_000, RANKS)).max(axis=1).mean())
