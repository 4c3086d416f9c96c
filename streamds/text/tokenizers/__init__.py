"""Loading a tokenizer from a name, a folder or an object."""
