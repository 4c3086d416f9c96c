"""Looking after a dataset: its versions, and what it no longer needs."""

import contextlib
import re
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from streamds.arguments import whole_number
from streamds.errors import StreamdsError, notice
from streamds.format.commit import ledger_name
from streamds.format.documents import untrusted
from streamds.format.intents import INTENTS, Intent, read_intents, write_intent
from streamds.format.versions import (
    Index,
    newest_index,
    read_index,
    remove_versions,
    require_index,
    stored_versions,
    write_pointer,
)
from streamds.storage import Damaged, Full, Missing, Store

GRACE = 24 * 60 * 60.0
# The folder of the journal: a note for each finished section, by which an interrupted conversion goes on. A note is
# called KEY-NUMBER, and a conversion removes its own when it commits.
JOURNAL = "unfinished"
_OURS = re.compile(
    r"(shards|ledgers)/[0-9a-f]{32}\.(arrow|table|ledger)|(shards|ledgers|versions|intents)/[^/]*\.partial"
    rf"|{JOURNAL}/[0-9a-f]{{32}}-.*"
)


class Version(NamedTuple):
    number: int
    modified: float  # Seconds since 1970.
    rows: dict[str, int]  # By split.


class Garbage(NamedTuple):
    names: list[str]
    size: int
    kept: list[int]  # Versions.


def list_versions(store: Store) -> list[Version]:
    """Oldest first. Needs a store that can list."""
    require_index(store)
    versions = []
    for number, entry in stored_versions(store).items():
        index = read_index(store, number)
        versions.append(Version(number, entry.modified, {name: index.split(name).num_rows for name in index.entries}))
    return versions


def collect_garbage(store: Store, keep: int = 1, grace: float = GRACE, dry_run: bool = False) -> Garbage:
    """Remove all but the newest ``keep`` versions, and the files that no kept version needs.

    A version that was the newest in the last ``grace`` seconds stays too, since a running job may have opened it. So
    does a file of that age which no version accounts for, as it may belong to a conversion in progress. Files that
    streamds did not write, indexed Parquet among them, are never removed.
    """
    keep = whole_number("keep", keep, 1)
    if not grace >= 0:
        raise StreamdsError(f"grace must be 0 seconds or more, not {grace!r}.")
    # Files are listed before versions, so that whatever is committed in between is seen to be needed.
    files = [entry for folder in ("shards", "ledgers", "versions", INTENTS, JOURNAL) for entry in store.list(folder)]
    files = [entry for entry in files if _OURS.fullmatch(entry.name)]
    versions = stored_versions(store)
    if not versions and not files:
        require_index(store)
    stale = time.time() - grace if grace else float("inf")
    replaced = [number for number, following in pairwise(versions) if versions[following].modified <= stale]
    dropped = sorted(set(replaced) - set(list(versions)[-keep:]))
    kept = sorted(versions.keys() - set(dropped))
    needed = {name for number in kept for name in _files_of(read_index(store, number))}
    last_needed: dict[str, float] = {}
    for number in dropped:
        with contextlib.suppress(Damaged, Missing):
            last_needed |= dict.fromkeys(_files_of(read_index(store, number)), versions[number].modified)
    unneeded = [
        entry
        for entry in files
        if entry.name not in needed and entry.modified <= max(stale, last_needed.get(entry.name, stale))
    ]
    if not dry_run:
        spent = _spent_intents(store)
        # Files go first, since all that follows needs room on the disk.
        removed = remove_unneeded(store, {entry.name for entry in unneeded}, max(versions, default=0))
        unneeded = [entry for entry in unneeded if entry.name in removed]
        store.delete(spent)
        try:
            if kept:
                write_pointer(store, kept[-1])
            remove_versions(store, dropped)
        except Full as error:
            notice(f"The old versions' rows are removed, but they are still listed. {error}")
    garbage = [*(versions[number] for number in dropped), *unneeded]
    return Garbage([entry.name for entry in garbage], sum(entry.size for entry in garbage), kept)


def remove_unneeded(store: Store, names: set[str], after: int = 0) -> set[str]:
    """Remove those files that neither a version later than ``after`` nor a commit under way needs, and return them."""
    if not names:
        return names
    own = []
    with contextlib.suppress(Full):  # Then nothing can be committed either.
        own.append(write_intent(store, "remove", Intent(sorted(names))))
    try:
        # In this order, since a commit deletes its intent only after it has created its version.
        commits, versions = read_intents(store, "commit").values(), stored_versions(store)
        needed = {name for commit in commits if commit.version > max(versions, default=0) for name in commit.files}
        for number in versions:
            if number > after:
                needed.update(_files_of(read_index(store, number)))
        store.delete(sorted(names - needed))
    finally:
        store.delete(own)
    return names - needed


def _spent_intents(store: Store) -> list[str]:
    """Those that killed processes left. That of an append which landed stays, for its rerun to find."""
    spent = list(read_intents(store, "remove"))
    if (commits := read_intents(store, "commit")) and (newest := newest_index(store)):
        spent += [name for name, it in commits.items() if it.version <= newest.version and not it.has_landed(newest)]
    return spent


def _files_of(index: Index) -> Iterator[str]:
    for name, entry in index.entries.items():
        yield from index.split(name).names()
        with untrusted(index.where):
            yield ledger_name(entry)
