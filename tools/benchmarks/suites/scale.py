"""Time and memory at ten times the data, memory against the buffer, and an index of ten billion rows.

Memory is the peak resident size of a new interpreter with no workers and no torch. The larger data repeats the smaller,
which favours the engine's table of words. The large index is made up, over a store in memory.
"""

from dataclasses import replace
from functools import partial

import streamds as sds

from .. import fresh
from ..corpus import NOVELS, SST2
from ..harness import Bench, epoch
from ..report import Report, figure
from ..sides import our_folder, total_of
from ..tokenizing import GPT2, streamds_tokenizer
from .epochs import PROSE, SHORT_ROWS

SMALL_BUFFER, LARGE_BUFFER_MIB = "2MiB", 32


def scale(bench: Bench) -> Report:
    report, rows = Report("Scale"), []
    streamds_tokenizer(GPT2)

    def rate(workload, folder, total):
        def build():
            return sds.Loader(workload.stream([sds.open(folder)], SMALL_BUFFER))

        return epoch(build, workload.count, total, 30 * bench.limit, workload.slack).rate

    def peak(folder, buffer, tokenizer):
        return fresh.in_new_interpreter(fresh.read_epoch, folder, buffer, tokenizer)["peak"]

    for name, workload, corpus, copies in (("Python rows", SHORT_ROWS, SST2, 5), ("Packed novels", PROSE, NOVELS, 1)):
        once = total_of(bench, replace(workload, corpora=(corpus,)))
        folders = {times: our_folder(bench, corpus.times(times)) for times in (copies, 10 * copies)}
        rates = bench.medians({times: partial(rate, workload, folders[times], times * once) for times in folders})
        peaks = {times: peak(folder, SMALL_BUFFER, workload.tokenizer) for times, folder in folders.items()}
        rows.append([name, f"{copies * once:,} {workload.unit.lower()}", peaks[copies]])
        report.at_most(f"{name}: time a row at ten times the data", rates[copies] / rates[10 * copies], 1.2)
        report.at_most(f"{name}: peak memory at ten times the data", peaks[10 * copies] / peaks[copies], 1.2)
        extra = peak(folders[10 * copies], f"{LARGE_BUFFER_MIB}MiB", workload.tokenizer) - peaks[10 * copies]
        buffers = extra * 1e6 / (LARGE_BUFFER_MIB << 20)
        report.at_most(f"{name}: memory above the overhead, with {LARGE_BUFFER_MIB} MiB", buffers, 3, " buffers")
    report.table(["Workload", "The smaller epoch", f"Overhead: peak with a buffer of {SMALL_BUFFER} (MB)"], rows)

    huge = fresh.in_new_interpreter(fresh.plan_huge)
    report.blocks.append(
        f"On ten billion rows, rank 1,023 of 1,024 plans {huge['steps']:,} steps, and has its first batch after "
        f"{figure(huge['first_batch'])} s."
    )
    report.at_most("Ten billion rows: opening and planning", huge["seconds"], 1, " s")
    report.at_most("Ten billion rows: memory that this adds", huge["growth"], 200, " MB")
    return report
