"""TRL's five trainers, in real jobs."""

from functools import cache

import pytest

from tests.integrations.jobs import tiny
from tests.integrations.launcher import KILLED
from tests.integrations.post_training_rows import CASES


@pytest.fixture(scope="module")
def compared(launch, tmp_path_factory):
    """From a trainer's name to the losses of all its cases, which share one job."""
    folder = tmp_path_factory.mktemp("compared")
    return cache(lambda kind: launch("post_training.against_stock", 1, folder=folder, kind=kind)[0])


@pytest.mark.parametrize("name", CASES)
def test_losses_equal_those_of_the_stock_trainer(compared, name):
    ours, stock = compared(CASES[name].kind)[name]
    assert ours == pytest.approx(stock, abs=1e-4)
    assert len(set(ours)) > 4


@pytest.mark.parametrize(
    ("kind", "rows", "config"),
    [
        ("SFT", "chats", {"packing": True, "max_length": 200, "per_device_train_batch_size": 1}),
        ("DPO", "text pairs", {"max_length": 20, "per_device_train_batch_size": 2}),
        ("GRPO", "prompts", {"per_device_train_batch_size": 3, "num_iterations": 2, "num_generations_eval": 2}),
    ],
)
def test_a_killed_run_goes_on_with_the_same_data(launch, tmp_path, kind, rows, config):
    def train(run, ranks, update=None, **more):
        options = config | {"gradient_accumulation_steps": 4 // ranks}
        checkpoint = update and tmp_path / "killed" / f"checkpoint-{update}"
        result = launch(
            "post_training.train",
            ranks,
            folder=tmp_path,
            run=run,
            kind=kind,
            rows=rows,
            config=options,
            checkpoint=checkpoint,
            **more,
        )
        return result, tiny.recorded(tmp_path, run)

    (result, _), whole = train("whole", 2)
    assert train("killed", 2, kill_at=5)[0] == KILLED
    (resumed, _), steps = train("resumed", 2, 2)
    assert steps == whole[4:]
    assert resumed[:2] == result[:2]  # The losses, and the number of steps.

    # After one update, GRPO is half way through its first generation batch.
    [(_, updates, _)], alone = train("alone", 1, 1)
    if kind == "GRPO":
        assert [batch for (batch,) in alone] == [first + second for first, second in whole[2:] for _ in range(2)]
        assert updates == result[1]
    else:
        expected = [batch for step in whole[2:] for batch in step]
        assert [batch for (batch,) in alone][:6] == expected[:6]
        assert abs(updates - result[1]) <= 1


def test_each_group_holds_one_prompt_across_ranks(launch, tmp_path):
    (first, steps), (second, _) = launch("post_training.generation_groups", 2, folder=tmp_path)
    training = [[id for id in range(start, start + 3) for _ in range(4)] for start in (0, 3, 6)]
    evaluation = [[id for id in ids for _ in range(3)] for ids in ([0, 1, 2, 3], [4, 5, 6, 4])]
    assert [mine + theirs for mine, theirs in zip(first, second, strict=True)] == training + evaluation
    assert steps == 6


def test_streams_that_are_tokenized_already_train_alike(launch, tmp_path):
    [losses] = launch("post_training.ready_made", 1, folder=tmp_path)
    for (kind, name), found in losses.items():
        assert found and found == pytest.approx(losses[kind, "raw"], abs=1e-4), (kind, name)


def test_other_layouts_of_the_same_rows_give_the_same_batches(launch, tmp_path):
    [(supervised, [(raw, _), (tokenized, _), (kto, _)])] = launch("post_training.other_layouts", 1, folder=tmp_path)
    assert supervised == supervised[:1] * 3
    assert -100 in supervised[0]["labels"][0]
    assert raw["input_ids"] == tokenized["input_ids"]
    assert raw["completion_mask"] == tokenized["completion_mask"]
    for batch in (raw, kto):
        assert min(batch["input_ids"][0]) >= 0 and sum(batch["completion_mask"][0]) <= 1  # What follows the stop token.


def test_one_start_token_mixed_labels_and_one_share_for_a_tensor_parallel_group(launch, tmp_path):
    assert launch("post_training.first_rows", 1, folder=tmp_path) == [([1] * 8, {False, True}, [1] * 4)]


def test_a_subclass_keeps_its_own_collator(launch, tmp_path):
    [used] = launch("post_training.collators", 1, folder=tmp_path)
    assert used == [("DPO", ["chosen_ids", "prompt_ids", "rejected_ids"]), ("mixin", ["input_ids"])]


def test_pairs_with_faults_are_counted_and_pointed_out(launch, tmp_path):
    [(stats, notices)] = launch("post_training.counts", 1, folder=tmp_path)
    names = ("rows", "rows_with_identical_completions", "dropped_long_rows", "truncated_rows")
    assert [stats[name] for name in names] == [3, 1, 1, 1]
    for problem in ("nothing tells them apart", "prompt that fills max_length=64", "Such rows are cut"):
        assert notices.count(problem) == 1


def test_what_cannot_be_followed_is_refused_by_name(launch, tmp_path):
    [errors] = launch("post_training.refusals", 1, folder=tmp_path)
    for words, error in errors.items():
        assert words in error


def test_the_dpo_example_trains_and_goes_on(launch, tmp_path):
    assert launch("post_training.dpo_example", 1, folder=tmp_path) == [[2, 1]]
