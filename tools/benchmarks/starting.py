"""Measurements of start-up. Each runs in a new interpreter, so this module imports no library until it is timed."""

import importlib
import json
import subprocess
import sys
import time

_TEXT = "The first text may finish what loading put off."
# Imports count towards the first batch, and not towards loading.
_ENGINE_MODULES = ("tokenizers", "streamds.text.engines.bpe_setup", "streamds.text.engines.checked")


def in_new_interpreter(function, *arguments) -> float:
    command = [sys.executable, "-m", __name__, function.__name__, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def our_first_batch(data: str, tokenizer: str) -> float:
    began = time.perf_counter()
    import streamds as sds

    batches = iter(sds.Loader(sds.open(data).shuffle(buffer=10_000).tokenize(tokenizer, "sentence").batch(32)))
    assert next(batches)["input_ids"].dim() == 2
    return time.perf_counter() - began


def litdata_first_batch(data: str, tokenizer: str) -> float:
    began = time.perf_counter()
    import litdata
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(tokenizer)

    def collate(rows):
        return encode([row["sentence"] for row in rows], padding=True, return_tensors="pt")

    dataset = litdata.StreamingDataset(data, shuffle=True)
    batches = iter(litdata.StreamingDataLoader(dataset, batch_size=32, collate_fn=collate))
    assert next(batches)["input_ids"].dim() == 2
    return time.perf_counter() - began


def our_engine(folder: str) -> float:
    """The seconds of CPU to load a tokenizer, check its engine against the reference, and encode one text."""
    import pyarrow as pa

    from streamds.text.tokenizers.loading import load_tokenizer

    texts = pa.array([_TEXT], pa.large_string())
    for module in _ENGINE_MODULES:
        importlib.import_module(module)
    began = time.process_time()
    tokenizer = load_tokenizer(folder)
    tokenizer.encode(texts)
    return time.process_time() - began


def reference_engine(folder: str) -> float:
    from tokenizers import Tokenizer

    began = time.process_time()
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.encode(_TEXT)
    return time.process_time() - began


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
