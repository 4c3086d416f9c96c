"""What is fetched from web servers, buckets and the Hub."""

import json
import os
import pickle
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import fsspec
import pyarrow.compute as pc
import pytest
import torch.distributed as dist

import streamds as sds
from streamds.sources import footers
from streamds.storage import Range, Store
from tests.ingest.in_place.writing import SUFFIXES, files, numbers, parquet, row
from tests.numbered import loader, resumed

CARD = """---
configs:
- {config_name: few, data_files: few/*}
- {config_name: all, data_files: "*/*"}
dataset_info:
  config_name: few
  features:
  - {name: label, dtype: {class_label: {names: [bad, good]}}}
---
"""


def upload(remote, contents):
    store = Store(remote.home, storage_options=remote.home_options)
    for name, data in contents.items():
        store.write(name, data)


def opened(remote, path="", **options):
    return sds.open(remote.url + path, storage_options=remote.options, **options)


@pytest.mark.parametrize("kind", ["groups", "jsonl", "zstd", "tar"])
def test_files_on_a_web_server_are_read_through_its_faults(web, kind):
    upload(web, {name.replace("-", " "): data for name, data in files(kind, [130, 130]).items()})
    data = opened(web, f"/part%20{{0..1}}.{SUFFIXES[kind]}?key=1", retry=sds.Retry(backoff=0.001))
    web.proxy.set(rate=0.3, faults=("503", "reset", "cut"))
    assert sorted(numbers(data.shuffle(buffer=50))) == list(range(260))


def test_opening_reads_only_footers_and_remembers_them(s3):
    upload(s3, files("groups", [3000] * 4) | {"other/a.jsonl": b"{}\n"})
    opened(s3, "/other")
    assert not s3.proxy.log(r"/a\.jsonl")
    assert len(opened(s3, "/*.parquet")) == 12_000
    assert len(s3.proxy.log(r"/part-\d")) == 4 and all(each.span[0] for each in s3.proxy.log(r"/part-\d"))
    s3.proxy.set()
    again = opened(s3, "/*.parquet")
    assert not s3.proxy.log(r"/part-\d") and again[-1] == row(11_999)
    upload(s3, files("groups", [5]))
    assert len(opened(s3, "/*.parquet")) == 9005


def test_in_a_job_only_the_first_to_ask_fetches_the_footers(s3):
    upload(s3, files("blocks", [20] * 5))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert [len(opened(s3, cache=False)) for _ in range(2)] == [100, 100]
    finally:
        dist.destroy_process_group()
    assert len(s3.proxy.log(r"/part-\d")) == 5


def test_a_run_that_is_stopped_under_a_quota_keeps_the_footers_that_it_has(hub, monkeypatch):
    def stopping(files, numbers, keep, fetch=footers._fetch):
        if numbers.start == 8:
            raise KeyboardInterrupt
        return fetch(files, numbers, keep)

    monkeypatch.setattr(footers, "_FILES_AT_ONCE", 4)
    hub.push("lab/many", files("blocks", [20] * 10))
    hub.limit(7, 0.5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(footers, "_fetch", stopping)
        sds.open("hf://datasets/lab/many")
    hub.seen.clear()
    hub.expire()
    assert len(sds.open("hf://datasets/lab/many")) == 200
    assert {path[-9] for kind, path, _ in hub.seen if kind == "resolve" and "part-" in path} == {"8", "9"}


def test_a_cards_wildcards_pass_over_old_copies_and_configs(hub):
    card = "---\nconfigs:\n- {config_name: a, data_files: '**/*.json*'}\n---\n"
    stray = dict.fromkeys(["__old__/a.jsonl", "config.json", "x/dataset_info.json"], '{"id": 0}')
    hub.push("lab/web", stray | {"README.md": card, "a.jsonl": '{"id": 1}'})
    assert list(sds.open("hf://datasets/lab/web")) == [{"id": 1}]


def test_an_encrypted_column_is_refused_and_the_others_are_read(web, tmp_path):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

    factory = encryption.CryptoFactory(lambda _: Keys())
    for name, plain in (("a.parquet", True), ("b.parquet", False)):
        asked = encryption.EncryptionConfiguration("f", column_keys={"k": ["pay"]}, plaintext_footer=plain)
        properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), asked)
        upload(web, {name: parquet([{"id": 1, "pay": "x"}], encryption_properties=properties)})
    assert list(opened(web, "/a.parquet", columns="id").filter(pc.field("id") == 1)) == [{"id": 1}]
    for name in ("/a.parquet", "/b.parquet"):
        with pytest.raises(sds.StreamdsError, match="encrypted"):
            list(opened(web, name))
        with pytest.raises(sds.StreamdsError, match="encrypted"):
            sds.convert(web.url + name, tmp_path / "out")


