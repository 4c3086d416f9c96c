"""A pre-tokenizer's regular expression as two automata, which cut text where a backtracking matcher would.

An *atom* is what matches one character, such as ``[^\\s\\p{L}]``, and a *place* is where one stands in the pattern.
Characters that the same atoms match are of one *class*. The first automaton reads a text backwards, and finds for each
character the places from which a match could be completed. The second reads forwards, and of the places that may
come next takes the first such one. So neither ever goes back.
"""

import re
from collections.abc import Callable

import numpy as np

from streamds.text.engines.engine import Refused

_SET = r"\[(?:\\.|\[(?:\\.|[^\\\[\]])+\]|[^\\\[\]])+\]"
_ATOM = rf"{_SET}|\\[pPx]\{{\w+\}}|\\[sSdDwWrntfv\W]|[^\\()\[\]|?*+{{}}^$]"
_REPEAT = r"[?*+]\+?|\{\d(?:,\d)?\}"
_ITEM = re.compile(rf"(?P<group>\((?:\?i?:)?)(?!\?)|\(\?!(?P<unless>{_ATOM})\)|(?P<end>\$|\\z)|(?P<atom>{_ATOM})")
_ENDS = {"$": r"[^\n]", r"\z": r"[\s\S]"}  # What may not follow them.
_DONE = 0  # The place after the pattern.

# What may come next, best first: a place, and a bit for each atom that must not match the character there.
_Options = list[tuple[int, int]]
_Part = Callable[[_Options], _Options]  # From the options after a part of the pattern, those before it.


class Pattern:
    """Refuses what it cannot read. Its atoms are added to ``atoms``, where each stands for the bit of its index."""

    def __init__(self, source: str, atoms: list[str], drops_rest: bool = False) -> None:
        self._rest, self._atoms, self._drops_rest = source, atoms, drops_rest
        self._places: list[tuple[int, _Options]] = [(0, [])]  # Each one's atom, and the options after it.
        self._start = self._alternatives(False)([(_DONE, 0)])
        if self._rest or any(place == _DONE for place, _ in self._start) or len(self._places) > 256:
            raise Refused(f"its pattern {source!r} has unknown syntax, can match nothing or is too long")

    def _take(self, syntax: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := re.match(syntax, self._rest):
            self._rest = self._rest[found.end() :]
        return found

    def _bit(self, atom: str, ignores_case: bool) -> int:
        atom = f"(?i:{atom})" if ignores_case else atom
        if atom not in self._atoms:
            self._atoms.append(atom)
        return 1 << self._atoms.index(atom)

    def _alternatives(self, ignores_case: bool) -> _Part:
        parts = []
        while item := self._take(_ITEM):
            parts.append(self._item(item, ignores_case))
        other = self._alternatives(ignores_case) if self._take(r"\|") else None

        def options(after: _Options) -> _Options:
            first = after
            for part in reversed(parts):
                first = part(first)
            return first + other(after) if other else first

        return options

    def _item(self, item: re.Match[str], ignores_case: bool) -> _Part:
        if item["group"]:
            # Ignoring case, one character can match two letters, as "ß" does "ss". Contractions hold no such two.
            if "i" in item[0] and not re.match(r"(?:(?!s[st]|f[fil])[a-z'|\[\]])+\)", self._rest):
                raise Refused("its pattern ignores the case of more than contractions")
            group = self._alternatives(ignores_case or "i" in item[0])
            self._take(r"\)")
            return (lambda after: group(after) + after) if self._take(r"\?") else group
        bit = self._bit(item["atom"] or item["unless"] or _ENDS[item["end"]], ignores_case)
        if not item["atom"]:
            return lambda after: [(place, barred | bit) for place, barred in after]
        repeat = self._take(_REPEAT)
        return lambda after: self._repeated(bit, repeat[0] if repeat else "{1}", after)

    def _repeated(self, bit: int, repeat: str, after: _Options) -> _Options:
        def place_before(options: _Options) -> _Options:
            self._places.append((bit, options))
            return [(len(self._places) - 1, 0)]

        # A possessive repeat gives nothing back, so it stops early only where its atom does not match.
        early = [(place, barred | bit) for place, barred in after] if repeat[1:] == "+" else after
        if repeat[0] in "*+":
            return place_before([(len(self._places), 0), *early]) + (early if repeat[0] == "*" else [])
        least, most = (0, 1) if repeat[0] == "?" else (int(repeat[1]), int(repeat[-2]))
        if least > most:
            raise Refused(f"its pattern has the repeat {repeat}")
        for count in reversed(range(most)):
            after = place_before(after) + (early if count >= least else [])
        return after

    def automata(self, classes: list[int], of_ascii: np.ndarray) -> np.ndarray:
        """The two tables of compiled/cutting.h. ``classes`` has the atoms of each class from 1 on, as bits."""
        places = list(enumerate(self._places))
        fitting = [sum(1 << place for place, (bit, _) in places if bit & atoms) for atoms in classes]
        # A state of the first is a character's class and the places that can take it. State 0 is the end of the text.
        states, choices = {(0, 1 << _DONE): 0}, []
        steps: list[list[int]] = []
        while len(steps) < len(states) <= 128:
            kind, viable = list(states)[len(steps)]
            atoms = classes[kind - 1] if kind else 0
            chosen = [_first(options, viable, atoms) for options in (self._start, *(o for _, o in self._places[1:]))]
            alive = sum(1 << place for place, choice in enumerate(chosen) if choice >= 0)
            before = [(kind, alive & fit | 1 << _DONE) for kind, fit in enumerate(fitting, 1)]
            steps.append([states.setdefault(state, len(states)) for state in before])
            choices.append(chosen)
        step, choice = np.array(steps), np.array(choices).T
        if len(states) > 128 or (self._drops_rest and (choice[0, 1:] < 0).any()):
            raise Refused("its pattern has too many states, or drops some text")

        backwards, forwards = tables = np.zeros((2, 256, 256), np.uint16)
        backwards[:, 128] = forwards[:, 0] = np.arange(256) << 8  # Inside a character, the state stays.
        forwards[:, 0] |= 128
        # The first writes twice its state, plus 1 where a piece already begins. What is before that ends there.
        reads = backwards[: len(states), 130 : 130 + 2 * len(classes)]
        reads[:, ::2], reads[:, 1::2] = step << 8 | 2 * step, 2 * step + 1
        backwards[:, :128] = backwards[:, 128 + 2 * of_ascii]
        # The state of the second is the place that took the last character, or 0 if no match has that.
        symbols, fresh = 128 + 2 * np.array([kind for kind, _ in states]), choice[0].clip(0)
        goes_on = choice > 0
        goes_on[0] = fresh == 0
        restart = fresh << 8 | symbols | 1
        reads = forwards[: len(places), 2 : 2 * len(states)]
        reads[:, ::2], reads[:, 1::2] = np.where(goes_on, choice.clip(0) << 8 | symbols, restart)[:, 1:], restart[1:]
        return tables


def _first(options: _Options, viable: int, atoms: int) -> int:
    for place, barred in options:
        if viable >> place & 1 and not barred & atoms:
            return place
    return -1
