"""Chats about photographs of about a megapixel, from a file to a vision model's batches, with two workers.

The limit is decoding and the processor alone, on two cores, with the files in memory and no batch handed over. The
photographs are made up, and have many sizes, since streamds asks the processor once for each new size.
"""

import io
import threading
import time
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import psutil
import torch
import transformers
from PIL import Image

import streamds as sds

from ..harness import Bench, epoch, format_version, measured
from ..limits import CORES, on_all_cores
from ..report import Report, figure

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BATCH = 4
_SHAPES = ((1152, 864), (1216, 816), (864, 1152), (1000, 1000))
_CROPPED = 4  # One photograph in so many has a size of its own.
_CHAT = [
    {"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "What is shown?"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Patches of colour, with a fine grain."}]},
]


def photographs(bench: Bench) -> Report:
    count = 16 if bench.quick else 256
    folder = bench.prepared(f"photographs/{count}", partial(_write, count), format_version())
    report, rows = Report("Photographs"), []
    for name, processor in _processors().items():
        loaders = {"streamds": partial(_ours, folder, processor), "datasets": partial(_stock, folder, processor)}
        runs = {side: partial(_rate, build, count) for side, build in loaders.items()}
        rates = bench.medians({**runs, "alone": partial(_alone, folder, processor)})
        growth = measured(partial(_peak_growth, loaders["streamds"]))
        rows.append([name, *map(figure, rates.values()), figure(growth)])
        ours = rates["streamds"]
        report.at_least(f"{name}: streamds over datasets", ours / rates["datasets"], 1)
        report.at_least(f"{name}: streamds over decoding and the processor", 100 * ours / rates["alone"], 85, "%")
        report.at_most(f"{name}: the loader's memory", growth, 1000, " MB", is_listed=False)
    report.table(["Samples/s", "streamds", "datasets", "Decoding and the processor", "streamds' memory, MB"], rows)
    return report


def _processors() -> dict[str, transformers.ProcessorMixin]:
    """SmolVLM's at 1,024 pixels, which keeps a photograph's size, and LLaVA 1.5's built from parts."""
    tiles = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    tiles.image_processor.size = {"longest_edge": 1024}
    clip = transformers.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    parts = clip, tiles.tokenizer, 14, "default", tiles.chat_template
    return {"SmolVLM": tiles, "LLaVA": transformers.LlavaProcessor(*parts, num_additional_image_tokens=1)}


def _write(count: int, folder: Path) -> None:
    generator, rows = np.random.default_rng(0), []
    for number in range(count):
        width, height = _SHAPES[generator.integers(len(_SHAPES))]
        height -= 0 if number % _CROPPED else int(generator.integers(1, 200))
        patches = Image.fromarray(generator.integers(16, 240, (48, 64, 3), np.uint8)).resize((width, height))
        grain, file = generator.integers(0, 16, (height, width, 1), np.uint8), io.BytesIO()
        Image.fromarray(np.asarray(patches).clip(0, 239) + grain).save(file, "JPEG", quality=85)
        rows.append({"messages": _CHAT, "image": {"bytes": file.getvalue(), "path": None}})
    sds.convert(rows, folder / "streamds")
    datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()).save_to_disk(folder / "datasets")


def _ours(folder: Path, processor) -> sds.Loader:
    stream = sds.open(folder / "streamds").shuffle().tokenize(processor, messages="messages")
    return sds.Loader(stream.batch(BATCH), num_workers=CORES)


def _collate(processor, rows: list[dict]) -> dict:
    """The usual collator. It trains on every token, and so has less to do than ``tokenize``."""
    texts = [processor.apply_chat_template(row["messages"]) for row in rows]
    batch = processor(text=texts, images=[[row["image"]] for row in rows], padding=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def _stock(folder: Path, processor) -> torch.utils.data.DataLoader:
    data, collate = datasets.load_from_disk(folder / "datasets"), partial(_collate, processor)
    return torch.utils.data.DataLoader(data, BATCH, shuffle=True, num_workers=CORES, collate_fn=collate)


def _rate(build, count: int) -> float:
    loader = build()
    return epoch(lambda: loader, lambda batch: len(batch["pixel_values"]), count, limit=600).rate


def _alone(folder: Path, processor) -> float:
    def work(rows: list[dict]) -> None:
        _collate(processor, [{**row, "image": Image.open(io.BytesIO(row["image"]["bytes"]))} for row in rows])

    torch.set_num_threads(1)
    rows = list(sds.open(folder / "streamds"))
    return len(rows) / on_all_cores(work, [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)])


def _peak_growth(build) -> float:
    """The most megabytes that this process and its workers gain together, behind a loop slower than the loader."""

    def megabytes() -> float:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(process.memory_full_info().pss for process in processes) / 1e6

    def watch() -> None:
        while not is_done.wait(0.1):
            sizes.append(megabytes())

    sizes, is_done = [megabytes()], threading.Event()
    batches = iter(loader := build())
    next(batches)  # The workers are forked before the thread starts.
    (watcher := threading.Thread(target=watch)).start()
    for _ in zip(range(min(len(loader) - 2, 16)), batches, strict=False):
        time.sleep(0.5)
    is_done.set()
    watcher.join()
    return max(sizes) - sizes[0]
