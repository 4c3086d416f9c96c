"""Modes, bad rows, and conversions that are stopped."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamds as sds
from streamds.errors import StreamdsError
from streamds.format import IDENTITY, collect_garbage, commit
from streamds.ingest import file_tasks, manifest, shuffling
from streamds.ingest.settings import Settings
from streamds.sources import open_split
from streamds.storage import Store
from tests.ingest.converting import files_of, ids_of, jsonl, numbered, rows_of, run, sizes_of
from tests.ingest.readers.reading import write


def parts(raw, count, size=10):
    return [jsonl(raw / f"part-{n}.jsonl", numbered(n * size, n * size + size)) for n in range(count)]


def identities(dest):
    return {row["id"]: row[IDENTITY] for row in rows_of(dest, identities=True)}


def test_append_leaves_old_shards_and_a_second_create_is_refused(dest):
    run(numbered(0, 100), dest, shard_size=800)
    before = files_of(dest / "shards")
    with pytest.raises(StreamdsError, match="append"):
        run(numbered(100, 200), dest)
    run(numbered(100, 200), dest, mode="append")
    assert ids_of(dest) == list(range(200)) and ids_of(dest, version=1) == list(range(100))
    assert files_of(dest / "shards").items() > before.items()
    assert len(set(identities(dest).values())) == 200


def test_racing_appends_all_land(dest):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: run(numbered(n * 9, n * 9 + 9), dest, mode="append"), range(4)))
    assert sorted(ids_of(dest)) == list(range(36))


@pytest.mark.parametrize("shuffle", [False, True])
def test_append_goes_to_the_only_split_and_adds_only_new_files(raw, dest, shuffle):
    parts(raw, 2)
    run(raw, dest, split="all", shuffle=shuffle)
    assert not run(raw, dest, mode="append", shuffle=shuffle).changed
    jsonl(raw / "part-2.jsonl", numbered(20, 25))
    summary = run(raw, dest, mode="append", shuffle=shuffle)
    assert (summary.rows_written, summary.files_unchanged) == (5, 2) and "passed over" in summary.notes[0]
    assert sizes_of(dest) == {"all": 25} and sorted(ids_of(dest)) == list(range(25))


def test_append_knows_a_copy_and_refuses_a_file_that_has_grown(raw, dest, tmp_path):
    first, _ = parts(raw, 2)
    run(raw, dest)
    first.touch()
    for source in (raw, shutil.copytree(raw, tmp_path / "copy")):
        assert not run(source, dest, mode="append").changed
    jsonl(first, numbered(0, 11))
    with pytest.raises(StreamdsError, match=r"part-0\.jsonl has changed.*sync"):
        run(raw, dest, mode="append")
    run(jsonl(first, numbered(20, 22)), dest, mode="append")
    assert ids_of(dest) == list(range(22))


@pytest.mark.parametrize("mode", ["create", "append", "sync"])
def test_of_equal_conversions_at_once_all_succeed_and_one_does_the_work(raw, dest, mode):
    parts(raw, 3)
    with ThreadPoolExecutor(4) as threads:
        summaries = list(threads.map(lambda _: run(raw, dest, mode=mode), range(4)))
    assert sorted(each.rows_written for each in summaries) == [0, 0, 0, 30]
    assert {each.version for each in summaries} == {1} and ids_of(dest) == list(range(30))
    with pytest.raises(StreamdsError, match="already has a split"):
        run(raw, dest, columns=["id"])


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_nodes_that_convert_the_same_files_side_by_side_commit_them_once(raw, dest, monkeypatch, mode):
    def after_a_rival(*arguments):
        monkeypatch.undo()
        run(f"{raw}/", dest, mode=mode)  # Spelled otherwise, it takes another lock.
        manifest.assemble(*arguments)

    parts(raw, 3)
    monkeypatch.setattr(manifest, "assemble", after_a_rival)
    assert run(raw, dest, mode=mode).version == 1 and ids_of(dest) == list(range(30))


def test_the_ranks_of_a_job_may_all_store_the_same_rows(dest, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert sds.convert(numbered(0, 5), dest).version == 1
    with pytest.raises(StreamdsError, match="already has a split"):
        sds.convert(numbered(0, 6), dest)


def test_the_rerun_of_a_stopped_shuffled_append_adds_nothing_and_other_rows_are_added(dest, monkeypatch):
    run(numbered(0, 10), dest)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commit, "write_pointer", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run(numbered(10, 20), dest, mode="append", shuffle=True)
    monkeypatch.setattr(commit, "_FINISHING_SECONDS", 0.01)
    for start in (20, 10):
        run(numbered(start, start + 10), dest, mode="append", shuffle=True)
    assert sorted(ids_of(dest)) == list(range(30)) and len(files_of(dest / "shards")) == 3


def test_overwrite_replaces_a_chosen_split_or_else_everything(dest):
    run({"train": numbered(0, 3), "test": numbered(0, 2)}, dest)
    run(numbered(0, 1), dest, mode="overwrite", split="test")
    assert sizes_of(dest) == {"train": 3, "test": 1}
    assert "'test' was removed" in run(numbered(0, 5), dest, mode="overwrite").notes[0]
    assert sizes_of(dest) == {"train": 5}


def test_sync_reads_only_what_changed(raw, dest, tmp_path, monkeypatch):
    paths = parts(raw, 6)
    run(raw, dest)
    before = identities(dest)
    assert not run(raw, dest, mode="sync", shard_size="1MB").changed
    jsonl(paths[1], numbered(70, 80))
    paths[4].unlink()
    jsonl(raw / "part-2b.jsonl", numbered(90, 92))
    inspected, inspect = [], file_tasks.inspect_unit
    monkeypatch.setattr(file_tasks, "inspect_unit", lambda each: inspected.append(each.unit.name) or inspect(each))
    summary = run(raw, dest, mode="sync")
    assert inspected == ["part-1.jsonl", "part-2b.jsonl"]
    assert (summary.rows_written, summary.files_unchanged, summary.files_removed) == (12, 4, 1)
    run(raw / "*", tmp_path / "fresh")
    assert open_split(dest).fingerprint == open_split(tmp_path / "fresh").fingerprint
    assert all(before[id] == identity for id, identity in identities(dest).items() if id < 60)
    assert ids_of(dest, version=1) == list(range(60))
    collect_garbage(Store(dest), 1, 0, False)
    assert files_of(dest / "shards") == files_of(tmp_path / "fresh/shards")


def test_sync_keeps_one_type_a_column(raw, dest):
    write(raw, {"a.csv": "id,x\n1,a\n", "b.csv": "id,x\n2,b\n"})
    run(raw, dest)
    write(raw, {"b.csv": "id,x\n007,b\n"})
    run(raw, dest, mode="sync")
    assert ids_of(dest) == ["1", "007"]
    run(write(raw, {"c.csv": "id,x\n3,c\n"}) / "c.csv", dest, mode="append")
    assert ids_of(dest) == ["1", "007", "3"]


def test_sync_touches_only_what_its_source_made(raw, dest, tmp_path):
    jsonl(raw / "train.jsonl", numbered(0, 2))
    test = jsonl(raw / "test.jsonl", numbered(0, 3))
    run(raw, dest)
    run(numbered(5, 6), dest, mode="append")
    run(jsonl(tmp_path / "x.jsonl", numbered(0, 4)), dest, split="extra")
    run(raw / "train.jsonl", dest, mode="sync")
    run(tmp_path / "x.jsonl", dest, mode="sync")
    assert sizes_of(dest) == {"train": 3, "test": 3, "extra": 4}
    test.unlink()
    run(raw, dest, mode="sync")
    assert sizes_of(dest) == {"train": 3, "extra": 4}


def test_sync_with_other_options_converts_again(raw, dest):
    parts(raw, 2, 1)
    run(raw, dest)
    summary = run(raw, dest, mode="sync", columns=["id"])
    assert summary.files_converted == 2 and "options" in summary.notes[0]
    assert rows_of(dest) == [{"id": 0}, {"id": 1}]
    with pytest.raises(StreamdsError, match="is for files"):
        run(numbered(0, 1), dest, mode="sync")


def test_a_shuffle_depends_on_the_seed_alone(raw, dest, tmp_path, monkeypatch):
    paths = parts(raw, 4, 500)
    run(raw, tmp_path / "plain")
    run(raw, dest, shuffle=True)
    ids = ids_of(dest)
    assert sorted(ids) == list(range(2000)) and identities(dest) == identities(tmp_path / "plain")
    assert all(len({id // 500 for id in ids[start : start + 50]}) == 4 for start in range(0, 2000, 50))
    assert collect_garbage(Store(dest), 1, 0, True).names == []
    run(raw, tmp_path / "other", shuffle=True, seed=1)
    assert ids_of(tmp_path / "other") != ids
    assert not run(raw, dest, shuffle=True, mode="sync").changed
    paths[0].unlink()
    monkeypatch.setattr(shuffling, "MEMORY", 700)  # Two passes through files.
    run(raw, dest, shuffle=True, mode="sync", block_rows=100)
    assert ids_of(dest) == [id for id in ids if id >= 500]


@pytest.mark.parametrize(("workers", "modes"), [(1, ["append", "sync"]), (2, ["overwrite"])])
def test_a_bad_row_names_its_line_and_changes_nothing(raw, dest, workers, modes):
    rows = numbered(0, 3000)
    run(source := jsonl(raw / "a.jsonl", rows), dest, shard_size=800)
    before = files_of(dest)
    jsonl(source, [*rows[:2500], "{oops", *rows[2500:], "[1]"])  # Some shards come out as they already are.
    for mode in modes:
        with pytest.raises(StreamdsError, match=r"a\.jsonl, line 2501: .*\n.*rejects="):
            run(source, dest, mode=mode, shard_size=800, workers=workers)
        assert files_of(dest) == before
    summary = run(source, dest, mode="sync", shard_size=800, rejects=raw / "bad")
    rejected = [json.loads(line) for line in (raw / "bad").read_text().splitlines()]
    assert [(row["file"], row["line"], row["text"]) for row in rejected] == [
        (str(source), 2501, "{oops"),
        (str(source), 3002, "[1]"),
    ]
    assert summary.rows_rejected == 2 and rows_of(dest) == rows


def test_a_ragged_row_names_its_line(raw, dest):
    with pytest.raises(StreamdsError, match=r"a\.csv, line 5"):
        run(write(raw, {"a.csv": 'id,x\n1,"two\nlines"\n2,b\n3,c,extra\n4,d\n'}), dest)


def test_rejects_replace_no_other_file(raw, dest):
    first, _ = parts(raw, 2)
    before = files_of(raw)
    for source in (first, raw):
        with pytest.raises(StreamdsError, match="holds no bad rows"):
            run(source, dest, rejects=first)
    assert files_of(raw) == before


def test_rejecting_every_row_is_a_failure(raw, dest):
    with pytest.raises(StreamdsError, match="All 2 rows are bad"):
        run(jsonl(raw / "a.jsonl", numbered(0, 2)), dest, types={"text": int}, rejects=raw / "bad")
    assert not dest.exists()


def test_a_file_that_changes_while_it_is_read(raw, dest, monkeypatch):
    source, write_section = jsonl(raw / "a.jsonl", numbered(0, 5)), file_tasks.write_section
    monkeypatch.setattr(file_tasks, "write_section", lambda *a: write_section(*a) or jsonl(source, numbered(0, 6)))
    with pytest.raises(StreamdsError, match="changed while it was read"):
        run(source, dest)


@pytest.mark.parametrize("old", [[], [-1]])
def test_stopping_at_any_write(raw, dest, tmp_path, monkeypatch, old):
    parts(raw, 3)

    def begin():
        shutil.rmtree(dest, ignore_errors=True)
        if old:
            run([{"id": id} for id in old], dest)

    def stopping(store, name, *arguments, **options):
        if len(written) == allowed:
            raise KeyboardInterrupt
        written.append(name)
        real_write(store, name, *arguments, **options)

    begin()
    real_write, written, allowed = Store.write, [], None
    monkeypatch.setattr(Store, "write", stopping)
    run(raw, dest, mode="append")
    clean, steps = files_of(dest), list(written)
    assert steps[-2].startswith("versions/")
    for step in range(len(steps) - 1):
        allowed = None
        begin()
        written, allowed = [], step
        with pytest.raises(KeyboardInterrupt):
            run(raw, dest, mode="append")
        if old:
            assert ids_of(dest) == old
        else:
            with pytest.raises(StreamdsError, match="no dataset"):
                open_split(dest)
        allowed = None
        assert run(raw, dest, mode="append").pieces_resumed == sum("unfinished" in name for name in steps[:step])
        assert files_of(dest) == clean


def test_a_resumed_conversion_trusts_nothing_stale(raw, dest, monkeypatch):
    paths = parts(raw, 4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(manifest, "assemble", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run(raw, dest)
    notes = sorted((dest / "unfinished").iterdir(), key=lambda note: note.stat().st_mtime_ns)
    assert len(notes) == 4
    for shard in list((dest / "shards").iterdir())[:1]:
        shard.unlink()
    notes[0].write_bytes(b"\xc1")
    jsonl(paths[3], numbered(30, 35))
    summary = run(raw, dest)
    assert 1 <= summary.pieces_resumed <= 2 and summary.notes == ["Went on from where an earlier conversion stopped."]
    assert ids_of(dest) == list(range(35))
    collect_garbage(Store(dest), 1, 0, False)
    assert not any("unfinished" in name for name in files_of(dest))


def test_empty_inputs_and_idle_workers(raw, dest):
    run(write(raw, {"a.jsonl": ""}), dest)
    assert rows_of(dest) == []
    run(write(raw, {"b.jsonl": '{"id": 1}\n'}), dest, mode="sync", workers=3)
    assert rows_of(dest) == [{"id": 1}]


def test_options_hash_as_released_so_that_a_sync_keeps_old_shards():
    assert Settings.of().recipe() == "9a4d6a085bf008fae2c1abb2cb524f56"
    reading = {"format": "csv", "encoding": "latin-1", "delimiter": "tab", "header": False, "names": "é,b,c"}
    reading |= {"skip_lines": 1, "quoting": True, "decimal": ",", "field": "data", "text_by": "file"}
    reading |= {"keep_blank": True, "max_row_size": 1000}
    columns = {"columns": ["é", "b"], "rename": {"é": "a"}, "types": {"a": "list<int32>"}}
    settings = Settings.of(**reading, **columns, labels={"b": ["no", "yes"]}, shuffle=True, seed=3, shard_size=100)
    assert settings.recipe() == "8e9ccd6c2ea553d9013680874721b1c7"
