"""``tokenize`` with answers, offsets and type ids, against what transformers gives."""

import random

import pytest
import tokenizers
import transformers

import streamds as sds

WORDS = "The lighthouse-keeper's café opened in 1887, near Ñuñoa (漢字); unbelievably  few came.".split(" ")  # noqa: SIM905


def questions():
    chance = random.Random(0)
    for number in range(40):
        context = " ".join(chance.choices(WORDS, k=chance.randint(3, 60))).strip()
        start = chance.choice([at for at, letter in enumerate(context) if letter != " "])
        text = context[start : start + chance.randint(1, 25)].strip()
        answers = {"text": [text, "other"], "answer_start": [start, 0]}
        none = {"text": [], "answer_start": []}
        yield {
            "id": number,
            "question": "When did it open?",
            "context": context,
            "answers": answers if number % 7 else none,
        }


def due_positions(encoding, window, answers):
    """The last token that begins at or before the answer, and the first that ends at or after it."""
    if answers["text"]:
        start = answers["answer_start"][0]
        end, offsets = start + len(answers["text"][0]), encoding["offset_mapping"][window]
        context = [at for at, part in enumerate(encoding.sequence_ids(window)) if part == 1]
        before, after = (
            [at for at in context if offsets[at][0] <= start],
            [at for at in context if offsets[at][1] >= end],
        )
        if before and after:
            return before[-1], after[0]
    return 0, 0


@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base"])
@pytest.mark.parametrize("overlap", [8, None])
def test_windows_offsets_and_positions_are_those_of_transformers(name, overlap):
    tokenizer, rows, due = transformers.AutoTokenizer.from_pretrained(name), list(questions()), []
    windows = {"stride": overlap, "return_overflowing_tokens": True} if overlap else {}
    for row in rows:
        options = {"max_length": 40, "truncation": "only_second", "return_offsets_mapping": True, **windows}
        encoding = tokenizer([row["question"]], [row["context"]], **options)
        for window, ids in enumerate(encoding["input_ids"]):
            offsets = list(map(list, encoding["offset_mapping"][window]))
            due.append((row["id"], ids, offsets, *due_positions(encoding, window, row["answers"])))
    options = {"pair": "context", "answers": "answers", "offsets": True, "max_length": 40, "overlap": overlap}
    stream = sds.from_rows(rows).tokenize(tokenizer, "question", **options)
    names = ["id", "input_ids", "offset_mapping", "start_positions", "end_positions"]
    assert [tuple(map(row.get, names)) for row in stream] == due
    assert sum(start > 0 for *_, start, _ in due) > 15


@pytest.mark.parametrize("side", ["left", "right"])
def test_positions_point_at_the_answer_in_a_padded_batch(side):
    rows = [{"q": "?", "text": "." * n + "yes.", "answers": [{"text": "yes", "answer_start": n}]} for n in (0, 5, 2)]
    stream = sds.from_rows(rows).tokenize("bytes", "q", pair="text", answers="answers")
    (batch,) = stream.batch(3, side=side, multiple_of=8)
    assert set(batch) == {"input_ids", "attention_mask", "start_positions", "end_positions"}
    for ids, start, end in zip(batch["input_ids"], batch["start_positions"], batch["end_positions"], strict=True):
        assert bytes(ids[start : end + 1].tolist()) == b"yes"


def test_the_context_may_come_first():
    row = {"q": "Who?", "context": "Ada did.", "answers": {"text": ["did"], "answer_start": [4]}}
    (made,) = sds.from_rows([row]).tokenize("bytes", "context", pair="q", answers="answers", truncation="context")
    assert (made["start_positions"], made["end_positions"]) == (4, 6)


def test_wrong_answers_are_found_or_refused():
    def read(answers):
        return list(sds.from_rows([{"text": "é yes", "a": answers}]).tokenize("bytes", answers="a"))

    for start in (0, 2, 3, 40):
        (row,) = read({"text": ["yes"], "answer_start": [start]})
        assert (row["start_positions"], row["end_positions"]) == (3, 5)
    with pytest.raises(sds.StreamdsError, match="nowhere in its 'text'"):
        read({"text": ["no"], "answer_start": [2]})
    with pytest.raises(sds.StreamdsError, match="'a' of row 0 of memory is 'yes'"):
        read("yes")
    with pytest.raises(sds.StreamdsError, match="move the answers"):
        sds.from_rows([{"text": "a", "a": None}]).tokenize("bytes", answers="a").pack(8)


def test_a_single_text_has_type_ids_if_asked_or_if_they_are_not_all_zero():
    ds = sds.from_rows([{"text": "a a"}])
    assert "token_type_ids" not in ds.tokenize("bytes")[0]
    assert ds.tokenize("bytes", token_type_ids=True, add_special_tokens=False)[0]["token_type_ids"] == [0, 0, 0]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<cls>": 1}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <cls>:2", special_tokens=[("<cls>", 1)])
    assert ds.tokenize(tokenizer)[0]["token_type_ids"] == tokenizer.encode("a a").type_ids == [0, 0, 2]
    assert "token_type_ids" not in ds.tokenize(tokenizer, token_type_ids=False)[0]
