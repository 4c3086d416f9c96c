import datetime as dt
import itertools
import math
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamds.columns.values import MSGPACK, decode_values, encode_rows, pack_values
from streamds.errors import StreamdsError
from streamds.format import ColumnStatistics
from streamds.sources import memory_split
from tests.format.datasets import every_type, exactly, numbered, read_identities, read_rows, write

_folders = (f"memory://round-trips/{number}" for number in itertools.count())

scalars = [
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.integers(0, 9),
    st.floats(),
    st.text(max_size=5),
    st.binary(max_size=5),
    st.dates(),
    st.datetimes(),
    st.times(),
    st.timedeltas(),
    st.uuids(),
    st.decimals(allow_nan=False, places=2, min_value=-99, max_value=99),
]
keys = st.sampled_from("abc")
anything = st.recursive(
    st.one_of(scalars),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=2) | st.tuples(inner),
    max_leaves=4,
)
# Values that share a shape, so that native types and their unification are tried as often as msgpack is.
shapes = st.recursive(
    st.sampled_from(scalars),
    lambda inner: (
        inner.map(lambda shape: st.lists(st.none() | shape, max_size=3))
        | inner.map(lambda shape: st.fixed_dictionaries({"x": st.none() | shape}))
    ),
    max_leaves=3,
)


@given(st.lists(st.lists(st.dictionaries(keys, anything), min_size=1, max_size=4), min_size=1, max_size=3))
def test_any_rows_come_back_exactly(parts):
    reader = write(next(_folders), *parts, block_rows=2)
    assert exactly(read_rows(reader)) == exactly(itertools.chain(*parts))


@given(shapes, st.data())
def test_rows_of_one_shape_come_back_exactly(shape, data):
    rows = st.lists(st.fixed_dictionaries({"value": st.none() | shape}), min_size=1, max_size=4)
    parts = data.draw(st.lists(rows, min_size=1, max_size=3))
    assert exactly(read_rows(write(next(_folders), *parts, block_rows=3))) == exactly(itertools.chain(*parts))


@pytest.mark.parametrize("block_rows", [1, 2, 1024])
def test_every_stored_type_keeps_its_type_and_values(tmp_path, block_rows):
    table = every_type()
    reader = write(tmp_path, table, table.slice(1), block_rows=block_rows)
    assert reader.schema == table.schema
    assert read_rows(reader) == table.to_pylist() + table.slice(1).to_pylist()
    for name in table.schema.names:
        assert read_rows(reader, [name])[:3] == table.select([name]).to_pylist()


@pytest.mark.parametrize(
    ("array", "stored"),
    [
        (pa.array(["a", None, "a"]).dictionary_encode(), pa.string()),
        (pa.array(["a", None, "b"], pa.large_string()), pa.string()),
        (pa.array(["a", None, "b" * 20], pa.string_view()), pa.string()),
        (pa.array([[1], None, [2, 3]], pa.large_list(pa.int8())), pa.list_(pa.int8())),
        (pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())), pa.list_(pa.int8())),
        (pa.array([[1], [], [2]], pa.list_(pa.field("element", pa.int8(), False))), pa.list_(pa.int8())),
        (pa.array([[None], None, [None] * 2], pa.large_list(pa.null())), pa.list_(pa.null())),
        (pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]), pa.string()),
        (pa.array([{}, None, {}], pa.struct([])), pa.struct([])),
        (pa.array([[], None, []], pa.list_(pa.int8(), 0)), pa.list_(pa.int8(), 0)),
        (pa.UnionArray.from_sparse(pa.array([0, 1, 0], "int8"), [pa.array([1, 2, 3]), pa.array(list("abc"))]), MSGPACK),
    ],
)
def test_other_arrow_types_are_stored_as_plain_ones(tmp_path, array, stored):
    table = pa.table({"value": array})
    reader = write(tmp_path, table, table.slice(1), block_rows=2)
    assert reader.schema.types == [stored]
    assert read_rows(reader) == table.to_pylist() + table.slice(1).to_pylist()


