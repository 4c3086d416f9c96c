"""``tokenize_completions``: a prompt with each of several answers."""

import pytest
from transformers import PreTrainedTokenizerFast

import streamds as sds
from tests.text.samples import sample

PAD, END, OFF = 256, 257, -100
PAIRS = [{"prompt": "ab", "chosen": "c", "rejected": "de"}, {"prompt": "f", "chosen": "gh", "rejected": "i"}]
CHOICES = [{"q": "a", "options": ["b", "c", "d"], "label": 2}, {"q": "e", "options": ["f", "gh"], "label": 0}]


def chat(*texts, first="user"):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles[first != "user" :], texts, strict=False)]


def spelled(ids):
    return "".join({END: "$", PAD: "", OFF: "", 259: "^"}.get(id, chr(max(id, 0))) for id in ids)


def lines(rows, *arguments, **options):
    """Each line of one batch of all rows as (prompt, answer)."""
    stream = sds.from_rows(rows).tokenize_completions("bytes", *arguments, **options)
    (batch,) = stream.batch(len(rows))
    found = zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)
    return [(spelled(ids).removesuffix(spelled(labels)), spelled(labels)) for ids, labels in found]


def stats(rows, *arguments, **options):
    loader = sds.Loader(sds.from_rows(rows).tokenize_completions("bytes", *arguments, **options).batch(2))
    list(loader)
    return loader.stats


def test_a_batch_has_all_first_completions_first():
    first, last = sds.from_rows([*PAIRS, PAIRS[0]]).tokenize_completions("bytes").batch(2)
    assert {name: value.tolist() for name, value in first.items()} == {
        "input_ids": [
            [97, 98, 99, END, PAD],
            [102, 103, 104, END, PAD],
            [97, 98, 100, 101, END],
            [102, 105, END, PAD, PAD],
        ],
        "labels": [
            [OFF, OFF, 99, END, OFF],
            [OFF, 103, 104, END, OFF],
            [OFF, OFF, 100, 101, END],
            [OFF, 105, END, OFF, OFF],
        ],
        "attention_mask": [[1, 1, 1, 1, 0], [1, 1, 1, 1, 0], [1, 1, 1, 1, 1], [1, 1, 1, 0, 0]],
    }
    assert list(map(spelled, last["input_ids"].tolist())) == ["abc$", "abde$"]
    assert [origin.row for origin in first.rows] == [0, 1]


def test_a_list_of_choices_says_whose_each_line_is():
    stream = sds.from_rows(CHOICES * 2).tokenize_completions("bytes", "q", "options", end_token=False)
    for batch in stream.batch(2, keep="label"):
        assert list(map(spelled, batch["input_ids"].tolist())) == ["ab", "ef", "ac", "egh", "ad"]
        assert (batch["example_index"].tolist(), batch["label"].tolist()) == ([0, 1, 0, 1, 0], [2, 0])


def test_every_layout_of_a_chat_gives_the_same_lines():
    prompt, answers = chat("a", "b", "c"), {"chosen": "d", "rejected": "ef"}
    asked = "^user\na$^assistant\nb$^user\nc$^assistant\n"
    expected = [(asked, "d$"), (asked, "ef$")]
    turns = {name: chat(text, first="assistant") for name, text in answers.items()}
    for given in (turns, answers, {name: messages[0] for name, messages in turns.items()}):
        assert lines([{"prompt": prompt, **given}]) == expected
    wholes = {name: prompt + messages for name, messages in turns.items()}
    assert lines([wholes], None) == expected
    assert lines([{"all": list(wholes.values())}], None, "all") == expected
    assert lines([wholes], None, end_token=False) == [(asked, "d"), (asked, "ef")]


def test_texts_share_their_beginning_but_not_the_space_before_a_word():
    assert lines([{"chosen": "It is blue", "rejected": "It is red"}], None) == [("It is", " blue$"), ("It is", " red$")]
    assert lines([{"chosen": "ab", "rejected": "abc"}], None) == [("a", "b$"), ("a", "bc$")]
    assert lines([{"text": "alone"}], None, ["text"]) == [("", "alone$")]


def test_a_key_that_is_null_on_one_side_does_not_end_the_shared_turns():
    wholes = {"chosen": chat("a", "b"), "rejected": chat("a", "c")}
    with_nulls = wholes | {"chosen": [message | {"name": None} for message in wholes["chosen"]]}
    assert lines([with_nulls], None) == lines([wholes], None)


def test_texts_and_chats_may_share_a_column():
    talk = {"prompt": chat("a"), "chosen": "b", "rejected": "c"}
    rows = [PAIRS[0], talk, PAIRS[1]]
    assert lines(rows) == [lines([row])[side] for side in (0, 1) for row in rows]


