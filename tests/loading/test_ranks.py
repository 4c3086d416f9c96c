"""Lanes over ranks where counts are known, so that ranks need not talk."""

import json
import os
import pickle
import subprocess
import sys
from itertools import islice

import pytest

import streamds as sds
from tests.numbered import ids, loader, numbered, plain, resumed


def on_ranks(stream, world_size, **options):
    return [list(loader(stream, rank=rank, world_size=world_size, **options)) for rank in range(world_size)]


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("workers", [0, 1, 2, 5])
def test_each_row_comes_once(tmp_path, world_size, workers):
    stream = numbered(tmp_path, [1, 7, 93]).map(dict).shuffle(buffer=20).batch(4)
    ranks = on_ranks(stream, world_size, num_workers=workers)
    assert sorted(id for batches in ranks for id in ids(batches)) == list(range(101))
    assert len(set(map(len, ranks))) == 1


def test_separate_processes_agree_with_no_seed_given(tmp_path):
    numbered(tmp_path, [30, 30, 40])
    script = (
        "import json, random, sys, numpy, streamds as sds; rank = int(sys.argv[2]); random.seed(rank); "
        "numpy.random.seed(rank); print(json.dumps([r['id'] for r in sds.Loader(sds.open(sys.argv[1]).shuffle())]))"
    )
    shares = []
    for rank in "01":
        variables = os.environ | {"PYTHONHASHSEED": rank, "RANK": rank, "WORLD_SIZE": "2"}
        shares += [json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path, rank], env=variables))]
    assert len(shares[0]) == 50
    assert sorted(shares[0] + shares[1]) == list(range(100))


def test_one_shard_feeds_every_worker_and_is_read_once(tmp_path):
    numbered(tmp_path, 65_536, block_rows=256)
    fetched = 0
    for rank in range(2):
        stream = sds.open(tmp_path).map(lambda row: {"pid": os.getpid()}).shuffle(buffer=4096).batch(8)
        running = loader(stream, rank=rank, world_size=2, num_workers=4)
        assert len({pid for batch in running for pid in batch["pid"].tolist()}) == 4
        fetched += running.stats["bytes_fetched"]
    assert fetched < 1.1 * sum(path.stat().st_size for path in (tmp_path / "shards").iterdir())


@pytest.mark.parametrize(("rows", "steps", "filler"), [(10, 2, 2), (1, 1, 3)])
def test_filler_is_flagged(tmp_path, rows, steps, filler):
    ranks = on_ranks(numbered(tmp_path, rows).batch(2), 4)
    assert [len(batches) for batches in ranks] == [steps] * 4
    assert sorted(id for batches in ranks for id in ids(batches)) == list(range(rows))
    assert sum(batch.filler for batches in ranks for batch in batches) == filler


@pytest.mark.parametrize(("rows", "ranks", "lanes"), [(109, 8, None), (65, 2, None), (103, 5, 1), (103, 3, 7)])
@pytest.mark.parametrize("shape", ["plain", "buckets", "repeated batches"])
def test_the_last_rows_are_divided_in_place_of_filler(tmp_path, rows, ranks, lanes, shape):
    stream = numbered(tmp_path, rows).shuffle().tokenize("bytes").batch(16, keep="id", bucket=shape == "buckets")
    stream, times = (stream.repeat(2), 2) if shape == "repeated batches" else (stream, 1)
    loaders = [loader(stream, rank=rank, world_size=ranks, lanes=lanes) for rank in range(ranks)]
    steps = list(zip(*loaders, strict=True))
    assert len(steps) == len(loaders[0]) and not any(batch.filler for step in steps for batch in step)
    assert ids(batch for step in steps for batch in step) == ids(loader(stream, lanes=lanes or ranks))
    assert sum(each.stats["rows"] for each in loaders) == rows * times


def test_drop_last_keeps_its_sizes(tmp_path):
    stream = numbered(tmp_path, 21).batch(4, drop_last=True)
    assert {len(batch["id"]) for batches in on_ranks(stream, 4) for batch in batches} == {4}
    with pytest.raises(sds.StreamdsError, match="Leave out drop_last"):
        loader(stream, skip_errors=1)
    packs = numbered(tmp_path / "packs", 21).map(lambda row: {"x": 1 / row["id"]}).tokenize("bytes").pack(16)
    assert {len(batch["input_ids"]) for batch in loader(packs.batch(4, drop_last=True), skip_errors=1)} == {4}


def test_filler_is_one_row_and_survives_being_rebuilt(tmp_path):
    (filler,) = on_ranks(numbered(tmp_path, 3).batch(8), 4)[3]
    for batch in (filler, filler.copy(), pickle.loads(pickle.dumps(filler))):
        rebuilt = type(batch)(list(batch.items()))
        assert (rebuilt.filler, rebuilt.rows, rebuilt["id"].tolist()) == (True, [("", 0)], [0])


def test_filler_rows_and_collated_filler_are_flagged(tmp_path):
    data = numbered(tmp_path, 3)
    assert [getattr(row, "filler", False) for row in on_ranks(data, 2)[1]] == [False, True]
    running = loader(data.batch(1, collate=len), rank=1, world_size=2)
    assert [(item, running.filler) for item in running] == [(1, False), (1, True)]
    assert (running.stats["filler"], running.stats["rows"]) == (1, 1)


