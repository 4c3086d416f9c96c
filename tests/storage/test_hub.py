"""Reading from a mock of the Hub: resolves, limits, errors and tokens."""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamds as sds
from streamds.errors import StreamdsError
from streamds.storage import Missing, Retry, Store
from streamds.storage.hub import HubPath
from tests.ingest.converting import found, numbered, parquet_bytes, run
from tests.servers.hub import TOKEN
from tests.servers.processes import free_port
from tests.storage.blocks import CONTENTS, UNRACED, expected, read

URL = "hf://datasets/lab/rows"
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: small/train-*}
  - {split: holdout, path: small/holdout-*}
- config_name: large
  data_files: large/*/*.parquet
---
"""
FILES = {f"small/train-{n}.parquet": parquet_bytes(numbered(n * 4, n * 4 + 4), row_group_size=1) for n in range(5)}
FILES |= {"small/holdout-0.parquet": parquet_bytes(numbered(20, 22)), "README.md": CARD}
FILES |= {"large/a b/ü.parquet": parquet_bytes(numbered(30, 33))}


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("hf://datasets/a/b", ("datasets", "a/b", "main", "")),
        ("hf://datasets/a/b@refs/convert/parquet/en/", ("datasets", "a/b", "refs/convert/parquet", "en")),
        ("hf://a/b@my%2Fbranch/x@y", ("models", "a/b", "my/branch", "x@y")),
        ("hf://buckets/a/b/c", ("buckets", "a/b", "", "c")),
        ("hf://datasets/a", None),
    ],
)
def test_urls(url, parts):
    assert HubPath.parse(url) == parts
    assert parts is None or HubPath.parse(HubPath.parse(url).url) == parts


def test_datasets_reads_the_mock_as_we_do(hub, tmp_path):
    hub.push("lab/rows", FILES)
    hub.page_size = 2
    script = """import datasets
datasets.config.USE_PARQUET_EXPORT = False  # That is another server.
for subset in (None, "large"):
    splits = datasets.load_dataset("lab/rows", subset, streaming=True)
    print({name: [row["id"] for row in rows] for name, rows in sorted(splits.items())}, flush=True)
import os; os._exit(0)  # Its readers' threads can abort the interpreter's shutdown.
"""
    env = os.environ | {"HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_OFFLINE": "0"}
    theirs = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    ours = []
    for subset in (None, "large"):
        dest = tmp_path / str(subset)
        splits = sorted(sds.convert(URL, dest, subset=subset).splits)
        ours.append(str({name: [row["id"] for row in sds.open(dest, split=name)] for name in splits}))
    assert theirs.stdout.splitlines() == ours, theirs.stderr
    assert ours[1] == "{'train': [30, 31, 32]}"


def test_a_file_is_resolved_once_for_a_process_and_again_when_its_url_expires(hub):
    hub.push("lab/rows", {"data/shard": CONTENTS}, branch="v1")
    store = Store(f"{URL}@v1/data", retry=UNRACED)
    for resolves in (1, 2):
        copies = [pickle.loads(pickle.dumps(store)) for _ in range(8)]
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(lambda copy, n: read(copy, [n])[0], copies, range(8))) == expected(range(8))
        assert hub.counts["resolve"] == resolves
        hub.expire()
    assert not any(headers["Range"] for kind, _, headers in hub.seen if kind == "resolve")
    with pytest.raises(Missing, match=f"{URL}@v1/data/gone"):
        store.read("gone", limit=1)


def test_finding_reads_only_the_card_and_the_subsets_folders(hub):
    hub.push("lab/rows", FILES)
    assert found(URL, subset="large") == ({"train": ["large/a b/ü.parquet"]}, "")
    assert hub.counts["resolve"] == 1 and not any("small" in path for _, path, _ in hub.seen)
    with pytest.raises(StreamdsError, match=r"no subset 'huge'.*'default', 'large'"):
        found(URL, subset="huge")


@pytest.mark.parametrize("path", ["small", "small/train-*", "*/train-[0-4].parquet", "small/train-{0..4}.parquet"])
def test_folders_globs_and_braces(hub, path):
    hub.push("lab/rows", FILES)
    with pytest.raises(StreamdsError, match=r'small/holdout-0.parquet"\)  # no split'):
        found(f"{URL}/small")
    hub.push("lab/rows", {"small/holdout-0.parquet": None})
    hub.page_size = 2
    assert [name[-15:] for name in found(f"{URL}/{path}")[0]["train"]] == [f"train-{n}.parquet" for n in range(5)]
    with pytest.raises(StreamdsError, match="no file or folder"):
        found(f"{URL}/none/a.parquet")


def test_an_index_stays_with_its_commit(hub, tmp_path):
    hub.push("lab/rows", FILES)
    rows = sds.index(URL, tmp_path)
    hub.push("lab/rows", {"small/train-0.parquet": None, "small/train-1.parquet": parquet_bytes(numbered(90, 99))})
    assert list(rows) == list(sds.open(tmp_path, allow_outside=True)) == numbered(0, 20)
    assert hub.counts["resolve"] == 7


