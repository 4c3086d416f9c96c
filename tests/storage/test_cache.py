import errno
import os
import random
import shutil
import stat
import subprocess
import sys

import pytest
from click.testing import CliRunner

from streamds.cli.upkeep import cache as command
from streamds.storage import Cache, Range, Store, cache
from tests.storage.blocks import BLOCK, CONTENTS, UNRACED, expected, read, stocked

ALL = range(40)


def entries(folder):
    return sorted(folder.rglob("*.block"))


def test_a_warm_epoch_fetches_nothing_in_any_order(remote, tmp_path):
    assert read(stocked(remote, cache=tmp_path), ALL) == expected(ALL)
    remote.proxy.set()
    order, store = random.Random(1).sample(ALL, 40), stocked(remote, cache=str(tmp_path))
    assert read(store, order) == expected(order)
    assert remote.proxy.log() == []
    assert (store.stats["cache_hits"], store.stats["bytes_from_cache"]) == (40, len(CONTENTS))


def test_only_what_is_lacking_or_damaged_is_fetched(web, tmp_path):
    store = stocked(web, cache=tmp_path)
    read(store, [1, 2, 3, 4])
    kept = {path.read_bytes(): path for path in entries(tmp_path)}
    kept[expected([3])[0]].write_bytes(bytes(BLOCK))
    kept[expected([4])[0]].write_bytes(b"")
    web.proxy.set()
    assert read(store, range(6)) == read(store, range(6)) == expected(range(6))
    assert sorted(each.span for each in web.proxy.log()) == [[0, BLOCK], [3 * BLOCK, 6 * BLOCK]]


@pytest.mark.parametrize(("limit", "held"), [(0, 0), (BLOCK // 2, 0), (2 * BLOCK + 4000, 2), ("1MB", 24)])
def test_a_small_cache_stays_in_bounds_and_keeps_what_it_has(web, tmp_path, limit, held):
    disk = Cache(tmp_path, limit=limit)
    store = stocked(web, cache=disk)
    for epoch in range(3):
        order = random.Random(epoch).sample(ALL, 40)
        assert read(store, order) == expected(order)
        assert len(entries(tmp_path)) == held
        assert disk.usage().size <= disk.limit
    assert web.proxy.bytes_sent() == (3 * 40 - 2 * held) * BLOCK


def test_a_new_job_evicts_the_stalest(web, tmp_path):
    disk = Cache(tmp_path, limit=10 * 40_960)
    read(stocked(web, cache=disk), range(10))
    for path in entries(tmp_path):
        os.utime(path, (0, 1000 + CONTENTS.index(path.read_bytes())))
    store = stocked(web, cache=disk)
    read(store, [0])
    read(store, [20, 21, 22])
    held = {CONTENTS.index(path.read_bytes()) // BLOCK for path in entries(tmp_path)}
    assert {0, 7, 8, 9, 20, 21, 22} <= held
    assert not held & {1, 2, 3}


def test_the_default_limit_follows_the_free_space(web, tmp_path, monkeypatch):
    disk = Cache(tmp_path)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10 * 40_960 - disk.usage().size))
    read(stocked(web, cache=disk), range(10))
    assert disk.usage().entries == 5


def test_a_full_disk_is_a_notice(web, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = stocked(web, cache=tmp_path)
    monkeypatch.setattr(os, "replace", full)
    assert read(store, range(0, 40, 2)) == expected(range(0, 40, 2))
    assert web.proxy.bytes_sent() == 20 * BLOCK
    assert caplog.text.count("No space left on device") == 1
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {"ledger", "lock"}


def test_an_unusable_folder_is_a_notice(web, tmp_path, caplog):
    (tmp_path / "file").write_text("")
    assert read(stocked(web, cache=tmp_path / "file"), [1]) == expected([1])
    assert "Cannot add to the cache" in caplog.text


@pytest.mark.parametrize("ledger", [b"", b"\xff" * 2048, (10**9).to_bytes(8, sys.byteorder) * 256])
def test_a_wrong_ledger_and_leftovers_heal(web, tmp_path, ledger):
    store = stocked(web, cache=Cache(tmp_path, limit=5 * 40_960))
    read(store, [0, 1])
    [root] = tmp_path.iterdir()
    (root / "ledger").write_bytes(ledger)
    (root / "partial").write_bytes(b"half a block")
    assert read(store, ALL) == expected(ALL)
    assert len(entries(tmp_path)) == 5
    assert not (root / "partial").exists()
    shutil.rmtree(tmp_path)
    assert read(store, [9]) == expected([9])
    assert len(entries(tmp_path)) == 1


def test_a_lock_holder_can_hang_or_be_killed(web, tmp_path, monkeypatch, caplog):
    read(stocked(web, cache=tmp_path), [0])
    [ledger] = tmp_path.glob("*/ledger")
    hold = "import fcntl, sys; file = open(sys.argv[1], 'a'); fcntl.flock(file, fcntl.LOCK_EX); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-Suc", hold, ledger.with_name("lock")], **pipes) as holder:
        holder.stdout.readline()
        monkeypatch.setattr(cache, "_LOCK_SECONDS", 0.05)
        assert read(stocked(web, cache=tmp_path), [0, 2, 4]) == expected([0, 2, 4])
        assert "Cannot add to the cache" in caplog.text
        holder.kill()
    read(stocked(web, cache=tmp_path), [2])
    assert len(entries(tmp_path)) == 2


@pytest.mark.parametrize(("mode", "file_mode"), [(0o1777, 0o666), (0o700, 0o600)])
def test_entries_are_as_shared_as_the_folder(web, tmp_path, mode, file_mode):
    (folder := tmp_path / "cache").mkdir()
    folder.chmod(mode)
    read(stocked(web, cache=folder), [0])
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")} == {
        (True, mode & 0o777),
        (False, file_mode),
    }


def test_datasets_cannot_reach_each_others_entries(tmp_path):
    for name in (b"one", b"two"):
        store = Store(f"memory://{tmp_path.name}/{name.decode()}", cache=tmp_path, retry=UNRACED)
        store.write("shard", name)
        assert list(store.read_ranges([Range("shard", 0, 3, key="../alike")])) == [name]
    assert len(entries(tmp_path)) == 2


def test_local_files_are_not_copied(tmp_path):
    store = Store(tmp_path / "data", cache=tmp_path / "cache")
    store.write("shard", CONTENTS)
    assert read(store, [0]) == expected([0])
    assert not (tmp_path / "cache").exists()


def test_the_command_shows_and_clears(web, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder, run = tmp_path / "streamds", CliRunner().invoke
    assert run(command).output == f"{folder}: nothing has been cached here.\n"
    store = stocked(web, cache=True)
    read(store, [0, 1, 2])
    (folder / "notes.txt").write_text("the user's own")
    assert run(command, [str(folder)]).output == f"{folder}: 3 entries, 120.0 KiB.\n"
    assert run(command, ["--clear"]).output == f"Cleared {folder}: 3 entries, 120.0 KiB.\n"
    assert (entries(folder), (folder / "notes.txt").exists()) == ([], True)
    assert read(store, [0]) == expected([0])
    assert run(command, [str(tmp_path / "typo")]).exit_code == 2
