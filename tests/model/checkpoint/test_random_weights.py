import json

import jax
import numpy as np
import pytest

from callwright.kernels_pallas.common.tiling import tile_by_group
from callwright.kernels_pallas.moe import reference as moe_reference
from callwright.kernels_pallas.registry import kernels_for
from callwright.model.checkpoint.random_weights import with_random_weights
from callwright.model.config import Precision
from callwright.model.families import read_config
from callwright.model.transformer import Transformer
from tests.model.stepping import stepped_logprobs

# The real depth, experts and choices, at a width that a test can afford.
NARROW = {
    "hidden_size": 128,
    "moe_intermediate_size": 128,
    "vocab_size": 512,
    "num_attention_heads": 4,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantize"), [("Qwen3-30B-A3B", "int4"), ("Qwen3.5-35B-A3B", "fp8")]
)
def test_routing_spreads_over_the_experts_in_every_layer(shared, monkeypatch, name, quantize):
    def recording(experts, *rest, **options):
        jax.debug.callback(choices.append, experts)
        return tile_by_group(experts, *rest, **options)

    choices = []
    monkeypatch.setattr(moe_reference, "tile_by_group", recording)
    values = json.loads((shared / "qwen" / "configs" / f"{name}.json").read_text())
    config = read_config(values.get("text_config", values) | NARROW)
    model = Transformer(config, Precision.named("bfloat16", quantize))
    model = with_random_weights(model, model.partition.mesh(jax.devices()))
    kernels = kernels_for("xla", jax.default_backend())
    (logprobs,) = stepped_logprobs(model, kernels, [list(range(32))], chunk=32)

    count, chosen = config.experts.count, config.experts.chosen
    if_even = count * (1 - (1 - chosen / count) ** 32)
    reached = [len(np.unique(one)) / if_even for one in choices]
    print(
        f"{name}: {min(reached):.2f} to {max(reached):.2f} of the experts that even routing reaches"
    )
    assert len(reached) == config.layer_count
    assert min(reached) > 0.85
    assert np.isfinite(logprobs).all()
