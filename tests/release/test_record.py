"""What the releases stored must open, and go on. A failure means that datasets or checkpoints would break.

Mend the library, never a record. If a wrong result was corrected on purpose, name its run in corrected.py.
"""

import json
from itertools import islice
from pathlib import Path

import pytest

import streamds as sds
from tests.release import running
from tests.release.corrected import CORRECTED, OWE_NO_SET, is_listed
from tests.release.later_recipes import FILES, LATER_RUNS, LATER_TORCH_RUNS
from tests.release.recipes import GATHERED, RUNS, TORCH_RUNS

RUNS, TORCH_RUNS = RUNS | LATER_RUNS, TORCH_RUNS | LATER_TORCH_RUNS


def _read(*names):
    """One release's record, from the files that hold its parts."""
    record = {}
    for name in names:
        for key, entry in json.loads((Path(__file__).parent / name).read_text()).items():
            record[key] = record.get(key, {}) | entry
    return record


RECORDS = {"e6998ee": _read("record.json", "e6998ee.json"), "37bbc88": _read("37bbc88.json")}
LATEST = "37bbc88"


def recorded(names, prefix=""):
    return [(release, name) for release, record in RECORDS.items() for name in names if prefix + name in record]


def assert_owed_rows_come(release, name, items):
    owed = RECORDS[release][name]["owed"]
    missing, steps = {(task, row) for task, rows in owed.items() for row in rows}, 0
    if is_listed(OWE_NO_SET, release, name):
        missing = set()
    for item in islice(items, 400):
        missing -= {(task, row) for task, rows in running.rows_of([item]).items() for row in rows}
        steps += 1
        if not missing and steps >= running.FOLLOWING:
            break
    assert steps and not missing


def test_every_record_has_its_run():
    names = {*RUNS, *(f"torch: {name}" for name in TORCH_RUNS)}
    assert names == {name for name in RECORDS[LATEST] if not name.startswith(("gathered: ", "dataset: "))}


@pytest.mark.parametrize("name", [name for name in RUNS if not is_listed(CORRECTED, LATEST, name)])
def test_a_run_gives_the_recorded_batches(name):
    now, record = running.play(RUNS[name]), RECORDS[LATEST][name]
    assert (now["before"], now["after"]) == (record["before"], record["after"])


@pytest.mark.parametrize(("release", "name"), recorded(RUNS))
def test_a_stored_state_goes_on(release, name):
    run, record = RUNS[name], RECORDS[release][name]
    for states in [record["states"], *([RECORDS[release][f"gathered: {name}"]] if name in GATHERED else [])]:
        if is_listed(CORRECTED, release, name):
            assert_owed_rows_come(release, name, *running.resumed(run, states))
        else:
            assert running.resume(run, states, run.ranks) == record["after"]
            assert run.ranks == 1 or running.resume(run, states, 1) == record["alone"]


@pytest.mark.parametrize(("release", "name"), recorded(TORCH_RUNS, "torch: "))
def test_a_stored_state_of_to_torch_goes_on(release, name):
    record = RECORDS[release][f"torch: {name}"]
    loader = running.resumed_torch(TORCH_RUNS[name], record["state"])
    if is_listed(CORRECTED, release, f"torch: {name}"):
        assert_owed_rows_come(release, f"torch: {name}", loader)
    else:
        assert list(map(running.digest, islice(loader, running.FOLLOWING))) == record["after"]


@pytest.mark.parametrize("name", [name for name in RECORDS[LATEST] if name.startswith("dataset: ")])
def test_a_stored_dataset_opens_whole(name):
    folder, split = name.removeprefix("dataset: ").split("/")
    assert running.contents(sds.open(FILES / folder, split=split)) == RECORDS[LATEST][name]
