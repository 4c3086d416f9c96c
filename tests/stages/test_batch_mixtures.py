"""Batches of tasks whose columns, labels or model inputs differ."""

import pyarrow as pa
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


def classified(folder, *names):
    return sds.convert([{"text": "a", "label": "good"}], folder, labels={"label": list(names)}, workers=1)


def test_classes_that_are_numbered_differently_share_no_tensor(tmp_path):
    first, second = classified(tmp_path / "1", "bad", "good"), classified(tmp_path / "2", "good", "bad")
    mixture = sds.mix({"a": first, "b": second})
    nested = sds.mix({"x": sds.mix({"a": first, "plain": SINGLE}), "b": second})
    for stream in (mixture, mixture.tokenize("bytes"), nested.rename(label="labels").tokenize("bytes")):
        with pytest.raises(sds.StreamdsError, match=r"task 'b': .map\(lambda row: {'labels?': \[1, 0\]"):
            stream.batch(2)
    assert len(batches(mixture.tokenize("bytes").batch(2, group_by="task"))) == 2
    assert "labels" not in only(mixture.drop("label").tokenize("bytes").batch(2))
    joined = second.map(lambda row: {"label": [1, 0][row["label"]]}, remove_columns=["label"])
    assert only(sds.mix({"a": first, "b": joined}).tokenize("bytes").batch(2))["labels"].tolist() == [1, 1]


def test_other_sets_of_classes_need_the_task_beside_them(tmp_path):
    tasks = {"a": classified(tmp_path / "1", "bad", "good"), "b": classified(tmp_path / "2", "good", "fair", "poor")}
    mixture = sds.mix(tasks).tokenize("bytes")
    with pytest.raises(sds.StreamdsError, match="two meanings"):
        mixture.batch(2)
    assert sorted(only(mixture.batch(2, keep=["task"]))["labels"].tolist()) == [0, 1]


def test_the_classes_of_words_must_agree_too(tmp_path):
    table = pa.table({"words": [["a"]], "tags": [[0]]})
    tasks = {
        name: sds.convert(table, tmp_path / name, labels={"tags": list(name)}, workers=1).tokenize(
            letters(), "words", word_labels="tags"
        )
        for name in ("xy", "yx")
    }
    with pytest.raises(sds.StreamdsError, match="classes of 'tags'"):
        sds.mix(tasks).batch(2)


def test_classes_that_are_numbered_differently_are_not_saved(tmp_path):
    mixture = sds.mix({"a": classified(tmp_path / "1", "bad", "good"), "b": classified(tmp_path / "2", "good", "bad")})
    with pytest.raises(sds.StreamdsError, match="two meanings"):
        mixture.save(tmp_path / "out")
    assert len(mixture.drop("label").save(tmp_path / "out")) == 2
