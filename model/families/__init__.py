"""The architectures. A family reads its config.json and says what its tensors are called."""

from typing import Any

import pydantic

from callwright.model.checkpoint import CheckpointError
from callwright.model.config import ModelConfig
from callwright.model.families.common import Family
from callwright.model.families.granite import GraniteMoe
from callwright.model.families.qwen3 import Qwen3, Qwen3Moe

FAMILIES: dict[str, type[Family]] = {
    "granitemoe": GraniteMoe,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def read_config(settings: dict[str, Any]) -> ModelConfig:
    """Interpret the content of a config.json."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"unknown architecture: config.json has model_type {model_type!r} and architectures "
            f"{settings.get('architectures')}. The supported types are {', '.join(FAMILIES)}"
        )
    if settings.get("quantization_config"):
        raise CheckpointError(
            "config.json has a quantization_config, and quantized checkpoints cannot be loaded. "
            "Serve the unquantized checkpoint with --quantize"
        )
    try:
        # A null means the default, as it does to transformers.
        given = {key: value for key, value in settings.items() if value is not None}
        return FAMILIES[model_type].model_validate(given).to_config()
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise CheckpointError(f"config.json is not supported: {'; '.join(faults)}") from error
