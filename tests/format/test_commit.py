import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from streamds.errors import StreamdsError
from streamds.format import Contents, Destination, ShardWriter, collect_garbage
from streamds.sources import open_split, read_split, verify
from streamds.storage import Store
from streamds.storage.local import LocalBackend
from tests.format.datasets import files_of, numbered, read_identities, read_rows, write, write_shards
from tests.servers.fixtures import running_s3, s3  # noqa: F401


def test_append_adds_rows_and_touches_nothing_old(tmp_path):
    first = write(tmp_path, numbered(0, 100))
    before = files_of(tmp_path)
    del before["streamds.json"]
    second = write(tmp_path, numbered(100, 200), mode="append")
    assert read_rows(second) == numbered(0, 200)
    assert before.items() <= files_of(tmp_path).items()
    assert read_rows(first) == read_rows(second.at_version(1)) == numbered(0, 100)
    assert read_identities(second)[:100] == read_identities(first) and len(set(read_identities(second))) == 200


def test_create_refuses_a_split_that_exists_but_adds_another(tmp_path):
    train = write(tmp_path, numbered(0, 3))
    with pytest.raises(StreamdsError, match=r"already has a split 'train'.*append"):
        write(tmp_path, numbered(3, 6))
    assert write(tmp_path, numbered(3, 6), split="test").splits == ("train", "test")
    assert open_split(tmp_path).fingerprint == train.fingerprint


def test_overwrite_replaces_or_removes_only_the_named_splits(tmp_path):
    for split in ("train", "test", "extra"):
        write(tmp_path, numbered(0, 3), split=split)
    changes = {"train": Contents(write_shards(tmp_path, [{"other": 1}])), "extra": None}
    assert Destination(Store(tmp_path), "overwrite").commit(changes) == 4
    assert open_split(tmp_path).splits == ("train", "test")
    assert read_rows(open_split(tmp_path)) == [{"other": 1}]
    assert read_rows(open_split(tmp_path, split="test")) == numbered(0, 3)


def test_no_change_makes_no_version(tmp_path):
    write(tmp_path, numbered(0, 3))
    assert write(tmp_path, numbered(0, 3), mode="overwrite").version == write(tmp_path, mode="append").version == 1


def test_a_sum_that_is_nan_does_not_pass_for_a_change(tmp_path):
    rows = [{"x": float("inf")}, {"x": -float("inf")}]
    assert [write(tmp_path, rows, mode="overwrite").version for _ in range(2)] == [1, 1]


def test_a_split_with_no_rows_keeps_its_schema(tmp_path):
    Destination(Store(tmp_path)).commit({"train": Contents([], schema=pa.schema({"text": pa.large_string()}))})
    reader = open_split(tmp_path)
    assert (reader.num_rows, reader.schema, read_rows(reader)) == (0, pa.schema({"text": pa.string()}), [])
    assert read_rows(write(tmp_path, numbered(0, 2), mode="append")) == numbered(0, 2)


def test_shards_can_be_kept_dropped_and_annotated(tmp_path):
    shards = [write_shards(tmp_path, numbered(n, n + 5), origin=f"{n}.txt")[0] | {"unit": n} for n in (0, 5, 10)]
    Destination(Store(tmp_path)).commit({"train": Contents(shards, metadata={"sources": {"a": 1}})})
    before = read_identities(open_split(tmp_path))
    Destination(Store(tmp_path), "append").commit({"train": Contents([], metadata={"sources": {"b": 2}})})
    destination = Destination(Store(tmp_path), "overwrite")
    contents = destination.contents("train")
    assert (contents.shards, contents.metadata) == (shards, {"sources": {"a": 1, "b": 2}})
    destination.commit({"train": Contents(contents.shards[1:])})
    assert read_identities(open_split(tmp_path)) == before[5:]
    assert open_split(tmp_path).statistics["n"].min == 5