def test_the_ids_are_those_of_the_whole_text_and_all_answers_get_one_prompt():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=sample("gpt2"), eos_token="<|endoftext|>")
    row = {"prompt": "It was ", "chosen": "late", "rejected": "1<|endoftext|>"}
    made = sds.from_rows([row]).tokenize_completions(tokenizer)[0]
    assert made["input_ids"] == tokenizer(["It was late<|endoftext|>", "It was 1<|endoftext|>"])["input_ids"]
    answers = [[id for id in labels if id != OFF] for labels in made["labels"]]
    assert answers == tokenizer([" late<|endoftext|>", " 1<|endoftext|>"])["input_ids"]


@pytest.mark.parametrize(
    ("row", "truncation", "expected"),
    [
        (("abcdefgh", "1", "234"), "prompt", [("efgh", "1$"), ("efgh", "234$")]),
        (("abcdefgh", "1", "23456789"), "prompt", [("efgh", "1$"), ("efgh", "2345")]),
        (("ab", "1", "23456789"), "prompt", [("ab", "1$"), ("ab", "234567")]),
        (("abcdef", "1", "234"), "completions", [("abcdef", "1$"), ("abcdef", "23")]),
        (("abcdefgh", "1", "23"), "completions", [("defgh", "1$"), ("defgh", "23$")]),
    ],
)
def test_truncation_cuts_a_prompt_alike_for_all_answers(row, truncation, expected):
    rows = [dict(zip(PAIRS[0], row, strict=True)), PAIRS[0]]
    assert lines(rows, max_length=8, truncation=truncation)[::2] == expected
    assert lines(rows, max_length=8, truncation=truncation)[1::2] == lines([PAIRS[0]])
    counts = stats(rows, max_length=8, truncation=truncation)
    assert counts["truncated_rows"] == 1
    assert counts["tokens"] + counts["truncated_tokens"] == stats(rows)["tokens"]
    with pytest.raises(sds.StreamdsError, match=r"row 0 of .* more than max_length=8"):
        lines(rows, max_length=8, truncation="error")


def test_identical_and_empty_answers_are_kept_and_counted(caplog):
    rows = [PAIRS[0], PAIRS[0] | {"rejected": "c"}, PAIRS[0] | {"chosen": ""}, PAIRS[0] | {"chosen": "df"}]
    counts = stats(rows, end_token=False)
    names = ("rows", "rows_with_identical_completions", "rows_with_empty_completions", "rows_without_target")
    assert [counts[name] for name in names] == [4, 1, 1, 1]
    assert "row 1 of" in caplog.text and "nothing tells them apart" in caplog.text
    assert stats(rows, max_length=3, truncation="completions")["rows_with_identical_completions"] == 2


