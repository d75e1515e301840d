"""Computes a step's masks on other threads, so that a slow one delays only its own request."""

import collections
import concurrent.futures
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

_PATIENCE_SECONDS = 0.005  # an ordinary mask takes a hundredth of this


class MaskWorkers:
    def __init__(self, max_batch: int) -> None:
        self._threads = ThreadPoolExecutor(2 * max_batch, thread_name_prefix="mask")

    def compute(self, tasks: Sequence[Callable[[], _Result]]) -> list[Future[_Result]]:
        """Returns once every task has started, and is either done or slow.

        One thread runs them all in turn, since waking a thread costs as much as a mask. If a task
        is slow, another thread takes over the rest.
        """
        futures = [Future[_Result]() for _ in tasks]
        queue = collections.deque(zip(tasks, futures, strict=True))

        def drain() -> None:
            while True:
                try:
                    task, future = queue.popleft()
                except IndexError:
                    return
                try:
                    future.set_result(task())
                except BaseException as error:  # a Rust library's panic is no Exception
                    future.set_exception(error)

        while queue:
            concurrent.futures.wait([self._threads.submit(drain)], _PATIENCE_SECONDS)
        return futures
