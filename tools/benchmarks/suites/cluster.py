"""What 1,024 GPUs would need, worked out from costs measured here and in the cloud suite."""

import time

import streamds as sds

from ..harness import Bench
from ..report import Report
from ..sides import our_stream, total_of
from .epochs import PROSE

GPUS, FLOPS = 1024, 400e12
MODELS = {"125M": 125e6, "1B": 1e9, "8B": 8e9, "70B": 70e9}


def cluster(bench: Bench) -> Report:
    if not bench.result("cloud").exists():
        raise FileNotFoundError("This suite uses costs that the cloud suite measures. Run that first.")
    report, fetching = Report("1,024 GPUs"), Report.load(bench.result("cloud")).figures
    stream, tokens = our_stream(bench, PROSE), total_of(bench, PROSE)

    def cpu_seconds() -> float:
        began = time.process_time()
        sum(1 for _ in sds.Loader(stream()))
        return time.process_time() - began

    preparing = bench.middle(cpu_seconds) / tokens
    costs = [1e6 * preparing, 1e6 * fetching["cpu_seconds"], 1e6 * fetching["requests"], fetching["bytes"]]
    header = ["For a million tokens", "CPU, raw text to batches (s)", "CPU, fetching (s)", "Requests", "MB fetched"]
    report.table(header, [["Measured", *costs]])
    rows = []
    for name, parameters in MODELS.items():
        rate = GPUS * FLOPS / (6 * parameters)
        cores = rate * (preparing + fetching["cpu_seconds"])
        rows.append([name, rate, cores, cores / GPUS, rate * fetching["requests"], rate * fetching["bytes"] / 1e6])
    report.table(["Parameters", "Tokens/s", "Cores in all", "Cores a GPU", "Requests/s", "MB/s"], rows)
    return report
