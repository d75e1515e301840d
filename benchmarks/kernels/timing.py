"""Times work on this machine's device, in a way that suits calls of a few microseconds."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.registry import compiler_options

PLATFORM = jax.default_backend()
ON_CPU = PLATFORM == "cpu"
TURNS = 2 if ON_CPU else 32
"""A "turn" is one call of a kernel. One timed program makes this many."""

_QUEUED_CALLS = 1 if ON_CPU else 16
_COLD_BYTES = 256 << 20  # five times an H100's cache

jit = functools.partial(jax.jit, compiler_options=compiler_options(PLATFORM))


def seconds(step: Callable[[Any], Any], state: Any, calls: int = _QUEUED_CALLS) -> float:
    """For `state = step(state)`: the median of five runs, each of which queues `calls`."""
    times = []
    for _ in range(1 + 5):  # the first compiles
        start = time.perf_counter()
        for _ in range(calls):
            state = step(state)
        jax.block_until_ready(state)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def in_turn(run: Callable[..., Any]) -> Callable[..., Any]:
    """One program that takes every turn. In a loop, a GPU would wait for the host on each."""
    once = jax.jit(run)

    def program(last: Any, turns: Sequence[Any], shared: Any) -> Any:
        results, state = [], last[1]
        for own in turns:
            result, state = once(state, shared, *own)
            results.append(result)
        return results, state

    return program


def seconds_per_turn(
    run: Callable[..., Any], shared: Any, turns: Sequence[Sequence[Any]], state: Any = ()
) -> float:
    """For `result, state = run(state, shared, *turn)`.

    A turn's operands are arguments of their own, so XLA cannot do its work once for all of them.
    """
    turns = jax.device_put(turns)
    result, _ = jax.eval_shape(run, state, shared, *turns[0])
    # The previous results are donated, so that no allocation is timed.
    step = jit(in_turn(run), donate_argnums=0, keep_unused=True)
    start = [jnp.zeros_like(result) for _ in turns], state
    return seconds(lambda last: step(last, turns, shared), start) / len(turns)


def copies_to_stay_cold(size: float) -> int:
    """How many operands of this size the turns must rotate through, so that none is cached."""
    return min(TURNS, int(-(-_COLD_BYTES // size)))


def copy_bandwidth() -> float:
    """Bytes read and written each second."""
    block = jnp.zeros(_COLD_BYTES // 4, jnp.int32)
    add = jit(lambda x: x + 1, donate_argnums=0)  # in place, so that no allocation is timed
    return 2 * _COLD_BYTES / seconds(add, block, TURNS)


def describe_device() -> str:
    return f"{jax.devices()[0].device_kind}, jax {jax.__version__}"
