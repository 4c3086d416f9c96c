"""Class names, images and audio of Hugging Face datasets, from reading to export."""

import json

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import streamds as sds
from streamds.cli import main
from streamds.format.features import features_in_card, features_of


@pytest.fixture(scope="module")
def theirs():
    import datasets as hf
    import pyarrow as pa

    features = hf.Features(
        label=hf.ClassLabel(names=["cat", "dog"]),
        image=hf.Image(mode="RGB"),
        sound=hf.Audio(sampling_rate=16000, decode=False),
        pages=hf.List(hf.Image()),
        boxes={"kind": hf.List(hf.ClassLabel(names=["a", "b"])), "area": hf.List(hf.Value("float32"))},
        text=hf.Value("string"),
    )
    file = {"bytes": b"\x89", "path": None}
    row = {"label": 1, "image": file, "sound": file, "pages": [file], "boxes": {"kind": [1], "area": [2]}, "text": "a"}
    return hf.Dataset(pa.Table.from_pylist([row, row], features.arrow_schema))


def exported_features(stream, path):
    import datasets

    stream.export(path)
    return datasets.Features.from_arrow_schema(pq.read_schema(path))


@pytest.mark.parametrize("way", ["convert", "index", "open", "object", "from_rows", "append", "save"])
def test_features_survive(theirs, raw, dest, way):
    pq.write_table(theirs.data.table, raw / "a.parquet")
    plain = theirs.data.table.replace_schema_metadata()
    ours = {
        "convert": lambda: sds.convert(raw, dest),
        "index": lambda: sds.index(raw),
        "open": lambda: sds.open(raw),
        "object": lambda: sds.convert(theirs, dest),
        "from_rows": lambda: sds.from_rows(theirs).shuffle().in_memory(),
        "append": lambda: sds.convert(raw, dest) and sds.convert(plain, dest, mode="append"),
        "save": lambda: sds.mix({"a": sds.index(raw), "b": sds.from_rows(theirs)}).drop("task").save(dest),
    }[way]()
    assert exported_features(ours, raw / "out.parquet") == theirs.features


def test_datasets_loads_what_the_command_exports(theirs, dest, tmp_path):
    import datasets

    sds.convert(theirs, dest)
    assert CliRunner().invoke(main, ["export", str(dest), str(tmp_path / "out/train.parquet")]).exit_code == 0
    assert datasets.load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "c")["train"].features == theirs.features


def test_a_feature_follows_a_new_name_and_ends_with_a_new_value(theirs, dest, tmp_path):
    ours = sds.convert(theirs, dest, rename={"image": "photo"}).rename(sound="clip").prompt(pages="{{ text }}")
    features = exported_features(ours, tmp_path / "out.parquet")
    assert (features["photo"], features["clip"]) == (theirs.features["image"], theirs.features["sound"])
    assert "pages" not in features_of(pq.read_schema(tmp_path / "out.parquet"))


def test_a_cards_features_mean_what_datasets_wrote(theirs):
    import datasets

    described = {name: json.loads(text) for name, text in features_in_card(theirs.features._to_yaml_list()).items()}
    assert datasets.Features.from_dict(described) == {k: v for k, v in theirs.features.items() if k != "text"}
