"""What a run of many days meets: interrupts, ranks that end apart, strict filters, changes under take, and totals."""

import json
import signal
from itertools import chain, islice
from pathlib import Path

import pytest

import streamds as sds
from streamds.execution.run import Execution
from streamds.loading.epoch import Epoch
from streamds.plan.flows import read
from streamds.recipe.counters import Counters
from tests.numbered import ids, loader, plain, resumed, stored


def rows(count, first=0):
    return sds.from_rows([{"id": n, "text": "ab " * (1 + n % 7)} for n in range(first, first + count)])


@pytest.mark.parametrize("filters", [False, True])
@pytest.mark.parametrize("moment", [(Epoch, "finish"), (Epoch, "close"), (Execution, "close"), (Counters, "announce")])
def test_an_interrupt_as_the_epoch_ends_loses_no_batch(moment, filters, monkeypatch):
    stream = (rows(40).filter(bool) if filters else rows(40)).batch(4)
    running, seen, original = loader(stream), [], getattr(*moment)

    def interrupted(*arguments):
        original(*arguments)
        if len(seen) == 9:
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(*moment, interrupted)
    with pytest.raises(KeyboardInterrupt):
        for batch in running:
            seen.append(batch)
    assert running.stats["rows"] == 36
    going_on = resumed(stream, running.state_dict())
    assert ids(seen) + ids(going_on) == list(range(40))
    assert (going_on.epoch, going_on.stats["rows"]) == (1, 40)


def keeping(stream, world_size, states=None, **options):
    loaders = [loader(stream, rank=rank, world_size=world_size, uneven="keep", **options) for rank in range(world_size)]
    for each in loaders if states else ():
        each.load_state_dict(stored(states))
    return loaders


UNEVEN = rows(400).filter(lambda row: row["id"] >= 100 or row["id"] % 4 == 0).batch(10)


@pytest.mark.parametrize(("stream", "total"), [(UNEVEN, 325), (rows(325).batch(10), 325)])
@pytest.mark.parametrize(("first", "second", "lanes"), [(2, 1, 4), (2, 3, 4), (2, 2, 4), (3, 2, 4), (4, 2, 4)])
def test_states_of_one_step_load_although_a_lane_has_ended(stream, total, first, second, lanes):
    for steps in range(1, 21, 2):
        seen, states = [], None
        for world_size, count in ((first, steps), (second, 3), (1, None)):
            loaders = keeping(stream, world_size, states, lanes=lanes)
            seen += ids(chain.from_iterable(islice(each, count) for each in loaders if each.epoch == 0))
            states = [each.state_dict() for each in loaders]
        assert len(seen) == len(set(seen)) == total
        assert loaders[0].stats["rows"] == total


def test_a_rank_that_went_on_into_the_next_epoch_repeats_nothing():
    loaders = keeping(UNEVEN, 2, lanes=4)
    seen = [ids(islice(chain(each, each), 16)) for each in loaders]
    assert [each.epoch for each in loaders] == [1, 0]
    alone = resumed(UNEVEN, [each.state_dict() for each in loaders])
    assert sorted(chain(*seen, ids(alone), ids(alone))) == sorted(ids(loader(UNEVEN)) * 2)


def test_states_of_different_steps_are_still_refused_under_keep():
    loaders = keeping(UNEVEN, 2, lanes=4)
    for steps, each in enumerate(loaders, 1):
        list(islice(each, steps))
    with pytest.raises(sds.StreamdsError, match="different steps"):
        keeping(UNEVEN, 2, [each.state_dict() for each in loaders])


STRICT = {
    "a capped task": lambda: (
        sds.mix(
            {"web": rows(2000), "rare": rows(2000).filter(lambda row: row["id"] % 100 == 0)},
            weights=[9, 1],
            cap={"rare": 20},
        )
        .shuffle()
        .repeat()
    ),
    "a slice": lambda: rows(2000).shuffle().take(20).filter(lambda row: row["id"] % 100 == 0).repeat(),
    "a random filter": lambda: rows(5).filter(lambda row, rng: rng.random() < 0.05, with_rng=True).repeat(),
    "packs": lambda: (
        rows(2).tokenize("bytes").pack(8).repeat().filter(lambda _, rng: rng.random() < 0.1, with_rng=True)
    ),
    "repeated packs": lambda: (
        rows(2).tokenize("bytes").pack(8).filter(lambda _, rng: rng.random() < 0.1, with_rng=True).repeat()
    ),
}


