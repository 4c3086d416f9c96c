"""Whether a tokenizer's steps let each word be encoded alone."""

from typing import NamedTuple

from streamds.text.engines.engine import Refused
from streamds.text.engines.reference import Reference
from streamds.text.engines.settings import TokenizerStep

# Each of these maps a character, or one with its marks, without a look at the rest.
_BY_CHARACTER = ("BertNormalizer", "Precompiled", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt")
# No pattern is analysed. These are the ones in use that are known to match only whitespace, or never any.
_WHITESPACE_PATTERNS = (" {2,}", " +", r"\s", r"\s+", r"\s{2,}|[\n\r\t]", r"[\n\r\t]", r"\n")
_TRAILING_SPACES = {"type": "Replace", "pattern": {"Regex": r" +\z"}, "content": ""}
_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_CLIP_SPLITS = [
    {"type": "Split", "pattern": {"Regex": start + _CLIP_WORDS}, "behavior": "Removed", "invert": True}
    for start in ("", r"<\|startoftext\|>|<\|endoftext\|>|")
]


class Spacing(NamedTuple):
    """What a tokenizer does with whitespace."""

    ignored: bool  # Whether all whitespace between two words does the same: it parts them, and is dropped.
    stripped: bool  # Whether some is taken off the ends of a text.
    character: str  # What spells a space for the model.


def _cuts_before_spaces(steps: list[TokenizerStep]) -> bool:
    """Whether a pre-tokenizer starts a piece at each space that follows a word."""
    for step in steps:
        if step["type"] in ("Metaspace", "ByteLevel"):
            return bool(step.get("split", step.get("use_regex")))
        isolates = step["type"] == "Punctuation" and step["behavior"] in ("Isolated", "Contiguous")
        if not isolates and step["type"] not in ("Digits", "WhitespaceSplit"):
            break
    return False


def _stays_within_words(step: TokenizerStep, spacing: Spacing) -> bool:
    if step["type"] == "Strip":
        return spacing.ignored or not step["strip_left"]
    if step["type"] != "Replace":
        return step["type"] in _BY_CHARACTER
    if step["pattern"].get("Regex") in _WHITESPACE_PATTERNS:
        return step["content"] in (" ", spacing.character)
    literal = step["pattern"].get("String", " ")
    return step == _TRAILING_SPACES or (literal.split() == [literal] and spacing.character not in literal)


def spacing_of(reference: Reference) -> Spacing:
    """How a tokenizer treats whitespace. Refuses one whose words may affect each other."""
    normalizers, steps = reference.steps("normalizer"), reference.steps("pre_tokenizer")
    first = steps[0] if steps else TokenizerStep(type="")
    character = next((step["replacement"] for step in steps if step["type"] == "Metaspace"), " ")
    drops = first["type"] in ("BertPreTokenizer", "WhitespaceSplit", "Whitespace") or first in _CLIP_SPLITS
    # mBART spells a run of spaces before it drops the single ones.
    spells = character != " " and any(step.get("content") == character for step in normalizers)
    stripped = any(step["type"] == "Strip" or step == _TRAILING_SPACES for step in normalizers)
    spacing = Spacing(drops and not spells, stripped, character)
    if getattr(reference.backend.model, "dropout", None):
        raise Refused("the model has dropout")
    if not (spacing.ignored or _cuts_before_spaces(steps)):
        raise Refused("its pre-tokenizer is not known to cut at spaces")
    if not all(_stays_within_words(step, spacing) for step in normalizers):
        raise Refused("its normalizer may look across words")
    return spacing
