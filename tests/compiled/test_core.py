"""The extension by itself: its table under threads, and arguments that it must not trust."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import models

from streamds.columns.ragged import offsets_of
from streamds.compiled import core


def flat(rows, dtype=np.uint8):
    return np.array([item for row in rows for item in row], dtype), offsets_of(np.array([*map(len, rows)], np.int64))


def add(table, entries, flag=0):
    table.add(*flat(entries), *flat(entries.values(), np.int32), np.full(len(entries), flag, np.uint8))


def look_up(table, texts, *speller, separators=b""):
    """The values of each text, and the words that were left out."""
    values, lengths, _, _, (data, offsets), _ = core.look_up(*flat(texts), separators, table, *speller)
    missing = [part.tobytes() for part in np.split(data, offsets)[1:-1]]
    return [part.tolist() for part in np.split(values, offsets_of(lengths))[1:-1]], missing


def spellers():
    characters = core.Table(1 << 16)
    add(characters, {b"a": [97], b"b": [98], b" ": [32 | core.DROPPED], b"\xf7\xbf\xbf\xbf": [-1, 0x1FFFFF]})
    add(characters, {b"\xcc\x81": [0x301]}, core.MARK)
    trie, nothing = core.Trie(["?", "a", "ab", "##b", "", "▁"]), core.Trie([])
    bpe = core.BPE({"a": 0, "b": 1, "ab": 2, "bb": 3, "abb": 4}, [("b", "b"), ("a", "b"), ("a", "bb")], "", "", False)
    for model in core.WordPiece(trie, "##", 0, 100), core.Unigram(trie, [-1.0] * 6, 0), bpe:
        yield core.Speller(model, nothing, nothing, "", False), characters


def test_a_table_keeps_keys_of_every_length_apart():
    keys = [b"a" * size for size in range(1, 40)]
    keys += [key[:at] + b"\0" + key[at + 1 :] for key in keys for at in range(len(key))]
    entries = {key: [number] * (number % 4) for number, key in enumerate(keys)}
    table = core.Table(1 << 20)
    add(table, entries)
    add(table, {key: [-1] for key in keys})  # What is there stays.
    assert len(table) == len(keys)
    assert look_up(table, [*keys, b"b"]) == ([*entries.values(), []], [b"b"])


def test_a_larger_table_begins_with_all_entries_of_an_earlier_one():
    entries = {b"k" * size + b"%d" % count: [size] * count for size in range(40) for count in range(8)}
    earlier = core.Table(1 << 16)
    add(earlier, entries)
    larger = core.Table(1 << 17, earlier)
    del earlier
    assert len(larger) == len(entries) and look_up(larger, list(entries)) == ([*entries.values()], [])


@pytest.mark.parametrize("values", [1, 100])
def test_a_full_table_takes_no_more_and_keeps_what_it_has(values):
    table, entries = core.Table(1 << 14), {b"%d" % number: [number] * values for number in range(1000)}
    add(table, entries)
    found, missing = look_up(table, list(entries))
    assert table.is_full and 0 < len(table) == len(entries) - len(missing) < 200
    assert found == [[] if key in missing else value for key, value in entries.items()]


def test_threads_that_fill_one_table_all_get_the_right_ids():
    words = [b" a" + b"b" * (number % 50) + b" " * (number // 50 == 0) for number in range(100)]
    texts = [b" " * spaces + word for spaces in range(60) for word in words]
    for speller in spellers():
        expected = look_up(core.Table(1024), texts, *speller, separators=b" ")
        table = core.Table(1 << 20)
        with ThreadPoolExecutor(4) as pool:
            results = [pool.submit(look_up, table, texts, *speller, separators=b" ") for _ in range(8)]
        assert [result.result() for result in results] == [expected] * 8
        assert 60 * 50 < len(table) < 4 * 60 * 51  # Threads that race may each add a word.


def test_the_models_spell_words():
    wordpiece, unigram, bpe = spellers()
    assert look_up(core.Table(1024), [b"abb ba a"], *wordpiece) == ([[2, 3, 0, 1]], [])
    assert look_up(core.Table(1024), [b"abbb ba"], *unigram) == ([[2, 0, 0, 1]], [])
    assert look_up(core.Table(1024), [b"abbb ab ba"], *bpe) == ([[4, 1, 2, 1, 0]], [])


@pytest.mark.parametrize("seed", range(40))
def test_merges_in_any_order_give_the_ids_of_the_reference(seed):
    rng, tokens, merges = random.Random(seed), ["a", "b"], set()
    for _ in range(30):
        left, right = rng.choices(tokens, k=2)
        merges.add((left, right))
        tokens.append(left + right)
    merges, takes_whole = rng.sample(sorted(merges), len(merges)), seed % 2 == 0
    ids = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    reference, nothing = models.BPE(ids, merges, ignore_merges=takes_whole), core.Trie([])
    speller = core.Speller(core.BPE(ids, merges, "", "", takes_whole), nothing, nothing, "", False)
    words = [*tokens, *("".join(rng.choices("ab", k=size)) for size in range(1, 200))]
    found, _ = look_up(core.Table(1 << 16), [word.encode() for word in words], speller, next(spellers())[1])
    assert found == [[token.id for token in reference.tokenize(word)] for word in words]


def test_words_end_in_the_same_places_wherever_a_long_text_is_cut():
    for lead in range(1, 600):
        _, words = look_up(core.Table(1024), [b"a" * lead + b" b  a\n b", b"", b" "], separators=b" ")
        assert words == [b"a" * lead, b" b", b"  a\n b", b" "]


@pytest.mark.parametrize("offsets", [[], [0, 4], [-1, 2], [2, 1], [0, 2, 1, 3], [0, 2**63 - 1], [-(2**63), 0]])
def test_offsets_that_leave_their_array_are_refused(offsets):
    data, offsets, table = np.zeros(3, np.uint8), np.array(offsets, np.int64), core.Table(1024)
    good, flags = np.zeros(len(offsets), np.int64), np.zeros(max(len(offsets) - 1, 0), np.uint8)
    with pytest.raises(ValueError, match=r"no range|cannot be empty"):
        core.look_up(data, offsets, b" ", table)
    with pytest.raises(ValueError, match=r"no range|cannot be empty"):
        table.add(data, offsets, data.astype(np.int32), good, flags)
    with pytest.raises(ValueError, match=r"no range|cannot be empty"):
        table.add(data, good, data.astype(np.int32), offsets, flags)


def test_arguments_that_do_not_fit_each_other_are_refused():
    (data, offsets), table, (speller, _) = flat([b"a", b"b"]), core.Table(1024), next(spellers())
    for call in (
        lambda: table.add(data, offsets, data.astype(np.int32), offsets[:2], data),
        lambda: table.add(data, offsets, data.astype(np.int32), offsets, data[:1]),
        lambda: table.add(data, offsets, data, offsets, data),
        lambda: core.look_up(data, offsets.astype(np.int32), b" ", table),
        lambda: core.look_up(data, offsets[::2], b" ", table),
        lambda: core.look_up(data, offsets, b" ", table, speller),
        lambda: core.Table(0),
        lambda: core.Table(1 << 30),
        lambda: core.Trie(["a"], []),
        lambda: core.Trie(["a"], [-1]),
        lambda: core.Trie([None]),
        lambda: core.Unigram(core.Trie(["a"], [5]), [0.0], 0),
    ):
        with pytest.raises(ValueError):
            call()


def test_bytes_that_are_not_utf8_are_left_to_python():
    rng = np.random.default_rng(0)
    pieces = [b"a", b"b", b" ", b"\xcc\x81", b"\xcc", b"\xe2\x96", b"\xf0", b"\xff", b"\x80", b"\xf7\xbf\xbf\xbf"]
    # The last piece has a form in the table. BPE has no token for that, and leaves what is unknown to Python.
    for speller, known in zip(spellers(), (pieces[-1], pieces[-1], b""), strict=True):
        for _ in range(500):
            text = b"".join(pieces[choice] for choice in rng.integers(0, len(pieces), rng.integers(1, 5)))
            _, missing = look_up(core.Table(1024), [text], *speller)
            assert missing == ([text] if text.replace(known, b"").strip(b"ab ") else [])


# Each job runs with a little more room each time, until it gets through. So each of its large allocations fails once.
SHORT_OF_MEMORY = """
import resource
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from streamds.compiled import core
from streamds.text.engines.characters import Characters

