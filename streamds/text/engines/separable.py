"""Whether a tokenizer's steps let each word be encoded alone."""

from typing import Any

from streamds.text.engines.engine import Refused
from streamds.text.engines.reference import Reference

_DROP_WHITESPACE = ("BertPreTokenizer", "WhitespaceSplit", "Whitespace")
# Each of these maps a character, or one with its marks, without a look at the rest.
_BY_CHARACTER = ("BertNormalizer", "Precompiled", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt")
_SPACE_RUNS = ({"Regex": " {2,}"}, {"Regex": r"\s+"})


def _cuts_before_spaces(steps: list[dict[str, Any]]) -> bool:
    """Whether a pre-tokenizer that keeps spaces starts a piece at each one that follows a word."""
    for step in steps:
        if step["type"] in ("Metaspace", "ByteLevel"):
            return step.get("split", step.get("use_regex"))
        if step["type"] != "Digits" and (step["type"], step.get("behavior")) != ("Punctuation", "Isolated"):
            break
    return False


def _stays_within_words(step: dict[str, Any], drops_whitespace: bool, space: str) -> bool:
    if step["type"] == "Strip":
        return drops_whitespace or not step["strip_left"]
    if step["type"] == "Replace":
        if step["pattern"] in _SPACE_RUNS:
            return step["content"] == " " or (step["content"] == space and not drops_whitespace)
        literal = step["pattern"].get("String", "")
        return bool(literal) and not any(character.isspace() or character == space for character in literal)
    return step["type"] in _BY_CHARACTER


def treatment_of_spaces(reference: Reference) -> tuple[bool, str]:
    """Whether whitespace is dropped, and the character that spells a space. Refuses if words affect each other."""
    steps = reference.steps("pre_tokenizer")
    drops_whitespace = bool(steps) and steps[0]["type"] in _DROP_WHITESPACE
    space = next((step["replacement"] for step in steps if step["type"] == "Metaspace"), " ")
    if getattr(reference.backend.model, "dropout", None):
        raise Refused("the model has dropout")
    if not (drops_whitespace or _cuts_before_spaces(steps)):
        raise Refused("its pre-tokenizer is not known to cut at spaces")
    if not all(_stays_within_words(step, drops_whitespace, space) for step in reference.steps("normalizer")):
        raise Refused("its normalizer may look across words")
    return drops_whitespace, space
