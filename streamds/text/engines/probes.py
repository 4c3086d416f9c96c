"""Texts on which an engine must match the reference before it is used."""

from streamds.text.engines.python import PythonReference
from streamds.text.engines.reference import Reference

AWKWARD_TEXTS = (
    "",
    " ",
    "\n",
    "The quick brown fox doesn't jump; it's 3.14159, or 1,000,000 at most. WE'LL SEE, they've said!",
    "  two leading, three   inner and two trailing  ",
    "one line\r\nanother\r\n\r\n    indented\tand\ttabbed \n \n\n1\n\n2 \r",
    "def f(x):\n\treturn {'a': x[0] ** 2}  # ``quoted'' https://example.org/a_b?c=d&e=%20\n",
    "0 00 000 0000000 1111 2020202 ... ------- ===== ____ aaaaaaa hahahaha !!! 12ab34",
    "Élan, naïve Straße, İstanbul ΟΔΟΣ ǅ ſ “curly” — dash… €5 ½ x² Ⅷ ﬁne Ｗｉｄｅ ①",
    "e\u0301 a\u0323\u0307 \u0301alone \u1112\u1161\u11ab \u212b",
    "Привет, мир! مرحبا بالعالم ١٢٣ שלום नमस्ते दुनिया สวัสดีครับ Tiếng Việt",
    "你好，世界。日本語のテキスト ｶﾞ 한국어 텍스트",
    "🙂 👩\u200d👩\u200d👧 👍🏽 🇫🇷 \U00020000 \U000f0000",
    "\ufeffmark no\xa0break thin\u2009space\u3000wide zero\u200bwidth soft\xadhyphen\u2028line \ufffd",
    "\x00 a\x01b \x1f\x00\r\n\t's\xa0 \x7f\x85 \x0b\x0c\x1c",
    "▁ ▁a a▁b ▁▁ Ġ Ġa ##ing <0x41> <unk> <unk> [UNK]",
    "x" * 120 + " " + "ab" * 40,
    " " * 40 + "\n" * 9 + "end",
)
_TOKEN_CONTEXTS = ("{0}", "a{0}b", "a {0} b", "{0}{0} {0}\n{0}", "  {0}  1", "{0} a{0}")
_SAMPLED_WORDS = 400
_TOKENS_OF_EACH_KIND = 3


def probes(reference: Reference | PythonReference) -> list[str]:
    """The awkward texts, then each kind of added token in several places, then words from all over the vocabulary."""
    kinds: dict[tuple, list[str]] = {}
    if isinstance(reference, Reference):
        size = reference.backend.get_vocab_size(with_added_tokens=False)
        for token in reference.settings["added_tokens"]:
            flags = tuple(value for value in token.values() if isinstance(value, bool))
            kinds.setdefault(flags, []).append(token["content"])
    else:
        size, kinds[()] = reference.vocab_size, reference.tokens(sorted(reference.special_ids)) or ["</s>"]
    tokens = [token for kind in kinds.values() for token in kind[:: -(-len(kind) // _TOKENS_OF_EACH_KIND)]]
    words = [reference.decode([id]) for id in range(0, size, size // _SAMPLED_WORDS + 1)]
    return [
        *AWKWARD_TEXTS,
        *(context.format(token) for token in tokens for context in _TOKEN_CONTEXTS),
        *(glue.join(words[start : start + 10]) for start in range(0, len(words), 10) for glue in ("", " ")),
    ]
