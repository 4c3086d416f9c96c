"""What a user's function sees: its variables, the global generators, and the columns that it removes."""

import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

import streamds as sds
from tests.numbered import loader, resumed

SCRIPT = """
def helper():
    return name + suffix

def function(row):
    global calls
    calls += 1
    return {"seen": helper()}

calls, streams = 0, []
for name in "ab":
    streams.append(ds.map(function))
suffix = "!"
"""


def numbers(count=30):
    return sds.from_rows([{"id": n, "secret": "s"} for n in range(count)])


@pytest.mark.parametrize(
    "verb",
    [
        lambda ds, make: ds.map(lambda row: {"seen": make()}),
        lambda ds, make: ds.map(partial(lambda row, key: {key: make()}, key="seen")),
        lambda ds, make: ds.map_batches(lambda rows: {"seen": [make()]} if len(rows["id"]) == 1 else {}),
        lambda ds, make: ds.flat_map(lambda row: [{"seen": make()}]),
        lambda ds, make: ds.prompt(seen=lambda row: make()),
    ],
)
def test_enclosing_variables_are_as_they_were(verb):
    streams = []
    for length in (128, 64):
        streams.append(verb(numbers(1), lambda: length))  # noqa: B023
    for stream in (streams[0], pickle.loads(pickle.dumps(streams[0]))):
        assert [row["seen"] for row in stream] == [128]


def test_globals_are_as_they_were_unless_assigned_or_new():
    script = {"ds": numbers(2), "__name__": "__main__"}
    exec(SCRIPT, script)
    assert [list(stream["seen"]) for stream in script["streams"]] == [["a!", "a!"], ["b!", "b!"]]
    assert script["calls"] == 4
    assert pickle.loads(pickle.dumps(script["streams"][0]))[0]["seen"] == "a!"


def test_a_variable_that_a_function_sets_stays_shared():
    model, low = None, 1

    def load():
        nonlocal model
        model = "loaded"

    stream = numbers(3).filter(lambda row: (model or load() or model) and row["id"] >= low)
    low = 2
    assert len(list(stream)) == 2 and model == "loaded"


def draw_all(row=None):
    return [random.random(), np.random.rand(), torch.rand(1).item()]


DRAWING = {
    "map": lambda ds: ds.map(lambda row: {"x": draw_all()}),
    "seldom": lambda ds: ds.map(lambda row: {"x": draw_all() if row["id"] % 7 == 5 else None}),
    "batched": lambda ds: ds.map_batches(lambda rows: {"x": [draw_all() for _ in rows["id"]]}, size=4),
    "filter": lambda ds: ds.filter(lambda row: random.random() < 0.7),
    "prompt": lambda ds: ds.prompt(x=draw_all),
}


@pytest.mark.parametrize("name", DRAWING)
def test_global_draws_follow_the_row_and_leave_the_loops_own_alone(name):
    def seed_all():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    first = loader(DRAWING[name](numbers()))
    seed_all()
    head, after = list(islice(first, 9)), draw_all()
    seed_all()
    assert after == draw_all()
    whole = loader(DRAWING[name](numbers()), num_workers=2)
    rows = list(whole)
    assert head + list(resumed(DRAWING[name](numbers()), first.state_dict())) == rows != list(whole)


def test_stages_rows_and_generators_draw_apart_and_each_row_runs_once():
    calls = []
    stream = numbers().map(lambda row: {"x": draw_all(calls.append(1))}).map(lambda row: {"y": draw_all()})
    assert len({value for row in loader(stream) for value in row["x"] + row["y"]}) == 180 and len(calls) == 30


def test_only_the_loaders_own_thread_seeds(monkeypatch):
    seeds = []
    monkeypatch.setattr(random, "seed", seeds.append)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(list, loader(numbers().map(dict))).result()
    list(numbers().map(dict))
    assert not seeds
    list(loader(numbers(3000).map(dict)))
    assert len(seeds) == 1  # For a function that draws nothing, only its first row.


def test_a_deleted_key_is_removed():
    def scrub(row):
        if row["id"]:
            del row["secret"]
        return row

    assert list(numbers(2).map(scrub)) == [{"id": 0, "secret": "s"}, {"id": 1}]
    assert numbers(2).map(lambda row: {"new": row.pop("secret")})[1] == {"id": 1, "new": "s"}
    assert numbers(2).map_batches(lambda rows: {"new": rows.pop("secret")})[1] == {"id": 1, "new": "s"}
    assert list(next(iter(loader(numbers(3)[1:].map(scrub).batch(2))))) == ["id"]


@pytest.mark.parametrize("remove", [sds.Stream.drop, lambda rows, name: rows.map(lambda row: {}, remove_columns=name)])
def test_a_name_to_remove_must_be_in_some_row(tmp_path, remove):
    rows = [{"id": n} for n in range(20_000)] + [{"id": -1, "secret": "s"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    added = numbers(300).map(lambda row: {"extra": 1} if row["id"] == 299 else {})
    for stream, name in [(sds.open(tmp_path / "rows.jsonl"), "secret"), (added, "extra")]:
        assert name not in list(remove(stream, name))[-1]
        with pytest.raises(sds.StreamdsError, match=f"Did you mean '{name}'"):
            list(loader(remove(stream, name + "s").select("id"), skip_errors=10**6))


@pytest.mark.parametrize("verb", ["map", "filter", "flat_map", "map_batches", "prompt", "batch"])
def test_a_stop_iteration_is_a_failure_like_any_other(verb):
    def first_of_none(_):
        return next(iter(()))

    rows = sds.from_rows([{"id": 0}, {"id": 1}])
    special = {"prompt": lambda f: rows.prompt(text=f), "batch": lambda f: rows.batch(2, collate=f)}
    with pytest.raises(sds.StreamdsError, match=r"row 0 .*StopIteration"):
        list((special.get(verb) or getattr(rows, verb))(first_of_none))
