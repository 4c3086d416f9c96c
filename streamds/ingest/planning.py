"""Converting files: the order of the steps, and handing their tasks to a pool."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle, groupby
from typing import Any

from streamds.errors import StreamdsError
from streamds.ingest.conversion import Conversion
from streamds.ingest.files import Interrupted
from streamds.ingest.finding import has_changed, natural_order
from streamds.ingest.pool import Pool, local_pool
from streamds.ingest.progress import Progress
from streamds.ingest.reader import Report
from streamds.ingest.readers import reader_for, settle
from streamds.ingest.records import Entry, assemble, bundle, compare, find_entries, records_of, some, spoil_shared
from streamds.ingest.shaping import extend_labels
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
    write_bundle,
    write_piece,
)

Job = list[tuple[Entry, Work]]  # One unit, or those of a bundle.


def convert_files(
    conversion: Conversion, sources: Mapping[str | None, Sequence[Any]], workers: int | None, engine: str
) -> None:
    """``sources`` has the paths of each split, or under None those whose names are to say."""
    entries = [entry for split, paths in sources.items() for entry in find_entries(conversion, split, paths)]
    conversion.claim(dict.fromkeys(entry.split for entry in entries), chosen=None not in sources)
    conversion.resumable = True
    bundle(entries)
    if conversion.mode == "sync":
        compare(conversion, entries, chosen=None not in sources)
    pool = _open_pool(conversion, [entry for entry in entries if entry.old is None], workers, engine)
    try:
        _inspect(conversion, entries, pool)
        stale = [entry for entry in entries if entry.old is None]
        _name_labels(conversion, entries, stale, pool)
        _write(conversion, stale, pool)
    finally:
        pool.close()
    for split in dict.fromkeys(entry.split for entry in entries):
        assemble(conversion, split, [entry for entry in entries if entry.split == split])
    _note_assumptions(conversion, stale)


def _open_pool(conversion: Conversion, entries: list[Entry], workers: int | None, engine: str) -> Pool:
    files = [file for entry in entries for file in entry.unit.files]
    if any("memory" in fs.protocol for fs in {conversion.fs, *(file.fs for file in files)}):
        if engine == "ray":
            raise StreamdsError("Ray's workers cannot reach memory://, which lies in this process. Use a shared store.")
        return Pool()
    if engine == "ray":
        from streamds.ingest.ray import RayPool

        return RayPool(workers)
    for unit in {entry.unit.format: entry.unit for entry in entries}.values():
        reader_for(unit, conversion.settings.reading, {})  # What is imported now, forked workers need not import.
    return local_pool(workers, sum(file.size * (3 if file.is_packed else 1) for file in files))


def _inspect(conversion: Conversion, entries: list[Entry], pool: Pool) -> None:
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
    earlier = [copy.copy(record["plan"]) for split in others for record in records_of(conversion, split).values()]
    settle([entry.record["plan"] for entry in entries] + earlier)
    for entry in entries:
        if entry.old is not None and entry.old["plan"].get("chosen") != entry.record["plan"].get("chosen"):
            entry.old = None
    spoil_shared(conversion, entries)


def _name_labels(conversion: Conversion, entries: list[Entry], stale: list[Entry], pool: Pool) -> None:
    shaping, names = conversion.settings.shaping, conversion.label_names
    for entry in entries:
        old = conversion.old(entry.split)
        for column, own in shaping.renamed(entry.record["plan"].get("labels", {})).items():
            if not shaping.labels.get(column):
                extend_labels(names, column, [*(old.label_names.get(column, ()) if old else ()), *own])
    if not all(shaping.labels.values()):
        found: dict[str, set[str]] = defaultdict(set)
        jobs = [[(entry, _work(conversion, entry, strict=False))] for entry in stale]  # Bad rows are met again later.
        for _, outcome in _run(conversion, "Finding labels", find_classes, jobs, pool):
            if outcome.error:
                raise outcome.error
            for column, classes in outcome.classes.items():
                found[column] |= classes
        for column, classes in found.items():
            extend_labels(names, column, sorted(classes, key=natural_order))


def _work(conversion: Conversion, entry: Entry, strict: bool) -> Work:
    return Work(entry.unit, entry.record["plan"], conversion.settings, strict, conversion.store, conversion.label_names)


def _write(conversion: Conversion, entries: list[Entry], pool: Pool) -> None:
    groups = groupby(entries, lambda entry: entry.record["bundle"] or entry)
    jobs = [[(entry, _work(conversion, entry, conversion.rejects is None)) for entry in group] for _, group in groups]
    if len(jobs) > 1 or any(work.unit.size * 4 > work.reader().piece_size for job in jobs for _, work in job):
        _add_journal(conversion, jobs)
    lines: dict[Entry, int] = defaultdict(int)
    rows: dict[Entry, int] = defaultdict(int)
    seen: dict[Entry, dict[str, None]] = defaultdict(dict)
    failure: StreamdsError | None = None
    for entry, outcome in _run(conversion, "Converting", write_piece, jobs, pool):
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
    for file in filter(has_changed, (file for entry in entries for file in entry.unit.files)):
        raise Interrupted(f"{file.url} changed while it was read. Convert again once it is complete.")
    filled = {(e.split, segment[0]) for e in entries for shard in e.shards for segment in shard["segments"]}
    if empty := [entry.unit.name for entry in entries if (entry.split, entry.unit.name) not in filled]:
        conversion.summary.notes.append(f"{some(empty)}: gave no rows")
    for entry in entries:
        entry.record |= {"shards": len(entry.shards), "columns": list(seen[entry])}
        conversion.summary.bytes_read += entry.unit.size


def _add_journal(conversion: Conversion, jobs: list[Job]) -> None:
    noted = defaultdict(set)
    for note in conversion.store.list(JOURNAL):
        if (number := note.name.rpartition("-")[2]).isdecimal():
            noted[note_key(note.name)].add(int(number))
    shared = fingerprint(conversion.settings, conversion.label_names)
    for job in jobs:
        if all(entry.record["stamp"] for entry, _ in job):
            key = fingerprint(shared, [(e.split, e.unit.name, e.record["stamp"], work.plan) for e, work in job])
            conversion.journal_keys.add(key)
            job[-1] = job[-1][0], replace(job[-1][1], key=key, noted=frozenset(noted[key]))


def _run(
    conversion: Conversion, title: str, action: Action, jobs: list[Job], pool: Pool
) -> Iterator[tuple[Entry, Outcome]]:
    """The outcome of each piece, in order. After one that failed, no more are begun."""
    sizes = {entry: entry.unit.size for job in jobs for entry, _ in job}
    total = sum(sizes.values())
    owners: list[Iterable[Entry]] = []  # Of each task's outcomes.
    failed = False

    def tasks_of(job: Job) -> Iterator[Any]:
        work = job[0][1]
        if len(job) > 1:
            yield partial(write_bundle, [work for _, work in job])
        elif pool.size > 1 and work.unit.size * pool.size * 4 <= total:
            yield partial(run_pieces, action, work, None)  # Whole, so that even its decompression is a worker's.
        else:
            try:
                yield from (partial(run_pieces, action, work, [piece]) for piece in enumerate(work.reader().pieces()))
            except StreamdsError as error:  # It takes its turn, as a worker's would, behind any earlier bad row.
                yield partial(list, [Outcome(0, Report(), error=error)])

    def tasks() -> Iterator[Any]:
        for job in jobs:
            for task in tasks_of(job):
                owners.append(cycle([entry for entry, _ in job]))
                yield task
                if failed:
                    return

    ends = dict(zip(sizes, accumulate(sizes.values()), strict=True))
    done = 0
    with Progress(conversion.progress, title, total) as progress:
        for number, outcomes in enumerate(pool.run(tasks())):
            for entry, outcome in zip(owners[number], outcomes, strict=False):
                failed = failed or outcome.failed
                # Shares are guesses, so they are held within the bounds of their unit.
                reached = min(max(done, ends[entry] - sizes[entry]) + int(outcome.share * sizes[entry]), ends[entry])
                progress.advance(reached - done)
                done = reached
                yield entry, outcome
        progress.advance(0 if failed else total - done)


def _reject(conversion: Conversion, entry: Entry, outcome: Outcome, lines_before: int) -> None:
    reader = _work(conversion, entry, True).reader()
    for row in sorted(outcome.report.bad_rows):
        place = lines_before + row.place
        where = reader.locate(place)
        facts = {"file": where} if reader.place_name == "file" else {"file": reader.file.url, reader.place_name: place}
        conversion.reject(row, where, **facts)
    if outcome.error:
        raise outcome.error


def _note_assumptions(conversion: Conversion, entries: list[Entry]) -> None:
    units = defaultdict(list)
    for entry in entries:
        for note in entry.record["plan"].get("notes", ()):
            units[note].append(entry.unit.name)
    for note, names in units.items():
        conversion.summary.notes.append(f"{some(names)}: {note}")
    if conversion.summary.pieces_resumed:
        conversion.summary.notes.append("Went on from where an earlier conversion stopped.")
