"""What gigatoken is given for a tokenizer, and which texts it must not be trusted with.

It ignores settings that it does not know, so it is given only the structures that are listed here.
"""

import dataclasses
import re
from typing import Literal

from streamds.text.engines.engine import Refused
from streamds.text.engines.reference import Reference
from streamds.text.engines.settings import AddedToken, TokenizerSettings, TokenizerStep
from streamds.text.engines.texts import BYTE_CHARACTERS, any_of

BYTE_TOKEN = r"<0x\w\w>"
_DIGITS = {"type": "Digits", "individual_digits": True}
_PREFIX = {"type": "Prepend", "prepend": "▁"}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}

# gigatoken knows Unicode 17 and the reference 16, so they cut differently around these characters.
_NEW_RANGES = (
    "88f c5c cdc 1acf-1aeb 20c1 2b96 a7ce-a7cf a7d2 a7d4 a7f1 fbc3-fbd2 fd90-fd91 fdc8-fdce 10940-10959 10ec5-10efb "
    "11b60-11b67 11db0-11de9 16ea0-16ed3 16ff2-16ff6 187f8-187ff 18d09-18df2 1ccfa-1cef0 1e6c0-1e6ff 1f6d8 1f777-1f77a "
    "1f8d0-1f8d8 1fa54-1fa57 1fa8a 1fa8e 1fac8 1facd 1faea 1faef 1fbfa 2b73a-2b73f 2cea2-2cead 323b0-33479"
)
_NEW_CHARACTERS = "[" + re.sub(r"(\w+) ?", r"\\x{\1}", _NEW_RANGES) + "]"
# With the planes where new scripts go, since RE2's tables are older still.
_OTHER_DIGIT = r"[^\PN0-9]|[\x{10000}-\x{1efff}]"
_MARK = r"[\pM\x{10000}-\x{1efff}]"


@dataclasses.dataclass(frozen=True)
class Setup:
    """How gigatoken is run for one tokenizer. A guard is a pattern for texts that it may get wrong."""

    byte_level: bool
    settings: TokenizerSettings  # What gigatoken reads in place of the tokenizer's own.
    # Where the tokenizer adds a space: before each part between added tokens, or before a text that has none.
    prefix: Literal["parts", "texts"] | None
    cuts_digits: bool = False
    needs_nfc: bool = False
    missing_bytes: tuple[str, ...] = ()
    guard: str = ""
    guard_beyond_ascii: str = ""  # Of single characters.
    guard_if_not_nfc: str = ""
    guard_for_sizes: str = ""


def setup_for(reference: Reference) -> Setup:
    model = reference.backend.model
    if type(model).__name__ != "BPE":
        raise Refused("the model is not BPE")
    if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise Refused("the model has dropout, or marks the parts of words")
    setup = _sentencepiece(reference) if model.byte_fallback else _byte_level(reference)

    tokens, split = reference.settings["added_tokens"], reference.split_special_tokens
    matched = [token for token in tokens if not (split and token["special"])]
    # NFC can make an added token (from a Kelvin sign, say), or join a mark to one, after it should have been matched.
    contents = {token["content"] for token in tokens}
    lasting = {content for content in contents if content.isascii() and not set(content) & set("K;`")}
    # Sizes are checked by their sum, and a prefix can make that too large, so nothing may make it too small.
    uneven = [t["content"] for t in tokens if t["lstrip"] or t["rstrip"] or (t["normalized"] and not setup.byte_level)]
    return dataclasses.replace(
        setup,
        settings=setup.settings | {"added_tokens": matched, "post_processor": None, "decoder": None},
        guard=_either(setup.guard, any_of(_doubtful_tokens(tokens, split, setup.cuts_digits))),
        guard_if_not_nfc=_either(any_of(contents - lasting), f"({any_of(lasting)}){_MARK}" if lasting else ""),
        guard_for_sizes=_either(setup.guard_for_sizes, any_of(uneven)),
    )


def _either(*patterns: str) -> str:
    return "|".join(filter(None, patterns))


def _is_plain_split(step: TokenizerStep) -> bool:
    """gigatoken refuses patterns that it does not know. But it reads "{1,3}+" as possessive, not as a repeat."""
    isolates = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    return isolates and "Regex" in step["pattern"] and "{1,3}+" not in step["pattern"]["Regex"]


