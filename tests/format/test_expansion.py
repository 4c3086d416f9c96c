"""Small Parquet files that stand for a hundred gigabytes, and repetitive ones that are real."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamds as sds
from streamds.format import expansion


def repeated(text, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int8), [text])


BOMBS = {
    "a dictionary": lambda: repeated("x" * 1_000_000, 100_000),
    "one list": lambda: pa.ListArray.from_arrays([0, 100_000], repeated("x" * 1_000_000, 100_000)),
    "after an empty row": lambda: pa.ListArray.from_arrays([0, 0, 100_000], repeated("x" * 1_000_000, 100_000)),
    "a record's field": lambda: pa.StructArray.from_arrays([repeated("x" * 1_000_000, 100_000)], ["inner"]),
}
WAYS = {
    "convert": lambda path: sds.convert(path, path.parent / "out"),
    "index": lambda path: sds.index(path, path.parent),
    "open": lambda path: next(iter(sds.open(path))),
}


@pytest.fixture(params=WAYS)
def read(request):
    return WAYS[request.param]


@pytest.mark.parametrize("kind", BOMBS)
def test_a_file_that_expands_without_bound_is_refused(tmp_path, kind, read):
    pq.write_table(
        pa.table({"a": BOMBS[kind]()}), path := tmp_path / "a.parquet", compression="zstd", store_schema=False
    )
    assert path.stat().st_size < 2000
    with pytest.raises(sds.StreamdsError, match=r"a\.parquet.*expands to over 1\.0 GiB"):
        read(path)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (np.zeros(2_000_000, np.int64), {}),
        (np.zeros(2_000_000, np.int64), {"row_group_size": 100_000}),
        (pa.nulls(20_000, pa.binary(1000)), {}),
        (["x" * 1000] * 20_000, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
)
def test_runs_nulls_and_shared_starts_count_too(tmp_path, monkeypatch, column, options, read):
    monkeypatch.setattr(expansion, "FREE_BYTES", 4 << 20)
    monkeypatch.setattr(expansion, "MOST_RATIO", 100)
    pq.write_table(pa.table({"a": column}), path := tmp_path / "a.parquet", compression="zstd", **options)
    with pytest.raises(sds.StreamdsError, match="expands to over"):
        read(path)


def test_one_long_value_among_many_short_ones_is_no_cause_for_refusal(tmp_path, read):
    texts = pa.DictionaryArray.from_arrays(np.arange(100_000, dtype=np.int32).clip(0, 1), ["x" * 500_000, "short"])
    pq.write_table(pa.table({"a": texts}), path := tmp_path / "a.parquet", compression="zstd", store_schema=False)
    assert read(path)
