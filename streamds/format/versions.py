"""Versions of the index: one immutable file each, and how the newest is found without listing a folder."""

import json
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from streamds.errors import StreamdsError
from streamds.format.documents import MAX_DOCUMENT, TooNew, require, seal, unseal, untrusted
from streamds.format.index import SplitIndex
from streamds.storage import Entry, Missing, Store

FORMAT = 1
POINTER = "streamds.json"
_HEADER = struct.Struct("<8sQQ")
_MAGIC = b"STREAMDS"
_PROBES = 3
_MAX_LAG = 1000


class Index(NamedTuple):
    """One version. Each split's entry stays as it was stored until it is asked for."""

    version: int
    entries: dict[str, dict[str, Any]]
    where: str

    def split(self, name: str) -> SplitIndex:
        with untrusted(self.where):
            return SplitIndex(self.entries[name], self.where)


def version_name(version: int) -> str:
    return f"versions/{version:08d}.index"


def stored_versions(store: Store) -> dict[int, Entry]:
    """Oldest first. Needs a store that can list."""
    matches = ((re.fullmatch(r"versions/([0-9]{8,18})\.index", entry.name), entry) for entry in store.list("versions"))
    return dict(sorted((int(match[1]), entry) for match, entry in matches if match))


def encode_index(version: int, entries: dict[str, dict[str, Any]]) -> bytes:
    frame = seal({"version": version, "splits": entries}, "The index")
    return _HEADER.pack(_MAGIC, FORMAT, xxh3_64_intdigest(frame)) + frame


def read_index(store: Store, version: int) -> Index:
    return _decode(store, version, _fetch(store, version))


def newest_index(store: Store) -> Index | None:
    """None if there is no dataset.

    The pointer is written after the version that it names, so a racing or interrupted commit leaves it behind. Hence
    the versions after it are asked for in the same round trip as its own.
    """
    pointed = _read_pointer(store)
    version, data = _probe(store, pointed or 1)
    if data is None:  # The pointer is lost or false, and the versions near it were cleaned away.
        try:
            version = max(stored_versions(store), default=0)
        except StreamdsError:
            version = 0  # Not every store can list.
        if version:
            return read_index(store, version)
        if pointed:
            raise Missing(
                f"{store.locate(POINTER)} names version {pointed}, but {store.locate(version_name(pointed))} is not "
                "there. If the dataset is a copy, the copy is incomplete: copy the whole folder."
            )
        return None
    return _decode(store, version, data)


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
        raise Missing(_explain_absence(store))
    return index


def write_pointer(store: Store, version: int) -> None:
    store.write(POINTER, json.dumps({"version": version}).encode() + b"\n")


def _read_pointer(store: Store) -> int | None:
    try:
        data = store.read(POINTER, limit=1 << 16)
    except Missing:
        return None
    try:
        version = json.loads(data)["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None  # It is only a hint.
    return version if type(version) is int and 0 < version < 10**17 else None


def _probe(store: Store, first: int) -> tuple[int, bytes | None]:
    """The last version that can be reached from ``first``."""

    def fetch(version: int) -> bytes | None:
        try:
            return _fetch(store, version)
        except Missing:
            return None

    newest, data = 0, None
    with ThreadPoolExecutor(_PROBES, "streamds-index") as threads:
        for start in range(first, first + _MAX_LAG, _PROBES):
            versions = range(start, start + _PROBES)
            for version, found in zip(versions, threads.map(fetch, versions), strict=True):
                if found is not None:
                    newest, data = version, found
            if newest != versions[-1] or not (data and data.startswith(_MAGIC)):
                return newest, data
    raise StreamdsError(f"{store.locate(POINTER)} is over {_MAX_LAG:,} versions behind. `streamds gc` repairs it.")


def _fetch(store: Store, version: int) -> bytes:
    return store.read(version_name(version), limit=MAX_DOCUMENT)


def _decode(store: Store, version: int, data: bytes) -> Index:
    where = store.locate(version_name(version))
    with untrusted(where):
        require(data.startswith(_MAGIC) and len(data) > _HEADER.size, "it is not an index")
        _, number, hashed = _HEADER.unpack_from(data)
        if number > FORMAT:
            raise TooNew(f"{where} is in version {number} of the format")
        frame = memoryview(data)[_HEADER.size :]
        require(number == FORMAT and xxh3_64_intdigest(frame) == hashed, "its hash does not match")
        document = unseal(frame)
        require(document["version"] == version, "it belongs to another version")
        entries = document["splits"]
        require(all(type(name) is str and type(entry) is dict for name, entry in entries.items()), "a split is no map")
    return Index(version, entries, where)


def _explain_absence(store: Store) -> str:
    absent = f"There is no dataset at {store.url}"
    convert = f"Raw files must be converted first: streamds convert {store.url} DEST, or sds.convert(source, dest)."
    try:
        names = [entry.name for entry in store.list()]
    except StreamdsError:
        names = []
    if inner := [name.removesuffix(f"/{POINTER}") for name in names if name.endswith(f"/{POINTER}")]:
        return f"{absent}, but there is one at {store.locate(min(inner))}."
    if any(name.startswith("shards/") for name in names):
        return f"{absent}, only shards: its conversion is still running, or was stopped and must be run again."
    if names or re.search(r"\.\w{2,8}$|\*", store.url):
        return f"{absent}: it has no {POINTER}. {convert}"
    return f"{absent}: {POINTER} was not found there. Check the path. {convert}"
