"""No value and no type is changed on the way in or out."""

import csv
import datetime as dt
import gzip
import io
import json
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamds.errors import StreamdsError
from streamds.ingest import exporting
from streamds.sources import open_split
from streamds.tables.frames import stored_rows
from tests.ingest.converting import jsonl, numbered, rows_of, run
from tests.ingest.readers.reading import exactly

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
keys = st.sampled_from(["a", "b", "é"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=4)
tables = st.lists(st.dictionaries(keys, values, min_size=1), min_size=2, max_size=12)


def export(dataset, dest, format=None, raw=False, overwrite=False):
    return exporting.export(stored_rows(open_split(dataset)), dest, format, raw, overwrite, None)


def exported(dataset, format="jsonl", **options):
    export(dataset, file := io.BytesIO(), format, **options)
    return file.getvalue().decode()


def read_back(dataset):
    return [json.loads(line) for line in exported(dataset).split("\n")[:-1]]


@settings(max_examples=30)
@given(tables, st.sampled_from([None, 40]), st.booleans())
def test_any_json_rows_come_back(rows, shard_size, from_file):
    with tempfile.TemporaryDirectory() as folder:
        source = jsonl(Path(folder, "rows.jsonl"), rows) if from_file else iter(rows)
        run(source, dest := f"{folder}/out", shard_size=shard_size, block_rows=3)
        assert exactly(rows_of(dest)) == exactly(read_back(dest)) == exactly(rows)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_field_may_change_its_type_late(raw, dest, order, shuffle):
    late = ["text", 3, [], [1, "a", None], {"k": 1}]
    rows = [{"id": n, "x": x} for n, x in enumerate([None] * 20_000 + late)] + [{"id": 30_000, "x": 1, "new": True}]
    run(jsonl(raw / "a.jsonl", rows[::order]), dest, shard_size="100KiB", shuffle=shuffle)
    found = sorted(rows_of(dest), key=lambda row: row["id"] * order) if shuffle else rows_of(dest)
    assert exactly(found) == exactly(rows[::order])


def test_awkward_numbers_survive_convert_and_export(raw, dest):
    awkward = [2**53 + 1, None, 2**64 - 1, 2**70, 1.0, -0.0, True, "007", "2020-01-02"]
    rows = [{"mixed": value, "id": 2**53 + 1 if value else None, "hash": 2**64 - 1, "one": 1.0} for value in awkward]
    run(jsonl(raw / "a.jsonl", rows), dest)
    assert exactly(rows_of(dest)) == exactly(read_back(dest)) == exactly(rows)
    export(dest, raw / "a.parquet")
    table = pq.read_table(raw / "a.parquet").to_pylist()
    assert exactly([row | {"mixed": row["mixed"] and json.loads(row["mixed"])} for row in table]) == exactly(rows)
    run(raw / "a.parquet", dest, mode="overwrite")
    assert exactly(rows_of(dest)) == exactly(rows)


def test_a_row_of_nulls_survives_csv(raw, dest):
    run(rows := [{"a": 1, "b": 2}, {"a": None, "b": None}], dest)
    export(dest, raw / "a.csv")
    run(raw / "a.csv", dest, mode="overwrite")
    assert rows_of(dest) == rows


def test_files_without_rows_keep_their_columns(raw, tmp_path):
    (raw / "a.csv").write_text("id,text\n")
    pq.write_table(pa.schema({"id": pa.int8(), "text": pa.string()}).empty_table(), raw / "a.parquet")
    for name in ("a.csv", "a.parquet"):
        summary = run(raw / name, tmp_path / name, rename={"text": "body"}, types={"id": "int32"})
        assert open_split(tmp_path / name).schema == pa.schema({"id": pa.int32(), "body": pa.string()})
        assert summary.notes == [f"{name}: gave no rows"]
    with pytest.raises(StreamdsError, match="no column 'other'"):
        run(raw / "a.csv", tmp_path / "c", columns=["other"])


def test_cells_that_look_like_something_else(raw, dest):
    cells = ["NA", "null", "007", "", "two\nlines", "x" * 2**20, '"quoted"', " padded "]
    with open(raw / "a.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["id", "text"], *enumerate(cells)])
    run(raw / "a.csv", dest)
    expected = [{"id": number, "text": text} for number, text in enumerate(cells)]
    assert rows_of(dest) == expected
    export(dest, raw / "b.csv")
    run(raw / "b.csv", dest, mode="overwrite")
    assert rows_of(dest) == expected


def test_a_row_larger_than_block_and_shard(raw, dest):
    rows = [{"text": "a"}, {"text": "b" * 300_000}, {"text": "c"}]
    run(jsonl(raw / "a.jsonl", rows), dest, block_size=1000, shard_size=5000)
    assert rows_of(dest) == rows


def test_python_values_keep_their_types(dest):
    row = {"b": b"\0", "day": dt.date(2020, 1, 2), "d": Decimal("1.10"), "a": np.ones((2, 1), np.float16), "t": [1]}
    run([row], dest)
    assert exactly(rows_of(dest)) == exactly([row])


def test_formulas_stay_text_unless_raw(dest, caplog):
    texts = ["=1+1", "+cmd", "-a", "@SUM(A1)", "\t=1", " =1", "-5", "a;=1", "plain"]
    run([{"=name": text, "n": -1} for text in texts], dest)
    safe = list(csv.reader(io.StringIO(exported(dest, "csv"))))
    assert [row[0] for row in safe] == ["'=name", *(f"'{text}" for text in texts[:6]), *texts[6:]]
    assert {row[1] for row in safe[1:]} == {"-1"}
    assert '"a;=1"' in exported(dest, "csv") and "runs them (--raw leaves them): 7" in caplog.text
    assert [row[0] for row in csv.reader(io.StringIO(exported(dest, "csv", raw=True)))] == ["=name", *texts]


def test_text_exports_say_what_they_had_to_respell(dest, caplog):
    run([{"b": b"hi", "day": dt.date(2020, 1, 2), "list": [1.0], "flag": True, "none": None, "empty": ""}], dest)
    assert exported(dest, "tsv") == 'b\tday\tlist\tflag\tnone\tempty\naGk=\t2020-01-02\t[1.0]\ttrue\t\t""\n'
    assert "base64" in caplog.text and "date" in caplog.text


def test_parquet_keeps_labels_and_optional_columns(raw, dest, tmp_path, caplog):
    run([{"label": "b", "note": "hi"}, {"label": "a"}], dest, labels=["label"])
    export(dest, raw / "a.parquet")
    assert pq.read_schema(raw / "a.parquet").types == [pa.int64(), pa.string()]
    assert "Missing keys written as null: 1" in caplog.text
    run(raw / "a.parquet", tmp_path / "again")
    assert rows_of(tmp_path / "again") == [{"label": 1, "note": "hi"}, {"label": 0, "note": None}]
    assert open_split(tmp_path / "again").label_names == {"label": ("a", "b")}


def test_export_compresses_and_never_leaves_half_a_file(raw, dest):
    run(numbered(0, 10), dest)
    assert export(dest, raw / "a.jsonl.gz") == 10
    written = (raw / "a.jsonl.gz").read_bytes()
    assert gzip.decompress(written).decode() == exported(dest)
    with pytest.raises(StreamdsError, match="overwrite=True"):
        export(dest, raw / "a.jsonl.gz")
    with pytest.raises(StreamdsError, match="tells no format"):
        export(dest, raw / "a.xlsx")
    next((dest / "shards").iterdir()).unlink()
    with pytest.raises(StreamdsError):
        export(dest, raw / "a.jsonl.gz", overwrite=True)
    assert [path.read_bytes() for path in raw.iterdir()] == [written]


def test_a_given_type_drops_no_part_of_a_value(dest):
    with pytest.raises(StreamdsError, match=r"Row 1 .* cannot be made date"):
        run([{"a": dt.datetime(2020, 1, 2)}, {"a": dt.datetime(2020, 1, 2, 10)}], dest, types={"a": "date"})
    run([{"a": value} for value in (b"x", 1, dt.date(2020, 1, 2), np.arange(2000))], dest, types={"a": "string"})
    assert [row["a"] for row in rows_of(dest)] == ["x", "1", "2020-01-02", json.dumps(list(range(2000)))]


def test_arrays_are_exported_to_parquet_as_lists(raw, dest):
    run([{"a": np.ones(2, np.float32)}], dest)
    export(dest, raw / "a.parquet")
    assert pq.read_table(raw / "a.parquet").to_pylist() == [{"a": [1.0, 1.0]}]


def test_a_rejected_line_shows_the_bytes_that_are_no_text(raw, dest, tmp_path):
    (raw / "a.jsonl").write_bytes(b'{"a": "\xe9"}\n{"a": "\xe9\x81"}\n')
    run(raw, dest, encoding="cp1252", rejects=tmp_path / "bad")
    assert rows_of(dest) == [{"a": "é"}]
    assert json.loads((tmp_path / "bad").read_text())["text"] == '{"a": "é\\x81"}'
