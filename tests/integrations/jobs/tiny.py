"""What the training jobs share: small streams, a model, and a record of batches that survives a kill."""

import json
import os
import signal
from pathlib import Path

import streamds as sds


def rows(count, first=0):
    return sds.from_rows(
        [{"id": n, "text": f"{n} " + "abcdefg"[n % 7] * (n * 5 % 23)} for n in range(first, first + count)]
    )


def stream(kind):
    """Batches of tokens. "sized" has 13 an epoch; only reading tells for "packed", whose lanes are unequal."""
    if kind == "sized":
        return rows(50).shuffle().tokenize("bytes", style="causal").batch(4)
    tasks = {"a": rows(40).filter(lambda row: row["id"] < 12 or row["id"] % 4 == 0), "b": rows(16, 100)}
    packed = sds.mix(tasks).shuffle().tokenize("bytes").pack(20)
    return (packed.repeat() if kind == "endless" else packed).batch(2)


def first_epoch(kind):
    """Its steps on two ranks. For an endless stream, some number."""
    loaders = [sds.Loader(stream(kind), rank=rank, world_size=2, uneven="keep", format="numpy") for rank in range(2)]
    return 8 if kind == "endless" else max(len(list(loader)) for loader in loaders)


def rank():
    return int(os.environ.get("RANK", 0))


def record(folder, run, batch, kill_at=None):
    """Note a batch that is about to be trained on. Rank 0 is killed in place of its ``kill_at``-th."""
    path = Path(folder, f"{run}-{rank()}.jsonl")
    if rank() == 0 and kill_at is not None and path.exists() and len(path.read_text().splitlines()) == kill_at:
        os.kill(os.getpid(), signal.SIGKILL)
    with path.open("a") as log:
        print(json.dumps(None if batch.filler else batch["input_ids"].tolist()), file=log)


def recorded(folder, run):
    """The steps of a run, each a list of its ranks' batches, with None for filler."""
    logs = sorted(Path(folder).glob(f"{run}-*.jsonl"))
    return list(zip(*([json.loads(line) for line in log.read_text().splitlines()] for log in logs), strict=False))


def real(steps):
    """The rows that are not filler, without their padding, whichever rank got each."""
    return sorted([id for id in row if id != 256] for step in steps for batch in step for row in batch or ())


def model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(260, 8), torch.nn.Linear(8, 260))


def loss(model, batch):
    import torch

    logits = model(batch["input_ids"][:, :-1])
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:])


def weights(model):
    return [value for parameter in model.parameters() for value in parameter.detach().flatten().tolist()]
