"""Many small files share shards, and are still synced, resumed and blamed one by one."""

import json

import pytest

from streamds.errors import StreamdsError
from streamds.format import IDENTITY, identities
from streamds.ingest import manifest
from streamds.sources import open_split
from tests.ingest.converting import files_of, ids_of, jsonl, numbered, rows_of, run

FILES = 150


@pytest.fixture(autouse=True)
def paths(raw, monkeypatch):
    monkeypatch.setattr(manifest, "_BUNDLE", 256 << 10)  # About 16 files.
    return [jsonl(raw / f"{n}.jsonl", numbered(2 * n, 2 * n + 2)) for n in range(FILES)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_keep_their_identities(raw, dest, shuffle):
    run(raw, dest, shuffle=shuffle)
    assert len(files_of(dest / "shards")) < FILES / 5
    assert (ids_of(dest) == list(range(2 * FILES))) != shuffle
    found = {row["id"]: row[IDENTITY] for row in rows_of(dest, identities=True)}
    assert found == {id: identities(f"{id // 2}.jsonl", id % 2, 1)[0] for id in range(2 * FILES)}


@pytest.mark.parametrize("change", ["edit", "add", "remove", "remove most"])
def test_a_sync_converts_one_bundle_and_equals_a_fresh_run(raw, dest, tmp_path, paths, change):
    run(raw, dest)
    assert run(raw, dest, mode="sync").files_unchanged == FILES
    for path in {"remove": paths[70:71], "remove most": paths[5:]}.get(change, ()):
        path.unlink()
    if change in ("edit", "add"):
        jsonl(paths[70] if change == "edit" else raw / "70b.jsonl", numbered(1000, 1003))
    assert 0 < run(raw, dest, mode="sync").files_converted < FILES / 2
    run(raw / "*", tmp_path / "fresh", workers=2)
    assert open_split(dest).fingerprint == open_split(tmp_path / "fresh").fingerprint
    assert ids_of(dest) == ids_of(tmp_path / "fresh")


def test_a_bad_row_names_its_own_file(raw, dest, paths):
    jsonl(paths[70], [*numbered(140, 142), "{oops"])
    with pytest.raises(StreamdsError, match=r"/70\.jsonl, line 3"):
        run(raw, dest)
    assert not dest.exists()


def test_an_interrupted_run_goes_on_with_its_bad_rows(raw, dest, tmp_path, paths, monkeypatch):
    jsonl(paths[70], [*numbered(140, 142), "{oops"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(manifest, "assemble", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run(raw, dest, rejects=tmp_path / "bad")
    assert run(raw, dest, rejects=tmp_path / "bad").pieces_resumed == len(files_of(dest / "shards"))
    rejected = json.loads((tmp_path / "bad").read_text())
    assert (rejected["file"], rejected["line"]) == (str(paths[70]), 3)
    assert ids_of(dest) == list(range(2 * FILES))
