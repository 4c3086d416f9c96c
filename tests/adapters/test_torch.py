"""The stock DataLoader, over ``to_torch()`` and over a map-style dataset."""

import copy
import os
import pickle
from collections import Counter
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import streamds as sds
from tests.integrations.jobs import tiny
from tests.numbered import ids, numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")


def stock(stream, batched, size=8, drop_last=False, kind=DataLoader, rank_info=(0, 1), uneven=None, **options):
    """A DataLoader whose batches are made by the stream, or by itself."""
    stream = stream.batch(size, drop_last=drop_last) if batched else stream
    dataset = stream.to_torch(rank=rank_info[0], world_size=rank_info[1], uneven=uneven)
    return kind(
        dataset, **options, **({"batch_size": None} if batched else {"batch_size": size, "drop_last": drop_last})
    )


def listed(batches):
    return [(batch["id"].tolist(), getattr(batch, "filler", False)) for batch in batches]


both_ways = pytest.mark.parametrize("batched", [True, False], ids=["batches", "rows"])


@both_ways
@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 5), (2, 0), (2, 1), (2, 2), (3, 0), (3, 2), (20, 0)])
def test_every_row_comes_once_in_equal_steps(tmp_path, batched, ranks, workers):
    stream = numbered(tmp_path, [1, 7, 93]).shuffle(buffer=20)
    loaders = [stock(stream, batched, rank_info=(rank, ranks), num_workers=workers) for rank in range(ranks)]
    given = [list(loader) for loader in loaders]
    assert sorted(ids(batch for batches in given for batch in batches)) == list(range(101))
    assert {len(batches) for batches in given} == {len(loader) for loader in loaders} == {-(-13 // ranks)}


@both_ways
@pytest.mark.parametrize(("uneven", "steps"), [("drop", [4, 4, 4]), ("keep", [5, 4, 4])])
def test_uneven_ends(batched, uneven, steps):
    loaders = [stock(tiny.rows(100), batched, rank_info=(rank, 3), uneven=uneven, num_workers=2) for rank in range(3)]
    given = [listed(loader) for loader in loaders]
    assert list(map(len, given)) == list(map(len, loaders)) == steps
    seen = [id for batches in given for batch, _ in batches for id in batch]
    assert len(set(seen)) == len(seen) == (100 if uneven == "keep" else 92)


@both_ways
@pytest.mark.parametrize("workers", [0, 3, 16])
def test_the_length_is_true_for_any_number_of_workers(batched, workers):
    for drop_last, steps in ((False, 13), (True, 12)):
        loader = stock(tiny.rows(100), batched, drop_last=drop_last, num_workers=workers)
        assert len(loader) == len(list(loader)) == steps


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_lanes_of_very_unequal_lengths_still_give_equal_steps(uneven):
    stream = tiny.rows(21).tokenize("bytes").batch(4, bucket=True, keep="id").repeat(3)
    datasets = [stream.to_torch(rank=rank, world_size=4, uneven=uneven) for rank in range(4)]
    loaders = [DataLoader(dataset, batch_size=None, num_workers=2) for dataset in datasets]
    given = [list(loader) for loader in loaders]
    assert len({len(one) for one in loaders + given}) == 1
    delivered, whole = Counter(ids(batch for batches in given for batch in batches)), Counter([*range(21)] * 3)
    if uneven == "pad":
        assert delivered == whole
    else:
        assert Counter() < delivered <= whole


def test_single_rows_and_lengths_without_a_loader():
    datasets = [tiny.rows(5).to_torch(rank=rank, world_size=2) for rank in range(2)]
    assert [len(dataset) for dataset in datasets] == [3, 3]
    assert [ids(dataset) for dataset in datasets] == [[0, 1, 2], [3, 4]]
    assert [len(list(dataset)) for dataset in datasets] == [3, 3]
    assert list(DataLoader(tiny.rows(0).to_torch(rank=1, world_size=2), batch_size=2)) == []
    with pytest.raises(TypeError, match="no length"):
        len(tiny.rows(5).repeat().to_torch())


def test_all_workers_share_one_shard_without_reading_it_again(tmp_path):
    ds = numbered(tmp_path, 65_536, block_rows=256)

    def summary(batch):
        return get_worker_info().id, len(batch["id"]), ds._reader.io_stats["bytes_fetched"]

    before, fetched, rows = ds._reader.io_stats["bytes_fetched"], {}, 0
    for rank in range(2):
        for worker, count, total in stock(
            ds.shuffle(), True, 512, rank_info=(rank, 2), num_workers=4, collate_fn=summary
        ):
            fetched[rank, worker], rows = total - before, rows + count
    assert (len(fetched), rows) == (8, 65_536)
    size = sum(path.stat().st_size for path in (tmp_path / "shards").iterdir())
    assert 0.5 * size < sum(fetched.values()) < 1.5 * size


@pytest.mark.parametrize(
    ("method", "workers", "persistent"), [(None, 0, False), ("fork", 2, False), ("fork", 2, True), ("spawn", 1, True)]
)
def test_set_epoch_reaches_the_workers(method, workers, persistent):
    stream = tiny.rows(40).map(lambda row: {"twice": 2 * row["id"]}).shuffle()
    loader = stock(stream, True, 4, num_workers=workers, multiprocessing_context=method, persistent_workers=persistent)

    def run(epoch, steps=None):
        loader.dataset.set_epoch(epoch)
        return ids(islice(loader, steps))

    first, second, third, again = run(0), run(1), run(2, steps=3), run(1)
    assert second == again
    assert sorted(first) == sorted(second) == list(range(40))
    assert len({tuple(order[:12]) for order in (first, second, third)}) == 3
    assert second == ids(sds.Loader(stream.at_epoch(1).batch(4), lanes=max(workers, 1)))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_the_epoch_advances_by_itself_but_not_at_a_peek(workers, persistent):
    stream = tiny.rows(40).shuffle()
    loader = stock(stream, False, 2, num_workers=workers, persistent_workers=persistent)
    epochs = [ids(sds.Loader(stream.at_epoch(epoch).batch(2), lanes=max(workers, 1))) for epoch in range(3)]
    assert ids(islice(loader, 1)) == epochs[0][:2]
    assert ids(loader) == epochs[0]
    assert ids(islice(loader, 8)) == epochs[1][:16]
    assert ids(loader) == epochs[2]


@both_ways
@pytest.mark.parametrize("workers", [0, 2])
def test_the_last_rows_are_divided_in_place_of_filler(batched, workers):
    given = [listed(stock(tiny.rows(32), batched, rank_info=(rank, 3), num_workers=workers)) for rank in range(3)]
    assert [[(len(rows), filler) for rows, filler in batches] for batches in given] == [
        [(8, False), (last, False)] for last in (3, 3, 2)
    ]


def test_copies_have_epochs_of_their_own():
    dataset = tiny.rows(20).shuffle().at_epoch(2).to_torch()
    copies = [copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))]
    dataset.set_epoch(3)
    assert ids(copies[0]) == ids(copies[1]) == ids(tiny.rows(20).shuffle().at_epoch(2)) != ids(dataset)


