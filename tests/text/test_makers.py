"""The makers' own tokenizers, each held to its maker."""

import io
import json
import pickle
import random
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import mistral_common
import pyarrow as pa
import pytest
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from sentencepiece import SentencePieceProcessor

import streamds as sds
from streamds.text import load_tokenizer
from streamds.text.engines.probes import AWKWARD_TEXTS
from streamds.text.engines.texts import BYTE_CHARACTERS

MISTRAL = Path(mistral_common.__file__).parent / "data"
V1, V7 = str(MISTRAL / "tokenizer.model.v1"), str(MISTRAL / "mistral_instruct_tokenizer_241114.model.v7")
R50K = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
CL100K = (
    r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]"""
    r"""|\s+(?!\S)|\s"""
)
PROSE = topics["types"][:14_000]


@cache
def texts():
    rng = random.Random(0)
    bits = [" ", "  ", "\n", "\t", "....", "---", "<|endoftext|>", "</s>", "[REFERENCE_DOC_1]", "<tag>", "king", "1234"]
    bits += [*"".join(AWKWARD_TEXTS).split(), *(chr(rng.randrange(0xE000, 0x32000)) for _ in range(100))]
    mixed = ["".join(rng.choices(bits[: rng.choice([12, len(bits)])], k=rng.randrange(12))) for _ in range(600)]
    return [
        *AWKWARD_TEXTS,
        *PROSE.split("\n\n"),
        Path(__file__).read_text(),
        *mixed,
        *(" " * n + "x" for n in range(70)),
    ]


def encoded(tokenizer, texts):
    ids = tokenizer.encode(pa.array(texts))
    return [ids.values[start:stop].tolist() for start, stop in zip(ids.offsets, ids.offsets[1:], strict=False)]


def assert_same(spec, encode, engine, **options):
    tokenizer = pickle.loads(pickle.dumps(load_tokenizer(spec, **options)))
    assert tokenizer.engine == engine
    assert encoded(tokenizer, texts()) == list(map(encode, texts()))
    assert tokenizer.guarded_texts < 0.7 * len(texts())
    return tokenizer


def gpt2(pattern=R50K):
    vocabulary = json.loads(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_text())["model"][
        "vocab"
    ]
    byte = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}
    ranks = {bytes(map(byte.get, token)): id for token, id in vocabulary.items() if id < 8000}
    return tiktoken.Encoding("gpt2", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256})


def rows(*texts):
    return sds.from_rows([{"text": text} for text in texts])


def test_a_sentencepiece_bpe_keeps_runs_of_spaces_and_its_own_symbols():
    tokenizer = assert_same(V7, SentencePieceProcessor(V7).encode, "bpe")
    assert tokenizer.decode([1, *SentencePieceProcessor(V7).encode("a b"), 2]) == "<s>a b</s>"


@pytest.mark.parametrize(
    "engine, options",
    [
        ("memo", {"model_type": "bpe", "user_defined_symbols": ["<tag>"]}),
        ("memo", {"user_defined_symbols": ["<tag>"], "byte_fallback": True}),
        ("memo", {"normalization_rule_name": "identity"}),
        ("reference", {"split_by_whitespace": False}),
        ("reference", {"model_type": "char"}),
    ],
)
def test_a_model_that_a_team_trained(engine, options):
    model, lines = io.BytesIO(), [*PROSE.splitlines(), *AWKWARD_TEXTS[3:14]]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=900,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    processor = SentencePieceProcessor(model_proto=model.getvalue())
    assert_same(processor, processor.encode, engine)


def test_a_unigram_tie_is_settled_as_the_makers_rounding_settles_it():
    path = hf_hub_download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    processor = SentencePieceProcessor(path)
    tokenizer = assert_same(path, processor.encode, "memo")
    ties = ["the whale " * count + "king...." for count in range(200)]
    assert len({tuple(ids[-2:]) for ids in processor.encode(ties)}) == 2
    assert encoded(tokenizer, ties) == processor.encode(ties)


@pytest.mark.parametrize("pattern", [R50K, CL100K])
def test_tiktoken(pattern):
    encoding = gpt2(pattern)
    assert assert_same(encoding, lambda text: encoding.encode(text, allowed_special="all"), "bpe").eos_id == 50256
    assert_same(encoding, encoding.encode_ordinary, "bpe", split_special_tokens=True)


def test_tekken():
    mistral = MistralTokenizer.v3(is_tekken=True)
    tokenizer = assert_same(
        mistral, lambda text: mistral.instruct_tokenizer.tokenizer.encode(text, False, False), "bpe"
    )
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id) == (1, 2, 11)


def test_transformers_wrapper_of_mistral_common():
    from transformers import MistralCommonBackend

    backend = MistralCommonBackend(V7)
    assert rows("a  b").tokenize(backend)[0]["input_ids"] == backend("a  b")["input_ids"]


@pytest.mark.parametrize(
    "function", [lambda text: list(text.encode()), lambda texts: [[*each.encode()] for each in texts]]
)
def test_a_function_of_one_text_or_of_many(function):
    tokenizer = assert_same(function, lambda text: list(text.encode()), "reference")
    assert tokenizer.fingerprint == load_tokenizer(str.encode).fingerprint != load_tokenizer(lambda _: [1]).fingerprint
    packs = rows("ab", "c").tokenize(function).pack(5, end_id=0).batch(1)
    assert next(iter(sds.Loader(packs, num_workers=1)))["input_ids"].tolist() == [[97, 98, 0, 99, 0]]


@pytest.mark.parametrize("function", [str.split, len, lambda _: [-1], lambda _: [0.5], lambda _: {"input_ids": [1]}])
def test_a_function_that_gives_no_ids(function):
    with pytest.raises(sds.StreamdsError, match="must take a text"):
        rows("a b").tokenize(function)[0]


def test_packs_have_the_makers_end_and_start():
    (a,), (b,) = SentencePieceProcessor(V1).encode(["a", "b"])
    for spec, start_id in (V1, True), (SentencePieceProcessor(V1, add_bos=True, add_eos=True), None):
        packs = rows("a", "b").tokenize(spec).pack(6, start_id=start_id).batch(1)
        assert next(iter(sds.Loader(packs)))["input_ids"].tolist() == [[1, a, 2, 1, b, 2]]


def test_a_decoders_target_ends():
    ids = SentencePieceProcessor(V1).encode("a")
    row = rows("a").tokenize(V1, target="text", style="seq2seq")[0]
    assert (row["input_ids"], row["labels"]) == (ids, [*ids, 2])


def test_a_state_knows_a_model_by_its_contents():
    def loader(spec):
        return sds.Loader(rows("a", "b").tokenize(spec).pack(4).batch(1))

    state = loader(V1).state_dict()
    for same in SentencePieceProcessor(V1), MistralTokenizer.v1():
        loader(same).load_state_dict(state)
    with pytest.raises(sds.StreamdsError, match="tokenizer"):
        loader(V7).load_state_dict(state)


def test_a_remote_model_in_a_call_and_in_a_recipe(tmp_path):
    import fsspec

    (tmp_path / "rows.jsonl").write_text('{"text": "a  b"}\n')
    recipe = f'dataset = "file://{tmp_path}/rows.jsonl"\ntokenize = {{ tokenizer = "t.model" }}\n'
    fsspec.filesystem("memory").pipe({"/makers/t.model": Path(V1).read_bytes(), "/makers/r.toml": recipe.encode()})
    for stream in rows("a  b").tokenize("memory://makers/t.model"), sds.read_recipe("memory://makers/r.toml"):
        assert next(iter(stream))["input_ids"] == SentencePieceProcessor(V1).encode("a  b")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"pair": "text"}, "no form for a pair"),
        ({"offsets": True}, "cannot say where"),
        ({"target": "text", "style": "causal"}, "cannot say where"),
        ({"messages": "text", "chat_template": "{{ bos_token }}"}, "no chat template"),
    ],
)
def test_what_a_maker_cannot_do(options, message):
    with pytest.raises(sds.StreamdsError, match=message):
        rows("a " * 200).tokenize(V1, **options)[0]


def test_bad_files_and_processors(tmp_path):
    for data, message in (b"", "cannot be loaded"), (b"IQ== 0\nIg== 1\n", "tiktoken.Encoding"):
        (tmp_path / "t.model").write_bytes(data)
        with pytest.raises(sds.StreamdsError, match=message):
            load_tokenizer(tmp_path / "t.model")
    with pytest.raises(sds.StreamdsError, match="no such file"):
        load_tokenizer(tmp_path / "tekken.json")
    with pytest.raises(sds.StreamdsError, match="samples, reverses"):
        load_tokenizer(SentencePieceProcessor(V1, reverse=True))
