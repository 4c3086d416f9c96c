import json
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from rich.cells import cell_len

import streamds as sds
from streamds.cli import main
from streamds.cli.flags import reworded
from streamds.errors import notice


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    sds.convert([{"text": "é " * n, "label": n % 2} for n in range(40)], "ds", labels={"label": ["no", "yes"]})
    Path("r.toml").write_text('dataset = "ds"\nprompt.q = "Q: {{ text }}"\ntokenize = {tokenizer="bytes", text="q"}')


def cli(line, code=0, charset="utf-8"):
    result = CliRunner(charset).invoke(main, line, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_stats_of_a_dataset():
    shown = cli("stats ds --tokenizer bytes --max-length 32 --batch-size 4 --html").stdout
    assert "█" in shown and "(yours) 32" in shown and "bottleneck" in shown and "50.0%" in shown
    assert max(map(cell_len, shown.split("\n"))) <= 80
    page = Path("stats.html").read_text()
    assert "<svg" in page and not any(outside in page for outside in ("<script", "src=", "href=", "url(", "@import"))
    assert "###" in cli("stats ds", charset="ascii").stdout


def test_a_recipe_serves_both_commands():
    assert json.loads(cli("stats r.toml --json").stdout)["lengths"][0]["max"] == 3 + 39 * 3 + 1
    assert json.loads(cli("stats r.toml --json --sample 10").stdout)["sampled"]
    plan = json.loads(cli("stats r.toml --json --tokens 1e6 --world-size 4").stdout)["plan"]
    assert plan["tokens"] == pytest.approx(1e6, rel=0.01)
    assert f"Plan for {plan['steps']:,} steps on 4 ranks" in cli("stats r.toml --tokens 1e6 --world-size 4").stdout
    assert "Q : ▁ </s>" in cli("preview r.toml -n 1 --html p.html").stdout
    assert "Preview of 1 row" in Path("p.html").read_text()


def test_every_column_of_text_is_tokenized_unless_one_is_named():
    sds.convert([{"pair": {"en": "a", "fr": "bb"}, "note": None}, {"pair": {"en": "", "fr": ""}, "note": "ccc"}], "two")
    found = json.loads(cli("stats two --tokenizer bytes --json").stdout)["lengths"]
    assert {each["name"]: each["max"] for each in found} == {"pair.en": 2, "pair.fr": 3, "note": 4}
    assert (
        "trained  b b </s>"
        in cli("preview two --tokenizer bytes --text pair.en --target pair.fr --style causal").stdout
    )


def test_the_names_of_a_recipes_tasks_are_not_taken_for_text():
    Path("mix.toml").write_text('tasks.a.dataset = "ds"\ntasks.b.dataset = "ds"')
    assert "Say which column" in cli("stats mix.toml --tokenizer bytes", 2).stderr
    found = json.loads(cli("stats mix.toml --tokenizer bytes --text text --json").stdout)["lengths"]
    assert [each["task"] for each in found] == ["a", "b"]


def test_a_terminal_gets_its_own_encoding_and_json_gets_utf_8():
    sds.convert([{"text": "é 猫"}], "cat")
    assert "é \\u732b" in cli("head cat", charset="cp1252").stdout
    assert "é \\u732b" in cli("preview cat", charset="cp1252").stdout
    assert json.loads(cli("head cat --json", charset="cp1252").stdout_bytes) == {"text": "é 猫"}


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("stats ds --text text", 2, "needs --tokenizer"),
        ("stats r.toml --tokenizer bytes", 2, "leave --tokenizer out"),
        ("stats r.toml --subset a", 2, "A recipe file has such keys"),
        ("stats ds --html r.toml", 2, "must end in .html"),
        ("stats ds --sample lots", 1, "sample must be"),
        ("stats ds --html r.toml/a.html", 1, "a.html"),
        ("preview ds --tokenizer bytes --text txt", 1, "Did you mean 'text'"),
        ("preview ds --tokenizer bytes --columns label", 1, "No column holds only text"),
        ("preview gone.yaml", 1, "no such file"),
    ],
)
def test_refusals(line, code, message):
    assert message in cli(line, code).stderr


@pytest.mark.parametrize(("url", "advised"), [("local", False), ("memory://lab/profiled", True)])
def test_a_cache_is_advised_for_remote_data_only(url, advised):
    sds.convert([{"text": "a"}], url, mode="overwrite")
    shown = " ".join(cli(f"stats {url}").stdout.split())
    assert "The bottleneck is read" in shown and ("disk cache" in shown) == advised


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("head two", "Choose one with --split."),
        ("head *.jsonl --version 1", "--version is for converted datasets"),
        ("head elsewhere", "open it with --allow-outside."),
        ("convert a.jsonl out --block-size big", "--block-size must be a size"),
        ("convert a.jsonl out --workers -1", "--workers must be at least"),
        ("convert bad.jsonl out", "name a file for them with --rejects."),
        ("export ds a.jsonl", "give --overwrite."),
        ("preview ds --tokenizer bytes --target text", "--style seq2seq for an encoder"),
        ("stats ds --tokens 1e6", "give --steps."),
        ("stats ds --tokens 1e6 --steps 3", "takes --tokens or --steps,"),
        ("stats ds --tokenizer bytes --world-size 0", "--world-size must be"),
        # Paths, the data's own names and the keys of a recipe file are no flags.
        ("head split=1/max_length", "split=1/max_length"),
        ("preview ds --tokenizer bytes --text max_length", "'max_length'"),
        ("preview cut.toml", "needs max_length="),
    ],
)
def test_messages_name_flags_and_not_keywords(line, said):
    Path("a.jsonl").write_text('{"n": 1}\n')
    Path("bad.jsonl").write_text('{"n": 1}\n{"n": \n{"n": 3}\n')
    Path("cut.toml").write_text('dataset = "ds"\ntokenize = {tokenizer = "bytes", truncation = true}')
    sds.convert({"a": [{"n": 1}], "b": [{"n": 2}]}, "two")
    sds.open("ds").export("rows.parquet")
    sds.index("rows.parquet", "elsewhere")
    assert said in cli(line, 1).stderr


def test_a_dict_of_options_is_reworded_as_a_pair():
    ctx = click.Context(main)
    main.get_command(ctx, "head")
    assert reworded(ctx, 'It needs storage_options={"anon": True}.') == "It needs --storage-option anon=true."


def test_notices_name_flags_too(monkeypatch):
    monkeypatch.setattr("streamds.cli.rows.count", lambda *_: notice("Try skip_lines=2."))
    assert "Try --skip-lines 2." in cli("head ds --skip 99").stderr
