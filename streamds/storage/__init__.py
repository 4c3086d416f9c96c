"""Bytes at a URL: ranged reads, atomic writes, retries and the disk cache."""

from streamds.storage.backend import Entry
from streamds.storage.cache import Cache
from streamds.storage.faults import AlreadyExists, Damaged, Denied, Full, Missing
from streamds.storage.filesystems import filesystem
from streamds.storage.ranges import Range
from streamds.storage.redaction import redact
from streamds.storage.retry import Retry
from streamds.storage.store import Store

__all__ = [
    "AlreadyExists",
    "Cache",
    "Damaged",
    "Denied",
    "Entry",
    "Full",
    "Missing",
    "Range",
    "Retry",
    "Store",
    "filesystem",
    "redact",
]
