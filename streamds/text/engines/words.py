"""The ids of words that the memo has not seen, and the conditions under which words can be encoded alone."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.format.ragged import Ragged
from streamds.text.engines.engine import Refused
from streamds.text.engines.reference import Reference, ragged_of
from streamds.text.engines.texts import any_of, matches, with_rows

_DROP_WHITESPACE = ("BertPreTokenizer", "WhitespaceSplit", "Whitespace")
# Each of these maps a character, or one with its marks, without a look at the rest.
_BY_CHARACTER = ("BertNormalizer", "Precompiled", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt")
_SPACE_RUNS = ({"Regex": " {2,}"}, {"Regex": r"\s+"})
_TEXT = pa.large_string()
_IN_CONTEXT = "\uffff"  # Stands for a character whose normal form depends on its neighbours.


class _Table(dict):
    """For ``str.translate``: learns what each character becomes when it is first met."""

    def __init__(self, learn: Callable[[str], str]) -> None:
        self._learn = learn

    def __missing__(self, code: int) -> str:
        self[code] = learned = self._learn(chr(code))
        return learned


def _may_join(character: str) -> bool:
    """Whether a character can compose with the one before it, or share a grapheme with it."""
    first = unicodedata.normalize("NFKD", character)[0]
    category = unicodedata.category(first)
    hangul_tail = "\u1160" <= first <= "\u11ff" or "\ud7b0" <= first <= "\ud7ff"
    return category[0] == "M" or (category in ("Cf", "Cn", "Sk") and first > "\x7f") or hangul_tail


def _cuts_before_spaces(steps: list[dict[str, Any]]) -> bool:
    """Whether a pre-tokenizer that keeps spaces starts a piece at each one that follows a word."""
    for step in steps:
        if step["type"] in ("Metaspace", "ByteLevel"):
            return step.get("split", step.get("use_regex"))
        if step["type"] != "Digits" and (step["type"], step.get("behavior")) != ("Punctuation", "Isolated"):
            break
    return False


def _stays_within_words(step: dict[str, Any], drops_whitespace: bool, space: str) -> bool:
    if step["type"] == "Strip":
        return drops_whitespace or not step["strip_left"]
    if step["type"] == "Replace":
        if step["pattern"] in _SPACE_RUNS:
            return step["content"] == " " or (step["content"] == space and not drops_whitespace)
        literal = step["pattern"].get("String", "")
        return bool(literal) and not any(character.isspace() or character == space for character in literal)
    return step["type"] in _BY_CHARACTER


class WordEncoder:
    """Runs the tokenizer's own steps on a column of words, without the offsets that are most of its cost."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        backend = reference.backend
        normalizers, self._steps = reference.steps("normalizer"), reference.steps("pre_tokenizer")
        self._kinds = [step["type"] for step in self._steps]
        self._drops_whitespace = bool(self._kinds) and self._kinds[0] in _DROP_WHITESPACE
        self._space = next((step["replacement"] for step in self._steps if step["type"] == "Metaspace"), " ")
        if getattr(backend.model, "dropout", None):
            raise Refused("the model has dropout")
        if not (self._drops_whitespace or _cuts_before_spaces(self._steps)):
            raise Refused("its pre-tokenizer is not known to cut at spaces")
        if not all(_stays_within_words(step, self._drops_whitespace, self._space) for step in normalizers):
            raise Refused("its normalizer may look across words")

        self._normalize = backend.normalizer.normalize_str if normalizers else str
        self._by_character = not any("String" in step.get("pattern", ()) for step in normalizers)
        self._normal_forms = _Table(self._normal_form)
        self._boundaries = _Table(self._boundary)
        spaces = " \t\n\r" if self._drops_whitespace else " "
        self.separators = [ord(c) for c in " \t\n\r" if self._normalize(f"0{c}0") in [f"0{s}0" for s in spaces]]
        if ord(" ") not in self.separators:
            raise Refused("its normalizer changes spaces")
        self._plan_added_tokens(strips=any(step["type"] == "Strip" for step in normalizers))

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
        self._reaches_raw, self._reaches_normalized = (p and rf"({p})[\s\pZ\x85\v]*$" for p in map(any_of, reaches))

    def encode(self, words: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        """The ids of each word, and whether it is entangled: a word after it may change, or be changed by it."""
        normalized, entangled = self._normalized(words)
        entangled |= matches(words, self._reaches_raw) | matches(normalized, self._reaches_normalized)
        # "first" puts its prefix where the offset is 0, and only the reference keeps offsets.
        if any(step.get("prepend_scheme") == "first" for step in self._steps):
            return self._reference.encode(words), entangled
        pieces, firsts = self._pieces(normalized)
        try:
            ids = self._model(pieces)
        except Exception:  # Such as an unknown word and no token for it. The reference words the error.
            return self._reference.encode(words), entangled
        added = np.flatnonzero(matches(words, self._holds_raw) | matches(normalized, self._holds_normalized))
        ids = Ragged(ids.values, ids.offsets[firsts])
        return with_rows(ids, added, self._reference.encode(words.take(added))), entangled

    def _model(self, pieces: pa.LargeStringArray) -> Ragged:
        coded = pieces.dictionary_encode()
        tokenize = self._reference.backend.model.tokenize
        ids = ragged_of([[token.id for token in tokenize(piece)] for piece in coded.dictionary.to_pylist()])
        return ids.take(coded.indices.to_numpy())

    def _normal_form(self, character: str) -> str:
        # A return and its newline are one grapheme, which may become one space where two would count.
        if _may_join(character) or (character == "\r" and not self._drops_whitespace):
            return _IN_CONTEXT
        return self._normalize(f"0{character}0")[1:-1]

    def _normalized(self, words: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
        originals = words.to_pylist()
        table = self._normal_forms
        forms = [word.translate(table) for word in originals]
        entangled = np.zeros(len(words), bool)
        # Spaces may yet be merged or stripped, which matters if they are kept or may be part of a token.
        keeps_spaces = not self._drops_whitespace or bool(self._reaches_normalized)
        doubtful = _IN_CONTEXT + (r"|[\s\pZ\x85\v]{2}|[\s\pZ\x85\v]$|^[\t-\r]|^$" if keeps_spaces else "")
        rows = np.flatnonzero(matches(pa.array(forms, _TEXT), doubtful if self._by_character else "^"))
        for row in rows.tolist():
            form = forms[row] = self._normalize(originals[row])
            if not self._drops_whitespace:
                ends_in_space = not form or form[-1].isspace() or form[-1] == self._space
                entangled[row] = ends_in_space or self._normalize(f"{originals[row]} 0") != f"{form} 0"
        return pa.array(forms, _TEXT), entangled

    def _boundary(self, character: str) -> str:
        """A character with a space on each side where the first pre-tokenizer cuts, and without it if it is dropped."""
        return " ".join(piece for piece, _ in self._first_step.pre_tokenize_str(f"0{character}0"))[1:-1]

    @property
    def _first_step(self) -> Any:
        from tokenizers import pre_tokenizers

        return getattr(pre_tokenizers, self._kinds[0])()

    def _pieces(self, words: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
        """What the model is given, and where each word's pieces start."""
        last = self._steps[-1]
        prefixes = last["type"] == "Metaspace" and last["split"] and last["prepend_scheme"] == "always"
        before = self._kinds[:-1] if prefixes else self._kinds
        if before not in ([], ["BertPreTokenizer"], ["WhitespaceSplit"]):
            pre_tokenize = self._reference.backend.pre_tokenizer.pre_tokenize_str
            lists = [[piece for piece, _ in pre_tokenize(word)] if word else [] for word in words.to_pylist()]
            return _flat(pa.array(lists, pa.list_(_TEXT)))
        firsts = np.arange(len(words) + 1)
        if before:
            table = self._boundaries
            spaced = pa.array([word.translate(table) for word in words.to_pylist()], _TEXT)
            words, firsts = _without_empty(*_flat(pc.split_pattern(spaced, " ")))
        if prefixes:
            words, firsts = _without_empty(words, firsts)
            spaced = pc.replace_substring(words, self._space, " ")
            spaced = pc.if_else(pc.starts_with(spaced, " "), pc.utf8_slice_codeunits(spaced, 1), spaced)
            words, inner = _flat(pc.split_pattern(spaced, " "))
            words, firsts = pc.binary_replace_slice(words, 0, 0, self._space), inner[firsts]
        return words, firsts


def _flat(lists: pa.ListArray) -> tuple[pa.LargeStringArray, np.ndarray]:
    return lists.flatten(), lists.offsets.to_numpy().astype(np.int64)


def _without_empty(pieces: pa.LargeStringArray, firsts: np.ndarray) -> tuple[pa.LargeStringArray, np.ndarray]:
    kept = np.flatnonzero(pc.binary_length(pieces).to_numpy())
    return pieces.take(kept), np.searchsorted(kept, firsts)