@pytest.mark.parametrize("lanes", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("uneven", ["pad", "drop", "keep"])
def test_length_is_what_comes(tmp_path, uneven, lanes):
    stream, real, dropped = numbered(tmp_path, [3, 50, 50]).shuffle(buffer=30).batch(4), 0, 0
    for rank in range(4):
        running = loader(stream, rank=rank, world_size=4, lanes=lanes, uneven=uneven)
        batches = list(running)
        assert len(batches) == len(running) == {"pad": 7, "drop": 6, "keep": 7 if rank < 2 else 6}[uneven]
        real += sum(not batch.filler for batch in batches)
        dropped += running.stats["dropped_batches"]
    assert (real, dropped) == ((24, 2) if uneven == "drop" else (28 if uneven == "pad" else 26, 0))


@pytest.mark.parametrize("workers", [0, 3, 16])
def test_workers_add_no_batches(tmp_path, workers):
    data = numbered(tmp_path, 100).map(dict)
    for drop_last, length in [(False, 13), (True, 12)]:
        running = loader(data.batch(8, drop_last=drop_last), num_workers=workers)
        assert len(list(running)) == len(running) == length
        assert running.stats["dropped_rows"] == 4 * drop_last


def test_rows_dropped_from_a_lane_with_no_batch_are_counted(tmp_path):
    running = loader(numbered(tmp_path, 23).batch(4, drop_last=True), lanes=8)
    assert (len(ids(running)), running.stats["dropped_rows"]) == (20, 3)


def test_ranks_that_share_a_lane_repeat_no_work_where_counts_are_known(tmp_path, caplog):
    seen = []
    stream = numbered(tmp_path, 200).shuffle(buffer=50).map(lambda row: seen.append(row["id"]) or {}).batch(4)
    on_ranks(stream, 3, lanes=1, uneven="keep")
    assert sorted(seen) == list(range(200))
    assert not caplog.text


def test_repeated_work_is_announced(tmp_path, caplog):
    loader(numbered(tmp_path, 20).filter(bool), rank=0, world_size=3, lanes=2)
    assert "3 times" in caplog.text and "lanes=6" in caplog.text


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_ranks_that_cannot_talk_find_the_end_of_a_packed_set_by_reading(tmp_path, uneven):
    stream = (
        numbered(tmp_path, 60).filter(lambda row: row["id"] % 20 < row["id"] // 3).tokenize("bytes").pack(32).batch(2)
    )
    own, given = on_ranks(stream, 3, uneven="keep"), on_ranks(stream, 3, uneven=uneven, num_workers=1)
    steps = (max if uneven == "pad" else min)(map(len, own))
    assert len(set(map(len, own))) == 3 and list(map(len, given)) == [steps] * 3
    for expected, batches in zip(own, given, strict=True):
        assert [plain(batch) for batch in batches if not batch.filler] == list(map(plain, expected[:steps]))


def test_ranks_that_cannot_talk_do_not_each_read_a_large_set(tmp_path, monkeypatch):
    monkeypatch.setattr("streamds.loading.epoch._MOST_SHARED_BYTES", 10)
    running = loader(numbered(tmp_path, 20).filter(bool), rank=0, world_size=2)
    with pytest.raises(sds.StreamdsError, match='uneven="keep"'):
        next(iter(running))
    with pytest.raises(sds.StreamdsError, match="other ranks"):
        running.state_dict(gather=True)


def test_repeat_does_not_favour_short_shares(tmp_path):
    stream = numbered(tmp_path, 5).repeat()
    rows = [id for rank in range(4) for id in ids(islice(loader(stream, rank=rank, world_size=4), 50))]
    assert [rows.count(id) for id in range(5)] == [40] * 5


@pytest.mark.parametrize("lanes", [1, 3])
def test_repeating_nothing_is_an_error(tmp_path, lanes):
    data = numbered(tmp_path, 5)
    for stream in [data.filter(lambda row: False), data[:0], data.batch(8, drop_last=True)]:
        with pytest.raises(sds.StreamdsError, match="gave nothing"):
            next(iter(loader(stream.repeat(), lanes=lanes)))


def test_take_and_skip_count_over_all_ranks(tmp_path):
    data = numbered(tmp_path, 40).repeat(1)
    assert sorted(id for rows in on_ranks(data.skip(5).take(7), 3) for id in ids(rows)) == list(range(5, 12))
    assert sorted(id for rows in on_ranks(data.batch(4).skip(1).take(2), 3) for id in ids(rows)) == list(range(4, 12))
    for stream in [data.filter(bool).take(3), data.filter(bool).skip(3)]:
        with pytest.raises(sds.StreamdsError, match="lanes=1"):
            loader(stream, lanes=2)


def test_filler_is_the_same_after_a_resume(tmp_path):
    stream, rank_info = numbered(tmp_path, 9).shuffle(buffer=4).batch(1), {"rank": 3, "world_size": 4}
    running = loader(stream, **rank_info)
    next(iter(running))
    assert (
        list(map(plain, resumed(stream, running.state_dict(), **rank_info)))
        == list(map(plain, loader(stream, **rank_info)))[1:]
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"world_size": 2}, "rank="),
        ({"num_workers": -1}, "num_workers"),
        ({"uneven": "fill"}, "'pad'"),
        ({"lanes": 0}, "lanes"),
        ({"pin_memory": True}, "torch"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(sds.StreamdsError, match=words):
        loader(sds.from_rows([{"id": 0}]), **options)
