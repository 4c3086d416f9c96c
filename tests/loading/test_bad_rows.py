"""Rows on which a stage raises: the error comes at their own batch, and ``skip_errors`` leaves them out."""

import json
from itertools import chain, islice

import numpy as np
import pytest

import streamds as sds
from tests.numbered import ids, loader, plain, resumed

COUNT, BAD = 600, (0, 213, 214, 599)


def rows(spoil=None, bad=BAD):
    """Rows with an id and a text. The bad ones have the columns of ``spoil`` instead."""
    made = [{"id": n, "text": f"{n} " * (1 + n % 4), "divisor": 1} for n in range(COUNT)]
    return sds.from_rows([row | (spoil or {"divisor": 0}) if row["id"] in bad else row for row in made])


def divide(row):
    return {"inverse": 1 / row["divisor"]}


def divide_all(columns):
    return {"inverse": [1 / divisor for divisor in columns["divisor"]]}


def collate(batch):
    return {"id": [row["id"] for row in batch], "inverse": [1 / row["divisor"] for row in batch]}


def stack(batch):
    return {"id": [row["id"] for row in batch], "x": np.stack([np.ones(row["divisor"]) for row in batch]).tolist()}


LONG = {"text": "x" * 100}
STREAMS = {
    "map": lambda bad: rows(bad=bad).map(divide).batch(8),
    "filter": lambda bad: rows(bad=bad).filter(divide).batch(8),
    "flat_map": lambda bad: rows(bad=bad).flat_map(lambda row: [row | divide(row)]).batch(8),
    "map_batches": lambda bad: rows(bad=bad).map_batches(divide_all, size=100).batch(8),
    "prompt": lambda bad: rows(bad=bad).prompt(input="{{ 1 / divisor }}").batch(8),
    "tokenize": lambda bad: rows(LONG, bad).tokenize("bytes", max_length=50, truncation="error").batch(8, keep="id"),
    "batch": lambda bad: rows(LONG, bad).tokenize("bytes").batch(8, keep="id", length=50),
    "collate": lambda bad: rows(bad=bad).batch(8, collate=collate),
    "later stages": lambda bad: rows(bad=bad).map(divide).filter(bool).tokenize("bytes").batch(8, keep="id"),
}


def until_error(running, match):
    seen = []
    with pytest.raises(sds.StreamdsError, match=match) as raised:
        for batch in running:
            seen.append(batch)
    return seen, raised.value


@pytest.mark.parametrize("name", STREAMS)
def test_the_error_comes_at_the_rows_own_batch_and_a_resume_leaves_it_out(name, caplog):
    stream = STREAMS[name]((213, 214, 599))
    running = loader(stream)
    seen, _ = until_error(running, r"(?s)row 213 of.*skip_errors")
    assert ids(seen) == list(range(208))
    going_on = resumed(stream, running.state_dict(), skip_errors=3)
    assert ids(seen) + ids(going_on) == [n for n in range(COUNT) if n not in (213, 214, 599)]
    assert (going_on.stats["bad_rows"], going_on.epoch) == (3, 1)
    assert [f"row {n} of" in line for n, line in zip((213, 214, 599), caplog.messages, strict=True)] == [True] * 3


@pytest.mark.parametrize("name", STREAMS)
def test_one_bad_row_too_many_is_an_error(name):
    seen, _ = until_error(
        loader(STREAMS[name](BAD), skip_errors=3), r"(?s)row 599 of.*more bad rows than skip_errors=3"
    )
    assert len(seen) == 74


def tokens(spoil=None):
    return rows(spoil).map(divide).tokenize("bytes")


