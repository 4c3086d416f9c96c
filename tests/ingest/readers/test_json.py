import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamds.errors import StreamdsError
from tests.ingest.readers.reading import exactly, read

ROWS = [{"id": 1, "text": 'é "[{,\\'}, {"id": 2, "text": "b"}]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def document(tmp_path):
    def document(text, name="data.json", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(tmp_path / name, **options)

    return document


ANY_NAME = {
    "lines": lines(ROWS),
    "crlf and blanks": "\n" + lines(ROWS).replace("\n", "\r\n \r\n"),
    "cr": lines(ROWS).replace("\n", "\r"),
    "bom on each line": "".join("\ufeff" + lines([row]) for row in ROWS),
    "utf-16": lines(ROWS).encode("utf-16"),
    "gzip": gzip.compress(lines(ROWS).encode()),
    "array": json.dumps(ROWS),
    "indented array": "\ufeff" + json.dumps(ROWS, indent=2) + "\n\n",
    "array, a row a line": "[\n" + lines(ROWS).replace("\n", ",\n") + "]",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "objects end to end": "".join(map(json.dumps, ROWS)),
}
ONE_OBJECT = {
    "under data": {"version": [1], "authors": [{"name": "x"}], "data": ROWS, "after": {"data": []}},
    "under any key": {"questions": ROWS},
    "lists": {name: [row[name] for row in ROWS] for name in ROWS[0]},
    "pandas columns": {name: {str(index): row[name] for index, row in enumerate(ROWS)} for name in ROWS[0]},
    "pandas split": {"columns": list(ROWS[0]), "index": [0, 1], "data": [list(row.values()) for row in ROWS]},
}


@pytest.mark.parametrize("shard_size", [None, 1])
@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize("layout", ANY_NAME)
def test_contents_decide_the_layout(document, layout, name, shard_size):
    assert document(ANY_NAME[layout], name, shard_size=shard_size).rows == ROWS


@pytest.mark.parametrize("shard_size", [None, 1])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", ONE_OBJECT)
def test_one_object_may_hold_the_table(document, layout, indent, shard_size):
    result = document(json.dumps(ONE_OBJECT[layout], indent=indent), shard_size=shard_size)
    assert result.rows == ROWS
    assert result.notes


@pytest.mark.parametrize(
    "text, name, rows",
    [
        ('{"a": {"x": 1}, "b": {"x": 2}}', "data.json", [{"key": "a", "x": 1}, {"key": "b", "x": 2}]),
        ('{"a": 1, "b": [2]}', "data.json", [{"a": 1, "b": [2]}]),
        ('{"messages": [{"role": "user"}]}\n', "data.jsonl", [{"messages": [{"role": "user"}]}]),
        ('["a", "b"]', "data.json", [{"text": "a"}, {"text": "b"}]),
        ("[1, 2]\n[3]\n", "data.jsonl", [{"value": [1, 2]}, {"value": [3]}]),
        ("[]", "data.json", []),
        ('{"data": []}', "data.json", []),
        ("", "data.json", []),
    ],
)
def test_other_shapes(document, text, name, rows):
    assert document(text, name).rows == rows


def test_several_lists_need_an_option(document):
    text = json.dumps({"train": ROWS, "test": ROWS[:1]})
    with pytest.raises(StreamdsError, match=r"'train', 'test'.*--field"):
        document(text)
    with pytest.raises(StreamdsError, match="Did you mean 'test'"):
        document(text, field="tests")
    assert document(text, field="test").rows == ROWS[:1]


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_rows_does_not_matter(document, order):
    late = ["text", 1, [], [1, "a", None], {"b": 1, "a": 2}, {"a": 1, "b": 2}]
    rows = [{"v": None}] * 20_000 + [{"v": value} for value in late] + [{}, {"v": 1, "new": 2}]
    assert exactly(document(lines(rows[::order]), shard_size=50_000).rows) == exactly(rows[::order])


@pytest.mark.parametrize("first", [1, 1.5, "a", True, None])
@pytest.mark.parametrize("value", [2**53 + 1, 2**64 - 1, 2**70, 1, 1.0, -0.0, True, "12", "2020-01-02", float("nan")])
def test_values_keep_their_types(document, first, value):
    rows = [{"v": first}, {"v": value}]
    assert exactly(document(lines(rows)).rows) == exactly(rows)


@pytest.mark.parametrize("shard_size", [None, 1])
@pytest.mark.parametrize(
    "row, reason",
    [
        (b'{"a": 1', "ends too soon"),
        (b'{"a": 1,}', "comma after the last"),
        (b"// note", "comment"),
        (b"7", "must be a dict"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'{"a": "\\ud800"}', "surrogate"),
        (b'{"a": 1e999}', "too large"),
        pytest.param(b'{"a": ' + b"[" * 5000 + b"]" * 5000 + b"}", "nested", id="deep"),
    ],
)
def test_a_bad_line_is_named(document, row, reason, shard_size):
    text = '{"a": "éé"}\n\n'.encode() + row + b'\n{"a": 4}\n'
    with pytest.raises(StreamdsError, match=f"data.json, line 3: .*{reason}"):
        document(text, shard_size=shard_size)
    result = document(text, strict=False, shard_size=shard_size)
    assert (result.rows, result.lines, result.bad) == ([{"a": "éé"}, {"a": 4}], [1, 4], [3])


@pytest.mark.parametrize("first", ['{"a": 1', '{"a":', "[1,"])
@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
def test_a_broken_first_line_costs_only_itself(document, first, name):
    result = document(first + "\n" + lines(ROWS), name, strict=False)
    assert (result.rows, result.bad) == (ROWS, [1])


def test_a_bad_row_of_an_array_is_named(document):
    result = document('{\n"data": [\n{"a": 1},\n{\n"a": oops},\n{"a": 3}\n]}', strict=False, shard_size=1)
    assert (result.lines, result.bad) == ([3, 6], [5])


@pytest.mark.parametrize("whole", [json.dumps([{"a": [1]}, {"a": [2]}]), json.dumps({"data": [{"a": [1]}, {"a": 2}]})])
def test_a_document_cut_short_anywhere_is_refused(document, whole):
    for size in range(1, len(whole)):
        with pytest.raises(StreamdsError):
            document(whole[:size])


@pytest.mark.parametrize("dump", [lines, json.dumps])
def test_limits(document, dump):
    rows = [{"a": "x"}, {"a": "x" * 5000}]
    with pytest.raises(StreamdsError, match=f"line {2 if dump is lines else 1}: .*--max-row-size"):
        document(dump(rows), max_row_size="2KiB", shard_size=10)
    assert document(dump(rows), max_row_size="8KiB").rows == rows
    deep = [{"a": json.loads("[" * 200 + "]" * 200)}] * 2
    assert document(dump(deep)).rows == deep
    with pytest.raises(StreamdsError, match="different keys"):
        document(dump([{f"key{number}": 1} for number in range(3000)]))


def test_a_large_plain_file_is_read_in_parts_that_carry_no_data(document):
    rows = [{"id": number, "text": "x" * (number % 300)} for number in range(1000)]
    result = document(lines(rows), shard_size=100)
    assert (result.rows, result.lines) == (rows, list(range(1, 1001)))
    assert result.pieces > 10


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)
DUMPS = [lines, json.dumps, lambda rows: json.dumps({"data": rows}, indent=1)]


