"""Converting, opening and loading through a store that misbehaves."""

import json
import pickle
import random
import re
from collections import Counter

import pytest

import streamds as sds
from streamds.reading import prefetch
from streamds.storage import Store
from tests.servers.proxy import FAULTS, Rule
from tests.servers.stores import S3_KEY, S3_SECRET
from tests.storage.blocks import QUICK, UNRACED

COUNT = 2400
SMALL = {"block_size": "16KiB", "shard_size": "256KiB"}


def rows(first=0, count=COUNT):
    for number in range(first, first + count):
        yield {"number": number, "text": random.Random(number).randbytes(400).hex()}


def published(remote, source=None):
    return sds.convert(source or rows(), remote.home, storage_options=remote.home_options, **SMALL)


def opened(remote, retry=UNRACED, **options):
    return sds.open(remote.url, storage_options=remote.options, retry=retry, **options)


def loader(dataset, seed=0, size=50, **options):
    return sds.Loader(dataset.shuffle(buffer=600, seed=seed).batch(size), format="numpy", **options)


def epoch(batches):
    return [{name: list(values) for name, values in batch.items()} for batch in batches]


def numbers(dataset):
    return [row["number"] for row in dataset]


def test_an_epoch_is_the_same_when_a_tenth_of_requests_fail(remote):
    reference, met = epoch(loader(published(remote))), set()
    assert sorted(number for batch in reference for number in batch["number"]) == list(range(COUNT))
    for seed in range(30):
        remote.proxy.set(rate=0.1, seed=seed)
        assert epoch(loader(opened(remote, QUICK))) == reference
        met |= {each.fault for each in remote.proxy.log()}
        if met >= set(FAULTS):
            break
    assert met >= set(FAULTS)


@pytest.mark.parametrize("fault", ["404", "flip", "short", "stall"])
def test_a_fault_at_any_step_of_opening_is_ridden_out(remote, fault):
    published(remote, rows(0, 10))
    sds.convert(rows(10, 10), remote.home, storage_options=remote.home_options, mode="append")
    remote.proxy.set(rules=[Rule(fault, name) for name in ("streamds.json", r"0002\.index", "/shards/")])
    assert numbers(opened(remote, QUICK)) == list(range(20))


@pytest.mark.parametrize(("fault", "cause"), [("403", "HTTP 403"), ("404", "HTTP 404"), ("flip", "damaged")])
def test_a_lasting_fault_is_an_error_and_never_a_shorter_epoch(remote, fault, cause):
    published(remote)
    shard = Store(remote.home, storage_options=remote.home_options).list("shards")[2].name
    remote.proxy.set(rules=[Rule(fault, shard, times=None)])
    with pytest.raises(sds.StreamdsError, match=cause) as caught:
        epoch(loader(opened(remote)))
    assert f"{remote.url}/{shard}" in str(caught.value)


def test_an_absent_dataset_is_reported_after_few_requests(remote):
    with pytest.raises(sds.StreamdsError, match=f"no dataset at {remote.url}"):
        sds.open(remote.url, storage_options=remote.options)
    assert len(remote.proxy.log()) <= 12


def test_the_first_batch_takes_few_round_trips(remote):
    published(remote)
    remote.proxy.set(delay=0.25)
    batches = iter(sds.Loader(opened(remote).shuffle().batch(50), format="numpy"))
    assert len(next(batches)["number"]) == 50
    assert remote.proxy.round_trips() <= 6


def test_each_rank_fetches_its_own_blocks_once(s3):
    published(s3)
    size = sum(entry.size for entry in Store(s3.home, storage_options=s3.home_options).list("shards"))
    seen, fetched = [], []
    for rank in range(4):
        s3.proxy.set()
        batches = loader(opened(s3), size=70, rank=rank, world_size=4, uneven="keep")
        seen += [number for batch in batches for number in batch["number"]]
        assert max(Counter((each.path, *each.span) for each in s3.proxy.log("/shards/")).values()) == 1
        fetched.append(s3.proxy.bytes_sent("/shards/"))
        assert batches.stats["bytes_fetched"] >= 0.2 * size
    assert sorted(seen) == list(range(COUNT))
    assert max(fetched) <= 0.3 * size
    assert sum(fetched) <= 1.1 * size


