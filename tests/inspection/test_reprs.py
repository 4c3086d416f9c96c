import functools
from html.parser import HTMLParser

import pytest
from rich.cells import cell_len

import streamds as sds
from tests.servers.stores import web_server

HOSTILE = '<script>alert("x")</script><img src=x>\x1b[2J\x9b\u202e&amp;'


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def reviews(tmp_path):
    rows = [{"text": "good", "label": 1}] * 1200
    sds.convert(rows[:2], tmp_path, split="test", labels={"label": ["no", "yes"]})
    sds.convert(rows, tmp_path, split="train", labels={"label": ["no", "yes"]}, mode="append")
    return sds.open(tmp_path)


def words(shown):
    return " ".join(repr(shown).split())


def test_a_dataset_says_what_it_holds_without_reading(reviews):
    before = reviews._reader.io_stats.copy()
    shown = words(reviews[:1000].prompt(input="{{ text }}?").tokenize("bytes", "input").map(lambda row: 1 / 0))
    for fact in ("Dataset of 1,000 rows", "split train, version 2: 1,200 rows", "KiB", "[:1000]", "test", "<lambda>"):
        assert fact in shown
    assert "label int64 no, yes" in shown and "input string" in shown and "input_ids token ids" in shown
    assert "label string" in words(reviews.prompt(label="{{ text }}!"))
    assert reviews._reader.io_stats == before


def test_a_loader_lists_its_stages_in_order_and_its_position(reviews):
    tasks = {"a": reviews.holdout(0.0)[0].select("text"), "b": reviews.rename(label="y").permute(3).skip(1)}
    stream = sds.mix(tasks, temperature=2).shuffle(buffer=10).tokenize("bytes", max_length=9).pack(8).batch(2).repeat()
    loader = sds.Loader(stream, format="numpy")
    next(iter(loader))
    shown, place = words(loader), 0
    for fact in ("step 1", "task a", "holdout", "task b", "permute(3)", "temperature=2", "buffer=10", "max_length=9"):
        place = shown.index(fact, place)
    assert shown.endswith("pack length=8 batch size=2 repeat without end")


def test_no_credential_is_shown(reviews, tmp_path):
    with web_server(tmp_path) as server:
        url = server.replace("://", "://me:hunter22@")
        ds = sds.open(url).map(functools.partial(lambda row, key: {}, key="hunter22"))
        for shown in (ds, sds.Loader(ds), ds.preview(1), ds.profile()):
            assert "hunter22" not in repr(shown) + shown._repr_html_()
        assert "***@" in repr(ds)


def test_an_empty_dataset_says_so():
    assert "Dataset of 0 rows" in repr(sds.from_rows([]))


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_and_fits_the_screen(tmp_path):
    rows = [{HOSTILE: HOSTILE + "字" * 9 * n, "label": 0} for n in range(9, 20)]
    ds = sds.convert(rows, tmp_path, labels={"label": [HOSTILE]})
    stream = sds.mix({HOSTILE.replace("/", ""): ds}).prompt(p=HOSTILE).tokenize("bytes", HOSTILE, max_length=99)
    for shown in (ds, stream, stream.preview(), stream.profile(), ds.profile()):
        page = Parsed(shown._repr_html_())
        assert not page.tags & {"script", "img"} and "<script>alert" in page.text
        assert not set(repr(shown) + page.text) & set("\x1b\x9b\u202e")
        assert max(map(cell_len, repr(shown).split("\n"))) <= 80


def test_users_text_is_not_read_as_markup(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    markup = "[red]a[/b]:cat:[link=x]"
    ds = sds.from_rows([{markup: markup}])
    assert f"{markup} string" in words(ds) and f"{markup} {markup}" in words(ds.preview())
    assert "\x1b" not in repr(ds) + repr(ds.preview())