@pytest.mark.parametrize("name", STRICT)
def test_a_strict_filter_is_not_taken_for_an_empty_one_whatever_the_spans(name, monkeypatch):
    stream = STRICT[name]().batch(10)
    reference = list(map(plain, islice(loader(stream), 4)))
    monkeypatch.setattr(read, "SPAN_ROWS", 7)  # As under a slow function.
    running = loader(stream)
    for batch in reference:
        assert plain(next(iter(running))) == batch
        running = resumed(stream, running.state_dict())


def mixture(weights=(1, 1)):
    return sds.mix({"a": rows(900), "b": rows(900, 1000)}, weights=list(weights)).shuffle(buffer=100)


TAKES = {
    "rows": lambda weights, size: mixture(weights).repeat().take(400).batch(size),
    "rows of a finite mixture": lambda weights, size: mixture(weights).take(400).batch(size),
    "rows of a mixture in order": lambda weights, size: (
        sds.mix({"a": rows(900), "b": rows(900, 1000)}, weights=list(weights)).take(400).batch(size)
    ),
    "rows after a filter": lambda weights, size: mixture(weights).filter(bool).take(400).batch(size),
    "rows of one source": lambda weights, size: rows(900).shuffle(buffer=100).take(400).batch(size),
    "batches of one source": lambda weights, size: rows(900).shuffle(buffer=100).batch(size).take(30),
    "batches": lambda weights, size: mixture(weights).repeat().batch(size).take(30),
    "batches after a filter": lambda weights, size: mixture(weights).repeat().filter(bool).batch(size).take(30),
}


@pytest.mark.parametrize(
    ("name", "lanes"),
    [(name, n) for name in TAKES for n in (1, 3) if n == 1 or "s after" not in name or "batches" in name],
)
def test_a_take_counts_on_across_changes(name, lanes):
    running, batches = loader(TAKES[name]((1, 1), 4), lanes=lanes), []
    for weights, size in (((1, 2), 8), ((2, 1), 6)):
        batches += islice(running, 7)
        stream = TAKES[name](weights, size)
        running = resumed(stream, running.state_dict(), allow_changes=True)
    batches += islice(running, 2)
    batches += resumed(stream, running.state_dict())
    seen = ids(batches)
    assert len(seen) == len(set(seen)) == (400 if name.startswith("rows") else 7 * 4 + 7 * 8 + 16 * 6)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize(("before", "after", "total"), [(40, 50, 50), (40, 20, 20), (None, 30, 12 + 30)])
def test_a_changed_take_of_one_shuffled_source_counts_on(before, after, total, lanes):
    shuffled = rows(90).shuffle(buffer=100)
    running = loader((shuffled if before is None else shuffled.take(before)).batch(4), lanes=lanes)
    seen = ids(islice(running, 3))
    seen += ids(resumed(shuffled.take(after).batch(5), running.state_dict(), allow_changes=True))
    assert len(seen) == len(set(seen)) == total


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize(("after", "total"), [(None, 90), (10, 12 + 7 * 8)])
def test_a_run_in_stored_order_goes_on_beyond_its_old_take(after, total, lanes):
    running = loader(rows(90).batch(4).take(10), lanes=lanes)
    seen = ids(islice(running, 3))
    stream = rows(90).batch(8) if after is None else rows(90).batch(8).take(after)
    seen += ids(resumed(stream, running.state_dict(), allow_changes=True))
    assert sorted(seen) == list(range(total))


