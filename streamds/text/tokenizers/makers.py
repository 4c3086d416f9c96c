"""A tokenizer from its maker's own file or object, or from a function. Nothing is converted, so the ids are theirs."""

import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import xxhash

from streamds.errors import StreamdsError, needs_extra
from streamds.storage import redact
from streamds.text.engines.makers import SentencePiece, Tiktoken
from streamds.text.engines.probes import AWKWARD_TEXTS
from streamds.text.engines.python import Function
from streamds.text.templates.files import read_bytes
from streamds.text.tokenizers.definition import STAND_INS, Definition, Layouts, pickled, slots_of
from streamds.text.tokenizers.files import CUSTOMARY

_NAME = re.compile(r"^tiktoken:(?P<tiktoken>\w+)$|(\.model(\.v\w+)?|(?P<mistral>tekken(_\d+)?\.json))(\?.*)?$")


def is_makers_name(name: str) -> bool:
    return bool(_NAME.search(name)) and not os.path.isdir(name)


def open_makers(name: str, storage_options: Mapping[str, object] | None) -> object:
    """The maker's own object, for a name of which ``is_makers_name`` holds."""
    found = _NAME.search(name)
    assert found
    kind = next((group for group in ("tiktoken", "mistral") if found[group]), "sentencepiece")
    data = b"" if found["tiktoken"] else read_bytes(name, storage_options, "tokenizer")
    try:
        if found["tiktoken"]:
            import tiktoken

            return tiktoken.get_encoding(found["tiktoken"])
        if found["mistral"]:
            from mistral_common.tokens.tokenizers.tekken import Tekkenizer

            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "tekken.json")).write_bytes(data)
                return Tekkenizer.from_file(path)
        from sentencepiece import SentencePieceProcessor

        return SentencePieceProcessor(model_proto=data or b"empty")
    except ImportError:
        raise StreamdsError(needs_extra(f"The tokenizer {redact(name)!r}", kind)) from None
    except Exception as error:
        problem = f"{redact(name)!r} cannot be loaded as a {kind} tokenizer: {error!r:.200}."
        if data.startswith(b"IQ== 0"):
            problem += " It holds tiktoken's ranks, as Llama 3's does. Pass its tiktoken.Encoding."
        raise StreamdsError(problem) from error


def define_from_maker(spec: Any, split_special_tokens: bool) -> Definition | None:
    """None for an object of another kind. The packages are optional, so their objects are known by attribute."""
    around = [STAND_INS[0]]  # The ids that the object puts around a text, if it is called with no option.
    names: dict[str, int] = {}  # Of its special tokens.
    if type(spec).__name__ == "MistralCommonBackend":
        around, spec = spec.build_inputs_with_special_tokens(around), spec.tokenizer
    if hasattr(spec, "instruct_tokenizer"):
        spec = spec.instruct_tokenizer.tokenizer
    # Those of mistral-common wrap one of the other two.
    model: Any = getattr(spec, "_model", None) if hasattr(spec, "n_words") else spec
    if hasattr(model, "serialized_model_proto"):
        make: partial[Any] = partial(SentencePiece, model.serialized_model_proto())
        contents, roles = make.args, {role: getattr(model, f"{role}_id")() for role in ("bos", "eos", "pad", "unk")}
        special = {f"{role}_token": model.id_to_piece(id) for role, id in roles.items() if id >= 0}
        names = {model.id_to_piece(id): id for id in roles.values() if id >= 0}
        ends = model.encode("", out_type=int)
        start, end = ([id] * (id in ends) for id in (roles["bos"], roles["eos"]))
        own, around = make(), [*start, *around, *end]
        if any(model.encode(text, out_type=int) != [*start, *own.ids_of(text), *end] for text in AWKWARD_TEXTS):
            raise StreamdsError(
                "This SentencePiece processor samples, reverses or has other settings that its model lacks. Pass a "
                "processor without them, or call this one yourself in map."
            )
    elif hasattr(model, "_mergeable_ranks"):
        shift = 0 if model is spec else spec.num_special_tokens  # Tekken's special tokens come first.
        names = {spec.id_to_piece(id): id for id in range(shift)} | model._special_tokens
        ranks = {token: rank + shift for token, rank in model._mergeable_ranks.items()}
        make = partial(Tiktoken, model._pat_str, ranks, names, model is spec)
        contents = model._pat_str, sorted(ranks.items()), sorted(names.items())
        special = {role: name for role, usual in CUSTOMARY.items() for name in usual[::-1] if name in names}
    elif callable(spec) and not any(hasattr(spec, name) for name in ("special_tokens_map", "tokenizer", "__mro__")):
        make, special, function, contents = partial(Function, spec), {}, Function(spec), ()
        for text in AWKWARD_TEXTS:  # Its code may be moved or renamed, so it is known by what it gives.
            with suppress(StreamdsError):
                contents += (function.ids_of(text),)
    else:
        return None
    # A decoder learns to stop only from an end token.
    ended = list(dict.fromkeys([*around, names[special["eos_token"]]])) if "eos_token" in special else around
    layouts, targets = (Layouts(slots_of(ids, [0] * len(ids)), ()) for ids in (around, ended))
    summary = xxhash.xxh3_128_hexdigest(msgpack.packb(contents))
    source = pickled(make, type(spec).__name__)
    return Definition(source, split_special_tokens, special, None, False, layouts, targets, summary, is_makers=True)
