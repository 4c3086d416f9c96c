"""Files as other tools leave them, and bad input."""

import datetime
import gzip
import json
import os
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import streamds as sds
from streamds.cli import main
from tests.ingest.in_place.writing import KINDS, SUFFIXES, encoded, numbers, parquet, put, row, write
from tests.numbered import loader, resumed

LINES = [json.dumps(row(number)) for number in range(200)]
TEXTS = {
    "windows": "\ufeff" + "\r\n".join(LINES),
    "blank lines": "\n\n".join(LINES) + "\n \n",
    "old mac": "\r".join(LINES),
    "utf-16": "\n".join(LINES).encode("utf-16"),
    "compressed unseen": gzip.compress("\n".join(LINES).encode(), 0),
    "long lines": "\n".join(json.dumps(row(number) | {"text": "x" * 2500 * (number % 3)}) for number in range(20)),
    "unlike rows": "\n".join(
        json.dumps({"index": n, f"k{n // 70}": [n, 1.5, "a", None][n // 9 % 4]}) for n in range(200)
    ),
    "one line": LINES[0],
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_json_lines_however_saved_give_the_rows_of_a_conversion(raw, dest, name, text):
    data, converted = sds.open(put(raw / name, text)), sds.convert(raw, dest, workers=1)
    assert repr(list(data)) == repr(list(converted))
    assert sorted(loader(data.shuffle(buffer=30), lanes=3), key=lambda row: row["index"]) == list(converted)
    assert list(data.holdout(0.5)[0]) == list(converted.holdout(0.5)[0])


@pytest.mark.parametrize("kind", ["groups", "gzip"])
def test_partitions_become_columns(raw, dest, kind):
    for at, folder in enumerate(["year=2023/land=d%20k", "year=2024/land=__HIVE_DEFAULT_PARTITION__"]):
        put(raw / folder / f"a.{SUFFIXES[kind]}", encoded(kind, [row(at * 130 + number) for number in range(130)]))
    rows = list(sds.open(raw))
    assert rows == list(sds.convert(raw, dest, workers=1))
    assert [(each["year"], each["land"]) for each in rows[129:131]] == [(2023, "d k"), (2024, None)]
    assert list(sds.open(raw, columns="year")) == [{"year": each["year"]} for each in rows]


def test_parquet_files_of_unlike_types_give_the_rows_of_a_conversion(raw, dest):
    early = datetime.datetime(1500, 1, 1)
    first = {"a": pa.array([1], pa.int8()), "b": pa.array(["x"]).dictionary_encode(), "c": [early], "d": [1]}
    put(raw / "0.parquet", parquet(pa.table(first), use_deprecated_int96_timestamps=True))
    put(raw / "1.parquet", parquet(pa.table({"a": [1 << 40], "b": [None], "d": [0.5], "e": [[1, 2]]})))
    expected = [{"a": 1, "b": "x", "c": early, "d": 1}, {"a": 1 << 40, "b": None, "d": 0.5, "e": [1, 2]}]
    assert repr(list(sds.open(raw))) == repr(list(sds.convert(raw, dest, workers=1))) == repr(expected)


def test_public_parquet_files_give_the_rows_of_a_conversion(public_data, tmp_path):
    compared = 0
    for number, path in enumerate(sorted((public_data / "parquet-testing").rglob("*.parquet"))):
        try:
            expected = repr(list(sds.convert(path, tmp_path / str(number), workers=1)))
        except sds.StreamdsError:
            continue
        assert repr(list(sds.open(path))) == expected, path.name
        compared += 1
    assert compared


def test_schemas_that_cannot_be_joined_are_refused(raw):
    put(raw / "a.parquet", parquet([{"id": 1, "text": "x"}]))
    put(raw / "b.parquet", parquet([{"id": "one", "text": "y"}]))
    with pytest.raises(sds.StreamdsError, match=r"'id' is int64 in \S+a.parquet but string in \S+b.parquet"):
        sds.open(raw)
    assert list(sds.open(raw, columns="text").column("text")) == ["x", "y"]
    put(raw / "b.parquet", parquet([{"other": 1}]))
    with pytest.raises(sds.StreamdsError, match="no column in common"):
        sds.open(raw / "*")


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "a,b\n1,2\n"},
        {"a.json": '[{"a": 1},\n{"a": 2}]'},
    ],
    ids=["csv", "array"],
)
def test_other_formats_get_the_command_that_converts_them(raw, files):
    for name, data in files.items():
        put(raw / name, data)
    with pytest.raises(sds.StreamdsError, match=rf"streamds convert {raw}\S* DEST"):
        sds.open(raw, cache=False)


def test_pack_does_not_lose_a_loss_mask_that_only_the_rows_show(raw):
    data = sds.open(put(raw / "a.jsonl", '{"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}'))
    with pytest.raises(sds.StreamdsError, match="has 'loss_mask' of its own"):
        list(data.pack(3, end_id=3))
    assert [row["loss_mask"] for row in data.pack(3, end_id=3, keep="loss_mask")] == [[0, 1, 1]]
    assert len(list(data.drop("loss_mask").pack(3, end_id=3))) == 1


def test_mistaken_arguments_are_named(raw):
    write(raw, "gzip", [5])
    for call, words in [
        (lambda: sds.open(raw / "*.parquet"), "no files"),
        (lambda: sds.open(raw / "nowhere"), "no such folder"),
        (lambda: sds.open(raw, split="test"), "no split 'test'"),
        (lambda: sds.open(raw, columns="txet"), "Did you mean 'text'"),
        (lambda: list(sds.open(raw).tokenize("bytes", text="txet").batch(2)), "Did you mean 'text'"),
        (lambda: sds.open(raw / "*.gz", version=1), "version= is for converted"),
    ]:
        with pytest.raises(sds.StreamdsError, match=words):
            call()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", ["vanished", "shorter", "longer", "written again"])
def test_a_file_that_changes_after_it_was_opened_is_an_error(raw, kind, change):
    data, path = sds.open(write(raw, kind, [130, 130])), raw / f"part-1.{SUFFIXES[kind]}"
    whole = path.read_bytes()
    if change == "vanished":
        path.unlink()
    else:
        path.write_bytes({"shorter": whole[: len(whole) // 2], "longer": whole * 2}.get(change, whole))
        os.utime(path, (1, 1))
    with pytest.raises(sds.StreamdsError, match=f"{path.name} has {'vanished' if change == 'vanished' else 'changed'}"):
        list(data.shuffle())


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_an_error(raw, kind):
    path = write(raw, kind, [130, 130]) / f"part-1.{SUFFIXES[kind]}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 1024 * 512 or -9])
    with pytest.raises(sds.StreamdsError, match=path.name):
        list(loader(sds.open(raw), skip_errors=0 if kind == "jsonl" else 100))


def test_damaged_pages_name_their_file(raw):
    whole = parquet([row(number) for number in range(100)])
    put(raw / "a.parquet", whole[:4] + bytes(200) + whole[204:])
    with pytest.raises(sds.StreamdsError, match=r"Row group 0 of \S+a.parquet cannot be read"):
        list(sds.open(raw))


def test_a_row_group_that_expands_without_bound_is_refused(raw):
    text = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), 100_000), ["x" * 1_000_000])
    pq.write_table(pa.table({"text": text}), raw / "a.parquet", compression="zstd", store_schema=False)
    with pytest.raises(sds.StreamdsError, match="expands to over"):
        sds.open(raw)[0]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_bad_line_is_named_and_can_be_skipped(raw, name):
    text = "\n".join([*LINES[:150], "", '{"index": ', *LINES[150:]]).encode()
    stream = sds.open(put(raw / name, gzip.compress(text) if name.endswith("gz") else text)).shuffle(buffer=40).batch(8)
    strict, seen = loader(stream), []
    with pytest.raises(sds.StreamdsError, match=rf"line 152 of \S+{name}: it is not valid JSON"):
        for batch in strict:
            seen += numbers([batch])
    lenient = resumed(stream, strict.state_dict(), skip_errors=1)
    assert sorted(seen + numbers(lenient)) == list(range(200))
    assert lenient.stats["bad_rows"] == 1


@pytest.mark.parametrize(
    ("kind", "place"), [("groups", "row 5"), ("gzip", "line 6"), ("jsonl", "line 6"), ("tar", "sample 6")]
)
def test_a_stage_s_error_names_the_row_s_file(raw, kind, place):
    stream = sds.open(write(raw, kind, [130, 130])).shuffle().map(lambda row: {"x": 1 / (row["index"] - 135)})
    with pytest.raises(sds.StreamdsError, match=rf"{place} of \S+part-1\."):
        list(loader(stream, num_workers=1))


@pytest.mark.parametrize("kind", ["groups", "zstd", "tar"])
def test_it_can_be_inspected_and_saved(raw, dest, kind):
    data = sds.open(write(raw, kind, [130, 130]))
    stream = data.shuffle().tokenize("bytes", text="text")
    (shown,) = stream.preview(1).rows
    assert shown.source == next(iter(data.shuffle()))
    assert ("Row " if kind == "groups" else "part-") in str(stream.preview(1))
    assert stream.profile(None).rows == 260 and "read in place" in repr(data)
    assert list(data.save(dest)) == list(data) == data.to_arrow().to_pylist() == pa.table(data).to_pylist()

    def run(*arguments):
        result = CliRunner().invoke(main, [*arguments, str(raw)])
        assert result.exit_code == 0, result.output
        return result.stdout

    assert list(map(json.loads, run("head", "--json", "--skip", "129", "-n", "2").splitlines())) == list(
        islice(data, 129, 131)
    )
    facts = json.loads(run("info", "--json"))["splits"]["train"]
    assert (facts["rows"], facts["shards"], facts["columns"]["index"]["type"]) == (260, 2, "int64")
    assert "260" in run("info")
    CliRunner().invoke(main, ["export", str(raw), str(exported := dest / "all.parquet")])
    assert list(sds.open(exported)) == list(data)
    assert json.loads(run("stats", "--json", "--tokenizer", "bytes"))["rows"] == 260
