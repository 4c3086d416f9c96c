"""The promises of order and resume, for each format that is read where it lies."""

import pickle
import shutil
from collections import Counter
from itertools import islice

import pytest
from torch.utils.data import DataLoader

import streamds as sds
from tests.ingest.in_place.writing import KINDS, STREAMS, numbers, write
from tests.numbered import loader, plain, resumed

COUNTS = [150, 1, 0, 130, 19]
ALL = list(range(sum(COUNTS)))


@pytest.fixture(params=[kind for kind in KINDS if kind != "zstd"])  # Its order is that of gzip.
def kind(request):
    return request.param


@pytest.fixture
def data(raw, kind):
    return sds.open(write(raw, kind, COUNTS))


def twice(row):
    return [row, row | {"text": row["text"].upper()}] if row["index"] % 3 else []


def test_rows_and_holdout_are_those_of_a_conversion(data, kind, raw, dest):
    before = sorted(raw.rglob("*"))
    converted = sds.convert(raw, dest, workers=1)
    assert isinstance(data, sds.Dataset) == (kind not in STREAMS)
    assert list(data) == list(converted) == list(pickle.loads(pickle.dumps(data)))
    assert numbers(data) == ALL
    held = numbers(converted.holdout(0.3)[1])
    assert numbers(data.holdout(0.3)[1]) == held
    assert sorted(numbers(loader(data.shuffle(buffer=40).holdout(0.3)[1], lanes=3))) == held
    assert sorted(raw.rglob("*")) == before


@pytest.mark.parametrize("counts", [COUNTS, [200], [2], [6] * 40], ids=["several", "one", "tiny", "many"])
def test_each_row_comes_once_on_any_number_of_ranks(raw, kind, counts):
    data = sds.open(write(raw, kind, counts))
    for stream, size in ((data, 3), (data.shuffle(buffer=30), 7), (data.shuffle(buffer="3kB"), 2)):
        ranks = [numbers(loader(stream.batch(4), rank=rank, world_size=size, uneven="keep")) for rank in range(size)]
        assert sorted(number for rank in ranks for number in rank) == list(range(sum(counts)))
        if len(counts) == 1:  # Ranks that share a file get equal shares of it.
            assert max(map(len, ranks)) - min(map(len, ranks)) <= 8


