"""Many tasks, and large windows. Neither changes the order."""

from itertools import islice

import pyarrow as pa
import pytest

import streamds as sds
from streamds.loading import progress
from streamds.plan.flows import mix, turns
from streamds.reading import prefetch


def tasks(count, seen=None):
    def task(number):
        rows = sds.from_rows([{"text": "x" * (1 + (number + row) % 7)} for row in range(1 + number * 3 % 5)])
        return rows.filter(lambda row: seen is None or not seen.add(number)).tokenize("bytes")

    return {f"t{number}": task(number) for number in range(count)}


def history(stream, steps, state=None):
    loader = sds.Loader(stream, format="numpy")
    if state:
        loader.load_state_dict(state)
    return [(batch.rows, loader.state_dict()) for batch in islice(loader, steps)]


@pytest.mark.parametrize("by", ["rows", "tokens"])
@pytest.mark.parametrize("options", [{}, {"until": "first"}, {"schedule": {3: [n % 3 for n in range(9)]}}])
def test_reading_tasks_as_they_fall_due_changes_no_batch_and_no_state(monkeypatch, by, options):
    stream = sds.mix(tasks(9), weights=[1 + n % 2 for n in range(9)], by=by, **options).shuffle().batch(2)
    at_once = history(stream, 60)
    for module in (mix, turns):
        monkeypatch.setattr(module, "FIRST_TASKS", 1)
    assert history(stream, 60) == at_once
    for step in range(0, len(at_once) - 1, 4):
        assert history(stream, 59 - step, at_once[step][1]) == at_once[step + 1 :]


def test_a_first_batch_reads_few_of_many_tasks():
    seen = set()
    stream = sds.mix(tasks(200, seen), weights=[1] * 200, by="tokens").repeat().batch(4)
    assert next(iter(stream)).rows == [(f"t{number}", 0) for number in range(4)] and len(seen) < 100


@pytest.mark.parametrize("lanes", [1, 4])
def test_many_tasks_that_make_their_own_packs_start_with_few_and_go_on_in_long_runs(monkeypatch, lanes):
    sources = {f"t{n}": sds.from_rows([{"input_ids": [n + 1] * 3}] * 90) for n in range(200)}
    packs = sds.mix(sources, weights=[1 + n % 5 for n in range(200)], by="tokens").repeat().pack(200, end_id=0)
    monkeypatch.setattr("streamds.plan.flows.read.SPAN_ROWS", 50)  # So that each task makes one pack at a time.
    offered, offer = [], turns.ByBalance._offer
    monkeypatch.setattr(turns.ByBalance, "_offer", lambda *given: offered.append(given[1]) or offer(*given))
    monkeypatch.setattr("streamds.loading.lane_reader._AHEAD", 0)
    batches = iter(sds.Loader(packs.batch(2), rank=0, world_size=lanes, format="numpy"))
    assert next(batches)["input_ids"].shape == (2, 200) and len(set(offered)) < 100
    assert len(list(islice(batches, 300))) == 300 and len(offered) < 10 * 600


def test_freeing_the_used_part_of_a_window_changes_no_row(tmp_path, monkeypatch):
    table = pa.table({"id": range(30_000), "text": [str(n) * (n % 9) for n in range(30_000)]})
    stream = sds.convert(table, tmp_path, block_size="8KiB").shuffle(buffer=8000).batch(500)
    monkeypatch.setattr("streamds.plan.flows.read.SPAN_ROWS", 500)
    whole = [(batch.rows, batch["id"].tolist(), batch["text"]) for batch in sds.Loader(stream, format="numpy")]
    dropped, drop = [], prefetch.ShuffleBuffer.drop_before
    monkeypatch.setattr(prefetch, "_LARGE_BYTES", 0)
    monkeypatch.setattr(prefetch, "_QUICK_BYTES", 0)
    monkeypatch.setattr(prefetch.ShuffleBuffer, "drop_before", lambda *given: dropped.append(drop(*given)))
    assert [(batch.rows, batch["id"].tolist(), batch["text"]) for batch in sds.Loader(stream, format="numpy")] == whole
    assert len(dropped) == 3


def test_a_rank_that_holds_much_memory_says_how_much(tmp_path, monkeypatch, caplog):
    stream = sds.convert([{"text": "x" * 1000}] * 2000, tmp_path, block_size="8KiB").shuffle(buffer="100KiB").batch(4)
    monkeypatch.setattr(progress, "_NOTICED_BYTES", 1 << 20)
    next(iter(sds.Loader(stream, format="numpy", lanes=8, rank=0, world_size=2)))
    assert not caplog.text
    next(iter(sds.Loader(stream, format="numpy", lanes=8)))
    assert "about 1.2 MiB of shuffle buffers for its 8 lanes" in caplog.text


def test_a_first_row_takes_no_more_than_one_pass_over_a_small_task():
    seen = []
    rows = sds.from_rows([{"n": n} for n in range(3)]).repeat().filter(lambda row: not seen.append(row["n"]))
    assert next(iter(rows)) == {"n": 0} and seen == [0, 1, 2]
