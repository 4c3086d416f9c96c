import queue
import threading
from contextlib import suppress

from streamds.concurrency.threads import Mailbox


def all_end(*targets):
    threads = [threading.Thread(target=target, daemon=True) for target in targets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    return not any(thread.is_alive() for thread in threads)


def test_the_shortest_wait_ends():
    def wait():
        for _ in range(5000):
            with suppress(queue.Empty):
                Mailbox().get(1e-7)

    assert all_end(wait)


def test_each_item_wakes_one_waiter():
    box, taken = Mailbox(), []

    def take():
        taken.extend(box.get(600) for _ in range(100))

    assert all_end(*[take] * 8, lambda: list(map(box.put, range(800))))
    assert sorted(taken) == list(range(800))
