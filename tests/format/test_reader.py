import multiprocessing
import pickle
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pytest

from streamds.errors import StreamdsError
from streamds.format import IDENTITY
from streamds.format.versions import write_pointer
from streamds.sources import Run, open_split
from streamds.sources import stored as reader_module
from streamds.storage import Store
from tests.format.datasets import numbered, read_rows, write, write_shards
from tests.format.huge import huge_url


def test_runs_come_in_the_order_asked(tmp_path):
    reader = write(tmp_path, numbered(0, 10), numbered(10, 20), block_rows=2)
    runs = [Run(1, 3, 5), Run(0, 1, 2), Run(0, 2, 2), Run(1, 3, 4), Run(0, 0, 1)]
    assert [row["n"] for row in read_rows(reader, runs=runs)] == [16, 17, 18, 19, 2, 3, 16, 17, 0, 1]
    assert [list(block) for block in reader.read([Run(0, 0, 1)], ["text", "n"])] == [["text", "n"]]
    assert list(reader.read([Run(0, 0, 2)], [])) == [{}, {}]
    with pytest.raises(StreamdsError, match=r"no column 'txet'. Did you mean 'text'"):
        list(reader.read(runs, ["txet"]))


def test_reading_is_the_same_in_small_parts_with_a_small_cache(tmp_path, monkeypatch):
    for name, value in {"TABLE_CACHE_SIZE": 6000, "_PLANNED_SHARDS": 3, "_DECODED_SIZE": 150}.items():
        monkeypatch.setattr(reader_module, name, value)
    reader = write(tmp_path, numbered(0, 200), block_rows=3, shard_size=300)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(read_rows, [reader] * 3)) == [numbered(0, 200)] * 3
    before = reader.io_stats["requests"]
    reader.block_tables([0])
    reader.block_tables([0])
    assert reader.io_stats["requests"] == before + 1  # It had been dropped, and is now kept.


def test_few_columns_of_wide_rows_fetch_little_else(tmp_path):
    random = np.random.default_rng(0)
    rows = [{"n": n, "image": random.bytes(50_000), "caption": random.bytes(200).hex()} for n in range(40)]
    reader = write(tmp_path, rows)
    assert read_rows(reader, ["caption", "n"]) == [{"caption": row["caption"], "n": row["n"]} for row in rows]
    assert reader.io_stats["bytes_fetched"] < 40 * 400


def test_a_reader_survives_pickling_and_forking(tmp_path):
    reader = write(tmp_path, numbered(0, 5))
    read_rows(reader)
    write(tmp_path, numbered(5, 9), mode="overwrite")
    assert read_rows(pickle.loads(pickle.dumps(reader))) == numbered(0, 5)
    child = multiprocessing.get_context("fork").Process(target=lambda: exit(read_rows(reader) != numbered(0, 5)))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_the_fingerprint_is_of_the_contents(tmp_path):
    reader = write(tmp_path / "a", numbered(0, 5))
    assert open_split(shutil.copytree(tmp_path / "a", tmp_path / "copy")).fingerprint == reader.fingerprint
    others = [
        write(tmp_path / "b", numbered(1, 6)),
        write(tmp_path / "c", numbered(0, 5), block_rows=2),
        write(tmp_path / "d", numbered(0, 5), origin="d.txt"),
    ]
    assert len({each.fingerprint for each in [reader, *others]}) == 4


def test_which_split_is_opened(tmp_path):
    write(tmp_path, numbered(0, 1), split="test")
    assert open_split(tmp_path).split == "test"
    write(tmp_path, numbered(0, 1), split="validation")
    with pytest.raises(StreamdsError, match=r"Choose one with split=.*'test', 'validation'"):
        open_split(tmp_path)
    write(tmp_path, numbered(0, 1), split="train")
    assert open_split(tmp_path).split == "train"
    with pytest.raises(StreamdsError, match=r"no split 'valid'. Did you mean 'validation'"):
        open_split(tmp_path, split="valid")
    with pytest.raises(StreamdsError, match=r"Version 9 .* does not exist. The newest is 3"):
        open_split(tmp_path, version=9)


