"""The tasks of converting files. Each depends on its arguments alone, so any process or machine can run it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgpack
import xxhash

from streamds.columns.values import record_batch
from streamds.errors import StreamdsError
from streamds.format import Shard, ShardWriter
from streamds.ingest.column_changes import MAX_LABELS, Labels
from streamds.ingest.files import Interrupted
from streamds.ingest.readers.base import BadRow, BadRowFound, Findings, Reader, Report, Rows, Section, Unit, reader_for
from streamds.ingest.settings import Settings
from streamds.storage import Store


@dataclass(frozen=True)
class UnitJob:
    """A unit, and all that decides what becomes of it."""

    unit: Unit
    findings: Findings
    settings: Settings
    strict: bool  # Whether the first bad row ends the work.
    store: Store
    label_names: Labels = field(default_factory=dict)
    key: str | None = None  # How the names of the unit's notes in the journal begin. None: it has no notes.
    noted: frozenset[int] = frozenset()  # The sections that the journal already has.

    def reader(self) -> Reader:
        return reader_for(self.unit, self.settings.reading, self.findings)


@dataclass
class Outcome:
    """What became of one section."""

    share: float  # Of its unit, for the progress bar.
    report: Report
    shards: list[Shard] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # Those of the source.
    classes: dict[str, set[str]] = field(default_factory=dict)
    error: StreamdsError | None = None
    resumed: bool = False

    @property
    def failed(self) -> bool:
        return self.error is not None or (self.report.strict and bool(self.report.bad_rows))


# What is done with a section, given its number. The result goes into the outcome.
Action = Callable[[UnitJob, Reader, int, Section, Outcome], None]


def fingerprint(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def inspect_unit(unit: Unit, settings: Settings) -> Findings:
    reader = reader_for(unit, settings.reading, {})
    reader.inspect()
    findings, details = reader.findings, unit.details
    if "labels" in details:  # A dataset card overrules the files.
        findings["labels"] = findings.get("labels", {}) | details["labels"]
    if "features" in details:
        findings["features"] = findings.get("features", {}) | details["features"]
    return findings


def run_sections(action: Action, job: UnitJob, sections: Iterable[tuple[int, Section]] | None) -> list[Outcome]:
    """``action`` on some numbered sections, or else on all of the unit's, as far as the first that fails.

    A failure is returned and not raised, since the caller must hear of the shards that were written before it.
    """
    reader, outcomes = job.reader(), []
    try:
        for number, section in enumerate(reader.sections()) if sections is None else sections:
            outcomes.append(Outcome(section.share, Report(job.strict)))
            action(job, reader, number, section, outcomes[-1])
            if outcomes[-1].failed:
                break
    except BadRowFound:
        pass
    except StreamdsError as error:
        outcomes.append(Outcome(0, Report(job.strict), error=error))
    return outcomes


def find_classes(job: UnitJob, reader: Reader, number: int, section: Section, outcome: Outcome) -> None:
    """Collects the values of the label columns whose class names the user left to be found."""
    for rows in reader.rows_in(section, outcome.report):
        for name, found in job.settings.column_changes.classes_in(rows, job.findings.get("labels", {})).items():
            if len(known := outcome.classes.setdefault(name, set())) <= MAX_LABELS:
                known |= found


def write_section(job: UnitJob, reader: Reader, number: int, section: Section, outcome: Outcome) -> None:
    _write([job], number, [reader.rows_in(section, outcome.report)], [outcome])


def write_bundle(jobs: Sequence[UnitJob]) -> list[Outcome]:
    """Whole small units into shards that they share. Each has an outcome, and the last one's holds the shards."""

    def read(reader: Reader, report: Report) -> Iterator[Rows]:
        return (rows for section in reader.sections() for rows in reader.rows_in(section, report))

    outcomes = [Outcome(1, Report(job.strict)) for job in jobs]
    sources = (read(job.reader(), outcome.report) for job, outcome in zip(jobs, outcomes, strict=True))
    try:
        _write(jobs, 0, sources, outcomes)
    except BadRowFound:
        pass
    except StreamdsError as error:
        outcomes[-1].error = error
    return outcomes


def _write(jobs: Sequence[UnitJob], number: int, sources: Iterable[Iterator[Rows]], outcomes: list[Outcome]) -> None:
    last = jobs[-1]
    note = f"{last.key}-{number}"
    if number in last.noted and _recall(last.store, note, outcomes):
        return
    writer = ShardWriter(last.store, **last.settings.sizes)
    try:
        with writer:
            for job, source, outcome in zip(jobs, sources, outcomes, strict=True):
                column_changes, labels = job.settings.column_changes, job.findings.get("labels", {})
                for rows in source:
                    outcome.columns = list(dict.fromkeys([*outcome.columns, *rows.columns]))
                    for kept in column_changes.apply(rows, labels, job.label_names, outcome.report):
                        with _storing():
                            writer.write(record_batch(kept.columns, kept.size), job.unit.name)
            with _storing():
                writer.close()
    finally:
        outcomes[-1].shards = writer.shards
    if last.key:
        facts = [[o.columns, o.report.lines, o.report.counts, o.report.bad_rows] for o in outcomes]
        with _storing():
            last.store.write(note, msgpack.packb([writer.shards, facts], unicode_errors="surrogateescape"))


@contextmanager
def _storing() -> Iterator[None]:
    """A failure to store is not the input's fault, so what was finished before it is kept."""
    try:
        yield
    except StreamdsError as error:
        raise Interrupted(str(error)) from error


def _recall(store: Store, note: str, outcomes: list[Outcome]) -> bool:
    """Takes a section from the journal, unless its note is damaged or its shards have since been collected."""
    try:
        shards, facts = msgpack.unpackb(store.read(note, limit=1 << 30), unicode_errors="surrogateescape")
        recalled = [
            (outcome, columns, Report(outcome.report.strict, lines, Counter(counts), [BadRow(*row) for row in bad]))
            for outcome, (columns, lines, counts, bad) in zip(outcomes, facts, strict=True)
        ]
        if any(store.info(shard["name"]).size != shard["size"] for shard in shards):
            return False
    except (StreamdsError, ValueError, TypeError, KeyError):
        return False
    for outcome, columns, report in recalled:
        outcome.columns, outcome.report = columns, report
    outcomes[-1].shards, outcomes[-1].resumed = shards, True
    return True