def test_batches_cross_from_workers_whole():
    stream = tiny.rows(6).map(lambda row: {"image": torch.full((300, 300), row["id"]).numpy()}).batch(2)
    here, there = (list(DataLoader(stream.to_torch(rank=1, world_size=2), None, num_workers=k)) for k in (0, 1))
    assert [(type(batch), batch.filler) for batch in there] == [(sds.Batch, False)] * 2
    for expected, batch in zip(here, there, strict=True):
        assert (batch.rows, batch["text"]) == (expected.rows, expected["text"])
        assert torch.equal(batch["id"], expected["id"]) and torch.equal(batch["image"], expected["image"])


@both_ways
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("kind", ["sized", "filtered"])
def test_a_stateful_loader_resumes_exactly(batched, workers, persistent, kind):
    stream = tiny.rows(35).shuffle()
    stream, uneven = (stream, "pad") if kind == "sized" else (stream.filter(lambda row: row["id"] % 5), "keep")

    def build():
        options = {"num_workers": workers, "persistent_workers": persistent}
        return stock(stream, batched, 4, kind=StatefulDataLoader, rank_info=(1, 2), uneven=uneven, **options)

    whole = build()
    whole.dataset.set_epoch(1)
    states, batches = [copy.deepcopy(whole.state_dict())], []
    for batch in whole:
        batches += listed([batch])
        states.append(copy.deepcopy(whole.state_dict()))
    finished = whole.state_dict()
    whole.dataset.set_epoch(2)
    following = listed(whole)
    assert following != batches
    for step in range(len(states)) if workers == 0 else (1, len(states) - 2):
        loader = build()
        loader.load_state_dict(states[step])
        assert listed(loader) == batches[step:]
    loader.dataset.set_epoch(2)
    assert listed(loader) == following
    loader.load_state_dict(finished)
    assert listed(loader) == following


def test_a_state_is_refused_in_another_place():
    dataset, other = (tiny.rows(20).batch(2).to_torch(rank=rank, world_size=2) for rank in range(2))
    next(iter(dataset))
    other.load_state_dict(dataset.state_dict())
    with pytest.raises(sds.StreamdsError, match="of rank 0 of 2, worker 0 of 1, but this is rank 1 of 2"):
        list(other)
    with pytest.raises(sds.StreamdsError, match="not a state of to_torch"):
        other.load_state_dict(sds.Loader(tiny.rows(2)).state_dict())
    list(DataLoader(dataset, batch_size=None, num_workers=1))
    with pytest.raises(sds.StreamdsError, match="StatefulDataLoader"):
        dataset.state_dict()


