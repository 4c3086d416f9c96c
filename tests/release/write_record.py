"""Writes a release's record: ``python -m tests.release.write_record COMMIT``, with that release installed.

Never run it against work in progress. A record is never rewritten: it stands for what users hold. record.json is an
earlier part of the record of e6998ee, which also wrote data/. Release 37bbc88 wrote files/.
"""

import datetime as dt
import gzip
import io
import json
import multiprocessing
import os
import socket
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import zstandard

import streamds as sds
from tests.release import running
from tests.release.later_recipes import FILES, KINDS, LATER_RUNS, LATER_TORCH_RUNS
from tests.release.recipes import GATHERED, RUNS, TORCH_RUNS, rows

HERE = Path(__file__).parent


def encoded(kind, some):
    sink = io.BytesIO()
    if kind == "tar":
        with tarfile.open(fileobj=sink, mode="w") as archive:
            for row in some:
                for name, value in (("cls", row["label"]), ("txt", row["text"])):
                    member = tarfile.TarInfo(f"{row['n']}.{name}")
                    member.size = len(data := str(value).encode())
                    archive.addfile(member, io.BytesIO(data))
        return "tar", sink.getvalue()
    if kind.startswith("jsonl"):
        compress = {"jsonl": bytes, "jsonl.gz": gzip.compress, "jsonl.zst": zstandard.compress}[kind]
        return kind, compress("".join(json.dumps(row) + "\n" for row in some).encode())
    pq.write_table(pa.Table.from_pylist(some), sink, 100 if kind == "large_groups" else 8)
    return "parquet", sink.getvalue()


def write_files():
    from tests.format.datasets import every_type
    from tests.format.version_1 import ROWS

    every = list(rows(columns=["n", "label", "text"]))
    for kind in KINDS:
        (FILES / kind).mkdir(parents=True)
        for number, (start, stop) in enumerate([(0, 37), (37, 50), (50, 91), (91, 120)]):
            suffix, data = encoded(kind, every[start:stop])
            (FILES / kind / f"part-{number}.{suffix}").write_bytes(data)
    sds.index(FILES / "indexed")

    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    media = pa.table({"image": [{"bytes": b"\x89PNG", "path": "a.png"}] * 2, "label": [1, 0]})
    media = media.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    arrays = [
        {
            "vector": np.arange(n, dtype="uint16"),
            "matrix": np.full((n, 2), -0.0, "float16"),
            "flags": np.arange(n) > 1,
            "unlike": np.arange(n, dtype="int8" if n % 2 else "float64"),
            **({"rare": None if n == 1 else n, "rare_array": np.ones(n, "float32")} if n % 4 else {}),
        }
        for n in range(6)
    ]
    splits = {"types": every_type(), "values": ROWS["values"], "arrays": arrays, "media": media}
    sds.convert(splits | {"appended": [{"a": 1, "b": 1, "c": [1]}]}, FILES / "columns")
    sds.convert([{"b": "x", "c": [2**40], "d": 0.5}], FILES / "columns", split="appended", mode="append")

    (FILES / "partitioned" / "day=1").mkdir(parents=True)
    table = media.append_column("json", pa.array(['{"a": [1]}', None], pa.json_()))
    table = table.append_column("when", pa.array([dt.datetime(1500, 1, 1), None]))
    pq.write_table(table, FILES / "partitioned" / "day=1" / "p.parquet", use_deprecated_int96_timestamps=True)
    sds.index(FILES / "partitioned")


def _gather_on(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    meeting = (Path(folder) / "meeting").as_uri()
    torch.distributed.init_process_group("gloo", meeting, dt.timedelta(seconds=120), world_size=2, rank=rank)
    states = {}
    for name in GATHERED:
        loader = sds.Loader(RUNS[name].stream(), format="numpy", **RUNS[name].options)
        list(islice(loader, RUNS[name].steps))
        states[name] = loader.state_dict(gather=True)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return states


def entries(is_first):
    for name, run in (RUNS if is_first else RUNS | LATER_RUNS).items():
        entry = running.play(run)
        if run.ranks > 1:
            entry["alone"] = running.resume(run, entry["states"], 1)
        yield name, entry | {"owed": running.rest_of_epoch(*running.resumed(run, entry["states"]))}
    for name, run in (TORCH_RUNS if is_first else TORCH_RUNS | LATER_TORCH_RUNS).items():
        entry = running.play_torch(run)
        yield f"torch: {name}", entry | {"owed": running.rest_of_epoch(running.resumed_torch(run, entry["state"]))}
    if not is_first:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
        ):
            states, _ = pool.map(_gather_on, range(2), [folder] * 2)
        yield from ((f"gathered: {name}", state) for name, state in states.items())
        for folder in ("columns", "partitioned", "indexed"):
            for split in sds.open(FILES / folder, split="types" if folder == "columns" else None).splits:
                yield f"dataset: {folder}/{split}", running.contents(sds.open(FILES / folder, split=split))


if __name__ == "__main__":
    path, is_first = HERE / f"{sys.argv[1]}.json", sys.argv[1] == "e6998ee"
    if path.exists():
        sys.exit(f"{path.name} exists, and a record is never rewritten.")
    if not is_first and not FILES.exists():
        write_files()
    known = json.loads((HERE / "record.json").read_text()) if is_first else {}
    news = {
        name: {key: entry[key] for key in entry if key not in known.get(name, ())} for name, entry in entries(is_first)
    }
    lines = [f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}" for name, entry in news.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
