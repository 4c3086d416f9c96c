"""Converting files: which units there are, which of them need work, and the tasks that do it."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from streamds.errors import StreamdsError
from streamds.format import IDENTITY
from streamds.format.identity import identities
from streamds.ingest.conversion import Change, Conversion
from streamds.ingest.finding import find_files, natural_order
from streamds.ingest.pool import Pool, local_pool
from streamds.ingest.progress import Progress
from streamds.ingest.reader import Unit
from streamds.ingest.readers import find_units, settle
from streamds.ingest.shaping import extend_labels
from streamds.ingest.sink import Sink
from streamds.ingest.splits import assign_splits
from streamds.ingest.tasks import (
    JOURNAL,
    Action,
    Outcome,
    Work,
    find_classes,
    fingerprint,
    inspect_unit,
    note_key,
    run_pieces,
    write_piece,
)

# A split's metadata has a record of each unit under this key, and each shard its unit's name ("" once shuffled).
_UNITS, _UNIT = "units", "unit"


@dataclass(eq=False)
class _Entry:
    """A unit, its split, and the record that the index is to keep of it."""

    unit: Unit
    split: str
    record: dict[str, Any]
    old: dict[str, Any] | None = None  # Its record from before, while its shards are good.
    shards: list[dict[str, Any]] = field(default_factory=list)


def convert_files(
    conversion: Conversion, sources: Mapping[str | None, Sequence[Any]], workers: int | None, engine: str
) -> None:
    """``sources`` has the paths of each split, or under None those whose names are to say."""
    entries = [entry for split, paths in sources.items() for entry in _find_entries(conversion, split, paths)]
    conversion.claim(dict.fromkeys(entry.split for entry in entries), chosen=None not in sources)
    conversion.resumable = True
    if conversion.mode == "sync":
        _compare(conversion, entries, chosen=None not in sources)
    pool = _open_pool(conversion, [entry for entry in entries if entry.old is None], workers, engine)
    try:
        _inspect(conversion, entries, pool)
        stale = [entry for entry in entries if entry.old is None]
        _name_labels(conversion, entries, stale, pool)
        _write(conversion, stale, pool)
    finally:
        pool.close()
    for split in dict.fromkeys(entry.split for entry in entries):
        _assemble(conversion, split, [entry for entry in entries if entry.split == split])
    _note_assumptions(conversion, stale)


def _find_entries(conversion: Conversion, split: str | None, paths: Sequence[Any]) -> Iterator[_Entry]:
    found = find_files(paths, conversion.storage_options, [conversion.rejects] if conversion.rejects else [])
    settings = conversion.settings
    units, notes = find_units(found.files, settings.reading, named=found.named)
    conversion.summary.notes += notes
    place = found.location and fingerprint(found.location)
    if split is None and place and conversion.mode == "sync":  # Files stay in the split that was chosen for them.
        earlier = [s for s in conversion.destination.splits if (place, True) in _places(conversion, s)]
        split = earlier[0] if len(earlier) == 1 else None
    named = assign_splits(unit.name for unit in units)
    # Sizes are left out, since they change no row.
    recipe = fingerprint(replace(settings.reading, shard_size=None), settings.shaping, settings.shuffle)
    for unit in units:
        files = [(file.name, file.size, file.stamp) for file in unit.files]
        stamp = fingerprint(unit.format, unit.details, files) if all(file.stamp for file in unit.files) else None
        record = {"stamp": stamp, "recipe": recipe, "place": place, "chosen": split is not None, "files": len(files)}
        yield _Entry(unit, split or unit.split or named[unit.name] or conversion.default_split, record)


def _records(conversion: Conversion, split: str) -> dict[str, dict[str, Any]]:
    contents = conversion.old(split)
    return contents.metadata.get(_UNITS, {}) if contents else {}


def _places(conversion: Conversion, split: str) -> set[tuple[str | None, bool]]:
    return {(record["place"], record["chosen"]) for record in _records(conversion, split).values()}


def _unfiled(conversion: Conversion, split: str) -> list[dict[str, Any]]:
    """The shards that a sync leaves alone: those that came from no file."""
    contents = conversion.old(split) if conversion.mode == "sync" else None
    return [shard for shard in contents.shards if _UNIT not in shard] if contents else []


def _keep_unfiled(conversion: Conversion, split: str) -> None:
    change, old = conversion.changes.setdefault(split, Change()), conversion.old(split)
    change.shards += _unfiled(conversion, split)
    change.label_names.update(old.label_names if old else {})


def _compare(conversion: Conversion, entries: list[_Entry], chosen: bool) -> None:
    """Finds which units are as they were, and which splits have lost all their files."""
    summary = conversion.summary
    for entry in entries:
        old = _records(conversion, entry.split).get(entry.unit.name)
        if old and old["stamp"] == entry.record["stamp"] is not None:
            if old["recipe"] == entry.record["recipe"]:
                entry.old = old
            else:
                conversion.counts["Files converted again because the options are not the same as before: {}"] += old[
                    "files"
                ]
    present = {(entry.split, entry.unit.name) for entry in entries}
    places = {(entry.record["place"], False) for entry in entries if entry.record["place"] and not chosen}
    for split in conversion.destination.splits:
        if split not in conversion.changes:
            if not places & _places(conversion, split):
                continue
            conversion.removed.add(split)
            if _unfiled(conversion, split):
                _keep_unfiled(conversion, split)
        removed = [record for name, record in _records(conversion, split).items() if (split, name) not in present]
        summary.files_removed += sum(record["files"] for record in removed)
        if removed:
            _spoil_shuffled(conversion, entries, {split})
    _spoil_shuffled(conversion, entries, {entry.split for entry in entries if entry.old is None})


def _spoil_shuffled(conversion: Conversion, entries: list[_Entry], splits: set[str]) -> None:
    """Shuffled shards hold rows of every file, so a change to one file spoils them all."""
    for entry in entries:
        if conversion.settings.shuffle is not None and entry.split in splits:
            entry.old = None


def _open_pool(conversion: Conversion, entries: list[_Entry], workers: int | None, engine: str) -> Pool:
    files = [file for entry in entries for file in entry.unit.files]
    if any("memory" in fs.protocol for fs in {conversion.fs, *(file.fs for file in files)}):
        if engine == "ray":
            raise StreamdsError("Ray's workers cannot reach memory://, which lies in this process. Use a shared store.")
        return Pool()
    if engine == "ray":
        from streamds.integrations.ray import RayPool

        return RayPool(workers)
    return local_pool(workers, sum(file.size * (3 if file.is_packed else 1) for file in files))


def _inspect(conversion: Conversion, entries: list[_Entry], pool: Pool) -> None:
    fresh = [entry for entry in entries if entry.old is None]
    tasks = (partial(inspect_unit, entry.unit, conversion.settings) for entry in fresh)
    with Progress(conversion.progress and None, "Inspecting", sum(entry.unit.size for entry in fresh)) as progress:
        for entry, plan in zip(fresh, pool.run(tasks), strict=True):
            entry.record["plan"] = plan
            progress.advance(entry.unit.size)
    for entry in entries:
        if entry.old is not None:
            entry.record = entry.old | entry.record | {"plan": dict(entry.old["plan"])}
    # A column has one type throughout, so files that were converted earlier have a say in it.
    others = [s for s in conversion.destination.splits if conversion.mode == "append" or s not in conversion.changes]
    earlier = [copy.copy(record["plan"]) for split in others for record in _records(conversion, split).values()]
    settle([entry.record["plan"] for entry in entries] + earlier)
    for entry in entries:
        if entry.old is not None and entry.old["plan"].get("chosen") != entry.record["plan"].get("chosen"):
            entry.old = None
    _spoil_shuffled(conversion, entries, {entry.split for entry in entries if entry.old is None})


def _name_labels(conversion: Conversion, entries: list[_Entry], stale: list[_Entry], pool: Pool) -> None:
    shaping, names = conversion.settings.shaping, conversion.label_names
    for entry in sorted(entries, key=lambda entry: entry.old is None):
        old = conversion.old(entry.split) if entry.old else None
        for column, own in shaping.renamed(entry.record["plan"].get("labels", {})).items():
            if not shaping.labels.get(column):
                extend_labels(names, column, [*(old.label_names.get(column, ()) if old else ()), *own])
    if not all(shaping.labels.values()):
        found: dict[str, set[str]] = defaultdict(set)
        works = [(entry, _work(conversion, entry, strict=False)) for entry in stale]  # Bad rows are met again later.
        for _, outcome in _run(conversion, "Finding labels", find_classes, works, pool):
            if outcome.error:
                raise outcome.error
            for column, classes in outcome.classes.items():
                found[column] |= classes
        for column, classes in found.items():
            extend_labels(names, column, sorted(classes, key=natural_order))


def _work(conversion: Conversion, entry: _Entry, strict: bool) -> Work:
    return Work(entry.unit, entry.record["plan"], conversion.settings, strict, conversion.store, conversion.label_names)


def _write(conversion: Conversion, entries: list[_Entry], pool: Pool) -> None:
    works = [(entry, _work(conversion, entry, conversion.rejects is None)) for entry in entries]
    if len(works) > 1 or any(work.unit.size * 4 > work.reader().piece_size for _, work in works):
        works = list(_with_journal(conversion, works))
    lines: dict[_Entry, int] = defaultdict(int)
    rows: dict[_Entry, int] = defaultdict(int)
    seen: dict[_Entry, dict[str, None]] = defaultdict(dict)
    failure: StreamdsError | None = None
    for entry, outcome in _run(conversion, "Converting", write_piece, works, pool):
        conversion.written.update(shard["name"] for shard in outcome.shards)
        if failure is not None:
            continue  # Tasks under way are heard out, so that their shards can be removed.
        try:
            _reject(conversion, entry, outcome, lines[entry])
        except StreamdsError as error:
            failure = error
        for shard in outcome.shards:
            shard["segments"] = [[origin, first + rows[entry], count] for origin, first, count in shard["segments"]]
        entry.shards += outcome.shards
        rows[entry] += sum(shard["rows"] for shard in outcome.shards)
        lines[entry] += outcome.report.lines
        seen[entry] |= dict.fromkeys(outcome.columns)
        conversion.counts.update(outcome.report.counts)
        conversion.summary.pieces_resumed += outcome.resumed
    if failure is not None:
        raise failure
    for entry in entries:
        entry.record |= {"shards": len(entry.shards), "columns": list(seen[entry])}
        conversion.summary.bytes_read += entry.unit.size


def _with_journal(conversion: Conversion, works: list[tuple[_Entry, Work]]) -> Iterator[tuple[_Entry, Work]]:
    noted = defaultdict(set)
    for note in conversion.store.list(JOURNAL):
        if (number := note.name.rpartition("-")[2]).isdecimal():
            noted[note_key(note.name)].add(int(number))
    shared = fingerprint(conversion.settings, conversion.label_names)
    for entry, work in works:
        if entry.record["stamp"]:
            key = fingerprint(shared, entry.split, entry.unit.name, entry.record["stamp"], work.plan)
            conversion.journal_keys.add(key)
            work = replace(work, key=key, noted=frozenset(noted[key]))
        yield entry, work


def _run(
    conversion: Conversion, title: str, action: Action, works: list[tuple[_Entry, Work]], pool: Pool
) -> Iterator[tuple[_Entry, Outcome]]:
    """The outcome of each piece, in order. After one that failed, no more are begun."""
    total = sum(work.unit.size for _, work in works)
    owners: list[_Entry] = []
    failed = False

    def tasks() -> Iterator[Any]:
        for entry, work in works:
            # Among many small units each goes whole, so that even its decompression is done by a worker.
            whole = pool.size > 1 and work.unit.size * pool.size * 4 <= total
            for pieces in [None] if whole else ([piece] for piece in enumerate(work.reader().pieces())):
                if failed:
                    return
                owners.append(entry)
                yield partial(run_pieces, action, work, pieces)

    shown: dict[_Entry, float] = defaultdict(float)
    with Progress(conversion.progress, title, total) as progress:
        for number, outcomes in enumerate(pool.run(tasks())):
            for outcome in outcomes:
                entry, failed = owners[number], failed or outcome.failed
                share = min(outcome.share, 1 - shown[entry])
                shown[entry] += share
                progress.advance(int(share * entry.unit.size))
                yield entry, outcome


def _reject(conversion: Conversion, entry: _Entry, outcome: Outcome, lines_before: int) -> None:
    reader = _work(conversion, entry, True).reader()
    for row in sorted(outcome.report.bad_rows):
        place = lines_before + row.place
        where = reader.locate(place)
        facts = {"file": where} if reader.place_name == "file" else {"file": reader.file.url, reader.place_name: place}
        conversion.reject(row, where, **facts)
    if outcome.error:
        raise outcome.error


def _assemble(conversion: Conversion, split: str, entries: list[_Entry]) -> None:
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
            and _records(conversion, split).get(entry.unit.name, {}).get("stamp", "") == entry.record["stamp"]
        ):
            conversion.counts["Files that the dataset had already, so that their rows are now in it twice: {}"] += 1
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


def _shuffle(conversion: Conversion, split: str, shards: list[dict[str, Any]]) -> None:
    total = sum(shard["size"] for shard in shards)
    with Progress(conversion.progress, "Shuffling", total) as progress, Sink(conversion, split, **{_UNIT: ""}) as sink:
        for shard in shards:
            ((origin, first, _),) = shard["segments"]
            file = pa.ipc.open_file(conversion.store.read(shard["name"], limit=shard["size"]))
            for batch in map(file.get_batch, range(file.num_record_batches)):
                sink.write_shaped(batch.append_column(IDENTITY, pa.array(identities(origin, first, len(batch)))))
                first += len(batch)
            progress.advance(shard["size"])


def _note_assumptions(conversion: Conversion, entries: list[_Entry]) -> None:
    units = defaultdict(list)
    for entry in entries:
        for note in entry.record["plan"].get("notes", ()):
            units[note].append(entry.unit.name)
    for note, names in units.items():
        listed = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1:,} more"
        conversion.summary.notes.append(f"{listed}: {note}")
    if conversion.summary.pieces_resumed:
        conversion.summary.notes.append("Went on from where an earlier conversion stopped.")
