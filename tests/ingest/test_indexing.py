"""``sds.index``, and the Parquet types that it and ``convert`` must read alike."""

import datetime as dt
import json
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import streamds as sds
from streamds.errors import StreamdsError
from streamds.sources import verify
from streamds.storage import Store
from tests.ingest.converting import parquet_bytes
from tests.ingest.readers.reading import write
from tests.numbered import loader, resumed

both_ways = pytest.mark.parametrize("make", [sds.convert, sds.index])


def test_partition_folders_are_columns(raw, dest):
    places = ["year=2023/lang=en", "year=2024/lang=__HIVE_DEFAULT_PARTITION__", "year=2024/id=9/lang=fr"]
    rows = [{"id": 1}, {"id": 2}, {"id": 3}]
    write(raw, {f"{place}/p.parquet": parquet_bytes(rows, row_group_size=2) for place in places})
    converted, indexed = sds.convert(raw, dest), sds.index(raw)
    assert list(indexed) == list(converted) == list(sds.open(raw))
    assert (indexed[0], indexed[-1]) == ({"id": 1, "year": 2023, "lang": "en"}, {"id": 3, "year": 2024, "lang": None})
    assert [row["year"] for row in sds.open(raw, columns="year")] == [2023] * 3 + [2024] * 6
    assert sds.index(raw).version == 1
    write(raw, {"year=old/lang=en/p.parquet": parquet_bytes(rows)})
    assert {row["year"] for row in sds.index(raw)} == {"2023", "2024", "old"}


def test_an_index_elsewhere_gives_a_dataset_that_reads(raw, dest):
    write(raw, {"train.parquet": parquet_bytes([{"id": 1}]), "test.parquet": parquet_bytes([{"id": 2}]), "a.csv": "a"})
    indexed = sds.index(raw, dest)
    assert (list(indexed), sorted(indexed.splits), len(list(raw.iterdir()))) == ([{"id": 1}], ["test", "train"], 3)
    with pytest.raises(StreamdsError, match="no Parquet files"):
        sds.index(raw / "*.csv", dest)


@pytest.mark.parametrize("largest_block", [100_000, 10**9])
def test_files_of_an_early_parquet_mr_are_read_through_an_index(raw, monkeypatch, largest_block):
    monkeypatch.setattr("streamds.format.parquet._LARGEST_BLOCK", largest_block)
    monkeypatch.setattr("streamds.format.parquet._BLOCK_BYTES", 50_000)
    rows = [{"id": id, "text": f"{id:0100}"} for id in range(2000)]
    data = parquet_bytes(rows, compression="none")
    writer = pq.read_metadata(pa.BufferReader(data)).created_by.encode()
    indexed = sds.index(write(raw, {"a.parquet": data.replace(writer, b"parquet-mr version 1.2.8".ljust(len(writer)))}))
    assert list(indexed) == rows
    assert list(indexed.select("id")) == [{"id": id} for id in range(2000)]


def test_an_index_of_the_first_release_keeps_its_rows():
    """That release left partition columns out, gave JSON as its text, and read all INT96 times as nanoseconds."""
    rows = sds.open(Path(__file__).parent / "indexed_by_release")
    assert list(rows) == [{"call": '{"x": 1}', "at": pd.Timestamp("2020-01-02 03:04:05")}]
    assert rows.schema.field("at").type == pa.timestamp("ns")


@both_ways
@pytest.mark.parametrize(
    ("times", "unit"),
    [
        ([dt.datetime(1, 1, 1), dt.datetime(9999, 12, 31, 23, 59, 59, 999999), None], "us"),
        ([pd.Timestamp("2020-01-01 00:00:00.000000001"), pd.Timestamp("1950-01-01")], "ns"),
    ],
)
def test_int96_times_keep_their_range_or_their_digits(raw, dest, make, times, unit):
    kind = pa.timestamp(unit)
    table = pa.table({"at": pa.array(times, kind), "all": pa.array([[time] for time in times], pa.list_(kind))})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False, "row_group_size": 1}
    rows = make(write(raw, {"a.parquet": parquet_bytes(table, **options)}), dest)
    assert list(rows) == [{"at": time, "all": [time]} for time in times]


