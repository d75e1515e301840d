"""A mixture of SwiGLU experts: top-k routing, the routed and shared experts, and the weighted sum.

    moe(x, routed, shared, tokens) -> partial sums [parts, rows, hidden]

`x` is [rows, hidden], padded as the matrices are. Either kind of expert may be None: a dense MLP is
a shared expert with no gate. Several parts are float32; a single one has the dtype of `x`.
"""

import dataclasses

import jax

from callwright.kernels_pallas.common.operands import Matrices, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoutedExperts:
    gate_up: Matrices  # the gate's rows, then the up projection's
    down: Matrices
    logits: jax.Array  # [rows, experts on all devices] from the router
    first_held: jax.Array  # int32 [1] this device's first expert, under expert parallelism
    chosen: int = static()  # the k of top-k
    norm_topk_prob: bool = static()  # whether the top-k routing weights are scaled to add up to 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedExpert:
    gate_up: Matrices
    down: Matrices
    logits: jax.Array | None  # [rows, 1] for its sigmoid gate
