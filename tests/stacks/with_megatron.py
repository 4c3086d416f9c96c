from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.transformer import TransformerConfig
from pretrain_megatron import TokenIterator

import streamds as sds
from tests.stacks.ranks import on_ranks
from tests.test_open_tokens import END, documents_of, ids_of

# The model asks for its GPU and for that one's generator.
torch.cuda.current_device = lambda: "cpu"
tensor_parallel.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=nullcontext)

DOCUMENTS = documents_of(23)
builder = IndexedDatasetBuilder("a.bin", np.uint16)
for ids in DOCUMENTS:
    builder.add_document(torch.tensor(ids), [1, len(ids) - 1])
builder.finalize("a.idx")
assert ids_of(sds.open_tokens("a")) == DOCUMENTS


def train():
    parallel_state.initialize_model_parallel()
    config = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=2, use_cpu_initialization=True)
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=64, max_sequence_length=16)
    optimizer, batches = torch.optim.Adam(model.parameters(), 0.01), RerunDataIterator(TokenIterator("a", 16, 2, END))
    future, losses = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1), []
    for _ in range(70):  # So that the state rests on places that the other rank has posted.
        batch = next(batches)
        assert (batch["tokens"][:, 1:] == batch["labels"][:, :-1]).all()
        loss = model(batch["tokens"], batch["position_ids"], future, labels=batch["labels"]) * batch["loss_mask"]
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
        losses.append(loss.mean().item())
    assert np.mean(losses[-10:]) < losses[0] * 0.8, losses
    return batches.iterable.save_state(), [next(batches)["tokens"].tolist() for _ in range(3)]


def resume(state):
    """Two stages of a pipeline, each with two data-parallel ranks."""
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
    batches = TokenIterator("a", 16, 2, END, state)
    return [next(batches)["tokens"].tolist() for _ in range(3)]


(state, first), (_, second) = on_ranks(2, train)
assert first != second
assert on_ranks(4, resume, state) == [first, second, first, second]
