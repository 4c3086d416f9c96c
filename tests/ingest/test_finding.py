import bz2
import gzip
import lzma
import os
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import streamds as sds
from streamds.errors import StreamdsError
from streamds.ingest import files
from streamds.ingest.splits import assign_splits
from streamds.storage import Store
from tests.ingest.converting import ids_of, jsonl, numbered, run, sizes_of
from tests.servers.proxy import Rule


def test_folders_globs_and_lists_are_read_in_natural_order(raw, tmp_path):
    paths = [jsonl(raw / "deep" / f"part-{n}.jsonl", numbered(n, n + 1)) for n in (10, 2, 1)]
    jsonl(raw / ".ipynb_checkpoints/part-1.jsonl", numbered(0, 5))
    for number, source in enumerate(
        [raw, f"{raw}/", f"{raw}/*/part-*.jsonl", f"{raw}/**/*.jsonl", paths, raw.glob("deep/*")]
    ):
        run(source, tmp_path / str(number))
        assert ids_of(tmp_path / str(number)) == [1, 2, 10]
    assert [row["id"] for row in sds.open(raw.glob("deep/*"), cache=False)] == [1, 2, 10]


def test_odd_names_and_links(raw, dest, tmp_path):
    jsonl(raw / "a [1]*.jsonl", numbered(0, 1))
    jsonl(raw / os.fsdecode(b"b\xff.jsonl"), numbered(1, 2))
    (raw / "c").symlink_to(jsonl(tmp_path / "other/x.jsonl", numbered(2, 3)).parent)
    (raw / "circle").symlink_to(raw)
    run(raw, dest)
    assert ids_of(dest) == [0, 1, 2]
    run(raw / "a [1]*.jsonl", dest, mode="overwrite")
    assert ids_of(dest) == [0]


def test_a_dataset_inside_its_source_is_not_read_as_source(raw):
    jsonl(raw / "a.jsonl", [*numbered(0, 3), "{"])
    for _ in range(2):
        summary = run(raw, raw / "out", mode="sync", rejects=raw / "bad.jsonl")
    assert ids_of(raw / "out") == [0, 1, 2] and not summary.changed
    with pytest.raises(StreamdsError, match="is a dataset already"):
        run(raw / "out", raw / "copy")


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
def test_compressed_files_whole_and_cut_short(raw, dest, suffix):
    compress = {"gz": gzip, "zst": zstandard, "bz2": bz2, "xz": lzma}[suffix].compress
    halves = [jsonl(raw / "a", numbered(start, start + 500)).read_bytes() for start in (0, 500)]
    data = b"".join(map(compress, halves))
    (path := raw / f"a.jsonl.{suffix}").write_bytes(data[:-20])
    with pytest.raises(StreamdsError, match=f"a.jsonl.{suffix} cannot be read"):
        run(path, dest)
    assert not dest.exists()
    path.write_bytes(data)
    run(path, dest, shard_size=2000)
    assert ids_of(dest) == list(range(1000))


