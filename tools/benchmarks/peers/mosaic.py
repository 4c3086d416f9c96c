"""Mosaic Streaming. It decompresses each shard into a local folder, which is empty at the start of a first epoch."""

import sys
import tempfile
from types import ModuleType

from torch.utils.data import DataLoader

from ..harness import BUFFER_ROWS

sys.modules["streaming.vision"] = ModuleType("streaming.vision")  # The only part that needs torchvision.
import streaming  # noqa: E402

ENCODINGS = {str: "str", int: "int", bytes: "bytes", list: "json"}


def writer(example, folder):
    columns = {name: ENCODINGS[type(value)] for name, value in example.items()}
    return streaming.MDSWriter(out=str(folder), columns=columns, compression="zstd")


def write(rows, folder):
    with writer(rows[0], folder) as shards:
        for row in rows:
            shards.write(row)


def batches(folders, workload, collate, workers):
    streams = [streaming.Stream(remote=str(folder), local=tempfile.mkdtemp()) for folder in folders]
    dataset = streaming.StreamingDataset(
        streams=streams, batch_size=workload.group, shuffle=True, shuffle_block_size=BUFFER_ROWS
    )
    return workload.finish(DataLoader(dataset, workload.group, collate_fn=collate, num_workers=workers))
