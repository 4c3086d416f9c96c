import datetime as dt
import math
import os
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import streamds as sds
from streamds.cli import main
from streamds.tables import quantiles, scan

SHARES = [0, 0.01, 0.5, 0.777, 1]
INTEGERS = st.integers(-3, 3) | st.integers(-(2**40), 2**40)
FLOATS = st.floats(-1e6, 1e6) | st.sampled_from([math.nan, 0.0, -0.0])
VIEWS = st.sampled_from(
    [
        lambda ds: ds,
        lambda ds: ds[2:-1],
        lambda ds: ds[::-1],
        lambda ds: ds[1::3],
        lambda ds: ds.permute(1),
        lambda ds: ds.permute(1)[:4],
        lambda ds: ds[[0] * len(ds)],
        lambda ds: ds.rename(x="y").rename(y="x")[3:].permute(2),
        lambda ds: ds.map(lambda row: {"x": row["x"]}),
        lambda ds: ds.filter(lambda row: row["n"] % 3),
    ]
)


def lists_of(*kinds):
    return st.one_of([st.lists(st.none() | kind, min_size=1, max_size=30) for kind in kinds])


def dataset(values):
    return sds.from_rows([{"x": value, "n": n} for n, value in enumerate(values)])


def missing_as_none(values):
    return [None if pd.isna(value) else value for value in values]


def assert_numbers_as_in_pandas(column, values):
    series = pd.Series([math.nan if value is None else value for value in values], dtype=float)
    found = [column.min(), column.max(), column.sum(), column.mean(), *column.quantile(SHARES)]
    expected = [series.min(), series.max(), series.sum(), series.mean(), *series.quantile(SHARES)]
    assert [value is None for value in found] == [math.isnan(value) for value in expected]
    np.testing.assert_allclose(np.array(found, float), expected, rtol=1e-12, atol=1e-3)
    assert column.count() == series.count()
    assert column.value_counts() == series.value_counts().to_dict()
    assert column.unique() == missing_as_none(series.unique())
    np.testing.assert_array_equal(column.to_numpy().astype(float), series.to_numpy())


@given(lists_of(INTEGERS, FLOATS, st.booleans(), INTEGERS | FLOATS), VIEWS)
def test_numbers_equal_pandas(values, view):
    rows = view(dataset(values))
    assert_numbers_as_in_pandas(rows.column("x"), [row["x"] for row in rows])


@given(lists_of(st.text(), st.binary(), st.lists(st.integers(0, 9)), st.text() | st.lists(st.text())), VIEWS)
def test_lengths_equal_pandas(values, view):
    rows = view(dataset(values))
    assert list(rows.column("x")) == [row["x"] for row in rows]
    assert_numbers_as_in_pandas(rows.column("x").lengths(), [None if r["x"] is None else len(r["x"]) for r in rows])


@given(lists_of(st.text("abé😀", max_size=2), st.dates(), st.timedeltas(dt.timedelta(-9), dt.timedelta(9))))
def test_text_and_times_equal_pandas(values):
    column, series = dataset(values).column("x"), pd.Series(values, dtype=object).dropna()
    assert [column.min(), column.max()] == missing_as_none([series.min(), series.max()])
    assert column.value_counts() == series.value_counts().to_dict()
    assert list(column.value_counts().values()) == series.value_counts().tolist()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    rows = [
        {"ids": None if n % 11 == 5 else list(range(n % 23)), "pair": {"en": "x" * (n % 7), "n": n}, "label": n % 3 % 2}
        for n in range(600)
    ]
    folder = tmp_path_factory.mktemp("stored")
    return sds.convert(rows, folder, block_size=2048, shard_size=16384, labels={"label": ["no", "yes"]}), rows


