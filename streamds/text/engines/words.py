"""The ids of words that the memo has not seen: the tokenizer's steps, on arrays of code points.

What a step does to a character is never written here. It is learned from the reference when the character is first met.
"""

import sys
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from tokenizers import pre_tokenizers

from streamds.columns.ragged import Ragged, offsets_of
from streamds.text.engines.engine import Refused
from streamds.text.engines.models import Model
from streamds.text.engines.numbering import appended
from streamds.text.engines.reference import Reference
from streamds.text.engines.separable import spacing_of
from streamds.text.engines.texts import any_of, code_points, matches, rows_holding, strings_of, with_rows

_SPACE = ord(" ")
_IN_CONTEXT = "\uffff"  # Stands for a character whose normal form depends on its neighbours.
_WHITESPACE = r"[\s\pZ\x85\v]"


class _Translation:
    """Replaces each character by what ``learn`` makes of it."""

    def __init__(self, learn: Callable[[str], str]) -> None:
        self._learn = learn
        self._starts, self._lengths = np.zeros((2, sys.maxunicode + 1), np.int32)  # A start of 0 is yet to be learned.
        self._codes, self._used = np.zeros(1, np.int32), 1

    def __call__(self, words: Ragged) -> Ragged:
        new = np.unique(words.values[self._starts.take(words.values) == 0])
        if len(new):
            learned = code_points([self._learn(chr(code)) for code in new.tolist()])
            start, self._codes = self._used, appended(self._codes, self._used, learned.values)
            self._used += len(learned.values)
            self._lengths[new], self._starts[new] = learned.lengths, start + learned.offsets[:-1]
        characters = Ragged(self._codes, words.offsets).cut(
            self._starts.take(words.values), self._lengths.take(words.values)
        )
        return Ragged(characters.values, characters.offsets[words.offsets])


def _may_join(character: str) -> bool:
    """Whether a character can compose with the one before it, or share a grapheme with it."""
    first = unicodedata.normalize("NFKD", character)[0]
    hangul_tail = "\u1160" <= first <= "\u11ff" or "\ud7b0" <= first <= "\ud7ff"
    return first > "\x7f" and (hangul_tail or unicodedata.category(first) in ("Mn", "Mc", "Me", "Cf", "Cn", "Sk"))


def _cut_at_spaces(words: Ragged) -> tuple[Ragged, np.ndarray]:
    """The pieces between spaces, and where each word's pieces start."""
    kept = words.values != _SPACE
    begins = np.append(True, ~kept)
    begins[words.offsets] = True
    starts = np.flatnonzero(begins[:-1] & kept)
    offsets = offsets_of(kept)
    return Ragged(words.values[kept], np.append(offsets[starts], offsets[-1])), np.searchsorted(starts, words.offsets)


def _metaspace(words: Ragged, space: int) -> tuple[Ragged, np.ndarray]:
    """Pieces that each begin with the character for a space, and where each word's pieces start."""
    codes = np.where(words.values == _SPACE, space, words.values)
    bare = words.lengths > 0
    bare[bare] = codes[words.offsets[:-1][bare]] != space
    codes = np.insert(codes, words.offsets[:-1][bare], space)
    starts = np.flatnonzero(codes == space)
    return Ragged(codes, np.append(starts, len(codes))), np.searchsorted(starts, words.offsets + offsets_of(bare))


