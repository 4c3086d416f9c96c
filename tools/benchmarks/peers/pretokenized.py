"""Hugging Face datasets, tokenized (and packed) beforehand: uncompressed Arrow in the page cache, fully shuffled."""

import datasets
import numpy as np
import pyarrow as pa
from torch.utils.data import DataLoader

from ..tokenizing import flat, transformers_encode, transformers_tokenizer
from ..workloads import Pretraining


def write(rows, folder, workload):
    if isinstance(workload, Pretraining):
        ids = workload.collate(transformers_encode(workload.tokenizer), rows)
        packs = pa.FixedSizeListArray.from_arrays(ids[: len(ids) - len(ids) % workload.length], workload.length)
        table = pa.table({"input_ids": packs})
    else:
        ids = transformers_tokenizer(workload.tokenizer)(workload.texts(rows))["input_ids"]
        table = pa.table({"input_ids": pa.array(ids, pa.list_(pa.int32())), "label": [row["label"] for row in rows]})
    datasets.Dataset(table).save_to_disk(folder)


def batches(folder, workload, workers):
    dataset = datasets.load_from_disk(folder)
    if isinstance(workload, Pretraining):
        loader = DataLoader(dataset.with_format("numpy"), workload.size, True, collate_fn=_stack, num_workers=workers)
        return map(workload.batch, loader)

    def collate(rows):
        return workload.padded(*flat([row["input_ids"] for row in rows]), rows)

    return workload.finish(DataLoader(dataset, workload.group, True, collate_fn=collate, num_workers=workers))


def _stack(rows):
    return np.stack([row["input_ids"] for row in rows])
