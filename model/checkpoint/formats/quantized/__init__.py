"""Safetensors checkpoints in GPTQ, AWQ, FP8 or compressed-tensors. They load without loss."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.base import SourceTensor
from callwright.model.checkpoint.formats.quantized.awq import read_awq
from callwright.model.checkpoint.formats.quantized.compressed_tensors import read_compressed_tensors
from callwright.model.checkpoint.formats.quantized.fp8 import read_fp8
from callwright.model.checkpoint.formats.quantized.gptq import read_gptq
from callwright.model.checkpoint.formats.quantized.method import Method, refuse
from callwright.model.checkpoint.formats.quantized.tensors import gather_quantized
from callwright.model.families.settings import Settings

_READERS = {
    "fp8": read_fp8,
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
}


def recognizes(checkpoint: Checkpoint) -> bool:
    return method_of(checkpoint.read_json("config.json")) is not None


def named_tensors(
    checkpoint: Checkpoint, is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, SourceTensor]]:
    tensors = {name: one for name, one in checkpoint.tensors.items() if is_wanted(name)}
    if method := method_of(checkpoint.read_json("config.json")):
        yield from gather_quantized(tensors, method)


def method_of(values: dict[str, Any]) -> Method | None:
    """Read the `quantization_config` of a config.json. Return None if there is none."""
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
