import copy
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import streamds as sds
from streamds.reading import block_cache as stored
from streamds.reading import shuffle_buffer as window
from tests.numbered import ids, loader, numbered


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path / "data", [1, 7, 93])


def test_rows_by_number(data):
    assert (len(data), data[0], data[-1]["id"], data[np.int32(5)]["id"]) == (101, {"id": 0, "text": "a"}, 100, 5)
    assert ids(data[5:60:7][::-1]) == list(range(101))[5:60:7][::-1]
    assert ids(data[[9, -1, 9]]) == ids(data.__getitems__([9, -1, 9])) == [9, 100, 9]
    assert list(data[7:3]) == list(data[[]]) == []
    with pytest.raises(IndexError, match="101 rows"):
        data[101]
    for index, words in [("idd", "column"), (1.5, "whole numbers"), ([True], "filter")]:
        with pytest.raises(sds.StreamdsError, match=words):
            data[index]


def test_large_windows_and_scattered_reads_go_in_parts(data, monkeypatch):
    expected = ids(data.shuffle(buffer=200)), ids(data.permute())
    monkeypatch.setattr(window, "_PART_BYTES", 1000)
    monkeypatch.setattr("streamds.reading.counted._BYTES_PER_THREAD", 100)
    monkeypatch.setattr(stored, "_BLOCKS_AT_ONCE", 3)
    assert (ids(data.shuffle(buffer=200)), ids(data.permute())) == expected


def test_long_values_are_picked_from_their_blocks(tmp_path):
    data = numbered(tmp_path, [30, 30], text=lambda id: f"{id:2000}")
    for stream in (data[3:], data[3:].shuffle(buffer=40)):
        assert sorted((row["id"], int(row["text"])) for row in stream) == [(id, id) for id in range(3, 60)]


@pytest.mark.parametrize("odd", ["", "é" * 9, b"", None], ids=repr)
def test_short_and_null_values_among_long_ones_are_picked_too(tmp_path, odd):
    long = b"\xff" * 2000 if odd == b"" else "é" * 2000
    rows = [{"id": id, "value": odd if 8 <= id < 20 else long[id:]} for id in range(30)]
    data = sds.convert(rows, tmp_path, block_rows=4)
    assert sorted(data[1:].shuffle(buffer=30), key=lambda row: row["id"]) == rows[1:]


def test_rows_by_number_are_those_that_iterating_gives(data):
    drawn = data.permute(3).map(lambda row, rng: {"noise": rng.random()}, with_rng=True).at_epoch(2)
    assert [drawn[number] for number in range(101)] == list(drawn) != list(drawn.at_epoch(3))
    assert sorted(ids(drawn)) == list(range(101))


def test_slices_of_a_permutation_never_overlap(data):
    held, rest = data.permute().take(10), data.permute().skip(10)
    assert sorted(ids(held.at_epoch(1)) + ids(rest.shuffle().at_epoch(2))) == list(range(101))


def test_only_verbs_that_keep_rows_give_a_dataset(data):
    assert isinstance(data.map(dict).prompt(x="{{ id }}").tokenize("bytes").drop("x").at_epoch(1), sds.Dataset)
    for stream in [data.filter(bool), data.shuffle(), data.batch(2), data.repeat(), data.holdout(0.5)[0]]:
        assert type(stream) is sds.Stream
    with pytest.raises(sds.StreamdsError, match="cannot follow batch"):
        data.batch(2).map(dict)


def test_schema(data):
    assert data.schema == pa.schema({"id": pa.int64(), "text": pa.string()})
    assert data.map(lambda row: {"half": row["id"] / 2}).drop("text").schema.types == [pa.int64(), pa.float64()]


def test_streams_pickle_with_their_lambdas(data):
    stream = data.map(lambda row: {"id": -row["id"]}).at_epoch(2)
    assert stream[1]["id"] == -1
    assert list(pickle.loads(pickle.dumps(stream))) == list(copy.deepcopy(stream)) == list(stream)


