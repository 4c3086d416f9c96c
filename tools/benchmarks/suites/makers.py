"""The makers' own tokenizers, each against its library in one thread. Both sides load before the clock starts, and
encode the novels once, so streamds has met no word before. Ids are compared on novels, code and 13 languages.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mistral_common
import pyarrow as pa
import tiktoken
from huggingface_hub import hf_hub_download
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from sentencepiece import SentencePieceProcessor
from tiktoken_ext.openai_public import r50k_pat_str

from streamds.text import load_tokenizer
from streamds.text.engines.texts import BYTE_CHARACTERS

from ..corpus import CODE, NOVELS, NTREX
from ..harness import Bench, isolated
from ..report import Report

GPT2 = "openai-community/gpt2"
MISTRAL = Path(mistral_common.__file__).parent / "data"
Maker = tuple[object, Callable[[str], list[int]]]


def _sentencepiece(path: str | Path) -> Maker:
    processor = SentencePieceProcessor(str(path))
    return processor, processor.encode


def _tiktoken() -> Maker:
    ids = json.loads(Path(hf_hub_download(GPT2, "tokenizer.json")).read_text())["model"]["vocab"]
    special = {"<|endoftext|>": ids.pop("<|endoftext|>")}
    ranks = {bytes(map(BYTE_CHARACTERS.index, token)): id for token, id in ids.items()}
    encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)
    return encoding, partial(encoding.encode, allowed_special="all")


def _tekken() -> Maker:
    tekken = Tekkenizer.from_file(MISTRAL / "tekken_240911.json")
    return tekken, partial(tekken.encode, bos=False, eos=False)


MAKERS: dict[str, Callable[[], Maker]] = {
    "tiktoken, GPT-2": _tiktoken,
    "Tekken": _tekken,
    "SentencePiece, Mistral 7B": lambda: _sentencepiece(MISTRAL / "tokenizer.model.v1"),
    "SentencePiece, T5": lambda: _sentencepiece(hf_hub_download("google-t5/t5-small", "spiece.model")),
    "SentencePiece, XLM-R": lambda: _sentencepiece(
        hf_hub_download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    ),
}


def _compare(make: Callable[[], Maker], corpora: list[list[str]]) -> tuple[str, float, float, int]:
    """The engine, each side's seconds of CPU on the first corpus, and how many texts of all corpora differ."""
    spec, encode = make()
    tokenizer, seconds, differing = load_tokenizer(spec), [], 0
    tokenizer.prepare()
    for texts in corpora:
        theirs = ours = 0.0
        for start in range(0, len(texts), 500):
            column = pa.array(part := texts[start : start + 500], pa.large_string())
            began = time.process_time()
            expected = list(map(encode, part))
            between = time.process_time()
            values, offsets = tokenizer.encode(column)
            theirs, ours = theirs + between - began, ours + time.process_time() - between
            differing += sum(
                values[offsets[row] : offsets[row + 1]].tolist() != ids for row, ids in enumerate(expected)
            )
        seconds.append((theirs, ours))
    return tokenizer.engine, *seconds[0], differing


def makers(bench: Bench) -> Report:
    report, lines = Report("The makers' tokenizers"), []
    sources = NOVELS, CODE.sample(200 if bench.quick else 2000), NTREX
    corpora = [[row.get("text") or row["sentence"] for row in corpus.read(bench)] for corpus in sources]
    megabytes = NOVELS.megabytes(bench)
    for name, make in MAKERS.items():
        engine, theirs, ours, differing = isolated(partial(_compare, make, corpora))
        lines.append([name, f"`{engine}`", megabytes / theirs, megabytes / ours])
        report.at_least(f"{name}: speed against the maker's", theirs / ours, 5)
        report.at_most(f"{name}: texts with other ids", differing, 0, "", is_listed=False)
    report.table(["Tokenizer", "Engine", "Maker (MB/s)", "streamds (MB/s)"], lines)
    return report
