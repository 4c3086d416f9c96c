import numpy as np
import pyarrow as pa
import pytest

from streamds.errors import StreamdsError
from streamds.sources import open_split
from tests.ingest.converting import ids_of, numbered, rows_of, run, sizes_of
from tests.ingest.readers.reading import exactly

TABLE = pa.table({"id": pa.array([1, None], pa.int16()), "text": ["a", "b"], "list": [[1.0], []]})


def test_arrow_in_its_forms(tmp_path):
    import pyarrow.dataset

    for number, source in enumerate(
        [TABLE, iter([TABLE[:1], TABLE[1:]]), TABLE.to_batches()[0], TABLE.to_reader(), pyarrow.dataset.dataset(TABLE)]
    ):
        run(source, tmp_path / str(number))
        assert open_split(tmp_path / str(number)).schema == TABLE.schema
        assert rows_of(tmp_path / str(number)) == TABLE.to_pylist()


def test_an_empty_table_keeps_its_columns(dest):
    run(TABLE[:0], dest, rename={"text": "body"})
    assert open_split(dest).schema.names == ["id", "body", "list"] and rows_of(dest) == []


def test_pandas(dest):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {
            "big": pd.array([2**53 + 1, None], "Int64"),
            "float": [1.0, np.nan],
            "text": ["a", None],
            "mixed": [1, "1"],
            "object": [{"a": 1}, {"b": 2}],
            "gap": pd.Series([[1], np.nan], index=[5, 6], dtype=object).array,
            "kind": pd.Categorical(["x", "y"]),
            7: [True, False],
        },
        index=pd.Index([5, 6], name="key"),
    )
    run(frame, dest)
    names = ["key", "big", "float", "text", "mixed", "object", "gap", "kind", "7"]
    rows = [
        [5, 2**53 + 1, 1.0, "a", 1, {"a": 1}, [1], "x", True],
        [6, None, np.nan, None, "1", {"b": 2}, None, "y", False],
    ]
    assert exactly(rows_of(dest)) == exactly([dict(zip(names, row, strict=True)) for row in rows])


def test_polars(dest):
    frame = pytest.importorskip("polars").from_arrow(TABLE)
    run({"eager": frame, "lazy": frame.lazy()}, dest)
    assert rows_of(dest, split="eager") == rows_of(dest, split="lazy") == TABLE.to_pylist()


def test_hugging_face(dest):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(id=datasets.Value("int32"), label=datasets.ClassLabel(names=["no", "yes"]))
    whole = datasets.Dataset.from_dict({"id": [0, 1, 2], "label": [0, 1, -1]}, features)
    run(datasets.DatasetDict(train=whole.select([2, 0]), test=whole), dest)
    run(whole.to_iterable_dataset(), dest, split="streamed")
    run(whole.to_iterable_dataset().map(lambda row: {"id": -row["id"]}), dest, split="mapped")
    assert rows_of(dest) == [{"id": 2, "label": -1}, {"id": 0, "label": 0}]
    assert sizes_of(dest) == {"train": 2, "test": 3, "streamed": 3, "mapped": 3}
    assert ids_of(dest, split="mapped") == [0, -1, -2]
    assert open_split(dest, split="streamed").label_names == open_split(dest).label_names == {"label": ("no", "yes")}


def test_a_generator_may_reuse_its_row(dest):
    def rows():
        row = {"id": 0, "nested": {"list": []}, "array": np.zeros(1, int)}
        for number in range(3):
            row["id"] = row["array"][0] = number
            row["nested"]["list"].append(number)
            yield row

    run(rows(), dest)
    found = [(row["id"], row["array"][0], len(row["nested"]["list"])) for row in rows_of(dest)]
    assert found == [(0, 0, 1), (1, 1, 2), (2, 2, 3)]


@pytest.mark.parametrize("bad", [{"x": object()}, "text", {1: 2}, {"x": "\ud800"}, {"x": [{2}]}])
def test_a_bad_row_is_named_or_set_aside(dest, tmp_path, bad):
    rows = [*numbered(0, 200), bad, *numbered(200, 202)]
    with pytest.raises(StreamdsError, match=r"Row 200 \(counting from 0\)"):
        run(iter(rows), dest, shard_size=500)
    assert not dest.exists()
    assert run(iter(rows), dest, rejects=tmp_path / "bad").rows_rejected == 1
    assert ids_of(dest) == list(range(202))


def test_rows_from_python_can_be_shuffled(dest):
    run(numbered(0, 100), dest, shuffle=True)
    assert sorted(ids_of(dest)) == list(range(100)) != ids_of(dest)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"text": ["a", "b"]}, "dict of columns"),
        ({"id": 1, "text": "a"}, "for one row"),
        (5, "cannot be converted"),
        (numbered, "calling this function"),
    ],
)
def test_what_is_no_source(dest, source, words):
    with pytest.raises(StreamdsError, match=words):
        run(source, dest)


def test_columns_that_arrow_would_garble(dest, tmp_path):
    pl, pd = pytest.importorskip("polars"), pytest.importorskip("pandas")
    run(
        pl.DataFrame({"any": pl.Series([1, "a"], dtype=pl.Object), "big": pl.Series([2**70, 1], dtype=pl.Int128)}), dest
    )
    assert rows_of(dest) == [{"any": 1, "big": 2**70}, {"any": "a", "big": 1}]
    with pytest.raises(StreamdsError, match="Row 0, column 'month': a value of type Period"):
        run(pd.DataFrame({"month": pd.period_range("2020", periods=2, freq="M")}), tmp_path / "periods")
