"""What two workers gain where a Python function is the cost."""

from functools import partial

import streamds as sds

from ..corpus import SST2
from ..harness import WORKERS, Bench, epoch
from ..report import Report
from ..sides import our_folder
from ..tokenizing import streamds_tokenizer
from .epochs import SENTENCES


def _count_trigrams(row: dict) -> dict:
    text, seen = row["sentence"], {}
    for start in range(len(text)):
        for size in (1, 2, 3):
            seen[text[start : start + size]] = start
    return {"pieces": len(seen)}


def workers(bench: Bench) -> Report:
    report, folder, total = Report("Workers"), our_folder(bench, SST2), SST2.size(bench)
    streamds_tokenizer(SENTENCES.tokenizer)

    def rate(count):
        def build():
            rows = sds.open(folder).map(_count_trigrams).filter(lambda row: row["pieces"])
            return sds.Loader(SENTENCES.stream([rows]), num_workers=count)

        return epoch(build, SENTENCES.count, total, 10 * bench.limit).rate

    none, two = bench.medians({count: partial(rate, count) for count in WORKERS}).values()
    report.table(["Workers", "Rows/s"], [[0, none], [2, two]])
    report.at_least("Two workers over none", two / none, 1.5)
    return report
