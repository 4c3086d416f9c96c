"""TensorFlow runs in one process of its own, since its threads would upset the tests that fork."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import streamds as sds

ROWS = [{"text": "x" * (n % 5), "label": n % 2, "n": n, "tags": ["a"] * (n % 3)} for n in range(10)]


def described(spec):
    return {name: (each.dtype.name, each.shape.as_list()) for name, each in spec.items()}


def numbers(dataset):
    return [n for batch in dataset for n in batch["n"].numpy().tolist()]


def check_the_spec_has_the_sizes_that_the_recipe_fixes():
    import tensorflow as tf

    tokenized = sds.from_rows(ROWS).tokenize("bytes")
    dataset = tokenized.batch(4, keep=["text", "tags"]).to_tf()
    assert isinstance(dataset, tf.data.Dataset) and len(dataset) == 3
    assert described(dataset.element_spec) == {
        "input_ids": ("int64", [None, None]),
        "attention_mask": ("int64", [None, None]),
        "labels": ("int64", [None]),
        "text": ("string", [None]),
        "tags": ("string", [None, None]),
    }
    last = list(dataset)[-1]
    assert last["input_ids"].numpy().tolist() == [[120, 120, 120, 257, 256], [120, 120, 120, 120, 257]]
    assert (last["text"].numpy().tolist(), last["tags"].to_list()) == ([b"xxx", b"xxxx"], [[b"a", b"a"], []])

    fixed = tokenized.batch(4, drop_last=True, length=8, dtypes={"input_ids": tf.int32}).to_tf()
    assert described(fixed.element_spec)["input_ids"] == ("int32", [4, 8])
    packed = tokenized.pack(6, cu_seqlens=True).batch(2, drop_last=True).to_tf()
    assert [described(packed.element_spec)[name][1] for name in ("labels", "cu_seq_lens_q", "max_length_q")] == [
        *([2, 6], [None], [])
    ]
    assert len(list(packed)) == 2
    given = tokenized.batch(5).to_tf(element_spec={"labels": tf.TensorSpec([5], tf.float32)})
    assert next(iter(given))["labels"].dtype == tf.float32


def check_tables():
    rows = sds.from_rows(
        [{"title": "t", "name": ["a", "bb"], "price": [1, 2]}, {"title": "", "name": ["c"], "price": [0.5]}]
    )
    stream = rows.tokenize("bytes", columns=["title", "name"]).batch(1, table="price", lines=3, length={"name": 4})
    spec = described(stream.to_tf().element_spec)
    assert (spec["name_ids"], spec["name_mask"]) == (("int64", [None, 3, 4]), ("bool", [None, 3, 4]))
    assert (spec["price"], spec["title_ids"]) == (("float32", [None, 3]), ("int64", [None, None]))
    assert [batch["price"].numpy().tolist() for batch in stream.to_tf()] == [[[1, 2, 0]], [[0.5, 0, 0]]]


def check_each_pass_is_the_next_epoch():
    stream = sds.from_rows(ROWS).select(["n"]).shuffle(seed=1).batch(4)
    dataset = stream.to_tf()
    next(iter(dataset))
    for epoch in range(3):
        assert numbers(dataset) == [n for batch in stream.at_epoch(epoch) for n in batch["n"].tolist()]


def check_a_loader_keeps_its_workers_rank_and_state():
    stream = sds.from_rows(ROWS).select(["n"]).batch(1)
    options = {"format": "numpy", "rank": 1, "world_size": 2}
    first, second = sds.Loader(stream, **options), sds.Loader(stream, num_workers=1, **options)
    assert numbers(first.to_tf().take(2)) == [5, 6]
    second.load_state_dict(first.state_dict())
    assert numbers(second.to_tf()) == [7, 8, 9]


def check_labels_and_collate():
    stream = sds.from_rows(ROWS).select(["n", "label"])
    inputs, labels = next(iter(stream.batch(2).to_tf(labels="label")))
    assert (list(inputs), labels.numpy().tolist()) == (["n"], [0, 1])
    pairs = stream.batch(2, collate=lambda rows: ([row["n"] for row in rows], len(rows))).to_tf()
    assert [part.numpy().tolist() for part in list(pairs)[1]] == [[2, 3], 2]


def check_what_tensorflow_cannot_hold_is_named():
    import tensorflow as tf

    with pytest.raises(sds.StreamdsError, match="Call batch"):
        sds.from_rows(ROWS).to_tf()
    with pytest.raises(sds.StreamdsError, match="Did you mean 'label'"):
        sds.from_rows(ROWS).batch(2).to_tf(labels="labels")
    with pytest.raises(sds.StreamdsError, match=r"no tensor for 'n'.*pad_values"):
        sds.from_rows([{"n": 1}, {"n": None}]).batch(2).to_tf()
    with pytest.raises(tf.errors.OpError, match="cannot hold its later values"):
        list(sds.from_rows([{"n": 1}] * 20 + [{"n": 0.5}]).batch(1).to_tf())


def check_the_keras_example_trains():
    table = [["", "2019", "2018"], ["Sales", "$1,452.4", "(3.5)"], ["Other", "44.1", "-"], ["Total", "1,496.5", "2%"]]
    Path("tables.json").write_text(json.dumps([{"table": {"table": table[: 2 + n % 3]}} for n in range(48)]))
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "ragged_tables.py"))
    losses = example["train"]("tables.json", "bytes", epochs=3)
    assert losses[-1] < losses[0] * 0.8


CHECKS = {name.removeprefix("check_"): check for name, check in list(globals().items()) if name.startswith("check_")}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    if importlib.util.find_spec("tensorflow") is None:
        pytest.skip("TensorFlow is not installed")
    folder = tmp_path_factory.mktemp("tensorflow")
    environment = {**os.environ, "KERAS_HOME": str(folder), "TF_CPP_MIN_LOG_LEVEL": "2"}
    # Run as a script, this folder would come first on the path; -P keeps it off.
    done = subprocess.run([sys.executable, "-P", __file__], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "failures.json").read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_tensorflow(failures, name):
    if failures[name]:
        pytest.fail(failures[name], pytrace=False)


def failure_of(check):
    try:
        check()
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    Path("failures.json").write_text(json.dumps({name: failure_of(check) for name, check in CHECKS.items()}))
