"""What every kind of store does alike."""

import errno
import os
import pickle
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec  # noqa: F401
import pyarrow as pa
import pytest

import streamds as sds
from streamds.errors import StreamdsError
from streamds.storage import AlreadyExists, Damaged, Missing, Range, Retry, Store, filesystem
from tests.servers.fixtures import or_skip
from tests.servers.stores import azure_server, gcs_server
from tests.storage.blocks import CONTENTS, UNRACED, block, expected, read, stocked


@pytest.fixture(scope="module", params=["local", "memory", "s3", "gcs", "azure"])
def place(request, tmp_path_factory):
    if request.param in ("gcs", "azure"):
        with or_skip(gcs_server() if request.param == "gcs" else azure_server()) as bucket:
            yield bucket.url, bucket.options
    elif request.param == "s3":
        bucket, _ = request.getfixturevalue("running_s3")
        yield bucket.url, bucket.options
    else:
        yield "memory://tests" if request.param == "memory" else tmp_path_factory.mktemp("stores"), None


@pytest.fixture
def store(place):
    return Store(f"{place[0]}/{uuid.uuid4().hex}/", storage_options=place[1], retry=UNRACED)


def test_files_are_written_listed_read_and_deleted(store):
    assert store.list() == []
    store.write("a/b/odd name+é%20.bin", pa.py_buffer(b"12345"))
    store.start_write("ab", b"old").result()
    store.write("ab", bytearray(b"newer!"))
    store.write("empty", b"")
    assert [entry[:2] for entry in store.list()] == [("a/b/odd name+é%20.bin", 5), ("ab", 6), ("empty", 0)]
    [entry] = store.list("a")
    assert abs(entry.modified - time.time()) < 600
    assert store.read(entry.name, limit=5) == b"12345"
    assert store.start_read("ab", limit=1 << 30).result() == b"newer!"
    assert store.read("empty", limit=10) == b""
    assert (store.info("ab").size, store.info("empty").size) == (6, 0)
    assert store.stats["bytes_written"] == 14
    store.delete(["ab", "never there", "empty"])
    assert (store.exists("ab"), store.exists("a"), store.exists(entry.name)) == (False, False, True)
    with pytest.raises(Missing, match=f"{store.url}/ab is not there"):
        store.read("ab", limit=10)
    with pytest.raises(StreamdsError, match="larger than the limit of 4 B"):
        store.read(entry.name, limit=4)


def test_a_dataset_is_converted_appended_to_and_read(place):
    url, rows = f"{place[0]}/{uuid.uuid4().hex}", [{"number": number} for number in range(3000)]
    sds.convert(rows[:2000], url, storage_options=place[1])
    sds.convert(rows[2000:], url, storage_options=place[1], mode="append")
    assert list(sds.open(url, storage_options=place[1])) == rows


def test_ranges_come_in_order_also_after_pickling(store):
    store.write("shard", CONTENTS)
    numbers = [7, 8, 9, 2, 2, 39, 0, 30, 29]
    assert read(pickle.loads(pickle.dumps(store)), numbers) == expected(numbers)
    odd = [Range("shard", 5, 5), Range("shard", 10, 20), Range("shard", 15, 30), Range("shard", 9000, 9000)]
    assert list(store.read_ranges(odd)) == [b"", CONTENTS[10:20], CONTENTS[15:30], b""]
    assert list(store.read_ranges([])) == []


def test_damage_is_an_error_that_names_the_file(store):
    store.write("shard", CONTENTS[:100] + b"?" + CONTENTS[101:50_000])
    with pytest.raises(Damaged, match=f"{store.url}/shard is damaged: bytes 0 to 40000 fail their check"):
        read(store, [0])
    with pytest.raises(Damaged, match="ends before byte 80000"):
        read(store, [1])
    with pytest.raises(Damaged, match="shard is damaged"):
        list(store.read_ranges([Range("shard", 1 << 40, 1 << 41)]))
    with pytest.raises(Missing, match="gone is not there"):
        list(store.read_ranges([block(0, "gone")]))


def test_one_of_many_exclusive_writers_wins(store):
    if store.url.startswith("gs://"):
        pytest.skip("the emulator ignores conditions on uploads")

    def claim(number):
        try:
            store.write("versions/1", b"%d" % number, exclusive=True)
        except AlreadyExists:
            return None
        return b"%d" % number

    with ThreadPoolExecutor(6) as threads:
        winners = [winner for winner in threads.map(claim, range(6)) if winner]
    assert winners == [store.read("versions/1", limit=10)]
    assert [entry.name for entry in store.list()] == ["versions/1"]


