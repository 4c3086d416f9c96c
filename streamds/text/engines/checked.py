"""A fast engine held to the reference: admitted by probes, bypassed for guarded texts, and audited as it runs."""

import contextlib
import logging

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged
from streamds.errors import StreamdsError
from streamds.text.engines.bpe import Gigatoken
from streamds.text.engines.engine import Engine, Refused
from streamds.text.engines.memo import Memo
from streamds.text.engines.probes import probes
from streamds.text.engines.python import PythonReference
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import bytes_of, with_rows

ENGINES = (Gigatoken, Memo)  # In order of preference.
FEWEST_BYTES = 256  # Any call of a fast engine takes about as long as the reference does for this much text.
AUDIT_EVERY = 1000
# The reference is a hundred times slower, so the audit of a longer text than this buys a longer pause.
_AUDIT_BYTES = 750
_LONGEST_AUDIT = 8000  # Characters. Of a longer text, only the start is compared.

_logger = logging.getLogger("streamds")


class CheckedEngine:
    """Gives the reference's ids, by a fast engine if it has one. Each method also counts the guarded texts."""

    def __init__(self, reference: Reference | PythonReference, engine: Engine | None) -> None:
        self.reference = reference
        self.engine = engine
        self.name = engine.name if engine else "reference"
        self._until_audit = 0

    @classmethod
    def admit(cls, reference: Reference) -> "CheckedEngine":
        for kind in ENGINES:
            try:
                engine = kind(reference)
                _probe(engine, reference)
                return cls(reference, engine)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # A panic in Rust is no Exception.
                _logger.debug("The %s engine is not used: %s", kind.name, error)
        return cls(reference, None)

    def _engine_for(self, texts: pa.LargeStringArray) -> Engine | None:
        return self.engine if len(bytes_of(texts)[0]) >= FEWEST_BYTES else None

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, int]:
        engine = self._engine_for(texts)
        if engine is None:
            return self.reference.encode(texts), 0
        try:
            ids, guarded = engine.encode(texts)
        except StreamdsError:  # The model failed on a word. The reference names its text, if that fails as well.
            return self.reference.encode(texts), len(texts)
        self._audit(engine, texts, ids, guarded)
        rows = np.flatnonzero(guarded)
        return (with_rows(ids, rows, self.reference.encode(texts.take(rows))) if len(rows) else ids), len(rows)

    def encode_with_ends(self, texts: pa.LargeStringArray) -> tuple[tuple[Ragged, np.ndarray, np.ndarray], int]:
        engine = self._engine_for(texts)
        if engine is None:
            return self.reference.encode_with_ends(texts), 0
        try:
            ids, guarded, starts, ends = engine.encode_with_ends(texts)
        except StreamdsError:
            return self.reference.encode_with_ends(texts), len(texts)
        self._audit(engine, texts, ids, guarded)
        rows = np.flatnonzero(guarded)
        if len(rows):
            more, more_starts, more_ends = self.reference.encode_with_ends(texts.take(rows))
            starts = with_rows(Ragged(starts, ids.offsets), rows, Ragged(more_starts, more.offsets)).values
            ends = with_rows(Ragged(ends, ids.offsets), rows, Ragged(more_ends, more.offsets)).values
            ids = with_rows(ids, rows, more)
        return (ids, starts, ends), len(rows)

    def _audit(self, engine: Engine, texts: pa.LargeStringArray, ids: Ragged, guarded: np.ndarray) -> None:
        row = self._until_audit
        while row < len(texts):
            text = texts[row].as_py()
            found, exempt = ids.values[ids.offsets[row] : ids.offsets[row + 1]], guarded[row]
            if len(text) > _LONGEST_AUDIT:
                text = text[:_LONGEST_AUDIT]
                (found, _), (exempt,) = engine.encode(pa.array([text], pa.large_string()))
            if not exempt and found.tolist() != self.reference.ids_of(text):
                raise StreamdsError(
                    f"The {engine.name} engine and the tokenizers library give different ids for the text "
                    f'{text[:200]!r}, so earlier batches may hold wrong ids too. Pass engine="reference" to tokenize, '
                    "and please report this text and the tokenizer."
                )
            row += AUDIT_EVERY * max(1, len(text.encode()) // _AUDIT_BYTES)
        self._until_audit = row - len(texts)


def _probe(engine: Engine, reference: Reference) -> None:
    expected = {}
    for text in probes(reference):
        with contextlib.suppress(StreamdsError):  # A model with no token for the unknown fails on many.
            expected[text] = reference.ids_of(text)
    ids, guarded = engine.encode(pa.array(list(expected), pa.large_string()))
    for text, found, exempt in zip(expected, np.split(ids.values, ids.offsets)[1:-1], guarded, strict=True):
        if not exempt and found.tolist() != expected[text]:
            raise Refused(f"it differs from the reference on {text!r}")
