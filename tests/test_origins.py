"""From a batch, or from a checkpoint, back to files and rows."""

import gzip
import json
import pickle
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import streamds as sds
from streamds.cli import main
from streamds.sources import records
from tests.test_open_tokens import documents_of, write_pair


def write(folder, suffix, rows=120):
    """Two files, in which each row's text says where it is."""
    folder.mkdir()
    for name in "ab":
        texts = [f"<{name} {n}{'.' * (n % 7)}>" for n in range(rows)]
        path, lines = folder / f"{name}{suffix}", "".join(json.dumps({"text": text}) + "\n" for text in texts)
        if suffix == ".parquet":
            pq.write_table(pa.table({"text": texts}), path, row_group_size=50)
        elif suffix == ".csv":
            path.write_text("\n".join(["text", *texts]))
        else:
            path.write_bytes(gzip.compress(lines.encode()) if suffix.endswith(".gz") else lines.encode())
    return folder


def text_at(file, row):
    return f"<{Path(file).name[0]} {row}{'.' * (row % 7)}>"


def check(batches, decode):
    count = 0
    for batch in batches:
        for ids, pieces in zip(batch["input_ids"], batch.origins(), strict=True):
            for piece in pieces:
                assert decode(ids[piece.start : piece.stop].tolist()).startswith(text_at(piece.file, piece.row))
                count += 1
    return count


@pytest.mark.parametrize("kind", [".parquet", ".jsonl", ".jsonl.gz", ".csv", "converted", "concat"])
def test_every_kind_of_source_leads_to_its_files(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(records, "_SMALLEST_SECTION", 500)
    folder = write(tmp_path / "raw", kind if "." in kind else ".jsonl")
    if kind == "converted":
        source = sds.convert(folder, tmp_path / "data")
    elif kind == "concat":
        source = sds.concat([sds.convert(folder / name, tmp_path / name[0]) for name in ("b.jsonl", "a.jsonl")])
    else:
        source = sds.open(folder, cache=tmp_path / "cache")
    rows = source.shuffle().map(dict).tokenize("bytes", text="text")
    decode = rows._traits.tokens.tokenizer.decode
    packs = list(sds.Loader(rows.pack(64, whole=True).batch(4), format="numpy", num_workers=1))
    assert check(pickle.loads(pickle.dumps(packs)), decode) == 240
    assert check(sds.Loader(rows.batch(8, side="left"), format="numpy"), decode) == 240


def test_batches_from_the_workers_of_a_dataloader(tmp_path):
    from torch.utils.data import DataLoader

    stream = sds.convert(write(tmp_path / "raw", ".jsonl", 8), tmp_path / "data").tokenize("bytes").batch(4)
    assert check(DataLoader(stream.to_torch(), None, num_workers=1), stream._traits.tokens.tokenizer.decode) == 16


def test_the_pieces_of_cut_documents_cover_their_lines(tmp_path):
    write_pair(tmp_path / "a", documents_of(40))
    write_pair(tmp_path / "b", documents_of(40, first=1001))
    stream = sds.mix({"old": sds.open_tokens(tmp_path)}).shuffle().pack(16, end_id=0, shift=True).batch(3)
    for batch in sds.Loader(stream, format="numpy"):
        for ids, mask, pieces in zip(batch["input_ids"], batch["attention_mask"], batch.origins(), strict=True):
            assert [piece.start for piece in pieces] + [mask.sum()] == [0] + [piece.stop for piece in pieces]
            for task, file, row, start, stop in pieces:
                assert (task, set(ids[start:stop]) <= {0, row + (1 if file.endswith("a.bin") else 1001)}) == ("old", 1)


def test_rows_that_take_several_lines_are_cut_or_have_no_tokens():
    rows = sds.from_rows([{"prompt": "p" * n, "chosen": "c", "rejected": "rrr"} for n in (1, 2)])
    batch = next(iter(sds.Loader(rows.tokenize_completions("bytes").batch(2), format="numpy")))
    lengths = batch["attention_mask"].sum(1).tolist()
    assert [(piece.row, piece.stop) for (piece,) in batch.origins()] == list(zip([0, 1, 0, 1], lengths, strict=True))
    cut = rows.tokenize("bytes", text="rejected").batch(1, length=2, too_long="truncate")
    assert next(iter(sds.Loader(cut, format="numpy"))).origins() == [[("", "memory", 0, 0, 2)]]
    assert next(iter(sds.Loader(rows.batch(2), format="numpy"))).origins()[1] == [("", "memory", 1, 0, 0)]


@pytest.mark.parametrize("verbs", ["repeat = true\npack = 32", ""], ids=["packs", "into the next epoch"])
def test_trace_shows_what_every_rank_got_after_rank_0_saved(tmp_path, verbs):
    write(tmp_path / "raw", ".parquet", 20)
    recipe, state = tmp_path / "run.toml", tmp_path / "state.json"
    recipe.write_text(f'dataset = "raw"\nshuffle = true\ntokenize = "bytes"\n{verbs}\nbatch = 2')
    expected = []
    for rank in range(3):
        loader = sds.Loader(sds.read_recipe(recipe), rank=rank, world_size=3, format="numpy")
        batches = (batch for _ in range(2) for batch in loader)
        list(islice(batches, 4))
        if not rank:
            state.write_text(json.dumps(loader.state_dict()))
        later = islice(batches, 1, 5)
        expected += [(rank, *piece) for batch in later for pieces in batch.origins() for piece in pieces]
    arguments = ["trace", str(recipe), "--state", str(state), "--steps", "4", "--skip", "1"]
    found = list(map(json.loads, CliRunner().invoke(main, [*arguments, "--json"]).stdout.splitlines()))
    assert [tuple(map(each.get, ["rank", "task", "file", "row", "start", "stop"])) for each in found] == expected
    assert found[0]["step"] == 5
    tokenizer = sds.read_recipe(recipe)._traits.tokens.tokenizer
    end = tokenizer.decode([tokenizer.eos_id])
    assert any(each["text"].startswith(text_at(each["file"], each["row"])) for each in found)
    assert all(each["text"].partition(end)[0] in text_at(each["file"], each["row"]) for each in found)
    assert f"row {found[-1]['row']} of {found[-1]['file']}" in CliRunner().invoke(main, arguments).stdout
    alone = CliRunner().invoke(main, [*arguments, "--json", "--rank", "1", "--state", "-"], state.read_text())
    assert list(map(json.loads, alone.stdout.splitlines())) == [each for each in found if each["rank"] == 1]
    state.write_text("[1]")
    assert "state.json must hold" in CliRunner().invoke(main, arguments).stderr
