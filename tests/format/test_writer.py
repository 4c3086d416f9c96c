import threading

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest

from streamds.columns.values import encode_rows
from streamds.errors import StreamdsError
from streamds.format import IDENTITY, Contents, Destination, ShardWriter, arrow_shards, identities, writer
from streamds.format.schema import plain_batches
from streamds.sources import open_split
from streamds.storage import Store
from streamds.storage.local import LocalBackend
from tests.format.datasets import every_type, numbered, read_identities, read_rows, write, write_shards


def test_blocks_and_shards_keep_to_their_sizes(tmp_path):
    rows = [{"text": "x" * 996} for _ in range(100)]  # With its offset, each takes 1,000 bytes.
    reader = write(tmp_path, rows, block_size=4500, shard_size="30kB")
    assert reader.shard_rows.tolist() == [30, 30, 30, 10]
    assert reader.block_tables([3])[0].rows.tolist() == [4, 4, 2]
    assert reader.column_sizes["text"] == reader.shard_sizes.sum() == pytest.approx(100_000, rel=0.01)
    assert reader.stored_size == sum(path.stat().st_size for path in (tmp_path / "shards").iterdir())


def test_a_row_larger_than_block_and_shard_is_read_back(tmp_path):
    rows = [{"data": b"a"}, {"data": np.random.default_rng(0).bytes(100_000)}, {"data": b"b"}]
    assert read_rows(write(tmp_path, rows, block_size=100, shard_size=1000)) == rows


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_shards, "MAX_BLOCK_SIZE", 1000)
    with pytest.raises(StreamdsError, match="the limit is 2 GiB"):
        write(tmp_path, [{"a": "x" * 600, "b": "x" * 600}])


def test_an_array_past_32_bit_offsets_is_taken_in_small_batches():
    zeros = pa.py_buffer(np.zeros(2100 << 20, np.uint8))  # Untouched pages take no memory.
    array = pa.Array.from_buffers(pa.large_binary(), 2100, [None, pa.py_buffer(np.arange(2101) << 20), zeros])
    for rows in (array, array.slice(2090)):
        batch = next(plain_batches(pa.table({"data": rows})))
        assert batch.schema.types == [pa.binary()] and batch.nbytes <= 32 << 20
        assert batch["data"][0].as_py() == bytes(1 << 20)


def test_very_many_columns_get_larger_blocks(tmp_path):
    table = pa.table({f"c{number}": np.arange(1024) for number in range(128)})
    assert write(tmp_path, table).block_tables([0])[0].rows.tolist() == [512, 512]


def test_a_shard_ends_before_its_table_is_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "most_blocks", lambda schema: 3)
    reader = write(tmp_path, numbered(0, 15), block_rows=2, origin="a.txt")
    assert reader.shard_rows.tolist() == [6, 6, 3]
    assert read_rows(reader) == numbered(0, 15)
    assert read_identities(reader) == identities("a.txt", 0, 15).tolist()
    assert reader.statistics["n"].sum == sum(range(15))


def test_bytes_do_not_depend_on_how_calls_divide_the_rows(tmp_path):
    table = pa.concat_tables([every_type()] * 20).combine_chunks()
    records = []
    for step in (60, 7, 1):
        with ShardWriter(Store(tmp_path), block_rows=9, shard_size=4000) as shards:
            for start in range(0, 60, step):
                shards.write(table.slice(start, step))
            records.append(shards.close())
    assert len(records[0]) > 1 and records[0] == records[1] == records[2]


def test_records_survive_plain_msgpack(tmp_path):
    shards = write_shards(tmp_path, pa.table({"large": pa.array([2**64 - 1] * 2, "uint64")}))
    Destination(Store(tmp_path)).commit({"train": Contents(msgpack.unpackb(msgpack.packb(shards)))})
    assert open_split(tmp_path).statistics["large"].sum == 2**65 - 2


def test_identities_follow_the_source_or_the_stored_column(tmp_path):
    shuffled = identities("c.txt", 0, 3)[::-1]
    with ShardWriter(Store(tmp_path), block_rows=4) as shards:
        shards.write(encode_rows(numbered(0, 3)), "a.txt")
        shards.write(encode_rows(numbered(3, 5)), "b.txt", first=70)
        shards.write(encode_rows(numbered(5, 7)), "a.txt")
        shards.write(encode_rows(numbered(7, 10)).append_column(IDENTITY, pa.array(shuffled)))
        shards.write(encode_rows(numbered(10, 11)), first=0)
        Destination(Store(tmp_path)).commit({"train": Contents(shards.close())})
    reader = write(tmp_path, numbered(11, 13), mode="append")
    parts = [("a.txt", 0, 3), ("b.txt", 70, 2), ("a.txt", 3, 2), None, (0, 0, 1), (1, 0, 2)]
    assert read_identities(reader) == np.concatenate([identities(*p) if p else shuffled for p in parts]).tolist()
    assert reader.schema.names == ["n", "text"] and read_rows(reader) == numbered(0, 13)


def test_uploads_overlap_the_writing(tmp_path, monkeypatch):
    put, allowed = LocalBackend.put, threading.Event()
    monkeypatch.setattr(LocalBackend, "put", lambda *arguments: allowed.wait(60) and put(*arguments))
    with ShardWriter(Store(tmp_path)) as shards:
        for start in (0, 1):
            shards.write(encode_rows(numbered(start, start + 1)))
            shards.cut()
        assert not (tmp_path / "shards").exists()
        allowed.set()
        assert all((tmp_path / shard["name"]).exists() for shard in shards.close())


def test_a_failed_upload_fails_every_later_close(tmp_path):
    (tmp_path / "shards").write_text("in the way")
    with ShardWriter(Store(tmp_path)) as shards:
        shards.write(encode_rows(numbered(0, 1)))
        for _ in range(2):
            with pytest.raises(StreamdsError, match="Cannot write"):
                shards.close()


@pytest.mark.parametrize(
    "option", [{"block_size": "2GiB"}, {"block_rows": 0}, {"shard_size": "large"}, {"compression_level": 23}]
)
def test_bad_options_are_named(tmp_path, option):
    with pytest.raises(StreamdsError, match=next(iter(option))):
        ShardWriter(Store(tmp_path), **option)


def test_pyarrow_reads_a_shard_as_a_file_and_as_a_stream(tmp_path):
    write(tmp_path, every_type(), block_rows=2)
    (path,) = (tmp_path / "shards").iterdir()
    assert pa.ipc.open_file(path).read_all() == every_type()
    assert pa.ipc.open_stream(path.read_bytes()[8:]).read_all() == every_type()


def test_polars_and_duckdb_read_a_shard(tmp_path):
    polars, duckdb = pytest.importorskip("polars"), pytest.importorskip("duckdb")
    write(tmp_path, [row | {"mixed": [1, "a"]} for row in numbered(0, 5)], block_rows=2)
    (path,) = (tmp_path / "shards").iterdir()
    frame = polars.read_ipc(path)
    assert frame.select("n", "text").to_dicts() == numbered(0, 5)
    assert msgpack.unpackb(frame["mixed"][0]) == [1, "a"]
    shards = pyarrow.dataset.dataset(path.parent, format="arrow")
    assert duckdb.from_arrow(shards).aggregate("sum(n)").fetchall() == [(10,)]
