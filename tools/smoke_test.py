"""Uses each declared dependency once, as a user would. tools/test-lowest runs it at their lowest versions."""

import datetime as dt
import functools
import gzip
import http.server
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from decimal import Decimal
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tokenizers
import zstandard

import streamds as sds
from tests.servers.hub import hub_server

ROWS = [
    {"id": n, "text": f"Le café de la rue {n} est très agréable, même en été. " * (1 + n % 5), "label": n % 2}
    for n in range(600)
]
NEED_FRAMEWORKS = ("streamds.adapters.", "streamds.integrations.", "streamds.__main__")


def every_module_imports() -> None:
    for module in pkgutil.walk_packages(sds.__path__, "streamds.", onerror=lambda name: None):
        if not module.name.startswith(NEED_FRAMEWORKS):
            importlib.import_module(module.name)


def values_of_any_type_come_back() -> None:
    odd = [1, "two", None, (3.0, b"4"), {5: [6]}, 2**70, Decimal("1.5"), dt.datetime(2020, 1, 2), dt.timedelta(3)]
    rows = [{"value": value, **({"rare": n} if n % 2 else {})} for n, value in enumerate(odd * 50)]
    assert list(sds.convert(rows, "odd")) == rows
    assert sds.convert([{"ids": np.arange(5)}], "arrays")[0]["ids"].tolist() == [0, 1, 2, 3, 4]
    # An index this large takes another path as it is checked.
    names = [f"class {n:040}" for n in range(30_000)]
    assert len(sds.convert([{f"c{n}": n for n in range(300)} | {"y": 0}], "wide", labels={"y": names})) == 1


def files_convert_and_open_in_place() -> None:
    lines = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
    Path("a.jsonl.zst").write_bytes(zstandard.compress(lines))
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines))
    Path("a.json").write_text(json.dumps(ROWS))
    Path("a.csv").write_text(
        "id;text;label\n" + "".join("{id};{text};{label}\n".format(**row) for row in ROWS), "utf-8-sig"
    )
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet", row_group_size=100)
    for name in ("a.jsonl.zst", "a.jsonl.gz", "a.json", "a.csv", "a.parquet"):
        assert list(sds.convert(name, f"from-{name}.data", block_size="4KiB")) == ROWS, name
    for name in ("a.jsonl.zst", "a.parquet"):
        assert list(sds.open(name).filter(pc.field("label") == 1)) == ROWS[1::2], name
    assert sorted(sds.convert("a.json", "shuffled", shuffle=True), key=lambda row: row["id"]) == ROWS


def token_ids_are_right() -> None:
    texts = [row["text"] for row in ROWS]
    for reference in (tokenizers.ByteLevelBPETokenizer(), tokenizers.BertWordPieceTokenizer()):
        reference.train_from_iterator(texts, vocab_size=400, show_progress=False)
        reference.save("tokenizer.json")
        expected = [each.ids for each in tokenizers.Tokenizer.from_file("tokenizer.json").encode_batch(texts)]
        assert [list(row["input_ids"]) for row in sds.from_rows(ROWS).tokenize("tokenizer.json", "text")] == expected


def a_run_resumes_with_workers() -> None:
    data = sds.convert(ROWS, "run", block_size="4KiB").drop("label")
    tasks = {"plain": data.map(lambda row: {"input": row["text"]}), "asked": data.prompt(input="{{ text | upper }}?")}
    stream = sds.mix(tasks, weights=[1, 2]).shuffle(buffer=100).repeat().tokenize("bytes", "input").pack(128).batch(4)
    with closing(sds.Loader(stream, format="numpy", num_workers=2)) as loader:
        list(islice(loader, 20))
        resumed = sds.Loader(stream, format="numpy")
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert (next(iter(loader))["input_ids"] == next(iter(resumed))["input_ids"]).all()
    assert stream.plan(steps=10).tokens == 10 * 4 * 128
    assert "input_ids" in repr(stream.preview()) + repr(stream.profile(100))


def a_web_server_is_read() -> None:
    sds.convert(ROWS, "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.getcwd())
    http.server.SimpleHTTPRequestHandler.log_message = lambda *_: None
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for options in (None, {"client_kwargs": {}}):  # Our own client, and then fsspec's.
            url = f"http://127.0.0.1:{server.server_port}/served"
            assert list(sds.open(url, storage_options=options, cache="cache")) == ROWS
        server.shutdown()


def the_hub_is_listed_and_read() -> None:
    with hub_server() as hub:
        hub.push("lab/rows", {"data/train.parquet": Path("a.parquet").read_bytes(), "README.md": "# Rows"})
        hub.page_size = 1
        options = {"endpoint": hub.url, "token": False}
        assert list(sds.open("hf://datasets/lab/rows", storage_options=options, cache="cache")) == ROWS


def the_commands_run() -> None:
    Path("recipe.yaml").write_text("dataset: cli\ntokenize: {tokenizer: bytes, text: text}\nbatch: {size: 8}\n")
    commands = ("convert a.json cli --progress", "info cli", "stats recipe.yaml", "export cli b.parquet", "gc cli")
    for command in commands:
        ended = subprocess.run([sys.executable, "-m", "streamds", *command.split()], capture_output=True, text=True)
        assert not ended.returncode, ended.stderr


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for check in (
            every_module_imports,
            values_of_any_type_come_back,
            files_convert_and_open_in_place,
            token_ids_are_right,
            a_run_resumes_with_workers,
            a_web_server_is_read,
            the_hub_is_listed_and_read,
            the_commands_run,
        ):
            check()
            print("ok:", check.__name__.replace("_", " "))
