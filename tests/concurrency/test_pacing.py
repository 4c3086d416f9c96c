"""The pacer against a simulated loop, whose thread runs or waits as each test says."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamds.concurrency import pacing


class Loop:
    """Stands in for the ``time`` module."""

    def __init__(self):
        self.now, self.worked, self.runs_until = 1.0, 0.0, 0.0

    def sleep(self, seconds):
        self.worked += min(max(self.runs_until - self.now, 0), seconds)
        self.now += seconds

    def monotonic(self):
        return self.now

    def thread_time(self):
        return self.worked

    def clock_gettime(self, clock):
        return self.worked

    def pthread_getcpuclockid(self, thread):
        return 0

    def step(self, pacer, running, hurry=0):
        """One absence of 20 ms, and the first 5 ms of the next, in which the loop runs for ``running`` seconds."""
        pacer.loop_leaves(0)
        self.runs_until = self.now + min(running, 0.02)
        self.sleep(0.02)
        pacer.loop_enters()
        pacer.loop_leaves(hurry)
        self.runs_until = self.now + running
        self.sleep(0.005)

    def pause_of(self, pacer):
        began = self.now
        with ThreadPoolExecutor(1) as pool:
            pool.submit(pacer.give_way).result()
        return self.now - began


@pytest.fixture
def loop(monkeypatch):
    monkeypatch.setattr(pacing, "time", Loop())
    return pacing.time


def test_work_waits_until_the_loop_pauses(loop):
    loop.step(pacer := pacing.Pacer(), running=0.012)
    assert 0.007 <= loop.pause_of(pacer) < 0.011
    assert loop.pause_of(pacer) == 0  # The finding holds for a moment.


@pytest.mark.parametrize(("running", "hurry"), [(0.012, 0.1), (math.inf, 0)], ids=["nothing is ready", "no pauses"])
def test_work_goes_on_where_waiting_would_starve_the_loop(loop, running, hurry):
    loop.step(pacer := pacing.Pacer(), running, hurry)
    assert (pacer.is_pacing, loop.pause_of(pacer)) == (False, 0)


def test_nothing_waits_in_the_loops_own_thread_or_while_the_loop_is_in_a_loader(loop):
    loop.step(pacer := pacing.Pacer(), running=0.012)
    began = loop.now
    pacer.give_way()
    assert loop.now == began
    loop.sleep(0.1)
    pacer.loop_enters()
    assert (pacer.is_pacing, loop.pause_of(pacer)) == (True, 0)


def test_a_loop_that_is_over_holds_up_nothing_for_long(loop):
    loop.step(pacer := pacing.Pacer(), running=0.012)
    loop.runs_until = math.inf
    assert 1 < loop.pause_of(pacer) < 2.1
    assert not pacer.is_pacing
