"""Small tokenizers of every structure, trained on the spot, and awkward text to try them on."""

import json
import random
from functools import cache

import numpy as np
import pyarrow as pa
import tokenizers
from tokenizers import AddedToken, Regex, models, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from streamds.text import Tokenizer, load_tokenizer
from streamds.text.engines.probes import AWKWARD_TEXTS

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_ENDING = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+%s|{_LEAD}{_UPPER}+{_LOWER}*%s|%s| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_ENDING}"
SPLITS = {
    "llama3": [rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}|{_ENDING}"],
    "qwen2": [rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}|{_ENDING}"],
    "qwen3.5": [rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_ENDING}"],
    "o200k": [_CASED % (f"{_CONTRACTIONS}?", f"{_CONTRACTIONS}?", r"\p{N}{1,3}")],
    "nemotron": [_CASED % ("", "", r"\p{N}")],
    "deepseek": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
    "cl100k": [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]"
        r"|\s+(?!\S)|\s+"
    ],
    "gpt4": [rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}|\s*[\r\n]|\s+(?!\S)|\s+"],
    "possessive": [rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+\p{{L}}++|\p{{N}}{{1,3}}| ?[^\s\w]++[\r\n]*+|\s++$|.\z|{_ENDING}"],
    "unheard-of": [r"\w+ \w+|(?:a|ab)(c|\d{2})?|[\p{P}&&[^.]]"],
    "looks-behind": [r"(?<=a)\w+|\S|\s"],
}

PROSE = "It was late,\r\nand “nobody” didn't care: 1,024 cafés had shut.\r\n\r\n    Chapter 2 — the end. "
_PIECES = [
    *" " * 12,
    *"\n\n\r\t\x0b\x0c\x1c\x1f\x00\x01\x7f\x85\xa0\u1680\u180e\u2003\u2028\u3000\u200b\u200c\u200d\ufeff\ufffd\uffff\xad",
    *"\u0301\u0308\u0323\u0338\u0340\u0344\u093c\u093e\u0e33\uff9e\ufe0f\u0600\u0d4e\u1161\u11a8\u1100\u3161\U0001f3fd",
    *"aAbesStx01279.,'\"`-_/!<>=#▁Ġ´¨éÉßİıſ\u212aΣςǅʰ²½٣Ⅷ中文ｶかカ가กकя🙂ﬁ…’",
    *["  ", "\r\n", "\r\n\r\n", "'s", "'LL", "'re", "the", "The", "ing", "000", "``", "''", "##", "<0x41>", "New York"],
]

ADDED = {
    "plain": [],
    "stripping": [
        AddedToken("<l>", lstrip=True, normalized=False, special=True),
        AddedToken("<r>", rstrip=True, normalized=False, special=True),
        AddedToken("<b>", lstrip=True, rstrip=True, normalized=False),
    ],
    "normalized": [
        AddedToken(token, normalized=True) for token in ("Élan", "x<", "中文", "he", "<N>", "New York", "a1")
    ],
    "spaced": [
        AddedToken("  ", normalized=True),
        AddedToken("\n\n", normalized=False),
        AddedToken(" x", normalized=False),
        AddedToken("a b", normalized=False),
        AddedToken("<l>", lstrip=True, normalized=False, special=True),
        AddedToken("<n>", lstrip=True, rstrip=True, normalized=True),
    ],
    "single-word": [
        AddedToken("ing", single_word=True, normalized=False),
        AddedToken("the", single_word=True, normalized=True),
        AddedToken("s>a", normalized=False),
        AddedToken("<n>", lstrip=True, rstrip=True, normalized=True),
    ],
}


def awkward_texts(count: int, seed: int, more_pieces: list[str] | tuple[str, ...] = ()) -> list[str]:
    """Short texts of pieces that tokenizers disagree about, with a character from anywhere in Unicode now and then."""
    rng = random.Random(seed)

    def piece(choices: list[str]) -> str:
        draw = rng.random()
        if draw < 0.03:
            code = rng.randrange(rng.choice([0x3000, 0x20000, 0x110000]))
            return " " if 0xD800 <= code < 0xE000 else chr(code)
        return rng.choice(more_pieces if more_pieces and draw < 0.15 else choices)

    # A text draws on a few pieces, so that they meet in every order.
    palettes = ([*rng.sample(_PIECES, rng.choice([2, 4, 30])), " ", "a"] for _ in range(count))
    return ["".join(piece(palette) for _ in range(rng.randrange(14))) for palette in palettes]


@cache
def _corpus() -> list[str]:
    return [text.replace("<0x41>", "") for text in [PROSE, *AWKWARD_TEXTS[:-2] * 3, *awkward_texts(1200, seed=-1)]]


