"""Validation sets: which side a row is on, few-shot examples, and runs that are resumed."""

from collections import Counter

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import streamds as sds
from streamds.columns.arrays import object_column
from streamds.columns.value_hashes import row_hashes
from tests.numbered import ids, loader, numbered
from tests.release import running
from tests.release.test_record import LATEST, RECORDS, RUNS

ROWS = [{"id": n, "text": f"row {n}", "user": n % 40, "label": int(n % 10 == 3)} for n in range(400)]
SHOWN = "{% for example in examples %}{{ example.id }} {% endfor %}"


@pytest.fixture
def ds():
    return sds.from_rows(ROWS)


def shown(stream):
    return {int(word) for epoch in (0, 1) for row in stream.at_epoch(epoch) for word in row["input"].split()}


def test_a_value_has_one_hash_however_it_is_stored():
    alike = [
        [pa.array([[1, 2]], pa.list_(pa.int8())), object_column([(1.0, 2)]), object_column([np.array([1, 2])])],
        [pa.array([0.1], pa.float32()), pa.array([0.1]), object_column([0.1])],
        [pa.array([-7]), pa.array([-7.0]), object_column([-7])],
        [pa.array(["é"]).dictionary_encode(), pa.array(["é"], pa.large_string()), object_column(["é".encode()])],
        [pa.array([{"a": 1, "b": None, "c": "x"}]), object_column([{"c": "x", "a": 1}])],
        [pa.array([[[1], [2]]]), object_column([np.array([[1], [2]])])],
        [pa.array([[2, 1]]), pa.array([[9], [2, 1]])[1:]],
        [pa.array([None]), pa.array([""]), pa.array([np.nan])],
    ]
    hashes = [{int(row_hashes([column], 1)[0]) for column in columns} for columns in alike]
    assert all(len(each) == 1 for each in hashes) and len(set.union(*hashes)) == len(alike)


def test_the_sides_are_fixed_for_good(ds):
    nested = sds.from_rows([{"id": n, "parts": [{"x": n / 3, "y": [str(n)]}]} for n in range(40)])
    assert (ids(ds[:40].holdout(0.2)[1]), ids(nested.holdout(0.2)[1])) == (
        [0, 7, 20, 21, 26, 29, 31, 33, 35],
        [13, 14, 20, 21, 23, 27, 34, 36],
    )
    assert ids(ds[:40].train_test_split(4)["test"]) == [0, 1, 11, 15]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_a_side_follows_values_and_not_storage(ds, tmp_path, name):
    held, test = set(ids(ds.holdout(0.2)[1])), set(ids(ds.train_test_split(0.2)["test"]))
    ds[::-1].select("label", "user", "text", "id").export(tmp_path / name)
    copy = sds.convert(tmp_path / name, tmp_path / "copy")
    assert set(ids(copy.train_test_split(0.2)["test"])) == test
    for other in [copy.rename(text="words"), *([] if "csv" in name else [sds.open(tmp_path / name)])]:
        assert set(ids(other.holdout(0.2)[1].select("id"))) == held


def test_computed_values_and_tasks_move_no_row(ds):
    held = set(ids(ds.holdout(0.2)[1]))
    noisy = ds.map(lambda row, rng: {"text": rng.random()}, with_rng=True)
    for stream in (noisy, sds.mix({"a": ds, "b": noisy}), sds.mix({"a": ds, "b": ds}), sds.concat([ds[:9], noisy[9:]])):
        assert set(ids(stream.holdout(0.2)[1].at_epoch(3))) == held


@pytest.mark.parametrize("how", ["holdout", "train_test_split"])
def test_copies_and_groups_stay_together(ds, how):
    for stream, by in [(ds.select("user"), None), (ds, "user"), (ds.map(lambda row: {"m": {"u": row["user"]}}), "m.u")]:
        sides = getattr(stream, how)(0.25, by=by)
        train, test = (set(side["user"]) for side in (sides.values() if isinstance(sides, dict) else sides))
        assert test and not train & test and len(train | test) == 40


def test_sizes_are_exact_despite_copies_and_classes_keep_their_shares(ds):
    assert {len(sds.concat([ds, ds[:200]]).train_test_split(61, seed)["test"]) for seed in range(6)} == {61}
    for seed in range(4):
        sets = ds.train_test_split(50, seed, train_size=100, stratify="label")
        assert [Counter(side["label"]) for side in sets.values()] == [{0: 90, 1: 10}, {0: 45, 1: 5}]
    with pytest.raises(sds.StreamdsError, match="groups are too large"):
        ds[:3].train_test_split(1, by="label")
    with pytest.raises(sds.StreamdsError, match="Did you mean 'user'"):
        ds.holdout(0.1, by="usr")


