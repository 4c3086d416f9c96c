from collections import Counter
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import jax
import numpy as np
import pretrain_jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pretrain_jax import loader_of, restore, save, sharded

import streamds as sds
from tests.test_open_tokens import END, documents_of, write_pair

DOCUMENTS = documents_of(61)
documents = sds.open_tokens(write_pair(Path("a"), DOCUMENTS))
sharding = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))


def as_process(rank):
    """This process plays each of three in turn, for the example alone."""
    stand_in = {"process_index": lambda: rank, "process_count": lambda: 3}
    return patch.object(pretrain_jax, "jax", type("jax", (), stand_in))


@jax.jit
@jax.value_and_grad
def loss_of(table, inputs, labels):
    scores = jax.numpy.take_along_axis(jax.nn.log_softmax(table[inputs]), labels.clip(0)[..., None], -1)[..., 0]
    return -(scores * (labels >= 0)).sum() / (labels >= 0).sum()


table, losses = np.zeros((64, 64), np.float32), []
for inputs, labels in islice(sharded(loader_of(documents.shuffle().repeat(), 16, 4, END), 4, sharding), 40):
    assert [shard.data.shape for shard in inputs.addressable_shards] == [(2, 16)] * 2
    loss, gradient = loss_of(table, inputs, labels)
    table, losses = table - 40 * gradient, [*losses, loss]
assert losses[-1] < losses[0] / 2

following, steps, scored = [], set(), Counter()
for rank in range(3):
    with as_process(rank):
        validation, loader = loader_of(documents, 16, 4, END), loader_of(documents.shuffle().repeat(), 16, 4, END)
        batches = iter(loader)
        list(islice(batches, 5))
        save(loader, ".")
    following.append(next(batches)["labels"].tolist())
    labels = np.array([labels for _, labels in sharded(validation, 4, sharding)])
    steps.add(len(labels))
    scored.update(labels[labels >= 0].tolist())
assert len(steps) == 1
every = Counter(id for ids in DOCUMENTS for id in ids)
assert (scored <= every, (every - scored).total()) == (True, 3)  # Nothing predicts the first token of each lane.
for rank in range(3):
    with as_process(rank):
        restore(loader := loader_of(documents.shuffle().repeat(), 16, 4, END), ".")
    assert next(iter(loader))["labels"].tolist() == following[rank]