def _trained(kind: str, normalizer, pre_tokenizer, **options) -> tokenizers.Tokenizer:
    common = {"vocab_size": 1500, "special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    model, trainer = {
        "bytes": lambda: (
            models.BPE(**options),
            trainers.BpeTrainer(initial_alphabet=p.ByteLevel.alphabet(), **common),
        ),
        "bpe": lambda: (models.BPE(**options), trainers.BpeTrainer(**common)),
        "suffix": lambda: (models.BPE(**options), trainers.BpeTrainer(end_of_word_suffix="</w>", **common)),
        "affixes": lambda: (
            models.BPE(**options),
            trainers.BpeTrainer(continuing_subword_prefix="##", end_of_word_suffix="</w>", **common),
        ),
        "wordpiece": lambda: (models.WordPiece(unk_token="<unk>", **options), trainers.WordPieceTrainer(**common)),
        "unigram": lambda: (models.Unigram(), trainers.UnigramTrainer(unk_token="<unk>", **common)),
        "words": lambda: (models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer(**common)),
    }[kind]()
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.train_from_iterator(_corpus(), trainer)
    return tokenizer


def _with_byte_fallback(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    settings = json.loads(tokenizer.to_str())
    model, spelled = settings["model"], [f"<0x{byte:02X}>" for byte in range(256)]
    model["byte_fallback"] = True
    if model["type"] == "Unigram":
        model["vocab"] += [[token, 0.0] for token in spelled if token not in dict(model["vocab"])]
    else:
        for token in spelled:
            model["vocab"].setdefault(token, len(model["vocab"]))
    return tokenizers.Tokenizer.from_str(json.dumps(settings))


def _with_every_merge(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """List each way to make each token, as the converters from tiktoken and SentencePiece do."""
    settings = json.loads(tokenizer.to_str())
    ids = settings["model"]["vocab"]
    halves = [(token[:at], token[at:]) for token in ids if not token.startswith("<") for at in range(1, len(token))]
    merges = [pair for pair in halves if pair[0] in ids and pair[1] in ids]
    settings["model"]["merges"] = sorted(merges, key=lambda pair: (ids["".join(pair)], ids[pair[0]]))
    return tokenizers.Tokenizer.from_str(json.dumps(settings))


def _byte_level(**options):
    return p.ByteLevel(**{"add_prefix_space": False, **options})


def _split(name: str, normalizer=None, behavior="isolated", **options):
    splits = [p.Split(Regex(pattern), behavior, invert=behavior == "removed") for pattern in SPLITS[name]]
    return _trained("bytes", normalizer, p.Sequence([*splits, _byte_level(use_regex=False)]), **options)


def _sentencepiece(normalizer, pre_tokenizer):
    trained = _trained("bpe", normalizer, pre_tokenizer, unk_token="<unk>", fuse_unk=True)
    return _with_byte_fallback(_with_every_merge(trained))


_COLLAPSE = Regex(" {2,}")
_SPELLS_RUNS = n.Sequence([n.Nmt(), n.NFKC(), n.Strip(left=False), n.Replace(_COLLAPSE, "▁")])
_TIDIES_WHITESPACE = n.Sequence([n.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), n.NFC(), n.Replace(Regex(r" +\z"), "")])
_CLIP_WORDS = Regex(r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+")
_CLIP = p.Sequence([p.Split(_CLIP_WORDS, "removed", invert=True), _byte_level()])
# For each structure: the engine that should take it, and how to make one.
FAMILIES = {
    "gpt2": ("bpe", lambda: _trained("bytes", None, _byte_level())),
    "prefix-space": ("bpe", lambda: _trained("bytes", None, _byte_level(add_prefix_space=True))),
    "missing-bytes": ("bpe", lambda: _trained("bpe", None, _byte_level())),
    "digits": ("bpe", lambda: _trained("bytes", None, p.Sequence([p.Digits(True), _byte_level()]))),
    "neox": ("bpe", lambda: _trained("bytes", n.NFC(), _byte_level())),
    "llama3": ("bpe", lambda: _with_every_merge(_split("llama3", ignore_merges=True))),
    "qwen2": ("bpe", lambda: _split("qwen2", n.NFC())),
    "qwen3.5": ("bpe", lambda: _split("qwen3.5", n.NFC())),
    "o200k": ("bpe", lambda: _with_every_merge(_split("o200k", ignore_merges=True))),
    "nemotron": ("bpe", lambda: _split("nemotron")),
    "deepseek": ("bpe", lambda: _split("deepseek", n.Sequence([]))),
    "gpt4": ("bpe", lambda: _split("gpt4")),
    "removed": ("bpe", lambda: _split("o200k", behavior="removed")),
    "possessive": ("bpe", lambda: _split("possessive")),
    "unheard-of": ("bpe", lambda: _split("unheard-of")),
    "no-split": ("bpe", lambda: _trained("bytes", None, _byte_level(use_regex=False))),
    "llama2": ("bpe", lambda: _sentencepiece(n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]), None)),
    "mistral": ("bpe", lambda: _sentencepiece(None, p.Metaspace(prepend_scheme="first", split=False))),
    "metaspace-bpe": ("bpe", lambda: _sentencepiece(None, p.Metaspace())),
    "gemma": ("bpe", lambda: _sentencepiece(n.Replace(" ", "▁"), p.Split(" ", "merged_with_previous"))),
    "bert": ("memo", lambda: _trained("wordpiece", n.BertNormalizer(), p.BertPreTokenizer())),
    "short-words": (
        "memo",
        lambda: _trained("wordpiece", n.NFC(), p.WhitespaceSplit(), max_input_chars_per_word=4),
    ),
    "whitespace-bpe": (
        "memo",
        lambda: _trained("suffix", n.Sequence([n.NFD(), n.Lowercase(), n.StripAccents()]), p.Whitespace()),
    ),
    "bert-bpe": ("memo", lambda: _trained("affixes", n.BertNormalizer(), p.BertPreTokenizer(), unk_token="<unk>")),
    "word-level": ("memo", lambda: _trained("words", n.Strip(), p.Sequence([p.WhitespaceSplit(), p.Punctuation()]))),
    "lowercase-bytes": ("memo", lambda: _trained("bytes", n.Sequence([n.NFKC(), n.Lowercase()]), _byte_level())),
    "t5": ("memo", lambda: _trained("unigram", n.NFKC(), p.Sequence([p.WhitespaceSplit(), p.Metaspace()]))),
    "unigram": ("memo", lambda: _trained("unigram", None, p.Metaspace())),
    "unigram-bytes": ("memo", lambda: _with_byte_fallback(_trained("unigram", n.NFKC(), p.Metaspace()))),
    "unigram-first": ("memo", lambda: _trained("unigram", n.Nmt(), p.Metaspace(prepend_scheme="first"))),
    "mbart": ("memo", lambda: _trained("unigram", _SPELLS_RUNS, p.Sequence([p.WhitespaceSplit(), p.Metaspace()]))),
    "nllb": ("memo", lambda: _trained("bpe", _SPELLS_RUNS, p.Metaspace(), unk_token="<unk>", fuse_unk=True)),
    "deberta": ("memo", lambda: _trained("unigram", _TIDIES_WHITESPACE, p.Metaspace())),
    "clip": ("memo", lambda: _trained("suffix", n.Sequence([n.Replace(Regex(r"\s+"), " "), n.Lowercase()]), _CLIP)),
    "falcon": ("memo", lambda: _trained("bytes", None, p.Sequence([p.Punctuation("contiguous"), _byte_level()]))),
    "albert": (
        "memo",
        lambda: _trained(
            "unigram",
            n.Sequence([n.Replace("``", '"'), n.NFKD(), n.StripAccents(), n.Lowercase(), n.Replace(_COLLAPSE, " ")]),
            p.Metaspace(),
        ),
    ),
    "unknown-split": ("reference", lambda: _split("looks-behind")),
    "drops-text": ("reference", lambda: _split("unheard-of", behavior="removed")),
    "cl100k": ("reference", lambda: _split("cl100k")),
    "joins-words": ("reference", lambda: _trained("wordpiece", n.Replace("q z", "x"), p.Whitespace())),
}


