"""No shard sizes, lanes, ranks, workers, span sizes or stopping point lose, repeat or reorder a row."""

from collections import Counter
from functools import cache
from itertools import islice
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamds as sds
from streamds.loader import progress_of
from streamds.plan.flows import read
from tests.numbered import ids, loader, numbered, plain, resumed

MOST_ITEMS = 15  # Read from each lane of an endless stream.


def odd(row):
    return row["id"] % 3 > 0


def children(row):
    return [{"id": row["id"] * 10 + child, "text": row["text"]} for child in range(row["id"] % 4)]


def sized(rows):
    return {"with": [sum(rows["id"])] * len(rows["id"])}


def mixed(a, b, **options):
    return sds.mix({"a": a, "b": b}, **options)


def tokens(stream):
    return stream.tokenize("bytes")


def answers(stream):
    return stream.prompt(target="{{ id }}").tokenize("bytes", target="target", style="causal")


LATER = {5: [1, 0], 9: [1, 4]}

# These deliver each row of both sources once.
WHOLE = {
    "rows": lambda a, b: mixed(a, b),
    "shuffled": lambda a, b: mixed(a, b).shuffle(buffer=20).batch(3),
    "by bytes": lambda a, b: mixed(a.shuffle(buffer="600B", seed=1), b.permute(2)).batch(4),
    "prompted": lambda a, b: mixed(a, b).shuffle(buffer=9).prompt(text=["{{ text }}", "b", "c"]).batch(2),
    "grouped function": lambda a, b: mixed(a, b).shuffle(buffer=9).map_batches(sized, size=5).batch(3),
    "buckets": lambda a, b: tokens(mixed(a, b)).shuffle(buffer=30).batch(2, keep=["id"], bucket=True, window=6),
    "budget": lambda a, b: tokens(mixed(a, b)).batch(max_tokens=64, keep=["id"], window=7),
    "shuffle after take": lambda a, b: mixed(a, b).take(10**6).shuffle(buffer=7).batch(2),
    "unfolded": lambda a, b: mixed(a.flat_map(lambda row: [row]).shuffle(buffer=4), b).map(dict).batch(3),
    "both sides": lambda a, b: mixed(*mixed(a, b).drop("task").holdout(0.3)).batch(2),
}
OTHERS = {
    "filter": lambda a, b: a.filter(odd).shuffle(buffer=12).batch(3, drop_last=True),
    "flat_map": lambda a, b: a.shuffle(buffer=12).flat_map(children).map_batches(sized, size=4),
    "slice": lambda a, b: a[1:-1].shuffle(buffer=12).take(11).repeat(3).batch(2, drop_last=True),
    "weights": lambda a, b: mixed(a, b, weights=[1, 2]).shuffle(buffer=16).batch(3),
    "first": lambda a, b: mixed(a, b, temperature=2, cap=9, until="first").shuffle(buffer=16).batch(3),
    "weights after filter": lambda a, b: mixed(a.filter(odd), b, weights=[3, 2]).shuffle(buffer=16).batch(2),
    "first after filter": lambda a, b: mixed(a.filter(odd), b, weights=[1, 1], until="first").flat_map(
        lambda row: [row] if row["id"] == 1000 else children(row)  # A task that gives nothing is refused.
    ),
    "flat_map after a group": lambda a, b: a.flat_map(children).shuffle(buffer=7).flat_map(children),
    "by tokens": lambda a, b: (
        mixed(tokens(a), tokens(b), weights=[1, 1], by="tokens").shuffle(buffer=8).pack(32).batch(2)
    ),
    "packs": lambda a, b: tokens(a).shuffle(buffer=10).pack(16).shuffle(buffer=5).mask_tokens().batch(2),
    "mixed packs": lambda a, b: mixed(tokens(a).pack(16), tokens(b).pack(16), weights=[1, 2]).batch(2),
    "whole packs": lambda a, b: answers(a).shuffle(buffer=10).pack(64, window=6).batch(2),
    "repeated mixture": lambda a, b: mixed(a.filter(odd), b).shuffle(buffer=10).repeat(3).batch(2),
    "endless": lambda a, b: mixed(a, b, weights=[1, 3]).shuffle(buffer=10).repeat().batch(3),
    "endless tasks": lambda a, b: mixed(a.repeat(), b, weights=[1, 3]).shuffle(buffer=10).batch(3),
    "endless packs": lambda a, b: tokens(a.filter(odd)).shuffle(buffer=10).repeat().pack(16).batch(2).take(50),
    "repeated packs": lambda a, b: tokens(a).shuffle(buffer=10).pack(16).repeat(2).batch(2),
    "repeated batches": lambda a, b: a.shuffle(buffer=10).batch(4).repeat().take(33),
    "skipped batches": lambda a, b: tokens(a).batch(2, bucket=True, window=4).skip(3),
    "schedule": lambda a, b: tokens(mixed(a, b, weights=[1, 1], schedule=LATER)).repeat().pack(16).batch(2),
    "nested": lambda a, b: mixed(mixed(a.filter(odd), b, weights=[1, 1]), b, weights=[2, 1]).shuffle(buffer=9).batch(3),
}
RECIPES = WHOLE | OTHERS

