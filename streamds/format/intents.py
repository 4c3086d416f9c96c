"""Intents: small files by which a commit and a clean-up that run at once keep out of each other's way.

Each side first writes which files it means to add or remove, and then reads what the other side has written. So at
least one of them sees the other, whatever the timing, and gives way.
"""

import contextlib
import re
import uuid
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from streamds.format.documents import INDEX, LEDGER, seal, unseal, untrusted
from streamds.format.versions import Index
from streamds.storage import Missing, Store

INTENTS = "intents"  # The folder.
Kind = Literal["commit", "remove"]


class Intent(NamedTuple):
    files: list[str]
    version: int = 0  # That a commit tries to create. Once it is taken, the intent protects nothing.
    appended: Mapping[str, Any] = {}  # By split: the position of an append's shards, and a list of their names.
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


def write_intent(store: Store, kind: Kind, intent: Intent) -> str:
    """Returns its name. Whoever wrote it deletes it when the work is done."""
    name = f"{INTENTS}/{uuid.uuid4().hex}.{kind}"
    store.write(name, seal(intent._asdict(), LEDGER, "An intent"))
    return name


def read_intents(store: Store, kind: Kind) -> dict[str, Intent]:
    """By their names."""
    intents = {}
    for name, _, _ in store.list(INTENTS):
        if re.fullmatch(rf"{INTENTS}/[0-9a-f]{{32}}\.{kind}", name):
            with contextlib.suppress(Missing), untrusted(store.locate(name)):  # Missing: its work is done.
                stored = unseal(store.read(name, limit=INDEX.size), LEDGER)
                intents[name] = Intent(stored["files"], stored["version"], stored["appended"], stored.get("rows_hash"))
    return intents
