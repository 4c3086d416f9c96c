"""Files of token ids, read where they lie."""

import os
import pickle
import struct
from itertools import islice

import numpy as np
import pytest

import streamds as sds
from streamds.sources import tokens
from streamds.storage import Store
from tests.servers.fixtures import remote, running_s3, running_web, s3, web  # noqa: F401

END = 0


def write_pair(prefix, documents, dtype="uint16", sentence=None):
    """Megatron's layout. With ``sentence``, each document is stored as sequences of at most so many ids."""
    split = [
        [ids[at : at + sentence] for at in range(0, len(ids), sentence)] if sentence else [ids] for ids in documents
    ]
    lengths = np.array([len(ids) for own in split for ids in own], "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, split)], dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"uint16": 8, "int32": 4}[dtype], len(lengths), len(firsts))
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + starts.tobytes() + firsts.tobytes())
    np.array([id for ids in documents for id in ids], dtype).tofile(prefix.with_suffix(".bin"))
    return prefix.with_suffix(".idx")


def documents_of(count, first=1):
    return [[first + n] * (1 + n * 7 % 23) + [END] for n in range(count)]


def ids_of(stream):
    return [list(row["input_ids"]) for row in stream]


@pytest.fixture(autouse=True)
def many_shards_and_blocks(monkeypatch):
    monkeypatch.setattr(tokens, "_SMALLEST_SHARD", 3000)
    monkeypatch.setattr(tokens, "_BLOCK_BYTES", 400)


@pytest.mark.parametrize("name", ["a.idx", "a.bin", "a", "*.idx", "*.bin", "*", ""])
def test_a_pair_opens_by_any_of_its_names(tmp_path, name):
    write_pair(tmp_path / "a", documents := documents_of(500))
    dataset = sds.open_tokens(tmp_path / name)
    assert (len(dataset), dataset[321]["input_ids"], ids_of(dataset)) == (500, documents[321], documents)


def test_split_sentences_empty_documents_and_unlike_types(tmp_path):
    first, second = [[], *documents_of(300), [], []], documents_of(200, first=70_000)
    write_pair(tmp_path / "part-2", first, sentence=5)
    write_pair(tmp_path / "part-3", [])
    write_pair(tmp_path / "part-10", second, "int32")
    np.save(tmp_path / "0a-GPTDataset-train-document_index.npy", np.arange(9))
    dataset = sds.open_tokens(tmp_path)
    assert ids_of(dataset) == ids_of(pickle.loads(pickle.dumps(dataset))) == first + second
    shuffled = ids_of(dataset.shuffle(buffer="2kB"))
    assert shuffled != first + second
    assert sorted(shuffled) == sorted(first + second)
    assert ids_of(dataset.save(tmp_path / "saved")) == first + second


def test_flat_files_and_arrays(tmp_path):
    ids = np.arange(5003, dtype="uint32")
    rows = [ids[at : at + 10].tolist() for at in range(0, len(ids), 10)]
    ids.tofile(tmp_path / "headerless.npy")
    (tmp_path / "headed.ds").write_bytes(b"odd" + ids.tobytes())
    np.save(tmp_path / "line.npy", ids.astype(">i4"))
    np.save(tmp_path / "table.npy", ids[:5000].reshape(-1, 10))
    assert ids_of(sds.open_tokens(tmp_path / "headerless.npy", np.uint32, 10)) == rows
    assert ids_of(sds.open_tokens(tmp_path / "headed.ds", "uint32", 10, offset=3)) == rows
    assert ids_of(sds.open_tokens(tmp_path / "line.npy", length=10)) == rows
    assert ids_of(sds.open_tokens(tmp_path / "table.npy")) == rows[:-1]


def test_validation_files_stay_out_of_training(tmp_path):
    np.full(8, 1, "uint16").tofile(tmp_path / "train.bin")
    np.full(4, 2, "uint16").tofile(tmp_path / "val.bin")
    assert ids_of(sds.open_tokens(tmp_path, "uint16", 4)) == [[1] * 4] * 2
    assert ids_of(sds.open_tokens(tmp_path, "uint16", 4, split="validation")) == [[2] * 4]
    (tmp_path / "train.bin").rename(tmp_path / "books.bin")
    with pytest.raises(sds.StreamdsError, match='split="all"'):
        sds.open_tokens(tmp_path, "uint16", 4)
    assert len(sds.open_tokens(tmp_path, "uint16", 4, split="all")) == 3