def test_captions_are_fetched_without_their_images(web):
    pictures = ({"caption": f"picture {n}", "image": random.Random(n).randbytes(20_000)} for n in range(300))
    sds.convert(pictures, web.home)
    assert [row["caption"] for row in opened(web).select("caption")] == [f"picture {n}" for n in range(300)]
    assert web.proxy.bytes_sent() < 0.01 * 300 * 20_000


def test_a_second_job_with_another_order_fetches_no_data(remote, tmp_path):
    reference = epoch(loader(published(remote), seed=1))
    assert numbers(opened(remote, cache=tmp_path)) == list(range(COUNT))
    remote.proxy.set()
    batches = loader(opened(remote, cache=tmp_path), seed=1)
    assert epoch(batches) == reference
    assert remote.proxy.log("/shards/") == []
    assert batches.stats["cache_hits"] > 0 == batches.stats["bytes_fetched"]


def test_workers_read_from_a_store_that_the_parent_has_used(remote):
    reference, dataset = epoch(loader(published(remote))), opened(remote)
    assert dataset[7]["number"] == 7
    batches = loader(pickle.loads(pickle.dumps(dataset)).map(lambda row: {}), num_workers=2)
    assert epoch(batches) == reference
    assert sorted(number for batch in batches for number in batch["number"]) == list(range(COUNT))


def test_conversion_rides_out_faults(s3):
    faults = ["lost", "429", "500", "502", "503", "reset"]
    rules = [Rule(fault, r"^PUT \S*/shards/") for fault in faults] + [Rule("lost", r"^PUT \S*/versions/0+2")]
    s3.proxy.set(rules=rules, rate=0.1, faults=faults)
    sds.convert(rows(0, 1200), s3.url, storage_options=s3.options, **SMALL)
    sds.convert(rows(1200, 1200), s3.url, storage_options=s3.options, mode="append", **SMALL)
    assert {each.fault for each in s3.proxy.log("^PUT")} >= set(faults)
    assert list(sds.open(s3.home, storage_options=s3.home_options)) == list(rows())


@pytest.mark.parametrize(
    "rule", [Rule("403", r"^PUT \S*/shards/", None, skip=2), Rule("403", r"^PUT \S*/versions/", None)]
)
def test_a_failed_write_leaves_the_old_dataset_whole(s3, rule):
    published(s3, rows(0, 100))
    s3.proxy.set(rules=[rule])
    with pytest.raises(sds.StreamdsError, match=f"Access to {s3.url}/.* was denied"):
        sds.convert(rows(100), s3.url, storage_options=s3.options, mode="overwrite", **SMALL)
    assert list(opened(s3)) == list(rows(0, 100))


def test_credentials_reach_no_state_index_or_repr(s3):
    sds.convert(rows(0, 200), s3.url, storage_options=s3.options)
    dataset, store = opened(s3), Store(s3.home, storage_options=s3.home_options)
    batches = loader(dataset)
    next(iter(batches))
    shown = [
        repr(dataset),
        repr(dataset.shuffle()),
        repr(batches),
        json.dumps(batches.state_dict()),
        repr(batches.stats),
    ]
    stored = [store.read(entry.name, limit=1 << 30).decode("latin-1") for entry in store.list()]
    assert not re.search(f"{S3_KEY}|{S3_SECRET}", "".join(shown + stored))


def test_a_dataset_behind_a_signed_url(web):
    published(web, rows(0, 100))
    web.proxy.set(rules=[Rule("403", r"^GET (?!\S*\?signature=opensesame )", times=None)])
    dataset = sds.open(f"{web.url}?signature=opensesame")
    assert numbers(pickle.loads(pickle.dumps(dataset))) == list(range(100))
    assert "opensesame" not in repr(dataset) + json.dumps(loader(dataset).state_dict())


def test_one_lane_that_waits_for_the_network_reads_ahead_sooner(remote, monkeypatch):
    def two_lanes(dataset):
        return sds.Loader(dataset.shuffle(buffer=300).batch(50), format="numpy", lanes=2)

    reference = epoch(two_lanes(published(remote)))
    monkeypatch.setattr(prefetch, "_LARGE_BYTES", 0)
    monkeypatch.setattr("streamds.plan.flows.read.SPAN_ROWS", 50)
    remote.proxy.set(delay=0.3)
    batches, holders = [], set()
    for batch in two_lanes(opened(remote)):
        batches.append(batch)
        holders.add(len(prefetch.ReadAhead._holding_two_windows))
    assert epoch(batches) == reference and holders == {0, 1}
