"""Qwen3-VL, dense or with experts: Qwen3's decoder, and a vision tower."""

import dataclasses

from callwright.model.config import ModelConfig
from callwright.model.families.multimodal import multimodal_family
from callwright.model.families.qwen3 import read_dense, read_moe
from callwright.model.families.settings import Settings


def _read_dense(settings: Settings) -> ModelConfig:
    config = read_dense(settings.with_default("rope_theta", 500_000))
    return dataclasses.replace(config, family="qwen3_vl")


def _read_moe(settings: Settings) -> ModelConfig:
    # transformers normalizes this family's routing weights, whatever the setting says.
    settings = settings.with_value("norm_topk_prob", True).with_default("rope_theta", 500_000)
    return dataclasses.replace(read_moe(settings), family="qwen3_vl_moe")


QWEN3_VL = multimodal_family(_read_dense, sections=(24, 20, 20))
QWEN3_VL_MOE = dataclasses.replace(
    multimodal_family(_read_moe, sections=(24, 20, 20)), may_transpose_experts=True
)
