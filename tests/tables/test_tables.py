import datetime as dt
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import streamds as sds

TYPED = pa.table(
    {
        "small": pa.array([1, 2, 3], pa.int8()),
        "gappy": pa.array([2**62 + 1, None, 3]),
        "real": pa.array([0.5, None, 2.0], pa.float32()),
        "flag": [True, None, False],
        "text": ["a", None, ""],
        "blob": [b"\0", None, b""],
        "ids": pa.array([[1, 2], None, []], pa.list_(pa.int32())),
        "pair": [{"en": "a", "n": 1}, None, {"en": None, "n": None}],
        "day": [dt.date(2020, 1, 2), None, dt.date(1, 1, 1)],
        "when": pa.array([0, None, 10**9], pa.timestamp("ms", "UTC")),
        "price": [Decimal("1.50"), None, Decimal("0.00")],
        "nothing": pa.nulls(3),
    }
)


@pytest.fixture(params=["arrow", "pandas", "polars"])
def there_and_back(request):
    pytest.importorskip(request.param.replace("arrow", "pyarrow"))
    return lambda ds: sds.from_rows(getattr(ds, f"to_{request.param}")())


@pytest.fixture
def reviews(tmp_path):
    rows = [{"text": "x" * n, "label": n % 2} for n in range(50)]
    return sds.convert(rows, tmp_path, labels={"label": ["bad", "good", "unused"]}, block_size=256)


@pytest.mark.parametrize("rows", [slice(None), slice(1, None), slice(0, 0)])
def test_types_and_values_are_kept(there_and_back, rows):
    back = there_and_back(sds.from_rows(TYPED)[rows])
    assert back.schema == TYPED.schema
    assert list(back) == TYPED.to_pylist()[rows]


def test_label_names_are_kept(there_and_back, reviews):
    back = there_and_back(reviews)
    assert back.label_names == {"label": ["bad", "good", "unused"]}
    assert list(back) == list(reviews)


def test_values_of_several_types_are_kept(there_and_back):
    rows = [{"answer": value} for value in (1, 1.5, "1", ["a"], None)]
    assert repr(list(there_and_back(sds.from_rows(rows)))) == repr(rows)


def test_pandas_shows_classes_by_name_and_finds_their_numbers_again(reviews):
    frame = reviews.to_pandas()
    assert frame["label"].tolist()[:2] == ["bad", "good"]
    assert reviews.to_pandas(label_names=False)["label"].tolist()[:2] == [0, 1]
    frame["label"] = frame["label"].cat.reorder_categories(["unused", "good", "bad"])
    assert list(sds.from_rows(frame)) == list(reviews)
    assert sds.from_rows(pd.DataFrame({"kind": pd.Categorical(["b", "a"])}))[0] == {"kind": "b"}


def test_a_class_without_a_name_stays_a_number(reviews, there_and_back):
    unlabelled = reviews[:2].map(lambda row: {"label": row["label"] - 1})
    assert list(there_and_back(unlabelled).column("label")) == [-1, 0]


def test_columns_that_some_tasks_lack_are_null():
    mixed = sds.mix({"a": sds.from_rows([{"x": 1}]), "b": sds.from_rows([{"y": "b"}])})
    for table in (mixed.to_arrow(), pa.table(mixed)):
        assert sorted(table.to_pylist(), key=lambda row: row["task"]) == [
            {"x": 1, "y": None, "task": "a"},
            {"x": None, "y": "b", "task": "b"},
        ]


def test_duckdb_and_polars_query_a_dataset(reviews):
    duckdb, polars = pytest.importorskip("duckdb"), pytest.importorskip("polars")
    tokens = reviews[10:].tokenize("bytes")
    query = "select label, max(len(input_ids)) from tokens group by label order by label"
    assert duckdb.sql(query).fetchall() == [(0, 49), (1, 50)]
    assert polars.DataFrame(tokens)["input_ids"].list.len().min() == 11
    uneven = sds.from_rows([{"x": {"a": 1}}, {"x": "b"}, {}])
    assert duckdb.from_arrow(uneven).fetchall() == [('{"a": 1}',), ('"b"',), (None,)]


