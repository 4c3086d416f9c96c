import datetime as dt
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamds.errors import StreamdsError
from streamds.ingest.readers.base import Report
from tests.ingest.readers.reading import exactly, read, readers, write

TABLE = pa.table(
    {
        "id": pa.array([2**64 - 1 - number for number in range(100)], pa.uint64()),
        "kind": pa.array(["a", None] * 50).dictionary_encode(),
        "nested": [{"day": dt.date(2020, 1, 2), "scores": [-0.0, None]}] * 100,
    }
)


def saved(kind, table=TABLE, rows=10):
    sink = pa.BufferOutputStream()
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=rows, write_page_checksum=True)
    else:
        with (pa.ipc.new_file if kind == "feather" else pa.ipc.new_stream)(sink, table.schema) as writer:
            writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", ["parquet", "feather", "arrow"])
@pytest.mark.parametrize("name", ["data.{}", "data.{}.gz", "data"])
def test_values_are_kept(tmp_path, kind, name):
    data = gzip.compress(saved(kind)) if name.endswith("gz") else saved(kind)
    result = read(write(tmp_path, {name.format(kind): data}), shard_size=10)
    assert exactly(result.rows) == exactly(TABLE.to_pylist())
    assert result.lines == list(range(1, 101))
    assert (result.pieces > 1) == (kind != "arrow" and not name.endswith("gz"))


@pytest.mark.parametrize("kind", ["parquet", "feather", "arrow"])
def test_damage_and_limits(tmp_path, kind):
    path = tmp_path / f"data.{kind}"
    table = pa.table({"text": ["a", "x" * 5000, "needle"]})
    path.write_bytes(saved(kind, table))
    result = read(path, max_row_size=1000, strict=False)
    assert (len(result.rows), result.bad) == (2, [2])
    for damaged in (saved(kind, table)[:-30], saved(kind, table).replace(b"needle", b"need\xffe")):
        path.write_bytes(damaged)
        with pytest.raises(StreamdsError, match=path.name):
            read(path)


def test_a_dictionary_is_not_spread_out_all_at_once(tmp_path):
    text = pa.DictionaryArray.from_arrays(pa.array([0] * 100, pa.int32()), ["x" * 2**20])
    table = pa.table({"text": text})
    write(tmp_path, {"a.parquet": saved("parquet", table, 100), "b.arrow": saved("arrow", table, 100)})
    pq.write_table(table, tmp_path / "c.parquet", store_schema=False)
    for reader in readers(tmp_path)[0]:
        sizes = [rows.size for piece in reader.sections() for rows in reader.read(piece, Report())]
        assert sum(sizes) == 100
        assert max(sizes) <= 16


def test_partition_folders_become_columns(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 2], "year": [2023, 2024], "zip": ["01", "2"]}), tmp_path, ["year", "zip"])
    assert read(tmp_path).rows == [{"x": 1, "year": 2023, "zip": "01"}, {"x": 2, "year": 2024, "zip": "2"}]


def test_a_saved_dataset_gives_its_splits_and_label_names(tmp_path):
    label = {"_type": "ClassLabel", "names": ["no", "yes"]}
    features = {"label": label, "tags": {"_type": "List", "feature": label}, "meta": {"feature": {"_type": "Value"}}}
    table = pa.table(
        {"label": [1], "tags": [[0]]}, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    files = {"dataset_dict.json": '{"splits": ["train", "hard"]}'}
    for split in ("train", "hard"):
        files[f"{split}/state.json"] = '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}'
        files[f"{split}/dataset_info.json"] = "{}"
        files[f"{split}/data-00000-of-00001.arrow"] = files[f"{split}/cache-1f.arrow"] = saved("arrow", table)
    result = read(write(tmp_path, files))
    assert result.rows == table.to_pylist() * 2
    assert sorted(result.splits.values()) == ["hard", "train"]
    assert result.labels == {"label": ["no", "yes"], "tags": ["no", "yes"]}
    (tmp_path / "hard/data-00000-of-00001.arrow").unlink()
    with pytest.raises(StreamdsError, match="which is missing"):
        read(tmp_path)
