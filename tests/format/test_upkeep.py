import os

import pytest

from streamds.errors import StreamdsError
from streamds.format import collect_garbage, list_versions
from streamds.format.versions import write_pointer
from streamds.sources import open_split, verify
from streamds.storage import Store
from tests.format.datasets import files_of, numbered, read_rows, write, write_shards


@pytest.fixture
def store(tmp_path):
    write(tmp_path, numbered(0, 2))
    write(tmp_path, numbered(2, 5), mode="overwrite")
    write(tmp_path, numbered(5, 9), mode="append")
    for number, name in enumerate(sorted(files_of(tmp_path))):  # All of it happened long ago.
        os.utime(tmp_path / name, (number, number))
    return Store(tmp_path)


def test_versions_are_listed(store):
    assert [(each.number, each.rows["train"]) for each in list_versions(store)] == [(1, 2), (2, 3), (3, 7)]


def test_gc_removes_what_no_kept_version_needs(tmp_path, store):
    running, before = open_split(tmp_path, version=1), files_of(tmp_path)
    planned = collect_garbage(store, keep=2, dry_run=True)
    assert files_of(tmp_path) == before
    assert collect_garbage(store, keep=2) == planned
    assert planned.kept == [2, 3] and sorted(name[0] for name in planned.names) == ["l", "s", "v"]
    assert {name for name, _ in before.items() - files_of(tmp_path).items()} == set(planned.names)
    assert [each.number for each in list_versions(store)] == [2, 3] and not collect_garbage(store, keep=2).names
    assert planned.size == sum(len(before[name]) for name in planned.names)
    assert not verify(store, 2).problems and not verify(store).problems
    with pytest.raises(StreamdsError, match=r"removed by `streamds gc`. The newest is 3"):
        open_split(tmp_path, version=1)
    with pytest.raises(StreamdsError, match="`streamds gc` ran since"):
        read_rows(running)


def test_gc_spares_each_version_that_was_the_newest_within_the_grace(tmp_path, store):
    running = open_split(tmp_path)
    write(tmp_path, numbered(9, 10), mode="overwrite")
    assert collect_garbage(store).kept == [3, 4] and read_rows(running) == numbered(2, 9)
    assert collect_garbage(store, grace=0).kept == [4]


def test_gc_spares_a_conversion_in_progress_and_files_of_others(tmp_path, store):
    for name in ("notes.txt", "shards/notes.txt", "shards/x.arrow.1.partial"):
        (tmp_path / name).write_text("x")
    fresh, same_as_old, stale = write_shards(tmp_path, numbered(20, 22), numbered(0, 2), numbered(30, 32))
    os.utime(tmp_path / stale["name"], (0, 0))
    assert [name for name in collect_garbage(store).names if name.startswith("shards")] == [stale["name"]]
    assert set(collect_garbage(store, grace=0).names) == {
        fresh["name"],
        same_as_old["name"],
        "shards/x.arrow.1.partial",
    }
    assert (tmp_path / "notes.txt").exists() and (tmp_path / "shards/notes.txt").exists()


def test_gc_goes_by_the_versions_and_repairs_the_pointer(tmp_path, store):
    write_pointer(store, 1)
    assert collect_garbage(store).kept == [3]
    assert "00000003" in (tmp_path / "streamds.json").read_text()
    assert read_rows(open_split(tmp_path)) == numbered(2, 9)


def test_gc_removes_nothing_if_a_kept_version_cannot_be_read(tmp_path, store):
    (tmp_path / "versions/00000003.index").write_bytes(b"damaged")
    before = files_of(tmp_path)
    with pytest.raises(StreamdsError, match=r"00000003.index"):
        collect_garbage(store, grace=0)
    assert files_of(tmp_path) == before


def test_verify_lists_every_damaged_file(tmp_path):
    write(tmp_path, *(numbered(n, n + 1) for n in range(3)))
    write(tmp_path, numbered(3, 4), split="test")
    seen = []
    sound = verify(Store(tmp_path), progress=lambda *counts: seen.append(counts))
    assert (sound.shards, sound.rows, sound.problems, seen[-1]) == (4, 4, [], (4, 4))
    flipped, cut, gone, _ = (tmp_path / "shards").iterdir()
    ledger = next((tmp_path / "ledgers").iterdir())
    flipped.write_bytes(b"a" + flipped.read_bytes()[1:])  # A byte that only other tools read.
    cut.write_bytes(cut.read_bytes()[:100])
    gone.unlink()
    ledger.write_bytes(b"")
    problems = verify(Store(tmp_path)).problems
    assert len(problems) == 4 and all(path.name in " ".join(problems) for path in (flipped, cut, gone, ledger))