def test_where_there_is_no_dataset_the_error_says_what_there_is(tmp_path):
    write(tmp_path / "outer" / "inner", numbered(0, 1))
    write_shards(tmp_path / "unfinished", numbered(0, 1))
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "rows.jsonl").write_text("{}\n")
    for path, words in {
        "raw/rows.jsonl": "it is a file.*streamds convert",
        "raw": "has no streamds.json.*streamds convert",
        "raw/*.jsonl": "streamds convert",
        "outer": "there is one at .*inner",
        "unfinished": "conversion is still running, or was stopped",
        "nowhere": "no such folder",
    }.items():
        with pytest.raises(StreamdsError, match=words):
            open_split(tmp_path / path)


class _Files(BaseHTTPRequestHandler):
    """Serves ranges of files and cannot list. ``server.spoil`` may change any reply."""

    def do_GET(self):
        path = self.server.folder / self.path.lstrip("/")
        self.server.asked.append(self.path)
        status, body, headers = self.server.absent, b"", {}
        if path.is_file():
            status, body = 200, path.read_bytes()
            if "Range" in self.headers:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                headers = {"Content-Range": f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"}
                status, body = 206, body[first : last + 1]
        body = self.server.spoil(self.path, body)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as server:
        server.folder, server.asked, server.absent, server.spoil = tmp_path, [], 404, lambda path, body: body
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("pointed", "absent"), [(3, 404), (2, 404), (3, 403)])
def test_opening_over_http_takes_two_round_trips(tmp_path, server, pointed, absent):
    for start in range(3):
        write(tmp_path, numbered(start, start + 1), mode="append")
    write_pointer(Store(tmp_path), pointed)
    together = threading.Barrier(3, timeout=20)  # No version is served until all three have been asked for.
    server.absent = absent
    server.spoil = lambda path, body: (path.startswith("/versions") and together.wait(), body)[1]
    reader = open_split(server.url)
    assert len(server.asked) == 4 and not together.broken
    assert reader.version == 3 and read_rows(reader) == numbered(0, 3)


@pytest.mark.parametrize("pointer", [None, '{"version": 1, "index": "versions/00000001.index"}', '{"version": 9}'])
def test_a_pointer_far_behind_or_lost_still_leads_to_the_newest(tmp_path, server, pointer):
    for start in range(7):
        write(tmp_path, numbered(start, start + 1), mode="append")
    (tmp_path / "streamds.json").unlink()
    if pointer is not None:
        (tmp_path / "streamds.json").write_text(pointer)
    assert open_split(server.url).version == open_split(tmp_path).version == 7


@pytest.mark.parametrize("spoil", [lambda body: body[:-1], lambda body: body[:-9] + bytes([body[-9] ^ 1]) + body[-8:]])
def test_whatever_is_spoilt_once_in_transit_is_fetched_again(tmp_path, server, spoil):
    write(tmp_path, numbered(0, 50), block_rows=10)
    seen = set()
    server.spoil = lambda path, body: body if not body or body in seen else seen.add(body) or spoil(body)
    reader = open_split(server.url)
    assert read_rows(reader) == numbered(0, 50)
    assert reader.io_stats["retries"] >= 3


def test_ten_billion_rows_need_nothing_per_row():
    url = huge_url()
    tracemalloc.start()
    try:
        reader = open_split(url)
        shard = len(reader.shard_rows) * 9 // 10
        (table,) = reader.block_tables([shard])
        first, late = reader.read([Run(0, 0, 1), Run(shard, 2, 3)], ["position", IDENTITY])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reader.num_rows == 10**10 and table.rows.sum() == 100_000
    assert first["position"] == pa.array(range(1024)) and late["position"][0].as_py() == 2048
    assert peak < 60 << 20 and reader.io_stats["requests"] <= 8
