"""Other loaders' formats, written here byte by byte from their descriptions."""

import gzip
import io
import json
import pickle
import struct
import tarfile
from decimal import Decimal

import numpy as np
import pytest

from streamds.errors import StreamdsError
from tests.ingest.readers.reading import exactly, read, write


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def tar(*members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def test_tar_members_that_share_a_key_are_one_row(tmp_path):
    array, pickled = np.arange(6, dtype=np.int16).reshape(2, 3), pickle.dumps(Explosive())
    first = {"txt.gz": gzip.compress("é".encode()), "cls": b"3\n", "seg.png": b"\x89", "json": b'{"a": 1.0}'}
    members = [(f"./v1.0/a.{suffix}", data) for suffix, data in first.items()]
    data = tar(*members, ("._b.npy", b"junk"), ("b.npy", npy(array)), ("b.pkl", pickled))
    assert exactly(read(write(tmp_path, {"a.tgz": gzip.compress(data)}), shard_size=1).rows) == exactly(
        [
            {"__key__": "v1.0/a", "txt": "é", "cls": 3, "seg.png": b"\x89", "json": {"a": 1.0}},
            {"__key__": "b", "npy": array, "pkl": pickled},
        ]
    )


@pytest.mark.parametrize(
    "member",
    [
        ("b.cls", b"cat"),
        ("b.txt", b"twice"),
        ("b.npy", npy(np.array([Explosive()]))),
        ("b.ten", b"x" * 99),
        ("b.bin.gz", gzip.compress(bytes(50_000))),
    ],
    ids=lambda member: member[0],
)
def test_a_bad_sample_is_named(tmp_path, member):
    write(tmp_path, {"a.tar": tar(("a.txt", b"a"), ("b.txt", b"b"), member, ("c.txt", b"c"))})
    with pytest.raises(StreamdsError, match=f"a.tar, sample 2: {member[0]}"):
        read(tmp_path, max_row_size=9000)
    assert read(tmp_path, strict=False, max_row_size=9000).lines == [1, 3]


@pytest.mark.parametrize("size", [0, 100, 513, 1024, 1100])
def test_a_tar_cut_short_is_refused(tmp_path, size):
    with pytest.raises(StreamdsError, match=r"a\.tar"):
        read(write(tmp_path, {"a.tar": tar(("a.txt", b"aaa"), ("b.txt", b"b"))[:size]}))


def test_an_archive_of_tables_is_not_taken_for_samples(tmp_path):
    with pytest.raises(StreamdsError, match="Unpack it"):
        read(write(tmp_path, {"a.tar": tar(("train.jsonl", b"{}"))}))


MDS_CELLS = {
    "str": (None, "é".encode(), "é"),
    "int": (8, struct.pack("<q", -5), -5),
    "uint64": (8, b"\xff" * 8, 2**64 - 1),
    "float32": (4, struct.pack("<f", 0.5), 0.5),
    "json": (None, b'[1, "a"]', [1, "a"]),
    "str_decimal": (None, b"1.50", Decimal("1.50")),
    "pkl": (None, pickle.dumps(Explosive()), pickle.dumps(Explosive())),
    "pil": (None, struct.pack("<3I", 2, 1, 1) + b"Lxy", {"mode": "L", "size": [2, 1], "data": b"xy"}),
    "ndarray": (None, bytes([17, 2 << 2, 1, 2, 7, 0, 8, 0]), np.array([[7, 8]], np.int16)),
    "ndarray:uint8": (None, bytes([1 << 2 | 1, 2, 0, 7, 8]), np.array([7, 8], np.uint8)),
    "ndarray:uint8:2,1": (2, bytes([7, 8]), np.array([[7], [8]], np.uint8)),
}


def mds_shard(count):
    sizes, cells, _ = zip(*MDS_CELLS.values(), strict=True)
    config = json.dumps({"column_names": [*MDS_CELLS], "column_encodings": [*MDS_CELLS], "column_sizes": sizes})
    sample = b"".join(struct.pack("<I", len(cell)) for size, cell in zip(sizes, cells, strict=True) if not size)
    sample += b"".join(cells)
    offsets = 4 * count + 8 + len(config) + len(sample) * np.arange(count + 1)
    return np.array([count, *offsets], "<u4").tobytes() + config.encode() + sample * count


@pytest.fixture
def mds(tmp_path):
    shards = [
        {"samples": 2, "raw_data": {"basename": f"shard.{n}.mds"}, "zip_data": {"basename": f"shard.{n}.mds.gz"}}
        for n in range(2)
    ]
    packed = dict.fromkeys(["shard.0.mds.gz", "shard.1.mds.gz"], gzip.compress(mds_shard(2)))
    return write(tmp_path, {"index.json": json.dumps({"shards": shards}), "shard.0.mds": mds_shard(2), **packed})


def test_each_mds_shard_is_read_once_in_every_encoding(mds):
    result = read(mds)
    assert exactly(result.rows) == exactly([{name: value for name, (_, _, value) in MDS_CELLS.items()}] * 4)
    assert "'pkl' was kept as bytes" in result.notes


@pytest.mark.parametrize(
    "files, message",
    [
        ({"shard.0.mds": mds_shard(2)[:-1]}, "sample 2: the file is cut short"),
        ({"shard.0.mds": mds_shard(1)}, "not a whole MDS shard"),
        ({"shard.0.mds": mds_shard(2).replace(b"1.50", b"oops")}, "sample 1: it is damaged"),
        ({"index.json": "{}"}, "index.json is damaged"),
        ({"index.json": '{"shards": [{"raw_data": {"basename": "../other.mds"}}]}'}, "which is missing"),
    ],
)
def test_damaged_mds(mds, files, message):
    with pytest.raises(StreamdsError, match=message):
        read(write(mds, files))


def tagged(number, data):
    assert len(data) < 128  # So that its length is one byte.
    return bytes([number << 3 | 2, len(data)]) + data


def example(**features):
    return tagged(1, b"".join(tagged(1, tagged(1, key.encode()) + tagged(2, value)) for key, value in features.items()))


def record(data):
    def checksum(data):
        crc = 0xFFFFFFFF
        for byte in data:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
        crc ^= 0xFFFFFFFF
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(data))
    return length + checksum(length) + data + checksum(data)