def test_opening_reads_little_of_an_index(tmp_path, monkeypatch):
    monkeypatch.undo()
    index = write_pair(tmp_path / "a", [[1, END]] * 100_000)
    assert sds.open_tokens(index)._reader.io_stats["bytes_fetched"] < 5000


def test_they_mix_with_text_by_tokens_pack_and_resume(tmp_path):
    write_pair(tmp_path / "old", [[300 + n] * 30 for n in range(900)])
    text = sds.from_rows([{"text": "word " * (n % 9 + 1)} for n in range(900)]).tokenize("bytes")
    mixed = sds.mix({"old": sds.open_tokens(tmp_path / "old"), "new": text}, weights=[3, 1], by="tokens")
    stream = mixed.shuffle().repeat().pack(64, shift=True, task_ids=True).batch(4)
    loader, resumed = sds.Loader(stream, format="numpy"), sds.Loader(stream, format="numpy", num_workers=2)
    batches = iter(loader)
    assert np.mean([batch["task_ids"] == 0 for batch in islice(batches, 60)]) == pytest.approx(0.75, abs=0.02)
    resumed.load_state_dict(loader.state_dict())
    for ours, again in islice(zip(batches, resumed, strict=True), 5):
        assert (ours["labels"] == again["labels"]).all()


def tokens_of(packs, column="input_ids"):
    return [id for pack in packs for id in pack[column]]


@pytest.mark.parametrize("options", [{}, {"end_id": 900, "start_id": 901}])
def test_rows_that_are_cut_anywhere_get_no_tokens(tmp_path, options):
    np.save(tmp_path / "a.npy", np.arange(1, 62))
    packs = list(sds.open_tokens(tmp_path, length=7).pack(10, shift=True, **options))
    assert (tokens_of(packs), tokens_of(packs, "labels")) == ([*range(1, 61)], [*range(2, 62)])


def test_only_the_documents_beside_them_get_tokens(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(300, 306))
    write_pair(tmp_path / "b", [[7], [8]])
    np.save(tmp_path / "c.npy", np.arange(310, 314))
    stored, text = sds.open_tokens(tmp_path, length=4), sds.from_rows([{"text": "ab"}]).tokenize("bytes")
    expected = [1, *b"ab", 257, *range(300, 306), 1, 7, 257, 1, 8, 257, *range(310, 314)]
    assert tokens_of(sds.concat([text, stored]).pack(5, start_id=1)) == expected
    assert sorted(tokens_of(sds.mix({"text": text, "stored": stored}).pack(5, start_id=1))) == sorted(expected)


@pytest.mark.parametrize("isolate", [False, True])
def test_documents_pack_as_they_are_stored(tmp_path, isolate):
    dataset = sds.open_tokens(write_pair(tmp_path / "a", [[], [1, 2], [], [], [3, 4, 5, 6], [], [7, 8], []]))
    packs = list(dataset.pack(4, cu_seqlens=isolate))
    assert ids_of(packs) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert not isolate or tokens_of(packs, "seq_lengths") == [2, 2, 2, 2]


@pytest.mark.parametrize("whole", [False, True])
def test_documents_in_a_flat_file_are_kept_apart(tmp_path, whole):
    np.save(tmp_path / "a.npy", [1, 2, END, 3, END, 4, 5, END])
    dataset = sds.open_tokens(tmp_path, length=8)
    (pack,) = dataset.pack(10, shift=True, cu_seqlens=True, end_id=END, whole=whole)
    assert list(pack["position_ids"]) == [0, 1, 2, 0, 1, 0, 1, 2, 0, 1]
    assert list(pack["labels"]) == [2, END, -100, END, -100, 5, END, -100, -100, -100]
    assert list(pack["seq_lengths"]) == [3, 2, 3, 2]
    with pytest.raises(sds.StreamdsError, match="end_id="):
        dataset.pack(10, isolate=True)