COMPOSED = {
    "shuffle": lambda: rows().shuffle(buffer=50).map(divide).batch(8),
    "shuffled copies": lambda: rows().map(divide).flat_map(lambda row: [row]).shuffle(buffer=50).batch(8),
    "buckets": lambda: tokens().batch(8, bucket=True, window=64, keep="id"),
    "budget": lambda: tokens().batch(max_tokens=100, window=64, keep="id"),
    "pack": lambda: tokens().pack(32).batch(4),
    "filtered packs": lambda: tokens().pack(32).flat_map(lambda row: [row, row]).filter(bool).batch(4),
    "whole": lambda: tokens().pack(32, whole=True, window=64).batch(4),
    "too long to pack": lambda: rows(LONG).tokenize("bytes").pack(32, whole=True, too_long="error", window=64).batch(4),
    "by tokens": lambda: (
        sds.mix({"a": tokens(), "b": rows(bad=()).tokenize("bytes")}, weights=[1, 1], by="tokens", until="first")
        .pack(32)
        .batch(4)
    ),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_batches_are_the_same_with_workers_and_after_any_resume(name):
    stream = COMPOSED[name]()
    running, batches, states = loader(stream, skip_errors=4), [], []
    for batch in running:
        batches.append(batch)
        states.append(running.state_dict())
    found = [origin for batch in batches for row in batch.rows for origin in (row if isinstance(row, list) else [row])]
    seen = {origin.row for origin in found if origin.task != "b"}
    assert seen.isdisjoint(BAD) and len(seen) >= COUNT - len(BAD) - (name == "by tokens") * 10
    assert running.stats["bad_rows"] == 4 or name == "by tokens"
    reference = list(map(plain, batches))
    assert list(map(plain, loader(stream, skip_errors=4, num_workers=2))) == reference
    for step in range(0, len(batches) - 1, 9):
        assert list(map(plain, islice(resumed(stream, states[step], skip_errors=4), 12))) == reference[step + 1 :][:12]


def test_packs_close_up_over_bad_rows():
    without = rows().filter(lambda row: row["divisor"]).tokenize("bytes").pack(32).batch(4)
    assert list(map(plain, loader(COMPOSED["pack"](), skip_errors=4))) == list(map(plain, loader(without)))


@pytest.mark.parametrize("name", ["pack", "whole", "buckets"])
def test_a_function_that_is_mended_at_the_error_loses_no_row(name):
    def finish(stream):
        stream = stream.tokenize("bytes")
        if name == "buckets":
            return stream.batch(8, bucket=True, window=64)
        return (stream.pack(32) if name == "pack" else stream.pack(32, whole=True, window=64)).batch(4)

    running, mended = loader(finish(rows(bad=[300]).map(divide))), finish(rows(bad=[300]).map(lambda row: {}))
    seen, _ = until_error(running, "row 300 of")
    assert len(seen) > 20
    assert list(map(plain, chain(seen, resumed(mended, running.state_dict())))) == list(map(plain, loader(mended)))


def test_a_row_that_fails_only_beside_the_others_is_found():
    running = loader(rows(bad=[213]).batch(8, collate=stack), skip_errors=1)
    assert ids(running) == [n for n in range(COUNT) if n != 213]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_a_step_with_no_row_left_is_filler_so_that_len_stays(world_size):
    stream = rows(bad=[0, 1, 2, 3, 40, 41, 598, 599]).map(divide).batch(2)
    loaders = [loader(stream, rank=rank, world_size=world_size, skip_errors=8) for rank in range(world_size)]
    steps = [list(each) for each in loaders]
    assert [len(each) for each in steps] == [len(each) for each in loaders] == [300 // world_size] * world_size
    assert sorted(ids(chain(*steps))) == [n for n in range(4, 598) if n not in (40, 41)]
    assert sum(each.stats["filler"] for each in loaders) == 4
    assert sum(each.stats["rows"] for each in loaders) == 592


def test_a_stream_of_rows_just_lacks_the_bad_ones():
    running = loader(rows().map(divide), skip_errors=4)
    assert [row["id"] for row in running] == [n for n in range(COUNT) if n not in BAD]
    assert (running.epoch, running.stats["dropped_rows"]) == (1, 0)


def test_a_row_that_comes_again_takes_no_more_of_the_limit(caplog):
    running = loader(rows()[:10].map(divide).repeat().batch(10), skip_errors=1)
    assert ids(islice(running, 100)) == list(range(1, 10)) * 100
    assert (running.stats["bad_rows"], len(caplog.messages)) == (100, 1)


@pytest.mark.parametrize("skip_errors", [0, 5, 10])
def test_an_endless_stream_of_nothing_but_bad_rows_ends(skip_errors, monkeypatch):
    monkeypatch.setattr("streamds.loading.progress.MOST_EMPTY_ITEMS", 3)
    stream = rows(bad=range(10))[:10].map(divide).tokenize("bytes").repeat().pack(8).batch(1)
    until_error(loader(stream, skip_errors=skip_errors), "ZeroDivisionError|nothing but bad rows")


def test_a_function_that_always_fails_is_not_tried_on_every_row():
    calls = []
    until_error(loader(rows().map(lambda row: calls.append(row) or row["absent"]).batch(4)), "row 0 of.*KeyError")
    assert len(calls) < 40


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_error_names_the_file_that_the_row_came_from(tmp_path, shuffle, workers):
    (tmp_path / "raw").mkdir()
    for part in range(3):
        lines = [json.dumps({"divisor": int((part, n) != (1, 6))}) for n in range(20)]
        (tmp_path / "raw" / f"part-{part}.jsonl").write_text("\n".join(lines))
    data = sds.convert(tmp_path / "raw", tmp_path / "data", shuffle=shuffle)
    _, error = until_error(loader(data.map(divide).batch(4), num_workers=workers), r"record 7 of part-1\.jsonl")
    assert isinstance(error.__cause__, ZeroDivisionError)


def test_other_ways_to_run_raise_too():
    stream = rows().map(divide)
    assert stream[1]["inverse"] == 1
    for run in (lambda: stream[213], stream[1:].to_arrow, lambda: list(stream[1:])):
        with pytest.raises(sds.StreamdsError, match="row 213 of"):
            run()
