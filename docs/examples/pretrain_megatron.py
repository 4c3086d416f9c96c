"""An iterator for Megatron's ``--dataloader-type external``. See docs/pretraining.md.

Return one from the function that provides the datasets, and keep ``save_state()`` beside each checkpoint. Only some
ranks ask for batches, so take the state from one that does, such as rank 0.
"""

import torch
from megatron.core import parallel_state

import streamds as sds


class TokenIterator:
    def __init__(self, url, seq_length, micro_batch_size, end_id, state=None):
        packs = sds.open_tokens(url).shuffle().repeat().pack(seq_length, shift=True, end_id=end_id)
        self.loader = sds.Loader(packs.batch(micro_batch_size), group=parallel_state.get_data_parallel_group())
        if state is not None:
            self.loader.load_state_dict(state)
        self.batches = iter(self.loader)

    def __iter__(self):
        return self

    def __next__(self):
        batch = next(self.batches)
        tokens, labels = batch["input_ids"], batch["labels"]
        return {
            "tokens": tokens,
            "labels": labels.clamp(min=0),
            "loss_mask": (labels != -100).float(),
            "position_ids": torch.arange(tokens.shape[1]).repeat(len(tokens), 1),
        }

    def save_state(self):
        return self.loader.state_dict()
