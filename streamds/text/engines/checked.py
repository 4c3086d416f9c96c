"""A fast engine held to the reference: admitted by probes, bypassed for guarded texts, and audited as it runs."""

import contextlib
import logging
from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged
from streamds.errors import StreamdsError, notice
from streamds.text.engines.engine import Engine, Refused
from streamds.text.engines.makers import SentencePiece, Tiktoken
from streamds.text.engines.probes import probes
from streamds.text.engines.python import PythonReference
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import as_texts, bytes_of, with_rows

FEWEST_BYTES = 256  # Any call of a fast engine takes about as long as the reference does for this much text.
AUDIT_EVERY = 1000
# The reference is a hundred times slower, so the audit of a longer text than this buys a longer pause.
_AUDIT_BYTES = 750
_LONGEST_AUDIT = 8000  # Characters. Of a longer text, only the start is compared.

_Tokens = list[list[int]]  # One text's ids and, if they are asked for, its tokens' starts and their ends.

_logger = logging.getLogger("streamds")


class CheckedEngine:
    """Gives the reference's ids, by a fast engine if it has one. Each method also counts the guarded texts."""

    def __init__(self, reference: Reference | PythonReference, engine: Engine | None) -> None:
        self.reference = reference
        self.engine = engine
        self.name = engine.name if engine else "reference"
        self._until_audit = 0  # Threads may overwrite each other's count, which changes only which texts are audited.
        self._passed_with_ends = None if isinstance(reference, Reference) else False

    @classmethod
    def admit(cls, reference: Reference | SentencePiece | Tiktoken) -> "CheckedEngine":
        try:
            from streamds.text.engines.bpe_setup import bpe_for
            from streamds.text.engines.makers_setup import engine_for
            from streamds.text.engines.memo import Memo
            from streamds.text.engines.words import SingleWords
        except ImportError as error:
            _tell_of_missing_core(str(error))
            return cls(reference, None)
        setups: dict[str, Callable[[], Engine]]  # In order of preference.
        if isinstance(reference, Reference):
            setups = {"bpe": lambda: bpe_for(reference), "memo": lambda: Memo(SingleWords(reference))}
        else:
            setups = {"fast": lambda: engine_for(reference)}
        for name, make in setups.items():
            try:
                engine = make()
                _probe(engine, reference, with_ends=False)
                return cls(reference, engine)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # A panic in Rust is no Exception.
                _logger.debug("The %s engine is not used: %s", name, error)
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
        self._audit(engine, texts, guarded, ids)
        rows = np.flatnonzero(guarded)
        return (with_rows(ids, rows, self.reference.encode(texts.take(rows))) if len(rows) else ids), len(rows)

    def encode_with_ends(self, texts: pa.LargeStringArray) -> tuple[tuple[Ragged, np.ndarray, np.ndarray], int]:
        engine = self._engine_for(texts)
        if engine is None:
            return self.reference.encode_with_ends(texts), 0
        if not self._finds_ends(engine):
            return self.reference.encode_with_ends(texts), len(texts)
        try:
            ids, guarded, starts, ends = engine.encode_with_ends(texts)
        except StreamdsError:
            return self.reference.encode_with_ends(texts), len(texts)
        self._audit(engine, texts, guarded, ids, starts, ends)
        rows = np.flatnonzero(guarded)
        if len(rows):
            more, more_starts, more_ends = self.reference.encode_with_ends(texts.take(rows))
            starts = with_rows(Ragged(starts, ids.offsets), rows, Ragged(more_starts, more.offsets)).values
            ends = with_rows(Ragged(ends, ids.offsets), rows, Ragged(more_ends, more.offsets)).values
            ids = with_rows(ids, rows, more)
        return (ids, starts, ends), len(rows)

    def _finds_ends(self, engine: Engine) -> bool:
        """Whether the engine passes the probes with offsets too. Most recipes never ask, so it is found out late."""
        if self._passed_with_ends is None:
            try:
                _probe(engine, self.reference, with_ends=True)
                self._passed_with_ends = True
            except (Refused, StreamdsError) as error:
                _logger.debug("The %s engine is not used for offsets: %s", engine.name, error)
                self._passed_with_ends = False
        return self._passed_with_ends

    def _audit(
        self, engine: Engine, texts: pa.LargeStringArray, guarded: np.ndarray, ids: Ragged, *places: np.ndarray
    ) -> None:
        """Compare some texts' ids with the reference's, and their tokens' starts and ends if those are given."""
        row = self._until_audit
        while row < len(texts):
            text = texts[row].as_py()
            if len(text) > _LONGEST_AUDIT:
                text = text[:_LONGEST_AUDIT]
                start, (exempt,), *its_places = (engine.encode_with_ends if places else engine.encode)(_column(text))
                found = _found(0, start, *its_places)
            else:
                found, exempt = _found(row, ids, *places), guarded[row]
            if not exempt and (difference := _difference(found, _expected(self.reference, text, bool(places)))):
                raise StreamdsError(
                    f"The {engine.name} engine and the tokenizer itself give different {difference} for the text "
                    f'{text[:200]!r}, so earlier batches may be wrong too. Pass engine="reference" to tokenize, '
                    "and please report this text and the tokenizer."
                )
            row += AUDIT_EVERY * max(1, len(text.encode()) // _AUDIT_BYTES)
        self._until_audit = row - len(texts)


@cache
def _tell_of_missing_core(cause: str) -> None:
    notice(
        f"the compiled core is missing ({cause}), so tokenizers run on their own library, with the same ids "
        "but many times slower. To get the speed, install a C++ compiler and Python's headers, and then install "
        "streamds again with pip's --force-reinstall --no-deps --no-cache-dir."
    )


def _column(*texts: str) -> pa.LargeStringArray:
    return as_texts(pa.array(texts, pa.large_string()))


def _found(row: int, ids: Ragged, *places: np.ndarray) -> _Tokens:
    return [values[ids.offsets[row] : ids.offsets[row + 1]].tolist() for values in (ids.values, *places)]


def _expected(reference: Reference | PythonReference, text: str, with_ends: bool) -> _Tokens:
    return _found(0, *reference.encode_with_ends(_column(text))) if with_ends else [reference.ids_of(text)]


def _difference(found: _Tokens, expected: _Tokens) -> str | None:
    if found == expected:
        return None
    return "ids" if found[0] != expected[0] else "token offsets"


def _probe(engine: Engine, reference: Reference | PythonReference, with_ends: bool) -> None:
    expected = {}
    for text in probes(reference):
        with contextlib.suppress(StreamdsError):  # A model with no token for the unknown fails on many.
            expected[text] = [reference.ids_of(text)]
    if with_ends:
        located = reference.encode_with_ends(_column(*expected))
        expected = {text: _found(row, *located) for row, text in enumerate(expected)}
    ids, guarded, *places = (engine.encode_with_ends if with_ends else engine.encode)(_column(*expected))
    for row, text in enumerate(expected):
        if not guarded[row] and (difference := _difference(_found(row, ids, *places), expected[text])):
            raise Refused(f"its {difference} differ from the reference's on {text!r}")
