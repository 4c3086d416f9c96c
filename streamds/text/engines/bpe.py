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

from streamds.format.ragged import Ragged
from streamds.text.engines.engine import Engine, Refused
from streamds.text.engines.reference import Reference
from streamds.text.engines.texts import BYTE_CHARACTERS, any_of, bytes_of, cut, matches, rows_holding, with_rows

# gigatoken remembers every word it has met and has no way to forget, so it is loaded afresh after this much text.
RELOAD_BYTES = 128 << 20

_DIGITS = {"type": "Digits", "individual_digits": True}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_PREFIX = {"type": "Prepend", "prepend": "▁"}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_BYTE_TOKEN = re.compile(r'"<0x\w\w>"')
# gigatoken knows Unicode 17 and the reference 16, so they cut differently around these. tools/check_engines.py finds them.
_NEW_RANGES = (
    "88f c5c cdc 1acf-1aeb 20c1 2b96 a7ce-a7cf a7d2 a7d4 a7f1 fbc3-fbd2 fd90-fd91 fdc8-fdce 10940-10959 10ec5-10efb "
    "11b60-11b67 11db0-11de9 16ea0-16ed3 16ff2-16ff6 187f8-187ff 18d09-18df2 1ccfa-1cef0 1e6c0-1e6ff 1f6d8 1f777-1f77a "
    "1f8d0-1f8d8 1fa54-1fa57 1fa8a 1fa8e 1fac8 1facd 1faea 1faef 1fbfa 2b73a-2b73f 2cea2-2cead 323b0-33479"
)
_NEW_CHARACTERS = "[" + re.sub(r"(\w+) ?", r"\\x{\1}", _NEW_RANGES) + "]"
_MARK = r"[\pM\x{800}-\x{8ff}\x{10000}-\x{1efff}]"
_OTHER_DIGITS = r"[^\PN0-9]|[\x{10000}-\x{1efff}]"  # RE2 does not know the digits of the newest scripts.


def _is_plain_split(step: dict[str, Any]) -> bool:
    """gigatoken refuses patterns that it does not know. But it reads "{1,3}+" as possessive, not as a repeat."""
    isolates = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    return isolates and "Regex" in step["pattern"] and "{1,3}+" not in step["pattern"]["Regex"]


def _is_nfc(text: str) -> bool:
    return unicodedata.is_normalized("NFC", text)


