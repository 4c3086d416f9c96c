"""Byte-level and SentencePiece BPE on ``gigatoken``.

It ignores settings that it does not know, so it is given only structures listed here.
"""

import json
import re
import unicodedata
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamds.format.ragged import Ragged
from streamds.text.engines.engine import Engine, Refused
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import BYTE_CHARACTERS, any_of, bytes_of, cut, matches, rows_holding

# gigatoken remembers every word it has met and has no way to forget, so it is loaded afresh after this much text.
RELOAD_BYTES = 128 << 20

_DIGITS = {"type": "Digits", "individual_digits": True}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_PREFIX = {"type": "Prepend", "prepend": "▁"}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_BYTE_TOKEN = re.compile(r'"<0x\w\w>"')
_NEW_CHARACTERS = ""


def _is_plain_split(step: dict[str, Any]) -> bool:
    """gigatoken refuses patterns that it does not know. But it reads "{1,3}+" as possessive, not as a repeat."""
    isolates = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    return isolates and "Regex" in step["pattern"] and "{1,3}+" not in step["pattern"]["Regex"]


class Gigatoken(Engine):
    name = "gigatoken"

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        model = reference.backend.model
        if type(model).__name__ != "BPE":
            raise Refused("the model is not BPE")
        if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
            raise Refused("the model has dropout, or marks the parts of words")
        self._settings = dict(reference.settings, post_processor=None, decoder=None)
        self._guards: list[str] = []
        self._missing_bytes: list[str] = []
        self._cuts_digits = self._needs_nfc = False
        self._byte_level = not model.byte_fallback
        if self._byte_level:
            self._plan_byte_level()
        else:
            self._plan_sentencepiece()
        self._plan_added_tokens()
        self._guard = "|".join(filter(None, self._guards))
        self._load()

    def _plan_byte_level(self) -> None:
        normalizers = self._reference.steps("normalizer")
        if any(step["type"] != "NFC" for step in normalizers):
            raise Refused("its normalizer is not NFC")
        # Nearly all text is in NFC already. Guarding the rest keeps gigatoken's newer Unicode tables out of it.
        self._needs_nfc = bool(normalizers)
        self._settings["normalizer"] = None

        *before, last = self._reference.steps("pre_tokenizer") or [{"type": None}]
        if last["type"] != "ByteLevel" or (before and last["add_prefix_space"]):
            raise Refused("it is not byte-level")
        if last["add_prefix_space"] and any(token["content"][0] == " " for token in self._settings["added_tokens"]):
            raise Refused("its prefix space could begin an added token")
        if not before and (last["use_regex"] or self._has_no_merges):
            self._settings["pre_tokenizer"] = last | {"use_regex": True}
        elif before == [_DIGITS] and last["use_regex"]:
            self._cuts_digits = True
            self._settings["pre_tokenizer"] = last
            self._guards.append(r"[^\PN0-9]")
        elif not before or last["use_regex"] or not all(map(_is_plain_split, before)):
            raise Refused("its pre-tokenizer is of an unknown kind")
        self._guards.append(_NEW_CHARACTERS)

        # gigatoken wants a token for every byte. A missing one gets a stand-in, whose id gives the text away.
        model = self._reference.backend.model
        self._missing_bytes = [character for character in BYTE_CHARACTERS if model.token_to_id(character) is None]

    @property
    def _has_no_merges(self) -> bool:
        """Then it makes no difference where a text is cut."""
        return self._reference.source.endswith('"merges":[]}}') and not self._reference.backend.model.ignore_merges

    def _plan_sentencepiece(self) -> None:
        normalizers, steps = self._reference.steps("normalizer"), self._reference.steps("pre_tokenizer")
        kinds = [step["type"] for step in steps]
        replaces_spaces = normalizers in ([_SPACES], [_PREFIX, _SPACES]) and kinds in ([], ["Split"])
        if not (replaces_spaces or (not normalizers and kinds == ["Metaspace"])):
            raise Refused("it has byte fallback, but not the steps of SentencePiece")
        if kinds == ["Split"] and steps[0]["invert"]:
            raise Refused("its pre-tokenizer is of an unknown kind")
        model = self._reference.backend.model
        source = self._reference.source
        if model.ignore_merges or _BYTE_TOKEN.search(source, source.rindex('"merges":[')):
            raise Refused("it has byte fallback, and ignores merges or merges bytes")
        missing = [byte for byte in range(0xF5) if model.token_to_id(f"<0x{byte:02X}>") is None]
        if any(byte > 0x7F for byte in missing):
            raise Refused("it lacks tokens to fall back on")
        self._guards.append(any_of(chr(byte) for byte in missing if model.token_to_id(chr(byte)) is None))

    def _plan_added_tokens(self) -> None:
        """Guard the texts that hold a token which gigatoken might match otherwise than the reference does."""
        tokens = self._settings["added_tokens"]
        raw = [token["content"] for token in tokens if not token["normalized"]]
        raw_starts = {content[:end] for content in raw for end in range(1, len(content))}
        any_spaced = any(token["content"] != token["content"].strip() for token in tokens)
        any_ordinary = not all(token["special"] for token in tokens)
        split = self._reference.split_special_tokens

        def doubtful(token: dict[str, Any]) -> bool:
            content = token["content"]
            # The reference matches raw tokens first, and gigatoken whichever comes first.
            hides_raw = token["normalized"] and (
                any(content[start:] in raw_starts for start in range(len(content))) or any(r in content for r in raw)
            )
            return (
                token["single_word"]
                or hides_raw
                or ((token["lstrip"] or token["rstrip"]) and any_spaced)
                or (split and token["special"] and any_ordinary)  # Though not matched, it hides what it overlaps.
                or (self._cuts_digits and any(character in "0123456789" for character in content))
            )

        self._guards.append(any_of(token["content"] for token in tokens if doubtful(token)))
        self._settings["added_tokens"] = [token for token in tokens if not (split and token["special"])]

    def _load(self) -> None:
        try:
            from gigatoken.gigatoken_rs import load_hf_json
        except ImportError as error:
            raise Refused("gigatoken is not installed") from error
        model = self._reference.source.partition(',"model":')[2][:-1]
        if self._missing_bytes:
            stand_ins = {byte: id for id, byte in enumerate(self._missing_bytes, self._reference.vocab_size)}
            model = model.replace('"vocab":{', f'"vocab":{json.dumps(stand_ins)[:-1]},', 1)
        if self._byte_level and not self._has_no_merges:
            # Where merges come in the order of their ids, gigatoken ranks them by id, and so ties two merges that make
            # the same token. The first merge, repeated at the end, spoils that order and changes nothing else.
            first, _ = json.JSONDecoder().raw_decode(model, model.rindex('"merges":[[') + len('"merges":['))
            model = f"{model[:-2]},{json.dumps(first)}]}}"
        self._backend = None  # Free the old one first.
        try:
            self._backend = load_hf_json(f'{json.dumps(self._settings)[:-1]},"model":{model}}}')
        except Exception as error:
            raise Refused(str(error).splitlines()[0]) from error
        self._bytes_left = RELOAD_BYTES

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray]:
        data, offsets = bytes_of(texts)
        if self._cuts_digits:
            digits = data - np.uint8(ord("0")) < 10
            parts, firsts = cut(data, offsets, np.append(digits, False) | np.append(False, digits))
            ids = self._run(*bytes_of(parts))
            ids = Ragged(ids.values, ids.offsets[firsts])
        else:
            ids = self._run(data, offsets)
        guarded = np.zeros(len(texts), bool) | matches(texts, self._guard)
        if self._missing_bytes:
            guarded |= rows_holding(ids.values >= self._reference.vocab_size, ids.offsets)
        if self._needs_nfc:
            rows = np.flatnonzero(~pc.string_is_ascii(texts).to_numpy(zero_copy_only=False))
            guarded[rows[[not unicodedata.is_normalized("NFC", text) for text in texts.take(rows).to_pylist()]]] = True
        return ids, guarded

    def _run(self, data: np.ndarray, offsets: np.ndarray) -> Ragged:
        import awkward as ak

        if self._bytes_left <= 0:
            self._load()
        self._bytes_left -= len(data)
        characters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
        texts = ak.contents.ListOffsetArray(ak.index.Index64(offsets), characters, parameters={"__array__": "string"})
        assert self._backend is not None
        ids = self._backend.encode_batch(ak.Array(texts), parallel=False).layout
        return Ragged(ids.content.data.view(np.int32), ids.offsets.data)

    @cached_property
    def token_sizes(self) -> np.ndarray | None:  # type: ignore[override]
        if not self._byte_level or self._settings["pre_tokenizer"].get("add_prefix_space"):
            return None
        vocabulary = self._reference.backend.get_vocab(with_added_tokens=False)
        sizes = np.zeros(self._reference.vocab_size + len(self._missing_bytes), np.int64)
        sizes[list(vocabulary.values())] = list(map(len, vocabulary))
        for token in self._settings["added_tokens"]:
            sizes[token["id"]] = len(token["content"].encode())
        return sizes
