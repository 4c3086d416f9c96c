import multiprocessing
import threading
from concurrent.futures import Future

import pytest

from streamds.concurrency.ordered import ThreadPool, in_threads, ordered_map


def test_results_and_errors_come_in_the_order_of_the_items():
    last_is_done = threading.Event()

    def work(number):
        if number == 2:
            last_is_done.set()
            raise ValueError("the third")
        assert last_is_done.wait(60)
        return number

    results = in_threads(work, range(3), threads=3)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(ValueError, match="the third"):
        next(results)


@pytest.mark.parametrize(("eager", "at_first", "after_one"), [(False, 0, 3), (True, 3, 4)])
def test_work_ahead_is_bounded_and_cancelled_on_closing(eager, at_first, after_one):
    begun = []

    def begin(item):
        begun.append(Future())
        if item is None:
            begun[-1].set_result("first")
        return begun[-1]

    results = ordered_map(begin, [None, *range(100)], lambda ahead: len(ahead) < 3, eager)
    assert len(begun) == at_first
    assert next(results) == (None, "first")
    results.close()
    assert [each.cancelled() for each in begun] == [False] + [True] * (after_one - 1)


def test_a_forked_child_begins_again_what_was_under_way():
    pool, in_parent, running = ThreadPool(2), threading.Event(), threading.Barrier(3)

    def block():
        running.wait(60)
        in_parent.wait(60)

    def begin(number):
        return pool.submit(block if multiprocessing.parent_process() is None else lambda: number)

    def in_child():
        assert [result for _, result in results] == [0, 1, 2, 3]

    results = ordered_map(begin, range(4), lambda ahead: len(ahead) < 2, eager=True)
    running.wait(60)  # A job that was still queued would block in the child too.
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    in_parent.set()
    assert child.exitcode == 0
