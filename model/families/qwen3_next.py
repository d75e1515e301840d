"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, with the DeltaNet's projections fused."""

import dataclasses

import numpy as np

from callwright.model.config import ModelConfig
from callwright.model.families.common import Family, sparse_layers
from callwright.model.families.qwen3_5 import read_moe
from callwright.model.families.settings import Settings


def _read(settings: Settings) -> ModelConfig:
    config = read_moe(settings, "qwen3_next")
    assert config.experts is not None
    experts = dataclasses.replace(
        config.experts,
        norm_topk_prob=settings.flag("norm_topk_prob", True),
        layers=sparse_layers(settings, config.layer_count),
    )
    return dataclasses.replace(config, experts=experts if experts.layers else None)


def _interleaved(config: ModelConfig) -> dict[str, dict[str, np.ndarray]]:
    """Each key head's rows lie together, with those of the value heads that it serves."""
    delta = config.delta
    assert delta is not None
    served = delta.heads // delta.key_heads

    def rows(*sizes: int) -> list[np.ndarray]:
        by_head = np.arange(delta.key_heads * sum(sizes)).reshape(delta.key_heads, -1)
        return [part.ravel() for part in np.split(by_head, np.cumsum(sizes)[:-1], axis=1)]

    *mixed, gate = rows(*[delta.key_size] * 2, *[served * delta.value_size] * 2)
    beta, time_step = rows(served, served)
    return {
        "in_proj_qkvz": {"in_proj_qkv": np.concatenate(mixed), "in_proj_z": gate},
        "in_proj_ba": {"in_proj_b": beta, "in_proj_a": time_step},
    }


QWEN3_NEXT = Family(_read, interleaved=_interleaved)
