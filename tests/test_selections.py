"""concat, sort, deduplicate and train_test_split."""

import datetime as dt
import json
import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamds as sds
from streamds.order import selection
from streamds.tables import ranking

TEXTS = st.text("ab\0é", max_size=4) | st.text("ab", max_size=3).map(lambda end: "a long common beginning " + end)
NEAR_THE_LIMIT = st.integers(2**63 - 5000, 2**63 - 1) | st.integers(-(2**63), -(2**63) + 5000)
VALUES = {
    "text": TEXTS,
    "bytes": st.binary(max_size=12),
    "whole numbers": st.integers(-3, 3) | NEAR_THE_LIMIT,
    "floats": st.floats(),
    "both": st.integers(-3, 3) | st.floats(-3, 3),
    "truth": st.booleans(),
    "days": st.dates(),
    "times": st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2100, 1, 1)),
}


@pytest.fixture
def small_pieces(monkeypatch):
    """Several chunks, and several rounds for long texts, as on a large dataset."""
    monkeypatch.setattr(selection, "_CHUNK_ROWS", 4)
    monkeypatch.setattr(ranking, "_FEWEST_KEY_BYTES", 0)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    rows = [{"id": n, "text": f"text {n % 700}"} for n in range(2000)]
    return sds.convert(rows, tmp_path_factory.mktemp("rows") / "data", block_rows=16, shard_size="8KiB")


def ids(stream):
    return [row["id"] for row in stream]


@pytest.mark.parametrize("kind", VALUES)
@given(data=st.data(), reverse=st.booleans())
def test_sorting_is_that_of_python_with_nulls_last(small_pieces, kind, data, reverse):
    values = data.draw(st.lists(VALUES[kind] | st.none(), min_size=1, max_size=20))
    missing = [n for n, value in enumerate(values) if value is None or value != value]
    present = sorted((n for n in range(len(values)) if n not in missing), key=values.__getitem__, reverse=reverse)
    ds = sds.from_rows([{"id": n, "value": value} for n, value in enumerate(values)])
    assert ids(ds.sort("value", reverse=reverse)) == present + missing


def test_sorting_by_several_computed_and_nested_columns(stored):
    nested = stored[5:].map(lambda row: {"meta": {"size": len(row["text"])}})
    due = sorted(stored[5:], key=lambda row: (len(row["text"]), row["text"]))
    assert ids(nested.sort(["meta.size", "text"])) == ids(due)


def test_each_column_may_have_its_own_direction(stored):
    due = sorted(stored, key=lambda row: (row["text"], -row["id"]))
    assert ids(stored.sort(["text", "id"], reverse=[False, True])) == ids(due)
    with pytest.raises(sds.StreamdsError, match="one of these for each"):
        stored.sort(["text", "id"], reverse=[True])


def test_times_in_different_units_are_sorted_together():
    # Each dataset is long enough to fill a span alone, which then has that dataset's type.
    steps = {pa.date32(): 1, pa.timestamp("s"): 86_400, pa.timestamp("ns"): 86_400 * 10**9}
    days = np.arange(-10_000, 10_000)
    tables = [
        pa.table({"id": 3 * days + n, "time": pa.array((days * step + n).tolist(), kind)})
        for n, (kind, step) in enumerate(steps.items())
    ]
    order = sds.concat([sds.from_rows(table) for table in tables]).sort("time")["id"]
    assert list(order) == [3 * day + n for day in days.tolist() for n in (0, 2, 1)]


@pytest.mark.parametrize("values", [[1, "a"], [[1], [2]]])
def test_values_with_no_order_are_refused(values):
    with pytest.raises(sds.StreamdsError, match="sort orders numbers, text or times, but 'value' holds"):
        sds.from_rows([{"value": value} for value in values]).sort("value")


