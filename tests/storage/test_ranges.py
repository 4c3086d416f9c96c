import gc
import threading

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamds.concurrency import threads
from streamds.storage import Range, Store, ranges
from streamds.storage.ranges import join
from tests.servers.proxy import Rule
from tests.storage.blocks import BLOCK, CONTENTS, block, eventually, expected, read, stocked

APART = range(0, 40, 2)  # Blocks that cannot be joined.


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 30_000), st.integers(0, 5000))))
def test_joining_keeps_order_and_wastes_little(triples):
    parts = [Range(name, start, start + size) for name, start, size in triples]
    requests = list(join(parts, 10_000))
    assert [part for request in requests for part in request.parts] == parts
    for request in requests:
        assert {part.name for part in request.parts} == {request.name}
        wanted = [CONTENTS[part.start : part.stop] for part in request.parts]
        assert request.cut(CONTENTS[request.start : request.stop]) == wanted
        assert request.size <= min(10_000, sum(map(len, wanted)) * 9 / 8 + 1024 * (len(wanted) - 1))


def test_neighbours_are_one_request_and_wide_gaps_are_not_fetched(remote):
    store = stocked(remote)
    captions = [Range("shard", start, start + 100) for start in (500_000, 500_400, 600_000)]
    assert len(list(store.read_ranges([block(0), block(1), block(2), *captions]))) == 6
    spans = [[0, 3 * BLOCK], [500_000, 500_500], [600_000, 600_100]]
    assert sorted(each.span for each in remote.proxy.log()) == spans
    assert (store.stats["requests"], store.stats["bytes_fetched"]) == (3, 3 * BLOCK + 600)


def test_requests_are_made_together_and_before_they_are_needed(remote):
    store = stocked(remote)
    remote.proxy.set(rules=[Rule("stall", times=None)])
    views = store.read_ranges([block(number) for number in APART])
    assert eventually(lambda: len(remote.proxy.log()) == len(APART))
    views.close()


def test_reading_ahead_is_bounded(web, monkeypatch):
    monkeypatch.setattr(ranges, "BYTES_AHEAD", 4 * BLOCK)
    planned = []
    views = stocked(web).read_ranges(planned.append(number) or block(number) for number in APART)
    for taken, view in enumerate(views, 1):
        assert [view] == expected([APART[taken - 1]])
        assert len(planned) <= taken + 5  # Four under way, and one that might have joined the last.


@pytest.mark.parametrize("options", [{}, {"client_kwargs": {}}], ids=["plain", "through-fsspec"])
def test_abandoned_reads_free_their_threads_and_connections(web, monkeypatch, options):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr("streamds.storage.retry.io_threads", threads.PerProcess(threads._IOThreads))
    store = stocked(web._replace(options=options))
    before, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    web.proxy.set(rules=[Rule("stall", r"Range: bytes=[1-9]", times=None)])
    for _ in range(10):  # In all, more stalled requests than there are threads.
        assert next(store.read_ranges([block(number) for number in APART])) == expected([0])[0]
    gc.collect()
    assert eventually(lambda: set(threading.enumerate()) <= before)
    assert eventually(lambda: psutil.Process().num_fds() <= descriptors + 10)  # Some are kept for the next read.


def test_a_stalled_reader_does_not_starve_another(web):
    store = stocked(web)
    web.proxy.set(rules=[Rule("stall", "/other ", times=None)])
    stalled = store.read_ranges([Range("other", start, start + 1) for start in range(0, 10**6, 10**4)])
    assert read(store, [1, 5]) == expected([1, 5])
    stalled.close()


def test_local_files_need_no_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("streamds.storage.retry.io_threads", None)
    store = Store(tmp_path)
    store.write("shard", CONTENTS)
    assert read(store, range(40)) == expected(range(40))
