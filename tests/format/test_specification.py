"""A second reader, written from docs/format.md without streamds or Arrow; and a dataset that must stay readable."""

import json
import shutil
import struct
from itertools import pairwise

import msgpack
import numpy as np
import pyarrow as pa
import pytest
import zstandard
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from streamds.columns.values import encode_rows
from streamds.format import IDENTITY, Contents, Destination, ShardWriter
from streamds.sources import open_split, verify
from streamds.storage import Store
from tests.format.damage import Forger, packed
from tests.format.datasets import every_type, exactly, read_identities, read_rows, write
from tests.format.version_1 import FINGERPRINTS, FOLDER, ROWS

CODES = {"int8": "b", "int32": "i", "int64": "q", "uint64": "Q", "float32": "f", "float64": "d"}
ABSENT = msgpack.ExtType(0, b"")


def document(frame):
    return msgpack.unpackb(zstandard.decompress(frame))


def numbers(data, code="Q"):
    return [number for (number,) in struct.iter_unpack(f"<{code}", data)]


def grouped(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def newest(folder):
    version = json.loads((folder / "streamds.json").read_text())["version"]
    while (folder / f"versions/{version + 1:08d}.index").exists():
        version += 1
    data = (folder / f"versions/{version:08d}.index").read_bytes()
    assert struct.unpack("<8sQQ", data[:24]) == (b"STREAMDS", xxh3_64_intdigest(data[16:]), 1)
    return document(data[24:])


def decode(kind, nodes, buffer):
    """The values of the next node. ``buffer`` gives the next buffer's bytes."""
    match kind:
        case ["optional", value]:
            return [
                ABSENT if row is None else row["value"] for row in decode(["struct", [["value", value]]], nodes, buffer)
            ]
        case ["ndarray", item, True]:
            return [None if row is None else np.array(row, item[0]) for row in decode(["list", item], nodes, buffer)]
        case ["ndarray", item, False]:
            rows = decode(["struct", [["data", ["list", item]], ["shape", ["list", ["int64"]]]]], nodes, buffer)
            return [row and np.array(row["data"], item[0]).reshape(row["shape"]) for row in rows]
    length, nulls = next(nodes)
    if kind[0] == "null":
        return [None] * length
    validity = int.from_bytes(buffer(), "little")
    match kind:
        case ["bool"]:
            bits = int.from_bytes(buffer(), "little")
            values = [bool(bits >> row & 1) for row in range(length)]
        case ["struct", fields]:
            columns = {name: decode(inner, nodes, buffer) for name, inner in fields}
            values = [{name: column[row] for name, column in columns.items()} for row in range(length)]
        case ["fixed_list", item, size]:
            values = grouped(decode(item, nodes, buffer), size)
        case ["string" | "binary" | "msgpack" | "list" | "map" as name, *inner]:
            offsets = numbers(buffer(), "q" if name == "msgpack" else "i")[: length + 1]
            if name == "map":
                entries = decode(["struct", list(enumerate(inner))], nodes, buffer)
                items = [tuple(entry.values()) for entry in entries]
            else:
                items = decode(inner[0], nodes, buffer) if inner else buffer()
            cell = {"string": bytes.decode, "msgpack": lambda data: data and msgpack.unpackb(data)}.get(name)
            values = [cell(items[low:high]) if cell else items[low:high] for low, high in pairwise(offsets)]
        case [name]:
            values = numbers(buffer(), CODES[name])[:length]
    return [value if not nulls or validity >> row & 1 else None for row, value in enumerate(values)]


def shard_rows(file, table):
    schema = msgpack.unpackb(table["schema"])
    columns = zip(*(numbers(table[key]) for key in ("starts", "lengths", "hashes", "sizes")), strict=True)
    nodes, lengths = iter(grouped(numbers(table["nodes"]), 2)), iter(numbers(table["buffers"]))
    data, decoded = b"", 0

    def buffer():
        nonlocal data, decoded
        length = next(lengths)
        stored, data = data[:length], data[length + -length % 8 :]
        size = numbers(stored[:8] or b"\xff" * 8, "q")[0]
        plain = stored[8:] if size == -1 else zstandard.decompress(stored[8:], size)
        decoded += len(plain)
        return plain

    for count in numbers(table["rows"]):
        rows = [{} for _ in range(count)]
        for name, kind in schema:
            start, length, hashed, size = next(columns)
            data, decoded = file[start : start + length], 0
            assert xxh3_64_intdigest(data) == hashed
            for row, value in zip(rows, decode(kind, nodes, buffer), strict=True):
                if not (isinstance(value, msgpack.ExtType) and value == ABSENT):
                    row[name] = value
            assert (data, decoded) == (b"", size)
        yield from rows


def identity(key, position):
    mixed = (key + position) % 2**64
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        mixed = (mixed ^ mixed >> 33) * factor % 2**64
    return mixed ^ mixed >> 33


def read_independently(folder, split):
    entry = newest(folder)["splits"][split]
    assert set(entry["requires"]) <= {"ndarray", "optional"} and entry["formats"] == ["arrow"]
    shards, rows = entry["shards"], []
    places = grouped(numbers(shards["tables"]), 3)
    for digest, (start, stop, hashed) in zip(grouped(shards["digests"], 16), places, strict=True):
        file = (folder / f"shards/{digest.hex()}.arrow").read_bytes()
        assert xxh3_128_digest(file) == digest and xxh3_64_intdigest(file[start:stop]) == hashed
        rows += shard_rows(file, document(file[start:stop]))
    segments = grouped(numbers(entry["segments"]), 3)
    derived = [identity(key, first + row) for key, first, count in segments for row in range(count)]
    return rows, [row.pop("__streamds_identity__", each) for row, each in zip(rows, derived, strict=True)]


def test_a_reader_written_from_the_page_gives_the_same_rows(tmp_path):
    names = "null bool int8 uint64 float32 string binary list nulls fixed_list struct map"
    table = pa.concat_tables([every_type().select(names.split())] * 7)
    loose = [{"int8": 1000, "mixed": [1, "a"]}, {"mixed": {"b": 1.5}}, {"mixed": None}]
    with ShardWriter(Store(tmp_path), block_rows=10) as writer:
        writer.write(table, "a.parquet", first=5)
        writer.write(encode_rows(loose).append_column(IDENTITY, pa.array([7, 8, 9])))
        Destination(Store(tmp_path)).commit({"train": Contents(writer.close())})
    reader = write(tmp_path, loose, mode="append")

    rows, identities = read_independently(tmp_path, "train")
    assert exactly(rows) == exactly(read_rows(reader)) == exactly(table.to_pylist() + loose + loose)
    assert identities == read_identities(reader)
    assert identities[0] == identity(xxh3_64_intdigest(b"file:a.parquet"), 5)
    assert identities[-1] == identity(xxh3_64_intdigest(b"write:1"), 2)


def test_a_shard_from_another_writer_may_leave_buffers_uncompressed(tmp_path):
    write(tmp_path, [{"n": 0}])
    forger = Forger(tmp_path)
    forger.data = bytearray(struct.pack("<qq", -1, 42))
    forger.table |= {"starts": packed([0]), "lengths": packed([16]), "buffers": packed([0, 16])}
    forger.rehash_data()
    forger.save_table()
    assert read_rows(open_split(tmp_path)) == [{"n": 42}]


@pytest.mark.parametrize("split", ["train", "types", "values", "parquet"])
def test_a_dataset_in_version_1_of_the_format_is_read_as_it_was_written(split):
    reader = open_split(FOLDER, split=split)
    assert exactly(read_rows(reader)) == exactly(ROWS[split])
    assert reader.fingerprint == FINGERPRINTS[split]  # Saved states of loaders hold it.


def test_a_dataset_in_version_1_of_the_format_can_still_be_checked_and_added_to(tmp_path):
    assert verify(Store(FOLDER)).problems == []
    assert read_independently(FOLDER, "train") == (ROWS["train"], read_identities(open_split(FOLDER)))
    reader = write(shutil.copytree(FOLDER, tmp_path / "copy"), ROWS["train"][:1], mode="append")
    assert read_rows(reader) == ROWS["train"] + ROWS["train"][:1]
    assert reader.label_names == {"label": ("even", "odd")} and reader.statistics["label"].sum == 100
