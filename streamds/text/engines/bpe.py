"""Byte-level and SentencePiece BPE on ``gigatoken``."""

import json
import os
import re
import threading
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa

from streamds.columns.ragged import Ragged
from streamds.forking import cached_property
from streamds.text.engines.bpe_setup import BYTE_TOKEN, setup_for
from streamds.text.engines.engine import Engine
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import as_list, bytes_of, cut, matches, rows_holding, starts_character, with_rows

# gigatoken remembers every word it has met and has no way to forget, so it is loaded afresh after this much text.
RELOAD_BYTES = 128 << 20

# gigatoken has a lock of its own, which a fork in the middle of a call would leave held in the child. So forks wait.
_running = threading.RLock()  # noqa: TID251
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_running.acquire, after_in_parent=_running.release, after_in_child=_running.release)


def _is_nfc(text: str) -> bool:
    return unicodedata.is_normalized("NFC", text)


def _sentencepiece_size(token: str) -> int:
    return 1 if re.fullmatch(BYTE_TOKEN, token) else len(token.replace("▁", " ").encode())


class Gigatoken(Engine):
    """Runs gigatoken as its ``Setup`` says, and guards the texts that the setup does not trust it with."""

    name = "gigatoken"

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._setup = setup_for(reference)
        self._backend, self._bytes_left = self._load(), RELOAD_BYTES

    def _load(self) -> Any:
        from gigatoken.gigatoken_rs import load_hf_json

        model = self._reference.source.partition(',"model":')[2][:-1]
        if self._setup.missing_bytes:
            # gigatoken wants a token for every byte. A missing one gets a stand-in, whose id gives its text away.
            stand_ins = {byte: id for id, byte in enumerate(self._setup.missing_bytes, self._reference.vocab_size)}
            model = model.replace('"vocab":{', f'"vocab":{json.dumps(stand_ins)[:-1]},', 1)
        if self._setup.byte_level and not model.endswith('"merges":[]}'):
            # Where merges come in the order of their ids, gigatoken ranks them by id, and so ties two merges that make
            # the same token. The first merge, repeated at the end, spoils that order and changes nothing else.
            first, _ = json.JSONDecoder().raw_decode(model, model.rindex('"merges":[[') + len('"merges":['))
            model = f"{model[:-2]},{json.dumps(first)}]}}"
        return load_hf_json(f'{json.dumps(self._setup.settings)[:-1]},"model":{model}}}')

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        ids, guarded, rows = self._encode_unnormalized(texts)
        if len(rows):
            originals, normalize = texts.take(rows), self._reference.backend.normalizer.normalize_str
            forms = pa.array(map(normalize, originals.to_pylist()), pa.large_string())
            more, guarded[rows], _ = self._encode_unnormalized(forms)
            for either in originals, forms:
                guarded[rows] |= matches(either, self._setup.guard_if_not_nfc)
            ids = with_rows(ids, rows, more)
        return ids, guarded

    def encode_with_ends(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray, np.ndarray, np.ndarray]:
        ids, guarded, rows = self._encode_unnormalized(texts)
        guarded[rows] = True
        guarded |= matches(texts, self._setup.guard_for_sizes)
        token_sizes, is_added = self._token_facts
        sizes = token_sizes[ids.values]
        if self._setup.prefix:  # It is in a token and not in the text.
            added, filled = is_added[ids.values], ids.lengths > 0
            if self._setup.prefix == "parts":
                prefixed, bare = np.append(False, added)[:-1], True
            else:
                data, offsets = bytes_of(texts)
                prefixed, bare = np.zeros_like(added), data[offsets[:-1][filled]] != ord(" ")
            prefixed[ids.offsets[:-1][filled]] = bare
            sizes -= prefixed & ~added
        starts, ends, misfits = _token_ranges(texts, ids, sizes)
        return ids, guarded | misfits, starts, ends

    def _encode_unnormalized(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray, np.ndarray]:
        """The ids, which texts are guarded, and the rows that the normalizer may change."""
        setup, (data, offsets) = self._setup, bytes_of(texts)
        if setup.cuts_digits:
            digits = data - np.uint8(ord("0")) < 10
            parts, firsts = cut(data, offsets, np.append(digits, False) | np.append(False, digits))
            ids = self._run(*bytes_of(parts))
            ids = Ragged(ids.values, ids.offsets[firsts])
        else:
            ids = self._run(data, offsets)
        guarded = matches(texts, setup.guard)
        if setup.missing_bytes:
            guarded |= rows_holding(ids.values >= self._reference.vocab_size, ids.offsets)

        # In most text little is beyond ASCII, and one look at that clears all the rows.
        beyond_ascii = pa.array([data[data > 0x7F].tobytes()], pa.large_string())
        if matches(beyond_ascii, setup.guard_beyond_ascii)[0]:
            guarded |= matches(texts, setup.guard_beyond_ascii)
        rows = []
        if setup.needs_nfc and (matches(beyond_ascii, r"\pM")[0] or not _is_nfc(beyond_ascii[0].as_py())):
            rows = [row for row, text in enumerate(as_list(texts)) if not _is_nfc(text)]
        return ids, guarded, np.array(rows, np.int64)

    def _run(self, data: np.ndarray, offsets: np.ndarray) -> Ragged:
        import awkward as ak

        characters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
        texts = ak.contents.ListOffsetArray(ak.index.Index64(offsets), characters, parameters={"__array__": "string"})
        with _running:
            if self._bytes_left <= 0:
                self._backend = None  # Free the old one first.
                self._backend, self._bytes_left = self._load(), RELOAD_BYTES
            self._bytes_left -= len(data)
            ids = self._backend.encode_batch(ak.Array(texts), parallel=False).layout
        return Ragged(ids.content.data.view(np.int32), ids.offsets.data)

    @cached_property
    def _token_facts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each id: the bytes of text that it stands for, and whether it is matched as an added token."""
        byte_level = self._setup.byte_level
        vocabulary = self._reference.backend.get_vocab(with_added_tokens=False)
        sizes = np.zeros(self._reference.vocab_size + len(self._setup.missing_bytes), np.int64)
        sizes[list(vocabulary.values())] = list(map(len if byte_level else _sentencepiece_size, vocabulary))
        is_added = np.zeros(len(sizes), bool)
        for token in self._setup.settings["added_tokens"]:
            if byte_level or "▁" not in token["content"]:  # Text with that character is guarded, so merges made it.
                sizes[token["id"]], is_added[token["id"]] = len(token["content"].encode()), True
        return sizes, is_added


def _token_ranges(texts: pa.Array, ids: Ragged, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each token's start and end, and which texts are not as long as their tokens' sizes add up to."""
    data, offsets = bytes_of(texts)
    edges = np.append(0, np.cumsum(sizes))
    misfits = np.diff(edges[ids.offsets]) != np.diff(offsets)
    first_edge, text_start = (np.repeat(at[:-1], ids.lengths) for at in (edges[ids.offsets], offsets))
    starts, ends = edges[:-1] - first_edge, edges[1:] - first_edge
    ends += sizes == 0  # A prefix on its own covers the character after it.
    inside = np.append(~starts_character(data), False)
    for edge, outwards in (starts, -1), (ends, 1):
        tokens = np.flatnonzero(inside.take(text_start + edge, mode="clip"))
        while len(tokens):
            edge[tokens] += outwards
            tokens = tokens[inside.take(text_start[tokens] + edge[tokens], mode="clip")]
    return starts, ends, misfits
