"""Setting up the compiled BPE for a tokenizer, if its structure is one of those listed here."""

from streamds.compiled import core
from streamds.text.engines.bpe import Bpe, Nfc
from streamds.text.engines.characters import DIGIT, Characters
from streamds.text.engines.engine import Refused
from streamds.text.engines.reference import Reference
from streamds.text.engines.settings import TokenizerStep
from streamds.text.engines.texts import any_of

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"  # Built into ByteLevel.
_PREFIX = {"type": "Prepend", "prepend": "▁"}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_MARK = r"[\pM\x{10000}-\x{1efff}]"  # With the planes where new scripts go, since RE2's tables are old.


def bpe_for(reference: Reference) -> Bpe:
    model = reference.backend.model
    if type(model).__name__ != "BPE":
        raise Refused("the model is not BPE")
    if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise Refused("the model has dropout, or marks the parts of words")
    is_byte_level = any(step["type"] == "ByteLevel" for step in reference.steps("pre_tokenizer"))
    return _byte_level(reference) if is_byte_level else _sentencepiece(reference)


def _pattern(step: TokenizerStep) -> tuple[str, bool]:
    """What a step cuts by, and whether it drops the rest."""
    if step["type"] == "Digits":
        return DIGIT + ("" if step["individual_digits"] else "+"), False
    drops_rest = step.get("behavior") == "Removed" and step.get("invert", False)
    if step["type"] != "Split" or "Regex" not in step["pattern"] or not (step["behavior"] == "Isolated" or drops_rest):
        raise Refused("its pre-tokenizer is of an unknown kind")
    return step["pattern"]["Regex"], drops_rest


def _byte_level(reference: Reference) -> Bpe:
    takes_whole, normalizers = reference.backend.model.ignore_merges, reference.steps("normalizer")
    *before, last = reference.steps("pre_tokenizer")
    if last["type"] != "ByteLevel" or any(step["type"] != "NFC" for step in normalizers):
        raise Refused("it has steps after ByteLevel, or its normalizer is not NFC")
    patterns = [*map(_pattern, before), *[(_GPT2, False)] * last["use_regex"]]
    if (last["add_prefix_space"] and before) or (takes_whole and not patterns):
        raise Refused("its prefix space goes on every piece, or a whole text may be one token")
    characters = Characters(patterns, checks_nfc=bool(normalizers))
    prefix = core.BARE if last["add_prefix_space"] else core.NO_PREFIX
    encoder = core.Encoder(reference.model_json(), takes_whole=takes_whole, prefix=prefix)
    _add_tokens(encoder, reference, bool(normalizers), space=" ")
    return Bpe(encoder, characters, _nfc(reference) if normalizers else None)


def _nfc(reference: Reference) -> Nfc:
    # NFC can make an added token (from a Kelvin sign, say), or join a mark to one, after it should have been matched.
    contents = {token["content"] for token in reference.settings["added_tokens"]}
    lasting = {content for content in contents if content.isascii() and not set(content) & set("K;`")}
    guards = any_of(contents - lasting), f"({any_of(lasting)}){_MARK}" if lasting else ""
    return Nfc(reference.backend.normalizer.normalize_str, "|".join(filter(None, guards)))


def _sentencepiece(reference: Reference) -> Bpe:
    """The text keeps its spaces, and the tokens get theirs back. So a text that has a "▁" of its own is guarded."""
    normalizers, steps = reference.steps("normalizer"), reference.steps("pre_tokenizer")
    if not reference.backend.model.byte_fallback or reference.backend.model.ignore_merges:
        raise Refused("it is not byte-level, and has no byte fallback or ignores merges")
    never_split = all(step.get("pattern") == _SPACES["pattern"] and not step["invert"] for step in steps)
    if normalizers in ([_SPACES], [_PREFIX, _SPACES]) and never_split:
        prefix, splits = core.EVERY if _PREFIX in normalizers else core.NO_PREFIX, False
    elif not normalizers and [step.get("replacement") for step in steps] == ["▁"]:
        prefixes = {"always": core.BARE, "first": core.FIRST_BARE, "never": core.NO_PREFIX}
        prefix, splits = prefixes[steps[0]["prepend_scheme"]], steps[0]["split"]
    else:
        raise Refused("it has byte fallback, but not the steps of SentencePiece")
    encoder = core.Encoder(reference.model_json(), by_character=True, prefix=prefix)
    _add_tokens(encoder, reference, False, space="▁" if normalizers else " ")
    return Bpe(encoder, Characters([(" [^ ]*", False)] * splits, guarded="▁"))


def _add_tokens(encoder: core.Encoder, reference: Reference, composes: bool, space: str) -> None:
    """``space`` is what the normalizer makes of one."""
    for token in reference.settings["added_tokens"]:
        content, normalized = token["content"], token["normalized"]
        if normalized and reference.steps("normalizer"):
            content = reference.backend.normalizer.normalize_str(content).replace(space, " ")
        strips = core.LSTRIP * token["lstrip"] | core.RSTRIP * token["rstrip"]
        flags = (
            strips
            | core.SKIPPED * (reference.split_special_tokens and token["special"])
            # The core knows no word characters, and would strip spaces that the reference sees as "▁".
            | core.GUARDED * bool(token["single_word"] or (strips and normalized and space != " "))
            | core.COMPOSES * (composes and normalized and not content.isascii())
        )
        encoder.add_token(content.encode(), token["id"], flags, normalized)
