"""Conversations as text, through a tokenizer's chat template."""
