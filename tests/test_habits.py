"""What a user of Hugging Face types works, or says what to type."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import streamds as sds
from streamds.habits import HABITS

# The Hub, TensorFlow, images and the trainers have tests of their own.
LINES = sorted({habit.line for habit in HABITS if not re.search("hf://|to_tf|decode|import", habit.line)})


@pytest.fixture
def ds():
    return sds.from_rows([{"text": "ab" * n, "label": n % 2} for n in range(1, 7)])


def mistakes(habit, ds):
    """Each way to type the habit, with the kind of error that Python would raise for it."""
    attributes = {"Stream": ds.shuffle(), "Loader": sds.Loader(ds), "streamds": sds, "Column": ds["label"]}
    attributes["Splits"] = ds.train_test_split(1)
    for owner in habit.owners.split():
        for name in habit.names.split():
            if owner in attributes:
                yield AttributeError, lambda owner=owner, name=name: getattr(attributes[owner], name)
            else:
                call = next(getattr(each, owner[:-2]) for each in (sds, ds, ds["label"]) if hasattr(each, owner[:-2]))
                yield TypeError, partial(call, 1, 2, 3) if name == "*" else partial(call, **{name: 1})


@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.names.split()[0])
def test_each_habit_leads_to_its_line(ds, habit):
    for kind, mistake in mistakes(habit, ds):
        with pytest.raises(kind) as raised:
            mistake()
        assert isinstance(raised.value, sds.StreamdsError) and f"Write: {habit.line}" in str(raised.value)


@pytest.mark.parametrize("line", LINES)
def test_each_line_runs(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {"text": "a b", "answer": "c", "label": 1, "words": ["a"], "tags": [0], "translation": {"en": "d"}}
    ds = sds.from_rows([row | {"text": f"a {n}"} for n in range(40)])
    Path("data").mkdir()
    Path("data/README.md").write_text("---\nconfigs:\n- config_name: all\n  data_files: '*.parquet'\n---\n")
    ds.export("data/train.parquet")
    names = dict.fromkeys(["ds", "a", "b", "stream"], ds) | dict.fromkeys(["url", "files"], "data")
    names |= {"sds": sds, "row": row, "rows": [row], "values": range(40), "index": 1, "count": 4, "name": "all"}
    names |= {"function": lambda rows: {}, "test": bool, "tokenizer": "bytes", "folder": "out", "token": None}
    names["sets"] = ds.train_test_split(1)
    result = eval(line, names)
    if isinstance(result, sds.Stream | sds.Loader):
        assert list(result)


def test_an_unknown_name_or_keyword_gets_the_nearest_one(ds):
    with pytest.raises(AttributeError, match="Did you mean 'shuffle'"):
        ds.shufle()
    with pytest.raises(TypeError, match="Did you mean 'max_length'"):
        ds.tokenize("bytes", max_len=3)
    with pytest.raises(TypeError, match=r"take: too many positional arguments\. It takes: count"):
        ds.take(1, 2)


def test_names_on_the_class_and_in_an_import_get_their_lines_too():
    with pytest.raises(AttributeError, match=r"Write: sds\.from_rows"):
        sds.Dataset.from_dict({"a": [1]})
    with pytest.raises(sds.StreamdsError, match=r"sds\.from_rows"):
        sds.Dataset({"a": [1]})
    with pytest.raises(ImportError, match=r"Write: sds\.open"):
        from streamds import load_dataset  # noqa: F401


def test_truncation_can_be_switched_off_by_name(ds):
    assert list(ds.tokenize("bytes", truncation=False)) == list(ds.tokenize("bytes"))
    with pytest.raises(sds.StreamdsError, match=r"batch\(length=\)"):
        ds.tokenize("bytes", truncation=False, max_length=4)


@pytest.mark.parametrize("rows", [range(3), [0, 1], np.arange(2)])
def test_select_of_rows_names_the_slice(ds, rows):
    with pytest.raises(TypeError, match=r"Write: ds\[:100\]"):
        ds.shuffle(seed=1).select(rows)


def test_a_name_in_brackets_is_a_column_and_never_a_split(ds):
    assert list(ds["label"]) == list(ds.filter(bool)["label"]) == [1, 0, 1, 0, 1, 0]
    assert np.max(ds["text"].lengths()) == 12 and np.concatenate([ds["label"], [2]]).sum() == 5
    for stream in (ds, ds.map(dict), ds.shuffle()):
        with pytest.raises(KeyError, match=r"sds.open\(url, split='validation'\)"):
            stream["validation"]
    with pytest.raises(KeyError, match="Did you mean 'text'"):
        ds["txt"]


def test_a_column_equals_a_list_of_its_values(ds):
    assert ds["label"] == [1, 0, 1, 0, 1, 0] and ds["label"][:2] == ds["label"][2:4] != [0, 1]


def test_columns_of_tensors_and_other_objects_can_be_read(ds):
    tensors = ds.with_format("torch")
    assert [label.item() for label in tensors["label"]] == list(ds["label"]) and tensors["label"].sum() == 3
    assert list(tensors.sort("label").deduplicate("label")["text"]) == ["abab", "ab"]
    assert list(ds[:1].map(lambda row: {"file": Path(row["text"])})["file"]) == [Path("ab")]


def test_a_stream_names_the_ways_to_rows_by_number(ds):
    for use in (len, lambda stream: stream[0]):
        with pytest.raises(TypeError, match=r"permute.*in_memory"):
            use(ds.shuffle())


@pytest.mark.parametrize("batched", [False, True])
def test_map_takes_the_keywords_of_hugging_face(ds, batched):
    import datasets

    def on_row(row, index, mark):
        return {"text": row["text"] + mark, "index": index, "was": row["label"]}

    def on_batch(rows, indices, mark):
        return {"text": [text + mark for text in rows["text"]], "index": indices, "was": rows["label"]}

    options = {"batched": batched, "batch_size": 2, "with_indices": True, "fn_kwargs": {"mark": "!"}}
    for rows in ([0, 1, 2, 3, 4, 5], [2, 3, 4], [5, 0, 3]):
        ours = ds[rows[0] : rows[-1] + 1] if rows == sorted(rows) else ds[rows]
        ours, theirs = (
            each.map(on_batch if batched else on_row, remove_columns=each.column_names, **options)
            for each in (ours, datasets.Dataset.from_list(list(ds)).select(rows))
        )
        assert (list(ours), ours[1], list(ours[1:])) == (list(theirs), theirs[1], list(theirs)[1:])
        assert (ours.column_names, ours.num_rows) == (theirs.column_names, theirs.num_rows)


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_that_returns_the_dict_it_got_brings_back_no_removed_column(ds, batched):
    import datasets

    def in_place(rows):
        rows["copy"] = rows["text"]
        return rows

    theirs = datasets.Dataset.from_list(list(ds))
    ours, theirs = (each.map(in_place, batched=batched, remove_columns=["text"]) for each in (ds, theirs))
    assert list(ours) == list(theirs) and ours.column_names == ["label", "copy"]


def test_other_names_lead_to_the_same_stages(ds):
    def recipe(stream):
        return sds.Loader(stream).state_dict()["recipe"]

    assert recipe(ds.remove_columns("text")) == recipe(ds.drop("text"))
    assert recipe(ds.map(dict, batched=True, batch_size=3)) == recipe(ds.map_batches(dict, size=3))
    assert recipe(ds.with_format("pytorch")) == recipe(ds.with_format("torch"))


def test_a_function_that_joins_its_batch_is_refused_for_a_single_row(ds):
    def joining(rows):
        return {"prompt": [f"Say {rows['text']}"]}

    with pytest.raises(sds.StreamdsError, match="one value for each row"):
        ds.map_batches(joining)[0]
    assert ds.map_batches(joining, size=1)[0]["prompt"] == "Say ['ab']"


def test_collate_gets_the_inputs_and_the_kept_columns_after_a_function_tokenized(ds):
    rows = ds.map(lambda row: {"input_ids": [1], "weight": 2})
    assert next(iter(rows.batch(1, keep=["weight"], collate=lambda rows: set(rows[0])))) == {
        "input_ids",
        "label",
        "weight",
    }


def weigh(row):
    return {"weight": 0.5}


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda ds: ds.batch(2, keep=["text"]), "keep= has no effect"),
        (lambda ds: ds.tokenize("bytes").batch(2, keep=["text"]), None),
        (lambda ds: ds.tokenize("bytes").map(weigh).batch(2), "keep=['weight']"),
        (lambda ds: ds.tokenize("bytes").map(weigh).filter(bool).batch(2), "keep=['weight']"),
        (lambda ds: ds.tokenize("bytes").map(weigh).batch(2, keep=["weight"]), None),
        (lambda ds: ds.tokenize("bytes").map(weigh).drop("weight").batch(2), None),
        (lambda ds: ds.tokenize("bytes").map(weigh).rename(weight="labels").batch(2), None),
        (lambda ds: ds.map(weigh).tokenize("bytes").batch(2), None),
    ],
)
def test_a_likely_slip_gets_one_notice(ds, caplog, build, said):
    assert list(sds.Loader(build(ds), format="numpy"))
    assert [said in message for message in caplog.messages] == ([] if said is None else [True])
