"""Forecasts against real runs, on data that is sorted by length and has a few very long rows."""

import gzip
import json
from itertools import chain, islice, repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import streamds as sds


def documents(count, typical, seed):
    random = np.random.default_rng(seed)
    lengths = np.sort(random.lognormal(np.log(typical), 1.0, count).astype(int) + 1)
    scores = random.integers(0, 5, count) + (lengths > typical)
    letters = random.integers(97, 123, 2 * lengths.max(), np.uint8).tobytes().decode()
    starts = random.integers(0, lengths.max(), count)
    return pa.table({"text": [letters[at : at + n] for at, n in zip(starts, lengths, strict=True)], "score": scores})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecast")
    tables = {"web": documents(40_000, 60, 0), "code": documents(3_000, 300, 1), "tiny": documents(40, 30, 2)}
    return {
        name: sds.convert(table, folder / name, block_size="32KiB", shard_size="512KiB")
        for name, table in tables.items()
    }


def tokenized(data, **options):
    return {name: rows.tokenize("bytes", **options) for name, rows in data.items()}


def good(row):
    return row["score"] >= 4


def filtered(data):
    return tokenized(data | {"web": data["web"].filter(good)})


def endless(tasks, **options):
    return sds.mix(tasks, **options).shuffle().repeat()


def packed(stream):
    return stream.pack(512).batch(8)


RECIPES = {
    "by tokens": lambda d: packed(endless(filtered(d), weights=[4, 1, 0.1], by="tokens")),
    "by rows": lambda d: endless(d, weights=[4, 1, 1]).tokenize("bytes", max_length=200).batch(64),
    "temperature": lambda d: packed(endless(filtered(d), temperature=2, cap={"code": 1000})),
    "whole packs": lambda d: (
        endless(tokenized(d), weights=[5, 1, 1]).pack(300, whole=True, too_long="truncate").batch(8)
    ),
    "token budget": lambda d: endless(tokenized(d, max_length=512), weights=[5, 1, 1]).batch(max_tokens=8192),
    "packed tasks": lambda d: endless(
        {name: rows.shuffle().pack(256) for name, rows in filtered(d).items()}, weights=[9, 4, 1]
    ).batch(16),
    "schedule": lambda d: packed(
        endless(d, weights=[9, 1, 0], schedule={200: [1, 1, 1]}).filter(good).tokenize("bytes")
    ),
    "nested": lambda d: packed(
        endless({"a": sds.mix(filtered(d)), "b": tokenized(d)["code"]}, weights=[3, 1], by="tokens")
    ),
    "chosen rows": lambda d: packed(d["web"].permute(1)[:20_000].holdout(0.5)[0].shuffle().tokenize("bytes").repeat()),
}


def run(stream, steps, world_size):
    """The tokens of a real run, and each task's tokens and passes."""
    loader = sds.Loader(stream, lanes=1)
    assert sum(1 for _ in islice(chain.from_iterable(repeat(loader)), steps * world_size)) == steps * world_size
    return loader.stats["tokens"], loader.stats.get("tasks", {})


@pytest.mark.parametrize("name", RECIPES)
def test_a_forecast_is_within_five_percent_of_the_run(data, name, monkeypatch):
    monkeypatch.setattr("streamds.inspection.forecast._MOST_SECONDS", 600)  # A busy machine would sample less.
    stream = RECIPES[name](data)
    plan = stream.plan(tokens=6e6, world_size=4)
    tokens, tasks = run(stream, plan.steps, 4)
    assert tokens == pytest.approx(6e6, rel=0.05) and plan.tokens == pytest.approx(6e6, rel=0.01)
    for task, real in tasks.items():
        assert plan.tasks[task].tokens == pytest.approx(real["tokens"], rel=0.05), task
        assert plan.tasks[task]["passes"] == pytest.approx(real["passes"], rel=0.05), task
    assert plan.error < 0.05 and plan.epochs is None


@pytest.mark.parametrize(
    "make",
    [
        lambda d: sds.mix(filtered(d)).shuffle().pack(256).batch(4),
        lambda d: sds.mix(filtered(d), weights=[20, 3, 1], until="all").shuffle().batch(16),
        lambda d: (
            sds.mix(tokenized(d), weights=[9, 1, 0], until="first", schedule={500: [1, 1, 0]}).shuffle().batch(16)
        ),
        lambda d: d["code"].shuffle().repeat(3).take(7000).tokenize("bytes", max_length=100, overlap=0).batch(16),
    ],
)
def test_with_no_budget_it_is_one_epoch(data, make):
    loader = sds.Loader(stream := make(data))
    steps, plan = sum(1 for _ in loader), stream.plan()
    assert (plan.steps, plan.tokens) == pytest.approx((steps, loader.stats["tokens"]), rel=0.05)
    assert stream.plan(steps=3 * plan.steps).tokens == pytest.approx(3 * plan.tokens, rel=0.02)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet"])