@given(
    st.lists(st.dictionaries(st.sampled_from(["a", "b c", 'é"', ""]), VALUES), min_size=2, max_size=6),
    st.sampled_from(DUMPS),
    st.sampled_from([None, 1]),
)
def test_round_trip(tmp_path_factory, rows, dump, shard_size):
    path = tmp_path_factory.getbasetemp() / "round.json"
    path.write_bytes(dump(rows).encode())
    assert exactly(read(path, shard_size=shard_size).rows) == exactly(rows)


VALUES = ["1.0", "1e2", "-0", str(2**63), '"1"', "true", "null", "NaN", "[1]", '"\\u0000\\ud83d\\ude00\\/"']


@pytest.mark.parametrize("first", ["1", '"x"', "true"])
def test_the_first_rows_types_change_no_later_value(document, first):
    for second in [*(f'{{"a": {value}}}' for value in VALUES), "{}", '{"a": 1, "a": 2}', f'{{"a": {first}, "b": 1}}']:
        text = f'{{"a": {first}}}\n{second}\n'
        assert exactly(document(text).rows) == exactly(map(json.loads, text.splitlines())), second


@pytest.mark.parametrize(
    "bad", [b"null", b'{"a": "y"}\0z', b'{"a": "\\udc00"}', b'{"a": "\xed\xa0\x80"}', b'{"a": "\t"}', b'{"a": "y",}']
)
def test_a_bad_line_among_flat_rows(document, bad):
    result = document(b'{"a": "x"}\n' * 2 + bad + b"\n", strict=False, encoding="utf-8")
    assert (result.rows, result.bad) == ([{"a": "x"}] * 2, [3])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", ["\n", ""])
def test_a_line_that_is_too_long_can_be_set_aside(document, pack, end):
    rows = [{"a": "x" * size} for size in (1, 9000, 2, 9000, 30_000, 3, 9000)]
    result = document(pack((lines(rows)[:-1] + end).encode()), strict=False, max_row_size=1000, shard_size=100)
    assert (result.lines, result.bad) == ([1, 3, 6], [2, 4, 5, 7])
    assert result.rows == [{"a": "x"}, {"a": "xx"}, {"a": "xxx"}]


def test_a_file_that_is_one_row_can_be_kept_whole(document):
    row = {"id": 1, "messages": [{"role": "user"}]}
    with pytest.raises(StreamdsError, match=r"'messages'.*--field.*--format jsonl"):
        document(json.dumps(row, indent=1))
    assert document(json.dumps(row, indent=1), format="jsonl").rows == [row]
