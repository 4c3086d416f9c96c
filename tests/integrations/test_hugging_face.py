"""Accelerate and Trainer, in real jobs."""

from collections import Counter

import numpy as np
import pytest

import streamds as sds
from tests.integrations.jobs import tiny
from tests.integrations.launcher import KILLED


def test_accelerates_own_prepare_gives_all_rows_or_an_error(launch):
    first, second = launch("hugging_face.prepared_by_accelerate", 2)
    for (name, dispatch), mine in first.items():
        theirs = second[name, dispatch]
        if name in ("split", "batches", "loader"):
            assert "streamds.integrations.accelerate.prepare" in mine and mine == theirs
        elif name == "workers":  # Accelerate fills the last step with repeats.
            assert set(mine + theirs) == set(range(67)) and len(mine) == len(theirs) <= 36
        else:
            assert sorted(mine + theirs) == list(range(64)), (name, dispatch)


def test_accelerate_on_one_process_takes_batches_unless_it_would_cut_their_boundaries(launch):
    [(rows, error)] = launch("hugging_face.dispatched_alone", 1)
    assert rows == 9 and "cut this stream's batches apart" in error


def test_trainers_train_on_all_rows_or_refuse(launch, tmp_path):
    (first, refusals), (second, _) = launch("hugging_face.trained_on", 2, folder=tmp_path)
    for name in first:
        assert Counter(first[name] + second[name]) == dict.fromkeys(range(64), 2), name
    assert first["our map-style"][:32] != first["our map-style"][32:]
    ways_out = ["integrations.transformers.Trainer", "to_torch", "leave out batch()", "2 data-parallel ranks"]
    for error, way_out in zip(refusals, ways_out, strict=True):
        assert way_out.lower() in error.lower()


@pytest.mark.parametrize("ranks", [1, 2])
def test_evaluation_counts_each_row_once(launch, tmp_path, ranks):
    for scores, again, predictions, steps in launch("hugging_face.evaluate", ranks, folder=tmp_path):
        for name, ids in {"ten": range(10), "one": [0], "odd": range(1, 20, 2), "loader": range(10)}.items():
            found = scores[f"eval_{name}_ids"]
            assert (sorted(found) if name == "loader" else found) == list(ids)
            assert again[f"eval_{name}_ids"] == found
            assert scores[f"eval_{name}_loss"] == pytest.approx(sum(ids) / len(ids))
        assert predictions == list(range(11))
        assert [id for ids, _ in steps for id in ids] == list(range(0, 70, 10))
        assert [is_last for _, is_last in steps] == [False] * (len(steps) - 1) + [True]


def test_seq2seq_trainer_trains_and_generates(launch, tmp_path):
    assert launch("hugging_face.translate", 2, folder=tmp_path) == [(3, 7, list(b"0123456"))] * 2


