import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamds as sds

PAD, END = 256, 257
FIELDS = ("name", "note", "price", "count")
LAYOUTS = {
    "records": lambda lines: {"t": lines},
    "record of lists": lambda lines: {"t": {field: [line[field] for line in lines] for field in FIELDS}},
    "parallel lists": lambda lines: {field: [line[field] for line in lines] for field in FIELDS},
}

cell = st.none() | st.text("ab", max_size=5)
numbers = {"price": st.none() | st.sampled_from([0.0, 1.5, 2]), "count": st.none() | st.integers(0, 9)}
tables = st.lists(st.lists(st.fixed_dictionaries({"name": cell, "note": cell, **numbers}), max_size=4), min_size=1)


def batches(stream):
    return list(sds.Loader(stream, format="numpy"))


def plain_collate(tables, lines, lengths, side):
    """The same batch, a cell at a time."""
    lines = lines or max(map(len, tables))
    made = {"line_mask": np.array([[line < len(table) for line in range(lines)] for table in tables], bool)}
    cells = [(row, line, record) for row, table in enumerate(tables) for line, record in enumerate(table)]
    for field in ("price", "count"):
        made[field], made[f"{field}_mask"] = np.zeros((len(tables), lines)), np.zeros((len(tables), lines), bool)
        for row, line, record in cells:
            if record[field] is not None:
                made[field][row, line], made[f"{field}_mask"][row, line] = record[field], True
    for field in ("name", "note"):
        ids = {(row, line): [*r[field].encode(), END] for row, line, r in cells if r[field] is not None}
        width = lengths.get(field) or max(map(len, ids.values()), default=0)
        made[f"{field}_ids"] = np.full((len(tables), lines, width), PAD)
        for place, own in ids.items():
            start = width - len(own) if side == "left" else 0
            made[f"{field}_ids"][place][start : start + len(own)] = own
        made[f"{field}_token_mask"] = made[f"{field}_ids"] != PAD
        made[f"{field}_mask"] = made[f"{field}_token_mask"] & made["line_mask"][:, :, None]
    return made


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25)
@given(
    tables=tables,
    lines=st.sampled_from([None, 5]),
    lengths=st.sampled_from([{}, {"name": 6, "note": 9}]),
    side=st.sampled_from(["right", "left"]),
)
def test_tables_match_a_plain_collate(layout, tables, lines, lengths, side):
    prefix = "" if layout == "parallel lists" else "t."
    stream = sds.from_rows(list(map(LAYOUTS[layout], tables)))
    stream = stream.tokenize("bytes", columns=[f"{prefix}name", f"{prefix}note"]).batch(
        3,
        table=[f"{prefix}price", f"{prefix}count"],
        lines=lines,
        length={prefix + field: length for field, length in lengths.items()},
        side=side,
    )
    for batch, start in zip(batches(stream), range(0, len(tables), 3), strict=True):
        expected = plain_collate(tables[start : start + 3], lines, lengths, side)
        assert {name: (value.shape, value.tolist()) for name, value in batch.items()} == {
            prefix + name: (value.shape, value.tolist()) for name, value in expected.items()
        }


def test_types_labels_and_texts_beside_a_table():
    rows = [{"title": "x", "label": 1, "t": [{"name": "a", "price": 0.5, "count": 2}]}]
    tokenized = sds.from_rows(rows).tokenize("bytes", columns=["title", "t.name"])
    (batch,) = batches(tokenized.batch(1, table=["t.price", "t.count"]))
    assert {name: (value.dtype.name, value.shape) for name, value in batch.items()} == {
        "title_ids": ("int64", (1, 2)),
        "title_mask": ("bool", (1, 2)),
        "t.name_ids": ("int64", (1, 1, 2)),
        "t.name_token_mask": ("bool", (1, 1, 2)),
        "t.name_mask": ("bool", (1, 1, 2)),
        "t.price": ("float32", (1, 1)),
        "t.price_mask": ("bool", (1, 1)),
        "t.count": ("int64", (1, 1)),
        "t.count_mask": ("bool", (1, 1)),
        "t.line_mask": ("bool", (1, 1)),
        "labels": ("int64", (1,)),
    }


def test_a_table_of_numbers_needs_no_tokenizer():
    rows = sds.from_rows([{"id": 0, "price": [1.5, None]}, {"id": 1, "price": None}])
    (batch,) = batches(rows.batch(2, table="price", pad_values={"price": -1}))
    assert {name: value.tolist() for name, value in batch.items()} == {
        "price": [[1.5, -1], [-1, -1]],
        "price_mask": [[True, False], [False, False]],
        "line_mask": [[True, True], [False, False]],
        "id": [0, 1],
    }


def test_fields_and_columns_that_no_row_of_a_batch_has_must_be_declared():
    rows = sds.from_rows([{"t": [{"a": 1}, {"a": 2, "b": 3}]}, {"t": [{"a": 4}]}])
    assert batches(rows.batch(2, table="t.b"))[0]["t.b_mask"].tolist() == [[False, True], [False, False]]
    with pytest.raises(sds.StreamdsError, match=r"row 1 .* no 'b'.*pad_values"):
        batches(rows.batch(1, table="t.b"))
    declared = rows.batch(1, table="t.b", pad_values={"t.b": -1})
    assert [batch["t.b"].tolist() for batch in batches(declared)] == [[[-1, 3]], [[-1]]]
    with pytest.raises(sds.StreamdsError, match="table needs a column 'prise'"):
        batches(rows.map(lambda row: {"price": [1]}).batch(1, table="prise"))


def test_too_many_lines_are_an_error_or_are_counted():
    tokenized = sds.from_rows([{"name": ["a", "bcd", "e"], "n": [1, 2, 3]}]).tokenize("bytes", columns=["name"])
    with pytest.raises(sds.StreamdsError, match=r"row 0 .* 3 items in 'name', more than the 2"):
        batches(tokenized.batch(1, table="n", lines=2))
    loader = sds.Loader(tokenized.batch(1, table="n", lines=2, length=3, too_long="truncate"), format="numpy")
    (batch,) = loader
    assert (batch["name_ids"].tolist(), batch["n"].tolist()) == ([[[97, END, PAD], [98, 99, 100]]], [[1, 2]])
    assert batch["line_mask"].tolist() == [[True, True]]
    assert loader.stats["truncated_values"] == 4


@pytest.mark.parametrize(
    ("row", "table", "message"),
    [
        ({"a": [1, 2], "b": [1]}, ["a", "b"], r"row 0 .* 2 lines in 'a' and 1 in 'b'"),
        ({"a": [1, "n/a"]}, "a", r"numbers in 'a', but row 0 .* 'n/a'"),
        ({"a": 1}, "a", "needs a list in 'a'"),
        ({"t": [{"price": 1}]}, "t", r"out of \['t.price'\]"),
        ({"t": [{"price": 1}]}, "t.prise", "Did you mean 'price'"),
    ],
)
def test_bad_tables(row, table, message):
    with pytest.raises(sds.StreamdsError, match=message):
        batches(sds.from_rows([row]).batch(1, table=table))
