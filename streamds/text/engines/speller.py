"""Setting up the compiled speller for a tokenizer, and teaching it characters.

What a step does to a character is never written here. It is learned from the reference when the character is first met.
"""

import unicodedata
from collections.abc import Callable
from itertools import dropwhile

import msgspec
import numpy as np
import pyarrow as pa
from tokenizers import pre_tokenizers

from streamds.compiled import core
from streamds.text.engines.reference import Reference, ragged_of
from streamds.text.engines.settings import TokenizerStep
from streamds.text.engines.texts import as_list, bytes_of

# The table of characters stays in the processor's cache while it can. At most it holds 98,000 characters and clusters.
_FIRST_BYTES, _BYTES_EACH, _MOST_BYTES = 64 << 10, 128, 8 << 20
_MARKS = ("Mn", "Mc", "Me")


class _Bpe(msgspec.Struct):
    vocab: dict[str, int]
    merges: list[tuple[str, str]]


def _model(reference: Reference) -> core.Model | None:
    model = reference.backend.model
    if unigram := reference.unigram:
        unknown = -1 if unigram.unk_id is None or unigram.byte_fallback else unigram.unk_id
        trie = core.Trie([piece.token for piece in unigram.vocab])
        return core.Unigram(trie, [piece.score for piece in unigram.vocab], unknown)
    if type(model).__name__ == "WordPiece":
        ids = reference.backend.get_vocab(with_added_tokens=False)
        trie, unknown = core.Trie(list(ids), list(ids.values())), ids.get(model.unk_token, -1)
        return core.WordPiece(trie, model.continuing_subword_prefix, unknown, model.max_input_chars_per_word)
    if type(model).__name__ == "BPE":
        stored = msgspec.json.decode(reference.model_json(), type=_Bpe)
        prefix, suffix = model.continuing_subword_prefix or "", model.end_of_word_suffix or ""
        if all(right.startswith(prefix) for _, right in stored.merges):  # The reference cuts it off without a look.
            return core.BPE(stored.vocab, stored.merges, prefix, suffix, model.ignore_merges)
    return None


def _replaced_string(step: TokenizerStep) -> str:
    return step.get("pattern", {}).get("String", "")


def _is_mark(character: str) -> bool:
    return unicodedata.category(unicodedata.normalize("NFKD", character)[0]) in _MARKS


def _may_join(character: str) -> bool:
    """Whether a character that is no mark can compose with its neighbour, or share a grapheme with it."""
    first = unicodedata.normalize("NFKD", character)[0]
    hangul_tail = "\u1160" <= first <= "\u11ff" or "\ud7b0" <= first <= "\ud7ff"
    return first > "\x7f" and (hangul_tail or unicodedata.category(first) in ("Cf", "Cn", "Sk"))


class Spelling:
    """The speller, if there is one, and the table of characters that it reads.

    Args:
        space: What spells a space for the model.
        spaces_count: Whether it matters that the normalizer may merge or strip spaces.
        split: Cuts normalized text into pieces.
    """

    def __init__(
        self,
        normalize: Callable[[str], str],
        space: str,
        spaces_count: bool = False,
        split: Callable[[str], list] | None = None,
    ) -> None:
        self._normalize, self._space, self._spaces_count, self._split = normalize, space, spaces_count, split
        self.characters = core.Table(_FIRST_BYTES)
        self.speller: core.Speller | None = None

    def learn(self, strings: pa.LargeStringArray) -> None:
        """Add characters to the table, and clusters: a base character with the marks after it."""
        needed = min(_BYTES_EACH * (len(self.characters) + len(strings)), _MOST_BYTES)
        if needed > self.characters.size or self.characters.is_full:
            self.characters = core.Table(
                min(2 * needed, _MOST_BYTES), None if self.characters.is_full else self.characters
            )
        learned = [self._character(each) if len(each) == 1 else self._cluster(each) for each in as_list(strings)]
        flags = np.array([flag for flag, _ in learned], np.uint8)
        self.characters.add(*bytes_of(strings), *ragged_of([codes for _, codes in learned]), flags)

    def _form(self, string: str) -> str:
        return self._normalize(f"0{string}0")[1:-1]  # Between digits, nothing is stripped or composed.

    def _character(self, character: str) -> tuple[int, list[int]]:
        form = self._form(character)
        is_odd_space = character != " " and (not form or self._space in form or form != form.strip())
        if (is_odd_space and self._spaces_count) or _may_join(character):
            return core.IN_CONTEXT, []
        return core.MARK if _is_mark(character) else core.ALONE, [ord(each) | self._cut(each) for each in form]

    def _cut(self, character: str) -> int:
        """The pre-tokenizers that the speller runs either keep a character, drop it, or make it a piece of its own."""
        pieces = len(self._split(f"0{character}0")) if self._split else 1
        return (0, core.DROPPED, core.ISOLATED)[pieces - 1]

    def _cluster(self, cluster: str) -> tuple[int, list[int]]:
        """Most clusters, as in Hindi or Thai, are normalized as their characters are, and then the speller goes on.

        A base that the normalizer may drop would pass its marks on to the character before it.
        """
        forms = list(map(self._form, cluster))
        is_plain = forms[0].strip() and not _is_mark(cluster[0]) and self._form(cluster) == "".join(forms)
        return core.ALONE if is_plain else core.IN_CONTEXT, []


def spelling_for(
    reference: Reference,
    normalize: Callable[[str], str],
    stops: tuple[list[str], list[str]],
    space: str,
    spaces_count: bool,
) -> Spelling:
    """``stops`` are strings that leave a word to the reference, in the text as it is and once normalized."""
    steps, normalizers = reference.steps("pre_tokenizer"), reference.steps("normalizer")
    ends_in_metaspace = steps[-1].get("prepend_scheme") == "always" and steps[-1]["split"]
    others = [step["type"] for step in (steps[:-1] if ends_in_metaspace else steps)]
    # A string that is replaced first of all, as in ALBERT, can be seen in the word. A later one cannot.
    replaced = [string for string in map(_replaced_string, normalizers) if string]
    replaces_later = any(map(_replaced_string, dropwhile(_replaced_string, normalizers)))
    if others not in ([], ["BertPreTokenizer"], ["WhitespaceSplit"]) or replaces_later or "0" in "".join(replaced):
        return Spelling(normalize, space)
    split = getattr(pre_tokenizers, others[0])().pre_tokenize_str if others else None
    spelling = Spelling(normalize, space, spaces_count, split)
    if model := _model(reference):
        raw, normalized = core.Trie(stops[0] + replaced), core.Trie(stops[1])
        spelling.speller = core.Speller(model, raw, normalized, space if ends_in_metaspace else "", spaces_count)
    return spelling
