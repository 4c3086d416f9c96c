"""Stored states go on when revisions rise and arguments are added, whatever the shape of their recipe."""

from collections import Counter
from itertools import islice

import pytest

import streamds as sds
from streamds.loading import upgrade
from streamds.recipe.mixture import Mixture
from streamds.recipe.stage import Stage
from streamds.sources import SplitReader
from streamds.stages.batch.grouping import Grouping
from tests.numbered import loader, resumed
from tests.release import running
from tests.release.corrected import OWE_NO_SET, is_listed
from tests.release.recipes import _ROWS, _TEXT, Run, chats, few, numbers, pair_of, sifted, tokens
from tests.release.test_record import RECORDS, RUNS, TORCH_RUNS, assert_owed_rows_come

RECORD = RECORDS["37bbc88"]


def correct_everything(monkeypatch):
    for owner in (Stage, Mixture):
        monkeypatch.setattr(owner, "revision", 100)


def going_on(run, states):
    fresh = loader(run.stream())
    return fresh, fresh.load_state_dict(running.as_saved(states))


@pytest.mark.parametrize("name", sorted(RUNS.keys() - _TEXT.keys() - _ROWS.keys()))
def test_every_recorded_state_goes_on_after_a_correction(name, monkeypatch):
    correct_everything(monkeypatch)
    fresh, changes = going_on(RUNS[name], RECORD[name]["states"])
    assert "has corrected" in str(changes)
    is_endless = fresh._progress.plan.endless
    items = list(islice(fresh, 20 if is_endless else 400))
    assert_owed_rows_come("37bbc88", name, items)
    # Of an epoch of over 400 steps, the record has only the next few.
    if len(items) < 400 and not is_endless and not is_listed(OWE_NO_SET, "37bbc88", name) and "mix" not in str(changes):
        come, owed = (sum(map(len, rows.values())) for rows in (running.rows_of(items), RECORD[name]["owed"]))
        assert come - owed <= changes.repeated_rows


@pytest.mark.parametrize("name", ["batches", "rows", "workers"])
def test_a_state_of_to_torch_goes_on_after_a_correction(name, monkeypatch):
    correct_everything(monkeypatch)
    record = RECORD[f"torch: {name}"]
    assert running.rest_of_epoch(running.resumed_torch(TORCH_RUNS[name], record["state"])).keys() == {""}
    assert_owed_rows_come("37bbc88", f"torch: {name}", running.resumed_torch(TORCH_RUNS[name], record["state"]))


SHAPES = {
    "counted repeat": lambda: numbers().shuffle(buffer=30).repeat(3).batch(7),
    "counted repeat after filter": lambda: sifted().repeat(2).batch(7),
    "counted repeat of a mixture": lambda: pair_of().repeat(2).batch(7),
    "counted repeat in a mixture": lambda: pair_of(lambda: numbers().repeat(2)).batch(7),
    "skip of a mixture": lambda: pair_of().skip(31).batch(4),
    "skip of buckets": lambda: tokens().batch(2, bucket=True, window=8).skip(7),
    "take of a mixture, repeated": lambda: pair_of().take(40).repeat(2).batch(4),
    "take of a mixture in a mixture": lambda: pair_of(lambda: pair_of().take(70), few).batch(4),
    "two takes": lambda: numbers().shuffle(buffer=30).take(100).map(dict).take(90).batch(4),
    "shuffled packs": lambda: tokens().pack(100).shuffle(buffer=4).batch(1),
}


def counted(items):
    return Counter((task, row) for item in items for task, rows in running.rows_of([item]).items() for row in rows)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("name", SHAPES)
def test_no_row_is_lost_and_the_report_bounds_the_repeats(name, lanes, monkeypatch):
    run, saved = Run(SHAPES[name]), []
    for steps in (5, 16):
        first = loader(run.stream(), lanes=lanes)
        feed = iter(first)
        list(islice(feed, steps))
        saved.append((first.state_dict(), counted(feed)))
    correct_everything(monkeypatch)
    for state, owed in saved:
        fresh, changes = going_on(run, state)
        assert not changes.restarted
        feed = iter(fresh)
        come = counted(islice(feed, 1))
        later = fresh.state_dict()
        rest = counted(feed)
        assert not owed.keys() - (come + rest).keys()
        assert len((come + rest).keys() - owed.keys()) <= changes.repeated_rows
        assert counted(resumed(run.stream(), later)) == rest