@pytest.mark.parametrize("by", [None, "user"])
@pytest.mark.parametrize("how", ["holdout", "train_test_split"])
def test_examples_come_from_the_training_side(ds, how, by):
    def split(stream):
        sides = getattr(stream, how)(0.3, by=by)
        return list(sides.values() if isinstance(sides, dict) else sides)

    ds = ds[:120]
    train, held = split(ds)
    streams = split(ds.prompt(input=SHOWN, shots=4)) + split(ds.prompt(input=SHOWN, shots=4, examples=ds.select("id")))
    streams += [
        side.prompt(input=SHOWN, shots=4, examples=pool) for side in (train, held) for pool in (None, ds, train)
    ]
    for stream in streams:
        assert shown(stream) <= set(ids(train)) and all(len(row["input"].split()) == 4 for row in stream)


def test_examples_of_json_lines_come_from_the_training_side(ds, tmp_path):
    ds[:120].export(tmp_path / "rows.jsonl")
    lines = sds.open(tmp_path / "rows.jsonl", cache=tmp_path / "cache")
    train, held = lines.holdout(0.3)
    for stream in (*lines.prompt(input=SHOWN, shots=4).holdout(0.3), held.shuffle().prompt(input=SHOWN, shots=4)):
        assert len(shown(stream)) > 40 and shown(stream) <= set(ids(train))


def test_examples_that_are_not_split_all_stay(ds):
    for pool in (ds[:8], sds.from_rows([{"id": n} for n in range(8)])):
        assert shown(ds[8:40].prompt(input=SHOWN, shots=8, examples=pool).holdout(0.5)[0]) == set(range(8))


