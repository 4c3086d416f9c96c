"""The manifest: what a dataset remembers of its source files, and so which of them a sync can leave alone."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypedDict

import numpy as np
import pyarrow as pa

from streamds.errors import StreamdsError
from streamds.format import IDENTITY, Contents, Shard, identities
from streamds.ingest.conversion import Conversion
from streamds.ingest.data_files import find_data
from streamds.ingest.file_tasks import fingerprint
from streamds.ingest.finding import location_of
from streamds.ingest.progress import ProgressBar
from streamds.ingest.readers.base import MIB, Findings, Reader, Unit, grouped, reader_for
from streamds.ingest.readers.layouts import some
from streamds.ingest.row_writer import RowWriter
from streamds.ingest.settings import Settings
from streamds.storage import filesystem

# A split's metadata has a record of each unit under this key. Each shard has its unit's name, or "" once shuffled.
_UNITS = "units"
_KNOWN_FILES = "Files passed over, since the dataset has their rows already: {}"
_OTHER_OPTIONS = "Files converted again because the options are not the same as before: {}"
# Where over _MANY adjacent files are under _SMALL bytes each, they share shards in bundles of about _BUNDLE bytes.
_MANY, _SMALL, _BUNDLE = 128, MIB, 4 * MIB


class UnitRecord(TypedDict, total=False):
    """What a dataset stores of one unit. The keys are part of the format."""

    stamp: str | None  # Changes when the files do. None if their filesystem cannot tell.
    recipe: str  # See ``Settings.recipe``.
    place: str | None  # A hash of the path or URL that the user gave.
    chosen: bool  # Whether the user chose the split.
    files: int
    bundle: str | None  # The same for all units that share their shards.
    plan: Findings
    shards: int
    columns: list[str]


@dataclass(eq=False)
class SourceEntry:
    """A unit, and the record that the index is to keep of it. The record's plan is the reader's findings."""

    unit: Unit
    reader: Reader
    record: UnitRecord
    is_named: bool = False  # The user named this very file, and not a folder or a glob that holds it.
    old: UnitRecord | None = None  # Its record from before, while its shards are good.
    shards: list[Shard] = field(default_factory=list)


def entries_of(
    units: Iterable[Unit], settings: Settings, place: str | None = None, chosen: bool = False
) -> list[SourceEntry]:
    shared, entries = UnitRecord(recipe=settings.recipe(), place=place, chosen=chosen), []
    for unit in units:
        record = UnitRecord(stamp=stamp_of(unit), files=len(unit.files), plan={}, columns=[]) | shared
        entries.append(SourceEntry(unit, reader_for(unit, settings.reading, record["plan"]), record))
    return entries


def find_entries(conversion: Conversion, split: str | None, paths: Sequence[str]) -> list[SourceEntry]:
    """An entry for each unit under ``paths``. With no ``split``, the names of the files choose one."""
    rejects = conversion.rejects and filesystem(conversion.rejects, conversion.options_for(conversion.rejects))[1]
    settings, location = conversion.settings, location_of(paths, conversion.options_for)
    place = location and fingerprint(location)
    if split is None and place and conversion.mode == "sync":  # Files stay in the split that was chosen for them.
        earlier = [s for s in conversion.destination.splits if (place, True) in _places(conversion, s)]
        split = earlier[0] if len(earlier) == 1 else None
    data = find_data(
        paths,
        conversion.options_for,
        subset=conversion.subset,
        reading=settings.reading,
        split=split,
        default_split=conversion.default_split,
        output=rejects,
        syncing=conversion.mode == "sync",
    )
    conversion.summary.notes += data.notes
    named = {posixpath.basename(path.partition("?")[0]) for path in paths}
    entries = entries_of(data.units, settings, place, split is not None)
    return [replace(entry, is_named=posixpath.basename(entry.unit.name) in named) for entry in entries]


def stamp_of(unit: Unit) -> str | None:
    files = [(file.name, file.size, file.stamp) for file in unit.files]
    return fingerprint(unit.format, unit.details, files) if all(file.stamp for file in unit.files) else None


def is_converted(conversion: Conversion, entries: list[SourceEntry]) -> bool:
    """Whether their splits hold these very files, converted with these options, and nothing else."""
    stored: set[tuple[str, str, str | None, str]] = set()
    for split in {entry.unit.split for entry in entries}:
        contents = conversion.destination.contents(split)
        if contents is None or not all("unit" in shard for shard in contents.shards):
            return False
        records = contents.metadata.get(_UNITS, {}).items()
        stored.update((split, name, record["stamp"], record["recipe"]) for name, record in records)
    return stored == {(e.unit.split, e.unit.name, e.record["stamp"] or "", e.record["recipe"]) for e in entries}


def not_yet_appended(conversion: Conversion, entries: list[SourceEntry]) -> list[SourceEntry]:
    """Those that an append has to add. A unit is known by its stamp or, once it has been converted, by its shards."""
    if conversion.mode != "append":
        return entries
    olds = {split: old for split in conversion.changes if (old := conversion.old(split))}
    stored = {(split, shard.get("unit"), shard["name"]) for split, old in olds.items() for shard in old.shards}
    new = []
    for entry in entries:
        before, record = records_of(conversion, entry.unit.split).get(entry.unit.name), entry.record
        shards = {(entry.unit.split, entry.unit.name, shard["name"]) for shard in entry.shards}
        if (before and record["stamp"] and before["stamp"] == record["stamp"]) or (shards and shards <= stored):
            conversion.counts[_KNOWN_FILES] += record["files"]
            conversion.summary.files_unchanged += record["files"]
        elif before and "shards" in record and before["place"] == record["place"] and not entry.is_named:
            raise StreamdsError(
                f"{entry.unit.name} has changed since its rows were added to {conversion.store.url}, so an append "
                'could add them twice. To replace them, use mode="sync". If all its rows are new, append that file '
                "by its own name."
            )
        else:
            new.append(entry)
    return new


def mark_bundles(entries: list[SourceEntry]) -> None:
    """Marks the runs of small units that are to share their shards.

    A hash of its name says whether a unit ends a run, so that adding or removing one disturbs only its own.
    """
    for (split, small), adjacent in groupby(entries, lambda entry: (entry.unit.split, entry.unit.size < _SMALL)):
        members, run, size = list(adjacent), list[SourceEntry](), 0
        for entry in members:
            run.append(entry)
            size += (weight := max(entry.unit.size, 16 << 10))
            ends = int(fingerprint(entry.unit.name), 16) % _BUNDLE < weight or size >= 4 * _BUNDLE
            if ends or not small or len(members) <= _MANY or entry is members[-1]:
                mark = fingerprint([(split, each.unit.name) for each in run]) if len(run) > 1 else None
                for each in run:
                    each.record["bundle"] = mark
                run, size = [], 0


def records_of(conversion: Conversion, split: str) -> dict[str, UnitRecord]:
    contents = conversion.old(split)
    return contents.metadata.get(_UNITS, {}) if contents else {}


def _places(conversion: Conversion, split: str) -> set[tuple[str | None, bool]]:
    return {(record["place"], record["chosen"]) for record in records_of(conversion, split).values()}


def find_unchanged(conversion: Conversion, entries: list[SourceEntry], chosen: bool) -> None:
    """Finds which units are as they were, and which splits have lost all their files."""
    for entry in entries:
        old, record = records_of(conversion, entry.unit.split).get(entry.unit.name), entry.record
        if old and record["stamp"] and old["stamp"] == record["stamp"]:
            if old["recipe"] != record["recipe"]:
                conversion.counts[_OTHER_OPTIONS] += old["files"]
            elif old.get("bundle") == record["bundle"]:
                entry.old = old
    present = {(entry.unit.split, entry.unit.name) for entry in entries}
    places = {(entry.record["place"], False) for entry in entries if entry.record["place"] and not chosen}
    for split in conversion.destination.splits:
        if split not in conversion.changes:
            if not places & _places(conversion, split):
                continue
            conversion.removed.add(split)
            _keep_shards_without_file(conversion, split)
        removed = [record for name, record in records_of(conversion, split).items() if (split, name) not in present]
        conversion.summary.files_removed += sum(record["files"] for record in removed)
    invalidate_shared(conversion, entries)
    for entry in entries:
        if entry.old:
            entry.record["plan"].update(entry.old["plan"])
            entry.record = entry.old | entry.record | {"columns": entry.old["columns"]}


def invalidate_shared(conversion: Conversion, entries: list[SourceEntry]) -> None:
    """When a unit changes, so do all that share shards with it: its bundle or, if shuffled, its split."""
    is_shuffled = conversion.settings.shuffle is not None
    sharing = grouped(entries, lambda entry: entry.unit.split if is_shuffled else entry.record["bundle"] or entry)
    for group in sharing.values():
        has_shrunk = is_shuffled and len(group) < len(records_of(conversion, group[0].unit.split))
        if has_shrunk or not all(entry.old for entry in group):
            for entry in group:
                entry.old, entry.record["columns"] = None, []


def assemble(conversion: Conversion, split: str, entries: list[SourceEntry]) -> None:
    """Lists the split's shards, kept and new, in the order of their files."""
    contents, old, summary = conversion.changes[split], conversion.old(split), conversion.summary
    kept = grouped(old.shards if old else (), lambda shard: shard.get("unit"))
    contents.metadata[_UNITS] = {entry.unit.name: entry.record for entry in entries}
    for entry in entries:
        conversion.columns.update(dict.fromkeys(entry.record["columns"]))
        contents.features |= conversion.settings.column_changes.renamed(entry.record["plan"].get("features", {}))
        if entry.old:
            summary.files_unchanged += len(entry.unit.files)
        else:
            summary.files_converted += len(entry.unit.files)
    shapes = {frozenset(entry.record["columns"]): entry.unit.name for entry in entries if entry.record["columns"]}
    if len(shapes) > 1 and not conversion.settings.column_changes.columns:
        summary.notes.append(f"{some(shapes.values())}: share the split {split} but differ in their columns")
    if conversion.settings.shuffle is None:
        for entry in entries:
            if entry.old is None:
                conversion.add(split, entry.shards, entry.unit.name)
            elif entry.old["shards"]:  # Any before these are from an earlier append of a file of this name.
                contents.shards.extend(kept[entry.unit.name][-entry.old["shards"] :])
    elif entries[0].old:
        contents.shards.extend(kept.get("", ()))
    else:
        _shuffle(conversion, split, [shard for entry in entries for shard in entry.shards])
    _keep_shards_without_file(conversion, split)
    if not contents.shards and (schema := next(filter(None, (entry.reader.schema() for entry in entries)), None)):
        conversion.describe_empty(split, schema)


def _shuffle(conversion: Conversion, split: str, shards: list[Shard]) -> None:
    """Writes the rows of ``shards`` again in a random order. They keep their identities."""
    progress = ProgressBar(conversion.progress, "Shuffling", sum(shard["size"] for shard in shards))
    with progress, RowWriter(conversion, split, unit="").writing() as writer:
        for shard in shards:
            left = np.concatenate([identities(*segment) for segment in shard["segments"]])
            file = pa.ipc.open_file(conversion.store.read(shard["name"], limit=shard["size"]))
            for batch in map(file.get_batch, range(file.num_record_batches)):
                writer.write_final(batch.append_column(IDENTITY, pa.array(left[: len(batch)])))
                left = left[len(batch) :]
            progress.advance(shard["size"])


def _keep_shards_without_file(conversion: Conversion, split: str) -> None:
    """A sync leaves alone the rows that were written from Python."""
    old = conversion.old(split) if conversion.mode == "sync" else None
    if old and (shards := [shard for shard in old.shards if "unit" not in shard]):
        change = conversion.changes.setdefault(split, Contents([]))
        change.shards += shards
        change.label_names.update(old.label_names)
