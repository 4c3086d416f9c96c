"""The promises that hold for every recipe, tried on random ones. A failure prints the recipe."""

from collections import Counter
from itertools import chain, islice

import pytest

import streamds as sds
from tests.numbered import loader, plain, resumed
from tests.random_recipes import LINES, open_sources, random_case

SEEDS = range(len(LINES))  # Widen this for a longer search.


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return open_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(params=SEEDS)
def case(request):
    case = random_case(request.param)
    print(f"lanes={case.lanes}: {case.batches.code}")
    return case


def contents(batches, count=None):
    return [(plain(batch), batch.rows) for batch in islice(batches, count)]


def test_rows_come_as_often_as_a_plain_model_says(case, sources):
    facts, expected = case.batches.facts, case.batches.rows
    origins = [origin for batch in loader(case.batches.build(sources), lanes=case.lanes) for origin in batch.rows]
    if "packed" in facts:
        origins = list(chain.from_iterable(origins))
    origins = list(map(case.batches.row_at, origins))
    if "inexact" in facts:
        assert origins and set(origins) <= set(expected)
    elif "packed" in facts:  # A row that is cut in two is named in both packs.
        assert set(origins) == set(expected)
    else:
        assert Counter(origins) == Counter(expected)
    if "ordered" in facts:
        assert [("", row["id"]) for row in case.rows.build(sources)] == case.rows.rows


def test_workers_change_neither_batches_nor_states(case, sources):
    stream, runs = case.batches.build(sources), []
    for workers in (0, 2):
        batches = loader(stream, lanes=case.lanes, num_workers=workers)
        runs.append([(plain(batch), batch.rows, batches.state_dict()) for batch in batches])
        batches.close()
    assert runs[0] == runs[1]


def test_a_state_goes_on_exactly_on_any_number_of_ranks(case, sources):
    stream = case.batches.build(sources).repeat()
    expected = contents(loader(stream, lanes=case.lanes), 1 + 2 * 3 + 3 * 3 + 3)
    first = loader(stream, lanes=case.lanes)
    delivered = contents(first, 1)
    states = [first.state_dict()]
    for world_size in (2, 3, 1):
        ranks = [resumed(stream, states, rank=rank, world_size=world_size) for rank in range(world_size)]
        by_rank = [iter(contents(rank, 3)) for rank in ranks]
        states = [rank.state_dict() for rank in ranks]
        for _ in range(3 * world_size):
            delivered.append(next(by_rank[len(delivered) % world_size]))  # Batch g goes to rank g % world_size.
    assert delivered == expected


def test_every_way_of_reading_agrees_with_iteration(case, sources):
    stream = case.rows.build(sources)
    rows = list(stream)
    assert list(stream.in_memory()) == rows
    for name in rows[0]:
        assert list(stream.column(name, workers=0)) == [row[name] for row in rows]
    assert isinstance(stream, sds.Dataset) == ("dataset" in case.rows.facts)
    if isinstance(stream, sds.Dataset):
        assert [stream[number] for number in range(len(stream))] == rows


def test_bad_rows_are_left_out_alike_with_workers_and_after_a_resume(case, sources):
    fragile = {
        name: rows.map(lambda row: {"id": row["id"] + 0 // (row["id"] % 7 - 3)}) for name, rows in sources.items()
    }
    try:
        stream = case.batches.build(fragile)
        loader(stream, skip_errors=1000)  # It is refused beside drop_last.
    except sds.StreamdsError as error:
        pytest.skip(f"the rows are read or refused before the loop: {error}")

    def real(batches):
        return contents(batch for batch in batches if not batch.filler)

    expected = real(loader(stream, lanes=case.lanes, skip_errors=1000))
    first = loader(stream, lanes=case.lanes, skip_errors=1000, num_workers=1)
    delivered = real(islice(first, 2))
    if first.epoch == 0:
        delivered += real(resumed(stream, first.state_dict(), skip_errors=1000))
    assert delivered == expected


def test_a_forecast_agrees_with_an_epoch(case, sources):
    stream = case.batches.build(sources)
    steps, planned = sum(1 for _ in loader(stream, lanes=1)), stream.plan().steps
    # Where only reading tells the count, it also depends on which rows meet in a window, and these are tiny.
    assert planned == (pytest.approx(steps, rel=0.3, abs=2) if "uncounted" in case.batches.facts else steps)
