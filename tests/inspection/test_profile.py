import json
import time

import numpy as np
import pyarrow as pa
import pytest

import streamds as sds

SIZES = np.random.default_rng(0).integers(0, 90, 400)


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    rows = [{"text": "x" * size, "answer": "yes", "label": int(n < 100)} for n, size in enumerate(SIZES)]
    return sds.convert(rows, tmp_path_factory.mktemp("ds"), labels={"label": ["no", "yes", "maybe"]})


def test_lengths_are_those_before_truncation(ds):
    profile = ds.tokenize("bytes", max_length=40).profile()
    (lengths,), true = profile.lengths, SIZES + 1
    assert (lengths.min, lengths.max, lengths.mean) == (true.min(), true.max(), pytest.approx(true.mean()))
    assert lengths.percentile(90) == np.quantile(true, 0.9, method="inverted_cdf")
    kept = np.minimum(true, 40)
    assert lengths.at(40) == pytest.approx(
        {"rows_cut": (true > 40).mean(), "tokens_cut": 1 - kept.sum() / true.sum(), "padding": 1 - kept.mean() / 40}
    )
    assert profile.counts == {"truncated_rows": (true > 40).sum(), "truncated_tokens": (true - kept).sum()}
    assert profile.labels == {"": {"label": {"no": 300, "yes": 100, "maybe": 0}}}
    assert not profile.sampled and "all 400 rows" in repr(profile) and "(yours) 40" in repr(profile)
    assert json.loads(json.dumps(profile.to_dict()))["lengths"][0]["limits"]["128"]["rows_cut"] == 0


def test_padding_is_that_of_the_real_batches(ds):
    tokens = ds.tokenize("bytes")
    for stream in (
        tokens.batch(8),
        tokens.batch(8, bucket=True),
        tokens.pack(100).batch(3),
        tokens.batch(max_tokens=500),
    ):
        masks = [batch["attention_mask"].ravel() for batch in sds.Loader(stream, format="numpy")]
        assert stream.profile().padding == pytest.approx(1 - np.concatenate(masks).mean())
    profile = tokens.shuffle().batch(8).profile()
    assert profile.lengths[0].padding(8) == pytest.approx(profile.padding, abs=0.02)
    assert tokens.profile().padding is None


def test_each_task_and_field_has_its_own_figures(ds):
    short = sds.from_rows([{"text": "ab", "answer": "c", "label": 7}] * 10)
    mixed = sds.mix({"long": ds, "short": short}, weights=[1, 3])
    profile = mixed.tokenize("bytes", target="answer", style="causal").pack(128).profile()
    assert {(each.task, each.name): each.max for each in profile.lengths} == {
        ("long", "input_ids (text + answer)"): SIZES.max() + 4,
        ("long", "text"): SIZES.max(),
        ("long", "answer"): 4,
        ("short", "input_ids (text + answer)"): 4,
        ("short", "text"): 2,
        ("short", "answer"): 2,
    }
    token_share = 4 * 1200 / (4 * 1200 + (SIZES + 4).sum())
    assert profile.tasks["short"] == pytest.approx({"asked": 0.75, "rows": 0.75, "tokens": token_share}, abs=0.002)
    assert profile.labels["long"]["label"]["yes"] == 100 and list(profile.labels["short"]["label"]) == ["7"]


def test_a_sample_says_so_and_is_not_the_first_rows():
    ds = sds.from_rows(pa.table({"label": np.arange(20_000) // 10_000}))
    profile = ds.profile(1000)
    assert profile.sampled and "a sample of 1,000 rows" in repr(profile) and "estimates" in profile.to_html()
    assert 400 < profile.labels[""]["label"]["1"] < 600
    assert ds.filter(lambda row: True).profile(1000).sampled and ds.repeat().batch(7).profile("8KiB").sampled
    assert ds.profile(None).labels == {"": {"label": {"0": 10_000, "1": 10_000}}}
    assert ds.repeat().batch(10).take(3).profile(None).labels == {"": {"label": {"0": 30}}}
    assert sds.mix({"a": ds}, cap=5000).profile(1000).labels == {"a": {"label": {"0": 1000}}}
    with pytest.raises(sds.StreamdsError, match="never ends"):
        ds.repeat().profile(None)


def test_the_bottleneck_is_named(ds, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def slow(row):
        clock[0] += 1
        return {}

    profile = ds.map(slow).tokenize("bytes").batch(4).profile()
    assert profile.seconds == {"read": 0, "map": 400, "tokenize": 0, "batch": 0}
    assert "The bottleneck is map" in repr(profile)


def test_data_that_is_not_tokenized():
    rows = [{"pair": {"en": "a" * n}, "input_ids": [1] * n, "any": n or "", "none": None} for n in range(20)]
    profile = sds.from_rows(rows).map(lambda row: {"thing": object()}).profile()
    assert [(each.name, each.unit, each.max) for each in profile.lengths] == [
        ("pair.en", "characters", 19),
        ("input_ids", "tokens", 19),
    ]


def test_streams_with_little_to_say(ds):
    tokens = ds.tokenize("bytes")
    assert "0 rows" in repr(tokens[:0].batch(2).profile()) and "0 rows" in sds.from_rows([]).profile().to_html()
    assert sds.from_rows([{"text": ""}]).tokenize("bytes", add_special_tokens=False).profile().to_dict()["tokens"] == 0
    windows = ds.tokenize("bytes", max_length=50, overlap=2).profile()
    assert windows.lengths[0].max == SIZES.max() + 1 and windows.rows > 400


def test_real_sentences(public_data, tmp_path):
    ds = sds.convert(public_data / "sst2" / "train.tsv", tmp_path).tokenize("google-bert/bert-base-uncased", "sentence")
    assert list(ds.column("input_ids").lengths()[:10]) == [10, 11, 15, 10, 22, 13, 29, 6, 13, 16]
    profile = ds.profile()
    assert profile.rows == 67_349 and profile.lengths[0].max == ds.column("input_ids").lengths().max() == 66


@pytest.mark.parametrize("verb", ["flat_map", "filter", "map"])
@pytest.mark.parametrize("then", [lambda rows: rows, lambda rows: rows.take(50_000), lambda rows: sds.mix({"a": rows})])
def test_a_small_sample_runs_functions_on_few_rows(verb, then):
    seen = []

    def noting(row):
        seen.append(row["n"])
        return [row] * 3 if verb == "flat_map" else row

    profile = then(getattr(sds.from_rows(pa.table({"n": range(60_000)})), verb)(noting)).profile(sample=30)
    assert profile.sampled and 0 < len(seen) < 6000