@pytest.mark.parametrize("options", [{}, {"client_kwargs": {"trust_env": False}}], ids=["plain", "through-fsspec"])
def test_a_web_server_is_read_only(web, options):
    home = Store(web.home)
    home.write("a b#?%41", b"12345")
    home.write("empty", b"")
    store = stocked(web._replace(options=options))
    assert read(store, [3, 1]) == expected([3, 1])
    assert (store.read("a b#?%41", limit=5), store.read("empty", limit=5)) == (b"12345", b"")
    assert (store.info("shard").size, store.info("empty").size, store.exists("gone")) == (len(CONTENTS), 0, False)
    assert not store.can_list
    with pytest.raises(StreamdsError, match="cannot list"):
        store.list()
    with pytest.raises(StreamdsError, match="read-only"):
        store.write("new", b"")


@pytest.mark.parametrize("name", ["../secret", "a/../../secret", "{folder}/secret", "file://{folder}/secret"])
def test_names_stay_inside_unless_allowed(tmp_path, name):
    (tmp_path / "secret").write_bytes(b"outside")
    name = name.format(folder=tmp_path)
    with pytest.raises(StreamdsError, match="allow_outside=True"):
        list(Store(tmp_path / "data").read_ranges([Range(name, 0, 7)]))
    trusting = Store(tmp_path / "data", allow_outside=True)
    assert list(trusting.read_ranges([Range(name, 0, 7)])) == [b"outside"]
    with pytest.raises(StreamdsError, match="not deleted"):
        trusting.delete([name])


def test_outside_names_may_be_remote(remote, tmp_path):
    stocked(remote)
    inner = Store(f"{remote.url}/inner", storage_options=remote.options, allow_outside=True)
    local = Store(tmp_path, storage_options=remote.options, allow_outside=True)
    assert list(inner.read_ranges([block(1, "../shard")])) == expected([1])
    assert list(local.read_ranges([block(2, f"{remote.url}/shard")])) == expected([2])


def test_a_failed_local_write_leaves_the_old_file(tmp_path, monkeypatch):
    store = Store(tmp_path)
    store.write("file", b"old")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StreamdsError, match=r"Cannot write .*/file: No space left on device"):
        store.write("file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_exclusive_writes_need_no_hard_links(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", unsupported)
    Store(tmp_path).write("file", b"first", exclusive=True)
    with pytest.raises(AlreadyExists):
        Store(tmp_path).write("file", b"second", exclusive=True)
    assert (tmp_path / "file").read_bytes() == b"first"


def test_a_file_in_place_of_a_folder_is_no_race(tmp_path):
    (tmp_path / "versions").write_bytes(b"")
    with pytest.raises(StreamdsError, match="a file stands where a folder is needed"):
        Store(tmp_path).write("versions/1", b"", exclusive=True)


def test_a_pipe_in_place_of_a_file_is_an_error(tmp_path):
    os.mkfifo(tmp_path / "shard")
    with pytest.raises(Damaged):
        read(Store(tmp_path), [0])


def test_writing_to_an_absent_bucket_says_so(s3):
    with pytest.raises(StreamdsError, match="its bucket or repository is not there"):
        Store("s3://absent/data", storage_options=s3.options, retry=UNRACED).write("file", b"")


@pytest.mark.parametrize(
    ("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_back_end_names_its_extra(monkeypatch, scheme, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    for use in (Store, filesystem):
        with pytest.raises(StreamdsError, match=rf'{scheme}://lab/data: .*pip install "\.\[{extra}\]"'):
            use(f"{scheme}://lab/data")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Store("nonsense://lab"), "Cannot use nonsense://lab: Protocol not known"),
        (lambda: Store(3), "Expected a path or a URL"),
        (lambda: Store("a", retry=30), "must be a streamds.Retry"),
        (lambda: Store("a", storage_options="key"), "must be a dict"),
        (lambda: Store("a", cache="s3://lab/cache"), "folder on this machine"),
        (lambda: Retry(deadline=0), "deadline must be a positive number"),
        (lambda: Retry(stall=float("nan")), "stall must be a positive number"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(StreamdsError, match=message):
        make()
