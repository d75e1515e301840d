"""Eight simulated devices. Run through `make test-distributed`: they last for the whole process."""

import jax
import pytest

from tests.checkpoints import write_checkpoint
from tests.fixtures.templates import MINIMAL

jax.config.update("jax_num_cpu_devices", 8)

# Wide enough that every device holds some of each matrix, and with heads that straddle bands.
_WIDE = {
    "vocab_size": 700,
    "num_attention_heads": 8,
    "head_dim": 40,
    "moe_intermediate_size": 300,
    "initializer_range": 0.1,
}
_MODELS = {
    "plain": ("qwen3_moe", {"num_experts": 6, "attention_bias": True}),
    "hybrid": (
        "qwen3_5_moe_text",
        {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "num_experts": 8,
            "linear_num_value_heads": 8,
            "shared_expert_intermediate_size": 400,
        },
    ),
}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Both have two KV heads. The plain model's six experts do not divide among four devices."""
    return {
        name: write_checkpoint(
            tmp_path_factory.mktemp(name), family, template=MINIMAL, **_WIDE | own
        )
        for name, (family, own) in _MODELS.items()
    }
