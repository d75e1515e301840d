"""The architectures. A family reads its config.json and says what its tensors are called."""

from typing import Any

from callwright.model.config import ModelConfig
from callwright.model.errors import CheckpointError
from callwright.model.families.granite import GRANITE_MOE
from callwright.model.families.qwen3 import QWEN3, QWEN3_MOE
from callwright.model.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from callwright.model.families.qwen3_next import QWEN3_NEXT
from callwright.model.families.qwen3_vl import QWEN3_VL, QWEN3_VL_MOE
from callwright.model.families.qwen4_exp import QWEN4_EXP
from callwright.model.families.settings import Settings
from callwright.model.families.smollm3 import SMOLLM3

FAMILIES = {
    "granitemoe": GRANITE_MOE,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_next": QWEN3_NEXT,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL_MOE,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5_MOE,
    "qwen4_exp": QWEN4_EXP,
    "smollm3": SMOLLM3,
}


def read_config(values: dict[str, Any]) -> ModelConfig:
    """Interpret the content of a config.json."""
    model_type = values.get("model_type")
    if (family := FAMILIES.get(str(model_type).removesuffix("_text"))) is None:
        raise CheckpointError(
            f"unknown architecture: config.json has model_type {model_type!r} and architectures "
            f"{values.get('architectures')}. The supported types are {', '.join(FAMILIES)}"
        )
    return family.read(Settings(values))