@given(st.integers(0, 600), st.integers(0, 600), st.sampled_from([0, 3]))
def test_slices_across_blocks_and_shards(stored, start, stop, threads):
    ds, rows = stored
    assert len(ds._reader.shard_rows) > 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "PART_ROWS", 40)
        lengths = [None if row["ids"] is None else len(row["ids"]) for row in rows[start:stop]]
        assert list(ds.column("ids", workers=threads)[start:stop].lengths()) == lengths
        assert list(ds[start:stop].column("pair.n", workers=threads)) == list(range(start, stop))


def test_the_index_answers_without_reading(stored):
    ds = sds.open(stored[0]._reader.url)
    before = ds._reader.io_stats.copy()
    lengths = ds.permute().tokenize("bytes", "pair.en").rename(ids="old").column("old").lengths()
    known = [len(row["ids"]) for row in stored[1] if row["ids"] is not None]
    assert (lengths.min(), lengths.max(), lengths.sum(), lengths.count()) == (0, 22, sum(known), len(known))
    assert ds.column("label").mean() == pytest.approx(1 / 3)
    assert ds._reader.io_stats == before
    assert ds[:5].column("ids").lengths().max() == 4
    assert ds._reader.io_stats != before


def test_a_column_that_a_stage_replaces_is_not_taken_from_the_index():
    ds = sds.from_rows([{"text": "ab", "input_ids": [1], "other": "abcde"}])
    assert ds.prompt(text="{{ text }}!").column("text").lengths().max() == 3
    assert ds.tokenize("bytes").column("input_ids").lengths().max() == 3
    assert ds.map(lambda row: {"text": "x"}).column("text").lengths().max() == 1
    assert ds.rename(text="other", other="text").column("text").lengths().max() == 5
    assert ds.rename(text="other", other="text")[[0, 0]].column("text").lengths().sum() == 10


def test_lengths_of_lists_whose_shards_differ_in_type(tmp_path):
    sds.convert([{"x": None}, {"x": None}], tmp_path)
    sds.convert([{"x": []}], tmp_path, mode="append")
    ds = sds.convert([{"x": [["a"], None]}, {"x": None}], tmp_path, mode="append")
    assert list(ds.column("x").lengths()) == [None, None, 0, 2, None]


def test_lengths_of_lists_in_indexed_parquet(tmp_path):
    pq.write_table(pa.table({"x": [[1, 2], None, []]}), tmp_path / "train.parquet")
    assert CliRunner().invoke(main, ["index", str(tmp_path)]).exit_code == 0
    lengths = sds.open(tmp_path).column("x").lengths()
    assert (list(lengths), lengths.max()) == ([2, None, 0], 2)


def test_quantiles_stay_exact_with_more_values_than_buckets(monkeypatch):
    monkeypatch.setattr(quantiles, "MOST_BUCKETS", 16)
    values = np.random.default_rng(0).standard_cauchy(5000)
    column = sds.from_rows(pa.table({"x": values})).column("x")
    assert column.quantile(SHARES) == pytest.approx(np.quantile(values, SHARES), rel=1e-14)


def test_values_at_the_edges():
    assert dataset([2**63 - 1] * 4)[1:].column("x").sum() == 3 * (2**63 - 1)
    assert dataset([Decimal("0.10"), Decimal("0.20")]).column("x").sum() == Decimal("0.30")
    assert dataset([-math.inf, 1.0, math.inf]).column("x").quantile([0, 0.5, 1]) == [-math.inf, 1, math.inf]
    assert dataset([1.0, math.nan, None]).column("x").value_counts(dropna=False) == {None: 2, 1.0: 1}
    for column in (dataset([None]).column("x"), dataset([math.nan]).column("x"), dataset([1])[:0].column("x")):
        assert [column.min(), column.mean(), column.quantile(), column.sum()] == [None, None, None, 0]
    assert dataset([1])[:0].column("x").to_arrow().type == pa.int64()


