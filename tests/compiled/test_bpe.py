"""The compiled BPE by itself: patterns, ranks, threads, and input that it must not trust."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numpy as np
import pytest
from tokenizers import Regex, pre_tokenizers

from streamds.columns.ragged import offsets_of
from streamds.compiled import core
from streamds.text.engines.characters import Characters
from streamds.text.engines.engine import Refused
from streamds.text.engines.texts import BYTE_CHARACTERS

BYTES = {bytes([byte]): byte for byte in range(256)}
WORDS = Characters([(r" ?\S+|\s+", True)])


def encode(encoder, texts, characters=WORDS, table=None):
    """The ids and the flags of each text."""
    data, offsets = np.frombuffer(b"".join(texts), np.uint8).copy(), offsets_of(np.array([*map(len, texts)]))
    table = core.Table(1 << 16) if table is None else table
    ids, offsets, flags, starts, ends = encoder.encode(data, offsets, table, characters.learn, True)
    assert len(ids) == len(starts) == len(ends)
    return [ids[start:stop].tolist() for start, stop in pairwise(offsets)], flags.tolist()


def random_pattern(rng, depth=0):
    def item():
        atom = rng.choice(["a", "b", " ", "é", "[ab]", "[^a]", r"\s", r"\p{L}"])
        if rng.random() < 0.15:
            return rng.choice([f"(?!{atom})", "$", r"\z"])
        if rng.random() < 0.2 and not depth:
            return f"(?:{random_pattern(rng, 1)}){rng.choice(['', '?'])}"
        return atom + rng.choice(["", "", "", "+", "?", "*", "++", "?+", "*+", "{2}", "{1,3}"])

    return "|".join(
        rng.choice("ab .") + "".join(item() for _ in range(rng.randrange(3))) for _ in range(rng.randint(1, 3))
    )


def test_random_patterns_cut_where_the_reference_does():
    rng = random.Random(0)
    strings = ["".join(letters) for size in range(1, 6) for letters in product("ab é\n", repeat=size)]
    ids = {string.encode(): id for id, string in enumerate(strings, 256)}
    encoder, compared = core.Encoder(BYTES | ids, takes_whole=True), 0  # So each piece is one token.
    for _ in range(150):
        patterns, texts = [random_pattern(rng) for _ in range(rng.randint(1, 2))], rng.sample(strings, 100)
        reference = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(each), "isolated") for each in patterns])
        characters = Characters([(each, False) for each in patterns])
        found, flags = encode(encoder, [text.encode() for text in texts], characters)
        for text, ours, flag in zip(texts, found, flags, strict=True):
            assert flag or ours == [ids[piece.encode()] for piece, _ in reference.pre_tokenize_str(text)], patterns
            compared += not flag
    assert compared > 14_000


@pytest.mark.parametrize(
    "pattern", ["a*", "a+?", "(?:ab)+", "(?=a).", r"\bx", "^a", "(?i:ss)", "(?i)a", r"\d{1,3}+", r"(a)\1", "a{3,1}"]
)
def test_syntax_that_the_automata_lack_is_refused(pattern):
    with pytest.raises(Refused):
        Characters([(pattern, False)])


@pytest.mark.parametrize("seed", range(10))
def test_ranks_merge_the_pair_that_spells_the_lowest_token(seed):
    rng, tokens = random.Random(seed), [b"a", b"b"]
    for _ in range(40):
        tokens.append(b"".join(rng.choices(tokens, k=2)))
    ranks = {token: rank for rank, token in enumerate(rng.sample(sorted(set(tokens)), len(set(tokens))))}

    def merged(word):
        parts = [bytes([byte]) for byte in word]
        while offers := [(ranks[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]:
            at = min(offers)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [ranks[part] for part in parts]

    words = [bytes(rng.choices(b"ab", k=size)) for size in range(100)]
    assert encode(core.Encoder(ranks), words * 2) == ([*map(merged, words)] * 2, [0] * 200)


def test_every_byte_is_read_from_a_models_json():
    def model(tokens):
        vocab = {token: id for id, token in enumerate(tokens)}
        return json.dumps({"vocab": vocab, "merges": []}, ensure_ascii=False, separators=(",", ":")).encode()

    text = "".join(map(chr, range(0x800))).encode()
    assert encode(core.Encoder(model(BYTE_CHARACTERS)), [text]) == ([list(text)], [0])
    by_character = core.Encoder(model(text.decode().replace(" ", "▁")), by_character=True)
    assert encode(by_character, [text]) == ([list(range(0x800))], [0])


def test_threads_that_fill_one_table_and_learn_characters_all_get_the_right_ids():
    texts = [f"{chr(0x4E00 + 7 * number)} {number} {'ab' * (number % 20)}".encode() for number in range(2000)]
    encoder, characters, table = core.Encoder(BYTES), Characters([(r"\p{L}+|\d", False)]), core.Table(1 << 19)
    parts = [texts[start::5] for start in range(5)] * 4
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda part: encode(encoder, part, characters, table)[0], parts)
        assert list(found) == [[*map(list, part)] for part in parts]


@pytest.mark.parametrize("prefix", [core.NO_PREFIX, core.EVERY])
def test_texts_that_are_not_utf8_are_guarded_and_spoil_no_others(prefix):
    rng = random.Random(0)
    pieces = [b"a", b" ", b"<s>", *(bytes([byte]) for byte in b"\x80\x90\xa0\xbf\xc0\xc2\xe0\xe2\xed\xf0\xf4\xf5\xff")]
    texts = [b"".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(5000)]
    encoder = core.Encoder(BYTES, prefix=prefix)
    encoder.add_token(b"<s>", 256, core.LSTRIP | core.RSTRIP, False)
    for text, ids, flags in zip(texts, *encode(encoder, texts), strict=True):
        assert flags == (0 if text.decode(errors="ignore").encode() == text else core.GUARDED), text
        if not flags and text and b"<s>" not in text:
            assert bytes(ids) == b" " * (prefix == core.EVERY) + text


def test_arguments_that_do_not_fit_are_refused():
    encoder, data, table = core.Encoder(BYTES), np.zeros(3, np.uint8), core.Table(1024)
    for call in (
        lambda: encoder.encode(data, np.array([0, 4]), table, WORDS.learn, False),
        lambda: encoder.encode(data, np.array([2, 1]), table, WORDS.learn, False),
        lambda: encoder.encode(data, np.array([0, 3]), table, lambda pages: (data, np.zeros(9, np.uint16)), False),
        lambda: core.Encoder({b"a": -1}),
        lambda: core.Encoder({b"a": 1 << 40}),
        lambda: core.Encoder({b"a": 0, b"b": 0}),
        lambda: core.Encoder({b"a": 0}, by_character=True),
        lambda: core.Encoder(b"{}"),
        lambda: core.Encoder(b'{"vocab":{"a\\u00'),
        lambda: core.Encoder(b'{"vocab":{"a":0},"merges":[["a"'),
    ):
        with pytest.raises(ValueError):
            call()
