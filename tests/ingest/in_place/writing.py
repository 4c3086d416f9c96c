"""Numbered rows in each format that can be read where it lies."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

SUFFIXES = {"blocks": "parquet", "groups": "parquet", "jsonl": "jsonl", "gzip": "jsonl.gz", "zstd": "jsonl.zst"}
SUFFIXES |= {"tar": "tar"}
KINDS = tuple(SUFFIXES)
STREAMS = KINDS[2:]


def row(number):
    """Its values are of the types that a tar's members of these names have."""
    return {"index": number, "text": chr(97 + number % 26) * (1 + number * 7 % 40), "json": {"odd": number % 2}}


def parquet(rows, group_rows=None, **options):
    sink = io.BytesIO()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), sink, group_rows, **options)
    return sink.getvalue()


def encoded(kind, rows):
    if SUFFIXES[kind] == "parquet":
        return parquet(rows, 10 if kind == "blocks" else 120)
    if kind == "tar":
        sink = io.BytesIO()
        with tarfile.open(fileobj=sink, mode="w") as archive:
            for each in rows:
                for name, value in each.items():
                    data = (value if isinstance(value, str) else json.dumps(value)).encode()
                    member = tarfile.TarInfo(f"{each['index']}.{name}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        return sink.getvalue()
    lines = "".join(json.dumps(each) + "\n" for each in rows).encode()
    return {"jsonl": bytes, "gzip": gzip.compress, "zstd": zstandard.compress}[kind](lines)


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def files(kind, counts):
    """By name, files of so many rows."""
    made, first = {}, 0
    for number, count in enumerate(counts):
        made[f"part-{number}.{SUFFIXES[kind]}"] = encoded(kind, [row(first + each) for each in range(count)])
        first += count
    return made


def write(folder, kind, counts):
    for name, data in files(kind, counts).items():
        put(Path(folder, name), data)
    return folder


def numbers(items):
    """Those of the rows or batches that are not filler."""
    real = (item["index"] for item in items if not getattr(item, "filler", False))
    return [int(number) for each in real for number in (each if hasattr(each, "__len__") else [each])]
