import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgpack
import pyarrow as pa
import pytest
import zstandard

from streamds.columns.values import MSGPACK, decode_values
from streamds.errors import StreamdsError
from streamds.sources import open_split
from tests.format.damage import INDEX, Forger, numbers, packed
from tests.format.datasets import numbered, read_rows, write


@pytest.fixture
def forger(tmp_path):
    write(tmp_path, numbered(0, 10), block_rows=4)
    return Forger(tmp_path)


def refused(folder, words):
    with pytest.raises(StreamdsError, match=words):
        read_rows(open_split(folder))


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is set the Linux way")
def test_seeded_damage_gives_right_rows_or_an_error(tmp_path):
    command = [sys.executable, "-m", "tests.format.damage", str(tmp_path), "0", "350"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stdout[-200:] + run.stderr


def test_a_shard_that_is_cut_or_flipped_is_an_error_not_a_short_epoch(tmp_path, forger):
    reader = open_split(tmp_path)
    reader.block_tables([0])
    last = numbers(forger.table["starts"])[-1] + 20
    for data in (forger.data[:last], forger.data[:last] + bytes([forger.data[last] ^ 1]) + forger.data[last + 1 :]):
        forger.path.write_bytes(data)
        with pytest.raises(StreamdsError, match=f"{forger.path.name}.*streamds verify"):
            read_rows(reader)


def test_blocks_past_four_gigabytes_are_read(tmp_path, forger):
    shift = 2**32 + 8
    forger.table["starts"] = packed([start + shift for start in numbers(forger.table["starts"])])
    forger.save_table(place=2 * shift)  # The file is sparse.
    with open(forger.path, "r+b") as file:
        file.write(bytes(len(forger.data)))
        file.seek(shift)
        file.write(forger.data)
    assert read_rows(open_split(tmp_path)) == numbered(0, 10)
    forger.path.unlink()


def test_a_newer_format_is_told_from_damage(tmp_path, forger):
    forger.save_index(b"anything at all", format_version=2)
    refused(tmp_path, "version 2 of the format.*Install a newer release")
    (tmp_path / INDEX).write_bytes((tmp_path / INDEX).read_bytes()[:-1])
    refused(tmp_path, "damaged.*go back one version")


@pytest.mark.parametrize("key", ["requires", "formats"])
def test_a_newer_feature_refuses_only_its_split(tmp_path, forger, key):
    forger.index["splits"]["new"] = forger.entry | {key: ["hologram"]}
    forger.save_index()
    assert read_rows(write(tmp_path, numbered(10, 11), mode="append")) == numbered(0, 11)
    with pytest.raises(StreamdsError, match=r"feature 'hologram'.*Install a newer release"):
        open_split(tmp_path, split="new")


def test_unknown_keys_are_passed_over(tmp_path, forger):
    for document in (forger.index, forger.entry, forger.entry["shards"], forger.entry["columns"][0], forger.table):
        document["added later"] = [1]
    forger.save_table()
    assert read_rows(open_split(tmp_path)) == numbered(0, 10)


@pytest.mark.parametrize(
    "document",
    [
        b"\x91" * 100_000 + b"\xc0",
        b"\x81\xa1a" * 100_000 + b"\xc0",
        b"\xdd\x00\x0f\xff\xff" * 500 + bytes(1 << 20),
        b"\x81\xa1a\xdd\x00\x80\x00\x00" + b"\x90" * (1 << 23),
        b"\x81\xa1a\xc6\xff\xff\xff\xff",
    ],
    ids=["deep lists", "deep maps", "false lengths", "many objects", "false size"],
)
@pytest.mark.parametrize("save", [Forger.save_index, Forger.save_table])
def test_documents_that_would_balloon_are_refused_first(tmp_path, forger, document, save):
    save(forger, zstandard.compress(document))
    tracemalloc.start()
    try:
        refused(tmp_path, "is damaged")
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def test_a_frame_that_states_a_huge_size_is_refused(tmp_path, forger):
    forger.save_index(b"\x28\xb5\x2f\xfd\xe0" + packed([1 << 40]) + b"\x01\0\0")
    refused(tmp_path, "over the limit of 128.0 MiB")


def test_a_type_nested_too_deep_is_refused(tmp_path, forger):
    kind = ["int64"]
    for _ in range(200):
        kind = ["list", kind]
    forger.entry["schema"] = msgpack.packb([["n", kind], ["text", ["string"]]])
    forger.save_index()
    refused(tmp_path, "nested too deep")


def test_a_buffer_cannot_be_larger_than_its_table_says(tmp_path, forger):
    start = numbers(forger.table["starts"])[2]
    forger.data[start : start + 8] = packed([1 << 30])
    forger.rehash_data()
    forger.save_table()
    refused(tmp_path, "Block 1 of .*larger than its table says")


def test_an_offset_out_of_range_never_reaches_the_user(tmp_path):
    write(tmp_path, [{"text": "abc"}])
    forger = Forger(tmp_path)
    forger.data[forger.data.index(b"\0\0\0\0\3\0\0\0", numbers(forger.table["starts"])[0] + 8) + 7] = 0x7F
    forger.rehash_data()
    forger.save_table()
    refused(tmp_path, "Block 0 of .*offset")


@pytest.mark.parametrize("node", [1, 2])
def test_a_null_key_in_a_map_does_not_abort_the_process(tmp_path, node):
    write(tmp_path, pa.table({"map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))}))
    forger = Forger(tmp_path)
    nodes = numbers(forger.table["nodes"])
    nodes[2 * node + 1] = 1
    forger.table["nodes"] = packed(nodes)
    forger.save_table()
    refused(tmp_path, "null key")


def test_cells_of_msgpack_are_untrusted_too():
    tuples = b"\xc0"
    for _ in range(100):
        tuples = msgpack.packb(msgpack.ExtType(2, b"\x91" + tuples))
    objects = msgpack.packb(msgpack.ExtType(3, msgpack.packb(["|O", [1], bytes(8)])))
    for cell in (b"\x91" * 10_000 + b"\xc0", b"\xdd\xff\xff\xff\xff", b"\x01\x02", b"", b"\xd4\x63\0", tuples, objects):
        with pytest.raises(StreamdsError):
            decode_values(MSGPACK.wrap_array(pa.array([cell], pa.large_binary())))
