"""Four families of processors, each with a tiny model. Only SmolVLM's is published; the others are built from parts."""

import io
from functools import cache

import numpy as np
import soundfile
import tokenizers
import torch
import transformers as hf
from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}PLACE{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(value, format="PNG", **options):
    file = io.BytesIO()
    if isinstance(value, np.ndarray):
        soundfile.write(file, value, options.get("rate", 16_000), format="WAV", subtype="FLOAT")
    else:
        value.save(file, format, **options)
    return file.getvalue()


def tokenizer_with(*tokens, **options):
    """A small byte-level vocabulary, which has the words of the tests' chats."""
    model = tokenizers.ByteLevelBPETokenizer()
    words = ["user\nassistant\nsystem\nYou are a helpful assistant.\nAudio 1\nWhat is it, précisément?\nA pattern."]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *tokens]
    model.train_from_iterator(words, min_frequency=1, show_progress=False, special_tokens=special)
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=model._tokenizer, **roles, **options)


@cache
def smolvlm():
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM)
    processor.image_processor.size = {"longest_edge": 128}
    processor.image_processor.max_image_size = {"longest_edge": 64}
    processor.image_seq_len = 1
    return processor


class _Qwen2VL(hf.Qwen2VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        """A video processor would need torchvision."""


@cache
def qwen2_vl():
    tokenizer = tokenizer_with("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
    template = TEMPLATE.replace("PLACE", "<|vision_start|><|image_pad|><|vision_end|>")
    return _Qwen2VL(hf.Qwen2VLImageProcessorPil(), tokenizer, None, chat_template=template)


@cache
def llava():
    """Its tokenizer adds a start token that the template does not write."""
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    tokenizer = tokenizer_with("<image>", bos_token="<|endoftext|>", add_bos_token=True)
    template = TEMPLATE.replace("PLACE", "<image>\n")
    return hf.LlavaProcessor(images, tokenizer, 16, "default", template, num_additional_image_tokens=1)


@cache
def qwen2_audio():
    tokenizer = tokenizer_with("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    return hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(chunk_length=2), tokenizer)


def tiny_model(processor):
    torch.manual_seed(0)
    text = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": len(processor.tokenizer)}
    text["initializer_range"] = 0.5  # Large weights make any leak between examples show in the loss.
    if isinstance(processor, hf.LlavaProcessor):
        vision = hf.CLIPVisionConfig(**SIZES, image_size=32, patch_size=16)
        config = hf.LlavaConfig(
            vision_config=vision, text_config=hf.LlamaConfig(**text), image_token_index=processor.image_token_id
        )
        return hf.LlavaForConditionalGeneration(config).eval()
    if isinstance(processor, hf.Qwen2AudioProcessor):
        audio = {"d_model": 16, "encoder_ffn_dim": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
        audio |= {"num_mel_bins": 80, "max_source_positions": 100}
        config = hf.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=processor.audio_token_id)
        return hf.Qwen2AudioForConditionalGeneration(config).eval()
    config = hf.AutoConfig.from_pretrained(SMOLVLM)
    config.vision_config.update({**SIZES, "image_size": 64})
    config.text_config.update(text)
    return hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