def test_nested_fields_and_single_values(stored):
    assert stored[0].column("pair.en").lengths().max() == 6
    assert (stored[0].column("pair.en")[-1], stored[0].column("ids").lengths()[4]) == ("xxxx", 4)
    assert stored[0].column("label").value_counts(label_names=True) == {"no": 400, "yes": 200}
    chats = dataset([[{"role": "user"}, {"role": "bot"}], None, []])
    assert list(chats.column("x.role")) == [["user", "bot"], None, []]
    assert list(chats.column("x.1.role")) == ["bot", None, None]
    uneven = dataset([{"a": 1}, {"b": 2}, 3])
    assert (list(uneven.column("x.a")), list(uneven[1:].column("x.a"))) == ([1, None, None], [None, None])
    assert sds.from_rows([{"a.b": 1, "a": {"b": 2}}]).column("a.b")[0] == 1


def test_computed_columns_run_in_other_processes():
    ds = dataset(["a" * (n % 50) for n in range(3000)]).map(lambda row: {"pid": os.getpid()}).tokenize("bytes", "x")
    assert ds.column("input_ids", workers=2).lengths().to_numpy().tolist() == [n % 50 + 1 for n in range(3000)]
    assert os.getpid() not in ds.column("pid", workers=2).unique()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda ds: ds.column("idz"), "Did you mean 'ids'"),
        (lambda ds: ds.column("pair.enn"), "Did you mean 'en'"),
        (lambda ds: ds.column("label.x"), "has no field 'x'"),
        (lambda ds: ds.map(lambda row: {"size": 1}).column("sise").max(), "Did you mean 'size'"),
        (lambda ds: dataset([{"name": 1}, {"b": 2}]).column("x.nam")[0], "Did you mean 'x.name'"),
        (lambda ds: ds.column("ids").max(), r"\.lengths\(\)\.max\(\)"),
        (lambda ds: ds.column("ids").value_counts(), "no value_counts"),
        (lambda ds: ds.column("pair").mean(), "column\\('pair.en'\\)"),
        (lambda ds: ds.column("label").lengths().max(), "has no length"),
        (lambda ds: dataset([1, "a"]).column("x").min(), "share no plain type"),
        (lambda ds: ds.column("label").quantile(99), "from 0 to 1"),
        (lambda ds: ds.column("label")[600], "no row 600"),
        (lambda ds: ds.repeat().column("label"), "never ends"),
        (lambda ds: ds.batch(2).column("label"), "before batch"),
        (lambda ds: len(ds.shuffle().column("label")), "no length"),
    ],
)
def test_refusals(stored, ask, message):
    with pytest.raises(sds.StreamdsError, match=message):
        ask(stored[0])


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PART_ROWS", 4096)
    monkeypatch.setattr(quantiles, "MOST_BUCKETS", 4096)
    peaks = []
    for rows in (30_000, 300_000):
        ds = sds.convert(pa.table({"x": np.random.default_rng(0).random(rows)}), tmp_path / str(rows), workers=0)
        tracemalloc.start()
        try:
            assert ds[1:].column("x", workers=1).quantile(0.5) == pytest.approx(0.5, abs=0.01)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_a_column_of_the_start_of_a_scheduled_mixture_is_that_of_its_rows(by):
    texts = {"essays": "word " * 12, "titles": "word"}
    tasks = {name: sds.from_rows([{"text": text}] * 80).tokenize("bytes") for name, text in texts.items()}
    stream = sds.mix(tasks, weights=[3, 1], by=by, schedule={4: [1, 3]}).take(30)
    rows = list(stream)
    assert len(rows) == 30
    assert list(stream.column("task")) == [row["task"] for row in rows]
    assert list(stream.column("input_ids").lengths()) == [len(row["input_ids"]) for row in rows]


def test_lists_of_unlike_values_have_no_greatest():
    with pytest.raises(sds.StreamdsError, match=r"lengths\(\)\.max"):
        sds.from_rows([{"x": [1, "a"]}, {"x": [2]}])["x"].max()
