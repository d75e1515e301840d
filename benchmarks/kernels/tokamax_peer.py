"""tokamax's kernels on the same problems as ours. It is optional."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.kernels.cases import Attention, Case, Matmul
from benchmarks.kernels.timing import ON_CPU, TURNS, seconds_per_turn
from callwright.kernels_pallas.checks.samples import random_normal
from callwright.kernels_pallas.common.encodings import decode
from callwright.kernels_pallas.common.weight import Weight

# Named, because left to choose it would fall back to XLA without saying so.
_IMPLEMENTATION = "xla" if ON_CPU else "mosaic"
_STORED = {"int8": jnp.int8, "int4": jnp.int4, "fp8": jnp.float8_e4m3fn}

try:
    import qwix
    import tokamax
except Exception as error:  # on a JAX that it does not support, the import can fail in any way
    tokamax, STATUS = None, f"No tokamax: {error}."
else:
    STATUS = f"tokamax {tokamax.__version__}, with its {_IMPLEMENTATION} kernels."


def outcome(case: Case) -> str:
    """A cell of the table, in microseconds. It is empty where tokamax has no such kernel."""
    try:
        if tokamax and isinstance(case, Matmul):
            return f"{time_matmul(case) * 1e6:.1f}"
        if tokamax and isinstance(case, Attention) and not case.has_fp8_cache:
            return f"{time_attention(case) * 1e6:.1f}"
    except Exception as error:  # each compiler has error types of its own
        return f"fails: {' '.join(str(error).split())[:60]}"
    return ""


@jax.jit
def as_operand(weight: Weight) -> Any:
    """[groups, in, out], with a scale for each output. Its kernels take no zero points."""
    if weight.scales is None:
        return weight.values.mT
    values = decode(weight.values, weight.encoding).astype(_STORED[weight.encoding])
    scales = weight.scales.repeat(weight.block_shape[0], -1)
    return qwix.QArray(values.mT, scales.astype(jnp.bfloat16))


def time_matmul(case: Matmul) -> float:
    def run(_: Any, operand: Any, x: jax.Array, sizes: jax.Array) -> Any:
        return tokamax.ragged_dot(x, operand, sizes, implementation=_IMPLEMENTATION), ()

    x, weight, groups = case.operands()
    turns = [(x, np.bincount(own, minlength=len(weight.values))) for own in groups]
    return seconds_per_turn(run, as_operand(weight), turns)


def time_attention(case: Attention) -> float:
    """Over keys that are not paged, and are the same in every turn. Both favour it."""
    # Its causal mask would put the queries at the start of the context, not at the end.
    window = None if case.length == 1 else (case.context, case.context - case.length)

    def run(_: Any, cache: Any, queries: jax.Array) -> Any:
        options = {"local_window_size": window, "implementation": _IMPLEMENTATION}
        return tokamax.dot_product_attention(queries, *cache, **options), ()

    heads, kv_heads, head_size = case.heads
    queries = random_normal((case.rows, case.length, heads, head_size), jnp.bfloat16)
    shape = 1, case.context, kv_heads, head_size
    cache = [random_normal(shape, jnp.bfloat16, seed).repeat(case.rows, 0) for seed in (1, 2)]
    return seconds_per_turn(run, cache, [(queries,)] * TURNS)
