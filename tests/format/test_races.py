"""Commits beside clean-ups, in real processes and at chosen moments."""

import errno
import os
import subprocess
import sys
from contextlib import suppress

import pytest

import streamds as sds
from streamds.errors import StreamdsError
from streamds.format import Contents, Destination, collect_garbage, commit, list_versions
from streamds.format.versions import write_pointer
from streamds.sources import open_split, verify
from streamds.storage import Store
from streamds.storage.local import LocalBackend
from tests.format.datasets import files_of, numbered, read_rows, write, write_shards
from tests.servers.fixtures import running_s3, s3  # noqa: F401
from tests.servers.proxy import Rule

APPENDER = """
import sys, streamds as sds
url, options, first = sys.argv[1], eval(sys.argv[2]), int(sys.argv[3])
for n in range(first, first + 8):
    try:
        sds.convert([{"n": n}], url, mode="append", storage_options=options)
        print(n)
    except sds.StreamdsError:
        pass
"""
KILLED = """
import os, sys, streamds as sds
left = int(sys.argv[2])
def kill(event, arguments):
    global left
    if event in ("os.link", "os.rename", "os.remove") and (left := left - 1) < 0:
        os._exit(9)
sds.convert([{"n": 0}], "warm")
while (child := os.fork()) and os.waitpid(child, 0)[1]:
    left += 1
if not child:
    url = f"{sys.argv[1]}/{left}"
    sds.convert([{"n": 0}], url)
    sys.addaudithook(kill)
    sds.convert("more.jsonl", url, mode="append")
    os._exit(0)
"""


def numbers(url, **options):
    return sorted(row["n"] for row in sds.open(url, **options))


def before(monkeypatch, method, suffix, action):
    """Runs ``action`` once, just before the local store next writes or deletes a file whose name ends so."""
    real = getattr(LocalBackend, method)

    def interposed(backend, name, *arguments):
        if name.endswith(suffix):
            monkeypatch.setattr(LocalBackend, method, real)
            action()
        real(backend, name, *arguments)

    monkeypatch.setattr(LocalBackend, method, interposed)


@pytest.mark.parametrize(("place", "grace"), [("local", 3600), ("local", 0), ("s3", 3600)])
def test_no_acknowledged_append_is_lost_beside_gc(tmp_path, request, place, grace):
    url, options = (str(tmp_path), None) if place == "local" else request.getfixturevalue("s3")[3:]
    sds.convert([{"n": -1}], url, storage_options=options)
    store = Store(url, storage_options=options)
    command = [sys.executable, "-c", APPENDER, url, repr(options)]
    writers = [subprocess.Popen([*command, str(first)], stdout=subprocess.PIPE) for first in (0, 100, 200)]
    for writer in writers:
        while writer.returncode is None:
            collect_garbage(store, grace=grace)
            with suppress(subprocess.TimeoutExpired):
                writer.wait(0.05)
    acknowledged = sorted(int(n) for writer in writers for n in writer.communicate()[0].split())
    assert numbers(url, storage_options=options) == [-1, *acknowledged]
    assert len(acknowledged) == 24 or not grace
    assert not verify(store).problems


@pytest.mark.parametrize("grace", [0, 3600])
def test_a_slow_writer_cannot_take_the_number_of_a_removed_version(tmp_path, monkeypatch, grace):
    def rivals():
        for n in (1, 2, 3):
            write(tmp_path, numbered(n, n + 1), mode="append")
        collect_garbage(Store(tmp_path), grace=grace)

    write(tmp_path, numbered(0, 1))
    before(monkeypatch, "put", ".index", rivals)
    if grace:
        assert read_rows(write(tmp_path, numbered(4, 5), mode="append")) == numbered(0, 5)
    else:
        with pytest.raises(StreamdsError, match="was removed before"):
            write(tmp_path, numbered(4, 5), mode="append")
        assert read_rows(open_split(tmp_path)) == numbered(0, 4)


def test_gc_spares_the_files_of_a_commit_under_way(tmp_path, monkeypatch):
    write(tmp_path, numbered(0, 1))
    before(monkeypatch, "put", ".index", lambda: collect_garbage(Store(tmp_path), grace=0))
    assert read_rows(write(tmp_path, numbered(1, 2), mode="append")) == numbered(0, 2)
    assert not verify(Store(tmp_path)).problems


