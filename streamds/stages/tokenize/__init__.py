"""``tokenize``: text, words and conversations to token ids and labels."""
