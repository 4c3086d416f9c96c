"""Batches of tasks whose columns, labels or model inputs differ."""

import pytest

import streamds as sds
from tests.stages.test_batch import batches, lists, only
from tests.stages.test_tokenize import letters

SINGLE = sds.from_rows([{"text": "a", "label": 1}, {"text": "b c", "label": 0}])
PAIRS = sds.from_rows([{"text": "a", "second": "d", "labels": 2}, {"text": "b", "second": "e", "labels": 3}])


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("mixed_first", [False, True])
def test_each_row_gives_its_label_under_either_name(size, mixed_first):
    tasks = {"single": SINGLE, "pairs": PAIRS}
    if mixed_first:
        stream = sds.mix(tasks).tokenize("bytes")
    else:
        stream = sds.mix({name: task.tokenize("bytes") for name, task in tasks.items()})
    assert [label for batch in batches(stream.batch(size)) for label in batch["labels"].tolist()] == [1, 2, 0, 3]


def test_single_texts_beside_pairs_are_all_of_the_first_type():
    stream = sds.mix({"single": SINGLE.tokenize(letters()), "pairs": PAIRS.tokenize(letters(), pair="second")})
    types = [[0, 0, 0], [0, 0, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 1, 1]]
    assert [batch["token_type_ids"][0].tolist() for batch in batches(stream.batch(1))] == types
    assert only(stream.batch(4))["token_type_ids"].tolist() == [[*row, 0, 0][:5] for row in types]


def test_classes_and_token_labels_can_be_batched_task_by_task():
    masked = SINGLE.tokenize("bytes").mask_tokens(1.0)
    stream = sds.mix({"classes": SINGLE.tokenize("bytes"), "masked": masked})
    labels = {batch.rows[0].task: lists(batch["labels"]) for batch in batches(stream.batch(2, group_by="task"))}
    assert labels == {"classes": [1, 0], "masked": [[97, -100, -100, -100], [98, 32, 99, -100]]}
    with pytest.raises(sds.StreamdsError, match=r"'labels'.*task 'classes'"):
        batches(stream.batch(4))


def test_tasks_cannot_start_the_decoder_differently():
    first, second = (PAIRS.tokenize("bytes", target="second", style="seq2seq", decoder_start_id=id) for id in (1, 2))
    with pytest.raises(sds.StreamdsError, match="'second' starts its decoder with 2"):
        sds.mix({"first": first, "second": second})


def test_labels_that_are_text_draw_a_notice(caplog):
    named = sds.from_rows([{"text": "a", "label": "good"}])
    batches(SINGLE.tokenize("bytes").batch(2))
    assert not caplog.text
    assert only(sds.mix({"numbered": SINGLE, "named": named}).tokenize("bytes").batch(3))["labels"] == [1, "good", 0]
    assert "the labels are text" in caplog.text


def test_packs_of_a_tokenizer_with_no_pad_token_can_be_widened():
    batch = only(SINGLE[:1].tokenize("openai-community/gpt2").pack(3).batch(1, multiple_of=4))
    assert lists(batch) == {
        "input_ids": [[64, 50256, 50256, 50256]],
        "attention_mask": [[1, 1, 0, 0]],
        "labels": [[64, 50256, -100, -100]],
    }
