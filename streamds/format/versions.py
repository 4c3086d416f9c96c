"""Versions of the index: one file each, and how the newest is found without listing a folder.

A version's file is never deleted, since a slow writer could then create that number again and its commit would be lost.
A version that is removed is replaced by a tombstone: an index with no splits.
"""

import contextlib
import glob
import json
import os
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from streamds.concurrency.threads import CONCURRENCY
from streamds.errors import StreamdsError
from streamds.format.documents import INDEX, TooNew, require, seal, unseal, untrusted
from streamds.format.index import SplitEntry, SplitIndex
from streamds.storage import Damaged, Denied, Entry, Missing, Store

FORMAT = 1
POINTER = "streamds.json"
_HEADER = struct.Struct("<8sQQ")  # The magic, the hash of all that follows it, and the format's version.
_MAGIC = b"STREAMDS"
_PROBES = 3
_MAX_LAG = 1000
_TOMBSTONE_SIZE = 128  # Every tombstone is smaller than this, and every index that has a split is larger.


class NoDataset(Missing):
    """There is no index at a URL. There may be other files."""


class Index(NamedTuple):
    """One version. Each split's entry stays as it was stored until it is asked for."""

    version: int
    entries: dict[str, SplitEntry]
    where: str
    removed: bool = False

    def split(self, name: str) -> SplitIndex:
        with untrusted(self.where):
            return SplitIndex(self.entries[name], self.where)


def version_name(version: int) -> str:
    return f"versions/{version:08d}.index"


def stored_versions(store: Store) -> dict[int, Entry]:
    """Those that have not been removed, oldest first. Needs a store that can list."""
    matches = ((re.fullmatch(r"versions/([0-9]{8,18})\.index", entry.name), entry) for entry in store.list("versions"))
    found = sorted((int(match[1]), entry) for match, entry in matches if match)
    return {number: entry for number, entry in found if entry.size > _TOMBSTONE_SIZE or number == found[-1][0]}


def remove_versions(store: Store, versions: Sequence[int]) -> None:
    """None of them may be the newest."""
    for some in (versions[first : first + CONCURRENCY] for first in range(0, len(versions), CONCURRENCY)):
        for call in [store.start_write(version_name(each), encode_index(each, {}, removed=True)) for each in some]:
            call.result()


def encode_index(version: int, entries: dict[str, SplitEntry], **more: bytes | bool) -> bytes:
    hashed = struct.pack("<Q", FORMAT) + seal({"version": version, "splits": entries} | more, INDEX, "The index")
    return _MAGIC + struct.pack("<Q", xxh3_64_intdigest(hashed)) + hashed


def read_index(store: Store, version: int) -> Index:
    index = _decode(store, version, store.read(version_name(version), limit=INDEX.size, check=_intact))
    if index.removed:
        raise Missing(f"{index.where} was removed by `streamds gc`.")
    return index


def newest_index(store: Store) -> Index | None:
    """None if there is no dataset.

    The pointer is written after the version that it names, so a racing or interrupted commit leaves it behind. Hence
    the versions after it are asked for in the same round trip as its own.
    """
    pointed = _read_pointer(store)
    if (pointed or not store.can_list) and (index := _newest_from(store, pointed or 1)):
        return index
    if store.can_list and (versions := stored_versions(store)) and (index := _newest_from(store, max(versions))):
        return index
    if pointed:
        raise Missing(
            f"{store.locate(POINTER)} names version {pointed}, but {store.locate(version_name(pointed))} is not "
            "there. If the dataset is a copy, the copy is incomplete: copy the whole folder."
        )
    return None


def require_index(store: Store, version: int | None = None) -> Index:
    """That version, or the newest; or an error that says what is there instead."""
    if version is not None:
        try:
            return read_index(store, version)
        except Missing:
            newest = require_index(store).version
            fate = "was removed by `streamds gc`" if version < newest else "does not exist"
            raise Missing(f"Version {version} of {store.url} {fate}. The newest is {newest}.") from None
    index = newest_index(store)
    if index is None:
        raise NoDataset(_explain_absence(store))
    return index


