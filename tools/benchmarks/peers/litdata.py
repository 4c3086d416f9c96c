"""LitData, with the chunk size that its documentation advises. It shuffles chunks, and rows within them."""

import os
import tempfile

import litdata
from litdata.streaming import downloader
from litdata.streaming.item_loader import ParquetLoader

from ..corpus import parts


def optimize(function, inputs, folder, workers):
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = tempfile.mkdtemp()
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = tempfile.mkdtemp()
    options = {"chunk_bytes": "64MB", "compression": "zstd", "start_method": "fork", "verbose": False}
    litdata.optimize(function, inputs, str(folder), num_workers=workers, **options)


def write(rows, folder):
    halves = parts(rows, 2)

    def half(number):
        yield from halves[number]

    optimize(half, [0, 1], folder, workers=2)


def batches(folders, workload, collate, workers, storage_options=None):
    if storage_options:  # The server on loopback speaks plain HTTP, and LitData does not pass this option to obstore.
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    streams = [
        litdata.StreamingDataset(
            str(folder), shuffle=True, storage_options=storage_options, cache_dir=storage_options and tempfile.mkdtemp()
        )
        for folder in folders
    ]
    stream = streams[0] if len(streams) == 1 else litdata.CombinedStreamingDataset(streams)
    loader = litdata.StreamingDataLoader(stream, batch_size=workload.group, collate_fn=collate, num_workers=workers)
    return workload.finish(loader)


def index_parquet(folder, index_folder):
    litdata.index_parquet_dataset(str(folder), str(index_folder))


def in_place(index_folder, storage_options, folder, columns, workload, collate, workers):
    """It needs an index of the Parquet files, which is made beforehand and not timed."""
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    stream = litdata.StreamingDataset(
        folder,
        item_loader=ParquetLoader(columns=columns),
        index_path=str(index_folder),
        shuffle=True,
        storage_options=storage_options,
        cache_dir=tempfile.mkdtemp(),
    )
    context = "spawn" if workers else None
    loader = litdata.StreamingDataLoader(
        stream, batch_size=workload.group, collate_fn=collate, num_workers=workers, multiprocessing_context=context
    )
    if workers:  # It refuses to fork for the sake of Polars, which it does not use here. A fork starts far sooner.
        loader.multiprocessing_context = "fork"
    return workload.finish(loader)
