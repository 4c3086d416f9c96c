from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pretrain_torchtitan import TokenLoader
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.validate import Validator
from torchtitan.config import ParallelismConfig
from torchtitan.distributed import ParallelDims, parallel_dims
from torchtitan.tools import utils

from tests.stacks.ranks import on_ranks
from tests.test_open_tokens import END, documents_of, write_pair

utils.device_type = parallel_dims.device_type = "cpu"
START = 99
DOCUMENTS = documents_of(61)
CONFIG = TokenLoader.Config(dataset_path=str(write_pair(Path("a"), DOCUMENTS)))
SIZES = {"tokenizer": SimpleNamespace(bos_id=START, eos_id=END), "seq_len": 16, "local_batch_size": 2}


class Model(torch.nn.Embedding):
    def forward(self, inputs, positions):
        assert (positions[inputs == START] == 0).all()
        return super().forward(inputs)


MODEL = Model(100, 100)


def place(tensor_parallel):
    return {"dp_rank": dist.get_rank() // tensor_parallel, "dp_world_size": dist.get_world_size() // tensor_parallel}


def taken(batches, count):
    return [(inputs["input"].tolist(), labels.tolist()) for inputs, labels in islice(batches, count)]


def validate_and_save():
    losses = []
    dims = ParallelDims(dp_replicate=1, dp_shard=2, cp=1, tp=1, pp=1, ep=1, world_size=2)
    validator = Validator.Config(dataloader=CONFIG).build(
        parallelism=ParallelismConfig(),
        parallel_dims=dims,
        loss_fn=CrossEntropyLoss.Config().build(),
        validation_context=nullcontext,
        metrics_processor=SimpleNamespace(
            ntokens_since_last_log=0, log_validation=lambda loss, step: losses.append(loss)
        ),
        **SIZES,
        **place(1),
    )
    loader = CONFIG.build(**SIZES, **place(1), snapshot_every_n_steps=None)
    batches = iter(loader)
    for step in range(2):
        taken(batches, 3)
        validator.validate([MODEL], step)
    dcp.save({"dataloader": loader}, checkpoint_id="checkpoint")
    return losses, taken(batches, 4)


def resume(tensor_parallel):
    loader = CONFIG.build(**SIZES, **place(tensor_parallel))
    dcp.load({"dataloader": loader}, checkpoint_id="checkpoint")
    batches = taken(loader, 4)
    dcp.save({"dataloader": loader}, checkpoint_id=f"checkpoint-{dist.get_world_size()}")
    return batches


(losses, first), (_, second) = on_ranks(2, validate_and_save)
inputs = torch.tensor([id for ids in DOCUMENTS for id in [START, *ids[:-1]]])
targets = torch.tensor([id for ids in DOCUMENTS for id in ids])
assert losses == pytest.approx([torch.nn.functional.cross_entropy(MODEL.weight[inputs], targets).item()] * 2)
assert on_ranks(4, resume, 2) == [first, first, second, second]
assert on_ranks(2, resume, 2) == [[first[0], second[0], first[1], second[1]]] * 2