def test_an_arrow_stream_refuses_a_type_that_changes_late():
    late = sds.from_rows(pa.table({"n": range(30_000)})).map(lambda row: {"x": row["n"] if row["n"] < 29_999 else "a"})
    with pytest.raises(pa.ArrowException, match="cannot change its types"):
        pa.table(late)
    assert late.in_memory()[-1]["x"] == "a"


def test_in_memory_needs_no_files_and_keeps_what_later_verbs_need(reviews, tmp_path):
    stream = reviews[5:].tokenize("bytes")
    held, batch = list(stream.holdout(0.3, by="@origin")[1]), next(iter(sds.Loader(stream.batch(4), format="numpy")))
    kept = stream.in_memory()
    for file in (tmp_path / "shards").iterdir():
        file.unlink()
    assert held and list(kept.holdout(0.3, by="@origin")[1]) == held
    assert kept.label_names == reviews.label_names
    np.testing.assert_equal(dict(next(iter(sds.Loader(kept.batch(4), format="numpy")))), dict(batch))


def test_in_memory_after_stages_that_change_the_count(reviews):
    uneven = sds.from_rows([{"a": 1}, {"b": None}])
    for stream in (
        reviews.tokenize("bytes").pack(16),
        reviews.flat_map(lambda row: [row, {"other": 1}]).take(9),
        reviews.filter(lambda row: False),
        sds.mix({"a": reviews.shuffle(), "b": uneven}),
    ):
        assert list(stream.in_memory()) == list(stream)


@pytest.mark.parametrize(("given", "message"), [("a.csv", "sds.convert"), ({"a": [1]}, "pa.table"), (3, "int")])
def test_from_rows_refuses_what_is_no_rows(given, message):
    with pytest.raises(sds.StreamdsError, match=message):
        sds.from_rows(given)


def test_from_rows_takes_any_iterable_and_arrow_stream():
    assert len(sds.from_rows({"n": n} for n in range(3))) == 3
    assert sds.from_rows(TYPED.to_reader()).schema == TYPED.schema


def test_rows_as_numpy():
    first, second, _ = sds.from_rows(TYPED).with_format("numpy")
    assert (first["ids"].dtype, first["small"].dtype, first["real"].dtype) == (np.int32, np.int8, np.float32)
    assert (first["text"], first["pair"]["en"], type(first["pair"]["n"])) == ("a", "a", np.int64)
    assert second["ids"] is None and second["gappy"] is None
    row = sds.from_rows([{"grid": [[1, 2], [3, 4]], "ragged": [[1], [2, 3]], "words": ["a"]}]).with_format("numpy")[0]
    assert (row["grid"].shape, [part.shape for part in row["ragged"]], row["words"]) == ((2, 2), [(1,), (2,)], ["a"])


def test_rows_as_tensors(reviews):
    import torch

    ds = reviews.tokenize("bytes").with_format("torch")
    assert ds[1]["input_ids"].dtype == ds[1]["label"].dtype == torch.int64
    assert ds[1]["input_ids"].tolist() == [120, 257] and ds[1]["text"] == "x"
    assert next(iter(ds.batch(2)))["labels"].tolist() == [0, 1]


def test_in_memory_holds_packs_that_an_objective_has_reshaped():
    lines = sds.from_rows([{"text": f"Line {number} of a long book."} for number in range(30)])
    corrupted = lines.tokenize("bytes").pack(48).corrupt_spans()
    expected = list(corrupted)
    assert len(expected) > 10
    assert list(corrupted.in_memory()) == expected


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_missing_library_is_named(library, monkeypatch):
    rows = sds.from_rows([{"id": 0}])
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(sds.StreamdsError, match=f"pip install {library}"):
        getattr(rows, f"to_{library}")()


def test_polars_says_which_classes_stay_numbers(tmp_path, caplog):
    sds.convert([{"label": 0}, {"label": -1}], tmp_path / "ds", labels={"label": ["bad", "good"]})
    assert sds.open(tmp_path / "ds").to_polars(label_names=True)["label"].to_list() == [0, -1]
    assert "'label' stays numbers" in caplog.text