def test_a_sync_converts_only_the_files_that_a_push_changed(hub, tmp_path):
    hub.push("lab/rows", FILES)
    run(URL, tmp_path, workers=2)
    hub.push("lab/rows", {"small/train-1.parquet": parquet_bytes(numbered(90, 91))})
    summary = run(URL, tmp_path, mode="sync")
    assert (summary.files_converted, summary.files_unchanged, len(sds.open(tmp_path))) == (1, 5, 17)


def test_a_rate_limit_is_sat_out_past_the_deadline_with_a_notice(hub, caplog):
    hub.push("lab/rows", {str(n): f"file {n}" for n in range(4)})
    hub.limit(2, seconds=3)
    store = Store(URL, retry=Retry(deadline=2, stall=60))
    assert [store.read(str(n), limit=10) for n in range(4)] == [b"file %d" % n for n in range(4)]
    assert hub.counts["resolve"] == 4 and hub.counts["refused"] == caplog.text.count("rate limit") <= 1


def test_failures_are_not_taken_for_absence(hub):
    hub.push("lab/rows", FILES)
    whole = found(URL)
    hub.limit(2, seconds=0.5, kind="api")
    hub.failures.update(api=2)
    assert found(URL) == whole
    hub.push("lab/rows", {})
    hub.failures.update(resolve=10_000)
    with pytest.raises(StreamdsError, match=r"README\.md: HTTP 503"):
        found(URL, retry=Retry(deadline=1))


@pytest.mark.parametrize(
    ("url", "token", "words"),
    [
        ("hf://datasets/lab/gated", None, "is gated. Ask for access at .*/datasets/lab/gated, and log in"),
        ("hf://datasets/lab/gated", "hf_another", "is gated.*account of your token"),
        ("hf://datasets/lab/private", None, "no repository lab/private. If it is private, log in"),
        ("hf://datasets/lab/none", TOKEN, "no repository lab/none"),
        ("hf://datasets/lab/gated@v9", None, "no revision 'v9'"),
    ],
)
def test_refusals_say_what_to_do(hub, tmp_path, url, token, words):
    for access in ("gated", "private"):
        hub.push(f"lab/{access}", FILES, access=access)
    for attempt in (sds.open, lambda url, **options: sds.convert(url, tmp_path, **options)):
        with pytest.raises(StreamdsError, match=words):
            attempt(url, storage_options={"token": token})


def test_the_token_goes_to_the_hub_and_to_no_other_host(hub, tmp_path, monkeypatch):
    hub.push("lab/rows", FILES, access="private")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert list(sds.convert(URL, tmp_path)) == numbered(0, 20)
    sent = {(f"http://{headers['Host']}", headers["Authorization"]) for _, _, headers in hub.seen}
    assert sent == {(hub.url, f"Bearer {TOKEN}"), (hub.storage_url, None)}
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_token_that_is_renewed_in_mid_run_is_used(hub, tmp_path, monkeypatch):
    from huggingface_hub import constants

    hub.push("lab/rows", {"shard": CONTENTS}, access="private")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(login := tmp_path / "token"))
    store = Store(URL, retry=UNRACED)
    for token in (TOKEN, "hf_renewed"):
        monkeypatch.setattr("tests.servers.hub.TOKEN", token)
        login.write_text(token)
        hub.expire()
        assert read(store, [1]) == expected([1])


@pytest.mark.parametrize(
    "url",
    [
        "{hub}/datasets/lab/rows/resolve/main/a b/rows.jsonl?download=true",
        "{hub}/buckets/lab/rows/resolve/a%20b/rows.jsonl",
        "hf://buckets/lab/rows/a b",
    ],
)
def test_links_and_buckets_are_not_resolved_for_each_range(hub, tmp_path, monkeypatch, url):
    rows = [{"id": n, "text": "x" * 10_000} for n in range(1400)]
    hub.push("lab/rows", {"a b/rows.jsonl": "\n".join(map(json.dumps, rows)), "a bc.jsonl": "{}"}, access="private")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for attempt in (sds.open, lambda url: sds.convert(url, tmp_path, workers=1)):
        hub.counts.clear()
        assert list(attempt(url.format(hub=hub.url))) == rows
        assert hub.counts["resolve"] <= 3 < hub.counts["download"]


def test_a_glob_takes_in_the_folders_of_a_bucket(hub):
    hub.push("lab/rows", FILES)
    assert found("hf://buckets/lab/rows/l*/*")[0] == {"train": ["large/a b/ü.parquet"]}


def test_a_child_is_not_held_up_by_its_parents_look_at_the_token(hub, tmp_path, monkeypatch):
    from huggingface_hub import constants
    from huggingface_hub.utils import _auth

    hub.push("lab/rows", {"shard": CONTENTS}, access="private")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    (tmp_path / "token").write_text(TOKEN)
    child = multiprocessing.get_context("fork").Process(target=read, args=[Store(URL, retry=Retry(deadline=20)), [1]])
    with _auth._OAUTH_REFRESH_LOCK:
        child.start()
    child.join()
    assert child.exitcode == 0


def test_a_hub_that_is_out_of_reach_is_an_error_at_once(hub, monkeypatch):
    monkeypatch.setattr("streamds.storage.retry._LONGEST_PAUSE", 0.001)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(StreamdsError, match=r"refused\.$"):
        found(URL)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(StreamdsError, match="HF_HUB_OFFLINE is set"):
        found(URL)