@pytest.mark.parametrize(
    ("first", "second", "unified"),
    [
        (pa.array([1], "int8"), pa.array([2**31], "uint32"), pa.int64()),
        (pa.array([-1]), pa.array([2**64 - 1], "uint64"), MSGPACK),
        (pa.array([2**53 + 1]), pa.array([1.0]), MSGPACK),
        (pa.array([0.1], "float32"), pa.array([0.1]), pa.float64()),
        (pa.nulls(2), pa.array(["x"]), pa.string()),
        (pa.array([[], [None]]), pa.array([["x"]]), pa.list_(pa.string())),
        (pa.array([[1, 2]], pa.list_(pa.int64(), 2)), pa.array([[3]]), pa.list_(pa.int64())),
        (pa.array([{"a": None}]), pa.array([{"a": 1}]), pa.struct({"a": pa.int64()})),
        (pa.array([{"a": 1}]), pa.array([{"b": 1}]), MSGPACK),
    ],
)
def test_unlike_shards_are_unified_with_no_value_changed(tmp_path, first, second, unified):
    reader = write(tmp_path, pa.table({"value": first}), pa.table({"value": second}))
    assert reader.schema.types == [unified]
    assert repr([row["value"] for row in read_rows(reader)]) == repr(first.to_pylist() + second.to_pylist())


def test_values_that_msgpack_lacks(tmp_path):
    zone = dt.timezone(dt.timedelta(hours=2))
    values = [2**70, -0.0, (1, (2,)), Decimal("1.00"), uuid.UUID(int=1), dt.datetime(2020, 1, 1, tzinfo=zone), {1: 2}]
    values += [np.arange(6, dtype=">i2").reshape(2, 3), np.zeros((0, 2), np.float16), np.array(["é"])]
    rows = [{"value": value} for value in values]
    assert exactly(read_rows(write(tmp_path, rows))) == exactly(rows)


def test_a_key_that_a_row_lacks_is_not_null(tmp_path):
    write(tmp_path, [{"a": 1}, {"a": None}, {}])
    reader = write(tmp_path, [{"a": 2, "b": "new"}], [{}], mode="append")
    assert read_rows(reader) == [{"a": 1}, {"a": None}, {}, {"a": 2, "b": "new"}, {}]
    assert reader.statistics["a"].nulls == 3 and reader.statistics["b"].nulls == 4


@pytest.mark.parametrize(
    ("value", "words"), [(object(), "type object"), ("\ud800", "surrogate"), (np.array([{}]), "dtype object")]
)
def test_what_cannot_be_stored_is_refused_by_row_and_column(value, words):
    with pytest.raises(StreamdsError, match=f"Row 1: in column 'x'.*{words}"):
        encode_rows([{"x": 1}, {"x": value}])


def test_a_value_nested_as_deep_as_can_be_written_can_be_read():
    value, deepest = 1, None
    with pytest.raises(StreamdsError, match="nested too deep"):
        for _ in range(2000):
            value = [value]
            deepest = pack_values([value])
    assert pack_values(decode_values(deepest)) == deepest


def test_what_could_not_be_read_is_not_written(tmp_path):
    with pytest.raises(StreamdsError, match="cannot be stored"):
        write(tmp_path, pa.table({"text": pa.array([b"\xff"]).view(pa.string())}))
    with pytest.raises(StreamdsError, match="used twice"):
        write(tmp_path, pa.table([[1], [2]], names=["a", "a"]))


def test_a_value_with_no_python_form_says_what_to_do():
    with pytest.raises(StreamdsError, match="columns="):
        decode_values(pa.array([2**62], pa.timestamp("s")))


@given(
    st.lists(
        st.lists(
            st.fixed_dictionaries(
                {
                    "whole": st.none() | st.integers(-(2**63), 2**63 - 1),
                    "real": st.none() | st.just(math.nan) | st.integers(-99, 99).map(float),
                    "text": st.none() | st.text(max_size=5),
                    "items": st.none() | st.lists(st.booleans(), max_size=4),
                }
            ),
            min_size=1,
            max_size=4,
        ),
        min_size=1,
        max_size=3,
    )
)
def test_statistics_are_exact(parts):
    reader = write(next(_folders), *parts)
    for name, statistics in reader.statistics.items():
        values = [row[name] for part in parts for row in part]
        present = [value for value in values if value is not None and value == value]
        numbers = list(map(len, present)) if name in ("text", "items") else present
        figures = [fold(numbers) if numbers else None for fold in (min, max, sum)]
        nulls = values.count(None)
        expected = [None] * 3 + figures if name in ("text", "items") else figures
        assert statistics == ColumnStatistics(nulls, len(values) - nulls - len(present), *expected)


def test_a_split_in_memory_is_like_its_first_write(tmp_path):
    rows = numbered(0, 2500)
    stored, held = write(tmp_path, rows), memory_split(encode_rows(rows))
    assert read_rows(held) == rows
    assert read_identities(held) == read_identities(stored)
    assert (held.schema, held.statistics) == (stored.schema, stored.statistics)
    assert held.block_tables([0])[0].rows.tolist() == stored.block_tables([0])[0].rows.tolist() == [1024, 1024, 452]
    assert read_rows(memory_split(pa.table({"a": pa.nulls(0)}))) == []
