"""Styles, and what ``tokenize`` tells the stages after it."""

from dataclasses import replace

import numpy as np
import pytest
from transformers import ByT5Tokenizer

import streamds as sds
from streamds.columns.arrays import from_values, to_values
from streamds.columns.ragged import offsets_of
from streamds.recipe.stage import RowStage
from streamds.recipe.style import Sizes
from streamds.recipe.traits import Tokens
from streamds.stages.styles import Causal
from streamds.text import load_tokenizer

PAD, END = 256, 257
TEXTS = sds.from_rows([{"text": "twenty letters here.", "other": "x"}, {"text": "short one", "other": "xyz"}])


def one_batch(stream, **options):
    (batch,) = stream.batch(2, **options)
    return {name: value.tolist() for name, value in batch.items()}


@pytest.mark.parametrize(
    ("make", "mask"),
    [
        (lambda tok: TEXTS.tokenize(tok), "attention_mask"),
        (lambda tok: TEXTS.tokenize(tok, columns=["text"]), "text_mask"),
        (lambda tok: TEXTS.tokenize(tok, columns=["text"]).rename(text_ids="x"), "text_mask"),
        (lambda tok: TEXTS.tokenize(tok).corrupt_spans(decoder_start_id=0), "attention_mask"),
        (lambda tok: TEXTS.tokenize(tok).mask_tokens(mask=0.0), "attention_mask"),
        (lambda tok: sds.mix({"only": TEXTS.tokenize(tok, columns=["text"])}), "text_mask"),
    ],
)
def test_every_stage_keeps_the_tokenizers_padding_side(make, mask):
    stream = make(ByT5Tokenizer(padding_side="left"))
    assert one_batch(stream) == one_batch(stream, side="left")
    shorter = min(one_batch(stream)[mask], key=sum)
    assert not shorter[0] and shorter[-1]


def test_ids_of_a_column_can_be_renamed_or_left_out():
    stream = TEXTS.tokenize("bytes", columns=["text", "other"])
    ids, mask = [[120, END, PAD, PAD], [120, 121, 122, END]], [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert one_batch(stream.drop("text_ids").rename(other_ids="x")) == {"x": ids, "other_mask": mask}
    assert one_batch(stream.select("other_ids")) == {"other_ids": ids, "other_mask": mask}
    as_input = stream.select("other_ids").rename(other_ids="input_ids")
    assert one_batch(as_input) == {"input_ids": ids, "attention_mask": mask}
    as_labels = stream.rename(text_ids="input_ids", other_ids="labels")
    assert one_batch(as_labels)["labels"] == [[120, END, -100, -100], [120, 121, 122, END]]


def test_two_columns_of_ids_cannot_share_a_mask():
    first = TEXTS.tokenize("bytes", columns={"text": 4}).rename(text_ids="start")
    with pytest.raises(sds.StreamdsError, match="'start' and 'text_ids' are both ids of 'text'"):
        first.tokenize("bytes", columns=["text"]).batch(2)


def test_ids_of_columns_count_as_tokens_in_a_mixture():
    tasks = {"long": sds.from_rows([{"text": "x" * 99}] * 20), "short": sds.from_rows([{"text": "x" * 9}] * 200)}

    def order(**options):
        tokenized = {name: task.tokenize("bytes", **options) for name, task in tasks.items()}
        return [row["task"] for row in sds.mix(tokenized, weights=[1, 1], by="tokens")]

    assert order(columns=["text"]) == order()
    assert (order().count("long"), order().count("short")) == (20, 200)


def test_a_mixture_names_the_tasks_whose_styles_clash():
    tasks = {
        "plain": TEXTS.tokenize("bytes"),
        "answers": TEXTS.tokenize("bytes", target="other", style="causal"),
        "translation": TEXTS.tokenize("bytes", target="other", style="seq2seq"),
    }
    with pytest.raises(
        sds.StreamdsError, match="""'answers' has style="causal" and task 'translation' has style="seq"""
    ):
        sds.mix(tasks)
    with pytest.raises(sds.StreamdsError, match="'plain' has no style and task 'translation'"):
        sds.mix({name: tasks[name] for name in ("plain", "translation")})


class Choices(Causal):
    """A style that the package does not know: a row has several sequences, and each is a line of the batch."""

    def measure(self, column):
        lengths = [list(map(len, row)) for row in to_values(column)]
        return Sizes(*(np.array(list(map(summary, lengths))) for summary in (len, max, sum)))

    def as_lines(self, span, bounds):
        rows = to_values(span.columns["input_ids"])
        counts = np.array(list(map(len, rows)))
        lines = span.expand(counts).with_columns({"input_ids": from_values([ids for row in rows for ids in row])})
        return lines, offsets_of(counts)[bounds]

    def pad(self, padder):
        super().pad(padder)
        padder.add("line_count", np.diff(padder.bounds).tolist())


class AsChoices(RowStage):
    verb = "as_choices"

    def traits(self, before):
        style = Choices(name="choices", predicts_next_token=True, outputs=("labels", "line_count"))
        return replace(before, tokens=Tokens(load_tokenizer("bytes"), "right", style, ("input_ids",)))

    def apply(self, span, wanted, counters):
        return span


def test_a_new_style_is_batched_budgeted_and_counted_with_no_other_change():
    rows = [{"input_ids": [[1, 2], [3]], "id": 0}, {"input_ids": [[4]], "id": 1}, {"input_ids": [[5], [6, 7]], "id": 2}]
    stream = sds.from_rows(rows)._then(AsChoices())
    loader = sds.Loader(stream.batch(max_tokens=6, keep="id"))
    first, second = loader
    assert first["input_ids"].tolist() == [[1, 2], [3, PAD], [4, PAD]]
    assert first["labels"].tolist() == [[1, 2], [3, -100], [4, -100]]
    assert (first["id"].tolist(), first["line_count"]) == ([0, 1], 3)
    assert second["attention_mask"].tolist() == [[1, 0], [1, 1]]
    assert loader.stats["tokens"] == 7
    with pytest.raises(sds.StreamdsError, match='style="choices"'):
        sds.mix({"choices": stream, "answers": TEXTS.tokenize("bytes", target="other", style="causal")})