def test_examples_whose_side_is_unknown_are_refused(ds):
    prompted = ds.prompt(input=SHOWN, shots=2)
    for build in (
        lambda: sds.concat([prompted, ds]).holdout(0.1),
        lambda: prompted.map(lambda row: {"group": row["id"] // 2}).holdout(0.1, by="group"),
        lambda: sds.mix({"a": ds, "b": ds[:9]}).prompt(input=SHOWN, shots=2, examples=ds).holdout(0.1),
    ):
        with pytest.raises(sds.StreamdsError, match="Split each dataset first"):
            build()
    with pytest.raises(sds.StreamdsError, match="examples are held-out"):
        ds.prompt(input=SHOWN, shots=2, examples=ds.holdout(0.1)[1])


@pytest.mark.parametrize("name", ["holdout", "lines held out", "train side", "test side"])
def test_a_released_state_goes_on_with_its_own_split(name):
    run, record = RUNS[name], RECORDS[LATEST][name]
    assert running.resume(run, record["states"], run.ranks) == record["after"]


@pytest.mark.parametrize("how", ["holdout", "train_test_split"])
def test_a_resumed_split_holds_for_the_other_side_and_for_examples(ds, how, caplog):
    def sides(**by):
        made = getattr(ds.prompt(input=SHOWN, shots=2), how)(0.3, **by)
        return made.values() if isinstance(made, dict) else made

    saved_train, saved_held = sides(by="@origin")
    train, held = sides()
    training, scoring = loader(train), loader(held)
    assert ids(scoring) != ids(saved_held)
    training.load_state_dict(loader(saved_train).state_dict())
    assert 'by="@origin"' in caplog.text
    assert ids(training) == ids(training) == ids(train) == ids(saved_train)
    assert ids(scoring) == ids(held) == ids(saved_held)
    assert not shown(train) & set(ids(held))


MADE_OF_SETS = {
    "sorted": lambda sets, **by: [each.sort(["user", "text"]) for each in sets.values()],
    "split again": lambda sets, **by: [*sets["train"].train_test_split(0.2, **by).values(), sets["test"]],
    "joined": lambda sets, **by: [sds.concat([each, sds.from_rows([{"id": -1}])]) for each in sets.values()],
}


@pytest.mark.parametrize("name", MADE_OF_SETS)
def test_a_resumed_split_holds_for_what_was_made_of_it(ds, name):
    saved, now = (MADE_OF_SETS[name](ds.train_test_split(0.3, **by), **by) for by in ({"by": "@origin"}, {}))
    before = list(map(ids, now))
    other = MADE_OF_SETS[name](ds.train_test_split(0.3, seed=9))[0]
    with pytest.raises(sds.StreamdsError, match='by="@origin"'):
        loader(now[0]).load_state_dict(loader(other).state_dict())
    assert list(map(ids, now)) == before
    loader(now[0]).load_state_dict(loader(saved[0]).state_dict())
    assert list(map(ids, now)) == list(map(ids, saved)) != before


def test_a_slice_of_prompts_shows_only_its_own_rows(ds, tmp_path):
    ds.export(tmp_path / "rows.jsonl")
    prompted, lines = (each.prompt(input=SHOWN, shots=3) for each in (ds, sds.open(tmp_path / "rows.jsonl")))
    sets = prompted.train_test_split(0.3)
    parts = [prompted[:300], prompted.skip(300), prompted.permute()[40:], sets["train"][:200]]
    for part in (*parts, lines.take(300), lines.skip(300).take(50), prompted.tokenize("bytes", "input")[::2]):
        assert shown(part) <= set(ids(part)) and {len(row["input"].split()) for row in part} == {3}
    assert list(prompted[:2]) == [prompted[0], prompted[1]]
    assert set() < shown(sets["test"][:20]) <= set(ids(sets["train"]))
    assert list(loader(parts[0], num_workers=1)) == list(parts[0])


def test_a_saved_side_is_split_again_as_the_side_itself_is(ds, tmp_path):
    train = ds.holdout(0.2)[0]
    held = ids(train.holdout(0.2)[1])
    assert len(held) > 40 and ids(train.save(tmp_path / "train").holdout(0.2)[1]) == held
    grown = sds.convert([{"id": -1}], tmp_path / "train", mode="append")
    assert ids(grown[:-1].holdout(0.2)[1]) == held


SAMPLES = {
    "stored": lambda rows, lines: rows.shuffle(buffer=40).take(50),
    "in memory": lambda rows, lines: rows.in_memory().shuffle().take(50),
    "permuted": lambda rows, lines: rows.permute().shuffle(buffer=40).take(50),
    "lines": lambda rows, lines: lines.shuffle(buffer=40).take(50),
    "mixed": lambda rows, lines: sds.mix({"a": rows[:200], "b": rows[200:]}).shuffle(buffer=40).take(50),
    "filtered": lambda rows, lines: rows.shuffle(buffer=40).filter(lambda row: row["id"] % 2).take(50),
    "multiplied": lambda rows, lines: rows.flat_map(lambda row: [row]).shuffle(buffer=90).take(50),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_take_of_shuffled_rows_is_one_sample(tmp_path, name):
    rows = numbered(tmp_path / "rows", [100] * 4)
    rows.export(tmp_path / "rows.jsonl")
    sample = SAMPLES[name](rows, sds.open(tmp_path / "rows.jsonl", cache=False))
    first = sorted(ids(sample))
    assert len(set(first)) == 50 and first[-1] > 50
    for lanes in (1,) if name in ("filtered", "multiplied") else (1, 3):
        assert sorted(ids(loader(sample.at_epoch(2), lanes=lanes))) == first
        assert sorted(ids(loader(sample.repeat(3), lanes=lanes))) == sorted(first * 3)


def test_other_takes_only_end_an_epoch(ds):
    for stream in (ds.shuffle().repeat().take(50), ds.shuffle().batch(10).take(5), ds.shuffle().take(400)):
        assert ids(stream) != ids(stream.at_epoch(1))


def test_a_held_side_that_the_seed_leaves_empty_is_refused(tmp_path):
    ds = sds.from_rows([{"id": id} for id in range(1000)])
    ds.holdout(0.1)[0].export(tmp_path / "train.jsonl")
    train = sds.open(tmp_path / "train.jsonl")
    for held in (train.holdout(0.1)[1], loader(train.shuffle().holdout(0.1)[1].batch(4), skip_errors=10**6)):
        with pytest.raises(sds.StreamdsError, match="another seed="):
            list(held)
    assert len(ids(train.holdout(0.1, seed=1)[1])) > 20
    late = sds.concat([train.in_memory()] * 30 + [ds])
    assert ids(late.holdout(0.1)[1]) == ids(ds.holdout(0.1)[1])


def test_a_held_side_may_be_empty_by_chance(ds):
    for rows, fraction, by in ((ds, 0.008, None), (ds, 0.3, "label"), (ds.repeat(5), 0.03, "user")):
        held = next(side for seed in range(200) if not ids(side := rows.holdout(fraction, seed, by=by)[1]))
        assert not any(ids(held.at_epoch(epoch)) for epoch in range(20))


def test_a_held_side_sends_workers_no_data(ds):
    assert b"row 399" not in cloudpickle.dumps(ds.holdout(0.1)[1]._node.stage)


def test_any_filter_may_follow_a_few_shot_prompt(ds):
    for test in (lambda row: row["id"] < 300, pc.field("id") < 300):
        assert ids(ds.prompt(input=SHOWN, shots=2).filter(test)) == list(range(300))