def _sentencepiece_size(token: str) -> int:
    return 1 if _BYTE_TOKEN.fullmatch(f'"{token}"') else len(token.replace("▁", " ").encode())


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
        self._odd_characters = ""  # A guard like the others, but one that no ASCII matches.
        self._missing_bytes: list[str] = []
        self._cuts_digits = self._needs_nfc = False
        self._prefix = ""  # Where the tokenizer puts a space of its own.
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
        # Nearly all text is in NFC already. The reference normalizes the rest, since their Unicode tables differ.
        self._needs_nfc = bool(normalizers)
        self._settings["normalizer"] = None

        *before, last = self._reference.steps("pre_tokenizer") or [{"type": None}]
        if last["type"] != "ByteLevel" or (before and last["add_prefix_space"]):
            raise Refused("it is not byte-level")
        if last["add_prefix_space"] and any(token["content"][0] == " " for token in self._settings["added_tokens"]):
            raise Refused("its prefix space could begin an added token")
        self._prefix = "unless there" if last["add_prefix_space"] else ""
        if not before and (last["use_regex"] or self._has_no_merges):
            self._settings["pre_tokenizer"] = last | {"use_regex": True}
        elif before == [_DIGITS] and last["use_regex"]:
            self._cuts_digits = True
            self._settings["pre_tokenizer"] = last
        elif not before or last["use_regex"] or not all(map(_is_plain_split, before)):
            raise Refused("its pre-tokenizer is of an unknown kind")
        self._odd_characters = f"{_NEW_CHARACTERS}|{_OTHER_DIGITS}" if self._cuts_digits else _NEW_CHARACTERS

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
        if _PREFIX in normalizers:
            self._prefix = "each part"
        elif kinds == ["Metaspace"] and steps[0]["prepend_scheme"] != "never":
            self._prefix = "unless there"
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

        # Some tokens are matched before NFC, which can make one (of a Kelvin sign, say) or join a mark to one.
        contents = [token["content"] for token in tokens]
        lasting = {content for content in contents if content.isascii() and not set(content) & set("K;`")}
        marked = [any_of(set(contents) - lasting), lasting and f"({any_of(lasting)})" + _MARK]
        self._fragile = "|".join(filter(None, marked))

        # With a prefix, tokens can be longer than their text, so nothing else may make them shorter or longer.
        uneven = [
            t["content"] for t in tokens if t["lstrip"] or t["rstrip"] or (t["normalized"] and not self._byte_level)
        ]
        self._misleading = any_of([*uneven, *([] if self._byte_level else ["▁"])])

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
        ids, guarded, unnormalized = self._encode_as_they_are(texts)
        if len(unnormalized):
            originals = texts.take(unnormalized)
            normalize = self._reference.backend.normalizer.normalize_str
            forms = pa.array(map(normalize, originals.to_pylist()), pa.large_string())
            more, still_guarded, _ = self._encode_as_they_are(forms)
            guarded[unnormalized] = still_guarded | matches(originals, self._fragile) | matches(forms, self._fragile)
            ids = with_rows(ids, unnormalized, more)
        return ids, guarded

    def encode_with_sizes(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray, np.ndarray]:
        ids, guarded, unnormalized = self._encode_as_they_are(texts)
        guarded[unnormalized] = True
        guarded |= matches(texts, self._misleading)
        sizes = self._token_sizes[ids.values]
        # A prefix space is in the first token and not in the text.
        filled = ids.lengths > 0
        firsts, (data, offsets) = ids.offsets[:-1][filled], bytes_of(texts)
        if self._prefix == "each part":
            added = np.isin(ids.values, [token["id"] for token in self._settings["added_tokens"]])
            opens = np.append(False, added[:-1])
            opens[firsts] = True
            sizes -= opens & ~added
        elif self._prefix == "unless there":
            added = np.isin(ids.values[firsts], [token["id"] for token in self._settings["added_tokens"]])
            sizes[firsts] -= ~added & (data[offsets[:-1][filled]] != ord(" "))
        return ids, guarded, sizes

    def _encode_as_they_are(self, texts: pa.LargeStringArray) -> tuple[Ragged, np.ndarray, np.ndarray]:
        """The ids, the guarded texts, and the rows that the normalizer may change."""
        data, offsets = bytes_of(texts)
        if self._cuts_digits:
            digits = data - np.uint8(ord("0")) < 10
            parts, firsts = cut(data, offsets, np.append(digits, False) | np.append(False, digits))
            ids = self._run(*bytes_of(parts))
            ids = Ragged(ids.values, ids.offsets[firsts])
        else:
            ids = self._run(data, offsets)
        guarded = matches(texts, self._guard)
        if self._missing_bytes:
            guarded |= rows_holding(ids.values >= self._reference.vocab_size, ids.offsets)

        # In most text little is beyond ASCII, and one look at that clears all the rows.
        beyond_ascii = pa.array([data[data > 0x7F].tobytes()], pa.large_string())
        if matches(beyond_ascii, self._odd_characters)[0]:
            guarded |= matches(texts, self._odd_characters)
        unnormalized = []
        if self._needs_nfc and (matches(beyond_ascii, r"\pM")[0] or not _is_nfc(beyond_ascii[0].as_py())):
            unnormalized = [row for row, text in enumerate(texts.to_pylist()) if not _is_nfc(text)]
        return ids, guarded, np.array(unnormalized, np.int64)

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
    def _token_sizes(self) -> np.ndarray:
        """The bytes of text that each id stands for."""
        vocabulary = self._reference.backend.get_vocab(with_added_tokens=False)
        sizes = np.zeros(self._reference.vocab_size + len(self._missing_bytes), np.int64)
        sizes[list(vocabulary.values())] = list(map(len if self._byte_level else _sentencepiece_size, vocabulary))
        for token in self._settings["added_tokens"]:
            sizes[token["id"]] = len(token["content"].encode())
        return sizes
