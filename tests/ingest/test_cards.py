"""Subsets and splits, compared with what Hugging Face datasets finds in the same folder."""

import os
import random
from unittest import mock

import pytest
import yaml
from click.testing import CliRunner

import streamds as sds
from streamds.cli import main
from streamds.errors import StreamdsError
from streamds.ingest.ambiguity import Checks
from tests.ingest.converting import found, parquet_bytes, sizes_of
from tests.ingest.readers.reading import write

ROW = '{"id": 1}\n'
CONFIGS = [
    {"config_name": "one", "data_files": "a/train.jsonl"},
    {"config_name": "globs", "data_files": ["b/*.jsonl", "./a/t*"], "default": True},
    {"config_name": "named", "data_files": [{"split": "holdout", "path": "a/test*"}, {"split": "x", "path": ["b/**"]}]},
    {"config_name": "shared", "data_files": [{"split": "all", "path": "a/*"}, {"split": "test", "path": "a/test*"}]},
    {"config_name": "folder", "data_dir": "a"},
    {"config_name": "both", "data_dir": "b", "data_files": [{"split": "dev", "path": "deep/[0-9].jsonl"}]},
    {"config_name": "sharded", "data_dir": "c"},
]
FILES = "a/train.jsonl a/test.jsonl a/extra.jsonl b/1.jsonl b/_2.jsonl b/deep/3.jsonl b/.hidden.jsonl b/README.md"
FILES += " b/__old__/1.jsonl b/config.json b/deep/dataset_info.json"
FILES += " c/data/train_sft-00000-of-00001.jsonl c/data/odd-00000-of-00001-ab12.jsonl c/test.jsonl"


def card(**fields):
    return f"---\n{yaml.safe_dump(fields)}---\n# A title\n\n---\n"


def repository(folder, names, **fields):
    return write(folder, dict.fromkeys(names.split(), ROW) | ({"README.md": card(**fields)} if fields else {}))


def as_datasets_finds(folder, subset=None):
    import datasets

    files = datasets.load_dataset_builder(str(folder), subset, cache_dir=f"{folder}-cache").config.data_files
    return {str(split): sorted({os.path.relpath(path, folder) for path in paths}) for split, paths in files.items()}


def as_we_find(folder, subset=None):
    """As if the files that are in no split had other columns. With the same ones, they would be refused."""
    with mock.patch.object(Checks, "like_the_rest", return_value=[]):
        return {split: sorted(names) for split, names in found(folder, subset=subset)[0].items()}


def test_a_file_in_no_split_is_passed_over_only_if_it_is_unlike_the_data(raw):
    repository(raw, "dog_training.jsonl", configs=[{"config_name": "default"}])
    write(raw, {"scores.jsonl": '{"score": 1}\n'})
    assert list(sds.open(raw)) == [{"id": 1}]
    write(raw, {"law.jsonl": '{"id": 2}\n'})
    with pytest.raises(StreamdsError, match=r"(?s)only some of its files name a split.*law.jsonl"):
        sds.open(raw)
    assert list(sds.open(raw, split="all")) == [{"id": 1}, {"id": 2}]


def test_a_card_that_names_the_columns_says_that_there_is_no_header(raw):
    write(
        raw, {"a.csv": "cat,chat\ndog,chien\n", "README.md": card(configs=[{"config_name": "a", "names": ["x", "y"]}])}
    )
    assert list(sds.open(raw)["x"]) == ["cat", "dog"]


def test_a_sample_beside_its_file_is_a_copy(raw):
    with pytest.raises(StreamdsError, match="seem to be copies"):
        sds.open(repository(raw, "train.jsonl train_small.jsonl"))


@pytest.mark.parametrize("subset", [None, *(config["config_name"] for config in CONFIGS)])
def test_a_cards_subsets_are_those_of_datasets(raw, subset):
    repository(raw, FILES, configs=CONFIGS)
    assert as_we_find(raw, subset) == as_datasets_finds(raw, subset)


@pytest.mark.parametrize(
    "names",
    [
        "a.jsonl b/c.jsonl config.json __old__/a.jsonl",
        "train.jsonl dev.jsonl my_test_file.jsonl holdout.jsonl",
        "data/train/1.jsonl data/val-2/1.jsonl data/test/train.jsonl unsupervised/1.jsonl",
        "data/train-00000-of-00001.jsonl data/unsupervised-00000-of-00001.jsonl data/test.jsonl extra.jsonl",
        "en/train_1.jsonl fr/train_2.jsonl en/eval.jsonl contest.jsonl",
    ],
)
def test_splits_that_a_card_does_not_list_are_those_of_datasets(raw, names):
    assert as_we_find(repository(raw, names, configs=[{"config_name": "default"}])) == as_datasets_finds(raw)


