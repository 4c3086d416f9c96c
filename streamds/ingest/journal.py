"""The journal: a note in the dataset for each finished section, by which an interrupted conversion goes on."""

import time

from streamds.format import collect_garbage
from streamds.format.upkeep import Garbage
from streamds.storage import Store

JOURNAL = "unfinished"  # The folder of the notes. A conversion removes its own when it commits.


def note_key(name: str) -> str:
    """A note is called ``unfinished/KEY-NUMBER``."""
    return name.removeprefix(f"{JOURNAL}/").partition("-")[0]


def collect(store: Store, keep: int, grace: float, dry_run: bool) -> Garbage:
    """``collect_garbage``, which also removes the notes of conversions that were given up."""
    garbage = collect_garbage(store, keep, grace, dry_run)
    stale = time.time() - grace if grace else float("inf")
    notes = [note for note in store.list(JOURNAL) if len(note_key(note.name)) == 32 and note.modified <= stale]
    names = [note.name for note in notes]
    if not dry_run:
        store.delete(names)
    return garbage._replace(names=garbage.names + names, size=garbage.size + sum(note.size for note in notes))
