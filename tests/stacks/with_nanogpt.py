import numpy as np
import torch
from pretrain_nanogpt import train

from tests.stacks.ranks import on_ranks

ids = np.random.default_rng(0).integers(1, 32, 6000).astype("uint16")
ids[:5000].tofile("train.bin")
ids[5000:].tofile("val.bin")
torch.optim.AdamW([torch.zeros(1)])  # Its imports are slow, and the ranks inherit them.


def run(checkpoint, steps):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(32, 32))
    train(model, torch.optim.AdamW(model.parameters()), ".", checkpoint, steps, 35, block_size=8, batch_size=2)
    return model.module.weight.tolist()


straight, stopped = on_ranks(2, run, "straight.pt", 80), on_ranks(2, run, "stopped.pt", 72)
assert on_ranks(2, run, "stopped.pt", 80) == straight != stopped