def test_columns(data, tmp_path):
    assert list(data.select("text", "id")[0]) == ["text", "id"]
    assert data.rename(id="text", text="id")[0] == {"text": 0, "id": "a"}
    assert data.drop("text")[0] == sds.open(tmp_path / "data", columns=["id"])[0] == {"id": 0}
    assert list(data.select()[:2]) == [{}, {}]
    for build in [lambda: data.select("txt"), lambda: data.drop("txt"), lambda: data.map(dict).select("txt")[0]]:
        with pytest.raises(sds.StreamdsError, match="'txt'"):
            build()
    with pytest.raises(sds.StreamdsError, match="two columns"):
        data.rename(id="text")


def test_unused_columns_are_not_fetched(tmp_path):
    data = numbered(tmp_path, 64, page=lambda id: np.random.default_rng(id).bytes(50_000))
    running = loader(data.tokenize("bytes").batch(8))
    assert len(list(running)) == 8 and running.stats["bytes_fetched"] < 50_000


def test_functions_keep_values_and_types():
    values = [1, 1.0, "1", None, [1, "a"], {"a": (1, 2)}, 2**70, True]
    rows = list(sds.from_rows([{"id": n} for n in range(8)]).map(lambda row: {"x": values[row["id"]]}))
    assert [(row["x"], type(row["x"])) for row in rows] == [(value, type(value)) for value in values]
    assert list(sds.from_rows([{"a": 1}, {"b": 2}]).map(lambda row: {"a": 5} if "b" in row else {})) == [
        {"a": 1},
        {"a": 5, "b": 2},
    ]


def test_children_draw_for_themselves(data):
    stream = data.flat_map(lambda row: [row, row]).map(lambda row, rng: {"noise": rng.random()}, with_rng=True)
    assert len({row["noise"] for row in stream}) == 202


def test_map_batches_takes_arrays_and_keeps_its_size(data):
    def both(rows):
        return {"size": np.full(len(rows["id"]), len(rows["id"])), "pair": np.array([rows["id"], rows["id"]]).T}

    rows = list(data.map_batches(both, size=40))
    assert Counter(row["size"] for row in rows) == {40: 80, 21: 21}
    assert rows[50]["pair"].tolist() == [50, 50]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda data: data.map_batches(lambda rows: {"x": [rows["text"]]}), "written for one row"),
        (lambda data: data.map_batches(lambda rows: {"x": "a" * len(rows["id"])}), "written for one row"),
        (lambda data: data.map_batches(lambda rows: rows["id"]), "dict of lists"),
        (lambda data: data.map(lambda row: None), "NoneType for row 0"),
        (lambda data: data.flat_map(lambda row: row), "any number of dicts"),
        (lambda data: data.filter("id > 3"), "takes a function"),
        (lambda data: data.holdout(10), "from 0 to 1"),
        (lambda data: data.shuffle(buffer="much"), "256KiB"),
    ],
)
def test_bad_functions_and_arguments(data, build, words):
    with pytest.raises(sds.StreamdsError, match=words):
        list(build(data))


def test_held_out_rows_never_change_side(tmp_path):
    def write(first, mode):
        return sds.convert(({"id": id} for id in range(first, first + 1000)), tmp_path, mode=mode)

    data = write(0, "create")
    held = set(ids(data.holdout(0.1)[1]))
    assert 70 < len(held) < 130 and held != set(ids(data.holdout(0.1, seed=1)[1]))
    for data in [sds.open(tmp_path), write(1000, "append")]:
        for seed, epoch in np.ndindex(2, 3):
            rest, now = (
                set(ids(side.at_epoch(epoch))) for side in data.shuffle(buffer=100, seed=seed).map(dict).holdout(0.1)
            )
            assert {id for id in now if id < 1000} == held
            assert not rest & now and len(rest | now) == len(data)