@both_ways
def test_json_columns_are_objects_at_any_depth(raw, dest, make):
    values = [{"x": 1}, "text", [1, {"y": None}], "12", None]
    texts = pa.array([None if value is None else json.dumps(value) for value in values], pa.json_())
    calls = pa.StructArray.from_arrays([texts, pa.array(["[]"] * 5)], ["arguments", "name"])
    table = pa.table({"top": texts, "calls": pa.ListArray.from_arrays(list(range(6)), calls)})
    expected = [{"top": value, "calls": [{"arguments": value, "name": "[]"}]} for value in values]
    assert list(make(write(raw, {"a.parquet": parquet_bytes(table)}), dest)) == list(sds.from_rows(table)) == expected


@pytest.fixture
def classes(raw, monkeypatch):
    """Twelve files that are sorted by class, each one large row group whose text spans several hashed pieces."""
    monkeypatch.setattr("streamds.format.parquet._LARGEST_BLOCK", 100_000)
    monkeypatch.setattr("streamds.format.parquet._BLOCK_BYTES", 10_000)
    raw.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for label in range(12):
        ids = range(600 * label, 600 * label + 600)
        nested = [{"text": random.bytes(150).hex(), "ids": [number]} for number in ids]
        table = pa.table({"id": ids, "label": [label] * 600, "nested": nested})
        options = {"compression": "none", "use_dictionary": False, "data_page_size": 4096, "write_batch_size": 16}
        pq.write_table(table, raw / f"part-{label:02}.parquet", **options)
    return raw


def test_an_index_mixes_large_row_groups_as_well_as_no_index(classes, dest):
    def seen(data):
        batches = islice(loader(data.shuffle(buffer="256KiB").select("label").batch(64)), 20)
        return np.mean([len(set(batch["label"])) for batch in batches])

    assert seen(sds.index(classes, dest)) > 11.5 < seen(sds.open(classes))


@pytest.mark.parametrize("largest_block", [100_000, 1_000_000])
def test_a_filter_fetches_no_more_with_an_index(classes, dest, monkeypatch, largest_block):
    def fetched(data):
        assert [row["id"] for row in data.filter(pc.field("label") == 3)] == list(range(1800, 2400))
        return data._reader.io_stats["bytes_fetched"]

    monkeypatch.setattr("streamds.format.parquet._LARGEST_BLOCK", largest_block)
    one_file = (classes / "part-03.parquet").stat().st_size
    assert 0.9 * one_file < fetched(sds.index(classes, dest)) < min(fetched(sds.open(classes)) + 8000, 1.3 * one_file)


def test_indexed_parts_beside_other_shards_come_once_and_resume(classes):
    pq.write_table(pa.table({"id": range(7200, 7210)}), classes / "part-12.parquet", row_group_size=4)
    rows = [*sds.open(classes), {"id": 7210}]
    sds.index(classes)
    data = pickle.loads(pickle.dumps(sds.convert(rows[-1:], classes, mode="append")))
    assert list(data) == rows and data[4321] == rows[4321] and not verify(Store(classes)).problems
    stream = data.shuffle(buffer=900).select("id").batch(50)
    first = loader(stream, lanes=3)
    batches = [*islice(first, 31), *resumed(stream, first.state_dict())]
    assert sorted(number for batch in batches for number in batch["id"]) == list(range(7211))


def test_no_row_of_a_damaged_piece_of_a_large_row_group_is_given(classes):
    rows, data = list(sds.open(classes)), sds.index(classes)
    stored = bytearray((path := classes / "part-00.parquet").read_bytes())
    stored[stored.index(rows[500]["nested"]["text"].encode())] ^= 1
    path.write_bytes(stored)
    with pytest.raises(StreamdsError, match=r"part-00.parquet.*changed or moved since it was indexed"):
        data[500]
    assert data[700] == rows[700]
