"""Jobs under Accelerate and Trainer."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import streamds as sds
from streamds.integrations.accelerate import prepare
from streamds.integrations.transformers import Seq2SeqTrainer, Trainer
from tests.integrations.jobs import tiny
from tests.integrations.jobs.ranks import refusal


def outcome(action):
    try:
        return action()
    except sds.StreamdsError as error:
        return str(error)


def numbers(count):
    return tiny.rows(count).select("id")


def prepared_by_accelerate():
    results = {}
    for dispatch in (True, False):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        rank_info = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
        loaders = {
            "rows": DataLoader(numbers(64).to_torch(), batch_size=4),
            "workers": DataLoader(numbers(67).shuffle().to_torch(), batch_size=4, num_workers=2),
            "filtered": DataLoader(numbers(99).filter(lambda row: row["id"] < 64).to_torch(), batch_size=4),
            "map-style": DataLoader(numbers(64), batch_size=4, shuffle=True) if not dispatch else None,
            "loader": sds.Loader(numbers(64).batch(4)),
            "split": DataLoader(numbers(64).to_torch(**rank_info), batch_size=4),
            "batches": DataLoader(numbers(64).batch(4).to_torch(), batch_size=None),
        }
        for name, loader in loaders.items():
            if loader is not None:
                batches = accelerator.prepare(loader)
                results[name, dispatch] = outcome(lambda: [id for b in batches for id in b["id"].tolist()])  # noqa: B023
    return results


def dispatched_alone():
    accelerator, tokens = Accelerator(cpu=True), tiny.rows(9).tokenize("bytes")
    streams = (tokens.batch(2), tokens.pack(32, cu_seqlens=True).batch(1))
    loaders = [accelerator.prepare(DataLoader(stream.to_torch(), batch_size=None)) for stream in streams]
    return sum(len(batch["input_ids"]) for batch in loaders[0]), refusal(lambda: list(loaders[1]))


def sst2(url):
    tok = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    ds = sds.open(url).tokenize(tok, "sentence").drop("sentence")
    loader = DataLoader(ds, batch_size=32, shuffle=True, collate_fn=transformers.DataCollatorWithPadding(tok))
    sizes = [len(batch["labels"]) for batch in loader]
    return len(sizes), sum(sizes), ds.__getitems__([0, 1])[0]["input_ids"]


def example(name, options):
    sys.argv = [name, *options]
    with contextlib.redirect_stdout(output := io.StringIO()):
        runpy.run_path(f"docs/examples/{name}.py", run_name="__main__")
    return output.getvalue()


class Echo(torch.nn.Module):
    """Its loss is the mean of the ids, and its logits are the ids."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, id, labels=None):
        self.seen += id.tolist()
        return {"loss": id.float().mean() + 0 * self.weight.sum(), "logits": id[:, None].float()}


