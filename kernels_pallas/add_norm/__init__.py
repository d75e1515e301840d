"""The residual add and the RMSNorm after it, with the small float32 products that read the result.

    add_norm(stream, update, norm, dense, layer, tokens, update_scale, dtype) -> Normalized

`stream` is float32 [rows, hidden]. `update` is the last layer's output in parts [parts, rows,
hidden], as split-K or the experts left it: adding them here saves that layer a second kernel.
`dense` is a list of (matrices [layers, out, hidden], layer), such as a router.
"""

from typing import NamedTuple

import jax


class Normalized(NamedTuple):
    stream: jax.Array
    """With the update added."""
    x: jax.Array  # [rows, hidden], in the dtype asked for
    products: list[jax.Array]
    """float32 [rows, out] for each of `dense`, from x before it was rounded."""
