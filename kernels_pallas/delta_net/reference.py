"""A Gated DeltaNet layer in plain JAX, around a kernel for the delta rule."""

import jax
import jax.numpy as jnp
from jax import lax

from callwright.kernels_pallas.common.weight import pad_axis
from callwright.kernels_pallas.delta_net import L2_NORM_EPSILON, DeltaState, DeltaWeights, Projected
from callwright.kernels_pallas.delta_net.convolution import convolve
from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.schedule import GatedDelta, Schedule


def delta_net(
    projected: Projected,
    weights: DeltaWeights,
    state: DeltaState,
    layer: jax.Array,
    schedule: Schedule,
    *,
    rule: GatedDelta,
) -> tuple[jax.Array, DeltaState]:  # [rows, heads * value size]
    rows, key_width = len(projected.mixed), weights.key_heads * weights.key_size
    *_, heads, value_size, key_size = state.matrices.shape
    mixed, recent = convolve(projected.mixed, weights.taps[layer], state.recent, layer, schedule)
    queries, keys, values = jnp.split(mixed, [key_width, 2 * key_width], axis=-1)

    def unit(x: jax.Array) -> jax.Array:
        x = pad_axis(x.reshape(rows, weights.key_heads, -1), 2, key_size)
        return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + L2_NORM_EPSILON)

    # Padding may hold NaN, and the chunked form multiplies it by zero.
    by_head = unit(queries) * weights.key_size**-0.5, unit(keys), values.reshape(rows, heads, -1)
    is_real = schedule.is_real[:, None, None]
    queries, keys, values = (jnp.where(is_real, one, 0) for one in by_head)
    gates = decays_and_rates(projected, weights, layer, schedule)
    inputs = DeltaInputs(queries, keys, pad_axis(values, 2, value_size), *gates)
    outputs, matrices = rule(inputs, state.matrices, layer, schedule)
    outputs = weights.norm.apply(outputs[..., : weights.value_size], layer).reshape(rows, -1)
    activation = jax.nn.silu if weights.gate == "silu" else jax.nn.sigmoid
    outputs *= activation(projected.gates.astype(jnp.float32))
    return outputs.astype(weights.dtype), DeltaState(matrices, recent)


def decays_and_rates(
    projected: Projected, weights: DeltaWeights, layer: jax.Array, schedule: Schedule
) -> tuple[jax.Array, jax.Array]:
    """The `log_decays` and `rates` of `DeltaInputs`, [rows, heads]. Both are zero for padding."""
    time_steps = jax.nn.softplus(projected.time_steps + weights.time_step_bias[layer])
    log_decays, is_real = -jnp.exp(weights.log_forgetting[layer]) * time_steps, schedule.is_real
    rates = jax.nn.sigmoid(projected.rates)
    return jnp.where(is_real[:, None], log_decays, 0), jnp.where(is_real[:, None], rates, 0)