@cache
def _source(family: str) -> str:
    return FAMILIES[family][1]().to_str()


def sample(family: str, added: str = "plain") -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(_source(family))
    tokenizer.add_tokens(ADDED[added])
    return tokenizer


def added_tokens(tokenizer: tokenizers.Tokenizer) -> list[str]:
    return [token.content for token in tokenizer.get_added_tokens_decoder().values()]


def showing_cuts(original: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """If byte-level: the same steps, with merges that join an anchor to any byte beside it, so that cuts show."""
    if "ByteLevel" not in str(original.pre_tokenizer):
        return original
    alphabet = sorted(p.ByteLevel.alphabet())
    merges = list(dict.fromkeys(pair for a in "aB1.Ġ" for byte in alphabet for pair in ((a, byte), (byte, a))))
    vocabulary = {token: id for id, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.normalizer, tokenizer.pre_tokenizer = original.normalizer, original.pre_tokenizer
    return tokenizer


def in_contexts(character: str) -> str:
    """A character beside a letter of each case, a digit, a mark, spaces and an apostrophe."""
    return "@a@B@@B1@1.@. @ @\na'@a @".replace("@", character)


def differences(tokenizer: Tokenizer, original: tokenizers.Tokenizer, texts: list[str]) -> list[str]:
    """The texts whose ids are not those of the object that the tokenizer was loaded from."""
    found = []
    for start in range(0, len(texts), 5000):
        found += tokenizer.encode(pa.array(texts[start : start + 5000], pa.string())).to_arrow().to_pylist()
    expected = (original.encode(text, add_special_tokens=False).ids for text in texts)
    return [text for text, ours, theirs in zip(texts, found, expected, strict=True) if ours != theirs]


def range_differences(tokenizer: Tokenizer, original: tokenizers.Tokenizer, texts: list[str]) -> list[str]:
    """The texts where a token's id, start or end is not the reference's."""

    def by_text(tokenizer: Tokenizer) -> list[list]:
        ids, starts, ends = tokenizer.encode_with_ends(pa.array(texts, pa.string()))
        return [tokens.tolist() for tokens in np.split(np.stack([ids.values, starts, ends], 1), ids.offsets[1:-1])]

    expected = by_text(load_tokenizer(original, engine="reference"))
    return [text for text, ours, theirs in zip(texts, by_text(tokenizer), expected, strict=True) if ours != theirs]
