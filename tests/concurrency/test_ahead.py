import time
from itertools import count
from types import SimpleNamespace

import pytest

from streamds.concurrency import ahead


def most_ready(monkeypatch, is_pacing, size, due):
    """How many items are ready at most, for a reader that takes one every 20 ms until so many are due."""
    nothing = lambda *arguments, **options: None  # noqa: E731
    pacer = SimpleNamespace(is_pacing=is_pacing, loop_enters=nothing, loop_leaves=nothing, give_way=nothing)
    monkeypatch.setattr(ahead, "pacer", pacer)
    items, most = ahead.Ahead(count(), 2, lambda item: size), 0
    for number in range(2000):
        assert items.take() == number
        time.sleep(0.02)
        if (most := max(most, len(items.ready))) >= due and number >= 10:
            break
    assert items.close(10)
    return most


@pytest.mark.parametrize(
    ("is_pacing", "size", "due"),
    [(True, 16 << 20, 4), (True, 1 << 30, 2), (False, 1, 2)],
    ids=["as many as fit", "large items", "a loop with no pauses"],
)
def test_a_loop_with_pauses_gets_a_reserve_of_bounded_size(monkeypatch, is_pacing, size, due):
    assert most_ready(monkeypatch, is_pacing, size, due) == due


def test_a_reserve_of_small_items_is_bounded_by_the_time_that_it_lasts(monkeypatch):
    monkeypatch.setattr(ahead, "_RESERVE_SECONDS", 0.2)
    assert 3 <= most_ready(monkeypatch, True, 1, 3) <= 10


def test_nothing_is_made_ahead_of_a_reader_that_is_still_at_work(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(ahead, "time", SimpleNamespace(monotonic=lambda: clock.now))
    items = ahead.Ahead(count(), 2)
    assert items.take() == 0
    for _ in range(20):
        clock.now += ahead.AWAY_SECONDS / 2
        items.note_reader()
        time.sleep(0.002)
    assert not items.ready
    clock.now += 2 * ahead.AWAY_SECONDS
    while len(items.ready) < 2:
        time.sleep(0.002)
    assert list(items.ready) == [1, 2] and items.close(10)
