from pathlib import Path

import pytest

import streamds as sds
from tests.servers.stores import web_server

TOML = """
[tasks.reviews]
dataset = "../reviews"
weight = 1
holdout = { fraction = 0.25, side = "rest" }
prompt = { input = ["Good? {{ text }}", { file = "second.jinja" }], target = "{{ label }}", seed = 4 }

[tasks.echo]
dataset = "../reviews"
weight = 3
take = 5
prompt = "echo.toml"

[mix]
until = "first"

[shuffle]
seed = 7

[tokenize]
tokenizer = "bytes"
text = "input"
target = "target"
style = "causal"
"""
YAML = """
tasks:
  reviews:
    dataset: ../reviews
    holdout: 0.25
    prompt: {input: ["Good? {{ text }}", {file: second.jinja}], target: "{{ label }}", seed: 4}
  echo: {dataset: ../reviews, steps: [{take: 9}, {take: 5}], prompt: {file: echo.toml}}
mix: {weights: {reviews: 1, echo: 3}, until: first}
shuffle: {seed: 7}
tokenize: {tokenizer: bytes, text: input, target: target, style: causal}
"""


@pytest.fixture
def folder(tmp_path):
    sds.convert([{"text": f"row {n}", "label": n % 2} for n in range(20)], tmp_path / "reviews")
    sds.convert([{"text": "unseen", "label": 0}], tmp_path / "reviews", split="test", mode="append")
    (folder := tmp_path / "recipes").mkdir()
    (folder / "second.jinja").write_text("{{ text }} Liked?\n")
    (folder / "echo.toml").write_text('input = "{{ text }}"\ntarget = "{{ text }}"')
    return folder


def read(folder, text, name="recipe.toml", **options):
    (folder / name).write_text(text)
    return sds.read_recipe(folder / name, **options)


@pytest.mark.parametrize(("text", "name"), [(TOML, "a.toml"), (YAML, "a.yaml")])
def test_a_recipe_is_the_stream_that_python_would_build(folder, text, name):
    ds = sds.open(folder.parent / "reviews")
    reviews = ds.holdout(0.25)[0].prompt(input=["Good? {{ text }}", "{{ text }} Liked?"], target="{{ label }}", seed=4)
    tasks = {"reviews": reviews, "echo": ds.take(5).prompt(input="{{ text }}", target="{{ text }}")}
    mixed = sds.mix(tasks, weights=[1, 3], until="first").shuffle(seed=7)
    expected = list(mixed.tokenize("bytes", "input", target="target", style="causal"))
    assert len(expected) > 5 and list(read(folder, text, name)) == expected


def test_short_forms_and_another_split(folder):
    text = 'dataset = "../reviews"\nselect = ["text"]\nrename.text = "t"\nshuffle = false\nrepeat = 1\nbatch = 2'
    assert list(sds.Loader(read(folder, text, split="test"), format="numpy")) == [{"t": ["unseen"]}]
    endless = read(folder, "dataset: ../reviews\nrepeat:\ntake: 50", "a.yml")
    assert len(list(endless)) == 50


def test_few_shot_examples_keep_their_split(folder):
    text = 'dataset = "../reviews"\nprompt = {x = "{{ examples[0].text }}", shots = 1, examples = "../reviews"}'
    assert read(folder, text, split="test")[0]["x"].startswith("row ")


def test_a_schedule_and_a_tokenizer_beside_the_file(folder):
    from tokenizers import Tokenizer, models

    Tokenizer(models.WordLevel({"?": 0, "row 0": 1}, "?")).save(str(folder / "words.json"))
    text = (
        'tasks.a.dataset = "../reviews"\ntasks.b.dataset = "../reviews"\ntokenize = "words.json"\n'
        "mix.schedule = {0 = {a = 1, b = 0}, 2 = {a = 0, b = 1}}"
    )
    rows = list(read(folder, text).take(3))
    assert [(row["task"], row["input_ids"]) for row in rows] == [("a", [1]), ("a", [0]), ("b", [1])]


def test_paths_are_relative_to_a_remote_file(folder):
    expected = list(read(folder, TOML))
    with web_server(folder.parent) as server:
        assert list(sds.read_recipe(f"{server}/recipes/recipe.toml")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shufle = true", "at tasks.a.shufle: this key is unknown. Did you mean 'shuffle'"),
        ("tokenize = {tokenizer = 'bytes', max_lenght = 3}", "at tasks.a.tokenize.max_lenght: .*'max_length'"),
        ("tokenize.text = 'text'", "at tasks.a.tokenize.tokenizer: this key is needed"),
        ("tokenize = {tokenizer = 'bytes', text = 'txt'}", "at tasks.a.tokenize: .*Did you mean 'text'"),
        ("batch = {size = 2, drop_last = 'no'}", "at tasks.a.batch.drop_last: true or false"),
        ("batch = {size = 2, collate = 'os.system'}", "at tasks.a.batch.collate: .*runs no code"),
        ("map = 'os.system'", "at tasks.a.map: .*runs no code"),
        ("take = 'many'", "at tasks.a.take: count must be a whole number"),
        ("split = 'tset'", "at tasks.a.split: .*Did you mean 'test'"),
        ("prompt.x = 3", "at tasks.a.prompt.x: a template"),
        ("prompt.x = '{{ text'", "at tasks.a.prompt: "),
        ("prompt.x.file = 'gone.jinja'", "at tasks.a.prompt.x: Cannot read"),
        ("steps = [{take = 1}, {skip = -1}]", r"at tasks.a.steps\[1\].skip: "),
        ("holdout = {fraction = 0.1, side = 'test'}", "at tasks.a.holdout.side: "),
        ("shuffle = true\npermute = 1", "at tasks.a.permute: "),
        ("weight = 1\n[tasks.b]\ndataset = '../reviews'", "at tasks.b.weight: "),
        ("[tasks.b]\ndataset = 'gone'", "at tasks.b.dataset: "),
        ("[tasks.b]\ntake = 1", "at tasks.b.dataset: "),
        ("[mix]\nuntil = 'never'", "at mix: until must be"),
        ("take = = 1\n", "not valid TOML.*line 3"),
    ],
)
def test_an_error_names_the_file_and_the_key(folder, text, message):
    with pytest.raises(sds.StreamdsError, match=f"recipe.toml.*{message}"):
        read(folder, f'[tasks.a]\ndataset = "../reviews"\n{text}')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a table of keys and values is needed"),
        ("dataset: a\ntake: 1\ntake: 2", "at take: it is given twice"),
        ("tasks: &again {a: {tasks: *again}}", "holds itself"),
        ("dataset: !!python/object/apply:os.mkdir [ran]", "not valid YAML"),
        ("dataset: ../reviews\nprompt: {x: \"{{ lipsum.__globals__.os.mkdir('ran') }}\"}", "unsafe|lipsum"),
    ],
)
def test_yaml_runs_no_code_and_loses_no_key(folder, monkeypatch, text, message):
    monkeypatch.chdir(folder)
    with pytest.raises(sds.StreamdsError, match=message):
        list(read(folder, text, "a.yaml"))
    assert not Path("ran").exists()


def test_a_file_that_is_no_recipe(folder):
    for name, message in (("gone.toml", "no such file"), ("second.jinja", "is a .toml")):
        with pytest.raises(sds.StreamdsError, match=message):
            sds.read_recipe(folder / name)
