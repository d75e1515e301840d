"""Makes Pallas's interpreters usable on a real model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.operands import Matrices
from callwright.kernels_pallas.common.weight import Weight

_LARGE_STACK = 1 << 23


def run_on_used_weights(run: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """Cut each large stack of weights down to the matrices in use, and then call the kernel.

    An interpreter copies its operands on every call, and a stack holds every layer of the model.
    """

    def own_layer(one: Any) -> Any:
        if not isinstance(one, Matrices) or one.stack.values.size <= _LARGE_STACK:
            return one
        own = one.stack.map(lambda part: lax.dynamic_slice_in_dim(part, one.first[0], one.count))
        return Matrices(own, jnp.zeros(1, jnp.int32), one.count)

    match operands:
        case x, Weight(values=stack) as weight, groups, *rest if stack.size > _LARGE_STACK:
            if len(groups) < len(stack):
                operands = x, weight.map(lambda part: part[groups]), jnp.arange(len(groups)), *rest
    operands = jax.tree.map(own_layer, operands, is_leaf=lambda one: isinstance(one, Matrices))
    return run(*operands, **options)
