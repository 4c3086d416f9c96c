"""``sds.index``, and the Parquet types that it and ``convert`` must read alike."""

import datetime as dt
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import streamds as sds
from streamds.errors import StreamdsError
from tests.ingest.converting import parquet_bytes
from tests.ingest.readers.reading import write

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
