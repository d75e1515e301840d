"""Every implementation against the rule as it is written, a token at a time in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from callwright.kernels_pallas.checks.compare import with_schedule
from callwright.kernels_pallas.checks.samples import random_delta
from callwright.kernels_pallas.common.weight import round_up

# Its plain form is the same on every platform.
pytestmark = pytest.mark.parametrize("kernels", ["xla", "tpu", "gpu"], indirect=True)


def by_definition(inputs, states, layer, layout):
    queries, keys, values, log_decays, rates = (np.float64(part) for part in inputs)
    sharing = values.shape[1] // keys.shape[1]
    outputs, states = np.zeros_like(values), np.array(states, np.float64)
    for row, (slot, committed) in enumerate(zip(layout.slots, layout.committed, strict=True)):
        state = states[layer, slot].copy()
        for count, token in enumerate(np.flatnonzero(layout.sequences == row), 1):
            query, key = (part[token].repeat(sharing, 0) for part in (queries, keys))
            state *= np.exp(log_decays[token])[:, None, None]
            update = rates[token][:, None] * (values[token] - np.einsum("hvk,hk->hv", state, key))
            state += np.einsum("hv,hk->hvk", update, key)
            outputs[token] = np.einsum("hvk,hk->hv", state, query)
            if count == committed:
                states[layer, slot] = state
    return outputs, states


def check(kernel, inputs, states, layer, layout):
    expected = by_definition(inputs, states, layer, layout)
    for actual, wanted in zip(
        jax.jit(with_schedule(kernel))(inputs, states, layer, layout), expected, strict=True
    ):
        real = layout.sequences < len(layout.slots) if actual.ndim == 3 else ...
        np.testing.assert_allclose(
            actual[real], wanted[real], atol=1e-4 * np.abs(wanted).max(), rtol=0
        )


def operands(kernel, lengths, padding):
    size = round_up(24, kernel.head_alignment)
    return random_delta(lengths, 1, 2, size, size, padding)


@pytest.mark.parametrize(
    ("lengths", "committed", "padding"),
    [
        ([1, 4, 0, 3], [1, 2, 0, 0], 2),
        ([1, 70, 0, 2, 1, 60], [1, 70, 0, 2, 0, 5], 6),
        ([140], [64], 0),
    ],
    ids=["recurrent", "mixed", "chunks alone"],
)
def test_outputs_and_the_state_after_any_token(kernels, lengths, committed, padding):
    inputs, states, layer, layout = operands(kernels.gated_delta, lengths, padding)
    check(
        kernels.gated_delta, inputs, states, layer, layout._replace(committed=jnp.array(committed))
    )


def test_a_repeated_key_and_extreme_decays(kernels):
    inputs, *rest = operands(kernels.gated_delta, [140], 0)
    inputs = inputs._replace(
        keys=inputs.keys.at[:].set(inputs.keys[0]),
        rates=jnp.ones_like(inputs.rates),
        log_decays=jnp.zeros_like(inputs.log_decays).at[::9, 0].set(-3000.0),
    )
    check(kernels.gated_delta, inputs, *rest)
