"""The work on files that any process or machine can do: each function depends on its arguments alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgpack
import xxhash

from streamds.errors import StreamdsError
from streamds.format import ShardWriter
from streamds.format.values import record_batch
from streamds.ingest.files import Interrupted
from streamds.ingest.reader import BadRow, Piece, Reader, Report, Stop, Unit
from streamds.ingest.readers import reader_for
from streamds.ingest.settings import Settings
from streamds.ingest.shaping import MAX_LABELS, Labels
from streamds.storage import Store

# The folder of a dataset in which a conversion notes each piece that it has finished, until it commits.
JOURNAL = "unfinished"


@dataclass(frozen=True)
class Work:
    """A unit, and all that decides what becomes of it."""

    unit: Unit
    plan: dict[str, Any]
    settings: Settings
    strict: bool
    store: Store
    label_names: Labels = field(default_factory=dict)
    key: str | None = None  # Names the unit's pieces in the journal. None: they are not noted.
    noted: frozenset[int] = frozenset()  # The pieces that the journal already has.

    def reader(self) -> Reader:
        return reader_for(self.unit, self.settings.reading, self.plan)


@dataclass
class Outcome:
    """What became of one piece."""

    share: float
    report: Report
    shards: list[dict[str, Any]] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # Those of the source.
    classes: dict[str, set[str]] = field(default_factory=dict)
    error: StreamdsError | None = None
    resumed: bool = False

    @property
    def failed(self) -> bool:
        return self.error is not None or (self.report.strict and bool(self.report.bad_rows))


Action = Callable[[Work, Reader, int, Piece, Outcome], None]


def fingerprint(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def note_key(name: str) -> str:
    """A note is called ``unfinished/KEY-NUMBER``."""
    return name.removeprefix(f"{JOURNAL}/").partition("-")[0]


def inspect_unit(unit: Unit, settings: Settings) -> dict[str, Any]:
    reader = reader_for(unit, settings.reading, {})
    reader.inspect()
    return reader.plan


def run_pieces(action: Action, work: Work, pieces: Iterable[tuple[int, Piece]] | None) -> list[Outcome]:
    """``action`` on some numbered pieces, or else on all of the unit's, as far as the first that fails.

    A failure is returned and not raised, since the caller must hear of the shards that were written before it.
    """
    reader, outcomes = work.reader(), []
    try:
        for number, piece in enumerate(reader.pieces()) if pieces is None else pieces:
            outcomes.append(Outcome(piece.share, Report(work.strict)))
            action(work, reader, number, piece, outcomes[-1])
            if outcomes[-1].failed:
                break
    except Stop:
        pass
    except StreamdsError as error:
        outcomes.append(Outcome(0, Report(work.strict), error=error))
    return outcomes


def find_classes(work: Work, reader: Reader, number: int, piece: Piece, outcome: Outcome) -> None:
    for rows in reader.read(piece, outcome.report):
        for name, found in work.settings.shaping.classes_in(rows, work.plan.get("labels", {})).items():
            if len(known := outcome.classes.setdefault(name, set())) <= MAX_LABELS:
                known |= found


def write_piece(work: Work, reader: Reader, number: int, piece: Piece, outcome: Outcome) -> None:
    note = f"{JOURNAL}/{work.key}-{number}"
    if number in work.noted and _recall(work.store, note, outcome):
        return
    report, columns = outcome.report, {}
    writer = ShardWriter(work.store, **work.settings.sizes)
    try:
        with writer:
            for rows in reader.read(piece, report):
                columns.update(dict.fromkeys(rows.columns))
                for kept in work.settings.shaping.apply(rows, work.plan.get("labels", {}), work.label_names, report):
                    with _storing():
                        writer.write(record_batch(kept.columns, kept.size), work.unit.name)
            with _storing():
                writer.close()
    finally:
        outcome.shards, outcome.columns = writer.shards, list(columns)
    if work.key:
        facts = [outcome.shards, outcome.columns, report.lines, report.counts, report.bad_rows]
        with _storing():
            work.store.write(note, msgpack.packb(facts, unicode_errors="surrogateescape"))


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except StreamdsError as error:
        raise Interrupted(str(error)) from error


def _recall(store: Store, note: str, outcome: Outcome) -> bool:
    """Takes a piece from the journal, unless its note is damaged or its shards have since been collected."""
    try:
        facts = msgpack.unpackb(store.read(note, limit=1 << 30), unicode_errors="surrogateescape")
        shards, columns, lines, counts, bad_rows = facts
        bad_rows = [BadRow(*row) for row in bad_rows]
        if any(store.info(shard["name"]).size != shard["size"] for shard in shards):
            return False
    except (StreamdsError, ValueError, TypeError, KeyError):
        return False
    outcome.shards, outcome.columns, outcome.resumed = shards, columns, True
    outcome.report.lines, outcome.report.bad_rows = lines, bad_rows
    outcome.report.counts.update(counts)
    return True
