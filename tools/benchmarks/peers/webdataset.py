"""WebDataset at its quickest: one msgpack member a row, in plain tar files, since it reads no zstd by itself."""

import msgpack
import webdataset
from torch.utils.data import DataLoader

from ..corpus import parts
from ..harness import BUFFER_ROWS

FILES = 8


def write(rows, folder):
    for number, part in enumerate(parts(rows, FILES)):
        with webdataset.TarWriter(str(folder / f"part-{number}.tar"), encoder=False) as tar:
            for key, row in enumerate(part):
                tar.write({"__key__": f"{number}-{key}", "mp": msgpack.packb(row)})


def batches(folders, workload, collate, workers):
    streams = [
        webdataset.WebDataset([str(path) for path in sorted(folder.glob("*.tar"))], shardshuffle=FILES)
        .shuffle(BUFFER_ROWS // len(folders))
        .map(_decode)
        for folder in folders
    ]
    stream = streams[0] if len(streams) == 1 else webdataset.RandomMix(streams, longest=True)
    return workload.finish(DataLoader(stream, workload.group, collate_fn=_without_keys(collate), num_workers=workers))


def _decode(sample):
    return (msgpack.unpackb(sample["mp"]),)  # In a tuple, or ``map`` would add the sample's key to the row.


def _without_keys(collate):
    return lambda samples: collate([row for (row,) in samples])
