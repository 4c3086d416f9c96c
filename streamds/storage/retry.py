"""The one retry policy: a request is repeated, and raced when it stalls, until it succeeds or its time is up."""

import errno
import numbers
import os
import queue
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from streamds.concurrency.forking import new_lock
from streamds.concurrency.threads import Mailbox, PerProcess, io_threads
from streamds.errors import MORE_FILES, StreamdsError, notice
from streamds.storage.faults import AlreadyExists, Damaged, Denied, Fault, Full, Kind, Missing, diagnose
from streamds.storage.redaction import redact, scrub

T = TypeVar("T")
Verb = Literal["read", "write", "list", "delete"]


@dataclass(frozen=True)
class Retry:
    """How long to bear with a store that fails. All values are seconds.

    Args:
        deadline: How long to wait for one request, over all its attempts, before it is an error. The wait begins
            anew whenever more of a download has arrived.
        stall: When an unanswered read is raced by a second one. Slow stores and large reads get longer.
        backoff: The first pause between attempts. Pauses double, up to 10 seconds, and are jittered.

    Example::

        sds.open("s3://lab/reviews", retry=sds.Retry(deadline=900))  # Sit out a quarter of an hour's outage.
    """

    deadline: float = 120.0
    stall: float = 2.0
    backoff: float = 0.05

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
                raise StreamdsError(f"Retry's {name} must be a positive number of seconds, not {value!r}.")


_LONGEST_PAUSE = 10.0
_MOST_RACERS = 4
_NOTICE_AFTER = 10.0
_LONGEST_LIMIT = 1800.0  # Seconds that one request may spend waiting for rate limits, on top of its deadline.
_SLOW_DOWNLOAD = 2 << 20  # Bytes a second. What a read of its size would take at this rate is no stall.
_SLOW_UPLOAD = 256 << 10

# How many faults of a kind end a request. Kinds not named are retried until the deadline.
Patience = Mapping[Kind, int]
PATIENT: Patience = {
    Kind.MISSING: 7,
    Kind.DENIED: 7,
    Kind.DAMAGED: 7,
    Kind.REJECTED: 3,
    Kind.TAKEN: 1,
    Kind.FULL: 1,
    Kind.PERMANENT: 1,
}
BRIEF: Patience = {**PATIENT, Kind.MISSING: 3, Kind.DENIED: 3}
TRUSTING: Patience = {**PATIENT, Kind.MISSING: 1, Kind.DENIED: 1}

_ERRORS = {
    Kind.MISSING: (Missing, "{place} is not there ({cause})."),
    Kind.DENIED: (Denied, "Access to {place} was denied ({cause}). Check your credentials and storage_options."),
    Kind.DAMAGED: (Damaged, "{place} is damaged: {cause}. Restore it from a copy, or convert the data again."),
    Kind.TAKEN: (AlreadyExists, "{place} already exists."),
    Kind.FULL: (Full, "Cannot {verb} {place}: {cause}. Make room; `streamds gc` removes what old versions hold."),
}

_counting = PerProcess(new_lock)
_running = threading.local()
_jitter = random.SystemRandom()  # The global generator is the user's, and is alike in ranks seeded alike.


def failure(fault: Fault, verb: Verb, place: str, cause: str) -> StreamdsError:
    """The error for a fault that lasts. ``place`` and ``cause`` must be safe to print."""
    error, words = _ERRORS.get(fault.kind, (StreamdsError, "Cannot {verb} {place}: {cause}."))
    if fault.kind is Kind.MISSING and verb == "write":
        words = "Cannot write {place}: its bucket or repository is not there ({cause}). Create that first."
    if os.strerror(errno.EMFILE) in cause:
        words += f" {MORE_FILES}."
    return error(words.format(verb=verb, place=place, cause=cause.rstrip(".")))


@contextmanager
def interruptible(interrupt: Callable[[], object]) -> Iterator[None]:
    """Within an attempt: has ``interrupt`` called, from another thread, once the attempt is no longer wanted."""
    if (call := getattr(_running, "call", None)) is None:
        yield
        return
    call._interrupts.append(interrupt)
    try:
        if call._ended:
            interrupt()
        yield
    finally:
        call._interrupts.remove(interrupt)