def test_random_names_under_a_card_are_split_as_by_datasets(tmp_path):
    words = ["train", "Train", "training", "dev", "val", "test", "eval", "data", "contest", "x", "7"]
    for seed in range(25):
        draw = random.Random(seed)

        def part(draw=draw):
            return draw.choice(["", "-", "_", "."]).join(draw.choices(words, k=draw.randint(1, 2)))

        names = {"/".join(part() for _ in range(draw.choice([1, 1, 1, 2]))) + ".jsonl" for _ in range(4)}
        folder = repository(tmp_path / str(seed), " ".join(names), configs=[{"config_name": "default"}])
        assert as_we_find(folder) == as_datasets_finds(folder), names


def test_a_subset_must_be_known_or_the_default(raw):
    repository(raw, FILES, configs=[config | {"default": False} for config in CONFIGS])
    with pytest.raises(StreamdsError, match=r"several subsets.*'one', 'globs', 'named'"):
        found(raw)
    with pytest.raises(StreamdsError, match=r"no subset 'glob'. Did you mean 'globs'\? Available: 'one'"):
        found(raw, subset="glob")
    with pytest.raises(StreamdsError, match="listed in a dataset card"):
        found(raw / "a", subset="one")
    with pytest.raises(StreamdsError, match="not for a Python object"):
        sds.convert([{"id": 1}], raw / "out", subset="one")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("configs: [", "cannot be read"),
        ("configs: 3", "lists of mappings"),
        ("configs:\n- data_files: a", "'config_name' is missing"),
        ("configs:\n- config_name: a\n  data_files: ../secret.jsonl", "outside its folder"),
        ("configs:\n- config_name: a\n  data_files: [a.jsonl, b.jsonl]", "lists b.jsonl, which is missing"),
        ("configs:\n- config_name: a\n  filters: [[id, '>', 1]]", "sets filters"),
        ("configs:\n- config_name: 2024\n  data_files: x/*", "lacks the files of the subset '2024'"),
    ],
)
def test_a_faulty_card_is_named(raw, text, words):
    with pytest.raises(StreamdsError, match=words):
        found(write(raw, {"a.jsonl": ROW, "README.md": f"---\n{text}\n---\n"}))


def test_a_card_saved_on_windows_and_a_readme_that_is_no_card(raw):
    text = card(configs=[{"config_name": "a", "data_files": "a.jsonl"}])
    write(repository(raw, "a.jsonl b.jsonl"), {"README.md": text.replace("\n", "\r\n").encode("utf-8-sig")})
    assert as_we_find(raw) == {"train": ["a.jsonl"]}
    write(raw, {".huggingface.yaml": "configs:\n- config_name: b\n  data_files: b.jsonl\n"})
    assert as_we_find(raw) == {"train": ["b.jsonl"]}
    (raw / ".huggingface.yaml").unlink()
    assert as_we_find(write(raw, {"README.md": "---\ntitle: [\n---\n"})) == {"train": ["a.jsonl", "b.jsonl"]}


def test_a_split_that_was_not_copied_is_left_out(raw):
    splits = [{"split": name, "path": f"{name}/*"} for name in ("train", "dev", "test")]
    repository(raw, "train/a.jsonl dev/a.jsonl", configs=[{"config_name": "a", "data_files": splits}])
    assert "split test is left out" in found(raw)[1]
    assert found(raw, split="dev")[0] == {"dev": ["dev/a.jsonl"]}


def test_a_cards_reading_options_are_followed(raw, dest):
    config = {"config_name": "a", "sep": "§", "header": None, "column_names": ["x", "y"], "encoding": "cp1252"}
    write(raw, {"README.md": card(configs=[config]), "a.csv": "é§b\n".encode("cp1252")})
    assert list(sds.convert(raw, dest)) == [{"x": "é", "y": "b"}]


def test_a_cards_class_names_apply_to_names_and_numbers(raw, dest):
    names = {"class_label": {"names": {"0": "bad", "1": "good"}}}
    features = [{"name": "mood", "dtype": names}, {"name": "tags", "sequence": names}]
    files = {"train.jsonl": '{"mood": "good", "tags": [1, 0]}\n', "test.jsonl": '{"mood": 0, "tags": ["good"]}\n'}
    rows = sds.convert(write(raw, files | {"README.md": card(dataset_info={"features": features})}), dest)
    assert rows.label_names == {"mood": ["bad", "good"], "tags": ["bad", "good"]}
    assert [*rows, *sds.open(dest, split="test")] == [{"mood": 1, "tags": [1, 0]}, {"mood": 0, "tags": [1]}]


@pytest.mark.parametrize("command", ["convert", "index"])
def test_commands_take_a_subset(raw, dest, command):
    files = {f"{name}/train.parquet": parquet_bytes([{"id": 1}] * size) for name, size in {"a": 1, "b": 2}.items()}
    write(raw, files | {"README.md": card(configs=[{"config_name": name, "data_dir": name} for name in "ab"])})
    assert CliRunner().invoke(main, [command, str(raw), str(dest), "--subset", "b"]).exit_code == 0
    assert sizes_of(dest) == {"train": 2}