@given(st.lists(st.tuples(TEXTS | st.none(), st.sampled_from([0, 1, 1.0, "1", [1], {"a": 1}])), min_size=1))
def test_deduplicate_keeps_the_first_of_equal_rows(small_pieces, pairs):
    ds = sds.from_rows([{"id": n, "a": a, "b": b} for n, (a, b) in enumerate(pairs)])
    assert ids(ds.deduplicate(["a", "b"])) == [n for n, pair in enumerate(pairs) if pairs.index(pair) == n]
    assert len(ds.deduplicate()) == len(pairs)


def test_deduplicate_compares_columns_that_only_later_rows_have(stored):
    first = stored.map(lambda row: {"same": 1}, remove_columns=["id", "text"])
    later = stored[:5].map(lambda row: {"other": row["id"]}, remove_columns=["id", "text"])
    assert list(sds.concat([first, later]).deduplicate()) == [{"same": 1}, *later]


def test_all_nans_are_equal():
    assert len(sds.from_rows([{"value": np.nan}, {"value": -np.nan}]).deduplicate()) == 1


def test_records_are_equal_whatever_the_order_of_their_keys():
    rows = [{"value": {"a": 1, "b": 2}}, {"value": {"b": 2, "a": 1}}, {"value": "other"}]
    assert list(sds.from_rows(rows).deduplicate()) == [rows[0], rows[2]]


@pytest.mark.parametrize(
    ("sizes", "due"),
    [
        ({"test_size": 0.07}, (1860, 140)),
        ({"test_size": 0.0001}, (1999, 1)),
        ({"test_size": 30}, (1970, 30)),
        ({"train_size": 0.9}, (1800, 200)),
        ({"train_size": 10, "test_size": 0.5}, (10, 1000)),
    ],
)
def test_the_sets_have_exact_sizes_and_share_no_row(stored, sizes, due):
    train, test = map(ids, stored.train_test_split(**sizes).values())
    assert (len(train), len(test)) == due and len({*train, *test}) == sum(due)


def test_the_seed_decides_the_sets(stored):
    first, again, other = (ids(stored.train_test_split(100, seed=seed)["test"]) for seed in (1, 1, 2))
    assert first == again != other and 800 < np.mean(first) < 1200


@pytest.mark.parametrize("sizes", [{}, {"test_size": 1.5}, {"test_size": 2000}, {"test_size": 0.6, "train_size": 0.6}])
def test_impossible_sizes_are_refused(stored, sizes):
    with pytest.raises(sds.StreamdsError, match=r"size|cannot make"):
        stored.train_test_split(**sizes)


def test_concat_keeps_each_datasets_columns_types_and_stages(stored):
    parts = [
        stored[1990:],
        sds.from_rows([]),
        sds.from_rows([{"id": "a", "extra": 1.5}]),
        stored[:3].map(lambda row: {"text": row["text"].upper()}),
        sds.concat([stored[[9, 7]].drop("text"), stored[:1]]),
    ]
    joined, due = sds.concat(parts), [row for part in parts for row in part]
    assert list(joined) == [joined[n] for n in range(len(joined))] == list(pickle.loads(pickle.dumps(joined))) == due
    assert list(joined["text"]) == [row.get("text") for row in due]
    assert list(joined[10:11].select("id", "text")) == [{"id": "a"}]


def test_concat_of_tokenized_datasets_is_tokenized():
    first, second = (
        sds.from_rows([{"a": "x"}]).tokenize("bytes", "a"),
        sds.from_rows([{"text": "yz"}]).tokenize("bytes"),
    )
    (batch,) = sds.concat([first, second]).batch(2)
    assert batch["input_ids"].tolist() == [[120, 257, 256], [121, 122, 257]]


def test_concat_refuses_classes_that_are_numbered_differently(tmp_path):
    orders = {"a": ["no", "yes"], "b": ["yes", "no"]}
    a, b = (sds.convert([{"label": "no"}], tmp_path / name, labels={"label": orders[name]}) for name in orders)
    assert sds.concat([a, a]).label_names == {"label": ["no", "yes"]}
    with pytest.raises(sds.StreamdsError, match="two meanings"):
        sds.concat([a, b])


