"""Runs readers as a conversion does, without writing shards."""

from dataclasses import dataclass, field
from pathlib import Path

import fsspec

from streamds.columns.values import ABSENT, decode_values
from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile
from streamds.ingest.readers.base import BadRowFound, Report, choose_readings, reader_for
from streamds.ingest.readers.layouts import find_units
from streamds.ingest.readers.options import ReadOptions


@dataclass
class Result:
    rows: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    by_unit: dict = field(default_factory=dict)
    splits: dict = field(default_factory=dict)
    labels: dict = field(default_factory=dict)
    bad: list = field(default_factory=list)
    notes: str = ""
    pieces: int = 0


def readers(path, **options):
    """A reader for each unit, inspected and settled, and the notes on the folder."""
    path, options = Path(path), ReadOptions(**options)
    root, paths = (path, sorted(path.rglob("*"))) if path.is_dir() else (path.parent, [path])
    local = fsspec.filesystem("file")
    files = [SourceFile(local, str(p), str(p.relative_to(root)), p.stat().st_size, None) for p in paths if p.is_file()]
    units, notes = find_units(files, options, named=path.is_file())
    all_findings = [{} for _ in units]
    for unit, findings in zip(units, all_findings, strict=True):
        reader_for(unit, options, findings).inspect()
    choose_readings(all_findings)
    return [reader_for(unit, options, findings) for unit, findings in zip(units, all_findings, strict=True)], notes


def read(path, strict=True, **options):
    found, notes = readers(path, **options)
    result = Result()
    for unit, options, findings in ((reader.unit, reader.options, reader.findings) for reader in found):
        notes += findings.get("notes", [])
        result.labels |= findings.get("labels", {})
        result.splits[unit.name] = unit.split
        result.by_unit[unit.name] = _read_unit(unit, options, findings, strict, result, notes)
        result.rows += result.by_unit[unit.name]
    result.notes = "\n".join(notes)
    return result


def _read_unit(unit, options, findings, strict, result, notes):
    found, before = [], 0
    for section in reader_for(unit, options, findings).sections():
        reader, report = reader_for(unit, options, findings), Report(strict)
        try:
            for rows in reader.rows_in(section, report):
                columns = {name: decode_values(column) for name, column in rows.columns.items()}
                assert all(len(column) == rows.size for column in columns.values())
                for index in range(rows.size):
                    found.append({name: cells[index] for name, cells in columns.items() if cells[index] is not ABSENT})
                    result.lines.append(before + rows.place(index))
        except BadRowFound:
            bad = report.bad_rows[0]
            raise StreamdsError(f"{reader.locate(before + bad.place)}: {bad.reason}") from None
        result.bad += [before + bad.place for bad in report.bad_rows]
        notes += [text.format(count) for text, count in report.counts.items()]
        before += report.lines
        result.pieces += 1
    return found


def exactly(value):
    """Equal only for the same values of the same types: 1 is not 1.0 or True, and 0.0 is not -0.0."""
    return repr([sorted(row.items()) for row in value])


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder
