"""Under a low limit on open files, a run works or says what to do."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, resource, sys, streamds as sds
os.chdir(sys.argv[1])
for name in "abcd":
    with open(f"{name}.jsonl", "w") as file:
        file.write('{"text": "word"}\\n' * 100)
stream = sds.convert("*.jsonl", "data").map(lambda row: {}).batch(8)
jobs = [
    lambda: list(sds.Loader(stream, format="numpy", num_workers=3)),
    lambda: list(sds.Loader(sds.open("data").batch(8), format="numpy")),
    lambda: sds.convert("*.jsonl", "again", workers=3, mode="overwrite"),
]
for job in jobs:
    job()
    for spare in (0, 3):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        os.close(lowest_free := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + spare, limits[1]))
        try:
            job()
            print("done")
        except sds.StreamdsError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit")
def test_too_few_open_files_is_explained(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    lines = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True).stdout
    outcomes = ["ulimit" if "ulimit -n" in line else line for line in lines.splitlines()]
    assert outcomes == ["ulimit", "ulimit", "ulimit", "done", "ulimit", "ulimit"]
