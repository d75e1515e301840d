"""Qwen3-VL's mixture of experts: Qwen3's decoder, and a vision tower."""

import dataclasses

from callwright.model.config import ModelConfig
from callwright.model.families.multimodal import multimodal_family
from callwright.model.families.qwen3 import read_moe
from callwright.model.families.settings import Settings


def _read_text(settings: Settings) -> ModelConfig:
    # transformers normalizes this family's routing weights, whatever the setting says.
    settings = settings.with_value("norm_topk_prob", True).with_default("rope_theta", 500_000)
    return dataclasses.replace(read_moe(settings), family="qwen3_vl_moe")


QWEN3_VL_MOE = dataclasses.replace(
    multimodal_family(_read_text, sections=(24, 20, 20)), may_transpose_experts=True
)