def arriving() -> None:
    """Within an attempt: another piece of the answer has come, so the request is neither stalled nor hopeless."""
    call, now = _running.call, time.monotonic()
    if call._ended:
        raise Fault(Kind.TRANSIENT, "it is no longer wanted")
    _running.pieces += 1
    if _running.pieces > call._most_pieces:  # Attempts that break off at the same place make no progress.
        call._most_pieces, call._attempt_began = _running.pieces, now
        call._give_up_at = max(call._give_up_at, now + call._context.retry.deadline)


class RetryContext:
    """What the requests to one store share: the policy, the counters, and what has been learnt of the store."""

    def __init__(self, retry: Retry | None, stats: Counter[str], scrub: Callable[[str], str]) -> None:
        self.retry, self.stats, self.scrub = retry or Retry(), stats, scrub
        # A mistyped address should not take the whole default deadline to show.
        self.doubts_address = retry is None
        self.usual_seconds = 0.0
        self.noticed_at = -float("inf")
        self.limited_until = 0.0  # The end of the last rate limit that the user was told of.

    def count(self, **amounts: int) -> None:
        with _counting():
            for name, amount in amounts.items():
                self.stats[name] += amount


class Call(Generic[T]):
    """One request, under way in the background from the moment it is made.

    The deadline runs, and stalls are raced, only while someone waits in ``result``: an outage that ends before the
    data is needed is no error. Signals pass through a ``Mailbox``, which is safe to use from a finalizer.
    """

    def __init__(
        self, context: RetryContext, verb: Verb, place: str, attempt: Callable[[], T], patience: Patience, size: int = 0
    ) -> None:
        self._context, self._verb, self._place, self._attempt, self._size = context, verb, place, attempt, size
        self._patience = {**patience, Kind.UNREACHABLE: 7} if context.doubts_address else patience
        self._process = os.getpid()
        self._fault_counts: Counter[Kind] = Counter()
        self._fault: Fault | None = None
        # An outcome is (value,) or an error. None in the mailbox means that a runner gave up at the deadline.
        self._outcomes: Mailbox[tuple[T] | StreamdsError | None] = Mailbox()
        self._outcome: tuple[T] | StreamdsError | None = None
        self._wake: Mailbox[None] = Mailbox()
        self._interrupts: list[Callable[[], object]] = []
        self._claim = new_lock()  # Taken by whichever runner starts first: the queued one, or an urgent one.
        self._attempt_began: float | None = None
        self._give_up_at = time.monotonic() + context.retry.deadline
        self._limited_for = self._limited_until = 0.0
        self._most_pieces = 0  # Of the answer, in any one attempt.
        self._ended = False
        io_threads().submit(self._run_once)

    def result(self) -> T:
        if self._outcome is None:
            try:
                self._outcome = self._wait()
            finally:
                self.cancel()
        if isinstance(self._outcome, StreamdsError):
            raise self._outcome
        return self._outcome[0]

    def cancel(self) -> None:
        """Stop trying. A write that has already left may still arrive."""
        if self._ended or self._process != os.getpid():
            return
        self._ended = True
        for _ in range(_MOST_RACERS):
            self._wake.put(None)
        self._interrupt()

    def _interrupt(self) -> None:
        for interrupt in self._interrupts.copy():
            interrupt()

    def _wait(self) -> tuple[T] | StreamdsError:
        """Waits for an outcome. Meanwhile it deals with stalls, and says so if the wait grows long."""
        context, began = self._context, time.monotonic()
        allowed, stall = context.retry.deadline, max(context.retry.stall, 4 * context.usual_seconds)
        if self._verb == "read":
            stall += self._size / _SLOW_DOWNLOAD
        else:
            allowed, stall = allowed + self._size / _SLOW_UPLOAD, 5 * stall + self._size / _SLOW_UPLOAD
        self._give_up_at, stalls = max(began, self._limited_until) + allowed, 0
        if not self._claim.locked():
            io_threads().submit(self._run_once, urgent=True)
        while not self._ended or self._outcomes.items:
            now, attempt_began = time.monotonic(), self._attempt_began
            stalled_at = (attempt_began or now) + stall * 2**stalls
            try:
                outcome = self._outcomes.get(timeout=max(0.0, min(stalled_at - now, self._give_up_at - now, 1.0)))
                if outcome is not None:
                    return outcome
                io_threads().submit(self._run, urgent=True)  # Its runner gave up while nobody was waiting.
            except queue.Empty:
                now = time.monotonic()
                if now >= self._give_up_at:
                    return StreamdsError(
                        f"Cannot {self._verb} {self._place}: {self._last_cause()}. Gave up after {allowed:.1f} s; "
                        "to wait longer, pass retry=streamds.Retry(deadline=...)."
                    )
                if attempt_began and self._attempt_began == attempt_began and now >= stalled_at:
                    stalls, self._attempt_began = stalls + 1, now
                    self._unstall(stalls)
                waited = now - max(began, self._limited_until)
                if waited > _NOTICE_AFTER and self._fault and now - context.noticed_at > 6 * _NOTICE_AFTER:
                    context.noticed_at = now
                    notice(f"Still trying to {self._verb} {self._place} ({self._last_cause()}), for {allowed:.0f} s.")
        return StreamdsError(f"The request to {self._verb} {self._place} was cancelled.")

    def _unstall(self, stalls: int) -> None:
        # A write is broken off and repeated, never raced: the loser could land late, on top of something newer.
        if self._verb in ("read", "list") and stalls < _MOST_RACERS:
            self._context.count(retries=1, races=1)
            io_threads().submit(self._run, urgent=True)
        else:
            self._interrupt()

    def _last_cause(self) -> str:
        return self._context.scrub(self._fault.cause).rstrip(".") if self._fault else "no answer"

    def _run_once(self) -> None:
        if self._claim.acquire(blocking=False):
            self._run()

    def _run(self) -> None:
        _running.call = self
        try:
            while not self._ended and self._try():
                pass
        finally:
            _running.call = None

    def _try(self) -> bool:
        """One attempt, and the pause after it. True if another should follow."""
        context = self._context
        self._attempt_began = began = time.monotonic()
        _running.pieces = 0
        try:
            value = self._attempt()
        except BaseException as error:  # Back ends also raise asyncio's CancelledError.
            found = diagnose(error)
            fault = Fault(found.kind, found.cause, found.pause)  # Free of the traceback, and the buffers it holds.
        else:
            context.doubts_address = False
            if self._verb == "read":
                context.usual_seconds += (time.monotonic() - began - context.usual_seconds) / 16
            self._finish((value,))
            return False
        if self._ended:
            return False
        self._fault, self._attempt_began = fault, None
        self._fault_counts[fault.kind] += 1
        if self._fault_counts[fault.kind] >= self._patience.get(fault.kind, float("inf")):
            self._finish(failure(fault, self._verb, self._place, context.scrub(fault.cause)))
            return False
        pause = min(_LONGEST_PAUSE, context.retry.backoff * 2 ** min(self._fault_counts.total() - 1, 30))
        asked = self._allow_for_limit(fault) if fault.kind is Kind.LIMITED else min(fault.pause, 6 * _LONGEST_PAUSE)
        try:
            self._wake.get(timeout=max(pause * _jitter.uniform(0.5, 1.0), asked))
        except queue.Empty:
            context.count(retries=1)
            if time.monotonic() < self._give_up_at:
                return True
            self._outcomes.put(None)
        return False

    def _allow_for_limit(self, fault: Fault) -> float:
        """Moves the deadline past a rate limit, tells the user once for all requests, and returns the wait."""
        context, now = self._context, time.monotonic()
        self._limited_for += fault.pause
        if self._limited_for <= _LONGEST_LIMIT:
            self._limited_until = now + fault.pause
            self._give_up_at += fault.pause
        with _counting():
            is_news, context.limited_until = now > context.limited_until, now + fault.pause
        if is_news:
            notice(f"Waiting {fault.pause:.0f} s to {self._verb} {self._place}: {self._last_cause()}.")
        return fault.pause

    def _finish(self, outcome: tuple[T] | StreamdsError) -> None:
        self._outcomes.put(outcome)
        self.cancel()


def retried(
    verb: Verb,
    url: str,
    options: Mapping[str, object],
    attempt: Callable[[], T],
    retry: Retry | None = None,
    patience: Patience = TRUSTING,
    size: int = 0,
) -> T:
    """The result of a request that belongs to no ``Store``. ``url`` and ``options`` may hold credentials."""
    context = RetryContext(retry, Counter(), lambda text: scrub(text, url, options))
    return Call(context, verb, redact(url), attempt, patience, size).result()