def test_a_shuffle_mixes_the_files_and_is_new_in_each_epoch(raw, kind):
    stream = sds.open(write(raw, kind, [120] * 8)).shuffle(buffer=400 if kind == "blocks" else 128)
    first, second = numbers(stream), numbers(stream.at_epoch(1))
    assert first == numbers(stream) != second
    assert min(len({number // 120 for number in first[at : at + 64]}) for at in range(0, 896, 64)) >= 6


def test_workers_and_columns_change_neither_batches_nor_states(data):
    stream, runs = data.shuffle(buffer="4kB").map(lambda row: {"size": len(row["text"])}).drop("json").batch(16), []
    for workers in (0, 2):
        batches = loader(stream, lanes=2, num_workers=workers)
        runs.append([(plain(batch), batches.state_dict()) for batch in batches])
        batches.close()
    assert runs[0] == runs[1]
    assert numbers(data.select("index").shuffle(buffer="4kB")) == numbers(data.shuffle(buffer="4kB"))


@pytest.mark.parametrize("recipe", ["packed", "multiplied", "mixed"])
def test_a_state_goes_on_exactly_on_any_number_of_ranks(data, recipe):
    stream = {
        "packed": data.shuffle(buffer="2kB").tokenize("bytes", text="text").pack(100).repeat().batch(3),
        "multiplied": data.flat_map(twice).select("index", "text").repeat().batch(25),
        "mixed": sds.mix({"a": data, "b": data.take(9)}, weights=[3, 1])
        .shuffle(buffer=30)
        .repeat()
        .select("index")
        .batch(25),
    }[recipe]
    expected = list(map(plain, islice(loader(stream, lanes=6), 1 + 3 * 10)))
    first = loader(stream, lanes=6)
    delivered, states = [plain(next(iter(first)))], [first.state_dict()]
    for world_size in (2, 3, 1, 4):
        ranks = [resumed(stream, states, rank=rank, world_size=world_size) for rank in range(world_size)]
        by_rank = [iter(list(map(plain, islice(rank, 3)))) for rank in ranks]
        states = [rank.state_dict() for rank in ranks]
        for _ in range(3 * world_size):
            delivered.append(next(by_rank[len(delivered) % world_size]))
    assert delivered == expected


def test_a_state_of_any_step_goes_on_exactly(data):
    stream = data.shuffle(buffer=35).flat_map(twice).select("index", "text").batch(23)
    batches = loader(stream)
    steps = [(plain(batch), batches.state_dict()) for batch in batches]
    for done, (_, state) in enumerate(steps[:-1], 1):
        assert list(map(plain, islice(resumed(stream, state), 2))) == [batch for batch, _ in steps[done : done + 2]]


def test_a_copy_resumes_and_an_edit_is_refused(data, kind, raw, tmp_path):
    batches = loader(data.shuffle(buffer=50))
    seen, state = numbers(islice(batches, 70)), batches.state_dict()
    copy = shutil.copytree(raw, tmp_path / "copy")
    assert sorted(seen + numbers(resumed(sds.open(copy).shuffle(buffer=50), state))) == ALL
    write(copy, kind, [170])
    with pytest.raises(sds.StreamdsError, match="a file has been added, removed, renamed or changed"):
        resumed(sds.open(copy).shuffle(buffer=50), state)
    assert len(numbers(resumed(sds.open(copy).shuffle(buffer=50), state, allow_changes=True))) == len(ALL) + 20


def test_a_changed_recipe_goes_on_from_each_lane_s_place(data):
    other = sds.from_rows([{"index": 1000 + number} for number in range(40)])
    batches = loader(data.shuffle(buffer=50).select("index").batch(5), lanes=3)
    seen = numbers(islice(batches, 20))
    changed = sds.mix({"old": data, "new": other}).shuffle(buffer=20, seed=1).select("index").batch(7)
    batches = resumed(changed, batches.state_dict(), allow_changes=True)
    seen += numbers(islice(batches, 9))
    assert sorted(seen + numbers(resumed(changed, batches.state_dict()))) == ALL + numbers(other)


@pytest.mark.parametrize("lanes", [1, 3])
def test_take_skip_and_cap_count_over_all_lanes(data, lanes):
    assert sorted(numbers(loader(data.skip(140).take(30), lanes=lanes))) == ALL[140:170]
    assert sorted(numbers(loader(data.skip(140).shuffle(buffer=50), lanes=lanes))) == ALL[140:]
    assert len(set(numbers(loader(data.shuffle(buffer=50).take(77), lanes=lanes)))) == 77
    assert [len(batch["index"]) for batch in loader(data.batch(8).take(5), lanes=lanes)] == [8] * 5
    capped = sds.mix({"a": data, "b": data}, cap={"a": 10})
    assert Counter(row["task"] for row in loader(capped, lanes=lanes)) == {"a": 10, "b": len(ALL)}


def test_a_shuffle_after_skip_still_mixes_the_files(raw, kind):
    stream = sds.open(write(raw, kind, [120] * 4)).skip(130).shuffle(buffer=90)
    assert {number // 120 for number in numbers(stream)[:60]} == {1, 2, 3}
    assert sorted(numbers(stream)) == list(range(130, 480))
    assert not list(loader(sds.open(raw).skip(480).shuffle(), lanes=2))


def test_a_temperature_goes_by_estimated_rows(raw, tmp_path, kind):
    large, small = sds.open(write(raw, kind, [200, 200])), sds.open(write(tmp_path / "small", "blocks", [100]))
    tasks = Counter(row["task"] for row in islice(sds.mix({"a": large, "b": small}, temperature=1).repeat(), 500))
    assert 380 <= tasks["a"] <= 420


def test_a_dataloader_reads_it_with_workers(data):
    rows = DataLoader(data.shuffle(buffer=50).to_torch(), batch_size=None, num_workers=2)
    assert sorted(numbers(rows)) == ALL


def test_large_row_groups_can_be_reached_by_number(raw):
    data = sds.open(write(raw, "groups", COUNTS))
    assert len(data) == len(ALL) and numbers([data[119], data[3], data[-1]]) == [119, 3, ALL[-1]]
    assert sorted(numbers(data[40:260].shuffle(buffer=30))) == ALL[40:260]
    assert sorted(numbers(data.permute())) == list(data.column("index")) == ALL
    assert data.to_arrow()["index"].to_pylist() == ALL
    assert sorted(numbers(sds.concat([data, sds.from_rows([{"index": -1}]), data[:9]]).shuffle(buffer=30))) == sorted(
        [-1, *ALL, *ALL[:9]]
    )
    sides = data.train_test_split(0.2)
    assert sorted(numbers(sides["train"].shuffle(buffer=30)) + numbers(sides["test"].shuffle(buffer="1kB"))) == ALL
    assert numbers(data.deduplicate("json").sort("index")) == [0, 1]


def test_with_indices_counts_rows_across_files_and_blank_lines(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\n\n{"id": 1}\n')
    (tmp_path / "b.jsonl").write_text('{"id": 2}\n{"id": 3}\n')

    def numbered(stream):
        return stream.map(lambda row, index: {"index": index}, with_indices=True)

    found = sorted((row["id"], row["index"]) for row in numbered(sds.open(tmp_path).shuffle()))
    assert found == [(number, number) for number in range(4)]
    with pytest.raises(sds.StreamdsError, match="put map before mix"):
        numbered(sds.mix({"a": sds.open(tmp_path), "b": sds.open(tmp_path)}))
    monkeypatch.setattr("streamds.recipe.indexing._MOST_NUMBERED", 10)
    with pytest.raises(sds.StreamdsError, match="with_indices cannot number"):
        numbered(sds.open(tmp_path))
