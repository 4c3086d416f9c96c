"""A tokenizer from a ``tokenizers`` or ``transformers`` object: that object's ids, as it is now."""

import copy
import json
from functools import partial
from typing import TYPE_CHECKING

import tokenizers
import xxhash

from streamds.errors import StreamdsError
from streamds.text.engines.probes import AWKWARD_TEXTS
from streamds.text.engines.python import Transformers
from streamds.text.tokenizers.definition import STAND_INS, Definition, Layouts, Slot, layouts_of, pickled, slots_of
from streamds.text.tokenizers.files import define, source_of
from streamds.text.tokenizers.makers import define_from_maker

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def define_from_object(spec: object, split_special_tokens: bool) -> Definition:
    if isinstance(spec, tokenizers.implementations.BaseTokenizer):
        spec = spec._tokenizer
    if isinstance(spec, tokenizers.Tokenizer):
        return define(spec, split_special_tokens or spec.encode_special_tokens, {}, {}, None)
    if definition := define_from_maker(spec, split_special_tokens):
        return definition
    if not hasattr(spec, "special_tokens_map"):  # transformers is optional and slow to import, so no isinstance.
        hint = " Only tokenize takes a processor. For text alone, pass its .tokenizer."
        raise StreamdsError(
            'tokenizer must be a hub name, a path, "bytes", a function from text to ids, or an object of tokenizers, '
            f"transformers, sentencepiece, tiktoken or mistral-common, not {type(spec).__name__}."
            + (hint if hasattr(spec, "tokenizer") else "")
        )
    return _define_from_transformers(spec, split_special_tokens)


def _define_from_transformers(spec: "PreTrainedTokenizerBase", split_special_tokens: bool) -> Definition:
    backend = getattr(spec, "backend_tokenizer", None)
    in_rust = isinstance(backend, tokenizers.Tokenizer)
    target_layouts: Layouts | str
    try:  # Translation tokenizers swap their special ids for targets. Like a call, this leaves input mode on.
        getattr(spec, "_switch_to_target_mode", lambda: None)()
        target_layouts = _layouts(spec, in_rust)
    except Exception as error:
        target_layouts = f"its target mode fails with {error!r}; set its tgt_lang"
    getattr(spec, "_switch_to_input_mode", lambda: None)()
    return Definition(
        source=source_of(spec.backend_tokenizer)
        if in_rust
        else pickled(partial(Transformers, spec), type(spec).__name__),
        split_special_tokens=split_special_tokens or bool(getattr(spec, "split_special_tokens", False)),
        special_tokens={role: token for role, token in spec.special_tokens_map.items() if isinstance(token, str)},
        chat_template=copy.copy(getattr(spec, "chat_template", None)),
        uses_type_ids="token_type_ids" in spec.model_input_names,
        layouts=_layouts(spec, in_rust),
        target_layouts=target_layouts,
        summary=None if in_rust else _summary(spec),
        padding_side=getattr(spec, "padding_side", "right"),
        truncation_side=getattr(spec, "truncation_side", "right"),
    )


def _layouts(spec: "PreTrainedTokenizerBase", in_rust: bool) -> Layouts:
    if in_rust:
        return layouts_of(spec.backend_tokenizer.post_processor)

    def slots(*sequences: list[int]) -> tuple[Slot, ...]:
        ids = spec.build_inputs_with_special_tokens(*sequences)
        type_ids = spec.create_token_type_ids_from_sequences(*sequences)
        return slots_of(ids, type_ids if len(type_ids) == len(ids) else [0] * len(ids))

    first, second = STAND_INS
    return Layouts(slots([first]), slots([first], [second]))


def _summary(spec: "PreTrainedTokenizerBase") -> str:
    ids = spec(list(AWKWARD_TEXTS), add_special_tokens=False, verbose=False)["input_ids"]
    facts = [type(spec).__name__, sorted(spec.get_vocab().items()), ids]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())
