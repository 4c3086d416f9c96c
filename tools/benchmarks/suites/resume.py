"""The first batch after a resume, early and late in an epoch, and what saving states costs.

The time runs from opening the data, with no workers. Each resumed batch is compared with that of an unbroken run.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import islice

import torch

import streamds as sds

from ..corpus import NOVELS, SST2
from ..harness import Bench, isolated
from ..report import Report
from ..sides import our_stream
from ..tokenizing import BERT, GPT2
from ..workloads import Classification, Pretraining
from .epochs import MIXTURE

EVERY = 100


def resume(bench: Bench) -> Report:
    report, rows = Report("Resuming"), []
    cases = {
        "SST-2 five times over": Classification((SST2.times(5),), BERT),
        "Two prompted tasks": MIXTURE,
        "Packed novels five times over": Pretraining((NOVELS.times(5),), GPT2),
    }
    for name, workload in cases.items():
        stream = our_stream(bench, workload)
        share, steps = bench.middle(partial(_cost_of_states, stream))
        stops = isolated(partial(_stops, stream, [steps // 100, steps * 99 // 100]))
        early, late = bench.medians({n: partial(_resume, stream, *stop) for n, stop in enumerate(stops)}).values()
        rows.append([name, f"{steps:,}", 1000 * early, 1000 * late])
        report.at_most(f"{name}: first batch at 99% over that at 1%", late / early, 1.5)
        report.at_most(f"{name}: `state_dict()` every {EVERY} steps, of the epoch", 100 * share, 1, "%")
    report.table(["Workload", "Steps", "First batch at 1% (ms)", "At 99% (ms)"], rows)
    return report


def _cost_of_states(stream: Callable) -> tuple[float, int]:
    began, spent = time.perf_counter(), 0.0
    loader = sds.Loader(stream())
    for step, _ in enumerate(loader, 1):
        if not step % EVERY:
            before = time.perf_counter()
            loader.state_dict()
            spent += time.perf_counter() - before
    return spent / (time.perf_counter() - began), step


def _stops(stream: Callable, steps: list[int]) -> list[tuple[dict, list]]:
    """The state after each count of steps, and the ids of the batch that follows it."""
    loader, stops, done = sds.Loader(stream()), [], 0
    batches = iter(loader)
    for step in steps:
        sum(1 for _ in islice(batches, step - done))
        stops.append((loader.state_dict(), next(batches)["input_ids"].tolist()))
        done = step + 1
    return stops


def _resume(stream: Callable, state: dict, due: list) -> float:
    began = time.perf_counter()
    loader = sds.Loader(stream())
    loader.load_state_dict(state)
    batches = iter(loader)
    batch = next(batches)
    seconds = time.perf_counter() - began
    if not torch.equal(batch["input_ids"], torch.tensor(due)):
        raise AssertionError("the resumed loader gave another batch")
    return seconds
