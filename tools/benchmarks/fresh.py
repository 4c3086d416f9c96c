"""Measurements of memory. Each runs in a new interpreter, since a fork would count all that its parent imported."""

import json
import re
import resource
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import streamds as sds


def in_new_interpreter(function, *arguments) -> dict:
    """What the function returns, and ``peak``: the most memory in MB that the process, or any child of it, held."""
    command = [sys.executable, "-m", __name__, function.__name__, json.dumps(arguments, default=str)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def convert(source: str, dest: str) -> dict:
    return {"rows": len(sds.convert(source, dest, workers=2))}


def read_epoch(folder: str, buffer: str, tokenizer: str | None) -> dict:
    stream = sds.open(folder).shuffle(buffer=buffer)
    if tokenizer:
        stream = stream.tokenize(tokenizer).pack(1024).batch(8)
    return {"items": sum(1 for _ in sds.Loader(stream, format="numpy"))}


def read_classes(url: str, storage_options: dict, steps: int) -> dict:
    batches = sds.Loader(
        sds.open(url, storage_options=storage_options, cache=False).shuffle().batch(64), format="numpy"
    )
    return {"classes": sum(len(set(batch["label"])) for batch in islice(batches, steps)) / steps}


def read_mixture(folder: str, tasks: int, size: int) -> dict:
    mixture = sds.mix({f"task {number}": sds.open(folder) for number in range(tasks)}, weights=[1] * tasks)
    for batch in sds.Loader(mixture.shuffle().batch(64), format="numpy"):
        if (size := size - sum(map(len, batch["text"]))) <= 0:
            return {}
    raise AssertionError("the epoch ended too soon")


def read_lanes(folder: str, lanes: int) -> dict:
    return {"items": sum(1 for _ in sds.Loader(sds.open(folder).shuffle().batch(512), format="numpy", lanes=lanes))}


def median_length(folder: str) -> dict:
    """The median is not in the index, so this reads the column."""
    return {"median": float(sds.open(folder).column("input_ids").lengths().quantile(0.5))}


SELECTIONS = {
    'sort("number")': lambda ds: ds.sort("number"),
    'sort("text")': lambda ds: ds.sort("text"),
    'deduplicate("text")': lambda ds: ds.deduplicate("text"),
    "train_test_split(0.1)": lambda ds: ds.train_test_split(0.1)["train"],
    "concat of two slices": lambda ds: sds.concat([ds[1::2], ds[::2]]),
}


def select(folder: str, name: str) -> dict:
    dataset = sds.open(folder)
    SELECTIONS[name](dataset[:10])  # For the imports.
    before, began = resident_megabytes(), time.perf_counter()
    sds.Loader(SELECTIONS[name](dataset)).state_dict()
    return {"seconds": time.perf_counter() - began, "growth": _status("VmHWM") - before}


def first_pack(prefix: str, length: int, batch: int, end_id: int) -> dict:
    began = time.perf_counter()
    packs = sds.open_tokens(prefix).shuffle().pack(length, shift=True, end_id=end_id)
    next(iter(sds.Loader(packs.batch(batch), format="numpy")))
    return {"seconds": time.perf_counter() - began}


def plan_huge() -> dict:
    from tests.format.huge import huge_url

    list(sds.Loader(sds.from_rows([{"text": "for the imports"}]).shuffle().batch(1), format="numpy"))
    url = huge_url()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak that making the index caused.
    before, began = resident_megabytes(), time.perf_counter()
    loader = sds.Loader(sds.open(url).shuffle().batch(32), rank=1023, world_size=1024, format="numpy")
    steps = len(loader)
    planned, growth = time.perf_counter() - began, _status("VmHWM") - before
    batches = iter(loader)
    next(batches)
    return {"steps": steps, "seconds": planned, "growth": growth, "first_batch": time.perf_counter() - began}


def resident_megabytes() -> float:
    return _status("VmRSS")


def _status(name: str) -> float:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    print(json.dumps(result | {"peak": max(_status("VmHWM"), children)}))
