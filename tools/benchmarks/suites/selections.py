"""The time and memory of the verbs that compute row numbers.

The rows are generated, and over half of them repeat an earlier one. Memory is the peak above that of the opened
dataset, in a new interpreter.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import streamds as sds

from .. import fresh
from ..harness import Bench, format_version
from ..report import Report


def selections(bench: Bench) -> Report:
    count = 1_000_000 if bench.quick else 10_000_000

    def write(folder: Path) -> None:
        numbers = pa.array(np.random.default_rng(0).integers(0, count // 2, count))
        texts = pc.binary_join_element_wise("the same first words ", numbers.cast(pa.string()), "")
        sds.convert(pa.table({"number": numbers, "text": texts}), folder)

    report, folder = Report("Selections"), bench.prepared(f"selections-{count}/streamds", write, format_version())
    rows = []
    for name in fresh.SELECTIONS:
        found = fresh.in_new_interpreter(fresh.select, folder, name)
        size = found["growth"] * 1e6 / count
        rows.append([f"`{name}`", found["seconds"], size])
        if not bench.quick:  # On fewer rows, the fixed memory of reading a column weighs too much.
            report.at_most(f"{name}: bytes a row", size, 32, "", is_listed=False)
    report.table([f"On {count:,} rows", "Time (s)", "Peak memory (bytes a row)"], rows)
    return report
