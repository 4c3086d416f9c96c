"""The engines of this process: each is loaded once, and found again by its tokenizer's contents."""

import os
import threading
from typing import Literal

import cachetools

from streamds.errors import notice
from streamds.text.engines.checked import CheckedEngine
from streamds.text.engines.python import PythonReference
from streamds.text.engines.reference import Reference
from streamds.text.tokenizers.definition import Definition

EngineChoice = Literal["auto", "reference"]

# Engines change their caches as they run, so one thread at a time uses them, and none while the process forks.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Engines:
    """A tokenizer's reference, and its fast engine once that has been asked for."""

    def __init__(self, definition: Definition) -> None:
        source, split = definition.source, definition.split_special_tokens
        self.reference: Reference | PythonReference
        if isinstance(source, str):
            self.reference = Reference(source, split)
            if getattr(self.reference.backend.model, "dropout", None):
                notice("the tokenizer has BPE dropout, so it runs slowly and no two runs give the same ids.")
        else:
            self.reference = PythonReference(source, split, definition.for_targets)
        self._plain = CheckedEngine(self.reference, None)
        self._fast: CheckedEngine | None = None

    def engine(self, choice: EngineChoice) -> CheckedEngine:
        if choice == "reference" or isinstance(self.reference, PythonReference):
            return self._plain
        with lock:
            self._fast = self._fast or CheckedEngine.admit(self.reference)
            return self._fast


# The most recent tokenizers stay loaded after their last user is gone.
_recent: cachetools.LRUCache[str, Engines] = cachetools.LRUCache(maxsize=8)


def load(definition: Definition) -> Engines:
    with lock:
        if definition.encoding_key not in _recent:
            _recent[definition.encoding_key] = Engines(definition)
        return _recent[definition.encoding_key]