def write_pointer(store: Store, version: int) -> None:
    store.write(POINTER, json.dumps({"version": version, "index": version_name(version)}).encode() + b"\n")


def _read_pointer(store: Store) -> int | None:
    try:  # Where a listing can stand in for it, its absence is not worth confirming.
        data = store.read(POINTER, limit=1 << 16, check=lambda data: bool(_pointed(data)), confirm=not store.can_list)
        return _pointed(data)
    except (Missing, Damaged):
        return None  # It is only a hint.


def _pointed(data: bytes) -> int | None:
    try:
        pointer = json.loads(data)
        version = pointer["version"]
        return version if 0 < version < 10**17 and pointer["index"] == version_name(version) else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _newest_from(store: Store, first: int) -> Index | None:
    version, data = _probe(store, first)
    if data is None:
        return None
    index = _decode(store, version, data)
    if not index.removed:
        return index
    # A version is removed only once a later one exists, so that one has come since it was asked for.
    if later := _newest_from(store, version + 1):
        return later
    raise Missing(f"{index.where} was removed by `streamds gc`, and no later version is there. Is the copy complete?")


def _probe(store: Store, first: int) -> tuple[int, bytes | None]:
    """The last version that can be reached from ``first``."""
    newest, data = 0, None
    for start in range(first, first + _MAX_LAG, _PROBES):
        calls = {
            version: store.start_read(version_name(version), limit=INDEX.size, check=_intact, confirm=version == first)
            for version in range(start, start + _PROBES)
        }
        try:
            for version, call in calls.items():
                try:
                    newest, data = version, call.result()
                except Damaged as error:
                    raise Damaged(f"{error} Restore it from a copy, or delete it to go back one version.") from None
                except (Missing, Denied) as error:  # Stores that forbid listing deny access to what is not there.
                    if version == first and isinstance(error, Denied):
                        raise
        finally:
            for call in calls.values():
                call.cancel()
        if newest != max(calls):
            return newest, data
    raise StreamdsError(f"{store.locate(POINTER)} is over {_MAX_LAG:,} versions behind. `streamds gc` repairs it.")


def _intact(data: bytes) -> bool:
    """Every version of the format, future ones too, starts this way. So damage is never taken for a newer format."""
    return len(data) > _HEADER.size and _HEADER.unpack_from(data)[:2] == (_MAGIC, xxh3_64_intdigest(data[16:]))


def _decode(store: Store, version: int, data: bytes) -> Index:
    where = store.locate(version_name(version))
    with untrusted(where):
        number = _HEADER.unpack_from(data)[2]
        if number != FORMAT:
            raise TooNew(f"{where} is in version {number} of the format")
        document = unseal(memoryview(data)[_HEADER.size :], INDEX)
        require(document["version"] == version, "it belongs to another version")
        entries = document["splits"]
        require(all(type(name) is str and type(entry) is dict for name, entry in entries.items()), "a split is no map")
    return Index(version, entries, where, document.get("removed") is True)


def _explain_absence(store: Store) -> str:
    absent = f"There is no dataset at {store.url}"
    convert = f"To make one of raw files: streamds convert {store.url} DEST, or sds.convert(source, dest)."
    with contextlib.suppress(StreamdsError):
        if store.list("shards"):
            return f"{absent}, only shards: its conversion is still running, or was stopped and must be run again."
    if store.is_local:
        if inner := sorted(glob.glob(f"*/{POINTER}", root_dir=store.url)):
            return f"{absent}, but there is one at {store.locate(os.path.dirname(inner[0]))}."
        if os.path.exists(store.url):
            return f"{absent}: it {'is a file' if os.path.isfile(store.url) else f'has no {POINTER}'}. {convert}"
        if not glob.has_magic(store.url):
            return (
                f"{absent}: no such folder. Check the path. For a dataset of the Hub, write hf://datasets/OWNER/NAME."
            )
    advice = convert if glob.has_magic(store.url) else "Check the address."
    return f"{absent}: {POINTER} was not found there. {advice}"
