"""One path means one thing, whichever verb follows it and however the column is held."""

import pyarrow as pa
import pytest

import streamds as sds
from streamds.columns import arrays
from streamds.columns.paths import follow, split


@pytest.mark.parametrize(
    ("path", "columns", "expected"),
    [
        ("a.b", ["a", "a.b"], ("a.b", [])),
        ("a.b.c", ["a", "a.b"], ("a", ["b", "c"])),
        ("meta.json.caption", ["meta.json"], ("meta.json", ["caption"])),
        ("a.b", ["c"], ("a.b", [])),
    ],
)
def test_a_path_starts_from_the_column_that_exists(path, columns, expected):
    assert split(path, columns) == expected


@pytest.mark.parametrize(
    ("values", "keys", "table", "expected", "gaps"),
    [
        ([{"en": "a"}, None, {"en": None}], ["en"], False, ["a", None, None], []),
        ([{"en": "a"}], ["fr"], False, [None], [(0, "fr")]),
        ([["a", "b"], None, ["c", "d"]], ["1"], False, ["b", None, "d"], []),
        ([["a", "b"], ["c"]], ["1"], False, ["b", None], [(1, "1")]),
        ([[{"n": 1}, None], [], None], ["n"], False, [[1, None], [], None], []),
        ([[{"n": 1}, {"n": 2}]], ["1", "n"], False, [2], []),
        ([[{"n": 1}, {"n": 2}]], ["1", "n"], True, [2], []),
        ([[[1, 2], [3, 4]]], ["0"], False, [[1, 2]], []),
        ([[[1, 2], [3, 4]]], ["0"], True, [[1, 3]], []),
        ([[[1, 2], [3]]], ["1"], True, [[2, None]], [(0, "1")]),
        ([[{"0": 1}, {"0": 2}]], ["0"], True, [[1, 2]], []),
        ([[1, 2]], ["price"], True, [[None, None]], [(0, "price"), (0, "price")]),
    ],
)
def test_arrow_and_python_values_lead_to_the_same(values, keys, table, expected, gaps):
    for column in (pa.array(values), pa.array(values[:1] + values)[1:], arrays.object_column(values)):
        found = follow(column, keys, table=table)
        assert arrays.with_nulls(found.values) == expected
        assert [(gap.row, gap.key) for gap in found.gaps] == gaps


def test_a_map_is_followed_by_its_keys():
    column = pa.array([[("en", "a")], [("fr", "b")], None], pa.map_(pa.string(), pa.string()))
    assert arrays.with_nulls(follow(column, ["en"]).values) == ["a", None, None]


def test_a_type_rules_a_path_out_before_any_row_is_read():
    column = pa.nulls(0, pa.list_(pa.struct({"name": pa.string()})))
    assert follow(column, ["name"]).ruled_out is None
    assert "'name'" in follow(column, ["nmae"]).ruled_out
    assert "a string has no field 'x'" in follow(column, ["name", "x"]).ruled_out


SHAPES = {
    "t.en": lambda value: {"t": {"en": value}},
    "a.b": lambda value: {"a.b": value, "a": {"b": None}},
    "meta.json.caption": lambda value: {"meta.json": {"caption": value}},
    "answers.1": lambda value: {"answers": [None, value]},
    "turns.0.content": lambda value: {"turns": [{"content": value}]},
    "doc.parts.0": lambda value: {"doc": {"parts": [value]}},
}


def held(rows, as_objects):
    """One more row, in which every column is a number, keeps Arrow from giving the columns a type."""
    return sds.from_rows([*rows, dict.fromkeys(rows[0], 0)])[:-1] if as_objects else sds.from_rows(rows)


@pytest.mark.parametrize("as_objects", [False, True])
@pytest.mark.parametrize("path", SHAPES)
def test_all_verbs_find_the_same_text(path, as_objects):
    texts = ["a", "bc", "a"]
    ds, ids = held([SHAPES[path](text) for text in texts], as_objects), [[*text.encode(), 257] for text in texts]
    assert list(ds.column(path)) == texts
    assert list(ds.tokenize("bytes", path).column("input_ids")) == ids
    assert list(ds.tokenize("bytes", columns=[path]).column(f"{path}_ids")) == ids
    assert [len(batch) for batch in ds.batch(3, group_by=path, collate=list)] == [2, 1]


@pytest.mark.parametrize("as_objects", [False, True])
@pytest.mark.parametrize(
    ("path", "row"),
    [
        ("lines.x", lambda cells: {"lines": [{"x": cell} for cell in cells]}),
        ("lines.x", lambda cells: {"lines": {"x": cells}}),
        ("order.json.lines.x", lambda cells: {"order.json": {"lines": [{"x": cell} for cell in cells]}}),
        ("lines.x.1", lambda cells: {"lines": [{"x": [None, cell]} for cell in cells]}),
    ],
)
def test_all_verbs_find_the_same_lines(path, row, as_objects):
    words, numbers = held([row(["a", "b"])], as_objects), held([row([3, 4])], as_objects)
    assert list(words.column(path)) == [["a", "b"]]
    assert words.tokenize("bytes", columns=[path])[0][f"{path}_ids"] == [[97, 257], [98, 257]]
    assert next(iter(numbers.batch(1, table=path)))[path].tolist() == [[3, 4]]


@pytest.mark.parametrize(
    "use",
    [
        lambda ds: ds.column("t.eng"),
        lambda ds: ds.tokenize("bytes", "t.eng"),
        lambda ds: ds.tokenize("bytes", columns=["t.eng"]),
        lambda ds: ds.batch(1, group_by="t.eng"),
        lambda ds: ds.batch(1, table="t.eng"),
    ],
)
def test_all_verbs_suggest_the_field_that_was_meant(use):
    with pytest.raises(sds.StreamdsError, match=r"'t\.eng'.*'en'"):
        list(use(sds.from_rows([{"t": {"en": "a"}}])))
