"""Qwen3, dense and mixture-of-experts. Qwen3-Coder uses the MoE architecture."""

import dataclasses

from callwright.model.config import ModelConfig
from callwright.model.families.common import Family, read_common, read_experts, sparse_layers
from callwright.model.families.settings import Settings


def read_dense(settings: Settings) -> ModelConfig:
    return dataclasses.replace(read_common(settings, "qwen3", head_size=128), query_key_norm=True)


def read_moe(settings: Settings) -> ModelConfig:
    config = read_common(settings, "qwen3_moe")
    experts = read_experts(
        settings,
        width=settings.count("moe_intermediate_size"),
        norm_topk_prob=settings.flag("norm_topk_prob"),
        layers=sparse_layers(settings, config.layer_count),
    )
    return dataclasses.replace(
        config, query_key_norm=True, experts=experts if experts.layers else None
    )


QWEN3 = Family(read_dense)
QWEN3_MOE = Family(read_moe)
