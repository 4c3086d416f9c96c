"""What two workers gain where a Python function is the cost, and what they cost where it is not."""

from functools import partial

import streamds as sds

from ..corpus import SST2
from ..harness import WORKERS, Bench, epoch
from ..report import Report
from ..sides import our_folder, our_stream, total_of
from .epochs import PROSE, SENTENCES, SHORT_ROWS

MUCH_SLOWER = 0.8


def _count_trigrams(row: dict) -> dict:
    text, seen = row["sentence"], {}
    for start in range(len(text)):
        for size in (1, 2, 3):
            seen[text[start : start + size]] = start
    return {"pieces": len(seen)}


def workers(bench: Bench) -> Report:
    report, folder = Report("Workers"), our_folder(bench, SST2)

    def with_function():
        return SENTENCES.stream([sds.open(folder).map(_count_trigrams).filter(lambda row: row["pieces"])])

    def rate(stream, workload, total, count):
        def build():
            return sds.Loader(stream(), num_workers=count)

        return epoch(build, workload.count, total, 10 * bench.limit, workload.slack).rate

    cases = [
        ("SST-2 with a Python function", with_function, SENTENCES, 1.5),
        ("SST-2", our_stream(bench, SENTENCES), SENTENCES, MUCH_SLOWER),
        ("Novels", our_stream(bench, PROSE), PROSE, MUCH_SLOWER),
        ("Python rows", our_stream(bench, SHORT_ROWS), SHORT_ROWS, MUCH_SLOWER),
    ]
    rows = []
    for name, stream, workload, bound in cases:
        total = total_of(bench, workload)
        none, two = bench.medians({n: partial(rate, stream, workload, total, n) for n in WORKERS}).values()
        rows.append([name, f"{workload.unit.lower()}/s", none, two])
        report.at_least(f"{name}: two workers over none", two / none, bound)
    report.table(["Workload", "Unit", "No workers", "Two workers"], rows)
    return report
