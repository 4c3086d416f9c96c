"""Garbage collection that also knows of the notes that interrupted conversions leave."""

import time

from streamds.format import collect_garbage
from streamds.format.upkeep import Garbage
from streamds.ingest.tasks import JOURNAL, note_key
from streamds.storage import Store


def collect(store: Store, keep: int, grace: float, dry_run: bool) -> Garbage:
    garbage = collect_garbage(store, keep, grace, dry_run)
    stale = time.time() - grace if grace else float("inf")
    notes = [note for note in store.list(JOURNAL) if len(note_key(note.name)) == 32 and note.modified <= stale]
    names = [note.name for note in notes]
    if not dry_run:
        store.delete(names)
    return garbage._replace(names=garbage.names + names, size=garbage.size + sum(note.size for note in notes))
