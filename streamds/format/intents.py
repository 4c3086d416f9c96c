"""Intents: small files by which a commit and a clean-up that run at once keep out of each other's way.

Each side first writes which files it means to add or remove, and then reads what the other side has written. So at
least one of them sees the other, whatever the timing, and gives way.
"""

import contextlib
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from streamds.format.documents import INDEX, LEDGER, seal, unseal, untrusted
from streamds.format.versions import Index
from streamds.storage import Missing, Store

INTENTS = "intents"  # The folder.
Kind = Literal["commit", "remove"]


class Intent(NamedTuple):
    name: str
    files: list[str]
    version: int = 0  # That a commit tries to create. Once it is taken, the intent protects nothing.
    appended: Mapping[str, tuple[int, list[str]]] = {}  # By split: the position of an append's shards, and their names.
    rows_hash: str | None = None  # Of an append that is shuffled, whose rerun makes other shards of the same rows.

    def has_landed(self, index: Index) -> bool:
        """Whether this is an append whose shards are where it meant to put them."""
        return (
            bool(self.appended)
            and self.version <= index.version
            and all(
                split in index.entries and index.split(split).names()[first : first + len(names)] == names
                for split, (first, names) in self.appended.items()
            )
        )


def write_intent(
    store: Store,
    kind: Kind,
    files: Collection[str],
    version: int = 0,
    appended: Mapping[str, tuple[int, list[str]]] | None = None,
    rows_hash: str | None = None,
) -> str:
    """Returns its name. Whoever wrote it deletes it when the work is done."""
    name = f"{INTENTS}/{uuid.uuid4().hex}.{kind}"
    places = {split: list(place) for split, place in (appended or {}).items()}
    document = {"files": sorted(files), "version": version, "appended": places, "rows_hash": rows_hash}
    store.write(name, seal(document, LEDGER, "An intent"))
    return name


def read_intents(store: Store, kind: Kind) -> Iterator[Intent]:
    for entry in store.list(INTENTS):
        if re.fullmatch(rf"{INTENTS}/[0-9a-f]{{32}}\.{kind}", entry.name):
            with contextlib.suppress(Missing), untrusted(store.locate(entry.name)):  # Missing: its work is done.
                stored = unseal(store.read(entry.name, limit=INDEX.size), LEDGER)
                yield Intent(
                    entry.name, stored["files"], stored["version"], stored["appended"], stored.get("rows_hash")
                )
