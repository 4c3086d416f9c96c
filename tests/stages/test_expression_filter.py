"""``filter`` with an Arrow expression, in Python and as text in a recipe file."""

import math

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import streamds as sds
from streamds.columns.expression_text import parse_expression
from streamds.format.parquet import Decoder
from tests.numbered import loader, plain, resumed

ROWS = [
    {
        "id": number,
        "score": math.nan if number % 17 == 0 else None if number % 13 == 0 else float(number // 40),
        "text": "ab"[number // 100] * (1 + number % 5),
        "meta": {"lang": "en" if number < 70 else "de"},
    }
    for number in range(200)
]
# Each as text, and as a function.
TESTS = {
    "score >= 3": lambda row: row["score"] is not None and row["score"] >= 3,
    "not score < 3": lambda row: row["score"] is not None and not row["score"] < 3,
    "score != 0": lambda row: row["score"] not in (None, 0),
    "score is null or id > 190": lambda row: row["score"] is None or row["id"] > 190,
    "20 < id / 2 <= 50.5 and meta.lang == 'de'": lambda row: 70 <= row["id"] <= 101,
    "text not in ['a', 'bb'] and utf8_length(field('text')) < 3": lambda row: row["text"] in ("aa", "b"),
    "starts_with(text, 'b') and id - 150 > -1": lambda row: row["id"] >= 150,
}


@pytest.fixture
def folder(tmp_path):
    for year in (0, 1):
        (tmp_path / f"year={year}").mkdir()
        table = pa.Table.from_pylist(ROWS[year * 100 :][:100])
        pq.write_table(table, tmp_path / f"year={year}/a.parquet", row_group_size=20)
    return tmp_path


@pytest.mark.parametrize("text", TESTS)
def test_the_batches_are_those_of_the_same_test_as_a_function(folder, text):
    for data in (sds.open(folder), sds.from_rows(ROWS)):
        by_expression, by_function = (
            [
                plain(batch)
                for batch in loader(data.filter(test).shuffle(buffer=50).select("id", "text").batch(7), lanes=2)
            ]
            for test in (parse_expression(text), TESTS[text])
        )
        assert by_expression == by_function != []


def test_row_groups_and_partitions_that_cannot_pass_are_not_decoded(folder, monkeypatch):
    decoded, decode = [], Decoder.block
    monkeypatch.setattr(Decoder, "block", lambda self, number: decoded.append(number) or decode(self, number))
    data = sds.open(folder)
    for stream, groups, rows in [
        (data.filter(pc.field("id") >= 150), 3, 50),
        (data.shuffle().drop("text").filter(pc.field("year") == 0).filter(pc.field("id") > 59), 2, 40),
        (data.map(lambda row: {"id": row["id"] + 100}).filter(pc.field("id") >= 150), 10, 150),
        (data.rename(id="year", year="id").filter(pc.field("id") == 1), 10, 100),
    ]:
        decoded.clear()
        batches = loader(stream)
        assert (len(list(batches)), len(decoded), batches.stats["filtered_rows"]) == (rows, groups, 200 - rows)


def test_missing_values_and_unlike_types_are_tested_as_they_are():
    rows = [{"a": 1, "m": {"t": "xy"}}, {"a": 2.5, "m": None}, {"m": {}}, {"a": None}]
    data = sds.from_rows(rows)
    assert list(data.filter(pc.field("a") > 2)) == [rows[1]]
    for kept in (data, data[1:], data[3:]):
        assert list(kept.filter(pc.utf8_length(pc.field("m", "t")) > 1)) == [row for row in kept if row == rows[0]]


def test_mistakes_are_named():
    data = sds.from_rows(ROWS)
    for expression, words in [
        (pc.field("scroe") > 1, "Did you mean 'score'"),
        (pc.field("meta", "lnag") == "en", "Did you mean 'lang'"),
        (pc.field("text") > 1, "cannot test row 0"),
        (pc.field("id") + 1, "not true or false"),
    ]:
        with pytest.raises(sds.StreamdsError, match=words):
            list(data.filter(expression))


def test_a_state_names_the_whole_expression():
    data = sds.from_rows(ROWS)
    state = loader(data.filter(pc.field("id") >= 3)).state_dict()
    assert state["recipe"][1] == ["", "filter", {"expression": "greater_equal(field('id'), 3)"}]
    ids = list(range(100))
    state = loader(data.filter(pc.field("id").isin(ids))).state_dict()
    resumed(data.filter(pc.field("id").isin(ids)), state)
    with pytest.raises(sds.StreamdsError, match="filter had expression"):
        resumed(data.filter(pc.field("id").isin([*ids[:50], 150, *ids[51:]])), state)


def test_a_recipe_file_filters_and_runs_no_code(folder):
    recipe = folder / ".recipe.toml"
    recipe.write_text('dataset = "."\nfilter = "id >= 198 and year == 1"\nselect = "id"')
    assert list(sds.read_recipe(recipe)) == [{"id": 198}, {"id": 199}]
    for text in ("print('hi')", "id >=", "id in text", "[id for id in text]", "text.upper() == 'A'"):
        recipe.write_text(f'dataset = "."\nfilter = "{text}"')
        with pytest.raises(sds.StreamdsError, match=r"at filter: .* is no filter"):
            sds.read_recipe(recipe)


@pytest.mark.parametrize(
    "turned", [lambda test: pc.equal(test, False), lambda test: test.cast("int8") < 1, lambda test: ~(test & test)]
)
def test_statistics_do_not_hide_a_nan_that_passes_by_failing_a_comparison(turned, tmp_path):
    pq.write_table(pa.table({"id": [0, 1, 2], "score": [5, math.nan, 6]}), tmp_path / "a.parquet")
    kept = sds.open(tmp_path / "a.parquet").filter(turned(pc.field("score") > 3))
    assert [row["id"] for row in kept] == [1]
