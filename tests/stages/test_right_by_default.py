"""Ordinary programs that once trained on the wrong data with no sign of it."""

import random

import pytest

import streamds as sds
from tests.numbered import loader


def test_every_kind_of_function_keeps_its_variables():
    class Tagger:
        def __call__(self, row):
            return {"name": name}

    def through(row, get):
        return {"name": get()}

    one, streams = sds.from_rows([{"id": 0}]), []
    for name in "ab":
        streams += [one.map(Tagger()), one.map(through, fn_kwargs={"get": lambda: name})]  # noqa: B023
        streams.append(one.batch(1, collate=lambda rows: {"name": name}))  # noqa: B023
    assert "".join(next(iter(stream))["name"] for stream in streams) == "aaabbb"


def test_a_quoted_key_in_single_braces_is_refused():
    with pytest.raises(sds.StreamdsError, match="would be plain text"):
        sds.from_rows([{"pair": {"en": "Hi"}}]).prompt(input="Translate {pair['en']}")


def test_saved_packs_are_still_shifted(tmp_path):
    texts = sds.from_rows([{"q": "ab", "a": "c"}] * 3).tokenize("bytes", "q", target="a", style="causal")
    packs, plain = texts.pack(8, shift=True), texts.pack(8).save(tmp_path / "plain")
    saved = packs.save(tmp_path / "shifted")
    assert saved.shuffle().batch(2)._traits.shifted and not plain._traits.shifted
    assert next(iter(loader(saved.batch(2))))["labels"].tolist() == [row["labels"] for row in packs]
    with pytest.raises(sds.StreamdsError, match="shifted labels"):
        sds.mix({"shifted": saved, "plain": plain})
    with pytest.raises(sds.StreamdsError, match="shifted already"):
        saved.drop("position_ids").pack(16, shift=True, end_id=257)


def test_truncation_never_cuts_tools_from_before_their_call():
    asked = {"role": "user", "content": "Rain? " * 20}
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "rain", "arguments": {}}]}
    rows = [{"messages": [asked, {"role": "assistant", "content": "No"}]}]
    rows.append({"messages": [asked, call], "tools": [{"name": "rain"}]})
    chats = sds.from_rows(rows).tokenize("bytes", messages="messages", max_length=100)
    assert len(chats[0]["input_ids"]) == 100
    with pytest.raises(sds.StreamdsError, match=r"row 1 .* definitions of their tools"):
        list(chats)


def test_draws_in_collate_resume():
    stream = sds.from_rows([{"id": id} for id in range(40)]).batch(2, collate=lambda rows: random.random())
    whole, first, second = list(sds.Loader(stream)), sds.Loader(stream), sds.Loader(stream)
    begun = [batch for _, batch in zip(range(7), first, strict=False)]
    second.load_state_dict(first.state_dict())
    assert begun + list(second) == whole and len(set(whole)) == 20


def folder_of(path, names):
    for name in names.split():
        (path / f"{name}.jsonl").write_text(f'{{"name": "{name}"}}\n')
    return path


def test_a_hole_in_unpadded_numbers_is_refused(tmp_path):
    with pytest.raises(sds.StreamdsError, match="only 4 of the 5"):
        sds.open(folder_of(tmp_path, "part-1 part-2 part-4 part-5"))


def test_months_may_have_holes(tmp_path):
    assert len(list(sds.open(folder_of(tmp_path, "2024-01 2024-02 2024-04")))) == 3


@pytest.mark.parametrize("name", ["holdout", "heldout", "news_held-out", "HoldOut2", "eval"])
def test_a_held_out_file_does_not_join_the_rest(tmp_path, name):
    with pytest.raises(sds.StreamdsError, match="only some of its files name a split"):
        sds.open(folder_of(tmp_path, f"books {name}"))


def test_open_takes_a_list_of_files(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path, "a b c d,e"))
    assert [row["name"] for row in sds.open(["a.jsonl", tmp_path / "c.jsonl"])] == ["a", "c"]
    with pytest.raises(sds.StreamdsError, match=r"lost\.jsonl"):
        sds.open(["a.jsonl", "lost.jsonl"])
    with pytest.raises(sds.StreamdsError, match=r"sds\.convert"):
        sds.open(["a.jsonl", "d,e.jsonl"])


def test_few_shot_rows_are_not_split_by_place_after_concat_or_filter():
    rows, template = sds.from_rows([{"id": id} for id in range(20)]), "{{ examples[0].id }}"
    own, given = rows.prompt(input=template, shots=1), rows.prompt(input=template, shots=1, examples=rows[:4])
    for change in (lambda ds: sds.concat([ds, ds]), lambda ds: ds.filter(lambda row: row["id"] % 2)):
        with pytest.raises(sds.StreamdsError, match="sliced after"):
            change(own).skip(5)
        assert len(list(change(own).take(5))) == len(list(change(given).skip(5).take(5))) == 5


def test_an_empty_task_of_weight_0_stays_harmless_after_set_weights():
    rows = sds.from_rows([{"text": "ab"}] * 20)
    mixture = sds.mix({"a": rows, "b": rows, "empty": rows[:0]}, weights=[1, 1, 0])
    running = sds.Loader(mixture.tokenize("bytes").pack(4).repeat().batch(2), lanes=2)
    batches = iter(running)
    next(batches)
    running.set_weights([2, 1, 0])
    assert len([next(batches) for _ in range(50)]) == 50
    with pytest.raises(sds.StreamdsError, match="gave nothing"):
        running.set_weights([1, 1, 1])