def test_files_that_are_read_in_place(tmp_path, suffix):
    table = documents(24_000, 100, 3)
    for start in range(0, len(table), 3000):
        part, path = table.slice(start, 3000), tmp_path / f"{start:05}.{suffix}"
        if suffix == "parquet":
            pq.write_table(part, path)
        else:
            lines = "".join(json.dumps(row) + "\n" for row in part.to_pylist()).encode()
            path.write_bytes(gzip.compress(lines, 1) if suffix == "jsonl.gz" else lines)
    kept = table.filter(pc.field("score") >= 3)
    tokens = pc.sum(pc.binary_length(kept["text"])).as_py() + len(kept)
    stream = sds.open(tmp_path).filter(pc.field("score") >= 3).tokenize("bytes", "text").shuffle()
    assert packed(stream).plan().steps == pytest.approx(tokens / 4096, rel=0.05)
    assert packed(stream.repeat()).plan(tokens=7 * tokens).tasks[""].passes == pytest.approx(7, rel=0.05)


def test_what_the_index_tells_is_exact(data):
    for drop_last in (False, True):
        stream = sds.mix(data, weights=[7, 2, 1]).batch(48, drop_last=drop_last)
        plan = stream.plan()
        assert (plan.steps, plan.epochs, plan.tokens) == (len(sds.Loader(stream)), 1, 0) and plan.error < 1e-9


def test_a_cap_counts_what_it_counts_in_a_run():
    rows = sds.from_rows([{"n": n} for n in range(100)]).flat_map(lambda row: [row] * 3)
    for task in (rows, rows.shuffle()):  # The cap counts stored rows in the first, and the shuffle's in the second.
        stream = sds.mix({"a": task}, cap=30)
        assert stream.plan().steps == len(list(stream))


def test_a_task_with_no_weight_is_listed_but_not_read():
    rows = sds.from_rows([{"n": 0}] * 10)
    plan = sds.mix({"a": rows, "b": rows.map(lambda row: 1 / row["n"])}, weights=[1, 0]).plan()
    assert (plan.steps, plan.tasks["a"].passes, plan.tasks["b"].passes) == (10, 1, 0)


def test_a_small_stream_is_read_whole_and_shown_as_a_table():
    tasks = {name: sds.from_rows([{"text": "abc"}] * n).tokenize("bytes") for name, n in (("a", 100), ("<b>", 10))}
    plan = sds.mix(tasks, weights=[3, 1]).repeat().batch(4).plan(steps=50, world_size=2)
    assert [line.split() for line in repr(plan).splitlines()[:4]] == [
        ["Plan", "for", "50", "steps", "on", "2", "ranks:", "1,600", "tokens"],
        ["task", "tokens", "share", "passes", "error"],
        ["a", "1,200", "75.0%", "3.00", "±0.0%"],
        ["<b>", "400", "25.0%", "10.00", "±0.0%"],
    ]
    assert "<td>&lt;b&gt;</td>" in plan._repr_html_() and json.loads(json.dumps(plan.to_dict()))["steps"] == 50


def test_bad_rows_are_left_out_and_mentioned():
    stream = sds.from_rows([{"n": n} for n in range(100)]).map(lambda row: {"x": 1 / row["n"]})
    assert "fails on 1 row" in repr(stream.plan())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda rows: rows.repeat().plan(), "never ends"),
        (lambda rows: rows.plan(tokens=10, steps=1), "tokens= or steps="),
        (lambda rows: rows.plan(tokens=10), "no tokens"),
        (lambda rows: rows.plan(steps=-1), "at least 1"),
        (lambda rows: rows.plan(tokens=float("inf")), "whole number"),
        (lambda rows: rows.filter(lambda row: False).batch(2).plan(), "No row"),
        (lambda rows: rows.map(lambda row: row["lacking"]).plan(), "lacking"),
    ],
)
def test_refusals(make, words):
    with pytest.raises(sds.StreamdsError, match=words):
        make(sds.from_rows([{"text": "a"}] * 5))


def test_of_very_many_tasks_the_most_repeated_are_listed():
    tasks = {f"task{n}x": sds.from_rows([{"n": n}] * (n + 1)) for n in range(52)}
    shown = repr(sds.mix(tasks, weights=[1] * 52).repeat().plan(steps=1000))
    assert "Of 52 tasks" in shown and "task0x" in shown and "task51x" not in shown