class WordEncoder:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._ignores_whitespace, strips, self._space = spacing_of(reference)
        normalizers = reference.steps("normalizer")
        self._normalize = reference.backend.normalizer.normalize_str if normalizers else str
        self._replaces_strings = any("String" in step.get("pattern", ()) for step in normalizers)
        self._normal_forms = _Translation(self._normal_form)
        spaces = [f"0{space}0" for space in (" \t\n\r" if self._ignores_whitespace else " ")]
        self.separators = [ord(space) for space in " \t\n\r" if self._normalize(f"0{space}0") in spaces]
        if _SPACE not in self.separators:
            raise Refused("its normalizer changes spaces or digits")
        self._plan_added_tokens(strips)
        self._plan_pieces()
        self._model = Model(reference)

    def _plan_added_tokens(self, strips: bool) -> None:
        """Patterns for the words that hold an added token, and for those whose token may reach into the next word."""
        holds: tuple[list[str], list[str]] = [], []  # In the text as it is, and once normalized.
        reaches: tuple[list[str], list[str]] = [], []
        for token in self._reference.settings["added_tokens"]:
            content = self._normalize(token["content"]) if token["normalized"] else token["content"]
            spaces = [at for at, character in enumerate(content) if character.isspace() or character == self._space]
            if not content or (0 in spaces and (token["single_word"] or strips)):
                raise Refused(f"its added token {token['content']!r} depends on the word before it")
            holds[token["normalized"]].append(content)
            reaches[token["normalized"]].extend([content[:at] for at in spaces] + [content] * token["rstrip"])
        self._holds_raw, self._holds_normalized = map(any_of, holds)
        self._reaches_raw, self._reaches_normalized = (p and f"({p}){_WHITESPACE}*$" for p in map(any_of, reaches))

    def _plan_pieces(self) -> None:
        steps = self._reference.steps("pre_tokenizer")
        # "first" puts its prefix where the offset is 0, and only the reference keeps offsets.
        self._needs_offsets = any(step.get("prepend_scheme") == "first" for step in steps)
        self._ends_in_metaspace = steps[-1].get("prepend_scheme") == "always" and steps[-1]["split"]
        others = [step["type"] for step in (steps[:-1] if self._ends_in_metaspace else steps)]
        self._cuts_in_numpy = others in ([], ["BertPreTokenizer"], ["WhitespaceSplit"])
        self._spaced: _Translation | None = None  # Puts a space at each cut.
        if others and self._cuts_in_numpy:
            split = getattr(pre_tokenizers, others[0])().pre_tokenize_str
            self._spaced = _Translation(lambda character: " ".join(piece for piece, _ in split(f"0{character}0"))[1:-1])

    def encode(self, words: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        """The ids of each word, and whether it is entangled: a word after it may change it, or be changed by it."""
        normalized, entangled = self._normalized(words)
        entangled |= matches(words, self._reaches_raw)
        added = matches(words, self._holds_raw)
        if self._holds_normalized:
            forms = pa.array(strings_of(normalized), pa.large_string())
            entangled |= matches(forms, self._reaches_normalized)
            added = added | matches(forms, self._holds_normalized)
        if self._needs_offsets:
            return self._reference.encode(words), entangled
        pieces, firsts = self._pieces(normalized)
        try:
            ids = self._model.encode(pieces)
        except Exception:  # An unknown word and no token for it. Unless it is an added token, this words the error.
            return self._reference.encode(words), entangled
        rows = np.flatnonzero(added)
        return with_rows(
            Ragged(ids.values, ids.offsets[firsts]), rows, self._reference.encode(words.take(rows))
        ), entangled

    def _normal_form(self, character: str) -> str:
        form = self._normalize(f"0{character}0")[1:-1]
        # Spaces may yet be merged or stripped, which counts where they are kept or may be part of a token.
        spaces_count = not self._ignores_whitespace or self._reaches_normalized
        odd_space = spaces_count and character != " " and (not form or self._space in form or form != form.strip())
        return _IN_CONTEXT if odd_space or self._replaces_strings or _may_join(character) else form

    def _normalized(self, words: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        forms = self._normal_forms(code_points(words))
        doubtful = forms.values == ord(_IN_CONTEXT)
        if not self._ignores_whitespace or self._reaches_normalized:
            spaces = forms.values == _SPACE
            alone = np.append(~spaces[1:], False)  # A space with something else after it in the same word.
            alone[forms.offsets[1:] - 1] = False
            doubtful |= spaces & ~alone
        rows = np.flatnonzero(rows_holding(doubtful, forms.offsets))
        entangled = np.zeros(len(words), bool)
        if not len(rows):
            return forms, entangled
        originals = words.take(rows).to_pylist()
        exact = list(map(self._normalize, originals))
        if not self._ignores_whitespace:
            entangled[rows] = [
                not form or form[-1].isspace() or form[-1] == self._space or self._normalize(f"{word} 0") != f"{form} 0"
                for word, form in zip(originals, exact, strict=True)
            ]
        return with_rows(forms, rows, code_points(exact)), entangled

    def _pieces(self, words: Ragged) -> tuple[Ragged, np.ndarray]:
        """What the model is given, and where each word's pieces start."""
        if not self._cuts_in_numpy:
            split = self._reference.backend.pre_tokenizer.pre_tokenize_str
            lists = [[piece for piece, _ in split(word)] if word else [] for word in strings_of(words)]
            return code_points([piece for pieces in lists for piece in pieces]), offsets_of(
                np.array([*map(len, lists)])
            )
        firsts = np.arange(len(words.offsets))
        if self._spaced:
            words, firsts = _cut_at_spaces(self._spaced(words))
        if self._ends_in_metaspace:
            words, inner = _metaspace(words, ord(self._space))
            firsts = inner[firsts]
        return words, firsts
