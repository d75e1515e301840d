"""IBM's Granite MoE: the shared layers, with four constant multipliers."""

import dataclasses

from callwright.model.config import ModelConfig
from callwright.model.families.common import Family, read_common, read_experts
from callwright.model.families.settings import Settings


def _read(settings: Settings) -> ModelConfig:
    config = read_common(settings, "granitemoe")
    layers = tuple(range(config.layer_count))
    return dataclasses.replace(
        config,
        experts=read_experts(settings, width=config.mlp_width, norm_topk_prob=True, layers=layers),
        attention_scale=settings.number("attention_multiplier", 1),
        embedding_scale=settings.number("embedding_multiplier", 1),
        residual_scale=settings.number("residual_multiplier", 1),
        logit_scale=1 / settings.number("logits_scaling", 1),
    )


GRANITE_MOE = Family(
    _read,
    renames={
        "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
        "block_sparse_moe.router.layer": "mlp.gate",
        "block_sparse_moe.router": "mlp.gate",
        "block_sparse_moe": "mlp",
    },
)
