"""Bytes at a URL: ranged reads, atomic writes, retries and the disk cache."""

from streamds.storage.store import AlreadyExists, Cache, Entry, Missing, Range, Retry, Store, filesystem, redact

__all__ = ["AlreadyExists", "Cache", "Entry", "Missing", "Range", "Retry", "Store", "filesystem", "redact"]