def examples():
    pytest.importorskip("google_crc32c")
    pytest.importorskip("google.protobuf")
    text, score = tagged(1, tagged(1, "é".encode())), tagged(2, tagged(1, struct.pack("<f", 0.5)))
    return [
        record(example(text=text, score=score, ids=tagged(3, tagged(1, ids)), image=tagged(1, tagged(1, image))))
        for ids, image in [(b"\x07", b"a"), (b"\x01" + b"\xff" * 9 + b"\x01", b"\xff")]
    ]


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord-00000-of-00001", "train-00000-of-00001"])
def test_examples_are_typed_by_all_their_values(tmp_path, name):
    assert read(write(tmp_path, {name: b"".join(examples())}), shard_size=1).rows == [
        {"text": "é", "score": 0.5, "ids": [7], "image": b"a"},
        {"text": "é", "score": 0.5, "ids": [1, -1], "image": b"\xff"},
    ]


def test_damaged_records(tmp_path):
    first, second = examples()
    for damaged, message in [
        (second[:-1], "cut short"),
        (second[:5], "damaged"),
        (second.replace(b"text", b"tuxt"), "checksum"),
        (record(b"plain text"), "not a tf.train.Example"),
        (record(example() + tagged(2, b"x")), "SequenceExample"),
    ]:
        with pytest.raises(StreamdsError, match=f"a.tfrecord, record 2: .*{message}"):
            read(write(tmp_path, {"a.tfrecord": first + damaged}))