def test_a_row_stays_on_its_side_of_a_holdout_after_concat(stored):
    assert ids(sds.concat([stored[:900], stored[900:]]).holdout(0.1)[1]) == ids(stored.holdout(0.1)[1])


SELECTIONS = {
    "concat": lambda ds: sds.concat([ds, ds]),
    "concat of slices": lambda ds: sds.concat([ds[:300], ds[1500:].select("id")]),
    "sort": lambda ds: ds.sort("text"),
    "deduplicate": lambda ds: ds[::-1].deduplicate("text"),
    "few rows": lambda ds: ds.train_test_split(60)["test"],
    "most rows": lambda ds: ds.train_test_split(60)["train"][7:-7],
}


@pytest.mark.parametrize("name", SELECTIONS)
@pytest.mark.parametrize("buffer", [40, "1KiB"])
def test_a_shuffled_selection_resumes_on_other_ranks(stored, name, buffer):
    def stream():
        return SELECTIONS[name](stored).select("id").shuffle(buffer=buffer).batch(4)

    first = sds.Loader(stream(), lanes=3, format="numpy")
    seen = [n for batch in islice(first, 6) for n in batch["id"].tolist()]
    for rank in range(2):
        resumed = sds.Loader(stream(), rank=rank, world_size=2, uneven="keep", format="numpy")
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        seen += [n for batch in resumed for n in batch["id"].tolist()]
    assert seen != sorted(seen) == sorted(ids(SELECTIONS[name](stored)))


def test_a_state_of_other_rows_is_refused(stored):
    first, second = (sds.Loader(stored.train_test_split(0.5, seed=seed)["train"]) for seed in (0, 1))
    with pytest.raises(sds.StreamdsError, match="another recipe"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("name", ["concat", "sort", "deduplicate", "most rows"])
def test_after_an_append_a_state_leads_to_its_version_or_begins_on_the_new_rows(tmp_path, name):
    def append(start):
        sds.convert([{"id": n, "text": str(n)} for n in range(start, start + 50)], tmp_path, mode="append")

    def loader(**options):
        return sds.Loader(SELECTIONS[name](sds.open(tmp_path, **options)))

    append(0)
    append(50)
    first = loader()
    seen, state = ids(islice(first, 5)), first.state_dict()
    append(100)
    with pytest.raises(sds.StreamdsError, match=r'version=2|version= that is in state\["data"\]'):
        loader().load_state_dict(state)
    old, new = loader(version=state["data"][""][1]), loader()
    old.load_state_dict(state)
    assert seen + ids(old) == ids(loader(version=2))
    assert new.load_state_dict(state, allow_changes=True).restarted == [""]
    assert ids(new) == ids(loader())


def test_rows_in_file_order_are_read_in_windows_and_keep_their_numbers(stored):
    loader = sds.Loader(stored.train_test_split(0.5)["test"].shuffle(buffer=40).batch(8), format="numpy")
    batch = next(iter(loader))
    assert [row for _, row in batch.rows] == batch["id"].tolist()
    assert len({row // 16 for _, row in batch.rows}) < 8  # A window of 40 chosen rows has about five blocks.


@pytest.mark.parametrize("choose", [lambda rows: rows[-30:], lambda rows: rows.permute(1)[:30]])
def test_indexes_are_those_of_the_version_that_a_state_goes_on_with(tmp_path, choose):
    def loader():
        return sds.Loader(choose(sds.open(tmp_path)).map(lambda row, index: {"index": index}, with_indices=True))

    sds.convert([{"n": n} for n in range(50)], tmp_path)
    first = loader()
    rows = iter(first)
    next(rows)
    state, rest = first.state_dict(), list(rows)
    sds.convert([{"n": n} for n in range(50, 70)], tmp_path, mode="append")
    resumed = loader()
    resumed.load_state_dict(state)
    assert list(resumed) == rest and [row["index"] for row in rest] == list(range(1, 30))
