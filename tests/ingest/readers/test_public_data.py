import csv
import json

import pyarrow.parquet as pq
import pytest

from tests.ingest.readers.reading import exactly, read

COUNTS = {
    "sst2": [872, 1821, 67349],
    "multi30k": [1000, 29000, 1014],
    "gsm8k": [1319, 7473],
    "instruct-chat": [999, 300, 300, 300],
    "hf-fixtures": [14, 10, 10, 10, 20, 11, 16, 10],
    "ntrex-multilingual": [1997],
    "messy-mrpc": [408, 1725, 3668],
    "messy-cola": [527, 8551, 516],
    "webdataset": [3, 100, 90, 100, 1000],
    "hf-save-to-disk": [100],
}


@pytest.mark.parametrize("folder", COUNTS)
def test_counts(public_data, folder):
    assert list(map(len, read(public_data / folder).by_unit.values())) == COUNTS[folder]


def test_values(public_data):
    tatqa = json.loads((public_data / "tatqa/tatqa_dataset_dev.json").read_bytes())
    assert exactly(read(public_data / "tatqa").rows) == exactly(tatqa)
    assert len({row["id"] for row in read(public_data / "mosaic-mds").rows}) == 9999
    rows = read(public_data / "gutenberg-latin1", encoding="latin-1").rows
    novel = (public_data / "gutenberg-latin1/14155-8.txt").read_text("latin-1").split("\n")
    assert [row["text"] for row in rows] == list(filter(str.strip, novel))
    with open(public_data / "messy-mrpc/dev.tsv", encoding="utf-8-sig") as file:
        pairs = [row["#2 String"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
    assert [row["#2 String"] for row in read(public_data / "messy-mrpc/dev.tsv").rows] == pairs


def test_csv_spectrum(public_data):
    paths = [path for path in public_data.glob("csv-spectrum/csvs/*") if path.stem != "location_coordinates"]
    assert len(paths) == 11
    for path in paths:
        cells = [{name: "" if cell is None else str(cell) for name, cell in row.items()} for row in read(path).rows]
        assert cells == json.loads((path.parents[1] / f"json/{path.stem}.json").read_bytes()), path.name


def test_parquet(public_data):
    paths = list(public_data.glob("parquet-testing/*.parquet"))
    assert len(paths) > 20
    for path in paths:
        assert exactly(read(path).rows) == exactly(pq.read_table(path).to_pylist()), path.name
