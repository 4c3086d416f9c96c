"""``pack``: rows of one length, made by cutting joined text or by fitting whole examples together."""
