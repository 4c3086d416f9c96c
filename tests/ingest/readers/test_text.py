import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamds.errors import StreamdsError
from tests.ingest.readers.reading import read, write


def texts(path, **options):
    return [row["text"] for row in read(path, **options).rows]


@pytest.mark.parametrize("shard_size", [None, 1])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_lines_and_paragraphs(tmp_path, encoding, end, shard_size):
    write(tmp_path, {"a.txt": "Été “un”\n deux \n \n\ntrois\n".replace("\n", end).encode(encoding)})
    assert texts(tmp_path, shard_size=shard_size) == ["Été “un”", " deux ", "trois"]
    assert texts(tmp_path, shard_size=shard_size, keep_blank=True, skip_lines=1) == [" deux ", " ", "", "trois"]
    assert texts(tmp_path, shard_size=shard_size, text_by="paragraph") == ["Été “un”\n deux ", "trois"]


@pytest.mark.parametrize("encoding", ["cp1252", "gb18030", "utf-16-le", "utf-32-be"])
@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.txt", "plain\ndéjà vu\n", {}),
        ("a.txt", "plain\ndéjà vu\n", {"text_by": "file"}),
        ("a.csv", "text\ndéjà vu\n", {}),
        ("a.csv", "\ndéjà vu,id\nplain,1\n", {}),
        ("a.jsonl", '{"text": "plain"}\n{"text": "déjà vu"}\n', {}),
        ("a.json", '[{\n"text": "déjà vu"}]', {}),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, name, text, options):
    write(tmp_path, {name: text.encode(encoding)})
    words = f"line 1: .*--encoding {encoding}" if "utf" in encoding else "line 2: .*--encoding.*cp1252"
    with pytest.raises(StreamdsError, match=f"{name}.*{words}"):
        read(tmp_path, **options)
    assert "déjà vu" in repr(read(tmp_path, encoding=encoding, **options).rows)


def test_a_byte_order_mark_overrules_the_named_encoding(tmp_path):
    write(tmp_path, {f"{name}.txt": "été".encode(name) for name in ("cp1252", "utf-8-sig", "utf-16")})
    assert texts(tmp_path, encoding="cp1252") == ["été"] * 3


def test_a_broken_byte_in_utf8_is_a_bad_row_and_not_another_encoding(tmp_path):
    write(tmp_path, {"a.txt": "été\n\n".encode() + b"\xff\nend"})
    with pytest.raises(StreamdsError, match=r"a.txt, line 3: .*--encoding"):
        read(tmp_path)
    assert texts(tmp_path, strict=False) == ["été", "end"]
    assert texts(tmp_path, encoding="Latin-1")[1] == "ÿ"
    with pytest.raises(StreamdsError, match="line 1: it is not valid ascii"):
        read(tmp_path, encoding="ascii")


@pytest.mark.parametrize(
    ("encoding", "broken"), [("cp1252", b"\x81"), ("utf-16-le", b"\x00\xdc"), ("ascii", b"\xc3\xa9")]
)
def test_a_line_that_is_broken_in_a_named_encoding_is_a_bad_row(tmp_path, encoding, broken):
    write(tmp_path, {"a.txt": "first\n".encode(encoding) + broken + "\nlast\n".encode(encoding)})
    result = read(tmp_path, encoding=encoding, strict=False)
    assert (result.rows, result.bad) == ([{"text": "first"}, {"text": "last"}], [2])


@pytest.mark.parametrize(("encoding", "end"), [("gb18030", "\n"), ("utf-8", "\r")])
def test_a_byte_order_mark_is_no_part_of_the_first_line(tmp_path, encoding, end):
    write(tmp_path, {"a.txt": f"\ufeff一{end}二{end}".encode(encoding)})
    assert texts(tmp_path, encoding=encoding) == ["一", "二"]


def test_by_file(tmp_path):
    write(tmp_path, {"a.txt": "\ufeffone\r\n\r\ntwo", "b.txt": "été".encode("utf-16")})
    rows = [{"text": "one\r\n\r\ntwo", "file": "a.txt"}, {"text": "été", "file": "b.txt"}]
    assert read(tmp_path, text_by="file").rows == rows


def test_an_endless_line_is_refused(tmp_path):
    write(tmp_path, {"a.txt.gz": gzip.compress(b"x" * 100_000)})
    for text_by in ("line", "paragraph", "file"):
        with pytest.raises(StreamdsError, match="--max-row-size"):
            read(tmp_path, text_by=text_by, max_row_size=1000)


@pytest.mark.parametrize("shard_size", [None, 1])
def test_aligned_files_stay_in_step(tmp_path, shard_size):
    write(tmp_path, {"train.de.gz": gzip.compress("a\tb\u2028c\r\n\r\nü".encode()), "train.en": "one\rtwo\nx\ny\n\n"})
    rows = [{"de": "a\tb\u2028c", "en": "one\rtwo"}, {"de": "", "en": "x"}, {"de": "ü", "en": "y"}]
    assert read(tmp_path, shard_size=shard_size).by_unit == {"train": rows}


def test_files_of_unequal_length_are_not_aligned(tmp_path):
    write(tmp_path, {"wiki.en.txt": "a\nb\n", "wiki.fr.txt": "c\n"})
    with pytest.raises(StreamdsError, match=r"wiki.fr.txt ends after line 1.*--format text"):
        read(tmp_path)
    assert texts(tmp_path, format="text") == ["a", "b", "c"]


def test_any_files_can_be_aligned_on_request(tmp_path):
    write(tmp_path, {"articles.txt": "long\n", "titles.txt": "short\n"})
    assert read(tmp_path, format="aligned").rows == [{"articles": "long", "titles": "short"}]
    assert read(tmp_path, format="aligned", names="x,y").rows == [{"x": "long", "y": "short"}]


@given(st.lists(st.text().filter(lambda line: not set(line) & set("\r\n\0"))), st.sampled_from([None, 1]))
def test_round_trip(tmp_path_factory, lines, shard_size):
    lines = ["first", *lines]
    folder = write(tmp_path_factory.getbasetemp() / "lines", {"a.txt": "".join(f"{line}\n" for line in lines)})
    assert texts(folder, keep_blank=True, shard_size=shard_size) == lines


@pytest.mark.parametrize(
    ("text", "format"), [("a\t1\nb\t2\n", "tsv"), ("5.1,x\n4.9,y\n", "csv"), ('{"a": 1}\n{"a": 2}\n', "jsonl")]
)
def test_a_table_named_as_text_needs_its_format(tmp_path, text, format):
    with pytest.raises(StreamdsError, match=f"--format {format} or --format text"):
        read(write(tmp_path, {"a.txt": text}))
    assert texts(tmp_path, format="text") == text.splitlines()
    assert len(texts(write(tmp_path, {"a.txt": text + "Prose.\n", "b.txt": "Yes, sir.\nNo, 1,000.\n"}))) == 5


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.json"])
def test_a_misnamed_binary_file_is_refused(tmp_path, name):
    with pytest.raises(StreamdsError, match="--format parquet"):
        read(write(tmp_path, {name: b"PAR1\x15\x04\n\x15\n"}))
