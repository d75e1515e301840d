"""Qwen3, dense and mixture-of-experts. Qwen3-Coder uses the MoE architecture."""

import dataclasses

from callwright.model.config import ModelConfig
from callwright.model.families.common import Family, read_common, read_experts
from callwright.model.families.settings import Settings


def _read_dense(settings: Settings) -> ModelConfig:
    return dataclasses.replace(read_common(settings, "qwen3", head_size=128), query_key_norm=True)


def read_moe(settings: Settings) -> ModelConfig:
    config = read_common(settings, "qwen3_moe")
    every, dense = settings.count("decoder_sparse_step", 1), settings.items("mlp_only_layers")
    experts = read_experts(
        settings,
        width=settings.count("moe_intermediate_size"),
        norm_topk_prob=settings.flag("norm_topk_prob"),
        layers=tuple(i for i in range(every - 1, config.layer_count, every) if i not in dense),
    )
    return dataclasses.replace(
        config, query_key_norm=True, experts=experts if experts.layers else None
    )


QWEN3 = Family(_read_dense)
QWEN3_MOE = Family(read_moe)
