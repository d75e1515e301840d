"""A fused residual add and RMSNorm, with the small float32 matmuls that read its result.

    add_norm(stream, update, norm, dense, layer, tokens, update_scale, dtype) -> Normalized

`stream` is the residual stream, float32 [rows, hidden]. `update` is the previous layer's output as
partial sums [parts, rows, hidden], from split-K or from the experts. Adding them up here saves that
layer a reduction kernel. `dense` lists (matrices [layers, out, hidden], layer), such as a router.
"""

from typing import NamedTuple

import jax


class Normalized(NamedTuple):
    stream: jax.Array  # float32 [rows, hidden], with the update added
    x: jax.Array  # [rows, hidden], in the dtype asked for
    dense_outputs: list[jax.Array]  # float32 [rows, out] for each of `dense`, from the unrounded x
