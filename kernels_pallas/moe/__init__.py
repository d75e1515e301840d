"""A layer's SwiGLU MLPs: routing, the chosen experts, the shared one, and their weighted sum.

    moe(x, routed, shared, tokens) -> [parts, rows, hidden], to be added up

`x` is [rows, hidden], as wide as the matrices are stored. Either kind of expert may be None: a
dense MLP is a shared expert with no gate. Several parts are float32; a single one has x's dtype.
"""

import dataclasses

import jax

from callwright.kernels_pallas.common.operands import Matrices, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoutedExperts:
    gate_up: Matrices
    """The gate's rows, then the up projection's."""
    down: Matrices
    logits: jax.Array  # [rows, experts on all devices]
    first_held: jax.Array  # int32 [1]: the first of the experts that the matrices are
    chosen: int = static()
    normalize: bool = static()
    """Whether the chosen experts' shares are scaled to add up to 1."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedExpert:
    gate_up: Matrices
    down: Matrices
    logits: jax.Array | None  # [rows, 1], of its sigmoid gate
