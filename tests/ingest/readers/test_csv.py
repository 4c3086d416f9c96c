import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamds.errors import StreamdsError
from streamds.ingest.readers.csv_syntax import Syntax
from tests.ingest.readers.reading import exactly, read

ROWS = [
    {"id": 1, "text": "Café, très bon", "score": 1.5},
    {"id": 2, "text": 'she said "no"; twice', "score": -2.25},
    {"id": 3, "text": "two\nlines", "score": None},
]


def saved(rows=ROWS, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([list(rows[0]), *map(dict.values, rows)])
    return out.getvalue()


@pytest.fixture
def table(tmp_path):
    def table(text, name="data.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(tmp_path / name, **options)

    return table


def column(result, name):
    return [row[name] for row in result.rows]


CLEAN = saved()
SAVED_OTHERWISE = {
    "clean": (CLEAN, ""),
    "semicolons": (saved(delimiter=";"), "';'"),
    "tabs": (saved(delimiter="\t"), r"'\t'"),
    "pipes": (saved(delimiter="|"), "'|'"),
    "colons": (saved(delimiter=":"), "':'"),
    "all quoted": (saved(quoting=csv.QUOTE_ALL), ""),
    "all quoted, tabs": (saved(quoting=csv.QUOTE_ALL, delimiter="\t"), r"'\t'"),
    "crlf": (saved(lineterminator="\r\n"), ""),
    "cr": (saved(lineterminator="\r\n").replace("\r\n", "\r"), ""),
    "cr cr lf": (saved(lineterminator="\r\r\n"), ""),
    "no last line end": (CLEAN.rstrip(), ""),
    "bom": (CLEAN.encode("utf-8-sig"), ""),
    "utf-16": (CLEAN.encode("utf-16"), ""),
    "utf-32": (CLEAN.encode("utf-32"), ""),
    "title": ("Reviews\n" + CLEAN, "line 2"),
    "padded title": ("Reviews,,\n,,\n" + CLEAN, "line 3"),
    "title, semicolons": ("Reviews, 2024\n\n" + saved(delimiter=";"), "line 3"),
    "comments": ("# Exported: 2024\n# By: a, b\n" + CLEAN, "line 3"),
    "group names": ("About,,Values\n" + CLEAN, "line 2"),
    "sep line": ("sep=;\n" + saved(delimiter=";"), "';'"),
    "empty rows": ("\n" + CLEAN.replace("\n2", "\n\n  \n,,\n2") + ",,\n\n", "Empty rows passed over: 5"),
    "spaced names": (CLEAN.replace("id,text,score", "id ,text ,score "), ""),
    "spaced cells": (
        'id, text, score\n1, "Café, très bon", 1.5\n2, "she said ""no""; twice", -2.25\n3, "two\nlines", \n',
        "spaces",
    ),
    "last delimiter": (saved(lineterminator=",\n"), ""),
    "last delimiter in rows": (saved(lineterminator=",\n").replace("score,", "score"), ""),
    "last delimiter in header": (CLEAN.replace("score", "score,"), ""),
    "decimal commas": (saved(delimiter=";").replace(".", ","), "';'"),
}


@pytest.mark.parametrize("shard_size", [None, 1])
@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_the_result_equals_the_clean_files(table, way, shard_size):
    text, note = SAVED_OTHERWISE[way]
    result = table(text, shard_size=shard_size)
    assert exactly(result.rows) == exactly(ROWS)
    if note:
        assert note in result.notes
    else:
        assert result.notes == ""


@pytest.mark.parametrize("name, delimiter", [("data.csv", ","), ("data.tsv", "\t")])
def test_awkward_cells_are_kept(table, name, delimiter):
    cells = ["NA", "null", "007", "", "a\r\nb", "x" * 2**20, " pad ", '"', "nul\0", "\ufeffmark", "a\rb"]
    rows = [{"id": number, "text": cell} for number, cell in enumerate(cells)]
    assert table("\ufeff" + saved(rows, delimiter=delimiter, lineterminator="\r\n"), name).rows == rows


@pytest.mark.parametrize(
    "cells",
    [
        ['"opens', "plain", 'closes"', 'an "inner" one'],
        ['"Whole"', '"Part" of it', "plain"],
        ['"never closed', "plain"],
        ['"Whole"', "plain"],
        ["stray\rreturn", "plain"],
    ],
)
def test_stray_marks_in_a_tsv_are_text(table, cells):
    text = "id\ttext\n" + "".join(f"{number}\t{cell}\n" for number, cell in enumerate(cells))
    assert column(table(text, "data.tsv"), "text") == cells


def test_a_stray_quote_among_quoted_cells_swallows_no_row(table):
    result = table('id,text\n1,"open\n2,"a, b"\n3,"Hi" she said\n4,5" disk\n')
    assert column(result, "text") == ['"open', "a, b", '"Hi" she said', '5" disk']
    assert "kept as text: 2" in result.notes


def test_quotes_are_judged_by_how_the_whole_file_uses_them(table):
    assert column(table('id\ttext\n1\t"a"\n2\t"b"\n', "data.tsv"), "text") == ["a", "b"]
    assert column(table('id,text\n1,"opens\n2,a "b" c\n3,closes"\n'), "id") == [1, 2, 3]
    assert column(table('id,text\n1,"opens\n2,closes"\n3,a "b" c\n'), "id") == [1, 2, 3]


def test_a_quote_that_is_never_closed_is_not_a_huge_row(table):
    assert len(table('id\ttext\n0\t"open\n' + "1\tplain\n" * 500, "data.tsv", max_row_size=200).rows) == 501


def test_quotes_that_may_or_may_not_join_lines_need_an_option(table):
    text = 'id\ttext\n1\t"opens\n2\tcloses"\n'
    with pytest.raises(StreamdsError, match="--quoting or --no-quoting"):
        table(text, "data.tsv")
    assert column(table(text, "data.tsv", quoting=True), "text") == ["opens\n2\tcloses"]
    assert column(table(text, "data.tsv", quoting=False), "text") == ['"opens', 'closes"']


@pytest.mark.parametrize(
    "cells, values",
    [
        (["1", "", " -3 "], [1, None, -3]),
        (["1", "2.5", "-0.0", "1e3", "-inf"], [1.0, 2.5, -0.0, 1000.0, float("-inf")]),
        (["0.30000000000000004", "1.000000000000000056e-01"], [0.30000000000000004, 0.1]),
        ([str(2**53 + 1), "", str(2**64 - 1), str(2**70)], [2**53 + 1, None, 2**64 - 1, 2**70]),
        (["TRUE", "false", ""], [True, False, None]),
        (["1", "007"], None),
        (["1", "NA", "null"], None),
        (["+4420", "1"], None),
        ([str(2**53 + 1), "0.5"], None),
        (["0.1234567890123456789012"], None),
        (["1e999"], None),
        (["1e-999"], None),
        (["Nan", "Infinity"], None),
        (["2024-01-02"], None),
        (["1,234", "5"], None),
        (["１２"], None),
        (["", ""], None),
    ],
)
def test_a_column_gets_a_type_only_if_nothing_is_lost(table, cells, values):
    rows = [{"id": number, "cell": cell} for number, cell in enumerate(cells)]
    assert repr(column(table(saved(rows)), "cell")) == repr(values or cells)


def test_types_follow_from_all_rows_of_all_files(table, tmp_path):
    result = table("zip,size\n" + "12345,1\n" * 3000 + "01234,2\n", "a.csv", shard_size=1000)
    assert result.rows[0] == {"zip": "12345", "size": 1}
    assert "line 3002 has '01234'" in result.notes
    table("zip,size\n5,0.5\n", "b.csv")
    assert exactly(read(tmp_path).rows[-2:]) == exactly([{"zip": "01234", "size": 2.0}, {"zip": "5", "size": 0.5}])


def test_a_mark_that_may_separate_thousands_is_not_guessed(table):
    text = "name;size\na;1.234\nb;5\n"
    assert column(table(text), "size") == ["1.234", "5"]
    assert "--decimal" in table(text).notes
    assert column(table(text, decimal=","), "size") == [1234, 5]
    assert column(table(text, decimal="."), "size") == [1.234, 5.0]
    assert column(table("a;b\nx;1.234,5\n", decimal=","), "b") == [1234.5]


@pytest.mark.parametrize(
    "text, names, count",
    [
        ("a,1\nb,2\n", ["column_1", "column_2"], 2),
        ("ham,see you\nspam,win\nham,ok\n", ["column_1", "column_2"], 3),
        ("Go.,Va !\nHi.,Salut !\n", ["column_1", "column_2"], 2),
        ("question,answer\nwhy,because\n", ["question", "answer"], 1),
        ("country,2019,2020\nChad,5,6\n", ["country", "2019", "2020"], 1),
        (",0,1\n0,5.5,6\n1,7.5,8\n", ["column_1", "0", "1"], 2),
        (",text,text,,text_2\n0,a,b,c,d\n", ["column_1", "text", "text_3", "column_4", "text_2"], 1),
        ("#id,text\n1,a\n2,b\n", ["#id", "text"], 2),
        ("#tag,1\nword,2\nword,3\n", ["column_1", "column_2"], 3),
        ("Questions\nquestion,answer\nwhy,because\n", ["question", "answer"], 1),
        ("text\nfirst; one\nsecond: two\nthird\n", ["text"], 3),
        ("text\nfirst, one\nsecond\nthird\n", ["text"], 3),
        ("My report\n\ntext\nfirst one\n", ["text"], 1),
        ("# Source: here\ntext\nfirst one\n", ["text"], 1),
        ("user::rating\n1::5\n", ["user", "rating"], 1),
    ],
)
def test_names(table, text, names, count):
    result = table(text)
    assert (list(result.rows[0]), len(result.rows)) == (names, count)


def test_a_first_row_that_may_be_data_needs_an_option(table):
    text = "Is it far from here?,no\nIs it near?,yes\n"
    with pytest.raises(StreamdsError, match="--header or --no-header"):
        table(text)
    assert column(table(text, header=False, names=["q", "a"]), "a") == ["no", "yes"]
    assert table(text, header=True).rows == [{"Is it far from here?": "Is it near?", "no": "yes"}]


def test_options_overrule_what_would_be_found(table):
    assert table("x\n1§2\n3§4\n", delimiter="§", skip_lines=1, header=True, as_text=("2",)).rows == [{"1": 3, "2": "4"}]
    assert table("a,b\n1,2\n,\n", keep_blank=True).rows[1] == {"a": None, "b": None}


@pytest.mark.parametrize("shard_size", [None, 1])
@pytest.mark.parametrize(
    "row, reason", [(b"2,a,b\n", "3 cells"), (b"2\n", "1 cell where"), (b"2,\xff\n", "UTF-8"), (b"```\n", "code fence")]
)
def test_a_bad_row_is_named_by_file_and_line(table, row, reason, shard_size):
    text = 'Title\nid,text\n1,"é\né"\n'.encode() + row + b"3,c\n4,d\n"
    with pytest.raises(StreamdsError, match=f"data.csv, line 5: .*{reason}"):
        table(text, shard_size=shard_size)
    result = table(text, strict=False, shard_size=shard_size)
    assert (column(result, "id"), result.lines, result.bad) == ([1, 3, 4], [3, 6, 7], [5])


@pytest.mark.parametrize(
    "text, message",
    [
        ('id,text\n1,"a, b"\n2,"cut sho', "line 3: .*cut short"),
        ("text\nhello, world\nbye, now\n", "line 2: .*--format text"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2: .*3 cells"),
        ("```csv\ntext\na\n```\n", "line 1: .*code fence"),
        ("a," * 200_000, "100,000 columns"),
    ],
    ids=range(5),
)
def test_refusals(table, text, message):
    with pytest.raises(StreamdsError, match=message):
        table(text)


@pytest.mark.parametrize(
    "text", ["name,note,size\na,x,1\nb,y,2\nTotal,,3\n", "name,size\n,kg\na,1\nb,2\n", "name,size\n,-\na,1\nb,2\n"]
)
def test_a_row_of_totals_or_units_is_data_only_on_request(table, text):
    with pytest.raises(StreamdsError, match=r"(last row looks like totals|line 2: it looks like units).*--header"):
        table(text)
    assert len(table(text, header=True).rows) == len(table("word,count\nthe,9\nof,7\ntotal,2\n").rows) == 3


def test_doubtful_cells_are_pointed_out(table):
    assert "--skip-lines" in table("Group,\nquestion,answer\nwhy,because\n").notes
    assert "(--decimal)" in table('id,price\n1,4.5\n2,"1,000.5"\n').notes


@pytest.mark.parametrize("text", ["", "\n\n", "id,text\n", "id,text"])
def test_no_rows(table, text):
    assert table(text).rows == []


@given(
    st.lists(st.tuples(st.text('ab ,;\t"\r\né'), st.text(), st.integers(), st.floats()), min_size=1, max_size=8),
    st.sampled_from(",;|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from([None, 1]),
)
def test_round_trip(tmp_path_factory, values, delimiter, quoting, shard_size):
    rows = [dict(zip("abcd", row, strict=True)) for row in [("x", "y", 0, 0.5), *values] if abs(row[2]) < 10**38]
    path = tmp_path_factory.getbasetemp() / "round.csv"
    path.write_bytes(saved(rows, delimiter=delimiter, quoting=quoting, lineterminator="\r\n").encode())
    assert exactly(read(path, shard_size=shard_size).rows) == exactly(rows)


def test_the_headers_of_joined_files_are_no_rows(table):
    result = table(saved() + saved() + "\ufeff" + saved(lineterminator="\r\n"))
    assert exactly(result.rows) == exactly(ROWS * 3) and "Repeats of the header passed over: 2" in result.notes
    assert column(table("word\na\nword\n"), "word") == ["a", "word"]


def test_a_first_row_like_the_others_is_not_lost(table):
    for text, names in ("a man walks,he moves\nthe dog runs,it moves\n", None), ("cat,chat\ndog,chien\n", ["en", "fr"]):
        with pytest.raises(StreamdsError, match="--header or --no-header"):
            table(text, names=names)
    assert table("En,Fr\ndog,chien\n", names=["en", "fr"]).rows == [{"en": "dog", "fr": "chien"}]


def test_a_header_that_is_only_a_guess_is_pointed_out(table):
    assert "--no-header" in table("Cat,Chat\nDog,Chien\n").notes and not table("Question,Answer\nWho is it?,Me\n").notes
    assert not table("premise,hypothesis\na,b\n").notes and not table("Full name,Age\nA B,3\n").notes


def test_a_failed_download_is_no_table(table):
    with pytest.raises(StreamdsError, match="web page"):
        table("<!DOCTYPE html>\n<html>\n<body>Not found</body>\n</html>\n")
    for name in ("a.csv", "a.jsonl", "a.parquet"):
        with pytest.raises(StreamdsError, match="git lfs pull"):
            table("version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 123\n", name)


@given(st.lists(st.sampled_from(["a", " ", ",", ",", '"', '""', '"a"', '"a,\nb"', "\n", "\r\n", "\r"]), min_size=1))
def test_the_shortcut_for_standard_quotes_agrees_with_the_patterns(pieces):
    data, quick, slow = "".join(pieces).encode(), Syntax(",", True), Syntax(",", True)
    slow._standard_quotes = lambda _: None
    assert quick.last_row_end(data) == slow.last_row_end(data) and +quick.quotes(data) == +slow.quotes(data)
    assert quick.regular_columns(data, 2) == slow.regular_columns(data, 2)


@given(st.lists(st.tuples(*[st.text('aé ,"\n\r', max_size=4)] * 2), min_size=1), st.integers(0, 40))
def test_regular_text_is_cut_as_if_it_were_checked(rows, cut):
    out = io.StringIO()
    csv.writer(out).writerows(("x" + first, second) for first, second in rows)
    data, trusting, checking = out.getvalue().encode(), Syntax(",", True, regular=True), Syntax(",", True)
    start = data[: max(len(data) - cut, 0)]
    assert trusting.last_row_end(start) == checking.last_row_end(start)
    cells = [["x" + first for first, _ in rows], [second for _, second in rows]]
    assert [column.to_pylist() for column in trusting.regular_columns(data, 2)] == cells


def test_repeated_names_are_noted(table):
    assert "repeats names in its header, which became n_2" in table("n,n\n1,2\n").notes


@pytest.mark.parametrize("cell", ["a\n\nb", "a\rb"])
def test_only_line_ends_outside_quotes_keep_a_chunk_from_arrow(cell):
    syntax = Syntax(",", quoting=True)
    columns = syntax.regular_columns(f',"{cell}"\n'.encode(), 2)
    assert [column.to_pylist() for column in columns] == [[""], [cell]]
    assert syntax.regular_columns(f',"x"\n,{cell},\n'.encode(), 2) is None
