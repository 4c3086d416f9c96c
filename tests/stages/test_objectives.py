from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamds as sds
from streamds import StreamdsError
from tests.stages.counting import run_counting

PAD, END, MASK, SENTINEL = 256, 257, 258, 260


def texts(*lengths):
    rows = [{"text": "".join(chr(33 + (n + row) % 90) for n in range(length))} for row, length in enumerate(lengths)]
    return sds.from_rows(rows).tokenize("bytes")


def stacked(stream, name):
    return np.array([row[name] for row in stream])


def restored(row):
    """The ids that span corruption was given, and the lengths of its spans."""
    assert row["input_ids"][-1] == row["labels"][-1] == END
    spans = {}
    for id in row["labels"][:-1]:
        if id >= SENTINEL:
            span = spans[id] = []
        else:
            span.append(id)
    assert list(spans) == [id for id in row["input_ids"] if id >= SENTINEL] == [SENTINEL + n for n in range(len(spans))]
    return [each for id in row["input_ids"][:-1] for each in spans.get(id, [id])], list(map(len, spans.values()))


def test_masking_has_berts_shares_and_leaves_special_tokens_alone():
    plain = texts(*[100] * 1000)
    ids, inputs, labels = (
        stacked(plain, "input_ids"),
        *(stacked(plain.mask_tokens(), n) for n in ("input_ids", "labels")),
    )
    chosen = labels != -100
    assert (labels[chosen] == ids[chosen]).all() and (inputs[~chosen] == ids[~chosen]).all()
    assert not chosen[:, -1].any()
    assert chosen[:, :-1].mean(axis=0) == pytest.approx(0.15, abs=0.045)
    assert chosen[:, :-1].mean() == pytest.approx(0.15, abs=0.005)
    assert (inputs[chosen] == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (inputs[chosen] == ids[chosen]).mean() == pytest.approx(0.1, abs=0.01)
    assert set(inputs[chosen].tolist()) - set(range(256)) == {MASK}


@pytest.mark.parametrize("verb", ["mask_tokens", "corrupt_spans"])
def test_draws_follow_the_row_the_epoch_and_the_seed_alone(verb):
    objective = getattr(texts(*range(80, 110)), verb)
    rows = list(objective())
    assert [objective()[n] for n in range(30)] == rows
    for other in (objective().at_epoch(1), objective(seed=1)):
        assert all(row["labels"] != again["labels"] for row, again in zip(rows, other, strict=True))


@pytest.mark.parametrize("isolate", [False, True])
def test_masking_after_pack_spares_the_padding(isolate):
    packed = texts(20, 7, 9).pack(16, isolate=isolate)
    ids, labels = stacked(packed, "input_ids"), stacked(packed.mask_tokens(1.0), "labels")
    assert (ids == PAD).any()
    assert (labels == np.where(ids < PAD, ids, -100)).all()


@given(st.lists(st.integers(0, 60), min_size=1, max_size=6), st.floats(0, 1), st.floats(1, 5))
def test_corrupted_spans_restore_the_text_and_have_t5s_counts(lengths, rate, mean_span):
    for row in texts(*lengths).corrupt_spans(rate, mean_span=mean_span):
        ids, spans = restored(row)
        assert bytes(ids).decode() == row["text"]
        hidden = min(max(round(len(ids) * rate), 1), len(ids) - 1) if ids else 0
        assert sum(spans) == hidden and 0 not in spans
        assert len(spans) == min(max(round(hidden / mean_span), 1), hidden, len(ids) - hidden)
        sentinels = np.flatnonzero(np.array(row["input_ids"]) >= SENTINEL)
        assert (np.diff(sentinels) > 1).all()


def test_every_placing_of_spans_is_equally_likely():
    rows = sds.from_rows([{"text": "abcdef"}] * 3000).tokenize("bytes").corrupt_spans(0.5, mean_span=1.5)
    placings = Counter(tuple(row["input_ids"]) for row in rows)
    assert len(placings) == 12  # Two of four gaps, times two ways to share three tokens.
    assert all(200 < count < 300 for count in placings.values())


def test_corrupting_packs_of_568_gives_t5s_512_and_114():
    packed = texts(700, 500).pack(568)
    rows = list(packed.corrupt_spans())
    assert [(len(row["input_ids"]), len(row["labels"])) for row in rows[:2]] == [(512, 114)] * 2
    assert [restored(row)[0] for row in rows] == [[id for id in row["input_ids"] if id != PAD] for row in packed]
    batch = next(iter(packed.corrupt_spans().batch(3)))
    assert set(batch) == {"input_ids", "attention_mask", "labels", "decoder_input_ids"}
    assert batch["attention_mask"].sum(1).tolist() == [len(row["input_ids"]) for row in rows]


def test_span_corruption_mixes_with_a_supervised_task():
    task = sds.from_rows([{"q": "a", "a": "b"}]).tokenize("bytes", "q", target="a", style="seq2seq")
    (batch,) = sds.mix({"task": task, "text": texts(30).corrupt_spans()}).batch(2)
    assert sorted(batch["labels"][:, 0].tolist()) == [98, SENTINEL]


def test_running_out_of_sentinels_is_counted():
    (row,), stats = run_counting(texts(3000).corrupt_spans())
    assert (len(restored(row)[1]), sum(restored(row)[1]), stats["rows_short_of_sentinels"]) == (100, 450, 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rows: rows.mask_tokens(), "Call tokenize before"),
        (lambda rows: rows.tokenize("bytes").mask_tokens(15), "from 0 to 1"),
        (lambda rows: rows.tokenize("bytes").mask_tokens(mask=1.0), "over 1"),
        (lambda rows: rows.tokenize("bytes").corrupt_spans(mean_span=0), "at least 1"),
        (lambda rows: rows.tokenize("bytes").mask_tokens().corrupt_spans(), "these rows have some"),
        (lambda rows: rows.tokenize("openai-community/gpt2").mask_tokens(), "no mask token"),
        (lambda rows: rows.tokenize("openai-community/gpt2").corrupt_spans(), "<extra_id_0>"),
    ],
)
def test_a_bad_objective_is_refused_when_built(build, message):
    with pytest.raises(StreamdsError, match=message):
        build(sds.from_rows([{"text": "a"}]))
