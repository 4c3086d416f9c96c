"""NumPy arrays and columns that some rows lack are stored as Arrow, beside the msgpack of earlier datasets."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpies

import streamds as sds
from streamds.columns.extensions import MSGPACK, NumpyType, OptionalType
from streamds.columns.values import decode_values
from streamds.format import Destination
from streamds.sources import open_split, verify
from streamds.storage import Store
from tests.format.datasets import exactly, read_rows, write
from tests.format.test_specification import newest, read_independently

_folders = (f"memory://arrays/{number}" for number in itertools.count())

# The first release wrote ``sample(0, 6)`` to the split "train", and [{"a": 1}] and then [{"b": "x"}] to "appended".
AS_MSGPACK = Path(__file__).parent / "stored_as_msgpack"


def sample(start, stop):
    rows = [{"n": n, "ids": np.arange(n % 300, dtype=np.int32), "note": "x" * (n % 700)} for n in range(start, stop)]
    return [row if row["n"] % 3 else {"n": row["n"], "ids": row["ids"]} for row in rows]


def in_full(rows):
    """Unlike ``repr``, this shows every bit of an array."""
    return [
        {
            key: (value.dtype.str, value.shape, value.tobytes()) if hasattr(value, "dtype") else value
            for key, value in row
        }
        for row in map(dict.items, rows)
    ]


@given(st.sampled_from(["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8"]), st.integers(1, 3), st.data())
def test_arrays_of_one_dtype_come_back_exactly_and_are_measured(dtype, rank, data):
    arrays = numpies.arrays(dtype, numpies.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3))
    row = st.fixed_dictionaries({"n": st.just(0)}, optional={"value": st.none() | arrays | arrays.map(np.transpose)})
    parts = data.draw(st.lists(st.lists(row, min_size=1, max_size=4), min_size=1, max_size=3))
    rows = list(itertools.chain(*parts))
    reader = write(next(_folders), *parts, block_rows=3)
    assert in_full(read_rows(reader)) == in_full(rows)
    assert MSGPACK not in reader.schema.types
    if lengths := [len(row["value"]) for row in rows if row.get("value") is not None]:
        known = reader.statistics["value"]
        assert known[-3:] == (min(lengths), max(lengths), sum(lengths)) and known.nulls == len(rows) - len(lengths)


@pytest.mark.parametrize(
    "values",
    [
        [np.ones(2, np.int32), np.ones(2, np.int64)],
        [np.ones(2, np.int32), [1, 1]],
        [np.ones(2, ">i4")],
        [np.array(5)],
        [np.ones(2, np.complex64)],
        [np.ones(2, np.longdouble)],
    ],
)
def test_arrays_that_arrow_would_change_stay_msgpack(tmp_path, values):
    rows = [{"value": value} for value in values]
    for folder, parts in (("together", [rows]), ("apart", [[row] for row in rows])):
        reader = write(tmp_path / folder, *parts)
        assert reader.schema.types == [MSGPACK] and exactly(read_rows(reader)) == exactly(rows)


def test_a_split_requires_only_what_it_uses(tmp_path):
    array = np.ones(2)
    splits = {
        "plain": ([[{"a": 1}, {"a": "mixed"}]], []),
        "arrays": ([[{"a": array}]], ["ndarray"]),
        "lacking": ([[{"a": 1}], [{"b": 1}]], ["optional"]),
        "both": ([[{"a": array}, {}]], ["ndarray", "optional"]),
        "in a shard alone": ([[{"a": array}], [{"a": "mixed"}]], ["ndarray"]),
    }
    for split, (parts, requires) in splits.items():
        write(tmp_path, *parts, split=split)
        assert newest(tmp_path)["splits"][split]["requires"] == requires


def test_a_reader_written_from_the_page_reads_them(tmp_path):
    rows = [*sample(0, 7), {"n": 7, "ids": None, "note": None, "grid": np.arange(6.0).reshape(2, 3)}]
    write(tmp_path, rows, block_rows=3)
    assert in_full(read_independently(tmp_path, "train")[0]) == in_full(rows)


def test_shards_of_msgpack_and_of_arrow_stand_side_by_side(tmp_path):
    folder = shutil.copytree(AS_MSGPACK, tmp_path / "copy")
    assert sds.open(folder).schema.types == [pa.int64(), MSGPACK, MSGPACK]
    dataset = sds.convert(sample(6, 12), folder, mode="append")
    assert in_full(dataset) == in_full(sample(0, 12)) and dataset.column("ids").lengths().max() == 11
    assert verify(Store(folder)).problems == []


def test_committing_the_same_shards_again_keeps_an_earlier_split_as_it_is(tmp_path):
    folder = shutil.copytree(AS_MSGPACK, tmp_path / "copy")
    destination = Destination(Store(folder), "overwrite")
    before = destination.version
    assert destination.commit({"appended": destination.contents("appended")}) == before
    reader = open_split(folder, split="appended")
    assert reader.schema.types == [MSGPACK, MSGPACK] and read_rows(reader) == [{"a": 1}, {"b": "x"}]


def test_rows_in_memory_keep_the_fingerprint_and_order_of_the_first_release():
    dataset = sds.from_rows(sample(0, 2000))
    assert dataset._reader.fingerprint == "5e9d35a3c74914ddcc09b5c7966caccb"
    assert [row["n"] for row in dataset.shuffle(buffer="400KB", seed=1)][::250] == [
        616,
        1163,
        1116,
        1826,
        42,
        1989,
        886,
        1572,
    ]


@pytest.mark.parametrize("stored", [True, False])
def test_questions_about_such_columns_need_no_rows(tmp_path, monkeypatch, stored):
    frame = pd.DataFrame({"ids": [row["ids"] for row in sample(0, 50)]})
    arrays, notes = (
        sds.convert(source, tmp_path / name) if stored else sds.from_rows(source)
        for name, source in (("frame", frame), ("rows", sample(0, 50)))
    )
    assert arrays.column("ids").lengths().to_numpy().tolist() == list(range(50))
    assert arrays[10:20].column("ids").lengths().max() == 19
    assert in_full(arrays.to_pandas().to_dict("records")) == in_full(frame.to_dict("records"))
    assert pa.table(notes).to_pylist()[3] == {"n": 3, "ids": [0, 1, 2], "note": None}
    monkeypatch.delattr(type(arrays._reader), "read")
    assert arrays.column("ids").lengths().max() == notes.column("note").lengths().max() == 49
    assert notes.column("note").lengths().count() == 33


def test_each_array_owns_its_memory(tmp_path):
    dataset = sds.convert(sample(1, 4), tmp_path, shuffle=0)
    assert all(row["ids"].flags.owndata and row["ids"].flags.writeable for row in sds.Loader(dataset, num_workers=1))


def test_stored_arrays_are_untrusted():
    with_null = NumpyType.of(pa.int64(), vectors=True).wrap_array(pa.array([[1, None]]))
    misshapen = NumpyType.of(pa.int64(), vectors=False).wrap_array(pa.array([{"data": [1], "shape": [2, 2]}]))
    for column in (with_null, misshapen):
        with pytest.raises(sds.StreamdsError, match="has no Python form"):
            decode_values(column)


def test_an_optional_column_of_wide_text_is_stored_as_plain_text(tmp_path):
    kind = OptionalType.of(pa.large_string())
    column = kind.wrap_array(pa.array([{"value": "a"}, None, {"value": None}], kind.storage_type))
    assert read_rows(write(tmp_path, pa.table({"text": column}))) == [{"text": "a"}, {}, {"text": None}]
