from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import streamds as sds
from tests.numbered import ids, loader, numbered


@pytest.fixture
def sources(tmp_path):
    sizes = {"tiny": (3, 0), "small": (40, 100), "large": (1000, 1000)}
    return {name: numbered(tmp_path / name, rows, 50, first) for name, (rows, first) in sizes.items()}


def tasks(items):
    return Counter(str(task) for item in items for task in np.atleast_1d(item["task"]))


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("until", "counts"), [("first", [3, 9, 3]), ("all", [1000, 3000, 1000])])
def test_counts_follow_the_weights(sources, until, counts, shuffled, lanes):
    stream = sds.mix(sources, weights=[0.2, 0.6, 0.2], until=until)
    rows = list(loader(stream.shuffle(buffer=200) if shuffled else stream, lanes=lanes))
    assert tasks(rows) == dict(zip(sources, counts, strict=True))
    for name in sources:
        times = Counter(row["id"] for row in rows if row["task"] == name).values()
        assert max(times) - min(times) <= 1


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("filtered", [False, True])
def test_each_pass_is_whole_and_shuffled_anew(sources, inside, filtered):
    parts = {name: sources[name].filter(bool) if filtered else sources[name] for name in ("small", "large")}
    stream = sds.mix(
        {name: part.shuffle(buffer=100) if inside else part for name, part in parts.items()}, weights=[1, 1]
    )
    small = [row["id"] for row in (stream if inside else stream.shuffle(buffer=100)) if row["task"] == "small"]
    passes = [tuple(small[at : at + 40]) for at in range(0, 1000, 40)]
    assert len(small) == 1000 and len(set(passes)) == 25
    assert all(sorted(rows) == list(range(100, 140)) for rows in passes)


@pytest.mark.parametrize("until", ["all", "first"])
def test_a_filter_that_keeps_all_changes_nothing(sources, until):
    filtered = {name: source.filter(bool) for name, source in sources.items()}
    options = {"weights": [1, 2, 64], "until": until}
    assert tasks(sds.mix(filtered, **options)) == tasks(sds.mix(sources, **options))


def test_without_weights_rows_come_once_and_evenly(sources):
    rows = list(sds.mix(sources))
    assert len(set(ids(rows))) == len(rows) == 1043
    assert tasks(rows[:521])["small"] == 20


@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_shares_hold_at_every_point_of_every_lane(tmp_path, by):
    short = numbered(tmp_path / "short", 4000, 500, text=lambda id: "a" * 10).tokenize(
        "bytes", add_special_tokens=False
    )
    long = numbered(tmp_path / "long", 40, text=lambda id: "b" * 1000).tokenize("bytes", add_special_tokens=False)
    for rank in range(2):
        stream = sds.mix({"short": short, "long": long}, weights=[1, 1], by=by, until="first")
        running, lead = loader(stream, rank=rank, world_size=2, uneven="keep"), 0
        for row in running:
            lead += (len(row["input_ids"]) if by == "tokens" else 1) * (1 if row["task"] == "long" else -1)
            assert abs(lead) <= (1000 if by == "tokens" else 4)
        shown = running.stats["tasks"]["long"]
        shares = (1 / 101, 0.5) if by == "tokens" else (0.5, 100 / 101)
        assert (shown["row_share"], shown["token_share"]) == pytest.approx(shares, abs=0.03)
        assert (shown["asked_share"], shown["passes"]) == pytest.approx((0.5, 1), abs=0.06)


def test_temperature_and_cap(sources):
    del sources["tiny"]
    assert tasks(sds.mix(sources, temperature=2)) == {"small": 200, "large": 1000}
    assert tasks(sds.mix(sources, temperature=1, cap=80)) == {"small": 40, "large": 80}
    capped = sds.mix(sources, cap={"large": 10}).shuffle(buffer=100)
    assert tasks(capped) == {"small": 40, "large": 10}
    assert set(ids(capped)) != set(ids(capped.at_epoch(1)))


@pytest.mark.parametrize("packed", [False, True])
def test_all_lanes_change_weights_at_the_same_batch(sources, packed):
    stream = sds.mix(sources, weights=[0, 1, 0], schedule={21: [0, 0, 1], 50: [1, 0, 0]}).shuffle(buffer=50).repeat()
    running = loader((stream.tokenize("bytes").pack(64) if packed else stream).batch(4), lanes=8)
    for number, batch in enumerate(islice(running, 80)):
        origins = [origin for row in batch.rows for origin in (row if packed else [row])]
        # A packed batch may begin with the end of a document from before the change.
        assert {origin.task for origin in origins[packed:]} == {
            "small" if number < 21 else "large" if number < 50 else "tiny"
        }
    assert running.stats["tasks"]["tiny"]["asked_share"] == 1


def test_nested_tasks_and_unlike_columns():
    left, right = sds.from_rows([{"x": 1}]), sds.from_rows([{"x": 1.5, "y": None}])
    assert list(sds.mix({"outer": sds.mix({"l": left, "r": right}), "other": left})) == [
        {"x": 1, "task": "outer/l"},
        {"x": 1, "task": "other"},
        {"x": 1.5, "y": None, "task": "outer/r"},
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": {"a": 1, "b": -1}}, "not negative"),
        ({"weights": {"a": 1, "b": float("nan")}}, "finite"),
        ({"weights": {"a": 1, "bb": 1}}, "Did you mean 'b'"),
        ({"weights": {"a": 1}}, "no weight for task 'b'"),
        ({"weights": [0, 0]}, "all 0"),
        ({"weights": [1, 1], "temperature": 2}, "cannot go with weights"),
        ({"weights": [1, 1], "by": "tokens"}, "tokenize before mix"),
        ({"schedule": {5: [1, 1]}}, "to begin with"),
        ({"cap": 0}, "cap"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(sds.StreamdsError, match=words):
        sds.mix(dict.fromkeys("ab", sds.from_rows([{"id": 0}])), **options)


def test_unsafe_mixtures_are_refused():
    data = sds.from_rows([{"id": 0}])
    for streams, options, words in [
        ({"a": data.rename(id="task")}, {}, "already has a column 'task'"),
        ({"a": data.map(lambda row: {"task": 1})}, {}, "already has a column 'task'"),
        ({"a": data.batch(1)}, {}, "group_by"),
        ({"a": data.repeat(), "b": data}, {}, "needs weights"),
        ({"a": data[:0], "b": data}, {"weights": [1, 1]}, "'a' gave nothing"),
        ({"a": data.filter(lambda row: False), "b": data}, {"weights": [1, 1]}, "'a' gave nothing"),
    ]:
        with pytest.raises(sds.StreamdsError, match=words):
            list(sds.mix(streams, **options))


def test_many_tasks_share_the_memory_of_a_few(tmp_path):
    data = numbered(tmp_path, 4000, 100, wide=lambda id: "w" * 1000)
    before, running = pa.total_allocated_bytes(), iter(loader(sds.mix({str(task): data for task in range(200)})))
    next(running)
    assert pa.total_allocated_bytes() - before < 100e6  # Whole, the first span's 64 tasks would hold 500 MB.
