import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamds as sds
from streamds.hashing import permutation, permute, scramble
from streamds.order.lanes import deal
from streamds.order.quotas import Schedule
from tests.format.huge import huge_url
from tests.numbered import ids, loader, numbered


def test_hashes_are_splitmix64():
    assert scramble(1234567, np.arange(2)).tolist() == [6457827717110365317, 3203168211198807973]


@given(st.integers(0, 2**64 - 1), st.integers(1, 500))
def test_permutations_are_whole(key, size):
    assert sorted(permutation(key, size)) == sorted(permute(key, size, np.arange(size))) == list(range(size))


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.data())
def test_a_schedule_can_be_entered_anywhere(quotas, data):
    schedule = Schedule(quotas)
    turns = schedule.between(0, sum(quotas))[1]
    start = data.draw(st.integers(0, sum(quotas)))
    before, rest = schedule.between(start, sum(quotas))
    assert np.bincount(turns, minlength=len(quotas)).tolist() == quotas
    assert before.tolist() == np.bincount(turns[:start], minlength=len(quotas)).tolist()
    assert rest.tolist() == turns[start:].tolist()


def test_dealing_passes_over_lanes_that_have_run_out():
    assert [deal(items, [1, 4, 3]) for items in (0, 2, 6, 99)] == [[0, 0, 0], [1, 1, 0], [1, 3, 2], [1, 4, 3]]


def test_sorted_classes_are_mixed_to_the_end(tmp_path):
    data = numbered(tmp_path, [1000] * 20, block_rows=50).select("id")
    classes = np.array(
        [
            [len(set(batch["id"] // 1000)) for batch in loader(data.shuffle(buffer=2000, seed=seed).batch(64))]
            for seed in range(20)
        ]
    )
    assert all(classes[:, at : at + 31].mean() >= 14 for at in (0, 141, 282))


def test_the_order_does_not_depend_on_the_columns_read(tmp_path):
    data = numbered(tmp_path, [300, 300])
    assert ids(data.shuffle(buffer="2kB")) == ids(data.select("id").shuffle(buffer="2kB")) != list(range(600))


def test_a_shuffle_stays_above_take(tmp_path):
    for stream in [numbered(tmp_path, 300), sds.open(tmp_path).filter(bool)]:
        assert sorted(rows := ids(stream.take(50).shuffle(buffer=20))) == list(range(50)) != rows
    with pytest.raises(sds.StreamdsError, match="holdout"):
        stream.shuffle().map(dict).skip(5)


@pytest.mark.parametrize("rank_info", [{}, {"rank": 1023, "world_size": 1024}])
def test_ten_billion_rows_need_no_memory_per_row(rank_info):
    url = huge_url()
    tracemalloc.start()
    try:
        running = loader(sds.open(url).shuffle(buffer=50_000).batch(32), **rank_info)
        first = next(iter(running))
        running.skip(len(running) * 9 // 10)
        (late,) = islice(running, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert first.rows != late.rows and len(late.rows) == 32
    assert peak < 60e6
    assert running.stats["bytes_fetched"] < 20e6
