"""Qwen3.5, 3.6 and 3.8-27B, dense or with experts: Gated DeltaNet between gated attention."""

import dataclasses

from callwright.model.config import DeltaConfig, ModelConfig
from callwright.model.families.common import read_common, read_experts
from callwright.model.families.multimodal import multimodal_family
from callwright.model.families.settings import Settings


def read_dense(settings: Settings, family: str = "qwen3_5") -> ModelConfig:
    settings.choice("attn_output_gate", True)
    config = read_common(settings, family, head_size=256, rotary_share=0.25)
    every = settings.count("full_attention_interval", 4)
    kinds = settings.items("layer_types") or [
        "linear_attention" if (layer + 1) % every else "full_attention"
        for layer in range(config.layer_count)
    ]
    known = ["linear_attention", "full_attention", *["indexed_attention"] * (family == "qwen4_exp")]
    if len(kinds) != config.layer_count or not all(kind in known for kind in kinds):
        settings.refuse("layer_types", "linear_attention or full_attention for each layer")
    if len(set(kinds)) == 1:
        settings.refuse("layer_types", "a mix of linear_attention and full_attention")
    delta = DeltaConfig(
        layers=tuple(layer for layer, kind in enumerate(kinds) if kind == "linear_attention"),
        key_heads=settings.count("linear_num_key_heads", 16),
        heads=settings.count("linear_num_value_heads", 32),
        key_size=settings.count("linear_key_head_dim", 128),
        value_size=settings.count("linear_value_head_dim", 128),
        taps=settings.count("linear_conv_kernel_dim", 4),
        gate="silu",
    )
    if delta.heads % delta.key_heads:
        settings.refuse("linear_num_key_heads", "a divisor of linear_num_value_heads")
    return dataclasses.replace(
        config, delta=delta, norm_offset=1.0, query_key_norm=True, attention_gate=True
    )


def read_moe(settings: Settings, family: str = "qwen3_5_moe") -> ModelConfig:
    width = settings.count("moe_intermediate_size")
    config = read_dense(settings.with_default("intermediate_size", width), family)
    experts = read_experts(
        settings, width=width, norm_topk_prob=True, layers=tuple(range(config.layer_count))
    )
    shared_width = settings.count("shared_expert_intermediate_size")
    return dataclasses.replace(
        config, experts=dataclasses.replace(experts, shared_width=shared_width)
    )


QWEN3_5 = multimodal_family(read_dense, sections=(11, 11, 10))
QWEN3_5_MOE = multimodal_family(read_moe, sections=(11, 11, 10))
