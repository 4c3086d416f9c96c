"""Converting files: find them, inspect them, name the classes, and write shards, with the tasks on a runner."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Literal

from streamds.errors import StreamdsError
from streamds.format.upkeep import JOURNAL
from streamds.ingest import file_tasks, manifest
from streamds.ingest.column_changes import extend_labels
from streamds.ingest.conversion import Conversion
from streamds.ingest.file_tasks import Action, Job, Outcome, fingerprint, run_pieces
from streamds.ingest.finding import has_changed, natural_order
from streamds.ingest.manifest import SourceEntry
from streamds.ingest.progress import ProgressBar
from streamds.ingest.readers.base import Report, choose_readings, grouped
from streamds.ingest.readers.layouts import some
from streamds.ingest.runners import RayRunner, TaskRunner, local_runner
from streamds.storage.faults import Interrupted

Engine = Literal["local", "ray"]
Group = list[SourceEntry]  # The units of one job.


def convert_files(
    conversion: Conversion, entries: list[SourceEntry], chosen: bool, workers: int | None, engine: Engine
) -> None:
    """``chosen`` says whether the user has named the splits."""
    conversion.claim(dict.fromkeys(entry.unit.split for entry in entries), chosen)
    conversion.resumable = True
    entries = manifest.not_yet_appended(conversion, entries)
    manifest.mark_bundles(entries)
    if conversion.mode == "sync":
        manifest.find_unchanged(conversion, entries, chosen)
    with closing(_open_runner(conversion, entries, workers, engine)) as runner:
        _inspect(conversion, entries, runner)
        stale = [entry for entry in entries if entry.old is None]
        groups = list(grouped(stale, lambda entry: entry.record["bundle"] or entry).values())
        _name_labels(conversion, entries, groups, runner)
        _write(conversion, groups, runner)
    for file in (file for entry in stale for file in entry.unit.files):
        if has_changed(file):
            raise Interrupted(f"{file.url} changed while it was read. Convert again once it is complete.")
    for split, own in grouped(manifest.not_yet_appended(conversion, entries), lambda entry: entry.unit.split).items():
        manifest.assemble(conversion, split, own)
    assumed = [(note, entry.unit.name) for entry in stale for note in entry.record["plan"].get("notes", ())]
    for note, pairs in grouped(assumed, lambda pair: pair[0]).items():
        conversion.summary.notes.append(f"{some(name for _, name in pairs)}: {note}")
    if conversion.summary.pieces_resumed:
        conversion.summary.notes.append("Went on from where an earlier conversion stopped.")


def _open_runner(conversion: Conversion, entries: list[SourceEntry], workers: int | None, engine: Engine) -> TaskRunner:
    files = [file for entry in entries if entry.old is None for file in entry.unit.files]
    if any("memory" in fs.protocol for fs in {conversion.fs, *(file.fs for file in files)}):
        if engine == "ray":
            raise StreamdsError("Ray's workers cannot reach memory://, which lies in this process. Use a shared store.")
        return TaskRunner()
    size = sum(file.size * (3 if file.is_packed else 1) for file in files)
    return RayRunner(workers) if engine == "ray" else local_runner(workers, size)


def _inspect(conversion: Conversion, entries: list[SourceEntry], runner: TaskRunner) -> None:
    fresh = [entry for entry in entries if entry.old is None]
    tasks = (partial(file_tasks.inspect_unit, entry.reader) for entry in fresh)
    shown = False if conversion.progress is False else None  # This step is mostly too brief to force a bar for.
    with ProgressBar(shown, "Inspecting", sum(entry.unit.size for entry in fresh)) as progress:
        for entry, findings in zip(fresh, runner.run(tasks), strict=True):
            entry.record["plan"].update(findings)
            progress.advance(entry.unit.size)
    # A column has one type throughout, so files that were converted earlier have a say in it.
    others = [s for s in conversion.destination.splits if conversion.mode == "append" or s not in conversion.changes]
    earlier = [record["plan"].copy() for split in others for record in manifest.records_of(conversion, split).values()]
    choose_readings([entry.record["plan"] for entry in entries] + earlier)
    for entry in entries:
        if entry.old and entry.old["plan"].get("chosen") != entry.record["plan"].get("chosen"):
            entry.old = None
    manifest.invalidate_shared(conversion, entries)


def _name_labels(conversion: Conversion, entries: list[SourceEntry], groups: list[Group], runner: TaskRunner) -> None:
    """Numbers the classes before any row is written, so that all workers number them alike."""
    for entry in entries:
        conversion.adopt_labels(entry.record["plan"].get("labels", {}), entry.unit.split)
    if not all(conversion.settings.column_changes.labels.values()):
        found: dict[str, set[str]] = defaultdict(set)
        # Bad rows are passed over here, since writing meets them again.
        jobs = [_job(conversion, group, strict=False) for group in groups]
        for _, outcome in _run(conversion, "Finding labels", file_tasks.find_classes, jobs, runner):
            for column, classes in outcome.classes.items():
                found[column] |= classes
        for column, classes in found.items():
            extend_labels(conversion.label_names, column, sorted(classes, key=natural_order))


def _job(conversion: Conversion, group: Group, strict: bool) -> Job:
    return Job([entry.reader for entry in group], conversion.settings, strict, conversion.store, conversion.label_names)


def _write(conversion: Conversion, groups: list[Group], runner: TaskRunner) -> None:
    jobs = [_job(conversion, group, conversion.rejects is None) for group in groups]
    # A lone small file is converted again sooner than a journal is written.
    if len(jobs) > 1 or any(job.size * 4 > job.readers[0].section_size for job in jobs):
        noted = grouped((note.name for note in conversion.store.list(JOURNAL)), lambda name: name.partition("-")[0])
        shared = fingerprint(conversion.settings, conversion.label_names)
        for number, group in enumerate(groups):
            if all(entry.record["stamp"] for entry in group):
                units = [(each.unit.split, each.unit.name, each.record["stamp"], each.record["plan"]) for each in group]
                conversion.journal_keys.add(key := f"{JOURNAL}/{fingerprint(shared, units)}")
                jobs[number] = replace(jobs[number], key=key, noted=set(noted.get(key, ())))
    lines, rows = Counter[SourceEntry](), Counter[SourceEntry]()  # Those of a unit's earlier sections.
    for number, outcome in _run(conversion, "Converting", file_tasks.write_section, jobs, runner):
        for entry, report in zip(groups[number], outcome.reports, strict=True):
            _reject(conversion, entry, report, lines[entry])
            lines[entry] += report.lines
            entry.record["columns"] = list(dict.fromkeys([*entry.record["columns"], *report.columns]))
            conversion.counts.update(report.counts)
        last = groups[number][-1]  # It holds the shards of a bundle.
        for shard in outcome.shards:
            shard["segments"] = [[origin, first + rows[last], count] for origin, first, count in shard["segments"]]
        last.shards += outcome.shards
        rows[last] += sum(shard["rows"] for shard in outcome.shards)
        conversion.summary.pieces_resumed += outcome.resumed
    entries = [entry for group in groups for entry in group]
    filled = {(e.unit.split, segment[0]) for e in entries for shard in e.shards for segment in shard["segments"]}
    if empty := [entry.unit.name for entry in entries if (entry.unit.split, entry.unit.name) not in filled]:
        conversion.summary.notes.append(f"{some(empty)}: gave no rows")
    for entry in entries:
        entry.record["shards"] = len(entry.shards)
        conversion.summary.bytes_read += entry.unit.size


def _run(
    conversion: Conversion, title: str, action: Action, jobs: list[Job], runner: TaskRunner
) -> Iterator[tuple[int, Outcome]]:
    """The outcome of each piece with its job's number, in order. The first that failed is the last, or is raised."""
    left = [job.size for job in jobs]
    total, owners = sum(left), list[int]()  # For each task, the number of its job.
    failure: tuple[int, Outcome] | None = None

    def tasks_of(job: Job) -> Iterator[Callable[[], list[Outcome]]]:
        if runner.size > 1 and job.size * runner.size * 4 <= total:
            yield partial(run_pieces, action, job)  # A small unit goes whole, so that a worker also decompresses it.
            return
        try:
            yield from (partial(run_pieces, action, job, [piece]) for piece in job.pieces())
        except StreamdsError as error:  # It takes its turn, as a worker's would, behind any earlier bad row.
            yield partial(list, [Outcome([], error=error)])

    def tasks() -> Iterator[Callable[[], list[Outcome]]]:
        for number, task in ((number, task) for number, job in enumerate(jobs) for task in tasks_of(job)):
            owners.append(number)
            yield task
            if failure:
                return

    with ProgressBar(conversion.progress, title, total) as progress:
        # After a failure, the tasks under way are awaited, so that their shards can be removed.
        for outcomes, number in zip(runner.run(tasks()), owners, strict=False):
            for outcome in outcomes:
                conversion.written.update(shard["name"] for shard in outcome.shards)
                failure = failure or ((number, outcome) if outcome.failed else None)
                if not failure:
                    progress.advance(step := min(int(outcome.share * jobs[number].size), left[number]))
                    left[number] -= step  # Shares are guesses, so they are held within the size of their job.
                    yield number, outcome
        progress.advance(0 if failure else sum(left))
    if failure:
        if failure[1].error:
            raise failure[1].error
        yield failure


def _reject(conversion: Conversion, entry: SourceEntry, report: Report, lines_before: int) -> None:
    reader = entry.reader
    for row in sorted(report.bad_rows):
        place = lines_before + row.place
        where = reader.locate(place)
        facts = {"file": where} if reader.place_name == "file" else {"file": reader.file.url, reader.place_name: place}
        conversion.reject(row, where, **facts)
