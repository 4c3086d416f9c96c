"""Grain, over Parquet, with the iterators that its documentation gives for files with no random access."""

import grain
import numpy as np

from ..harness import BUFFER_ROWS
from . import huggingface

write = huggingface.write


def _plain(row):
    """Grain gives a list of records as a NumPy array."""
    return {name: list(value) if isinstance(value, np.ndarray) else value for name, value in row.items()}


def batches(folders, workload, collate, workers):
    files = [str(folder / f"part-{number}.parquet") for folder in folders for number in range(huggingface.FILES)]
    parts = grain.MapDataset.source(files).shuffle(seed=0).map(grain.experimental.ParquetIterDataset)
    rows = grain.experimental.InterleaveIterDataset(parts, cycle_length=len(folders))
    rows = grain.experimental.WindowShuffleIterDataset(rows, window_size=BUFFER_ROWS, seed=0)
    # Its worker processes are spawned, and would take longer to import transformers than an epoch lasts.
    groups = rows.batch(workload.group, batch_fn=lambda group: collate(list(map(_plain, group))))
    if workers:
        groups = grain.experimental.ThreadPrefetchIterDataset(groups, prefetch_buffer_size=2 * workers)
    return workload.finish(groups)
