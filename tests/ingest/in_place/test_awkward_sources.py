"""Wide rows, files that cannot be cut, statistics that mislead, and edits that keep a file's size."""

import gzip
import io
import json
import shutil
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import streamds as sds
from streamds.columns import expressions
from streamds.format.parquet import ParquetFile
from streamds.storage import Store
from tests.ingest.in_place.writing import SUFFIXES, encoded, numbers, parquet, put, row
from tests.numbered import loader, resumed

ROWS = [row(number) for number in range(300)]


@pytest.mark.parametrize("saved", [lambda text: text.decode().encode("utf-16"), lambda text: gzip.compress(text, 0)])
def test_ranks_share_a_file_whose_name_hides_that_it_cannot_be_cut(raw, saved):
    data = sds.open(put(raw / "a.jsonl", saved(encoded("jsonl", ROWS))))
    ranks = [numbers(loader(data, rank=rank, world_size=3, uneven="keep")) for rank in range(3)]
    assert sorted(number for rank in ranks for number in rank) == list(range(300))
    assert min(map(len, ranks)) > 90


def test_columns_of_wide_rows_are_found_in_any_row(raw):
    rows = [{f"c{key}": number * key for key in range(300)} for number in range(6)]
    rows[4]["late"] = 1.5
    path = put(raw / "a.jsonl", "\n\n".join(map(json.dumps, rows)))
    assert list(sds.open(path)) == rows
    assert list(sds.open(path).select("c299")) == [{"c299": each["c299"]} for each in rows]
    assert list(sds.open(path, columns=["c20", "late"]))[3:5] == [{"c20": 60}, {"c20": 80, "late": 1.5}]


def test_statistics_of_another_type_than_the_filter_sees_rule_no_row_out(raw):
    put(raw / "named/train.parquet", parquet(pa.table({"label": ["no"] * 3 + ["yes"] * 4}), 3))
    card = "---\ndataset_info:\n  features:\n  - {name: label, dtype: {class_label: {names: ['no', 'yes']}}}\n---\n"
    put(raw / "named/README.md", card)
    assert list(sds.open(raw / "named").filter(pc.field("label").cast("string") == "1")) == [{"label": 1}] * 4
    put(raw / "widened/a.parquet", parquet([{"x": 1}]))
    put(raw / "widened/b.parquet", parquet([{"x": 2.5}]))
    assert list(sds.open(raw / "widened").filter(pc.field("x") / 2 == 0.5)) == [{"x": 1}]


def test_a_dictionary_s_count_of_nulls_is_not_trusted():
    table = pa.table({"kind": pa.array(["a", "b"]).dictionary_encode(), "id": [0, 1]})

    def groups(expression):
        return ParquetFile.open(io.BytesIO(parquet(table, 1))).passing_groups(expressions.Condition(expression))

    assert groups(pc.field("kind").is_null() & (pc.field("id") >= 0)) is None
    assert groups((pc.field("kind") == "b") & (pc.field("id") > 0)) == {1}


def test_a_large_set_gives_what_arrow_does_without_being_handed_to_it_whole(raw, monkeypatch):
    table = pa.table({"n": pa.array([0, 7, None, 9000], pa.int32()), "t": ["K1", None, "x", "k8"]})
    table = table.append_column("f", pa.array([-0.0, float("nan"), 0.1, 0.5], pa.float32()))
    data, n, t, f = sds.open(put(raw / "a.parquet", parquet(table, 2))), *map(pc.field, "ntf")
    words, many = [f"k{number}" for number in range(2000)], list(range(2000))
    tests = [~n.isin(many), n.isin([*many, None, 1 << 40]), pc.utf8_lower(t).isin(words) & (n > 0) | n.isin(many)]
    tests += [f.isin([*map(float, many), float("nan"), 0.1]), pc.is_in(t, pa.array([*words, None]), skip_nulls=True)]
    sizes, is_in = [], pc.is_in
    monkeypatch.setattr(
        pc, "is_in", lambda values, members, **o: sizes.append(len(members)) or is_in(values, members, **o)
    )
    for test in tests:
        assert [each["n"] for each in data.filter(test)] == table.filter(test)["n"].to_pylist()
    assert 0 < max(sizes) < 10


@pytest.mark.parametrize("kind", ["blocks", "jsonl", "tar"])
def test_a_resume_refuses_an_edit_of_the_same_size_and_takes_a_copy(raw, s3, tmp_path, kind):
    name = f"a.{SUFFIXES[kind]}"
    whole = parquet(ROWS, 100, compression="none") if kind == "blocks" else encoded(kind, ROWS)
    at = whole.index(b"mmm", len(whole) // 3)
    put(raw / name, whole)
    first = loader(sds.open(raw).shuffle(buffer=50))
    seen, state = numbers(islice(first, 70)), first.state_dict()

    def copies():
        Store(s3.home, storage_options=s3.home_options).write(name, (raw / name).read_bytes())
        yield sds.open(shutil.copytree(raw, tmp_path / "copy", dirs_exist_ok=True)).shuffle(buffer=50)
        yield sds.open(s3.url, storage_options=s3.options).shuffle(buffer=50)

    for stream in copies():
        assert sorted(seen + numbers(resumed(stream, state))) == list(range(300))
    put(raw / name, whole[:at] + b"n" + whole[at + 1 :])
    for stream in copies():
        with pytest.raises(sds.StreamdsError, match="a file has been added, removed, renamed or changed"):
            resumed(stream, state)
        assert len(numbers(resumed(stream, state, allow_changes=True))) == 300
