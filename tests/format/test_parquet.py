import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamds.errors import StreamdsError
from streamds.format import Contents, Destination, collect_garbage, identities
from streamds.format.parquet_shards import index_parquet
from streamds.sources import Run, open_split, verify
from streamds.storage import Store
from tests.format.datasets import exactly, numbered, read_identities, read_rows, write


def index(folder, *names, allow_outside=False):
    store = Store(folder, allow_outside=allow_outside)
    shards = [shard for name in names if (shard := index_parquet(store, name))]
    Destination(store, "overwrite").commit({"train": Contents(shards)})
    return open_split(folder, allow_outside=allow_outside)


def save(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)


def test_row_groups_are_blocks_and_nothing_is_copied(tmp_path):
    random = np.random.default_rng(0)
    rows = [{"a": {"b": n, "c": [n]}, "image": random.bytes(10_000), "a.b": f"row {n}"} for n in range(50)]
    save(tmp_path / "wide.parquet", rows, row_group_size=20, write_statistics=False)
    reader = index(tmp_path, "wide.parquet")
    assert reader.block_tables([0])[0].rows.tolist() == [20, 20, 10]
    assert read_rows(reader, ["a.b"], [Run(0, 1, 3)]) == [{"a.b": row["a.b"]} for row in rows[20:]]
    assert reader.io_stats["bytes_fetched"] < 10_000
    assert read_rows(reader) == rows
    assert read_identities(reader) == identities("wide.parquet", 0, 50).tolist()
    assert reader.statistics["image"].sum_length == 500_000
    assert sum(path.stat().st_size for path in (tmp_path / "shards").iterdir()) < 1000


def test_parquet_and_arrow_shards_share_a_split_and_gc_spares_the_files(tmp_path):
    save(tmp_path / "a.parquet", numbered(0, 3))
    pq.write_table(pa.table({"n": pa.array([], "int64")}), tmp_path / "empty.parquet")
    index(tmp_path, "a.parquet", "empty.parquet")
    assert read_rows(write(tmp_path, numbered(3, 5), mode="append")) == numbered(0, 5)
    write(tmp_path, numbered(5, 6), mode="overwrite")
    collect_garbage(Store(tmp_path), grace=0)
    assert (tmp_path / "a.parquet").exists() and len(list((tmp_path / "shards").iterdir())) == 1


@pytest.mark.parametrize("rows", [numbered(1, 5), numbered(0, 8), numbered(0, 2), None])
def test_a_file_changed_since_is_an_error(tmp_path, rows):
    save(tmp_path / "a.parquet", numbered(0, 4), row_group_size=2)
    index(tmp_path, "a.parquet")
    (tmp_path / "a.parquet").unlink()
    if rows:
        save(tmp_path / "a.parquet", rows, row_group_size=2)
    with pytest.raises(StreamdsError, match=r"a.parquet.*changed or moved since it was indexed"):
        read_rows(open_split(tmp_path), runs=[Run(0, 0, 1)])
    assert len(verify(Store(tmp_path)).problems) == 1


def test_a_file_outside_the_dataset_needs_permission(tmp_path):
    save(tmp_path / "a.parquet", numbered(0, 3))
    for name in ("../a.parquet", str(tmp_path / "a.parquet")):
        assert read_rows(index(tmp_path / "index", name, allow_outside=True)) == numbered(0, 3)
        with pytest.raises(StreamdsError, match="allow_outside=True"):
            read_rows(open_split(tmp_path / "index"))


def test_credentials_are_never_written_to_a_table(tmp_path):
    with pytest.raises(StreamdsError, match="holds credentials") as refusal:
        index(tmp_path, "memory://user:secret@bucket/a.parquet", allow_outside=True)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("data", [b"", b"n,text\n1,one\n2,two\n", b"PAR1" + bytes(20) + b"\x14\0\0\0PAR1"])
def test_what_is_not_parquet_is_refused(tmp_path, data):
    (tmp_path / "a.parquet").write_bytes(data)
    with pytest.raises(StreamdsError, match=r"a.parquet cannot be indexed as Parquet"):
        index(tmp_path, "a.parquet")


def test_apaches_cases_read_as_pyarrow_reads_them(tmp_path, public_data):
    paths = sorted((public_data / "parquet-testing").glob("*.parquet"))
    assert paths
    for path in paths:
        shutil.copy(path, tmp_path)
        rows = read_rows(index(tmp_path, path.name))
        assert exactly(rows) == exactly(pq.read_table(path).to_pylist()), path.name
