"""The ids of well-known tokenizers are those of their transformers objects."""

import pyarrow as pa
import pytest

from streamds.text import load_tokenizer
from tests.text.samples import awkward_texts, range_differences

ENGINES = {
    "google-bert/bert-base-uncased": "memo",
    "google-bert/bert-base-multilingual-cased": "memo",
    "openai-community/gpt2": "bpe",
    "FacebookAI/roberta-base": "bpe",
    "google-t5/t5-small": "memo",
    "FacebookAI/xlm-roberta-base": "memo",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "bpe",
}


@pytest.fixture(scope="module", params=ENGINES)
def original(request):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(request.param)


def guarded_share(original, texts):
    tokenizer = load_tokenizer(original)
    assert tokenizer.engine == ENGINES[original.name_or_path]
    found = tokenizer.encode(pa.array(texts)).to_arrow().to_pylist()
    expected = original(texts, add_special_tokens=False, verbose=False)["input_ids"]
    assert [text for text, ours, theirs in zip(texts, found, expected, strict=True) if ours != theirs] == []
    return tokenizer.guarded_texts / len(texts)


def test_awkward_text(original):
    runs = [character * count for character in "-.0a" for count in range(40)]  # Unigram has ties on these.
    assert guarded_share(original, runs + awkward_texts(2000, 0, original.all_special_tokens[:6])) < 0.1


def test_prose_and_thirteen_languages(original, public_data):
    novels = [path.read_bytes().decode() for path in sorted(public_data.glob("gutenberg-en/*.txt"))]
    texts = [novel[start : start + 3000] for novel in novels for start in (0, 60_000)]
    for path in sorted(public_data.glob("ntrex-multilingual/*.txt")):
        texts += path.read_text(encoding="utf-8").split("\n")[::30]
    assert guarded_share(original, texts) == 0


def test_special_ids_are_laid_out_as_the_object_does(original):
    tokenizer = load_tokenizer(original)
    sequences = tokenizer.encode(pa.array(["one thing", "and another"])).to_arrow().to_pylist()
    for pair in False, True:
        laid = [
            (id, piece.type_id)
            for piece in tokenizer.layout(pair=pair)
            for id in ([piece.id] if piece.sequence is None else sequences[piece.sequence])
        ]
        expected = original("one thing", "and another" if pair else None, return_token_type_ids=True)
        assert laid == list(zip(expected["input_ids"], expected["token_type_ids"], strict=True))
    assert (tokenizer.pad_id, tokenizer.eos_id) == (original.pad_token_id, original.eos_token_id)


@pytest.mark.parametrize(
    ("name", "pad", "eos", "decoder_start", "type_ids"),
    [
        ("google-bert/bert-base-uncased", 0, None, None, True),
        ("openai-community/gpt2", None, 50256, None, False),
        ("google-t5/t5-small", 0, 1, 0, False),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 2, None, False),
    ],
)
def test_a_name_gives_the_facts_of_its_config(name, pad, eos, decoder_start, type_ids):
    tokenizer = load_tokenizer(name)
    assert (tokenizer.pad_id, tokenizer.eos_id, tokenizer.decoder_start_id) == (pad, eos, decoder_start)
    assert (tokenizer.uses_type_ids, tokenizer.engine) == (type_ids, ENGINES[name])


def test_a_name_means_its_file_where_transformers_departs_from_it():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert tokenizer.encode(pa.array(["a\n\n1"] * 100)).values.tolist() == [81, 1116, 33] * 100
    chats = ["<|im_start|>user\nWhat is 12 × 3? 🙂<|im_end|>\n<|im_start|>assistant\n36<|im_end|>\n"] * 10
    assert range_differences(tokenizer, tokenizer, chats) == []
    assert tokenizer.guarded_texts == 0
