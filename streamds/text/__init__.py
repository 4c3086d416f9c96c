"""Text to token ids: loading a tokenizer, and running it fast without changing an id."""

from streamds.text.tokenizers.definition import Slot
from streamds.text.tokenizers.loading import load_tokenizer
from streamds.text.tokenizers.tokenizer import Tokenizer

__all__ = ["Slot", "Tokenizer", "load_tokenizer"]
