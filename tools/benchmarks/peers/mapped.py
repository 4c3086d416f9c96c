"""Token ids in one flat, memory-mapped file in the page cache, as pretraining code reads them. Packs are shuffled."""

import numpy as np
from torch.utils.data import DataLoader

from ..tokenizing import transformers_encode


def write(rows, folder, workload):
    ids = workload.collate(transformers_encode(workload.tokenizer), rows)
    packs = ids[: len(ids) - len(ids) % workload.length].reshape(-1, workload.length)
    np.save(folder / "tokens.npy", packs.astype(np.min_scalar_type(ids.max())))


def batches(folder, workload, workers):
    packs = np.asarray(np.load(folder / "tokens.npy", mmap_mode="r"))
    order = np.random.default_rng(0).permutation(len(packs))
    groups = [order[start : start + workload.size] for start in range(0, len(order), workload.size)]

    def read(group):
        return packs[group].astype(np.int64)

    arrays = DataLoader(groups, None, collate_fn=read, num_workers=workers) if workers else map(read, groups)
    return map(workload.batch, arrays)
