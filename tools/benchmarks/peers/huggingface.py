"""Hugging Face datasets, streaming from Parquet."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

from ..corpus import parts
from ..harness import BUFFER_ROWS

FILES = 8
ROW_GROUP_BYTES = 8 << 20


def write(rows, folder):
    for number, part in enumerate(parts(rows, FILES)):
        table = pa.Table.from_pylist(part)
        group = max(1, len(table) * ROW_GROUP_BYTES // table.nbytes)
        pq.write_table(table, folder / f"part-{number}.parquet", compression="zstd", row_group_size=group)


def batches(folders, workload, collate, workers, storage_options=None):
    streams = [
        datasets.IterableDataset.from_parquet(
            [f"{folder}/part-{number}.parquet" for number in range(FILES)], storage_options=storage_options
        )
        for folder in folders
    ]
    return _shuffled(streams, workload, collate, workers)


def in_place(files, storage_options, folder, columns, workload, collate, workers):
    paths = [f"{folder}/part-{number}.parquet" for number in range(files)]
    stream = datasets.IterableDataset.from_parquet(paths, columns=columns, storage_options=storage_options)
    return _shuffled([stream], workload, collate, workers)


def _shuffled(streams, workload, collate, workers):
    # By default the shuffle reads ten files at once, which would leave a single shard for all workers to share.
    options = {"seed": 0, "buffer_size": BUFFER_ROWS // len(streams), "max_buffer_input_shards": 1}
    streams = [stream.shuffle(**options) for stream in streams]
    stream = streams[0]
    if len(streams) > 1:
        stream = datasets.interleave_datasets(streams, stopping_strategy="all_exhausted_without_replacement")
    return workload.finish(DataLoader(stream, workload.group, collate_fn=collate, num_workers=workers))
