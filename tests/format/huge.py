"""A made-up dataset of ten billion rows, in a fake store that answers for every shard with the same bytes.

    url = huge_url()          # Takes a second or so; do it before measuring.
    dataset = sds.open(url)   # Columns: text, label and position (within the shard).

The URL holds all that is needed to make the dataset, so it works in any process that has imported this module.
"""

from functools import cache

import fsspec
import numpy as np
import pyarrow as pa

from streamds.format import Contents, ShardWriter
from streamds.format.documents import pack_numbers
from streamds.format.index import describe_split
from streamds.format.versions import POINTER, encode_index, version_name, write_pointer
from streamds.storage import Store


def huge_url(rows=10_000_000_000, shard_rows=100_000):
    assert rows % shard_rows == 0
    _files(rows, shard_rows)
    return f"huge://{rows}-{shard_rows}"


@cache
def _files(rows, shard_rows):
    store = Store(f"memory://huge-{rows}-{shard_rows}")
    positions = np.arange(shard_rows)
    texts = [f"this is made-up row {position} of its shard" for position in range(shard_rows)]
    with ShardWriter(store, shard_size=1 << 40) as writer:
        writer.write(pa.table({"text": texts, "label": positions % 2, "position": positions}), "made-up")
        (shard,) = writer.close()
    count = rows // shard_rows
    entry = describe_split(Contents([shard]))
    random = np.random.default_rng(0)
    entry["shards"] = {key: numbers * count for key, numbers in entry["shards"].items()}
    entry["shards"]["digests"] = random.bytes(16 * count)
    origins = random.integers(2**63, size=count)  # A source file for each shard.
    entry["segments"] = pack_numbers(np.stack([origins, np.zeros(count, int), np.full(count, shard_rows)], axis=1))
    entry["stored_size"] *= count
    for column in entry["columns"]:
        column |= {key: column[key] * count for key in ("size", "sum", "sum_length") if key in column}
    write_pointer(store, 1)
    files = {name: store.read(name, limit=1 << 30) for name in (POINTER, shard["name"])}
    store.delete(files)
    files["shard"] = files.pop(shard["name"])
    return files | {version_name(1): encode_index(1, {"train": entry})}


class _HugeFileSystem(fsspec.AbstractFileSystem):
    protocol = "huge"

    def _contents(self, path):
        sizes, _, name = self._strip_protocol(path).partition("/")
        found = _files(*map(int, sizes.split("-"))).get("shard" if name.startswith("shards/") else name)
        if found is None:
            raise FileNotFoundError(path)
        return found

    def cat_file(self, path, start=None, end=None, **_):
        return self._contents(path)[start:end]

    def info(self, path, **_):
        return {"name": path, "size": len(self._contents(path)), "type": "file"}


fsspec.register_implementation("huge", _HugeFileSystem, clobber=True)
