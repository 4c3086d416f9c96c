"""A fast engine held to the reference: admitted by probes, bypassed for guarded texts, and audited as it runs."""

import logging

import numpy as np
import pyarrow as pa

from streamds.errors import StreamdsError
from streamds.format.ragged import Ragged
from streamds.text.engines.bpe import Gigatoken
from streamds.text.engines.engine import Engine, Refused
from streamds.text.engines.memo import Memo
from streamds.text.engines.probes import probes
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import bytes_of, starts_character, with_rows

ENGINES = (Gigatoken, Memo)  # In order of preference.
AUDIT_EVERY = 1000
# The reference is a hundred times slower, so the audit of a longer text than this buys a longer pause.
_AUDIT_BYTES = 750
_LONGEST_AUDIT = 8000  # Of a longer text, only the start is compared.

_logger = logging.getLogger("streamds")


class CheckedEngine:
    """Gives the reference's ids, by the first engine that is admitted or else by the reference itself."""

    def __init__(self, reference: Reference, engine: Engine | None) -> None:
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

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, int]:
        """The ids, and how many texts a fast engine left to the reference."""
        if self.engine is None or not len(texts):
            return self.reference.encode(texts), 0
        ids, guarded = self.engine.encode(texts)
        self._audit(self.engine, texts, ids, guarded)
        rows = np.flatnonzero(guarded)
        return (with_rows(ids, rows, self.reference.encode(texts.take(rows))) if len(rows) else ids), len(rows)

    def encode_with_ends(self, texts: pa.LargeStringArray) -> tuple[tuple[Ragged, np.ndarray, np.ndarray], int]:
        if self.engine is None or not len(texts):
            return self.reference.encode_with_ends(texts), 0
        sized = self.engine.encode_with_sizes(texts)
        if sized is None:
            return self.reference.encode_with_ends(texts), len(texts)
        ids, guarded, sizes = sized
        self._audit(self.engine, texts, ids, guarded)
        starts, ends, misfits = _token_ranges(texts, ids, sizes)
        rows = np.flatnonzero(guarded | misfits)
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
            found, passed = ids.values[ids.offsets[row] : ids.offsets[row + 1]], guarded[row]
            if len(text) > _LONGEST_AUDIT:
                text = text[:_LONGEST_AUDIT]
                (found, _), (passed,) = engine.encode(pa.array([text], pa.large_string()))
            if not passed and found.tolist() != self.reference.ids_of(text):
                raise StreamdsError(
                    f"The {engine.name} engine and the tokenizers library give different ids for the text "
                    f'{text[:200]!r}, so earlier batches may hold wrong ids too. Pass engine="reference" to tokenize, '
                    "and please report this text and the tokenizer."
                )
            row += AUDIT_EVERY * max(1, len(text.encode()) // _AUDIT_BYTES)
        self._until_audit = row - len(texts)


def _probe(engine: Engine, reference: Reference) -> None:
    texts = probes(reference)
    ids, guarded = engine.encode(texts)
    for text, found, passed in zip(texts.to_pylist(), ids.to_arrow().to_pylist(), guarded, strict=True):
        if not passed and found != reference.ids_of(text):
            raise Refused(f"it differs from the reference on {text!r}")


def _token_ranges(texts: pa.Array, ids: Ragged, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each token's start and end, and the texts whose tokens do not add up to them, as where a space is stripped."""
    data, offsets = bytes_of(texts)
    edges = np.append(0, np.cumsum(sizes))
    misfits = np.diff(edges[ids.offsets]) != np.diff(offsets)
    first_edge, text_start = (np.repeat(at[:-1], ids.lengths) for at in (edges[ids.offsets], offsets))
    starts, ends = edges[:-1] - first_edge, edges[1:] - first_edge
    ends += sizes == 0  # A prefix on its own covers the character after it.
    inside = np.append(~starts_character(data), False)
    for edge, step in (starts, -1), (ends, 1):
        tokens = np.flatnonzero(inside.take(text_start + edge, mode="clip"))
        while len(tokens):
            edge[tokens] += step
            tokens = tokens[inside.take(text_start[tokens] + edge[tokens], mode="clip")]
    return starts, ends, misfits
