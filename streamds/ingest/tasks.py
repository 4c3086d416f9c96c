"""The work on files that any process or machine can do: each function depends on its arguments alone."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgpack
import xxhash

from streamds.columns.values import record_batch
from streamds.errors import StreamdsError
from streamds.format import ShardWriter
from streamds.ingest.files import Interrupted
from streamds.ingest.reader import BadRow, Piece, Reader, Report, Rows, Stop, Unit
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
    _write([work], number, [reader.read(piece, outcome.report)], [outcome])


def write_bundle(works: Sequence[Work]) -> list[Outcome]:
    """Whole small units into shards that they share. Each has an outcome, and the last one's holds the shards."""

    def read(reader: Reader, report: Report) -> Iterator[Rows]:
        return (rows for piece in reader.pieces() for rows in reader.read(piece, report))

    outcomes = [Outcome(1, Report(work.strict)) for work in works]
    try:
        _write(works, 0, (read(w.reader(), o.report) for w, o in zip(works, outcomes, strict=True)), outcomes)
    except Stop:
        pass
    except StreamdsError as error:
        outcomes[-1].error = error
    return outcomes


def _write(works: Sequence[Work], number: int, sources: Iterable[Iterator[Rows]], outcomes: list[Outcome]) -> None:
    last = works[-1]
    note = f"{JOURNAL}/{last.key}-{number}"
    if number in last.noted and _recall(last.store, note, outcomes):
        return
    writer = ShardWriter(last.store, **last.settings.sizes)
    try:
        with writer:
            for work, source, outcome in zip(works, sources, outcomes, strict=True):
                shaping, labels = work.settings.shaping, work.plan.get("labels", {})
                for rows in source:
                    outcome.columns = list(dict.fromkeys([*outcome.columns, *rows.columns]))
                    for kept in shaping.apply(rows, labels, work.label_names, outcome.report):
                        with _storing():
                            writer.write(record_batch(kept.columns, kept.size), work.unit.name)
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
    try:
        yield
    except StreamdsError as error:
        raise Interrupted(str(error)) from error


def _recall(store: Store, note: str, outcomes: list[Outcome]) -> bool:
    """Takes a piece from the journal, unless its note is damaged or its shards have since been collected."""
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