@pytest.mark.parametrize("answer", ["", chat("", first="assistant"), chat("b")])
def test_a_chat_with_an_empty_answer_or_none_is_counted(answer):
    row = {"prompt": chat("a"), "chosen": chat("c", first="assistant"), "rejected": answer}
    calls = [{"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}]
    assert stats([row, row | {"rejected": calls}])["rows_with_empty_completions"] == 1


def test_an_answer_of_weight_zero_has_no_labels():
    retried = chat("no", "again", "yes", first="assistant")
    retried[0]["weight"] = 0
    stream = sds.from_rows([{"prompt": chat("a"), "chosen": retried, "rejected": retried[:1]}])
    assert list(map(spelled, stream.tokenize_completions("bytes")[0]["labels"])) == [
        "^user\nagain$^assistant\nyes$",
        "",
    ]
    assert stats(list(stream))["rows_without_target"] == 1


def test_a_system_prompt_beside_texts_is_counted_unless_the_prompt_holds_it():
    assert stats([PAIRS[0] | {"system": system} for system in ("S", "a", "", None)])["unshown_system_prompts"] == 1


@pytest.mark.parametrize(
    ("row", "arguments", "message"),
    [
        (PAIRS[0] | {"rejected": None}, (), "row 0 of .*'rejected' is null"),
        (PAIRS[0] | {"prompt": 3}, (), "'prompt' is 3"),
        ({"prompt": chat("a"), "chosen": [], "rejected": "b"}, (), r"'chosen' is \[\]"),
        ({"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")}, (), "pass prompt=None"),
        ({"chosen": chat("a", "b"), "rejected": chat("x", "c")}, (None,), "do not begin with the same turn"),
        ({"chosen": "a", "rejected": "b"}, (), "prompt=None"),
        ({"prompt": chat("a"), "x": chat("b", first="assistant")}, ("prompt", "x"), r"completions=\['x'\]"),
        ({"prompt": "a", "x": "b"}, ("prompt", "x"), r"completions=\['x'\]"),
        ({"prompt": "a", "x": ["b", None]}, ("prompt", "x"), "'x' is null"),
        (PAIRS[0], ("prompt", []), "completions must list columns"),
    ],
)
def test_bad_rows_and_arguments_are_named(row, arguments, message):
    with pytest.raises(sds.StreamdsError, match=message):
        lines([row], *arguments)


def test_budgets_count_every_line_and_a_function_may_follow():
    rows = [{"prompt": "p" * (n % 9), "chosen": "ab", "rejected": "c" * (n % 5 + 1), "id": n} for n in range(40)]
    stream = sds.from_rows(rows).tokenize_completions("bytes")
    batches = list(stream.batch(max_tokens=60, bucket=True, keep="id"))
    assert all(batch["input_ids"].numel() <= 60 for batch in batches)
    assert sorted(id for batch in batches for id in batch["id"].tolist()) == list(range(40))
    as_arrays = stream.with_format("numpy").map(lambda row: {"input_ids": list(row["input_ids"])})
    for ours, theirs in zip(stream.batch(7), as_arrays.batch(7), strict=True):
        assert all(ours[name].tolist() == theirs[name].tolist() for name in ours)


def test_completions_mix_only_where_lines_can_be_told_apart():
    pairs = sds.from_rows(PAIRS).tokenize_completions("bytes")
    choices = sds.from_rows(CHOICES).tokenize_completions("bytes", "q", "options")
    (batch,) = sds.mix({"pairs": pairs, "choices": choices}).batch(4)
    assert sorted(batch["example_index"].bincount().tolist()) == [2, 2, 2, 3]
    single = sds.from_rows(PAIRS).tokenize_completions("bytes", completions=["chosen"])
    for other in (single, sds.from_rows(PAIRS).tokenize("bytes", "prompt")):
        with pytest.raises(sds.StreamdsError, match="cannot share a batch"):
            sds.mix({"pairs": pairs, "other": other})
    with pytest.raises(sds.StreamdsError, match="pack cannot take completions"):
        pairs.pack(8)


def test_preview_and_profile_show_each_line():
    stream = sds.from_rows([{"prompt": "abcd", "chosen": "e", "rejected": "fg"}]).tokenize_completions(
        "bytes", max_length=5
    )
    preview = stream.preview()
    assert preview.rows[0].cut == {"prompt": ["a", "b"]}
    assert "input_ids[0]: 4 tokens, 2 trained on" in str(preview)
    assert "input_ids[1]: 5 tokens, 3 trained on" in str(preview)
    profile = stream.batch(1).profile()
    assert (profile.lengths[0].counts, profile.tokens, profile.padding) == ({6: 1, 7: 1}, 9, 0.1)


def test_a_recipe_file_has_the_verb(tmp_path):
    rows = [{"chosen": chat("a", "b"), "rejected": chat("a", "c")}]
    sds.convert(rows, tmp_path / "pairs")
    text = 'dataset = "pairs"\ntokenize_completions = {tokenizer = "bytes", prompt = false}'
    (tmp_path / "pairs.toml").write_text(text)
    assert list(sds.read_recipe(tmp_path / "pairs.toml")) == list(
        sds.from_rows(rows).tokenize_completions("bytes", None)
    )


def test_an_encoder_sees_the_prompt_alone():
    from transformers import AutoTokenizer

    name, rows = (
        "google-t5/t5-small",
        [{"q": "Is it so?", "options": ["yes", "not at all"]}, {"q": "Why?", "options": ["so"]}],
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    expected = tokenizer(["Is it so?", "Why?", "Is it so?"], text_target=["yes", "so", "not at all"], padding=True)
    for given in (name, tokenizer):
        stream = sds.from_rows(rows).tokenize_completions(given, "q", "options")
        (batch,) = stream.batch(2)
        assert batch["input_ids"].tolist() == expected["input_ids"]
        assert batch["labels"].clamp(min=0).tolist() == expected["labels"]
        assert batch["decoder_input_ids"].tolist() == [[0, *labels[:-1]] for labels in expected["labels"]]
        assert batch["example_index"].tolist() == [0, 1, 0]


def test_the_prompt_and_answers_for_an_encoder_and_decoder_are_cut_apart():
    rows = sds.from_rows([{"prompt": "abcd", "chosen": "e", "rejected": "fghi"}])
    stream = rows.tokenize_completions("bytes", style="seq2seq", max_length=3, end_token=False)
    assert [list(map(spelled, stream[0][name])) for name in ("input_ids", "labels")] == [["cd$", "cd$"], ["e", "fgh"]]
    assert stream.preview(1).rows[0].cut["chosen or rejected"] == ["i"] and "fgh" in repr(stream.preview(1))
    with pytest.raises(sds.StreamdsError, match="prompt="):
        rows.tokenize_completions("bytes", None, style="seq2seq")
