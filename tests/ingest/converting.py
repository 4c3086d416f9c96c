"""Helpers for tests of conversion."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from streamds.columns.values import ABSENT, decode_values
from streamds.format import IDENTITY
from streamds.ingest.conversion import Conversion
from streamds.ingest.convert_source import convert_source
from streamds.ingest.data_files import find_data
from streamds.ingest.settings import Settings
from streamds.sources import Run, open_split


def run(source, dest, *, mode="create", split=None, workers=None, engine="local", **options):
    """Like ``convert``, but returns the summary."""
    where = {name: options.pop(name, None) for name in ("rejects", "storage_options")}
    return convert_source(Conversion(dest, mode, Settings.of(**options), **where), source, split, workers, engine)


def rows_of(url, identities=False, **opening):
    reader = open_split(url, **opening)
    runs = [Run(shard, 0, blocks) for shard, blocks in enumerate(reader.shard_blocks.tolist())]
    rows = []
    for block in reader.read(runs, [*reader.schema.names, IDENTITY]):
        for values in zip(*map(decode_values, block.values()), strict=True):
            cells = zip(block, values, strict=True)
            rows.append({key: value for key, value in cells if value is not ABSENT and (identities or key != IDENTITY)})
    return rows


def ids_of(url, **opening):
    return [row["id"] for row in rows_of(url, **opening)]


def sizes_of(url, **opening):
    from streamds.format.versions import require_index
    from streamds.storage import Store

    splits = require_index(Store(url, **opening), None).entries
    return {split: open_split(url, split=split, **opening).num_rows for split in splits}


def numbered(start, stop):
    return [{"id": number, "text": f"row {number}"} for number in range(start, stop)]


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def parquet_bytes(rows, **options):
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), out := io.BytesIO(), **options)
    return out.getvalue()


def found(source, **options):
    """The names of the data files in each split, and the notes."""
    data = find_data([str(source)], lambda _: None, **options)
    return {split: [unit.name for unit in units] for split, units in data.splits.items()}, "\n".join(data.notes)
