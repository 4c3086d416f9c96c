"""A whole training job: a small language model on packed text, with checkpoints and an evaluation after each epoch.

    torchrun --nproc-per-node=2 docs/examples/torchrun_training.py DATA --folder run

DATA is anything that ``sds.open`` takes, with a column "text". Kill the job at any moment and run the same line again.
It goes on from its last checkpoint, and on the same number of ranks it ends with the same weights.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import streamds as sds


def token_losses(model, batch):
    """The loss of each token that is a target."""
    logits, targets = model(batch["input_ids"][:, :-1]), batch["labels"][:, 1:]
    return cross_entropy(logits.transpose(1, 2), targets, reduction="none")[targets != -100]


@torch.no_grad()
def evaluate(model, stream, device):
    """The mean loss of a token. Every rank calls this, and scores its own share."""
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    for batch in sds.Loader(stream):
        if not batch.filler:
            losses = token_losses(model, batch.to(device))
            totals[0] += losses.sum()
            totals[1] += len(losses)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--folder", type=Path, default=Path("run"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=100)
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    dist.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)
    is_first = dist.get_rank() == 0

    # Every rank builds the same streams, with the same seed. The loader gives each its share.
    train, validation = sds.open(args.data).holdout(0.1)
    loader = sds.Loader(train.shuffle(seed=0).tokenize("bytes").pack(64).batch(4))
    validation = validation.tokenize("bytes").pack(64).batch(4)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(260, 32), torch.nn.Linear(32, 260)).to(device)
    optimizer, step = torch.optim.AdamW(model.parameters(), lr=0.01), 0
    checkpoint = args.folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]
        if is_first:
            print(f"resumed at step {step}", flush=True)
    parallel = DistributedDataParallel(model)

    def save():
        """Rank 0's state of the loader serves all ranks. Renaming keeps a kill from leaving half a file."""
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        args.folder.mkdir(parents=True, exist_ok=True)
        unfinished = checkpoint.with_suffix(".part")
        torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, unfinished)
        unfinished.replace(checkpoint)
        print(f"saved step {step}", flush=True)

    for epoch in range(loader.epoch, args.epochs):
        for batch in loader:
            token_losses(parallel, batch.to(device)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if is_first and step % args.save_every == 0:
                save()
        loss = evaluate(model, validation, device)
        if is_first:
            print(f"epoch {epoch}: validation loss {loss:.4f}", flush=True)
    if is_first:
        save()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
