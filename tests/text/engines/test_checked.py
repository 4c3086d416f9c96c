"""What happens when an engine is missing, wrong or interrupted, and under threads and forks."""

import itertools
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import tokenizers

from streamds.errors import StreamdsError
from streamds.text import load_tokenizer
from streamds.text.engines import checked
from streamds.text.engines.bpe import Bpe
from streamds.text.engines.reference import Reference
from streamds.text.engines.words import SingleWords
from tests.text.samples import awkward_texts, differences, range_differences, sample

_serial = itertools.count()


def unseen(family):
    """A tokenizer whose engine this process has yet to load."""
    original = sample(family)
    original.add_tokens([f"<unseen {next(_serial)}>"])
    return original


def spoil(monkeypatch):
    encode = Bpe.encode

    def wrong(self, texts):
        ids, guarded = encode(self, texts)
        return ids._replace(values=ids.values + 1), guarded

    monkeypatch.setattr(Bpe, "encode", wrong)


@pytest.mark.parametrize(("family", "engine"), [("gpt2", "memo"), ("llama3", "reference")])
def test_an_engine_that_fails_the_probes_is_not_used(monkeypatch, family, engine):
    spoil(monkeypatch)
    original = unseen(family)
    tokenizer = load_tokenizer(original)
    assert tokenizer.engine == engine
    assert differences(tokenizer, original, awkward_texts(300, 0)) == []


@pytest.mark.parametrize("length", [2, 5000])
def test_the_audit_stops_an_engine_that_goes_wrong(monkeypatch, length):
    original = unseen("gpt2")
    tokenizer = load_tokenizer(original)
    texts = pa.array(["the cat " * length] * (100 if length == 2 else 1))
    tokenizer.prepare()
    spoil(monkeypatch)
    with pytest.raises(StreamdsError, match=r'bpe engine .*the cat .*engine="reference"'):
        tokenizer.encode(texts)
    assert differences(load_tokenizer(original, engine="reference"), original, texts.to_pylist()) == []


@pytest.mark.parametrize(("size", "audits"), [(20, 12), (3000, 3)])
def test_the_audit_takes_one_text_in_a_thousand_and_fewer_long_ones(monkeypatch, size, audits):
    tokenizer = load_tokenizer(unseen("gpt2"))
    tokenizer.prepare()
    seen, ids_of = [], Reference.ids_of
    monkeypatch.setattr(Reference, "ids_of", lambda self, text: seen.append(text) or ids_of(self, text))
    for _ in range(40):
        tokenizer.encode(pa.array(["word " * (size // 5)] * 300))
    assert len(seen) == audits


def spoil_offsets(monkeypatch):
    encode = Bpe.encode_with_ends

    def wrong(self, texts):
        ids, guarded, starts, ends = encode(self, texts)
        return ids, guarded, starts, ends + 1

    monkeypatch.setattr(Bpe, "encode_with_ends", wrong)


def test_an_engine_whose_offsets_fail_the_probes_leaves_them_to_the_reference(monkeypatch):
    spoil_offsets(monkeypatch)
    original, texts = unseen("gpt2"), awkward_texts(300, 0)
    tokenizer = load_tokenizer(original)
    assert range_differences(tokenizer, original, texts) == []
    assert (tokenizer.engine, tokenizer.guarded_texts) == ("bpe", len(texts))


@pytest.mark.parametrize("length", [2, 5000])
def test_the_audit_stops_an_engine_whose_offsets_go_wrong(monkeypatch, length):
    monkeypatch.setattr(checked, "AUDIT_EVERY", 1)
    tokenizer, texts = load_tokenizer(unseen("gpt2")), pa.array(["the cat " * length] * 100)
    tokenizer.encode_with_ends(texts[:20])
    spoil_offsets(monkeypatch)
    with pytest.raises(StreamdsError, match=r"different token offsets .*the cat "):
        tokenizer.encode_with_ends(texts)


def test_a_few_bytes_go_straight_to_the_reference(monkeypatch):
    original = unseen("gpt2")
    tokenizer = load_tokenizer(original)
    tokenizer.prepare()
    spoil(monkeypatch)
    assert differences(tokenizer, original, ["a" * (checked.FEWEST_BYTES - 1)]) == []
    assert tokenizer.guarded_texts == 0


def test_a_model_with_no_unknown_token_is_fast_and_names_the_text_it_fails_on():
    pieces = [(piece, -1.0 - len(piece) / 3) for piece in ("▁", "a", "b", "ab", "▁a")]
    original = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, None))
    original.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = load_tokenizer(original)
    texts = [f"{n:b}".replace("0", "a").replace("1", "b") for n in range(500)]
    assert tokenizer.engine == "memo"
    assert differences(tokenizer, original, texts) == []
    with pytest.raises(StreamdsError, match="cannot encode the text 'ab abc'"):
        tokenizer.encode(pa.array([*texts, "ab abc"]))


def test_an_interrupt_leaves_the_memo_right(monkeypatch):
    original = unseen("bert")
    tokenizer, texts = load_tokenizer(original), awkward_texts(300, 0)
    tokenizer.prepare()

    def interrupt(self, words):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SingleWords, "encode", interrupt)
        tokenizer.encode(pa.array(texts))
    assert differences(tokenizer, original, texts) == []


def test_an_engine_is_loaded_once_for_equal_tokenizers():
    first = load_tokenizer(sample("bert"))
    for again in load_tokenizer(sample("bert")), pickle.loads(pickle.dumps(first)), load_tokenizer(first):
        assert again._engine is first._engine
    assert load_tokenizer(sample("bert"), split_special_tokens=True)._engine is not first._engine


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_threads_share_an_engine(family):
    original = unseen(family)
    tokenizer = load_tokenizer(original)
    with ThreadPoolExecutor(4) as pool:
        wrong = pool.map(lambda seed: differences(tokenizer, original, awkward_texts(200, seed)), range(12))
        assert list(wrong) == [[]] * 12


FORKING = """
import multiprocessing, os, sys, threading
import pyarrow as pa, tokenizers
from streamds.text import load_tokenizer

texts = [f"Text number {n}, and a good deal more besides." for n in range(4000)]
originals = [tokenizers.Tokenizer.from_file(path) for path in sys.argv[1:]]
expected = [[encoding.ids for encoding in original.encode_batch(texts)] for original in originals]
loaded = [load_tokenizer(original) for original in originals]
column = pa.array(texts)

def check():
    threads = len(os.listdir("/proc/self/task"))
    assert [tokenizer.encode(column).to_arrow().to_pylist() for tokenizer in loaded] == expected
    assert len(os.listdir("/proc/self/task")) == threads

def keep_busy():
    while not done.is_set():
        loaded[0].encode(column), loaded[1].encode(column)

[tokenizer.encode(column) for tokenizer in loaded]
done = threading.Event()
busy = threading.Thread(target=keep_busy)
busy.start()
workers = [multiprocessing.get_context("fork").Process(target=check, daemon=True) for _ in range(2)]
[worker.start() for worker in workers]
done.set()
[worker.join(100) for worker in workers]
assert [worker.exitcode for worker in workers] == [0, 0]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and counts threads in /proc")
def test_forked_workers_neither_hang_nor_warn_nor_start_threads(tmp_path):
    paths = [str(tmp_path / f"{family}.json") for family in ("gpt2", "bert", "unknown-split")]
    for path, family in zip(paths, ("gpt2", "bert", "unknown-split"), strict=True):
        sample(family).save(path)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, *paths]
    done = subprocess.run(command, env=os.environ | {"TOKENIZERS_PARALLELISM": "true"}, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "")
