import pytest

import streamds as sds

ROWS = [{"q": "abcdef", "a": "xyz", "label": 1}, {"q": "gh", "a": "w", "label": 0}]


@pytest.fixture
def ds():
    return sds.from_rows(ROWS)


def joined(tokens):
    return {name: "".join(each) for name, each in tokens.items()}


def test_a_row_from_its_source_to_its_trained_tokens(ds):
    stream = (
        ds.prompt(input="{{ q }} ").tokenize("bytes", "input", target="a", style="causal").select("input_ids", "labels")
    )
    shown = stream.batch(2).repeat().preview(9)
    first, second = shown.rows
    assert (first.source, first.prompt, second.row) == (ROWS[0], {"input": "abcdef "}, 1)
    assert first.values == stream[0] and not first.cut
    assert first.trained == {"input_ids": [False] * 7 + [True] * 4}
    assert "input_ids: 11 tokens, 4 trained on input a b c d e f ▁ trained x y z </s>" in " ".join(repr(shown).split())


@pytest.mark.parametrize(
    ("options", "kept", "cut"),
    [
        ({}, {"input_ids": "abc</s>"}, {"q": "def"}),
        ({"truncation_side": "left"}, {"input_ids": "def</s>"}, {"q": "abc"}),
        ({"target": "a", "style": "causal"}, {"input_ids": "efxy"}, {"q": "abcd", "a": "z</s>"}),
        (
            {"target": "a", "style": "causal", "truncation_side": "right"},
            {"input_ids": "abcd"},
            {"q": "ef", "a": "xyz</s>"},
        ),
        (
            {"target": "a", "style": "seq2seq", "max_target_length": 2},
            {"input_ids": "abc</s>", "labels": "x</s>"},
            {"q": "def", "a": "yz"},
        ),
    ],
)
def test_what_truncation_cut(ds, options, kept, cut):
    shown = ds.tokenize("bytes", "q", max_length=4, **options).preview(1)
    assert (joined(shown.rows[0].tokens), joined(shown.rows[0].cut)) == (kept, cut)
    assert ("No token of this row is trained on" in repr(shown)) == (options.get("truncation_side") == "right")


def test_the_rows_are_those_of_the_stream(ds):
    tasks = {"a": ds.prompt(text=["{{ q }}", "{{ a }}"]), "b": sds.from_rows([{"text": "b" * n} for n in range(9)])}
    stream = (
        sds.mix(tasks, weights=[1, 1]).shuffle(seed=3).tokenize("bytes").filter(lambda row: row["text"]).at_epoch(2)
    )
    rows = stream.preview(12).rows
    assert [row.values for row in rows] == list(stream)[:12]
    for row in rows:
        assert row.source == (ROWS[row.row] if row.task == "a" else {"text": "b" * row.row})
        assert row.prompt == ({"text": row.values["text"]} if row.task == "a" else {})


def test_packs_show_which_rows_were_joined_and_cut(ds):
    shown = ds.tokenize("bytes", "q", max_length=6).pack(4).preview(3)
    assert [row.pieces for row in shown.rows[:2]] == [[("", 0, 0, 4, 1)], [("", 0, 4, 2, 1), ("", 1, 0, 2, 0)]]
    text = " ".join(repr(shown).split())
    assert "4 tokens joined from 2 rows" in text and "began in an earlier pack" in text and "3 of padding" in text
    whole = ds.tokenize("bytes", "q", target="a", style="causal").pack(16).preview(1)
    assert "14 tokens joined from 2 rows, 6 trained on" in repr(whole)


def test_a_prompt_is_shown_with_the_examples_that_fitted():
    ds = sds.from_rows([{"q": letter * 5} for letter in "abcdef"])
    few_shot = ds.prompt(text="{% for e in examples %}{{ e.q }}{% endfor %}{{ q }}", shots=4)
    (row,) = few_shot.tokenize("bytes", max_length=12).preview(1).rows
    assert row.prompt["text"] + "</s>" == "".join(row.tokens["input_ids"]) and len(row.prompt["text"]) == 10


def test_objectives_windows_and_tables(ds):
    tokens = ds.tokenize("bytes", "q")
    assert "<mask>→a" in repr(tokens.mask_tokens(1.0, mask=1.0, random=0.0).preview(1))
    assert "trained on" in repr(tokens.corrupt_spans().preview(1))
    assert "<extra_id_0>" in repr(tokens.pack(10).corrupt_spans().preview(1))
    assert "windows on 7 tokens" in repr(ds.tokenize("bytes", "q", max_length=4, overlap=1).preview(1))
    words = sds.from_rows([{"text": ["ab"], "tags": [3]}]).tokenize("bytes", word_labels="tags")
    assert "a→3 b" in repr(words.preview())
    table = sds.from_rows([{"lines": [{"name": "abc"}, {"name": "d"}]}]).tokenize("bytes", columns={"lines.name": 3})
    assert joined(table.preview().rows[0].cut) == {"lines.name": "c"}


def test_long_rows_are_shortened_unless_asked():
    stream = sds.from_rows([{"text": "j" * 3000}]).tokenize("bytes").map(lambda row: {"size": 7})
    assert len(repr(stream.preview())) < 1500 and "size  7" in repr(stream.preview())
    assert repr(stream.preview(full=True)).count("j") == 6000
    assert "no rows" in repr(stream[:0].preview())


def test_tokens_that_share_a_character_show_it():
    (row,) = sds.from_rows([{"text": "é 字!"}]).tokenize("bytes").preview().rows
    assert row.tokens["input_ids"] == ["é", "…", "▁", "字", "…", "…", "!", "</s>"]


def test_a_preview_follows_a_schedule_as_the_batches_do():
    tasks = {name: sds.from_rows([{"text": name}] * 40) for name in ("early", "late")}
    stream = sds.mix(tasks, weights=[1, 0], schedule={2: [0, 1]}).batch(4)
    batches = list(stream.take(3))
    assert [task for batch in batches for task in batch["task"]] == ["early"] * 8 + ["late"] * 4
    assert [row.task for row in stream.preview(12).rows] == ["early"] * 8 + ["late"] * 4
