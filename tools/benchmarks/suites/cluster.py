"""The cores that feed a GPU, worked out from costs measured here and in the cloud suite."""

import time
from functools import partial

import streamds as sds

from ..harness import Bench
from ..peers import mapped
from ..report import Report
from ..sides import our_stream, pretokenized_folder, total_of
from .epochs import PROSE

GPUS, FLOPS = 1024, 400e12
MODELS = {"125M": 125e6, "1B": 1e9, "8B": 8e9}


def cluster(bench: Bench) -> Report:
    if not bench.result("cloud").exists():
        raise FileNotFoundError("This suite uses costs that the cloud suite measures. Run that first.")
    report, fetching = Report("Feeding GPUs"), Report.load(bench.result("cloud")).figures
    stream, folder = our_stream(bench, PROSE), pretokenized_folder(bench, PROSE, mapped)

    def cpu_seconds(build) -> float:
        began = time.process_time()
        sum(1 for _ in build())
        return time.process_time() - began

    sides = {"streamds": lambda: sds.Loader(stream()), "mapped": lambda: mapped.batches(folder, PROSE, 0)}
    seconds = bench.medians({name: partial(cpu_seconds, build) for name, build in sides.items()})
    ours, theirs = (spent / total_of(bench, PROSE) for spent in seconds.values())
    costs = {
        "Memory-mapped tokens": theirs,
        "streamds, raw text on a local disk": ours,
        "streamds, raw text in the cloud": ours + fetching["cpu_seconds"],
    }
    rates = {name: FLOPS / (6 * parameters) for name, parameters in MODELS.items()}  # Tokens a second, for one GPU.
    header = ["Cores to feed one GPU", "CPU for a million tokens (ms)", *(f"{name} parameters" for name in rates)]
    report.table(
        header, [[side, 1e9 * cost, *(rate * cost for rate in rates.values())] for side, cost in costs.items()]
    )
    rows = [
        [name, GPUS * rate, GPUS * rate * fetching["requests"], GPUS * rate * fetching["bytes"] / 1e6]
        for name, rate in rates.items()
    ]
    report.table([f"{GPUS:,} GPUs: parameters", "Tokens/s", "Requests/s to the cloud", "MB/s"], rows)
    return report
