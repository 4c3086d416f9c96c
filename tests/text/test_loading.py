import json
import logging
import pickle
import subprocess
import sys

import pyarrow as pa
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors, trainers

from streamds.errors import StreamdsError
from streamds.text import Slot, load_tokenizer
from tests.text.samples import differences, sample


def ids(tokenizer, text):
    """Of many copies, so that a fast engine takes them."""
    return tokenizer.encode(pa.array([text] * 300)).to_arrow()[7].as_py()


def test_bytes_are_their_own_ids():
    tokenizer = load_tokenizer("bytes")
    assert ids(tokenizer, "é\0 \n\n's</s>") == [*"é\0 \n\n's".encode(), tokenizer.eos_id]
    assert tokenizer.engine == "bpe"
    assert tokenizer.layout() == (Slot(0, None, 0), Slot(None, 257, 0))
    assert (tokenizer.pad_id, tokenizer.mask_id, tokenizer.decoder_start_id) == (256, 258, 259)
    assert ids(load_tokenizer("bytes", split_special_tokens=True), "</s>") == list(b"</s>")
    with pytest.raises(StreamdsError, match="ids from 0 to 359, not -100"):
        tokenizer.decode([-100])


def test_a_folder_brings_its_config_and_needs_no_transformers(tmp_path):
    original = sample("gpt2")
    original.save(str(tmp_path / "tokenizer.json"))
    size = original.get_vocab_size()
    added = {str(size): {"content": "<later>", "special": True, "lstrip": True}}
    settings = {"eos_token": {"content": "</s>"}, "pad_token": "<later>", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text('{"decoder_start_token_id": 1}')
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    for spec in tmp_path, str(tmp_path / "tokenizer.json"):
        tokenizer = load_tokenizer(spec)
        assert (tokenizer.eos_id, tokenizer.pad_id, tokenizer.decoder_start_id) == (2, size, 1)
        assert tokenizer.chat_template == "{{ messages }}"
        assert ids(tokenizer, "  <later>") == [size]

    code = "import sys, streamds.text as t; t.load_tokenizer(sys.argv[1]).prepare(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert not {"transformers", "torch"} & set(modules)

    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    assert load_tokenizer(tmp_path).eos_id == 1


def test_an_object_is_copied_as_it_is_now_and_left_alone():
    original = sample("bert")
    whole = original.encode("one two three four").ids
    plain = load_tokenizer(original)
    original.enable_truncation(2)
    assert load_tokenizer(original).fingerprint == plain.fingerprint
    assert ids(load_tokenizer(original), "one two three four") == whole
    assert original.truncation["max_length"] == 2
    original.add_tokens(["three four"])
    assert load_tokenizer(original).fingerprint != plain.fingerprint
    assert ids(plain, "one two three four") == whole


def test_tokens_added_before_training_keep_the_ids_that_the_object_gives_them():
    original = tokenizers.Tokenizer(models.WordLevel(unk_token="?"))
    original.pre_tokenizer = pre_tokenizers.Whitespace()
    original.add_tokens(["<early>", "<too>"])
    original.train_from_iterator(["a b c"], trainers.WordLevelTrainer(special_tokens=["?"], show_progress=False))
    assert differences(load_tokenizer(original), original, ["a <early> b<too> d"] * 50) == []


def test_a_pickle_keeps_what_the_backend_would_lose():
    original = sample("gpt2")
    original.encode_special_tokens = True
    copy = pickle.loads(pickle.dumps(load_tokenizer(original, engine="reference")))
    assert copy.engine == "reference"
    assert ids(copy, "<s>") == original.encode("<s>").ids != [1]
    assert copy.fingerprint == load_tokenizer(original).fingerprint != load_tokenizer(sample("gpt2")).fingerprint


def test_a_post_processor_becomes_a_layout():
    original = sample("bert")
    original.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    opening, first, closing = Slot(None, 1, 0), Slot(0, None, 0), Slot(None, 2, 0)
    assert load_tokenizer(original).layout(pair=True) == (opening, first, closing, Slot(1, None, 1), Slot(None, 2, 1))


def test_dropout_runs_on_the_reference_with_a_notice(caplog):
    original = sample("gpt2")
    original.model.dropout = 0.5
    with caplog.at_level(logging.WARNING):
        assert load_tokenizer(original).engine == "reference"
    assert "dropout" in caplog.text


def test_a_translation_tokenizer_lays_out_targets_in_their_own_language():
    transformers = pytest.importorskip("transformers")
    vocabulary = [(token, -1.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "▁", "a", "▁a")]
    original = transformers.MBartTokenizer(vocab=vocabulary, src_lang="en_XX", tgt_lang="fr_XX")
    tokenizer = load_tokenizer(original)
    expected = original("aa a", text_target="aa a")
    assert tokenizer.engine == "memo"
    for key, target in ("input_ids", False), ("labels", True):
        assert ids(tokenizer, "aa a") + [piece.id for piece in tokenizer.layout(target=target)[1:]] == expected[key]


def test_a_tokenizer_written_in_python_runs_as_it_is():
    transformers = pytest.importorskip("transformers")

    class TwoModels(transformers.ByT5Tokenizer):
        shouts = False

        def _switch_to_input_mode(self):
            self.shouts = False

        def _switch_to_target_mode(self):
            self.shouts = True

        def _tokenize(self, text):
            return super()._tokenize(text.upper() if self.shouts else text)

    original = TwoModels()
    tokenizer = pickle.loads(pickle.dumps(load_tokenizer(original)))
    expected = original("hé <extra_id_0>", text_target="yes")
    assert tokenizer.layout() == (Slot(0, None, 0), Slot(None, 1, 0))
    assert [*ids(tokenizer, "hé <extra_id_0>"), 1] == expected["input_ids"]
    assert [*ids(tokenizer.for_targets(), "yes"), 1] == expected["labels"]
    assert (tokenizer.engine, tokenizer.pad_id, tokenizer.vocab_size) == ("reference", 0, len(original))
    assert tokenizer.decode(expected["labels"]) == "YES</s>"
    assert tokenizer.fingerprint == load_tokenizer(TwoModels()).fingerprint
    with pytest.raises(StreamdsError, match="cannot say where its tokens are"):
        tokenizer.encode_with_ends(pa.array(["a"]))


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [(None, {}, "not NoneType"), ("", {}, "empty string"), ("bytes", {"engine": "fast"}, "engine must be one of")],
)
def test_bad_arguments(spec, options, message):
    with pytest.raises(StreamdsError, match=message):
        load_tokenizer(spec, **options)


def test_bad_files(tmp_path):
    with pytest.raises(StreamdsError, match=r"no tokenizer\.json in the folder"):
        load_tokenizer(tmp_path)
    with pytest.raises(StreamdsError, match=r"no tokenizer\.json in .*absent"):
        load_tokenizer(tmp_path / "absent")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(StreamdsError, match="not a valid tokenizer"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(("column", "message"), [(["a", None], "Text 1 of 2 is null"), ([1], "not int64")])
def test_bad_columns(column, message):
    with pytest.raises(StreamdsError, match=message):
        load_tokenizer("bytes").encode(pa.array(column))


def test_the_fingerprint_is_the_one_in_released_states():
    assert load_tokenizer("bytes").fingerprint == "00eeba3f21f049c458ca8f58cc180cea"
