"""Seeded damage to a dataset. Run as a program, under a memory cap, so that a crash fails one test and no more.

    python -m tests.format.damage FOLDER SEED ROUNDS

Accidents must give the right rows or a StreamdsError. Forgeries have their hashes put right, so they may give other
rows; but they too must never give another exception, a crash or a hang.
"""

import random
import resource
import struct
import sys
from collections import Counter
from pathlib import Path

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from xxhash import xxh3_64_intdigest

from streamds.columns.values import encode_values
from streamds.errors import StreamdsError
from streamds.format import Contents, Destination
from streamds.format.parquet_shards import index_parquet
from streamds.sources import open_split
from streamds.storage import Store
from tests.format.datasets import every_type, exactly, files_of, read_rows, write

INDEX = "versions/00000001.index"
NUMBERS = [0, 1, 2, 3, 7, 8, 9, 255, 2**16, 2**26, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, 2**63, 2**64 - 1]


class Forger:
    """The index of a dataset and the table of its first shard, to be changed and saved with true hashes."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.index = _unseal((self.folder / INDEX).read_bytes()[24:])
        self.entry = self.index["splits"]["train"]
        self.path = next(self.folder.glob(f"shards/{self.entry['shards']['digests'][:16].hex()}.*"))
        start, stop, _ = numbers(self.entry["shards"]["tables"])[:3]
        self.data = bytearray(self.path.read_bytes())
        self.table = _unseal(self.data[start:stop])
        if "path" in self.table:
            self.data = bytearray((self.folder / self.table["path"]).read_bytes())

    def rehash_data(self):
        extents = zip(numbers(self.table["starts"]), numbers(self.table["lengths"]), strict=True)
        self.table["hashes"] = packed([xxh3_64_intdigest(self.data[start : start + size]) for start, size in extents])
        if "path" in self.table:
            start, stop, _ = self.table["footer"]
            self.table["footer"][2] = xxh3_64_intdigest(self.data[start:stop])
            (self.folder / self.table["path"]).write_bytes(self.data)

    def save_table(self, frame=None, place=None):
        frame, place = frame or _seal(self.table), place or len(self.data)
        with open(self.path, "wb") as file:
            file.write(self.data)
            file.seek(place)
            file.write(frame)
        shards = self.entry["shards"]
        shards["tables"] = packed([place, place + len(frame), xxh3_64_intdigest(frame)]) + shards["tables"][24:]
        self.save_index()

    def save_index(self, frame=None, format_version=1):
        hashed = struct.pack("<Q", format_version) + (frame or _seal(self.index))
        (self.folder / INDEX).write_bytes(b"STREAMDS" + struct.pack("<Q", xxh3_64_intdigest(hashed)) + hashed)


def numbers(data):
    return np.frombuffer(data, "<u8").tolist()


def packed(values):
    return np.array(values, "<u8").tobytes()


def _seal(document):
    return zstandard.compress(msgpack.packb(document))


def _unseal(frame):
    return msgpack.unpackb(zstandard.decompress(frame))


def spoil_bytes(data, rng):
    place = rng.randrange(len(data) or 1)
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[place : place + 1])
    middle, rest = rng.choice([(flipped, 1), (flipped, 1), (b"", len(data)), (b"\0", 0), (b"\xff" * 8, 8)])
    return data[:place] + middle + data[place + rest :]


def spoil_value(value, rng):
    """The value with one thing wrong somewhere in it."""
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.05:
            del value[key]
        else:
            value[key] = spoil_value(value[key], rng)
        return value
    if isinstance(value, bytes) and value.startswith((b"\x92\x92", b"\xdc\0")) and rng.random() < 0.7:
        try:
            return msgpack.packb(spoil_value(msgpack.unpackb(value), rng))  # A schema.
        except ValueError:
            pass
    if isinstance(value, bytes) and value and len(value) % 8 == 0 and rng.random() < 0.8:
        values = numbers(value)
        place = rng.randrange(len(values))
        values[place] = rng.choice([rng.choice(NUMBERS), (values[place] + rng.choice([-8, -1, 1, 8])) % 2**64])
        return packed(values)
    if isinstance(value, bytes) and rng.random() < 0.7:
        return spoil_bytes(value, rng)
    names = ["../x", "int64", "string", "null", "list", "msgpack"]
    return rng.choice([None, True, -1, 1.5, b"", [], {}, [[[[]]]], rng.choice(names), rng.choice(NUMBERS)])


def accident(folder, rng):
    path = rng.choice([path for path in sorted(folder.rglob("*")) if path.is_file()])
    path.write_bytes(spoil_bytes(path.read_bytes(), rng))


def forged_index(folder, rng):
    forger = Forger(folder)
    forger.save_index(_seal(spoil_value(forger.index, rng)))


def forged_table(folder, rng):
    forger = Forger(folder)
    forger.save_table(_seal(spoil_value(forger.table, rng)))


def forged_data(folder, rng):
    """Small buffers lie uncompressed within their frames, so this reaches offsets, text and stated sizes."""
    forger = Forger(folder)
    extents = list(zip(numbers(forger.table["starts"]), numbers(forger.table["lengths"]), strict=True))
    if "footer" in forger.table:
        extents.append((forger.table["footer"][0], forger.table["footer"][1] - forger.table["footer"][0]))
    start, size = rng.choice([extent for extent in extents if extent[1]])
    forger.data[start + rng.randrange(size)] ^= rng.choice([1, 2, 4, 128, 255])
    forger.rehash_data()
    forger.save_table()


def make_datasets(folder):
    arrow, parquet = folder / "arrow", folder / "parquet"
    mixed = encode_values([{"a": (1, 2**70)}, np.arange(2), "x"])
    write(arrow, every_type().append_column("mixed", mixed), block_rows=2, label_names={"int8": ["a"]})
    parquet.mkdir()
    pq.write_table(every_type().select(["string", "list", "map"]), parquet / "rows.parquet", compression="none")
    Destination(Store(parquet)).commit({"train": Contents([index_parquet(Store(parquet), "rows.parquet")])})
    return arrow, parquet


def main(folder, seed, rounds):
    datasets = [(path, files_of(path), exactly(read_rows(open_split(path)))) for path in make_datasets(folder)]
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(
        resource.RLIMIT_AS, (in_use + (3 << 30),) * 2
    )  # Address space; what is touched is checked below.
    outcomes = Counter()
    for number in range(rounds):
        rng = random.Random(f"{seed}/{number}")
        path, files, right = datasets[rng.random() < 0.25]
        damage = rng.choice([accident, forged_index, forged_table, forged_data])
        print(number, path.name, damage.__name__, flush=True)
        damage(path, rng)
        try:
            rows = exactly(read_rows(open_split(path)))
            assert rows == right or damage is not accident
            assert len(rows) == len(right)
            outcomes["right" if rows == right else "other"] += 1
        except StreamdsError:
            outcomes["refused"] += 1
        for name, data in files.items():
            (path / name).write_bytes(data)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
    print(dict(outcomes), peak, "MiB")
    assert outcomes["refused"] > rounds // 3 and peak < 400


if __name__ == "__main__":
    pa.set_memory_pool(pa.system_memory_pool())  # Others reserve address space by the gigabyte.
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
