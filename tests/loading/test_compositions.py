"""Verbs in orders and numbers that are easy to get wrong."""

import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamds as sds
from streamds.order.lanes import Cut
from streamds.order.layouts import Repeated, Sliced, SourcePass
from tests.numbered import ids, loader, plain, resumed


def rows(count, first=0):
    return sds.from_rows([{"id": id, "text": "x" * (1 + id % 7)} for id in range(first, first + count)])


def never(row):
    return False


def test_a_second_holdout_splits_what_the_first_left():
    rest, test = rows(1000).holdout(0.1)
    train, valid = rest.holdout(0.1)
    assert 60 < len(ids(valid)) < 120
    assert sorted(ids(train) + ids(valid) + ids(test)) == list(range(1000))


@pytest.mark.parametrize("build", [lambda ds: ds.repeat(2).batch(2), lambda ds: ds.repeat().batch(2).take(8)])
def test_ranks_share_each_pass_of_a_finite_repetition(build):
    ranks = [ids(loader(build(rows(8)), rank=rank, world_size=2)) for rank in range(2)]
    assert ranks == [[0, 1, 2, 3] * 2, [4, 5, 6, 7] * 2]


@given(st.integers(1, 12), st.integers(1, 60), st.integers(1, 7), st.integers(1, 5), st.booleans())
def test_shared_passes_hold_the_first_rows_once_each(size, count, lanes, unit, whole_units):
    layout, cut = Sliced(Repeated(SourcePass("", size, None)), 0, count), Cut(lanes, unit, whole_units)
    found = []
    for lane in range(lanes):
        route, (low, high) = layout.lane(lane, cut, ()), cut.share(count, lane)
        assert route.length == high - low
        for piece, inside, _ in route.locate(*[np.arange(route.length)] * 2) if route.length else ():
            found += (piece.turn[0] * size + piece.low + inside).tolist()
    assert sorted(found) == list(range(count))


@pytest.mark.parametrize("lanes", [1, 3])
def test_skipping_in_an_endless_stream_leaves_the_rest_of_its_order(lanes):
    mixture = sds.mix({"a": rows(12).repeat(), "b": rows(5, 100)}, weights=[1, 2])
    for stream in [rows(12).repeat(), mixture, mixture.batch(2)]:
        # A lane's slots are never renumbered, so only a skip of whole rounds keeps the lanes in turn.
        expected = list(map(plain, islice(loader(stream, lanes=lanes), 6, 30)))
        assert list(map(plain, islice(loader(stream.skip(6), lanes=lanes), 24))) == expected


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize(
    "build",
    [
        lambda ds: ds.repeat().skip(2).filter(never),
        lambda ds: ds.tokenize("bytes").pack(8).repeat().filter(never),
        lambda ds: ds.repeat().tokenize("bytes").pack(1, whole=True, too_long="drop", window=50),
        lambda ds: sds.mix({"a": ds.filter(bool).repeat(), "b": ds}, weights=[1, 2]).filter(never),
    ],
)
def test_an_endless_stream_that_a_late_stage_empties_is_an_error(build, lanes):
    with pytest.raises(sds.StreamdsError, match="gave nothing"):
        next(iter(loader(build(rows(4)), lanes=lanes)))


def test_a_late_stage_that_keeps_one_row_a_pass_is_no_error():
    children = (
        rows(3).flat_map(lambda row: [{"id": row["id"] * 500 + child} for child in range(500)]).shuffle(buffer=20)
    )
    assert ids(islice(loader(children.repeat().filter(lambda row: row["id"] == 700), lanes=2), 6)) == [700] * 6


def test_huge_counts():
    assert len(ids(rows(5).filter(bool).take(sys.maxsize))) == 5
    assert len(loader(rows(5).batch(2).repeat(10**12), lanes=2)) == 3 * 10**12
    running = loader(rows(5).repeat(10**12), lanes=2)
    running.skip(10**12)
    assert len(ids(islice(resumed(rows(5).repeat(10**12), running.state_dict()), 3))) == 3
    with pytest.raises(sds.StreamdsError, match="Even them out"):
        loader(sds.mix({"a": rows(5), "b": rows(5)}, weights=[1, 1e-30]))


def test_a_mixture_of_nothing_is_empty():
    assert list(sds.mix({"a": rows(5)[:0]}, temperature=2, until="first")) == []


def test_a_part_of_an_endless_task_has_the_size_that_was_taken():
    stream = sds.mix({"a": rows(2).repeat().take(40), "b": rows(10)}, temperature=1)
    assert Counter(row["task"] for row in stream) == {"a": 40, "b": 10}


def test_skip_is_refused_where_a_permutation_changes_its_rows():
    with pytest.raises(sds.StreamdsError, match="straight after permute"):
        rows(9).permute().filter(bool).skip(3)
    assert len(ids(rows(9).permute()[:].filter(bool).skip(3))) == 6


def test_a_cap_that_cannot_be_counted_is_called_by_its_name():
    with pytest.raises(sds.StreamdsError, match=r"^cap counts"):
        loader(sds.mix({"a": rows(9).tokenize("bytes").pack(8)}, cap=3), lanes=2)


def test_names_that_flat_map_left_out_are_free():
    words = rows(1).rename(id="task").flat_map(lambda row: [{"word": row["text"]}])
    assert list(sds.mix({"a": words.rename(word="text")})) == [{"text": "x", "task": "a"}]
    with pytest.raises(sds.StreamdsError, match="two columns"):
        list(rows(1).map(dict).rename(id="text"))


def test_a_computed_column_is_needed_in_every_row_not_in_every_span():
    sparse = rows(9).map(lambda row: {} if row["id"] == 4 else {"x": 1})
    for stream in [sparse.select("x"), sparse.rename(x="y")]:
        with pytest.raises(sds.StreamdsError, match="'x', which row 4"):
            list(stream)
    assert list(sds.from_rows([{"a": 1}, {"b": 2}]).map(dict).select("a")) == [{"a": 1}, {}]
