"""A data loader for torchtitan 0.3. See docs/pretraining.md. In a function that makes a trainer's config:

config.dataloader = TokenLoader.Config(dataset_path="data/train_text_document")
config.validator.dataloader = TokenLoader.Config(dataset_path="data/valid_text_document")
"""

from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torchtitan.components.dataloader import BaseDataLoader

import streamds as sds


@cache
def data_parallel_group(dp_rank):
    """torchtitan tells a loader only its rank. With a group, a checkpoint holds the place of every rank."""
    dp_ranks = [None] * dist.get_world_size()
    dist.all_gather_object(dp_ranks, dp_rank)
    replicas = [[rank for rank, own in enumerate(dp_ranks) if own == each] for each in sorted(set(dp_ranks))]
    return dist.new_subgroups_by_enumeration(list(map(list, zip(*replicas, strict=True))), backend="gloo")[0]


class TokenLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        infinite: bool = True  # The validator sets this.

    def __init__(self, config, *, dp_rank, tokenizer, seq_len, local_batch_size, **_):
        documents = sds.open_tokens(config.dataset_path).shuffle()
        packs = (documents.repeat() if config.infinite else documents).pack(
            seq_len, shift=True, isolate=True, start_id=tokenizer.bos_id, end_id=tokenizer.eos_id
        )
        self.loader = sds.Loader(packs.batch(local_batch_size), group=data_parallel_group(dp_rank))

    def __iter__(self):
        for batch in self.loader:
            # Filler keeps the ranks in step at the end of a validation set, and must not be scored.
            labels = torch.full_like(batch["labels"], -100) if batch.filler else batch["labels"]
            yield {"input": batch["input_ids"], "positions": batch["position_ids"]}, labels

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)
