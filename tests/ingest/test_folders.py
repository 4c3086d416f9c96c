"""Folders and tars as other tools write them."""

import json
import os
import re
import zipfile

import pytest
import zstandard

import streamds as sds
from streamds.errors import StreamdsError
from streamds.ingest.data_files import find_data
from streamds.ingest.finding import expand_braces
from tests.ingest.converting import found, parquet_bytes, rows_of, run
from tests.ingest.readers.reading import read, write
from tests.ingest.readers.test_records import tar


def folder(path, names):
    return write(path, dict.fromkeys(names.split(), '{"id": 1}\n'))


@pytest.mark.parametrize(
    ("names", "data", "said"),
    [
        ("p-0.parquet _temporary/0/p-0.parquet _SUCCESS", {"train": "p-0.parquet"}, "_temporary/0/p-0.parquet"),
        ("p-0.json _spark_metadata/0 _index.json _started_1", {"train": "p-0.json"}, "_index.json"),
        ("_a.jsonl _b.jsonl", {"train": "_a.jsonl _b.jsonl"}, ""),
        ("_day=1/p.parquet", {"train": "_day=1/p.parquet"}, ""),
        ("a.jsonl manifest.json run_stats.json", {"train": "a.jsonl"}, "manifest.json, run_stats.json"),
        ("a.txt b.txt metadata.json", {"train": "a.txt b.txt"}, "metadata.json"),
        ("a.tfrecord-0-of-2 a.tfrecord-1-of-2", {"train": "a.tfrecord-0-of-2 a.tfrecord-1-of-2"}, ""),
        ("metadata.json", {"train": "metadata.json"}, ""),
        ("0.tar 0.parquet 0_stats.json 1.tar 1.parquet metadata.csv", {"train": "0.tar 1.tar"}, "0.parquet"),
        ("by=bus/p.parquet by=train/p.parquet", {"train": "by=bus/p.parquet by=train/p.parquet"}, ""),
        ("2019.csv 2021.csv 2022.csv", {"train": "2019.csv 2021.csv 2022.csv"}, ""),
        ("1/train.csv 2/train.csv", {"train": "1/train.csv 2/train.csv"}, ""),
        ("dump.aa.txt dump.ab.txt", {"train": "dump.aa.txt dump.ab.txt"}, ""),
        (
            "x/train-00000-of-00001.parquet x/unsupervised-00000-of-00001.parquet",
            {"train": "x/train-00000-of-00001.parquet", "unsupervised": "x/unsupervised-00000-of-00001.parquet"},
            "",
        ),
    ],
)
def test_which_files_become_rows_and_what_is_said(raw, names, data, said):
    splits, notes = found(folder(raw, names))
    assert {split: " ".join(files) for split, files in splits.items()} == data
    assert said in notes and bool(said) == bool(notes)


def choices(source):
    """The files that each line of the refusal opens."""
    with pytest.raises(StreamdsError) as caught:
        found(source)
    lines = re.findall(r'sds\.open\("([^"]+)"(?:, split="(all)")?\)', str(caught.value))
    datas = (find_data([url], lambda _: None, split=split or None) for url, split in lines)
    return [" ".join(os.path.relpath(f.path, source) for unit in data.units for f in unit.files) for data in datas]


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        ("a.jsonl a.jsonl.gz b.jsonl b.jsonl.gz", "a.jsonl b.jsonl|a.jsonl.gz b.jsonl.gz"),
        ("a.csv a.jsonl", "a.csv|a.jsonl"),
        ("train.jsonl train/1.jsonl train/2.jsonl test.csv", "train.jsonl|train/1.jsonl train/2.jsonl"),
        ("p-0-of-1.jsonl p.jsonl", "p-0-of-1.jsonl|p.jsonl"),
        ("p-0-of-3.jsonl p-2-of-3.jsonl", "p-0-of-3.jsonl p-2-of-3.jsonl"),
        ("00.tar 01.tar 03.tar", "00.tar 01.tar 03.tar"),
        ("art.jsonl law.jsonl self_testing.jsonl", "art.jsonl law.jsonl|self_testing.jsonl|*"),
        ("extra/1.csv extra/2.csv train.csv", "extra/1.csv extra/2.csv|train.csv|*"),
        ("en/test.csv en/train.csv fr/train.csv", "en/test.csv en/train.csv|fr/train.csv|*"),
        ("dev/test.jsonl dev/train.jsonl", "dev/test.jsonl dev/train.jsonl|*"),
        ("csv/a.csv json/a.jsonl", "csv/a.csv|json/a.jsonl|*"),
        ("a.txt b.txt labels.csv", "a.txt b.txt|labels.csv|*"),
        ("p/1.png p/2.png p/3.png p/4.png train.jsonl", "p/1.png p/2.png p/3.png p/4.png|train.jsonl|*"),
    ],
)
def test_a_folder_with_two_readings_lists_lines_that_open_each(raw, names, groups):
    assert choices(folder(raw, names)) == groups.replace("*", names).split("|")


