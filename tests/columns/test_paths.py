"""One path means one thing, whichever verb follows it and however the column is held."""

import pyarrow as pa
import pytest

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