@pytest.mark.parametrize("kind", ["groups", "gzip"])
def test_a_resume_reads_only_the_parts_that_were_open(s3, kind, monkeypatch):
    monkeypatch.setattr("streamds.reading.parts._BYTES_AHEAD", 1)
    upload(s3, files(kind, [100] * 48))
    stream = opened(s3).shuffle(buffer=160).map(dict)
    first = loader(stream)
    seen = numbers(islice(first, 2400))
    state = first.state_dict()
    first.close()
    finished = {number for number in range(48) if sum(each // 100 == number for each in seen) == 100}
    stream = opened(s3).shuffle(buffer=160).map(dict)
    s3.proxy.set()
    second = resumed(stream, state)
    assert len(s3.proxy.log(r"/part-")) == 16  # The sample that would show an edit.
    s3.proxy.set()
    next(iter(second))
    read = {number for number in range(48) if s3.proxy.log(rf"/part-{number}\.")}
    assert len(finished) >= 14 and len(read) <= 18 and not read & finished


@pytest.mark.parametrize("kind", ["groups", "gzip"])
def test_ranks_fetch_files_of_about_one_size_once(s3, kind):
    upload(s3, contents := files(kind, [120] * 8))
    stream = pickle.loads(pickle.dumps(opened(s3))).shuffle().batch(8)
    s3.proxy.set()
    ranks = [loader(stream, rank=rank, world_size=4, uneven="keep") for rank in range(4)]
    assert [len(numbers(rank)) for rank in ranks] == [240] * 4
    assert s3.proxy.bytes_sent() <= sum(map(len, contents.values()))


def test_only_the_columns_and_row_groups_that_are_needed_are_fetched(s3):
    rows = [{"index": number, "text": f"{number * 7919 % 10007:x}" * 99} for number in range(4000)]
    upload(s3, {"a.parquet": (whole := parquet(rows, 500, compression="none"))})
    data = opened(s3)
    for stream, share in ((data.select("index"), 0.03), (data.filter(pc.field("index") >= 3500), 0.14)):
        s3.proxy.set()
        assert len(list(stream.shuffle())) in (4000, 500)
        assert 0 < s3.proxy.bytes_sent() < share * len(whole)


@pytest.mark.parametrize("kind", ["groups", "jsonl"])
def test_an_object_that_is_replaced_by_one_of_the_same_size_is_an_error(s3, kind):
    ((name, data),) = files(kind, [130]).items()
    upload(s3, {name: data})
    stream = opened(s3)
    upload(s3, {name: data.replace(b"bbb", b"ccc", 1).replace(b"text", b"txet", kind == "groups")})
    with pytest.raises(sds.StreamdsError, match=f"{name} has changed"):
        list(stream)


def test_a_disk_cache_serves_the_second_epoch(s3, tmp_path):
    upload(s3, files("gzip", [130, 130]))
    stream = opened(s3, cache=tmp_path / "blocks")
    first = list(stream)
    s3.proxy.set()
    assert list(stream) == first and not s3.proxy.log(r"/part-")


def test_a_disk_cache_keeps_apart_files_of_one_size_and_time(web, tmp_path):
    upload(web, {f"{number}.jsonl": b'{"n": %d}\n' % number for number in range(2)})
    for path in Path(web.home).glob("*.jsonl"):
        os.utime(path, (1e9, 1e9))
    stream = opened(web, "/{0..1}.jsonl", cache=tmp_path / "blocks")
    assert [*stream, *stream] == [{"n": 0}, {"n": 1}] * 2


def test_a_disk_cache_does_not_serve_a_file_that_has_grown_under_one_stamp(tmp_path, monkeypatch):
    monkeypatch.setattr("streamds.ingest.finding._stamp", lambda info: "noon")
    url = f"memory://{tmp_path}/a.jsonl"
    for name, count in [("old", 9000), ("new", 9001)]:
        with fsspec.open(url, "w") as file:
            file.write(f'{{"name": "{name}"}}\n' * count)
        assert {row["name"] for row in sds.open(url, cache=tmp_path / "blocks")} == {name}


def test_a_download_that_makes_progress_outlasts_the_deadline():
    class Slow(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(16 << 17))
            self.end_headers()
            for _ in range(16):
                self.wfile.write(bytes(1 << 17))
                time.sleep(0.15)

    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        store = Store(f"http://127.0.0.1:{server.server_port}", retry=sds.Retry(deadline=1.5))
        try:
            assert len(next(store.read_ranges([Range("a", 0, 16 << 17)]))) == 16 << 17
        finally:
            server.shutdown()


@pytest.mark.parametrize("kind", ["groups", "zstd"])
def test_the_hub_resolves_each_file_once_and_a_state_keeps_its_commit(hub, kind):
    hub.push("lab/web", files(kind, [130] * 5))
    first = loader(pickle.loads(pickle.dumps(sds.open("hf://datasets/lab/web"))).shuffle(buffer=50))
    seen = numbers(islice(first, 300))
    hub.push("lab/web", files(kind, [7]))
    rest = numbers(resumed(sds.open("hf://datasets/lab/web").shuffle(buffer=50), first.state_dict()))
    assert sorted(seen + rest) == list(range(650))
    resolved = [path for asked, path, _ in hub.seen if asked == "resolve" and "part-" in path]
    assert len(resolved) == len(set(resolved))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_card_gives_subsets_and_class_names(hub, name):
    rows = [{"label": "good"}, {"label": "bad"}]
    data = parquet(rows) if name == "a.parquet" else "\n".join(map(json.dumps, rows))
    hub.push("lab/web", {"README.md": CARD, f"few/{name}": data, f"more/{name}": data})
    few = sds.open("hf://datasets/lab/web", subset="few").in_memory()
    assert (list(few.column("label")), few.label_names) == ([1, 0], {"label": ["bad", "good"]})
    assert list(sds.open("hf://datasets/lab/web", subset="all")) == rows * 2
    with pytest.raises(sds.StreamdsError, match="'few', 'all'"):
        sds.open("hf://datasets/lab/web", subset="fwe")