def _byte_level(reference: Reference) -> Setup:
    model, normalizers = reference.backend.model, reference.steps("normalizer")
    *before, last = reference.steps("pre_tokenizer") or [TokenizerStep(type="")]
    if last["type"] != "ByteLevel" or any(step["type"] != "NFC" for step in normalizers):
        raise Refused("it is not byte-level, or its normalizer is not NFC")
    spaced_tokens = any(token["content"].startswith(" ") for token in reference.settings["added_tokens"])
    if last["add_prefix_space"] and (before or spaced_tokens):
        raise Refused("its prefix space goes on every piece, or could begin an added token")

    never_merges = reference.source.endswith('"merges":[]}}') and not model.ignore_merges
    cuts_digits = before == [_DIGITS] and last["use_regex"]
    pre_tokenizer: TokenizerStep | None
    if cuts_digits or (not before and (last["use_regex"] or never_merges)):
        pre_tokenizer = last | {"use_regex": True}
    elif before and not last["use_regex"] and all(map(_is_plain_split, before)):
        pre_tokenizer = reference.settings["pre_tokenizer"]
    else:
        raise Refused("its pre-tokenizer is of an unknown kind")
    return Setup(
        byte_level=True,
        # Nearly all text is in NFC already. The reference normalizes the rest, since their Unicode tables differ.
        settings=reference.settings | {"normalizer": None, "pre_tokenizer": pre_tokenizer},
        prefix="texts" if last["add_prefix_space"] else None,
        cuts_digits=cuts_digits,
        needs_nfc=bool(normalizers),
        missing_bytes=tuple(character for character in BYTE_CHARACTERS if model.token_to_id(character) is None),
        guard_beyond_ascii=_either(_NEW_CHARACTERS, _OTHER_DIGIT if cuts_digits else ""),
    )


def _sentencepiece(reference: Reference) -> Setup:
    model, normalizers, steps = reference.backend.model, reference.steps("normalizer"), reference.steps("pre_tokenizer")
    kinds = [step["type"] for step in steps if not step.get("invert")] if len(steps) < 2 else None
    prefix: Literal["parts", "texts"] | None
    if normalizers in ([_SPACES], [_PREFIX, _SPACES]) and (not steps or kinds == ["Split"]):
        prefix = "parts" if _PREFIX in normalizers else None
    elif not normalizers and kinds == ["Metaspace"]:
        prefix = None if steps[0]["prepend_scheme"] == "never" else "texts"
    else:
        raise Refused("it has byte fallback, but not the steps of SentencePiece")
    if model.ignore_merges or re.search(f'"{BYTE_TOKEN}"', reference.source.rpartition('"merges":[')[2]):
        raise Refused("it has byte fallback, and ignores merges or merges bytes")
    missing = [chr(byte) for byte in range(0xF5) if model.token_to_id(f"<0x{byte:02X}>") is None]
    if not "".join(missing).isascii():
        raise Refused("it lacks tokens to fall back on")
    unknown = [character for character in missing if model.token_to_id(character) is None]
    return Setup(False, reference.settings, prefix, guard=any_of(unknown), guard_for_sizes="▁")


def _doubtful_tokens(tokens: list[AddedToken], split_special_tokens: bool, cuts_digits: bool) -> list[str]:
    """The added tokens that gigatoken might match otherwise than the reference does."""
    raw = [token["content"] for token in tokens if not token["normalized"]]
    raw_starts = {content[:end] for content in raw for end in range(1, len(content))}
    any_spaced = any(token["content"] != token["content"].strip() for token in tokens)
    any_ordinary = not all(token["special"] for token in tokens)

    def overlaps_raw(content: str) -> bool:
        return any(content[at:] in raw_starts for at in range(len(content))) or any(other in content for other in raw)

    return [
        token["content"]
        for token in tokens
        if token["single_word"]
        or (token["normalized"] and overlaps_raw(token["content"]))  # The reference matches all raw tokens first.
        or ((token["lstrip"] or token["rstrip"]) and any_spaced)
        or (split_special_tokens and token["special"] and any_ordinary)  # Unmatched, it still hides what it overlaps.
        or (cuts_digits and re.search("[0-9]", token["content"]))
    ]
