"""Files in place as the tasks of a mixture."""

import json
from collections import Counter
from itertools import islice

import pytest

import streamds as sds
from tests.ingest.in_place.writing import numbers, put, write
from tests.numbered import loader


@pytest.mark.parametrize("kind", ["gzip", "groups"])
def test_tasks_divide_the_open_parts(raw, kind):
    data = sds.open(write(raw, kind, [100] * 16))
    for tasks, parts in ((1, 16), (4, 4), (20, 1)):
        mixture = sds.mix(dict.fromkeys(map(str, range(tasks)), data)).shuffle(buffer=64 * tasks)
        rows = [row for row in islice(mixture, 60 * tasks) if row["task"] == "0"]
        assert len({number // 100 for number in numbers(rows)}) == parts


@pytest.mark.parametrize("kind", ["gzip", "tar", "groups"])
def test_a_cap_comes_to_every_depth_of_the_parts(raw, kind):
    stream = sds.mix({"a": sds.open(write(raw, kind, [120] * 2), cache=False)}, cap=20).shuffle(buffer=20)
    passes = [numbers(stream.at_epoch(epoch)) for epoch in range(40)]
    assert all(len(set(each)) == len(each) == 20 for each in passes)
    quarters = Counter(number % 120 // 30 for each in passes for number in each)
    assert min(quarters[quarter] for quarter in range(4)) > 100


@pytest.mark.parametrize("kind", ["gzip", "groups"])
@pytest.mark.parametrize("lanes", [1, 3])
def test_a_cap_above_the_count_gives_each_row_once_across_a_resume(raw, kind, lanes):
    data = sds.open(write(raw, kind, [120, 0, 110]), cache=False)
    stream = sds.mix({"a": data}, cap=500).shuffle(buffer=30).batch(4)
    whole = numbers(loader(stream, lanes=lanes))
    assert sorted(whole) == list(range(230))
    for steps in (3, 30, 51):
        first, second = loader(stream, lanes=lanes), loader(stream, lanes=lanes)
        seen = numbers(islice(first, steps))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert seen + numbers(second) == whole


@pytest.mark.parametrize("is_taken", [False, True])
def test_later_passes_over_a_small_task_fetch_nothing(raw, monkeypatch, is_taken):
    small = sds.open(write(raw, "gzip", [30]))
    if is_taken:
        monkeypatch.setattr("streamds.plan.planner._SMALL_SOURCE_BYTES", 1)
        small = small.take(10)
    rows = iter(batches := loader(sds.mix({"small": small}, weights=[1]).repeat().batch(30)))
    next(rows)
    fetched = batches.stats["bytes_fetched"]
    assert Counter(numbers(islice(rows, 40))) == dict.fromkeys(range(10 if is_taken else 30), 120 if is_taken else 40)
    assert batches.stats["bytes_fetched"] == fetched


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "tar"])
def test_empty_files_do_not_decide_a_size(raw, kind):
    tasks = {"files": sds.open(write(raw, kind, [0, 200, 0, 0, 0, 200, 0])), "rows": sds.from_rows([{"x": 1}] * 400)}
    drawn = Counter(row["task"] for row in islice(sds.mix(tasks, temperature=1), 400))
    assert drawn["files"] == pytest.approx(200, rel=0.15)


def test_a_wide_row_is_bad_whichever_columns_are_read(raw):
    rows = [{f"k{key}": 0 for key in range(300)} | {"index": number} for number in range(5)]
    rows[2]["no\0name"] = 1
    data = sds.open(put(raw / "wide.jsonl", "".join(json.dumps(row) + "\n" for row in rows)))
    for stream in (data, data.select("index")):
        assert numbers(loader(stream, skip_errors=5)) == [0, 1, 3, 4]
