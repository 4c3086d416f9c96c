"""A loop in the manner of nanoGPT, over its train.bin and val.bin. See docs/pretraining.md.

It fetches one batch ahead, and evaluates and saves on rank 0 alone. ``model`` gives logits, and may be wrapped in DDP.
"""

import os

import torch
from torch.nn.functional import cross_entropy

import streamds as sds


def batches_of(rows, block_size, batch_size):
    return rows.pack(block_size, shift=True).batch(batch_size)


@torch.no_grad()
def evaluate(model, batches):
    total = targets = 0
    for batch in sds.Loader(batches, world_size=1):  # This rank reads all of them.
        total += cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"], reduction="sum").item()
        targets += (batch["labels"] != -100).sum().item()
    return total / targets


def train(model, optimizer, folder, checkpoint, steps, save_every, block_size=1024, batch_size=12):
    # The text jumps where two shuffled rows meet. Long rows make that rare.
    rows = {name: sds.open_tokens(f"{folder}/{name}.bin", "uint16", 16 * block_size) for name in ("train", "val")}
    loader = sds.Loader(batches_of(rows["train"].shuffle().repeat(), block_size, batch_size))
    plain, done = getattr(model, "module", model), 0
    if os.path.exists(checkpoint):
        saved = torch.load(checkpoint)
        plain.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        done = saved["step"]

    batches = iter(loader)
    batch = next(batches)
    for step in range(done + 1, steps + 1):
        loss = cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"])
        # The state is taken before the next batch is, or a resumed run would miss that batch.
        state = loader.state_dict() if step % save_every == 0 and os.environ.get("RANK", "0") == "0" else None
        batch = next(batches)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if state is not None:
            print(f"step {step}: val loss {evaluate(plain, batches_of(rows['val'], block_size, batch_size)):.4f}")
            weights = {"model": plain.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**weights, "loader": state, "step": step}, checkpoint)
