"""Credentials stay out of a pickled stream, unless it goes to a worker."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

import streamds as sds
from streamds.storage import Store, pickling

SECRET = "opensesame42"


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "stored"])
@pytest.mark.parametrize("where", ["header", "query"])
def test_only_a_pickle_for_a_worker_holds_a_secret(web, tmp_path, monkeypatch, caplog, name, where):
    Store(web.home).write("a.csv", b"n,m\n1,2\n")
    Store(web.home).write("a.jsonl", b'{"n": 1, "m": 2}\n')
    sds.convert([{"n": 1, "m": 2}], f"{web.home}/stored")
    options = {"headers": {"Authorization": f"Bearer {SECRET}"}} if where == "header" else None
    data = sds.open(f"{web.url}/{name}{f'?sig={SECRET}' * (not options)}", storage_options=options, cache=tmp_path)
    stream = data.map(lambda row: {"n": next(iter(data))["n"]})
    saved = pickle.dumps({"hyper_parameters": stream})
    assert SECRET.encode() not in saved and SECRET.encode() in bytes(ForkingPickler.dumps(stream))
    for again in (pickle.loads(saved)["hyper_parameters"], copy.deepcopy(stream)):
        assert SECRET.encode() in bytes(ForkingPickler.dumps(again)) and list(again) == [{"n": 1, "m": 2}]
    monkeypatch.setattr(pickling, "_withheld", {})  # As in another process.
    elsewhere = pickle.loads(saved)["hyper_parameters"]
    assert SECRET.encode() not in bytes(ForkingPickler.dumps(elsewhere)) and "without its credentials" in caplog.text


def test_the_keys_of_a_bucket_are_left_out(s3):
    Store(s3.home, storage_options=s3.home_options).write("a.jsonl", b'{"n": 1}\n')
    data = sds.open(s3.url, storage_options=s3.options)
    assert s3.options["secret"].encode() not in pickle.dumps(data)
    assert list(pickle.loads(pickle.dumps(data))) == [{"n": 1}]
