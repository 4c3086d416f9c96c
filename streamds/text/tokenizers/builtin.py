"""The "bytes" tokenizer, which needs no download: ids 0 to 255 are the bytes of UTF-8."""

from functools import cache

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from streamds.text.engines.texts import BYTE_CHARACTERS
from streamds.text.tokenizers.definition import Definition
from streamds.text.tokenizers.files import define

DECODER_START_ID = 259
_SPECIAL_TOKENS = ["<pad>", "</s>", "<mask>", "<s>", *(f"<extra_id_{n}>" for n in range(100))]  # Ids from 256.
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<s>' + message['role'] + '\\n' + message['content'] + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}{% endif %}"
)


@cache
def define_bytes(split_special_tokens: bool) -> Definition:
    backend = tokenizers.Tokenizer(models.BPE({character: byte for byte, character in enumerate(BYTE_CHARACTERS)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    backend.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 257)])
    return define(backend, split_special_tokens, {}, {}, _CHAT_TEMPLATE)