def test_label_names_may_grow_but_not_change(tmp_path):
    write(tmp_path, numbered(0, 2), label_names={"n": ["no", "yes"]})
    assert write(tmp_path, numbered(0, 1), mode="append").label_names == {"n": ("no", "yes")}
    grown = write(tmp_path, numbered(2, 3), mode="append", label_names={"n": ["no", "yes", "maybe"]})
    assert grown.label_names == {"n": ("no", "yes", "maybe")}
    with pytest.raises(StreamdsError, match="change their meaning"):
        write(tmp_path, numbered(0, 2), mode="append", label_names={"n": ["yes", "no"]})


def test_racing_appends_all_land(tmp_path):
    def prepare(start):
        return Destination(Store(tmp_path), "append"), {
            "train": Contents(write_shards(tmp_path, numbered(start, start + 5)))
        }

    with ThreadPoolExecutor(6) as threads:
        versions = threads.map(lambda job: job[0].commit(job[1]), [prepare(start) for start in range(0, 30, 5)])
        assert sorted(versions) == [1, 2, 3, 4, 5, 6]
    reader = open_split(tmp_path)
    assert sorted(read_rows(reader), key=lambda row: row["n"]) == numbered(0, 30)
    assert len(set(read_identities(reader))) == 30


def test_equal_appends_that_race_on_s3_all_land(s3):  # noqa: F811
    store = Store(s3.url, storage_options=s3.options)
    with ShardWriter(store) as writer:
        writer.write(pa.Table.from_pylist(numbered(0, 2)))
        changes = {"train": Contents(writer.close())}
    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(lambda _: Destination(store, "append").commit(changes), range(3))) == [1, 2, 3]
    assert collect_garbage(store, grace=0).kept == [3] and not verify(store).problems
    assert read_rows(read_split(store)) == numbered(0, 2) * 3


@pytest.mark.parametrize("mode", ["create", "overwrite", "append"])
def test_a_rival_that_commits_at_the_last_moment(tmp_path, monkeypatch, mode):
    put = LocalBackend.put

    def rival_first(backend, name, data, exclusive):
        if exclusive:
            monkeypatch.undo()
            write(tmp_path, numbered(0, 2))
        put(backend, name, data, exclusive)

    monkeypatch.setattr(LocalBackend, "put", rival_first)
    if mode == "append":
        assert read_rows(write(tmp_path, numbered(2, 4), mode=mode)) == numbered(0, 4)
    else:
        with pytest.raises(StreamdsError, match="Another writer changed the split 'train'"):
            write(tmp_path, numbered(2, 4), mode=mode)
        assert read_rows(open_split(tmp_path)) == numbered(0, 2)


def test_stopped_at_any_write_it_leaves_the_old_dataset_and_a_rerun_is_clean(tmp_path, monkeypatch):
    def overwrite(folder):
        return write(folder, numbered(10, 12), numbered(12, 14), mode="overwrite")

    write(tmp_path / "old", numbered(0, 2))
    overwrite(shutil.copytree(tmp_path / "old", tmp_path / "clean"))
    put = LocalBackend.put
    for allowed in range(6):  # Two shards, the ledger, the intent, the version and the pointer.
        folder, count = shutil.copytree(tmp_path / "old", tmp_path / str(allowed)), itertools.count()

        def failing(*arguments, count=count, allowed=allowed):
            if next(count) >= allowed:
                raise OSError(28, "No space left on device")
            put(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(LocalBackend, "put", failing)
            if allowed < 5:
                with pytest.raises(StreamdsError, match="No space"):
                    overwrite(folder)
                assert read_rows(open_split(folder)) == numbered(0, 2)
            else:
                assert read_rows(overwrite(folder)) == numbered(10, 14)
        overwrite(folder)
        assert files_of(folder) == files_of(tmp_path / "clean")


def test_shards_that_are_gone_are_not_committed(tmp_path):
    (shard,) = write_shards(tmp_path, numbered(0, 2))
    (tmp_path / shard["name"]).unlink()
    with pytest.raises(StreamdsError, match="was removed before"):
        Destination(Store(tmp_path)).commit({"train": Contents([shard])})


def test_an_index_that_readers_would_refuse_is_not_committed(tmp_path):
    with pytest.raises(StreamdsError, match=r"4.0 MiB of names"):
        write(tmp_path, numbered(0, 2), label_names={"n": ["x" * 1000] * 5000})
    assert not (tmp_path / "versions").exists()
