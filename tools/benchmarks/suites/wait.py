"""How long a training loop waits for data, over the boundaries of shuffle windows and of epochs.

Steps of 20 ms on 8 × 1,024 tokens hold the GIL for half of their time. The loader has two persistent workers, and runs
two short epochs of five shuffle windows each.
"""

import time

import streamds as sds

from ..corpus import NOVELS
from ..harness import Bench
from ..report import Report
from ..sides import our_folder
from ..tokenizing import streamds_tokenizer
from .epochs import PROSE

STEP_SECONDS, EPOCHS, WINDOWS = 0.02, 2, 5


def _step() -> None:
    """Holds the GIL for half of its time."""
    busy_until = time.perf_counter() + STEP_SECONDS / 2
    while time.perf_counter() < busy_until:
        pass
    time.sleep(STEP_SECONDS / 2)


def wait(bench: Bench) -> Report:
    report, documents = Report("Waiting in a training loop"), 1000 if bench.quick else 2500
    folder = our_folder(bench, NOVELS.sample(documents))
    streamds_tokenizer(PROSE.tokenizer)

    def train() -> tuple[float, int, float, float, float]:
        began = ready = time.perf_counter()
        stream = PROSE.stream([sds.open(folder)], buffer=documents // WINDOWS)
        loader, waits = sds.Loader(stream, num_workers=2, persistent_workers=True), []
        for _ in range(EPOCHS):
            boundary = len(waits)
            for _ in loader:
                waits.append(time.perf_counter() - ready)
                _step()
                ready = time.perf_counter()
        share = sum(waits[1:]) / (ready - began - waits[0])
        return share, len(waits), waits[0], waits[boundary], max(waits[1:boundary] + waits[boundary + 1 :])

    share, steps, *waits = bench.middle(train)
    header = ["Steps", "First batch (ms)", "Between epochs (ms)", "Longest other wait (ms)"]
    report.table(header, [[steps, *(1000 * seconds for seconds in waits)]])
    report.at_most("Time spent waiting, after the first batch", 100 * share, 2, "%")
    return report
