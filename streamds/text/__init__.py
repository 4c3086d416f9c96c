"""Text to token ids: loading a tokenizer, and running it fast without changing an id."""

from streamds.text.definition import Piece
from streamds.text.loading import load_tokenizer
from streamds.text.tokenizer import Tokenizer

__all__ = ["Piece", "Tokenizer", "load_tokenizer"]