def test_ranks_go_on_from_their_own_states_and_can_save_again(monkeypatch):
    correct_everything(monkeypatch)
    run, record = RUNS["ranks that pack"], RECORD["ranks that pack"]
    ranks = [resumed(run.stream(), record["states"][rank], rank=rank, world_size=2, uneven="keep") for rank in (0, 1)]
    items = [item for each in ranks for item in islice(each, 2)]
    items += resumed(run.stream(), [each.state_dict() for each in ranks])
    assert_owed_rows_come("37bbc88", "ranks that pack", items)
    assert len(running.rows_of(items)[""]) <= len(record["owed"][""]) + 2
    # The lane that a state lacks begins again.
    assert_owed_rows_come("37bbc88", "ranks that pack", resumed(run.stream(), record["states"][0]))


def test_a_source_with_a_new_revision_begins_again(monkeypatch):
    monkeypatch.setattr(SplitReader, "revision", 100)
    fresh, changes = going_on(RUNS["default shuffle"], RECORD["default shuffle"]["states"])
    assert (changes.restarted, changes.repeated_rows, len(running.rows_of(fresh)[""])) == ([""], 120, 120)


def test_a_source_with_a_stricter_fingerprint_goes_on():
    stream, record = numbers(), RECORD["plain rows"]
    reader = stream._node.reader
    reader.former_fingerprint, reader.fingerprint = reader.fingerprint, "stricter"
    assert next(iter(resumed(stream, record["states"])))["n"] == 3


def test_an_added_argument_takes_one_line(monkeypatch):
    run, record, arguments = RUNS["buckets"], RECORD["buckets"], Grouping.arguments
    monkeypatch.setattr(Grouping, "arguments", lambda self: arguments(self) | {"added": False})
    with pytest.raises(sds.StreamdsError, match="had added=None, now False"):
        going_on(run, record["states"])
    monkeypatch.setattr(upgrade, "_CORRECTED", upgrade._CORRECTED | {("batch", "added")})
    assert "has corrected batch" in str(going_on(run, record["states"])[1])
    monkeypatch.setitem(upgrade._FORMER, ("batch", "added"), False)
    assert running.resume(run, record["states"], 1) == record["after"]


def test_a_correction_does_not_excuse_a_change_of_recipe(monkeypatch):
    correct_everything(monkeypatch)
    with pytest.raises(sds.StreamdsError, match="had size=4, now 5"):
        resumed(tokens().batch(5, bucket=True), RECORD["buckets"]["states"])


def test_chats_with_a_system_column_count_as_corrected():
    name = "chats with a system column"
    record = RECORDS["e6998ee"][name]
    fresh, changes = going_on(RUNS[name], record["states"])
    come, owed = set(running.rows_of(fresh)[""]), set(record["owed"][""])
    assert come >= owed and len(come - owed) <= changes.repeated_rows
    assert "has corrected tokenize" in str(changes)


def test_special_tokens_as_text_are_recorded_for_chats():
    with pytest.raises(sds.StreamdsError, match="split_special_tokens"):
        resumed(chats(split_special_tokens=True), loader(chats()).state_dict())


def test_plain_fn_kwargs_are_recorded_without_their_text():
    def stream(**keywords):
        return numbers().map(lambda row, **_: {}, fn_kwargs={"factor": 2, "key": "secret", "log": print} | keywords)

    state = loader(stream()).state_dict()
    assert "secret" not in str(state)
    resumed(stream(log=len), state)
    for changed in ({"factor": 3}, {"key": "other"}):
        with pytest.raises(sds.StreamdsError, match="had fn_kwargs="):
            resumed(stream(**changed), state)