def test_a_take_within_a_task_counts_on():
    def build(weight):
        tasks = {"a": rows(300).filter(bool).take(50), "b": rows(900, 1000)}
        return sds.mix(tasks, weights=[1, weight], until="first").batch(4)

    running = loader(build(1))
    seen = ids(islice(running, 10))
    seen += ids(resumed(build(2), running.state_dict(), allow_changes=True))
    assert [n for n in seen if n < 1000] == list(range(50))


@pytest.mark.parametrize("packs", [False, True])
def test_a_larger_take_goes_on_from_where_a_smaller_one_ended(packs):
    def build(size, steps):
        stream = mixture().repeat()
        return (stream.tokenize("bytes").pack(64, whole=True, window=1) if packs else stream).batch(size).take(steps)

    first = loader(build(4, 10), lanes=2)
    batches = list(first)
    batches += resumed(build(8, 25), first.state_dict(), allow_changes=True)
    origins = [str(row) for batch in batches for row in batch.rows]
    assert len(origins) == len(set(origins)) == 10 * 4 + 15 * 8
    again = resumed(build(8, 10), first.state_dict(), allow_changes=True)
    assert (again.epoch, len(list(again))) == (1, 10)


def packed(length=32, weights=(1, 3)):
    tasks = {"a": rows(50).tokenize("bytes"), "b": rows(70).tokenize("bytes")}
    return sds.mix(tasks, weights=list(weights), by="tokens").shuffle().repeat().pack(length).batch(2)


def totals(running):
    return {key: running.stats[key] for key in ("rows", "tokens", "tasks")}


def test_tokens_and_passes_are_those_of_the_whole_run():
    whole, parts = loader(packed()), loader(packed())
    list(islice(whole, 60))
    for workers in (1, 0, 0):
        list(islice(parts, 20))
        parts = resumed(packed(), parts.state_dict(), num_workers=workers)
    assert totals(parts) == totals(whole) and parts.state_dict() == whole.state_dict()
    assert whole.stats["tokens"] == 60 * 2 * 32 and whole.stats["tasks"]["b"]["passes"] > 3

    changed = resumed(packed(64, (3, 1)), parts.state_dict(), allow_changes=True)
    list(islice(changed, 30))
    assert changed.stats["tokens"] == 2 * 60 * 2 * 32
    assert changed.stats["tasks"]["a"]["token_share"] == pytest.approx(0.75, abs=0.02)
    assert resumed(rows(9).batch(2), changed.state_dict(), allow_changes=True).stats["tokens"] == 2 * 60 * 2 * 32


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_the_ranks_totals_add_up_after_a_resume_on_any_number(world_size):
    loaders = [loader(packed(), rank=rank, world_size=2) for rank in range(2)]
    for each in loaders:
        list(islice(each, 11))
    states = [each.state_dict() for each in loaders]
    later = [resumed(packed(), states, rank=rank, world_size=world_size) for rank in range(world_size)]
    for key in ("rows", "tokens"):
        assert sum(each.stats[key] for each in later) == sum(each.stats[key] for each in loaders)
    assert world_size != 2 or list(map(totals, later)) == list(map(totals, loaders))


def padded_on_the_left():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small", padding_side="left")
    return {
        "columns": rows(20).tokenize(tokenizer, columns=["text"]).batch(4, keep="id"),
        "spans": rows(20).tokenize(tokenizer).corrupt_spans().batch(4, keep="id"),
    }


def test_states_in_which_the_first_release_forgot_the_padding_side_load():
    states = json.loads((Path(__file__).parents[1] / "release" / "forgotten_side.json").read_text())
    for name, stream in padded_on_the_left().items():
        assert states[name]["recipe"][-1][2]["side"] == "right"
        assert loader(stream).state_dict()["recipe"][-1][2]["side"] == "left"
        assert ids(resumed(stream, states[name])) == list(range(8, 20))


def test_a_padding_side_that_was_changed_since_is_still_refused():
    stream = rows(20).tokenize("bytes").corrupt_spans()
    with pytest.raises(sds.StreamdsError, match="side='right', now 'left'"):
        resumed(stream.batch(4, side="left"), loader(stream.batch(4)).state_dict())
