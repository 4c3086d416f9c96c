"""A tokenizer from a ``tokenizers`` or ``transformers`` object: that object's ids, as it is now."""

import copy
from typing import Any

import tokenizers

from streamds.errors import StreamdsError
from streamds.text.definition import Definition, Layouts, layouts_of
from streamds.text.files import define, source_of


def define_from_object(spec: Any, split_special_tokens: bool) -> Definition:
    if isinstance(spec, tokenizers.implementations.BaseTokenizer):
        spec = spec._tokenizer
    if isinstance(spec, tokenizers.Tokenizer):
        return define(spec, split_special_tokens or spec.encode_special_tokens, {}, {}, None)
    if not hasattr(spec, "special_tokens_map"):
        hint = " Pass its .tokenizer." if hasattr(spec, "tokenizer") else ""
        raise StreamdsError(
            'tokenizer must be a hub name, a path, "bytes", or a tokenizers or transformers tokenizer, '
            f"not {type(spec).__name__}.{hint}"
        )
    backend = getattr(spec, "backend_tokenizer", None)
    if not isinstance(backend, tokenizers.Tokenizer):
        raise StreamdsError(f"{type(spec).__name__} has no tokenizers backend.")
    layouts, target_layouts = _both_modes(spec)
    return Definition(
        source=source_of(backend),
        split_special_tokens=split_special_tokens or bool(getattr(spec, "split_special_tokens", False)),
        special_tokens={role: token for role, token in spec.special_tokens_map.items() if isinstance(token, str)},
        chat_template=copy.copy(getattr(spec, "chat_template", None)),
        uses_type_ids="token_type_ids" in spec.model_input_names,
        layouts=layouts,
        target_layouts=target_layouts,
    )


def _both_modes(spec: Any) -> tuple[Layouts, Layouts | str]:
    """Translation tokenizers swap their post-processor for targets. Like a call, this leaves input mode on."""
    targets: Layouts | str
    try:
        getattr(spec, "_switch_to_target_mode", lambda: None)()
        targets = layouts_of(spec.backend_tokenizer.post_processor)
    except Exception as error:
        targets = f"its target mode fails with {error!r}; set its tgt_lang"
    getattr(spec, "_switch_to_input_mode", lambda: None)()
    return layouts_of(spec.backend_tokenizer.post_processor), targets
