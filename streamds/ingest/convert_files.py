"""Converting files: find them, inspect them, name the classes, and write shards, with the tasks on a runner."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle, groupby
from typing import Literal

from streamds.errors import StreamdsError
from streamds.format.upkeep import JOURNAL
from streamds.ingest import file_tasks, manifest
from streamds.ingest.column_changes import extend_labels
from streamds.ingest.conversion import Conversion
from streamds.ingest.file_tasks import Action, Outcome, UnitJob, fingerprint
from streamds.ingest.files import Interrupted
from streamds.ingest.finding import has_changed, natural_order
from streamds.ingest.manifest import SourceEntry
from streamds.ingest.progress import ProgressBar
from streamds.ingest.readers.base import Report, choose_readings, reader_for
from streamds.ingest.readers.layouts import some
from streamds.ingest.runners import TaskRunner, local_runner

Engine = Literal["local", "ray"]
JobGroup = list[tuple[SourceEntry, UnitJob]]  # One unit, or those of a bundle.


def convert_files(
    conversion: Conversion, entries: list[SourceEntry], chosen: bool, workers: int | None, engine: Engine
) -> None:
    """``chosen`` says whether the user has named the splits."""
    conversion.claim(dict.fromkeys(entry.split for entry in entries), chosen)
    conversion.resumable = True
    if conversion.mode == "append":
        entries = manifest.not_yet_appended(conversion, entries)
    manifest.mark_bundles(entries)
    if conversion.mode == "sync":
        manifest.find_unchanged(conversion, entries, chosen)
    runner = _open_runner(conversion, [entry for entry in entries if entry.old is None], workers, engine)
    try:
        _inspect(conversion, entries, runner)
        _name_labels(conversion, entries, runner)
        stale = [entry for entry in entries if entry.old is None]
        _write(conversion, stale, runner)
    finally:
        runner.close()
    if conversion.mode == "append":
        entries = manifest.not_yet_appended(conversion, entries)
    for split in dict.fromkeys(entry.split for entry in entries):
        manifest.assemble(conversion, split, [entry for entry in entries if entry.split == split])
    for entry in entries:
        features = entry.record["plan"].get("features", {})
        conversion.changes[entry.split].features |= conversion.settings.column_changes.renamed(features)
    _note_assumptions(conversion, stale)


def _open_runner(conversion: Conversion, entries: list[SourceEntry], workers: int | None, engine: Engine) -> TaskRunner:
    files = [file for entry in entries for file in entry.unit.files]
    if any("memory" in fs.protocol for fs in {conversion.fs, *(file.fs for file in files)}):
        if engine == "ray":
            raise StreamdsError("Ray's workers cannot reach memory://, which lies in this process. Use a shared store.")
        return TaskRunner()
    if engine == "ray":
        from streamds.ingest.ray_runner import RayRunner

        return RayRunner(workers)
    for unit in {entry.unit.format: entry.unit for entry in entries}.values():
        reader_for(unit, conversion.settings.reading, {})  # What is imported now, forked workers need not import.
    return local_runner(workers, sum(file.size * (3 if file.is_packed else 1) for file in files))


def _inspect(conversion: Conversion, entries: list[SourceEntry], runner: TaskRunner) -> None:
    fresh = [entry for entry in entries if entry.old is None]
    tasks = (partial(file_tasks.inspect_unit, entry.unit, conversion.settings) for entry in fresh)
    shown = False if conversion.progress is False else None  # This step is mostly too brief to force a bar for.
    with ProgressBar(shown, "Inspecting", sum(entry.unit.size for entry in fresh)) as progress:
        for entry, findings in zip(fresh, runner.run(tasks), strict=True):
            entry.record["plan"] = findings
            progress.advance(entry.unit.size)
    for entry in entries:
        if entry.old is not None:
            entry.record = entry.old | entry.record | {"plan": entry.old["plan"].copy()}
    # A column has one type throughout, so files that were converted earlier have a say in it.
    others = [s for s in conversion.destination.splits if conversion.mode == "append" or s not in conversion.changes]
    earlier = [record["plan"].copy() for split in others for record in manifest.records_of(conversion, split).values()]
    choose_readings([entry.record["plan"] for entry in entries] + earlier)
    for entry in entries:
        if entry.old is not None and entry.old["plan"].get("chosen") != entry.record["plan"].get("chosen"):
            entry.old = None
    manifest.invalidate_shared(conversion, entries)


def _name_labels(conversion: Conversion, entries: list[SourceEntry], runner: TaskRunner) -> None:
    """Numbers the classes before any row is written, so that all workers number them alike."""
    asked, names = conversion.settings.column_changes, conversion.label_names
    for entry in entries:
        old = conversion.old(entry.split)
        for column, own in asked.renamed(entry.record["plan"].get("labels", {})).items():
            if not asked.labels.get(column):
                extend_labels(names, column, [*(old.label_names.get(column, ()) if old else ()), *own])
    if not all(asked.labels.values()):
        found: dict[str, set[str]] = defaultdict(set)
        # Bad rows are passed over here, since writing meets them again.
        groups = [[(entry, _job(conversion, entry, strict=False))] for entry in entries if entry.old is None]
        for _, outcome in _run(conversion, "Finding labels", file_tasks.find_classes, groups, runner):
            if outcome.error:
                raise outcome.error
            for column, classes in outcome.classes.items():
                found[column] |= classes
        for column, classes in found.items():
            extend_labels(names, column, sorted(classes, key=natural_order))


def _job(conversion: Conversion, entry: SourceEntry, strict: bool) -> UnitJob:
    settings, labels = conversion.settings, conversion.label_names
    return UnitJob(entry.unit, entry.record["plan"], settings, strict, conversion.store, labels)


def _write(conversion: Conversion, entries: list[SourceEntry], runner: TaskRunner) -> None:
    strict = conversion.rejects is None
    bundles = groupby(entries, lambda entry: entry.record["bundle"] or entry)
    groups = [[(entry, _job(conversion, entry, strict)) for entry in members] for _, members in bundles]
    # A lone small file is converted again sooner than a journal is written.
    if len(groups) > 1 or any(job.unit.size * 4 > job.reader().section_size for group in groups for _, job in group):
        _add_journal(conversion, groups)
    lines: dict[SourceEntry, int] = defaultdict(int)
    rows: dict[SourceEntry, int] = defaultdict(int)
    seen: dict[SourceEntry, dict[str, None]] = defaultdict(dict)
    failure: StreamdsError | None = None
    for entry, outcome in _run(conversion, "Converting", file_tasks.write_section, groups, runner):
        conversion.written.update(shard["name"] for shard in outcome.shards)
        if failure is not None:
            continue  # The tasks under way are awaited, so that their shards can be removed.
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
    for file in (file for entry in entries for file in entry.unit.files):
        if has_changed(file):
            raise Interrupted(f"{file.url} changed while it was read. Convert again once it is complete.")
    filled = {(e.split, segment[0]) for e in entries for shard in e.shards for segment in shard["segments"]}
    if empty := [entry.unit.name for entry in entries if (entry.split, entry.unit.name) not in filled]:
        conversion.summary.notes.append(f"{some(empty)}: gave no rows")
    for entry in entries:
        entry.record |= {"shards": len(entry.shards), "columns": list(seen[entry])}
        conversion.summary.bytes_read += entry.unit.size


def _add_journal(conversion: Conversion, groups: list[JobGroup]) -> None:
    """Gives the last job of each group its key in the journal, and the sections that an earlier run finished."""
    noted = defaultdict(set)
    for note in conversion.store.list(JOURNAL):
        key, _, number = note.name.partition("-")
        if number.isdecimal():
            noted[key].add(int(number))
    shared = fingerprint(conversion.settings, conversion.label_names)
    for group in groups:
        if all(entry.record["stamp"] for entry, _ in group):
            units = [(entry.split, entry.unit.name, entry.record["stamp"], job.findings) for entry, job in group]
            key = f"{JOURNAL}/{fingerprint(shared, units)}"
            conversion.journal_keys.add(key)
            group[-1] = group[-1][0], replace(group[-1][1], key=key, noted=frozenset(noted[key]))


def _run(
    conversion: Conversion, title: str, action: Action, groups: list[JobGroup], runner: TaskRunner
) -> Iterator[tuple[SourceEntry, Outcome]]:
    """The outcome of each section, in order. After one that failed, no more are begun."""
    sizes = {entry: entry.unit.size for group in groups for entry, _ in group}
    total = sum(sizes.values())
    owners: list[Iterable[SourceEntry]] = []  # For each task, the entries that its outcomes belong to.
    failed = False

    def tasks_of(group: JobGroup) -> Iterator[Callable[[], list[Outcome]]]:
        job = group[0][1]
        if len(group) > 1:
            yield partial(file_tasks.write_bundle, [job for _, job in group])
        elif runner.size > 1 and job.unit.size * runner.size * 4 <= total:
            # A small unit goes whole, so that a worker also decompresses it.
            yield partial(file_tasks.run_sections, action, job, None)
        else:
            try:
                for numbered in enumerate(job.reader().sections()):
                    yield partial(file_tasks.run_sections, action, job, [numbered])
            except StreamdsError as error:  # It takes its turn, as a worker's would, behind any earlier bad row.
                yield partial(list, [Outcome(0, Report(), error=error)])

    def tasks() -> Iterator[Callable[[], list[Outcome]]]:
        for group in groups:
            for task in tasks_of(group):
                owners.append(cycle([entry for entry, _ in group]))
                yield task
                if failed:
                    return

    ends = dict(zip(sizes, accumulate(sizes.values()), strict=True))
    done = 0
    with ProgressBar(conversion.progress, title, total) as progress:
        for number, outcomes in enumerate(runner.run(tasks())):
            for entry, outcome in zip(owners[number], outcomes, strict=False):
                failed = failed or outcome.failed
                # Shares are guesses, so they are held within the bounds of their unit.
                reached = min(max(done, ends[entry] - sizes[entry]) + int(outcome.share * sizes[entry]), ends[entry])
                progress.advance(reached - done)
                done = reached
                yield entry, outcome
        progress.advance(0 if failed else total - done)


def _reject(conversion: Conversion, entry: SourceEntry, outcome: Outcome, lines_before: int) -> None:
    reader = _job(conversion, entry, True).reader()
    for row in sorted(outcome.report.bad_rows):
        place = lines_before + row.place
        where = reader.locate(place)
        facts = {"file": where} if reader.place_name == "file" else {"file": reader.file.url, reader.place_name: place}
        conversion.reject(row, where, **facts)
    if outcome.error:
        raise outcome.error


def _note_assumptions(conversion: Conversion, entries: list[SourceEntry]) -> None:
    units = defaultdict(list)
    for entry in entries:
        for note in entry.record["plan"].get("notes", ()):
            units[note].append(entry.unit.name)
    for note, names in units.items():
        conversion.summary.notes.append(f"{some(names)}: {note}")
    if conversion.summary.pieces_resumed:
        conversion.summary.notes.append("Went on from where an earlier conversion stopped.")
