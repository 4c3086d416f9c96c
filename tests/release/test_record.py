"""A release's batches and states for every verb and kind of cursor. A failure means that checkpoints would break.

Mend the library, never the record.
"""

import json

import pytest

from tests.release import running
from tests.release.recipes import GATHERED, RUNS, TORCH_RUNS

RECORD = json.loads(running.RECORD.read_text())


def recorded(name):
    """A copy, since loading a state may change it."""
    return running.as_saved(RECORD[name])


def assert_keeps(state, stored):
    """A state may gain top-level keys, such as counters, which changes its checksum. Nothing else may differ."""
    for key in sorted(stored.keys() - {"check"}):
        if key == "loader":  # A state of to_torch holds one of a Loader.
            assert_keeps(state[key], stored[key])
        else:
            # They are compared as text because 1, 1.0 and true are different recipes.
            assert json.dumps(state[key], sort_keys=True) == json.dumps(stored[key], sort_keys=True), key


def dataset_states(state):
    """The parts of a StatefulDataLoader's state that streamds wrote, one for each worker."""
    if not isinstance(state, dict):
        return []
    if "reading" in state:
        return [state]
    return [found for key in sorted(state) for found in dataset_states(state[key])]


def test_every_record_has_its_run():
    names = {*RUNS, *(f"gathered: {name}" for name in GATHERED), *(f"torch: {name}" for name in TORCH_RUNS)}
    assert names == set(RECORD)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_recorded_batches_and_states(name):
    now, record = running.play(RUNS[name]), recorded(name)
    assert (now["before"], now["after"]) == (record["before"], record["after"])
    for state, stored in zip(now["states"], record["states"], strict=True):
        assert_keeps(state, stored)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_state_goes_on_with_the_recorded_batches(name):
    run, record = RUNS[name], recorded(name)
    state = record["states"] if run.ranks > 1 else record["states"][0]
    assert running.resume(run, state, run.ranks) == record["after"]
    if run.ranks > 1:
        assert running.resume(run, state, 1) == record["alone"]


def test_a_job_gathers_the_recorded_states(tmp_path):
    for states in running.gather(tmp_path):
        for name in GATHERED:
            assert_keeps(states[name], recorded(f"gathered: {name}"))


@pytest.mark.parametrize("name", GATHERED)
def test_a_gathered_state_goes_on_with_the_recorded_batches(name):
    state, record = recorded(f"gathered: {name}"), recorded(name)
    assert running.resume(RUNS[name], state, 2) == record["after"]
    assert running.resume(RUNS[name], state, 1) == record["alone"]


@pytest.mark.parametrize("name", TORCH_RUNS)
def test_to_torch_gives_the_recorded_batches_and_states(name):
    run, record = TORCH_RUNS[name], recorded(f"torch: {name}")
    now, stored_states = running.play_torch(run), dataset_states(record["state"])
    assert (now["before"], now["after"]) == (record["before"], record["after"])
    assert len(stored_states) == max(run.workers, 1)
    for state, stored in zip(dataset_states(now["state"]), stored_states, strict=True):
        assert_keeps(state, stored)


@pytest.mark.parametrize("name", TORCH_RUNS)
def test_a_stored_state_of_to_torch_goes_on_with_the_recorded_batches(name):
    record = recorded(f"torch: {name}")
    assert running.resume_torch(TORCH_RUNS[name], record["state"]) == record["after"]
