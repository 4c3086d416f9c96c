"""What the compiled BPE knows of characters. Each page of them is learned from the reference when it is first met."""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tokenizers import Regex, normalizers, pre_tokenizers

from streamds.compiled import core
from streamds.text.engines.engine import Refused
from streamds.text.engines.patterns import Pattern

DIGIT = r"\p{Digits}"  # An atom of our own, for what the pre-tokenizer of that name takes. Its Unicode may be newer.


class _Known(NamedTuple):
    characters: np.ndarray  # Each one's class and flags.
    automata: np.ndarray
    classes: dict[int, int]  # By their atoms.


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _text(codes: np.ndarray) -> str:
    return codes.astype("<u4").tobytes().decode("utf-32-le")


def _find(atom: str, characters: str) -> str:
    """Those of some characters that an atom matches, in the tokenizers library."""
    if atom == DIGIT:
        return "".join(run for run, _ in pre_tokenizers.Digits().pre_tokenize_str("a" + characters)[1::2])
    others = normalizers.Replace(Regex(f"{atom}+"), "").normalize_str(characters)
    return _text(np.setdiff1d(_codes(characters), _codes(others), assume_unique=True))


def _may_compose(character: str) -> bool:
    """Whether NFC may change a text for this character. That goes for any that is newer than Python's tables."""
    is_mark = unicodedata.category(character) in ("Mn", "Mc", "Me", "Cn") or "\u1160" <= character <= "\u11ff"
    return is_mark or not unicodedata.is_normalized("NFC", character)


class Characters:
    """Threads share it with no lock. What is known is replaced whole, so at worst a page is learned again.

    Args:
        patterns: Those that cut the text, in turn, each with whether what it does not match is dropped.
        guarded: Characters beyond ASCII that leave a text to the reference.
        find: Gives those of some characters that an atom matches. Libraries differ in their version of Unicode.
    """

    def __init__(
        self,
        patterns: list[tuple[str, bool]],
        guarded: str = "",
        checks_nfc: bool = False,
        find: Callable[[str, str], str] = _find,
    ) -> None:
        self._atoms: list[str] = []
        self._patterns = [Pattern(source, self._atoms, drops_rest) for source, drops_rest in patterns]
        self._guarded, self._checks_nfc, self._find = [*map(ord, guarded)], checks_nfc, find
        nothing = _Known(np.zeros(core.CHARACTERS, np.uint8), np.empty(0, np.uint16), {})
        self._known = self._with(nothing, np.arange(128))

    def learn(self, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table of characters, with these pages in it, and the automata that go with it."""
        known = self._known
        if len(pages):
            codes = (np.flatnonzero(np.bincount(pages))[:, None] * core.PAGE + np.arange(core.PAGE)).ravel()
            try:
                known = self._with(known, codes)
            except Refused:
                known = known._replace(characters=known.characters.copy())
                known.characters[codes] = core.GUARDED | 1
            self._known = known
        return known.characters, known.automata

    def _with(self, known: _Known, codes: np.ndarray) -> _Known:
        if len(self._atoms) > 63:
            raise Refused("its patterns have too many atoms")
        text, atoms = _text(codes), np.zeros(len(codes), np.int64)
        for bit, atom in enumerate(self._atoms):
            atoms[codes.searchsorted(_codes(self._find(atom, text)))] |= 1 << bit
        characters, automata, classes = known.characters.copy(), known.automata, dict(known.classes)
        distinct, which = np.unique(atoms, return_inverse=True)
        characters[codes] = np.array([classes.setdefault(each, len(classes) + 1) for each in distinct.tolist()])[which]
        if len(classes) > core.CLASS:
            raise Refused("its patterns tell too many kinds of character apart")
        if self._patterns and len(classes) > len(known.classes):
            automata = np.ravel([pattern.automata(list(classes), characters[:128]) for pattern in self._patterns])
        if self._checks_nfc:
            characters[codes[list(map(_may_compose, text))]] |= core.COMPOSES
        characters[self._guarded] = core.GUARDED | 1
        return _Known(characters, automata, classes)
