"""Checkpoints that were quantized by others. Their numbers are moved, and never rounded again."""

import json
from typing import Any

from callwright.model.checkpoint.formats.quantized.awq import read_awq
from callwright.model.checkpoint.formats.quantized.compressed_tensors import read_compressed_tensors
from callwright.model.checkpoint.formats.quantized.fp8 import read_fp8
from callwright.model.checkpoint.formats.quantized.gptq import read_gptq
from callwright.model.checkpoint.formats.quantized.method import Method, refuse
from callwright.model.families.settings import Settings

_READERS = {
    "fp8": read_fp8,
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
}


def method_of(values: dict[str, Any]) -> Method | None:
    """Interpret the content of a config.json. None if the checkpoint is not quantized."""
    whole = Settings(values).section("text_config").overlaid(Settings(values))
    if "quantization" in whole and "bits" in whole.section("quantization"):
        refuse("MLX")
    settings = whole.section("quantization_config")
    if not settings.keys():
        return None
    name = settings.text("quant_method", "a method that config.json does not name")
    if name.lower() not in _READERS:
        refuse(f"NVFP4 ({name})" if "NVFP4" in json.dumps(values).upper() else name)
    return _READERS[name.lower()](settings)