def test_copies_by_a_browser_and_in_an_archive(raw):
    write(raw, {"one/a.csv": "id\n1", "one/a (1).csv": "id\n1", "two/a.csv": "id\n1"})
    with zipfile.ZipFile(raw / "two/a.csv.zip", "w") as archive:
        archive.writestr("a.csv", "id\n1")
    for name in ("one", "two"):
        with pytest.raises(StreamdsError, match="seem to be copies"):
            found(raw / name)


@pytest.mark.parametrize(
    "saved",
    [
        {"jsonl": json.dumps},
        {"csv": lambda row: f"{','.join(row)}\n{','.join(map(str, row.values()))}\n"},
        {"parquet": lambda row: parquet_bytes([row])},
    ],
)
def test_files_with_unlike_columns_are_not_one_table(raw, saved):
    ((suffix, save),) = saved.items()
    texts = {f"texts/{name}.{suffix}": save({"id": 1, "text": "moss"}) for name in ("en", "fr")}
    write(raw, texts | {f"scores/en.{suffix}": save({"id": 1, "score": 3})})
    assert choices(raw)[:2] == [f"scores/en.{suffix}", " ".join(texts)]
    assert len(found(raw / "**")[0]["train"]) == 3
    assert choices(write(raw, {"urls.txt": "a"}))[:3] == [f"scores/en.{suffix}", " ".join(texts), "urls.txt"]


def test_a_key_that_only_some_rows_have_sets_no_file_apart(raw):
    write(raw, {"a.jsonl": '{"id": 1}\n{"id": 2, "note": "x"}\n', "b.jsonl": '{"id": 3}\n', "empty.jsonl": ""})
    assert len(found(raw)[0]["train"]) == 3


def test_a_split_is_chosen_and_only_a_lone_one_is_renamed(raw):
    folder(raw, "both/train.jsonl both/test.jsonl held/test.jsonl")
    assert (
        found(raw / "both", split="train")[0] == found(raw / "both/*", split="train")[0] == {"train": ["train.jsonl"]}
    )
    assert found(raw / "held", split="validation")[0] == {"validation": ["test.jsonl"]}
    assert found(raw / "held/test.jsonl", split="train")[0] == {"train": ["test.jsonl"]}
    for name, split in (("both", "validation"), ("held", "train")):
        with pytest.raises(StreamdsError, match=f"no split '{split}'"):
            found(raw / name, split=split)


def test_a_shard_of_a_single_line_is_a_row(raw, dest):
    rows = [{"words": ["a", "b"], "tags": [n, n]} for n in range(3)]
    write(raw, {"0.json": json.dumps(rows[0]), "1.json": "\n".join(map(json.dumps, rows[1:]))})
    assert list(sds.convert(raw, dest)) == rows


def test_a_job_that_never_finished_has_no_data(raw):
    with pytest.raises(StreamdsError, match="No data"):
        found(folder(raw, "_temporary/0/p-0.parquet"))


def test_only_what_spark_committed_and_kept_counts(raw):
    folder(raw, " ".join(f"part-0-tid-{job}-x.parquet _started_{job}" for job in (11, 12, 13)))
    removed = {11: [], 12: ["part-0-tid-11-x.parquet"]}
    write(raw, {f"_committed_{job}": json.dumps({"added": [], "removed": names}) for job, names in removed.items()})
    assert found(raw)[0] == {"train": ["part-0-tid-12-x.parquet"]}


