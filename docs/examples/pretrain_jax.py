"""Batches as JAX arrays that are sharded over all devices. See docs/pretraining.md.

JAX's processes have no channel that a loader can use, so each saves its own state, and each loads them all.
"""

import json
from pathlib import Path

import jax
import numpy as np

import streamds as sds


def loader_of(documents, length, rows_per_process, end_id):
    batches = documents.pack(length, shift=True, end_id=end_id).batch(rows_per_process)
    return sds.Loader(batches, rank=jax.process_index(), world_size=jax.process_count(), format="numpy")


def sharded(loader, rows_per_process, sharding):
    """Each step's inputs and labels. Labels are -100 where nothing is to be scored."""
    for batch in loader:
        labels = np.full_like(batch["labels"], -100) if batch.filler else batch["labels"]
        lacking = (0, rows_per_process - len(labels)), (0, 0)  # The last batch of a validation set may be short.
        arrays = np.pad(batch["input_ids"], lacking), np.pad(labels, lacking, constant_values=-100)
        yield tuple(jax.make_array_from_process_local_data(sharding, each.astype(np.int32)) for each in arrays)


def save(loader, folder):
    Path(folder, f"loader-{jax.process_index()}.json").write_text(json.dumps(loader.state_dict()))


def restore(loader, folder):
    loader.load_state_dict([json.loads(path.read_text()) for path in Path(folder).glob("loader-*.json")])
