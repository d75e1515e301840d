"""Runs a request's slow work off the event loop: parsing, templates, grammars, large replies.

Threads alone are not enough. They share the GIL with the engine, which gives it up many times in a
step and must then compete for it with each of them. So jobs take turns, and the one that has cost
least so far goes first. The GIL and memory belong to the process, so this state does too.

`yield_point`, `blocking_call` and `work_clock` may be called anywhere. Outside a job, the first two
do nothing.
"""

import asyncio
import contextlib
import ctypes
import gc
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from callwright.serve.errors import RequestError

_T = TypeVar("_T")

SMALL_BYTES = 256 << 10  # a body up to this size never waits for memory
_MEMORY_BYTES = 512 << 20
_LARGEST_SHARE = _MEMORY_BYTES * 3 // 4  # leaves room for moderate jobs beside the largest
_MEMORY_PER_BYTE = 64  # about what a byte of a body takes, once it is parsed and tokenized
_BLOCKING_CALL_BYTES = 64 << 20  # the least that one is charged, so at most eight run at once
_SECONDS_PER_BYTE = 1e-7  # ranks the jobs that have not run yet
_TURN_SECONDS = 0.005
_OVERDUE_SECONDS = 0.05
_SWITCH_SECONDS = 0.0001  # how long the engine waits for a job to hand over the GIL
_FULL_COLLECTION_SECONDS = 60

_lock = threading.Lock()


class Abandoned(BaseException):
    """Nobody waits for the job any more. Like CancelledError, it passes `except Exception`."""


class _Job:
    def __init__(self, size: int) -> None:
        self.size, self.is_abandoned, self.is_blocking = size, False, False
        self.wake = threading.Condition(_lock)
        self.waited, self._created = 0.0, time.monotonic()
        self.turn_ends = 0.0

    @property
    def cost(self) -> float:
        return self.size * _SECONDS_PER_BYTE + time.monotonic() - self._created - self.waited

    def abandon(self) -> None:
        with self.wake:
            self.is_abandoned = True
            self.wake.notify()


class _Gate:
    """A weighted semaphore that admits the cheapest job that fits.

    At most `width` holders run at once, not counting those that are overdue. A job that is stuck in
    one long call therefore delays the others only briefly.
    """

    def __init__(self, *, width: float = math.inf, capacity: float = math.inf) -> None:
        self._width, self._free = width, capacity
        self.waiting: dict[_Job, tuple[float, int]] = {}  # each one's cost and weight
        self._holders: dict[_Job, tuple[float, int]] = {}  # when each is overdue, and its weight

    @contextlib.contextmanager
    def held(self, job: _Job, weight: int = 0) -> Iterator[None]:
        self.acquire(job, weight)
        try:
            yield
        finally:
            self.release(job)

    def acquire(self, job: _Job, weight: int = 0) -> None:
        arrived = time.monotonic()
        with _lock:
            self.waiting[job] = (job.cost, weight)
            try:
                while not job.is_abandoned:
                    now, is_next = time.monotonic(), self._next() is job
                    running = [due for due, _ in self._holders.values() if due > now]
                    if is_next and len(running) < self._width:
                        self._holders[job] = (now + _OVERDUE_SECONDS, weight)
                        self._free -= weight
                        job.waited, job.turn_ends = job.waited + now - arrived, now + _TURN_SECONDS
                        return
                    job.wake.wait(min(running) - now if is_next else None)
                raise Abandoned
            finally:
                del self.waiting[job]
                self._wake_next()

    def release(self, job: _Job) -> None:
        with _lock:
            self._free += self._holders.pop(job, (0, 0))[1]
            self._wake_next()

    def _next(self) -> _Job | None:
        fitting = (job for job, (_, weight) in self.waiting.items() if weight <= self._free)
        return min(fitting, key=self.waiting.__getitem__, default=None)

    def _wake_next(self) -> None:
        if job := self._next():
            job.wake.notify()


class _Interpreter:
    """While jobs run, threads switch often, and full garbage collections are put off.

    A full collection holds the GIL while it visits every value that the jobs have built.
    """

    def __init__(self) -> None:
        self._jobs = 0

    def __enter__(self) -> None:
        with _lock:
            self._jobs += 1
            if self._jobs == 1:
                self._usual = sys.getswitchinterval(), gc.get_threshold()
                self._since = time.monotonic()
                sys.setswitchinterval(_SWITCH_SECONDS)
                gc.set_threshold(*self._usual[1][:2], 2**31 - 1)

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._jobs -= 1
            if not self._jobs:
                sys.setswitchinterval(self._usual[0])
                gc.set_threshold(*self._usual[1])
            if is_due := time.monotonic() - self._since > _FULL_COLLECTION_SECONDS:
                self._since = time.monotonic()
        if is_due:
            gc.collect()


class _Current(threading.local):
    job: _Job | None = None


_current, _interpreter = _Current(), _Interpreter()
_memory, _turns = _Gate(capacity=_MEMORY_BYTES), _Gate(width=1)
_blocking_calls = _Gate(width=max((os.cpu_count() or 1) // 2, 1), capacity=_MEMORY_BYTES)
# A job waits at the gates and never for a thread. The limit on connections bounds their number.
_threads = ThreadPoolExecutor(sys.maxsize, thread_name_prefix="offload")
# glibc keeps what a thread has freed for that thread's later use, until it is asked for it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)


async def offload(work: Callable[[], _T], size: int = 0) -> _T:
    """Cancelling this stops the work at its next yield point. `size` is its input's, in bytes."""
    job = _Job(size)
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads, _run, job, work)
    finally:
        job.abandon()


def yield_point() -> None:
    """Stops a job that was abandoned, and lets a cheaper one go first. Cheap enough for a loop."""
    if (job := _current.job) is None:
        return
    if job.is_abandoned:
        raise Abandoned
    if time.monotonic() > job.turn_ends and not job.is_blocking:
        _turns.release(job)
        _turns.acquire(job)


def yielding(items: Iterable[_T]) -> Iterator[_T]:
    """The same items, with a yield point before each."""
    for item in items:
        yield_point()
        yield item


@contextlib.contextmanager
def blocking_call(memory: int = 0) -> Iterator[None]:
    """Wraps a slow call that releases the GIL, and may take `memory` bytes. Few run at once."""
    if (job := _current.job) is None or job.is_blocking:
        yield
        return
    _turns.release(job)
    try:
        with _blocking_calls.held(job, min(max(memory, _BLOCKING_CALL_BYTES), _LARGEST_SHARE)):
            job.is_blocking = True
            yield
    finally:
        job.is_blocking = False
        _turns.acquire(job)


def work_clock() -> float:
    """Like `time.monotonic`, but it stands still while this job waits for others."""
    return time.monotonic() - (_current.job.waited if _current.job else 0)


def _run(job: _Job, work: Callable[[], _T]) -> _T:
    memory = min(job.size * _MEMORY_PER_BYTE, _LARGEST_SHARE) if job.size > SMALL_BYTES else 0
    with _memory.held(job, memory), _interpreter, _turns.held(job):
        _current.job = job
        try:
            return work()
        except BaseException as error:
            _forget_input(error)
            raise
        finally:
            _current.job = None
            if job.cost > SMALL_BYTES * _SECONDS_PER_BYTE:
                _malloc_trim(0)


def _forget_input(error: BaseException) -> None:
    """An error's frames and causes would keep all that the job built, until a full collection."""
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, RequestError | Abandoned):  # no traceback of these is ever logged
        error.__cause__ = error.__context__ = None