def test_gc_spares_old_files_that_a_commit_takes_up_again(tmp_path, monkeypatch):
    write(tmp_path, numbered(0, 1))
    write(tmp_path, numbered(1, 2), mode="overwrite")
    before(monkeypatch, "put", ".remove", lambda: write(tmp_path, numbered(0, 1), mode="overwrite"))
    collect_garbage(Store(tmp_path), grace=0)
    assert read_rows(open_split(tmp_path)) == numbered(0, 1) and not verify(Store(tmp_path)).problems


def test_a_commit_gives_way_to_a_clean_up_that_is_deleting_its_files(tmp_path, monkeypatch):
    def late_commit():
        with pytest.raises(StreamdsError, match="was removed before"):
            Destination(Store(tmp_path), "append").commit({"train": Contents(shards)})

    write(tmp_path, numbered(0, 1))
    shards = write_shards(tmp_path, numbered(1, 2))
    before(monkeypatch, "delete", ".arrow", late_commit)
    assert collect_garbage(Store(tmp_path), grace=0).names == [shards[0]["name"]]
    assert read_rows(open_split(tmp_path)) == numbered(0, 1)


def test_a_pointer_to_a_removed_version_leads_to_the_newest(tmp_path):
    for n in range(6):
        write(tmp_path, numbered(n, n + 1), mode="append")
    collect_garbage(Store(tmp_path), grace=0)
    write_pointer(Store(tmp_path), 1)
    assert read_rows(open_split(tmp_path)) == numbered(0, 6)


def test_gc_frees_a_full_disk(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(tmp_path, numbered(0, 1))
    write(tmp_path, numbered(1, 2), mode="overwrite")
    with monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "put", full)
        collect_garbage(Store(tmp_path), grace=0)
    assert len(files_of(tmp_path / "shards")) == 1 and read_rows(open_split(tmp_path)) == numbered(1, 2)
    collect_garbage(Store(tmp_path), grace=0)
    assert [version.number for version in list_versions(Store(tmp_path))] == [2]


def test_the_rerun_of_an_append_that_was_killed_at_any_step_adds_its_rows_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commit, "_FINISHING_SECONDS", 0.01)
    (tmp_path / "more.jsonl").write_text('{"n": 1}\n{"n": 2}\n')
    subprocess.run([sys.executable, "-c", KILLED, "killed", "0"], check=True)
    *killed, _ = sorted((tmp_path / "killed").iterdir(), key=lambda path: int(path.name))
    assert {tuple(numbers(url)) for url in killed} == {(0,), (0, 1, 2)}
    for url in killed:
        collect_garbage(Store(url), grace=0)
        sds.convert("more.jsonl", url, mode="append")
        assert numbers(url) == [0, 1, 2]
        sds.convert("more.jsonl", url, mode="append")
        assert numbers(url) == [0, 1, 2] and not files_of(url / "intents")


def test_a_service_with_no_conditional_writes_is_refused_before_the_work(s3):  # noqa: F811
    s3.proxy.set(rules=[Rule("501", r"(?is)^PUT .*if-none-match", None)])
    with pytest.raises(StreamdsError, match="does not support conditional writes"):
        sds.convert(numbered(0, 3), s3.url, storage_options=s3.options)
    assert not s3.proxy.log("PUT .*shards")


def test_a_killed_shuffle_leaves_no_temporary_file(tmp_path):
    script = """
import os, sys, streamds as sds, streamds.ingest.shuffling as shuffling
shuffling.MEMORY = 1000
def rows():
    yield from ({"n": n} for n in range(20_000))
    print(sum(os.path.realpath(f"/proc/self/fd/{n}").startswith(os.environ["TMPDIR"]) for n in range(64)), flush=True)
    os._exit(9)
sds.convert(rows(), sys.argv[1], shuffle=True)
"""
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", script, tmp_path / "data"]
    ended = subprocess.run(command, env=os.environ | {"TMPDIR": str(scratch)}, capture_output=True)
    assert ended.returncode == 9 and not list(scratch.iterdir())
    assert int(ended.stdout) == 1 or sys.platform != "linux"