@pytest.mark.parametrize(
    ("kind", "options"),
    [("sized", {"num_train_epochs": 3}), ("packed", {"max_steps": 12}), ("endless", {"max_steps": 9})],
)
def test_trainer_resumes_exactly(launch, tmp_path, kind, options):
    def train(run, ranks, update=None, accumulation=2, **more):
        checkpoint = update and tmp_path / "killed" / f"checkpoint-{update}"
        more |= options | {"gradient_accumulation_steps": accumulation}
        result = launch("hugging_face.train", ranks, folder=tmp_path, run=run, kind=kind, checkpoint=checkpoint, **more)
        return result, tiny.recorded(tmp_path, run)

    result, whole = train("whole", 2)
    epoch = tiny.first_epoch(kind)
    last = -(-epoch // 2)  # The update that ends the first epoch.
    assert train("killed", 2, kill_at=epoch + 3)[0] == KILLED
    for update, steps in ((last, epoch), (last + 1, epoch + 2)):
        assert train(f"resumed{update}", 2, update) == (result, whole[steps:])

    _, alone = train("alone", 1, last + 1, accumulation=4)
    if kind == "sized":  # Two ranks divide an epoch's last rows, so those come in other batches.
        assert tiny.real(alone) == tiny.real(whole[epoch + 2 :])
        return
    expected = [batch for step in whole[epoch + 2 :] for batch in step if batch]
    assert [batch for (batch,) in alone][: len(expected)] == expected[: len(alone)]
    assert len(alone) >= len(expected) - 2


def test_a_signal_to_one_rank_saves_after_the_update_and_loses_no_row(launch, tmp_path):
    (before, after), (other_before, other_after) = launch("hugging_face.signalled", 2, folder=tmp_path)
    assert len(before) == len(other_before) == 8
    assert Counter(before + after + other_before + other_after) == dict.fromkeys(range(32), 2)


def test_trainer_finishes_its_epochs_on_more_ranks(launch, tmp_path):
    options = {"folder": tmp_path, "kind": "sized", "num_train_epochs": 2}
    launch("hugging_face.train", 1, run="whole", **options)
    checkpoint = tmp_path / "whole" / "checkpoint-16"
    (_, steps, planned), _ = launch("hugging_face.train", 2, run="more", checkpoint=checkpoint, **options)
    assert tiny.real(tiny.recorded(tmp_path, "more")) == tiny.real(tiny.recorded(tmp_path, "whole")[16:])
    assert steps == planned == 16 + 5

    (checkpoint / "streamds_state.json").unlink()
    assert "ignore_data_skip=True" in launch("hugging_face.train", 1, run="no", checkpoint=checkpoint, **options)[0]
    launch("hugging_face.train", 1, run="anew", checkpoint=checkpoint, ignore_data_skip=True, **options)
    assert tiny.recorded(tmp_path, "anew") == tiny.recorded(tmp_path, "whole")[13:23]


def test_accelerate_accumulates_and_resumes_exactly(launch, tmp_path):
    (weights, updates), _ = launch("hugging_face.loop", 2, folder=tmp_path, run="whole")
    assert updates == [True] * 3
    saved = tiny.first_epoch("packed") + 3
    assert launch("hugging_face.loop", 2, folder=tmp_path, run="killed", kill_at=saved + 1) == KILLED
    (again, _), _ = launch("hugging_face.loop", 2, folder=tmp_path, run="resumed", checkpoint=tmp_path / "killed")
    launch("hugging_face.loop", 1, folder=tmp_path, run="alone", checkpoint=tmp_path / "killed")
    whole = tiny.recorded(tmp_path, "whole")
    assert (again, tiny.recorded(tmp_path, "resumed")) == (weights, whole[saved:])
    assert tiny.real(tiny.recorded(tmp_path, "alone")) == tiny.real(whole[saved:])


def test_gather_for_metrics_leaves_out_filler(launch):
    for ids, texts, unprepared, error in launch("hugging_face.metrics", 3):
        assert "integrations.accelerate.prepare" in unprepared
        assert (ids, texts) == (2 * list(range(7)), [row["text"] for row in tiny.rows(7)])
        assert "sds.Loader(stream)" in error


def test_the_t5_example_trains_on_both_tasks(launch, tmp_path):
    files = {"s.tsv": "sentence\tlabel\ngood\t1\nbad\t0\n", "t.en": "A dog.\nA cat.\n", "t.fr": "Un chien.\nUn chat.\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    options = [*(tmp_path / name for name in files), "--steps=2", "--batch-size=2"]
    [output] = launch("hugging_face.example", 1, name="t5_multitask", options=options)
    for line in ("step 2: loss", "sentiment: 1 rows", "translation: 3 rows", "model:  Un ch"):
        assert line in output


def test_sst2_with_a_stock_collator(launch, public_data, tmp_path):
    sds.convert(public_data / "sst2" / "train.tsv", tmp_path)
    [(batches, rows, first)] = launch("hugging_face.sst2", 1, url=tmp_path)
    assert (batches, rows) == (2105, 67_349)
    assert first == [101, 5342, 2047, 3595, 8496, 2013, 1996, 18643, 3197, 102]


def test_trainer_skips_bad_rows_when_told_to(launch, tmp_path):
    ((seen, error),) = launch("hugging_face.past_bad_rows", 1, folder=tmp_path)
    assert sorted(np.hstack(seen).tolist()) == [n for n in range(16) if n != 5]
    assert "row 5 of" in error
