"""The engines of this process: each is loaded once, and found again by its tokenizer's contents."""

import os
import threading
from collections import OrderedDict

from streamds.errors import notice
from streamds.text.engines.checked import CheckedEngine
from streamds.text.engines.python import PythonReference
from streamds.text.engines.reference import Reference
from streamds.text.tokenizers.definition import Definition

KEPT = 8  # Tokenizers that stay loaded after their last user is gone.

# Engines change their caches as they run, so one thread at a time uses them, and none while the process forks.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Loaded:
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

    def engine(self, choice: str) -> CheckedEngine:
        if choice == "reference" or isinstance(self.reference, PythonReference):
            return self._plain
        with lock:
            self._fast = self._fast or CheckedEngine.admit(self.reference)
            return self._fast


_loaded: OrderedDict[str, Loaded] = OrderedDict()


def load(definition: Definition) -> Loaded:
    with lock:
        key = definition.encoding_key
        _loaded[key] = loaded = _loaded.pop(key, None) or Loaded(definition)
        if len(_loaded) > KEPT:
            _loaded.popitem(last=False)
        return loaded
