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
from streamds.concurrency.forking import cached_property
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
        sizes = self._sizes_of(ids.values)
        if self._setup.prefix:  # It is in a token and not in the text.
            added, filled = self._token_facts[1][ids.values], ids.lengths > 0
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
        beyond_ascii = pa.array([data.compress(data > 0x7F).tobytes()], pa.large_string())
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

    def _sizes_of(self, ids: np.ndarray) -> np.ndarray:
        """A token is measured when it is first met, since most of a vocabulary never is."""
        table = self._token_facts[0]
        sizes = table.take(ids)
        if len(unknown := np.flatnonzero(sizes < 0)):
            new = np.flatnonzero(np.bincount(ids[unknown])).tolist()
            tokens = (token or "" for token in map(self._reference.backend.model.id_to_token, new))
            table[new] = list(map(len if self._setup.byte_level else _sentencepiece_size, tokens))
            sizes[unknown] = table[ids[unknown]]
        return sizes

    @cached_property
    def _token_facts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each id: the bytes of text that it stands for (-1 until known), and whether it is an added token."""
        sizes = np.full(self._reference.vocab_size + len(self._setup.missing_bytes), -1, np.int32)
        is_added = np.zeros(len(sizes), bool)
        for token in self._setup.settings["added_tokens"]:
            # Text with that character is guarded, so merges made such a token.
            if self._setup.byte_level or "▁" not in token["content"]:
                sizes[token["id"]], is_added[token["id"]] = len(token["content"].encode()), True
        return sizes, is_added


def _token_ranges(texts: pa.Array, ids: Ragged, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each token's start and end, and which texts are not as long as their tokens' sizes add up to."""
    data, offsets = bytes_of(texts)
    edges = np.zeros(len(sizes) + 1, np.int32 if len(data) < 2**30 else np.int64)
    np.cumsum(sizes, out=edges[1:])
    first_edges = edges[ids.offsets]
    misfits = np.diff(first_edges) != np.diff(offsets)
    starts = edges[:-1] - first_edges[:-1].repeat(ids.lengths)
    ends = starts + np.maximum(sizes, 1)  # A prefix on its own covers the character after it.
    if not len(data) or data.max() < 0x80:
        return starts, ends, misfits

    def is_inside(positions: np.ndarray) -> np.ndarray:
        return ~starts_character(data.take(positions, mode="clip")) & (positions < len(data))

    # An edge inside a character moves outwards. A token ends inside one only if the next starts there.
    text_starts = offsets[:-1].astype(edges.dtype).repeat(ids.lengths)
    split = np.flatnonzero(is_inside(text_starts + starts))
    for edge, outwards, tokens in (starts, -1, split), (ends, 1, np.union1d(split - 1, np.flatnonzero(sizes == 0))):
        while len(tokens := tokens[is_inside(text_starts[tokens] + edge[tokens])]):
            edge[tokens] += outwards
    return starts, ends, misfits
