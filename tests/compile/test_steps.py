"""The engine's whole steps, at the width of Qwen3-30B-A3B."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest

from callwright.kernels_pallas.kernels import kernels_for
from callwright.model.cache import empty_cache
from callwright.model.families import read_config
from callwright.model.quantize import Precision
from callwright.model.transformer import abstract_model
from callwright.sampling.mask import Mask
from callwright.sampling.params import SamplingParams
from callwright.sampling.spans import MAX_SPANS
from callwright.sampling.state import make_settings, make_state
from callwright.serve.engine import steps
from callwright.serve.engine.batches import pack_batch
from callwright.serve.engine.limits import Limits, step_reserve

LAYERS = 12  # so that the weights fit one v5e; only one layer is compiled in any case


@pytest.mark.parametrize(("tokens", "quantize"), [(1, "int4"), (2048, "int8")])
@pytest.mark.parametrize("implementation", ["pallas", "xla"])
def test_a_forward_pass_copies_neither_weights_nor_cache(
    target, shared, implementation, tokens, quantize
):
    values = json.loads((shared / "qwen" / "configs" / "Qwen3-30B-A3B.json").read_text())
    config = read_config(values | {"num_hidden_layers": LAYERS})
    model = abstract_model(config, Precision.named("bfloat16", quantize))
    kernels = target.kernels if implementation == "pallas" else kernels_for("xla", target.platform)
    size = kernels.paged_attention.page_size
    limits = Limits(
        max_context=40960, max_batch=64, step_tokens=2048, page_size=size, page_count=2**17 // size
    )
    cache = jax.eval_shape(lambda: empty_cache(config, jnp.bfloat16, kernels, limits.page_count))

    forward = functools.partial(steps.forward, kernels=kernels)
    compiled = target.compile(
        forward, model, cache, pack_batch([], limits, tokens), donate_argnums=1
    )

    assert bool(target.kernel_count(compiled)) == (implementation == "pallas")
    temporary = compiled.memory_analysis().temp_size_in_bytes
    # Half of the cache is 1.5 GiB, and one layer's experts are 300 MiB at int4.
    assert temporary < (2**26 if tokens == 1 else step_reserve(config) * 0.9)


@pytest.mark.parametrize(
    ("target", "name", "tokens"),
    [
        *((target, "Qwen3.5-35B-A3B", 64) for target in ("v5e", "v6e", "h100")),
        *((target, "Qwen3.8-Flash-Next.DERIVED", 2048) for target in ("v6e", "h100")),
    ],
    indirect=["target"],
)
def test_a_hybrid_forward_pass_copies_no_state(target, shared, name, tokens):
    values = json.loads((shared / "qwen" / "configs" / f"{name}.json").read_text())["text_config"]
    # One layer of each kind is all that there is to compile.
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    config = read_config(values | layers | {"ple_layer_ids": [1]})
    model, kernels = abstract_model(config, Precision.named("bfloat16", "int4")), target.kernels
    limits = Limits(
        max_context=262144,
        max_batch=64,
        step_tokens=2048,
        page_size=64,
        page_count=2**13,
        snapshot_count=450,
    )
    cache = jax.eval_shape(
        lambda: empty_cache(config, jnp.bfloat16, kernels, limits.page_count, limits.state_slots)
    )
    batch = pack_batch([], limits, tokens)
    if config.ngrams:
        batch = batch._replace(
            ngrams=jax.ShapeDtypeStruct((1, tokens, config.ngrams.size), "float32")
        )

    forward = functools.partial(steps.forward, kernels=kernels)
    compiled = target.compile(forward, model, cache, batch, donate_argnums=1)

    # The states are 2 GiB or more, and keys and values are 1 GiB each.
    temporary = compiled.memory_analysis().temp_size_in_bytes
    print(f"{name}: {temporary / 2**20:.0f} MiB")
    assert temporary < (2**28 if tokens == 64 else step_reserve(config))


def test_the_sampler_fits_beside_the_forward_pass(target):
    rows, size = 64, 151936
    row = steps.Slots(make_settings(SamplingParams(), 0, size), make_state([], size))
    slots = jax.tree.map(lambda one: jax.ShapeDtypeStruct((rows, *one.shape[1:]), one.dtype), row)
    array = jax.ShapeDtypeStruct
    mask = Mask(array((rows, size // 32), "uint32"), array((rows, MAX_SPANS), "bool"))
    operands = array((rows, size), "float32"), array((rows,), "int32"), mask, array((), "bool")
    compiled = target.compile(steps.sample_slots, slots, *operands, donate_argnums=0)
    assert compiled.memory_analysis().temp_size_in_bytes < 3 << 28
