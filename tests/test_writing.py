import io
import json

import pytest

import streamds as sds
from tests.ingest.converting import files_of, jsonl, numbered


def refused(words, function, *arguments):
    with pytest.raises(sds.StreamdsError, match=words):
        function(*arguments)


def test_convert_returns_the_dataset_and_tells_what_it_assumed(tmp_path, caplog):
    jsonl(tmp_path / "raw/dev.jsonl", numbered(0, 2))
    jsonl(tmp_path / "raw/train.jsonl", numbered(0, 3))
    (tmp_path / "raw/README.md").write_text("About")
    assert list(sds.convert(tmp_path / "raw", tmp_path / "out")) == numbered(0, 3)
    assert "README.md" in caplog.text
    assert list(sds.convert(numbered(5, 6), tmp_path / "out", split="extra")) == numbered(5, 6)


def test_a_writer_commits_only_on_a_clean_exit(tmp_path):
    with sds.Writer(tmp_path, shard_size=500) as writer:
        for row in numbered(0, 100):
            writer.write(row)
        refused("no dataset", sds.open, tmp_path)
    assert list(writer.dataset) == numbered(0, 100)
    before = files_of(tmp_path)
    with pytest.raises(ZeroDivisionError), sds.Writer(tmp_path, mode="append", shard_size="20KB") as writer:
        for number in range(5000, -1, -1):
            writer.write({"id": 1 // number})
    assert files_of(tmp_path) == before


def test_a_writer_used_wrongly(tmp_path):
    writer = sds.Writer(tmp_path)
    refused("inside its block", writer.write, {})
    with writer:
        refused("no dataset until", lambda: writer.dataset)
    assert len(writer.dataset) == 0
    refused("inside its block", writer.write, {})
    refused("once", writer.__enter__)
    refused("append", sds.Writer, tmp_path)


def test_a_caught_error_loses_no_other_row(tmp_path):
    with sds.Writer(tmp_path / "a") as writer:
        writer.write({"id": 0})
        refused("Row 1", writer.write, {"id": object()})
        writer.write({"id": 2})
    assert list(writer.dataset) == [{"id": 0}, {"id": 2}]
    # A row that is found bad only along with others ends the write, even if the error is caught.
    with pytest.raises(sds.StreamdsError, match="nothing is saved"), sds.Writer(tmp_path / "b", types={"id": int}) as w:
        for number in range(5000):
            try:
                w.write({"id": "x" if number == 7 else number})
            except sds.StreamdsError:
                break
    assert not (tmp_path / "b").exists()


def test_any_stream_can_be_saved(tmp_path):
    rows = [row | {"label": row["id"] % 2} for row in numbered(0, 20)]
    source = sds.convert(rows, tmp_path / "a", labels={"label": ["even", "odd"]})
    other = sds.from_rows([{"other": 1.0}])
    stream = sds.mix({"a": source.prompt(input=["A {{ text }}", "B {{ text }}"]), "b": other}).shuffle(seed=1)
    assert list(stream.save(tmp_path / "b")) == list(stream)
    tokens = source.tokenize("bytes").filter(lambda row: row["id"] > 5)
    saved = tokens.save(tmp_path / "c", columns=["input_ids", "label"])
    assert [row["input_ids"] for row in saved] == [row["input_ids"] for row in tokens]
    assert saved._traits.label_names == {"label": ("even", "odd")}
    assert list(sds.convert(source[:3], tmp_path / "d")) == rows[:3]


def test_any_stream_can_be_exported():
    stream = sds.from_rows(numbered(0, 3)).map(lambda row: {"late": [1]} if row["id"] == 2 else {})
    assert stream.export(file := io.BytesIO(), format="jsonl") == 3
    assert list(map(json.loads, file.getvalue().splitlines())) == list(stream)
    stream.export(file := io.BytesIO(), format="csv")
    assert file.getvalue() == b"id,text,late\n0,row 0,\n1,row 1,\n2,row 2,[1]\n"


def test_streams_that_cannot_be_saved(tmp_path):
    rows = sds.from_rows(numbered(0, 3))
    refused("take", rows.repeat().save, tmp_path / "a")
    refused("batch", rows.batch(2).save, tmp_path / "a")
    refused("'x' of row 0", rows.map(lambda row: {"x": {1}}).save, tmp_path / "a")
    assert not (tmp_path / "a").exists()


def test_a_stream_is_a_source_like_any_other(tmp_path):
    stream = sds.from_rows([{"label": 0}, {"label": 1}]).filter(lambda row: row["label"])
    assert list(sds.convert(stream, tmp_path / "one")) == [{"label": 1}]
    assert list(sds.convert({"test": stream}, tmp_path / "named")) == [{"label": 1}]
    assert list(sds.from_rows(stream)) == [{"label": 1}]
    for use in (sds.from_rows, lambda source: sds.convert({"test": source}, tmp_path / "endless")):
        with pytest.raises(sds.StreamdsError, match="never ends"):
            use(stream.repeat())
