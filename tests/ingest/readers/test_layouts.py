import pickle

import fsspec
import pytest

from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile
from streamds.ingest.readers.formats import FORMATS, MEDIA, SUFFIXES
from streamds.ingest.readers.layouts import find_units
from streamds.ingest.readers.options import ReadOptions
from tests.ingest.converting import parquet_bytes
from tests.ingest.readers.reading import read, write


@pytest.mark.parametrize(
    "names, units, passed",
    [
        ("a.jsonl B.JSON README.md LICENSE notes.txt plot.png run.py", "B.JSON a.jsonl", "notes.txt, plot.png, run.py"),
        ("a.txt b.md README.md", "a.txt b.md", "README.md"),
        ("train.jsonl test.txt", "test.txt train.jsonl", ""),
        (
            "licenses.jsonl license_plates.jsonl readme_texts.json",
            "license_plates.jsonl licenses.jsonl readme_texts.json",
            "",
        ),
        ("wiki_00 wiki_01 corpus.train", "corpus.train wiki_00 wiki_01", ""),
        ("a.old.txt a.new.txt", "a.new.txt a.old.txt", ""),
        ("val.source val.target train.de-en.de train.de-en.en", "train.de-en val", ""),
        ("train.en train.fr test.en", "test.en train", ""),
        ("a.en.jsonl a.fr.jsonl", "a.en.jsonl a.fr.jsonl", ""),
    ],
)
def test_which_files_are_data(tmp_path, names, units, passed):
    result = read(write(tmp_path, dict.fromkeys(names.split(), '{"a": 1}\n')))
    assert list(result.by_unit) == units.split()
    assert passed in result.notes and ("Passed over" in result.notes) == bool(passed)


def test_a_file_that_is_named_is_read_or_refused(tmp_path):
    write(tmp_path, {"README.md": "a\n", "rows.dat": '{"a": 1}\n', "rows.pkl": pickle.dumps([1]), "t.log": "a;b\n1;2"})
    assert read(tmp_path / "README.md").rows == [{"text": "a"}]
    assert read(tmp_path / "rows.dat").rows == [{"a": 1}]
    assert read(tmp_path / "t.log", format="csv").rows == [{"a": 1, "b": 2}]
    with pytest.raises(StreamdsError, match="Pickles can run code"):
        read(tmp_path / "rows.pkl")


def test_class_folders_are_labels(tmp_path):
    names = [
        "all/test/1.png",
        "all/train/dog/2.JPG",
        "all/train/train/3.png",
        "all/val/dog/4.png",
        "all/train/ant/5.png",
    ]
    result = read(write(tmp_path, {name: name for name in names} | {"all/classes.txt": "dog"}))
    assert result.labels == {"label": ["ant", "dog", "train"]}
    assert [(row["file"], row.get("label")) for row in result.rows] == sorted(
        zip(names, [None, 1, 2, 1, 0], strict=True)
    )
    assert all(row["image"] == row["file"].encode() for row in result.rows)


def test_a_class_may_bear_the_name_of_a_split(tmp_path):
    result = read(write(tmp_path / "a", dict.fromkeys(["val/train/1.png", "val/dog/2.png"], "x")))
    assert (result.labels["label"], set(result.splits.values())) == (["dog", "train"], {"validation"})
    result = read(write(tmp_path / "b", dict.fromkeys(["test_tube/1.png", "dog/2.png"], "x")))
    assert (result.labels["label"], set(result.splits.values()) - {""}) == (["dog", "test_tube"], {"train"})


def test_a_format_picks_its_files_from_a_folder(tmp_path):
    write(tmp_path, {"a.csv": "a\n1", "a.jsonl": '{"a": 2}', "a.png": "x", "b.png": "y", "c.png": "z"})
    assert read(tmp_path, format="json").rows == [{"a": 2}]
    assert len(read(tmp_path, format="media").rows) == 3
    assert read(tmp_path).rows == [{"a": 1}, {"a": 2}]


def test_a_metadata_file_describes_its_folder(tmp_path):
    write(tmp_path, {"clips/1.wav": b"1", "clips/2.wav": b"2", "metadata.csv": "file_name,words\nclips/2.wav,two\n"})
    with pytest.raises(StreamdsError, match=r"1\.wav: metadata.csv has no row"):
        read(tmp_path)
    assert read(tmp_path, strict=False).rows == [{"audio": b"2", "file": "clips/2.wav", "words": "two"}]


def test_a_metadata_file_in_parquet_and_a_row_whose_file_is_missing(tmp_path):
    rows = [{"file_name": f"{name}/1.png", "text": name} for name in "abc"]
    write(tmp_path, {"a/1.png": b"1", "b/1.png": b"2", "metadata.parquet": parquet_bytes(rows)})
    with pytest.raises(StreamdsError, match=r"metadata\.parquet: it has a row for c/1\.png"):
        read(tmp_path)
    result = read(tmp_path, strict=False)
    assert [(row["image"], row["text"]) for row in result.rows] == [(b"1", "a"), (b"2", "b")] and len(result.bad) == 1


def test_text_beside_a_picture_is_its_caption(tmp_path):
    write(tmp_path, {"1.png": b"1", "1.txt": "a cat\n", "2.png": b"2", "2.txt": "a dog"})
    assert [(row["image"], row["text"]) for row in read(tmp_path).rows] == [(b"1", "a cat"), (b"2", "a dog")]


@pytest.mark.parametrize(
    "option",
    [
        {"format": "xlsx"},
        {"encoding": "hex"},
        {"delimiter": '"'},
        {"names": "a,a"},
        {"skip_lines": -1},
        {"header": "no"},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(StreamdsError, match=next(iter(option))):
        ReadOptions(**option)


def test_no_suffix_belongs_to_two_formats():
    listed = " ".join([*(format.suffixes for format in FORMATS.values()), *MEDIA.values()]).split()
    assert len(SUFFIXES) == len(listed)


def test_a_record_whose_length_looks_like_json_is_still_a_tfrecord(tmp_path):
    path = write(tmp_path, {"part": b'{"' + bytes(10) + b"\n"}) / "part"
    file = SourceFile(fsspec.filesystem("file"), str(path), "part", 13, None)
    assert [unit.format for unit in find_units([file], ReadOptions())[0]] == ["tfrecord"]
