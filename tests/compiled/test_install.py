"""Installing from a source distribution, as pip does for every kind of source, with a compiler and without."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.text.samples import PROSE, sample

ROOT = Path(__file__).parents[2]
PROGRAM = """
import json, sys
import streamds as sds

text, *paths = sys.argv[1:]
streams = [sds.from_rows([{"text": text}] * 10).tokenize(path).batch(10, pad_values={"input_ids": 0}) for path in paths]
loaders = [sds.Loader(stream, format="numpy") for stream in streams]
ids = [next(iter(loader))["input_ids"][0].tolist() for loader in loaders]
print(json.dumps([sds.__file__, [loader.stats["engine"] for loader in loaders], ids]))
"""


def run(*arguments, cwd, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "streamds", folder / "streamds", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.py", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, folder)
    run("-c", "from setuptools.build_meta import build_sdist; build_sdist('dist')", cwd=folder)
    (archive,) = folder.glob("dist/*.tar.gz")
    return archive


@pytest.mark.parametrize("has_compiler", [True, False])
def test_an_install_gives_the_same_ids_with_or_without_a_compiler(sdist, tmp_path, has_compiler):
    compiler = {"CXXFLAGS": "-O0"} if has_compiler else dict.fromkeys(["CC", "CXX"], str(tmp_path / "no-compiler"))
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--no-compile"
    run("-m", "pip", "install", *options, "--target", tmp_path / "site", sdist, cwd=tmp_path, **compiler)
    assert (tmp_path / "site/streamds/py.typed").exists()

    originals = {f"{family}.json": sample(family) for family in ("bert", "t5", "gpt2")}
    for name, original in originals.items():
        original.save(str(tmp_path / name))
    done = run("-c", PROGRAM, PROSE, *originals, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    package, engines, ids = json.loads(done.stdout)
    assert Path(package).is_relative_to(tmp_path)
    assert engines == (["memo", "memo", "bpe"] if has_compiler else ["reference"] * 3)
    assert ids == [original.encode(PROSE).ids for original in originals.values()]
    assert done.stderr.count("install a C++ compiler") == (0 if has_compiler else 1)
