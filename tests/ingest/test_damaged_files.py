"""Compressed files and tars that are joined, padded or damaged, in place and in a conversion."""

import bz2
import gzip
import lzma

import pyarrow as pa
import pytest
import zstandard

import streamds as sds
from tests.ingest.in_place.writing import encoded, numbers, put, row
from tests.numbered import loader

CODECS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}
CODECS["lz4"] = lambda data: pa.compress(data, "lz4", asbytes=True)
SKIPPABLE = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
THIRDS = [[row(number) for number in range(first, first + 20)] for first in (0, 20, 40)]
TARS = [encoded("tar", rows) for rows in THIRDS]
WHOLE_TAR = encoded("tar", [row(number) for number in range(60)])
SAMPLE = 3072  # The bytes of one row in a tar.


def streams(suffix):
    return [CODECS[suffix](encoded("jsonl", rows)) for rows in THIRDS]


def sound():
    for suffix in CODECS:
        joined = b"".join(streams(suffix))
        yield f"joined.jsonl.{suffix}", joined
        yield f"empty-stream.jsonl.{suffix}", CODECS[suffix](b"") + joined
        if suffix in ("zst", "lz4"):
            yield f"skippable.jsonl.{suffix}", SKIPPABLE + SKIPPABLE.join(streams(suffix)) + SKIPPABLE
    yield "padded.jsonl.xz", bytes(8).join(streams("xz")) + bytes(4)
    yield "decompressed.jsonl.gz", b"".join(encoded("jsonl", rows) for rows in THIRDS)
    yield "joined.tar", b"".join(TARS)
    yield "joined.tar.gz", b"".join(map(gzip.compress, TARS))
    yield "unpadded.tar", b"".join(tar[: 20 * SAMPLE + 1024] for tar in TARS)
    yield "large-records.tar", WHOLE_TAR.ljust(1 << 18, b"\0")
    yield "from-a-pipe.tar.gz", gzip.compress(WHOLE_TAR).ljust(10240, b"\0")


def damaged():
    for suffix in CODECS:
        first, second, third = streams(suffix)
        yield f"nothing.jsonl.{suffix}", b""
        yield f"zeros.jsonl.{suffix}", bytes(5000)
        yield f"first-byte.jsonl.{suffix}", b"?" + first[1:] + second
        yield f"later-stream.jsonl.{suffix}", first + b"?" + second[1:] + third
        yield f"cut.jsonl.{suffix}", first + second[:-3]
        yield f"hole.jsonl.{suffix}", first + bytes(301) + third
        yield f"preallocated.jsonl.{suffix}", first + bytes(20_000)
    yield "hole.jsonl", encoded("jsonl", THIRDS[0]) + bytes(4096) + encoded("jsonl", THIRDS[2])
    yield "hole.tar", WHOLE_TAR[: 4 * SAMPLE] + bytes(4 * SAMPLE) + WHOLE_TAR[8 * SAMPLE :]
    yield "one-member.tar", WHOLE_TAR[:SAMPLE] + bytes(1024) + WHOLE_TAR[SAMPLE + 1024 :]
    yield "preallocated.tar", WHOLE_TAR[: 20 * SAMPLE].ljust(len(WHOLE_TAR), b"\0")
    yield "second-cut.tar", TARS[0] + TARS[1][: 5 * SAMPLE]
    yield "zeros.tar", bytes(1 << 16)


SOUND, DAMAGED = dict(sound()), dict(damaged())


@pytest.mark.parametrize("name", SOUND)
def test_joined_and_padded_files_give_all_their_rows(raw, dest, name):
    path = put(raw / name, SOUND[name])
    assert numbers(sds.open(path)) == numbers(sds.convert(path, dest, workers=1)) == list(range(60))


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_an_error_and_never_a_bad_row(raw, dest, name):
    put(raw / name, DAMAGED[name])
    put(raw / f"sound.{name.partition('.')[2]}", TARS[0] if name.endswith("tar") else encoded("jsonl", THIRDS[0]))
    with pytest.raises(sds.StreamdsError, match=name):
        list(loader(sds.open(raw), skip_errors=1000))
    with pytest.raises(sds.StreamdsError, match=name):
        sds.convert(raw, dest, workers=1, rejects=raw.parent / "rejects.jsonl")
