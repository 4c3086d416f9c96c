"""The engines of this process: each is loaded once, and found again by its tokenizer's contents."""

import pickle
from typing import Literal

import cachetools

from streamds.concurrency.forking import brief_lock, new_lock
from streamds.errors import notice
from streamds.text.engines.checked import CheckedEngine
from streamds.text.engines.makers import SentencePiece, Tiktoken
from streamds.text.engines.python import PythonReference
from streamds.text.engines.reference import Reference
from streamds.text.tokenizers.definition import Definition

EngineChoice = Literal["auto", "reference"]

_loading = new_lock()  # So that threads which start together load an engine once.


class Engines:
    """A tokenizer's reference, and its fast engine once that has been asked for."""

    def __init__(self, definition: Definition) -> None:
        source, split = definition.source, definition.split_special_tokens
        self.reference: Reference | PythonReference
        if isinstance(source, str):
            self.reference = Reference(source, split, definition.model)
            if getattr(self.reference.backend.model, "dropout", None):
                notice("the tokenizer has BPE dropout, so it runs slowly and no two runs give the same ids.")
        else:
            self.reference = pickle.loads(source)(split, definition.for_targets)
        self._plain = CheckedEngine(self.reference, None)
        self._fast: CheckedEngine | None = None

    def engine(self, choice: EngineChoice) -> CheckedEngine:
        if choice == "reference" or not isinstance(self.reference, Reference | SentencePiece | Tiktoken):
            return self._plain
        if self._fast is None:
            with _loading:
                self._fast = self._fast or CheckedEngine.admit(self.reference)
        return self._fast


# The most recent tokenizers stay loaded after their last user is gone.
_recent: cachetools.LRUCache[str, Engines] = cachetools.LRUCache(maxsize=8)


def load(definition: Definition) -> Engines:
    key = definition.encoding_key
    with _loading:
        with brief_lock:
            engines = _recent.get(key)
        if engines is None:
            engines = Engines(definition)
            with brief_lock:
                _recent[key] = engines
        return engines
