"""Jobs under Lightning."""

import contextlib
import importlib
import os
import pickle
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.distributed.fsdp import fully_shard

import streamds as sds
from streamds.integrations.lightning import DataModule
from tests.integrations.jobs import tiny
from tests.integrations.jobs.ranks import refusal

for name in ("adlfs", "gcsfs", "s3fs"):  # Lightning would import these in each job, to tell what a folder is.
    with contextlib.suppress(ImportError):
        importlib.import_module(name)


class Language(pl.LightningModule):
    def __init__(self, note=None, counts_steps=False):
        super().__init__()
        self.layers, self.note, self.counts_steps = tiny.model(), note, counts_steps

    def training_step(self, batch):
        self.note(batch)
        return tiny.loss(self.layers, batch)

    def validation_step(self, batch):
        self.log("id", batch["id"].float().mean(), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        if self.counts_steps:  # As for a schedule. It makes Lightning ask for the loader before it restores its loops.
            assert self.trainer.estimated_stepping_batches
        return torch.optim.Adam(self.parameters(), lr=0.01)


def trainer(**options):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options.setdefault("enable_checkpointing", "callbacks" in options)
    options.setdefault("strategy", "ddp" if ranks > 1 else "auto")
    return pl.Trainer(accelerator="cpu", devices=ranks, **quiet, **options)


def train(folder, run, kind, kill_at=None, checkpoint=None, saves="steps", plain=False, counts_steps=False, **options):
    """``saves`` after each of the "steps", "epochs" or "validations"; or only at the "end"."""
    model = Language(lambda batch: tiny.record(folder, run, batch, kill_at), counts_steps)
    when = {"steps": {"every_n_train_steps": 1}}.get(saves, {"save_on_train_epoch_end": saves == "epochs"})
    saver = pl.callbacks.ModelCheckpoint(Path(folder, run), "{step}", save_top_k=-1, **when)
    running = trainer(**options, **({} if saves == "end" else {"callbacks": [saver]}))
    data = DataModule(train=tiny.stream(kind), val=tiny.rows(5).batch(2) if saves == "validations" else None)
    data = sds.Loader(tiny.stream(kind)) if plain is True else tiny.stream(kind) if plain else data
    if (error := refusal(lambda: running.fit(model, data, ckpt_path=checkpoint))) is not None:
        return error
    if saves == "end":
        running.save_checkpoint(Path(folder, run, f"step={running.global_step}.ckpt"))
    return tiny.weights(model)


def evaluate():
    running, model = trainer(), Language()
    rows = tiny.rows(10).select("id")
    few = rows.filter(lambda row: row["id"] < 7).batch(2, collate=torch.utils.data.default_collate)
    data = DataModule(val=rows.batch(4), test=few, predict=rows.batch(4))
    data = pickle.loads(pickle.dumps(data))  # As by the "ddp_spawn" strategy.
    scores = [run(model, datamodule=data, verbose=False)[0]["id"] for run in (running.validate, running.test)]
    return scores, running.predict(model, datamodule=data), refusal(lambda: running.test(model, DataModule(test=rows)))


def resumed_without_a_state(folder):
    """The error for a checkpoint from a stock DataLoader, and the steps that follow with ``ignore_data_skip``."""
    seen, path, first = [], Path(folder, "stock.ckpt"), trainer(max_steps=2)
    first.fit(Language(id), torch.utils.data.DataLoader(list(tiny.stream("sized")), batch_size=None))
    first.save_checkpoint(path)

    def resume(**options):
        trainer(max_steps=5).fit(Language(seen.append), DataModule(tiny.stream("sized"), **options), ckpt_path=path)

    error = refusal(resume)
    resume(ignore_data_skip=True)
    return error, len(seen)


class Looking(Language):
    def training_step(self, batch):
        self.validation_step(batch)
        return self.layers(batch["id"]).sum()

    def validation_step(self, batch):
        self.note((batch.filler, [origin.row for origin in batch.rows]))


def rebuilt_batches():
    """This precision builds each batch anew, as DDP does on a GPU."""
    seen, batches = [], tiny.rows(3).batch(1)
    running = trainer(precision="bf16-true", max_epochs=1, num_sanity_val_steps=0)
    running.fit(Looking(seen.append), DataModule(batches, batches))
    return seen


class Sharded(Language):
    def configure_model(self):
        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


def tensor_parallel(folder, given, checkpoint=None):
    """The batches up to step 4 on a mesh of two by two, with a checkpoint after step 2."""
    seen, stream = [], tiny.stream("packed")
    strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
    running = trainer(strategy=strategy, max_steps=4, callbacks=[saver])
    data = DataModule(train=sds.Loader(stream) if given == "loader" else stream)
    running.fit(Sharded(lambda batch: seen.append(batch["input_ids"].tolist())), data, ckpt_path=checkpoint)
    return seen