def test_unequal_steps_must_be_asked_for():
    stream = tiny.rows(20).filter(lambda row: row["id"] < 12)
    assert [len(ids(stream.to_torch(rank=rank, world_size=2, uneven="keep"))) for rank in range(2)] == [10, 2]
    with pytest.raises(sds.StreamdsError, match="equal numbers of steps"):
        list(stream.to_torch(rank=0, world_size=2))
    assert len(list(islice(stream.repeat().to_torch(rank=1, world_size=2, uneven="pad"), 30))) == 30


def test_mistakes_name_the_way_out():
    stream = tiny.rows(20).shuffle()
    for options in ({}, {"shuffle": True}, {"num_workers": 1}, {"batch_size": None}):
        with pytest.raises(sds.StreamdsError, match=r"sds\.Loader.*to_torch"):
            list(DataLoader(stream, **options))
    with pytest.raises(sds.StreamdsError, match="to_torch"):
        list(DataLoader(sds.Loader(stream.batch(2))))
    with pytest.raises(sds.StreamdsError, match="batch_size=None"):
        list(DataLoader(stream.batch(2).to_torch()))
    with pytest.raises(sds.StreamdsError, match="rank must be below"):
        stream.to_torch(rank=2, world_size=2)


def test_an_error_in_a_persistent_worker_arrives_in_every_epoch():
    loader = stock(tiny.rows(4).map(lambda row: {"x": 1 / 0}), True, num_workers=1, persistent_workers=True)
    for _ in range(2):
        with pytest.raises(sds.StreamdsError, match="ZeroDivisionError"):
            list(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_is_map_style_and_at_epoch_draws_anew(tmp_path, workers):
    ds = numbered(tmp_path, [30, 71]).prompt(input=["a {{ id }}", "b {{ id }}"]).map(lambda row: {"pid": os.getpid()})
    prompts = []
    for epoch in (0, 1, 0):
        batches = list(DataLoader(ds.at_epoch(epoch), batch_size=8, shuffle=True, num_workers=workers))
        assert sorted(ids(batches)) == list(range(101)) != ids(batches)
        assert len({pid for batch in batches for pid in batch["pid"].tolist()}) == max(workers, 1)
        prompts.append({prompt for batch in batches for prompt in batch["input"]})
    assert prompts[0] == prompts[2] != prompts[1]


def test_a_small_dataset_is_finished_once_and_gives_the_same_rows(tmp_path):
    ds = numbered(tmp_path, [3000, 6000], block_rows=500).prompt(text=["a {{ text }}", "b {{ text }}"])
    ds = ds.tokenize("bytes").permute().at_epoch(1)
    expected = list(ds)
    for rows in DataLoader(ds, batch_size=100, shuffle=True, collate_fn=list):
        rows[0]["input_ids"].clear()
    assert ds._row_cache._columns
    assert [row for rows in DataLoader(ds, batch_size=1000, collate_fn=list) for row in rows] == expected


def test_a_map_style_dataset_runs_functions_each_time_and_minds_no_bad_row_that_is_not_asked_for():
    calls = []
    counting = tiny.rows(50).map(lambda row: calls.append(row["id"]) or {})
    damaged = sds.from_rows([{"text": "a"}] * 49 + [{"text": None}]).tokenize("bytes")
    for _ in range(20):
        counting.__getitems__([3, 4])
        assert [row["text"] for row in damaged.__getitems__([3, 4])] == ["a", "a"]
    assert calls == [3, 4] * 20
    with pytest.raises(sds.StreamdsError, match="row 49"):
        damaged.__getitems__([3, 49])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinned_batches_reach_the_gpu():
    stream = tiny.rows(3).batch(3)
    for loader in (
        sds.Loader(stream, rank=1, world_size=2, pin_memory=True),
        DataLoader(stream.to_torch(rank=1, world_size=2), batch_size=None, num_workers=1, pin_memory=True),
    ):
        (batch,) = loader
        moved = batch.to("cuda", non_blocking=True)
        assert batch["id"].is_pinned() and moved["id"].is_cuda and moved.filler
        assert (moved["id"].tolist(), moved["text"], moved.rows) == ([0, 1, 2], batch["text"], batch.rows)


def test_small_batches_leave_workers_without_shared_memory():
    stream = sds.from_rows([{"id": n} for n in range(4)])
    batch = next(iter(stock(stream, True, num_workers=1)))
    assert batch["id"].tolist() == [0, 1, 2, 3] and not batch["id"].is_shared()
    assert [origin.row for origin in batch.rows] == [0, 1, 2, 3]
