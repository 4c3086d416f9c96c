"""Lightning, in real jobs."""

import pytest

from tests.integrations.jobs import tiny
from tests.integrations.launcher import KILLED


@pytest.fixture
def train(launch, tmp_path):
    def train(run, ranks, after=None, **options):
        """The outcome and the steps of a run. ``after`` is the run and the update whose checkpoint it resumes."""
        checkpoint = after and tmp_path / after[0] / f"step={after[1]}.ckpt"
        outcome = launch("lightning.train", ranks, folder=tmp_path, run=run, checkpoint=checkpoint, **options)
        return outcome, tiny.recorded(tmp_path, run)

    return train


@pytest.mark.parametrize("kind", ["sized", "packed"])
def test_a_killed_job_resumes_exactly_on_any_number_of_ranks(train, kind):
    options = {"kind": kind, "max_epochs": 3, "accumulate_grad_batches": 2}
    weights, whole = train("whole", 2, **options)
    epoch = tiny.first_epoch(kind)
    last = -(-epoch // 2)  # The update that ends the first epoch.
    assert train("killed", 2, kill_at=epoch + 3, **options)[0] == KILLED
    for update, steps in ((last, epoch), (last + 1, epoch + 2)):
        assert train(f"resumed{update}", 2, ("killed", update), **options) == (weights, whole[steps:])
    for ranks, update, steps in ((1, last, epoch), (1, last + 1, epoch + 2), (3, 3, 6)):
        _, rest = train(f"on{ranks}after{update}", ranks, ("killed", update), **options)
        assert tiny.real(rest) == tiny.real(whole[steps:])


@pytest.mark.parametrize(
    ("kind", "saves", "updates", "options"),
    [
        ("sized", "epochs", [13], {"max_epochs": 3}),
        ("sized", "epochs", [13], {"max_steps": 30}),
        ("sized", "validations", [5, 15], {"max_epochs": 2, "val_check_interval": 5, "check_val_every_n_epoch": None}),
        ("sized", "validations", [13], {"max_epochs": 3}),
        ("sized", "steps", [5, 13], {"max_epochs": 2, "counts_steps": True}),
        ("sized", "steps", [3, 4], {"max_epochs": 3, "limit_train_batches": 4}),
        ("packed", "epochs", [14], {"max_epochs": 3}),
        ("packed", "validations", [14], {"max_epochs": 3}),
        ("packed", "steps", [13, 14], {"max_steps": 30}),
        ("endless", "steps", [5], {"max_steps": 9}),
        ("endless", "epochs", [4], {"max_epochs": 3, "limit_train_batches": 4}),
    ],
    ids=str,
)
def test_every_kind_of_checkpoint_resumes_exactly(train, kind, saves, updates, options):
    weights, whole = train("whole", 1, kind=kind, saves=saves, **options)
    assert len(set(map(str, whole))) == len(whole)
    for update in updates:
        assert train(f"at{update}", 1, ("whole", update), kind=kind, saves=saves, **options) == (
            weights,
            whole[update:],
        )


@pytest.mark.parametrize("kind", ["sized", "endless"])
def test_a_checkpoint_saved_after_fit_loses_nothing(train, kind):
    weights, whole = train("whole", 1, kind=kind, saves="end", max_steps=16)
    train("short", 1, kind=kind, saves="end", max_steps=5)
    assert train("longer", 1, ("short", 5), kind=kind, saves="end", max_steps=16) == (weights, whole[5:])


def test_a_plain_loader_is_exact_or_refused(train):
    options = {"kind": "sized", "max_epochs": 2, "plain": True}
    weights, whole = train("whole", 2, **options)
    for update in (7, 9):
        assert train(f"at{update}", 2, ("whole", update), **options) == (weights, whole[update:])
    _, rest = train("module", 1, ("whole", 9), **options | {"plain": False})
    assert tiny.real(rest) == tiny.real(whole[9:])
    refused = [
        train("alone", 1, ("whole", 9), **options),
        train("unloaded", 2, ("whole", 9), counts_steps=True, **options),
        train("unsized", 1, **options | {"kind": "packed"}),
        train("stream", 1, **options | {"plain": "stream"}),
    ]
    for (error, *_), steps in refused:
        assert "streamds.integrations.lightning.DataModule" in error and not steps


def test_evaluation_counts_each_row_once(launch):
    (scores, first, error), (other_scores, second, _) = launch("lightning.evaluate", 2)
    assert scores == other_scores == pytest.approx([4.5, 3])
    assert first + second == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert "not batched" in error


def test_a_batch_that_is_rebuilt_keeps_its_rows_and_its_flag(launch):
    first, second = launch("lightning.rebuilt_batches", 2)  # Training, and then validation.
    assert (first, second) == (2 * [(False, [0]), (False, [1])], 2 * [(False, [2]), (True, [1])])


def test_a_checkpoint_with_no_state_is_refused_unless_told(launch, tmp_path):
    [(error, steps)] = launch("lightning.resumed_without_a_state", 1, folder=tmp_path)
    assert "ignore_data_skip=True" in error and steps == 3


@pytest.mark.parametrize("given", ["stream", "loader"])
def test_data_and_tensor_parallelism_together(launch, tmp_path, given):
    whole = launch("lightning.tensor_parallel", 4, folder=tmp_path / "whole", given=given)
    assert whole[0] == whole[1] != whole[2] == whole[3] and len(whole[0]) == 4
    checkpoint = tmp_path / "whole" / "step=2.ckpt"
    rest = launch("lightning.tensor_parallel", 4, folder=tmp_path / "rest", given=given, checkpoint=checkpoint)
    assert rest == [batches[2:] for batches in whole]
