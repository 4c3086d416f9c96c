"""Spans vary with tuning. Batches and packs must not."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamds import Stream
from streamds.columns import arrays as cols
from streamds.columns.span import KEY, SourceInfo, Span
from streamds.recipe.counters import Counters
from streamds.recipe.traits import Tokens, Traits
from streamds.stages.provenance import task_totals, token_counts
from streamds.stages.styles import STYLES
from streamds.text import load_tokenizer

SOURCES = (SourceInfo("a", "memory", "1"), SourceInfo("b", "memory", "2"))
END = 257


class Recipe(Stream):
    """Gives the stage that a verb makes, in place of a stream."""

    _traits = None

    def __init__(self, traits):
        self._traits = traits

    def _then(self, stage):
        return stage


def span_of(rows, first=0, source=0):
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: cols.from_values([row.get(name, cols.ABSENT) for row in rows]) for name in names}
    return Span.of(columns, first + np.arange(len(rows)), 7, SOURCES, source)


def described(value):
    if isinstance(value, dict):
        return {name: described(field) for name, field in value.items()}
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous and value.flags.writeable
        return value.dtype.name, value.shape, value.tolist()
    return repr(value)


def assert_each_batch_is_its_own(stage, rows, size):
    bounds = np.append(np.arange(0, len(rows), size), len(rows))
    together = stage.assemble(span_of(rows), bounds, Counters())
    for batch, (start, stop) in zip(together, pairwise(bounds), strict=True):
        (alone,) = stage.assemble(span_of(rows[start:stop], start), np.array([0, stop - start]), Counters())
        assert described(batch) == described(alone)
        assert batch.rows == alone.rows == [("a", row) for row in range(start, stop)]


whole, halves = st.integers(0, 9), st.sampled_from([0.5, 2.0])
KINDS = [
    whole,
    halves,
    st.booleans(),
    whole | halves,
    st.sampled_from([1, 2**64 - 1]),
    st.sampled_from(["a", ""]) | whole,
    st.lists(whole, max_size=3),
    st.lists(st.none() | halves, max_size=2),
    st.lists(st.just("a"), max_size=2),
    st.lists(st.lists(whole, max_size=2), max_size=2),
    st.fixed_dictionaries({"n": st.none() | whole, "s": st.just("a")}),
    st.fixed_dictionaries({}, optional={"n": whole, "l": st.lists(whole, max_size=2)}),
    st.lists(whole, max_size=3).map(lambda values: np.array(values, np.uint8)),
]


@pytest.mark.parametrize("kind", range(len(KINDS)))
@settings(max_examples=30)
@given(data=st.data(), size=st.integers(1, 3))
def test_a_batch_depends_on_its_own_rows_alone(kind, data, size):
    row = st.fixed_dictionaries({"x": KINDS[kind]})
    row = data.draw(st.sampled_from([row, row | st.just({"x": None}), row | st.just({})]))
    rows = data.draw(st.lists(row, min_size=2, max_size=7))
    options = data.draw(st.sampled_from([{}, {"pad_values": {"x": -1}}, {"side": "left", "multiple_of": 2}]))
    assert_each_batch_is_its_own(Recipe(Traits(("x",))).batch(size, **options), rows, size)


def test_a_batch_has_a_mask_if_its_own_rows_all_have_ids():
    rows = [{"input_ids": [1]}, {"input_ids": [2, 3]}, {"input_ids": [4]}, {"x": 1}]
    assert_each_batch_is_its_own(Recipe(Traits(("input_ids", "x"))).batch(2, pad_values={"input_ids": 0}), rows, 2)


@given(
    tables=st.lists(st.lists(st.fixed_dictionaries({"n": st.none() | whole | halves}), max_size=3), min_size=2),
    size=st.integers(1, 3),
)
def test_a_batch_of_tables_depends_on_its_own_rows_alone(tables, size):
    stage = Recipe(Traits(("t",))).batch(size, table="t.n")
    assert_each_batch_is_its_own(stage, [{"t": table} for table in tables], size)


@given(
    lengths=st.lists(st.integers(0, 20), min_size=1, max_size=12),
    length=st.integers(1, 9),
    step=st.integers(1, 4),
    isolate=st.booleans(),
)
def test_cutting_is_the_same_however_rows_arrive(lengths, length, step, isolate):
    span = span_of([{"input_ids": [row + 1] * count} for row, count in enumerate(lengths)])
    stage = Recipe(Traits(("input_ids",))).pack(length, end_id=END, isolate=isolate)
    at_once = stage.cut(span, 0, True, Counters())

    parts, row, offset = [], 0, 0
    for stop in range(step, len(span) + step, step):
        cuts = stage.cut(span.slice(row, stop), offset, stop >= len(span), Counters())
        parts.append(cuts.span)
        if len(cuts.span):
            row, offset = row + int(cuts.rows[-1]), int(cuts.offsets[-1])
    assert (row, offset) == (len(span), 0)
    joined = Span.join(parts)
    assert joined.rows() == at_once.span.rows()
    assert joined.marks.tolist() == at_once.span.marks.tolist()
    assert len(set(joined.marks[:, KEY])) == len(joined)

    for done, (row, offset) in enumerate(zip(at_once.rows, at_once.offsets, strict=True), 1):
        rest = stage.cut(span.slice(int(row), len(span)), int(offset), True, Counters())
        assert rest.span.rows() == at_once.span.rows()[done:]


def test_totals_count_a_split_document_once_and_no_padding():
    documents = Span.join([span_of([{"input_ids": [1] * 9}]), span_of([{"input_ids": [2, 2]}] * 2, source=1)])
    packs = Recipe(Traits(("input_ids",))).pack(6, end_id=END).cut(documents, 0, True, Counters()).span
    assert token_counts(packs).tolist() == [6, 6, 4]
    assert np.array(task_totals(packs)).tolist() == [[1, 2], [10, 6]]
    assert np.array(task_totals(packs.slice(1, 2))).tolist() == [[0, 1], [4, 2]]
    beside_unpacked = Span.join([packs, documents.slice(0, 1)])
    assert np.array(task_totals(beside_unpacked)).tolist() == [[2, 2], [19, 6]]


def test_totals_count_labels_only_where_they_are_a_sequence_of_their_own():
    span = span_of([{"input_ids": [1, 2], "labels": [3, 4]}], source=1)
    tokenizer = load_tokenizer("bytes")
    assert task_totals(span, Tokens(tokenizer, "right", STYLES["seq2seq"]))[1].tolist() == [0, 4]
    assert task_totals(span, Tokens(tokenizer, "right", STYLES["causal"]))[1].tolist() == [0, 2]
    assert np.array(task_totals(span_of([{"text": "a"}]))).tolist() == [[1, 0], [0, 0]]
