"""What the index remembers of source files, and so which of them a conversion can leave alone."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from streamds.format import IDENTITY, identities
from streamds.ingest.conversion import Change, Conversion
from streamds.ingest.finding import find_files
from streamds.ingest.progress import Progress
from streamds.ingest.reader import MIB, Unit
from streamds.ingest.readers import find_units, reader_for
from streamds.ingest.sink import Sink
from streamds.ingest.splits import assign_splits
from streamds.ingest.tasks import fingerprint
from streamds.storage import filesystem

# A split's metadata has a record of each unit under this key, and each shard its unit's name ("" once shuffled).
_UNITS, _UNIT = "units", "unit"
_OTHER_OPTIONS = "Files converted again because the options are not the same as before: {}"
# More than this many files of less than this size are bundled, about that many bytes at a time.
_MANY, _SMALL, _BUNDLE = 128, MIB, 4 * MIB


@dataclass(eq=False)
class Entry:
    """A unit, its split, and the record that the index is to keep of it."""

    unit: Unit
    split: str
    record: dict[str, Any]
    old: dict[str, Any] | None = None  # Its record from before, while its shards are good.
    shards: list[dict[str, Any]] = field(default_factory=list)


def find_entries(conversion: Conversion, split: str | None, paths: Sequence[Any]) -> Iterator[Entry]:
    rejects = conversion.rejects and filesystem(conversion.rejects, conversion.options_for(conversion.rejects))[1]
    found = find_files(paths, conversion.options_for, rejects)
    settings = conversion.settings
    units, notes = find_units(found.files, settings.reading, named=found.named)
    conversion.summary.notes += notes
    place = found.location and fingerprint(found.location)
    if split is None and place and conversion.mode == "sync":  # Files stay in the split that was chosen for them.
        earlier = [s for s in conversion.destination.splits if (place, True) in _places(conversion, s)]
        split = earlier[0] if len(earlier) == 1 else None
    named = assign_splits(unit.name for unit in units)
    unnamed = [unit.name for unit in units if not (split or unit.split or named[unit.name])]
    if 0 < len(unnamed) < len(units):
        conversion.summary.notes.append(f"{some(unnamed)}: names no split, so it went to {conversion.default_split}")
    # Sizes are left out, since they change no row.
    recipe = fingerprint(replace(settings.reading, shard_size=None), settings.shaping, settings.shuffle)
    if settings.shuffle is not None and conversion.mode == "append":
        recipe = ""  # These shards cannot be told from those of an earlier shuffle, so no sync may keep them.
    for unit in units:
        files = [(file.name, file.size, file.stamp) for file in unit.files]
        stamp = fingerprint(unit.format, unit.details, files) if all(file.stamp for file in unit.files) else None
        record = {"stamp": stamp, "recipe": recipe, "place": place, "chosen": split is not None, "files": len(files)}
        yield Entry(unit, split or unit.split or named[unit.name] or conversion.default_split, record)


def bundle(entries: list[Entry]) -> None:
    """Marks the runs of small units that are to share their shards.

    A hash of its name says whether a unit ends a run, so that adding or removing one disturbs only its own.
    """
    for (_, small), adjacent in groupby(entries, lambda entry: (entry.split, entry.unit.size < _SMALL)):
        members = list(adjacent)
        runs: list[list[Entry]] = [[]]
        size = 0
        for entry in members:
            runs[-1].append(entry)
            weight = max(entry.unit.size, 16 << 10)
            size += weight
            ends = int(fingerprint(entry.unit.name), 16) % _BUNDLE < weight or size >= 4 * _BUNDLE
            if ends or not small or len(members) <= _MANY:
                runs.append([])
                size = 0
        for run in runs:
            mark = fingerprint([(entry.split, entry.unit.name) for entry in run]) if len(run) > 1 else None
            for entry in run:
                entry.record["bundle"] = mark


def some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1:,} more"


def records_of(conversion: Conversion, split: str) -> dict[str, dict[str, Any]]:
    contents = conversion.old(split)
    return contents.metadata.get(_UNITS, {}) if contents else {}


def _places(conversion: Conversion, split: str) -> set[tuple[str | None, bool]]:
    return {(record["place"], record["chosen"]) for record in records_of(conversion, split).values()}


def compare(conversion: Conversion, entries: list[Entry], chosen: bool) -> None:
    """Finds which units are as they were, and which splits have lost all their files."""
    summary = conversion.summary
    for entry in entries:
        old = records_of(conversion, entry.split).get(entry.unit.name)
        if old and old["stamp"] == entry.record["stamp"] is not None:
            if old["recipe"] != entry.record["recipe"]:
                conversion.counts[_OTHER_OPTIONS] += old["files"]
            elif old.get("bundle") == entry.record["bundle"]:
                entry.old = old
    shrunk = set()
    present = {(entry.split, entry.unit.name) for entry in entries}
    places = {(entry.record["place"], False) for entry in entries if entry.record["place"] and not chosen}
    for split in conversion.destination.splits:
        if split not in conversion.changes:
            if not places & _places(conversion, split):
                continue
            conversion.removed.add(split)
            if _unfiled(conversion, split):
                _keep_unfiled(conversion, split)
        removed = [record for name, record in records_of(conversion, split).items() if (split, name) not in present]
        summary.files_removed += sum(record["files"] for record in removed)
        if removed:
            shrunk.add(split)
    spoil_shared(conversion, entries, shrunk)


def spoil_shared(conversion: Conversion, entries: list[Entry], shrunk: Collection[str] = ()) -> None:
    """A change to one unit spoils all whose rows share shards with its own: its bundle or, if shuffled, its split."""

    def sharing(entry: Entry) -> Any:
        return (entry.record["bundle"] or entry) if conversion.settings.shuffle is None else entry.split

    spoiled = {*shrunk, *(sharing(entry) for entry in entries if entry.old is None)}
    for entry in entries:
        if sharing(entry) in spoiled:
            entry.old = None


def assemble(conversion: Conversion, split: str, entries: list[Entry]) -> None:
    """Lists the split's shards, kept and new, in the order of their files."""
    contents, old, summary = conversion.changes[split], conversion.old(split), conversion.summary
    kept = defaultdict(list)
    for shard in old.shards if old else ():
        kept[shard.get(_UNIT)].append(shard)
    contents.metadata[_UNITS] = {entry.unit.name: entry.record for entry in entries}
    for entry in entries:
        conversion.columns.update(dict.fromkeys(entry.record["columns"]))
        summary.files_unchanged += len(entry.unit.files) if entry.old else 0
        summary.files_converted += 0 if entry.old else len(entry.unit.files)
        if (
            conversion.mode == "append"
            and records_of(conversion, split).get(entry.unit.name, {}).get("stamp", "") == entry.record["stamp"]
        ):
            conversion.counts["Files that the dataset had already, so that their rows are now in it twice: {}"] += 1
    shapes = {frozenset(entry.record["columns"]): entry.unit.name for entry in entries if entry.record["columns"]}
    if len(shapes) > 1 and not conversion.settings.shaping.columns:
        summary.notes.append(f"{some(list(shapes.values()))}: share the split {split} but differ in their columns")
    if conversion.settings.shuffle is None:
        for entry in entries:
            if entry.old is None:
                conversion.add(split, entry.shards, **{_UNIT: entry.unit.name})
            elif entry.old["shards"]:  # Any before these are from an earlier append of a file of this name.
                contents.shards.extend(kept[entry.unit.name][-entry.old["shards"] :])
    elif entries[0].old:
        contents.shards.extend(kept[""])
    else:
        _shuffle(conversion, split, [shard for entry in entries for shard in entry.shards])
    if _unfiled(conversion, split):
        _keep_unfiled(conversion, split)
    for entry in entries if not contents.shards else ():
        if schema := reader_for(entry.unit, conversion.settings.reading, entry.record["plan"]).schema():
            return conversion.describe_empty(split, schema)


def _shuffle(conversion: Conversion, split: str, shards: list[dict[str, Any]]) -> None:
    total = sum(shard["size"] for shard in shards)
    with Progress(conversion.progress, "Shuffling", total) as progress, Sink(conversion, split, **{_UNIT: ""}) as sink:
        for shard in shards:
            left = np.concatenate([identities(*segment) for segment in shard["segments"]])
            file = pa.ipc.open_file(conversion.store.read(shard["name"], limit=shard["size"]))
            for batch in map(file.get_batch, range(file.num_record_batches)):
                sink.write_shaped(batch.append_column(IDENTITY, pa.array(left[: len(batch)])))
                left = left[len(batch) :]
            progress.advance(shard["size"])


def _unfiled(conversion: Conversion, split: str) -> list[dict[str, Any]]:
    """The shards that a sync leaves alone: those that came from no file."""
    contents = conversion.old(split) if conversion.mode == "sync" else None
    return [shard for shard in contents.shards if _UNIT not in shard] if contents else []


def _keep_unfiled(conversion: Conversion, split: str) -> None:
    change, old = conversion.changes.setdefault(split, Change()), conversion.old(split)
    change.shards += _unfiled(conversion, split)
    change.label_names.update(old.label_names if old else {})
