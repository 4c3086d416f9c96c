"""What a tokenizer makes of single words: where they begin, and the ids of those that the speller gives up on."""

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged
from streamds.text.engines.engine import Refused
from streamds.text.engines.reference import Reference
from streamds.text.engines.separable import spacing_of
from streamds.text.engines.speller import spelling_for
from streamds.text.engines.texts import any_of, as_list, matches

_WHITESPACE = r"[\s\pZ\x85\v]"


class SingleWords:
    """The memo's ``Words`` for a tokenizer.json."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._ignores_whitespace, strips, self._space = spacing_of(reference)
        self._normalize = reference.backend.normalizer.normalize_str if reference.steps("normalizer") else str
        spaces = [f"0{space}0" for space in (" \t\n\r" if self._ignores_whitespace else " ")]
        self.separators = bytes(ord(space) for space in " \t\n\r" if self._normalize(f"0{space}0") in spaces)
        if b" " not in self.separators:
            raise Refused("its normalizer changes spaces or digits")

        # Each pair is for the text as it is, and once normalized.
        contents: tuple[list[str], list[str]] = [], []
        reaching: tuple[list[str], list[str]] = [], []  # If a word ends so, an added token may go on into the next.
        for token in reference.settings["added_tokens"]:
            content = self._normalize(token["content"]) if token["normalized"] else token["content"]
            cuts = [at for at, character in enumerate(content) if character.isspace() or character == self._space]
            if not content or (0 in cuts and (token["single_word"] or strips)):
                raise Refused(f"its added token {token['content']!r} depends on the word before it")
            contents[token["normalized"]].append(content)
            reaching[token["normalized"]].extend(content[:at] for at in cuts if at)
            if token["rstrip"]:
                reaching[token["normalized"]].append(content)
        self._reaches_raw, self._reaches_normalized = (p and f"({p}){_WHITESPACE}*$" for p in map(any_of, reaching))
        self._spaces_count = not self._ignores_whitespace or bool(self._reaches_normalized)
        stops = contents[0] + reaching[0], contents[1] + reaching[1]
        self.spelling = spelling_for(reference, self._normalize, stops, self._space, self._spaces_count)

    def encode(self, words: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        entangled = matches(words, self._reaches_raw)
        if self._spaces_count:
            originals = as_list(words)
            forms = list(map(self._normalize, originals))
            entangled |= matches(pa.array(forms, pa.large_string()), self._reaches_normalized)
            if not self._ignores_whitespace:
                entangled |= np.array(list(map(self._may_change_next_space, originals, forms)), bool)
        return self.reference.encode(words), entangled

    def _may_change_next_space(self, word: str, form: str) -> bool:
        return not form or form[-1].isspace() or form[-1] == self._space or self._normalize(f"{word} 0") != f"{form} 0"
