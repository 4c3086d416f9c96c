"""From a raw file of chats to the first optimizer step, under TRL's trainers and under ours.

The time runs from opening the file, through building the trainer, until the first batch is ready. The stock trainer
prepares its dataset with a process for each core, and is run once. Ours shuffles, and counts its steps unless it is
given ``max_steps``.
"""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path

import datasets
import transformers
import trl

import streamds as sds
from streamds.integrations import trl as ours

from ..corpus import CHATS, Row, write_json_lines
from ..harness import Bench, isolated, measured
from ..report import Report, figure
from ..tokenizing import SMOLLM

CORES = len(os.sched_getaffinity(0))
_WARM_UP_CHATS = 64


def _in_place(path: Path) -> sds.Stream:
    return sds.open(path).shuffle()


def _converted(path: Path) -> sds.Dataset:
    return sds.convert(path, tempfile.mkdtemp())


# By name: how our side opens the file, and whether it is told the number of steps. If not, it reads all rows to count.
WAYS = {
    "In place, `max_steps`": (_in_place, True),
    "Converted, `max_steps`": (_converted, True),
    "In place, by epochs": (_in_place, False),
}


def post_training(bench: Bench) -> Report:
    count = 10_000 if bench.quick else 100_000
    report, rows = Report("Post-training"), []
    for kind in ("SFT", "DPO"):
        few, path = (_file(bench, kind, size) for size in (_WARM_UP_CHATS, count))
        measured(partial(_until_first_step, trl, kind, _stock_dataset, few))  # For the imports.
        stock = isolated(partial(_until_first_step, trl, kind, _stock_dataset, path))  # It is too slow to repeat.
        seconds = bench.medians(
            {name: partial(_until_first_step, ours, kind, read, path, knows) for name, (read, knows) in WAYS.items()}
        )
        rows.append(
            [f"`{kind}Trainer`", stock, *(f"{each:.2f} ({figure(stock / each)}×)" for each in seconds.values())]
        )
        for name, each in seconds.items():
            if WAYS[name][1]:  # Counting reads the whole file, so its time is shown, but has no bound.
                report.at_least(f"{kind}, {name}: stock's time over ours", stock / each, 20, is_listed=False)
    report.table([f"Seconds, for {count:,} chats", "Stock", *WAYS], rows)
    return report


def _file(bench: Bench, kind: str, count: int) -> Path:
    def write(folder: Path) -> None:
        chats = [row["messages"] for row in islice(cycle(CHATS.times(2).read(bench)), count + 1)]
        write_json_lines((_row(kind, *pair) for pair in pairwise(chats)), folder / "rows.jsonl")

    return bench.prepared(f"post-training/{kind}-{count}", write) / "rows.jsonl"


def _row(kind: str, chat: list[Row], following: list[Row]) -> Row:
    """The rejected answer of a pair is that of the following chat."""
    if kind == "SFT":
        return {"messages": chat}
    return {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": following[-1:]}


def _stock_dataset(path: Path) -> datasets.Dataset:
    return datasets.Dataset.from_json(str(path), cache_dir=tempfile.mkdtemp())


class _FirstStep(transformers.TrainerCallback):
    """Notes when the first batch is ready. All that follows, up to the optimizer's step, is the model's own time."""

    ready = 0.0

    def on_step_begin(self, *_, **__) -> None:
        self.ready = time.perf_counter()

    def on_step_end(self, args, state, control, **_) -> None:
        control.should_training_stop = True


def _until_first_step(library, kind: str, read: Callable, path: Path, knows_steps: bool = False) -> float:
    tokenizer, first_step = transformers.AutoTokenizer.from_pretrained(SMOLLM), _FirstStep()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    models = [transformers.LlamaForCausalLM(config) for _ in range(2 if kind == "DPO" else 1)]
    args = getattr(trl, f"{kind}Config")(
        tempfile.mkdtemp(),
        per_device_train_batch_size=2,
        max_steps=1000 if knows_steps else -1,
        dataset_num_proc=CORES,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    began = time.perf_counter()
    trainer = getattr(library, f"{kind}Trainer")(
        *models, args=args, train_dataset=read(path), processing_class=tokenizer, callbacks=[first_step]
    )
    if trainer.train().global_step != 1:
        raise AssertionError("the trainer took no step")
    return first_step.ready - began
