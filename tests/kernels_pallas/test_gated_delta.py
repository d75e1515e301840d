"""Every implementation against the rule as it is written, a token at a time in float64."""

import jax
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


def check(run, inputs, states, layer, layout):
    expected = by_definition(*jax.device_get((inputs, states, layer, layout)))
    results = jax.device_get(run(inputs, states, layer, layout))
    for actual, wanted in zip(results, expected, strict=True):
        real = np.asarray(layout.sequences) < len(layout.slots) if actual.ndim == 3 else ...
        np.testing.assert_allclose(
            actual[real], wanted[real], atol=1e-4 * np.abs(wanted).max(), rtol=0
        )


def operands(kernel, lengths, committed, padding=0):
    size = round_up(24, kernel.head_alignment)
    *others, layout = random_delta(lengths, 1, 2, size, size, padding)
    return *others, layout._replace(committed=np.int32(committed))


def compiled(kernel):
    return jax.jit(with_schedule(kernel))


def test_the_recurrent_form_and_the_state_after_any_token(kernels):
    rule = kernels.gated_delta
    check(compiled(rule), *operands(rule, [1, 4, 0, 3], [1, 2, 0, 0], padding=2))


def test_the_chunked_form_and_the_state_after_any_token(kernels):
    """The three steps have one shape, so they share a program."""
    rule, run = kernels.gated_delta, compiled(kernels.gated_delta)
    check(run, *operands(rule, [1, 70, 0, 2, 1, 60], [1, 70, 0, 2, 0, 5], padding=6))

    chunks_alone = [140, 0, 0, 0, 0, 0]
    check(run, *operands(rule, chunks_alone, [64, 0, 0, 0, 0, 0]))

    # One key is repeated, and the decays are extreme.
    inputs, *others = jax.tree.map(np.array, operands(rule, chunks_alone, chunks_alone))
    inputs.keys[:], inputs.rates[:], inputs.log_decays[:] = inputs.keys[0], 1, 0
    inputs.log_decays[::9, 0] = -3000
    check(run, inputs, *others)


@pytest.mark.slow
def test_a_step_with_one_sequence(kernels):
    check(compiled(kernels.gated_delta), *operands(kernels.gated_delta, [140], [64]))
