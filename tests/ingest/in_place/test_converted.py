"""Files that are read through a converted copy in the disk cache."""

import errno
import gc
import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import streamds as sds
from streamds.cli import main
from streamds.ingest import file_tasks
from streamds.sources import converted
from streamds.stages import ordering
from streamds.storage import Store
from streamds.storage.local import LocalBackend

ROWS = [{"n": n, "word": f"café {n}"} for n in range(40)]
TABLE = "n,word\n" + "".join(f"{row['n']},{row['word']}\n" for row in ROWS)
SORTED = [{"n": n, "kind": n // 1000, "text": f"{n:04}" * 500} for n in range(4000)]


@pytest.fixture
def table(raw):
    (raw / "a.csv").write_text(TABLE)
    return raw / "a.csv"


@pytest.fixture
def conversions(monkeypatch):
    """The folder of each conversion that this process begins."""
    begun, convert = [], converted._convert
    monkeypatch.setattr(converted, "_convert", lambda *given: begun.append(given[-1]) or convert(*given))
    return begun


@pytest.fixture(params=["a.jsonl.gz", "a.parquet"])
def one_part(request, raw, monkeypatch):
    """8 MB of rows in the order of their four kinds, which is twice the default buffer."""
    monkeypatch.undo()  # The parts have their real sizes here.
    monkeypatch.setenv("XDG_CACHE_HOME", str(raw.parent / "cache"))
    monkeypatch.setattr(ordering, "_DEFAULT_BUFFER", 4 << 20)
    if request.param == "a.parquet":
        pq.write_table(
            pa.Table.from_pylist(SORTED).append_column("pad", [["x" * 200] * 4000]),
            raw / request.param,
            use_dictionary=False,
        )
    else:
        (raw / request.param).write_bytes(gzip.compress("\n".join(map(json.dumps, SORTED)).encode(), 1))
    return raw / request.param


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


def loader(stream, **options):
    return sds.Loader(stream, format="numpy", **options)


def test_every_kind_of_source_gives_the_rows_of_a_conversion(raw, table, tmp_path):
    (raw / "array.json").write_text(json.dumps(ROWS, indent=1))
    (raw / "array.jsonl").write_text(json.dumps(ROWS, indent=1))
    with zipfile.ZipFile(raw / "a.zip", "w") as archive:
        archive.write(table, "a.csv")
    with pa.ipc.new_file(raw / "a.arrow", (arrow := pa.Table.from_pylist(ROWS)).schema) as writer:
        writer.write(arrow)
    for path in raw.iterdir():
        data = sds.open(path)
        assert len(data) == 40 and list(data) == ROWS == list(pickle.loads(pickle.dumps(data)))
        loader(data).load_state_dict(loader(data).state_dict())


def test_reading_options_and_splits(raw):
    (raw / "train.txt").write_bytes("thé;b\n007;a\n".encode("cp1252"))
    (raw / "test.txt").write_bytes(b"1;b\n")
    options = {"format": "csv", "encoding": "cp1252", "delimiter": ";", "names": ["x", "y"], "header": False}
    assert list(sds.open(raw, **options, columns="x")) == [{"x": "thé"}, {"x": "007"}]
    assert list(sds.open(raw, split="test", labels=["y"], **options)) == [{"x": "1", "y": 1}]
    with pytest.raises(sds.StreamdsError, match=r"cache=False.*DEST --format csv .* --names x,y --no-header$"):
        sds.open(raw, cache=False, **options)
    with pytest.raises(sds.StreamdsError, match=r"no argument 'delimeter'.*'delimiter'"):
        sds.open(raw, delimeter=";")


def test_a_copy_serves_until_the_file_changes_and_stays_while_it_is_read(table, conversions):
    running = sds.open(table)
    sds.open(table, columns=["n"])
    assert len(conversions) == 1
    table.write_text(TABLE.replace("café 7", "thés! 7"))
    assert sds.open(table)[7]["word"] == "thés! 7"
    sds.Cache().clear()
    assert list(running) == ROWS
    del running
    gc.collect()
    table.write_text(TABLE)
    sds.open(table)
    assert [folder.exists() for folder in conversions] == [False, False, True]


def test_the_stalest_copies_make_room(raw, tmp_path, conversions):
    for name in "abc":
        (raw / f"{name}.csv").write_text(TABLE)
        sds.open(raw / f"{name}.csv", cache=sds.Cache(tmp_path / "small", limit=1000))
        gc.collect()
    assert [folder.exists() for folder in conversions] == [False, False, True]


def test_a_state_resumes_on_another_machine_and_refuses_an_edit(table, tmp_path):
    def shuffled(path, **options):
        return loader(sds.open(path, **options).shuffle().batch(8))

    batches = iter(first := shuffled(table))
    next(batches)
    state, elsewhere = first.state_dict(), shutil.copytree(table.parent, tmp_path / "elsewhere")
    second = shuffled(elsewhere / "a.csv", cache=tmp_path / "other")
    assert second.load_state_dict(state) is None and numbers(second) == numbers(batches)
    table.write_text(TABLE.replace("7,", "8,"))
    with pytest.raises(sds.StreamdsError, match="changed since the state was saved"):
        shuffled(table).load_state_dict(state)


def test_of_processes_that_open_at_once_one_converts_and_a_killed_one_is_no_harm(table):
    script = """
import os, sys, streamds as sds
def watch(event, given):
    if event == "os.link" and str(given[1]).endswith(".index"):
        print("commits", flush=True)
        if sys.argv[2] == "killed":
            os._exit(9)
sys.addaudithook(watch)
print(len(sds.open(sys.argv[1])))
"""
    command = [sys.executable, "-c", script, table]
    assert subprocess.run([*command, "killed"], capture_output=True).returncode == 9
    ranks = [subprocess.Popen([*command, "rank"], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(rank.communicate()[0] for rank in ranks) == ["40\n", "commits\n40\n"]


def test_a_copy_that_has_lost_a_file_is_made_again(table, conversions):
    sds.open(table)
    next((conversions[0] / "shards").iterdir()).unlink()
    assert list(sds.open(table)) == ROWS


def test_a_full_or_unusable_cache_and_a_changing_file_are_errors_that_leave_nothing(table, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def while_it_grows(*given, write=file_tasks.write_section):
        write(*given)
        table.write_text(TABLE + "40,more\n")

    for fault, words in (
        ((LocalBackend, "put", full), "space"),
        ((file_tasks, "write_section", while_it_grows), "changed while"),
    ):
        with monkeypatch.context() as patch, pytest.raises(sds.StreamdsError, match=rf"(?s){words}.*cache= names"):
            patch.setattr(*fault)
            sds.open(table)
        assert sds.Cache().usage() == (0, 0)
    with pytest.raises(sds.StreamdsError, match="cache= names another folder"):
        sds.open(table, cache=table / "cache")
    assert len(sds.open(table)) == 41


def test_much_data_is_not_converted_unasked(table, monkeypatch):
    monkeypatch.setattr(converted, "LARGEST", 100)
    with pytest.raises(sds.StreamdsError, match=f"too much.*streamds convert {table} DEST"):
        sds.open(table)


def test_a_table_on_the_web_is_fetched_once(web):
    Store(web.home).write("a.csv", TABLE.encode())
    assert list(sds.open(f"{web.url}/a.csv")) == ROWS
    web.proxy.set()
    assert list(sds.open(f"{web.url}/a.csv")) == ROWS and len(web.proxy.log("a.csv")) <= 2


def test_commands_take_such_files(raw, monkeypatch):
    monkeypatch.chdir(raw)
    (raw / "a.csv").write_bytes(TABLE.encode("cp1252"))
    (raw / "b.json").write_text(json.dumps(ROWS))
    for command, shown in {
        "head a.csv --encoding cp1252": "café 4",
        "info a.csv --encoding cp1252": "converted into",
        "export a.csv - --encoding cp1252": "café 39",
        "preview b.json": "café 0",
        "stats b.json": "40",
    }.items():
        assert shown in CliRunner().invoke(main, command.split()).stdout


def test_sorted_data_in_one_part_mixes_and_resumes_anywhere(one_part, tmp_path):
    def shuffled(**options):
        data = sds.open(one_part, **options).map(lambda row, index: {"index": index}, with_indices=True)
        return data.skip(10).shuffle().batch(64)

    batches = iter(first := loader(shuffled()))
    seen = list(islice(batches, 3))
    assert len(set(seen[0]["kind"].tolist())) == 4 and seen[0]["index"].tolist() == numbers(seen[:1])
    second = loader(shuffled(cache=tmp_path / "other"))
    assert second.load_state_dict(first.state_dict()) is None
    assert (rest := numbers(second)) == numbers(batches) and sorted(numbers(seen) + rest) == list(range(10, 4000))


def test_with_no_copy_a_named_buffer_accepts_weak_mixing_and_its_state_loses_no_row(one_part):
    data = sds.open(one_part, cache=False)
    with pytest.raises(sds.StreamdsError, match=r"too few pieces.*shuffle\(buffer=.*streamds convert"):
        loader(data.shuffle().batch(64))
    weak = loader(data.shuffle(buffer="4MiB").batch(64))
    assert 3 not in next(iter(weak))["kind"]
    loader(data.shuffle(buffer="64MiB"))
    loader(sds.open(one_part).shuffle(buffer="64MiB"))
    assert sds.Cache().usage() == (0, 0)
    resumed = loader(sds.open(one_part).shuffle().batch(64))
    assert resumed.load_state_dict(weak.state_dict()).repeated_rows >= 64
    assert sorted(numbers(resumed)) == list(range(4000))


@pytest.mark.parametrize("one_part", ["a.jsonl.gz"], indirect=True)
def test_bad_lines_in_a_copy_stop_a_run_unless_they_may_be_skipped(one_part):
    lines = [json.dumps(row) if row["n"] not in (0, 1700, 3999) else '{"n": ' for row in SORTED]
    one_part.write_bytes(gzip.compress("\n".join([*lines[:5], "", *lines[5:]]).encode(), 1))
    good = [n for n in range(4000) if n not in (0, 1700, 3999)]
    with pytest.raises(sds.StreamdsError, match=r"(?s)line (1|1702|4001) of .*a.jsonl.gz.*skip_errors"):
        list(loader(sds.open(one_part).shuffle().batch(64)))
    batches = list(skipping := loader(sds.open(one_part).shuffle().batch(64), skip_errors=3))
    assert len(set(batches[0]["kind"].tolist())) == 4
    assert sorted(numbers(batches)) == good and skipping.stats["bad_rows"] == 3
    rest, held = sds.open(one_part).holdout(0.3)
    assert sorted(n for part in (rest.shuffle(), held) for n in numbers(loader(part.batch(64), skip_errors=3))) == good


@pytest.mark.parametrize("one_part", ["a.parquet"], indirect=True)
def test_an_index_does_not_weaken_a_shuffle(one_part):
    data = sds.index(one_part.parent)
    batches = iter(first := loader(data.shuffle().batch(64)))
    seen = next(batches)
    assert len(set(seen["kind"].tolist())) == 4
    second = loader(pickle.loads(pickle.dumps(data)).shuffle().batch(64), num_workers=1)
    assert second.load_state_dict(first.state_dict()) is None
    assert (rest := numbers(second)) == numbers(batches) and sorted(numbers([seen]) + rest) == list(range(4000))
    rest, held = data.holdout(0.3)
    assert sorted(row["n"] for row in [*rest.shuffle(), *held]) == list(range(4000))
    with pytest.raises(sds.StreamdsError, match=r"too few pieces.*save\(DEST\)"):
        loader(sds.open(one_part.parent, cache=False).shuffle())


def test_joined_and_mixed_sources_are_copied_too(one_part):
    data, few = sds.open(one_part), sds.from_rows([{"n": -1, "kind": 0, "text": ""}])
    joined = sds.concat([data, few]) if isinstance(data, sds.Dataset) else sds.mix({"a": data, "b": few})
    assert set(next(iter(joined.select("kind").shuffle().batch(64)))["kind"].tolist()) == {0, 1, 2, 3}


def test_a_copy_has_the_same_rows_and_holds_out_the_same_ones(raw):
    odd = [{"x": 1}, {"x": 0.5}, {"y": "a"}, {"z": {"a": 1}}, {"z": {"b": [None]}}, {"x": None}]
    rows = [{"n": n, **odd[n // 2000]} for n in range(12_000)]
    (raw / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    rest, held = sds.open(raw).holdout(0.3)
    both = sorted([*rest.shuffle(buffer=4000), *held], key=lambda row: row["n"])
    assert sds.Cache().usage().entries == 1 and repr(both) == repr(rows)


def test_a_shuffle_after_flat_map_shuffles_its_source_too(dest):
    data = sds.convert([{"n": n} for n in range(2000)], dest, block_rows=5)
    doubled = data.flat_map(lambda row: [row, row])
    rows = [row["n"] for row in doubled.shuffle(buffer=200)]
    assert sorted(rows) == sorted([*range(2000)] * 2) and {n // 500 for n in rows[:64]} == {0, 1, 2, 3}
    assert max(row["n"] for row in doubled.take(100).shuffle(buffer=200)) == 49
