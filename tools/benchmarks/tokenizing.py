"""Each side's tokenizer, loaded before any clock starts. The peers' give flat ids and their lengths."""

from collections.abc import Callable
from functools import cache
from itertools import chain
from pathlib import Path

import awkward
import gigatoken
import numpy as np
import tokenizers
import tokie
from huggingface_hub import hf_hub_download
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from streamds.text.tokenizers.loading import load_tokenizer

from .corpus import CODE, NOVELS, NTREX
from .harness import Bench

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"

# Qwen2's way of cutting text into words.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

Encode = Callable[[list[str]], tuple[np.ndarray, np.ndarray]]


def large_vocabulary(bench: Bench) -> Path:
    """The file of a byte-level BPE of 150,000 tokens, built like Qwen2's and trained on the benchmark's own text."""

    def train(folder: Path) -> None:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.normalizer = tokenizers.normalizers.NFC()
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        words = pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=150_000, special_tokens=["<|endoftext|>"], initial_alphabet=to_bytes.alphabet()
        )
        rows = CODE.sample(2000).read(bench) + NOVELS.read(bench) + NTREX.read(bench)
        tokenizer.train_from_iterator((row.get("text") or row["sentence"] for row in rows), trainer)
        tokenizer.save(str(folder / "tokenizer.json"))

    return bench.prepared("large-vocabulary", train) / "tokenizer.json"


@cache
def transformers_tokenizer(name: str):
    return AutoTokenizer.from_pretrained(name)


@cache
def streamds_tokenizer(name: str):
    """Made from the peers' object, so that both give the same ids."""
    tokenizer = load_tokenizer(transformers_tokenizer(name))
    tokenizer.prepare()
    _ = tokenizer.decoder_start_id  # Read from the hub when it is first asked for.
    return tokenizer


def transformers_encode(name: str) -> Encode:
    tokenizer = transformers_tokenizer(name)
    return lambda texts: flat(tokenizer(texts, return_attention_mask=False, return_token_type_ids=False)["input_ids"])


@cache
def tokie_encode(name: str) -> Encode:
    tokenizer = tokie.Tokenizer.from_json(hf_hub_download(name, "tokenizer.json"))
    # tokie leaves out the end token of T5 and XLM-R, so it is added here.
    closing = transformers_tokenizer(name)("")["input_ids"][-1:]
    missing = [id for id in closing if id not in tokenizer.encode("").ids]

    def encode(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        ids, lengths = tokenizer.encode_batch_flat(texts)
        lengths = lengths.astype(np.int64)
        return (np.insert(ids, lengths.cumsum(), missing[0]), lengths + 1) if missing else (ids, lengths)

    return encode


@cache
def gigatoken_encode(name: str) -> Encode:
    """For BPE alone, and with no special tokens."""
    tokenizer = gigatoken.Tokenizer(hf_hub_download(name, "tokenizer.json"))

    def encode(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        ids = tokenizer.encode_batch(texts)
        return awkward.to_numpy(ids.layout.content), np.diff(ids.layout.offsets.data)

    return encode


def flat(lists: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    return np.fromiter(chain.from_iterable(lists), np.int32), np.fromiter(map(len, lists), np.int64)


def pad(ids: np.ndarray, lengths: np.ndarray, value: int) -> tuple[np.ndarray, np.ndarray]:
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full(mask.shape, value, np.int64)
    padded[mask] = ids
    return padded, mask.astype(np.int64)
