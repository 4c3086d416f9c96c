import datetime as dt
import json

import pyarrow as pa
import pytest

import streamds as sds
from streamds.errors import StreamdsError
from streamds.sources import open_split
from tests.ingest.converting import jsonl, rows_of, run
from tests.ingest.readers.reading import exactly, write


def test_choosing_renaming_and_typing(raw, dest):
    write(raw, {"a.csv": "zip,score,note,day,unused\n12,1,x,2020-01-02,0\n34,,y,,0\n"})
    types = {"zip": str, "points": "float32", "day": "date"}
    run(raw, dest, columns=["points", "zip", "day"], rename={"score": "points"}, types=types)
    assert open_split(dest).schema == pa.schema({"points": pa.float32(), "zip": pa.string(), "day": pa.date32()})
    assert rows_of(dest) == [
        {"points": 1.0, "zip": "12", "day": dt.date(2020, 1, 2)},
        {"points": None, "zip": "34", "day": None},
    ]


def test_columns_can_swap_names(dest):
    run([{"a": 1, "b": 2}], dest, rename={"a": "b", "b": "a"}, types={"a": "string"})
    assert rows_of(dest) == [{"b": 1, "a": "2"}]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([1, 2.5, "3", None], "float", [1.0, 2.5, 3.0, None]),
        ([1, 1.0, "a", [1], True], "string", ["1", "1.0", "a", "[1]", "true"]),
        ([[1, 2], []], "list<int16>", [[1, 2], []]),
        (["[1, 2]", ""], "list<int32>", [[1, 2], None]),
        ([0, 1], bool, [False, True]),
    ],
)
def test_casts(dest, values, kind, expected):
    run([{"x": value} for value in values], dest, types={"x": kind})
    assert exactly(rows_of(dest)) == exactly([{"x": value} for value in expected])


@pytest.mark.parametrize(
    ("bad", "kind"), [(1.5, "int"), (300, "int8"), ("x", "float"), (2, "bool"), (1e300, "float32"), ([1], "int")]
)
def test_a_cast_that_would_change_a_value_names_its_line(raw, dest, bad, kind):
    source = jsonl(raw / "a.jsonl", [{"x": 1}] * 6 + [{"x": bad}, {"x": 0}])
    with pytest.raises(StreamdsError, match=r"a\.jsonl, line 7: in column 'x', .* cannot be made"):
        run(source, dest, types={"x": kind})
    assert run(source, dest, types={"x": kind}, rejects=raw / "bad").rows_written == 7
    assert json.loads((raw / "bad").read_text())["line"] == 7


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"columns": ["txet"]}, "no column 'txet'. Did you mean 'text'"),
        ({"rename": {"txet": "a"}}, "no column 'txet'"),
        ({"labels": ["txet"]}, "no column 'txet'"),
        ({"rename": {"id": "text"}}, "a column 'text' already"),
        ({"types": {"id": "itn32"}}, "Did you mean 'int32'"),
        ({"labels": {"id": ["a", "a"]}}, "each of them once"),
        ({"labels": {"id": ["only"]}}, "line 1: in column 'id', 1 is no class"),
        ({"labels": {"text": ["yes", "no"]}}, "'a' is none of the label's names"),
        ({"seperator": ";"}, "no option 'seperator'"),
        ({"shard_size": "big"}, "shard_size must be a size"),
        ({"mode": "update"}, "mode must be one of"),
        ({"split": ""}, "split's name"),
    ],
)
def test_refusals_leave_nothing(raw, dest, options, words):
    with pytest.raises(StreamdsError, match=words):
        run(jsonl(raw / "a.jsonl", [{"id": 1, "text": "a"}]), dest, **options)
    assert not dest.exists()


def test_label_names_for_numbers_words_and_lists(dest):
    rows = [{"n": 1, "word": "yes", "tags": ["B", "O"]}, {"n": -1, "word": None, "tags": []}]
    run(rows, dest, labels={"n": ["a", "b"], "word": ["no", "yes"], "tags": ["O", "B"]})
    assert rows_of(dest) == [{"n": 1, "word": 1, "tags": [1, 0]}, {"n": -1, "word": None, "tags": []}]
    assert open_split(dest).label_names["tags"] == ("O", "B")


