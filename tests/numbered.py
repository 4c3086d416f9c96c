"""Datasets whose rows have distinct ids, and ways to run loaders over them."""

import json

import numpy as np
import pyarrow as pa

import streamds as sds
from streamds.format import Contents, Destination, ShardWriter
from streamds.storage import Store


def numbered(folder, shards, block_rows=8, first=0, mode="create", **columns):
    """Shards of so many rows. Each row has an ``id``, a ``text`` of 1 to 40 letters, and any ``columns`` of its id."""
    store = Store(folder)
    destination = Destination(store, mode)
    with ShardWriter(store, block_rows=block_rows) as writer:
        for rows in [shards] if isinstance(shards, int) else shards:
            ids = range(first, first + rows)
            made = {"id": lambda n: n, "text": lambda n: chr(97 + n % 26) * (1 + n * 7 % 40)} | columns
            writer.write(pa.table({name: list(map(make, ids)) for name, make in made.items()}))
            writer.cut()
            first += rows
        destination.commit({"train": Contents(writer.close())})
    return sds.open(folder)


def loader(stream, **options):
    return sds.Loader(stream, format="numpy", **options)


def plain(item):
    """A row or batch as lists, to compare."""
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in item.items()}


def ids(items):
    """The ids of the rows that are not filler."""
    return [int(id) for item in items if not getattr(item, "filler", False) for id in np.atleast_1d(item["id"])]


def stored(state):
    """A state as it comes back from a file."""
    return json.loads(json.dumps(state))


def resumed(stream, state, allow_changes=False, **options):
    fresh = loader(stream, **options)
    fresh.load_state_dict(stored(state), allow_changes=allow_changes)
    return fresh