# The rows of each shard, and of a block.
LAYOUTS = [((4,), 9), ((2, 3), 1), ((13,), 2), ((1, 7, 21), 4), ((8, 8, 8), 8), ((25, 2), 3), ((9, 17, 2, 19), 5)]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return cache(lambda shards, block_rows, first: numbered(tmp_path_factory.mktemp("rows"), shards, block_rows, first))


def slots_by_lane(stream, lanes):
    """Global batch numbers and their contents, from one rank for each lane."""
    slots, most = {}, MOST_ITEMS if progress_of(loader(stream)).plan.endless else None
    for lane in range(lanes):
        items = islice(loader(stream, rank=lane, world_size=lanes, uneven="keep"), most)
        slots |= {number * lanes + lane: plain(item) for number, item in enumerate(items)}
    return dict(sorted(slots.items())), most


@pytest.mark.parametrize("name", RECIPES)
@settings(max_examples=6)
@given(
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from([((1,), 1), *LAYOUTS])),
    lanes=st.integers(1, 5),
    ranks=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    span_rows=st.sampled_from([(1, 20), (2, 7), (3, 11), (5, 16), (13, 4), (20, 9)]),
    workers=st.sampled_from([0, 0, 0, 2]),
    stop=st.floats(0, 1),
    only_one_state=st.booleans(),
)
def test_the_same_batches(dataset, name, layouts, lanes, ranks, span_rows, workers, stop, only_one_state):
    # Reading these few rows dozens of passes ahead would take most of the time, and none of it would be looked at.
    with patch.multiple(read, SPAN_PASSES=2, FIRST_SPAN_ROWS=16):
        a, b = dataset(*layouts[0], 0), dataset(*layouts[1], 1000)
        stream = RECIPES[name](a, b).at_epoch(1)
        slots, most = slots_by_lane(stream, lanes)
        if name in WHOLE:
            assert Counter(ids(slots.values())) == Counter([*range(len(a)), *range(1000, 1000 + len(b))])

        before, after = ranks
        unbroken = next(slot for slot in range(len(slots) + 1) if slot not in slots)
        steps = int(stop * max(unbroken // before - 1, 0))
        states = []
        with patch.object(read, "SPAN_ROWS", span_rows[0]):
            for rank in range(before):
                running = loader(stream, rank=rank, world_size=before, lanes=lanes, uneven="keep")
                seen = [plain(item) for item in islice(running, steps)]
                assert seen == [slots[slot] for slot in range(rank, steps * before, before)]
                states.append(running.state_dict())
        alone = loader(stream, lanes=lanes)
        assert len(list(islice(alone, steps * before))) == steps * before
        cursors = alone.state_dict()["cursors"]
        assert all(state["cursors"].items() <= cursors.items() for state in states)

        with patch.object(read, "SPAN_ROWS", span_rows[1]):
            for rank in range(after):
                options = {"rank": rank, "world_size": after, "uneven": "keep", "num_workers": workers * (rank == 0)}
                expected = [item for slot, item in slots.items() if slot >= steps * before and slot % after == rank]
                going_on = resumed(stream, states[0] if only_one_state else states, **options)
                assert [plain(item) for item in islice(going_on, len(expected) if most else None)] == expected