@pytest.mark.parametrize("source", ["", "t", "t/**/*.parquet", "t/data", "t/data/day=1", "t/data/*/*.parquet"])
@pytest.mark.parametrize(
    ("log", "kind"),
    [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_a_table_with_a_log_is_refused(raw, source, log, kind):
    folder(raw, f"t/{log} t/data/day=1/p.parquet")
    with pytest.raises(StreamdsError, match=f"{kind} table.*its own library"):
        found(raw / source)
    assert found(raw / "t/data/day=1/p.parquet")[0] == {"train": ["p.parquet"]}


def test_a_lance_table_is_refused(raw):
    with pytest.raises(StreamdsError, match="Lance table"):
        found(folder(raw, "_versions/1.manifest _versions/latest_version_hint.json data/0a.lance"))


def test_a_zipped_table_is_refused(raw):
    with zipfile.ZipFile(raw / "t.zip", "w") as archive:
        archive.writestr("_delta_log/0.json", "{}")
        archive.writestr("p.parquet", parquet_bytes([{"id": 1}]))
    with pytest.raises(StreamdsError, match="Delta table"):
        found(raw / "t.zip")


def test_partitions_of_text_formats_are_columns(raw, dest):
    write(raw, {"day=1/to=a%2Fb/p.csv": "id\n1\n", "day=2/to=__HIVE_DEFAULT_PARTITION__/p.csv": "id\n2\n"})
    assert list(sds.convert(raw, dest)) == [{"id": 1, "day": 1, "to": "a/b"}, {"id": 2, "day": 2, "to": None}]


def test_braces_name_files(raw):
    assert expand_braces("{9..10}{,x}{a}") == ["9{a}", "9x{a}", "10{a}", "10x{a}"]
    folder(raw, "08.tar 09.tar 10.tar 11.tar {1,2}.tar")
    assert found(raw / "{08..10}.tar")[0] == {"train": ["08.tar", "09.tar", "10.tar"]}
    assert found(raw / "{0*,11}.tar")[0] == {"train": ["08.tar", "09.tar", "11.tar"]}
    assert found(raw / "{1,2}.tar")[0] == {"train": ["{1,2}.tar"]}
    with pytest.raises(StreamdsError, match=r"no file or folder at .*/12\.tar"):
        found(raw / "{10..12}.tar")


def test_braces_on_the_web(web, dest, tmp_path):
    write(tmp_path.joinpath(web.home), {f"{n:02}.jsonl": f'{{"id": {n}}}\n' for n in range(3)})
    run(f"{web.url}/{{00..02}}.jsonl?signature=x", dest)
    assert rows_of(dest) == [{"id": 0}, {"id": 1}, {"id": 2}]


@pytest.mark.parametrize(
    ("folders", "classes", "splits"),
    [
        ("cup steam_train test_card", ["cup", "steam_train", "test_card"], {"train"}),
        ("toy_train test_card", ["test_card", "toy_train"], {"train"}),
        ("_noise yes", ["_noise", "yes"], {"train"}),
        ("seg_train/cat seg_train/dog seg_test/cat", ["cat", "dog"], {"train", "test"}),
        ("train2017 val2017", None, {"train", "validation"}),
        ("cars_train cars_test", None, {"train", "test"}),
    ],
)
def test_folders_of_pictures_are_classes_or_splits(raw, dest, folders, classes, splits):
    pictures = sds.convert(write(raw, {f"{name}/_DSC1.jpg": b"x" for name in folders.split()}), dest)
    assert (pictures.label_names.get("label"), set(pictures.splits)) == (classes, splits)


@pytest.mark.parametrize(
    ("members", "rows", "said"),
    [
        ("data.README.1 README.md a.txt __meta__/a.csv Makefile b.txt LICENSE", "a:txt b:txt", "suffix: 5"),
        ("0001 0002", "0001:data 0002:data", ""),
        ("a.JPG a.TXT b.jpg b.txt", "a:jpg,txt b:jpg,txt", ""),
        ("v1.0.wav v1.1.wav", "v1:0.wav,1.wav", "first dot"),
        ("a.jpg b.jpg a.txt b.txt", "a:jpg b:jpg a:txt b:txt", "next to each other"),
    ],
)
def test_members_of_a_tar(raw, members, rows, said):
    result = read(write(raw, {"a.tar": tar(*((name, b"x") for name in members.split()))}))
    assert [f"{row.pop('__key__')}:{','.join(row)}" for row in result.rows] == rows.split()
    assert said in result.notes and bool(said) == bool(result.notes)


def test_zstd_with_the_longest_window(raw, dest):
    options = zstandard.ZstdCompressionParameters(window_log=31, write_content_size=False)
    packer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    data = packer.compress(b'{"id": 1}\n') + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) + packer.flush()
    assert zstandard.get_frame_parameters(data).window_size == 1 << 31
    assert list(sds.convert(write(raw, {"a.jsonl.zst": data}), dest)) == [{"id": 1}]
