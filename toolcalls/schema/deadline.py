"""Time limits for work on a client's schema, since a short one can take exponential time."""

import contextlib
import contextvars
import math
import time
from collections.abc import Iterator

# In the thread's own processor time, so that a busy machine changes no result.
_deadline = contextvars.ContextVar("deadline", default=math.inf)


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Cooperative: only `seconds_left` enforces it. It must not span a generator's yield."""
    token = _deadline.set(min(_deadline.get(), time.thread_time() + seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    """Raises TimeoutError if there are none."""
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left