def test_a_zip_is_a_folder(raw, dest):
    with zipfile.ZipFile(raw / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x/train.csv", "id\n1\n2\n")
        archive.writestr("x/dev.csv", "id\n3\n")
        archive.writestr("x/README.md", "About")
        archive.writestr("__MACOSX/x/._train.csv", "junk")
    run(raw / "all.zip", dest)
    assert sizes_of(dest) == {"train": 2, "validation": 1}


def test_a_decompression_bomb_is_refused(raw, dest, monkeypatch):
    monkeypatch.setattr(files, "FREE_EXPANSION", 1 << 20)
    (raw / "a.txt.zst").write_bytes(zstandard.compress(b"aaaaaaa\n" * (4 << 20)))
    with pytest.raises(StreamdsError, match="expands to more than 500 times"):
        run(raw / "a.txt.zst", dest)
    assert not dest.exists()


@pytest.mark.parametrize(
    ("source", "words"),
    [("absent.csv", "no file or folder at"), ("*.csv", "no files to read"), ("", "no files"), ("pipe", "a pipe")],
)
def test_sources_that_hold_nothing(raw, dest, source, words):
    if source == "pipe":
        os.mkfifo(raw / source)
    with pytest.raises(StreamdsError, match=words):
        run(raw / source, dest)
    assert not dest.exists()


@pytest.mark.parametrize(
    "expected",
    [
        {"train.tsv": "train", "dev.tsv": "validation", "test.tsv.gz": "test", "contest.csv": None},
        {"data/test-00000-of-00002-ab.parquet": "test", "data/test-00001-of-00002-cd.parquet": "test"},
        {"val/a.csv": "validation", "val/train_wheels.csv": "validation", "train_test.csv": None},
        {"dev_matched.tsv": "dev_matched", "dev_mismatched.tsv": "dev_mismatched"},
        {"a_train.csv": "train", "bTrain.csv": "train", "test1.csv": "test", "test2.csv": "test"},
        {"wiki.test.tokens": "test", "wiki.valid": "validation"},
    ],
)
def test_splits_from_names(expected):
    assert assign_splits(expected) == expected


def test_unlike_columns_in_a_glob_are_noted(raw, dest):
    jsonl(raw / "train.jsonl", numbered(0, 1))
    jsonl(raw / "other.jsonl", [{"name": "x"}])
    notes = run(raw / "*.jsonl", dest).notes
    assert notes == ["other.jsonl, train.jsonl: share the split train but differ in their columns"]


def test_splits_that_are_given(raw, dest):
    train, test = jsonl(raw / "a.jsonl", numbered(0, 3)), jsonl(raw / "test.jsonl", numbered(3, 5))
    run({"one": train, "two": [train, test], "three": numbered(0, 1)}, dest)
    run(raw, dest, split="all")
    assert sizes_of(dest) == {"one": 3, "two": 5, "three": 1, "all": 5}


@pytest.mark.parametrize(
    "rules",
    [[], [Rule("whole", times=None)], [Rule("503", times=2), Rule("503", "GET", skip=2), Rule("cut", "GET", skip=4)]],
)
def test_files_on_the_web(web, raw, dest, rules):
    rows = [row | {"text": "x" * 2000} for row in numbered(0, 2500)]  # More than one request's worth.
    Store(web.home).write("a.jsonl", jsonl(raw / "a", rows).read_bytes())
    pq.write_table(pa.Table.from_pylist(numbered(2500, 2503)), f"{web.home}/b.parquet")
    web.proxy.set(rules=rules)
    run([f"{web.url}/a.jsonl?signature=secret-word", f"{web.url}/b.parquet"], dest)
    assert ids_of(dest) == list(range(2503))


def test_errors_about_the_web_hold_no_secret(web, dest):
    with pytest.raises(StreamdsError, match=r"a\.jsonl") as caught:
        run(f"{web.url}/a.jsonl?signature=secret-word", dest)
    assert "secret-word" not in str(caught.value) and caught.value.__cause__ is None


def test_a_buckets_options_go_to_no_other_store(web, s3, raw):
    Store(web.home).write("a.jsonl", jsonl(raw / "a", numbered(0, 2)).read_bytes())
    for options in (s3.options, {"s3": s3.options, "http": {"headers": {"X-Test": "1"}}}):
        run(f"{web.url}/a.jsonl", s3.url, storage_options=options, mode="append")
    assert ids_of(s3.url, storage_options=s3.options) == [0, 1]
    with pytest.raises(StreamdsError, match="read-only"):
        run(numbered(0, 1), web.url)


def test_from_bucket_to_bucket(s3, raw):
    store = Store(s3.url, storage_options=s3.options)
    for number in range(3):
        store.write(f"raw/{number}.jsonl", jsonl(raw / "a", numbered(number * 5, number * 5 + 5)).read_bytes())
    run(f"{s3.url}/raw", f"{s3.url}/out", storage_options=s3.options, workers=2)
    store.write("raw/1.jsonl", jsonl(raw / "a", numbered(20, 21)).read_bytes())
    summary = run(f"{s3.url}/raw/*.jsonl", f"{s3.url}/out", storage_options=s3.options, mode="sync")
    assert (summary.files_converted, summary.files_unchanged) == (1, 2)
    assert ids_of(f"{s3.url}/out", storage_options=s3.options) == [*range(5), 20, *range(10, 15)]
    assert not store.list("out/unfinished")