characters, trie, nothing = core.Table(1024), core.Trie(["a", "aa"]), core.Trie([])
one, word = np.array([0, 1]), np.full(300_000, 97, np.uint8)
characters.add(word[:1], one, word[:1].astype(np.int32), one, np.zeros(1, np.uint8))
ids = {"a": 0, "aa": 1}
pairs = [(chr(left), chr(right)) for left in range(300) for right in range(300)]
many = {token: id for id, token in enumerate([*map(chr, range(300)), *map("".join, pairs)])}
scores, prefix = [0.0] * 300_000, "#" * 500_000

def spelling(model):
    speller = core.Speller(model, nothing, nothing, "", False)
    return lambda: core.look_up(word, one * len(word), b"", core.Table(1024), speller, characters)

ranks, cutting = {b"%d" % number: number + 2 for number in range(50_000)} | {b"a": 0, b"aa": 1}, Characters([])
encoder = core.Encoder(ranks)

def failures(job):
    for count in range(1000):
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + count * 500_000, limits[1]))
        try:
            job()
            return count
        except MemoryError:
            pass
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)

limits = resource.getrlimit(resource.RLIMIT_AS)
jobs = [
    lambda: core.BPE(many, pairs, "", "", False),
    lambda: core.Unigram(trie, scores, 0),
    lambda: core.WordPiece(trie, prefix, 0, 9),
    spelling(core.BPE(ids, [("a", "a")], "", "", False)),
    spelling(core.Unigram(trie, [0.0, 0.0], 0)),
    spelling(core.WordPiece(trie, "", 0, 10**9)),
    lambda: core.Encoder(ranks),
    lambda: encoder.encode(word, one * len(word), core.Table(1024), cutting.learn, True),
]
for job in jobs:
    with ThreadPoolExecutor(1) as pool:  # A thread's first C++ exception itself needs memory.
        print(pool.submit(failures, job).result())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems do not enforce the limit.")
def test_running_out_of_memory_raises(monkeypatch):
    # Without these, glibc holds spare address space, which would serve the jobs whatever the limit.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    done = subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [int(failures) > 0 for failures in done.stdout.split()] == [True] * 8, done.stdout
