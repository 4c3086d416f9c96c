import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from rich.cells import cell_len

from streamds.cli import COMMANDS, main
from tests.ingest.converting import ids_of, jsonl, numbered, rows_of, run, sizes_of


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


def cli(line, code=0, **options):
    result = CliRunner().invoke(main, line, catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def as_json(line, code=0):
    return json.loads(cli(f"{line} --json", code).stdout)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_the_screen(command):
    assert max(map(len, cli(f"{command} --help").stdout.splitlines())) <= 80


def test_convert_says_what_it_made_and_assumed():
    Path("a.csv").write_bytes("text;label\ndéjà vu;yes\ncafé crème;no\n".encode("utf-8-sig"))
    output = cli("convert a.csv out --label label --rename text=sentence --progress")
    assert "Converted 1 file: 2 rows" in output.stdout and "2 labels: no, yes" in output.stdout
    assert "separated by" in output.stdout and "100%" in output.stderr
    assert rows_of("out")[0] == {"sentence": "déjà vu", "label": 1}
    assert "Nothing changed" in cli("convert a.csv out --label label --rename text=sentence --mode sync").stdout


def test_convert_passes_its_flags_on():
    Path("a.txt").write_text("title\n1|007\n2|x\n")
    flags = "--format csv --delimiter | --no-header --names id,code --skip-lines 1 --type id=string --columns id"
    summary = as_json(f"convert one=a.txt two=a.txt out {flags} --shard-size 1KiB --workers 1")
    assert summary["rows_written"] == 4 and summary["splits"]["two"]["columns"]["id"]["type"] == "string"
    assert rows_of("out", split="one") == [{"id": "1"}, {"id": "2"}]


def test_convert_from_a_pipe():
    cli("convert - out", input='{"id": 1}\n{"id": 2}\n')
    assert ids_of("out") == [1, 2]


def test_failures_have_exit_codes():
    jsonl(Path("a.jsonl"), [{"id": 1}, "{", {"id": 2}])
    assert "line 2" in as_json("convert a.jsonl out", 1)["error"]
    assert cli("convert a.jsonl out", 1).stderr.startswith("Error: ")
    assert "is a file" in cli("convert out a.jsonl", 1).stderr
    cli("convert a.jsonl", 2)
    cli("convert a.jsonl out --rename id", 2)
    for command in ("info out", "head out", "verify out", "gc out", "export out b.csv", "index out"):
        assert "out" in cli(command, 1).stderr
    assert as_json("convert a.jsonl out --rejects bad.jsonl")["rows_rejected"] == 1


def test_info():
    run({"train": numbered(0, 3), "test": [{"x": float("inf")}]}, "out")
    run(numbered(3, 4), "out", mode="append")
    facts = as_json("info out --versions")
    assert (
        facts["splits"]["train"]["columns"]["id"] | {"type": "int64", "max": 3}
        == facts["splits"]["train"]["columns"]["id"]
    )
    assert [version["rows"]["train"] for version in facts["versions"]] == [3, 4]
    assert as_json("info out --version 1 --split train")["splits"]["train"]["rows"] == 3
    assert "5 to 5 characters" in cli("info out --versions").stdout


def test_head():
    run(
        [row | {"label": row["id"] % 2} for row in numbered(0, 50)],
        "out",
        labels={"label": ["even", "odd"]},
        block_rows=4,
        shard_size=300,
    )
    assert cli("head out -n 1 --skip 3").stdout == "row 3\n  id     3\n  text   row 3\n  label  1 (odd)\n"
    lines = cli("head out -n 30 --skip 9 --columns id --json").stdout.splitlines()
    assert list(map(json.loads, lines)) == [{"id": id} for id in range(9, 39)]
    assert "has 50 rows" in cli("head out --skip 50").stderr
    assert "Did you mean 'text'" in cli("head out --columns txet", 1).stderr


def test_users_text_stays_text_and_fits():
    nasty = "\x1b[2J\x1b]0;title\x07\x9b\u202e\r"
    rows = [{nasty: nasty, "wide" * 30: "漢字" * 500, "label": nasty, "nested": [{nasty: b"\x1b"}]}]
    run(rows, "out", labels=["label"])
    jsonl(Path(f"{nasty}.jsonl"), [{nasty: 1}, "{" + nasty])
    results = [cli(line, color=True) for line in ("head out", "head out --full", "info out", "head out --json")]
    assert all(cell_len(line) <= 80 for result in results[:3] for line in result.stdout.splitlines()[1:])
    results.append(cli(["convert", f"{nasty}.jsonl", "other"], 1, color=True))
    for result in results:
        assert result.output.replace("\n", "").isprintable()
    assert r"\x1b[2J" in results[0].stdout and json.loads(results[3].stdout)[nasty] == nasty
    assert results[0].stdout.count("漢") < results[1].stdout.count("漢") == 500


def test_export():
    run([{"id": 1, "text": "=A1"}], "out")
    assert as_json("export out a.parquet")["rows"] == 1
    assert pq.read_table("a.parquet").to_pylist() == rows_of("out")
    safe = cli("export out - --format csv --columns text")
    assert safe.stdout == "text\n'=A1\n" and "--raw" in safe.stderr
    assert cli("export out - --format csv --raw").stdout == "id,text\n1,=A1\n"


def test_verify_lists_damage():
    run(numbered(0, 100), "out", shard_size=500)
    assert "is sound: 100 rows" in " ".join(cli("verify out").stdout.split())
    first, second, *_ = Path("out/shards").iterdir()
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    assert len(as_json("verify out", 1)["problems"]) == 2


def test_gc():
    for start in range(3):
        run(numbered(start, start + 1), "out", mode="overwrite")
    assert "Would remove" in cli("gc out --dry-run").stdout and ids_of("out", version=1) == [0]
    assert as_json("gc out --keep 2 --grace 1h")["kept"] == [1, 2, 3]
    assert as_json("gc out --keep 2 --grace 0")["kept"] == [2, 3]
    assert len(os.listdir("out/shards")) == 2 and ids_of("out", version=2) == [1]


def test_index_reads_parquet_where_it_lies():
    def save(name, start):
        pq.write_table(pa.Table.from_pylist(numbered(start, start + 4)), f"data/{name}.parquet", row_group_size=2)

    os.mkdir("data")
    for start, name in enumerate(["train-0", "train-1", "test"]):
        save(name, start * 4)
    cli("index data")
    assert sizes_of("data") == {"train": 8, "test": 4} and not list(Path("data").rglob("*.arrow"))
    save("train-1", 100)
    assert "changed" in cli("head data --skip 5", 1).stderr
    assert as_json("index data")["files_unchanged"] == 2
    os.rename("data", "moved")
    assert ids_of("moved") == [0, 1, 2, 3, 100, 101, 102, 103]
    assert "allow_outside" in cli("index moved/test.parquet elsewhere").stdout
    assert "outside" in cli("head elsewhere", 1).stderr and "row 8" in cli("head elsewhere --allow-outside").stdout
    run(numbered(0, 1), "converted")
    assert "would replace" in cli("index moved converted", 1).stderr


def test_index_makes_columns_of_partitions():
    pq.write_to_dataset(pa.table({"id": [0, 1], "year": [2023, 2024]}), "data", partition_cols=["year"])
    assert as_json("index data")["notes"] == []
    assert rows_of("data") == [{"id": 0, "year": 2023}, {"id": 1, "year": 2024}]


def test_the_module_runs_without_torch():
    jsonl(Path("a.jsonl"), numbered(0, 2))
    command = [sys.executable, "-X", "importtime", "-m", "streamds", "convert", "a.jsonl", "out"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}, capture_output=True, text=True
    )
    assert "2 rows" in done.stdout and "streamds.ingest" in done.stderr and " torch" not in done.stderr