@pytest.mark.parametrize("change", ["ids", "size", "length"])
def test_a_state_refuses_changed_files(tmp_path, change):
    path = tmp_path / "a.bin"
    np.arange(1000, dtype="uint16").tofile(path)
    state = sds.Loader(sds.open_tokens(path, "uint16", 10).batch(2)).state_dict()
    (np.arange(1000 + 10 * (change == "size"), dtype="uint16") + (change == "ids")).tofile(path)
    with pytest.raises(sds.StreamdsError, match=r"a\.bin"):
        sds.Loader(sds.open_tokens(path, "uint16", 10 + (change == "length")).batch(2)).load_state_dict(state)


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".bin", lambda data: data[:-2]),
        (".bin", lambda data: data + b"\0\0"),
        (".idx", lambda data: data[:-8]),
        (".idx", lambda data: b"other"),
        (".idx", lambda data: data[:17] + b"\4" + data[18:]),  # Another type.
        (".idx", lambda data: data[:434] + b"\x7f" + data[435:]),  # One length.
        (".idx", lambda data: data[:-801] + b"\x7f" + data[-800:]),  # One document's first sequence.
    ],
)
def test_an_index_that_disagrees_is_named(tmp_path, suffix, damage):
    path = write_pair(tmp_path / "a", documents_of(500)).with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(sds.StreamdsError, match=r"a\.idx"):
        list(sds.open_tokens(tmp_path))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.bin", bytes(8), {}, "dtype="),
        ("a.bin", bytes(8), {"dtype": "uint16"}, "length="),
        ("a.bin", bytes(9), {"dtype": "uint16", "length": 2}, "no multiple"),
        ("a.bin", bytes(8), {"dtype": "uint16", "length": 2, "offset": 10}, "offset=10"),
        ("a.bin", struct.pack("<256i", 20240520, *[0] * 255), {"dtype": "uint16", "length": 2}, "offset=1024"),
        ("a.bin.gz", bytes(8), {"dtype": "uint16", "length": 2}, "compressed"),
        ("a.idx", bytes(8), {}, r"no \.bin"),
        ("a.npy", np.array([Trap()]), {}, "never unpickled"),
        ("a.npy", np.zeros(4), {"length": 2}, "float64"),
        ("a.npy", np.zeros((4, 3), "i4").T, {}, "C order"),
        ("a.npy", np.zeros(4, "i4"), {"dtype": "uint16", "length": 2}, "int32, not uint16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(tmp_path, monkeypatch, name, content, options, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    with pytest.raises(sds.StreamdsError, match=f"{name}.*{words}"):
        sds.open_tokens(name, **options)
    assert os.listdir() == [name]


@pytest.mark.parametrize("name", ["a.idx", "a.bin", ""])
def test_open_gives_the_line(tmp_path, name):
    write_pair(tmp_path / "a", documents_of(5))
    with pytest.raises(sds.StreamdsError) as caught:
        sds.open(tmp_path / name)
    assert f'sds.open_tokens("{tmp_path / name}")' in str(caught.value)


def test_recipe_files_name_them(tmp_path):
    write_pair(tmp_path / "a", documents := documents_of(5))
    (tmp_path / "pair.toml").write_text('dataset = "a.idx"')
    (tmp_path / "flat.toml").write_text('dataset = "a.bin"\ntokens = {dtype = "uint16", length = 3}')
    assert ids_of(sds.read_recipe(tmp_path / "pair.toml")) == documents
    assert ids_of(sds.read_recipe(tmp_path / "flat.toml"))[0] == [1, END, 2]


def test_a_remote_pair_gives_the_local_order(tmp_path, remote):  # noqa: F811
    write_pair(tmp_path / "a", documents_of(500), sentence=9)
    for path in tmp_path.iterdir():
        Store(remote.home, storage_options=remote.home_options).write(path.name, path.read_bytes())
    far = sds.open_tokens(f"{remote.url}/a.idx", storage_options=remote.options)
    assert ids_of(far.shuffle(buffer="4kB")) == ids_of(sds.open_tokens(tmp_path).shuffle(buffer="4kB"))
