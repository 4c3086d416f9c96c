"""Real files become whole datasets. The readers' own tests compare their values with other libraries'."""

import json

import pyarrow.parquet as pq
import pytest

from streamds.errors import StreamdsError
from tests.ingest.converting import rows_of, run, sizes_of
from tests.ingest.readers.reading import exactly, read

SIZES = {
    "sst2": {"train": 67_349, "validation": 872, "test": 1821},
    "multi30k": {"train": 29_000, "validation": 1014, "test": 1000},
    "gsm8k": {"train": 7473, "test": 1319},
    "tatqa": {"validation": 278},
    "hf-fixtures/wmt_en_ro": {"train": 11, "validation": 16, "test": 20},
    "ntrex-multilingual": {"train": 1997},
    "messy-mrpc": {"train": 3668, "validation": 408, "test": 1725},
    "messy-cola": {"train": 8551, "in_domain_dev": 527, "out_of_domain_dev": 516},
    "webdataset": {"train": 90 + 100 + 100 + 1000 + 3},
    "mosaic-mds": {"train": 9999},
    "hf-save-to-disk": {"train": 100},
}


@pytest.mark.parametrize("folder", SIZES)
def test_splits_and_counts(public_data, dest, folder):
    run(public_data / folder, dest)
    assert sizes_of(dest) == SIZES[folder]


@pytest.mark.parametrize(("folder", "rows"), [("instruct-chat", 1899), ("hf-fixtures", 101)])
def test_a_collection_of_datasets_is_one_only_on_request(public_data, dest, folder, rows):
    with pytest.raises(StreamdsError, match="several ways"):
        run(public_data / folder, dest)
    run(public_data / folder, dest, split="all")
    assert sizes_of(dest) == {"all": rows}


def test_mixed_answers_stay_as_they_are(public_data, dest):
    run(public_data / "tatqa", dest)
    assert exactly(rows_of(dest)) == exactly(json.loads((public_data / "tatqa/tatqa_dataset_dev.json").read_bytes()))


@pytest.mark.parametrize(("folder", "encoding"), [("gutenberg-en", "utf-8-sig"), ("gutenberg-latin1", "latin-1")])
def test_novels(public_data, dest, folder, encoding):
    run(public_data / folder, dest, text_by="file", encoding=encoding)
    novels = {path.name: path.read_bytes().decode(encoding) for path in (public_data / folder).glob("*.txt")}
    assert {row["file"]: row["text"] for row in rows_of(dest)} == novels


def test_single_files(public_data, tmp_path):
    paths = [*public_data.glob("parquet-testing/*.parquet"), *public_data.glob("csv-spectrum/csvs/*")]
    assert len(paths) > 35
    for path in paths:
        run(path, tmp_path / path.name)
        expected = pq.read_table(path).to_pylist() if path.suffix == ".parquet" else read(path).rows
        assert exactly(rows_of(tmp_path / path.name)) == exactly(expected), path.name