def test_labels_are_found_in_lists_that_some_rows_lack(dest):
    run([{"tags": ["b", "a"]}, {"tags": []}, {}], dest, labels=["tags"])
    assert rows_of(dest) == [{"tags": [1, 0]}, {"tags": []}, {"tags": None}]


@pytest.mark.parametrize("shuffle", [False, True])
def test_classes_from_python_are_numbered_by_name_whatever_the_order_of_rows(dest, shuffle):
    rows = [{"id": n, "kind": "oak", "tags": ["y"]} for n in range(4200)] + [{"id": 4200, "kind": "ash", "tags": ["x"]}]
    run(iter(rows), dest, labels=["kind", "tags"], shuffle=shuffle)
    run([{"id": 4201, "kind": "alder", "tags": None}], dest, labels=["kind"], mode="append")
    assert open_split(dest).label_names == {"kind": ("ash", "oak", "alder"), "tags": ("x", "y")}
    stored = [(row["kind"], row["tags"]) for row in sorted(rows_of(dest), key=lambda row: row["id"])]
    assert stored == [(1, [1])] * 4200 + [(0, [0]), (2, None)]


def test_whole_numbers_among_fractions_stay_whole_in_prompts_and_floats_in_batches(raw):
    write(raw, {"1.csv": "id,sum,score\n0,7,5.0\n1,-2,4.0\n", "2.csv": "id,sum,score\n2,0.25,0.5\n3,1.5,1.5\n"})
    rows = sds.open(raw).rename(sum="total")
    assert list(rows.prompt(text="{{ total }} {{ score }}")["text"]) == ["7 5.0", "-2 4.0", "0.25 0.5", "1.5 1.5"]
    shots = "{% for each in examples %}{{ each.total }} {% endfor %}"
    assert set(rows.prompt(text=shots, examples=rows, shots=3)[3]["text"].split()) == {"7", "-2", "0.25"}
    assert len({batch["total"].dtype for batch in rows.prompt(text="{{ total }}").batch(2)}) == 1


def test_found_labels_are_shared_by_splits_and_keep_their_numbers(raw, dest):
    write(raw, {"train.csv": "kind,id\ndog,1\ncat,2\n", "test.csv": "kind,id\neel,3\n"})
    run(raw, dest, labels=["kind"])
    assert [row["kind"] for row in rows_of(dest) + rows_of(dest, split="test")] == [1, 0, 2]
    write(raw, {"train2.csv": "kind,id\nant,4\n"})
    assert run(raw, dest, labels=["kind"], mode="sync").files_converted == 1
    run([{"kind": "dog", "id": 5}], dest, mode="append")
    assert [row["kind"] for row in rows_of(dest)] == [1, 0, 3, 1]
    assert open_split(dest).label_names == {"kind": ("cat", "dog", "eel", "ant")}


def test_class_folders_keep_their_numbers_when_a_class_is_added(raw, dest):
    write(raw, {"cat/1.png": "c", "dog/1.png": "d"})
    run(raw, dest)
    write(raw, {"ant/1.png": "a"})
    run(raw, dest, mode="sync")
    names = open_split(dest).label_names["label"]
    assert names == ("cat", "dog", "ant")
    assert [names[row["label"]] for row in rows_of(dest)] == ["ant", "cat", "dog"]


def test_sources_that_number_their_classes_differently_are_reconciled(dest):
    def table(names):
        features = {"y": {"_type": "ClassLabel", "names": names}}
        return pa.table({"y": [0, 1, -1]}, metadata={"huggingface": json.dumps({"info": {"features": features}})})

    run(table(["a", "b"]), dest)
    run(table(["c", "a"]), dest, mode="append")
    assert [row["y"] for row in rows_of(dest)] == [0, 1, -1, 2, 0, -1]
    assert open_split(dest).label_names == {"y": ("a", "b", "c")}
