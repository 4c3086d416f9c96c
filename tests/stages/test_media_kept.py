"""Pictures reach the model when a row is too long, or holds them in an unusual way."""

import numpy as np
import pytest
import trl

import streamds as sds
from streamds.integrations.trl import DPOTrainer
from tests.stages.processors import file_of, llava, noise, qwen2_vl, smolvlm, tiny_model

PICTURE = file_of(noise(56, 56))


def asked(question, answer):
    parts = [{"type": "image"}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]


@pytest.mark.parametrize("family", [llava, qwen2_vl, smolvlm])
def test_max_length_cuts_the_text_behind_a_picture(family):
    chats = asked("Well? " * 200 + "Which?", "This."), asked("Which?", "This. " * 200), asked("Which?", "This.")
    rows = sds.from_rows([{"messages": chat, "image": PICTURE} for chat in chats])
    *wholes, short = (list(row["input_ids"]) for row in rows.tokenize(family(), messages="messages"))
    limit = len(short) + 20
    question, answer, fitting = rows.tokenize(family(), messages="messages", max_length=limit)
    head = next(at for at, (one, other) in enumerate(zip(*wholes, strict=False)) if one != other)
    assert len(question["input_ids"]) == limit and "Well? Which?" in family().decode(question["input_ids"])
    assert list(question["input_ids"][: head - 2]) == wholes[0][: head - 2]
    assert [id for id in question["labels"] if id != -100] == [id for id in fitting["labels"] if id != -100]
    assert list(answer["input_ids"]) == wholes[1][:limit] and list(fitting["input_ids"]) == short


def test_max_length_keeps_the_picture_and_the_target_of_a_text():
    rows = sds.from_rows([{"q": "<image>" + "Well? " * 200, "a": "Yes", "image": PICTURE}])
    (row,) = rows.tokenize(llava(), text="q", target="a", max_length=40)
    assert len(row["input_ids"]) == 40 and llava().decode([id for id in row["labels"] if id != -100]) == "Yes<|im_end|>"


@pytest.mark.parametrize("column", [{"img": PICTURE}, {"x": [{"bytes": PICTURE}]}, {"image_path": "a.png"}])
def test_a_picture_under_another_name_is_not_overlooked(column):
    chat = [{"role": "user", "content": "Name a file."}, {"role": "assistant", "content": "a.png"}]
    rows = sds.from_rows([{"messages": chat, "answer": "a.png", "hash": b"1234", **column}])
    (name,) = column
    with pytest.raises(sds.StreamdsError, match=f"row 0 .* images='{name}'"):
        list(rows.tokenize(llava(), messages="messages").batch(1))
    assert len(list(rows.drop(name).tokenize(llava(), messages="messages").batch(1))) == 1


def test_from_rows_holds_pil_images():
    rows = sds.from_rows(
        [{"messages": asked("Which?", "This."), "images": [each]} for each in (noise(56, 56), PICTURE)]
    )
    first, second = rows.tokenize(llava(), messages="messages")
    assert np.array_equal(first["pixel_values"], second["pixel_values"])
    for picture in (noise(9, 4).convert(mode) for mode in ("RGBA", "P", "CMYK", "F")):
        rows = sds.from_rows(iter([{"text": "a", "photo": picture}]))
        assert np.array_equal(rows.decode("photo")[0]["photo"], picture)
    with pytest.raises(sds.StreamdsError, match="leave out 'photo'"):
        list(rows.tokenize("bytes").batch(1))


def test_dpo_refuses_a_weight_that_it_cannot_follow_beside_pictures(tmp_path):
    question, answer = asked("Which?", "This.")
    row = {"prompt": [question], "chosen": [{**answer, "weight": 0}, answer], "rejected": [answer], "image": PICTURE}
    args = trl.DPOConfig(tmp_path, max_steps=1, use_cpu=True, bf16=False, save_strategy="no")
    models = tiny_model(llava()), tiny_model(llava())
    with pytest.raises(sds.StreamdsError, match=r"row 0.* weight 0"):
        DPOTrainer(*models, args=args, train_dataset=sds.from_rows([row]), processing_class=llava()).train()


def test_a_table_shows_the_arrays_of_a_processor():
    rows = sds.from_rows([{"messages": asked("Which?", "This."), "image": PICTURE}])
    rows = rows.tokenize(llava(), messages="messages")
    cell = rows.to_arrow()["pixel_values"][0].as_py()
    assert np.array_equal(np.reshape(cell["data"], cell["shape"]), next(iter(rows))["pixel_values"])
