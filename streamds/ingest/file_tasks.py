"""The tasks of converting files. Each depends on its arguments alone, so any process or machine can run it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import msgpack
import xxhash

from streamds.columns.values import record_batch
from streamds.errors import StreamdsError
from streamds.format import Shard, ShardWriter
from streamds.ingest.column_changes import MAX_LABELS, Labels
from streamds.ingest.readers.base import BadRow, BadRowFound, Findings, Reader, Report, Section
from streamds.ingest.settings import Settings
from streamds.storage import Store
from streamds.storage.faults import Interrupted

Piece = tuple[int, Section | None]  # What is written into shards of its own: a numbered section, or a whole bundle.


@dataclass(frozen=True)
class Job:
    """A unit, or a bundle of small ones that share their shards, and all that decides what becomes of it."""

    readers: list[Reader]
    settings: Settings
    strict: bool  # Whether the first bad row ends the work.
    store: Store
    label_names: Labels
    key: str | None = None  # How the names of its notes in the journal begin. None: it has no notes.
    noted: Collection[str] = ()  # Those that the journal already has.

    @property
    def size(self) -> int:
        return sum(reader.unit.size for reader in self.readers)

    def pieces(self) -> Iterator[Piece]:
        return enumerate(self.readers[0].sections() if len(self.readers) == 1 else [None])


@dataclass
class Outcome:
    """What became of one piece."""

    reports: list[Report]  # One for each unit.
    share: float = 1  # Of its job, for the progress bar.
    shards: list[Shard] = field(default_factory=list)
    classes: dict[str, set[str]] = field(default_factory=dict)
    error: StreamdsError | None = None
    resumed: bool = False

    @property
    def failed(self) -> bool:
        return self.error is not None or any(report.strict and report.bad_rows for report in self.reports)


Action = Callable[[Job, int, Section | None, Outcome], None]  # What is done with a piece. It fills in the outcome.


def fingerprint(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def inspect_unit(reader: Reader) -> Findings:
    reader.inspect()
    for key in ("labels", "features"):
        if key in reader.unit.details:  # A dataset card overrules the files.
            reader.findings[key] = reader.findings.get(key, {}) | reader.unit.details[key]  # type: ignore[operator]
    return reader.findings


def run_pieces(action: Action, job: Job, pieces: Iterable[Piece] | None = None) -> list[Outcome]:
    """``action`` on some pieces, or else on all of the job's, as far as the first that fails.

    A failure is returned and not raised, since the caller must hear of the shards that were written before it.
    """
    outcomes: list[Outcome] = []
    try:
        for number, section in pieces or job.pieces():
            outcomes.append(Outcome([Report(job.strict) for _ in job.readers], section.share if section else 1))
            action(job, number, section, outcomes[-1])
            if outcomes[-1].failed:
                break
    except BadRowFound:
        pass
    except StreamdsError as error:
        outcomes.append(Outcome([], error=error))
    return outcomes


def find_classes(job: Job, number: int, section: Section | None, outcome: Outcome) -> None:
    """Collects the values of the label columns whose class names the user left to be found."""
    for reader, report in zip(job.readers, outcome.reports, strict=True):
        for rows in reader.rows_in(section, report):
            for name, found in job.settings.column_changes.classes_in(rows, reader.findings.get("labels", {})).items():
                if len(known := outcome.classes.setdefault(name, set())) <= MAX_LABELS:
                    known |= found


def write_section(job: Job, number: int, section: Section | None, outcome: Outcome) -> None:
    note = f"{job.key}-{number}"
    if note in job.noted and _recall(job, note, outcome):
        return
    with ShardWriter(job.store, **job.settings.sizes) as writer:
        outcome.shards = writer.shards  # The list grows as they are stored.
        for reader, report in zip(job.readers, outcome.reports, strict=True):
            labels = reader.findings.get("labels", {})
            for rows in reader.rows_in(section, report):
                for kept in job.settings.column_changes.apply(rows, labels, job.label_names, report):
                    with _storing():
                        writer.write(record_batch(kept.columns, kept.size), reader.unit.name)
        with _storing():
            writer.close()
            if job.key:
                facts = [[list(each.columns), each.lines, each.counts, each.bad_rows] for each in outcome.reports]
                job.store.write(note, msgpack.packb([writer.shards, facts], unicode_errors="surrogateescape"))


@contextmanager
def _storing() -> Iterator[None]:
    """A failure to store is not the input's fault, so what was finished before it is kept."""
    try:
        yield
    except StreamdsError as error:
        raise Interrupted(str(error)) from error


def _recall(job: Job, note: str, outcome: Outcome) -> bool:
    """Takes a piece from the journal, unless its note is damaged or its shards have since been collected."""
    with suppress(StreamdsError, ValueError, TypeError, KeyError):
        shards, facts = msgpack.unpackb(job.store.read(note, limit=1 << 30), unicode_errors="surrogateescape")
        reports = [
            Report(job.strict, lines, Counter(counts), [BadRow(*row) for row in bad], dict.fromkeys(columns))
            for _, (columns, lines, counts, bad) in zip(job.readers, facts, strict=True)
        ]
        if all(job.store.info(shard["name"]).size == shard["size"] for shard in shards):
            outcome.reports, outcome.shards, outcome.resumed = reports, shards, True
    return outcome.resumed
