"""From whatever a user passes as a tokenizer to a ``Tokenizer``."""

import os
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import get_args

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from streamds.arguments import one_of
from streamds.errors import StreamdsError
from streamds.storage import redact
from streamds.text.engines.texts import BYTE_CHARACTERS
from streamds.text.tokenizers.definition import Definition
from streamds.text.tokenizers.files import ModelFiles, define, define_from_files
from streamds.text.tokenizers.makers import is_makers_name, open_makers
from streamds.text.tokenizers.objects import define_from_object
from streamds.text.tokenizers.tokenizer import EngineChoice, Tokenizer

# Of the tokenizer "bytes", which needs no download. Its ids 0 to 255 are the bytes of UTF-8.
_DECODER_START_ID = 259
_SPECIAL_TOKENS = ["<pad>", "</s>", "<mask>", "<s>", *(f"<extra_id_{n}>" for n in range(100))]  # Ids from 256.
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<s>' + message['role'] + '\\n' + message['content'] + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}{% endif %}"
)


def load_tokenizer(
    spec: object,
    *,
    engine: str = "auto",
    split_special_tokens: bool = False,
    storage_options: Mapping[str, object] | None = None,
) -> Tokenizer:
    """Load a hub name, a path, ``"bytes"``, or a copy of a tokenizer object or of a function.

    >>> load_tokenizer("bytes").decode([72, 105, 257])
    'Hi</s>'
    """
    choice: EngineChoice = one_of("engine", engine, get_args(EngineChoice))
    split_special_tokens = bool(split_special_tokens)
    if isinstance(spec, Tokenizer):
        return spec.with_options(choice, split_special_tokens)
    if isinstance(spec, str) and spec == "bytes":
        return Tokenizer(spec, _define_bytes(split_special_tokens), choice, _DECODER_START_ID)
    if isinstance(spec, str | os.PathLike):
        name = os.fspath(spec)
        if not name:
            raise StreamdsError('tokenizer is an empty string. Give a hub name, a path or "bytes".')
        if is_makers_name(name):
            definition = define_from_object(open_makers(name, storage_options), split_special_tokens)
            return Tokenizer(redact(name), definition, choice, None)
        definition, decoder_start_id = _read_files(name, split_special_tokens, ModelFiles(name).stamp())
        return Tokenizer(name, definition, choice, decoder_start_id)
    # An object is read anew each time, since it may have been changed. Its engine is found again by its contents.
    definition = define_from_object(spec, split_special_tokens)
    model = str(getattr(spec, "name_or_path", "") or "")
    return Tokenizer(model or getattr(spec, "__name__", type(spec).__name__), definition, choice, model or None)


@cache
def _define_bytes(split_special_tokens: bool) -> Definition:
    backend = tokenizers.Tokenizer(models.BPE({character: byte for byte, character in enumerate(BYTE_CHARACTERS)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    backend.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 257)])
    return define(backend, split_special_tokens, {}, {}, _CHAT_TEMPLATE)


@lru_cache(maxsize=16)
def _read_files(name: str, split_special_tokens: bool, stamp: tuple) -> tuple[Definition, int | str | None]:
    """``stamp`` is only part of the cache's key, so that an edited file is read again."""
    files = ModelFiles(name)
    return define_from_files(files, split_special_tokens), files.decoder_start_id()
