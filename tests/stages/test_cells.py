import pytest

import streamds as sds
from streamds import StreamdsError
from tests.stages.counting import run_counting

TABLES = [[("ab", "wxyz"), ("abcd", None)], [], None, [("", "w")]]
NAMES = [[[97, 98, 257], [97, 98, 257]], [], [], [[257]]]
NOTES = [[[119, 120, 121, 257], []], [], [], [[119, 257]]]


def laid_out(line):
    return [{"lines": table and [line(*cells) for cells in table]} for table in TABLES]


@pytest.mark.parametrize(
    ("rows", "name", "note"),
    [
        (laid_out(lambda name, note: {"name": name, "note": note}), "lines.name", "lines.note"),
        (laid_out(lambda name, note: {"name": name} | ({"note": note} if note else {})), "lines.name", "lines.note"),
        (laid_out(lambda name, note: [name, note] if note else [name]), "lines.0", "lines.1"),
        (
            [{"name": t and [name for name, _ in t], "note": t and [note for _, note in t]} for t in TABLES],
            "name",
            "note",
        ),
    ],
    ids=["records", "records whose keys vary", "lists of cells", "parallel lists"],
)
def test_each_cell_gets_ids_cut_to_its_columns_length(rows, name, note):
    tokenized = sds.from_rows(rows).tokenize("bytes", columns={name: 3, note: 4})
    made, stats = run_counting(tokenized)
    assert [row[f"{name}_ids"] for row in made] == NAMES
    assert [row[f"{note}_ids"] for row in made] == NOTES
    assert (stats["truncated_rows"], stats["truncated_tokens"], stats["null_cells"]) == (1, 3, 1)
    assert [tokenized[n] for n in range(len(rows))] == made


def test_plain_texts_and_tables_go_in_one_call():
    rows = sds.from_rows([{"text": "t", "title": "xyz", "doc": {"cells": ["a"]}}])
    (row,) = rows.tokenize("bytes", "text", columns=["title", "doc.cells"], max_length=3, truncation_side="left")
    assert (row["input_ids"], row["title_ids"], row["doc.cells_ids"]) == ([116, 257], [121, 122, 257], [[97, 257]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["line.name"]}, "Did you mean 'lines'"),
        ({"columns": ["lines.nam"]}, "Did you mean 'name'"),
        ({"columns": ["lines.price"]}, "row 1 .* has 2.5"),
        ({"columns": {"lines.name": 1}}, "no room"),
        ({"columns": {"lines.name": 2}, "truncation": "error"}, "row 1 .* has 3 tokens"),
    ],
)
def test_a_bad_column_is_explained(options, message):
    rows = [{"lines": []}, {"lines": [{"name": "ab", "price": 2.5}]}]
    with pytest.raises(StreamdsError, match=message):
        list(sds.from_rows(rows).tokenize("bytes", **options))
