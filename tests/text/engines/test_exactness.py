"""Fast engines give the ids of the object they were loaded from, whatever its structure."""

import json

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from streamds.text import load_tokenizer
from streamds.text.engines import cache, checked
from streamds.text.engines.reference import Reference
from tests.text import samples
from tests.text.samples import ADDED, FAMILIES, PROSE, awkward_texts, differences, range_differences, sample


@pytest.fixture(autouse=True)
def fast_for_the_smallest_input(monkeypatch):
    monkeypatch.setattr(checked, "FEWEST_BYTES", 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_structure_gets_its_engine_and_its_own_ids(family):
    original = sample(family)
    tokenizer = load_tokenizer(original)
    assert tokenizer.engine == FAMILIES[family][0]
    assert differences(tokenizer, original, [PROSE] * 5) == []
    assert tokenizer.guarded_texts == 0
    texts = awkward_texts(1000, 0, samples.added_tokens(original))
    assert differences(tokenizer, original, texts) == []
    assert tokenizer.guarded_texts < 0.15 * len(texts)


@pytest.mark.parametrize("added", [kind for kind in ADDED if kind != "plain"])
@pytest.mark.parametrize("family", ["gpt2", "digits", "qwen2", "llama2", "mistral", "bert", "t5", "albert"])
def test_added_tokens_with_every_flag(family, added):
    original = sample(family, added)
    original.encode_special_tokens = added == "single-word"
    tokenizer = load_tokenizer(original)
    assert tokenizer.engine != "reference"
    texts = awkward_texts(600, 1, samples.added_tokens(original))
    assert differences(tokenizer, original, texts) == []
    assert range_differences(tokenizer, original, texts) == []


@pytest.mark.parametrize(
    "family", ["gpt2", "prefix-space", "missing-bytes", "llama3", "llama2", "mistral", "gemma", "bert", "t5", "clip"]
)
def test_token_ranges_of_chats_are_fast_and_exact(family):
    original = sample(family)
    tokenizer = load_tokenizer(original)
    assert range_differences(tokenizer, original, [f"<s> user\n{PROSE}</s><s> 中文 🙂", "", PROSE]) == []
    assert tokenizer.guarded_texts == 0
    assert range_differences(tokenizer, original, awkward_texts(500, 2, ["<s>", "</s>"])) == []


def test_token_ranges_stay_right_when_the_memo_is_shared_with_plain_encoding_or_starts_again(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 100_000)
    original = sample("t5")
    original.add_tokens(["<with a small memo>"])
    tokenizer = load_tokenizer(original)
    for seed in range(6):
        assert differences(tokenizer, original, awkward_texts(100, seed)) == []
        assert range_differences(tokenizer, original, awkward_texts(200, seed)) == []


def test_token_ranges_after_a_character_that_sentencepiece_drops():
    tokenizer = load_tokenizer("google-t5/t5-small")
    assert range_differences(tokenizer, tokenizer, ["\x1f\uff76\xb2 `>", "\x0b\u0338 a", PROSE]) == []
    assert tokenizer.guarded_texts == 2


def test_an_added_token_that_merges_also_make_has_the_right_range():
    original = sample("llama2")
    original.add_tokens([tokenizers.AddedToken("▁▁", normalized=False)])
    assert range_differences(load_tokenizer(original), original, awkward_texts(500, 3, ["  ", "<s>"])) == []


@pytest.mark.parametrize("family", ["gpt2", "digits", "o200k", "deepseek"])
def test_characters_that_only_newer_unicode_knows(family):
    original = samples.showing_cuts(sample(family))
    texts = [samples.in_contexts(character) for character in "\u088f\u1acf\u20c1\U00010d40\U00011de0\U000323b0é"]
    assert differences(load_tokenizer(original), original, texts) == []


def test_text_that_is_not_in_nfc_stays_on_the_fast_engine():
    original = sample("qwen2")
    tokenizer = load_tokenizer(original)
    assert differences(tokenizer, original, ["<s>cafe\u0301 \u0958 \u1112\u1161</s>", "plain"]) == []
    assert tokenizer.guarded_texts == 0
    assert differences(tokenizer, original, ["<s>\u0338"]) == []  # NFC would make a "≯" of the token's end.


@pytest.mark.parametrize("family", ["gpt2", "digits", "llama2", "bert", "t5", "unigram"])
def test_columns_of_every_shape(family):
    original = sample(family)
    tokenizer = load_tokenizer(original)
    for texts in [], [""], ["", "", "a", ""], ["ab" * 5000, "中" * 3000, " " * 300]:
        assert differences(tokenizer, original, texts) == []
    assert tokenizer.encode(pa.array([], pa.string())).offsets.tolist() == [0]
    texts = ["skipped", PROSE, "", PROSE]
    expected = [original.encode(text).ids for text in texts[1:]]
    column = pa.array(texts)
    for shape in column, column.dictionary_encode(), column.cast(pa.string_view()), pa.chunked_array([column] * 2)[:4]:
        ids = tokenizer.encode(shape[1:])
        assert ids.to_arrow().to_pylist() == expected
        assert (ids.values.dtype, ids.offsets.dtype) == ("int32", "int64")


@pytest.mark.parametrize("family", ["llama3", "gemma", "bert", "mbart"])
def test_any_unicode(family):
    original = sample(family, "stripping")
    tokenizer = load_tokenizer(original)

    @given(st.lists(st.text(), max_size=8))
    def check(texts):
        assert differences(tokenizer, original, texts) == []

    check()


def test_unigram_scores_keep_their_last_bit():
    scores = np.linspace(-3, -14, 400, dtype=np.float32).tolist()
    original = tokenizers.Tokenizer(tokenizers.models.Unigram([(str(n), s) for n, s in enumerate(scores)], 0))
    copy = load_tokenizer(original)._reference.backend
    assert [score for _, score in json.loads(copy.to_str())["model"]["vocab"]] == scores


@pytest.mark.parametrize("name", ["bert", "t5", "mbart", "albert", "google-t5/t5-small"])
def test_marks_after_any_base(name):
    original = sample(name) if name in FAMILIES else tokenizers.Tokenizer.from_pretrained(name)
    bases = ["", " ", "e", "E\x01", "e\u200b", "\u0600e", "\u0d4ee", "क", "क्\u0958", "ก", "™", "ｶ", "\u1100", "´", "."]
    marks = ["", "\u0301", "\u0323", "\u093c", "\u093f", "\u094d", "\u0e33", "\u0e48", "\uff9e", "\ufe0f", "\u200d"]
    texts = [f"a {base}{first}{second}a" for base in bases for first in marks for second in marks]
    assert differences(load_tokenizer(original), original, [*texts, "e" + "\u0323\u0301" * 100]) == []


def test_words_with_marks_need_no_call_of_the_reference(monkeypatch):
    tokenizer = load_tokenizer("google-t5/t5-small")
    tokenizer.prepare()
    monkeypatch.setattr(Reference, "encode", None)
    assert tokenizer.encode(pa.array(["यह पुस्तक किसकी है น้ำดื่มเย็น தமிழ் மொழி 这本书 책을"])).lengths > 0


def test_the_memo_forgets_when_it_is_full(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 50_000)
    original = sample("bert")
    original.add_tokens(["<with a small memo>"])
    tokenizer = load_tokenizer(original)
    tables = set()
    for start in range(0, 5000, 250):
        assert differences(tokenizer, original, [f"w{n} {n:020}" for n in range(start, start + 250)]) == []
        tables.add(tokenizer._engine.engine._ids.table())
    assert len(tables) > 10 and max(map(len, tables)) < 600


def test_bpe_forgets_when_its_table_is_full(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 10_000)
    original = sample("gpt2")
    original.add_tokens(["<with a small table>"])
    tokenizer = load_tokenizer(original)
    tables = set()
    for start in range(0, 2000, 250):
        assert differences(tokenizer, original, [f"w{n} {n:020}" for n in range(start, start + 250)]) == []
        tables.add(tokenizer._engine.engine._pieces.table())
    assert len(tables) == 8 and max(map(len, tables)) < 200


@pytest.mark.parametrize("family", ["gpt2", "digits", "llama3", "o200k", "deepseek", "possessive", "llama2"])
def test_long_texts_are_cut_as_short_ones_are(family):
    """The core cuts several stretches of a text at once, and runs of one kind reach across them."""
    original = samples.showing_cuts(sample(family))
    runs = [piece * 1500 + end for piece in ("1", " ", " \n", "B", "中") for end in ("", "a", "\n")]
    texts = [*runs, "".join(runs), "".join(awkward_texts(3000, 4)).replace("▁", "")]
    tokenizer = load_tokenizer(original)
    assert differences(tokenizer, original, texts) == []
    assert (tokenizer.engine, tokenizer.guarded_texts) == ("bpe", 0)


def test_a_split_that_drops_only_rare_characters_leaves_their_texts_to_the_reference():
    original, steps = sample("gpt2"), tokenizers.pre_tokenizers
    keeps = steps.Split(tokenizers.Regex(r" ?[^ \x{a66e}]+| "), "removed", invert=True)
    original.pre_tokenizer = steps.Sequence([keeps, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer = load_tokenizer(original)
    assert tokenizer.engine == "bpe"
    assert differences(tokenizer, original, [PROSE]) == differences(tokenizer, original, ["a\ua66eb", PROSE]) == []
    assert tokenizer.guarded_texts == 1