def arguments(folder, kind=transformers.TrainingArguments, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    distributed = {"ddp_backend": "gloo"} if "RANK" in os.environ else {}
    return kind(output_dir=folder, use_cpu=True, **distributed, **quiet | options)


def trained_on(folder):
    def run(kind, data, dispatch=None, **options):
        model, config = Echo(), {"dispatch_batches": dispatch}
        args = arguments(
            folder, num_train_epochs=2, per_device_train_batch_size=4, accelerator_config=config, **options
        )
        kind(model, args, train_dataset=data).train()
        return model.seen

    stock = transformers.Trainer
    return {
        "to_torch": run(stock, numbers(64).to_torch()),
        "to_torch, no dispatch": run(stock, numbers(64).to_torch(), False, dataloader_num_workers=3),
        "map-style": run(stock, numbers(64)),
        "our map-style": run(Trainer, numbers(64), dataloader_num_workers=1),
        "our batches": run(Trainer, numbers(64).shuffle().batch(8), gradient_accumulation_steps=3),
        "our to_torch": run(Trainer, numbers(64).to_torch()),
    }, [
        refusal(lambda: run(stock, sds.Loader(numbers(64).batch(4)))),
        refusal(lambda: run(stock, numbers(64).shuffle(), max_steps=2)),
        refusal(lambda: run(stock, numbers(64).batch(4).to_torch())),
        refusal(lambda: run(Trainer, sds.Loader(numbers(64).batch(4), rank=0, world_size=1))),
    ]


def signalled(folder):
    """The ids up to a checkpoint that only rank 1 is asked for, in the middle of an update, and those after it."""

    def trainer():
        sizes = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        args = arguments(folder, enable_jit_checkpoint=True, **sizes)
        return Trainer(Echo(), args, train_dataset=numbers(32).filter(bool))

    first, second = trainer(), trainer()
    (saver,) = (each for each in first.callback_handler.callbacks if hasattr(each, "jit_manager"))

    def ask(model, inputs):
        if tiny.rank() == 1 and len(model.seen) == 4:
            saver.jit_manager._enable_checkpoint()

    first.model.register_forward_pre_hook(ask)
    first.train()
    first.accelerator.wait_for_everyone()
    second.train(resume_from_checkpoint=True)
    return first.model.seen, second.model.seen


def past_bad_rows(folder):
    """The ids trained on with ``skip_errors``, and the error without it."""

    def run(**options):
        model, data = Echo(), numbers(16).map(lambda row: {"id": row["id"] + 0 // (row["id"] - 5)})
        args = arguments(folder, num_train_epochs=1, per_device_train_batch_size=4)
        Trainer(model, args, train_dataset=data, **options).train()
        return model.seen

    return run(skip_errors=1), refusal(run)


def evaluate(folder):
    def labelled(count):
        return numbers(count).map(lambda row: {"labels": row["id"]})

    def score(output):
        return {"ids": output.label_ids.tolist()}

    sets = {"ten": labelled(10), "one": labelled(1), "odd": labelled(20).filter(lambda row: row["id"] % 2)}
    sets["loader"] = sds.Loader(labelled(10).batch(3))
    args = arguments(folder, per_device_eval_batch_size=4)
    trainer = Trainer(Echo(), args, eval_dataset=sets, compute_metrics=score)
    predicted = trainer.predict(labelled(11))

    def collate(rows):
        return {name: 10 * column for name, column in torch.utils.data.default_collate(rows).items()}

    def note(output, compute_result):
        steps.append((output.label_ids.tolist(), compute_result))
        return {}

    steps, args = [], arguments(folder, per_device_eval_batch_size=3, batch_eval_metrics=True)
    Trainer(Echo(), args, collate, compute_metrics=note).evaluate(labelled(7).map(lambda row: {"unused": "text"}))
    return trainer.evaluate(), trainer.evaluate(), predicted.predictions[:, 0].tolist(), steps


def translate(folder):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 260}
    config = transformers.T5Config(**sizes, pad_token_id=256, eos_token_id=257, decoder_start_token_id=256)
    pairs = tiny.rows(7).prompt(target="{{ id }}")
    pairs = pairs.tokenize("bytes", target="target", style="seq2seq", decoder_start_id=256)
    options = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3, "generation_max_length": 4}
    args = arguments(folder, transformers.Seq2SeqTrainingArguments, max_steps=3, predict_with_generate=True, **options)
    trainer = Seq2SeqTrainer(transformers.T5ForConditionalGeneration(config), args, train_dataset=pairs)
    steps = trainer.train().global_step
    output = trainer.predict(pairs)
    return steps, len(output.predictions), output.label_ids[:, 0].tolist()


class Language(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = tiny.model()

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": tiny.loss(self.layers, {"input_ids": input_ids, "labels": labels})}


def train(folder, run, kind, kill_at=None, checkpoint=None, **options):
    class Recording(Trainer):
        def training_step(self, model, inputs, *more):
            tiny.record(folder, run, inputs, kill_at)
            return super().training_step(model, inputs, *more)

    args = arguments(Path(folder, run), save_strategy="steps", save_steps=1, learning_rate=0.01, **options)
    trainer = Recording(Language(), args, train_dataset=tiny.stream(kind))
    if (error := refusal(lambda: trainer.train(resume_from_checkpoint=checkpoint))) is not None:
        return error
    return tiny.weights(trainer.model), trainer.state.global_step, trainer.state.max_steps


def loop(folder, run, kill_at=None, checkpoint=None):
    """Three epochs of a loop of one's own, with a checkpoint after every update."""
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), tiny.model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))
    loader, updates = prepare(accelerator, sds.Loader(tiny.stream("packed"))), []
    if checkpoint is not None:
        accelerator.load_state(checkpoint)
    for _ in range(loader.epoch, 3):
        for batch in loader:
            tiny.record(folder, run, batch, kill_at)
            with accelerator.accumulate(model):
                accelerator.backward(tiny.loss(model, batch))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                accelerator.save_state(Path(folder, run))
                accelerator.wait_for_everyone()
        updates.append(accelerator.sync_gradients)
    return tiny.weights(model), updates


def metrics():
    accelerator, ids, texts = Accelerator(cpu=True), [], []
    for batch in prepare(accelerator, sds.Loader(tiny.rows(7).batch(2), lanes=1)):
        ids += accelerator.gather_for_metrics({"id": batch["id"]})["id"].tolist()
        texts += accelerator.gather_for_metrics(batch["text"])
    for batch in accelerator.prepare(DataLoader(range(7), batch_size=2)):
        ids += accelerator.gather_for_metrics(batch).tolist()
    plain = sds.Loader(tiny.rows(1).batch(2))
    return (
        ids,
        texts,
        refusal(lambda: list(accelerator.prepare(plain))),
        refusal(lambda: prepare(accelerator, tiny.rows(7))),
    )
